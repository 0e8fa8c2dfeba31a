"""Lines by SciPy. The sweep calls back into Python, so it hands over a whole tile at a time."""

import ctypes
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distfft.cpu.engine import LineGroup
from distfft.geometry.dtypes import DType

_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)


class ScipyEngine:
    name = "SciPy"
    works_in_place = True

    def __init__(self, threads: int) -> None:
        # Each call queues for the interpreter's lock, so more threads need fewer calls.
        self.points_per_call = 16384 * min(threads, 16)

    def plan(self, group: LineGroup) -> "ScipyLines":
        return ScipyLines(group)


class ScipyLines:
    handle = 0

    def __init__(self, group: LineGroup) -> None:
        import scipy.fft  # takes a tenth of a second, which users of MKL need not pay

        operation = group.operation
        name = ("i" if operation.inverse else "") + operation.kind.rstrip("1234")
        options = {"norm": "forward" if operation.inverse else "backward", "overwrite_x": True, "workers": 1, "axis": 1}
        if name == "irfft":
            options["n"] = operation.length
        if not operation.is_fourier:
            options |= {"type": int(operation.kind[-1]), "orthogonalize": operation.orthogonal}
        transform = partial(getattr(scipy.fft, name), **options)
        errors: list[BaseException] = []

        def run(handle: int, source: int, target: int) -> int:
            try:
                lines = _lines(source, group, operation.length_in, operation.dtype_in)
                result = transform(lines)
                if source != target or not np.may_share_memory(result, lines):
                    _lines(target, group, operation.length_out, operation.dtype_out)[...] = result
            except BaseException as error:  # ctypes would print it and carry on
                errors.append(error)
                return 1
            return 0

        self._errors = errors
        self._callback = _SIGNATURE(run)
        self.function = ctypes.cast(self._callback, ctypes.c_void_p).value or 0

    def failure(self, status: int) -> BaseException:
        return self._errors.pop()


def _lines(address: int, group: LineGroup, length: int, dtype: DType) -> NDArray[Any]:
    memory = (ctypes.c_char * (group.count * group.pitch)).from_address(address)
    lines = np.ndarray((group.count, length), dtype, memoryview(memory), 0, (group.pitch, dtype.itemsize))
    # SciPy's cosine and sine transforms ignore `orthogonalize` on complex data.
    return lines if group.operation.is_fourier else lines[..., None].view(np.finfo(dtype).dtype)
