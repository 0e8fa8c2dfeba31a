"""cuFFT's plans, through ctypes."""

import ctypes
import itertools
from collections.abc import Sequence
from ctypes import POINTER, byref, c_int, c_longlong, c_size_t, c_void_p
from functools import cache
from typing import Any

from distfft.errors import DistFFTError
from distfft.gpu.cuda.libraries import shared_library
from distfft.gpu.vendor import OutOfMemoryError, Transform

_LONGS = POINTER(c_longlong)
_CUFFT_SIGNATURES: dict[str, list[Any]] = {
    "Create": [POINTER(c_int)],
    "SetAutoAllocation": [c_int, c_int],
    "MakePlanMany64": [
        c_int,
        c_int,
        _LONGS,
        *[_LONGS, c_longlong, c_longlong] * 2,
        c_int,
        c_longlong,
        POINTER(c_size_t),
    ],
    "SetWorkArea": [c_int, c_void_p],
    "XtExec": [c_int, c_void_p, c_void_p, c_int],
    "Destroy": [c_int],
}
_C2C, _R2C, _C2R, _DOUBLE = 0x29, 0x2A, 0x2C, 0x40
_ALLOC_FAILED = 2


@cache
def cufft() -> "Cufft":
    return Cufft()


class Cufft:
    def __init__(self) -> None:
        library = shared_library("cufft")
        self._functions = {name: getattr(library, f"cufft{name}") for name in _CUFFT_SIGNATURES}
        for name, function in self._functions.items():
            function.argtypes, function.restype = _CUFFT_SIGNATURES[name], c_int

    def call(self, name: str, *arguments: Any) -> None:
        if status := self._functions[name](*arguments):
            if status == _ALLOC_FAILED:
                raise OutOfMemoryError(f"out of device memory in cufft{name}")
            raise DistFFTError(f"cufft{name} returned {status}")

    def plan(self, transform: Transform) -> "CufftPlan":
        return CufftPlan(self, transform)


class CufftPlan:
    """One batch of transforms, in the default stream."""

    def __init__(self, library: Cufft, transform: Transform) -> None:
        self._call = library.call
        self._plan = c_int()
        self._work: int | None = None
        self._direction = 1 if transform.inverse else -1
        kind = ((_C2R if transform.inverse else _R2C) if transform.real else _C2C) | _DOUBLE * transform.double
        layouts = [
            argument
            for distance, *strides in (transform.source_strides, transform.target_strides)
            for argument in (_embedding(transform.lengths[0], strides), strides[-1], distance)
        ]
        self._call("Create", byref(self._plan))
        try:
            self._call("SetAutoAllocation", self._plan, 0)
            size = len(transform.lengths), _longs(transform.lengths)
            self._call("MakePlanMany64", self._plan, *size, *layouts, kind, transform.batch, byref(work := c_size_t()))
        except DistFFTError:
            self.destroy()
            raise
        self.work_bytes = work.value

    def run(self, source: int, target: int, work: int) -> None:
        if self.work_bytes and work != self._work:
            self._work = None  # in case of an interruption
            self._call("SetWorkArea", self._plan, work)
            self._work = work
        self._call("XtExec", self._plan, source, target, self._direction)

    def destroy(self) -> None:
        self._call("Destroy", self._plan)


def _embedding(slowest_length: int, strides: Sequence[int]) -> "ctypes.Array[c_longlong]":
    """cuFFT takes strides as the shape of an enclosing array."""
    return _longs([slowest_length, *(slow // fast for slow, fast in itertools.pairwise(strides))])


def _longs(values: Sequence[int]) -> "ctypes.Array[c_longlong]":
    return (c_longlong * len(values))(*values)
