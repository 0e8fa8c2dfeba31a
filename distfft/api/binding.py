"""Ties one call's arrays and callbacks to the bricks that a schedule names."""

from collections.abc import Mapping, Sequence

import numpy as np

from distfft.api.arrays import Array, same_view
from distfft.api.side import Side
from distfft.backends import Binding
from distfft.callbacks.device_map import DeviceCallbacks
from distfft.callbacks.tracing import trace
from distfft.planning.steps import CallerBrick

Bindings = dict[CallerBrick, Binding]
_NO_CALLBACKS = DeviceCallbacks()


def bind(
    source: Side,
    inputs: Sequence[Array],
    target: Side,
    outputs: Sequence[Array],
    callbacks: Mapping[int, DeviceCallbacks],
    scale: float,
) -> Bindings:
    bindings = {}
    for side, arrays, factor in (source, inputs, 1.0), (target, outputs, scale):
        bricks = zip(side.places, side.layout.devices, arrays, strict=True)
        for number, (place, device, array) in enumerate(brick for brick in bricks if brick[-1].size):
            entry = callbacks.get(device, _NO_CALLBACKS)
            function, data = (entry.load_fn, entry.load_data) if side is source else (entry.store_fn, entry.store_data)
            expression = trace(function, data, place, stored=array.dtype, computed=side.dtype, scale=factor)
            if expression:
                # A table must read as it was at the call, even if the result is about to overwrite it.
                expression.tables = [
                    table.copy() if not table.flags.aligned or _may_overlap(table, outputs) else table
                    for table in expression.tables
                ]
            bindings[CallerBrick(side.name, 0, number)] = Binding(array, expression)
    return bindings


def safe_to_read(source: Binding, target: Binding, outputs: Sequence[Array]) -> Binding:
    """For a pass that both loads and stores: its input, copied if a store could land on what is yet to be loaded."""
    in_place = same_view(source.array, target.array)
    if _may_overlap(source.array, [array for array in outputs if not (in_place and array is target.array)]):
        return Binding(source.array.copy("K"), source.expression)
    return source


def _may_overlap(array: Array, others: Sequence[Array]) -> bool:
    return any(np.may_share_memory(array, other) for other in others)
