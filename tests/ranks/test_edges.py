"""The edges of the interface: degenerate shapes, unusual arrays, and what users do with a plan besides calling it."""

import copy
import pickle

import numpy as np
import pytest
from drawing import DTYPES, assert_close, draw, draw_axes, draw_spectral_options, draw_values, spectral
from holding import as_list, assert_holds, parts

import distfft
from distfft import DistFFTError
from distfft.runtime.executor import Task
from distfft.testing import random_bricks

pytestmark = pytest.mark.mpi


def weigh(value, at, data):
    return value * (2 + at.index[-1])


def check_halo(side, whole, width):
    with distfft.Halo(side, width) as halo:
        padded = halo.empty()
        for inner, brick in zip(as_list(halo.interior(padded)), side.bricks, strict=True):
            inner[...] = whole[brick.slices]
        halo.fill(padded)
        wrapped = np.pad(whole, width, mode="wrap")
        for array, brick in zip(as_list(padded), side.bricks, strict=True):
            if whole[brick.slices].size:
                around = tuple(slice(each.start, each.stop + 2 * width) for each in brick.slices)
                np.testing.assert_array_equal(np.asarray(array), wrapped[around])


@pytest.mark.parametrize("seed", range(120))
def test_lengths_of_one_and_two_and_ranks_that_hold_nothing(seed, comm):
    rng = np.random.default_rng([seed, comm.size])
    for _ in range(3):
        shape, dtype = tuple(draw(rng, [1, 1, 2, 2, 3, 5]) for _ in range(rng.integers(1, 4))), draw(rng, DTYPES)
        axes, norm = draw_axes(rng, len(shape)), draw(rng, ["backward", "ortho", "forward"])
        options = draw_spectral_options(rng, shape, axes)
        alone = [np.s_[...]] if comm.rank == comm.size - 1 else []
        layouts = {"space": draw(rng, [None, alone, random_bricks(shape, seed)]), "spectrum": draw(rng, [None, "any"])}
        whole = draw_values(rng, shape, dtype)
        there = spectral(whole, shape, dtype, axes, norm, **options)
        back = spectral(there * (2 + np.arange(there.shape[-1])), shape, dtype, axes, norm, inverse=True, **options)
        with distfft.plan(shape, dtype, axes=axes, norm=norm, **options, **layouts) as fft:
            x, largest = fft.space.scatter(whole), 4 * whole.size * whole
            results = (fft.spectrum, fft.forward(x), there), (fft.space, fft.filter(x, weigh), back)
            check_halo(fft.space, whole, int(rng.integers(1, 3)))
            for side, local, expected in *results, (fft.space, fft.filter(x, weigh, x), back):
                for array, brick in zip(as_list(local), side.bricks, strict=True):
                    assert_close(np.asarray(array), expected[brick.slices], largest)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_filter_on_an_axis_of_length_one(in_place, engine):
    whole = np.arange(1, 5)[None] * (1 + 1j)
    with distfft.plan((1, 4), complex, axes=[0]) as fft:
        x = fft.space.scatter(whole)
        assert_holds(fft.space, fft.filter(x, lambda value, at, data: 2 * value, x if in_place else None), 2 * whole)


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_truncated_nyquist_mode_is_zero(axis, dtype, engine):
    angle = 2 * np.pi * np.indices((48, 48))[axis] / 48
    with distfft.plan((48, 48), dtype, modes=(32, 32), norm="forward") as fft:
        y = fft.spectrum.gather(fft.forward(fft.space.scatter(np.cos(16 * angle) + 1)))
    if y is not None:
        assert_close(y, np.pad([[1]], [(0, length - 1) for length in y.shape]))


def test_masked_elements_are_refused(comm):
    with distfft.plan((4 * comm.size, 6), float) as fft:
        x, y = np.ma.masked_array(np.ones((4, 6)), False), np.ma.zeros((4, 4), complex)
        assert_holds(fft.spectrum, fft.forward(x), np.fft.rfftn(np.ones(fft.space.shape)))
        x[0, 0] = y[0, 0] = np.ma.masked
        x.data[0, 0] = 9.97e36
        whole = np.ma.masked_greater(np.full(fft.space.shape, 9.97e36), 1)
        for call in (
            lambda: fft.forward(x),
            lambda: fft.forward(list(x)),
            lambda: fft.forward(x.filled(0), y),
            lambda: fft.inverse(distfft.Planar(y.real, y.imag)),
            lambda: fft.filter(x, weigh),
            lambda: fft.execute({fft.space.uids: x, fft.spectrum.uids: y.data}),
            lambda: fft.space.gather(x),
            lambda: fft.space.scatter(whole),
            lambda: fft.space.view(x),
        ):
            with pytest.raises(DistFFTError, match="masked"):
                call()


@pytest.mark.parametrize("dtype", ["f8", "f4", "i2", "u8", "?", "c16"])
def test_gather_keeps_any_dtype(dtype):
    whole = (np.arange(35).reshape(7, 5) % 3).astype(dtype)
    with distfft.plan(whole.shape, np.complex64, space=random_bricks(whole.shape, 1)) as fft:
        gathered = fft.space.gather(parts(fft.space, whole))
    if gathered is not None:
        np.testing.assert_array_equal(gathered, whole, strict=True)


def test_gather_widens_types_that_differ_between_ranks(comm):
    with distfft.plan((comm.size, 2), float) as fft:
        gathered = fft.space.gather(np.full((1, 2), 0.5 if comm.rank else 2))
    assert gathered is None or gathered[:, 0].tolist() == [2] + [0.5] * (comm.size - 1)


@pytest.mark.parametrize(("given", "scattered"), [("f2", "f4"), ("f8", "f8"), ("c8", "c8"), ("i8", "i8"), ("?", "?")])
def test_scatter_converts_only_floats_that_fit(given, scattered):
    whole = (2**60 + np.arange(35).reshape(7, 5) if given == "i8" else np.eye(7, 5)).astype(given)
    with distfft.plan(whole.shape, np.float32) as fft:
        local = np.asarray(fft.space.scatter(whole))
        np.testing.assert_array_equal(local, whole[fft.space.slices].astype(scattered), strict=True)
        with pytest.raises(DistFFTError, match="cannot be moved"):
            fft.space.scatter(whole.astype(object))


@pytest.mark.slow
def test_bfloat16_is_converted():
    whole = np.arange(24, dtype=np.float32).reshape(6, 4)
    with distfft.plan(whole.shape, np.float32) as fft:
        x = whole[fft.space.slices].astype(pytest.importorskip("ml_dtypes").bfloat16)
        assert_holds(fft.spectrum, fft.forward(x), np.fft.rfftn(whole))


@pytest.mark.mpi(min_size=2)
def test_the_whole_array_in_place_of_a_part():
    with distfft.plan((8, 8), complex) as fft, pytest.raises(DistFFTError, match=r"whole\[fft.space.slices\]"):
        fft.forward(np.ones((8, 8)))


def test_a_plan_describes_itself_and_says_why_it_cannot_be_pickled(comm, backend):
    with distfft.plan((8, 6), np.float32) as fft:
        assert all(part in repr(fft) for part in ("(8, 6)", "float32", f"{comm.size} rank", backend))
        for attempt in pickle.dumps, copy.deepcopy:
            with pytest.raises(TypeError, match=r"distfft\.plan"):
                attempt(fft)
        public = {name for name in dir(fft.space) if not name.startswith("_")}
    assert {"shape", "dtype", "slices", "empty", "gather"} < public
    assert all(getattr(distfft.Side, name).__doc__ for name in public - {"name", "shape", "dtype", "comm"})


def test_new_arrays_tables_and_numbers_need_no_new_program(monkeypatch):
    def weighed(value, at, data):
        return value * data["w"][at.index[1]] * data["s"]

    built, runner = [], Task._runner
    monkeypatch.setattr(Task, "_runner", lambda *arguments: built.append(1) or runner(*arguments))
    shape, kept = (6, 8), []
    with distfft.plan(shape, complex, space=random_bricks(shape, 3)) as fft:
        for number in 1, 2, 3:
            whole, data = np.full(shape, number, complex), {"w": np.arange(8.0) + number, "s": number / 2}
            x, callback = fft.space.scatter(whole), distfft.Callback(weighed, data)
            kept += x, data, fft.forward(x, scale=number + 1, load=callback), fft.filter(x, callback)
            assert_holds(fft.spectrum, kept[-2], (number + 1) * np.fft.fftn(whole * data["w"] * data["s"]))
            assert_holds(fft.space, kept[-1], np.fft.ifftn(np.fft.fftn(whole) * data["w"] * data["s"]))
            assert number == 1 or not built
            built.clear()


def test_a_filter_and_the_transforms_keep_their_own_workspaces():
    whole = draw_values(np.random.default_rng(0), (12, 10, 8), complex)
    with distfft.plan(whole.shape, complex) as fft:
        x = fft.space.scatter(whole)
        for _ in range(2):
            assert_holds(fft.spectrum, fft.forward(x), np.fft.fftn(whole))
            assert_holds(fft.space, fft.filter(x, lambda value, at, data: -value), -whole)


def test_a_repeated_small_call_still_notices_what_has_changed():
    whole = np.random.default_rng(0).standard_normal((6, 10)) + 0j
    with distfft.plan(whole.shape, complex) as fft:
        x, expected = whole[fft.space.slices].copy(), np.fft.fftn(whole)[fft.spectrum.slices]
        for scale in 1.0, 1.0, 2.0, 1.0:
            for out in None, np.empty_like(x), np.empty_like(x, order="F"):
                np.testing.assert_allclose(fft.forward(x, out, scale=scale), scale * expected, atol=1e-13)
        memory = np.append(x, [0] * 5)
        source, shifted = memory[:-5].reshape(x.shape), memory[5:].reshape(x.shape)
        np.testing.assert_allclose(fft.forward(source, shifted), expected, atol=1e-13)
        shifted = np.empty_like(x)
        shifted.flags.writeable = False
        with pytest.raises(distfft.DistFFTError, match="read-only"):
            fft.forward(x, shifted)
