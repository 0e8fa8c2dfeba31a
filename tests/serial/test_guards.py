"""What has a guard, and that a callback's kept trace is never stale."""

import math
import random
import sys
import time
import weakref
from collections import namedtuple
from dataclasses import dataclass
from functools import cached_property, partial
from types import SimpleNamespace

import numpy as np
import pytest

import distfft
from distfft import Callback, CallbackError
from distfft.callbacks import reuse
from distfft.callbacks.guards import guard_of

GAIN = 2.0
Pair = namedtuple("Pair", "first second")
draw, entries, rng = np.frompyfunc(random.random, 0, 1), [1.0], np.random.default_rng(0)


@dataclass
class Fluid:
    viscosity: float

    @property
    def doubled(self):
        return 2 * self.viscosity * GAIN

    def __call__(self):
        return self.viscosity


class Clock:
    def __float__(self):
        return time.time()


class Lazy:
    @cached_property
    def value(self):
        return 1.0


def grow():
    alias = entries
    alias += [1.0]


def largest_or_one(table):
    try:
        return table.max()
    except:  # noqa: E722
        return 1


def catch(x):
    try:
        return float(x)
    except TypeError:
        return 0


@pytest.mark.parametrize(
    "function",
    [
        lambda: random.random(),
        lambda: np.random.rand(),  # noqa: NPY002
        lambda: np.random.default_rng().random(),
        lambda: rng.random(),
        lambda: time.time(),
        lambda: draw(),
        lambda: print(1),
        lambda: np.load("a.npy"),
        lambda: np.loadtxt("a.txt"),
        lambda: np.save("a.npy", 1),
        lambda: np.ones(1).tofile("a.raw"),
        lambda: __import__("time").time(),
        lambda: globals()["GAIN"],
        lambda: entries.pop(),
        lambda pair=Pair(1, Clock()): float(pair[1]),  # noqa: B008
        lambda lazy=Lazy(): lazy.value,  # noqa: B008
        lambda fluid=Fluid(0.1): len(f"{fluid}"),  # noqa: B008
        lambda fluid=Fluid(0.1): len("%s" % fluid),  # noqa: B008, UP031
        lambda fluid: fluid.__dict__,
        lambda x: isinstance(x, float),
        lambda x: np.isscalar(x),
        partial(next, iter([1.0])),
        partial(np.asarray, SimpleNamespace(__array_interface__=None)),
        grow,
        catch,
    ],
)
def test_what_may_have_an_effect_or_read_anything_has_none(function):
    assert guard_of(function, {}) is None


@pytest.mark.parametrize("change", range(10))
def test_each_change_of_what_is_read_breaks_it(monkeypatch, change):
    fluid, called, numbers, named, cell = Fluid(0.1), Fluid(0.2), [1, 2], {"a": SimpleNamespace(b=1.0)}, 1.0
    array, bound = np.zeros(4), partial(abs)
    bound.gain = 1

    def helper(x=1.0):
        return math.cos(x) + np.linalg.norm(array)

    guard = guard_of(lambda: fluid.doubled + called() + sum(numbers) + named["a"].b + cell + helper(bound.gain), {})
    array += 1
    assert guard.holds()
    match change:
        case 0:
            fluid.viscosity = 0.3
        case 1:
            called.viscosity = 0.3
        case 2:
            monkeypatch.setattr(sys.modules[__name__], "GAIN", 3.0)
        case 3:
            numbers.pop()
        case 4:
            named["a"].b = -1.0
        case 5:
            del cell
        case 6:
            helper.__defaults__ = (2.0,)
        case 7:
            array.resize((2, 2), refcheck=False)
        case 8:
            monkeypatch.setattr(Fluid, "__call__", lambda self: 0)
        case 9:
            bound.gain = 2
    assert not guard.holds()
    assert guard.renew() == guard.holds() == (change in (0, 1, 2, 4, 9))


@pytest.fixture
def fft():
    with distfft.plan((8,), complex, comm=distfft.NO_MPI, backend="cpu") as plan:
        yield plan


def assert_loads(fft, callback, factor):
    for _ in range(6):
        assert np.allclose(fft.forward(np.ones(8, complex), load=callback), np.fft.fft(np.ones(8) * factor))


def test_a_recurring_callback_is_not_traced_and_keeps_no_table(fft, monkeypatch):
    def windowed(table):
        return Callback(lambda value, at, data: GAIN * value * data["w"][at.index[0]], {"w": table})

    assert_loads(fft, windowed(first := np.arange(8.0)), 2 * first)
    monkeypatch.setattr(reuse, "trace", None)
    assert_loads(fft, windowed(second := np.arange(16.0)[5:13]), 2 * second)
    references = weakref.ref(first), weakref.ref(second)
    del first, second
    assert [reference() for reference in references] == [None, None]


@pytest.mark.parametrize(
    "factor",
    [
        lambda table: table[3],
        lambda table: table.max(),
        lambda table: np.sum(table),
        lambda table: sum(table[:2]),
        lambda table: np.any(table == 2),
        lambda table: 1 + np.array_equal(table, np.full(8, 2)),
        largest_or_one,
    ],
)
def test_contents_that_a_callback_reads_while_it_is_traced_are_read_afresh(fft, factor):
    table = np.ones(8)
    given = Callback(lambda value, at, data: value * factor(data["w"]), {"w": table})
    for callback in [given, lambda value, at, data: value * factor(table)] * 3:
        assert_loads(fft, callback, factor(table))
        table[:] += 0.5


def test_one_table_under_two_names_and_then_two(fft):
    def function(value, at, data):
        return value * (data["a"][at.local] - 2 * data["b"][at.local])

    first, second = np.arange(8.0), np.ones(8)
    assert_loads(fft, Callback(function, {"a": first, "b": first}), -first)
    assert_loads(fft, Callback(function, {"a": first, "b": second}), first - 2)


def test_equal_numbers_of_other_types_and_signs_are_told_apart(fft):
    def function(value, at, data):
        return value * math.copysign(1, data["x"]) * (np.int8(100) * 1 + data["x"] * 0).itemsize

    for x in 0.0, -0.0, 0, False, np.float32(0), 0.0:
        assert_loads(fft, Callback(function, {"x": x}), function(1, None, {"x": x}))


def test_a_table_of_indices_is_checked_at_every_call(fft):
    picks = np.arange(8)
    callback = Callback(lambda value, at, data: value * data["w"][data["i"][at.local]], {"w": np.ones(8), "i": picks})
    assert_loads(fft, callback, 1)
    picks[2] = 8
    with pytest.raises(CallbackError, match="out of range"):
        assert_loads(fft, callback, 1)
