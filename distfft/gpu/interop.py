"""Shares device arrays with other libraries, through DLPack and the CUDA array interface, without copying them."""

import ctypes
import sys
from collections.abc import Hashable, Sequence
from functools import cache
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distfft.array_libraries import has_tangent, namespace_of, torch_is_tracing, without_tangent
from distfft.callbacks.expression import Node
from distfft.errors import DistFFTError
from distfft.geometry.dtypes import DType, complex32
from distfft.gpu.arrays import Description, DeviceArray
from distfft.gpu.device import device_numbered
from distfft.gpu.ends import BASE_ALIGNMENT
from distfft.gpu.memory import Pool, Storage, StreamOrder
from distfft.gpu.vendor import DLPACK_CUDA, DLPACK_CUDA_MANAGED, DLPACK_ROCM, Runtime
from distfft.runtime.backend import Describe, Describers, undescribed

_BFLOAT, _COMPLEX = 4, 5
_BFLOAT16 = np.dtype([("bfloat16", np.uint16)])
_KINDS = {0: "i", 1: "u", 2: "f", _COMPLEX: "c", 6: "b"}
_MASKED = "a masked array cannot be transformed; choose the masked values first, and pass a plain array"
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def capsule_of(layout: NDArray[Any], device_type: int, device: int) -> Any:
    """NumPy makes the capsule, so its deleter is C code that may run at any time."""
    half_pairs = layout.dtype == complex32
    capsule = (layout.view(np.uint32) if half_pairs else layout).__dlpack__()
    tensor = _Tensor.from_address(_pointer_in(capsule, b"dltensor"))
    tensor.device_type, tensor.device_id = device_type, device
    if half_pairs:
        tensor.code = _COMPLEX
    return capsule


def adopt(given: Any, runtime: Runtime, pool: Pool) -> Any:
    """Returns a DeviceArray over the same memory. What is not on a GPU comes back as it is.

    NumPy has no bfloat16, so such an array becomes a read-only copy in float32.
    """
    library = namespace_of(given)
    if library == "numpy" or isinstance(given, DeviceArray):
        return given
    if library == "cupy" and type(given) is sys.modules["cupy"].ndarray:
        data = given.data
        storage = Storage(device_numbered(runtime, max(data.device_id, 0)), pool, given)
        return DeviceArray(storage, (data.ptr, given.shape, given.dtype, given.strides))
    if library == "torch":
        if not without_tangent(given).is_cuda:
            return given
        _check_tensor(given)
        dtype = _tensor_dtype(given.dtype)
        strides = tuple([step * dtype.itemsize for step in given.stride()])
        storage = Storage(device_numbered(runtime, given.get_device()), pool, given)
        array = DeviceArray(storage, (given.data_ptr(), tuple(given.shape), dtype, strides))
    elif (array := _by_protocol(given, library, runtime, pool)) is None:  # type: ignore[assignment]
        return given
    return _widened(array) if array.dtype == _BFLOAT16 else array


def locate(arrays: Sequence[Any]) -> tuple[Hashable, list[int]]:
    """Implements `Resources.locate`. Adopting two arrays would take as long as launching a transform."""
    facts, addresses = [], []
    for array in arrays:
        if not (found := DESCRIBERS[type(array)](array)):
            return None, []
        facts.append((found[1:], found[0] % BASE_ALIGNMENT))
        addresses.append(found[0])
    return tuple(facts), addresses


def _describer(kind: type) -> Describe:
    if kind is getattr(sys.modules.get("cupy"), "ndarray", None):
        return attrgetter("data.ptr", "shape", "strides", "dtype", "data.device_id")
    return _tensor_facts if kind is getattr(sys.modules.get("torch"), "Tensor", None) else undescribed


DESCRIBERS = Describers(
    _describer, {DeviceArray: lambda array: (array.address, array.signature) if array.is_in_order else None}
)


def _tensor_facts(tensor: Any) -> tuple[Any, ...] | None:
    """Returns None if its memory does not hold all that it stands for."""
    if not tensor.is_cuda or tensor.is_conj() or tensor.is_neg() or has_tangent(tensor) or torch_is_tracing():
        return None
    if tensor.requires_grad and sys.modules["torch"].is_grad_enabled():
        return None
    try:
        address = tensor.data_ptr()
    except RuntimeError:  # it has no memory of its own
        return None
    return (address, tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device()) if address else None


def _check_tensor(tensor: Any) -> None:
    if tensor.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise DistFFTError("the tensor requires a gradient, which this call would cut; pass tensor.detach()")
    if tensor.is_conj() or tensor.is_neg():
        raise DistFFTError("the tensor's memory does not hold its values yet; call resolve_conj() or resolve_neg()")
    if hasattr(tensor, "get_mask"):
        raise DistFFTError(_MASKED)
    if tensor.numel() and not tensor.data_ptr():
        raise DistFFTError(f"a {type(tensor).__name__} has no memory of its own; pass the plain tensor that it wraps")


@cache
def _tensor_dtype(dtype: Any) -> DType:
    name = str(dtype).removeprefix("torch.")
    if name not in ("bfloat16", "complex32", *np.sctypeDict):
        raise DistFFTError(f"NumPy has no dtype for {dtype}; convert the tensor")
    return _BFLOAT16 if name == "bfloat16" else complex32 if name == "complex32" else np.dtype(name)


def _by_protocol(given: Any, library: str | None, runtime: Runtime, pool: Pool) -> DeviceArray | None:
    interface = getattr(given, "__cuda_array_interface__", None) or {}
    kind, number = given.__dlpack_device__() if hasattr(given, "__dlpack_device__") else (None, 0)
    has_dlpack = kind in (DLPACK_CUDA, DLPACK_CUDA_MANAGED, DLPACK_ROCM)
    if not interface and not has_dlpack:
        return None
    # DLPack would drop a mask.
    if any(mask is not None and not callable(mask) for mask in (interface.get("mask"), getattr(given, "mask", None))):
        raise DistFFTError(_MASKED)
    read_only = library == "jax.numpy" or bool(interface and interface["data"][1])
    stream = interface.get("stream")
    # An interface that names no stream may describe memory that is still being computed, as JAX's does.
    if has_dlpack and not stream:
        if (kind == DLPACK_ROCM) != (runtime.dlpack_type == DLPACK_ROCM):
            raise DistFFTError("the array is on another vendor's GPU than the plan")
        capsule = given.__dlpack__(stream=0 if kind == DLPACK_ROCM else 1)  # each vendor's name for the default stream
        storage = Storage(device_numbered(runtime, number), pool, capsule, followed=library == "cupy")
        return DeviceArray(storage, _describe(capsule)._replace(read_only=read_only))
    address = interface["data"][0]
    dtype = np.dtype(interface["typestr"])
    strides = interface.get("strides")
    if not dtype.isnative:
        raise DistFFTError(f"a device array must be in the machine's byte order, not {dtype.str}")
    device = device_numbered(runtime, runtime.device_of(address) if address else 0)
    storage = Storage(device, pool, given, () if stream in (None, 1) else (stream,), followed=bool(stream))
    return DeviceArray(storage, (address, tuple(interface["shape"]), dtype, tuple(strides or ()) or None, read_only))


def _describe(capsule: Any) -> Description:
    """The capsule is left unconsumed, so it keeps the memory alive and gives it back when it is dropped."""
    tensor = _Tensor.from_address(_pointer_in(capsule, b"dltensor"))
    special = {(_COMPLEX, 32): complex32, (_BFLOAT, 16): _BFLOAT16}.get((tensor.code, tensor.bits))
    if (special is None and (tensor.code not in _KINDS or tensor.bits < 8)) or tensor.lanes != 1:
        raise DistFFTError(
            f"NumPy has no dtype for DLPack's type {tensor.code} of {tensor.bits} bits; convert the array"
        )
    dtype = np.dtype(f"{_KINDS[tensor.code]}{tensor.bits // 8}") if special is None else special
    strides = tuple(step * dtype.itemsize for step in tensor.strides[: tensor.ndim]) if tensor.strides else None
    return Description(tensor.data + tensor.byte_offset, tuple(tensor.shape[: tensor.ndim]), dtype, strides)


def _widened(array: DeviceArray) -> DeviceArray:
    """A bfloat16 is the upper half of a float32."""
    short, word, storage = np.dtype(np.uint16), np.dtype(np.uint32), array.storage
    wide = DeviceArray.empty(storage.device, storage.pool, array.shape, word, array.end().main.order)
    shift = Node("literal", word, slot=16), Node("left_shift", word, (1, 2))
    with StreamOrder([storage]):
        wide.copier(
            DeviceArray(storage, array.layout.view(short)), (Node("value", short), Node("cast", word, (0,)), *shift)
        )()
    return DeviceArray(wide.storage, (wide.address, wide.shape, np.dtype(np.float32), wide.strides, True))
