"""Lines by MKL's DFTI interface, which the sweep calls without passing through Python."""

import ctypes
import os
import sys
import weakref
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_long, c_void_p
from functools import cache
from importlib import metadata
from pathlib import Path

from distfft.cpu.engine import LineGroup
from distfft.errors import DistFFTError

# From mkl_dfti.h and mkl_service.h.
THREADING_SEQUENTIAL = 1
CONJUGATE_EVEN_STORAGE, NUMBER_OF_TRANSFORMS, PLACEMENT, THREAD_LIMIT = 10, 7, 11, 27
INPUT_DISTANCE, OUTPUT_DISTANCE = 14, 15
COMPLEX, REAL, COMPLEX_COMPLEX, NOT_INPLACE = 32, 33, 39, 44


@cache
def find_mkl() -> ctypes.CDLL | None:
    for path in _candidates():
        if library := _load(path):
            library.DftiErrorMessage.restype = c_char_p
            # MKL ends the process if it cannot find its OpenMP runtime, which distfft has no use for.
            if not (_load(path.with_name("libiomp5.so")) or _load(Path("libiomp5.so"))):
                library.MKL_Set_Threading_Layer(THREADING_SEQUENTIAL)
            return library
    return None


def _load(path: Path) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(str(path))
    except OSError:
        return None


def _candidates() -> Iterator[Path]:
    folders = [Path(sys.prefix, "lib")]
    # pip puts the libraries in <prefix>/lib, three levels above site-packages, wherever it installs.
    folders += [Path(str(wheel.locate_file("../.."))) for wheel in metadata.distributions(name="mkl")]
    if root := os.environ.get("MKLROOT"):
        folders += [Path(root, "lib"), Path(root, "lib", "intel64")]
    for folder in folders:
        yield from sorted(folder.glob("libmkl_rt.so*"), reverse=True)
    yield Path("libmkl_rt.so")


class MklEngine:
    name = "MKL"
    points_per_call = 48
    works_in_place = False

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library

    def plan(self, group: LineGroup) -> "MklLines":
        return MklLines(self._library, group)


class MklLines:
    def __init__(self, library: ctypes.CDLL, group: LineGroup) -> None:
        self._library = library
        operation, descriptor = group.operation, c_void_p()
        real = operation.is_real
        double = operation.dtype_in.char in "dD"
        create = library.DftiCreateDescriptor_d_1d if double else library.DftiCreateDescriptor_s_1d
        self._check(create(byref(descriptor), REAL if real else COMPLEX, c_long(operation.length)))
        weakref.finalize(self, library.DftiFreeDescriptor, byref(descriptor)).atexit = False
        # Threads are limited per descriptor, which leaves the program's other uses of MKL alone.
        settings = {PLACEMENT: NOT_INPLACE, THREAD_LIMIT: 1}
        if real:
            settings[CONJUGATE_EVEN_STORAGE] = COMPLEX_COMPLEX
        if group.count > 1:
            settings[NUMBER_OF_TRANSFORMS] = group.count
            settings[INPUT_DISTANCE] = group.pitch // operation.dtype_in.itemsize
            settings[OUTPUT_DISTANCE] = group.pitch // operation.dtype_out.itemsize
        for key, value in settings.items():
            self._check(library.DftiSetValue(descriptor, key, c_long(value)))
        self._check(library.DftiCommitDescriptor(descriptor))
        compute = library.DftiComputeBackward if operation.inverse else library.DftiComputeForward
        self.function = ctypes.cast(compute, c_void_p).value or 0
        self.handle = descriptor.value or 0

    def failure(self, status: int) -> BaseException:
        return DistFFTError(f"MKL failed: {self._library.DftiErrorMessage(c_long(status)).decode()}")

    def _check(self, status: int) -> None:
        if status:
            raise self.failure(status)
