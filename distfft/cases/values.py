"""A case's input, from its file or else from the seed and the global index, so that any rank can make any part."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distfft import CaseError, from_half
from distfft.cases.case import ArithmeticCallback, Case
from distfft.files.reading import open_array

# SplitMix64's constants (Steele, Lea and Flood, 2014).
_STEP, _FIRST_MIX, _SECOND_MIX = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_PORTION = 2**16


def generate(slices: tuple[slice, ...], case: Case, array: NDArray[Any] | None = None) -> NDArray[Any]:
    """The part `slices` of the case's input, in its precision; written into `array` if there is one."""
    if array is None:
        array = np.empty([part.stop - part.start for part in slices], case.dtype(spectral=case.inverse))
    shape = case.spectrum_shape if case.inverse else case.shape
    if case.input.file:
        with open_array(case.input.file) as stored:
            stored.check_fits(shape, array.dtype)
            stored.read_into(array, slices)
        if case.validate != "none" and not np.isfinite(from_half(array)).all():
            raise CaseError(f"{case.input.file.path} holds NaN or infinite values, so no result can be validated")
        return array
    if array.size > _PORTION:
        # In halves, so that the temporaries stay small.
        axis = next(axis for axis, extent in enumerate(array.shape) if extent > 1)
        start = slices[axis].start
        for half in np.array_split(array, 2, axis):
            part = slice(start, start := start + half.shape[axis])
            generate((*slices[:axis], part, *slices[axis + 1 :]), case, half)
        return array
    indices = np.ix_(*(np.arange(part.start, part.stop) for part in slices))
    position = sum(index * math.prod(shape[axis + 1 :]) for axis, index in enumerate(indices))
    counter = 2 * np.asarray(position, np.uint64) + _mixed(np.array([case.seed], np.uint64))
    planes = [array[name] for name in array.dtype.names] if array.dtype.names else [array.real, array.imag]
    for number, plane in enumerate(planes[: 1 if array.dtype.kind == "f" else 2]):
        plane[...] = amplitude(case) * _uniform(counter + np.uint64(number))
    return array


def amplitude(case: Case) -> float:
    """Sizes the input so that the output is of order 1 before the store callback, which cannot then drown it."""
    loads = [callback for callback in case.input.callbacks if isinstance(callback, ArithmeticCallback)]
    gains = [
        abs(load.scalar) ** (1 if load.op == "multiply" else -1) for load in loads if load.op in ("multiply", "divide")
    ]
    gain = math.sqrt(case.points) * case.norm_factor * abs(case.scale) * max(gains, default=1)
    # An added constant sets the output's size by itself, and must not drown the input either.
    offsets = [abs(load.scalar) for load in loads if load.op in ("add", "subtract")]
    return min(
        max([4 / gain if gain else 1, *offsets]),
        float(np.finfo({"double": "d", "single": "f", "half": "e"}[case.precision]).max),
    )


def _mixed(counter: NDArray[np.uint64]) -> NDArray[np.uint64]:
    bits = (counter + np.uint64(1)) * np.uint64(_STEP)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(_FIRST_MIX)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(_SECOND_MIX)
    return bits ^ bits >> np.uint64(31)


def _uniform(counter: NDArray[np.uint64]) -> NDArray[np.float64]:
    return (_mixed(counter) >> np.uint64(11)) * 2.0**-53 - 0.5
