"""The kernels that transform tiles of lines, with the maps and the copy to other owners inside them."""

import itertools
import math
from collections.abc import Iterator
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from distfft.callbacks.expression import NOTHING, index_axes
from distfft.codegen.butterflies import butterfly
from distfft.codegen.cpp import header
from distfft.codegen.lowering import ZERO, RealSplit, lower
from distfft.geometry.partition import Integers
from distfft.gpu.ends import End
from distfft.gpu.kernels import launch
from distfft.gpu.kernels.access import BATCH, SOURCE, TARGET, Line, Memory, Point, Shared, counter
from distfft.gpu.kernels.banks import Index, Layout, Place, lay_out_tile
from distfft.gpu.kernels.expressions import is_long
from distfft.gpu.kernels.launch import Digit, Launch, kernel_source
from distfft.gpu.kernels.phases import Phase, Pointwise, Step, convolved, part_of, phases_of
from distfft.gpu.kernels.shapes import best_shape
from distfft.gpu.kernels.symbols import Body, Real, Tables, Value
from distfft.gpu.kernels.tiles import WIDE_RUN, Factor, Reach, Stretch, Tile, Workload, bystanders, points_of
from distfft.gpu.kernels.timing import HELD_IN_LOADING

# The complex numbers that a thread works on at once after loading, if its turns have fewer.
HELD_ELSEWHERE = 8


def line_launches(
    tile: Tile, source: End, target: End, shared_limit: int, threads: int | None = None
) -> Iterator[Launch]:
    """Yields one for each part of the box in which each end is cut along one of the tile's axes at most."""
    box = source.box
    batch = [axis for axis in range(len(box.shape)) if axis not in tile.axes]
    for axis in batch:
        cuts = {piece.box.lower[axis] for piece in source.pieces + target.pieces} | {box.upper[axis]}
        if math.prod(box.shape[each] for each in batch) > launch.MOST_ITEMS:
            cuts.add(box.lower[axis] + box.shape[axis] // 2)
        if len(cuts) > 2:
            for bounds in itertools.pairwise(sorted(cuts)):
                parts = source.along(axis, *bounds), target.along(axis, *bounds)
                yield from line_launches(tile, *parts, shared_limit, threads)
            return
    yield Kernel(tile, (source, target), shared_limit, threads).launch()


class _Loop(NamedTuple):
    """A phase over all lines of the tile, or two along different axes. The indices are in the order of the threads."""

    phases: dict[int, Phase]  # by their axes
    indices: dict[int, Index]

    @property
    def width(self) -> int:
        return math.prod(phase.width for phase in self.phases.values())


class Kernel:
    """Writes the code of one sweep. Each end may be cut along one of the tile's axes."""

    def __init__(self, tile: Tile, ends: tuple[End, End], shared_limit: int, threads: int | None = None) -> None:
        self.tile, self.ends, self.tables = tile, ends, Tables()
        extents, in_place = ends[SOURCE].box.shape, ends[SOURCE].main[1:] == ends[TARGET].main[1:]
        has_long_maps = any(is_long(end.nodes) for end in ends)
        for beside in bystanders(ends, tile.axes), []:
            self.own_axes = (*tile.axes, *beside)
            self.batch = [axis for axis, extent in enumerate(extents) if extent > 1 and axis not in self.own_axes]
            self.reaches = self._reach(SOURCE), self._reach(TARGET)
            width, count = (math.prod(extents[axis] for axis in axes) for axes in (beside, self.batch))
            self.work = Workload(tile.operations, width, count, self.reaches, in_place, tile.filters, has_long_maps)
            if shape := best_shape(self.work, shared_limit, threads):
                break
        assert shape
        self.shape = shape
        # Lines that lie across memory at an end are numbered in its order, and others as they lie between sweeps.
        across = [end for end in (TARGET, SOURCE) if self.reaches[end].run < WIDE_RUN]
        self.batch.sort(key=partial(self._distance, across[0] if across else SOURCE if tile.backwards else TARGET))
        self.twiddled = {each.axis for factor in tile.factors for each in factor.earlier}
        self.axes = (*self.batch, *self.own_axes, *self.twiddled.difference(self.batch, self.own_axes))
        self.memory = Memory(tile, ends, self.axes, self.own_axes)

    def launch(self) -> Launch:
        (source, target), shape, first = self.ends, self.shape, self.tile.operations[0]
        scalar, digits = np.finfo(first.dtype).dtype, self._digits()
        settings: dict[str, object] = {"LINES": shape.lines}
        for name, end in ("SOURCE", source), ("TARGET", target):
            (cut,) = end.cut_axes or [None]
            compiled_in = {*self.own_axes, *self.twiddled} if cut is None else ()
            settings |= {
                f"{name}_STRIDES": ", ".join(
                    f"{end.main.strides[axis] * (axis in compiled_in)}ll" for axis in self.axes
                ),
                f"{name}_CUT": -1 if cut is None else self.axes.index(cut),
                f"{name}_ROWS": 0 if cut is None else end.box.shape[cut],
            }
        part = "Scalar" if first.is_fourier else first.dtype.name
        body = [
            f"typedef {scalar.name} Scalar;\ntypedef {part} Part;",
            header("gpu/kernels/tile"),
            "INLINE void transform(const Arguments& a, Share lines, Value* shared) {",
            "\n__syncthreads();\n".join(map(self._loop_source, self.loops)),
            "}",
        ]
        count = math.prod(digit.radix for digit in digits)
        return Launch(
            kernel_source("\n".join(body), source, target, self.axes, digits, settings),
            source,
            target,
            self.axes,
            tuple(digits),
            count,
            blocks=-(-count // shape.lines),
            threads=shape.threads,
            shared_bytes=(self.layout.slots if len(self.loops) > 1 else 1) * self.work.slot_bytes,
            lines_per_block=shape.lines,
            registers=shape.registers,
            twiddles=np.concatenate([*self.tables.values, [0]]).astype(np.promote_types(scalar, np.complex64)),
        )

    def _reach(self, end: int) -> Reach:
        box, _, dtype, _ = self.ends[end]
        strides = [abs(stride) for stride in self.ends[end].main.strides]
        stretches = (Stretch(strides[axis], extent, axis in self.own_axes) for axis, extent in enumerate(box.shape))
        return Reach.of(stretches, dtype.itemsize, strides[self.tile.axes[-end]])

    def _distance(self, end: int, axis: int) -> float:
        if axis == BATCH:
            return self._distance(end, self.batch[0]) if self.batch else math.inf
        return abs(self.ends[end].main.strides[axis]) if self.ends[end].box.shape[axis] > 1 else math.inf

    def _in_order_of(self, end: int, indices: dict[int, Index]) -> dict[int, Index]:
        return {axis: indices[axis] for axis in sorted(indices, key=partial(self._distance, end))}

    def _digits(self) -> list[Digit]:
        """Axes that follow each other in memory share a digit, unless something needs their indices."""
        source, target = self.ends
        indexed = index_axes(source.nodes) | index_axes(target.nodes) | self.twiddled
        digits: list[Digit] = []
        for axis in self.batch:
            extent = min(source.in_sectors(axis), target.in_sectors(axis))
            if digits and not indexed & {axis, digits[-1].axis}:
                last, radix, *_ = digits[-1]
                if all(each.strides[axis] == each.strides[last] * radix for each in source.pieces + target.pieces):
                    extent *= digits.pop().radix
                    axis = last
            digits.append(Digit(axis, extent))
        return digits or [Digit(self.axes[0], 1)]

    def _phases(self, factor: Factor, radices: tuple[int, ...]) -> list[Phase]:
        operation, length = factor.operation, math.prod(radices)
        steps: list[Step] = list(lower(operation))
        if factor.earlier:
            steps.insert(len(steps) * self.tile.backwards, Pointwise(partial(self.memory.twiddled, factor)))
        if self.tile.filters:
            steps += Pointwise(self.memory.filtered), *lower(operation.reversed())
        steps = list(convolved(steps, length))
        last = phases_of(steps, radices)[-1]
        ends_in_split = any(isinstance(step, RealSplit) and not step.inverse for step in steps)
        copy_in, copy_out = (
            factor is self.tile.factors[-end] and self.work.is_copied(end, turns * (1 + self.memory.is_real(end)))
            for end, turns in ((SOURCE, length // radices[0]), (TARGET, last.turns))
        )
        # The last butterflies of a cosine or sine transform would scatter their points.
        copy_out |= not (operation.is_fourier or ends_in_split) and self.work.is_copied(TARGET, 1)
        reals = 1 if self.memory.is_real(TARGET) and not self.memory.is_paired(TARGET) else 2
        return phases_of(steps, radices, copy_in, reals * copy_out)

    @cached_property
    def _places(self) -> dict[int, tuple[Place, ...]]:
        radices: dict[int, tuple[int, ...]] = {axis: (self.ends[SOURCE].box.shape[axis],) for axis in self.own_axes}
        radices[BATCH] = (self.shape.lines,)
        radices |= zip(self.tile.axes, self.shape.radices, strict=True)
        return {axis: tuple(Place(axis, *each) for each in enumerate(own)) for axis, own in radices.items()}

    @cached_property
    def _stored(self) -> dict[int, Index]:
        """The axes in the order of shared memory. Each has its modes in order, since those may be one more."""
        stored = {
            axis: Index(math.prod(place.radix for place in places), places) for axis, places in self._places.items()
        }
        for operation in self.tile.operations:
            extent, places = stored[operation.axis]
            backwards = (operation.inverse and operation.is_real) or extent > points_of(operation)
            stored[operation.axis] = Index(extent + (operation.kind != "fft"), places[:: -1 if backwards else 1])
        return self._in_order_of(int(self.reaches[TARGET].run >= WIDE_RUN > self.reaches[SOURCE].run), stored)

    @cached_property
    def loops(self) -> list[_Loop]:
        indices, loops = dict(self._stored), list[_Loop]()
        for operation in self.tile.operations:
            indices[operation.axis] = Index(operation.length_in, self._places[operation.axis][::-1])
        for factor, radices in zip(self.tile.factors, self.shape.radices, strict=True):
            axis = factor.operation.axis
            for phase in self._phases(factor, radices):
                indices[axis] = Index(phase.turns, tuple(self._places[axis][digit] for digit in phase.digits))
                loop = _Loop({axis: phase}, dict(indices))
                # Where one axis ends and the next begins, registers may hold a turn of both.
                if loops and len(loops[-1].phases) == 1 and axis not in (last := loops[-1]).phases:
                    both = _Loop(last.phases | loop.phases, last.indices | {axis: indices[axis]})
                    if both.width <= self.shape.width:
                        loop, loops = both, loops[:-1]
                loops.append(loop)
            indices[axis] = indices[axis]._replace(extent=factor.operation.length_out)
        for end in TARGET, SOURCE:
            loops[-end] = loops[-end]._replace(indices=self._in_order_of(end, loops[-end].indices))
        return loops

    @cached_property
    def layout(self) -> Layout:
        size, loops = self.work.slot_bytes, tuple(tuple(loop.indices.values()) for loop in self.loops)
        return lay_out_tile(tuple(self._stored.values()), loops, size, self.shape.shared_bytes // size)

    def _loop_source(self, loop: _Loop) -> str:
        body, shape, items, opening = Body(self.tables), self.shape, 1, []
        loads, stores = loop is self.loops[0], loop is self.loops[-1]
        for axis, index in loop.indices.items():
            opening.append(f"const int {counter(axis)} = item / {items} % {index.extent};")
            items *= index.extent
        # A spare thread reads the last line again, since a test would make its loads wait for each other.
        if shape.lines > 1 and (stores or (loads and self.ends[SOURCE].dtype == NOTHING)):
            opening.append("if (lines.first + line >= lines.end) continue;")
        shared = Shared(self.layout, loop.indices)
        _compute(loop.phases, body, self.memory if loads else shared, self.memory if stores else shared)
        # Unrolling puts more loads under way. Elsewhere it would only lengthen the code.
        rounds, held = -(-items // shape.threads), HELD_IN_LOADING if loads else HELD_ELSEWHERE
        unrolled = -(-rounds // -(-rounds // max(1, held // loop.width)))
        return "\n".join(
            [
                f"#pragma unroll {unrolled}",
                f"for (uint32 round = 0; round < {rounds}; round++) {{",
                f"const uint32 item = threadIdx.x + round * {shape.threads};",
                *[f"if (round == {rounds - 1} && item >= {items}) continue;"] * (items % shape.threads > 0),
                *opening,
                *body.lines(),
                "}",
            ]
        )


def _compute(phases: dict[int, Phase], body: Body, source: Memory | Shared, target: Memory | Shared) -> None:
    first, *later = (Line(body.along(counter(axis), phase.turns), axis) for axis, phase in phases.items())
    if not later:
        phases[first.axis].compute(first.body, partial(source.read, first), partial(target.write, first))
        return
    (second,), done = later, dict[bytes, tuple[list[Integers], list[Real]]]()

    def after_first(positions: Integers) -> tuple[list[Integers], list[Real]]:
        """What the first phase writes, in the line at those positions along the second's axis."""
        if (key := positions.tobytes()) not in done:
            read = partial(source.read, first._replace(across=(Point(*second[:2], positions),)))
            phases[first.axis].compute(first.body, read, lambda *written: done.update({key: written}))
        return done[key]

    def read(number: int, column: Integers) -> Real:
        return part_of(second.body, Value.paired(after_first(second.body.covering(column // 2))[1])[number], column)

    for number, column in enumerate(after_first(second.body.j)[0][::2]):
        if (column != ZERO).any():
            line = second._replace(across=(Point(*first[:2], column // 2),))
            phases[second.axis].compute(second.body, partial(read, number), partial(target.write, line))


def piece_table(end: End, axes: tuple[int, ...]) -> NDArray[np.int64]:
    """For an end that is cut along one axis: each position's offset in that axis's row, and strides in the others."""
    (cut,) = end.cut_axes
    table = np.empty((len(axes), end.box.shape[cut]), np.int64)
    for piece in end.pieces:
        span = piece.box.slices[cut]
        table[:, span] = np.array([piece.strides[axis] for axis in axes])[:, None]
        table[axes.index(cut), span] = piece.offset + piece.strides[cut] * np.arange(piece.box.shape[cut])
    return table


@cache
def butterfly_source(radix: int) -> str:
    """Defines `butterfly(Value (&v)[radix])`."""
    body = Body(Tables())
    for number, value in enumerate(butterfly([body.value(f"Value(v[{each}])") for each in range(radix)])):
        body.write(f"v[{number}] = {value};", value)
    lines = ["typedef decltype(Value::re) Scalar;", *body.lines()]
    return f"INLINE void butterfly(Value (&v)[{radix}]) {{\n    " + "\n    ".join(lines) + "\n}"
