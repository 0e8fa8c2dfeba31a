"""The planners of one process's transforms, which also name the `transforms` of a `PFFT`."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

import distfft
from distfft import DistFFTError
from distfft.compat.mpi4py_fft.pencil import Shape, axis_number

# FFTW's constants, with the values of fftw3.h. The flags are accepted and ignored.
flag_dict = {
    "FFTW_MEASURE": 0,
    "FFTW_DESTROY_INPUT": 1,
    "FFTW_UNALIGNED": 2,
    "FFTW_CONSERVE_MEMORY": 4,
    "FFTW_EXHAUSTIVE": 8,
    "FFTW_PRESERVE_INPUT": 16,
    "FFTW_PATIENT": 32,
    "FFTW_ESTIMATE": 64,
    "FFTW_WISDOM_ONLY": 2**21,
}
FFTW_FORWARD, FFTW_BACKWARD = C2C_FORWARD, C2C_BACKWARD = -1, 1
R2C, C2R = -2, 2
FFTW_REDFT00, FFTW_REDFT01, FFTW_REDFT10, FFTW_REDFT11 = range(3, 7)
FFTW_RODFT00, FFTW_RODFT01, FFTW_RODFT10, FFTW_RODFT11 = range(7, 11)
globals().update(flag_dict)

_KINDS = dict(enumerate(("dct1", "dct3", "dct2", "dct4", "dst1", "dst3", "dst2", "dst4"), FFTW_REDFT00))
# By the code of a complex type, the library that transforms that precision.
fftlib = {"F": distfft, "D": distfft}


class FFT:
    """An unnormalised transform between two arrays, as the planners return it.

    Attributes:
        input_array: What a call reads by default.
        output_array: What it writes by default.
        kinds: The transform along each axis, as `distfft.plan` names it.
        inverse: Whether it runs their inverse.
    """

    def __init__(
        self,
        arrays: Sequence[Any],
        axes: Shape,
        kinds: Sequence[str],
        inverse: bool,
        threads: int,
        normalization: Any = None,
    ) -> None:
        self.input_array, self.output_array = arrays
        self.kinds, self.inverse, self._axes, self._threads = kinds, inverse, axes, threads
        self._space = self.output_array if inverse else self.input_array
        self._normalization = _normalization(kinds, self._space.shape, axes) if normalization is None else normalization

    def __call__(
        self,
        input_array: Any = None,
        output_array: Any = None,
        implicit: bool = True,
        normalize: bool = False,
        **_: Any,
    ) -> Any:
        """Transforms, and returns the output.

        Args:
            input_array: Another array to read.
            output_array: Another array to write.
            implicit: False copies those through the planned arrays.
            normalize: Whether to multiply by `get_normalization()`.
        """
        transform = self._plan.inverse if self.inverse else self._plan.forward
        source = self.input_array if input_array is None else input_array
        target = self.output_array if output_array is None else output_array
        scale = self.get_normalization() if normalize else 1.0
        if implicit:
            return transform(source, target, scale=scale)
        self.input_array[...] = source
        target[...] = transform(self.input_array, self.output_array, scale=scale)
        return target

    def update_arrays(self, input_array: Any, output_array: Any) -> None:
        """Makes later calls read and write these by default."""
        self.input_array, self.output_array = input_array, output_array

    def destroy(self) -> None:
        """Frees the plan's memory."""
        vars(self).pop("_plan", None)

    def get_normalization(self) -> float:
        """Returns the factor that makes a round trip the identity."""
        return self._normalization

    @cached_property
    def _plan(self) -> distfft.Plan:
        options: dict[str, Any] = {"axes": self._axes, "kinds": self.kinds, "threads": self._threads}
        return distfft.plan(self._space.shape, self._space.dtype, comm=MPI.COMM_SELF, norm="none", **options)


def period(kind: str, length: int) -> int:
    """Returns what an unnormalised round trip along one axis multiplies by."""
    return length if kind == "fft" else 2 * (length + {"dct1": -1, "dst1": 1}.get(kind, 0))


def _normalization(kinds: Sequence[str], shape: Shape, axes: Sequence[int]) -> float:
    return 1 / math.prod(period(kind, shape[axis]) for kind, axis in zip(kinds, axes, strict=True))


def get_normalization(kind: Any, shape: Shape, axes: Sequence[int]) -> float:
    """Returns the factor that makes a round trip the identity, for FFTW's `kind` on all `axes` of `shape`, or each."""
    return _normalization([_KINDS.get(each, "fft") for each in np.broadcast_to(kind, len(axes))], shape, axes)


def get_planned_FFT(
    input_array: Any,
    output_array: Any,
    axes: Any = (-1,),
    kind: Any = FFTW_FORWARD,
    threads: int = 1,
    flags: Any = (),
    normalization: float = 1.0,
) -> FFT:
    """Plans a transform by FFTW's number for it. The other arguments are as for the planners.

    Args:
        kind: `FFTW_FORWARD`, `FFTW_BACKWARD`, `R2C` or `C2R`, or a cosine or sine kind for each axis.
        normalization: What a call with `normalize=True` multiplies by.
    """
    numbers = tuple(axis_number(axis, input_array.ndim) for axis in axes)
    given = np.broadcast_to(kind, len(axes))
    is_fourier = "c" in (input_array.dtype.kind, output_array.dtype.kind)
    if not set(given) <= ({C2C_FORWARD, C2C_BACKWARD, R2C, C2R} if is_fourier else _KINDS.keys()):
        raise DistFFTError(f"distfft has no kind {kind} from {input_array.dtype} to {output_array.dtype}")
    kinds = [_KINDS.get(each, "fft") for each in given]
    backward = given[0] in (C2C_BACKWARD, C2R)
    return FFT((input_array, output_array), numbers, kinds, backward, threads, normalization)


def _do_nothing(*arguments: Any, **options: Any) -> None:
    """Does nothing. distfft's planning measures nothing, and it keeps its compiled kernels on the disk by itself."""


export_wisdom = import_wisdom = forget_wisdom = set_timelimit = cleanup = _do_nothing


def aligned(shape: Any, n: int = 64, dtype: Any = float, fill: Any = None) -> NDArray[Any]:
    """Returns a new array of that `shape` and `dtype` at a multiple of `n` bytes, filled with `fill` if given."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.empty(size + n, np.uint8)
    array = memory[-memory.ctypes.data % n :][:size].view(dtype).reshape(shape)
    if fill is not None:
        array.fill(fill)
    return array


def aligned_like(z: Any, fill: Any = None) -> NDArray[Any]:
    """Returns a new aligned array with the shape and type of `z`, filled with `fill` if given."""
    return aligned(z.shape, dtype=z.dtype, fill=fill)


def get_alignment(array: Any) -> int:
    """Returns the largest power of two, up to 32, that divides the address of `array`."""
    return math.gcd(array.ctypes.data, 32)


def get_fftw_lib(dtype: Any) -> Any:
    """Returns the library that transforms `dtype`, or None for long double."""
    return fftlib.get(np.dtype(dtype).char.upper())


def _planner(family: str, *, inverse: bool = False) -> Callable[..., FFT]:
    """Returns the planner for "fft", "rfft", "dct" or "dst"."""

    def planner(
        input_array: Any,
        s: Any = None,
        axes: Any = (-1,),
        type: int = 2,
        threads: int = 1,
        flags: Any = (),
        output_array: Any = None,
    ) -> FFT:
        """Plans an unnormalised transform on this process.

        Args:
            input_array: The array to read.
            s: For an inverse real transform, the lengths of its result along `axes`.
            axes: The axes to transform.
            type: From 1 to 4, for a cosine or sine transform.
            threads: How many share the work.
            flags: FFTW's flags, which change nothing.
            output_array: The array to write; a new one by default.
        """
        shape, dtype = list(input_array.shape), input_array.dtype
        numbers = tuple(axis_number(axis, len(shape)) for axis in axes)
        takes_complex = family == "fft" or (family == "rfft" and inverse)
        if (dtype.kind == "c") != takes_complex:
            raise DistFFTError(f"{'i' * inverse}{family}n does not take arrays of dtype {dtype}")
        if family == "rfft" and inverse:
            shape[numbers[-1]] = 2 * shape[numbers[-1]] - 2 if s is None else s[-1]
            dtype = np.finfo(dtype).dtype
        elif family == "rfft":
            shape[numbers[-1]] = shape[numbers[-1]] // 2 + 1
            dtype = np.promote_types(dtype, np.complex64)
        output = aligned(shape, dtype=dtype) if output_array is None else output_array
        kinds = ["fft" if "fft" in family else f"{family}{type}"] * len(numbers)
        return FFT((input_array, output), numbers, kinds, inverse, threads)

    def fourier_planner(input_array: Any, s: Any = None, axes: Any = (-1,), *later: Any, **options: Any) -> FFT:
        return planner(input_array, s, axes, 2, *later, **options)  # its arguments go on without `type`

    fourier_planner.__doc__ = planner.__doc__
    return fourier_planner if "fft" in family else planner


fftn, ifftn = _planner("fft"), _planner("fft", inverse=True)
rfftn, irfftn = _planner("rfft"), _planner("rfft", inverse=True)
dctn, idctn = _planner("dct"), _planner("dct", inverse=True)
dstn, idstn = _planner("dst"), _planner("dst", inverse=True)
ihfftn, hfftn = rfftn, irfftn

# The inverse of each planner, and of each cosine and sine kind.
_PAIRS: dict[Any, Any] = {fftn: ifftn, rfftn: irfftn, dctn: idctn, dstn: idstn}
_PAIRS |= {FFTW_REDFT01: FFTW_REDFT10, FFTW_RODFT01: FFTW_RODFT10}
inverse = {kind: kind for kind in _KINDS} | _PAIRS | {back: there for there, back in _PAIRS.items()}
