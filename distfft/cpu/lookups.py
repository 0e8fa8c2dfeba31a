"""Reads a callback's tables. Indices that grow evenly from lane to lane are followed, so most reads are one load."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from distfft.callbacks.expression import Node
from distfft.cpu import ir, jit
from distfft.cpu.elements import Element, is_complex, load_element, scalar_type
from distfft.cpu.ir import I32, I64, POINTER, Value, Variable, joined
from distfft.geometry.dtypes import DType
from distfft.geometry.strides import CACHE_LINE


class Ramp(NamedTuple):
    """An integer whose lane `l` is `first + l * step`, provided that all of the scalar `conditions` hold."""

    first: Value
    step: int
    conditions: tuple[Value, ...] = ()


class Entries(NamedTuple):
    """Where a vector's entries lie in a table: `points` neighbours for each of its lines."""

    first: Value  # in bytes, as are the next two
    ahead: Value  # the same in the next tile
    step: Value
    points: int
    lines: Value  # that exist
    are_neighbours: bool  # even those of different lines


def follow(node: Node, args: Sequence[Any], ramps: Sequence[Ramp | None], valid: Value) -> Ramp | None:
    """Returns a node's ramp, if it has one because its operands do."""
    known = [ramp for ramp in ramps if ramp]
    if len(known) < len(ramps) or node.dtype.kind != "i" or not any(ramp.step for ramp in known):
        return None
    a, b = known[0], known[-1]
    conditions = tuple(condition for ramp in known for condition in ramp.conditions)
    last = a.first + (valid - 1) * a.step
    if node.op == "cast":
        if node.dtype.itemsize < args[0].dtype.itemsize:
            limits = np.iinfo(node.dtype)
            conditions += tuple((end >= limits.min) & (end <= limits.max) for end in (a.first, last))
        return Ramp(a.first, a.step, conditions)
    if node.op == "frequency":
        is_negative = a.first >= known[1].first
        first = is_negative.select(a.first - b.first, a.first)
        return Ramp(first, a.step, (*conditions, is_negative.equals(last >= known[1].first)))
    if node.dtype.itemsize < 8:
        return None
    match node.op:
        case "add":
            return Ramp(a.first + b.first, a.step + b.step, conditions)
        case "subtract":
            return Ramp(a.first - b.first, a.step - b.step, conditions)
        case "negative":
            return Ramp(-a.first, -a.step, conditions)
        case "multiply" if args[0].known is not None or args[1].known is not None:
            return Ramp(a.first * b.first, a.step * (args[1].known or 0) + b.step * (args[0].known or 0), conditions)
    return None


class Table:
    """Reads a table whose address, shape and strides lie at `header`."""

    def __init__(self, header: Value, dtype: DType, axes: int, turn: Value) -> None:
        words = [(header + 8 * word).load(I64, constant=True) for word in range(1, 1 + 2 * axes)]
        self._address = header.load(POINTER, constant=True)
        self._shape = words[:axes]
        self._strides = words[axes:]
        self._function, self._dtype, self._turn = header.function, dtype, turn

    def read(self, indices: Sequence[Value], ramps: Sequence[Ramp | None], lanes: int, valid: Value) -> Element:
        """Emits one load if all lanes read the same entry or neighbouring ones, and a gather only as a last resort."""
        address, varying = self._address, []
        for index, ramp, length, stride in zip(indices, ramps, self._shape, self._strides, strict=True):
            if index.type.lanes:
                varying.append((index, ramp, length, stride))
            else:
                address += self._clamped(index, length) * stride
        if not varying:
            return load_element(address, self._dtype)

        def gather() -> Element:
            offsets = [self._clamped(index, length) * stride for index, _, length, stride in varying]
            return self._gather(address + sum(offsets[1:], offsets[0]))

        if not self._has_masks:
            valid = valid.like(lanes)  # without masked loads, a run is loaded only if the table has all of it
        start, step, is_straight = address, valid.like(0), self._function.constant(ir.BOOL, 1)
        for _, ramp, length, stride in varying:
            if ramp is None:
                return gather()
            first = (ramp.first < 0).select(ramp.first + length, ramp.first)
            inside = [end.apply("icmp ult", length, "i1") for end in (first, first + (valid - 1) * ramp.step)]
            for condition in *ramp.conditions, *inside:
                is_straight &= condition
            start, step = start + first * stride, step + stride * ramp.step
        forwards, backwards = (is_straight & step.equals(sign * self._dtype.itemsize) for sign in (1, -1))
        zero = self._function.constant(scalar_type(self._dtype).times(lanes), 0)
        results = [Variable(zero) for _ in range(1 + is_complex(self._dtype))]
        for condition, read in (
            (forwards, partial(self._load_run, start, lanes, valid, backwards=False)),
            (backwards, partial(self._load_run, start, lanes, valid, backwards=True)),
            (is_straight & ~(forwards | backwards), partial(self._load_strided, start, step, lanes, valid)),
            (~is_straight, gather),
        ):
            with self._function.when(condition):
                for result, part in zip(results, read(), strict=True):
                    result.set(part)
        return tuple(result.get() for result in results)

    def read_entries(self, entries: Entries, lanes: int) -> Element:
        """Checks nothing, and does not branch."""
        start, lines = self._address + entries.first, lanes // entries.points
        ahead = self._address + entries.ahead
        self._prefetch(ahead if entries.are_neighbours else ahead + (self._turn & (lines - 1)) * entries.step, lanes)
        if entries.are_neighbours and self._has_masks:
            return self._load_masked(start, range(lanes), entries.lines * entries.points)
        return self._load_lines(start, entries.step, lines, entries.lines, entries.points)

    @property
    def _has_masks(self) -> bool:
        return jit.processor().has("avx512bw" if self._dtype.itemsize < 4 else "avx")

    def _clamped(self, index: Value, length: Value) -> Value:
        """Indices were checked beforehand, but not those of spare lanes, and rounding may differ from NumPy's."""
        index = (index < 0).select(index + length, index)
        return self._function.intrinsic("umin", index, index.like(length - 1))

    def _gather(self, addresses: Value) -> Element:
        type = scalar_type(self._dtype).times(addresses.type.lanes)
        name = f"llvm.masked.gather.{type.suffix}.{addresses.type.suffix}"
        every_lane = self._function.constant(type.of("i1"), 1)
        offsets = range(0, self._dtype.itemsize, type.bits // 8)
        return tuple(self._masked(name, type, addresses + offset, every_lane) for offset in offsets)

    def _load_run(self, start: Value, lanes: int, valid: Value, *, backwards: bool) -> Element:
        lowest = start + (1 - lanes) * self._dtype.itemsize if backwards else start
        self._prefetch(lowest + (-lanes if backwards else lanes) * self._dtype.itemsize, lanes)
        return self._load_masked(lowest, range(lanes)[:: -1 if backwards else 1], valid)

    def _load_masked(self, start: Value, order: range, valid: Value) -> Element:
        """Neighbouring entries go to the lanes in that order."""
        count = 1 + is_complex(self._dtype)
        type = scalar_type(self._dtype).times(len(order) * count)
        owners = self._function.constant(type.of("i32"), [lane for lane in order for _ in range(count)])
        run = self._masked(f"llvm.masked.load.{type.suffix}.p0", type, start, owners < valid.convert("trunc", I32))
        return tuple(run.shuffle(lane * count + part for lane in order) for part in range(count))

    def _load_strided(self, start: Value, step: Value, lanes: int, valid: Value) -> Element:
        """A load for each lane is several times as fast as a gather. Turns take turns to prefetch each lane's line."""
        self._prefetch(start + ((self._turn & (lanes - 1)) + lanes) * step, lanes)
        return self._load_lines(start, step, lanes, valid, 1)

    def _load_lines(self, start: Value, step: Value, lines: int, valid: Value, points: int) -> Element:
        """Lines beyond the last valid one repeat it."""
        count = 1 + is_complex(self._dtype)
        later = (self._function.intrinsic("smin", valid - 1, valid.like(line)) for line in range(1, lines))
        addresses = start, *(start + place * step for place in later)
        run = joined([address.load(scalar_type(self._dtype).times(points * count)) for address in addresses])
        return tuple(run.shuffle(range(part, lines * points * count, count)) for part in range(count))

    def _prefetch(self, start: Value, entries: int) -> None:
        """Of the next tile's entries, since the processor cannot follow as many streams as a tile has."""
        for offset in range(0, entries * self._dtype.itemsize, CACHE_LINE):
            (start + (offset + min(CACHE_LINE, entries * self._dtype.itemsize) - 1)).prefetch()

    def _masked(self, name: str, type: ir.Type, address: Value, mask: Value) -> Value:
        constant = self._function.constant
        return self._function.call(name, type, address, constant(I32, 1), mask, constant(type, 0))
