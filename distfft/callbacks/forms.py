"""The ways to give a callback, and what it is told about its place in the array."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from distfft.callbacks.cpp import CppCallback
from distfft.errors import CallbackError

Function = Callable[[Any, "Position", Any], Any]


@dataclass(frozen=True)
class Position:
    """A callback's `at` argument: tuples of int64, with an entry per axis."""

    index: tuple[Any, ...]
    freq: tuple[Any, ...]
    local: tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class Callback:
    """An elementwise `function(value, at, data)`, and the scalars and arrays that it reads."""

    function: Function | CppCallback | None
    data: Any = None


def as_callback(given: object) -> Callback:
    if given is None:
        return Callback(None)
    if isinstance(given, CppCallback):
        return Callback(given, given.data)
    callback = given if isinstance(given, Callback) else Callback(given)  # type: ignore[arg-type]
    if callback.function is not None and not callable(callback.function):
        raise CallbackError(
            "a callback is a function (value, at, data), a Callback, SourceCallback or PointerCallback, "
            f"or a list with one entry per brick, not {type(callback.function).__name__}"
        )
    if callback.function is not None and callback.data is not None and not isinstance(callback.data, Mapping):
        raise CallbackError(f"callback data maps names to scalars and arrays; got {type(callback.data).__name__}")
    return callback
