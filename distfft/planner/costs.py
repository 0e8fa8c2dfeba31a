"""What visiting a layout costs, in rough nanoseconds. They are integers, so that every worker finds the same route."""

import math
from fractions import Fraction
from functools import lru_cache

import numpy as np

from distfft.geometry.dtypes import DType
from distfft.geometry.partition import Integers, Partition
from distfft.planner.problem import Problem
from distfft.planner.topology import Topology

PASS_PER_ELEMENT = 4
AXIS_PER_ELEMENT = 2
MESSAGE_PER_ELEMENT = 8
SYNCHRONISATION = 5_000
# A row that is cut ends in a part of a vector and of a cache line, on both sides of the reshape.
CUT_PER_ROW, MOST_COMPONENTS = 48, 9
# Rows that are shorter still cost no more. In a plane they have no other cut, and are transposed.
SHORT_ROW, SHORT_ROW_IN_PLANE = 6, 24


def weight_of(problem: Problem, dtype: DType) -> Fraction:
    """What an element counts for. A real line costs as much as its half spectrum."""
    if (axis := problem.halved_axis) is None or dtype.kind == "c":
        return Fraction(1)
    return Fraction(problem.shape[axis] // 2 + 1, problem.shape[axis])


def pass_cost(partition: Partition, weight: Fraction, axes: int, topology: Topology) -> int:
    load, cutting = int(int(partition.loads.max()) * weight), 0
    last = max(partition.cut_axes, default=None)
    # A few components after the cut axis only lengthen its rows.
    if topology.keeps_rows and last is not None and math.prod(partition.shape[last + 1 :]) <= MOST_COMPONENTS:
        least = SHORT_ROW if last > 1 else SHORT_ROW_IN_PLANE
        cutting = load * CUT_PER_ROW // max(math.prod(map(int, partition.least_extents[last:])), least)
    return load * (PASS_PER_ELEMENT + AXIS_PER_ELEMENT * axes) + cutting


def reshape_cost(source: Partition, target: Partition, weight: Fraction, topology: Topology) -> int:
    if topology.groups == 1:
        return SYNCHRONISATION
    (low_a, high_a, held_a) = _group_bounds(source, topology)
    (low_b, high_b, held_b) = _group_bounds(target, topology)
    # Bounding boxes stand in for the exact overlaps, whose number grows with the square of the job.
    common = np.maximum(np.minimum(high_a, high_b) - np.maximum(low_a, low_b), 0).prod(axis=1)
    staying = np.minimum(common, np.minimum(held_a, held_b))
    busiest = int(int((np.maximum(held_a, held_b) - staying).max()) * weight)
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
