"""Whether bricks cover an array exactly once.

A box is a signed sum of the orthants at its corners, so bricks tile the domain exactly when their corners cancel
against the domain's. Equal volume proves nothing, and comparing all pairs is quadratic.
"""

import numpy as np

from distfft.geometry.box import Box, Shape
from distfft.geometry.partition import Partition


def tiling_fault(partition: Partition) -> str | None:
    """What is wrong with the bricks, or None when they tile the array."""
    point = _first_miscounted_point(partition)
    if point is None:
        return None
    for row in range(len(partition.owner)):
        for other, common in partition.overlaps(partition.box(row)):
            if other > row:
                return f"{_name(partition, row)} and {_name(partition, other)} overlap in {common}"
    around = Box(tuple(index - 1 for index in point), tuple(index + 2 for index in point))
    neighbours = [_name(partition, row) for row, _ in partition.overlaps(around)]
    return f"no brick holds index {point}" + (f", next to {' and '.join(neighbours[:2])}" if neighbours else "")


def _first_miscounted_point(partition: Partition) -> Shape | None:
    occupied = partition.occupied
    corners = np.vstack((occupied.lower, np.zeros(len(partition.shape), np.int64)))
    upper = np.vstack((occupied.upper, partition.shape))
    signs = np.append(np.ones(len(occupied.owner), np.int64), -1)
    for axis, length in enumerate(partition.shape):
        inside = upper[:, axis] < length  # an orthant that starts on the far edge holds nothing
        far = corners[inside]
        far[:, axis] = upper[inside, axis]
        corners, upper = np.vstack((corners, far)), np.vstack((upper, upper[inside]))
        signs = np.append(signs, -signs[inside])
    order = np.lexsort(corners.T[::-1])
    corners = corners[order]
    starts = np.flatnonzero(np.append(True, (corners[1:] != corners[:-1]).any(axis=1)))
    left_over = starts[np.add.reduceat(signs[order], starts) != 0]
    return tuple(corners[left_over[0]].tolist()) if len(left_over) else None


def _name(partition: Partition, row: int) -> str:
    rank = int(partition.owner[row])
    return f"brick {row - partition.rows_of(rank).start} {partition.box(row)} of rank {rank}"
