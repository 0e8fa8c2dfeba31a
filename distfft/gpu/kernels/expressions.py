"""Writes a traced expression as a C++ function, and packs its parameters.

Only operation names, types and numbers of nodes reach the source; none of the user's text does.
"""

import struct
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any

from distfft.callbacks.expression import Node, index_axes
from distfft.codegen.cpp_block import Block
from distfft.codegen.operations import compute
from distfft.geometry.dtypes import DType
from distfft.geometry.strides import round_up

Nodes = tuple[Node, ...]
_TABLE_OPS = ("lookup", "address")
SLOT_BYTES = 16
NO_PARAMETERS = bytes(SLOT_BYTES)
_PADDING = [bytes(SLOT_BYTES - size) for size in range(SLOT_BYTES + 1)]
_PACK_TABLE = [struct.Struct(f"{2 + 2 * axes}q").pack for axes in range(65)]
# A kernel's arguments are limited to 4 KiB, so larger parameters lie in device memory.
MOST_INLINE_BYTES = 768


def function_source(direction: str, nodes: Nodes, given: DType, place_of: Mapping[int, int]) -> str:
    """Defines `on_load` or `on_store`. Array axis `a` has the global index `lower[a] + at[place_of[a]]`."""
    nodes, name = nodes or (Node("value", given),), direction.title()

    def index(axis: int) -> str:
        return f"lower[{axis}]" + (f" + at[{place_of[axis]}]" if axis in place_of else "")

    lines = [
        *parameters_source(name, nodes, MOST_INLINE_BYTES),
        f"INLINE {nodes[-1].dtype.name} on_{direction}({nodes[0].dtype.name} value, const int64* at, "
        f"const int64* lower, const {name}Parameters& parameters) {{",
        f"    const {name}Values& p = parameters.get();",
        *statements(nodes, lambda slot: "value", index),
    ]
    return "\n".join([*lines, f"    return v{len(nodes) - 1};", "}"])


def parameters_source(name: str, nodes: Nodes, most_inline_bytes: int) -> list[str]:
    """Defines the struct of an expression's constants and tables, and one that holds that or points to it."""
    members = [f"alignas(16) {node.dtype.name} c{node.slot};" for node in nodes if node.op == "constant"]
    members += [f"Table<{len(node.args)}> t{node.slot};" for node in nodes if node.op in _TABLE_OPS]
    star = "*" * (parameter_bytes(nodes) > most_inline_bytes)
    getter = f"INLINE const {name}Values& get() const {{ return {star}values; }}"
    return [
        f"struct alignas(16) {name}Values {{ {' '.join(members) or 'char none;'} }};",
        f"struct alignas(16) {name}Parameters {{ {name}Values{star} values; {getter} }};",
    ]


def statements(
    nodes: Nodes, value: Callable[[int], str], index: Callable[[int], str], only: Container[int] | None = None
) -> Iterator[str]:
    """Gives node `n` the variable `vn`, where `p` has the parameters. The functions give the code for a slot."""
    needed = index_axes(nodes)
    for number, node in enumerate(nodes):
        if only is not None and number not in only:
            continue
        if node.op == "value":
            formula = value(node.slot)
        elif node.op == "index" and node.slot in needed:
            formula = index(node.slot)
        elif node.op in ("index", "results"):
            continue
        else:
            formula = _formula(node, nodes)
        yield f"    const {node.dtype.name} v{number} = {formula};"


def _formula(node: Node, nodes: Nodes) -> str:
    args = [f"v{arg}" for arg in node.args]
    match node.op:
        case "literal":
            return f"{node.slot}ll"
        case "constant":
            return f"p.c{node.slot}"
        case "lookup":
            moving = [axis for axis, arg in enumerate(node.args) if (nodes[arg].op, nodes[arg].slot) != ("literal", 0)]
            offsets = "".join(f" + p.t{node.slot}.offset({axis}, {args[axis]})" for axis in moving)
            return f"*(const {node.dtype.name}*)(p.t{node.slot}.address{offsets})"
        case "address":
            return f"p.t{node.slot}.shape[0] ? int64(p.t{node.slot}.address) : 0"
        case "cpp":
            scaled = [f"{args[4]} * {args[5]}"] if args[4:] else []
            return f"::distfft_{'store' if scaled else 'load'}({', '.join(args[:4] + scaled)})"
        case "from_half" | "to_half":
            return f"np::{node.op}({args[0]})"
    block = Block()
    operands = [
        block.wrap(name, nodes[arg].dtype, _is_widened(nodes, arg)) for name, arg in zip(args, node.args, strict=True)
    ]
    return block.expression(compute(node, nodes, operands))


def _is_widened(nodes: Nodes, number: int) -> bool:
    """Whether a node is a real number that was cast to a complex one."""
    return nodes[number].op == "cast" and nodes[nodes[number].args[0]].dtype.kind != "c"


def is_long(nodes: Nodes) -> bool:
    """Whether it takes a sine or a cosine, which is hundreds of instructions."""
    of_complex = "exp", "expm1", "sinh", "cosh", "tanh"
    return any(node.op in ("sin", "cos", "tan") or (node.op in of_complex and node.dtype.kind == "c") for node in nodes)


def parameter_bytes(nodes: Nodes) -> int:
    """Returns the size of what `pack_values` makes for these nodes."""
    tables = sum(round_up(8 + 16 * len(node.args), SLOT_BYTES) for node in nodes if node.op in _TABLE_OPS)
    return tables + SLOT_BYTES * sum(node.op == "constant" for node in nodes)


def pack_values(constants: Sequence[Any], tables: Sequence[Any]) -> bytes:
    """Returns the bytes of `LoadValues` or `StoreValues`. The tables are device arrays."""
    parts: list[Any] = []
    for constant in constants:
        parts += constant, _PADDING[constant.itemsize]
    for table in tables:
        parts.append(_PACK_TABLE[len(shape := table.shape)](table.address, *shape, *table.strides, 0))
    return b"".join(parts) or NO_PARAMETERS
