"""The bricks that rocFFT's own distributed plan is given, and the moves between those and the caller's.

Many layouts give wrong numbers with a success status. These are known to be right, with one dense, non-empty brick per
participant and never in place:
- complex plans in which each side has a whole transformed axis that the other side cuts, with the batch whole;
- any plan in slabs along the slowest axis, in the participants' order. rocFFT gathers those on one device;
- from rocFFT 1.0.38, real plans in which each axis is whole on one side, and the real axis on the space side.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from distfft.geometry.box import Box, Shape
from distfft.geometry.dtypes import DType
from distfft.geometry.partition import Partition, spread
from distfft.geometry.strides import Order
from distfft.planner.problem import Problem
from distfft.planner.route import moving_route
from distfft.planner.topology import Topology
from distfft.runtime.report import bricks_text, compose
from distfft.runtime.specification import PlanSpec

MOST_AXES = 3


class Arrangement(NamedTuple):
    """The order of axes and the bricks in which rocFFT sees a transform."""

    batch_axes: Order
    axes: Order  # transformed, slowest first
    space: Partition
    spectrum: Partition
    gathers: bool

    @property
    def order(self) -> Order:
        return self.batch_axes + self.axes

    @property
    def has_fields(self) -> bool:
        """Whether rocFFT is told of bricks. A lone one is a plain array to it."""
        return len(self.space.owner) > 1

    def collapsed(self, box: Box, shape: Shape) -> Box:
        """Returns the box in rocFFT's index space, which has one batch axis. Only the slowest batch axis may be cut."""
        batch = [shape[axis] for axis in self.batch_axes] or [1]
        first, last = (
            [corner[axis] for axis in self.batch_axes] or [end] for corner, end in ((box.lower, 0), (box.upper, 1))
        )
        start = int(np.ravel_multi_index(first, batch))
        stop = start + math.prod(high - low for low, high in zip(first, last, strict=True))
        return Box((start, *(box.lower[axis] for axis in self.axes)), (stop, *(box.upper[axis] for axis in self.axes)))


def refusal(spec: PlanSpec) -> str | None:
    """Returns why rocFFT cannot run this as one plan, or None."""
    problem = spec.problem
    if len(spec.routes) > 1:
        return "rocFFT ignores all fields but the first"
    if spec.borrows:
        return "rocFFT allocates its own workspace"
    if len(problem.operations) > MOST_AXES:
        return f"rocFFT's plans have at most {MOST_AXES} dimensions"
    if not all(operation.is_plain for operation in problem.operations):
        return "rocFFT has no cosine, sine, padded or truncated transforms"
    if not problem.operations or problem.operations[0].length == 1:
        return "the transform's last length is 1"
    return None


def arrange(
    problem: Problem, space: Partition, spectrum: Partition, topology: Topology, distributes_real: bool
) -> Arrangement:
    """Keeps the caller's bricks where they are safe. Participants are the ranks, or a lone rank's devices."""
    axes = tuple(operation.axis for operation in reversed(problem.operations))
    batch_axes = tuple(axis for axis in range(len(problem.shape)) if axis not in axes)
    count = topology.ranks if topology.ranks > 1 else topology.workers
    given = space.occupied, spectrum.occupied
    real = problem.halved_axis is not None
    if real and distributes_real and len(axes) > 1 and (pair := _real_slabs(given, axes, count)):
        return Arrangement(batch_axes, axes, *pair, gathers=False)
    if real or len(axes) == 1 or count == 1:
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


def _real_slabs(given: tuple[Partition, Partition], axes: Order, count: int) -> tuple[Partition, Partition] | None:
    """Each axis must be whole on one side, and the real one on the space side."""
    spaces, spectra = (
        [side] * (_one_each(side, count) and set(side.cut_axes) <= set(cuttable))
        + [spread(side.shape, [axis], count) for axis in cuttable if side.shape[axis] >= count]
        for side, cuttable in zip(given, (axes[:-1], axes), strict=True)
    )
    pairs = ((one, other) for one in spaces for other in spectra if not set(one.cut_axes) & set(other.cut_axes))
    return next(pairs, None) if count > 1 else None


def _one_each(side: Partition, count: int) -> bool:
    return side.owner.tolist() == list(range(count))


def _in_order(side: Partition, axis: int) -> bool:
    return set(side.cut_axes) <= {axis} and bool((np.diff(side.lower[:, axis]) > 0).all())


def _transposable(one: Partition, other: Partition, axes: Order) -> bool:
    cuts, other_cuts = set(one.cut_axes), set(other.cut_axes)
    # rocFFT makes an axis that both sides cut whole by cutting another, which must have room for every brick.
    room = all(any(one.shape[axis] >= len(one.owner) for axis in axes if axis != both) for both in cuts & other_cuts)
    return bool(cuts - other_cuts and other_cuts - cuts and room)


@dataclass(frozen=True, eq=False)
class RocfftPlanSpec:
    """rocFFT's plan, between two schedules that only move, convert and call back."""

    own: PlanSpec  # distfft's own route between the same bricks
    distributes_real: bool = False

    @cached_property
    def arrangement(self) -> Arrangement:
        own = self.own
        return arrange(
            own.problem, own.routes[0][0].before, own.routes[0][-1].after, own.topology, self.distributes_real
        )

    @cached_property
    def space_side(self) -> PlanSpec:
        return self._moving(self.own.routes[0][0].before, self.arrangement.space, self.own.problem.dtype)

    @cached_property
    def spectrum_side(self) -> PlanSpec:
        return self._moving(self.arrangement.spectrum, self.own.routes[0][-1].after, self.own.problem.spectrum_dtype)

    def _moving(self, source: Partition, target: Partition, dtype: DType) -> PlanSpec:
        return replace(self.own, routes=(moving_route(source, target, dtype),), auxiliary=True)

    @property
    def workspace_bytes(self) -> int:
        """Not counting what rocFFT allocates."""
        own, workers = self.own, self.own.topology.workers_of(self.own.rank)
        sides = (self.arrangement.space, own.problem.dtype), (self.arrangement.spectrum, own.problem.spectrum_dtype)
        bricks = sum(
            box.volume * dtype.itemsize for side, dtype in sides for each in workers for box in side.boxes_of(each)
        )
        return bricks + self.space_side.workspace_bytes + self.spectrum_side.workspace_bytes

    def report(self, rocfft_takes_callbacks: bool) -> str:
        arrangement, topology = self.arrangement, self.own.topology
        gathered = "; it gathers them on one device" if arrangement.gathers else ""
        moves = [len(side.routes[0]) > 1 for side in (self.space_side, self.spectrum_side)]
        first = "move the space bricks to a layout that is safe for rocFFT" if moves[0] else "copy the space bricks"
        stages = [
            f"distfft: {first}",
            f"rocFFT's own plan, along axes {arrangement.axes}: from {bricks_text(arrangement.space, topology)}, "
            f"to {bricks_text(arrangement.spectrum, topology)}{gathered}",
            f"distfft: {'move the result to the spectrum bricks' if moves[1] else 'copy to the spectrum bricks'}",
        ]
        callbacks = "distfft applies them and the scale, fused into stages 1 and 3"
        if rocfft_takes_callbacks:
            callbacks = f"rocFFT gets those that ignore position and are the same on all bricks; otherwise {callbacks}"
        return compose([self.space_side, self.spectrum_side], stages, self.workspace_bytes, callbacks)
