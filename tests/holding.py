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
        assert_close(np.asarray(array), whole[brick.slices], whole)


class Mirror:
    """A host view's twin where the back end keeps its arrays, within a copy of all the memory around it."""

    def __init__(self, fft, device, view, *, on_host=False):
        self.array, self._memory = view, None
        if fft.backend != "cpu" and not on_host:
            base = view if view.base is None else view.base
            self._host = base.reshape(-1).view(np.uint8)
            self._memory = fft.buffer(base.nbytes, device)
            self._memory[...] = self._host
            address = self._memory.address + view.ctypes.data - base.ctypes.data
            self.array = self._memory.reinterpreted(address, view.shape, view.dtype, view.strides)

    def fetch(self):
        if self._memory is not None:
            self._host[...] = self._memory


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
