"""Tries a callback on a few elements, to see whether its trace gives the same.

NumPy takes an array of symbols for one of objects, and gives no sign where it treats those otherwise than numbers.
"""

from contextlib import suppress
from typing import Any

import numpy as np

from distfft.callbacks.evaluation import evaluate
from distfft.callbacks.expression import SCALED_VALUE, Expression, Place, reach
from distfft.callbacks.forms import Position
from distfft.errors import CallbackError
from distfft.geometry.rulers import Ruler

# How far into the brick each sample lies.
_SHARES = 0.3, 0.6, 0.85


def check_samples(function: Any, data: Any, expression: Expression, place: Place) -> None:
    """Raises if most of them differ. One alone may lie on a threshold, where rounding decides."""
    with np.errstate(all="ignore"):
        if sum(_differs(function, data, expression, place, share) for share in _SHARES) > 1:
            raise CallbackError(
                "a callback cannot be compiled: in an array or a norm of positions, NumPy keeps integers apart from "
                "floats and overlooks imaginary parts; write it with Python's sum over the axes"
            )


def _differs(function: Any, data: Any, expression: Expression, place: Place, share: float) -> bool:
    local = np.multiply(place.box.shape, share).astype(np.int64)
    index = local + place.box.lower
    freq = np.where(index < place.negative_from, index, index - place.lengths)
    x, k = map(Ruler.measure, place.rulers.x, index), map(Ruler.measure, place.rulers.k, freq)
    nodes = expression.nodes
    value = nodes[0].dtype.type(share + 0.5j if nodes[0].dtype.kind == "c" else share)
    with suppress(Exception):  # a fused function's stand-ins have no values
        expected = function(value, Position(*map(tuple, (index, freq, local, x, k))), data)
        needed = reach(nodes, [len(nodes) - 1], SCALED_VALUE.__eq__)
        traced = evaluate(expression, needed, {SCALED_VALUE: value}, dict(enumerate(index)))[needed[-1]]
        return isinstance(expected, np.number) and not np.allclose(
            traced, expected.astype(traced.dtype), rtol=0.01, atol=1e-5, equal_nan=True
        )
    return False
