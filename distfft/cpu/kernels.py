"""Generates the kernels of the CPU pass. A kernel is a loop that reads vectors, runs a body on them, and writes them.

Lengths, strides and the direction come in tables at run time, so shapes share their kernels.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from distfft.cpu import jit, records
from distfft.cpu.access import Access, Elements, Slots, Transfer
from distfft.cpu.bodies import Body, Elementwise, Mapped, Results, Turn, combined, in_elements, product
from distfft.cpu.elements import scalar_type
from distfft.cpu.ir import DOUBLE, I64, POINTER, Function, Type, Value, Variable
from distfft.cpu.records import STEP, field
from distfft.geometry.dtypes import DType
from distfft.planner.steps import IDENTITIES, Reduction

# Kernels that no program uses any longer are unloaded beyond this many.
KEPT_KERNELS = 256


class Kernel(NamedTuple):
    """All that a kernel's code depends on."""

    real: DType
    lanes: int
    reader: Access
    body: Body
    writer: Access | None  # None writes the slots that were read
    constants: int = 0  # for each turn
    scaled: bool = False
    twiddles: int = 0  # for each turn: factors for its complex results, which differ from lane to lane
    has_ratios: bool = False  # each of those is the first lane's times a vector
    prefetches: tuple[tuple[str, int], ...] = ()  # the name of each table, and its entries for each turn


_kept: OrderedDict[tuple[Kernel, jit.Processor], jit.MachineCode] = OrderedDict()


def compiled_kernel(kernel: Kernel, processor: jit.Processor) -> jit.MachineCode:
    """The oldest kernel goes first, even if it is used often, since each keeps the linker that loaded it alive."""
    key = kernel, processor
    if (code := _kept.get(key)) is None:
        code = _kept[key] = _compile(kernel, processor)
        if len(_kept) > KEPT_KERNELS:
            _kept.popitem(last=False)
    return code


def _compile(kernel: Kernel, processor: jit.Processor) -> jit.MachineCode:
    function = Function(records.KERNEL_PARAMETERS, fuses=True)
    frame = records.Frame(function, *function.parameters)
    vector = scalar_type(kernel.real).times(kernel.lanes)
    reader = Transfer(kernel.reader, frame, "reader", kernel.real, kernel.lanes)
    writer = Transfer(kernel.writer, frame, "writer", kernel.real, kernel.lanes) if kernel.writer else reader
    constants, size = field(frame.step, STEP, "constants", POINTER), kernel.real.itemsize
    scale = frame.parameters("scale").load(vector.times(0)).splat(kernel.lanes) if kernel.scaled else None
    twiddles = _twiddle_tables(frame, vector, kernel.has_ratios) if kernel.twiddles else []
    prefetchers = [each for table in kernel.prefetches for each in _prefetchers(frame, *table)]
    reductions = kernel.body.reductions if isinstance(kernel.body, Elementwise) else ()
    totals = [Variable(function.constant(DOUBLE.times(kernel.lanes), IDENTITIES[name])) for name in reductions]
    with function.count(0, field(frame.step, STEP, "count")) as number:
        row = constants + number * (kernel.constants * size)
        turn = Turn(frame, number, kernel.real, kernel.lanes, row, totals)
        inputs = reader.read(number)
        results = kernel.body.emit(turn, inputs)
        results = _among(results, [partial(each, number) for each in prefetchers], len(inputs))
        for table, factor in twiddles:
            results = _times(results, table + number * (2 * kernel.twiddles * _bytes_in(factor)), factor)
        writer.write(number, ((place, value * scale if scale else value) for place, value in results))
    for place, (name, total) in enumerate(zip(reductions, totals, strict=True)):
        _reduce_into(frame.totals() + 8 * place, name, total.get(), frame.valid)
    converts = any(isinstance(end, Elements) and end.stored != end.computed for end in (kernel.reader, kernel.writer))
    return jit.load(function, processor, optimize=converts or isinstance(kernel.body, Elementwise | Mapped))


def _among(results: Results, prefetches: Sequence[Callable[[], None]], expected: int) -> Results:
    """Spreads the prefetches over about that many results. A burst of them would stall the loads and stores."""
    done = 0
    for count, result in enumerate(results, 1):
        yield result
        for prefetch in prefetches[done : (done := len(prefetches) * count // max(1, expected))]:
            prefetch()
    for prefetch in prefetches[done:]:
        prefetch()


def _twiddle_tables(frame: records.Frame, vector: Type, has_ratios: bool) -> list[tuple[Value, Type]]:
    """The address and the type of each of the tile's tables, whose entries multiply to its twiddles."""
    factors, ratios = (field(frame.step, STEP, name, POINTER) for name in ("twiddles", "twiddle_ratios"))
    factors += frame.first_index(0) * field(frame.step, STEP, "twiddles_stride")
    return [(factors, vector.times(0)), (ratios, vector)] if has_ratios else [(factors, vector)]


def _times(results: Results, factors: Value, type: Type) -> Results:
    """Multiplies each complex result by its factor, whose parts are of that type."""
    for place, (real, imag) in in_elements(results):
        a, b = ((factors + each * _bytes_in(type)).load(type) for each in (place, place + 1))
        yield from enumerate(product(real, imag, a, b), place)


def _bytes_in(type: Type) -> int:
    return max(1, type.lanes) * type.bits // 8


def _reduce_into(address: Value, name: Reduction, total: Value, valid: Value) -> None:
    lanes = total.type.lanes
    total = (total.function.constant(I64.times(lanes), range(lanes)) < valid).select(total, IDENTITIES[name])
    while lanes := lanes // 2:
        total = combined(name, total.shuffle(range(lanes)), total.shuffle(range(lanes, 2 * lanes)))
    address.store(combined(name, address.load(DOUBLE), total.lane(0)))


def _prefetchers(frame: records.Frame, name: str, count: int) -> list[Callable[[Value], None]]:
    """Each turn requests a few cache lines of the next tile, so that memory is busy while the arithmetic runs."""
    address = frame.following().address(name)
    table = field(frame.step, STEP, f"{name}_table", POINTER)

    def prefetch(place: int, number: Value) -> None:
        (address + (table + number * (8 * count) + 8 * place).load(I64)).prefetch()

    return [partial(prefetch, place) for place in range(count)]


def slots_access(table: np.ndarray) -> Slots:
    """The access for a table of slots, with a row for each turn."""
    paired = table.shape[1] % 2 == 0 and bool(
        (table[:, 1::2] == table[:, ::2] + 1).all() and not (table[:, ::2] % 2).any()
    )
    return Slots(table.shape[1], paired)
