"""Writes a traced expression as LLVM code for one vector of elements, and packs its parameters.

A value that is the same in all lanes stays a scalar, so LLVM can move it out of loops. Only operation names, types and
numbers of nodes reach the code; none of the user's text does.
"""

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from distfft.callbacks.expression import Expression, Node, index_axes, result_nodes
from distfft.callbacks.tables import host_address
from distfft.codegen.operations import cast, compute
from distfft.codegen.scalars import Number, Numbers, Scalar, from_parts, literal, parts, where
from distfft.cpu import ir, jit, vector_math
from distfft.cpu.ir import I32, I64, POINTER, Function, Value, Variable, joined
from distfft.geometry.dtypes import DType, complex32, float16, part_of
from distfft.geometry.strides import CACHE_LINE

# One vector for a real number, an integer or a bool, or the real and the imaginary parts.
Element = tuple[Value, ...]

# The parameters are the constants, then for each table its address, shape and byte strides as int64.
_CONSTANT_BYTES = 16
_PADDING = [bytes(_CONSTANT_BYTES - size) for size in range(_CONSTANT_BYTES + 1)]
_PACK_TABLE = [struct.Struct(f"{1 + 2 * axes}q").pack for axes in range(65)]
# For floats, signed integers, and unsigned integers or bools.
_INSTRUCTIONS = {
    "+": ("fadd", "add", "add"),
    "-": ("fsub", "sub", "sub"),
    "*": ("fmul", "mul", "mul"),
    "/": ("fdiv", "sdiv", "udiv"),
    "%": ("", "srem", "urem"),
    "&": ("", "and", "and"),
    "|": ("", "or", "or"),
    "^": ("", "xor", "xor"),
    "<<": ("", "shl", "shl"),
    ">>": ("", "ashr", "lshr"),
    "<": ("fcmp olt", "icmp slt", "icmp ult"),
    "<=": ("fcmp ole", "icmp sle", "icmp ule"),
    "==": ("fcmp oeq", "icmp eq", "icmp eq"),
}


class Index(NamedTuple):
    """A global index whose lane `l` is `first + l * step`."""

    first: Value
    step: int


class _Ramp(NamedTuple):
    """An integer whose lane `l` is `first + l * step`, provided that all of the scalar `conditions` hold."""

    first: Value
    step: int
    conditions: tuple[Value, ...] = ()


def pack_parameters(expression: Expression) -> bytes:
    """Returns what `render`'s code reads at run time. The tables must outlive that run."""
    pieces: list[Any] = []
    for constant in expression.constants:
        pieces += constant, _PADDING[constant.itemsize]
    for table in expression.tables:
        pieces.append(_PACK_TABLE[table.ndim](host_address(table), *table.shape, *table.strides))
    return b"".join(pieces)


def scalar_type(dtype: DType) -> ir.Type:
    """Returns the type of a number, or of one part of a complex one, as it lies in memory."""
    part = _part_type(dtype)
    if part.kind == "f" and part != float16:
        return ir.FLOAT if part.itemsize == 4 else ir.DOUBLE
    return ir.Type(f"i{8 * part.itemsize}")


def convert(element: Element, given: DType, wanted: DType) -> Element:
    """Converts as `astype` does. Halves are lanes of 16 bits. A bool is taken as i8 or i1, and returned as i1."""
    function, lanes = element[0].function, element[0].type.lanes
    with _unfused(function):
        value = _Lanes(function).wrap(element, given)
        if wanted == complex32:
            halves = [cast(part, float16) for part in parts(value)]
            return _codes([*halves, halves[0].like(0)][:2], lanes)
        return _codes(parts(cast(value, wanted)), lanes)


def render(
    function: Function,
    nodes: Sequence[Node],
    lanes: int,
    values: Sequence[Element],
    indices: Mapping[int, Index],
    parameters: Value,
    valid: Value,
    turn: Value,
) -> list[Element]:
    """Emits the nodes for one vector of elements, and returns the results.

    Args:
        function: Where the code goes.
        nodes: A traced expression's nodes.
        lanes: The number of elements in a vector.
        values: The elements, by the slot of their `value` node.
        indices: The global index along each of `index_axes(nodes)`.
        parameters: A pointer to the bytes of `pack_parameters`.
        valid: How many lanes hold elements, at least one. The others may hold anything, and never fault.
        turn: Counts the turns of the loop round the code.
    """
    target, tables, axes = _Lanes(function), _table_offsets(nodes), index_axes(nodes)
    results: list[Any] = []
    ramps: list[_Ramp | None] = []
    with _unfused(function):
        for node in nodes:
            args, ramp = [results[arg] for arg in node.args], None
            result: Scalar | None = None
            if node.op == "value":
                result = target.wrap(values[node.slot], node.dtype)
            elif node.op == "literal":
                result = literal(target, node.dtype, node.slot)
            elif node.op == "constant":
                result = target.wrap(_load(parameters + _CONSTANT_BYTES * node.slot, node.dtype), node.dtype)
            elif node.op == "lookup":
                table = _Table(parameters + tables[node.slot], node.dtype, len(args), turn)
                element = table.read([arg.code for arg in args], [ramps[arg] for arg in node.args], lanes, valid)
                result = target.wrap(element, node.dtype)
            elif node.op not in ("index", "results"):
                result = compute(node, nodes, args)
                ramp = _follow(node, args, [ramps[arg] for arg in node.args], valid)
            elif node.op == "index" and node.slot in axes:
                first, step = indices[node.slot]
                ramp = _Ramp(first, step)
                result = Number(target, node.dtype, _lane_numbers(function, lanes, step) + first if step else first)
            if isinstance(result, Number) and node.dtype.kind == "i" and not result.code.type.lanes:
                ramp = _Ramp(result.code.convert("sext", I64), 0)
            results.append(result)
            ramps.append(ramp)
        return [_codes(parts(results[number]), lanes) for number in result_nodes(nodes)]


@contextmanager
def _unfused(function: Function) -> Iterator[None]:
    """Keeps products and sums apart, so that they round as NumPy's do."""
    flags, function.float_flags = function.float_flags, ""
    yield
    function.float_flags = flags


def _is_complex(dtype: DType) -> bool:
    return dtype.kind == "c" or dtype == complex32


def _part_type(dtype: DType) -> DType:
    return part_of(dtype) if _is_complex(dtype) else dtype


def _spread(value: Value, lanes: int) -> Value:
    return value.splat(lanes) if lanes and not value.type.lanes else value


def _codes(numbers: Numbers, lanes: int = 0) -> Element:
    """Returns the numbers' values, all as vectors if `lanes` is given or any of them is one."""
    lanes = lanes or max(number.code.type.lanes for number in numbers)
    return tuple(_spread(number.code, lanes) for number in numbers)


def _lane_numbers(function: Function, lanes: int, step: int = 1) -> Value:
    return function.constant(I64.times(lanes), [lane * step for lane in range(lanes)])


def _load(address: Value, dtype: DType) -> Element:
    type = scalar_type(dtype)
    return tuple((address + at).load(type, constant=True) for at in range(0, dtype.itemsize, type.bits // 8))


def _table_offsets(nodes: Sequence[Node]) -> dict[int, int]:
    offset = _CONSTANT_BYTES * len({node.slot for node in nodes if node.op == "constant"})
    offsets = {}
    for slot, axes in sorted({(node.slot, len(node.args)) for node in nodes if node.op == "lookup"}):
        offsets[slot] = offset
        offset += 8 * (1 + 2 * axes)
    return offsets


def _follow(node: Node, args: Sequence[Any], ramps: Sequence[_Ramp | None], valid: Value) -> _Ramp | None:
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
        return _Ramp(a.first, a.step, conditions)
    if node.op == "frequency":
        is_negative = a.first >= known[1].first
        first = is_negative.select(a.first - b.first, a.first)
        return _Ramp(first, a.step, (*conditions, is_negative.equals(last >= known[1].first)))
    if node.dtype.itemsize < 8:
        return None
    match node.op:
        case "add":
            return _Ramp(a.first + b.first, a.step + b.step, conditions)
        case "subtract":
            return _Ramp(a.first - b.first, a.step - b.step, conditions)
        case "negative":
            return _Ramp(-a.first, -a.step, conditions)
        case "multiply" if args[0].known is not None or args[1].known is not None:
            return _Ramp(a.first * b.first, a.step * (args[1].known or 0) + b.step * (args[0].known or 0), conditions)
    return None


class _Table:
    """Reads a table whose address, shape and strides lie at `header`."""

    def __init__(self, header: Value, dtype: DType, axes: int, turn: Value) -> None:
        words = [(header + 8 * word).load(I64, constant=True) for word in range(1, 1 + 2 * axes)]
        self._address = header.load(POINTER, constant=True)
        self._shape = words[:axes]
        self._strides = words[axes:]
        self._function, self._dtype, self._turn = header.function, dtype, turn

    def read(self, indices: Sequence[Value], ramps: Sequence[_Ramp | None], lanes: int, valid: Value) -> Element:
        """Emits one load if all lanes read the same entry or neighbouring ones, and a gather only as a last resort."""
        address, varying = self._address, []
        for index, ramp, length, stride in zip(indices, ramps, self._shape, self._strides, strict=True):
            if index.type.lanes:
                varying.append((index, ramp, length, stride))
            else:
                address += self._clamped(index, length) * stride
        if not varying:
            return _load(address, self._dtype)

        def gather() -> Element:
            offsets = [self._clamped(index, length) * stride for index, _, length, stride in varying]
            return self._gather(address + sum(offsets[1:], offsets[0]))

        if not jit.processor().has("avx512bw" if self._dtype.itemsize < 4 else "avx"):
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
        results = [Variable(zero) for _ in range(1 + _is_complex(self._dtype))]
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
        count = 1 + _is_complex(self._dtype)
        type = scalar_type(self._dtype).times(lanes * count)
        order = range(lanes)[:: -1 if backwards else 1]
        owners = self._function.constant(type.of("i32"), [lane for lane in order for _ in range(count)])
        lowest = start + (1 - lanes) * self._dtype.itemsize if backwards else start
        self._prefetch(lowest + (-lanes if backwards else lanes) * self._dtype.itemsize, lanes)
        run = self._masked(f"llvm.masked.load.{type.suffix}.p0", type, lowest, owners < valid.convert("trunc", I32))
        return tuple(run.shuffle(lane * count + part for lane in order) for part in range(count))

    def _load_strided(self, start: Value, step: Value, lanes: int, valid: Value) -> Element:
        """A load for each lane is several times as fast as a gather. Turns take turns to prefetch each lane's line."""
        count = 1 + _is_complex(self._dtype)
        self._prefetch(start + ((self._turn & (lanes - 1)) + lanes) * step, lanes)
        places = (self._function.intrinsic("smin", valid - 1, valid.like(lane)) for lane in range(lanes))
        run = joined([(start + place * step).load(scalar_type(self._dtype).times(count)) for place in places])
        return tuple(run.shuffle(range(part, lanes * count, count)) for part in range(count))

    def _prefetch(self, start: Value, entries: int) -> None:
        """Of the next tile's entries, since the processor cannot follow as many streams as a tile has."""
        for offset in range(0, entries * self._dtype.itemsize, CACHE_LINE):
            (start + (offset + min(CACHE_LINE, entries * self._dtype.itemsize) - 1)).prefetch()

    def _masked(self, name: str, type: ir.Type, address: Value, mask: Value) -> Value:
        constant = self._function.constant
        return self._function.call(name, type, address, constant(I32, 1), mask, constant(type, 0))


class _Lanes:
    """The `Target` whose code is `Value`s: vectors, or scalars where all lanes are alike."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._before_widening: dict[tuple[Value, DType], Value] = {}

    def wrap(self, element: Element, dtype: DType) -> Scalar:
        if dtype.kind == "b" and element[0].type.bits > 1:
            element = (~element[0].equals(0),)
        return from_parts([Number(self, _part_type(dtype), part) for part in element])

    def literal(self, dtype: DType, number: float) -> Value:
        if dtype == float16:
            number = int(np.float16(number).view(np.int16))
        return self._function.constant(ir.BOOL if dtype.kind == "b" else scalar_type(dtype), number)

    def primitive(self, op: str, dtype: DType, args: Numbers) -> Value:
        first, *others = _codes(args)
        if op in _INSTRUCTIONS:
            instruction = _INSTRUCTIONS[op][{"f": 0, "i": 1}.get(args[0].dtype.kind, 2)]
            return first.apply(instruction, others[0], "i1" if dtype.kind == "b" else "")
        match op:
            case "negative":
                return -first
            case "where":
                return first.select(*others)
            case "view":
                return first.convert("bitcast", scalar_type(dtype).times(first.type.lanes))
            case "cast":
                return self._cast(first, args[0].dtype, dtype)
            case "fma":
                return self._function.intrinsic("fmuladd", first, *others)
        return vector_math.call(op, first, *others)

    def _cast(self, value: Value, given: DType, wanted: DType) -> Value:
        type = scalar_type(wanted).times(value.type.lanes)
        if float16 in (given, wanted):
            return vector_math.from_half(value) if given == float16 else vector_math.to_half(value)
        if given.kind == "f" and wanted.kind == "f":
            return value.convert("fpext" if type.bits > value.type.bits else "fptrunc", type)
        if given.kind == "f":
            # A number out of range gives some integer, as in NumPy, and not LLVM's poison.
            return self._function.emit(
                type, f"freeze {value.convert('fptosi' if wanted.kind == 'i' else 'fptoui', type)}"
            )
        if wanted.kind == "f":
            value = self._before_widening.get((value, given), value)  # narrow integers convert faster
            if given.kind == "i" and value.type.bits == type.bits == 64:
                return vector_math.from_int64(value)
            return value.convert("sitofp" if given.kind == "i" else "uitofp", type)
        if type.bits <= value.type.bits:
            return value.convert("trunc", type)
        wide = value.convert("sext" if given.kind == "i" else "zext", type)
        if given.kind == wanted.kind:
            self._before_widening[wide, wanted] = value
        return wide

    def only_if(self, condition: Number, compute: Callable[[], Numbers]) -> Numbers:
        with self._function.when(vector_math.any_lane(condition.code)):
            results = compute()
            places = [self._function.allocate(result.code.type) for result in results]
            for place, result in zip(places, results, strict=True):
                place.store(result.code)
        loaded = [place.load(result.code.type) for place, result in zip(places, results, strict=True)]
        return [
            Number(self, result.dtype, self._function.emit(value.type, f"freeze {value}"))
            for value, result in zip(loaded, results, strict=True)
        ]

    def iterate(self, state: Numbers, goes_on: Callable[..., Number], step: Callable[..., Numbers]) -> Numbers:
        variables = [Variable(value) for value in _codes(state)]
        with self._function.repeat() as loop:
            state = [Number(self, old.dtype, variable.get()) for old, variable in zip(state, variables, strict=True)]
            active = goes_on(*state)
            loop.leave_if(~vector_math.any_lane(active.code))
            for variable, old, new in zip(variables, state, step(*state), strict=True):
                variable.set(where(active, new, old).code)
        return state
