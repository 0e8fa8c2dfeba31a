"""Ties one call's arrays and callbacks to the bricks that a schedule names."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from distfft.api.arrays import Array, check_addressable
from distfft.api.fields import Sides
from distfft.api.modules import callable_on
from distfft.api.planar import Interleaved
from distfft.api.side import Held
from distfft.callbacks.cpp import CppCallback, PointerCallback, cpp_expression
from distfft.callbacks.device_map import DeviceCallbacks, Placed
from distfft.callbacks.expression import Expression, Place
from distfft.callbacks.tracing import trace
from distfft.errors import CallbackError
from distfft.geometry.dtypes import DType, computed_as
from distfft.planner.steps import CallerBrick
from distfft.runtime.backend import Binding
from distfft.runtime.executor import Bindings

Expressions = dict[CallerBrick, Expression | None]
CallbackMap = Mapping[int, DeviceCallbacks]
_NO_CALLBACKS = DeviceCallbacks()


def placed(side: Sides) -> Placed:
    return [brick for field in side.fields for brick in field.placed]


def raw_devices(callbacks: CallbackMap) -> list[int]:
    """Where a C++ callback does the loading, so that the input may have any type."""
    return [device for device, entry in callbacks.items() if isinstance(entry.load_fn, CppCallback)]


def trace_call(
    source: Sides, given: Sequence[DType], target: Sides, callbacks: CallbackMap, scale: float, backend: str
) -> Expressions:
    """`given` are the types of the input's arrays."""
    traced: Expressions = {}
    ends: list[tuple[Literal["load", "store"], Sides, float]] = [("load", source, 1.0), ("store", target, scale)]
    for direction, side, factor in ends:
        dtype = side.dtype
        for brick, place, device in scheduled(side):
            entry = callbacks.get(device, _NO_CALLBACKS)
            function, data = (entry.load_fn, entry.load_data) if side is source else (entry.store_fn, entry.store_data)
            stored, result = (given[place.number], None) if side is source else (computed_as(dtype), dtype)
            if isinstance(function, PointerCallback):
                _check_one_device(function, callbacks, backend)
                function = callable_on(function, backend, device)
            if isinstance(function, CppCallback):
                itemsize = (stored if side is source else dtype).itemsize
                traced[brick] = cpp_expression(function, data, direction, place, device, dtype, itemsize, factor)
            else:
                traced[brick] = trace(
                    function, data, place, stored=stored, computed=computed_as(dtype), scale=factor, result=result
                )
    return traced


def bind(
    source: Sides, inputs: Sequence[Held], target: Sides, outputs: Sequence[Held], traced: Expressions
) -> Bindings:
    bindings = {}
    for side, arrays in (source, inputs), (target, outputs):
        for brick, place, _ in scheduled(side):
            bindings[brick] = binding = Binding(array_of(arrays[place.number]), traced[brick])
            if binding.expression and binding.expression.cpp:
                check_addressable(f"the {side.name} brick {place.box}", binding.array)
    return bindings


def array_of(held: Held) -> Array:
    return held.array if isinstance(held, Interleaved) else held


def scheduled(side: Sides) -> Iterator[tuple[CallerBrick, Place, int]]:
    for field in side.fields:
        for number, brick in field.scheduled.items():
            yield brick, field.places[number], field.layout.devices[number]


def _check_one_device(function: PointerCallback, callbacks: CallbackMap, backend: str) -> None:
    served = sum(function in (entry.load_fn, entry.store_fn) for entry in callbacks.values())
    if backend != "cpu" and served > 1 and not isinstance(function.address, Mapping):
        raise CallbackError("a function pointer belongs to one device; give a mapping from each device to its own")
