"""This rank's parts of whole arrays, which every rank draws from the same seed."""

import numpy as np
from drawing import assert_close, draw_values, numpy_forward, numpy_inverse


def as_list(local):
    return local if isinstance(local, list) else [local]


def parts(side, whole):
    return [whole[part].copy() for part in side.slices] if isinstance(side.slices, list) else whole[side.slices].copy()


def assert_holds(side, local, whole):
    for array, brick in zip(as_list(local), side.bricks, strict=True):
        assert array.dtype == side.dtype
        assert_close(array, whole[brick.slices], whole)


def check_both_ways(fft, axes=None, norm="backward", scale=1.0):
    """The spectrum given to the inverse is random, so for a real plan it is not Hermitian."""
    rng = np.random.default_rng(0)
    space, spectrum = (draw_values(rng, side.shape, side.dtype) for side in (fft.space, fft.spectrum))
    backward = numpy_inverse(spectrum, space.shape, space.dtype, axes, norm)
    for run, source, whole, target, expected in (
        (fft.forward, fft.space, space, fft.spectrum, numpy_forward(space, axes, norm)),
        (fft.inverse, fft.spectrum, spectrum, fft.space, backward),
    ):
        x = parts(source, whole)
        assert_holds(target, run(x, scale=scale), scale * expected)
        for after, before in zip(as_list(x), as_list(parts(source, whole)), strict=True):
            np.testing.assert_array_equal(after, before)
