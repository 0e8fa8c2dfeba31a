"""Tries a callback on a few elements, to see whether its trace gives the same.

NumPy takes an array of symbols for one of objects, and gives no sign where it treats those otherwise than numbers.
"""

from typing import Any

import numpy as np

from distfft.callbacks.evaluation import evaluate
from distfft.callbacks.expression import SCALED_VALUE, Expression, Place, reach
from distfft.callbacks.forms import Position
from distfft.errors import CallbackError
from distfft.geometry.dtypes import DType
from distfft.geometry.partition import Integers
from distfft.geometry.rulers import Ruler
from distfft.interruptions import ignoring_errors

_POWERS = np.linspace(0, 0.95, 16)


def check_samples(function: Any, data: Any, expression: Expression, place: Place) -> None:
    """Raises if several differ. One alone may lie on a threshold, where rounding decides."""
    last = np.array(place.box.shape) - 1
    # They lie at every scale from both corners, so that some pass a filter that keeps only a band of wave numbers.
    steps = [np.minimum(last**power * (1 + np.arange(len(last)) / 7), last).astype(np.int64) for power in _POWERS]
    samples = np.unique([*steps, *(last - step for step in steps), last], axis=0)
    with np.errstate(all="ignore"):
        if sum(_differs(function, data, expression, place, local) for local in samples) > 1:
            raise CallbackError(
                "a callback cannot be compiled: in an array or a norm of positions, NumPy keeps integers apart from "
                "floats and overlooks imaginary parts; write it with Python's sum over the axes"
            )


def sample_of(dtype: DType) -> Any:
    """What stands for any value of that type."""
    return dtype.type(1.7 + 0.4j if dtype.kind == "c" else 1.7)


def _differs(function: Any, data: Any, expression: Expression, place: Place, local: Integers) -> bool:
    index = local + place.box.lower
    freq = np.where(index < place.negative_from, index, index - place.lengths)
    x, k = map(Ruler.measure, place.rulers.x, index), map(Ruler.measure, place.rulers.k, freq)
    nodes = expression.nodes
    values = {number: sample_of(node.dtype) for number, node in enumerate(nodes) if node.op == "value"}
    with ignoring_errors():  # the function need not work on plain numbers
        expected = function(values[0], Position(tuple(index), tuple(freq), tuple(local), tuple(x), tuple(k)), data)
        needed = reach(nodes, [len(nodes) - 1], SCALED_VALUE.__eq__)
        traced = evaluate(expression, needed, values | {SCALED_VALUE: values[0]}, dict(enumerate(index)))[needed[-1]]
        # A sum that cancels leaves only its rounding error.
        noise = 64 * np.finfo(traced.dtype).eps
        return not np.allclose(traced, np.asarray(expected).astype(traced.dtype), rtol=0.01, atol=noise, equal_nan=True)
    return False
