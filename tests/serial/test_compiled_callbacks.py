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
from distfft.cpu.compiling import line_kernel
from distfft.cpu.emit import pack_parameters
from distfft.geometry.box import Box

PLACE = Place(Box((3, 2), (4, 14)), 0, 1, lengths=(5, 14), negative_from=(3, 7))
COLUMNS = np.arange(2, 14)
AT = Position(
    index=(np.full(12, 3), COLUMNS),
    freq=(np.full(12, -2), COLUMNS - 14 * (COLUMNS >= 7)),
    local=(0 * COLUMNS, COLUMNS - 2),
)


def traced(function, data=None, dtype=complex):
    return trace(function, data, PLACE, stored=np.dtype(dtype), computed=np.dtype(dtype))


def check(function, dtype, data=None):
    values = sample_values(dtype)
    expression, got, start = traced(function, data, dtype), np.empty_like(values), np.array(PLACE.box.lower)
    parameters = pack_parameters(expression)
    kernel = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 7)(line_kernel(tuple(expression.nodes), 1))
    kernel(values.ctypes.data, got.ctypes.data, len(values), start.ctypes.data, 1, ctypes.addressof(parameters))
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
