"""SciPy's rules for arguments, with its classes of errors and the phrases that programs match in them."""

import operator
import os
from typing import Any

import numpy as np
from numpy.exceptions import AxisError

Shape = tuple[int, ...]
NORMS = ("backward", "ortho", "forward")
_SINGLE = ("float16", "bfloat16", "float32", "complex32", "complex64")


def line_from(shape: Shape, n: Any, axis: Any, to_real: bool) -> tuple[Shape, Shape]:
    """Returns the length and the axis of a one-dimensional transform, as those of a transform along several."""
    axes = axes_from(operator.index(axis), len(shape))
    usual = 2 * (shape[axes[0]] - 1) if to_real else shape[axes[0]]
    if (length := usual if n is None else operator.index(n)) < 1:
        raise ValueError(f"invalid number of data points ({length}) specified")
    return (length,), axes


def lengths_and_axes_from(shape: Shape, s: Any, axes: Any, to_real: bool) -> tuple[Shape, Shape]:
    """Returns the lengths of the transforms, and their axes. A length of -1 stands for the array's own."""
    given = None if s is None else _integers("shape", s)
    if axes is None and given is not None and len(given) > len(shape):
        raise ValueError("shape requires more axes than are present")
    usual = range(0 if given is None else len(shape) - len(given), len(shape))
    axes = axes_from(usual if axes is None else axes, len(shape))
    if given is not None and len(given) != len(axes):
        raise ValueError("when given, axes and shape arguments have to be of the same length")
    lengths = [shape[axis] if n == -1 else n for axis, n in zip(axes, given or [-1] * len(axes), strict=True)]
    if min(lengths, default=1) < 1:
        raise ValueError(f"invalid number of data points ({lengths}) specified")
    if to_real and axes and given is None:
        lengths[-1] = max(2 * (lengths[-1] - 1), 1)
    return tuple(lengths), axes


def axes_from(given: Any, ndim: int, *, repeats: bool = False) -> Shape:
    """Returns the axes, counted from the front."""
    axes = _integers("axes", given)
    if not all(-ndim <= axis < ndim for axis in axes):
        raise AxisError(f"axes exceeds dimensionality of input: {axes} in an array of {ndim} axes")
    axes = tuple(axis % ndim for axis in axes)
    if len(set(axes)) < len(axes) and not repeats:
        raise ValueError("all axes must be unique")
    return axes


def norm_from(norm: Any, *, swapped: bool) -> str:
    """Returns the plan's norm. `swapped` is for a transform that is computed in the opposite direction."""
    if norm not in (None, *NORMS):
        raise ValueError(f'Invalid norm value {norm!r}, should be "backward", "ortho" or "forward"')
    place = NORMS.index(norm or "backward")
    return NORMS[::-1][place] if swapped else NORMS[place]


def threads_from(workers: Any) -> int | None:
    """Returns the plan's threads. A negative number counts back from the number of CPUs."""
    if workers is None:
        return None
    workers, cpus = operator.index(workers), os.cpu_count() or 1
    if workers == 0:
        raise ValueError("workers must not be zero")
    if workers < -cpus:
        raise ValueError(f"workers value out of range; got {workers}, must not be less than {-cpus}")
    return min(workers, cpus) if workers > 0 else cpus + 1 + workers


def computed_as(*names: str, is_complex: bool = False) -> np.dtype[Any]:
    """Returns the type that arrays of the named types are transformed in: single for half, double for integers."""
    real = np.float32 if all(name in _SINGLE for name in names) else np.float64
    return np.result_type(real, 1j if is_complex or any(name.startswith("complex") for name in names) else 1.0)


def is_long_double(name: str) -> bool:
    return name in ("float96", "float128", "complex192", "complex256")


def with_lengths(shape: Shape, axes: Shape, lengths: Shape) -> Shape:
    """Returns the shape with new lengths along those axes."""
    changed = dict(zip(axes, lengths, strict=True))
    return tuple(changed.get(axis, length) for axis, length in enumerate(shape))


def slab_of(shape: Shape, rows: slice) -> Shape:
    """Returns the shape of those rows."""
    return (rows.stop - rows.start, *shape[1:])


def _integers(name: str, given: Any) -> Shape:
    try:
        return tuple(map(operator.index, given if np.iterable(given) else [given]))
    except TypeError:
        raise ValueError(f"{name} must be a scalar or iterable of integers") from None
