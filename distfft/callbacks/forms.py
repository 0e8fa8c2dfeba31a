"""The ways to give a callback, and what it is told about its place in the array."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from distfft.callbacks.cpp import CppCallback
from distfft.errors import CallbackError

Function = Callable[[Any, "Position", Any], Any]


@dataclass(frozen=True)
class Position:
    """A callback's `at` argument: where its element lies, as tuples with an entry per axis.

    Attributes:
        index: The index in the whole array. It is int64, as are the next two.
        freq: The signed wave numbers, as a side's `frequencies()` gives them.
        local: The index within the brick.
        x: The position in the box, as a side's `coordinates()` gives it.
        k: The angular wave numbers, as a side's `wavenumbers()` gives them.
    """

    index: tuple[Any, ...]
    freq: tuple[Any, ...]
    local: tuple[Any, ...]
    x: tuple[Any, ...] = ()
    k: tuple[Any, ...] = ()


@dataclass(frozen=True, eq=False)
class Callback:
    """A function that changes each element as a transform loads or stores it, and the data that it reads.

    Args:
        function: `function(value, at, data)` returns the new value of an element, whose `Position` is `at`. It is run
            on symbols and compiled, so it must be pure and use NumPy's elementwise operations. In a list with an entry
            per brick, None gives data to the function of another brick on the same device.
        data: A mapping of names to scalars and arrays, which the function may read but not change. It may index an
            array by position. New values never recompile.

    Example:
        fft.forward(x, load=Callback(lambda value, at, data: value * data["w"][at.index[0]], {"w": window}))
    """

    function: Function | CppCallback | None
    data: Any = None


class FixedFunction:
    """One of distfft's own callbacks that computes the same at every call, so that one trace serves them all."""

    def __init__(self, function: Function) -> None:
        self._function = function

    def __call__(self, value: Any, at: Position, data: Any) -> Any:
        return self._function(value, at, data)


def as_callback(given: object) -> Callback:
    """Returns any form of one callback as a `Callback`, or refuses what is none."""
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
