"""Computes traced nodes with NumPy."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distfft.callbacks.expression import Expression, Node


def evaluate(
    expression: Expression, needed: Sequence[int], given: Mapping[int, Any], grid: Mapping[int, NDArray[Any]]
) -> dict[int, NDArray[Any]]:
    """Returns the values of the needed nodes, some of which are `given`. `grid` has the indices along each axis."""
    values: dict[int, NDArray[Any]] = {}
    for number in needed:
        node = expression.nodes[number]
        value = given[number] if number in given else _computed(expression, node, [values[a] for a in node.args], grid)
        values[number] = np.asarray(value).astype(node.dtype, copy=False)
    return values


def _computed(expression: Expression, node: Node, args: list[Any], grid: Mapping[int, NDArray[Any]]) -> Any:
    match node.op:
        case "index":
            return grid[node.slot]
        case "literal":
            return node.slot
        case "constant":
            return expression.constants[node.slot]
        case "lookup":
            return np.asarray(expression.tables[node.slot])[tuple(args)]
        case "frequency":
            return np.where(args[0] >= args[1], args[0] - args[2], args[0])
        case "cast":
            return args[0]
        case "power" if expression.nodes[node.args[1]].op == "literal":
            return args[0] ** int(args[1])
    return getattr(np, node.op)(*args)
