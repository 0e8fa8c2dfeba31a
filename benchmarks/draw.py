"""Times one process beside FFTW, ducc, SciPy and MKL, on work that is drawn at random.

    python benchmarks/draw.py [--seed 0] [--rows 36] [--threads 1] [--only cube,prime] [90x84x110:c8:1,2 ...]

The rows take turns through the arrangements. Every result is checked. The contestants then take turns, round after
round, and a row's ratio is the median over the rounds of the best peer's time over distfft's, for a transform there and
back. A peer that is not installed is left out. PyTorch stands for MKL.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec

import numpy as np
import scipy.fft

import distfft

Shape = tuple[int, ...]
Run = Callable[[], object]
PRIMES = [n for n in range(17, 400) if all(n % d for d in range(2, n))]
FFTW_PLANNING_SECONDS = 2.0
# FFTW's names of the cosine and sine kinds, by their type.
FFTW_KINDS = {"dct": "REDFT", "dst": "RODFT", 1: "00", 2: "10", 3: "01", 4: "11"}


@dataclass(frozen=True)
class Work:
    arrangement: str
    shape: Shape
    dtype: np.dtype
    axes: Shape
    kind: str = "fft"

    def __str__(self) -> str:
        axes = f" axes {self.axes}" * (len(self.axes) < len(self.shape))
        kind = f" {self.kind}" * (self.kind != "fft")
        return f"{self.arrangement}: {'x'.join(map(str, self.shape))} {self.dtype}{axes}{kind}"

    @property
    def is_halved(self) -> bool:
        return self.dtype.kind == "f" and self.kind == "fft"

    def array(self, spectral: bool) -> np.ndarray:
        shape, dtype = list(self.shape), self.dtype
        if spectral and self.is_halved:
            shape[self.axes[-1]], dtype = shape[self.axes[-1]] // 2 + 1, np.promote_types(dtype, np.complex64)
        if self.arrangement == "ghosts":
            return np.zeros(np.add(shape, 4), dtype)[(slice(2, -2),) * len(shape)]
        memory = np.zeros(math.prod(shape) * dtype.itemsize + 64, np.uint8)
        flat = memory[-memory.ctypes.data % 64 :][: len(memory) - 64].view(dtype)
        return flat.reshape(shape, order="F" if self.arrangement == "fortran" else "C")


def draw_work(arrangement: str, rng: np.random.Generator) -> Work:
    """From 2^12 to 2^23 elements."""
    size, dtype = 2 ** rng.uniform(12, 23), np.dtype(rng.choice(list("fdFD")))

    def lengths(count: int, total: float = size) -> Shape:
        return tuple(scipy.fft.next_fast_len(round(total ** (1 / count) * rng.uniform(0.7, 1.4))) for _ in range(count))

    work = Work(arrangement, lengths(3), dtype, (0, 1, 2))
    match arrangement:
        case "cube":
            return replace(work, shape=(2 ** round(math.log2(size) / 3),) * 3)
        case "any lengths":
            return replace(work, shape=tuple(length + int(rng.integers(7)) for length in work.shape))
        case "prime":
            count = int(rng.integers(2, 4))
            shape = tuple(min(PRIMES, key=lambda prime: abs(prime - length)) for length in lengths(count))
            return Work(arrangement, shape, dtype, tuple(range(count)))
        case "2-d" | "4-d" | "line":
            count = {"2-d": 2, "4-d": 4, "line": 1}[arrangement]
            return Work(arrangement, lengths(count), dtype, tuple(range(count)))
        case "planes":
            plane = lengths(2, 2 ** rng.uniform(5, 11))
            return Work(arrangement, (math.ceil(size / math.prod(plane)), *plane), dtype, (1, 2))
        case "rows":
            (length,) = lengths(1, 2 ** rng.uniform(4, 12))
            return Work(arrangement, (math.ceil(size / length), length), dtype, (1,))
        case "components":
            return replace(work, shape=(*lengths(3, size / 3), 3))
        case "cosines":
            kind = f"{rng.choice(['dct', 'dst'])}{rng.integers(1, 5)}"
            return replace(work, dtype=np.finfo(dtype).dtype, kind=kind)
    return work


ARRANGEMENTS = [
    "cube", "smooth", "any lengths", "prime", "2-d", "4-d", "line", "planes", "rows", "components", "cosines",
    "fortran", "ghosts", "no out", "callback",
]  # fmt: skip


def cubic(value: np.ndarray, *_: object) -> np.ndarray:
    return value**3 - value


def cubic_in_numpy(value: np.ndarray, out: np.ndarray) -> None:
    """As fast as NumPy does it."""
    np.multiply(value, value, out)
    out -= 1
    out *= value


def by_distfft(work: Work, x: np.ndarray, y: np.ndarray, back: np.ndarray, threads: int) -> tuple[Run, Run]:
    fft = distfft.plan(work.shape, work.dtype, axes=work.axes, kinds=[work.kind] * len(work.axes), threads=threads)
    if work.arrangement == "no out":
        return partial(fft.forward, x), partial(fft.inverse, y)
    return partial(fft.forward, x, y, load=cubic if work.arrangement == "callback" else None), partial(
        fft.inverse, y, back
    )


def by_scipy(work: Work, x: np.ndarray, y: np.ndarray, back: np.ndarray, threads: int) -> tuple[Run, Run]:
    options = {"axes": work.axes, "workers": threads} | ({} if work.kind == "fft" else {"type": int(work.kind[-1])})
    name, lengths = "r" * work.is_halved + work.kind[:3] + "n", [work.shape[axis] for axis in work.axes]
    return partial(getattr(scipy.fft, name), x, **options), partial(
        getattr(scipy.fft, "i" + name), y, s=lengths, **options
    )


def by_ducc(work: Work, x: np.ndarray, y: np.ndarray, back: np.ndarray, threads: int) -> tuple[Run, Run]:
    from ducc0 import fft

    there, home = ({"axes": work.axes, "nthreads": threads, "out": out} for out in (y, back))
    if work.arrangement == "no out":
        del there["out"], home["out"]
    if work.kind != "fft":
        transform, number = getattr(fft, work.kind[:3]), int(work.kind[-1])
        return partial(transform, x, number, **there), partial(transform, y, {2: 3, 3: 2}.get(number, number), **home)
    if work.is_halved:
        return partial(fft.r2c, x, **there), partial(
            fft.c2r, y, lastsize=work.shape[work.axes[-1]], forward=False, **home
        )
    return partial(fft.c2c, x, **there), partial(fft.c2c, y, forward=False, **home)


def by_fftw(work: Work, x: np.ndarray, y: np.ndarray, back: np.ndarray, threads: int) -> tuple[Run, Run]:
    """Measured plans. Its real inverse overwrites the spectrum, which the next forward transform renews."""
    import pyfftw

    directions: list[object] = ["FFTW_FORWARD", "FFTW_BACKWARD"]
    if work.kind != "fft":
        numbers = (number := int(work.kind[-1]), {2: 3, 3: 2}.get(number, number))
        directions = [[f"FFTW_{FFTW_KINDS[work.kind[:3]]}{FFTW_KINDS[each]}"] * len(work.axes) for each in numbers]
    plans = [
        pyfftw.FFTW(*ends, work.axes, direction, threads=threads, planning_timelimit=FFTW_PLANNING_SECONDS)
        for ends, direction in zip(((x, y), (y, back)), directions, strict=True)
    ]

    def run(plan: pyfftw.FFTW) -> np.ndarray:
        if work.arrangement == "no out":
            plan.update_arrays(plan.input_array, pyfftw.empty_aligned(plan.output_shape, plan.output_dtype))
        plan.execute()
        return plan.output_array

    return partial(run, plans[0]), partial(run, plans[1])


def by_mkl(work: Work, x: np.ndarray, y: np.ndarray, back: np.ndarray, threads: int) -> tuple[Run, Run] | None:
    import torch

    torch.set_num_threads(threads)
    name, lengths = "r" * work.is_halved + "fftn", [work.shape[axis] for axis in work.axes]
    forward = partial(getattr(torch.fft, name), torch.from_numpy(x), dim=work.axes)
    inverse = partial(getattr(torch.fft, "i" + name), torch.from_numpy(y), lengths, work.axes, "forward")
    return (forward, inverse) if work.kind == "fft" else None


ENTRANTS = {"distfft": by_distfft, "pyfftw": by_fftw, "ducc0": by_ducc, "scipy": by_scipy, "torch": by_mkl}


def entered(work: Work, threads: int) -> Iterator[tuple[str, Run]]:
    """Each contestant's round trip, once its forward transform has been checked."""
    rng = np.random.default_rng(0)
    values = rng.standard_normal(work.shape) + (1j * rng.standard_normal(work.shape) if work.dtype.kind == "c" else 0)
    values = values.astype(work.dtype).astype(values.dtype)
    calls_back = work.arrangement == "callback"
    expected = by_scipy(work, cubic(values) if calls_back else values, values, values, 1)[0]()
    for name, enter in ENTRANTS.items():
        x, y, back, given = (work.array(spectral) for spectral in (False, True, False, False))
        if not find_spec(name) or not (runs := enter(work, x, y, back, threads)):
            continue
        x[...] = given[...] = values
        steps = [partial(cubic_in_numpy, given, x)] if calls_back and name != "distfft" else []
        y[...] = np.asarray(in_turn([*steps, runs[0]]))
        if not np.linalg.norm((y - expected).ravel()) <= 20 * np.finfo(y.dtype).eps * np.linalg.norm(expected.ravel()):
            if name == "distfft":
                raise SystemExit(f"distfft is wrong on {work}")
            print(f"{name} is less accurate than 20 eps on {work}")
        yield name, partial(in_turn, [*steps, *runs])


def in_turn(steps: list[Run]) -> object:
    for step in steps[:-1]:
        step()
    return steps[-1]()


def race(work: Work, threads: int, rounds: int) -> float:
    contestants, calls = dict(entered(work, threads)), max(1, 2**20 // math.prod(work.shape))
    times: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, run in contestants.items():
            time.sleep(0.02 * (threads > 1))  # until the last one's threads have stopped spinning
            run()
            began = time.perf_counter()
            for _ in range(calls):
                run()
            times[name].append((time.perf_counter() - began) / calls / 2)
    ours = times.pop("distfft")
    best = min(times, key=lambda name: statistics.median(times[name]))
    ratio = float(np.median(np.divide(times[best], ours)))
    print(f"{ratio:5.2f}x {best:7}{statistics.median(ours) * 1e3:9.3f} ms  {work}", flush=True)
    return ratio


def parse(text: str) -> Work:
    """SHAPE:DTYPE, and perhaps :AXES, :KIND and :ARRANGEMENT."""
    lengths, dtype, axes, kind, arrangement, *_ = (*text.split(":"), "", "", "")
    shape = tuple(map(int, lengths.split("x")))
    transformed = tuple(map(int, axes.split(","))) if axes else tuple(range(len(shape)))
    return Work(arrangement or "given", shape, np.dtype(dtype), transformed, kind or "fft")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", nargs="*", type=parse, help=parse.__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rows", type=int, default=2 * len(ARRANGEMENTS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--only", default=",".join(ARRANGEMENTS), help="arrangements (default: %(default)s)")
    options = parser.parse_args()
    rng, chosen = np.random.default_rng(options.seed), options.only.split(",")
    rows = options.work or [draw_work(chosen[row % len(chosen)], rng) for row in range(options.rows)]
    ratios = {work: race(work, options.threads, options.rounds) for work in rows}
    worst = min(ratios, key=ratios.__getitem__)
    print(f"geometric mean {statistics.geometric_mean(ratios.values()):.2f}x; worst {ratios[worst]:.2f}x, {worst}")


if __name__ == "__main__":
    main()
