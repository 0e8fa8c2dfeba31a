"""Checks on one of the caller's arrays, whether it is on the host or on a device."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from distfft.array_libraries import in_device_memory
from distfft.errors import DistFFTError
from distfft.geometry.box import Shape
from distfft.geometry.dtypes import DType, converts_safely, name_of, part_of
from distfft.geometry.strides import elements_overlap
from distfft.runtime.memory import address_of, laid_over, layout_of, span_of

# A NumPy array or a DeviceArray.
Array = Any
# Comparing all pairs of these is quicker than sorting them.
_FEW_ARRAYS = 12


@dataclass(frozen=True, eq=False)
class Planar:
    """One brick's complex array, held as two real ones. It goes wherever that array would.

    Args:
        real: The real parts.
        imag: The imaginary parts.
    """

    real: Any
    imag: Any


def by_planes(make: Callable[[Any, DType], Array], given: Any, dtype: DType) -> Any:
    """Returns `make(given, dtype)`, or for planar data the pair of that for each plane."""
    if isinstance(given, Planar):
        return Planar(make(given.real, part_of(dtype)), make(given.imag, part_of(dtype)))
    return make(given, dtype)


def is_array(given: Any) -> bool:
    return isinstance(given, np.ndarray) or in_device_memory(given)


def as_input(name: str, given: Any) -> Array:
    """Returns anything that is like an array as one that kernels can read.

    A converted copy is read-only, since a write to it would be lost.
    """
    if given is None:
        raise DistFFTError(f"{name} is None, but must be an array")
    if in_device_memory(given):
        return given
    # PyTorch's bfloat16 has no way into NumPy, and every one is a float32.
    is_bfloat = str(getattr(given, "dtype", "")) == "torch.bfloat16"
    array = np.asanyarray(given.float() if is_bfloat else given)
    _check_unmasked(name, given)
    is_small = array.dtype.isbuiltin == 2 and np.can_cast(array.dtype, np.float32)  # one that JAX adds to NumPy
    readable = np.asarray(array, np.float32 if is_small else array.dtype.newbyteorder("="))
    if is_bfloat or is_small or not array.dtype.isnative:
        readable.flags.writeable = False
    return readable


def as_output(name: str, given: Any) -> Array:
    if not is_array(given):
        kind = f"{type(given).__module__}.{type(given).__name__}"
        raise DistFFTError(f"{name} must be a NumPy array, not {kind}; for arrays on a GPU, plan with its back end")
    _check_unmasked(name, given)
    return given if in_device_memory(given) else np.asarray(given)


def check_input(name: str, array: Array, shape: Shape, dtype: DType | None) -> None:
    """Without `dtype`, any type will do."""
    _check_shape(name, array, shape)
    if dtype is not None and array.dtype != dtype and not converts_safely(array.dtype, dtype):
        raise DistFFTError(
            f"{name} has dtype {name_of(array.dtype)}, which does not convert safely to the plan's {name_of(dtype)}"
        )


def check_output(name: str, array: Array, shape: Shape, dtype: DType) -> None:
    _check_shape(name, array, shape)
    if array.dtype != dtype:
        raise DistFFTError(f"{name} has dtype {name_of(array.dtype)}, but the result is {name_of(dtype)}")
    flags = layout_of(array).flags
    if not flags.writeable:
        raise DistFFTError(f"{name} is read-only")
    if not flags.forc and elements_overlap(array.shape, array.strides, array.itemsize):
        raise DistFFTError(f"{name} has strides {array.strides} that put several elements in the same place")


def check_broadcasts(name: str, given: Shape, side: str, part: Shape) -> None:
    """Refuses a shape whose last axes do not broadcast to this rank's part of a side."""
    if any(have not in (1, want) for have, want in zip(given[::-1], part[::-1], strict=False)):
        raise DistFFTError(
            f"{name} has shape {given}, which does not broadcast to this rank's part of the {side}, {part}"
        )


def check_device(name: str, array: Array, device: int) -> None:
    if in_device_memory(array) and array.size and array.device != device:
        raise DistFFTError(f"{name} is on device {array.device}, but its brick is on device {device}")


def is_addressable(array: Array) -> bool:
    """Whether a C++ callback can have it, which counts in elements and takes them to be aligned."""
    layout = layout_of(array)
    if layout.dtype.hasobject or not (size := layout.itemsize) or address_of(layout) % math.gcd(size, 16):
        return False
    steps = (stride for stride, extent in zip(layout.strides, layout.shape, strict=True) if extent > 1)
    return layout.flags.forc or not any(step % size for step in steps)


def check_disjoint(name: str, arrays: Sequence[Array]) -> None:
    """Only arrays whose spans of memory meet are compared, so many bricks stay cheap."""
    layouts = [layout_of(array) for array in arrays]
    if len(layouts) <= _FEW_ARRAYS:
        pairs = [(one, other) for other in range(len(layouts)) for one in range(other)]
    else:
        pairs, reaching = [], list[tuple[int, int]]()
        for (start, end), number in sorted((byte_bounds(array), number) for number, array in enumerate(layouts)):
            reaching = [(other_end, other) for other_end, other in reaching if other_end > start]
            pairs += [(other, number) for _, other in reaching]
            reaching.append((end, number))
    for one, other in pairs:
        if np.shares_memory(layouts[one], layouts[other]):
            raise DistFFTError(f"{name}[{one}] and {name}[{other}] overlap in memory")


def in_buffer(name: str, buffer: Any, shape: Shape, dtype: DType, strides: Shape) -> Array:
    """Returns an array that begins where the dense `buffer` does. The strides are in bytes, and not negative."""
    _check_unmasked(name, buffer)
    if not is_array(buffer) or buffer.dtype.hasobject or (span := span_of(buffer)).size != buffer.nbytes:
        raise DistFFTError(f"{name} must be an array without gaps")
    reach = sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)) + dtype.itemsize
    if reach > buffer.nbytes and 0 not in shape:
        raise DistFFTError(
            f"{name} has {buffer.nbytes} bytes, but shape {shape} with byte strides {strides} needs {reach}"
        )
    return laid_over(span, shape, dtype, strides)


def _check_shape(name: str, array: Array, shape: Shape) -> None:
    if array.shape != shape:
        raise DistFFTError(f"{name} has shape {array.shape}, but must have shape {shape}")


def _check_unmasked(name: str, given: Any) -> None:
    """NumPy would drop the mask, also that of the rows in a list, and leave the values that it hid."""
    if isinstance(given, list | tuple):
        for entry in given:
            _check_unmasked(name, entry)
    elif isinstance(given, np.ndarray) and type(given) is not np.ndarray and np.ma.is_masked(given):
        raise DistFFTError(f"{name} has masked elements; choose their values first, as with .filled(0)")
