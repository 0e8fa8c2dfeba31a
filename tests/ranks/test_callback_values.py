"""Every operation that a callback may use, against NumPy, on special values of every type."""

import itertools
import operator
import re
from functools import reduce

import numpy as np
import pytest

import distfft
from distfft.callbacks.symbols import UFUNCS

pytestmark = pytest.mark.mpi
TYPES = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"]
# NumPy and the back ends may each round these differently. All other operations give the same bits.
ROUNDED = {"power", "float_power", "cbrt", "hypot", "angle", "sinc"}
ROUNDED |= {name for name in UFUNCS if re.fullmatch(r"(exp|log(?!ical)|arc|sin|cos|tan).*", name)}
COMPLEX_ROUNDED = {"multiply", "square", "divide", "reciprocal", "absolute", "sign", "sqrt"}


@pytest.fixture(autouse=True)
def _one_rank(comm):
    if comm.size > 1:
        pytest.skip("concerns one device")


def special_values(dtype, few=False):
    """`few` is for pairs of complex numbers."""
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        limits, bits = np.iinfo(dtype), 8 * dtype.itemsize
        sizes = [0, 1, 2, 3, 7, 12, bits - 1, bits, 100, limits.max // 3, limits.max - 1, limits.max, limits.max + 1]
        return np.array(sorted({n for size in sizes for n in (size, -size) if limits.min <= n <= limits.max}), dtype)
    limits = np.finfo(dtype)
    sizes = [0, 1, 2.5, np.inf]
    if not few:
        overflow = np.log(limits.max) + 0.25
        sizes += [limits.smallest_subnormal, limits.tiny, limits.eps, 0.3, 0.5, 1 + limits.eps, 2, 3, 30, overflow]
        sizes += [np.pi / 2, 4 / limits.eps, limits.max]
    reals = np.array([np.nan, *sizes, *(-np.array(sizes, float))], limits.dtype)
    if dtype.kind == "f":
        return reals
    values = np.empty((len(reals), len(reals)), dtype)
    values.real, values.imag = reals[:, None], reals
    return values.ravel()


def in_doubles(result):
    """A result's parts as doubles, without loss."""
    if result.dtype.kind == "c":
        return [result.real.astype(float), result.imag.astype(float)]
    if result.dtype.kind in "iu" and result.dtype.itemsize == 8:
        return [(result >> 32).astype(float), (result & 0xFFFFFFFF).astype(float)]
    return [result.astype(float)]


def compare(backend, functions, *operands):
    """Applies all functions in one callback, each to its own rows. Skips those that NumPy lacks for these types."""
    expected = {}
    for name, function in functions.items():
        try:
            with np.errstate(all="ignore"):
                expected[name] = function(*operands)
        except TypeError:
            continue
    rows = [(name, part) for name, result in expected.items() for part in range(len(in_doubles(result)))]

    def callback(value, at, data):
        elements = [table[at.index[1]] for table in data.values()]
        results = {name: functions[name](*elements) for name in expected}
        assert {name: each.dtype for name, each in results.items()} == {n: e.dtype for n, e in expected.items()}
        doubles = [part for result in results.values() for part in in_doubles(result)]
        return np.select([at.index[0] == row for row in range(len(rows))], doubles)

    shape, load = (len(rows), len(operands[0])), distfft.Callback(callback, dict(zip("ab", operands, strict=False)))
    with distfft.redistribution(shape, float, None, None, backend=backend) as move:
        got = np.asarray(move.forward(np.zeros(shape), load=load))
    faults = []
    for name, result in expected.items():
        parts = got[[row for row, (owner, _) in enumerate(rows) if owner == name]]
        with np.errstate(all="ignore"):
            wrong = np.flatnonzero(~agrees(name.split()[0], parts, result, operands) & is_defined(name, *operands))
        faults += [f"{name} of {[each[at] for each in operands]}: {parts[:, at]}, not {result[at]}" for at in wrong[:4]]
    assert not faults, "\n".join(faults)


def agrees(name, got, result, operands):
    expected, is_complex = np.array(in_doubles(result)), operands[0].dtype.kind == "c"
    close = (got == expected) | np.isnan(got) & np.isnan(expected)
    same_sign = (np.signbit(got) == np.signbit(expected)) | np.isnan(expected)
    if result.dtype.kind in "fc" and (name in ROUNDED or (is_complex and name in COMPLEX_ROUNDED)):
        limits, size = np.finfo(result.dtype), np.where(np.isfinite(expected), abs(expected), 0).max(axis=0)
        ulps = 1 if limits.bits == 16 else 8
        if is_complex and name.endswith("power") and len(operands) == 2:
            # In exp(b log a), the rounding of the logarithm is magnified, and decides the sign of a negligible part.
            ulps = ulps * np.maximum(1, np.nan_to_num(abs(operands[1] * np.log(operands[0])), posinf=0))
            same_sign |= (expected != 0) & (abs(expected) <= ulps * float(limits.eps) * size)
        if name.startswith("logaddexp"):
            # The result is the greater operand plus a rounded term, and the two may cancel.
            size = np.maximum(size, np.nan_to_num(abs(np.maximum(*operands).astype(float)), posinf=0))
            same_sign |= size > abs(expected)
        close |= abs(got - expected) <= ulps * (float(limits.eps) * size + float(limits.smallest_subnormal))
    if result.dtype.kind == "c" and name in ROUNDED:
        # C99 leaves signs open beside a NaN, and where an angle is not finite.
        is_open = np.isnan(result) | np.isnan(operands[0]) | np.isinf(operands[0].real) & np.isinf(operands[0].imag)
        close |= is_open & (abs(got) == abs(expected))
        same_sign |= is_open
    if name in ("minimum", "maximum", "fmin", "fmax", "clip"):
        same_sign |= expected == 0  # NumPy's choice between equal zeros depends on the processor
    return (close & same_sign).all(axis=0)


def is_defined(name, a, b=None):
    """False where NumPy's own value depends on the processor or the C library."""
    if name == "reciprocal" and a.dtype.kind in "biu":
        return a != 0
    if name == "sqrt of a product":  # the sign of the NaN that 0 * inf makes, which sqrt gives to an infinity
        return ~(np.isposinf(a.real) & np.isfinite(a.imag))
    if name.startswith("astype") and a.dtype.kind == "f" and (target := np.dtype(name.split()[1])).kind in "iu":
        return (a.astype(float) > np.iinfo(target).min - 1.0) & (a.astype(float) < np.iinfo(target).max + 1.0)
    return True


def ufuncs(operands):
    return {name: getattr(np, name) for name in sorted(UFUNCS) if getattr(np, name).nin == operands}


def pairs(first, second):
    return np.repeat(first, len(second)), np.tile(second, len(first))


@pytest.mark.parametrize("dtype", TYPES)
def test_functions_of_one_operand(backend, dtype):
    values = special_values(np.dtype(dtype))
    targets = [target for target in TYPES if values.dtype.kind != "c" or target[0] in "c?"]
    functions = ufuncs(1) | {f"astype {target}": lambda a, target=target: a.astype(target) for target in targets}
    functions |= {"real": np.real, "imag": np.imag, "angle": np.angle, "angle deg": lambda a: np.angle(a, deg=True)}
    functions |= {"where": lambda a: np.where(a, a, 3), "ones_like": np.ones_like, "zeros_like": np.zeros_like}
    compare(backend, functions, values)


@pytest.mark.parametrize("dtype", TYPES)
def test_functions_of_two_operands(backend, dtype):
    values = special_values(np.dtype(dtype), few=dtype[0] == "c")
    functions = ufuncs(2)
    if dtype[0] == "i":
        functions["power"] = lambda a, b: a ** np.maximum(b, 0)
    compare(backend, functions, *pairs(values, values))


@pytest.mark.parametrize("dtype", ["i1", "u1", "i4", "u4"])
def test_chains_of_conversions(backend, dtype):
    chains = itertools.product(["i2", "u4", "i8", "u8"], ["i4", "i8", "u8"], ["f4", "f8"])
    functions = {f"astype {chain}": lambda a, chain=chain: reduce(np.astype, chain, a) for chain in chains}
    compare(backend, functions, special_values(np.dtype(dtype)))


@pytest.mark.parametrize(("first", "second"), [("i8", "u8"), ("u8", "i1"), ("f4", "i8"), ("f2", "i4"), ("c8", "f8")])
def test_operands_of_two_types(backend, first, second):
    names = "add multiply divide floor_divide ldexp maximum equal not_equal less less_equal greater logical_xor"
    functions = {name: getattr(np, name) for name in names.split()}
    functions |= {"where": lambda a, b: np.where(a < b, a, b), "multiply reflected": lambda a, b: b * a}
    compare(backend, functions, *pairs(*(special_values(np.dtype(t), few="c" in first) for t in (first, second))))


@pytest.mark.parametrize("dtype", ["u1", "i8", "f2", "f4", "f8", "c8", "c16"])
def test_operators_with_python_numbers(backend, dtype):
    values = special_values(np.dtype(dtype), few=dtype[0] == "c")
    operators = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "divide": operator.truediv}
    functions = {"clip": lambda a: np.clip(a, min=0), "clip both": lambda a: a.clip(1, 2), "round": np.round}
    for (name, apply), number in itertools.product(operators.items(), [2, -2.0, -0.0]):
        functions[f"{name} {number}"] = lambda a, apply=apply, number=number: apply(a, number)
        functions[f"{name} to {number}"] = lambda a, apply=apply, number=number: apply(number, a)
    for exponent in [0, 1, 2, 3, 4, 7, 11, 0.5, 2.0, 3.0, -1.0] + [-1, -2, -3] * (values.dtype.kind in "fc"):
        functions[f"power {exponent}"] = lambda a, exponent=exponent: a**exponent
    if dtype[0] in "ui":
        functions |= {"less": lambda a: a < 2**63, "greater": lambda a: a > -1, "equal": lambda a: a == 300}
    if dtype[0] != "c":
        functions |= {"sinc": np.sinc, "round 1": lambda a: np.round(a, 1), "divmod": lambda a: divmod(a, 7)[1]}
    else:
        functions["sqrt of a product"] = lambda a: np.sqrt(-2.0 * a)
    compare(backend, functions, values)
