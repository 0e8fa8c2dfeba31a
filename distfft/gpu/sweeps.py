"""Breaks a pass into sweeps over its box: generated transforms, calls of the vendor's library, and copies.

Between sweeps the data lies in one dense or strided work array. That is the target if it can be, else the source if
that is plan memory, else scratch memory, which takes the box a chunk at a time.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from distfft.callbacks.expression import NOTHING, Node
from distfft.geometry.box import Box
from distfft.geometry.dtypes import DType
from distfft.geometry.strides import Order, lay_out, round_up
from distfft.gpu.ends import Base, End, Piece
from distfft.gpu.folding import Tiling, tiling
from distfft.gpu.kernels.copies import copy_launches, pick_launches
from distfft.gpu.kernels.launch import Launch
from distfft.gpu.kernels.lines import line_launches
from distfft.gpu.kernels.pairs import UNCACHED_BYTES, Pair, paired
from distfft.gpu.kernels.shapes import fits
from distfft.gpu.kernels.tiles import Factor, Tile
from distfft.gpu.library import MOST_AXES, LibraryCall, embedded, library_call
from distfft.planner.problem import Operation

# Scratch takes this share of a box, but no less than keeps a device busy.
CHUNKS, LEAST_CHUNK_BYTES = 8, 2**24
# A library call that is repeated on less than this costs more in launches than a copy to a better layout.
LEAST_RUN_BYTES = 2**22
# Lines that lie across memory are worth one sweep if a tile holds this many bytes of them side by side.
NARROW_RUN = 32
# That the library transforms at the speed of a copy.
LONGEST_ROW_BYTES = 2**16

Sweep = Launch | Pair | LibraryCall
Operations = tuple[Operation, ...]
Generates = Literal["never", "where it pays", "always"]


class Policy(NamedTuple):
    """When kernels are generated, and what they and the library can do."""

    generates: Generates
    library_keeps_input: bool
    shared_bytes: int
    library_interleaves_any: bool = False


class Sweeps(NamedTuple):
    sweeps: list[Sweep]
    scratch_bytes: int


def plan_sweeps(source: End, target: End, operations: Operations, overlapping: bool, policy: Policy) -> Sweeps:
    """Returns the sweeps from one end to the other. `overlapping` ends hold each line in the same place.

    An operation that is not plain comes alone, and so does a filter's pair of opposite ones.
    """
    if not operations:
        return Sweeps(list(_copy(source, target)), 0)
    first, filters = operations[0], operations[0].inverse != operations[-1].inverse
    if filters or not first.is_plain:
        # A C++ callback might count its calls, and a cosine or sine transform reads some elements twice.
        if filters or (_fits(first, policy) and (first.is_fourier or source.dtype != NOTHING)):
            return Sweeps(list(line_launches(Tile((Factor(first),), filters), source, target, policy.shared_bytes)), 0)
        return _embedded(first, source, target)
    library = _LibraryPlanner(source, operations, target, overlapping, policy)
    if policy.generates == "where it pays" and _suits_library(source, operations) and (call := library.in_one_call()):
        return Sweeps([call], 0)
    if policy.generates != "never" and (generated := _generated(source, target, operations, overlapping, policy)):
        return generated
    return library.plan()


def _suits_library(source: End, operations: Operations) -> bool:
    """cuFFT transforms many complex rows whose length is a power of two as fast as they can be copied."""
    line, *others = operations
    rows = not others and line.kind == "fft" and source.main.order[-1] == line.axis
    large = source.box.volume * source.dtype.itemsize >= UNCACHED_BYTES
    return rows and large and line.length.bit_count() == 1 and line.line_bytes <= LONGEST_ROW_BYTES


def _fits(operation: Operation, policy: Policy) -> bool:
    return policy.generates != "never" and fits(operation, policy.shared_bytes)


def _generated(source: End, target: End, operations: Operations, overlapping: bool, policy: Policy) -> Sweeps | None:
    """Plain Fourier transforms along any axes, unless one does not fit in tiles."""
    limit, dtype = policy.shared_bytes, operations[0].spectrum_dtype
    tiled = partial(tiling, operations=operations, shared_limit=limit)
    # Ends that overlap need scratch memory to be folded, which only a line too long for a tile is worth.
    folds = not (overlapping and all(fits(each, limit, NARROW_RUN) for each in operations))
    if not (whole := tiled(source, target, folds=folds)):
        return None
    if len(whole.tiles) == 1:
        return Sweeps(list(line_launches(whole.tiles[0], source, target, limit)), 0)
    if not (whole.mirrors or (overlapping and whole.source.box != source.box)):
        for work in whole.target, *[whole.source] * source.main.base.may_be_overwritten:
            if work.dtype == dtype and work.is_near_array:
                return Sweeps(list(_tiled(whole, work.plain, limit)), 0)
    sweeps, size = list[Sweep](), 0
    for ends in _chunks(source, target, operations, whole.spectrum.box.volume * dtype.itemsize):
        chunk = tiled(*ends, folds=True)
        assert chunk
        # Half of a real line's first factor is an odd number, so it had better not lie fastest.
        like = next(end for end in (chunk.source, chunk.target) if (end is chunk.spectrum) != chunk.mirrors)
        sweeps += _tiled(chunk, _scratch(chunk.spectrum.box, like.main.order, dtype), limit)
        size = max(size, chunk.spectrum.box.volume * dtype.itemsize)
    return Sweeps(sweeps, size)


def _tiled(plan: Tiling, work: End, shared_limit: int) -> Iterator[Sweep]:
    here, left = plan.source, list(plan.tiles)
    while left:
        if left[1:] and (pair := paired(left[0], left[1], here, work, work if left[2:] else plan.target, shared_limit)):
            yield pair
            del left[:2]
        else:
            yield from line_launches(left.pop(0), here, work if left else plan.target, shared_limit)
        here = work


class _LibraryPlanner:
    """Plans plain Fourier transforms along any axes as calls of the library, with copies round them."""

    def __init__(self, source: End, operations: Operations, target: End, overlapping: bool, policy: Policy) -> None:
        self.source, self.operations, self.target = source, operations, target
        self.overlapping, self.policy = overlapping, policy
        self.real = next((operation for operation in operations if operation.is_real), None)
        self.spectral = source if self.real and self.real.inverse else target
        self.dtype = operations[0].spectrum_dtype
        self.units = _grouped(operations)
        self._call = partial(library_call, interleaves_any=policy.library_interleaves_any)

    def plan(self) -> Sweeps:
        source, target = self.source, self.target
        if direct := self.in_one_call():
            return Sweeps([direct], 0)
        for work in target, *[source] * source.main.base.may_be_overwritten:
            if work.dtype == self.dtype and work.is_near_array and self._runs(work) <= self._most_runs:
                return Sweeps(list(self._through(source, work.plain, target)), 0)
        sweeps, size = list[Sweep](), 0
        for ends in _chunks(source, target, self.operations, self.spectral.box.volume * self.dtype.itemsize):
            box = ends[self.spectral is target].box
            work = min((_scratch(box, order, self.dtype) for order in self._orders()), key=self._runs)
            sweeps += self._through(ends[0], work, ends[1])
            size = max(size, box.volume * self.dtype.itemsize)
        return Sweeps(sweeps, size)

    def in_one_call(self) -> LibraryCall | None:
        if len(self.operations) > MOST_AXES or self.target.nodes or not self._readable(self.source):
            return None
        if self.real and (self.real.inverse or self.overlapping):
            return None
        call = self._call(self.operations, self.source, self.target, in_place=self.overlapping)
        return call if call and call.runs == 1 else None

    @property
    def _most_runs(self) -> int:
        return max(len(self.units), self.spectral.box.volume * self.dtype.itemsize // LEAST_RUN_BYTES)

    def _readable(self, end: End) -> bool:
        return not end.nodes and (self.policy.library_keeps_input or end.main.base.may_be_overwritten)

    def _runs(self, work: End) -> float:
        runs = 0.0
        for unit in self.units:
            call = self._call(unit, *self._views(unit, work), in_place=True)
            # A real line must lie in the place of its half spectrum.
            apart = any(op.is_real and work.main.strides[op.axis] != self.dtype.itemsize for op in unit)
            runs += math.inf if apart else 0 if unit[0].length == 1 else call.runs if call else math.inf
        return runs

    def _views(self, unit: Operations, work: End) -> tuple[End, End]:
        if not unit[0].is_real:
            return work, work
        return (work, work.as_real(unit[0])) if unit[0].inverse else (work.as_real(unit[0]), work)

    def _orders(self) -> list[Order]:
        """The source's own order, and those in which the transformed axes lie together."""
        natural, axes = self.source.main.order, [operation.axis for operation in self.operations]
        others = [axis for axis in natural if axis not in axes]
        if not (self.real and self.real.inverse):
            return [natural, (*others, *reversed(axes))]
        # The real axis is then a call of its own, and a batch axis to the others.
        return [natural, (*axes[:-1], *others, axes[-1]), (*others, *axes)]

    def _through(self, here: End, work: End, target: End) -> Iterator[Sweep]:
        for unit in self.units:
            before, after = self._views(unit, work)
            to_real, trivial = after.dtype.kind == "f", unit[0].length == 1
            # The library may read the source or write the target itself, which saves a copy.
            reads = here != before and self._readable(here) and not (to_real or self.overlapping)
            if reads and (call := self._call(unit, here, after, in_place=False)):
                yield call
            else:
                yield from _copy(here, before)
                if to_real or trivial:
                    yield from _keep_real_modes(unit[0], work)
                writes = unit is self.units[-1] and not (target.nodes or self.overlapping or target == after)
                if writes and (call := self._call(unit, before, target, in_place=False)):
                    yield call
                    return
                if not trivial:
                    call = self._call(unit, before, after, in_place=True)
                    assert call is not None
                    yield call
            here = after
        yield from _copy(here, target)


def _grouped(operations: Operations) -> list[Operations]:
    """What the library does in one call. A real axis is first, or last in the inverse."""
    units: list[Operations] = []
    for operation in operations:
        if units and len(units[-1]) < MOST_AXES and not operation.is_real and units[-1][0].length > 1:
            units[-1] = (*units[-1], operation)
        else:
            units.append((operation,))
    return units


def _scratch(box: Box, order: Order, dtype: DType, offset: int = 0) -> End:
    return End.of(Piece(box, Base.SCRATCH, offset, lay_out(box.shape, order, dtype.itemsize, pad=False)[0]), dtype)


def _chunks(source: End, target: End, operations: Operations, size: int) -> Iterator[tuple[End, End]]:
    """`size` is what the whole box would take of scratch memory."""
    box, done = source.box, {operation.axis for operation in operations}
    free = [axis for axis in source.main.order if axis not in done]
    if not free:
        yield source, target
        return
    axis = max(free, key=lambda axis: min(box.shape[axis], CHUNKS))
    step = -(-box.shape[axis] // min(CHUNKS, max(1, size // LEAST_CHUNK_BYTES)))
    for lower in range(box.lower[axis], box.upper[axis], step):
        bounds = lower, min(lower + step, box.upper[axis])
        yield source.along(axis, *bounds), target.along(axis, *bounds)


def _embedded(operation: Operation, whole_source: End, whole_target: End) -> Sweeps:
    before, transform, after = embedded(operation)
    axis, sweeps, size = operation.axis, list[Sweep](), 0
    order = (*(other for other in whole_source.main.order if other != axis), axis)
    widened = whole_source.box.volume // operation.length_in * transform.line_bytes
    for source, target in _chunks(whole_source, whole_target, (operation,), widened):
        work = _scratch(source.box.resized(axis, transform.length), order, transform.dtype)
        start = round_up(work.box.volume * work.dtype.itemsize)
        # Picking needs a whole line in one array, and would call a callback twice.
        reading, writing = (
            end if len(end.pieces) == 1 and not end.nodes else _scratch(end.box, order, dtype, start)
            for end, dtype in ((source, operation.dtype_in), (target, operation.dtype_out))
        )
        sweeps += [*_copy(source, reading), *pick_launches(reading, work, before)]
        sweeps += filter(None, [library_call((transform,), work, work, in_place=True, interleaves_any=False)])
        sweeps += [*pick_launches(work, writing, after), *_copy(writing, target)]
        size = max(size, start + max(end.box.volume * end.dtype.itemsize for end in (reading, writing)))
    return Sweeps(sweeps, size)


def _copy(source: End, target: End) -> Iterator[Launch]:
    return copy_launches(source, target) if source != target or source.nodes or target.nodes else iter(())


def _keep_real_modes(operation: Operation, work: End) -> Iterator[Launch]:
    """NumPy ignores the imaginary parts of the zero and Nyquist modes. The libraries need them to be zero."""
    nodes = Node("value", work.dtype), Node("real", np.finfo(work.dtype).dtype, (0,)), Node("cast", work.dtype, (1,))
    for mode in {0, operation.length // 2 * (operation.length % 2 == 0)}:
        plane = work.along(operation.axis, mode, mode + 1)
        yield from copy_launches(plane._replace(nodes=nodes), plane)


def fused_ends(source: End, target: End, operations: Operations, policy: Policy) -> bool:
    """Whether the load and the store function run inside sweeps that the pass needs anyway."""
    if len(operations) == 1 and not operations[0].is_plain:
        return _fits(operations[0], policy)
    generates = policy.generates != "never"
    return not operations or (generates and bool(tiling(source, target, operations, policy.shared_bytes, folds=True)))


def filters_in_one_kernel(operation: Operation, policy: Policy) -> bool:
    """Whether one kernel can go there and back along that axis, however the lines lie in memory."""
    simple = operation.kind == "fft" and not operation.truncates
    return simple and policy.generates != "never" and fits(operation, policy.shared_bytes, NARROW_RUN)
