import re
from functools import partial

import numpy as np
import pytest
from drawing import DTYPES, draw, draw_values, numpy_forward, numpy_inverse, spectral
from holding import assert_holds, check_both_ways, parts

import distfft
from distfft.planner import four_step
from distfft.testing import op_callback, random_bricks

pytestmark = [pytest.mark.mpi(min_size=2), pytest.mark.backends("cpu", "cuda", "rocm")]
ADDING = "__device__ void store(Tdata* buffer, size_t offset, Tdata value, void*, void*) { buffer[offset] += value; }"
COUNTING = "__device__ Tdata load(Tdata* buffer, size_t offset, void*, void*) { return buffer[offset] += Treal(1); }"


@pytest.fixture(autouse=True)
def _short_lines_too(monkeypatch):
    monkeypatch.setattr(four_step, "LEAST_LENGTH", 16)


def ramp(value, at, data):
    return value * (1 + at.index[-1] % 3)


def ramp_of(whole):
    return whole * (1 + np.arange(whole.shape[-1]) % 3)


@pytest.mark.parametrize("seed", range(24))
def test_random_lines(seed, comm, engine):
    rng = np.random.default_rng([seed, comm.size])
    length, dtype = [1024, 1009, 30 * 37, 2 * 503, 17, 41**2][seed % 6], draw(rng, DTYPES)
    shape, axes = draw(rng, [((length,), (0,)), ((1, length), (0, 1)), ((length, 2), (0,))][: 2 + (comm.size > 3)])
    bricks = draw(rng, [None, None, random_bricks(shape, seed)])
    options = {"space": bricks, "spectrum": draw(rng, [None, "any"]), "transport": draw(rng, [None, "mpi"])}
    with distfft.plan(shape, dtype, axes=axes, **options) as fft:
        assert bricks is not None or "stays spread" in fft.explain()
        check_both_ways(fft, axes, scale=0.5)
        whole = draw_values(rng, shape, dtype)
        expected = numpy_forward(ramp_of(whole), axes)
        y = fft.forward(
            parts(fft.space, whole), load=ramp, store=op_callback("multiply", 2, "source", direction="store")
        )
        assert_holds(fft.spectrum, y, 2 * expected)
        y = fft.forward(parts(fft.space, whole), store=ramp)
        assert_holds(fft.spectrum, y, ramp_of(numpy_forward(whole, axes)))


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "length"), [(complex, 1200), (float, 1200), (complex, 1201), (float, 1201)])
def test_a_padded_line_stays_spread(dtype, length):
    whole = draw_values(np.random.default_rng(0), (701,), dtype)
    with distfft.plan(whole.shape, dtype, s=[length]) as fft:
        assert "stays spread" in fft.explain()
        assert_holds(
            fft.spectrum, fft.forward(parts(fft.space, whole)), numpy_forward(np.pad(whole, (0, length - 701)))
        )
        spectrum = draw_values(np.random.default_rng(1), fft.spectrum.shape, complex)
        assert_holds(
            fft.space, fft.inverse(parts(fft.spectrum, spectrum)), numpy_inverse(spectrum, [length], dtype)[:701]
        )


@pytest.mark.parametrize("length", [32 * 32, 33 * 32, 34 * 33, 35 * 33])
def test_a_real_line_stores_and_loads_each_mode_once_and_has_real_ends(length):
    whole, ends = draw_values(np.random.default_rng(0), (length,), float), [0, length // 2][: 2 - length % 2]
    expected, bricks = np.fft.rfft(whole), random_bricks((length // 2 + 1,), length)
    with distfft.plan((length,), float, spectrum=bricks) as fft:
        assert "rfft along axis 0" in fft.explain()
        y = parts(fft.spectrum, np.ones_like(expected))
        fft.forward(parts(fft.space, whole), y, store=distfft.SourceCallback(ADDING, "store"))
        assert_holds(fft.spectrum, y, expected + 1)
        y = fft.spectrum.empty()  # on the device, since a GPU would count in a copy of a host array
        fft.forward(parts(fft.space, whole - (np.arange(length) == 0)), y)
        assert_holds(fft.space, fft.inverse(y, load=distfft.SourceCallback(COUNTING, "load")), whole)
        assert_holds(fft.spectrum, y, expected)
        fft.forward(parts(fft.space, np.nan * whole))  # which leaves NaN in the workspace
        expected.imag[ends] = np.nan
        assert_holds(fft.space, fft.inverse(parts(fft.spectrum, expected)), whole)
        y = fft.spectrum.gather(fft.forward(parts(fft.space, whole)))
        assert y is None or not y.imag[ends].any()


@pytest.mark.parametrize("length", [1200, 1201])
def test_in_place_strided_and_filtered(length):
    whole = draw_values(np.random.default_rng(0), (length,), complex)
    with distfft.plan((length,), complex) as fft:
        x = np.repeat(whole[fft.space.slices], 2)[::2]
        assert_holds(fft.spectrum, fft.forward(x, x), np.fft.fft(whole))
        assert_holds(fft.space, fft.inverse(x, x), whole)
        assert_holds(fft.space, fft.filter(x, lambda value, at, data: 2 * value), 2 * whole)


@pytest.mark.backends("cpu")
@pytest.mark.mpi(min_size=2)
def test_a_filter_on_lopsided_bricks_that_cannot_share_memory(comm, monkeypatch):
    monkeypatch.setenv("DISTFFT_SHM_DIR", "/nowhere")
    whole, cuts = draw_values(np.random.default_rng(0), (2**16, 3), complex), [0, 65000, *[2**16] * comm.size]
    own = np.s_[cuts[comm.rank] : cuts[comm.rank + 1]]
    with distfft.plan(whole.shape, complex, axes=[0], s=[70000], space=own, spectrum="any") as fft:
        assert_holds(fft.space, fft.filter(whole[own], lambda value, at, data: 2 * value), 2 * whole)


@pytest.mark.parametrize(
    ("length", "dtype", "shares"), [(2**30, complex, 2.2), (2**30, float, 1.2), (2**30 - 35, complex, 13)]
)
def test_memory_stays_distributed(length, dtype, shares):
    text = distfft.explain((length,), dtype, ranks=256, ranks_per_node=16)
    assert float(re.search(r"workspace per rank: ([\d.]+) MiB", text)[1]) <= shares * 64


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_truncated_lines_and_fields_stay_spread(seed, comm):
    rng = np.random.default_rng([seed, comm.size])
    length, dtype = draw(rng, [1024, 1009, 30 * 37]), DTYPES[seed % 4]
    modes = draw(rng, [length, length - 1, length // 2, 2 * length // 3 + 1, 2, 1])
    layouts = [None, random_bricks((length,), seed), None][: 1 + seed % 3]
    wholes = [1 + draw_values(rng, (length,), dtype) for _ in layouts]  # so that a lone zero mode is not small
    options = {"space": distfft.Fields(*layouts), "transport": draw(rng, [None, "mpi"])}
    expected = partial(spectral, shape=(length,), dtype=dtype, axes=(0,), norm="backward", kinds=["fft"], modes=[modes])
    with distfft.plan((length,), dtype, modes=[modes], **options) as fft:
        assert "stays spread" in fft.explain()
        spectra = [draw_values(rng, fft.spectrum.shape, fft.spectrum.dtype) for _ in layouts]
        for transform, source, target, givens in (
            (fft.forward, fft.space, fft.spectrum, wholes),
            (fft.inverse, fft.spectrum, fft.space, spectra),
        ):
            results = transform(list(map(parts, source.fields, givens)), load=ramp)
            for side, result, given in zip(target.fields, results, givens, strict=True):
                assert_holds(side, result, expected(ramp_of(given), inverse=source is fft.spectrum))
