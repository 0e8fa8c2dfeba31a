"""Regular ways to cut an array over ranks."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from distfft.geometry.box import Shape
from distfft.geometry.partition import Integers, Partition


def grid(shape: Shape, counts: Shape) -> Partition:
    """counts[i] ranks along axis i, numbered in C order."""
    ranks = np.arange(math.prod(counts))
    ranks_per_step = [math.prod(counts[axis + 1 :]) for axis in range(len(counts))]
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
