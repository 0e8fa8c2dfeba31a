"""A callback as it was at one moment, to be run again later, or to be run as its adjoint.

A gradient or a compiled function runs long after the call that it stems from, when the function's variables and tables
may have changed.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from distfft.callbacks.expression import SCALED_VALUE, Expression, Place, reach
from distfft.callbacks.forms import Function
from distfft.callbacks.symbols import Symbol, record
from distfft.callbacks.tracing import trace
from distfft.geometry.dtypes import DType

# Tells apart the places that one callback is traced for: whether the brick is the caller's, and its number.
PlaceKey = tuple[bool, int]


def recorded(function: Function, data: Any, place: Place, dtype: DType) -> Expression:
    """Traces a function, and copies its tables."""
    expression = trace(function, data, place, dtype)
    assert expression is not None
    return Expression(expression.nodes, expression.constants, [table.copy() for table in expression.tables])


class Recording:
    """A callback that replays the expression of each place, and leaves the elements of other places as they are."""

    def __init__(self, expressions: Mapping[PlaceKey, Expression]) -> None:
        self._expressions = expressions

    def __call__(self, value: Any, at: Any, data: Any) -> Any:
        expression = self._at(at)
        return _replayed(expression, [value])[0] if expression else value

    def adjoint(self, value: Any, at: Any, data: Any) -> Any:
        """The adjoint of a linear callback, whose values at 1 and at i are the columns of its real matrix."""
        if not (expression := self._at(at)):
            return value
        if value.dtype.kind != "c":
            return value * _replayed(expression, [np.ones_like(value)])[0]
        columns = _replayed(expression, [np.full_like(value, unit) for unit in (1, 1j)])
        real, imag = (value.real * column.real + value.imag * column.imag for column in columns)
        return real + 1j * imag

    @property
    def is_linear(self) -> bool:
        """Whether it is linear in `value` over the real numbers, as conjugating and taking a real part are."""
        return all(map(_is_linear, self._expressions.values()))

    def _at(self, at: Any) -> Expression | None:
        return self._expressions.get((at._place.is_callers, at._place.number))


def _varying(expression: Expression) -> set[int]:
    """Returns the nodes that depend on the value."""
    varying = {SCALED_VALUE}
    for number, node in enumerate(expression.nodes):
        if varying.intersection(node.args):
            varying.add(number)
    return varying


def _replayed(source: Expression, values: Sequence[Any]) -> list[Symbol]:
    """Appends the source's nodes to the values' expression. What does not depend on the value is appended once."""
    target, varying, last = values[0].expression, _varying(source), len(source.nodes) - 1
    copies: dict[int, int] = {}
    results = []
    for value in values:
        copies = {number: copy for number, copy in copies.items() if number not in varying} | {SCALED_VALUE: value.node}
        for number in reach(source.nodes, [last]):
            node = source.nodes[number]
            if number in copies or number < SCALED_VALUE:
                continue
            if node.op == "constant":
                copies[number] = target.constant(source.constants[node.slot])
                continue
            slot = node.slot
            if node.op == "lookup":
                slot = len(target.tables)
                target.tables.append(source.tables[node.slot])
            copies[number] = record(target, node.op, node.dtype, tuple(copies[arg] for arg in node.args), slot).node
        results.append(Symbol(target, copies[last]))
    return results


def _is_linear(expression: Expression) -> bool:
    varying, linear = _varying(expression), {SCALED_VALUE}  # zero is linear too
    for number, node in enumerate(expression.nodes[SCALED_VALUE + 1 :], SCALED_VALUE + 1):
        are_linear = [arg in linear for arg in node.args]
        are_fixed = [arg not in varying for arg in node.args]
        match node.op:
            case "constant":
                holds = bool(expression.constants[node.slot] == 0)
            case "cast" | "negative" | "positive" | "conjugate" | "real" | "imag" | "add" | "subtract":
                holds = all(are_linear) and (node.dtype.kind in "fc" or all(are_fixed))
            case "multiply" | "scale":
                holds = (are_linear[0] and are_fixed[1]) or (are_fixed[0] and are_linear[1])
            case "divide":
                holds = are_linear[0] and are_fixed[1]
            case "where":
                holds = are_fixed[0] and all(are_linear[1:])
            case _:
                holds = False
        if holds:
            linear.add(number)
    return len(expression.nodes) - 1 in linear
