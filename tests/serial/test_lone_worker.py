"""The passes that one process chooses for its arrays: for Fortran order, and with the stage in the output."""

import numpy as np
import pytest
from drawing import DTYPES, assert_close, draw, draw_axes, draw_spectral_options, draw_values, spectral

import distfft
from distfft.cpu.backend import CpuBackend
from distfft.runtime.lone_worker import Variant, steps_for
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
        first, *_ = steps_for(Variant(mirrored=True), fft._executor.spec, "forward", x.shape)
        assert first.operations[0].length == 9
        assert_close(fft.forward(x, x, load=op_callback("multiply", 3, "source")), expected)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", [complex, float])
def test_the_output_holds_the_stage(order, dtype):
    x = np.array(draw_values(np.random.default_rng(0), (9, 10, 12), np.dtype(dtype)), order=order)
    with distfft.plan(x.shape, dtype, comm=distfft.NO_MPI, backend="cpu") as fft:
        y = np.empty(fft.spectrum.shape, complex, order=order)
        fft.forward(x, y)
        (stage := fft._executor.resources.memory).fill(0)
        assert_close(fft.forward(x, y), np.fft.fftn(x)[..., : y.shape[-1]])
        assert not stage.any() or (order, dtype) == ("F", float)


def test_arrays_of_one_layout_may_overlap_in_any_way_from_call_to_call():
    shape, rng = (9, 10, 12), np.random.default_rng(0)
    with distfft.plan(shape, complex, comm=distfft.NO_MPI, backend="cpu") as fft:
        for distance in [1080] * 4 + [0] * 4 + rng.choice([0, 4, 500, 1080, -4, -500], 40).tolist():
            memory = draw_values(rng, (4000,), np.dtype(complex))
            x, out = (memory[start : start + 1080].reshape(shape) for start in (1000, 1000 + distance))
            expected = np.fft.fftn(x)
            assert_close(fft.forward(x, out), expected)


def test_a_store_may_read_what_the_output_held():
    source = """__device__ void accumulate(Tdata* buffer, size_t offset, Tdata value, void*, void*) {
        buffer[offset].x += value.x, buffer[offset].y += value.y;
    }"""
    x, before = draw_values(np.random.default_rng(0), (2, 9, 10, 12), np.dtype(complex))
    with distfft.plan(x.shape, complex, comm=distfft.NO_MPI, backend="cpu") as fft:
        fft.forward(x, out := np.empty_like(x))
        table = distfft.Callback(lambda value, at, data: value + data["old"][at.local], {"old": out})
        for store in [distfft.SourceCallback(source, "accumulate"), table] * 3:
            out[...] = before
            assert_close(fft.forward(x, out, store=store), before + np.fft.fftn(x))


@pytest.mark.parametrize("dtype", "dD")
def test_a_scale_in_place_reaches_each_element_once(dtype):
    for length in range(1, 80, 3):
        inner = np.ones((14, length + 2), dtype)[1:-1, 1:-1]
        with distfft.redistribution(inner.shape, dtype, None, None, comm=distfft.NO_MPI) as move:
            assert (move.forward(inner, inner, scale=2.0) == 2).all()
