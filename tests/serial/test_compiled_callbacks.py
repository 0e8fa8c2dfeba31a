"""Traced and compiled functions against the same functions run by NumPy."""

import ctypes
import math

import numpy as np
import pytest
import scipy.special
from callback_samples import DATA, EXTREMES, FUNCTIONS, sample_values, ufunc_cases, ufunc_sample

from distfft import CallbackError, Position
from distfft.callbacks.expression import Place
from distfft.callbacks.tracing import trace
from distfft.cpu import ir, jit
from distfft.cpu.expressions import Index, convert, pack_parameters, render, scalar_type
from distfft.geometry.box import Box
from distfft.geometry.dtypes import complex32, converted

PLACE = Place(Box((3, 2), (4, 14)), 0, 1, lengths=(5, 14), negative_from=(3, 7))
COLUMNS = np.arange(2, 14)
AT = Position(
    index=(np.full(12, 3), COLUMNS),
    freq=(np.full(12, -2), COLUMNS - 14 * (COLUMNS >= 7)),
    local=(0 * COLUMNS, COLUMNS - 2),
)


def traced(function, data=None, dtype=complex):
    return trace(function, data, PLACE, stored=np.dtype(dtype), computed=np.dtype(dtype))


def run(expression, values, lanes=8, lower=PLACE.box.lower):
    """Renders the expression in a loop along a row, and applies it. The last vector's spare lanes hold NaN."""
    code = ir.Function([ir.POINTER, ir.POINTER, ir.I64], fuses=True)
    row, parameters, count = code.parameters
    parts, size = 1 + (values.dtype.kind == "c"), values.itemsize
    with code.count(0, count, lanes) as at:
        vector = (row + at * size).load(scalar_type(values.dtype).times(lanes * parts))
        element = tuple(vector.shuffle(range(part, lanes * parts, parts)) for part in range(parts))
        indices = {0: Index(at.like(lower[0]), 0), 1: Index(at + lower[1], 1)}
        valid = code.intrinsic("smin", count - at, at.like(lanes))
        result = render(code, expression.nodes, lanes, [element], indices, parameters, valid)
        order = [part * lanes + lane for lane in range(lanes) for part in range(parts)]
        (row + at * size).store(result[0].shuffle(order, result[-1]))
    padded = np.concatenate([values, np.full(lanes, np.nan, values.dtype)])
    kernel = jit.load(code, optimize=True).callable(ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int64)
    kernel(padded.ctypes.data, pack_parameters(expression), len(values))
    return padded[: len(values)]


def check(function, dtype, data=None):
    values = sample_values(dtype)
    got = run(traced(function, data, dtype), values)
    with np.errstate(all="ignore"):
        expected = np.broadcast_to(function(values, AT, data), values.shape).astype(dtype)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(np.isfinite(got), finite)
    np.testing.assert_allclose(got[finite], expected[finite], rtol=8 * np.finfo(dtype).eps)


@pytest.mark.parametrize(("name", "kind"), list(ufunc_cases()))
def test_ufuncs(name, kind):
    check(ufunc_sample(name, kind), "d" if kind == "l" else kind)


@pytest.mark.parametrize(("function", "dtype"), EXTREMES)
def test_extremes_where_numba_differs_from_numpy(function, dtype):
    check(function, dtype)


@pytest.mark.parametrize("dtype", ["f", "D", "F"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name, dtype):
    check(FUNCTIONS[name], dtype, DATA)


def test_new_values_share_compiled_code():
    def make(captured):
        return lambda value, at, data: captured * value ** data["p"] + data["w"][at.index[1]]

    variants = [(make(2.0), {"p": 2, "w": np.ones(14)}), (make(1.0), {"p": 3, "w": np.arange(40.0)[::2]})]
    assert traced(*variants[0]).nodes == traced(*variants[1]).nodes
    for function, data in variants:
        check(function, complex, data)


def convert_array(values, wanted, lanes=8):
    code, wanted = ir.Function([ir.POINTER, ir.POINTER, ir.I64]), np.dtype(wanted)
    source, target, count = code.parameters
    parts = values.itemsize * 8 // scalar_type(values.dtype).bits
    with code.count(0, count, lanes) as at:
        vector = (source + at * values.itemsize).load(scalar_type(values.dtype).times(lanes * parts))
        element = tuple(vector.shuffle(range(part, lanes * parts, parts)) for part in range(parts))
        result = convert(element, values.dtype, wanted)
        order = [part * lanes + lane for lane in range(lanes) for part in range(len(result))]
        (target + at * wanted.itemsize).store(result[0].shuffle(order, result[-1]))
    padded = np.resize(values, len(values) + lanes)
    got = np.empty(len(padded), wanted)
    kernel = jit.load(code, optimize=True).callable(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
    kernel(padded.ctypes.data, got.ctypes.data, len(values))
    return got[: len(values)]


@pytest.fixture(params=["this processor", "the plainest of its family"])
def processor(request, monkeypatch):
    if request.param != "this processor":
        plainest = jit.Processor(jit.processor().triple, "generic", "")
        monkeypatch.setattr(jit, "processor", lambda: plainest)


def assert_same_bits(got, expected):
    is_nan = np.isnan(expected)
    assert np.array_equal(np.isnan(got), is_nan)
    assert got[~is_nan].tobytes() == expected[~is_nan].tobytes()


@pytest.mark.parametrize("wide", ["f", "d"])
def test_every_half_is_widened_and_every_tie_rounded_as_by_numpy(processor, wide):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        assert_same_bits(convert_array(halves, wide), halves.astype(wide))
        ties = np.append((halves[1:].astype(wide) + halves[:-1]) / 2, np.array([65520, 1e30, np.inf], wide))
        values = np.concatenate([halves, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
        assert_same_bits(convert_array(values, np.float16), values.astype(np.float16))


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ("?", "f"),
        ("B", "D"),
        ("h", "F"),
        ("l", "d"),
        ("L", "d"),
        ("f", "D"),
        ("F", complex32),
        (complex32, "D"),
        ("e", complex32),
    ],
)
def test_arrays_are_converted(given, wanted):
    values = converted(sample_values("D") if given in ("F", complex32) else np.arange(-6, 6) * 37, np.dtype(given))
    assert convert_array(values, wanted).tobytes() == converted(values, np.dtype(wanted)).tobytes()


CAPTURED = np.ones(14)


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda v, at, d: v if at.index[0] > 1 else 0, "np.where"),
        (lambda v, at, d: max(at.index), "np.maximum"),
        (lambda v, at, d: math.exp(v), "np.exp"),
        (lambda v, at, d: v * CAPTURED[at.index[1]], "data"),
        (lambda v, at, d: v * d["w"], r"whole array of shape \(14,\)"),
        (lambda v, at, d: d["w"] * v, r"whole array of shape \(14,\)"),
        (lambda v, at, d: np.sum(v), "not an elementwise"),
        (lambda v, at, d: scipy.special.erf(v), "erf cannot be compiled"),
        (lambda v, at, d: v * 1j, r"\.real"),
        (lambda v, at, d: None, "returned None"),
        (lambda v, at, d: "text", "numbers"),
        (lambda v: v, r"\(value, at, data\)"),
        (lambda v, at, d: d["missing"], "key 'missing'"),
        (lambda v, at, d: at.index[1] ** -1, "negative integer power"),
        (lambda v, at, d: d["w"][at.index[1] + 1], "index 14 is out of range"),
        (lambda v, at, d: d["w"][at.freq[1] - 14], "index -21 is out of range"),
        (lambda v, at, d: d["w"][at.index[1] / 2], "integers"),
        (lambda v, at, d: d["w"][v.astype(int)], "depend on the element's value"),
        (lambda v, at, d: d["w"][at.local], r"takes 1 indices in one \[\], not 2"),
        (lambda v, at, d: d["grid"][at.local[0]][at.local[1]], "takes 2 indices"),
    ],
)
def test_refusals_say_what_to_write(function, advice):
    with pytest.raises(CallbackError, match=advice):
        traced(function, DATA, float)


def test_an_index_is_checked_throughout_a_large_brick():
    place = Place(Box((0, 0, 0), (70, 70, 70)), 0, 1, (70, 70, 70), (35, 35, 35))
    types = {"stored": np.dtype(float), "computed": np.dtype(float)}
    assert trace(lambda v, at, d: d["w"][sum(at.index)], {"w": np.ones(208)}, place, **types).tables
    with pytest.raises(CallbackError, match="index 207"):
        trace(lambda v, at, d: d["w"][sum(at.index)], {"w": np.ones(207)}, place, **types)
