"""Linear calls of a plan, each with the same map written for a framework's own FFT of the whole array."""

import numpy as np

from distfft import Callback

SHAPE = (6, 4)
WINDOW = np.linspace(1, 2, SHAPE[0])
ROWS = np.arange(SHAPE[0])[:, None]


def windowed(value, at, data):
    return value * data["window"][at.index[0]]


def twisted(value, at, data):
    """Linear over the real numbers only."""
    return np.where(at.index[0] > 0, (2 + 1j) * value / at.index[0] - value.conj() * 1j, 0)


def calls(fft, xp):
    """By name: the source and target sides, distfft's call, and the reference. `xp` is torch or jax.numpy."""
    space, spectrum, window = fft.space, fft.spectrum, Callback(windowed, {"window": WINDOW})
    prefix = "r" * (space.dtype.kind == "f")
    forward, backward = getattr(xp.fft, f"{prefix}fftn"), getattr(xp.fft, f"i{prefix}fftn")

    def twist(y):
        return xp.asarray(ROWS > 0) * ((2 + 1j) * y / xp.asarray(np.maximum(ROWS, 1) * 1.0) - xp.conj(y) * 1j)

    return {
        "forward": (space, spectrum, fft.forward, forward),
        "inverse": (spectrum, space, lambda y: fft.inverse(y, scale=3), lambda y: 3 * backward(y, SHAPE)),
        "callbacks": (
            space,
            spectrum,
            lambda x: fft.forward(x, load=window, store=twisted),
            lambda x: twist(forward(x * xp.asarray(WINDOW[:, None]))),
        ),
        "filter": (space, space, lambda x: fft.filter(x, twisted), lambda x: backward(twist(forward(x)), SHAPE)),
    }


CALLS = ["forward", "inverse", "callbacks", "filter"]
