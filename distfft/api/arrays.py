"""Checks on the caller's arrays."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from distfft.errors import CallbackError, DistFFTError
from distfft.geometry.box import Shape
from distfft.geometry.dtypes import DType, complex32, converts_safely, name_of
from distfft.gpu.arrays import DeviceArray, layout_of
from distfft.gpu.spans import address_of, laid_over, span_of

Array = NDArray[Any] | DeviceArray


def readable(name: str, given: Any, shape: Shape, dtype: DType | None) -> Array:
    """Without `dtype`, any type will do and stays as it is."""
    if given is None:
        raise DistFFTError(f"{name} is None, but must be an array of shape {shape}")
    array = given if isinstance(given, DeviceArray) else np.asarray(given)
    _check_shape(name, array, shape)
    if dtype is None:
        return array
    if array.dtype != dtype and not converts_safely(array.dtype, dtype):
        raise DistFFTError(
            f"{name} has dtype {name_of(array.dtype)}, which does not convert safely to the plan's {name_of(dtype)}"
        )
    return (
        array.astype(array.dtype.newbyteorder())
        if isinstance(array, np.ndarray) and not array.dtype.isnative
        else array
    )


def writable(name: str, array: Any, shape: Shape, dtype: DType) -> Array:
    if not isinstance(array, np.ndarray | DeviceArray):
        kind = f"{type(array).__module__}.{type(array).__name__}"
        raise DistFFTError(f"{name} must be a NumPy array or, on a GPU back end, a device array, not {kind}")
    _check_shape(name, array, shape)
    if array.dtype != dtype:
        raise DistFFTError(f"{name} has dtype {name_of(array.dtype)}, but the result is {name_of(dtype)}")
    flags = layout_of(array).flags
    if not flags.writeable:
        raise DistFFTError(f"{name} is read-only")
    if not flags.forc and _overlaps_itself(array):
        raise DistFFTError(f"{name} has strides {array.strides} that put several elements in the same place")
    return array


def check_device(name: str, array: Any, device: int) -> None:
    if isinstance(array, DeviceArray) and array.size and array.device != device:
        raise DistFFTError(f"{name} is on device {array.device}, but its brick is on device {device}")


def check_addressable(name: str, array: Array) -> None:
    """A C++ callback counts in elements, and takes them to be aligned."""
    size = array.itemsize
    steps = (stride for stride, extent in zip(array.strides, array.shape, strict=True) if extent > 1)
    if (
        array.dtype.hasobject
        or not size
        or address_of(array) % math.gcd(size, 16)
        or any(step % size for step in steps)
    ):
        raise CallbackError(f"a C++ callback needs {name} to be aligned, with strides that are whole elements")


def planes_of(array: Array) -> tuple[Array, Array]:
    return (
        (array["real"], array["imag"])
        if isinstance(array, np.ndarray) and array.dtype == complex32
        else (array.real, array.imag)
    )


def in_buffer(name: str, buffer: Any, shape: Shape, dtype: DType, strides: Shape) -> Array:
    """An array that begins where the dense `buffer` does."""
    if (
        not isinstance(buffer, np.ndarray | DeviceArray)
        or buffer.dtype.hasobject
        or (span := span_of(buffer)).size != buffer.nbytes
    ):
        raise DistFFTError(f"{name} must be an array without gaps")
    reach = sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)) + dtype.itemsize
    if min(strides) < 0 or (reach > buffer.nbytes and 0 not in shape):
        raise DistFFTError(
            f"{name} has {buffer.nbytes} bytes, but shape {shape} with byte strides {strides} needs {reach}"
        )
    return laid_over(span, shape, dtype, strides)


def check_disjoint(name: str, arrays: Sequence[Array]) -> None:
    """Only arrays whose spans of memory meet are compared, so many bricks stay cheap."""
    layouts = [layout_of(array) for array in arrays]
    reaching: list[tuple[int, int]] = []
    for (start, end), number in sorted((byte_bounds(array), number) for number, array in enumerate(layouts)):
        reaching = [(other_end, other) for other_end, other in reaching if other_end > start]
        for _, other in reaching:
            if np.shares_memory(layouts[other], layouts[number]):
                raise DistFFTError(f"{name}[{other}] and {name}[{number}] overlap in memory")
        reaching.append((end, number))


def _check_shape(name: str, array: Array, shape: Shape) -> None:
    if array.shape != shape:
        raise DistFFTError(f"{name} has shape {array.shape}, but must have shape {shape}")


def _overlaps_itself(array: Array) -> bool:
    reach = array.itemsize
    for stride, extent in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if extent > 1 and stride < reach:
            # Axes that interleave are rare enough to be settled by listing every element.
            offsets = sum(np.ix_(*(np.arange(n) * step for n, step in zip(array.shape, array.strides, strict=True))))
            return bool(np.diff(np.sort(offsets, axis=None)).min() < array.itemsize)
        reach += stride * (extent - 1)
    return False
