"""Makes the public transforms, with SciPy's signatures and a docstring for each."""

import inspect
from typing import Any

from distfft.fft.cache import run_cached
from distfft.fft.transforms import Function, Transform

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
    along_one, along_many = Transform(name, along_one=True), Transform(name, along_one=False)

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
    along_one, along_many = Transform(name, along_one=True), Transform(name, along_one=False)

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
    title = f"inverse of the {_TITLES[name[1:]]}" if name.startswith("i") else _TITLES[name]
    along = {"": "one axis", "2": "two axes", "n": "several axes"}[suffix]
    arguments = "".join(f"\n    {each}: {_ARGUMENTS[each]}" for each in inspect.signature(function).parameters)
    function.__name__ = function.__qualname__ = name + suffix
    function.__module__ = __package__
    function.__doc__ = f"Returns the {title}, along {along}, as `scipy.fft.{name}{suffix}` does.\n\nArgs:{arguments}"
    return function
