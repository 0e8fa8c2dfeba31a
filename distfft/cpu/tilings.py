"""Decides how a sweep is tiled: the axes that a tile takes, and those along which its lanes run."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from distfft.cpu.jit import Processor
from distfft.cpu.lengthwise import Lengthwise, lengthwise_ways
from distfft.cpu.sweeps import Item, Mapping, Piece, Sweep, View, evenly_divided
from distfft.cpu.tiles import operation_cost
from distfft.geometry.box import Shape, with_length
from distfft.geometry.dtypes import parts_in
from distfft.geometry.partition import Integers
from distfft.geometry.strides import CACHE_LINE
from distfft.planner.problem import Operation
from distfft.planner.steps import Folding

# A tile takes axes that it does not transform only up to this many elements, and a long one in parts of this length.
MOST_TILE_ELEMENTS, PART_LENGTH = 2048, 64
# With fewer elements, a tile takes several vectors of lines, to spread the cost of calling its kernels.
LEAST_TILE_ELEMENTS = 64
# In vector operations: a kernel's call, and for each element a map and a transposing copy.
CALL_COST, MAP_COST, TRANSPOSE_COST = 60.0, 6.0, 14.0
# The same for the load of one lane's entry in a table.
ENTRY_COST = 3.0
# Fitted factors of a lengthwise tile's cost: always, and where it cannot stream to a view that streams.
LENGTHWISE_SHARE, UNSTREAMED_COST = 0.85, 2.0
L1_BYTES = 48 * 1024
# The time of a tile in half vectors, over that in whole ones, and how few whole ones make it worth more kernels.
HALF_COST, FEW_VECTORS = 0.65, 4


class Dimension(NamedTuple):
    """One or more axes along which tiles follow each other, and how far each column moves from one to the next."""

    extent: int
    strides: Shape
    axis: int | None = None  # if it is only one


class Tiling(NamedTuple):
    cost: float  # in vector operations
    extents: dict[int, int]  # of a tile along the axes that it takes but does not transform
    lanes: Dimension
    outer: list[Dimension]  # the fastest first
    lengthwise: Lengthwise | None = None


class Columns:
    """Numbers the places that move from tile to tile: each set of strides in the sweep's pieces, and each index."""

    def __init__(self, sweep: Sweep) -> None:
        self._transformed, self._ndim = sweep.axes, len(sweep.box.shape)
        self.numbers: dict[tuple[Shape, bool], int] = {}
        for view in sweep.views + sweep.ahead:
            for piece in (view.main, *view.pieces):
                self.of(piece)
        for item in sweep.maps:
            for axis in item.axes:
                self.of_index(axis)
            for table in item.tables:
                self.with_strides(table.strides)

    def of(self, piece: Piece) -> int:
        return self.with_strides(piece.strides, moves=piece.moves)

    def of_index(self, axis: int) -> int:
        return self.with_strides(with_length((0,) * self._ndim, axis, 1))

    def along(self, axis: int, step: int = 1) -> Shape:
        return tuple(strides[axis] * step for strides, _ in self.numbers)

    def between_blocks(self, folding: Folding, ndim: int) -> Integers:
        """How far each column moves with a step along each axis of the pass."""
        moves = np.zeros((ndim, len(self.numbers)), np.int64)
        for axis in range(self._ndim):
            moves[folding[axis][0] if folding else axis] = [strides[axis] * moving for strides, moving in self.numbers]
        return moves

    def with_strides(self, strides: Shape, *, moves: bool = True) -> int:
        outer = tuple(0 if axis in self._transformed else stride for axis, stride in enumerate(strides))
        return self.numbers.setdefault((outer, moves), len(self.numbers))


def best_tiling(sweep: Sweep, processor: Processor) -> Tiling:
    """Chooses between vectors across the lines and along them."""
    return min([best_across(sweep, processor), *_lengthwise_tilings(sweep, processor)], key=lambda tiling: tiling.cost)


def best_across(sweep: Sweep, processor: Processor, extents: dict[int, int] | None = None) -> Tiling:
    """Chooses the axes that a tile takes, unless they are given, and those along which its lanes run."""
    columns = Columns(sweep)
    shape = sweep.box.shape
    lanes = processor.vector_bytes // sweep.real.itemsize
    line = math.prod(max(view.box.shape[axis] for view in sweep.views) for axis in sweep.axes)
    work = sum(_cost_of(item, processor) for item in sweep.body)
    tilings = []
    for taken in [extents] if extents is not None else _tile_extents(sweep, line):
        dimensions, elements = _dimensions(sweep, columns, taken), line * math.prod(taken.values())
        runs = [_run_length(view, {axis: view.box.shape[axis] for axis in sweep.axes} | taken) for view in sweep.views]
        for place, along in enumerate(dimensions or [Dimension(1, columns.along(0, 0))]):
            access = sum(
                _access_cost(view, along.strides[columns.of(view.main)], run, lanes)
                * math.prod(view.box.shape[axis] for axis in sweep.axes)
                / line
                for view, run in zip(sweep.views, runs, strict=True)
                if not view.main.is_zeros
            )
            access += sum(
                lanes * ENTRY_COST
                for each in sweep.maps
                for table in each.tables
                if along.strides[columns.with_strides(table.strides)] != table.dtype.itemsize
            )
            width = tile_width(elements, along.extent, lanes)
            per_vector = (work + access) * _crowding(elements, processor) + 3 * CALL_COST / (elements * width)
            vectors = line * math.prod(n for axis, n in enumerate(shape) if axis not in sweep.axes) / along.extent
            cost = per_vector * vectors * vectors_for(along.extent, sweep, processor)
            # Lanes along a slow axis leave the faster ones to be walked in many streams.
            tilings.append(
                Tiling(cost * (1 + 0.02 * place), taken, along, dimensions[:place] + dimensions[place + 1 :])
            )
    return min(tilings, key=lambda tiling: tiling.cost)


def lengthwise_options(sweep: Sweep, lanes: int) -> list[Lengthwise]:
    """There are none unless it is one value's plain transform between contiguous lines, with simple maps."""
    maps = sweep.maps
    match [item for item in sweep.body if not isinstance(item, Mapping)]:
        case [Operation(is_plain=True) as operation] if (
            len(sweep.views) == 2
            and all(view.has_dense_lines(operation.axis) for view in sweep.views)
            and not any(each.loads or each.stores or each.reductions or each.twiddles for each in maps)
            and all(table.strides[operation.axis] == table.dtype.itemsize for each in maps for table in each.tables)
            # A real line's overlapping squares take many of its modes through a map twice.
            and (not operation.is_real or all(each.is_short and not each.axes for each in maps))
        ):
            # An index moves evenly from lane to lane.
            has_indices = any(each.axes for each in maps)
            return [way for way in lengthwise_ways(operation, lanes) if way.lines == 1 or not has_indices]
    return []


def _lengthwise_tilings(sweep: Sweep, processor: Processor) -> Iterator[Tiling]:
    if not (ways := lengthwise_options(sweep, processor.vector_bytes // sweep.real.itemsize)):
        return
    columns, target = Columns(sweep), sweep.targets[0]
    along, *outer = _dimensions(sweep, columns, {}) or [Dimension(1, columns.along(0, 0))]
    for way in ways:
        work = way.cost(processor.registers) + way.rows * MAP_COST * (len(sweep.body) - 1)
        calls = 2 * CALL_COST / tile_width(way.height, along.extent, way.lines)
        vectors = -(-along.extent // way.lines) * math.prod(each.extent for each in outer)
        crowding = _crowding(3 * way.height, processor)  # with its results and its twiddles
        cost = LENGTHWISE_SHARE * (work * crowding + calls) * vectors
        fills_cache_lines = np.gcd.reduce(way.runs[1].starts) * target.stored.itemsize % CACHE_LINE == 0
        forgoes_streaming = target.streams and (target.misalignment or not fills_cache_lines)
        yield Tiling(cost * (UNSTREAMED_COST if forgoes_streaming else 1), {}, along, outer, way)


def _crowding(elements: int, processor: Processor) -> float:
    """How much longer work takes in a tile of that many, since it outgrows the first cache."""
    return 1 + 0.25 * max(0, math.log2(elements * 2 * processor.vector_bytes / L1_BYTES))


def tiled_parts(sweep: Sweep, processor: Processor) -> list[tuple[Sweep, Tiling]]:
    """Cuts a sweep into parts that one tile divides exactly.

    A few lines beyond the last full vector, such as the Nyquist modes, may take their lanes along another axis.
    """
    tiling, lanes = best_tiling(sweep, processor), processor.vector_bytes // sweep.real.itemsize
    axis, left_over = tiling.lanes.axis, tiling.lanes.extent % lanes
    if axis is not None and not (tiling.extents or tiling.lengthwise) and 0 < left_over <= lanes // 2:
        parts = [sweep.within(box) for box, _ in evenly_divided(sweep.box, {axis: lanes})]
        if sum(best_tiling(part, processor).cost for part in parts) < 0.95 * tiling.cost:
            return [each for part in parts for each in tiled_parts(part, processor)]
    return [
        (sweep, tiling) if box == sweep.box else (part := sweep.within(box), best_across(part, processor, extents))
        for box, extents in evenly_divided(sweep.box, tiling.extents)
    ]


def can_halve(sweep: Sweep, processor: Processor) -> bool:
    """Whether it may use half vectors. A C++ callback's kernel is compiled for whole ones."""
    return processor.vector_bytes > 16 and not any(view.cpp for view in sweep.views)


def last_lines(lines: int, sweep: Sweep, processor: Processor) -> int:
    """How many of the lines take half a vector, after those that fill whole ones."""
    lanes = processor.vector_bytes // sweep.real.itemsize
    whole, rest = divmod(lines, lanes)
    # They go in a sweep of their own, which would fetch cache lines again.
    is_worthwhile = not whole or (whole < FEW_VECTORS and not any(view.cold for view in sweep.views))
    return rest if can_halve(sweep, processor) and rest <= lanes // 2 and is_worthwhile else 0


def vectors_for(lines: int, sweep: Sweep, processor: Processor) -> float:
    """The time that the lines take, over that of one vector of them."""
    lanes = processor.vector_bytes // sweep.real.itemsize
    return lines // lanes + HALF_COST if last_lines(lines, sweep, processor) else -(-lines // lanes)


def tile_width(elements: int, lines: int, lanes: int) -> int:
    """How many vectors of lines a tile takes, if each line has that many elements."""
    widest = max(1, min(LEAST_TILE_ELEMENTS // elements, lines // lanes))
    # The vectors that are left over go one at a time.
    return min(range(widest, widest // 2, -1), key=lambda width: lines // lanes // width + lines // lanes % width)


def _tile_extents(sweep: Sweep, line: int) -> Iterator[dict[int, int]]:
    """A tile may take the fastest axes of an array, so that its lines lie in longer runs."""
    yield {}
    for view in sweep.views[0], sweep.views[-1]:
        taken: dict[int, int] = {}
        for axis in [axis for axis in reversed(view.order) if axis not in sweep.axes][:2]:
            extent = view.box.shape[axis]
            taken = taken | {axis: extent if extent < 2 * PART_LENGTH else PART_LENGTH}
            if extent == 1 or line * math.prod(taken.values()) > max(MOST_TILE_ELEMENTS, 4 * line):
                break
            yield taken


def _dimensions(sweep: Sweep, columns: Columns, taken: dict[int, int]) -> list[Dimension]:
    """The fastest first. Axes that follow each other in every column are one."""
    found: list[Dimension] = []
    leading = next((view for view in sweep.views if view.cold), sweep.views[0])
    for axis in reversed(leading.order):
        step = taken.get(axis, 1)
        extent, strides = leading.box.shape[axis] // step, columns.along(axis, step)
        if axis in sweep.axes or extent == 1:
            continue
        if found and strides == tuple(stride * found[-1].extent for stride in found[-1].strides):
            found[-1] = found[-1]._replace(extent=found[-1].extent * extent, axis=None)
        else:
            found.append(Dimension(extent, strides, axis))
    return found


def _run_length(view: View, extents: dict[int, int]) -> int:
    """How many of a tile's elements lie in a row in memory."""
    run = 1
    for axis in sorted(extents, key=lambda axis: view.main.strides[axis]):
        if view.main.strides[axis] == run * view.stored.itemsize:
            run *= extents[axis]
    return run


def _access_cost(view: View, lane_stride: int, run: int, lanes: int) -> float:
    parts = parts_in(view.stored)
    if abs(lane_stride) == view.stored.itemsize:
        return parts
    reals = min(run * parts, lanes)
    # Where neither lanes nor elements are neighbours, most of each cache line goes unused.
    scattered = run * view.stored.itemsize < 32 < abs(lane_stride)
    return (TRANSPOSE_COST + 3 * lanes / reals * (1 + scattered)) * parts / 2


def _cost_of(item: Item, processor: Processor) -> float:
    if isinstance(item, Operation):
        return operation_cost(item, processor.registers)
    return MAP_COST * isinstance(item, Mapping)
