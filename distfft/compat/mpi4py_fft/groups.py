"""The groups of axes in a `PFFT`: which transform each has, and how that changes the pencil and the type."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import distfft
from distfft import DistFFTError, LayoutError
from distfft.compat.mpi4py_fft import fftw
from distfft.compat.mpi4py_fft.pencil import Pencil, Shape

# With these, `transforms` holds functions of arrays. With the others it holds planners.
_CALLING_BACKENDS = ("numpy", "scipy", "mkl_fft", "cupy", "cupyx-scipy")
# mpi4py-fft's back end "scipy" keeps all modes of real data.
_WHOLE_SPECTRUM = (
    lambda x, axes, shape: distfft.fft.fftn(x, shape, axes),
    lambda x, axes, shape: distfft.fft.ifftn(x, shape, axes).real,
)
# The cosine and sine transforms of types 2 and 3 are each other's inverses.
_SWAPPED_TYPES = str.maketrans("23", "32")


@dataclass(frozen=True)
class Group:
    """Axes that mpi4py-fft transforms in one go, and the pencil and type before and after it does."""

    axes: Shape
    backend: str
    kind: str  # as `distfft.plan` names it
    functions: Sequence[Callable[..., Any]]  # the program's own forward and backward transforms, if it has any
    before: Pencil
    after: Pencil
    dtypes: tuple[np.dtype[Any], np.dtype[Any]]
    padded: bool
    is_real: bool  # whether it takes real data, and so keeps only half of a Fourier spectrum

    @property
    def points(self) -> int:
        return math.prod(fftw.period(self.kind, self.before.shape[axis]) for axis in self.axes)

    @property
    def kept(self) -> int:
        """The spectrum's length along the last axis, which is the one that may be padded."""
        return self.after.shape[self.axes[-1]]

    @property
    def doubles_last_mode(self) -> bool:
        """mpi4py-fft takes a padded real axis to end in a Nyquist mode when it keeps an even number of modes."""
        return self.padded and self.is_real and self.kept % 2 == 0


def groups_of(
    grouped_axes: Sequence[Shape],
    pencil: Pencil,
    unpadded: Shape,
    dtype: np.dtype[Any],
    backend: str,
    transforms: Mapping[Shape, Any],
    arrays: Any,
) -> list[Group]:
    """Follows the forward transform, last group first, from the pencil and the type in space."""
    groups = []
    for axes in reversed(grouped_axes):
        last, pair = axes[-1], transforms.get(axes)
        if not pair and backend == "scipy" and dtype.kind == "f":
            pair = _WHOLE_SPECTRUM
        before = pencil.pencil(last)
        functions = pair if pair and backend in _CALLING_BACKENDS else ()
        kind = _kind_of(pair, backend, dtype) if pair and not functions else "fft"
        result = np.promote_types(dtype, np.complex64) if kind == "fft" else dtype
        is_real = dtype.kind == "f"
        if functions:  # only a trial shows whether they make complex values, and whether they halve the last axis
            if any(before.subcomm[axis].size > 1 for axis in axes):
                raise LayoutError(f"the functions for axes {axes} need all of those axes on one rank")
            lengths = tuple(before.shape[axis] for axis in axes)
            sample = call_function(backend, functions[0], arrays.zeros(before.subshape, dtype), lengths, axes)
            result = result if np.iscomplexobj(sample) else dtype
            is_real &= result == dtype or sample.shape[last] == lengths[-1] // 2 + 1
        if any(before.shape[axis] > unpadded[axis] for axis in axes[:-1]):
            raise DistFFTError(f"collapse would join padded axes into the group {axes}")
        shape, padded = list(before.shape), before.shape[last] > unpadded[last]
        if padded or result != dtype:
            shape[last] = unpadded[last] // 2 + 1 if is_real else unpadded[last]
        pencil = Pencil(before.subcomm, shape, last)
        groups.append(Group(axes, backend, kind, functions, before, pencil, (dtype, result), padded, is_real))
        dtype = result
    return groups


def call_function(backend: str, function: Callable[..., Any], x: Any, lengths: Shape, axes: Shape) -> Any:
    """Calls a program's own transform as mpi4py-fft's back end of that name does."""
    return function(x, axes=axes, **{"shape" if "scipy" in backend else "s": lengths})


def _kind_of(planners: Sequence[Callable[..., Any]], backend: str, dtype: np.dtype[Any]) -> str:
    """Finds which transform a forward and a backward planner stand for."""
    if backend == "pyfftw":
        if [getattr(each, "__name__", "") for each in planners] in (["fftn", "ifftn"], ["rfftn", "irfftn"]):
            return "fft"
    elif isinstance(forward := planners[0](np.zeros(4, dtype), s=(4,), axes=(0,)), fftw.FFT):
        backward = planners[1](forward.output_array, s=(4,), axes=(0,))
        there, back = (
            each.kinds[0].translate(_SWAPPED_TYPES) if each.inverse != inverse else each.kinds[0]
            for each, inverse in ((forward, False), (backward, True))
        )
        if there == back and (there != "fft" or (backward.inverse and not forward.inverse)):
            return there
    raise DistFFTError(f"transforms must pair a planner from {fftw.__name__} with its inverse, not {planners}")
