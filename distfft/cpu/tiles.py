"""How a pass is cut into blocks, sweeps and tiles. Arithmetic on sizes and strides only.

Between the sweeps of a pass over several axes, a block stays in cache. A tile is wide enough that memory is read and
written in long runs, and small enough for the second-level cache.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from distfft.cpu.engine import Engine
from distfft.geometry.box import Shape, with_length
from distfft.geometry.strides import CACHE_LINE, lay_out, padded, round_up
from distfft.planner.problem import Operation
from distfft.planner.steps import Pass

RUN_BYTES = 512
LEAST_TILE_BYTES = 64 * 1024
MOST_TILE_BYTES = 512 * 1024
LEAST_BLOCK_BYTES = 128 * 1024
# Lines that pass through scratch at both ends lose nothing by being grouped, and short ones save calls.
SCRATCH_POINTS_PER_CALL = 256
# A copy with a callback calls it once per line, so it looks for an axis at least this long.
SHORT_LINE = 16


@dataclass(frozen=True)
class Access:
    """How one end of a pass lies in memory."""

    strides: Shape
    itemsize: int
    has_kernel: bool = False

    def fastest_first(self, extents: Shape) -> list[int]:
        moving = [axis for axis, extent in enumerate(extents) if extent > 1]
        return sorted(moving, key=lambda axis: (self.strides[axis] == 0, abs(self.strides[axis])))

    def faster_than(self, axes: Sequence[int], extents: Shape) -> list[int]:
        """The axes whose runs a walk along `axes` would break up."""
        return list(itertools.takewhile(lambda axis: axis not in axes, self.fastest_first(extents)))


@dataclass(frozen=True)
class Sweep:
    operation: Operation | None
    axis: int
    extents: Shape  # of a block, as this sweep reads it
    source: Access
    target: Access
    tile: Shape
    order: tuple[int, ...]
    group: int
    pitch: int
    # How far the output rows start before the input rows. An engine that needs separate input and output then
    # overwrites lines that it has just read.
    shift: int

    @property
    def rows_bytes(self) -> int:
        lines = math.prod(self.tile) // self.tile[self.axis]
        return round_up(round_up(lines, self.group) * self.pitch + self.shift)

    @property
    def kernel_rows_bytes(self) -> int:
        needed = self.source.has_kernel or self.target.has_kernel or (self.operation and self.operation.truncates)
        return round_up(self.group * self.pitch) if needed else 0


@dataclass(frozen=True)
class Tiling:
    block: Shape
    order: tuple[int, ...]
    sweeps: tuple[Sweep, ...]
    block_bytes: int

    @property
    def block_buffers(self) -> int:
        return min(len(self.sweeps) - 1, 2)

    @property
    def scratch_bytes(self) -> int:
        lines = max(sweep.rows_bytes + 2 * sweep.kernel_rows_bytes for sweep in self.sweeps)
        return self.block_buffers * self.block_bytes + lines


def tile_pass(step: Pass, source: Access, target: Access, engine_for: Callable[[Operation], Engine]) -> Tiling:
    extents = step.source.box.shape
    order = _complete(source.fastest_first(extents), len(extents))
    if not step.operations:
        itemsize = max(step.source.dtype.itemsize, step.target.dtype.itemsize)
        return Tiling(extents, order, (_copy_sweep(extents, source, target, itemsize),), 0)
    if step.filters:
        operations = _in_memory_order(step.operations[: step.before_pointwise], extents, source, source)
        operations += [operation.reversed() for operation in reversed(operations)]
    else:
        operations = _in_memory_order(step.operations, extents, source, target)
    points = max(engine_for(operation).points_per_call for operation in operations)
    block = extents if len(operations) == 1 else _block(operations, extents, source, target, points)
    sweeps, block_bytes, extents = [], 0, block
    for operation, following in itertools.zip_longest(operations, operations[1:]):
        after = with_length(extents, operation.axis, operation.length_out)
        written = target
        if following:
            # Lines are written as they come, and the next axis is the slowest.
            others = [axis for axis in reversed(order) if axis not in (operation.axis, following.axis)]
            itemsize = operation.dtype_out.itemsize
            strides, size = lay_out(
                after, (*others, *dict.fromkeys((following.axis, operation.axis))), itemsize, pad=True
            )
            written, block_bytes = (
                Access(strides, itemsize, has_kernel=following.inverse != operation.inverse),
                max(block_bytes, round_up(size)),
            )
        sweeps.append(_transform_sweep(operation, extents, source, written, engine_for(operation)))
        source, extents = replace(written, has_kernel=False), after
    return Tiling(block, order, tuple(sweeps), block_bytes)


def _in_memory_order(
    operations: Sequence[Operation], extents: Shape, source: Access, target: Access
) -> list[Operation]:
    """Starts with the source's fastest axis and ends with the target's, which then need no transposing."""
    first, last = source.fastest_first(extents)[:1], target.fastest_first(extents)[:1]

    def place(operation: Operation) -> int:
        if operation.is_real:
            return 2 if operation.inverse else -2
        return -1 if operation.axis in first else int(operation.axis in last)

    return sorted(operations, key=place)


def _block(operations: Sequence[Operation], extents: Shape, source: Access, target: Access, points: int) -> Shape:
    axes = list(dict.fromkeys(operation.axis for operation in operations))
    block = [extent if axis in axes else 1 for axis, extent in enumerate(extents)]
    for end in source, target:
        _widen(block, extents, end.faster_than(axes, extents), 2 * CACHE_LINE // end.itemsize)
    order = [*axes, *(axis for axis in source.fastest_first(extents) if axis not in axes)]
    _widen(block, extents, order, max(points, LEAST_BLOCK_BYTES // operations[0].dtype_out.itemsize))
    return tuple(block)


def _transform_sweep(operation: Operation, extents: Shape, source: Access, target: Access, engine: Engine) -> Sweep:
    pitch = padded(round_up(operation.line_bytes, max(operation.dtype_in.itemsize, operation.dtype_out.itemsize)))
    points = engine.points_per_call
    if all(end.faster_than([operation.axis], extents) for end in (source, target)):
        points = max(points, SCRATCH_POINTS_PER_CALL)
    per_call = -(-points // operation.length)
    tile, order = _tile(operation.axis, operation.length_in, extents, source, target, pitch, per_call)
    lines = math.prod(tile) // operation.length_in
    group = -(-lines // max(1, lines // per_call))
    shift = 0 if engine.works_in_place else group * pitch
    return Sweep(operation, operation.axis, extents, source, target, tile, order, group, pitch, shift)


def _copy_sweep(extents: Shape, source: Access, target: Access, itemsize: int) -> Sweep:
    least = SHORT_LINE if source.has_kernel or target.has_kernel else 1
    axis = max(target.fastest_first(extents), key=lambda axis: min(extents[axis], least), default=0)
    length = min(extents[axis], LEAST_TILE_BYTES // itemsize)
    pitch = padded(length * itemsize)
    tile, order = _tile(axis, length, extents, source, target, pitch, 1)
    return Sweep(None, axis, extents, source, target, tile, order, 1, pitch, pitch)


def _tile(
    axis: int, length: int, extents: Shape, source: Access, target: Access, pitch: int, least_lines: int
) -> tuple[Shape, tuple[int, ...]]:
    """A tile's shape, and the order in which to visit axes."""
    tile = list(with_length((1,) * len(extents), axis, length))
    transposed = [(end, axes) for end in (source, target) if (axes := end.faster_than([axis], extents))]
    lines = MOST_TILE_BYTES // pitch
    if len({axes[0] for _, axes in transposed}) > 1:
        lines = math.isqrt(lines)
    for end, axes in transposed:
        least = (2 if pitch <= MOST_TILE_BYTES else 1) * CACHE_LINE // end.itemsize
        _widen(tile, extents, axes, max(least, min(lines, RUN_BYTES // end.itemsize)))
    wishes = [other for _, axes in transposed for other in axes] + source.fastest_first(extents)
    order = _complete([axis, *wishes], len(extents))
    _widen(tile, extents, order[1:], max(least_lines, LEAST_TILE_BYTES // pitch))
    return tuple(tile), order


def _widen(part: list[int], extents: Shape, axes: Sequence[int], elements: int) -> None:
    """Grows `part` along `axes`, in their order, until it spans about that many elements of them."""
    for axis in axes:
        if elements <= 1:
            return
        # Equal parts, so that the last is no sliver, in whole cache lines.
        width = -(-extents[axis] // -(-extents[axis] // elements))
        part[axis] = min(extents[axis], max(part[axis], round_up(width, 8) if width > 4 else width))
        elements = -(-elements // part[axis]) if part[axis] == extents[axis] else 1


def _complete(axes: Sequence[int], ndim: int) -> tuple[int, ...]:
    return tuple(dict.fromkeys([*axes, *range(ndim)]))
