"""The part of a fused function that the host computes, at each call: numbers, views, and what no pass can do."""

import operator
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from distfft.callbacks.evaluation import evaluate
from distfft.callbacks.expression import Expression
from distfft.errors import CallbackError
from distfft.fusion.graph import Computation, Graph, kind_of
from distfft.geometry.box import Shape
from distfft.geometry.dtypes import planes_of

_MAY_RAISE = (operator.truediv, operator.floordiv, operator.mod, operator.pow, round)
_MASKED = (
    "it depends on the length of an array, and that on a reduction's result; "
    "write np.where(s > 1, s, 0) for s[s > 1], and np.sum(s > 1) for its length"
)


def computed(graph: Graph, function: Callable[..., Any], args: tuple[int, ...], *, checked: bool = True) -> int:
    """Runs a function of values and records it. Returns the slot of its result.

    `checked` is for a result whose shape or type could depend on the contents of the arguments.
    """
    needs = 0
    values = [graph.values[arg] for arg in args]
    for arg in args:
        needs |= graph.needs.get(arg, 0)
    try:
        with np.errstate(all="ignore") if needs else nullcontext():
            result = function(*values)
    except (ValueError, IndexError):
        if any(arg in graph.needs and not np.size(graph.values[arg]) for arg in args):
            raise CallbackError(_MASKED) from None
        raise
    if needs and type(result) is complex and not any(map(np.iscomplexobj, values)):
        result = abs(result)  # a root of a negative sample
    if needs and function in _MAY_RAISE and (args[-1] in graph.needs or function is operator.pow):
        graph.risky |= needs
    slot = graph.add_value(result, needs)
    computation = Computation(slot, function, args, kind_of(result) if checked else None, needs)
    (graph.late if needs else graph.early).append(computation)
    return slot


def check_shape(shape: Shape, value: Any) -> None:
    if np.shape(value) != shape:
        raise CallbackError(_MASKED)


def plane(part: int, array: Any) -> Any:
    return planes_of(array)[part]


def evaluated(
    expression: Expression,
    needed: Sequence[int],
    inputs: Sequence[int],
    roots: Sequence[int],
    leading: Shape,
    grid: Shape,
    *values: Any,
) -> Any:
    """Computes an array with NumPy: a root for each field, from the `values` of the nodes `inputs`."""
    known = evaluate(expression, needed, dict(zip(inputs, values, strict=True)), {})
    return np.stack([np.broadcast_to(known[root], grid) for root in roots]).reshape(leading + grid).copy()
