"""Keeps the result of one field of a stack from changing what the callbacks of a later one read."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from distfft.api.arrays import Array
from distfft.callbacks.cpp import CppCallback, packed
from distfft.callbacks.expression import Expression, Place, structure_for
from distfft.callbacks.reuse import traced
from distfft.geometry.dtypes import DType
from distfft.runtime.memory import layout_of


class Traced(dict[Place, Expression | None]):
    """Stands for a Python function, with its expression at each place."""


class Fixed(dict[int, tuple[Any, Any]]):
    """Each device's callback as it was before the first field: `Traced`, or C++ with the bytes of its data."""

    def __init__(
        self,
        entries: Mapping[int, tuple[Any, Any]],
        places: Iterable[tuple[int, Place]],
        dtype: DType,
        scale: float,
        written: Sequence[Array],
    ) -> None:
        for device, place in places:
            function, data = entries.get(device, (None, None))
            if isinstance(function, CppCallback):
                self[device] = function, packed(data)
            elif function is not None:
                traces, _ = self.setdefault(device, (Traced(), None))
                traces[place] = spared(traced(function, data, place, dtype, scale), written)


def has_cpp(callbacks: Any) -> bool:
    if isinstance(callbacks, list | tuple):
        return any(map(has_cpp, callbacks))
    return isinstance(getattr(callbacks, "function", callbacks), CppCallback)


def meets(array: Any, outputs: Sequence[Array]) -> bool:
    return any(np.may_share_memory(layout_of(array), layout_of(output)) for output in outputs)


def spared(expression: Expression | None, outputs: Sequence[Array]) -> Expression | None:
    """Returns the expression with copies of its tables that lie among the outputs."""
    if not expression or not any(meets(table, outputs) for table in expression.tables):
        return expression
    copy = replace(expression, tables=[each.copy() if meets(each, outputs) else each for each in expression.tables])
    copy.structure = structure_for(*copy.layout)
    return copy
