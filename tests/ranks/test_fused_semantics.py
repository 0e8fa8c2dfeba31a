"""Where a fused function's stand-ins could differ from Python's and NumPy's own values: views, writes and variables."""

import copy
import gc
import math
import weakref
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from test_fused import SHAPE, assert_alike, check, random

import distfft
from distfft import DistFFTError

pytestmark = pytest.mark.mpi
clock = 0.0


@pytest.fixture
def fft():
    with distfft.plan(SHAPE, np.float64, spectrum="any") as plan:
        yield plan


@pytest.mark.parametrize("field", [0, 1])
def test_only_one_of_several_transforms_is_used(fft, field):
    check(fft, lambda fft, spectra: fft.inverse(spectra)[field], random(fft.spectrum, fields=2))


@pytest.mark.parametrize(("length", "dtype"), [(37, complex), (45, complex), (74, float)])
def test_a_round_trip_with_scales_between(length, dtype):
    with distfft.plan((12, length), dtype, axes=[1], norm="ortho") as fft:
        check(fft, lambda fft, u: fft.inverse(fft.forward(u)), random(fft.space))


def test_views_follow_a_change_in_place(fft):
    def function(fft, fields, line):
        z = fields[0] + 1j * fields[1]
        views = z.real, np.imag(z), np.einsum("i...->i...", fields), line[::-1], line[::-1][::-1], np.atleast_1d(line)
        rolled = np.roll(line, 1)
        z *= 2
        fields[0] += 1
        line += 3
        return [fields[1] + each for each in (*views, rolled)]

    fields, line = random(fft.space, fields=2), np.arange(10.0)[fft.space.slices[1]]
    expected = function(fft, fields.copy(), line.copy())
    assert_alike(fft.fuse(partial(function, fft))(fields, line), expected)


@pytest.mark.parametrize("static", [False, True])
def test_an_argument_that_must_be_converted_is_read_afresh(fft, static):
    fused, u, out = fft.fuse(lambda u: u + 1, static=static), np.empty(fft.space.local_shape, ">f8"), fft.space.empty()
    for step in range(8):
        u[...] = step
        np.testing.assert_array_equal(np.asarray(fused(u, out=out)), step + 1)


@pytest.mark.parametrize(
    ("make", "cause"), [(lambda u: u.astype(">f8"), "big-endian"), (lambda u: np.array(1.0), "axes")]
)
def test_a_change_that_would_be_lost_is_refused(fft, make, cause):
    def function(u, changed):
        changed += 1
        return u + changed

    u = random(fft.space)
    with pytest.raises(DistFFTError, match=cause):
        fft.fuse(function)(u, make(u))


@pytest.mark.parametrize("static", [False, True])
def test_a_captured_array_may_move_or_change_its_shape(static):
    weights, u, out = np.arange(8.0).reshape(8, 1).copy(), np.ones((8, 8)), np.empty((8, 8))
    with distfft.plan(u.shape, float, comm=distfft.NO_MPI) as fft:
        fused = fft.fuse(lambda u: u * weights, static=static)
        for shape in (8, 1), (8, 1), (1, 8), (8, 8):
            weights.resize(10**6, refcheck=False)
            weights.resize(shape, refcheck=False)
            weights += 1
            for _ in range(6):
                np.testing.assert_array_equal(np.asarray(fused(u, out=out)), u * weights)


def test_the_sign_of_a_zero_counts(fft):
    fused, u, out = fft.fuse(lambda u, z: u * np.sqrt(z).imag), np.ones(fft.space.local_shape), fft.space.empty()
    for zero in [0.0] * 5 + [-0.0]:
        np.testing.assert_array_equal(np.asarray(fused(u, complex(-1, zero), out=out)), math.copysign(1, zero))


def tick():
    global clock
    clock += 1


def test_a_variable_that_a_helper_assigns_is_read_afterwards(fft):
    count = 0

    def advance():
        nonlocal count
        count += 1

    def function(u):
        tick()
        advance()
        return u * clock + count

    fused, u = fft.fuse(function), np.ones(fft.space.local_shape)
    for _ in range(3):
        np.testing.assert_array_equal(np.asarray(fused(u)), clock + count)


def test_a_trace_does_not_keep_the_modules_arrays(fft, monkeypatch):
    monkeypatch.setitem(globals(), "unrelated", np.zeros(3))
    reference = weakref.ref(globals()["unrelated"])
    gc.disable()
    try:
        fft.fuse(lambda u: [tick(), u + 1][1])(random(fft.space))
        globals()["unrelated"] = None
        assert reference() is None
    finally:
        gc.enable()


def masked_write(fft, u):
    square = sum(k**2 for k in fft.spectrum.wavenumbers())
    np.copyto(square, 1.0, where=square == 0)
    return fft.forward(u) / square


def of_integers(fft, u):
    counts = np.stack([u * 0 + 200] * 2).astype(np.int16)
    return np.linalg.norm(counts, axis=0), np.mean(counts.astype(np.int64) << 55, axis=0)


@pytest.mark.parametrize("function", [masked_write, of_integers])
def test_numpys_functions(fft, function):
    check(fft, function, random(fft.space))


@pytest.mark.parametrize("static", [False, True])
def test_a_number_argument_acts_as_a_number(fft, static):
    def function(u, n):
        return np.stack([u] * n), u * {"order2": 0.5}.get(f"order{n}", 1.0) * (n != "auto"), str(n)

    fused, u = fft.fuse(function, static=static), random(fft.space)
    for n in 2, 3, 2:
        assert_alike(fused(u, n), function(u, n))


def test_a_copy_of_a_shell_sum_is_one(fft):
    def function(spectrum):
        sums = fft.spectrum.shell_sum(abs(spectrum), [0, 2, 9])
        return sums, copy.copy(sums)

    sums, copied = fft.fuse(function)(random(fft.spectrum))
    assert (sums == copied).all() and not np.shares_memory(sums, copied)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int16, np.float32])
def test_a_python_integer_takes_the_type_that_the_ufunc_gives_it(fft, dtype):
    def function(fft, counts, n):
        return counts / n, counts > -n, n == counts, np.ldexp(counts, n // 35000), np.logical_and(counts, n)

    check(fft, function, (9 * abs(random(fft.space))).astype(dtype), 70000, tolerance=1e-7)


@pytest.mark.parametrize("static", [False, True])
def test_a_method_may_be_fused(fft, static):
    class Solver:
        def __init__(self, rate):
            self.rate = rate

        @fft.fuse(static=static)
        def step(self, u):
            return self.rate * u

    u = random(fft.space)
    for solver in [Solver(2), Solver(3)] * 4:
        assert_alike(solver.step(u), solver.rate * u)


def test_a_callbacks_array_of_positions_is_checked(fft):
    def function(u, t, shift):
        return fft.forward(u, store=lambda v, at, data: v * t * np.linalg.norm(shift * np.array(at.k) + 1))

    fused, u = fft.fuse(lambda u, t: function(u, t, 1)), random(fft.space)
    assert_alike(np.asarray(fused(u, 2.0)), np.asarray(function(u, 2.0, 1)))
    with pytest.raises(DistFFTError, match="Python's sum"):
        fft.fuse(lambda u, t: function(u, t, 1j))(u, 2.0)


class Noise:
    def __init__(self, shape):
        self.values = np.zeros(shape)

    def draw(self):
        self.values += 1


def into_a_dict(fft, state, noise):
    state["u"] = 2 * state["u"]


def by_a_mask(fft, state, noise):
    np.putmask(square := sum(k**2 for k in fft.spectrum.wavenumbers()), square == 0, 1.0)


def at_places(fft, state, noise):
    np.add.at(fft.space.coordinates()[0] + 1, 0, 1.0)


def behind_its_back(fft, state, noise):
    before = state["u"] * state["noise"]
    noise.draw()
    return before + state["noise"]


def counted(fft, state, noise):
    sums = fft.spectrum.shell_sum(abs(fft.forward(state["u"])) + 9, [0, 2, 9])
    state["u"] *= len(sums[sums > 1])


def masked(fft, state, noise):
    sums = fft.spectrum.shell_sum(abs(fft.forward(state["u"])) + 9, [0, 2, 9])
    state["u"] *= sums[sums > 1].max()


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (into_a_dict, "among its arguments"),
        (by_a_mask, "changed in place"),
        (at_places, "changed in place"),
        (behind_its_back, "changed in place"),
        (counted, "the length of an array"),
        (masked, "the length of an array"),
    ],
)
def test_what_would_be_lost_is_refused(fft, function, advice):
    noise, u = Noise(fft.space.local_shape), random(fft.space)
    state = {"u": u.copy(), "noise": noise.values}
    with pytest.raises(DistFFTError, match=advice):
        fft.fuse(partial(function, fft))(state, noise)
    np.testing.assert_array_equal(state["u"], u)
    assert state["u"].flags.writeable and noise.values.flags.writeable


@pytest.fixture(params=["cupy", "torch"])
def library(request, backend):
    """Its arrays lie where the back end computes."""
    module = pytest.importorskip(request.param)
    if backend != "cuda" and (request.param, backend) != ("torch", "cpu"):
        pytest.skip("this back end does not take its arrays")
    place = {"device": "cuda"} if (request.param, backend) == ("torch", "cuda") else {}
    return SimpleNamespace(ones=partial(module.ones, dtype=module.float64, **place))


def test_a_change_in_place_beside_another_librarys_captured_array(library):
    u, weights = library.ones((8, 8)), library.ones((8, 8)) * 2

    def function(u):
        u *= weights

    with distfft.plan((8, 8), float, comm=distfft.NO_MPI) as fft:
        fft.fuse(function, static=True)(u)
        assert u.tolist() == weights.tolist()
        with pytest.raises(DistFFTError, match="overlaps"):
            fft.fuse(lambda u: np.multiply(u, weights, out=u))(weights)


def test_views_of_another_librarys_small_argument(library):
    def function(u, line):
        column = line.reshape(8, 1)
        line *= 2
        return u * column + line[[0] * 8]

    with distfft.plan((8, 8), float, comm=distfft.NO_MPI) as fft:
        assert fft.fuse(function)(library.ones((8, 8)), library.ones(8)).tolist() == [[4.0] * 8] * 8


@pytest.mark.parametrize("read", [lambda w: w.max(), lambda w: w[0, 0], lambda w: w[:1, :1]])
@pytest.mark.parametrize("kind", [np.memmap, np.ma.MaskedArray])
def test_a_captured_array_of_a_subclass_is_never_stale(fft, tmp_path, kind, read):
    w = np.memmap(tmp_path / "w", float, "w+", shape=(2, 2)) if kind is np.memmap else np.ma.zeros((2, 2))
    fused, u = fft.fuse(lambda u: u * read(w), static=True), random(fft.space)
    for w[...] in 1, 1, 1, 5:
        assert_alike(np.asarray(fused(u)), u * w[0, 0])
