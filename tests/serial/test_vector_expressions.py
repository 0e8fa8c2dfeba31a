"""The CPU's vector code for callbacks: its mathematics, its ways of reading tables, and conversions."""

import ctypes

import numpy as np
import pytest
from callback_samples import run_along_row, sample_values, ufunc_cases
from drawing import between_guards

from distfft import Position
from distfft.callbacks.expression import INT64, Expression, Node, Place
from distfft.callbacks.tracing import trace
from distfft.cpu import ir, jit
from distfft.cpu.elements import scalar_type
from distfft.cpu.expressions import convert
from distfft.geometry.box import Box
from distfft.geometry.dtypes import complex32, converted

COUNT = 5000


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


@pytest.fixture(
    params=["native", *(pytest.param(each, marks=pytest.mark.slow) for each in ("+avx,+avx2,+fma", ""))],
    ids=["native", "avx2", "plainest"],
)
def processor(request, monkeypatch):
    if request.param != "native":
        if request.param and not jit.processor().has("avx2"):
            pytest.skip("needs AVX2")
        lesser = jit.Processor(jit.processor().triple, "generic", request.param)
        monkeypatch.setattr(jit, "processor", lambda: lesser)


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


def apply(function, values, data=None, lower=0, lanes=8, length=None):
    length = length or lower + len(values)
    place = Place(Box((0, lower), (1, lower + len(values))), 0, 1, (1, length), (1, (length + 1) // 2))
    expression = trace(function, data, place, values.dtype)
    return run_along_row(expression, values, (0, lower), lanes)


def arguments(rng, dtype):
    """Numbers of every size, many moderate ones, and those nearest to multiples of pi / 2."""
    limits = np.finfo(dtype)
    anywhere = np.ldexp(rng.uniform(-1, 1, COUNT), rng.integers(limits.minexp - limits.nmant, limits.maxexp, COUNT))
    moderate = [rng.uniform(-size, size, COUNT) for size in (1, 3, 30, 1.1 * np.log(limits.max), 1e4, 1e7)]
    turns = np.rint(2 ** rng.uniform(0, 22, COUNT)) * (np.arccos(np.longdouble(0)))
    return np.concatenate([anywhere, *moderate, 1 + anywhere % 1e-3, turns]).astype(dtype)


def assert_within(ulps, got, exact):
    rounded = exact.astype(got.dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    assert (abs(got - exact) / np.spacing(abs(rounded)))[finite].max() <= ulps


needs_long_double = pytest.mark.skipif(np.finfo(np.longdouble).nmant < 60, reason="needs a wider type than double")


@needs_long_double
@pytest.mark.parametrize("dtype", "fd")
@pytest.mark.parametrize(
    "name", ["exp", "exp2", "expm1", "log", "log2", "log1p", "sin", "cos", "arctan", "sinh", "cosh", "tanh"]
)
def test_functions_are_accurate(processor, name, dtype):
    function, values = getattr(np, name), arguments(np.random.default_rng(1), dtype)
    with np.errstate(all="ignore"):
        assert_within(2.5, apply(lambda v, at, d: function(v), values), function(values.astype(np.longdouble)))


@needs_long_double
@pytest.mark.parametrize("dtype", "fd")
@pytest.mark.parametrize("name", ["power", "hypot"])
def test_functions_of_two_operands_are_accurate(processor, name, dtype):
    function, rng = getattr(np, name), np.random.default_rng(2)
    first = arguments(rng, dtype)
    with np.errstate(all="ignore"):
        # Powers of every size that the type has, a third of them whole, and some of any operands.
        second = rng.uniform(-1.1, 1.1, len(first)) * np.log(np.finfo(dtype).max) / np.log(abs(first))
        second[::3], second[1::7] = np.rint(second[::3]), rng.permutation(first)[1::7]
        second = second.astype(dtype)
        got = apply(lambda v, at, d: function(v, d["b"][at.index[1]]), first, {"b": second})
        assert_within(2, got, function(first.astype(np.longdouble), second))


@needs_long_double
@pytest.mark.parametrize("dtype", "FD")
def test_angles_are_accurate(processor, dtype):
    rng = np.random.default_rng(4)
    values = arguments(rng, dtype.lower()).astype(dtype)
    values.imag = np.roll(values.real, 1)
    got = apply(lambda v, at, d: np.angle(v), values).real
    assert_within(2.5, got, np.angle(values.astype(np.clongdouble)))


def test_long_integers_are_rounded_as_by_numpy(processor):
    rng = np.random.default_rng(3)
    table = rng.integers(-(2**63), 2**63, COUNT) >> rng.integers(0, 64, COUNT)
    assert np.array_equal(
        apply(lambda v, at, d: d["n"][at.index[1]], np.ones(COUNT), {"n": table}), table.astype(float)
    )


@pytest.mark.parametrize(
    ("kind", "dtype"), ["ll", *(pytest.param(*each, marks=pytest.mark.slow) for each in ("de", "dd", "DF"))]
)
def test_values_that_all_lanes_share_give_the_same_results(kind, dtype):
    functions = [getattr(np, name) for name, other in ufunc_cases() if other == kind and name != "ldexp"]

    def count_differences(value, at, data):
        """Each operand is read once by the row, as a scalar, and once by the column, as a vector."""
        first, second = ([data[name][index] for index in at.index] for name in "ab")
        differences = 0
        for function in functions:
            results = [function(*[a, np.maximum(b, 0)][: function.nin]) for a in first for b in second]
            differences += sum((each != results[0]) & ~(np.isnan(each) & np.isnan(results[0])) for each in results)
        return differences

    for a, b in (7, 3), (-0.75, 2), (0, 0.5), (9e3, 1):
        data = {"a": np.full(8, a).astype(dtype), "b": np.full(8, b).astype(dtype)}
        assert not apply(count_differences, np.ones(8), data).any()


@pytest.mark.parametrize(("dtype", "lanes"), [("D", 8), ("f", 16), ("d", 2), ("h", 4), ("?", 16)])
def test_tables_are_read_in_any_order_and_never_beyond_their_ends(processor, dtype, lanes):
    def function(value, at, data):
        i, k, w = at.index[1], at.freq[1], data["w"]
        return sum(
            w[index] * 3.0**n for n, index in enumerate([i, k, -i, 20 - i, -k, i - 21, at.local[1], i // 2, i * 0])
        )

    values = converted(np.arange(42) * 7 % 5 * (1 + 2j if dtype == "D" else 1), np.dtype(dtype))
    for (lower, upper), at_end, step in zip(
        [(0, 21), (3, 20), (0, 21), (9, 12), (0, 21), (20, 21)], [0, 1] * 3, [1, 1, -1, -1, 2, 1], strict=True
    ):
        table, i = between_guards(values[: 21 * abs(step)], at_end)[::step], np.arange(lower, upper)
        at = Position((0, i), (0, i - 21 * (i > 10)), (0, i - lower))
        got = apply(
            function, np.ones(len(i), complex), {"w": table}, lower, min(lanes, jit.processor().vector_bytes // 4), 21
        )
        assert np.array_equal(got, function(None, at, {"w": table}))


@pytest.mark.parametrize("step", [1, -1, 3, 0])
def test_an_index_made_of_literals(step):
    nodes = [Node("value", np.dtype(float)), Node("index", INT64, slot=0), Node("index", INT64, slot=1)]
    nodes += [Node("literal", INT64, slot=50), Node("multiply", INT64, (1, 3)), Node("add", INT64, (4, 2))]
    table = np.arange(200.0) ** 2
    expression = Expression([*nodes, Node("lookup", table.dtype, (5,))], [], [table])
    assert np.array_equal(run_along_row(expression, np.ones(11), (2, 20), step=step), table[120 + step * np.arange(11)])
