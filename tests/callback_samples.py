"""Callbacks that every compiler must agree with NumPy on, for a row of 12 elements."""

import ctypes
import math

import numpy as np

from distfft.callbacks.symbols import UFUNCS
from distfft.cpu import ir, jit
from distfft.cpu.elements import scalar_type
from distfft.cpu.expressions import Index, pack_parameters, render

REALS = np.array([-2.5, -1, -0.75, -0.5, -1e-9, 0, 1e-9, 0.25, 0.5, 1, 1.5, 7])
EXTREMES = [
    (lambda v, at, d: (120 * v) // -0.3, "d"),
    (lambda v, at, d: np.tanh(400 * v.real + 0j), "D"),
    (lambda v, at, d: (0 * v) ** (1 + 2j), "D"),
    (lambda v, at, d: (1 << 10 * at.local[1]) + (at.freq[1] >> 10 * at.local[1]), "d"),
]


def run_along_row(expression, values, lower=(0, 0), lanes=8, step=1):
    """Applies an expression along a row, in the CPU's vector code. The last vector's spare lanes hold NaN."""
    code = ir.Function([ir.POINTER, ir.POINTER, ir.I64], fuses=True)
    row, parameters, count = code.parameters
    parts, size = 1 + (values.dtype.kind == "c"), values.itemsize
    with code.count(0, count, lanes) as at:
        vector = (row + at * size).load(scalar_type(values.dtype).times(lanes * parts))
        element = tuple(vector.shuffle(range(part, lanes * parts, parts)) for part in range(parts))
        indices = {0: Index(at.like(lower[0]), 0), 1: Index(at * step + lower[1], step)}
        valid = code.intrinsic("smin", count - at, at.like(lanes))
        (result,) = render(code, expression.nodes, lanes, [element], indices, parameters, valid, valid, {})
        order = [part * lanes + lane for lane in range(lanes) for part in range(parts)]
        (row + at * size).store(result[0].shuffle(order, result[-1]))
    padded = np.concatenate([values, np.full(lanes, np.nan, values.dtype)])
    kernel = jit.load(code, optimize=True).callable(ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int64)
    kernel(padded.ctypes.data, pack_parameters(expression), len(values))
    return padded[: len(values)]


def sample_values(dtype):
    return (REALS + 1j * np.roll(REALS, 6) * (REALS != 0) if np.dtype(dtype).kind == "c" else REALS).astype(dtype)


def ufunc_cases():
    for name in sorted(UFUNCS):
        inputs = {signature.split("->")[0] for signature in getattr(np, name).types}
        for kind in "ldD":
            if kind * getattr(np, name).nin in inputs or (name, kind) == ("ldexp", "d"):
                yield name, kind


def ufunc_sample(name, kind):
    def function(value, at, data):
        first, second = (
            (at.freq[1], at.local[1]) if kind == "l" else (value, at.freq[1] if name == "ldexp" else 0.5 - value)
        )
        return getattr(np, name)(*(first, second)[: getattr(np, name).nin])

    return function


def in_place(value, at, data):
    total = value * 1
    total *= 3
    total += at.index[1]
    return total


def changed_table(value, at, data):
    table = data["w"] * 2
    before = table[at.index[1]]
    table += 1
    return before * table[at.index[1]]


def vectors(value, at, data):
    k = at.freq[1], at.local[1]
    sizes = np.sum([each * each for each in k], axis=0) + np.linalg.norm(k, axis=0) * np.dot(abs(value), 2)
    return sizes + np.dot([0.5, 2], k) ** 2 + data["w"][:2] @ np.sqrt(np.array(k) ** 2 * value.real**2)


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
    "options": lambda v, at, d: np.clip(v.real, min=0) + np.clip(v.real, max=-1) + np.angle(v, deg=True),
    "changed table": changed_table,
    "polynomials": lambda v, at, d: np.polyval([2, 0, 3], v.real),
    "vectors": vectors,
    "halves": lambda v, at, d: (v.real / 3).astype(np.float16) * d["half"][at.index[1]] * 0.1,
    "integer powers": lambda v, at, d: (-1) ** at.index[1] * 2 ** abs(at.freq[1]) + (-1.0) ** at.freq[1],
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
