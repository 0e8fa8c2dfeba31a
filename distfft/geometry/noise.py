"""Random values that depend only on a seed and a global index, so that any rank can make any part of an array."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distfft.geometry.box import Shape
from distfft.geometry.dtypes import parts_in, planes_of
from distfft.geometry.portions import Slices, portions, within
from distfft.geometry.strides import c_strides

Counters = NDArray[np.uint64]
Distribution = Callable[[Counters], NDArray[np.float64]]
# SplitMix64's constants (Steele, Lea and Flood, 2014).
_ROUNDS = (0x9E3779B97F4A7C15, 30), (0xBF58476D1CE4E5B9, 27), (0x94D049BB133111EB, 31)
# In elements. Larger temporary arrays would each be fresh pages.
_PORTION = 2**15


def fill_random(array: NDArray[Any], part: Slices, shape: Shape, seed: int, distribution: Distribution) -> None:
    """Fills `array`, which is that part of a global array of that shape. Real and imaginary parts are independent."""
    planes = planes_of(array)
    for portion in portions(part, _PORTION):
        indices = np.ix_(*(np.arange(each.start, each.stop) for each in portion))
        position = sum(index * stride for index, stride in zip(indices, c_strides(shape), strict=True))
        counters = 2 * np.asarray(position, np.uint64) + _mixed(np.array([seed], np.uint64))
        for number, plane in enumerate(planes[: parts_in(array.dtype)]):
            plane[within(portion, part)] = distribution(counters + np.uint64(number))


def uniform(counters: Counters) -> NDArray[np.float64]:
    """From 0 up to 1."""
    return np.multiply((_mixed(counters) >> np.uint64(11)).view(np.int64), 2.0**-53, dtype=np.float64)


def normal(counters: Counters) -> NDArray[np.float64]:
    """Of mean 0 and variance 1, by Box and Muller's method."""
    # The cosine comes from the half angle's tangent, for which NumPy has vector code.
    square = np.tan(math.pi * uniform(_mixed(counters))) ** 2
    return np.sqrt(-2 * np.log(1 - uniform(counters))) * (1 - square) / (1 + square)


def _mixed(counters: Counters) -> Counters:
    bits = counters + np.uint64(1)
    for factor, shift in _ROUNDS:
        bits *= factor
        bits ^= bits >> shift
    return bits
