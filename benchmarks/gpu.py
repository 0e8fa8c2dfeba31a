"""Times distfft on an NVIDIA GPU beside one plain cuFFT plan for the whole array, and checks every result. Needs CuPy.

    mpiexec -n 1 python benchmarks/gpu.py [--seed 0] [--rows 40] [--only cube,prime] [512x512x512:complex64 ...]

Without work, the rows are drawn at random. The contestants take turns, and each turn is a run of transforms. The host
times it from an idle GPU to an idle GPU. The GPU times it too, with all of it queued in advance. A ratio is the median
over the rounds of distfft's time over cuFFT's. Cosines and sines stand beside cuFFT's real transform of that shape.
"""

import argparse
import math
import statistics
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import cupy
import numpy as np
import scipy.fft
from clock import COMM, say, seconds
from cupy.cuda import cufft
from cupyx.scipy.fft import get_fft_plan

import distfft
from distfft.codegen.butterflies import prime_factors
from distfft.testing import FORMS, op_callback

Run = Callable[[], object]
ARRANGEMENTS = ["cube", "smooth", "any lengths", "prime", "2-d", "line", "long rows", "rows", "planes", "cosines"]
COLUMNS = ["forward", "inverse", "forward, callbacks", "inverse, callbacks"]
FACTOR, OFFSET = 0.457813941, 0.391504938
SPIN = 'extern "C" __global__ void spin(double ticks) { for (long long t = clock64(); clock64() - t < ticks;); }'
TICKS_PER_SECOND = 2e9


class Work(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    axes: tuple[int, ...]
    kind: str = "fft"

    @classmethod
    def parse(cls, text: str) -> "Work":
        """SHAPE, and perhaps :DTYPE, :AXES and :KIND."""
        lengths, dtype, axes, kind, *_ = (*text.split(":"), "", "", "")
        shape = tuple(map(int, lengths.split("x")))
        transformed = tuple(map(int, axes.split(",")) if axes else range(len(shape)))
        return cls(shape, np.dtype(dtype or "complex64"), transformed, kind or "fft")

    def __str__(self) -> str:
        axes = ",".join(map(str, self.axes)) * (len(self.axes) < len(self.shape))
        return f"{'x'.join(map(str, self.shape))}:{self.dtype}:{axes}:{self.kind * (self.kind != 'fft')}".rstrip(":")


def draw_work(arrangement: str, rng: np.random.Generator, largest: int) -> Work:
    """From 2^15 elements to 2^`largest` bytes."""
    dtype = np.dtype(rng.choice(list("fd" if arrangement == "cosines" else "fdFD")))
    size = 2 ** rng.uniform(15, largest - math.log2(dtype.itemsize))

    def lengths(count: int, total: float = size) -> list[int]:
        shares = rng.uniform(0.7, 1.4, count)
        sizes = shares * (total / shares.prod()) ** (1 / count)
        return [scipy.fft.next_fast_len(round(each), real=bool(rng.integers(3))) for each in sizes]

    def batch(shape: list[int]) -> Work:
        return Work((math.ceil(size / math.prod(shape)), *shape), dtype, tuple(range(1, len(shape) + 1)))

    shape = lengths({"2-d": 2, "line": 1, "prime": int(rng.integers(2, 4))}.get(arrangement, 3))
    match arrangement:
        case "cube":
            shape = [2 ** int(math.log2(size) / 3)] * 3
        case "any lengths":
            shape = [length + int(rng.integers(7)) for length in shape]
        case "prime":
            shape = [next(n for n in range(length, 2 * length) if prime_factors(n) == [n]) for length in shape]
        case "long rows" | "rows":
            return batch(lengths(1, min(size, 2 ** (rng.uniform(4, 12) + 8 * (arrangement == "long rows")))))
        case "planes":
            return batch(lengths(2, 2 ** rng.uniform(6, 14)))
    kind = f"{rng.choice(['dct', 'dst'])}{rng.integers(1, 5)}" if arrangement == "cosines" else "fft"
    return Work(tuple(shape), dtype, tuple(range(len(shape))), kind)


def times(run: Run, calls: int) -> tuple[float, float]:
    """Seconds a call, by the host's clock and by the GPU's."""
    start, stop = cupy.cuda.Event(), cupy.cuda.Event()

    def in_a_run() -> None:
        start.record()
        for _ in range(calls):
            run()
        stop.record()
        stop.synchronize()

    on_host = seconds(in_a_run)
    if on_host < 3e-4 * calls:  # or else the GPU never waited for the host
        cupy.RawKernel(SPIN, "spin")((1,), (1,), (np.float64(1.2 * on_host * TICKS_PER_SECOND),))
        in_a_run()
    return on_host / calls, cupy.cuda.get_elapsed_time(start, stop) / 1000 / calls


def check(got: cupy.ndarray, expected: cupy.ndarray) -> None:
    wrong, size = (COMM.allreduce(float(cupy.linalg.norm(part.ravel())) ** 2) for part in (got - expected, expected))
    if not (wrong / size) ** 0.5 <= 20 * np.finfo(got.dtype).eps:
        raise ArithmeticError(f"distfft is off by {(wrong / size) ** 0.5:.1e}")


def by_matrices(work: Work, values: cupy.ndarray) -> cupy.ndarray:
    """A cosine or sine transform."""
    for axis in work.axes:
        matrix = getattr(scipy.fft, work.kind[:3])(np.eye(work.shape[axis]), int(work.kind[-1]))
        values = cupy.moveaxis(cupy.tensordot(values, cupy.asarray(matrix), (axis, 0)), -1, axis)
    return values


def contestants(work: Work, fft: distfft.Plan, form: str) -> dict[str, Run]:
    """cuFFT's transforms and distfft's, once those have been checked."""
    shape, dtype, real = work.shape, work.dtype, work.dtype.kind == "f"
    parts = (*shape[:-1], shape[-1] * (1 if real else 2))
    whole = (cupy.random.default_rng(0).random(parts, np.finfo(dtype).dtype) - 0.5).view(dtype)
    modes = cupy.empty((*shape[:-1], shape[-1] // 2 + 1) if real else shape, np.promote_types(dtype, np.complex64))
    there = get_fft_plan(whole, axes=work.axes, value_type="R2C" if real else "C2C")
    home = get_fft_plan(modes, [shape[axis] for axis in work.axes], work.axes, "C2R") if real else there
    there.fft(whole, modes, cufft.CUFFT_FORWARD)
    expected = (modes if work.kind == "fft" else by_matrices(work, whole))[fft.spectrum.slices]
    x, y = cupy.ascontiguousarray(whole[fft.space.slices]), cupy.from_dlpack(fft.spectrum.empty())
    back = cupy.empty_like(x)

    def with_callbacks(transform: Callable, source: distfft.Side, target: distfft.Side) -> Callable:
        if form == "fused":
            return fft.fuse(lambda given: transform(given * FACTOR) + OFFSET, static=True)
        load = op_callback("multiply", FACTOR, form, direction="load", side=source, backend="cuda")
        store = op_callback("add", OFFSET, form, direction="store", side=target, backend="cuda")
        return partial(transform, load=load, store=store)

    runs = [
        partial(fft.forward, x, y),
        partial(fft.inverse, y, back),
        partial(with_callbacks(fft.forward, fft.space, fft.spectrum), x, out=y),
        partial(with_callbacks(fft.inverse, fft.spectrum, fft.space), y, out=back),
    ]
    check(runs[2](), expected * FACTOR + OFFSET)
    check(runs[0](), expected)
    check(runs[1](), x)
    check(runs[3](), x * FACTOR + OFFSET)
    return {
        "cuFFT forward": lambda: COMM.rank == 0 and there.fft(whole, modes, cufft.CUFFT_FORWARD),
        "cuFFT inverse": lambda: (
            COMM.rank == 0 and home.fft(modes, back if COMM.size == 1 else whole, cufft.CUFFT_INVERSE)
        ),
    } | dict(zip(COLUMNS, runs, strict=True))


def race(work: Work, options: argparse.Namespace) -> np.ndarray:
    """Returns the ratios: a row for each of the columns, by the host's clock and the GPU's."""
    choices = {"engine": options.engine, "transport": options.transport, "spectrum": None if options.same else "any"}
    kinds = None if work.kind == "fft" else [work.kind] * len(work.axes)
    with distfft.plan(work.shape, work.dtype, axes=work.axes, kinds=kinds, backend="cuda", **choices) as fft:
        cupy.cuda.Device(fft.space.bricks[0].device).use()
        runs, size = contestants(work, fft, options.form), math.prod(work.shape) * work.dtype.itemsize
        calls = min(10, max(2, 2**32 // size))
        rounds = np.array([[times(run, calls) for run in runs.values()] for _ in range(options.rounds)])
        ratios = np.median(rounds[:, 2:] / rounds[:, [0, 1, 0, 1]], axis=0)
        workspace = COMM.allreduce(fft.workspace_bytes) / size
        microseconds = "".join(f"{each:9.1f}" for each in 1e6 * np.median(rounds[:, :2, 1], axis=0))
        say(f"{shown(ratios)}{microseconds}{workspace:6.2f}  {work}")
    return ratios


def shown(ratios: np.ndarray) -> str:
    return "  |".join("".join(f"{each:6.2f}" for each in clock) for clock in ratios.T) + "  |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", nargs="*", type=Work.parse, help=Work.parse.__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rows", type=int, default=4 * len(ARRANGEMENTS))
    parser.add_argument("--only", default=",".join(ARRANGEMENTS), help="arrangements (default: %(default)s)")
    parser.add_argument("--largest", type=int, default=33, help="bytes in an array, as a power of two")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--form", choices=[*FORMS, "fused"], default="python", help="of the callbacks")
    parser.add_argument("--engine")
    parser.add_argument("--transport")
    parser.add_argument("--same", action="store_true", help='the spectrum is cut as the space is, rather than "any"')
    options = parser.parse_args()
    rng, chosen = np.random.default_rng(options.seed), options.only.split(",")
    rows = options.work or [draw_work(chosen[row % len(chosen)], rng, options.largest) for row in range(options.rows)]
    say(f"{cupy.cuda.runtime.getDeviceProperties(0)['name'].decode()}, cuFFT {cufft.getVersion()}, ranks: {COMM.size}")
    say(f"{'; '.join(COLUMNS)}: by the host | by the GPU | cuFFT's microseconds each way, workspace in arrays")
    ratios = []
    for work in rows:
        ratios.append(race(work, options))
        cupy.get_default_memory_pool().free_all_blocks()
    if fourier := [each for each, work in zip(ratios, rows, strict=True) if work.kind == "fft"]:
        say(f"{shown(np.apply_along_axis(statistics.geometric_mean, 0, fourier))} geometric mean of the Fourier rows")
        say(f"{shown(np.max(fourier, axis=0))} the worst")


if __name__ == "__main__":
    main()
