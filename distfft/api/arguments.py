"""Checks on the arguments that define a problem."""

import math
import operator
import os
from contextlib import suppress
from numbers import Integral, Real
from typing import Any

import numpy as np

from distfft.errors import DistFFTError
from distfft.geometry.dtypes import DType, complex32, computed_as, name_of
from distfft.planner.problem import KINDS, NORMS, Problem

MOST_AXES = 64
MOST_THREADS = 1024
MOST_WRAPS = 8
# The `axes` of a plan that only moves data. An empty sequence is more likely a mistake.
NO_AXES = object()
# Byte offsets must fit in 64 bits.
MOST_ELEMENTS = 2**56
DTYPES = ("float16", "float32", "float64", "complex32", "complex64", "complex128")
NUMBER_DTYPES = ("bool", *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)), *DTYPES)


def problem_from(shape: Any, dtype: Any, axes: Any, norm: Any, kinds: Any, modes: Any, box: Any, s: Any) -> Problem:
    lengths = integers_from("shape", shape)
    if not 1 <= len(lengths) <= MOST_AXES:
        raise DistFFTError(f"shape must have 1 to {MOST_AXES} axes, not {len(lengths)}")
    if min(lengths) < 1:
        raise DistFFTError(f"every length must be at least 1, but shape is {lengths}")
    if math.prod(lengths) > MOST_ELEMENTS:
        raise DistFFTError(f"shape {lengths} has more than 2^56 elements")
    stored = dtype_from(dtype, DTYPES)
    s = None if s is None else integers_from("s", s)
    transformed = _axes(axes, len(lengths), s)
    norm = "backward" if norm is None else norm
    if norm not in NORMS:
        raise DistFFTError(f"norm must be one of {', '.join(NORMS)}, not {norm!r}")
    along, half = _padded_lengths(s, lengths, transformed), stored != computed_as(stored)
    kinds = _kinds(kinds, along)
    modes, box = _modes(modes, along, kinds), _box(box, len(along))
    return Problem(lengths, computed_as(stored), transformed, norm, half, kinds, modes, box, along)


def dtype_from(dtype: Any, allowed: tuple[str, ...]) -> DType:
    if type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    try:
        name = dtype if isinstance(dtype, str) and dtype == "complex32" else name_of(np.dtype(dtype).newbyteorder("="))
    except (TypeError, ValueError):
        name = repr(dtype)
    if name not in allowed or dtype is None:
        raise DistFFTError(f"dtype must be one of {', '.join(allowed)}, not {dtype and name}")
    return complex32 if name == "complex32" else np.dtype(name)


def natural_from(name: str, given: Any, bits: int) -> int:
    if isinstance(given, bool) or not isinstance(given, Integral) or not 0 <= int(given) < 2**bits:
        raise DistFFTError(f"{name} must be an integer from 0 to below 2^{bits}, not {given!r}")
    return int(given)


def integers_from(name: str, given: Any) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, given if np.iterable(given) else [given]))
    except TypeError:
        raise DistFFTError(f"{name} must be a sequence of integers, not {given!r}") from None


def _axes(axes: Any, ndim: int, s: tuple[int, ...] | None) -> tuple[int, ...]:
    """As in NumPy, the default is all axes, or as many of the last as `s` has lengths."""
    if axes is NO_AXES:
        return ()
    if axes is None:
        return tuple(range(ndim))[-len(s) if s else 0 :]
    given = integers_from("axes", axes)
    if not all(-ndim <= axis < ndim for axis in given):
        raise DistFFTError(f"axes {given} are out of range for an array of {ndim} axes")
    transformed = tuple(axis % ndim for axis in given)
    if not transformed or len(set(transformed)) < len(transformed):
        raise DistFFTError(f"axes must name at least one axis, and none twice, but are {given}")
    return transformed


def _padded_lengths(s: tuple[int, ...] | None, shape: tuple[int, ...], axes: tuple[int, ...]) -> tuple[int, ...]:
    """As in NumPy, -1 stands for the axis's own length."""
    own = tuple(shape[axis] for axis in axes)
    if s is None:
        return own
    if len(s) != len(own) or any(-1 != wanted < length for wanted, length in zip(s, own, strict=True)):
        raise DistFFTError(f"s must give a length for each transformed axis, of at least {own}, not {s}")
    lengths = tuple(map(max, s, own))
    if math.prod(shape) // math.prod(own) * math.prod(lengths) > MOST_ELEMENTS:
        raise DistFFTError(f"s {s} makes more than 2^56 elements")
    return lengths


def _kinds(given: Any, lengths: tuple[int, ...]) -> tuple[str, ...]:
    kinds = ("fft",) * len(lengths) if given is None else tuple(given) if isinstance(given, list | tuple) else (given,)
    if len(kinds) != len(lengths) or not all(isinstance(kind, str) and kind in KINDS for kind in kinds):
        raise DistFFTError(
            f"kinds must give one of {', '.join(KINDS)} for each of {len(lengths)} transformed axes, not {given!r}"
        )
    if ("dct1", 1) in zip(kinds, lengths, strict=True):
        raise DistFFTError("a dct1 needs a length of at least 2")
    return kinds


def _modes(given: Any, lengths: tuple[int, ...], kinds: tuple[str, ...]) -> tuple[int, ...]:
    if isinstance(given, str):
        if given != "2/3":
            raise DistFFTError(f'modes must be "2/3" or a sequence of integers, not {given!r}')
        return tuple(map(_two_thirds, lengths, kinds))
    modes = lengths if given is None else integers_from("modes", given)
    if len(modes) != len(lengths) or not all(1 <= kept <= length for kept, length in zip(modes, lengths, strict=True)):
        raise DistFFTError(
            f"modes must be from 1 to the transformed axes' lengths, {lengths}, one for each, not {modes}"
        )
    return modes


def _two_thirds(length: int, kind: str) -> int:
    """On a Fourier axis, the number of wave numbers with 3 |k| < length."""
    return 2 * ((length - 1) // 3) + 1 if kind == "fft" else max(2 * length // 3, 1)


def _box(given: Any, count: int) -> tuple[float, ...]:
    sizes = tuple(given) if np.iterable(given) else (math.tau if given is None else given,) * count
    if len(sizes) != count or not all(isinstance(size, Real) and 0 < float(size) < math.inf for size in sizes):
        raise DistFFTError(
            f"box must be a positive length, for all {count} transformed axes or for each, not {given!r}"
        )
    return tuple(map(float, sizes))


def scale_from(scale: Any) -> float | None:
    """None unless it is a finite real number."""
    if isinstance(scale, np.ndarray) and scale.ndim == 0:
        scale = scale[()]
    try:
        return (
            float(scale) if isinstance(scale, int | float | np.integer | np.floating) and math.isfinite(scale) else None
        )
    except OverflowError:
        return None


def checked_scale(scale: Any) -> float:
    if (factor := scale_from(scale)) is None:
        raise DistFFTError(f"scale must be a finite real number, not {scale!r}")
    return factor


def halo_from(width: Any, periodic: Any, shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[bool, ...]]:
    widths = integers_from("width", width if np.iterable(width) else [width] * len(shape))
    wraps = tuple(periodic) if np.iterable(periodic) else (periodic,) * len(shape)
    if len(widths) != len(shape) or not all(0 <= each <= MOST_WRAPS * n for each, n in zip(widths, shape, strict=True)):
        raise DistFFTError(
            f"width must be from 0 to {MOST_WRAPS} times the length on each axis of {shape}, not {width!r}"
        )
    if len(wraps) != len(shape) or not all(isinstance(each, bool | np.bool) for each in wraps):
        raise DistFFTError(f"periodic must be True or False, for all {len(shape)} axes or for each, not {periodic!r}")
    return widths, tuple(map(bool, wraps))


def timeout_from(timeout: Any) -> float:
    """In seconds; infinite if there is none."""
    given = (os.environ.get("DISTFFT_TIMEOUT") or math.inf) if timeout is None else timeout
    return positive("timeout (or DISTFFT_TIMEOUT)", given)


def flag_from(name: str, given: Any) -> bool:
    if not isinstance(given, bool | np.bool):
        raise DistFFTError(f"{name} must be True or False, not {given!r}")
    return bool(given)


def positive(name: str, given: Any) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        if float(given) > 0:
            return float(given)
    raise DistFFTError(f"{name} must be a positive number, not {given!r}")


def threads_from(threads: Any) -> int | None:
    if threads is not None and not (isinstance(threads, Integral) and 1 <= int(threads) <= MOST_THREADS):
        raise DistFFTError(f"threads must be a number from 1 to {MOST_THREADS}, not {threads!r}")
    return None if threads is None else int(threads)


def single_on_wire(wire: Any) -> bool:
    if wire not in (None, "single"):
        raise DistFFTError(f'wire must be None or "single", not {wire!r}')
    return wire is not None
