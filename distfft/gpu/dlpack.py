"""DLPack capsules. NumPy makes the outgoing ones, so their deleter is C code that may run at any time."""

import ctypes
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distfft.errors import DistFFTError
from distfft.geometry.box import Shape
from distfft.geometry.dtypes import DType, complex32

CUDA, ROCM, CUDA_MANAGED = 2, 10, 13
_COMPLEX = 5
_KINDS = {0: "i", 1: "u", 2: "f", _COMPLEX: "c", 6: "b"}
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


class Description(NamedTuple):
    address: int
    shape: Shape
    dtype: DType
    strides: Shape | None  # in bytes; None for C order
    read_only: bool = False


def capsule_of(layout: NDArray[Any], device_type: int, device: int) -> Any:
    half_pairs = layout.dtype == complex32
    capsule = (layout.view(np.uint32) if half_pairs else layout).__dlpack__()
    tensor = _Tensor.from_address(_pointer_in(capsule, b"dltensor"))
    tensor.device_type, tensor.device_id = device_type, device
    if half_pairs:
        tensor.code = _COMPLEX
    return capsule


def describe(capsule: Any) -> Description:
    """The capsule is left unconsumed, so it keeps the memory alive and gives it back when it is dropped."""
    tensor = _Tensor.from_address(_pointer_in(capsule, b"dltensor"))
    if tensor.code not in _KINDS or tensor.lanes != 1:
        raise DistFFTError(
            f"NumPy has no dtype for DLPack's type {tensor.code} of {tensor.bits} bits; convert the array"
        )
    dtype = (
        complex32
        if (tensor.code, tensor.bits) == (_COMPLEX, 32)
        else np.dtype(f"{_KINDS[tensor.code]}{tensor.bits // 8}")
    )
    strides = tuple(step * dtype.itemsize for step in tensor.strides[: tensor.ndim]) if tensor.strides else None
    return Description(tensor.data + tensor.byte_offset, tuple(tensor.shape[: tensor.ndim]), dtype, strides)
