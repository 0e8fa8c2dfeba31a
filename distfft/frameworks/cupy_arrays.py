"""CuPy arrays in and out."""

from typing import TYPE_CHECKING, Any

import cupy

import distfft

if TYPE_CHECKING:
    from distfft.api.plan_calls import PlanCall


def apply(call: "PlanCall", x: Any, out: Any) -> Any:
    """Runs the call into new CuPy arrays. CuPy has no complex half, so such a result stays a `DeviceArray`."""
    target = call.target
    if out is None and target.dtype != distfft.complex32:
        with call.preparing():
            shapes = call.result_shapes([cupy.asarray(entry).shape for entry in call.source.flat("x", x)[:1]])
            arrays = []
            for brick, shape in zip(target.bricks, shapes, strict=True):
                with cupy.cuda.Device(brick.device):
                    arrays.append(cupy.empty(shape, target.dtype))
            out = target.nested(arrays)
    return call(x, out)
