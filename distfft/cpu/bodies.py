"""What one turn of a kernel computes, from the vectors that it reads to those that it writes.

Each lane of a vector belongs to another line, with real and imaginary parts apart, so a body is its scalar formula.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from distfft.callbacks.expression import Node, result_nodes
from distfft.codegen.butterflies import butterfly
from distfft.cpu import records
from distfft.cpu.arithmetic import Complex, Load, Sums, Term
from distfft.cpu.elements import Element, scalar_type
from distfft.cpu.expressions import Index, convert, render
from distfft.cpu.ir import I64, POINTER, Value, Variable
from distfft.cpu.lookups import Entries
from distfft.cpu.records import STEP, field
from distfft.cpu.shuffles import transposed
from distfft.geometry.dtypes import DType
from distfft.planner.steps import Reduction


class Turn(NamedTuple):
    """What a body may use in one turn of the loop, beside its inputs."""

    frame: records.Frame
    number: Value
    real: DType
    lanes: int
    constants: Value  # the address of its own
    totals: Sequence[Variable]  # a vector of doubles for each reduction

    def constant(self, place: int, count: int = 1) -> Value:
        """One of its constants, which have `count` reals each, repeated over the lanes."""
        reals = (self.constants + place * count * self.real.itemsize).load(scalar_type(self.real).times(count))
        return reals.shuffle(lane % count for lane in range(self.lanes))


# A body's results: each real with its place among the outputs. Each is stored before the next is asked for.
Results = Iterable[tuple[int, Value]]


@dataclass(frozen=True)
class Butterfly:
    """A forward transform of `radix` points, and then perhaps a twiddle for each result but the first."""

    radix: int
    twiddled: bool

    def emit(self, turn: Turn, inputs: Sequence[Load]) -> Results:
        sums, terms = Sums(), [Term(1, cache(load)) for load in inputs]
        values = butterfly([Complex(sums, *pair) for pair in zip(terms[::2], terms[1::2], strict=True)])
        return _modes(turn, values, self.twiddled)


@dataclass(frozen=True)
class LaneButterfly:
    """A butterfly of neighbouring lanes, as many as it has inputs, after twiddles that differ from input to input.

    Each lane of a result comes from one of the inputs.
    """

    def emit(self, turn: Turn, inputs: Sequence[Load]) -> Results:
        reals, imags = (transposed([load() for load in inputs[part::2]]) for part in range(2))

        @cache
        def point(place: int) -> tuple[Value, Value]:
            real, imag = reals[place], imags[place]
            return _twiddled(turn, place, real, imag, len(reals)) if place else (real, imag)

        loads = [partial(lambda place: point(place // 2)[place % 2], place) for place in range(len(inputs))]
        return Butterfly(len(reals), twiddled=False).emit(turn, loads)


@dataclass(frozen=True)
class RealLaneButterfly:
    """A `LaneButterfly` for a real line, or its inverse. Modes past the middle are their mirror images.

    The inverse's last constant is zero in the lane whose first and middle modes have no imaginary parts.
    """

    inverse: bool

    def emit(self, turn: Turn, inputs: Sequence[Load]) -> Results:
        points = len(inputs) // 2

        def mirrored(number: int, real: Value, imag: Value) -> Element:
            backwards = [lane ^ (points - 1) for lane in range(turn.lanes)]
            return (
                (real, imag)
                if 2 * number < points
                else (real.shuffle(backwards), (imag.like(0) - imag).shuffle(backwards))
            )

        @cache
        def mode(number: int) -> Element:
            real, imag = mirrored(number, inputs[2 * number](), inputs[2 * number + 1]())
            return real, imag if 2 * number % points else (turn.constant(2 * points - 2, points) > 0).select(imag, 0)

        if not self.inverse:
            for place, element in in_elements(LANE_BUTTERFLY.emit(turn, inputs)):
                yield from enumerate(mirrored(place // 2, *element), place)
            return
        loads = [partial(lambda place: mode(-(place // 2) % points)[place % 2], place) for place in range(2 * points)]
        columns = {
            place // 2: _twiddled(turn, place // 2, real, imag, points) if place else (real, imag)
            for place, (real, imag) in in_elements(Butterfly(points, twiddled=False).emit(turn, loads))
        }
        parts = (transposed([columns[number][part] for number in range(points)]) for part in range(2))
        yield from enumerate(itertools.chain(*zip(*parts, strict=True)))


@dataclass(frozen=True)
class RealButterfly:
    """A butterfly of an odd number of reals, which gives the modes up to the middle.

    Its transpose takes those modes, twiddles them first, and gives the transform of their whole spectrum.
    """

    radix: int
    twiddled: bool
    transposed: bool

    def emit(self, turn: Turn, inputs: Sequence[Load]) -> Results:
        sums, reals, half = Sums(), [load() for load in inputs], self.radix // 2
        for place in range(1, half + 1) if self.transposed and self.twiddled else ():
            reals[2 * place : 2 * place + 2] = _twiddled(turn, place, reals[2 * place], reals[2 * place + 1])
        terms = [Term(1, partial(reals.__getitem__, place)) for place in range(len(reals))]
        zero = terms[0].times(0)
        if not self.transposed:
            yield from _modes(turn, butterfly([Complex(sums, term, zero) for term in terms])[: half + 1], self.twiddled)
            return
        modes = [Complex(sums, *pair) * 2 for pair in zip(terms[2::2], terms[3::2], strict=True)]
        points = butterfly([Complex(sums, terms[0], zero), *modes, *[Complex(sums, zero, zero)] * half])
        for place in sorted(range(self.radix), key=lambda place: points[place].real.number):
            yield place, sums.emit(points[place].real)


def _modes(turn: Turn, values: Sequence[Complex], twiddled: bool) -> Results:
    """Each depends on every input, so none is stored before all have been loaded."""
    for place in sorted(range(len(values)), key=lambda place: values[place].number):
        parts = values[place].emit()
        yield from enumerate(_twiddled(turn, place, *parts) if twiddled and place else parts, 2 * place)


def _twiddled(turn: Turn, place: int, real: Value, imag: Value, count: int = 1) -> tuple[Value, Value]:
    return product(real, imag, turn.constant(2 * place - 2, count), turn.constant(2 * place - 1, count))


def product(real: Value, imag: Value, a: Value, b: Value) -> tuple[Value, Value]:
    return real * a - imag * b, real * b + imag * a


class Rotation:
    """Multiplies two reals by a 2 x 2 matrix."""

    def emit(self, turn: Turn, inputs: Sequence[Load]) -> Results:
        return enumerate(_rotated(turn, 0, inputs[0](), inputs[1]()))


@dataclass(frozen=True)
class Rotated:
    """A body that multiplies each pair of its inputs, or of its results, by a matrix of its own."""

    body: "Body"
    first: int  # of the matrices' constants
    before: bool

    def emit(self, turn: Turn, inputs: Sequence[Load]) -> Results:
        @cache
        def pair(place: int) -> list[Value]:
            return _rotated(turn, self.first + 2 * place, inputs[place](), inputs[place + 1]())

        if self.before:
            loads = [partial(lambda place: pair(place & ~1)[place & 1], place) for place in range(len(inputs))]
            yield from self.body.emit(turn, loads)
        else:
            for place, (real, imag) in in_elements(self.body.emit(turn, inputs)):
                yield from enumerate(_rotated(turn, self.first + 2 * place, real, imag), place)


def _rotated(turn: Turn, first: int, one: Value, other: Value) -> list[Value]:
    return [one * turn.constant(row) + other * turn.constant(row + 1) for row in (first, first + 2)]


def in_elements(results: Results, parts: int = 2) -> Iterator[tuple[int, Element]]:
    """Each element of that many parts, after the place of its first."""
    return ((each[0][0], tuple(part for _, part in each)) for each in zip(*[iter(results)] * parts, strict=True))


@dataclass(frozen=True)
class RealSplit:
    """Does `lowering.RealSplit` for a mode and its mirror image at once.

    Its constants are the weight, and whether the modes have imaginary parts.
    """

    gain: int
    inverse: bool

    def emit(self, turn: Turn, inputs: Sequence[Load]) -> Results:
        real, imag, mirror_real, mirror_imag = (load() for load in inputs)
        if self.inverse:
            is_complex = turn.constant(2) > 0
            imag, mirror_imag = is_complex.select(imag, 0), is_complex.select(mirror_imag, 0)
        a, b = _twiddled(turn, 1, real - mirror_real, imag + mirror_imag)
        gain = self.gain
        return enumerate([mirror_real * gain + a, b - mirror_imag * gain, real * gain - a, b - imag * gain])


@dataclass(frozen=True)
class Elementwise:
    """A traced expression of one or more values."""

    nodes: tuple[Node, ...]
    parts: tuple[int, ...]  # of each value
    steps: tuple[tuple[int, int], ...]  # for each axis whose index it reads, how far that moves from lane to lane
    fixed: tuple[int, ...]  # the axes whose index is the same in all turns, so that LLVM can move work out of the loop
    tables: tuple[tuple[int, bool], ...]  # the slot of each brick table, and whether the lanes' entries are neighbours
    reductions: tuple[Reduction, ...]  # of its last results
    points: int  # of each line in a vector

    def emit(self, turn: Turn, inputs: Sequence[Load]) -> Results:
        loads = iter(inputs)
        values = [tuple(next(loads)() for _ in range(count)) for count in self.parts]
        return enumerate(self.apply(turn, values, turn.number))

    def apply(self, turn: Turn, values: Sequence[Element], number: Value) -> list[Value]:
        """Returns the parts of the results for the loop's element of that number."""
        frame, table = turn.frame, field(turn.frame.step, STEP, "indices", POINTER)
        row = table + number * (8 * len(self.steps + self.tables))
        indices, entries = {}, {}
        for place, (axis, step) in enumerate(self.steps):
            index = ((table if axis in self.fixed else row) + 8 * place).load(I64, constant=True)
            indices[axis] = Index(frame.first_index(place) + index, step)
        for place, (slot, are_neighbours) in enumerate(self.tables, len(self.steps)):
            offset = (row + 8 * place).load(I64, constant=True)
            first, ahead = (tile.first_index(place) + offset for tile in (frame, frame.following()))
            entries[slot] = Entries(first, ahead, frame.index_stride(place), self.points, frame.valid, are_neighbours)
        parameters, valid = frame.parameters("parameters"), frame.valid * self.points
        results = render(frame.function, self.nodes, turn.lanes, values, indices, parameters, valid, number, entries)
        dtypes = [self.nodes[number].dtype for number in result_nodes(self.nodes)]
        kept = len(results) - len(self.reductions)
        for name, total, result, dtype in zip(self.reductions, turn.totals, results[kept:], dtypes[kept:], strict=True):
            total.set(combined(name, total.get(), *convert(result, dtype, np.dtype(np.float64))))
        wanted = [
            np.promote_types(turn.real, np.complex64) if dtype.kind == "c" else turn.real for dtype in dtypes[:kept]
        ]
        return list(itertools.chain(*map(convert, results, dtypes, wanted)))


@dataclass(frozen=True)
class Mapped:
    """A body that takes each of its results through a map."""

    body: "Body"
    map: Elementwise
    elements: int  # in a turn

    def emit(self, turn: Turn, inputs: Sequence[Load]) -> Results:
        (parts,) = self.map.parts
        for place, element in in_elements(self.body.emit(turn, inputs), parts):
            yield from enumerate(self.map.apply(turn, [element], turn.number * self.elements + place // parts), place)


class Stage(NamedTuple):
    """What one turn of a loop does, within a codelet."""

    body: "Body"
    # Each is the number of an earlier stage and a place among its results. The loads are stage -1, and None is zero.
    inputs: tuple[tuple[int, int] | None, ...]
    first_constant: int
    first_result: int | None  # if its results are the codelet's


@dataclass(frozen=True)
class Codelet:
    """Bodies that hand their results to each other in registers."""

    stages: tuple[Stage, ...]

    def emit(self, turn: Turn, inputs: Sequence[Load]) -> Results:
        zero = turn.frame.function.constant(scalar_type(turn.real).times(turn.lanes), 0)
        values: dict[tuple[int, int] | None, Value] = {None: zero}

        def take(source: tuple[int, int] | None) -> Value:
            return inputs[source[1]]() if source and source[0] < 0 else values[source]

        for number, stage in enumerate(self.stages):
            own = turn._replace(constants=turn.constants + stage.first_constant * turn.real.itemsize)
            for place, value in stage.body.emit(own, [partial(take, source) for source in stage.inputs]):
                values[number, place] = value
                if stage.first_result is not None:
                    yield stage.first_result + place, value


class Copy:
    def emit(self, turn: Turn, inputs: Sequence[Load]) -> Results:
        return [(place, load()) for place, load in enumerate(inputs)]


Body = (
    Butterfly
    | LaneButterfly
    | RealLaneButterfly
    | RealButterfly
    | Rotation
    | Rotated
    | RealSplit
    | Elementwise
    | Mapped
    | Codelet
    | Copy
)
LANE_BUTTERFLY, ROTATION, COPY = LaneButterfly(), Rotation(), Copy()


def combined(name: Reduction, one: Value, other: Value) -> Value:
    return one + other if name == "sum" else one.function.intrinsic(f"{name}imum", one, other)
