"""Linear calls of a plan, each with the same map written for a framework's own FFT of the whole array."""

import numpy as np

import distfft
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


def like_scipy(xp, comm):
    """Pairs of a function of `distfft.fft` on slabs, and the framework's own on the whole array."""
    kernel, full = xp.asarray(np.arange(6.0).reshape(3, 2)), (SHAPE[0] + 2, SHAPE[1] + 1)
    functions = distfft.fft
    return [
        (
            lambda x: functions.rfftn(x, (9, 6), norm="ortho", comm=comm),
            lambda x: xp.fft.rfftn(x, (9, 6), norm="ortho"),
        ),
        (lambda x: functions.ifft(x, 5, 0, comm=comm), lambda x: xp.fft.ifft(x, 5, 0)),
        (lambda x: functions.irfft2(x * (1 + 2j), comm=comm), lambda x: xp.fft.irfft2(x * (1 + 2j))),
        (lambda x: functions.fftshift(x, comm=comm), xp.fft.fftshift),
        (lambda x: functions.idstn(functions.dstn(x, 3, comm=comm), 3, comm=comm), lambda x: x),
        (
            lambda x: functions.fftconvolve(x, kernel, comm=comm),
            lambda x: xp.fft.irfft2(xp.fft.rfft2(x, full) * xp.fft.rfft2(kernel, full), full),
        ),
    ]


def slab(whole, comm):
    """This rank's rows, or without a communicator all of them."""
    return whole if comm is None else whole[np.array_split(np.arange(len(whole)), comm.size)[comm.rank]]
