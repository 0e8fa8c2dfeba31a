"""The CPU's generated kernels, at each width of vector, against NumPy."""

import ctypes

import numpy as np
import pytest
from drawing import DTYPES, assert_close, draw_values, numpy_forward

from distfft.cpu import generated_engine
from distfft.cpu.engine import LineGroup
from distfft.cpu.generated_engine import GeneratedEngine
from distfft.planner.problem import Operation

# Every prime as a radix, ragged vectors, narrowed vectors, and two to four stages.
POINTS = [16, 18, 22, 25, 26, 34, 49, 57, 63, 64, 100, 143, 256, 323, 375, 1001, 4096, 15625]
MARGIN, COUNT = 3, 2


def operation_of(length, dtype, inverse=False):
    return Operation(1, "fft" if dtype.kind == "c" else "rfft", length, length, dtype, inverse)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("points", POINTS)
def test_lines_are_right_and_nothing_else_is_touched(points, dtype, monkeypatch):
    rng, length = np.random.default_rng([points, dtype.num]), points * (1 if dtype.kind == "c" else 2)
    space = draw_values(rng, (COUNT, length), dtype)
    spectrum = numpy_forward(space, [1])
    for inverse, given, expected in (False, space, spectrum), (True, spectrum, length * space):
        monkeypatch.setattr(generated_engine, "_vector_bytes", rng.choice([16, 32, 64, 64]).item)
        operation = operation_of(length, dtype, inverse)
        pitch = operation.line_bytes + 2 * MARGIN * operation.spectrum_dtype.itemsize
        source, target = (
            np.full((COUNT, pitch // each.itemsize), np.nan, each) for each in (operation.dtype_in, operation.dtype_out)
        )
        source[:, MARGIN : MARGIN + operation.length_in] = given
        before, lines = source.copy(), GeneratedEngine().plan(LineGroup(operation, COUNT, pitch))
        run = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)(lines.function)
        assert run(lines.handle, *(each[:, MARGIN:].ctypes.data for each in (source, target))) == 0
        assert_close(target[:, MARGIN : MARGIN + operation.length_out], expected)
        assert np.count_nonzero(~np.isnan(target)) == expected.size
        np.testing.assert_array_equal(source, before)


@pytest.mark.parametrize(("length", "dtype"), [(15, "D"), (17, "D"), (46, "D"), (2**15, "F"), (30, "d"), (75, "f")])
def test_other_lengths_are_left_to_the_library(length, dtype):
    assert not GeneratedEngine.takes(operation_of(length, np.dtype(dtype)))
