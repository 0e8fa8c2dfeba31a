"""Checks a traced callback's table indices and integer exponents. Compiled code never raises, so this comes first.

Bounds on each node settle most checks. Where they cannot, NumPy evaluates the node all over the brick.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distfft.callbacks.evaluation import evaluate
from distfft.callbacks.expression import Expression, Node, Place, Structure, reach, structure_for
from distfft.errors import CallbackError
from distfft.geometry.box import Box
from distfft.geometry.dtypes import DType

# Nodes are evaluated at this many positions at a time, so that checking needs no array of the brick's size.
CHECK_ELEMENTS = 1 << 16
# The least and the greatest value, or None if nothing is known. Of floats, only finite doubles have bounds.
Bounds = tuple[Any, Any] | None


def check_ranges(expression: Expression, place: Place) -> None:
    """Raises a `CallbackError` where NumPy would raise for some element of the brick."""
    structure = expression.structure or structure_for(*expression.layout)
    is_checked, slots = _deciding_constants(structure)
    if slots is None:
        _check(expression, place.box)
    elif is_checked:
        constants = b"".join([expression.constants[slot] for slot in slots])  # type: ignore[misc]
        if (key := (structure, constants, *[table.shape for table in expression.tables])) not in place.notes:
            _check(expression, place.box)
            place.note(key, True)


def reads_tables_to_check(expression: Expression) -> bool:
    """Whether `check_ranges` depends on the contents of a traced callback's tables."""
    return _deciding_constants(expression.structure)[1] is None


@lru_cache(maxsize=256)
def _deciding_constants(structure: Structure) -> tuple[bool, list[int] | None]:
    """Returns whether it needs a check, and the constants that this reads, or None if it reads a table too."""
    nodes = structure.nodes
    checked = [arg for node in nodes if node.op == "lookup" for arg in node.args]
    checked += [node.args[1] for node in nodes if node.op == "power" and node.dtype.kind == "i"]
    if not checked:
        return False, []
    needed = [nodes[number] for number in reach(nodes, checked)]
    reads_tables = any(node.op == "lookup" for node in needed)
    return True, None if reads_tables else [node.slot for node in needed if node.op == "constant"]


def _check(expression: Expression, box: Box) -> None:
    for op, dtype, args, slot, _ in expression.nodes:
        if op == "lookup":
            shape = expression.tables[slot].shape
            for axis, length in enumerate(shape):
                if (index := _outlier(expression, args[axis], box, -length, length - 1, _INDEX_BY_VALUE)) is not None:
                    raise CallbackError(
                        f"index {index} is out of range for axis {axis} of a table of shape {shape}, in the brick {box}"
                    )
        elif (
            op == "power" and dtype.kind == "i" and _outlier(expression, args[1], box, 0, math.inf, _EXPONENT_BY_VALUE)
        ):
            raise CallbackError("an integer cannot be raised to a negative integer power; write k ** -2.0 or 2.0 ** -k")


_INDEX_BY_VALUE = (
    "a table's index cannot depend on the element's value unless its range is certain; "
    "write np.clip(index, 0, len(table) - 1), index by position, or choose with np.where"
)
_EXPONENT_BY_VALUE = (
    "an integer's exponent cannot depend on the element's value unless it is certain not to be negative; "
    "write 2.0 ** n, or 2 ** np.maximum(n, 0)"
)


def _outlier(expression: Expression, node: int, box: Box, least: float, most: float, by_value: str) -> int | None:
    """Returns a value of the node outside [least, most], if there is one. `by_value` is the error if none can tell."""
    op, _, _, axis, _ = expression.nodes[node]
    if op == "index" and least <= box.lower[axis] and box.upper[axis] <= most + 1:
        return None
    needed = reach(expression.nodes, [node])
    known: dict[int, Bounds] = {}
    for number in needed:
        known[number] = _bounds(expression, expression.nodes[number], known, box)
    if ((bounds := known[node]) and least <= bounds[0] and bounds[1] <= most) or not box.volume:
        return None
    if any(expression.nodes[number].op == "value" for number in needed):
        raise CallbackError(by_value)
    for values in _values(expression, needed, box):
        if (high := values.max()) > most or (high := values.min()) < least:
            return int(high)
    return None


@cache
def _limits(dtype: DType) -> Bounds:
    if dtype.kind in "iu":
        return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return (0, 1) if dtype.kind == "b" else None


def _bounds(expression: Expression, node: Node, known: dict[int, Bounds], box: Box) -> Bounds:
    op, dtype, args, slot, _ = node
    if op == "index":
        return box.lower[slot], box.upper[slot] - 1
    limits = _limits(dtype)
    if dtype.kind == "b" or not (limits or dtype.char == "d"):
        return limits
    operands: list[Any] = [known[arg] for arg in args]
    found: Bounds = None
    if op in ("constant", "literal"):
        number = slot if op == "literal" else (int if limits else float)(expression.constants[slot])
        found = number, number
    elif None in operands:
        return limits
    elif op == "cast":
        convert = int if limits else float
        found = convert(operands[0][0]), convert(operands[0][1])
    elif op == "multiply" and args[0] == args[1]:
        found = _RULES["square"](operands[0])
    elif op in _RULES and (limits or op not in _INTEGER_RULES):
        found = _RULES[op](*operands)
    least, most = limits or (-1e150, 1e150)
    return found if found and least <= found[0] and found[1] <= most else limits


def _at_corners(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Bounds]:
    """Returns the rule for a function that is monotonic in each operand."""

    def rule(a: Any, b: Any) -> Bounds:
        corners = function(a[0], b[0]), function(a[0], b[1]), function(a[1], b[0]), function(a[1], b[1])
        return min(corners), max(corners)

    return rule


def _sizes(a: Any) -> Any:
    return max(a[0], -a[1], 0), max(-a[0], a[1])


def _power(a: Any, b: Any) -> Bounds:
    if b[0] != b[1] or not 0 < b[0] < 64:
        return None
    low, high = a if b[0] % 2 else _sizes(a)
    return low ** b[0], high ** b[0]


def _frequency(index: Any, negative_from: Any, length: Any) -> Bounds:
    (low, high), turn, size = index, negative_from[0], length[0]
    return (low, high) if high < turn else (low - size, high - size) if low >= turn else (turn - size, turn - 1)


def _rising(function: Callable[[Any], Any]) -> Callable[[Any], Bounds]:
    return lambda a: (function(a[0]), function(a[1]))


_INTEGER_RULES: dict[str, Callable[..., Bounds]] = {
    "frequency": _frequency,
    "power": _power,
    "floor_divide": lambda a, b: _at_corners(operator.floordiv)(a, b) if b[0] > 0 else None,
    "remainder": lambda a, b: (0, b[1] - 1) if b[0] > 0 else None,
    "right_shift": lambda a, b: _at_corners(operator.rshift)(a, b) if b[0] >= 0 else None,
    "bitwise_and": lambda a, b: (0, b[1]) if b[0] >= 0 else (0, a[1]) if a[0] >= 0 else None,
}
_RULES: dict[str, Callable[..., Bounds]] = {
    **_INTEGER_RULES,
    "add": lambda a, b: (a[0] + b[0], a[1] + b[1]),
    "subtract": lambda a, b: (a[0] - b[1], a[1] - b[0]),
    "multiply": _at_corners(operator.mul),
    "divide": lambda a, b: _at_corners(operator.truediv)(a, b) if b[0] > 0 else None,
    "minimum": _at_corners(min),
    "maximum": _at_corners(max),
    "negative": lambda a: (-a[1], -a[0]),
    "absolute": _sizes,
    "square": lambda a: _rising(lambda x: x * x)(_sizes(a)),
    "sqrt": lambda a: _rising(math.sqrt)(a) if a[0] >= 0 else None,
    "floor": _rising(math.floor),
    "ceil": _rising(math.ceil),
    "rint": _rising(round),
    "where": lambda _, a, b: (min(a[0], b[0]), max(a[1], b[1])),
}


def _values(expression: Expression, needed: list[int], box: Box) -> Iterator[NDArray[Any]]:
    """Yields all values of the last of the needed nodes within the box, in portions."""
    axes = sorted({expression.nodes[number].slot for number in needed if expression.nodes[number].op == "index"})
    portions: list[list[range]] = []
    room = CHECK_ELEMENTS
    for axis in reversed(axes):
        indices = range(box.lower[axis], box.upper[axis])
        portions.insert(0, [indices[start : start + room] for start in range(0, len(indices), room)])
        room = max(1, room // len(indices))
    for portion in itertools.product(*portions):
        grid = dict(zip(axes, np.ix_(*(np.arange(part.start, part.stop) for part in portion)), strict=True))
        with np.errstate(all="ignore"):
            values = evaluate(expression, needed, {}, grid)
        yield values[needed[-1]]
