"""The layouts that distfft proposes, by default and along a route."""

import itertools
import math
from collections.abc import Iterator, Sequence

from distfft.geometry.box import Shape
from distfft.geometry.partition import Partition, spread
from distfft.planner.problem import Problem
from distfft.planner.topology import Topology

# Pencils are tried on this many of the longest axes, which bounds the search in high dimensions.
PENCIL_AXES = 3


def default_partition(problem: Problem, shape: Shape, ranks: int) -> Partition:
    """Slabs, or pencils when ranks outnumber planes. The halved axis is the last to be cut."""
    axes = sorted(cuttable_axes(problem, shape, ranks), key=lambda a: (a in problem.axes, a == problem.halved_axis, a))
    count = 1
    while count < len(axes) and math.prod(shape[axis] for axis in axes[:count]) < ranks:
        count += 1
    return spread(shape, axes[:count], ranks)


def cuttable_axes(problem: Problem, shape: Shape, ranks: int) -> Sequence[int]:
    """A layout that the caller will hold keeps batch axes whole, unless that leaves ranks idle."""
    return problem.axes if math.prod(shape[axis] for axis in problem.axes) >= ranks else range(len(shape))


def balanced_with_whole(shape: Shape, whole_axis: int, topology: Topology) -> Iterator[Partition]:
    """Slabs and pencils that leave one axis whole, with neighbouring boxes in the same group."""
    others = [axis for axis, length in enumerate(shape) if axis != whole_axis and length > 1]
    # Otherwise later axes come first: a pass over several ends on its earliest, and hands those lines on uncut.
    longest = sorted(sorted(others, key=lambda axis: -shape[axis])[:PENCIL_AXES], reverse=not topology.keeps_rows)
    for axes in (*itertools.combinations(longest, 1), *itertools.permutations(longest, 2), others):
        yield spread(shape, axes, topology.workers).dealt_to(topology.workers_by_group)


def recut_with_whole(partition: Partition, axis: int) -> Iterator[Partition]:
    """The partition with its cuts along `axis` moved elsewhere."""
    if axis in partition.cut_axes:
        whole = [
            other for other, length in enumerate(partition.shape) if other not in partition.cut_axes and length > 1
        ]
        for other in sorted(whole, key=lambda other: -partition.shape[other])[:PENCIL_AXES]:
            yield partition.recut(axis, other)
