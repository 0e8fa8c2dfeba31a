"""Generates the loads and stores of a kernel: between vectors and scratch slots, or the arrays in memory."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import NamedTuple

from distfft.cpu.elements import Element, scalar_type
from distfft.cpu.expressions import convert
from distfft.cpu.ir import DOUBLE, I32, I64, POINTER, VOID, Value, joined
from distfft.cpu.records import BIN_PLACE, GAP, STEP, Frame, field
from distfft.cpu.shuffles import transposed
from distfft.geometry.dtypes import DType, parts_in
from distfft.geometry.strides import CACHE_LINE


class Slots(NamedTuple):
    """`count` reals in scratch. The table has a 32-bit offset for each, or if they are `paired` for every other one."""

    reals: int
    paired: bool


class Elements(NamedTuple):
    """`count` elements of each line, in an array. The table has 64-bit offsets.

    Where neighbouring lines lie close together in memory, each element is one load and has its own offset. Otherwise
    each line is loaded apart and transposed, in runs of `run` contiguous elements that have an offset each. In a
    lengthwise tile, an element stands for `points` contiguous ones, which take neighbouring lanes for each line.
    """

    stored: DType
    computed: DType
    elements: int
    run: int = 0  # where they are transposed
    masked: bool = False  # some lanes may lie beyond the array
    missing: int = 0  # or this many always do
    streaming: bool = False  # stores go past the cache, which saves reading their lines first
    spacing: int = 1  # from line to line, in elements; masks leave out any between
    gaps: tuple[tuple[int, bool], ...] = ()  # each element whose offset may be `GAP`, and whether it always is
    points: int = 0


Access = Slots | Elements


class Transfer:
    """One end of a kernel. It is made before the loop, where it emits what all turns have in common."""

    def __init__(self, access: Access, frame: Frame, name: str, real: DType, lanes: int) -> None:
        self._access, self._function, self._lanes = access, frame.function, lanes
        self._vector, self._vector_bytes = scalar_type(real).times(lanes), lanes * real.itemsize
        self._table = field(frame.step, STEP, f"{name}_table", POINTER)
        self._slots: Callable[[int], Value] | None = None
        if isinstance(access, Slots):
            self._start = frame.scratch
            return
        self._gaps, self._elsewhere = dict(access.gaps), frame.scratch + BIN_PLACE * (name == "writer")
        self._start, self._parts = frame.address(name), parts_in(access.stored)
        self._scalar, self._mask = scalar_type(access.stored), None
        # The lane of each real in memory. Those between the lines count as beyond the last.
        present = range(lanes - access.missing)
        places = [(lane, *[lanes] * (abs(access.spacing) - 1)) for lane in present[:: -1 if access.spacing < 0 else 1]]
        self._owners = [lane for lane in itertools.chain(*places) for _ in range(self._parts)]
        self._firsts = [self._owners.index(min(lane, present[-1])) for lane in range(lanes)]
        if access.spacing < 0:
            self._start += (len(present) - 1) * access.spacing * access.stored.itemsize
        if access.run or access.points:
            # Lanes beyond the last line repeat it.
            last, stride = frame.valid - 1, frame.lane_stride(name)
            lines = range(lanes // (access.points or 1))
            self._lines = [frame.function.intrinsic("smin", last, last.like(line)) * stride for line in lines]
        elif access.masked or abs(access.spacing) > 1:
            owners = frame.function.constant(I32.times(len(self._owners)), self._owners)
            self._mask = owners < frame.valid.convert("trunc", I32)

    def read(self, turn: Value) -> list[Callable[[], Value]]:
        """Returns a function for each real, which emits its load."""
        access = self._access
        if isinstance(access, Slots):
            slot = self._slots = self._slot_finder(access, turn)
            return [partial(lambda place: slot(place).load(self._vector), place) for place in range(access.reals)]
        rows = cache(partial(self._load_transposed, access, turn))

        @cache
        def element(place: int) -> Element:
            if access.run:
                stored = tuple(rows(place // access.run)[place % access.run * self._parts :][: self._parts])
            elif self._gaps.get(place):
                stored = (self._function.constant(self._vector, 0),) * self._parts
            else:
                address, run = self._element_address(access, turn, place), access.points * self._parts
                whole = joined(self._load_lines(address, run)) if run else self._load(address)
                stored = tuple(whole.shuffle(first + part for first in self._firsts) for part in range(self._parts))
            return stored if access.stored == access.computed else convert(stored, access.stored, access.computed)

        places = [(place, part) for place in range(access.elements) for part in range(parts_in(access.computed))]
        return [partial(lambda place, part: element(place)[part], *each) for each in places]

    def write(self, turn: Value, results: Iterable[tuple[int, Value]]) -> None:
        access = self._access
        if isinstance(access, Slots):
            slot = self._slots or self._slot_finder(access, turn)
            for place, value in results:
                slot(place).store(value)
            return
        elements = self._stored_elements(access, results)
        if access.run:
            for number, run in itertools.groupby(elements, lambda each: each[0] // access.run):
                self._store_transposed(access, turn, number, [part for _, element in run for part in element])
            return
        for place, element in elements:
            if not self._gaps.get(place):
                address, whole = self._element_address(access, turn, place), self._in_memory_order(element)
                if access.points:
                    self._store_lines(access, address, [whole], access.points * self._parts)
                else:
                    self._store(access, address, whole)

    def _in_memory_order(self, element: Element) -> Value:
        reals = [(number % self._parts, lane % self._lanes) for number, lane in enumerate(self._owners)]
        if len(element) == 2 and element[0].type == DOUBLE.times(4):
            # Without the fence, LLVM moves both parts across their halves first, which is slow on AMD.
            element = tuple(self._function.intrinsic("arithmetic.fence", row) for row in transposed(list(element)))
            reals = [(lane % 2, lane - lane % 2 + part) for part, lane in reals]
        return element[0].shuffle((vector * self._lanes + lane for vector, lane in reals), *element[1:])

    def _stored_elements(self, access: Elements, results: Iterable[tuple[int, Value]]) -> Iterator[tuple[int, Element]]:
        """Joins the parts of each element, which follow each other, and converts it."""
        given, element = parts_in(access.computed), Element()
        for place, value in results:
            element = (*element, value) if place % given else (value,)
            if len(element) == given and access.stored != access.computed:
                converted = convert(element, access.computed, access.stored)
                element = tuple(part.convert("zext", self._scalar.times(self._lanes)) for part in converted)
            if place % given == given - 1:
                yield place // given, element

    def _slot_finder(self, access: Slots, turn: Value) -> Callable[[int], Value]:
        together = 1 + access.paired
        row = self._table + turn * (4 * access.reals // together)

        @cache
        def entry(number: int) -> Value:
            return self._start + (row + 4 * number).load(I32, constant=True).convert("zext", I64)

        return lambda place: entry(place // together) + place % together * self._vector_bytes

    def _element_address(self, access: Elements, turn: Value, place: int) -> Value:
        entries = access.elements // (access.run or 1)
        offset = (self._table + turn * (8 * entries) + 8 * place).load(I64)
        address = self._start + offset
        return offset.equals(GAP).select(self._elsewhere, address) if place in self._gaps else address

    def _load(self, address: Value) -> Value:
        type = self._scalar.times(len(self._owners))
        if self._mask is None:
            return address.load(type)
        arguments = address, self._function.constant(I32, 1), self._mask, self._function.constant(type, 0)
        return self._function.call(f"llvm.masked.load.{type.suffix}.p0", type, *arguments)

    def _store(self, access: Elements, address: Value, value: Value) -> None:
        if self._mask is not None:
            arguments = value, address, self._function.constant(I32, 1), self._mask
            self._function.call(f"llvm.masked.store.{value.type.suffix}.p0", VOID, *arguments)
        elif access.streaming:
            alignment = min(CACHE_LINE, value.type.lanes * value.type.bits // 8)
            self._function.emit(VOID, f"store {value}, {address}, align {alignment}, !nontemporal !{{i32 1}}")
        else:
            address.store(value)

    def _load_lines(self, address: Value, run: int) -> list[Value]:
        """Returns `run` reals of each line."""
        return [(address + line).load(self._scalar.times(run)) for line in self._lines]

    def _load_transposed(self, access: Elements, turn: Value, number: int) -> list[Value]:
        address, run = self._element_address(access, turn, number), access.run * self._parts
        pieces = self._load_lines(address, run)
        return transposed([joined(pieces[first::run]) for first in range(run)])

    def _store_transposed(self, access: Elements, turn: Value, number: int, reals: list[Value]) -> None:
        self._store_lines(access, self._element_address(access, turn, number), transposed(reals), len(reals))

    def _store_lines(self, access: Elements, address: Value, vectors: list[Value], run: int) -> None:
        """The lines take `run` reals from each of the vectors in turn."""
        # Backwards, so that the last line's own lanes overwrite those beyond it.
        for number, line in reversed(list(enumerate(self._lines))):
            place, vector = divmod(number, len(vectors))
            self._store(access, address + line, vectors[vector].shuffle(range(place * run, (place + 1) * run)))
