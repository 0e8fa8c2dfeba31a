"""CuPy arrays in and out."""

from typing import TYPE_CHECKING, Any

import cupy

import distfft

if TYPE_CHECKING:
    from distfft.api.plan_calls import PlanCall


def apply(call: "PlanCall", x: Any, out: Any) -> Any:
    """Runs the call into new CuPy arrays. CuPy has no complex half, so such a result stays a `DeviceArray`."""
    if type(x) is cupy.ndarray and (restarts := call.restarts(x)) and (result := restarts.call(x)) is not None:
        return result
    target = call.target
    if target.dtype != distfft.complex32:
        try:
            first = x if type(x) is cupy.ndarray else cupy.asarray(call.source.flat("x", x)[0])
            shapes, arrays = call.result_shapes([first.shape]), []
            for brick, shape in zip(target.bricks, shapes, strict=True):
                arrays.append(empty(shape, target.dtype, brick.device))
            out = target.nested(arrays)
        except Exception:
            call.fail()
    return call(x, out)


def empty(shape: tuple[int, ...], dtype: Any, device: int) -> Any:
    if cupy.cuda.runtime.getDevice() == device:
        return cupy.ndarray(shape, dtype)
    with cupy.cuda.Device(device):
        return cupy.ndarray(shape, dtype)
