"""SciPy's transforms, each as one direction of a plan."""

import inspect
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
from distfft.fft.cache import run_cached
from distfft.fft.shifts import rolling
from distfft.fft.slabs import Slabs

Function = Callable[..., Any]
_FROM_REAL, _TO_REAL = ("rfft", "ihfft"), ("irfft", "hfft")
_TITLES = {
    "fft": "discrete Fourier transform",
    "rfft": "discrete Fourier transform of real values",
    "hfft": "discrete Fourier transform of half of a Hermitian signal",
    "dct": "discrete cosine transform",
    "dst": "discrete sine transform",
}
_ARGUMENTS = {
    "x": "The array: NumPy's or anything like it, CuPy's, PyTorch's, JAX's, or a `DeviceArray`.",
    "type": "1, 2, 3 or 4.",
    "n": "The length of the transform. The array is cropped, or padded with zeros, to fit it.",
    "s": "The length of the transform along each of `axes`. The array is cropped, or padded with zeros, to fit.",
    "axis": "The axis to transform.",
    "axes": "The axes to transform. None means all, or the last `len(s)`.",
    "norm": '"backward", the default, scales the inverse; "forward" the transform itself; "ortho" both alike.',
    "overwrite_x": "Ignored; `x` is never changed.",
    "workers": "The number of threads; -1 means all CPUs. By default one, or with `comm` the rank's own cores.",
    "orthogonalize": 'Whether to weigh the ends so that the matrix is orthogonal; by default, with norm "ortho".',
    "plan": "Must be None; plans are made and kept automatically.",
    "comm": "An mpi4py communicator. Each rank then passes a slab along axis 0, and gets a balanced one. Collective.",
}


def fourier_functions(name: str) -> tuple[Function, Function, Function]:
    """Returns the Fourier transform of that name along one axis, two, and any number."""
    along_one, along_many = _Transform(name, along_one=True), _Transform(name, along_one=False)

    def one(
        x: Any, n: Any = None, axis: Any = -1, norm: Any = None, overwrite_x: bool = False, workers: Any = None,
        *, plan: None = None, comm: Any = None,
    ) -> Any:  # fmt: skip
        return run_cached(along_one, x, comm, (n, axis, norm, workers, plan))

    def two(
        x: Any, s: Any = None, axes: Any = (-2, -1), norm: Any = None, overwrite_x: bool = False, workers: Any = None,
        *, plan: None = None, comm: Any = None,
    ) -> Any:  # fmt: skip
        return run_cached(along_many, x, comm, (s, axes, norm, workers, plan))

    def many(
        x: Any, s: Any = None, axes: Any = None, norm: Any = None, overwrite_x: bool = False, workers: Any = None,
        *, plan: None = None, comm: Any = None,
    ) -> Any:  # fmt: skip
        return run_cached(along_many, x, comm, (s, axes, norm, workers, plan))

    return _published(one, name, ""), _published(two, name, "2"), _published(many, name, "n")


def trigonometric_functions(name: str) -> tuple[Function, Function]:
    """Returns the cosine or sine transform of that name along one axis, and along any number."""
    along_one, along_many = _Transform(name, along_one=True), _Transform(name, along_one=False)

    def one(
        x: Any, type: int = 2, n: Any = None, axis: Any = -1, norm: Any = None, overwrite_x: bool = False,
        workers: Any = None, orthogonalize: bool | None = None, *, comm: Any = None,
    ) -> Any:  # fmt: skip
        return run_cached(along_one, x, comm, (n, axis, norm, workers, None, type, orthogonalize))

    def many(
        x: Any, type: int = 2, s: Any = None, axes: Any = None, norm: Any = None, overwrite_x: bool = False,
        workers: Any = None, orthogonalize: bool | None = None, *, comm: Any = None,
    ) -> Any:  # fmt: skip
        return run_cached(along_many, x, comm, (s, axes, norm, workers, None, type, orthogonalize))

    return _published(one, name, ""), _published(many, name, "n")


def _published(function: Any, name: str, suffix: str) -> Function:
    """Gives a function its public name and its docstring."""
    title = "inverse of the " * name.startswith("i") + _TITLES[name.removeprefix("i")]
    along = {"": "one axis", "2": "two axes", "n": "several axes"}[suffix]
    arguments = "".join(f"\n    {each}: {_ARGUMENTS[each]}" for each in inspect.signature(function).parameters)
    function.__name__ = function.__qualname__ = name + suffix
    function.__module__ = __package__
    function.__doc__ = f"Returns the {title}, along {along}, as `scipy.fft.{name}{suffix}` does.\n\nArgs:{arguments}"
    return function


class _Transform:
    """Turns the arguments of one of SciPy's transforms into a plan, and what must be done to the array before it."""

    def __init__(self, name: str, *, along_one: bool) -> None:
        self._name, self._along_one, self.__name__ = name, along_one, name + "n" * (not along_one)
        self._is_fourier = name.endswith("fft")
        # An inverse cosine or sine transform is the forward one of another type, whose input can be padded.
        self._runs_inverse = name in ("ifft", *_TO_REAL)

    def __call__(
        self, slabs: Slabs, s: Any, axes: Any, norm: Any, workers: Any, plan: Any, *type_and_weighing: Any
    ) -> Function:
        name = self._name
        if plan is not None:
            raise NotImplementedError("a precomputed plan cannot be passed; distfft.fft makes and keeps its own")
        if name in _FROM_REAL and slabs.dtype.startswith("complex"):
            raise TypeError("x must be a real sequence")
        lengths, axes = (line_from if self._along_one else lengths_and_axes_from)(
            slabs.shape, s, axes, name in _TO_REAL
        )
        if not axes and name in _FROM_REAL + _TO_REAL:
            raise ValueError("at least 1 axis must be transformed")
        if not axes:
            return (lambda x: x) if slabs.is_alone else rolling(slabs, (0,) * len(slabs.shape))
        options = {"norm": norm_from(norm, swapped=name.startswith("i") != self._runs_inverse), "axes": axes}
        scale = 1.0
        if not self._is_fourier:
            options["kinds"], options["norm"], scale = _cosine_or_sine(
                name, lengths, options["norm"], *type_and_weighing
            )
        threads = threads_from(workers)
        if is_long_double(slabs.dtype):
            given = dict(zip(("type", "orthogonalize"), type_and_weighing, strict=False))
            return by_scipy(slabs, "fft", name + "n", s=lengths, axes=axes, norm=norm, workers=workers, **given)
        return self._planned(slabs, with_lengths(slabs.shape, axes, lengths), scale, threads=threads, **options)

    def _planned(self, slabs: Slabs, space: Shape, scale: float, axes: Shape, **options: Any) -> Function:
        is_real = self._name in _FROM_REAL + _TO_REAL
        spectrum = with_lengths(space, axes[-1:], (space[axes[-1]] // 2 + 1,)) if is_real else space
        complex_dtype = computed_as(slabs.dtype, is_complex=True)
        dtype = np.finfo(complex_dtype).dtype if is_real else computed_as(slabs.dtype, is_complex=self._is_fourier)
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
        if self._name in _CONJUGATING:
            run = partial(_CONJUGATING[self._name], run)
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


def _conjugate(value: Any, at: Any, data: Any) -> Any:
    return value.conj()


# A Hermitian signal's transform is a real one in the other direction, conjugated. NumPy's own way starts sooner.
_CONJUGATING: dict[str, Function] = {
    "hfft": lambda run, x: run(x.conj()) if type(x) is np.ndarray else run(x, load=_conjugate),
    "ihfft": lambda run, x: np.conj(y := run(x), out=y) if type(x) is np.ndarray else run(x, store=_conjugate),
}


def _cosine_or_sine(
    name: str, lengths: Shape, norm: str, number: Any, orthogonalize: Any
) -> tuple[tuple[str, ...], str, float]:
    """Returns a plan's kinds and norm, and the scale of its call. A plan weighs the ends if its norm is ortho."""
    if (number := operator.index(number)) not in (1, 2, 3, 4):
        raise ValueError(f"invalid {name[-3:].upper()} type {number}; it must be 1, 2, 3 or 4")
    kind = f"{name[-3:]}{ {2: 3, 3: 2}.get(number, number) if name.startswith('i') else number }"
    if kind == "dct1" and 1 in lengths:
        raise ValueError("a DCT of type 1 needs at least 2 points")
    kinds = (kind,) * len(lengths)
    weighs = norm == "ortho" if orthogonalize is None else bool(orthogonalize)
    if weighs == (norm == "ortho"):
        return kinds, norm, 1.0
    root = math.prod(2 * (length + {"dct1": -1, "dst1": 1}.get(kind, 0)) for length in lengths) ** 0.5
    return kinds, "ortho" if weighs else "backward", root if norm == "backward" else 1 / root
