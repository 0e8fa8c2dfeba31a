"""Generates the kernels of the CPU pass. A kernel is a loop that reads vectors, runs a body on them, and writes them.

Each lane of a vector belongs to another line, with real and imaginary parts apart, so a body is its scalar formula.
Lengths, strides and the direction come in tables at run time, so a few dozen kernels serve all shapes.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import numpy as np

from distfft.callbacks.expression import Node, result_nodes
from distfft.codegen.butterflies import butterfly
from distfft.cpu import jit, records
from distfft.cpu.access import Access, Elements, Slots, Transfer
from distfft.cpu.expressions import Index, convert, render, scalar_type
from distfft.cpu.ir import DOUBLE, I32, I64, POINTER, VOID, Function, Value, Variable
from distfft.cpu.records import STEP, field
from distfft.geometry.dtypes import DType
from distfft.planner.steps import Reduction

# Kernels that no program uses any longer are unloaded beyond this many.
KEPT_KERNELS = 256
IDENTITIES = {"sum": 0.0, "max": -math.inf, "min": math.inf}

# Emits the load of one real, so that a body can put each just before its use.
Load = Callable[[], Value]


class Complex:
    """A vector of complex numbers, whose operators emit code."""

    _numbers = itertools.count()

    def __init__(self, real: Load, imag: Load) -> None:
        self._loads, self.number = (real, imag), next(self._numbers)

    @classmethod
    def of(cls, real: Value, imag: Value) -> "Complex":
        return cls(lambda: real, lambda: imag)

    @cached_property
    def parts(self) -> tuple[Value, Value]:
        return self._loads[0](), self._loads[1]()

    def __add__(self, other: "Complex") -> "Complex":
        return Complex.of(self.parts[0] + other.parts[0], self.parts[1] + other.parts[1])

    def __sub__(self, other: "Complex") -> "Complex":
        return Complex.of(self.parts[0] - other.parts[0], self.parts[1] - other.parts[1])

    def __mul__(self, constant: complex) -> "Complex":
        (real, imag), a, b = self.parts, constant.real, constant.imag
        if constant in (1j, -1j):
            return Complex.of(-imag, real) if b > 0 else Complex.of(imag, -real)
        if not b:
            return self if a == 1 else Complex.of(-real, -imag) if a == -1 else Complex.of(real * a, imag * a)
        return self.times(a, b)

    def times(self, a: Value | float, b: Value | float) -> "Complex":
        real, imag = self.parts
        return Complex.of(real * a - imag * b, real * b + imag * a)

    def conjugate(self) -> "Complex":
        return Complex.of(self.parts[0], -self.parts[1])


class Turn(NamedTuple):
    """What a body may use in one turn of the loop, beside its inputs."""

    frame: records.Frame
    number: Value
    real: DType
    lanes: int
    constant: Callable[[int], Value]
    totals: Sequence[Variable]  # a vector of doubles for each reduction


# A body's results: each real with its place among the outputs, in the order in which they are best stored.
Results = list[tuple[int, Value]]


def _in_order(values: Sequence[Complex], order: Sequence[int]) -> Results:
    return [(2 * place + part, values[place].parts[part]) for place in order for part in (0, 1)]


class Butterfly(NamedTuple):
    """A forward transform of `radix` points, and then perhaps a twiddle for each result but the first."""

    radix: int
    twiddled: bool

    def emit(self, turn: Turn, inputs: Sequence[Load]) -> Results:
        values = butterfly(list(map(Complex, inputs[::2], inputs[1::2])))
        order = sorted(range(self.radix), key=lambda place: values[place].number)
        for place in order:
            if self.twiddled and place:
                values[place] = values[place].times(turn.constant(2 * place - 2), turn.constant(2 * place - 1))
        return _in_order(values, order)


class Rotation:
    """Multiplies two reals by a 2 x 2 matrix."""

    def emit(self, turn: Turn, inputs: Sequence[Load]) -> Results:
        first, second = inputs[0](), inputs[1]()
        return [(row, first * turn.constant(2 * row) + second * turn.constant(2 * row + 1)) for row in (0, 1)]


class RealSplit(NamedTuple):
    """Does `lowering.RealSplit` for a mode and its mirror image at once."""

    gain: int

    def emit(self, turn: Turn, inputs: Sequence[Load]) -> Results:
        value, mirror = Complex(*inputs[:2]), Complex(*inputs[2:]).conjugate()
        weighted = (value - mirror).times(turn.constant(0), turn.constant(1))
        return _in_order([mirror * self.gain + weighted, (value * self.gain - weighted).conjugate()], (0, 1))


class Elementwise(NamedTuple):
    """A traced expression of one or more values."""

    nodes: tuple[Node, ...]
    parts: tuple[int, ...]  # of each value
    steps: tuple[tuple[int, int], ...]  # for each axis whose index it reads, how far that moves from lane to lane
    reductions: tuple[Reduction, ...]  # of its last results

    def emit(self, turn: Turn, inputs: Sequence[Load]) -> Results:
        frame, loads = turn.frame, iter(inputs)
        values = [tuple(next(loads)() for _ in range(count)) for count in self.parts]
        row = field(frame.step, STEP, "indices", POINTER) + turn.number * (8 * len(self.steps))
        indices = {
            axis: Index(frame.first_index(place) + (row + 8 * place).load(I64), step)
            for place, (axis, step) in enumerate(self.steps)
        }
        parameters = frame.parameters("parameters")
        results = render(frame.function, self.nodes, turn.lanes, values, indices, parameters, frame.valid)
        dtypes = [self.nodes[number].dtype for number in result_nodes(self.nodes)]
        kept = len(results) - len(self.reductions)
        for name, total, result, dtype in zip(self.reductions, turn.totals, results[kept:], dtypes[kept:], strict=True):
            total.set(_combined(name, total.get(), *convert(result, dtype, np.dtype(np.float64))))
        wanted = [
            np.promote_types(turn.real, np.complex64) if dtype.kind == "c" else turn.real for dtype in dtypes[:kept]
        ]
        return list(enumerate(itertools.chain(*map(convert, results, dtypes, wanted))))


class Copy:
    def emit(self, turn: Turn, inputs: Sequence[Load]) -> Results:
        return [(place, load()) for place, load in enumerate(inputs)]


Body = Butterfly | Rotation | RealSplit | Elementwise | Copy
ROTATION, COPY = Rotation(), Copy()


class Kernel(NamedTuple):
    """All that a kernel's code depends on."""

    real: DType
    lanes: int
    reader: Access
    body: Body
    writer: Access | None  # None writes the slots that were read
    constants: int = 0  # for each turn
    scaled: bool = False


@lru_cache(maxsize=KEPT_KERNELS)
def compiled_kernel(kernel: Kernel, body_name: str, processor: jit.Processor) -> jit.MachineCode:
    """The body's name is only part of the key, in which bodies with equal fields would otherwise be equal."""
    function = Function(records.KERNEL_PARAMETERS, fuses=True)
    frame = records.Frame(function, *function.parameters)
    vector = scalar_type(kernel.real).times(kernel.lanes)
    reader = Transfer(kernel.reader, frame, "reader", kernel.real, kernel.lanes)
    writer = Transfer(kernel.writer, frame, "writer", kernel.real, kernel.lanes) if kernel.writer else reader
    constants, size = field(frame.step, STEP, "constants", POINTER), kernel.real.itemsize
    scale = frame.parameters("scale").load(vector.times(0)).splat(kernel.lanes) if kernel.scaled else None
    prefetchers = [
        _prefetcher(frame, name) for name in ("next_input", "next_output") if isinstance(kernel.body, Butterfly)
    ]

    def constant(row: Value, place: int) -> Value:
        return (row + place * size).load(vector.times(0)).splat(kernel.lanes)

    reductions = kernel.body.reductions if isinstance(kernel.body, Elementwise) else ()
    totals = [Variable(function.constant(DOUBLE.times(kernel.lanes), IDENTITIES[name])) for name in reductions]
    with function.count(0, field(frame.step, STEP, "count")) as number:
        for prefetch in prefetchers:
            prefetch(number)
        row = constants + number * (kernel.constants * size)
        turn = Turn(frame, number, kernel.real, kernel.lanes, partial(constant, row), totals)
        results = kernel.body.emit(turn, reader.read(number))
        writer.write(number, [(place, value * scale if scale else value) for place, value in results])
    for place, (name, total) in enumerate(zip(reductions, totals, strict=True)):
        _reduce_into(frame.totals() + 8 * place, name, total.get(), frame.valid)
    converts = any(isinstance(end, Elements) and end.stored != end.computed for end in (kernel.reader, kernel.writer))
    return jit.load(function, processor, optimize=converts or isinstance(kernel.body, Elementwise))


def _combined(name: Reduction, one: Value, other: Value) -> Value:
    return one + other if name == "sum" else one.function.intrinsic(f"{name}imum", one, other)


def _reduce_into(address: Value, name: Reduction, total: Value, valid: Value) -> None:
    lanes = total.type.lanes
    total = (total.function.constant(I64.times(lanes), range(lanes)) < valid).select(total, IDENTITIES[name])
    while lanes := lanes // 2:
        total = _combined(name, total.shuffle(range(lanes)), total.shuffle(range(lanes, 2 * lanes)))
    address.store(_combined(name, address.load(DOUBLE), total.lane(0)))


def _prefetcher(frame: records.Frame, name: str) -> Callable[[Value], None]:
    """Each turn requests a few cache lines of a later tile, so that memory is busy while the arithmetic runs."""
    function, address = frame.function, frame.address(name)
    table = field(frame.step, STEP, f"{name}_table", POINTER)
    each = field(frame.step, STEP, f"{name}_count") * 8

    def prefetch(number: Value) -> None:
        first = table + number * each
        with function.count(first, first + each, 8 * records.PREFETCH_GROUP) as entries:
            for place in range(records.PREFETCH_GROUP):
                line = address + (entries + 8 * place).load(I64)
                function.call("llvm.prefetch.p0", VOID, line, *(function.constant(I32, flag) for flag in (0, 2, 1)))

    return prefetch


def slots_access(table: np.ndarray) -> Slots:
    """The access for a table of slots, with a row for each turn."""
    paired = table.shape[1] % 2 == 0 and bool(
        (table[:, 1::2] == table[:, ::2] + 1).all() and not (table[:, ::2] % 2).any()
    )
    return Slots(table.shape[1], paired)
