"""`PFFT.forward` and `PFFT.backward`, and the arrays that they read and write."""

from typing import Any

import numpy as np

import distfft
from distfft import DistFFTError
from distfft.compat.mpi4py_fft import fftw
from distfft.compat.mpi4py_fft.pencil import Pencil
from distfft.compat.mpi4py_fft.stages import Chain

_DLPACK_CPU = 1


class End:
    """One side of a `PFFT`, with the array that calls use when they are given none. It is made on first use."""

    def __init__(self, pencil: Pencil, dtype: np.dtype[Any], arrays: Any, takes_device_arrays: bool) -> None:
        self.pencil, self.dtype, self._arrays, self._takes_device_arrays = pencil, dtype, arrays, takes_device_arrays
        self.own: Any = None
        self.latest: Any = 0  # the program's array that took the last result instead

    @property
    def array(self) -> Any:
        """The own array, which begins with the latest result."""
        if self.own is None:
            empty = fftw.aligned if self._arrays is np else self._arrays.empty
            self.own = empty(self.pencil.subshape, dtype=self.dtype)
            self.own[...], self.latest = self.latest, 0
        return self.own

    def to_read(self, given: Any) -> Any:
        """Returns the program's array if a stage can use it where it lies, or else the own one with its values."""
        if (array := self._usable(given)) is not None:
            return array
        if given is not None:
            self.array[...] = given
        return self.array

    def to_write(self, given: Any) -> Any:
        """Returns the same for a result. Once the program has seen the own array, it may look there for any."""
        shape = self.pencil.subshape
        if isinstance(given, np.ndarray) and not (given.flags.writeable and given.shape[-len(shape) :] == shape):
            raise DistFFTError(f"output_array must be writable and of shape {shape}, but has shape {given.shape}")
        array = self._usable(given)
        return array if array is not None and (self.own is None or _is_on_gpu(array)) else self.array

    def _usable(self, given: Any) -> Any:
        """Returns the array as a stage takes it, or None if it must be copied."""
        if isinstance(given, self._arrays.ndarray):
            fits = given.shape == self.pencil.subshape and given.dtype == self.dtype
            return self._arrays.asarray(given) if fits else None
        return given if self._takes_device_arrays and _is_on_gpu(given) else None


class Transform:
    """One direction of a `PFFT`.

    Attributes:
        input_pencil: The layout that it reads.
        output_pencil: The layout that it writes.
    """

    def __init__(self, chain: Chain, source: End, target: End, points: int, *, inverse: bool) -> None:
        self._chain, self._source, self._target, self._points, self._inverse = chain, source, target, points, inverse
        self.input_pencil = source.pencil
        self.output_pencil = target.pencil
        self._comm = source.pencil.comm

    @property
    def input_array(self) -> Any:
        """What a call reads by default, which is what the other direction writes."""
        return self._source.array

    @property
    def output_array(self) -> Any:
        """What a call writes by default."""
        return self._target.array

    def __call__(self, input_array: Any = None, output_array: Any = None, normalize: Any = None, **ignored: Any) -> Any:
        """Transforms, and returns the output. Collective.

        Args:
            input_array: What to read in place of `self.input_array`. It is cast and broadcast as in an assignment.
            output_array: What to write in place of `self.output_array`.
            normalize: Whether to divide by the number of points; by default, only going forward.
            **ignored: Options for FFTW.
        """
        try:
            x, out = self._source.to_read(input_array), self._target.to_write(output_array)
        except Exception:
            with distfft.together(self._comm):  # the other ranks hear of it in their plan's first check
                raise
        normalizes = not self._inverse if normalize is None else normalize
        self._chain.run(x, out, 1 / self._points if normalizes else 1.0, inverse=self._inverse)
        if output_array is None:
            return out
        if self._target.own is None:
            self._target.latest = out
        elif out is self._target.own and output_array is not out:
            output_array[...] = out
        return output_array


def _is_on_gpu(given: Any) -> bool:
    return hasattr(given, "__dlpack_device__") and given.__dlpack_device__()[0] != _DLPACK_CPU
