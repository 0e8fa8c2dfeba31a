"""Keeps the result of one field of a stack from changing what the callbacks of a later one read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from operator import is_
from types import FunctionType
from typing import Any

import numpy as np

from distfft.api.arrays import Array
from distfft.array_libraries import in_device_memory
from distfft.callbacks.cpp import CppCallback
from distfft.callbacks.forms import Callback
from distfft.callbacks.symbols import unmasked
from distfft.callbacks.tables import is_array
from distfft.fusion.trees import flatten, unflatten
from distfft.runtime.memory import layout_of


def may_have_data(callbacks: Any) -> bool:
    return callbacks is not None and type(callbacks) is not FunctionType


def has_cpp(callbacks: Any) -> bool:
    if isinstance(callbacks, list | tuple):
        return any(map(has_cpp, callbacks))
    return isinstance(getattr(callbacks, "function", callbacks), CppCallback)


def meets(array: Any, outputs: Sequence[Array]) -> bool:
    layout = layout_of(array) if in_device_memory(array) else np.asarray(array)
    return any(np.may_share_memory(layout, layout_of(output)) for output in outputs)


def spared(given: Any, outputs: Sequence[Array], adopt: Callable[[Any], Any]) -> Any:
    """Returns callbacks, or their data, with copies of the arrays that lie among the outputs."""

    def of_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Callback | CppCallback):
            return leaf if (data := spared(leaf.data, outputs, adopt)) is leaf.data else replace(leaf, data=data)
        if isinstance(leaf, Mapping):
            return leaf if (data := spared(plain := dict(leaf), outputs, adopt)) is plain else data
        if leaf is not None and is_array(leaf) and meets(array := adopt(unmasked(leaf)), outputs):
            return array.copy() if in_device_memory(array) else np.asarray(array).copy()
        return leaf

    tree = flatten(given, leaves := list[Any]())
    entries = list(map(of_leaf, leaves))
    return given if all(map(is_, entries, leaves)) else unflatten(tree, iter(entries))
