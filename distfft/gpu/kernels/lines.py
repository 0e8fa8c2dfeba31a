"""The kernels that transform tiles of lines, with the maps and the copy to other owners inside them."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cache, cached_property, lru_cache, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from distfft.callbacks.expression import NOTHING, index_axes
from distfft.codegen.butterflies import butterfly, roots_of_unity
from distfft.codegen.cpp import header
from distfft.codegen.lowering import ZERO, RealSplit, lower
from distfft.geometry.partition import Integers
from distfft.gpu.ends import End
from distfft.gpu.kernels import launch, tiles
from distfft.gpu.kernels.banks import Index, Layout, Place, lay_out_tile
from distfft.gpu.kernels.launch import Digit, Launch, kernel_source
from distfft.gpu.kernels.phases import TWIDDLE_RUN, Phase, Pointwise, Step, convolved, part_of, phases_of
from distfft.gpu.kernels.symbols import Body, Real, Tables, Value
from distfft.gpu.kernels.tiles import WIDE_RUN, Factor, Reach, Stretch, Tile, is_copied, points_of, slot_bytes
from distfft.planner.problem import Operation

SOURCE, TARGET = range(2)
# Stands for an axis: the tiles that one block holds side by side.
BATCH = -1
# A longer table of twiddles would not stay in the nearest cache.
LONGEST_TABLE = 2**14
# The complex numbers that a thread works on at once, if its turns have fewer.
HELD_IN_LOADING, HELD_ELSEWHERE = 16, 8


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
    """A phase, over all lines of the tile along one factor's axis. The indices are in the order of the threads."""

    factor: Factor
    phase: Phase
    indices: dict[int, Index]


class Kernel:
    def __init__(self, tile: Tile, ends: tuple[End, End], shared_limit: int, threads: int | None = None) -> None:
        self.tile, self.ends, self.tables = tile, ends, Tables()
        operations = (*tile.operations, tile.operations[0].reversed()) if tile.filters else tile.operations
        extents = ends[SOURCE].box.shape
        for beside in tiles.bystanders(ends, tile.axes), []:
            self.own_axes = (*tile.axes, *beside)
            self.reaches = self._reach(SOURCE), self._reach(TARGET)
            self.batch = [axis for axis, extent in enumerate(extents) if extent > 1 and axis not in self.own_axes]
            counts = (math.prod(extents[axis] for axis in axes) for axes in (beside, self.batch))
            if shape := tiles.best_shape(operations, next(counts), next(counts), self.reaches, shared_limit, threads):
                break
        assert shape
        self.shape = shape
        # Lines that lie across memory at an end are numbered in its order.
        self.batch.sort(key=partial(self._distance, int(self.reaches[TARGET].run < WIDE_RUN)))
        self.twiddled = {each.axis for factor in tile.factors for each in factor.earlier}
        self.axes = (*self.batch, *self.own_axes, *self.twiddled.difference(self.batch, self.own_axes))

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
            shared_bytes=(self.layout.slots if len(self.loops) > 1 else 1) * slot_bytes(first),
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
            extent = source.box.shape[axis]
            if digits and not indexed & {axis, digits[-1].axis}:
                last, radix, *_ = digits[-1]
                if all(each.strides[axis] == each.strides[last] * radix for each in source.pieces + target.pieces):
                    extent *= digits.pop().radix
                    axis = last
            digits.append(Digit(axis, extent))
        return digits or [Digit(self.axes[0], 1)]

    def _is_paired(self, end: int) -> bool:
        """Whether two neighbouring reals can move as one."""
        (box, pieces, dtype, _), axis = self.ends[end], self.tile.axes[-end]
        offset, strides = pieces[0].offset, pieces[0].strides
        starts = offset, *(strides[other] for other in self.axes if other != axis), box.shape[axis] * dtype.itemsize
        contiguous = len(pieces) == 1 and strides[axis] == dtype.itemsize > 1
        return self._is_real(end) and contiguous and all(start % (2 * dtype.itemsize) == 0 for start in starts)

    def _is_real(self, end: int) -> bool:
        """Whether an element at that end is one real of the lowered line."""
        operation = self.tile.operations[-end]
        return not operation.is_fourier or (operation.is_real and operation.inverse == (end == TARGET))

    def _phases(self, factor: Factor, radices: tuple[int, ...]) -> list[Phase]:
        operation, length = factor.operation, math.prod(radices)
        steps: list[Step] = list(lower(operation))
        if factor.earlier:
            steps.insert(len(steps) * self.tile.backwards, Pointwise(partial(self._twiddled, factor)))
        if self.tile.filters:
            steps += Pointwise(self._filtered), *lower(operation.reversed())
        steps = list(convolved(steps, length))
        last = phases_of(steps, radices)[-1]
        ends_in_split = any(isinstance(step, RealSplit) and not step.inverse for step in steps)
        copy_in, copy_out = (
            factor is self.tile.factors[-end] and is_copied(self.reaches[end].step * (1 + self._is_real(end)), turns)
            for end, turns in ((SOURCE, length // radices[0]), (TARGET, last.turns))
        )
        # The last butterflies of a cosine or sine transform would scatter their points.
        copy_out |= not (operation.is_fourier or ends_in_split) and is_copied(self.reaches[TARGET].step, 1)
        reals = 1 if self._is_real(TARGET) and not self._is_paired(TARGET) else 2
        return phases_of(steps, radices, copy_in, reals * copy_out)

    @cached_property
    def _places(self) -> dict[int, tuple[Place, ...]]:
        radices: dict[int, tuple[int, ...]] = {axis: (self.ends[SOURCE].box.shape[axis],) for axis in self.own_axes} | {
            BATCH: (self.shape.lines,)
        }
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
        indices, loops = dict(self._stored), []
        for operation in self.tile.operations:
            indices[operation.axis] = Index(operation.length_in, self._places[operation.axis][::-1])
        for factor, radices in zip(self.tile.factors, self.shape.radices, strict=True):
            axis = factor.operation.axis
            for phase in self._phases(factor, radices):
                indices[axis] = Index(phase.turns, tuple(self._places[axis][digit] for digit in phase.digits))
                loops.append(_Loop(factor, phase, dict(indices)))
            indices[axis] = indices[axis]._replace(extent=factor.operation.length_out)
        for end in TARGET, SOURCE:
            loops[-end] = loops[-end]._replace(indices=self._in_order_of(end, loops[-end].indices))
        return loops

    @cached_property
    def layout(self) -> Layout:
        size, loops = slot_bytes(self.tile.operations[0]), tuple(tuple(loop.indices.values()) for loop in self.loops)
        return lay_out_tile(tuple(self._stored.values()), loops, size, self.shape.shared_bytes // size)

    def _loop_source(self, loop: _Loop) -> str:
        body, shape, items, opening = Body(self.tables, loop.phase.turns), self.shape, 1, []
        loads, stores = loop is self.loops[0], loop is self.loops[-1]
        for axis, index in loop.indices.items():
            opening.append(f"const int {_counter(axis, loop.factor)} = item / {items} % {index.extent};")
            items *= index.extent
        # A spare thread reads the last line again, since a test would make its loads wait for each other.
        if shape.lines > 1 and (stores or (loads and self.ends[SOURCE].dtype == NOTHING)):
            opening.append("if (lines.first + line >= lines.end) continue;")
        read = partial(self._load, body, loop.factor) if loads else partial(self._read, body, loop)
        write = partial(self._store, body, loop.factor) if stores else partial(self._write, body, loop)
        loop.phase.compute(body, read, write)
        # Unrolling puts more loads under way. Elsewhere it would only lengthen the code.
        rounds, held = -(-items // shape.threads), HELD_IN_LOADING if loads else HELD_ELSEWHERE
        unrolled = -(-rounds // -(-rounds // max(1, held // loop.phase.width)))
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

    def _slot(self, body: Body, loop: _Loop, positions: Integers) -> str:
        indices, present = dict(loop.indices), positions != ZERO
        own = indices.pop(loop.factor.operation.axis)
        others = (self.layout.offset_source(index, _counter(axis, loop.factor)) for axis, index in indices.items())
        # A butterfly's slots lie a constant apart.
        shifts = self.layout.offsets(own, positions[present]) - self.layout.offsets(own, body.j[present])
        position, shift = (body.index(positions), 0) if np.ptp(shifts) else ("j", shifts[0])
        return f"shared[{body.let(' + '.join([*others, self.layout.offset_source(own, position)]))} + {shift}]"

    def _read(self, body: Body, loop: _Loop, column: Integers) -> Real:
        slot = self._slot(body, loop, column // 2)
        return part_of(body, body.value(_if_present(body, column, slot, "Value")), column)

    def _write(self, body: Body, loop: _Loop, columns: list[Integers], reals: list[Real]) -> None:
        for column, value in zip(columns[::2], Value.paired(reals), strict=True):
            if (present := column != ZERO).any():
                body.write(f"if ({body.condition(present)}) {self._slot(body, loop, column // 2)} = {value};", value)

    def _moved(self, body: Body, cursor: str, axis: int, steps: str) -> str:
        return body.let(f"{cursor}.moved<{self.axes.index(axis)}>({steps})")

    def _cursor(self, body: Body, end: int, factor: Factor, position: str = "0") -> str:
        cursor = body.let(f"Cursor<{end}>(a, np::minimum(lines.first + line, lines.end - 1))")
        for axis in self.own_axes:
            if axis != factor.operation.axis:
                cursor = self._moved(body, cursor, axis, _counter(axis, factor))
        return self._moved(body, cursor, factor.operation.axis, position)

    def _mode(self, body: Body, cursor: str, operations: Sequence[Operation]) -> str:
        """The wave number that those factors of a folded line make up."""
        terms, period, lower = [], 1, self.ends[SOURCE].box.lower
        for each in operations:
            terms.append(f"({cursor}.at[{self.axes.index(each.axis)}] + {lower[each.axis]}) * {period}")
            period *= each.length
        return body.let(f"{_integer(period)}({' + '.join(terms)})")

    def _reflected(self, body: Body, cursor: str, factor: Factor) -> tuple[str, str, str]:
        """Returns where a mode of a folded real line is stored, whether as its conjugate, and whether it is real."""
        mode, length = self._mode(body, cursor, (*factor.earlier, factor.operation)), factor.period
        beyond = body.let(f"{mode} > {length // 2}")
        moved = self._moved(body, cursor, factor.earlier[0].axis, f"{beyond} ? {length} - 2 * {mode} : 0")
        return moved, beyond, body.let(f"{mode} == 0 || 2 * {mode} == {length}")

    def _load(self, body: Body, factor: Factor, column: Integers) -> Real:
        paired, dtype = self._is_paired(SOURCE), factor.operation.dtype_in.name
        single = self._is_real(SOURCE) and not paired
        cursor = self._cursor(
            body, SOURCE, factor, body.index(column if single else column & -2 if paired else column // 2)
        )
        if mirrored := factor.mirrored and factor.operation.inverse:
            cursor, beyond, is_real = self._reflected(body, cursor, factor)
        stored = "Pair<Stored>" if paired else "Stored"
        element = body.read(_if_present(body, column, f"{cursor}.element<const {stored}>(a)", stored))
        loaded = "on_load({}, {}.at, a.lower, a.load)".format
        if paired:
            following = self._moved(body, cursor, factor.operation.axis, "1")
            value = Value(
                body.real(loaded(f"{element}.first", cursor)), body.real(loaded(f"{element}.second", following))
            )
            return part_of(body, value, column)
        formula = loaded(element, cursor)
        if self.ends[SOURCE].dtype == NOTHING:  # a C++ callback, which does the loading
            formula = _if_present(body, column, formula, dtype)
        if single:
            return Real(body, body.read(formula))
        value = body.value(formula)
        if mirrored:
            value = Value(value.re, body.real(f"{is_real} ? Part{{}} : {beyond} ? {-value.im} : {value.im}"))
        return part_of(body, value, column)

    def _store(self, body: Body, factor: Factor, columns: list[Integers], reals: list[Real]) -> None:
        left, stored = list(zip(columns, reals, strict=True)), "on_store({}, {}.at, a.lower, a.store)".format
        while left:
            column, real = left.pop(0)
            if not (present := column != ZERO).any():
                continue
            cursor = self._cursor(body, TARGET, factor, body.index(column if self._is_real(TARGET) else column // 2))
            condition, kind = body.condition(present), "Result"
            begins_pair = left and np.array_equal(left[0][0], column + present) and not (column[present] % 2).any()
            if begins_pair and self._is_paired(TARGET):
                following, kind = self._moved(body, cursor, factor.operation.axis, "1"), "Pair<Result>"
                result = f"{kind}{{{stored(real, cursor)}, {stored(left.pop(0)[1], following)}}}"
            elif self._is_real(TARGET):
                result = stored(real, cursor)
            else:
                value = Value(real, left.pop(0)[1])
                if factor.mirrored and not factor.operation.inverse:
                    # The first and the middle row are their own mirror images.
                    row = self._mode(body, cursor, factor.earlier[:1])
                    cursor, beyond, _ = self._reflected(body, cursor, factor)
                    condition += f" && !({beyond} && ({row} == 0 || 2 * {row} == {factor.earlier[0].length}))"
                    value = Value(value.re, body.real(f"{beyond} ? {-value.im} : {value.im}"))
                result = str(value) if self.tile.filters else stored(value, cursor)
            body.write(f"if ({condition}) {cursor}.element<{kind}>(a) = {result};", real)

    def _filtered(self, body: Body, positions: Integers, value: Value) -> Value:
        cursor = self._cursor(body, TARGET, self.tile.factors[0], body.index(positions))
        return body.value(f"on_store({value}, {cursor}.at, a.lower, a.store)")

    def _twiddled(self, factor: Factor, body: Body, positions: Integers, value: Value) -> Value:
        """Each twiddle is a product of two, of which a butterfly needs few."""
        mode, period = self._mode(body, self._cursor(body, SOURCE, factor), factor.earlier), factor.period
        high = int(positions[0]) // (run := TWIDDLE_RUN * len(positions)) * run
        low = body.index(np.where(positions == ZERO, ZERO, positions - high))
        if (positions == ZERO).any():
            low = body.let(f"{body.condition(positions != ZERO)} ? {low} : 0")

        def root(position: object) -> Value:
            exponent = f"{_integer(period)}({mode}) * {position}"
            if period > LONGEST_TABLE:
                return body.value(f"root<{period}>({exponent})")
            return body.looked_up(_roots(period), exponent)

        twiddle = root(low) * root(high) if high else root(low)
        return value * (twiddle.conjugate if factor.operation.inverse else twiddle)


@lru_cache(maxsize=4)
def _roots(period: int) -> NDArray[np.complex128]:
    return roots_of_unity(np.arange(period), period)


def _integer(bound: int) -> str:
    return "int32" if bound < 2**30 else "int64"


def _counter(axis: int, factor: Factor) -> str:
    return "line" if axis == BATCH else "j" if axis == factor.operation.axis else f"p{axis}"


def _if_present(body: Body, column: Integers, formula: str, kind: str) -> str:
    return f"{body.condition(column != ZERO)} ? {formula} : {kind}{{}}" if (column == ZERO).any() else formula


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
    body = Body(Tables(), 1)
    for number, value in enumerate(butterfly([body.value(f"Value(v[{each}])") for each in range(radix)])):
        body.write(f"v[{number}] = {value};", value)
    lines = ["typedef decltype(Value::re) Scalar;", *body.lines()]
    return f"INLINE void butterfly(Value (&v)[{radix}]) {{\n    " + "\n    ".join(lines) + "\n}"
