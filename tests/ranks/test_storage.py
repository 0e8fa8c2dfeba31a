"""Half precision and planar data."""

import numpy as np
import pytest
from drawing import draw_values
from holding import Mirror, assert_holds, parts

import distfft
from distfft import CallbackError, DistFFTError, Planar, complex32, from_half, to_half
from distfft.testing import assert_matches, random_bricks, reference

pytestmark = pytest.mark.mpi


@pytest.mark.parametrize("dtype", [np.float16, complex32], ids=["real", "complex"])
@pytest.mark.parametrize("shape", [(9, 10, 7), (33,), (6, 64)], ids=str)
def test_half_precision(engine, dtype, shape):
    real, rng = dtype is np.float16, np.random.default_rng(0)
    whole = to_half(draw_values(rng, shape, float if real else complex))
    with distfft.plan(shape, dtype, norm="ortho", space=random_bricks(shape, 1), spectrum="any") as fft:
        assert (fft.space.dtype, fft.spectrum.dtype, "complex32" in fft.explain()) == (dtype, complex32, True)
        y = fft.forward(fft.space.scatter(whole), store=lambda value, at, data: value * 2)
        assert_matches(fft.spectrum, y, 2 * reference(whole, norm="ortho"))
        assert_matches(fft.space, fft.inverse(y, scale=0.5), from_half(whole), slack=2)


@pytest.mark.parametrize("dtype", ["float16", "complex32"])
def test_half_precision_does_not_overflow_between_stages(dtype):
    with distfft.plan((64, 64, 64), dtype, norm="forward") as fft:
        result = fft.spectrum.gather(fft.forward(fft.space.scatter(np.ones((64, 64, 64), np.int8))))
    assert result is None or (from_half(result)[0, 0, 0], np.count_nonzero(from_half(result))) == (1, 1)


def test_every_half_is_converted_as_numpy_does(comm):
    if comm.size > 1:
        pytest.skip("concerns the kernels alone")
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)[:, None]
    with np.errstate(all="ignore"):
        for factor in 1, 1 + 2**-11, 0.75, 1.5:  # ties, subnormals and overflow
            with distfft.plan(halves.shape, "complex32", axes=[1]) as fft:
                result = np.asarray(fft.forward(halves, scale=factor))["real"]
            np.testing.assert_array_equal(result, (halves.astype(np.float32) * np.float32(factor)).astype(np.float16))


def test_a_half_plan_refuses_what_it_would_round():
    with distfft.plan((4, 4), "complex32") as fft, pytest.raises(DistFFTError, match="safely to the plan's complex32"):
        fft.forward(parts(fft.space, np.ones((4, 4), np.complex64)))


@pytest.mark.backends("gpu")
def test_complex_halves_pass_through_dlpack():
    class CppCallback:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    with distfft.plan((4, 4), "complex32") as fft:
        x, y = fft.space.empty(), fft.spectrum.empty()
        x[...] = 1j
        fft.forward(CppCallback(x), CppCallback(y))
        assert_matches(fft.spectrum, y, reference(np.full((4, 4), 1j)))


@pytest.mark.parametrize("on_host", [False, True])
def test_planar_data_in_place_and_out_of_place(on_host):
    whole = draw_values(np.random.default_rng(0), (10, 6, 4), complex)
    with distfft.plan(whole.shape, complex) as fft:
        planes = [parts(fft.space, plane) for plane in (whole.real, whole.imag)]
        x = Planar(*(Mirror(fft, fft.space.bricks[0].device, plane, on_host=on_host).array for plane in planes))
        assert_holds(fft.spectrum, fft.forward(x), np.fft.fftn(whole))
        assert fft.forward(x, x) is x
        assert_holds(fft.spectrum, np.asarray(x.real) + 1j * np.asarray(x.imag), np.fft.fftn(whole))
        assert_matches(fft.spectrum, x, np.fft.fftn(whole))
        with pytest.raises(CallbackError, match="planar"):
            fft.inverse(x, store=lambda value, at, data: value)
        with pytest.raises(DistFFTError, match="overlap"):
            fft.forward(x, Planar(x.real, x.real))
    with distfft.plan(whole.shape, float) as fft, pytest.raises(DistFFTError, match="the space side is real"):
        fft.forward(x)
