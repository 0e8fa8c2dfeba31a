"""One worker's part in handing a stage from one pass to the next. Everything follows from intersecting boxes.

Within a group, a piece lies in a buffer that both workers reach. Between groups it is a message, from the producer's
buffer to the consumer's; a pass without a buffer packs or unpacks it on the way, in the spare arena.
"""

import itertools
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from distfft.geometry.box import Box
from distfft.geometry.dtypes import DType
from distfft.geometry.partition import Integers, Partition
from distfft.geometry.strides import lay_out, round_up
from distfft.planner.buffers import StageBuffer
from distfft.planner.route import Stage
from distfft.planner.steps import Arena, Message, Segment
from distfft.planner.topology import Topology


@dataclass
class Traffic:
    """One side of a reshape: segments for each of the worker's boxes, and its messages by the two boxes' rows."""

    segments: list[tuple[Segment, ...]] = field(default_factory=list)
    messages: dict[tuple[int, int], Message] = field(default_factory=dict)
    room: Counter[Arena] = field(default_factory=Counter)  # the bytes that it takes outside the buffers


@dataclass(frozen=True)
class Reshape:
    """The change of layout between two stages."""

    producer: Stage
    consumer: Stage
    producer_buffer: StageBuffer | None
    consumer_buffer: StageBuffer | None
    topology: Topology

    @property
    def buffer(self) -> StageBuffer:
        """Where the pieces lie that stay within a group."""
        buffer = self.producer_buffer or self.consumer_buffer
        assert buffer is not None
        return buffer

    @property
    def dtype(self) -> DType:
        return self.producer.dtype_out

    @property
    def itemsize(self) -> int:
        return self.buffer.itemsize(self.dtype)

    def traffic(self, worker: int, *, producing: bool) -> Traffic:
        mine, theirs = self._partitions(producing)
        my_buffer, their_buffer = (self.producer_buffer, self.consumer_buffer)[:: 1 if producing else -1]
        traffic = Traffic()
        for row in mine.rows_of(worker):
            box = mine.box(row)
            if self.topology.groups == 1 or (my_buffer is self.buffer and my_buffer is their_buffer):
                traffic.segments.append(self._in_buffer(self.buffer, box))
                continue
            segments: list[Segment] = []
            for their_row, piece in theirs.overlaps(box):
                peer = int(theirs.owner[their_row])
                if self.topology.group[peer] == self.topology.group[worker]:
                    segments.append(self._within_group(row, their_row, piece, producing))
                    continue
                if my_buffer:
                    whole = my_buffer.segment(mine, row, self.dtype)
                    segment = whole.part(piece)
                    as_span = not their_buffer and my_buffer.is_one_span(whole.box, piece)
                else:
                    segment, as_span = self._pack(traffic, worker, piece, theirs, their_row)
                segments.append(segment)
                rows = (row, their_row) if producing else (their_row, row)
                traffic.messages[rows] = self._message(peer, segment, as_span)
            in_one_array = my_buffer is self.buffer
            traffic.segments.append((self.buffer.segment(mine, row, self.dtype),) if in_one_array else tuple(segments))
        return traffic

    def _partitions(self, producing: bool) -> tuple[Partition, ...]:
        """This side's, and the other's."""
        return (self.producer.after, self.consumer.before)[:: 1 if producing else -1]

    def _within_group(self, row: int, their_row: int, piece: Box, producing: bool) -> Segment:
        mine, theirs = self._partitions(producing)
        holder = (mine, row) if producing == (self.producer_buffer is not None) else (theirs, their_row)
        return self.buffer.segment(*holder, self.dtype).part(piece)

    def _in_buffer(self, buffer: StageBuffer, box: Box) -> tuple[Segment, ...]:
        partition = buffer.stage.before if buffer.stage is self.consumer else buffer.stage.after
        return tuple(buffer.segment(partition, row, self.dtype).part(piece) for row, piece in partition.overlaps(box))

    def _pack(
        self, traffic: Traffic, worker: int, piece: Box, theirs: Partition, their_row: int
    ) -> tuple[Segment, bool]:
        """Room for a piece in the spare arena. A span keeps the buffer's padding, so that MPI sees plain bytes."""
        whole = self.buffer.segment(theirs, their_row, self.dtype)
        as_span = self.buffer.is_one_span(whole.box, piece)
        if as_span:
            slowest = self.buffer.order[0]
            strides, size = whole.strides, piece.shape[slowest] * whole.strides[slowest]
        else:
            strides, size = lay_out(piece.shape, self.buffer.order, self.itemsize, pad=False)
        spare = Arena(worker, self.buffer.field, 1 - self.buffer.arena_number)
        segment = Segment(piece, spare, traffic.room[spare], strides)
        traffic.room[spare] += round_up(size)
        return segment, as_span

    def _message(self, peer: int, segment: Segment, as_span: bool) -> Message:
        order = self.buffer.order[:1] if as_span else self.buffer.order
        shape = tuple(map(segment.box.shape.__getitem__, order))
        strides = tuple(map(segment.strides.__getitem__, order))
        itemsize = strides[0] if as_span else self.itemsize
        return Message(peer, segment.arena, segment.offset, shape, strides, itemsize)


OUTBOX, INBOX = 2, 3


class CombinedReshape(Reshape):
    """Each group sends one message to each other group, for when the pieces are small.

    Passes write the pieces into the outbox of the group's gateway for their destination, and read them from its inbox.
    A group's workers take turns at being the gateway.
    """

    def traffic(self, worker: int, *, producing: bool) -> Traffic:
        if self.producer_buffer is self.consumer_buffer:
            return super().traffic(worker, producing=producing)
        (mine, theirs), group = self._partitions(producing), self.topology.group
        pairs, sizes = self._crossing(worker, producing)
        traffic, places = Traffic(), dict[tuple[int, int], tuple[Arena, int]]()
        ends: dict[int, int] = {}
        abroad = group[theirs.owner[pairs[:, 1]]]
        bounds = np.flatnonzero(np.diff(abroad, prepend=-1, append=-1)).tolist()
        for first, last in itertools.pairwise(bounds):
            gateway = self._gateway(group[worker], abroad[first])
            arena = Arena(gateway, self.buffer.field, OUTBOX if producing else INBOX)
            start = ends.get(gateway, 0)
            offsets = start + np.cumsum(sizes[first:last]) - sizes[first:last]
            ends[gateway] = start + int(sizes[first:last].sum())
            own = mine.owner[pairs[first:last, 0]] == worker
            for (row, their_row), offset in zip(pairs[first:last][own].tolist(), offsets[own].tolist(), strict=True):
                places[row, their_row] = arena, offset
            if gateway == worker:
                peer, size = self._gateway(abroad[first], group[worker]), ends[gateway] - start
                traffic.messages[0, first] = Message(
                    peer, arena, start, (size // self.itemsize,), (self.itemsize,), self.itemsize
                )
                traffic.room[arena] = ends[gateway]
        for row in mine.rows_of(worker):
            traffic.segments.append(
                tuple(
                    Segment(
                        piece, *places[row, other], lay_out(piece.shape, self.buffer.order, self.itemsize, pad=False)[0]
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

    def _gateway(self, group: int, destination: int) -> int:
        members, numbers = self.topology.members, self.topology.group_numbers
        return int(members[group][numbers[destination] % len(members[group])])
