"""fluidfft's plug-ins. This is what they share; fluidfft wants a module for each, with a class named `FFTclass`."""

import math
import time
from typing import Any, ClassVar

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

import distfft
from distfft import DistFFTError, Grid

Shape = tuple[int, ...]
Array = NDArray[Any]


class FluidFFT:
    """A transform between space, "X", and the spectrum, "K". `fft` divides by the number of points.

    On several ranks both are slabs along their first axis, and the spectrum has its first two axes swapped, as in
    FFTW's transposed output. Then everything that transforms, sums, gathers or scatters is collective.

    Args:
        *shape: The global shape in space, slowest axis first.
    """

    is_distributed: ClassVar[bool] = False
    _numpy_api = np

    def __init__(self, *shape: int) -> None:
        self.comm = distfft.world() if self.is_distributed else MPI.COMM_SELF
        self.rank, self.nb_proc = self.comm.rank, self.comm.size
        whole = (1,) * (len(shape) - 2)
        self._order = (*((1, 0) if self.nb_proc > 1 else (0, 1)), *range(2, len(shape)))
        self._plan = distfft.plan(
            shape, np.float64, comm=self.comm, norm="forward", space=Grid(-1, 1, *whole), spectrum=Grid(1, -1, *whole)
        )
        self._space, self._spectrum = self._plan.space, self._plan.spectrum
        self.shapeX, self.shapeK = self._space.local_shape, self._in_order(self._spectrum.local_shape)

    def fft(self, fieldX: Array) -> Array:
        """Returns the spectrum of `fieldX`."""
        self.fft_as_arg(fieldX, fieldK := self.create_arrayK())
        return fieldK

    def ifft(self, fieldK: Array) -> Array:
        """Returns the field whose spectrum is `fieldK`."""
        self.ifft_as_arg(fieldK, fieldX := self.create_arrayX())
        return fieldX

    def fft_as_arg(self, fieldX: Array, fieldK: Array) -> None:
        """Writes the spectrum of `fieldX` into `fieldK`."""
        self._plan.forward(fieldX, self._swapped(fieldK))

    def ifft_as_arg(self, fieldK: Array, fieldX: Array) -> None:
        """Writes the field whose spectrum is `fieldK` into `fieldX`, and leaves `fieldK` as it is."""
        self._plan.inverse(self._swapped(fieldK), fieldX)

    ifft_as_arg_destroy = ifft_as_arg

    def project_fft_on_realX(self, fieldK: Array) -> Array:
        """Returns the nearest spectrum to `fieldK` that belongs to a real field."""
        return self.fft(self.ifft(fieldK))

    def sum_wavenumbers(self, fieldK: Array) -> Any:
        """Returns the sum of `fieldK` over all wave numbers, those that a real transform omits included."""
        return self._spectrum.sum(self._swapped(fieldK) * self._spectrum.weights())

    def compute_energy_from_X(self, fieldX: Array) -> float:
        """Returns half the mean square of `fieldX`."""
        return self._space.sum(abs(fieldX) ** 2).real / (2 * math.prod(self._space.shape))

    def compute_energy_from_K(self, fieldK: Array) -> float:
        """Returns the same from its spectrum, `fieldK`."""
        return self.sum_wavenumbers(abs(fieldK) ** 2) / 2

    def create_arrayX(self, value: Any = None, shape: Shape | None = None) -> Array:
        """Returns a new real array, filled with `value` if given, of this rank's shape unless `shape` is given."""
        return _new_array(self.shapeX if shape is None else shape, np.float64, value)

    def create_arrayK(self, value: Any = None, shape: Shape | None = None) -> Array:
        """Returns the same for the spectrum."""
        return _new_array(self.shapeK if shape is None else shape, np.complex128, value)

    def gather_Xspace(self, ff_loc: Array, root: int | None = None) -> Any:
        """Returns the whole of the field `ff_loc` on rank `root` and None elsewhere, or by default on all ranks."""
        whole = self._space.gather(ff_loc)
        if root == 0:
            return whole
        whole = self.comm.bcast(whole)
        return whole if root in (None, self.rank) else None

    def scatter_Xspace(self, ff_seq: Any, root: int | None = None) -> Array:
        """Returns this rank's part of the whole field `ff_seq`, which only rank `root` needs; 0 by default."""
        return np.ascontiguousarray(self._space.scatter(self.comm.bcast(ff_seq, root) if root else ff_seq))

    def get_shapeX_loc(self) -> Shape:
        """Returns this rank's shape in space."""
        return self.shapeX

    def get_shapeK_loc(self) -> Shape:
        """Returns this rank's shape in the spectrum."""
        return self.shapeK

    def get_shapeX_seq(self) -> Shape:
        """Returns the global shape in space."""
        return self._space.shape

    def get_shapeK_seq(self) -> Shape:
        """Returns the global shape in the spectrum."""
        return self._in_order(self._spectrum.shape)

    def get_local_size_X(self) -> int:
        """Returns this rank's number of points."""
        return math.prod(self.shapeX)

    def get_local_size_K(self) -> int:
        """Returns this rank's number of modes."""
        return math.prod(self.shapeK)

    def get_seq_indices_first_X(self) -> Shape:
        """Returns the global index of this rank's first point."""
        return tuple(part.start for part in self._space.slices)

    def get_seq_indices_first_K(self) -> Shape:
        """Returns the global index of this rank's first mode."""
        return self._in_order([part.start for part in self._spectrum.slices])

    def get_x_adim_loc(self) -> tuple[Array, ...]:
        """Returns this rank's global indices along each axis of space."""
        return tuple(index.ravel() for index in self._space.indices())

    def get_k_adim_loc(self) -> tuple[Array, ...]:
        """Returns this rank's integer wave numbers along each axis of the spectrum. A Nyquist mode's is positive."""
        axes = zip(self._spectrum.frequencies(), self._space.shape, strict=True)
        return self._in_order([np.where(2 * k == -length, -k, k).ravel() for k, length in axes])

    def get_dimX_K(self) -> Shape:
        """Returns the axis of space that each axis of the spectrum stands for."""
        return self._order

    def get_is_transposed(self) -> bool:
        """Returns whether the spectrum's first two axes are swapped."""
        return self._order[0] == 1

    def get_short_name(self) -> str:
        """Returns the name for a benchmark's files."""
        return type(self).__name__.lower()

    def run_tests(self) -> int:
        """Checks a round trip and Parseval's theorem. Returns 1, as fluidfft's own classes do."""
        field = np.random.default_rng(self.rank).random(self.shapeX)
        spectrum = self.fft(field)
        error = self._space.max(abs(self.ifft(spectrum) - field))
        keeps_energy = math.isclose(self.compute_energy_from_K(spectrum), self.compute_energy_from_X(field))
        if not (error < 1e-12 and keeps_energy):
            raise DistFFTError(f"the transform of shape {self._space.shape} does not keep a field or its energy")
        return 1

    def run_benchs(self, nb_time_execute: int = 10) -> tuple[float, float]:
        """Returns the mean seconds of `fft_as_arg` and of `ifft_as_arg`, over `nb_time_execute` calls."""
        field, spectrum = self.create_arrayX(0), self.create_arrayK(0)

        def seconds(transform: Any, *arrays: Array) -> float:
            transform(*arrays)  # the first call compiles
            start = time.perf_counter()
            for _ in range(nb_time_execute):
                transform(*arrays)
            return (time.perf_counter() - start) / nb_time_execute

        return seconds(self.fft_as_arg, field, spectrum), seconds(self.ifft_as_arg, spectrum, field)

    def _in_order(self, entries: Any) -> tuple[Any, ...]:
        return tuple(entries[axis] for axis in self._order)

    def _swapped(self, fieldK: Any) -> Any:
        """Views a spectrum in the plan's order of axes. Anything else passes, for the plan to refuse on all ranks."""
        is_spectrum = isinstance(fieldK, np.ndarray) and fieldK.ndim == len(self._order)
        return fieldK.transpose(self._order) if is_spectrum else fieldK


def _new_array(shape: Shape, dtype: Any, value: Any) -> Array:
    return np.empty(shape, dtype) if value is None else np.full(shape, value, dtype)
