"""Checks a plan of rocFFT's on known data: a product of vectors, which transforms vector by vector."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distfft.geometry.box import Box, Shape
from distfft.gpu.arrays import DeviceArray
from distfft.gpu.rocm.arrangement import Arrangement
from distfft.gpu.rocm.plan import DistributedPlan, placeless
from distfft.planner.problem import Problem

# In units of the precision times log2 of the number of points, relative to the largest element.
CHECK_LIMIT = 10
CHECK_PORTION = 2**20


def prepare_check(plan: DistributedPlan) -> tuple[Callable[[], None], Callable[[], bool]]:
    """Fills the plan's buffers, and returns the run and the verdict."""
    problem, arrangement, probed = plan.problem, plan.arrangement, plan.for_callbacks
    given, expected = _known_vectors(problem, arrangement.axes, plan.inverse)
    for box, array in plan.sources.values():
        for part, values in _portions(array, box, given, arrangement):
            part.upload(values)
    for _, array in plan.targets.values():
        array[...] = np.nan
    epsilon = np.finfo(problem.dtype).eps * math.log2(math.prod(problem.shape))
    limit = CHECK_LIMIT * epsilon * (math.prod(np.abs(vector).max() for vector in expected) + probed)

    def verdict() -> bool:
        return all(
            np.abs(part.download() - (2 * values + 1 if probed else values)).max() <= limit
            for box, array in plan.targets.values()
            for part, values in _portions(array, box, expected, arrangement)
        )

    return plan.runner(*(placeless(each, problem.dtype) for each in (_double, _add_one) if probed)), verdict


def _double(value: Any, at: Any, data: Any) -> Any:
    return 2 * value


def _add_one(value: Any, at: Any, data: Any) -> Any:
    return value + 1


def _known_vectors(problem: Problem, axes: Shape, inverse: bool) -> tuple[list[NDArray[Any]], list[NDArray[Any]]]:
    """A vector per axis for the input, and for the output. The space side's are nowhere small."""
    rng, real = np.random.default_rng(0), problem.halved_axis is not None
    spaces, spectra = [], []
    for axis, length in enumerate(problem.shape):
        vector = rng.uniform(0.5, 1, length) * (
            rng.choice([-1, 1], length) if real else np.exp(7j * rng.random(length))
        )
        transform = np.fft.rfft if axis == problem.halved_axis else np.fft.fft
        spectra.append(transform(vector) / math.sqrt(length) if axis in axes else vector)
        spaces.append(vector * math.sqrt(length) ** (1 if inverse else -1) if axis in axes else vector)
    return (spectra, spaces) if inverse else (spaces, spectra)


def _portions(
    array: DeviceArray, box: Box, vectors: Sequence[NDArray[Any]], arrangement: Arrangement
) -> Iterator[tuple[DeviceArray, NDArray[Any]]]:
    """Parts of the array with the product's values there, small enough for the host."""
    axis = next((axis for axis in arrangement.order if box.shape[axis] > 1), 0)
    step = max(1, CHECK_PORTION * box.shape[axis] // box.volume)
    for start in range(0, box.shape[axis], step):
        key = (slice(None),) * axis + (slice(start, start + step),)
        factors = np.ix_(*(vector[span] for vector, span in zip(vectors, box.slices, strict=True)))
        yield array[key], functools.reduce(np.multiply, (f[key] if n == axis else f for n, f in enumerate(factors)))
