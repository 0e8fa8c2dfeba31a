"""Writes a traced expression as LLVM code for one vector of elements, and packs its parameters.

A value that is the same in all lanes stays a scalar, so LLVM can move it out of loops. Only operation names, types and
numbers of nodes reach the code; none of the user's text does.
"""

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from distfft.array_libraries import host_address
from distfft.callbacks.expression import Expression, Node, result_nodes, used_nodes
from distfft.codegen.operations import cast, compute
from distfft.codegen.scalars import Number, Numbers, Scalar, from_parts, literal, parts, where
from distfft.cpu import ir, vector_math
from distfft.cpu.elements import Element, load_element, part_type, scalar_type
from distfft.cpu.ir import I64, Function, Value, Variable
from distfft.cpu.lookups import Entries, Ramp, Table, follow
from distfft.geometry.dtypes import DType, complex32, float16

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


def pack_parameters(expression: Expression) -> bytes:
    """Returns what `render`'s code reads at run time. The tables must outlive that run."""
    pieces: list[Any] = []
    for constant in expression.constants:
        pieces += constant, _PADDING[constant.itemsize]
    for table in expression.tables:
        pieces.append(_PACK_TABLE[table.ndim](host_address(table), *table.shape, *table.strides))
    return b"".join(pieces)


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
    entries: Mapping[int, Entries],
) -> list[Element]:
    """Emits the nodes for one vector of elements, and returns the results.

    Args:
        function: Where the code goes.
        nodes: A traced expression's nodes.
        lanes: The number of elements in a vector.
        values: The elements, by the slot of their `value` node.
        indices: The global index along each axis that the `used_nodes` read.
        parameters: A pointer to the bytes of `pack_parameters`.
        valid: How many lanes hold elements, at least one. The others may hold anything, and never fault.
        turn: Counts the turns of the loop round the code.
        entries: By slot, those of the tables whose indices need not be computed.
    """
    target, tables, used = _Lanes(function), _table_offsets(nodes), set(used_nodes(nodes, entries))
    results: list[Any] = []
    ramps: list[Ramp | None] = []
    with _unfused(function):
        for number, node in enumerate(nodes):
            args, ramp = [results[arg] for arg in node.args], None
            result: Scalar | None = None
            if number not in used or node.op == "results":
                pass
            elif node.op == "value":
                result = target.wrap(values[node.slot], node.dtype)
            elif node.op == "literal":
                result = literal(target, node.dtype, node.slot)
            elif node.op == "constant":
                result = target.wrap(load_element(parameters + _CONSTANT_BYTES * node.slot, node.dtype), node.dtype)
            elif node.op == "lookup":
                table = Table(parameters + tables[node.slot], node.dtype, len(args), turn)
                if node.slot in entries:
                    element = table.read_entries(entries[node.slot], lanes)
                else:
                    element = table.read([arg.code for arg in args], [ramps[arg] for arg in node.args], lanes, valid)
                result = target.wrap(element, node.dtype)
            elif node.op != "index":
                result = compute(node, nodes, args)
                ramp = follow(node, args, [ramps[arg] for arg in node.args], valid)
            else:
                first, step = indices[node.slot]
                ramp = Ramp(first, step)
                result = Number(target, node.dtype, _lane_numbers(function, lanes, step) + first if step else first)
            if isinstance(result, Number) and node.dtype.kind == "i" and not result.code.type.lanes:
                ramp = Ramp(result.code.convert("sext", I64), 0)
            results.append(result)
            ramps.append(ramp)
        return [_codes(parts(results[number]), lanes) for number in result_nodes(nodes)]


@contextmanager
def _unfused(function: Function) -> Iterator[None]:
    """Keeps products and sums apart, so that they round as NumPy's do."""
    flags, function.float_flags = function.float_flags, ""
    yield
    function.float_flags = flags


def _spread(value: Value, lanes: int) -> Value:
    return value.splat(lanes) if lanes and not value.type.lanes else value


def _codes(numbers: Numbers, lanes: int = 0) -> Element:
    """Returns the numbers' values, all as vectors if `lanes` is given or any of them is one."""
    lanes = lanes or max(number.code.type.lanes for number in numbers)
    return tuple(_spread(number.code, lanes) for number in numbers)


def _lane_numbers(function: Function, lanes: int, step: int = 1) -> Value:
    return function.constant(I64.times(lanes), [lane * step for lane in range(lanes)])


def _table_offsets(nodes: Sequence[Node]) -> dict[int, int]:
    offset = _CONSTANT_BYTES * len({node.slot for node in nodes if node.op == "constant"})
    offsets = {}
    for slot, axes in sorted({(node.slot, len(node.args)) for node in nodes if node.op == "lookup"}):
        offsets[slot] = offset
        offset += 8 * (1 + 2 * axes)
    return offsets


class _Lanes:
    """The `Target` whose code is `Value`s: vectors, or scalars where all lanes are alike."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._before_widening: dict[tuple[Value, DType], Value] = {}

    def wrap(self, element: Element, dtype: DType) -> Scalar:
        if dtype.kind == "b" and element[0].type.bits > 1:
            element = (~element[0].equals(0),)
        return from_parts([Number(self, part_type(dtype), part) for part in element])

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
