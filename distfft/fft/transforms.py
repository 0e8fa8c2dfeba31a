"""SciPy's transforms, each as one direction of a plan."""

import math
import operator
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from distfft.fft.arguments import (
    Shape,
    computed_as,
    is_long_double,
    lengths_and_axes_from,
    line_from,
    norm_from,
    slab_of,
    threads_from,
    with_lengths,
)
from distfft.fft.arrays import fitting, zeros_like
from distfft.fft.shifts import rolling
from distfft.fft.slabs import Slabs

Function = Callable[..., Any]
_FROM_REAL, _TO_REAL = ("rfft", "ihfft"), ("irfft", "hfft")
_REAL = _FROM_REAL + _TO_REAL


class Transform:
    """Prepares calls of one of SciPy's transforms, such as "irfft", along one axis or along several."""

    def __init__(self, name: str, *, along_one: bool) -> None:
        self.__name__ = name if along_one else f"{name}n"
        self._name = name
        self._lengths_and_axes = line_from if along_one else lengths_and_axes_from
        self._is_fourier = name.endswith("fft")
        # An inverse cosine or sine transform is the forward one of another type, whose input can be padded.
        self._runs_inverse = name in ("ifft", *_TO_REAL)

    def __call__(
        self, slabs: Slabs, s: Any, axes: Any, norm: Any, workers: Any, plan: Any,
        type: Any = None, orthogonalize: Any = None,
    ) -> Function:  # fmt: skip
        """Checks SciPy's arguments, and returns the function that transforms the array."""
        name = self._name
        if plan is not None:
            raise NotImplementedError("a precomputed plan cannot be passed; distfft.fft makes and keeps its own")
        if name in _FROM_REAL and slabs.dtype.startswith("complex"):
            raise TypeError("x must be a real sequence")
        lengths, axes = self._lengths_and_axes(slabs.shape, s, axes, name in _TO_REAL)
        if not axes and name in _REAL:
            raise ValueError("at least 1 axis must be transformed")
        if not axes:
            return (lambda x: x) if slabs.is_alone else rolling(slabs, (0,) * len(slabs.shape))
        options = {"norm": norm_from(norm, swapped=name.startswith("i") != self._runs_inverse), "axes": axes}
        scale = 1.0
        if not self._is_fourier:
            kind = _kind_of(name, type, lengths)
            options["kinds"] = (kind,) * len(axes)
            options["norm"], scale = _norm_and_scale(kind, lengths, options["norm"], orthogonalize)
        threads = threads_from(workers)
        if is_long_double(slabs.dtype):
            more = {} if self._is_fourier else {"type": type, "orthogonalize": orthogonalize}
            return by_scipy(slabs, "fft", f"{name}n", s=lengths, axes=axes, norm=norm, workers=workers, **more)
        return self._planned(slabs, with_lengths(slabs.shape, axes, lengths), scale, threads=threads, **options)

    def _planned(self, slabs: Slabs, space: Shape, scale: float, axes: Shape, **options: Any) -> Function:
        """Returns what fits the array to a plan of the shape `space`, and runs that in one direction."""
        complex_dtype = computed_as(slabs.dtype, is_complex=True)
        if self._name in _REAL:
            dtype = np.finfo(complex_dtype).dtype
            spectrum = with_lengths(space, axes[-1:], (space[axes[-1]] // 2 + 1,))
        else:
            dtype = computed_as(slabs.dtype, is_complex=self._is_fourier)
            spectrum = space
        # A forward plan pads by itself, so its input is only ever cropped.
        given, result = (spectrum, space) if self._runs_inverse else (tuple(map(min, slabs.shape, space)), spectrum)
        own_rows, result_rows = slabs.own_rows(given[0]), slabs.balanced_rows(result[0])
        if 0 in slabs.shape:
            result_dtype = complex_dtype if self._name in _FROM_REAL else dtype
            return partial(zeros_like, shape=slab_of(result, result_rows), dtype=result_dtype)

        options |= {"axes": axes, "s": [space[axis] for axis in axes]}
        if self._runs_inverse:
            method = slabs.plan(space, dtype, result_rows, own_rows, **options).inverse
        else:
            method = slabs.plan(given, dtype, own_rows, result_rows, **options).forward
        run: Function = method if scale == 1 else partial(method, scale=scale)
        if self._name in ("hfft", "ihfft"):
            run = partial(_conjugate_input if self._name == "hfft" else _conjugate_result, run)
        fit = fitting(slab_of(slabs.shape, slabs.rows), slab_of(given, own_rows))
        return run if given == slabs.shape else lambda x: run(fit(x))


def by_scipy(slabs: Slabs, module: str, name: str, **options: Any) -> Function:
    """Leaves a call on long doubles, which no kernel computes with, to that function of SciPy's."""
    if not slabs.is_alone:
        raise TypeError("long doubles cannot be transformed over ranks; convert them to double")

    def run(*arrays: Any) -> Any:
        with import_module("scipy.fft").set_backend("scipy", only=True):
            return getattr(import_module(f"scipy.{module}"), name)(*arrays, **options)

    return run


# A Hermitian signal's transform is a real one in the other direction, conjugated. NumPy starts sooner than a callback.
def _conjugate_input(run: Function, x: Any) -> Any:
    return run(x.conj()) if type(x) is np.ndarray else run(x, load=_conjugate)


def _conjugate_result(run: Function, x: Any) -> Any:
    return np.conj(y := run(x), out=y) if type(x) is np.ndarray else run(x, store=_conjugate)


def _conjugate(value: Any, at: Any, data: Any) -> Any:
    return value.conj()


def _kind_of(name: str, number: Any, lengths: Shape) -> str:
    """Returns the kind whose forward transform is SciPy's cosine or sine transform of that name and type."""
    family, number = name.removeprefix("i"), operator.index(number)
    if number not in (1, 2, 3, 4):
        raise ValueError(f"invalid {family.upper()} type {number}; it must be 1, 2, 3 or 4")
    if (family, number) == ("dct", 1) and 1 in lengths:
        raise ValueError("a DCT of type 1 needs at least 2 points")
    if name.startswith("i"):
        number = {2: 3, 3: 2}.get(number, number)
    return f"{family}{number}"


def _norm_and_scale(kind: str, lengths: Shape, norm: str, orthogonalize: Any) -> tuple[str, float]:
    """Returns a plan's norm and the scale of its call. A plan orthogonalizes exactly if its norm is "ortho"."""
    if orthogonalize is None or bool(orthogonalize) == (norm == "ortho"):
        return norm, 1.0
    root = math.prod(2 * (length + {"dct1": -1, "dst1": 1}.get(kind, 0)) for length in lengths) ** 0.5
    return "ortho" if orthogonalize else "backward", root if norm == "backward" else 1 / root
