"""A move in which each group sends one message to each other group, for when the pieces are small.

Passes write the pieces into the outbox of the group's courier for their destination, and read them from its inbox.
A group's workers share the couriers' jobs.
"""

import itertools

import numpy as np

from distfft.geometry.partition import Integers
from distfft.geometry.strides import lay_out
from distfft.planning.moves import Move, Traffic
from distfft.planning.steps import Arena, Message, Segment

OUTBOX, INBOX = 2, 3


class CombinedMove(Move):
    def traffic(self, worker: int, *, producing: bool) -> Traffic:
        if self.producer_home is self.consumer_home:
            return super().traffic(worker, producing=producing)
        (mine, theirs), group = self._partitions(producing), self.topology.group
        pairs, sizes = self._crossing(worker, producing)
        traffic, places = Traffic(), dict[tuple[int, int], tuple[Arena, int]]()
        ends: dict[int, int] = {}
        abroad = group[theirs.owner[pairs[:, 1]]]
        bounds = np.flatnonzero(np.diff(abroad, prepend=-1, append=-1)).tolist()
        for first, last in itertools.pairwise(bounds):
            courier = self._courier(group[worker], abroad[first])
            arena, start = Arena(courier, self.home.field, OUTBOX if producing else INBOX), ends.get(courier, 0)
            offsets = start + np.cumsum(sizes[first:last]) - sizes[first:last]
            ends[courier] = start + int(sizes[first:last].sum())
            own = mine.owner[pairs[first:last, 0]] == worker
            for (row, their_row), offset in zip(pairs[first:last][own].tolist(), offsets[own].tolist(), strict=True):
                places[row, their_row] = arena, offset
            if courier == worker:
                peer, size = self._courier(abroad[first], group[worker]), ends[courier] - start
                traffic.messages[0, first] = Message(
                    peer, arena, start, (size // self.itemsize,), (self.itemsize,), self.itemsize
                )
                traffic.room[arena] = ends[courier]
        for row in mine.rows_of(worker):
            traffic.segments.append(
                tuple(
                    Segment(
                        piece, *places[row, other], lay_out(piece.shape, self.home.order, self.itemsize, pad=False)[0]
                    )
                    if (row, other) in places
                    else self._within_group(row, other, piece, producing)
                    for other, piece in theirs.overlaps(mine.box(row))
                )
            )
        return traffic

    def _crossing(self, worker: int, producing: bool) -> tuple[Integers, Integers]:
        """Both rows and the bytes of each piece between this group and another, in the order in which they travel."""
        (mine, theirs), group = self._partitions(producing), self.topology.group
        found = [np.zeros((0, 2), np.int64)]
        for row in np.flatnonzero(group[mine.owner] == group[worker]).tolist():
            others = theirs.rows_meeting(mine.box(row))
            others = others[group[theirs.owner[others]] != group[worker]]
            found.append(np.column_stack((np.full(len(others), row), others)))
        pairs = np.concatenate(found)
        made, needed = pairs.T if producing else pairs.T[::-1]
        pairs = pairs[np.lexsort((needed, made, group[theirs.owner[pairs[:, 1]]]))]
        rows, others = pairs.T
        extents = np.minimum(mine.upper[rows], theirs.upper[others]) - np.maximum(
            mine.lower[rows], theirs.lower[others]
        )
        return pairs, extents.prod(axis=1) * self.itemsize

    def _courier(self, group: int, destination: int) -> int:
        members, numbers = self.topology.members, self.topology.group_numbers
        return int(members[group][numbers[destination] % len(members[group])])
