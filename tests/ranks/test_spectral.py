"""Filters, truncated spectra, zero padding, and cosine and sine axes, against SciPy."""

import re

import numpy as np
import pytest
import scipy.fft
from drawing import DTYPES, assert_close, draw, draw_axes, draw_shape, draw_spectral_options, draw_values, spectral
from holding import as_list, assert_holds, parts
from shrinking import shrink_thresholds

import distfft
from distfft.api import planning
from distfft.planner.problem import KINDS
from distfft.runtime.specification import Choices
from distfft.testing import op_callback, random_bricks

pytestmark = pytest.mark.mpi


def damp(value, at, data):
    return value / (1 + data["rate"] * abs(at.freq[0])) + 0.125 * at.index[-1] * value


def damped(whole, fft, axes, kinds):
    fourier = [axis for axis, kind in zip(axes, kinds, strict=True) if kind == "fft"]
    signed = 0 in (fourier if fft.space.dtype.kind == "c" else fourier[:-1])
    index, length = np.indices(whole.shape), len(whole)
    freq = np.where(signed & (2 * index[0] >= length), index[0] - length, index[0])
    return damp(whole, distfft.Position(index, (freq,), ()), {"rate": 0.25})


def assert_near(side, local, expected, scale):
    """Dropping modes may leave a result far smaller than the terms that made it."""
    for array, brick in zip(as_list(local), side.bricks, strict=True):
        assert array.dtype == side.dtype
        assert_close(np.asarray(array), expected[brick.slices], scale)


@pytest.mark.parametrize("seed", range(60))
def test_random_plans(seed, comm, devices, engine, monkeypatch):
    rng = np.random.default_rng([seed, comm.size])
    if rng.random() < 0.5:
        shrink_thresholds(monkeypatch, rng)
    choices = Choices(chunks=draw(rng, [1, 4]), combined=rng.random() < 0.2)
    monkeypatch.setattr(planning, "Choices", lambda: choices)
    shape, dtype, norm = draw_shape(rng), draw(rng, DTYPES), draw(rng, ["backward", "ortho", "forward", "none"])
    axes = draw_axes(rng, len(shape))
    options = draw_spectral_options(rng, shape, axes)
    layouts = {
        "space": draw(rng, [None, random_bricks(shape, seed, devices=devices)]),
        "spectrum": draw(rng, [None, "any"]),
    }
    running = {"transport": draw(rng, [None, "mpi"]), "threads": draw(rng, [1, 2])}

    def transform(values, inverse=False, **changes):
        return spectral(values, shape, dtype, axes, norm, inverse=inverse, **options | changes)

    with distfft.plan(shape, dtype, axes=axes, norm=norm, **options, **layouts, **running) as fft:
        space, spectrum = (draw_values(rng, side.shape, side.dtype) for side in (fft.space, fft.spectrum))
        callback, lengths = distfft.Callback(damp, {"rate": 0.25}), options["s"]
        there, full = transform(space), transform(space, modes=lengths)
        assert_near(fft.spectrum, fft.forward(parts(fft.space, space)), there, full)
        back = transform(damped(spectrum, fft, axes, options["kinds"]), inverse=True)
        assert_holds(fft.space, fft.inverse(parts(fft.spectrum, spectrum), load=callback), back)

        x = fft.space.scatter(space)
        filtered, unabridged = (
            transform(damped(each, fft, axes, options["kinds"]), True, modes=kept)
            for each, kept in ((there, options["modes"]), (full, lengths))
        )
        assert_near(fft.space, fft.filter(x, callback), filtered, 2 * unabridged)  # two transforms' errors
        assert fft.filter(x, callback, x) is x
        assert_near(fft.space, x, filtered, 2 * unabridged)


@pytest.mark.parametrize("seed", range(16))
def test_random_plans_in_generated_kernels(seed, comm, backend, monkeypatch):
    """The first axis goes last, so it is the one whose way there and back share a kernel."""
    rng = np.random.default_rng([seed, comm.size])
    if rng.random() < 0.5:
        shrink_thresholds(monkeypatch, rng)
    length = [512, 60, 1000, 16, 384, 126, 2048, 64][seed % 8]
    shape, dtype = (length, *draw(rng, [(36,), (64,), (3, 40)])), draw(rng, DTYPES)
    axes = (0, len(shape) - 1)[:: draw(rng, [1, -1]) if seed >= 8 else 1]
    s = [shape[axis] for axis in axes]
    modes = [length * draw(rng, [2, 3]) // 3 if seed >= 8 else length for length in s]
    options = {"kinds": ("fft", "fft"), "modes": modes, "s": s}
    if seed % 3 == 1:
        shape = tuple(length // 2 + draw(rng, [0, 1]) if axis in axes else length for axis, length in enumerate(shape))
    engine = draw(rng, ["auto", "generated"]) if backend in ("cpu", "cuda") else "generated"
    with distfft.plan(shape, dtype, axes=axes, engine=engine, threads=draw(rng, [1, 2]), **options) as fft:
        whole = draw_values(rng, shape, dtype)
        x, there = fft.space.scatter(whole), spectral(whole, shape, dtype, axes, "backward", inverse=False, **options)
        assert_holds(fft.spectrum, fft.forward(x), there)
        changed = damped(there, fft, axes, options["kinds"])
        back = spectral(changed, shape, dtype, axes, "backward", inverse=True, **options)
        assert_near(fft.space, fft.filter(x, distfft.Callback(damp, {"rate": 0.25})), back, 2 * back)


@pytest.mark.parametrize("norm", ["backward", "ortho"])
@pytest.mark.parametrize("kind", KINDS[1:])
def test_each_kind_is_scipys(kind, norm):
    whole = draw_values(np.random.default_rng(0), (9, 12), float)
    with distfft.plan(whole.shape, float, kinds=(kind, kind), norm=norm) as fft:
        y = fft.forward(fft.space.scatter(whole))
        assert fft.spectrum.dtype == np.float64
        assert_holds(fft.spectrum, y, getattr(scipy.fft, kind[:3] + "n")(whole, int(kind[3]), norm=norm))
        assert_holds(fft.space, fft.inverse(y), whole)


def test_the_last_fourier_axis_is_halved_and_frequencies_follow():
    fft = distfft.plan((6, 8, 10), float, kinds=("dst1", "fft", "dct2"))
    assert (fft.spectrum.shape, fft.spectrum.dtype) == ((6, 5, 10), complex)
    assert all(map(np.array_equal, fft.spectrum.frequencies(), fft.spectrum.indices()))


def test_modes_hold_the_full_transforms_values():
    whole = draw_values(np.random.default_rng(0), (8, 12, 10), float)
    with distfft.plan(whole.shape, float, modes=(5, 9, 7)) as fft:
        assert fft.spectrum.shape == (5, 9, 4)
        expected = np.fft.rfftn(whole)
        assert_close(np.asarray(fft.forward(fft.space.scatter(whole))), expected[fft.spectrum.frequencies()], expected)


@pytest.mark.parametrize("dtype", [float, complex])
def test_a_real_field_stays_real_with_even_modes(dtype):
    whole = draw_values(np.random.default_rng(0), (9, 12, 6), float)
    k = np.ix_(*(np.fft.fftfreq(n, 1 / n) for n in whole.shape))
    expected = np.fft.ifftn(np.fft.fftn(whole) * ((abs(k[0]) < 3) & (abs(k[1]) < 4) & (abs(k[2]) < 2)))
    assert abs(expected.imag).max() < 1e-15
    with distfft.plan(whole.shape, dtype, modes=(6, 8, 4)) as fft:
        assert_holds(fft.space, fft.inverse(fft.forward(fft.space.scatter(whole))), expected.real)


def test_dropped_modes_are_not_sent():
    job = {"shape": (384,) * 3, "dtype": complex, "ranks": 2, "spectrum": "any", "transport": "mpi"}
    sent = [
        float(distfft.explain(**job, modes=modes).split(" MiB sent")[0].split()[-1]) for modes in (None, (256,) * 3)
    ]
    assert sent[1] / sent[0] == pytest.approx(4 / 9, abs=0.01)


def test_padding_is_numpys_and_gives_a_linear_convolution():
    whole, kernel = draw_values(np.random.default_rng(0), (2, 3, 9, 6), float)
    with distfft.plan(whole.shape, float, s=(17, -1), spectrum="any") as fft:
        expected = np.fft.rfftn(whole, (17, 6), (1, 2))
        assert_holds(fft.spectrum, fft.forward(fft.space.scatter(whole)), expected)
    with distfft.plan((9,), float, s=[17], box=4.5, spectrum="any") as fft:
        x, response = fft.space.scatter(whole[0, :, 0]), np.fft.rfft(kernel[0, :, 0], 17)[fft.spectrum.slices]
        result = fft.filter(x, distfft.Callback(by_table, {"table": response}))
        assert_holds(fft.space, result, np.convolve(whole[0, :, 0], kernel[0, :, 0])[:9])
        np.testing.assert_allclose(
            fft.spectrum.wavenumbers()[0], 2 * np.pi * np.fft.rfftfreq(17, 0.5)[fft.spectrum.slices]
        )


def test_padding_is_neither_stored_nor_sent():
    job = {"dtype": complex, "ranks": 2, "spectrum": "any", "transport": "mpi"}
    texts = distfft.explain((128,) * 3, s=(256,) * 3, **job), distfft.explain((256,) * 3, **job)
    assert "fft along axis 0 padded to 256" in texts[0]
    for pattern in r"([\d.]+) MiB sent", r"workspace per rank: ([\d.]+) MiB":
        implicit, explicit = (float(re.search(pattern, text)[1]) for text in texts)
        assert implicit <= 0.55 * explicit


def test_padding_with_a_shorter_batch():
    whole = draw_values(np.random.default_rng(0), (4, 6), complex)
    with distfft.plan(whole.shape, complex, s=[10]) as fft:
        x, y = fft.space.scatter(whole), fft.spectrum.zeros()
        pack = {fft.space.uids: x, fft.spectrum.uids: y}
        shapes = {uid: ((3, array.shape[1]), None) for uid, array in pack.items()}
        fft.execute(pack, overrides=shapes)
        assert_holds(fft.spectrum, y, np.fft.fft(whole, 10) * [[1], [1], [1], [0]])


def by_table(value, at, data):
    return value * data["table"][at.local]


def test_a_filter_reads_local_tables_only_with_a_free_spectrum():
    whole = draw_values(np.random.default_rng(0), (12, 10, 8), float)
    with distfft.plan(whole.shape, float, spectrum="any") as fft:
        table = draw_values(np.random.default_rng(1), fft.spectrum.shape, float)
        callback = distfft.Callback(by_table, {"table": table[fft.spectrum.slices]})
        expected = np.fft.irfftn(np.fft.rfftn(whole) * table)
        assert_holds(fft.space, fft.filter(fft.space.scatter(whole), callback), expected)
    with distfft.plan(whole.shape, float) as fft, pytest.raises(distfft.CallbackError, match='spectrum="any"'):
        fft.filter(fft.space.empty(), callback)


def test_a_filter_on_fields_and_in_half():
    whole = distfft.to_half(draw_values(np.random.default_rng(0), (12, 10), float))
    with distfft.plan(whole.shape, np.float16, space=distfft.Fields(None, distfft.Grid(1, -1))) as fft:
        results = fft.filter(fft.space.scatter([whole, -whole]), lambda value, at, data: 2 * value)
        for result, slices, factor in zip(results, fft.space.slices, (2, -2), strict=True):
            np.testing.assert_allclose(np.asarray(result), factor * whole[slices], atol=1e-6)


@pytest.mark.parametrize(
    "mistake",
    [None, [damp], op_callback("add", 1, "source"), lambda value, at, data: data["x"]],
    ids=["none", "list", "source", "key"],
)
def test_a_bad_filter_on_one_rank_reaches_all_and_spoils_nothing(mistake, comm):
    with distfft.plan((8, 8), complex) as fft:
        x, good = fft.space.scatter(np.ones((8, 8))), distfft.Callback(damp, {"rate": 1.0})
        with pytest.raises(distfft.CallbackError):
            fft.filter(x, mistake if comm.rank == 0 else good, x)
        assert_holds(fft.space, fft.filter(x, good), np.ones((8, 8)))
    with pytest.raises(distfft.DistFFTError, match="closed"):
        fft.filter(x, good)


@pytest.mark.parametrize(
    "options",
    [
        {"modes": (4,)},
        {"modes": (0, 1)},
        {"modes": (9, 1)},
        {"s": (7, 1)},
        {"s": (8,), "axes": (0, 1)},
        {"s": (8, 1.5)},
        {"kinds": "dct2"},
        {"kinds": ("fft", "dct5")},
        {"kinds": ("fft", "dct1")},
    ],
    ids=str,
)
def test_bad_options(options):
    with pytest.raises(distfft.DistFFTError, match=r"\bs must|modes must|kinds must|dct1 needs"):
        distfft.plan((8, 1), float, **options)
