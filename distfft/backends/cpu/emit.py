"""Writes a traced expression as a Numba function over one contiguous line, and packs its parameters.

Only operation names, types and numbers of nodes reach the source; none of the user's text does.
"""

import struct
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from distfft.callbacks.expression import Expression, Node

# Parameters are int64 words: two per constant, then for each table its address, shape and strides.
_CONSTANT_BYTES = 16
_OWN_FUNCTIONS = {"power", "sign", "expm1"}


def line_source(nodes: Sequence[Node]) -> str:
    """Defines `entry(source, target, count, start, axis, parameters)`, where `start` points to the global index."""
    before, within = [], []
    word = sum(node.op == "constant" for node in nodes) * _CONSTANT_BYTES // 8
    for number, node in enumerate(nodes):
        name, dtype = f"v{number}", _type(node)
        if node.op == "constant":
            before.append(f"{name} = pointer(parameters + {node.slot * _CONSTANT_BYTES}, {dtype})[0]")
        elif node.op == "index":
            before.append(f"first{number} = pointer(start, int64)[{node.slot}]")
            within.append(f"{name} = first{number} + j * (axis == {node.slot})")
        elif node.op == "lookup":
            count = len(node.args)
            before += [f"w{word + k} = pointer(parameters, int64)[{word + k}]" for k in range(1 + 2 * count)]
            terms = [f"wrap(v{arg}, w{word + 1 + k}) * w{word + 1 + count + k}" for k, arg in enumerate(node.args)]
            within.append(f"{name} = pointer(w{word} + {' + '.join(terms)}, {dtype})[0]")
            word += 1 + 2 * count
        else:
            within.append(f"{name} = {dtype}({_formula(node, nodes)})")
    within.append(f"pointer(target, {_type(nodes[-1])})[j] = v{len(nodes) - 1}")
    body = [*before, "for j in range(count):", *(f"    {line}" for line in within), "return 0"]
    return (
        "import numpy as np\n"
        f"from numba.types import {', '.join(sorted({'int64', *map(_type, nodes)}))}\n"
        "from distfft.backends.cpu import elementwise\n"
        "from distfft.backends.cpu.elementwise import wrap\n"
        "from distfft.backends.cpu.intrinsics import pointer\n\n"
        "def entry(source, target, count, start, axis, parameters):\n" + "".join(f"    {line}\n" for line in body)
    )


def _type(node: Node) -> str:
    return "boolean" if node.dtype.kind == "b" else node.dtype.name


def _formula(node: Node, nodes: Sequence[Node]) -> str:
    args = [f"v{arg}" for arg in node.args]
    match node.op:
        case "value":
            return f"pointer(source, {_type(node)})[j]"
        case "cast":
            return f"{args[0]} != 0" if node.dtype.kind == "b" else args[0]
        case "real" | "imag":
            return f"{args[0]}.{node.op}"
        case "where":
            return f"{args[1]} if {args[0]} else {args[2]}"
        case "multiply" | "divide" if node.dtype.kind == "c":
            # A real factor needs two operations rather than six, and a real divisor no scaling against overflow.
            symbol = "*" if node.op == "multiply" else "/"
            for whole, factor in [node.args, node.args[::-1]][: 2 if node.op == "multiply" else 1]:
                if nodes[factor].op == "cast" and nodes[nodes[factor].args[0]].dtype.kind != "c":
                    return f"complex(v{whole}.real {symbol} v{factor}.real, v{whole}.imag {symbol} v{factor}.real)"
    return f"{'elementwise' if node.op in _OWN_FUNCTIONS else 'np'}.{node.op}({', '.join(args)})"


def pack_parameters(expression: Expression) -> NDArray[np.uint8]:
    parts = [constant.tobytes().ljust(_CONSTANT_BYTES, b"\0") for constant in expression.constants]
    for table in expression.tables:
        parts.append(struct.pack(f"{1 + 2 * table.ndim}q", table.ctypes.data, *table.shape, *table.strides))
    return np.frombuffer(b"".join(parts), np.uint8)
