"""All ranks' boxes as NumPy columns, so that a rank finds its own overlaps without a loop over the job."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from distfft.geometry.box import Box, Shape
from distfft.geometry.strides import c_strides

Integers = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Partition:
    """A row per box, sorted by owner. A rank may own any number of rows, and a row may be empty."""

    shape: Shape
    lower: Integers
    upper: Integers
    owner: Integers

    @classmethod
    def of(cls, shape: Shape, boxes_by_rank: Sequence[Sequence[Box]]) -> "Partition":
        corners = [(box.lower, box.upper) for boxes in boxes_by_rank for box in boxes]
        table = np.array(corners, np.int64).reshape(-1, 2, len(shape))
        owner = np.repeat(np.arange(len(boxes_by_rank)), [len(boxes) for boxes in boxes_by_rank])
        return cls(shape, table[:, 0], table[:, 1], owner)

    def box(self, row: int) -> Box:
        return Box(tuple(self.lower[row].tolist()), tuple(self.upper[row].tolist()))

    def rows_of(self, rank: int) -> range:
        return range(bisect_left(self._owners, rank), bisect_left(self._owners, rank + 1))

    @cached_property
    def _owners(self) -> list[int]:
        return self.owner.tolist()

    def boxes_of(self, rank: int) -> list[Box]:
        return [self.box(row) for row in self.rows_of(rank)]

    def overlaps(self, box: Box) -> Iterator[tuple[int, Box]]:
        """Each row that meets `box`, with the part they have in common."""
        rows = self.rows_meeting(box)
        lower = np.maximum(self.lower[rows], box.lower)
        upper = np.minimum(self.upper[rows], box.upper)
        for row, low, high in zip(rows.tolist(), lower.tolist(), upper.tolist(), strict=True):
            yield row, Box(tuple(low), tuple(high))

    def rows_meeting(self, box: Box) -> Integers:
        rows = np.flatnonzero(self.volumes) if box.volume else np.zeros(0, np.int64)
        for axis, (low, high) in enumerate(zip(box.lower, box.upper, strict=True)):
            rows = rows[(self.lower[rows, axis] < high) & (self.upper[rows, axis] > low)]
        return rows

    @cached_property
    def volumes(self) -> Integers:
        volumes: Integers = (self.upper - self.lower).prod(axis=1)
        return volumes

    @cached_property
    def loads(self) -> Integers:
        """Elements per rank, up to the last rank that has a row."""
        loads = np.zeros(self.owner[-1] + 1, np.int64)
        np.add.at(loads, self.owner, self.volumes)
        return loads

    @property
    def busy_ranks(self) -> int:
        return int(np.count_nonzero(self.loads))

    @property
    def occupied(self) -> "Partition":
        keep = self.volumes > 0
        return self if keep.all() else Partition(self.shape, self.lower[keep], self.upper[keep], self.owner[keep])

    @cached_property
    def least_extents(self) -> Shape:
        return tuple((self.upper - self.lower)[self.volumes > 0].min(axis=0).tolist())

    @cached_property
    def most_extents(self) -> Shape:
        return tuple((self.upper - self.lower).max(axis=0).tolist())

    @cached_property
    def cut_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, extent in enumerate(self.least_extents) if extent < self.shape[axis])

    @cached_property
    def ownership(self) -> bytes:
        """Equal for partitions that give each rank the same non-empty boxes."""
        occupied = self.occupied
        return np.column_stack((occupied.lower, occupied.upper, occupied.owner)).tobytes()

    def resized(self, shape: Shape) -> "Partition":
        """The same cuts on another shape, each axis in proportion."""
        if shape == self.shape:
            return self
        lower, upper = self.lower.copy(), self.upper.copy()
        for axis, (old, new) in enumerate(zip(self.shape, shape, strict=True)):
            for corner in lower, upper:
                corner[:, axis] = _in_proportion(corner[:, axis], old, new)
        return Partition(shape, lower, upper, self.owner)

    def within(self, shape: Shape) -> "Partition":
        """The part that lies in a smaller array."""
        return Partition(shape, np.minimum(self.lower, shape), np.minimum(self.upper, shape), self.owner)

    def recut(self, cut_axis: int, whole_axis: int) -> "Partition":
        """Moves the cuts of one axis to a whole one. Other cuts stay, so ranks trade only within their row."""
        occupied = self.occupied
        lower, upper = occupied.lower.copy(), occupied.upper.copy()
        for corner, edge in (lower, 0), (upper, self.shape[cut_axis]):
            corner[:, whole_axis] = _in_proportion(corner[:, cut_axis], self.shape[cut_axis], self.shape[whole_axis])
            corner[:, cut_axis] = edge
        return Partition(self.shape, lower, upper, occupied.owner)

    def in_chunks(self, axis: int, count: int) -> "Partition":
        """Row r becomes rows r * count and up."""
        lower, upper, owner = (np.repeat(column, count, axis=0) for column in (self.lower, self.upper, self.owner))
        start = lower[:, axis].copy()
        extent = upper[:, axis] - lower[:, axis]
        chunk = np.arange(len(owner)) % count
        lower[:, axis], upper[:, axis] = start + extent * chunk // count, start + extent * (chunk + 1) // count
        return Partition(self.shape, lower, upper, owner)

    def one_box_each(self, ranks: int) -> "Partition":
        """Gives an empty box to each rank without one. No rank may have several."""
        occupied = self.occupied
        lower = np.zeros((ranks, len(self.shape)), np.int64)
        upper = np.tile(np.array(self.shape, np.int64), (ranks, 1))
        upper[:, min(self.cut_axes, default=0)] = 0
        lower[occupied.owner], upper[occupied.owner] = occupied.lower, occupied.upper
        return Partition(self.shape, lower, upper, np.arange(ranks))

    def dealt_to(self, ranks: Integers) -> "Partition":
        """Hands the boxes of rank i to ranks[i]."""
        return self.owned_by(ranks[self.owner])

    def owned_by(self, owner: Integers) -> "Partition":
        """Hands row i to owner[i]. Each owner's rows keep their order."""
        rows = np.argsort(owner, kind="stable")
        return Partition(self.shape, self.lower[rows], self.upper[rows], owner[rows])


def _in_proportion(bounds: Integers, old: int, new: int) -> Integers:
    # Python integers, since the product of two lengths may pass 64 bits.
    values, where = np.unique(bounds, return_inverse=True)
    return np.array([-(-value * new // old) for value in values.tolist()], np.int64)[where]


def grid(shape: Shape, counts: Shape) -> Partition:
    """counts[i] ranks along axis i, numbered in C order."""
    ranks = np.arange(math.prod(counts))
    ranks_per_step = c_strides(counts)
    part = ranks[:, None] // ranks_per_step % counts
    lengths, parts = np.array(shape), np.array(counts)
    return Partition(shape, _bound(lengths, parts, part), _bound(lengths, parts, part + 1), ranks)


def spread(shape: Shape, axes: Sequence[int], ranks: int) -> Partition:
    """One box per rank, cutting only `axes`, earlier ones by preference.

    Each axis splits the ranks into teams, which go on to split the next. That gives a grid when the rank count
    factors well, and still occupies every rank when it does not.
    """
    lower = np.zeros((ranks, len(shape)), np.int64)
    upper = np.tile(np.array(shape, np.int64), (ranks, 1))
    team_size, place = np.full(ranks, ranks), np.arange(ranks)
    for position, axis in enumerate(axes):
        lengths = tuple(shape[later] for later in axes[position:])
        sizes, where = np.unique(team_size, return_inverse=True)
        parts = np.array([_best_split(lengths, size)[1] for size in sizes.tolist()])[where]
        part = ((place + 1) * parts - 1) // team_size
        first = part * team_size // parts
        team_size, place = (part + 1) * team_size // parts - first, place - first
        lower[:, axis], upper[:, axis] = _bound(shape[axis], parts, part), _bound(shape[axis], parts, part + 1)
    busy = place == 0
    return Partition(shape, lower[busy], upper[busy], np.flatnonzero(busy)).one_box_each(ranks)


@lru_cache(maxsize=4096)
def _best_split(lengths: Shape, ranks: int) -> tuple[int, int]:
    """The largest box's volume, and the number of parts along the first length that makes it least."""
    if not lengths:
        return 1, 1
    length, rest = lengths[0], lengths[1:]
    most = min(length, ranks)
    even = [parts for parts in range(most, 0, -1) if ranks % parts == 0 and ranks // parts <= math.prod(rest)]
    options = [(-(-length // parts) * _best_split(rest, ranks // parts)[0], parts) for parts in even or [most]]
    return min(options, key=lambda option: option[0])


def _bound(length: int | Integers, parts: Integers, part: Integers) -> Integers:
    """Where `part` begins. The first parts take the remainder, as in np.array_split."""
    return part * (length // parts) + np.minimum(part, length % parts)
