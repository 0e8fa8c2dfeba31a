"""The bricks that rocFFT's own distributed plan is given. Many others give wrong numbers with a success status.

Known to be right, with one dense, non-empty brick per participant and never in place:
- complex plans in which each side has a whole transformed axis that the other side cuts, with the batch whole;
- any plan in slabs along the slowest axis, in the participants' order. rocFFT gathers those on one device.
"""

import math
from typing import NamedTuple

import numpy as np

from distfft.geometry.box import Box, Shape
from distfft.geometry.partition import Partition, spread
from distfft.geometry.strides import Order
from distfft.planner.problem import Problem, Topology

MOST_AXES = 3


class Arrangement(NamedTuple):
    batch_axes: Order
    axes: Order  # transformed, slowest first
    space: Partition
    spectrum: Partition
    gathers: bool

    @property
    def order(self) -> Order:
        return self.batch_axes + self.axes

    def collapsed(self, box: Box, shape: Shape) -> Box:
        """In rocFFT's index space, which has one batch axis. Only the slowest batch axis may be cut."""
        batch = [shape[axis] for axis in self.batch_axes] or [1]
        first, last = (
            [corner[axis] for axis in self.batch_axes] or [end] for corner, end in ((box.lower, 0), (box.upper, 1))
        )
        start = int(np.ravel_multi_index(first, batch))
        stop = start + math.prod(high - low for low, high in zip(first, last, strict=True))
        return Box((start, *(box.lower[axis] for axis in self.axes)), (stop, *(box.upper[axis] for axis in self.axes)))


def refusal(problem: Problem) -> str | None:
    """Why rocFFT cannot run this as one plan."""
    if len(problem.operations) > MOST_AXES:
        return f"rocFFT's plans have at most {MOST_AXES} dimensions"
    if not all(operation.is_plain for operation in problem.operations):
        return "rocFFT has no cosine, sine or truncated transforms"
    if not problem.operations or problem.operations[0].length == 1:
        return "the transform's last length is 1"
    return None


def arrange(problem: Problem, space: Partition, spectrum: Partition, topology: Topology) -> Arrangement:
    """Keeps the caller's bricks where they are safe. Participants are the ranks, or a lone rank's devices."""
    axes = tuple(operation.axis for operation in reversed(problem.operations))
    batch_axes = tuple(axis for axis in range(len(problem.shape)) if axis not in axes)
    count = topology.ranks if topology.ranks > 1 else topology.workers
    given = space.occupied, spectrum.occupied
    if problem.halved_axis is not None or len(axes) == 1 or count == 1:
        slowest = next(axis for axis in batch_axes + axes if problem.shape[axis] > 1)
        count = min(count, problem.spectrum_shape[slowest])
        space, spectrum = (
            side if _one_each(side, count) and _in_order(side, slowest) else spread(side.shape, [slowest], count)
            for side in given
        )
        return Arrangement(batch_axes, axes, space, spectrum, gathers=count > 1)
    count = min(count, sorted(problem.shape[axis] for axis in axes)[-2])
    slabs = [spread(problem.shape, [axis], count) for axis in axes if problem.shape[axis] >= count]
    spaces, spectra = ([side] * (_one_each(side, count) and set(side.cut_axes) <= set(axes)) + slabs for side in given)
    space, spectrum = next((one, other) for one in spaces for other in spectra if _transposable(one, other, axes))
    return Arrangement(batch_axes, axes, space, spectrum, gathers=False)


def _one_each(side: Partition, count: int) -> bool:
    return side.owner.tolist() == list(range(count))


def _in_order(side: Partition, axis: int) -> bool:
    return set(side.cut_axes) <= {axis} and bool((np.diff(side.lower[:, axis]) > 0).all())


def _transposable(one: Partition, other: Partition, axes: Order) -> bool:
    cuts, other_cuts = set(one.cut_axes), set(other.cut_axes)
    # rocFFT makes an axis that both sides cut whole by cutting another, which must have room for every brick.
    room = all(any(one.shape[axis] >= len(one.owner) for axis in axes if axis != both) for both in cuts & other_cuts)
    return bool(cuts - other_cuts and other_cuts - cuts and room)
