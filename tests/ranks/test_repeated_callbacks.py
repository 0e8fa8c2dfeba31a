"""A callback that has not changed is not traced again, and one that has is never stale."""

import gc
import math
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from holding import Mirror, assert_holds, parts

import distfft
from distfft import Callback, CallbackError
from distfft.callbacks import tracing

pytestmark = pytest.mark.mpi
SHAPE, CALLS = (12, 6), 5
WHOLE = np.random.default_rng(0).standard_normal(SHAPE) + 0j
ROWS = np.arange(SHAPE[0])[:, None]
GAIN = 2.0


def gain():
    return GAIN


@pytest.fixture
def fft():
    with distfft.plan(SHAPE, complex) as plan:
        yield plan


def on_device(fft, values):
    return Mirror(fft, fft.space.bricks[0].device, values).array


def check(fft, load, factor):
    x, out = on_device(fft, parts(fft.space, WHOLE)), fft.spectrum.empty()
    for _ in range(CALLS):
        assert_holds(fft.spectrum, fft.forward(x, out, load=load), np.fft.fftn(WHOLE * factor))
        assert fft.callbacks_by


def test_an_unchanged_callback_is_not_traced_again(fft, monkeypatch):
    width, data = 3.0, {"w": on_device(fft, np.arange(12.0)), "t": 0.5}
    callbacks = [
        lambda value, at, _: value * np.exp(-sum(k * k for k in at.freq) / width) * gain(),
        Callback(lambda value, at, data: value * data["w"][at.index[0]] * math.cos(data["t"]), data),
    ]
    x, out = on_device(fft, parts(fft.space, WHOLE)), fft.space.empty()

    def results():
        return [np.array(run(each)) for each in callbacks for run in runs]

    runs = (lambda each: fft.forward(x, out, store=each)), (lambda each: fft.filter(x, each, out))
    first, *_ = (results() for _ in range(CALLS))
    monkeypatch.setattr(tracing, "_call", None)
    np.testing.assert_array_equal(results(), first)


def test_changed_variables(fft, monkeypatch):
    def load(value, at, data, default=1.0):
        return value * captured * gain() * default * abs(-1)

    for captured, outer, default in (1, 2.0, 1.0), (3, 2.0, 1.0), (3, 5.0, 1.0), (3, 5.0, 7.0), (1, 2.0, 1.0):
        monkeypatch.setitem(globals(), "GAIN", outer)
        load.__defaults__ = (default,)
        check(fft, load, captured * outer * default)
    monkeypatch.setitem(globals(), "abs", lambda number: 11)
    check(fft, load, 22)


def test_changed_contents_of_what_it_captures(fft):
    listed, array, holder, nested = [1.0], np.ones(1), SimpleNamespace(x=1.0), ([1.0],)
    loads = [
        lambda value, *_: value * listed[0],
        lambda value, *_: value * array[0],
        lambda value, *_: value * holder.x,
        lambda value, *_: value * nested[0][0],
        Callback(lambda value, at, data: value * data["nested"][0][0], {"nested": nested}),
    ]
    for factor in 1.0, 2.0:
        listed[0] = array[0] = holder.x = nested[0][0] = factor
        for load in loads:
            check(fft, load, factor)


def guarded(value, at, data):
    try:
        return value * data["w"][0]
    except Exception:
        return value


@pytest.mark.parametrize(
    ("part", "function", "expected"),
    [
        (..., lambda value, at, data: value * data["w"][at.index[0]], lambda w: w[ROWS]),
        (..., lambda value, at, data: value * data["w"][0], lambda w: w[0]),
        (..., lambda value, at, data: value * data["w"].sum(), lambda w: w.sum()),
        (..., lambda value, at, data: value * np.sqrt(data["w"])[at.index[0]], lambda w: np.sqrt(w)[ROWS]),
        (np.s_[:1], lambda value, at, data: value * (2 if data["w"] == 1 else 3), lambda w: 2 if w[0] == 1 else 3),
        (np.s_[:1], lambda value, at, data: value * (2 if data["w"] else 3), lambda w: 2 if w[0] else 3),
        (np.s_[0, ...], lambda value, at, data: value * (2 if data["w"] else 3), lambda w: 2 if w[0] else 3),
        (..., guarded, lambda w: w[0]),
    ],
)
def test_changed_contents_of_a_table(fft, part, function, expected):
    table = np.empty(12)
    for step in 1, 0, 2:
        table[:] = np.arange(1, 13) * step
        check(fft, Callback(function, {"w": table[part]}), expected(table))


def test_changed_data(fft):
    data = {}
    load = Callback(lambda value, at, data: value * data["w"][at.index[0]] * data.get("t", 1), data)
    table = on_device(fft, np.arange(24.0))
    for changes, factor in [
        ({"w": table}, ROWS),
        ({"w": table[::2]}, 2 * ROWS),
        ({"w": table[1:]}, ROWS + 1),
        ({"t": 2.0}, 2 * ROWS + 2),
        ({"t": 2j}, 2j * ROWS + 2j),
    ]:
        data |= changes
        check(fft, load, factor)


def test_an_index_table_is_checked_at_each_call(fft):
    data = {"w": np.arange(12.0), "order": np.arange(12)}
    load = Callback(lambda value, at, data: value * data["w"][data["order"][at.index[0]]], data)
    check(fft, load, ROWS)
    data["order"] += 12
    with pytest.raises(CallbackError, match="out of range"):
        check(fft, load, ROWS)


def test_the_output_may_turn_out_to_be_the_table(fft):
    x, table = (on_device(fft, parts(fft.space, WHOLE)) for _ in range(2))
    store = Callback(lambda value, at, data: value + data["old"][0 * at.local[0], at.local[1]], {"old": table})
    expected = [np.array(fft.forward(x, fft.spectrum.empty(), store=store)) for _ in range(CALLS)][-1]
    np.testing.assert_array_equal(np.array(fft.forward(x, table, store=store)), expected)


def test_no_table_is_kept(fft):
    table = np.arange(12.0)
    check(fft, Callback(lambda value, at, data: value * data["w"][at.index[0]], {"w": table}), ROWS)
    reference = weakref.ref(table)
    del table
    gc.collect()
    assert reference() is None


def test_side_effects_still_happen(fft):
    count = 0

    def load(value, at, data):
        nonlocal count
        count += 1
        return value

    check(fft, load, 1)
    assert count >= CALLS
