"""Traced and compiled functions against the same functions run by NumPy."""

import array
import gc
import itertools
import math
import weakref

import numpy as np
import pytest
import scipy.special
from callback_samples import DATA, EXTREMES, FUNCTIONS, run_along_row, sample_values

from distfft import Callback, CallbackError, Position
from distfft.callbacks import ranges
from distfft.callbacks.device_map import callback_map
from distfft.callbacks.expression import Place
from distfft.callbacks.tracing import trace
from distfft.geometry.box import Box

PLACE = Place(Box((3, 2), (4, 14)), 0, 1, lengths=(5, 14), negative_from=(3, 7))
COLUMNS = np.arange(2, 14)
AT = Position(
    index=(np.full(12, 3), COLUMNS),
    freq=(np.full(12, -2), COLUMNS - 14 * (COLUMNS >= 7)),
    local=(0 * COLUMNS, COLUMNS - 2),
)


def traced(function, data=None, dtype=complex, place=PLACE):
    return trace(function, data, place, np.dtype(dtype))


def check(function, dtype, data=None):
    values = sample_values(dtype)
    got = run_along_row(traced(function, data, dtype), values, PLACE.box.lower)
    with np.errstate(all="ignore"):
        expected = np.broadcast_to(function(values, AT, data), values.shape).astype(dtype)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(np.isfinite(got), finite)
    np.testing.assert_allclose(got[finite], expected[finite], rtol=8 * np.finfo(dtype).eps)


@pytest.mark.parametrize(("function", "dtype"), EXTREMES)
def test_extremes(function, dtype):
    check(function, dtype)


@pytest.mark.parametrize("dtype", ["f", "D", "F"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name, dtype):
    check(FUNCTIONS[name], dtype, DATA)


def test_minus_one_alternates_for_negative_powers_too():
    got = run_along_row(traced(lambda v, at, d: v * (-1) ** at.freq[1], dtype=float), np.ones(12), PLACE.box.lower)
    np.testing.assert_array_equal(got, (-1.0) ** AT.freq[1])


def test_new_values_share_compiled_code():
    def make(captured):
        return lambda value, at, data: captured * value ** data["p"] + data["w"][at.index[1]]

    variants = [(make(2.0), {"p": 2.0, "w": np.ones(14)}), (make(1.0), {"p": 3.5, "w": np.arange(40.0)[::2]})]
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
        (lambda v, at, d: 2 ** -at.index[1], "negative integer power"),
        (lambda v, at, d: 2 ** at.freq[1], "negative integer power"),
        (lambda v, at, d: 2 ** v.astype(int), r"np.maximum\(n, 0\)"),
        (lambda v, at, d: np.sum([v > 0, v > 1]), r"write sum\(\[a, b\]\)"),
        (lambda v, at, d: np.linalg.norm([v * 1j, v]), r"write sum\(\[a, b\]\)"),
        (lambda v, at, d: np.linalg.norm(at.index, 4), "Python's sum"),
        (lambda v, at, d: np.sum((1j * np.array(at.index)).imag), "Python's sum"),
        (lambda v, at, d: np.linalg.norm(1j * np.array(at.index)).real, "Python's sum"),
        (lambda v, at, d: np.where(v > 0, 1e-8 * np.linalg.norm(at.index, 3), 0), "Python's sum"),
        (lambda v, at, d: np.where(abs(at.freq[1] - 4) < 2, np.linalg.norm(at.index, 3), 0), "Python's sum"),
        (lambda v, at, d: v[v > 0], "np.where"),
        (lambda v, at, d: np.float32(v), r"astype"),
        (lambda v, at, d: np.max(at.freq), "np.maximum"),
        (lambda v, at, d: [1, 2, 3, 4][at.index[0]], "data"),
        (lambda v, at, d: np.multiply(v, 2, out=v), "cannot write"),
        (lambda v, at, d: np.add(v, 1, out=np.zeros(())), "cannot write"),
        (lambda v, at, d: v * np.ma.masked, "masked"),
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

    def function(value, at, data):
        return data["w"][sum(at.index) ^ 0]

    assert traced(function, {"w": np.ones(208)}, place=place).tables
    with pytest.raises(CallbackError, match="index 207"):
        traced(function, {"w": np.ones(207)}, place=place)


@pytest.mark.parametrize(
    "index",
    [
        lambda v, at: at.freq[0],
        lambda v, at: at.local[1] // 2,
        lambda v, at: at.freq[0] * at.freq[0] + at.freq[1] ** 2,
        lambda v, at: np.rint(np.linalg.norm(at.freq)).astype(int),
        lambda v, at: (np.sqrt(sum(k * k for k in at.freq)) / 2 + 0.5).astype(int),
        lambda v, at: at.index[0] * at.index[1] % 7 + (at.index[1] >> 3) + (at.index[0] & 7) + abs(at.freq[1]),
        lambda v, at: np.clip(v.real.astype(int), 0, 5),
    ],
)
def test_bounds_settle_usual_indices_without_a_pass(index, monkeypatch):
    monkeypatch.delattr(ranges, "_values")
    place = Place(Box((0, 0), (64, 64)), 0, 1, (64, 64), (32, 32))
    assert traced(lambda v, at, d: d["w"][index(v, at)], {"w": np.ones(2049)}, place=place).tables


def test_random_indices_are_refused_just_when_numpy_refuses_them():
    unary = [np.negative, np.abs, np.square, lambda a: a**3, lambda a: a.astype(np.int8), lambda a: a.astype(np.uint8)]
    unary += [lambda a, f=f: f(np.sqrt(abs(a * 1.0)) / 0.7 - 2).astype(int) for f in (np.floor, np.ceil, np.rint, abs)]
    binary = [np.add, np.subtract, np.multiply, np.floor_divide, np.remainder, np.minimum, np.maximum, np.bitwise_and]
    binary += [np.right_shift, lambda a, b: np.where(a < b, b * 2, a)]
    place = Place(Box((2, 1), (7, 9)), 0, 1, (8, 9), (4, 9))
    rows, columns = np.ogrid[2:7, 1:9]
    everywhere = Position((rows, columns), (rows - 8 * (rows >= 4), columns), (rows - 2, columns - 1))

    def index(at, seed):
        rng = np.random.default_rng(seed)

        def draw(depth):
            if depth == 0:
                return [*at.index, *at.freq, *at.local][rng.integers(6)]
            if rng.random() < 0.3:
                return rng.choice(unary)(draw(depth - 1))
            return rng.choice(binary)(draw(depth - 1), draw(depth - 1) if rng.random() < 0.6 else rng.integers(-3, 9))

        return draw(rng.integers(4))

    for seed in range(400):
        with np.errstate(all="ignore"):
            values = index(everywhere, seed)
        length = max(int(values.max()) + 1, -int(values.min()))

        def function(value, at, data, seed=seed):
            return data["w"][index(at, seed)]

        assert traced(function, {"w": np.broadcast_to(1.0, length)}, place=place).tables
        with pytest.raises(CallbackError, match="out of range"):
            traced(function, {"w": np.broadcast_to(1.0, length - 1)}, place=place)


RNG, COUNTER = np.random.default_rng(0), itertools.count()


@pytest.mark.parametrize(
    "function",
    [
        lambda v, at, d: v * np.exp(2j * np.pi * RNG.random()),
        lambda v, at, d: v + next(COUNTER),
        lambda v, at, d: np.sin(v) if next(COUNTER) % 2 else np.cos(v),
        lambda v, at, d: (d["w"] * RNG.random())[at.index[1]],
    ],
)
def test_an_impure_function_is_refused_every_time(function):
    for _ in range(3):
        with pytest.raises(CallbackError, match=r'impure.*data\["noise"\]'):
            traced(function, DATA)


def test_numbers_may_change_between_calls_and_a_known_trace_runs_once():
    runs = []

    def function(value, at, data):
        runs.append(gain)
        return value * gain + (data["w"] * np.nan)[at.index[1]]

    for gain in 1.5, 1.5, 2.5, 1.5, np.nan:
        assert np.array_equal(traced(function, DATA).constants[1], gain, equal_nan=True)
    assert runs == [1.5, 1.5, 1.5, 2.5, 2.5, 1.5, np.nan, np.nan]


def test_tracing_keeps_nothing_alive():
    def function(value, at, data):
        return data["w"][at.freq[1]]

    table = np.ones(14)
    gc.disable()
    try:
        traced(function, {"w": table})
        watched = weakref.ref(function), weakref.ref(table)
        del function, table
        assert [reference() for reference in watched] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "statement",
    [
        'd["n"] += 1',
        'd["new"] = v',
        'del d["n"]',
        'd.setdefault("new", 1)',
        'd["w"] *= 2',
        'd["w"][0] = 5',
        'd["w"][1:][0] = 5',
        'd["w"][at.index[1]] = v',
        'd["w"].fill(0)',
        'np.add(d["w"], 1, out=d["w"])',
        'd["cell"] += 1',
        'd["log"].append(v)',
        'd["both"][1][0] = 5',
        'd["inner"]["n"] += 1',
    ],
)
def test_data_cannot_be_written(statement):
    table = np.ones(14)
    data = {"n": 0, "w": table, "cell": table[0, ...], "log": [], "both": (table, table), "inner": {"n": 0}}
    with pytest.raises(CallbackError, match="read-only"):
        traced(lambda v, at, d: exec(statement, {"v": v, "at": at, "d": d, "np": np}) or v, data)
    assert table.flags.writeable
    assert (table == 1).all()


def test_adding_to_an_outer_variable_is_refused():
    total, cell = 0, np.zeros(())

    def to_number(value, at, data):
        nonlocal total
        total += value
        return value

    def to_array(value, at, data):
        nonlocal cell
        cell += value
        return value

    for function, message in (to_number, "outer variable"), (to_array, "cannot write"):
        with pytest.raises(CallbackError, match=message):
            traced(function)


@pytest.mark.parametrize(
    "use", [lambda x: x + 1, lambda x: x.real, np.exp, complex, bool, str, "{:g}".format, np.array]
)
def test_a_symbol_that_was_left_behind_cannot_be_used(use):
    kept = []
    expression = traced(lambda v, at, d: kept.append(v) or v)
    nodes = list(expression.nodes)
    with pytest.raises(CallbackError, match="outer variable"):
        use(kept[0])
    assert expression.nodes == nodes


class Tensor:
    """Another library's array in host memory."""

    def __init__(self, values):
        self._values = values

    def __array__(self, dtype=None, copy=None):
        return self._values


class Capsule:
    def __init__(self, values):
        self.__dlpack__, self.__dlpack_device__ = values.__dlpack__, values.__dlpack_device__


def through_the_map(function, data):
    entry = callback_map(Callback(function, data), None, [(PLACE.box, 0)], [], 0, lambda given: given)[0]
    return run_along_row(traced(entry.load_fn, entry.load_data, float), np.ones(12), PLACE.box.lower)


@pytest.mark.parametrize(
    "form",
    [list, tuple, Tensor, Capsule, memoryview, np.ma.array, lambda w: array.array("d", w), lambda w: [Tensor(w)]],
)
def test_any_array_is_a_table(form):
    got = through_the_map(lambda v, at, d: v * d["w"][at.index[1]], {"w": form(DATA["w"])})
    assert np.array_equal(got, DATA["w"][2:])


@pytest.mark.parametrize("form", [lambda w: w, lambda w: [w], lambda w: (w,), list])
def test_a_table_with_masked_elements_is_refused(form):
    with pytest.raises(CallbackError, match="masked"):
        through_the_map(lambda v, at, d: d["w"][at.index[1]], {"w": form(np.ma.masked_greater(DATA["w"], 1.9))})
