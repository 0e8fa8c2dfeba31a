"""Arrays in Fortran order, which take passes of their own on one process."""

import numpy as np
import pytest
from drawing import DTYPES, assert_close, draw, draw_axes, draw_spectral_options, draw_values, spectral

import distfft
from distfft.cpu.backend import CpuBackend
from distfft.runtime.mirror import mirrored_steps
from distfft.testing import op_callback


@pytest.fixture(autouse=True)
def _several_passes(monkeypatch):
    monkeypatch.setattr(CpuBackend, "cache_bytes", 1500)


def weigh(value, at, data):
    return value * (1 + at.index[0] + 2 * at.index[-1])


def weighed(whole):
    index = np.indices(whole.shape)
    return whole * (1 + index[0] + 2 * index[-1])


@pytest.mark.parametrize("seed", range(30))
def test_random_transforms(seed):
    rng = np.random.default_rng(seed)
    shape, dtype = tuple(rng.integers(4, 14, rng.integers(3, 5)).tolist()), draw(rng, DTYPES)
    axes = draw_axes(rng, len(shape)) if seed % 3 == 0 else tuple(rng.permutation(len(shape)).tolist())
    options, x = draw_spectral_options(rng, shape, axes), np.asfortranarray(draw_values(rng, shape, dtype))

    def expected(values, inverse=False):
        return spectral(values, shape, dtype, axes, "backward", inverse=inverse, **options)

    with distfft.plan(shape, dtype, axes=axes, comm=distfft.NO_MPI, backend="cpu", **options) as fft:
        y = np.empty(fft.spectrum.shape, fft.spectrum.dtype, order=draw(rng, "FFC"))
        assert_close(fft.forward(x, y, load=weigh, store=weigh), weighed(expected(weighed(x))))
        assert_close(fft.inverse(y, np.empty_like(x), store=weigh), weighed(expected(y, inverse=True)))
        filtered = expected(weighed(expected(x)), inverse=True)
        assert_close(fft.filter(x, weigh, x), filtered)


def test_in_place_with_a_cpp_callback_in_the_plans_own_memory():
    x = np.asfortranarray(draw_values(np.random.default_rng(0), (9, 10, 12), np.dtype(complex)))
    expected = np.fft.fftn(3 * x)
    with distfft.plan(x.shape, x.dtype, comm=distfft.NO_MPI, backend="cpu") as fft:
        first, *_ = mirrored_steps(fft._executor.spec, "forward", x.shape)
        assert first.operations[0].length == 9
        assert_close(fft.forward(x, x, load=op_callback("multiply", 3, "source")), expected)
