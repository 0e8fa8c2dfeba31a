"""A rank's callback map: for each device, a load function, load data, a store function and store data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from distfft.callbacks.cpp import CppCallback, packed
from distfft.callbacks.forms import Callback, Function, as_callback
from distfft.callbacks.tables import in_device_memory
from distfft.errors import CallbackConflictError, CallbackError
from distfft.geometry.box import Box

Data = Any  # a mapping, or for a C++ callback also bytes or a NumPy value
# A rank's bricks on one side, each with its device.
Placed = Sequence[tuple[Box, int]]


@dataclass(frozen=True, eq=False)
class DeviceCallbacks:
    load_fn: Function | CppCallback | None = None
    load_data: Data | None = None
    store_fn: Function | CppCallback | None = None
    store_data: Data | None = None


def callback_map(
    load: object, store: object, inputs: Placed, outputs: Placed, rank: int, adopt: Callable[[Any], Any]
) -> dict[int, DeviceCallbacks]:
    """Devices with neither a function nor data have no entry. `adopt` gives other libraries' device arrays one form."""
    loads, stores = _fold("load", load, inputs, rank, adopt), _fold("store", store, outputs, rank, adopt)
    entries = {}
    for device in sorted(loads.keys() | stores.keys()):
        on_load, on_store = loads.get(device, Callback(None)), stores.get(device, Callback(None))
        entries[device] = DeviceCallbacks(
            on_load.function, _allocate(on_load.data), on_store.function, _allocate(on_store.data)
        )
    return entries


def _fold(direction: str, given: object, bricks: Placed, rank: int, adopt: Callable[[Any], Any]) -> dict[int, Callback]:
    if given is None:
        return {}
    if not isinstance(given, list | tuple):
        callback = _adopted(as_callback(given), adopt)
        return {device: callback for _, device in bricks}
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

    callbacks = [_adopted(as_callback(entry), adopt) for entry in given]
    function_from: dict[int, int] = {}
    data_from: dict[int, int] = {}
    for brick, (callback, (_, device)) in enumerate(zip(callbacks, bricks, strict=True)):
        if callback.function is not None and function_from.setdefault(device, brick) != brick:
            raise conflict(function_from[device], brick, "each have a function")
        if callback.data is not None and not _equal(callbacks[data_from.setdefault(device, brick)].data, callback.data):
            raise conflict(data_from[device], brick, "have unequal data")
    return {
        device: Callback(
            callbacks[function_from[device]].function if device in function_from else None,
            callbacks[data_from[device]].data if device in data_from else None,
        )
        for device in function_from.keys() | data_from.keys()
    }


def _adopted(callback: Callback, adopt: Callable[[Any], Any]) -> Callback:
    def convert(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(convert, value))
        return value if type(value) in (int, float, complex) else adopt(value)

    data = callback.data
    return (
        Callback(callback.function, {name: convert(value) for name, value in data.items()})
        if isinstance(data, Mapping)
        else callback
    )


def _allocate(data: Data | None) -> Data | None:
    """One device's own data. A list of arrays stays a list, since it may hold a table per brick."""
    if not isinstance(data, Mapping):
        return data
    allocated = dict(data)
    for name, value in data.items():
        if isinstance(value, list) and not all(
            isinstance(item, np.ndarray) or in_device_memory(item) for item in value
        ):
            try:
                allocated[name] = np.asarray(value)
            except ValueError:
                raise CallbackError(f"data[{name!r}] has rows of unequal length") from None
    return allocated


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
