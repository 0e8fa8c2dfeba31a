"""Times the cost of a call: each interface on a line of 16 points, with another array each time, beside numpy.fft.

python benchmarks/calls.py
"""

import statistics
import timeit
from collections.abc import Callable

import numpy as np

import distfft
import distfft.fft

LINES = list(np.random.default_rng(0).random((200, 16)) + 0j)


def microseconds(call: Callable[[np.ndarray], object]) -> float:
    return timeit.timeit(lambda: list(map(call, LINES)), number=1) / len(LINES) * 1e6


def main() -> None:
    fft, out = distfft.plan((16,), np.complex128), np.empty(16, np.complex128)
    window = distfft.Callback(lambda value, at, data: value * data["w"][at.index[0]], {"w": np.hanning(16)})
    source, target = fft.space.uids, fft.spectrum.uids
    calls = {
        "numpy.fft.fft": np.fft.fft,
        "forward into out": lambda x: fft.forward(x, out),
        "forward": fft.forward,
        "inverse": fft.inverse,
        "forward with a table": lambda x: fft.forward(x, load=window),
        "filter with a table": lambda x: fft.filter(x, window),
        "execute": lambda x: fft.execute({source: x, target: out}),
        "distfft.fft.fft": distfft.fft.fft,
    }
    rounds = [list(map(microseconds, calls.values())) for _ in range(31)]
    for name, times in zip(calls, zip(*rounds, strict=True), strict=True):
        ratio = statistics.median(time / each[0] for time, each in zip(times, rounds, strict=True))
        print(f"{name:22}{statistics.median(times):7.1f} us{ratio:6.1f}x")


if __name__ == "__main__":
    main()
