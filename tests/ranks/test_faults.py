"""Inputs that broke other FFT libraries. Those that need a job of their own are in jobs/."""

import gc
import os
import time
from pathlib import Path

import numpy as np
import pytest
from drawing import DTYPES, assert_close, draw_values, numpy_forward
from holding import assert_holds, check_both_ways, parts

import distfft

pytestmark = pytest.mark.mpi


@pytest.fixture
def rng():
    return np.random.default_rng(7)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "shape",
    [(2, 2, 3), (5, 5, 2), (6, 5, 1), (20, 20, 1), (20, 1, 1), (4, 4, 4), (4, 6, 225), (30,), (31,), (1,)],
    ids=str,
)
def test_awkward_shapes(engine, shape, dtype):
    with distfft.plan(shape, dtype) as fft:
        check_both_ways(fft)


@pytest.mark.mpi(min_size=4)
def test_ranks_holding_two_two_one_and_no_columns_with_a_scale(comm, engine):
    with distfft.plan((8, 5), complex, space=np.s_[:, 2 * comm.rank : 2 * comm.rank + 2]) as fft:
        assert fft.space.empty().shape == (8, [2, 2, 1, 0, 0][comm.rank])
        check_both_ways(fft, scale=0.1239)


def test_two_one_and_no_bricks_visit_each_element_once(comm, engine, rng):
    bricks = [np.s_[:2], np.s_[2:, :3], np.s_[2:, 3:]]
    mine = [brick for brick, owner in zip(bricks, (0, 0, 1 % comm.size), strict=True) if owner == comm.rank]
    whole, (i, j) = draw_values(rng, (7, 5), complex), np.indices((7, 5))

    def number(value, at, data):
        return value + 5 * at.index[0] + at.index[1]

    with distfft.plan(whole.shape, complex, space=mine) as fft:
        result = fft.forward(parts(fft.space, whole), load=number, store=number)
        assert_holds(fft.spectrum, result, np.fft.fftn(whole + 5 * i + j) + 5 * i + j)


def test_scale_and_load_are_applied_once_not_once_per_stage(engine, rng):
    whole = draw_values(rng, (12, 6, 8), complex)
    with distfft.plan(whole.shape, complex, spectrum=distfft.Grid(1, -1, 1)) as fft:
        result = fft.forward(parts(fft.space, whole), scale=3, load=lambda value, at, data: 2 * value)
        assert_holds(fft.spectrum, result, 6 * np.fft.fftn(whole))


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("batch", range(3))
def test_ghost_cells_and_the_batch_axis_in_every_position(engine, rng, order, batch):
    whole, axes = draw_values(rng, (9, 10, 11), float), [axis for axis in range(3) if axis != batch]
    with distfft.plan(whole.shape, float, axes=axes) as fft:
        x, y = (
            np.array(np.pad(a, 2, constant_values=9), order=order)
            for a in (parts(fft.space, whole), fft.spectrum.empty())
        )
        inside = np.s_[2:-2, 2:-2, 2:-2]
        assert_holds(fft.spectrum, fft.forward(x[inside], y[inside]), np.fft.rfftn(whole, axes=axes))
        assert_holds(fft.space, fft.inverse(y[inside], x[inside]), whole)
        x[inside] = y[inside] = 9
        assert (x == 9).all()
        assert (y == 9).all()


def test_three_runs_with_one_rank_delayed(comm, engine, rng):
    whole = draw_values(rng, (20, 18, 16), complex)
    with distfft.plan(whole.shape, complex, spectrum="any") as fft:
        results = []
        for run in range(3):
            time.sleep(0.02 * (comm.rank == run % comm.size))
            results.append(fft.forward(parts(fft.space, whole)))
            fft.forward(parts(fft.space, 0 * whole))
    assert_holds(fft.spectrum, results[0], np.fft.fftn(whole))
    assert len({np.asarray(result).tobytes() for result in results}) == 1


def test_inverse_real_of_a_spectrum_that_is_not_hermitian(engine):
    spectrum = np.array([0, 1j, 2j, 3j, 4j])
    with distfft.plan((8,), float) as fft:
        assert_holds(fft.space, fft.inverse(parts(fft.spectrum, spectrum)), np.fft.irfft(spectrum, 8))
    with distfft.plan((4, 4), float) as fft:
        check_both_ways(fft)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("given", "planned"),
    [("i2", "f4"), ("u1", "c8"), ("?", "f8"), ("f2", "f4"), ("f4", "c16"), ("i8", "f8"), ("c8", "c16")],
)
@pytest.mark.parametrize("shape", [(2048,), (20, 33)], ids=str)
def test_safe_conversion_on_load(engine, rng, shape, given, planned):
    samples = rng.integers(0, 200, shape).astype(given)
    with distfft.plan(shape, planned) as fft:
        for order in "CF":
            x = np.array(parts(fft.space, samples), order=order)
            assert_holds(fft.spectrum, fft.forward(x), numpy_forward(samples.astype(planned)))


def test_a_plan_past_32_bits(comm):
    with distfft.plan(np.array([2048, 1024, 1024], np.int32), np.complex128) as fft:
        assert fft.space.shape == (2048, 1024, 1024)
        assert sum(comm.allgather(fft.workspace_bytes)) >= 2**35 or (comm.size == 1 and fft.backend != "cpu")


@pytest.mark.backends("cpu")
def test_a_cpp_callback_is_unloaded_with_its_plan():
    def libraries():
        gc.collect()
        return Path("/proc/self/maps").read_text().count("memfd:distfft ")

    source, before = "Tdata thrice(Tdata* buffer, size_t at, void*, void*) { return 3 * buffer[at]; }", libraries()
    with distfft.plan((4, 4), float, comm=distfft.NO_MPI) as fft:
        assert fft.forward(np.ones((4, 4)), load=distfft.SourceCallback(source, "thrice"))[0, 0] == 48
        assert libraries() > before
    assert libraries() == before


@pytest.mark.slow
def test_three_thousand_plans(comm, backend):
    if comm.size != 2:
        pytest.skip("once is enough")
    if not Path("/proc/self").exists():
        pytest.skip("counts resources through /proc")

    def resources():
        gc.collect()
        return len(list(Path("/proc/self/fd").iterdir())), Path("/proc/self/maps").read_text().count("distfft-")

    with distfft.plan((4, 4), complex) as fft:
        check_both_ways(fft)
    before = resources()
    for number in range(300 if backend.startswith("rocm") else 3000):
        fft = distfft.plan((4, 4), complex)
        result = fft.forward(np.ones((2, 4), complex))
        if number % 2:
            fft.close()
    assert np.asarray(result)[0, 0] == (16 if comm.rank == 0 else 0)
    del fft
    assert resources() <= before


def test_groups_with_their_own_plans_and_then_one_idles(comm, engine):
    last = comm.rank == comm.size - 1
    group = comm.Split(last)
    for shape in [(6, 5)] if last else [(7, 4, 3), (9, 8)]:
        with distfft.plan(shape, complex, comm=group) as fft:
            check_both_ways(fft)
    group.Free()


def test_unusual_inputs(engine, rng):
    row = draw_values(rng, (1, 1, 10), float)
    whole = draw_values(rng, (1, 12, 10), float)
    with distfft.plan(whole.shape, float, space=distfft.Grid(1, -1, 1)) as fft:
        a = parts(fft.space, whole)[0]
        for x in a[None], a[::-1].copy()[::-1][None], a.astype(">f8")[None], a[None].tolist():
            assert_holds(fft.spectrum, fft.forward(x), np.fft.rfftn(whole))
        expected = np.fft.rfftn(np.broadcast_to(row, whole.shape))
        assert_holds(fft.spectrum, fft.forward(np.broadcast_to(row, a[None].shape)), expected)


def test_the_last_of_axes_is_halved(engine):
    with distfft.plan((6, 4), float, axes=(1, 0)) as fft:
        assert fft.spectrum.shape == (4, 4)
        check_both_ways(fft, axes=(1, 0))


@pytest.mark.backends("cpu")
def test_one_thread_each(comm, engine, rng):
    if not Path("/proc/self").exists():
        pytest.skip("counts threads through /proc")
    import scipy.fft  # noqa: F401  (loading its BLAS starts that library's idle threads)

    with distfft.plan((4, 4), complex) as fft:
        check_both_ways(fft)
    threads = len(list(Path("/proc/self/task").iterdir()))
    whole = draw_values(rng, (2, 2**17), complex)
    with distfft.plan(whole.shape, complex) as fft:
        assert_close(fft.forward(parts(fft.space, whole)), np.fft.fftn(whole)[fft.spectrum.slices], np.fft.fftn(whole))
    assert len(list(Path(f"/proc/{os.getpid()}/task").iterdir())) == threads
