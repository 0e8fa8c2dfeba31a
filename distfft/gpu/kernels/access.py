"""How a turn of a phase reaches its points: in the tile, or in the memory of an end and through its map."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from distfft.callbacks.expression import NOTHING
from distfft.codegen.butterflies import roots_of_unity
from distfft.codegen.lowering import ZERO
from distfft.geometry.partition import Integers
from distfft.gpu.ends import End
from distfft.gpu.kernels.banks import Index, Layout
from distfft.gpu.kernels.phases import TWIDDLE_RUN, part_of
from distfft.gpu.kernels.symbols import Body, Real, Value
from distfft.gpu.kernels.tiles import Factor, Tile
from distfft.planner.problem import Operation

SOURCE, TARGET = range(2)
# Stands for an axis: the tiles that one block holds side by side.
BATCH = -1
# A longer table of twiddles would not stay in the nearest cache.
LONGEST_TABLE = 2**14


def counter(axis: int) -> str:
    """The variable by which a loop goes along that axis."""
    return "line" if axis == BATCH else f"j{axis}"


class Point(NamedTuple):
    """A column of positions along an axis. Along an axis without a point, the position is the loop's counter."""

    body: Body
    axis: int
    positions: Integers


class Line(NamedTuple):
    body: Body
    axis: int
    across: tuple[Point, ...] = ()

    def at(self, positions: Integers) -> list[Point]:
        return [*self.across, Point(self.body, self.axis, positions)]


def _conditions(points: Sequence[Point]) -> list[str]:
    return [body.condition(positions != ZERO) for body, _, positions in points if (positions == ZERO).any()]


def _if_present(points: Sequence[Point], formula: str, kind: str) -> str:
    return f"{' && '.join(conditions)} ? {formula} : {kind}{{}}" if (conditions := _conditions(points)) else formula


def _guarded(conditions: Sequence[str], statement: str) -> str:
    return f"if ({' && '.join(conditions)}) {statement}" if conditions else statement


class Shared(NamedTuple):
    """The tile, as one loop counts through it."""

    layout: Layout
    indices: dict[int, Index]

    def read(self, line: Line, column: Integers) -> Real:
        points = line.at(line.body.covering(column // 2))
        return part_of(line.body, line.body.value(_if_present(points, self._slot(points), "Value")), column)

    def write(self, line: Line, columns: list[Integers], reals: list[Real]) -> None:
        for column, value in zip(columns[::2], Value.paired(reals), strict=True):
            if (column != ZERO).any():
                points = line.at(column // 2)
                line.body.write(_guarded(_conditions(points), f"{self._slot(points)} = {value};"), value)

    def _slot(self, points: Sequence[Point]) -> str:
        places, shift = {axis: counter(axis) for axis in self.indices}, 0
        for body, axis, positions in points:
            present, index = positions != ZERO, self.indices[axis]
            shifts = self.layout.offsets(index, positions[present]) - self.layout.offsets(index, body.j[present])
            if np.ptp(shifts):
                places[axis] = body.index(positions)
            else:  # a butterfly's slots lie a constant apart
                shift += shifts[0]
        offsets = (self.layout.offset_source(index, places[axis]) for axis, index in self.indices.items())
        return f"shared[{points[0].body.let(' + '.join(offsets))} + {shift}]"


class Memory(NamedTuple):
    """Reads a kernel's source and writes its target."""

    tile: Tile
    ends: tuple[End, End]
    axes: tuple[int, ...]  # all that the kernel walks
    own_axes: tuple[int, ...]  # those within a tile

    def is_real(self, end: int) -> bool:
        """Whether an element at that end is one real of the lowered line."""
        operation = self.tile.operations[-end]
        return not operation.is_fourier or (operation.is_real and operation.inverse == (end == TARGET))

    def is_paired(self, end: int) -> bool:
        """Whether two neighbouring reals can move as one."""
        (box, pieces, dtype, _), axis = self.ends[end], self.tile.axes[-end]
        offset, strides = pieces[0].offset, pieces[0].strides
        starts = offset, *(strides[other] for other in self.axes if other != axis), box.shape[axis] * dtype.itemsize
        contiguous = len(pieces) == 1 and strides[axis] == dtype.itemsize > 1
        return self.is_real(end) and contiguous and all(start % (2 * dtype.itemsize) == 0 for start in starts)

    def read(self, line: Line, column: Integers) -> Real:
        body, factor, paired = line.body, self.tile.factors[0], self.is_paired(SOURCE)
        single = self.is_real(SOURCE) and not paired
        points = line.at(column if single else np.maximum(body.covering(column // 2) * (1 + paired), ZERO))
        cursor, stored = self._cursor(body, SOURCE, points), "Pair<Stored>" if paired else "Stored"
        if mirrored := factor.mirrored and self.tile.backwards:
            cursor, beyond, is_real = self._reflected(body, cursor, factor)
        element = body.fetch(_if_present(points, f"{cursor}.element<const {stored}>(a)", stored))
        loaded = "on_load({}, {}.at, a.lower, a.load)".format
        if paired:
            parts = (f"{element}.first", cursor), (f"{element}.second", self._moved(body, cursor, line.axis, "1"))
            return part_of(body, Value(*(body.real(loaded(*each)) for each in parts)), column)
        formula = loaded(element, cursor)
        if self.ends[SOURCE].dtype == NOTHING:  # a C++ callback, which does the loading
            formula = _if_present(points, formula, factor.operation.dtype_in.name)
        if single:
            return Real(body, body.read(formula))
        value = body.value(formula)
        if mirrored:
            value = Value(value.re, body.real(f"{is_real} ? Part{{}} : {beyond} ? {-value.im} : {value.im}"))
        return part_of(body, value, column)

    def write(self, line: Line, columns: list[Integers], reals: list[Real]) -> None:
        body, factor, left = line.body, self.tile.factors[-1], list(zip(columns, reals, strict=True))
        stored = "on_store({}, {}.at, a.lower, a.store)".format
        while left:
            column, real = left.pop(0)
            if not (present := column != ZERO).any():
                continue
            points = line.at(column if self.is_real(TARGET) else column // 2)
            cursor, conditions, kind = self._cursor(body, TARGET, points), _conditions(points), "Result"
            begins_pair = left and np.array_equal(left[0][0], column + present) and not (column[present] % 2).any()
            if begins_pair and self.is_paired(TARGET):
                following, kind = self._moved(body, cursor, line.axis, "1"), "Pair<Result>"
                result = f"{kind}{{{stored(real, cursor)}, {stored(left.pop(0)[1], following)}}}"
            elif self.is_real(TARGET):
                result = stored(real, cursor)
            else:
                value = Value(real, left.pop(0)[1])
                if factor.mirrored and not self.tile.backwards:
                    # The first and the middle row are their own mirror images.
                    row = self._mode(body, cursor, factor.earlier[:1])
                    cursor, beyond, _ = self._reflected(body, cursor, factor)
                    conditions.append(f"!({beyond} && ({row} == 0 || 2 * {row} == {factor.earlier[0].length}))")
                    value = Value(value.re, body.real(f"{beyond} ? {-value.im} : {value.im}"))
                result = str(value) if self.tile.filters else stored(value, cursor)
            body.write(_guarded(conditions, f"{cursor}.element<{kind}>(a) = {result};"), real)

    def filtered(self, body: Body, positions: Integers, value: Value) -> Value:
        cursor = self._cursor(body, TARGET, [Point(body, self.tile.axes[0], positions)])
        return body.value(f"on_store({value}, {cursor}.at, a.lower, a.store)")

    def twiddled(self, factor: Factor, body: Body, positions: Integers, value: Value) -> Value:
        """Each twiddle is a product of two, of which a butterfly needs few."""
        mode, period = self._mode(body, self._cursor(body, SOURCE, []), factor.earlier), factor.period
        high = int(positions[0]) // (run := TWIDDLE_RUN * len(positions)) * run
        low = body.index(np.maximum(positions - high, 0))

        def root(position: object) -> Value:
            exponent = f"{_integer(period)}({mode}) * {position}"
            if period > LONGEST_TABLE:
                return body.value(f"root<{period}>({exponent})")
            return body.looked_up(_roots(period), exponent)

        twiddle = root(low) * root(high) if high else root(low)
        return value * (twiddle.conjugate if factor.operation.inverse else twiddle)

    def _cursor(self, body: Body, end: int, points: Sequence[Point]) -> str:
        cursor = body.let(f"Cursor<{end}>(a, np::minimum(lines.first + line, lines.end - 1))")
        places = {point.axis: point.body.index(point.positions) for point in points}
        for axis in sorted(self.own_axes, key=places.__contains__):
            cursor = self._moved(body, cursor, axis, places.get(axis, counter(axis)))
        return cursor

    def _moved(self, body: Body, cursor: str, axis: int, steps: str) -> str:
        return body.let(f"{cursor}.moved<{self.axes.index(axis)}>({steps})")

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


@lru_cache(maxsize=4)
def _roots(period: int) -> NDArray[np.complex128]:
    return roots_of_unity(np.arange(period), period)


def _integer(bound: int) -> str:
    return "int32" if bound < 2**30 else "int64"
