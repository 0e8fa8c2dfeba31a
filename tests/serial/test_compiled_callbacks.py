"""Traced and compiled functions against the same functions run by NumPy."""

import ctypes
import math

import numpy as np
import pytest
import scipy.special

from distfft import CallbackError, Position
from distfft.backends.cpu.compiling import line_kernel
from distfft.backends.cpu.emit import pack_parameters
from distfft.callbacks.expression import Place
from distfft.callbacks.symbols import UFUNCS
from distfft.callbacks.tracing import trace
from distfft.geometry.box import Box

PLACE = Place(Box((3, 2), (4, 14)), 0, 1, lengths=(5, 14), negative_from=(3, 7))
COLUMNS = np.arange(2, 14)
AT = Position(
    index=(np.full(12, 3), COLUMNS),
    freq=(np.full(12, -2), COLUMNS - 14 * (COLUMNS >= 7)),
    local=(0 * COLUMNS, COLUMNS - 2),
)
REALS = np.array([-2.5, -1, -0.75, -0.5, -1e-9, 0, 1e-9, 0.25, 0.5, 1, 1.5, 7])


def traced(function, data=None, dtype=complex):
    return trace(function, data, PLACE, stored=np.dtype(dtype), computed=np.dtype(dtype))


def check(function, dtype, data=None):
    values = (REALS + 1j * np.roll(REALS, 6) * (REALS != 0) if np.dtype(dtype).kind == "c" else REALS).astype(dtype)
    expression, got, start = traced(function, data, dtype), np.empty_like(values), np.array(PLACE.box.lower)
    parameters = pack_parameters(expression)
    kernel = line_kernel(tuple(expression.nodes)).ctypes
    kernel(values.ctypes.data, got.ctypes.data, len(values), start.ctypes.data, 1, ctypes.addressof(parameters))
    with np.errstate(all="ignore"):
        expected = np.broadcast_to(function(values, AT, data), values.shape).astype(dtype)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(np.isfinite(got), finite)
    np.testing.assert_allclose(got[finite], expected[finite], rtol=8 * np.finfo(dtype).eps)


def ufunc_cases():
    for name in sorted(UFUNCS):
        inputs = {signature.split("->")[0] for signature in getattr(np, name).types}
        for kind in "ldD":
            if kind * getattr(np, name).nin in inputs or (name, kind) == ("ldexp", "d"):
                yield name, kind


@pytest.mark.parametrize(("name", "kind"), list(ufunc_cases()))
def test_ufuncs(name, kind):
    def function(value, at, data):
        first, second = (
            (at.freq[1], at.local[1]) if kind == "l" else (value, at.freq[1] if name == "ldexp" else 0.5 - value)
        )
        return getattr(np, name)(*(first, second)[: getattr(np, name).nin])

    check(function, "d" if kind == "l" else kind)


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (lambda v, at, d: (120 * v) // -0.3, "d"),
        (lambda v, at, d: np.tanh(400 * v.real + 0j), "D"),
        (lambda v, at, d: (0 * v) ** (1 + 2j), "D"),
        (lambda v, at, d: (1 << 10 * at.local[1]) + (at.freq[1] >> 10 * at.local[1]), "d"),
    ],
)
def test_extremes_where_numba_differs_from_numpy(function, dtype):
    check(function, dtype)


def in_place(value, at, data):
    total = value * 1
    total *= 3
    total += at.index[1]
    return total


FUNCTIONS = {
    "wave numbers": lambda v, at, d: v * np.exp(-d["t"] * (at.freq[0] ** 2 + at.freq[1] ** 2)),
    "powers": lambda v, at, d: v**3 + v**2 + abs(v) ** 0.5 + 2.0 ** at.freq[1] + at.local[1] ** 3,
    "division by zero": lambda v, at, d: np.where(at.local[1] == 0, 0, v / at.local[1]),
    "complex division by zero": lambda v, at, d: np.where(v == 0, 1, 1 / v),
    "parts": lambda v, at, d: v.real - 2 * np.imag(v) + np.conj(v) * v.conjugate() + np.angle(v),
    "masks": lambda v, at, d: v * ((at.freq[1] > -3) & ~(at.index[1] % 2 == 0) | (abs(v) > 2)),
    "tables": lambda v, at, d: v * d["w"][at.freq[1]] + d["grid"][at.local] - d["grid"][0][at.local[1] // 2],
    "derived tables": lambda v, at, d: (2 * d["w"][::-1])[d["order"][at.index[1]]] * d["w"].max(),
    "odd tables": lambda v, at, d: v * d["flags"][at.index[1]] + d["swapped"][at.index[1]] + d["half"][at.index[1]],
    "casts": lambda v, at, d: np.sqrt(at.index[1]).astype(int) + at.freq[1].astype(np.float32) / 4,
    "helpers": lambda v, at, d: np.clip(v.real, -1, 1) + np.sinc(v.real) + np.heaviside(v.real, 0.5) + np.ones_like(v),
    "a constant": lambda v, at, d: 3,
    "python on data": lambda v, at, d: v * math.cos(d["t"]) if d["t"] > 0 else v,
    "in place": in_place,
}
DATA = {
    "t": 1e-2,
    "w": np.linspace(1, 2, 14),
    "grid": np.arange(24.0).reshape(1, 24)[:, ::2],
    "order": np.arange(14, dtype=np.uint8)[::-1],
    "flags": np.arange(14) % 3 == 0,
    "swapped": np.arange(14, dtype=">f8"),
    "half": np.arange(14, dtype=np.float16),
}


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
