"""Times distfft on an NVIDIA GPU beside one plain cuFFT plan for the whole array, and checks every result. Needs CuPy.

    mpiexec -n 1 python benchmarks/gpu.py [512x512x512:complex64 ...] [--engine generated] [--transport host]

The contestants take turns. Each turn is a run of forward transforms, timed on the host from an idle GPU to an idle
GPU; "alone" is a run of one. A time is the median over the rounds, and a ratio the median of the ratios within a round.
"""

import argparse
import statistics
from collections.abc import Callable

import cupy
import numpy as np
from clock import COMM, say, seconds
from cupy.cuda import cufft
from cupyx.scipy.fft import get_fft_plan

import distfft
from distfft.testing import FORMS, op_callback

WORK = [
    "512x512x512:complex64",
    "256x256x256:complex64",
    "1024x1024x1024:complex64",
    "8192x8192:complex64",
    "512x512x512:complex128",
    "480x480x480:complex64",
    "512x512x512:float32",
]
RUN = 10
FACTOR, OFFSET = 0.457813941, 0.391504938


def per_call(function: Callable[[], object], calls: int) -> float:
    def run() -> None:
        for _ in range(calls):
            function()
        cupy.cuda.runtime.deviceSynchronize()

    cupy.cuda.runtime.deviceSynchronize()
    return seconds(run) / calls


def check(got: cupy.ndarray, expected: cupy.ndarray) -> None:
    wrong, size = (COMM.allreduce(float(cupy.linalg.norm(part.ravel())) ** 2) for part in (got - expected, expected))
    if not (wrong / size) ** 0.5 <= 10 * np.finfo(got.dtype).eps:
        raise SystemExit(f"distfft differs from cuFFT by {(wrong / size) ** 0.5:.1e}")


def compare(work: str, options: argparse.Namespace) -> None:
    size, _, name = work.partition(":")
    shape, dtype = tuple(map(int, size.split("x"))), np.dtype(name or "complex64")
    choices = {"engine": options.engine, "transport": options.transport, "spectrum": None if options.same else "any"}
    with distfft.plan(shape, dtype, backend="cuda", **choices) as fft:
        cupy.cuda.Device(fft.space.bricks[0].device).use()
        parts = (*shape[:-1], shape[-1] * (2 if dtype.kind == "c" else 1))
        whole = (cupy.random.default_rng(0).random(parts, np.finfo(dtype).dtype) - 0.5).view(dtype)
        expected = cupy.empty(fft.spectrum.shape, fft.spectrum.dtype)
        peer = get_fft_plan(whole, value_type="C2C" if dtype.kind == "c" else "R2C")
        x, y = cupy.ascontiguousarray(whole[fft.space.slices]), cupy.from_dlpack(fft.spectrum.empty())
        callbacks = {
            "load": op_callback("multiply", FACTOR, options.form, direction="load", side=fft.space, backend="cuda"),
            "store": op_callback("add", OFFSET, options.form, direction="store", side=fft.spectrum, backend="cuda"),
        }
        contestants = {
            "cuFFT": lambda: COMM.rank == 0 and peer.fft(whole, expected, cufft.CUFFT_FORWARD),
            "plain": lambda: fft.forward(x, y),
            "callbacks": lambda: fft.forward(x, y, **callbacks),
        }
        peer.fft(whole, expected, cufft.CUFFT_FORWARD)
        check(contestants["plain"](), expected[fft.spectrum.slices])
        check(contestants["callbacks"](), expected[fft.spectrum.slices] * FACTOR + OFFSET)
        report = []
        for label, calls in ("in a run", RUN), ("alone", 1):
            rounds = [{name: per_call(run, calls) for name, run in contestants.items()} for _ in range(options.rounds)]
            ratios = [
                statistics.median(each[name] / each["cuFFT"] for each in rounds) for name in ("plain", "callbacks")
            ]
            milliseconds = 1000 * statistics.median(each["cuFFT"] for each in rounds)
            report.append(f"{label}: cuFFT {milliseconds:.3f} ms, plain {ratios[0]:.2f}, callbacks {ratios[1]:.2f}")
        say(f"{work:26}{'; '.join(report)}; workspace {COMM.allreduce(fft.workspace_bytes) / whole.nbytes:.2f}")


def host_times(options: argparse.Namespace) -> None:
    """The GPU is done with each of these 256-point transforms before the host has issued the next."""
    with distfft.plan((4, 256), np.complex64, axes=(1,), backend="cuda", engine=options.engine) as fft:
        x, y = fft.space.scatter(np.ones(fft.space.shape, np.complex64)), fft.spectrum.empty()
        given, out, weights = cupy.from_dlpack(x), cupy.from_dlpack(y), cupy.ones(256, np.float32)
        load = op_callback("multiply", FACTOR)
        table = distfft.Callback(lambda value, at, data: value * data["w"][at.index[1]], {"w": weights})
        peer = get_fft_plan(given, axes=(1,))
        calls = {
            "cuFFT through CuPy": lambda: peer.fft(given, out, cufft.CUFFT_FORWARD),
            "distfft's arrays": lambda: fft.forward(x, y),
            "a new result": lambda: fft.forward(x),
            "CuPy's arrays": lambda: fft.forward(given, out),
            "a callback": lambda: fft.forward(x, y, load=load),
            "a table": lambda: fft.forward(x, y, load=table),
        }
        times = {
            name: statistics.median(per_call(run, 500) for _ in range(options.rounds)) for name, run in calls.items()
        }
        say("microseconds a call: " + ", ".join(f"{name} {1e6 * each:.1f}" for name, each in times.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("work", nargs="*", default=WORK)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--form", choices=FORMS, default="python", help="of the callbacks")
    parser.add_argument("--engine")
    parser.add_argument("--transport")
    parser.add_argument("--same", action="store_true", help='the spectrum is cut as the space is, rather than "any"')
    options = parser.parse_args()
    say(f"{cupy.cuda.runtime.getDeviceProperties(0)['name'].decode()}, cuFFT {cufft.getVersion()}, ranks: {COMM.size}")
    if COMM.size == 1:
        host_times(options)
    for work in options.work:
        compare(work, options)
        cupy.get_default_memory_pool().free_all_blocks()


if __name__ == "__main__":
    main()
