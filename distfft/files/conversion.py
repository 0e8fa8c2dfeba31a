"""Converts between a file's number types and a plan's. Either may keep a complex number as a pair of named fields."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# The fields of a complex number, as various programs name them.
COMPLEX_PAIRS = (("r", "i"), ("re", "im"), ("real", "imag"), ("real", "imaginary"))


def is_complex(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "c" or _pair_names(dtype) is not None


def converts(given: np.dtype[Any], wanted: np.dtype[Any]) -> bool:
    """Whether `convert` loses nothing but digits."""
    return is_complex(wanted) if is_complex(given) else given.kind in "biuf"


def convert(values: NDArray[Any], dtype: np.dtype[Any], out: NDArray[Any] | None = None) -> NDArray[Any]:
    """Rounds to a real or complex type, in C order. An overflow is a FloatingPointError."""
    if out is None and values.dtype == dtype:
        return np.ascontiguousarray(values)
    out = np.empty(values.shape, dtype) if out is None else out
    by_planes = values.dtype != dtype and (values.dtype.names or dtype.names)
    with np.errstate(over="raise"):
        for target, source in zip(_planes(out), _planes(values), strict=True) if by_planes else [(out, values)]:
            target[...] = source
    return out


def _pair_names(dtype: np.dtype[Any]) -> tuple[str, str] | None:
    """The names of the real and the imaginary field, if the type is such a pair."""
    if len(dtype.names or ()) != 2 or dtype[0].kind not in "iuf" or dtype[1].kind not in "iuf":
        return None
    names = {name.lower(): name for name in dtype.names or ()}
    return next(((names[real], names[imag]) for real, imag in COMPLEX_PAIRS if names.keys() == {real, imag}), None)


def _planes(values: NDArray[Any]) -> list[NDArray[Any]]:
    names = _pair_names(values.dtype)
    return [values[name] for name in names] if names else [values.real, values.imag]
