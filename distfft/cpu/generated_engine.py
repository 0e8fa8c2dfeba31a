"""Lines by Stockham's method, in vector code that is generated for each length.

A filter's fused pass needs it: with a library, that pass spends two thirds of its time in the butterflies.
"""

import ctypes
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distfft.codegen.butterflies import prime_factors
from distfft.cpu.compiling import processor
from distfft.cpu.engine import LineGroup
from distfft.geometry.strides import padded, round_up
from distfft.planner.problem import Operation
from distfft.runtime.memory import aligned_bytes

LEAST_POINTS, MOST_POINTS, LARGEST_PRIME = 16, 2**14, 19


class GeneratedEngine:
    name = "generated kernels"
    points_per_call = 1
    works_in_place = False

    @staticmethod
    def takes(operation: Operation) -> bool:
        points, odd = divmod(operation.length, 2 if operation.is_real else 1)
        fits = operation.is_fourier and not odd and LEAST_POINTS <= points <= MOST_POINTS
        return fits and len(prime_factors(points, LARGEST_PRIME) or ()) > 1

    def plan(self, group: LineGroup) -> "GeneratedLines":
        return GeneratedLines(group)


class _Code(NamedTuple):
    address: int
    twiddles: NDArray[np.uint8]
    owner: Any  # of the machine code


class GeneratedLines:
    def __init__(self, group: LineGroup) -> None:
        operation = group.operation
        self._code = _compiled(operation.kind, operation.length, operation.dtype, operation.inverse, _vector_bytes())
        row = padded(round_up(operation.line_bytes + operation.spectrum_dtype.itemsize))
        self._rows = aligned_bytes(2 * row)
        first = self._rows.ctypes.data
        self._job = (ctypes.c_int64 * 5)(group.count, group.pitch, self._code.twiddles.ctypes.data, first, first + row)
        self.function, self.handle = self._code.address, ctypes.addressof(self._job)

    def failure(self, status: int) -> BaseException:
        return AssertionError("a generated kernel has no way to fail")


def has_wide_vectors() -> bool:
    """Without them, a library is as fast."""
    return _vector_bytes() >= 32


@cache
def _vector_bytes() -> int:
    features = processor()[1].split(",")
    return 64 if "+avx512f" in features else 32 if "+avx" in features else 16


@lru_cache(maxsize=64)
def _compiled(kind: str, length: int, dtype: Any, inverse: bool, vector_bytes: int) -> _Code:
    from llvmlite import binding

    from distfft.cpu.stockham import line_function

    text, table = line_function(Operation(0, kind, length, length, dtype, inverse), vector_bytes)
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    cpu, features = processor()
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(cpu, features, jit=True)
    owner = binding.create_mcjit_compiler(binding.parse_assembly(text), machine)
    owner.finalize_object()
    twiddles = aligned_bytes(table.nbytes)
    twiddles[...] = table.view(np.uint8)
    return _Code(owner.get_function_address("lines"), twiddles, owner)
