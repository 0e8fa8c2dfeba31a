"""A rank's callback map: for each device, a load function, load data, a store function and store data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import numpy as np
from numpy import ndarray

from distfft.callbacks.cpp import CppCallback, packed
from distfft.callbacks.forms import Callback, Function, as_callback
from distfft.callbacks.symbols import unmasked
from distfft.callbacks.tables import NUMBERS, is_array
from distfft.errors import CallbackConflictError, CallbackError
from distfft.geometry.box import Box

Data = Any  # a mapping, or for a C++ callback also bytes or a NumPy value
# A rank's bricks on one side, each with its device.
Placed = Sequence[tuple[Box, int]]
Adopt = Callable[[Any], Any]


@dataclass(eq=False, slots=True)
class DeviceCallbacks:
    """What serves all of a rank's bricks on one device. Each member is None if nothing was given.

    Attributes:
        load_fn: The function, or C++ callback, that is applied as the input is loaded.
        load_data: This device's data for it.
        store_fn: The one that is applied as the output is stored.
        store_data: This device's data for that.
    """

    load_fn: Function | CppCallback | None = None
    load_data: Data | None = None
    store_fn: Function | CppCallback | None = None
    store_data: Data | None = None


def callback_map(
    load: object, store: object, inputs: Placed, outputs: Placed, rank: int, adopt: Adopt
) -> dict[int, DeviceCallbacks]:
    """Returns the callbacks of each device that has a function or data, in the order of the devices.

    `load` and `store` are as a caller gave them, for the bricks `inputs` and `outputs`. `adopt` gives other libraries'
    device arrays one form.
    """
    entries: dict[int, DeviceCallbacks] = {}
    if load is not None:
        for device, (function, data) in by_device("load", load, inputs, rank, adopt).items():
            entries[device] = DeviceCallbacks(function, data)
    if store is not None:
        for device, (function, data) in by_device("store", store, outputs, rank, adopt).items():
            entry = entries.setdefault(device, DeviceCallbacks())
            entry.store_fn, entry.store_data = function, data
    return entries if len(entries) < 2 else dict(sorted(entries.items()))


def by_device(direction: str, given: Any, bricks: Placed, rank: int, adopt: Adopt) -> dict[int, tuple[Any, Data]]:
    """Returns each device's load or store function, and its own copy of the mapping of data."""
    function: Any
    if type(given) is FunctionType:
        function, data = given, None
    elif type(given) is Callback and type(given.function) is FunctionType and type(given.data) is dict:
        function, data = given.function, _adopted(given.data, adopt)
    elif isinstance(given, CppCallback):
        function, data = given, _adopted(given.data, adopt)
    elif isinstance(given, list | tuple):
        return _fold(direction, given, bricks, rank, adopt)
    else:
        callback = as_callback(given)
        function, data = callback.function, _adopted(callback.data, adopt)
    if len(bricks) == 1:
        return {bricks[0][1]: (function, data)}
    return {device: (function, dict(data) if type(data) is dict else data) for _, device in bricks}


def _fold(direction: str, given: Sequence[Any], bricks: Placed, rank: int, adopt: Adopt) -> dict[int, tuple[Any, Data]]:
    """Turns a list with an entry per brick into one entry per device, or refuses entries that conflict."""
    if len(given) != len(bricks):
        raise CallbackError(
            f"{len(given)} {direction} callbacks were given for {len(bricks)} bricks; "
            "a list needs one entry, or None, per local brick"
        )

    def conflict(first: int, second: int, cause: str) -> CallbackConflictError:
        return CallbackConflictError(
            f"Conflicting {direction} callbacks for device {bricks[first][1]} on rank {rank}: "
            f"brick {first} {bricks[first][0]} and brick {second} {bricks[second][0]} {cause}. "
            "A device's callback serves all of its bricks, so give it once and None for the others"
        )

    callbacks = [Callback(each.function, _adopted(each.data, adopt)) for each in map(as_callback, given)]
    function_from: dict[int, int] = {}
    data_from: dict[int, int] = {}
    for brick, (callback, (_, device)) in enumerate(zip(callbacks, bricks, strict=True)):
        if callback.function is not None and function_from.setdefault(device, brick) != brick:
            raise conflict(function_from[device], brick, "each have a function")
        if callback.data is not None and not _equal(callbacks[data_from.setdefault(device, brick)].data, callback.data):
            raise conflict(data_from[device], brick, "have unequal data")
    return {
        device: (
            callbacks[function_from[device]].function if device in function_from else None,
            callbacks[data_from[device]].data if device in data_from else None,
        )
        for device in function_from.keys() | data_from.keys()
    }


def _adopted(data: Data, adopt: Adopt) -> Data:
    """Returns a copy of a mapping whose arrays the back end has adopted. A list of numbers becomes an array."""
    if type(data) is not dict and not isinstance(data, Mapping):
        return data
    adopted = dict(data)
    for name, value in adopted.items():
        if type(value) is ndarray or type(value) in NUMBERS:
            continue
        adopted[name] = value = _adopted_value(value, adopt)
        # A list of arrays stays a list, since it may hold a table per brick.
        if isinstance(value, list) and not all(is_array(item) and getattr(item, "ndim", 1) for item in value):
            try:
                adopted[name] = np.asarray(value)
            except ValueError:
                raise CallbackError(f"data[{name!r}] has rows of unequal length") from None
    return adopted


def _adopted_value(value: Any, adopt: Adopt) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_adopted_value(item, adopt) for item in value)
    if type(value) is dict:
        return {name: _adopted_value(item, adopt) for name, item in value.items()}
    return value if type(value) in NUMBERS else adopt(unmasked(value))


def _equal(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(_equal(first[name], second[name]) for name in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_equal, first, second))
    if isinstance(first, bytes) or isinstance(second, bytes):
        return packed(first) == packed(second)
    first, second = np.asarray(first), np.asarray(second)
    return np.array_equal(first, second, equal_nan=first.dtype.kind in "fc" and second.dtype.kind in "fc")
