"""Breaks a pass into sweeps over its box: generated transforms, calls of the vendor's library, and copies.

Between sweeps the data lies in one dense or strided work array. That is the target if it can be, else the source if
that is plan memory, else scratch memory, which takes the box a chunk at a time.
"""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from distfft.callbacks.expression import Node
from distfft.geometry.box import Box, with_length
from distfft.geometry.dtypes import DType
from distfft.geometry.strides import Order, lay_out, round_up
from distfft.gpu.ends import Base, End, Piece
from distfft.gpu.kernels.copies import copy_launches, pick_launches
from distfft.gpu.kernels.launch import Launch
from distfft.gpu.kernels.lines import NARROW_RUN, UNCACHED_BYTES, Lines, Pair, line_launches, line_shape, paired
from distfft.gpu.library import MOST_AXES, LibraryCall, embedded, library_call
from distfft.planner.problem import Operation

# Scratch takes this share of a box, but no less than keeps a device busy.
CHUNKS, LEAST_CHUNK_BYTES = 8, 2**24
# A library call that is repeated on less than this costs more in launches than a copy to a better layout.
LEAST_RUN_BYTES = 2**22
# The library does a smaller plane in one trip through memory.
LEAST_PLANE_BYTES = 2**16
# A split line's table of twiddles is as long as the line.
LONGEST_SPLIT = 2**18

Sweep = Launch | Pair | LibraryCall
Operations = tuple[Operation, ...]
Unit = Lines | Operations  # a generated kernel, or what the library does in one call


Generates = Literal["never", "where it pays", "always"]


class Policy(NamedTuple):
    """When kernels are generated, and what they and the library can do."""

    generates: Generates
    library_keeps_input: bool
    shared_bytes: int


class Sweeps(NamedTuple):
    sweeps: list[Sweep]
    scratch_bytes: int


def plan_sweeps(source: End, target: End, operations: Operations, overlapping: bool, policy: Policy) -> Sweeps:
    """Returns the sweeps from one end to the other. `overlapping` ends hold each line in the same place.

    An operation that is not plain comes alone, and so does a filter's pair of opposite ones.
    """
    if not operations:
        return Sweeps(list(_copy(source, target)), 0)
    first = operations[0]
    if first.inverse != operations[-1].inverse:
        filtering = Lines.whole(first)._replace(filters=True)
        return Sweeps(list(line_launches(filtering, source, target, policy.shared_bytes)), 0)
    if not first.is_plain:
        lines = as_one_kernel(first, source, policy)
        return (
            Sweeps(list(line_launches(lines, source, target, policy.shared_bytes)), 0)
            if lines
            else _embedded(first, source, target)
        )
    planner = _Planner(source, operations, target, overlapping, policy)
    if policy.generates != "always" and not planner.outruns_library and (direct := planner.in_one_call()):
        return Sweeps([direct], 0)
    return planner.in_sweeps()


class _Planner:
    """Plans plain Fourier transforms along any axes."""

    def __init__(self, source: End, operations: Operations, target: End, overlapping: bool, policy: Policy) -> None:
        self.source, self.operations, self.target = source, operations, target
        self.overlapping, self.policy = overlapping, policy
        self.real = next((operation for operation in operations if operation.is_real), None)
        self.spectral = source if self.real and self.real.inverse else target
        self.dtype = np.promote_types(operations[0].dtype_in, np.complex64)
        self.units = split_into_units(operations, source, policy)

    @property
    def outruns_library(self) -> bool:
        """On an array larger than the cache, generated kernels were measured to win on three axes, or on a pair."""
        whole = all(isinstance(unit, Lines) and unit.repeats == 1 for unit in self.units)
        if not whole or self.spectral.box.volume * self.dtype.itemsize < UNCACHED_BYTES:
            return False
        large = math.prod(each.length for each in self.operations) * self.dtype.itemsize >= LEAST_PLANE_BYTES
        return len(self.units) >= 3 or (large and not self.real and isinstance(self.in_sweeps().sweeps[0], Pair))

    def in_one_call(self) -> LibraryCall | None:
        if (
            len(self.operations) > MOST_AXES
            or self.source.nodes
            or self.target.nodes
            or not self._readable(self.source)
        ):
            return None
        if self.real and (self.real.inverse or self.overlapping):
            return None
        call = library_call(self.operations, self.source, self.target, in_place=self.overlapping)
        return call if call and call.runs == 1 else None

    def in_sweeps(self) -> Sweeps:
        source, target, first = self.source, self.target, self.units[0]
        if len(self.units) == 1 and isinstance(first, Lines):
            return Sweeps(list(line_launches(first, source, target, self.policy.shared_bytes)), 0)
        apart = isinstance(first, Lines) and first.first_half
        candidates = [] if apart and self.overlapping else [target]
        candidates += [source] if source.main.base.may_be_overwritten and not apart else []
        for work in candidates:
            if work.dtype == self.dtype and work.is_near_array and self._library_runs(work) <= self._most_runs:
                return Sweeps(list(self._through(source, work.plain, target)), 0)
        sweeps: list[Sweep] = []
        size = 0
        for source, target in _chunks(
            self.source, self.target, self.operations, self.spectral.box.volume * self.dtype.itemsize
        ):
            box = (source if self.spectral is self.source else target).box
            work = min((_scratch(box, order, self.dtype) for order in self._orders()), key=self._library_runs)
            sweeps += self._through(source, work, target)
            size = max(size, box.volume * self.dtype.itemsize)
        return Sweeps(sweeps, size)

    @property
    def _most_runs(self) -> int:
        return max(len(self.units), self.spectral.box.volume * self.dtype.itemsize // LEAST_RUN_BYTES)

    def _readable(self, end: End) -> bool:
        return not end.nodes and (self.policy.library_keeps_input or end.main.base.may_be_overwritten)

    def _library_runs(self, work: End) -> float:
        runs = 0.0
        for unit in self.units:
            if not isinstance(unit, Lines):
                call = library_call(unit, *self._views(unit, work), in_place=True)
                # A real line must lie in the place of its half spectrum.
                fits = not any(op.is_real and work.main.strides[op.axis] != self.dtype.itemsize for op in unit)
                runs += math.inf if not fits else 0 if unit[0].length == 1 else call.runs if call else math.inf
        return runs

    def _views(self, unit: Operations, work: End) -> tuple[End, End]:
        if not unit[0].is_real:
            return work, work
        return (work, work.as_real(unit[0])) if unit[0].inverse else (work.as_real(unit[0]), work)

    def _orders(self) -> list[Order]:
        """The source's own order, and those in which the library's axes lie together."""
        natural = self.source.main.order
        library = [op.axis for unit in self.units if not isinstance(unit, Lines) for op in unit]
        others = [axis for axis in natural if axis not in library]
        if not (self.real and self.real.inverse):
            return [natural, (*others, *reversed(library))]
        # The real axis is then a call of its own, and a batch axis to the others.
        return [natural, (*library[:-1], *others, *library[-1:]), (*others, *library)]

    def _through(self, source: End, work: End, target: End) -> Iterator[Sweep]:
        here, left, limit = source, list(self.units), self.policy.shared_bytes
        while left:
            unit, last = left.pop(0), not left
            if isinstance(unit, Lines):
                then = left[0] if left and isinstance(left[0], Lines) else None
                if then and (pair := paired(unit, then, here, work, work if left[1:] else target, limit)):
                    yield pair
                    del left[0]
                else:
                    yield from line_launches(unit, here, work if left else target, limit)
                if not left:
                    return
                here = work
                continue
            before, after = self._views(unit, work)
            to_real, trivial = after.dtype.kind == "f", unit[0].length == 1
            # The library may read the source or write the target itself, which saves a copy.
            reads = here != before and self._readable(here) and not (to_real or self.overlapping)
            if reads and (call := library_call(unit, here, after, in_place=False)):
                yield call
            else:
                yield from _copy(here, before)
                if to_real or trivial:
                    yield from _keep_real_modes(unit[0], work)
                writes = last and not (target.nodes or self.overlapping or target == after)
                if writes and (call := library_call(unit, before, target, in_place=False)):
                    yield call
                    return
                if not trivial:
                    call = library_call(unit, before, after, in_place=True)
                    assert call is not None
                    yield call
            here = after
        yield from _copy(here, target)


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
        work = _scratch(
            Box(source.box.lower, with_length(source.box.upper, axis, transform.length)), order, transform.dtype
        )
        start = round_up(work.box.volume * work.dtype.itemsize)
        # Picking needs a whole line in one array, and would call a callback twice.
        reading, writing = (
            end if len(end.pieces) == 1 and not end.nodes else _scratch(end.box, order, dtype, start)
            for end, dtype in ((source, operation.dtype_in), (target, operation.dtype_out))
        )
        sweeps += [*_copy(source, reading), *pick_launches(reading, work, before)]
        sweeps += filter(None, [library_call((transform,), work, work, in_place=True)])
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


def fused_ends(source: End, operations: Operations, policy: Policy) -> tuple[bool, bool]:
    """Whether the load and the store function run inside a sweep that the pass needs anyway."""
    units = split_into_units(operations, source, policy)
    return (isinstance(units[0], Lines), isinstance(units[-1], Lines)) if units else (True, True)


def split_into_units(operations: Operations, source: End, policy: Policy) -> list[Unit]:
    """Decides who transforms each axis, a generated kernel or the library, and in which order.

    A real axis stays first, or last in the inverse. Generated kernels go outside the rest, next to the callbacks.
    """
    real = [operation for operation in operations if operation.is_real]
    head, tail = (real, []) if real and not real[0].inverse else ([], real)
    plans = {operation: _generated(operation, source, policy) for operation in operations}
    middle = [operation for operation in operations if not operation.is_real]
    # Only the first operation can be split, since only it is sure to work out of place.
    split = [] if head else [operation for operation in middle if len(plans[operation]) > 1][:1]
    for operation in operations:
        if operation not in split and len(plans[operation]) > 1:
            plans[operation] = _generated(operation, source, policy, may_split=False)
    generated = split + [operation for operation in middle if plans[operation] and operation not in split]
    opening = generated[: 0 if head else 1]
    library = [operation for operation in middle if not plans[operation]]
    units: list[Unit] = []
    for operation in head + opening + library + generated[len(opening) :] + tail:
        group = units[-1] if units and not isinstance(units[-1], Lines) else None
        if plans[operation]:
            units += plans[operation]
        elif group and len(group) < MOST_AXES and not operation.is_real and group[0].length > 1:
            units[-1] = (*group, operation)
        else:
            units.append((operation,))
    return units


def as_one_kernel(operation: Operation, source: End, policy: Policy) -> Lines | None:
    return next(iter(_generated(operation, source, policy, may_split=False)), None)


def filters_in_one_kernel(operation: Operation, policy: Policy) -> bool:
    """Whether one kernel can go there and back along that axis, however the lines lie in memory."""
    if policy.generates == "never" or operation.kind != "fft" or operation.truncates:
        return False
    itemsize = operation.dtype.itemsize
    shape = line_shape(operation.length, itemsize, itemsize, policy.shared_bytes)
    return shape is not None and shape.lines * itemsize >= NARROW_RUN


def _generated(operation: Operation, source: End, policy: Policy, *, may_split: bool = True) -> list[Lines]:
    """Returns the kernels for an operation, or none if the library must do it."""
    if policy.generates == "never" or not operation.is_fourier:
        return []
    whole = Lines.whole(operation)
    itemsize, across = whole.dtype.itemsize, source.main.order[-1] != operation.axis
    shape = line_shape(whole.points, itemsize, itemsize * across, policy.shared_bytes)
    if shape and (not across or shape.lines * itemsize >= NARROW_RUN):
        return [whole]
    if may_split and operation.kind == "fft" and operation.is_plain and operation.length <= LONGEST_SPLIT:
        short = max(factor for factor in range(1, math.isqrt(operation.length) + 1) if operation.length % factor == 0)
        long = operation.length // short
        if short > 1 and all(line_shape(points, itemsize, itemsize, policy.shared_bytes) for points in (short, long)):
            return [Lines(operation, long, short, first_half=True), Lines(operation, short, long)]
    return [whole] if shape and not across else []
