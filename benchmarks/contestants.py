"""distfft and its peers behind one interface. Each writes into arrays that exist before the clock starts."""

import ctypes
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
from clock import COMM

import distfft

Shape = tuple[int, ...]


@dataclass
class Contestant:
    """`forward` takes `x` to `y`, and `inverse` takes `y` to `back`. All are in the global array's axis order."""

    forward: Callable[[], object]
    inverse: Callable[[], object]
    x: np.ndarray
    y: np.ndarray
    back: np.ndarray
    x_slices: tuple[slice, ...]
    y_slices: tuple[slice, ...]
    # What the results should be, given the plain transform's.
    expected_y: Callable[[np.ndarray], np.ndarray] = lambda y: y
    expected_back: Callable[[np.ndarray], np.ndarray] = lambda x: x
    workspace_bytes: int = 0
    precision: np.dtype | None = None  # where it is not the arrays' own


def distfft_plain(shape: Shape, dtype: np.dtype, **options: Any) -> Contestant:
    fft = distfft.plan(shape, dtype, **options)
    x, y, back = fft.space.empty(), fft.spectrum.empty(), fft.space.empty()
    forward, inverse = partial(fft.forward, x, y), partial(fft.inverse, y, back)
    slices = fft.space.slices, fft.spectrum.slices
    return Contestant(forward, inverse, x, y, back, *slices, workspace_bytes=fft.workspace_bytes)


def distfft_with_callbacks(shape: Shape, dtype: np.dtype) -> Contestant:
    factor, offset = 0.457813941, 0.391504938
    multiply = distfft.Callback(lambda value, at, data: value * data["s"], {"s": factor})
    add = distfft.Callback(lambda value, at, data: value + data["s"], {"s": offset})
    contestant = distfft_plain(shape, dtype)
    contestant.forward = partial(contestant.forward, load=multiply, store=add)
    contestant.inverse = partial(contestant.inverse, load=multiply, store=add)

    def expected_back(x: np.ndarray) -> np.ndarray:
        result = x * factor**2 + offset
        if COMM.rank == 0:  # the constant added to the spectrum comes back as a spike at the origin
            result.flat[0] += factor * offset
        return result

    contestant.expected_y, contestant.expected_back = lambda y: y * factor + offset, expected_back
    return contestant


def mpi4py_fft_slabs(shape: Shape, dtype: np.dtype) -> Contestant:
    """Its fastest mode: slabs, collapsed axes and its own buffers. The spectrum comes out redistributed."""
    from mpi4py_fft import PFFT

    fft = PFFT(COMM, shape, dtype=dtype, grid=(-1,), collapse=True, planner_effort="FFTW_MEASURE")
    return Contestant(
        partial(fft.forward, normalize=False),
        partial(fft.backward, normalize=False),
        fft.forward.input_array,
        fft.forward.output_array,
        fft.backward.output_array,
        fft.local_slice(False),
        fft.local_slice(True),
        expected_back=lambda x: x * math.prod(shape),
    )


@cache
def _fftw(prefix: str) -> ctypes.CDLL:
    name = prefix.replace("fftw", "libfftw3")
    # mpi4py-fft starts FFTW's threads, which would drop the MPI planner if that came first.
    getattr(ctypes.CDLL(f"{name}_threads.so.3"), f"{prefix}_init_threads")()
    library = ctypes.CDLL(f"{name}_mpi.so.3")
    getattr(library, f"{prefix}_mpi_init")()
    return library


def fftw_function(prefix: str, name: str) -> Any:
    function = getattr(_fftw(prefix), f"{prefix}_{name}")
    function.restype = ctypes.c_ssize_t
    return function


def fftw_mpi(shape: Shape, dtype: np.dtype, *, transposed: bool) -> Contestant:
    """Measured plans: out of place in natural order, or in its fastest mode, transposed and in place."""
    prefix = "fftw" if dtype.char in "dD" else "fftwf"
    real, spectral = dtype.kind == "f", np.promote_types(dtype, np.complex64)
    spectrum_shape = (*shape[:-1], shape[-1] // 2 + 1) if real else shape
    transposed_in, transposed_out = (1 << 29, 1 << 30) if transposed else (0, 0)
    comm = ctypes.c_void_p(COMM.handle)

    def call(name: str, *args: Any) -> int:
        return fftw_function(prefix, name)(*args)

    def lengths(values: Shape) -> tuple[int, Any]:
        return len(values), (ctypes.c_ssize_t * len(values))(*values)

    found = [ctypes.c_ssize_t() for _ in range(4)]
    size = call("mpi_local_size_transposed", *lengths(spectrum_shape), comm, *map(ctypes.byref, found))
    rows, first_row, columns, first_column = (value.value for value in found)

    def allocate() -> np.ndarray:
        memory = np.zeros(size * spectral.itemsize + 64, np.uint8)
        return memory[-memory.ctypes.data % 64 :][: size * spectral.itemsize].view(spectral)

    def plan(source: np.ndarray, target: np.ndarray, kind: str, sign: int, flags: int) -> Callable[[], object]:
        pointers = (ctypes.c_void_p(array.ctypes.data) for array in (source, target))
        name, options = (f"mpi_plan_dft_{kind}", [flags]) if real else ("mpi_plan_dft", [sign, flags])
        made = call(name, *lengths(shape), *pointers, comm, *options)
        if not made:
            raise RuntimeError(f"FFTW cannot plan {shape}")
        return partial(call, "execute", ctypes.c_void_p(made))

    def view(memory: np.ndarray, *leading: int) -> np.ndarray:
        local = (*leading, *spectrum_shape[len(leading) :])
        return memory[: math.prod(local)].reshape(local)

    space = allocate()
    spectrum = space if transposed else allocate()
    forward, inverse = plan(space, spectrum, "r2c", -1, transposed_out), plan(spectrum, space, "c2r", 1, transposed_in)
    x = view(space, rows).view(dtype)[..., : shape[-1]]
    x_slices = (slice(first_row, first_row + rows),)
    if transposed:
        y, y_slices = view(spectrum, columns, shape[0]).swapaxes(0, 1), np.s_[:, first_column : first_column + columns]
    else:
        y, y_slices = view(spectrum, rows), x_slices
    return Contestant(forward, inverse, x, y, x, x_slices, y_slices, expected_back=lambda x: x * math.prod(shape))


ENTRANTS: dict[str, Callable[[Shape, np.dtype], Contestant]] = {
    "fftw": partial(fftw_mpi, transposed=False),
    "fftw-transposed": partial(fftw_mpi, transposed=True),
    "mpi4py-fft": mpi4py_fft_slabs,
    "distfft": distfft_plain,
    "any": partial(distfft_plain, spectrum="any"),
    "callbacks": distfft_with_callbacks,
    "mpi": partial(distfft_plain, transport="mpi"),
    "mpi-any": partial(distfft_plain, transport="mpi", spectrum="any"),
    "one-thread": partial(distfft_plain, threads=1),
    "tuned": partial(distfft_plain, spectrum="any", tune=True),
    "scipy": partial(distfft_plain, engine="scipy"),
    "scipy-any": partial(distfft_plain, engine="scipy", spectrum="any"),
}
