"""The bytes that an array spans, on the host or a device, and arrays laid over such bytes."""

import ctypes
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from distfft.geometry.box import Shape
from distfft.geometry.dtypes import DType
from distfft.gpu.arrays import DeviceArray, layout_of
from distfft.gpu.dlpack import Description


def address_of(array: Any) -> int:
    return array.address if isinstance(array, DeviceArray) else int(array.ctypes.data)


def span_of(array: Any) -> Any:
    layout = layout_of(array)
    start, end = byte_bounds(layout) if array.size else (address_of(array),) * 2
    if isinstance(array, DeviceArray):
        return DeviceArray.at(
            array.storage, Description(start, (end - start,), np.dtype(np.uint8), None, not layout.flags.writeable)
        )
    memory = (ctypes.c_uint8 * (end - start)).from_address(start)
    vars(memory)["owner"] = array
    span = np.frombuffer(memoryview(memory), np.uint8)
    span.flags.writeable = layout.flags.writeable
    return span


def laid_over(span: Any, shape: Shape, dtype: DType, strides: Shape, offset: int = 0) -> Any:
    if isinstance(span, DeviceArray):
        return DeviceArray.at(
            span.storage, Description(span.address + offset, shape, dtype, strides, not span.layout.flags.writeable)
        )
    return np.ndarray(shape, dtype, span, offset, strides) if 0 not in shape else np.empty(shape, dtype)


def twin(array: Any, span: Any) -> Any:
    """The array as it lies in a copy of its span."""
    return laid_over(
        span, array.shape, array.dtype, array.strides, address_of(array) - byte_bounds(layout_of(array))[0]
    )
