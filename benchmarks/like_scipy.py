"""Times `distfft.fft` against `scipy.fft` on as many threads, with the result allocated, and padding against none.

    python benchmarks/like_scipy.py [--workers 1] [--seed 0] [--draws 14]

The contestants take turns, and each time is the least of several rounds. The large shapes are drawn at random.
"""

import argparse
import statistics
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import scipy.fft
import scipy.signal

import distfft.fft

ROUNDS, ROUND_SECONDS = 5, 0.01
NAMES = ("fftn", "ifftn", "rfftn", "irfftn", "dctn", "fft", "rfft")
SMALL = [
    ("fft", (16,), "D"), ("fft", (16,), "d"), ("ifft", (64,), "F"), ("rfft", (16,), "d"), ("irfft", (9,), "D"),
    ("dct", (16,), "d"), ("fft", (97,), "D"), ("fft", (128,), "D"), ("rfft", (300,), "d"), ("fft", (1000,), "D"),
    ("fft", (1009,), "D"), ("dct", (1024,), "d"), ("rfft", (4096,), "f"), ("fft2", (8, 8), "D"), ("fft", (4, 100), "D"),
]  # fmt: skip

Work = tuple[str, tuple[int, ...], str]


def ratio(label: str, theirs: Callable[[], Any], ours: Callable[[], Any]) -> float:
    ours()
    count = max(1, int(ROUND_SECONDS / min(timeit.repeat(theirs, number=1, repeat=2))))
    rounds = [[timeit.timeit(run, number=count) / count for run in (theirs, ours)] for _ in range(ROUNDS)]
    other, own = np.min(rounds, axis=0)
    print(f"{label:46}{1e6 * other:12.1f} us{1e6 * own:12.1f} us{other / own:7.2f}x", flush=True)
    return float(other / own)


def race(work: Work, workers: int, rng: np.random.Generator) -> float:
    name, shape, dtype = work
    x = (rng.random(shape) + 1j * rng.random(shape) if dtype in "FD" else rng.random(shape)).astype(dtype)
    calls = (partial(getattr(module, name), x, workers=workers) for module in (scipy.fft, distfft.fft))
    return ratio(f"{name} of {x.dtype} {shape}", *calls)


def drawn(rng: np.random.Generator, count: int) -> Iterator[Work]:
    """From 64^2 to two million elements. Two of three have lengths that factor well."""
    for number in range(count):
        name, ndim, size = NAMES[number % len(NAMES)], int(rng.integers(2, 4)), 2 ** rng.uniform(12, 21)
        lengths = (int(size ** (1 / ndim) * rng.uniform(1, 1.3)) for _ in range(ndim))
        shape = tuple(scipy.fft.next_fast_len(length) if number % 3 else length for length in lengths)
        yield name, shape, str(rng.choice(list("fd" if name in ("rfftn", "rfft", "dctn") else "FD")))


def padding(size: int, workers: int, rng: np.random.Generator) -> None:
    """A linear convolution with a kernel whose spectrum is known, padded by the caller and by `s`."""
    x, twice = rng.random((size,) * 3), (2 * size,) * 3
    plan = partial(distfft.plan, dtype=float, comm=distfft.NO_MPI, spectrum="any", threads=workers)
    with plan(twice) as explicit, plan(x.shape, s=twice) as implicit:
        padded, result, out = explicit.space.zeros(), explicit.space.empty(), implicit.space.empty()
        kernel = distfft.Callback(
            lambda value, at, data: value * data["k"][at.local], {"k": explicit.spectrum.random(0)}
        )

        def by_hand() -> None:
            padded[:size, :size, :size] = x
            out[...] = explicit.filter(padded, kernel, result)[:size, :size, :size]

        ratio(f"filter of {size}^3, padded by hand and by s", by_hand, partial(implicit.filter, x, kernel, out))
        sizes = (explicit.workspace_bytes + 2 * padded.nbytes) / 2**20, implicit.workspace_bytes / 2**20
        print("  memory beside the input, the output and the kernel: {:.0f} MiB and {:.0f} MiB".format(*sizes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--draws", type=int, default=14)
    parser.add_argument("--padded", type=int, default=128, help="the size of the padded convolution; 0 for none")
    options = parser.parse_args()
    rng = np.random.default_rng(options.seed)
    print(f"{'':46}{'SciPy':>15}{'distfft':>15}")
    for title, works in ("small", SMALL), ("drawn", list(drawn(rng, options.draws))):
        if ratios := [race(work, options.workers, rng) for work in works]:
            print(f"{title}: geometric mean {statistics.geometric_mean(ratios):.2f}x, least {min(ratios):.2f}x\n")
    with scipy.fft.set_workers(options.workers):
        for shapes in ((100,), (9,)), ((500, 400), (31, 31)):
            arrays = [rng.random(shape) for shape in shapes]
            ours = partial(distfft.fft.fftconvolve, *arrays, "same", workers=options.workers)
            ratio(
                f"fftconvolve of {shapes[0]} and {shapes[1]}", partial(scipy.signal.fftconvolve, *arrays, "same"), ours
            )
    if options.padded:
        padding(options.padded, options.workers, rng)


if __name__ == "__main__":
    main()
