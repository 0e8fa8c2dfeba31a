"""What a route costs, in rough nanoseconds. Integers, so that every worker finds the same route."""

from functools import lru_cache

import numpy as np

from distfft.geometry.partition import Integers, Partition
from distfft.planning.problem import Topology

PASS_PER_ELEMENT = 2
AXIS_PER_ELEMENT = 3
MESSAGE_PER_ELEMENT = 8
SYNCHRONISATION = 5_000


def pass_cost(partition: Partition, axes: int) -> int:
    return int(partition.loads.max()) * (PASS_PER_ELEMENT + AXIS_PER_ELEMENT * axes)


def move_cost(source: Partition, target: Partition, topology: Topology) -> int:
    if topology.groups == 1:
        return SYNCHRONISATION
    (low_a, high_a, held_a), (low_b, high_b, held_b) = _group_bounds(source, topology), _group_bounds(target, topology)
    # Bounding boxes stand in for the exact overlaps, whose number grows with the square of the job.
    common = np.maximum(np.minimum(high_a, high_b) - np.maximum(low_a, low_b), 0).prod(axis=1)
    staying = np.minimum(common, np.minimum(held_a, held_b))
    busiest = int((np.maximum(held_a, held_b) - staying).max())
    return SYNCHRONISATION + MESSAGE_PER_ELEMENT * busiest * topology.groups // topology.workers


@lru_cache(maxsize=32)
def _group_bounds(partition: Partition, topology: Topology) -> tuple[Integers, Integers, Integers]:
    """Each group's bounding box, and the elements that it holds."""
    occupied = partition.occupied
    group = topology.group[occupied.owner]
    rows = np.argsort(group, kind="stable")
    present, starts = np.unique(group[rows], return_index=True)
    lower = np.zeros((topology.group.max() + 1, len(partition.shape)), np.int64)
    upper, held = np.zeros_like(lower), np.zeros(len(lower), np.int64)
    lower[present] = np.minimum.reduceat(occupied.lower[rows], starts)
    upper[present] = np.maximum.reduceat(occupied.upper[rows], starts)
    held[present] = np.add.reduceat(occupied.volumes[rows], starts)
    return lower, upper, held
