"""Element types. NumPy has no complex half, so that is a pair of fields."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

DType = np.dtype[Any]
float16 = np.dtype(np.float16)
complex32 = np.dtype([("real", np.float16), ("imag", np.float16)])


def computed_as(stored: DType) -> DType:
    """Half precision is only for storage."""
    return np.dtype(np.complex64) if stored == complex32 else np.dtype(np.float32) if stored == float16 else stored


def in_half(computed: DType) -> DType:
    return complex32 if computed.kind == "c" else float16


def in_single(computed: DType) -> DType:
    return np.dtype(np.complex64 if computed.kind == "c" else np.float32)


def part_of(stored: DType) -> DType:
    """The type of a complex number's real part."""
    return float16 if stored == complex32 else np.finfo(stored).dtype


def parts_in(dtype: DType) -> int:
    """How many reals make one element."""
    return 2 if dtype.kind == "c" or dtype == complex32 else 1


def planes_of(array: Any) -> tuple[Any, Any]:
    """Views of an array's real and imaginary parts, on the host or on a device."""
    if isinstance(array, np.ndarray) and array.dtype == complex32:
        return array["real"], array["imag"]
    return array.real, array.imag


def name_of(dtype: DType) -> str:
    return "complex32" if dtype == complex32 else str(dtype)


def converts_safely(given: DType, wanted: DType) -> bool:
    if complex32 in (given, wanted) and given != wanted:
        given, wanted = (computed_as(given), wanted) if given == complex32 else (given, float16)
    return bool(np.can_cast(given, wanted, "safe"))


def from_half(values: ArrayLike) -> NDArray[Any]:
    """A host array in single precision, if it was in half."""
    array = np.asarray(values)
    if array.dtype.newbyteorder("=") != complex32 or hasattr(array, "is_traced"):  # a fused function's stand-in
        return array.astype(computed_as(array.dtype), copy=False)
    result = np.empty(array.shape, np.complex64)
    result.real, result.imag = array["real"], array["imag"]
    return result


def to_half(values: ArrayLike) -> NDArray[Any]:
    """A host array rounded to float16 or complex32."""
    array = np.asarray(values)
    if array.dtype.kind != "c":
        return array if array.dtype == complex32 else array.astype(float16)
    if hasattr(array, "is_traced"):
        return array.astype(complex32)
    result = np.empty(array.shape, complex32)
    result["real"], result["imag"] = array.real, array.imag
    return result


def converted(values: ArrayLike, dtype: DType) -> NDArray[Any]:
    """`np.asarray(values, dtype)`, which would put a number into both fields of a complex32."""
    array = np.asarray(values)
    if array.dtype == dtype or complex32 not in (array.dtype, dtype):
        return array.astype(dtype, copy=False)
    return to_half(array + 0j) if dtype == complex32 else from_half(array).astype(dtype, copy=False)
