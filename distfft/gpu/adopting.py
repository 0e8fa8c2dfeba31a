"""Takes other libraries' device arrays without copying them."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from distfft.errors import DistFFTError
from distfft.gpu import dlpack
from distfft.gpu.arrays import DeviceArray
from distfft.gpu.device import device_numbered
from distfft.gpu.dlpack import Description
from distfft.gpu.memory import Pool
from distfft.gpu.ordering import Storage
from distfft.gpu.vendor import Runtime

# Their current streams are among `Device.callers_streams`.
_FOLLOWED_LIBRARIES = ("cupy", "torch")
_NO_ORDERING = -1


def adopt(given: Any, runtime: Runtime, pool: Pool) -> Any:
    """A DeviceArray over the same memory. What is not on a GPU comes back as it is."""
    if isinstance(given, DeviceArray | np.ndarray | np.generic):
        return given
    library = next(
        (name for kind in type(given).__mro__ if (name := kind.__module__.partition(".")[0]) in _FOLLOWED_LIBRARIES),
        None,
    )
    if library == "torch" and (given.is_conj() or given.is_neg()):
        raise DistFFTError("the tensor's memory does not hold its values yet; call resolve_conj() or resolve_neg()")
    # The array interface has no name for a complex half.
    if "complex32" not in str(getattr(given, "dtype", "")) and (
        interface := getattr(given, "__cuda_array_interface__", None)
    ):
        if interface.get("mask") is not None:
            raise DistFFTError("a masked array cannot be transformed")
        address, read_only = interface["data"]
        strides = interface.get("strides") and tuple(interface["strides"])
        where = Description(
            address, tuple(interface["shape"]), np.dtype(interface["typestr"]), strides or None, read_only
        )
        if not where.dtype.isnative:
            raise DistFFTError(f"a device array must be in the machine's byte order, not {where.dtype.str}")
        stream = interface.get("stream")
        streams = frozenset() if stream in (None, 1) else frozenset({stream})
        device = device_numbered(runtime, runtime.device_of(address) if address else 0)
        return DeviceArray.at(Storage(device, pool, given, streams, followed=bool(library or stream)), where)
    kind, number = given.__dlpack_device__() if hasattr(given, "__dlpack_device__") else (None, 0)
    if kind not in (dlpack.CUDA, dlpack.CUDA_MANAGED, dlpack.ROCM):
        return given
    if (kind == dlpack.ROCM) != (runtime.dlpack_type == dlpack.ROCM):
        raise DistFFTError("the array is on another vendor's GPU than the plan")
    device = device_numbered(runtime, number)
    capsule = given.__dlpack__(stream=_NO_ORDERING if library else device.stream)
    return DeviceArray.at(Storage(device, pool, capsule, followed=bool(library)), dlpack.describe(capsule))


def signature(given: Any) -> Hashable:
    """All that a prepared call depends on in a device array. None unless that is quick to tell, and its streams too."""
    kind = type(given)
    if kind is DeviceArray:
        block = given.storage.block
        return (
            (given.address, given.shape, given.strides, given.dtype, given.device)
            if block and not block.unfollowed
            else None
        )
    if kind.__module__ == "cupy" and kind.__name__ == "ndarray":
        return given.data.ptr, given.shape, given.strides, given.dtype, given.data.device_id
    if kind.__module__ == "torch" and given.is_cuda and not (given.requires_grad or given.is_conj() or given.is_neg()):
        return given.data_ptr(), given.shape, given.stride(), given.dtype, given.get_device()
    return None
