"""Times distfft beside FFTW-MPI and mpi4py-fft in one job, and checks every result.

    mpiexec -n 2 python benchmarks/compare.py [256x256x256:complex128 ...] [--only distfft,fftw]

The contestants take turns, round after round, since a machine's speed drifts. A time is the median over the rounds
of the slowest rank's mean of forward and inverse; a ratio is the median of the ratios within each round.
"""

import argparse
import math
import statistics
from collections.abc import Callable

import numpy as np
import scipy.fft
from clock import COMM, say, seconds
from contestants import ENTRANTS, Contestant, Shape

WORK = [
    "256x256x256:complex128",
    "128x128x128:complex128",
    "256x256x256:float64",
    "256x256x256:complex64",
    "192x200x210:complex128",
    "4096x4096:complex128",
    "64x64x64:complex128",
]
PEERS = ("fftw", "fftw-transposed", "mpi4py-fft")
# Each ratio is the fastest of some contestants over another.
RATIOS = {
    "same layout, over FFTW-MPI in natural order": (["fftw"], "distfft"),
    "same layout, over the best peer in any layout": (PEERS, "distfft"),
    "any layout, over FFTW-MPI transposed": (["fftw-transposed"], "any"),
    "any layout, over the best peer": (PEERS, "any"),
    "time on one thread, over the default": (["one-thread"], "distfft"),
    "time untuned, over tuned": (["any"], "tuned"),
    "time with callbacks, over without": (["callbacks"], "distfft"),
}


def check(name: str, got: np.ndarray, expected: np.ndarray, precision: np.dtype | None) -> None:
    wrong, size = (COMM.allreduce(float(np.sum(np.abs(part) ** 2))) for part in (got - expected, expected))
    if not math.sqrt(wrong / size) <= 20 * np.finfo(got.dtype if precision is None else precision).eps:
        raise SystemExit(f"{name} is wrong: relative error {math.sqrt(wrong / size):.1e}")


def parse(work: str) -> tuple[Shape, np.dtype]:
    lengths, _, dtype_name = work.partition(":")
    return tuple(map(int, lengths.split("x"))), np.dtype(dtype_name or "complex128")


def race(
    work: str, entrants: dict[str, Callable], rounds: int, yardsticks: dict[str, Callable]
) -> dict[str, list[float]]:
    """Yardsticks take turns too, but compute nothing."""
    shape, dtype = parse(work)
    real = dtype.kind == "f"
    whole = np.random.default_rng(0).random(math.prod(shape) * (1 if real else 2), np.finfo(dtype).dtype) - 0.5
    whole = whole.view(dtype).reshape(shape)
    spectrum = (scipy.fft.rfftn if real else scipy.fft.fftn)(whole.astype(np.promote_types(dtype, np.float64)))
    contestants: dict[str, Contestant] = {name: enter(shape, dtype) for name, enter in entrants.items()}
    for name, each in contestants.items():
        each.x[...] = whole[each.x_slices]
        each.forward()
        check(f"{name} forward", each.y, each.expected_y(spectrum[each.y_slices]), each.precision)
        each.inverse()
        check(f"{name} inverse", each.back, each.expected_back(whole[each.x_slices]), each.precision)

    times: dict[str, list[float]] = {name: [] for name in [*entrants, *yardsticks]}
    # Small arrays run several times in a turn, so that they are timed in cache, as a solver would find them.
    repeats = max(1, 2**23 // whole.size)
    for _ in range(rounds):
        for name, run in yardsticks.items():
            times[name].append(statistics.median(seconds(run) for _ in range(2 * repeats)))
        for name, each in contestants.items():
            turn = []
            for _ in range(repeats):
                each.x[...] = whole[each.x_slices]
                turn.append((seconds(each.forward) + seconds(each.inverse)) / 2)
            times[name].append(statistics.median(turn))

    say(f"\n{work}, {COMM.size} ranks")
    for name in yardsticks:
        say(f"  {name:16} {statistics.median(times[name]) * 1e3:9.2f} ms")
    for name, each in contestants.items():
        workspace = COMM.allreduce(each.workspace_bytes) / (spectrum.size * each.y.itemsize)
        note = f"   workspace {workspace:.2f} of the complex array" if workspace else ""
        say(f"  {name:16} {statistics.median(times[name]) * 1e3:9.2f} ms{note}")
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", nargs="*", default=WORK, help="SHAPE:DTYPE")
    parser.add_argument("--only", default=",".join(ENTRANTS), help="contestants (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    ratios: dict[str, list[float]] = {}
    for work in options.work:
        times = race(work, {name: ENTRANTS[name] for name in options.only.split(",")}, options.rounds, {})
        for label, (rivals, name) in RATIOS.items():
            present = [times[rival] for rival in rivals if rival in times]
            if present and name in times:
                best = min(present, key=statistics.median)
                ratios.setdefault(label, []).append(float(np.median(np.divide(best, times[name]))))
                say(f"  {ratios[label][-1]:5.2f}x {label}")
    say("\ngeometric means")
    for label, values in ratios.items():
        say(f"  {statistics.geometric_mean(values):5.2f}x {label} (least {min(values):.2f})")


if __name__ == "__main__":
    main()
