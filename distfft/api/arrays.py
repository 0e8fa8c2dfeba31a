"""Checks on the caller's arrays."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from distfft.errors import DistFFTError
from distfft.geometry.box import Shape
from distfft.planning.problem import DType

Array = NDArray[Any]


def readable(name: str, given: Any, shape: Shape, dtype: DType) -> Array:
    if given is None:
        raise DistFFTError(f"{name} is None, but must be an array of shape {shape}")
    array = np.asarray(given)
    _check_shape(name, array, shape)
    if array.dtype != dtype and not np.can_cast(array.dtype, dtype, "safe"):
        raise DistFFTError(f"{name} has dtype {array.dtype}, which does not convert safely to the plan's {dtype}")
    # Compiled code converts all types but these on load.
    return array if array.dtype.isnative and array.dtype.char != "e" else array.astype(dtype)


def writable(name: str, array: Any, shape: Shape, dtype: DType) -> Array:
    if not isinstance(array, np.ndarray):
        raise DistFFTError(f"{name} must be a NumPy array, not {type(array).__module__}.{type(array).__name__}")
    _check_shape(name, array, shape)
    if array.dtype != dtype:
        raise DistFFTError(f"{name} has dtype {array.dtype}, but the result is {dtype}")
    if not array.flags.writeable:
        raise DistFFTError(f"{name} is read-only")
    if not array.flags.forc and _overlaps_itself(array):
        raise DistFFTError(f"{name} has strides {array.strides} that put several elements in the same place")
    return array


def check_disjoint(name: str, arrays: Sequence[Array]) -> None:
    """Only arrays whose spans of memory meet are compared, so many bricks stay cheap."""
    reaching: list[tuple[int, int]] = []
    for (start, end), number in sorted((byte_bounds(array), number) for number, array in enumerate(arrays)):
        reaching = [(other_end, other) for other_end, other in reaching if other_end > start]
        for _, other in reaching:
            if np.shares_memory(arrays[other], arrays[number]):
                raise DistFFTError(f"{name}[{other}] and {name}[{number}] overlap in memory")
        reaching.append((end, number))


def identity(call: str, x: Any, out: Any) -> Hashable:
    """All that the checks and a prepared call depend on, or None unless both are plain arrays."""
    if type(x) is not np.ndarray or type(out) is not np.ndarray:
        return None
    return call, out.flags.writeable, *((a.ctypes.data, a.shape, a.strides, a.dtype) for a in (x, out))


def same_view(one: Array, other: Array) -> bool:
    return (one.ctypes.data, one.strides, one.dtype) == (other.ctypes.data, other.strides, other.dtype)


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
