"""Chunks, combined messages, the single-precision wire, threads, NUMA domains and tuning."""

import json
import re
from functools import partial

import numpy as np
import pytest
import scipy.fft
from drawing import DTYPES, assert_close, draw, draw_axes, draw_shape, draw_values, numpy_forward
from shrinking import shrink_thresholds

import distfft
from distfft.api import planning, tuning
from distfft.runtime.specification import Choices
from distfft.testing import op_callback, random_bricks
from distfft.transport import cores, progress

pytestmark = pytest.mark.mpi
on_cpu = pytest.mark.backends("cpu")


def draw_plan(rng, comm, dtypes=DTYPES, **options):
    shape, dtype = draw_shape(rng), draw(rng, dtypes)
    axes = draw_axes(rng, len(shape))
    space = draw(rng, [None, random_bricks(shape, rng.integers(1000))])
    fft = distfft.plan(shape, dtype, axes=axes, space=space, spectrum=draw(rng, [None, "any"]), **options)
    return fft, draw_values(rng, shape, dtype), axes


def by_place(value, at, data):
    return value * (1 + at.index[0] % 2)


def check(fft, whole, axes, comm, precision=None, form=None):
    factor = 3 if form else 1 + np.indices(whole.shape)[0] % 2
    load = op_callback("multiply", 3, form) if form else by_place
    y = fft.forward(fft.space.scatter(whole), load=load)
    results = fft.spectrum.gather(y), fft.space.gather(fft.inverse(y))
    with distfft.together():
        if comm.rank == 0:
            for got, expected in zip(results, (numpy_forward(whole * factor, axes), whole * factor), strict=True):
                assert_close(got.astype(precision or got.dtype), expected)


@on_cpu
@pytest.mark.parametrize("seed", range(40))
def test_any_choices(seed, comm, engine, monkeypatch):
    rng = np.random.default_rng(seed)
    choices = Choices(**{name: draw(rng, values) for name, values in tuning.OPTIONS.items()})
    monkeypatch.setattr(planning, "Choices", lambda: choices)
    monkeypatch.setattr(progress, "SLICE_BYTES", draw(rng, [100, 3000]))
    shrink_thresholds(monkeypatch, rng)
    monkeypatch.setattr(cores, "numa_domain", lambda cpus: comm.rank // 2 - 1)
    fft, whole, axes = draw_plan(rng, comm, threads=draw(rng, [1, 2, 3]))
    with fft:
        check(fft, whole, axes, comm, form="source" if seed % 5 == 0 else None)


@pytest.mark.parametrize("seed", range(12))
def test_single_precision_on_the_wire(seed, comm, backend, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(planning, "Choices", partial(Choices, chunks=draw(rng, [1, 4]), combined=seed % 3 == 0))
    fft, whole, axes = draw_plan(rng, comm, DTYPES[1::2], wire="single", transport="mpi")
    with fft:
        check(fft, whole, axes, comm, np.complex64 if "single precision" in fft.explain() else None)


def test_single_precision_on_the_wire_with_a_real_spectrum(comm):
    whole = draw_values(np.random.default_rng(0), (12, 10), float)
    with distfft.plan(whole.shape, float, kinds=["dct2"] * 2, wire="single", transport="mpi") as fft:
        got, expected = np.asarray(fft.forward(whole[fft.space.slices])), scipy.fft.dctn(whole)
        np.testing.assert_allclose(got, expected[fft.spectrum.slices], rtol=0, atol=3e-7 * abs(expected).max())
        assert ("single precision" in fft.explain()) == (comm.size > 1)


def test_the_wire_halves_the_bytes_only_when_asked():
    job = {"shape": (256,) * 3, "dtype": complex, "ranks": 2, "spectrum": "any"}
    for wire, size in (None, 64), ("single", 32):
        sent = re.search(r"([\d.]+) MiB sent", distfft.explain(**job, transport="mpi", wire=wire))[1]
        assert size <= float(sent) < 1.04 * size  # rows are padded
    assert "single precision" not in distfft.explain(**job, wire="single")


@on_cpu
@pytest.mark.mpi(min_size=3)
def test_ranks_share_within_a_numa_domain(comm, monkeypatch):
    monkeypatch.setattr(cores, "numa_domain", lambda cpus: int(comm.rank == 2))
    fft = distfft.plan((12, 12), complex)
    group = fft._executor.spec.topology.group
    assert (group == group[2]).sum() == 1


@pytest.mark.slow
def test_tuning_agrees_and_is_remembered(comm, monkeypatch, tmp_path):
    folder = comm.bcast(tmp_path)
    monkeypatch.setattr(tuning, "cache_folder", lambda: folder)
    monkeypatch.setattr(tuning, "MOST_ROUNDS", 3)
    whole = draw_values(np.random.default_rng(0), (12, 10, 8), float)

    def tuned(shape=whole.shape):
        with distfft.plan(shape, float, spectrum="any", tune=True) as fft:
            assert len(set(comm.allgather(fft._executor.spec.choices))) == 1
            if shape == whole.shape:
                check(fft, whole, None, comm)
            return "tuning: measured" in fft.explain()

    assert [tuned(), tuned(), tuned((8, 8))] == [True, False, True]
    for file in folder.glob("tuning/*") if comm.rank == 0 else ():
        file.write_text(json.dumps({"route": "damaged"}))
    assert tuned()


@on_cpu
@pytest.mark.mpi(min_size=2)
def test_tuning_takes_what_is_fastest(comm, monkeypatch, tmp_path):
    def seconds(plan, communicator):
        return 1 + (plan._executor.spec.delivery.chunks != 4)

    monkeypatch.setattr(tuning, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(tuning, "_round_trip_seconds", seconds)
    assert "up to 4 chunks" in distfft.plan((64, 64), complex, transport="mpi", tune=True).explain()


@pytest.mark.parametrize(
    "option", [{"threads": 0}, {"threads": 1.5}, {"wire": "half"}, {"tune": "yes"}, {"timeout": -1}], ids=str
)
def test_a_bad_option_on_one_rank(option, comm):
    with pytest.raises(distfft.DistFFTError, match=f"{next(iter(option))}.* must be"):
        distfft.plan((4, 4), complex, **(option if comm.rank == comm.size - 1 else {}))


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("option", [{"wire": "single"}, {"tune": True}], ids=str)
def test_ranks_must_agree_on_an_option(option, comm):
    with pytest.raises(distfft.DistFFTError, match="disagree"):
        distfft.plan((4, 4), complex, **(option if comm.rank else {}))
