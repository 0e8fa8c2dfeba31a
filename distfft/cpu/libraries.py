"""The engines that call a library on dense lines: SciPy, and MKL's DFTI interface."""

import ctypes
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from ctypes import byref, c_char_p, c_long, c_void_p
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distfft.errors import DistFFTError
from distfft.planner.problem import Operation

# Transforms each row of one array into that of another. It may spoil its input.
LineTransform = Callable[[NDArray[Any], NDArray[Any]], None]

# From mkl_dfti.h and mkl_service.h.
THREADING_SEQUENTIAL = 1
CONJUGATE_EVEN_STORAGE, NUMBER_OF_TRANSFORMS, PLACEMENT, THREAD_LIMIT = 10, 7, 11, 27
INPUT_DISTANCE, OUTPUT_DISTANCE = 14, 15
COMPLEX, REAL, COMPLEX_COMPLEX, NOT_INPLACE = 32, 33, 39, 44


def line_transform(engine: str, operation: Operation, lines: int, threads: int) -> LineTransform:
    """MKL's DFTI has no cosine or sine transforms, so SciPy does those for both engines."""
    whole = operation.untruncated
    by_mkl = engine == "mkl" and operation.is_fourier
    transform = _MklLines(whole, lines, threads) if by_mkl else _scipy_lines(whole, threads)
    if operation.truncates:
        transform = partial(_truncated, operation, transform)
    return partial(_padded, operation, transform) if operation.padding else transform


def _padded(operation: Operation, transform: LineTransform, source: NDArray[Any], target: NDArray[Any]) -> None:
    full = np.zeros((len(source), operation.length), operation.dtype)
    if operation.inverse:
        transform(source, full)
        target[...] = full[:, : operation.space_length]
    else:
        full[:, : operation.space_length] = source
        transform(full, target)


def _truncated(operation: Operation, transform: LineTransform, source: NDArray[Any], target: NDArray[Any]) -> None:
    full = np.empty((len(source), operation.untruncated.spectrum_length), operation.spectrum_dtype)
    given, wanted = (source, full) if operation.inverse else (full, target)
    if not operation.inverse:
        transform(source, full)
    head, tail = operation.kept
    end = wanted.shape[1] - tail
    wanted[:, :head], wanted[:, head:end], wanted[:, end:] = given[:, :head], 0, given[:, given.shape[1] - tail :]
    if operation.inverse:
        transform(full, target)


def _scipy_lines(operation: Operation, threads: int) -> LineTransform:
    import scipy.fft  # late, since it takes a tenth of a second

    name = ("i" if operation.inverse else "") + operation.kind.rstrip("1234")
    options = {
        "norm": "forward" if operation.inverse else "backward",
        "overwrite_x": True,
        "workers": threads,
        "axis": 1,
    }
    if name == "irfft":
        options["n"] = operation.length
    if not operation.is_fourier:
        options |= {"type": int(operation.kind[-1]), "orthogonalize": operation.orthogonal}

    def transform(source: NDArray[Any], target: NDArray[Any]) -> None:
        if not operation.is_fourier:  # these ignore `orthogonalize` on complex data
            source, target = (each[..., None].view(np.finfo(each.dtype).dtype) for each in (source, target))
        target[...] = getattr(scipy.fft, name)(source, **options)

    return transform


class _MklLines:
    def __init__(self, operation: Operation, lines: int, threads: int) -> None:
        self._library, self._operation, self._descriptor = library, _, descriptor = mkl(), operation, c_void_p()
        double = operation.dtype.char in "dD"
        create = library.DftiCreateDescriptor_d_1d if double else library.DftiCreateDescriptor_s_1d
        self._check(create(byref(descriptor), REAL if operation.is_real else COMPLEX, c_long(operation.length)))
        weakref.finalize(self, library.DftiFreeDescriptor, byref(descriptor)).atexit = False
        # Threads are limited per descriptor, which leaves the program's other uses of MKL alone.
        settings = {PLACEMENT: NOT_INPLACE, THREAD_LIMIT: threads, NUMBER_OF_TRANSFORMS: lines}
        settings |= {INPUT_DISTANCE: operation.length_in, OUTPUT_DISTANCE: operation.length_out}
        if operation.is_real:
            settings[CONJUGATE_EVEN_STORAGE] = COMPLEX_COMPLEX
        for key, value in settings.items():
            self._check(library.DftiSetValue(descriptor, key, c_long(value)))
        self._check(library.DftiCommitDescriptor(descriptor))

    def __call__(self, source: NDArray[Any], target: NDArray[Any]) -> None:
        operation = self._operation
        if operation.is_real and operation.inverse:  # NumPy ignores these, and MKL may not
            source.imag[:, [0, -1 * (operation.length % 2 == 0)]] = 0
        compute = self._library.DftiComputeBackward if operation.inverse else self._library.DftiComputeForward
        self._check(compute(self._descriptor, c_void_p(source.ctypes.data), c_void_p(target.ctypes.data)))

    def _check(self, status: int) -> None:
        if status:
            raise DistFFTError(f"MKL failed: {self._library.DftiErrorMessage(c_long(status)).decode()}")


@cache
def mkl() -> ctypes.CDLL:
    for path in _places_of_mkl():
        if library := _load(path):
            library.DftiErrorMessage.restype = c_char_p
            # MKL ends the process if it cannot find its OpenMP runtime.
            if not (_load(path.with_name("libiomp5.so")) or _load(Path("libiomp5.so"))):
                library.MKL_Set_Threading_Layer(THREADING_SEQUENTIAL)
            return library
    raise DistFFTError("MKL was asked for but not found; install distfft's mkl extra, or set MKLROOT")


def _load(path: Path) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(str(path))
    except OSError:
        return None


def _places_of_mkl() -> Iterator[Path]:
    folders = [Path(sys.prefix, "lib")]
    # pip puts the libraries in <prefix>/lib, three levels above site-packages, wherever it installs.
    folders += [Path(str(wheel.locate_file("../.."))) for wheel in metadata.distributions(name="mkl")]
    if root := os.environ.get("MKLROOT"):
        folders += [Path(root, "lib"), Path(root, "lib", "intel64")]
    for folder in folders:
        yield from sorted(folder.glob("libmkl_rt.so*"), reverse=True)
    yield Path("libmkl_rt.so")
