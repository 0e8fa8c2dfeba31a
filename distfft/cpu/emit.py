"""Writes a traced expression as a Numba function over one contiguous line, and packs its parameters.

Only operation names, types and numbers of nodes reach the source; none of the user's text does.
"""

import ctypes
import struct
from collections.abc import Sequence

from distfft.callbacks.expression import Expression, Node, shifted_index
from distfft.cpu.cpp import pack_foreign

# Parameters are int64 words: two per constant, then for each table its address, shape and strides.
_CONSTANT_BYTES = 16
_NO_PARAMETERS = ctypes.create_string_buffer(1)
_OWN_FUNCTIONS = {"expm1", "float_power", "floor_divide", "fmod", "left_shift", "power", "right_shift", "sign", "tanh"}


def line_source(nodes: Sequence[Node], axis: int | None) -> str:
    """Defines `entry(source, target, count, start, axis, parameters)`, where `start` points to the global index.

    The line's axis is compiled in, so that what depends only on the others is computed once.
    """
    before, within = [], []
    # For the usual case, in which the loop can be vectorised: lines to replace, and the tests that allow it.
    quicker: dict[str, str] = {}
    tests: list[str] = []
    constants = {number for number, node in enumerate(nodes) if node.op == "constant"}
    word = len(constants) * _CONSTANT_BYTES // 8
    for number, node in enumerate(nodes):
        name, dtype = f"v{number}", _type(node)
        if node.op == "constant":
            before.append(f"{name} = pointer(parameters + {node.slot * _CONSTANT_BYTES}, {dtype})[0]")
        elif node.op == "index":
            before.append(f"first{number} = pointer(start, int64)[{node.slot}]")
            within.append(f"{name} = first{number}" + " + j" * (node.slot == axis))
        elif node.op == "lookup":
            count = len(node.args)
            before += [f"w{word + k} = pointer(parameters, int64)[{word + k}]" for k in range(1 + 2 * count)]
            terms = [f"wrap(v{arg}, w{word + 1 + k}) * w{word + 1 + count + k}" for k, arg in enumerate(node.args)]
            within.append(f"{name} = pointer(w{word} + {' + '.join(terms)}, {dtype})[0]")
            if walk := _walk(node, nodes, word, axis):
                before.append(f"a{number}, s{number} = w{word} + {walk[0]}, {walk[1]}")
                # In elements, so that the compiler adds a version for a step of one.
                before.append(f"e{number} = s{number} // {node.dtype.itemsize}")
                quicker[within[-1]] = f"{name} = pointer(a{number}, {dtype})[j * e{number}]"
                tests += [*walk[2], f"s{number} % {node.dtype.itemsize} == 0"]
            word += 1 + 2 * count
        else:
            within.append(f"{name} = {dtype}({_formula(node, nodes)})")
            if node.op == "power" and (exponent := _uncast(node.args[1], nodes)) in constants:
                quicker[within[-1]] = f"{name} = {dtype}(v{node.args[0]} * v{node.args[0]})"
                tests.append(f"v{exponent} == 2")
    within.append(f"pointer(target, {_type(nodes[-1])})[j] = v{len(nodes) - 1}")
    if quicker:
        usual = _loop([quicker.get(line, line) for line in within])
        before += [f"if {' and '.join(dict.fromkeys(tests))}:", *_indented(usual)]
    return (
        "import numpy as np\n"
        f"from numba.types import {', '.join(sorted({'int64', *map(_type, nodes)}))}\n"
        "from distfft.cpu import elementwise\n"
        "from distfft.cpu.elementwise import wrap\n"
        "from distfft.cpu.intrinsics import pointer\n\n"
        "def entry(source, target, count, start, axis, parameters):\n" + "\n".join(_indented(before + _loop(within)))
    )


def _walk(lookup: Node, nodes: Sequence[Node], word: int, axis: int | None) -> tuple[str, str, list[str]] | None:
    """For a table that is read in steps along the line: the first offset, the step, and that no index is negative."""
    firsts, steps, tests = [], [], []
    for stride, arg in enumerate(lookup.args, word + 1 + len(lookup.args)):
        if not (found := shifted_index(nodes, arg)):
            return None
        first = f"first{found[0]}" if found[1] is None else f"(first{found[0]} - v{found[1]})"
        firsts.append(f"{first} * w{stride}")
        steps += [f"w{stride}"] * (nodes[found[0]].slot == axis)
        tests.append(f"{first} >= 0")
    return " + ".join(firsts), " + ".join(steps) or "0", tests


def _loop(body: list[str]) -> list[str]:
    return ["for j in range(count):", *_indented(body), "return 0"]


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _uncast(number: int, nodes: Sequence[Node]) -> int:
    return nodes[number].args[0] if nodes[number].op == "cast" else number


def _type(node: Node) -> str:
    return "boolean" if node.dtype.kind == "b" else node.dtype.name


def _formula(node: Node, nodes: Sequence[Node]) -> str:
    args = [f"v{arg}" for arg in node.args]
    match node.op:
        case "value":
            return f"pointer(source, {_type(node)})[j]"
        case "cast":
            return f"{args[0]} != 0" if node.dtype.kind == "b" else args[0]
        case "from_half" | "to_half":
            return f"elementwise.{node.op}{'_pair' * (node.dtype.kind == 'c')}({args[0]})"
        case "real" | "imag":
            return f"{args[0]}.{node.op}"
        case "where":
            return f"{args[1]} if {args[0]} else {args[2]}"
        case "multiply" | "divide" if node.dtype.kind == "c":
            # A real factor needs two operations rather than six, and a real divisor no scaling against overflow.
            symbol = "*" if node.op == "multiply" else "/"
            for whole, factor in [node.args, node.args[::-1]][: 2 if node.op == "multiply" else 1]:
                if nodes[_uncast(factor, nodes)].dtype.kind != "c":
                    return f"complex(v{whole}.real {symbol} v{factor}.real, v{whole}.imag {symbol} v{factor}.real)"
    return f"{'elementwise' if node.op in _OWN_FUNCTIONS else 'np'}.{node.op}({', '.join(args)})"


def pack_parameters(expression: Expression | None) -> "ctypes.Array[ctypes.c_char]":
    if expression is None:
        return _NO_PARAMETERS
    if expression.cpp:
        return ctypes.create_string_buffer(pack_foreign(expression))
    parts = [constant.tobytes().ljust(_CONSTANT_BYTES, b"\0") for constant in expression.constants]
    for table in expression.tables:
        parts.append(struct.pack(f"{1 + 2 * table.ndim}q", table.ctypes.data, *table.shape, *table.strides))
    return ctypes.create_string_buffer(b"".join(parts))
