"""Several fields in one plan, and a rank's data split over its devices."""

import numpy as np
import pytest
from drawing import draw, draw_axes, draw_shape, draw_values, numpy_forward
from holding import assert_holds, check_both_ways, parts

import distfft
from distfft import Brick, Callback, CallbackConflictError, DistFFTError, Fields, Grid, LayoutError
from distfft.planner.steps import Start
from distfft.testing import assert_matches, random_bricks

pytestmark = pytest.mark.mpi
WHOLES = draw_values(np.random.default_rng(1), (3, 12, 6, 8), complex)


def times(value, at, data):
    return value * data["s"]


@pytest.mark.parametrize("seed", range(15))
def test_random_fields(engine, devices, seed):
    rng = np.random.default_rng(seed)
    shape, dtype = draw_shape(rng, 3000), draw(rng, "fD")
    axes, wholes = draw_axes(rng, len(shape)), draw_values(rng, (3, *shape), dtype)
    spectra = [numpy_forward(whole, axes) for whole in wholes]
    space, spectrum = (
        Fields(
            *(draw(rng, [None, "any", random_bricks(side, rng.integers(99), devices=min(devices, 2))]) for _ in wholes)
        )
        for side in (shape, spectra[0].shape)
    )
    with distfft.plan(
        shape, dtype, axes=axes, space=space, spectrum=spectrum, transport=draw(rng, [None, "mpi"])
    ) as fft:
        y = fft.forward(fft.space.scatter(list(wholes)))
        for field, local, expected in zip(fft.spectrum.fields, y, spectra, strict=True):
            assert_holds(field, local, expected)
        for field, local, expected in zip(fft.space.fields, fft.inverse(y), wholes, strict=True):
            assert_matches(field, local, expected, slack=2)


def test_fields_share_their_rounds_of_messages():
    def rounds(space):
        with distfft.plan(WHOLES.shape[1:], complex, space=space, transport="mpi") as fft:
            return sum(isinstance(step, Start) for step in fft._executor.spec.schedule.forward)

    assert rounds(Fields(None, None, None)) == rounds(None)


def test_each_output_may_overwrite_another_fields_input():
    with distfft.plan(WHOLES.shape[1:], complex, axes=[2], space=Fields(*[Grid(-1, 1, 1)] * 3)) as fft:
        x = fft.space.scatter(list(WHOLES))
        for field, local, whole in zip(fft.spectrum.fields, fft.forward(x, x[1:] + x[:1]), WHOLES, strict=True):
            assert_holds(field, local, np.fft.fft(whole))
        with pytest.raises(DistFFTError, match="overlap"):
            fft.forward(x, [x[0]] * 3)
        with pytest.raises(DistFFTError, match="each of 3 fields"):
            fft.forward(x[0])


def test_callback_lists_run_over_fields_and_then_bricks(comm, devices):
    if devices < 3:
        pytest.skip("needs three GPUs")
    layouts = [[Brick(np.s_[:4], 0), Brick(np.s_[4:], 1)], [Brick(np.s_[:7], 2), Brick(np.s_[7:], 0)]]
    own = comm.rank == 0
    with distfft.plan(WHOLES.shape[1:], complex, space=Fields(*(layout * own for layout in layouts))) as fft:
        x = [parts(field, whole) for field, whole in zip(fft.space.fields, WHOLES, strict=False)]
        load = [None, Callback(times, {"s": 2}), Callback(times, {"s": 3}), Callback(times, {"s": 5})] * own
        factors = np.array([[5] * 4 + [2] * 8, [3] * 7 + [5] * 5])[..., None, None]
        for field, local, whole in zip(
            fft.spectrum.fields, fft.forward(x, load=load), WHOLES[:2] * factors, strict=True
        ):
            assert_holds(field, local, np.fft.fftn(whole))
        with pytest.raises(CallbackConflictError, match=r"device 0 on rank 0: brick 0 .* brick 3"):
            fft.callback_map([times, None, None, times] * own)


def test_following_a_plan_with_fields():
    with distfft.plan((8, 6), float, spectrum=Fields("any", None)) as fft:
        assert distfft.plan((8, 6), float, spectrum=fft.spectrum).spectrum.slices == fft.spectrum.slices
    with pytest.raises(LayoutError, match="same number of fields"):
        distfft.plan((8, 6), float, space=Fields(None), spectrum=Fields(None, None))


@pytest.mark.parametrize("spectrum", [None, "any"])
def test_splitting_over_devices(devices, spectrum):
    count = min(devices, 3)
    with distfft.plan(WHOLES.shape[1:], complex, devices=count, spectrum=spectrum) as fft:
        check_both_ways(fft)
        assert [brick.device for brick in fft.space.bricks] == list(range(count))
        entries = fft.callback_map(load=Callback(times, {"s": 2}))
        assert len({id(entry.load_data) for entry in entries.values()}) == count
