"""Times what solvers use: filters, truncation, one long line, and the Taylor-Green example. Checks every result.

    mpiexec -n 2 python benchmarks/solvers.py [filter modes line vortex] [--backend cuda --size 512]

`line` needs FFTW-MPI, and `vortex` mpi4py-fft. Times and ratios are taken as in compare.py.
"""

import argparse
import ctypes
import sys
from functools import partial
from pathlib import Path

import numpy as np
from clock import COMM, say, seconds
from contestants import fftw_function

import distfft

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import taylor_green


def race(title: str, contestants: dict, rounds: int = 9) -> None:
    times = np.array([[seconds(run) for run in contestants.values()] for _ in range(1 + rounds)])[1:]
    columns = (f"{name} {1e3 * median:.2f} ms" for name, median in zip(contestants, np.median(times, 0), strict=True))
    say(f"{title}: {', '.join(columns)}; second over first {np.median(times[:, 1] / times[:, 0]):.2f}")


def check(got, expected) -> None:
    got, expected = np.asarray(got), np.asarray(expected)
    wrong, size = (COMM.allreduce(float(np.linalg.norm(np.ravel(each))) ** 2) for each in (got - expected, expected))
    if not (wrong / size) ** 0.5 <= 20 * np.finfo(got.dtype).eps:
        raise SystemExit(f"wrong by {(wrong / size) ** 0.5:.1e}")


def repeated(fft, run, calls: int):
    return lambda: ([run() for _ in range(calls)], fft.synchronize())


def smooth(value, at, data):
    kx, ky, kz = at.freq
    return value / (1 + kx * kx + ky * ky + kz * kz).astype(value.real.dtype)


def filled(fft):
    x = fft.space.empty()
    x[...] = np.random.default_rng(COMM.rank).random(x.shape, np.float32) - 0.5
    return x


def filter(options) -> None:
    def two_calls(fft, x, y, out) -> None:
        fft.inverse(fft.forward(x, y, store=smooth), out)

    for dtype in options.types:
        with distfft.plan((options.size,) * 3, dtype, spectrum="any", backend=options.backend) as fft:
            x, y, one, other = filled(fft), fft.spectrum.empty(), fft.space.empty(), fft.space.empty()
            runs = {"two calls": partial(two_calls, fft, x, y, one), "filter": partial(fft.filter, x, smooth, other)}
            title = f"{options.size}^3 {dtype}, {options.calls} at a time"
            race(title, {name: repeated(fft, run, options.calls) for name, run in runs.items()})
            check(other, one)


def modes(options) -> None:
    def there_and_back(fft, y, back) -> None:
        fft.inverse(fft.forward(x, y), back)

    for dtype in options.types:
        plan = partial(distfft.plan, (384,) * 3, dtype, spectrum="any", backend=options.backend)
        with plan() as full, plan(modes=(256,) * 3) as cut:
            x, back = filled(full), full.space.empty()
            runs = {
                name: repeated(fft, partial(there_and_back, fft, fft.spectrum.empty(), back), options.calls)
                for name, fft in (("full", full), ("256^3 modes", cut))
            }
            race(f"384^3 {dtype} there and back, {options.calls} at a time", runs, 5)
            check(back, full.filter(x, lambda value, at, data: value * (sum(abs(k) >= 128 for k in at.freq) == 0)))


def line(options) -> None:
    length, comm, found = 2**24, ctypes.c_void_p(COMM.handle), [ctypes.c_ssize_t() for _ in range(4)]
    size = fftw_function("fftw", "mpi_local_size_1d")(ctypes.c_ssize_t(length), comm, -1, 0, *map(ctypes.byref, found))
    with distfft.plan((length,), complex) as fft:
        x, y, theirs, result = (
            filled(fft),
            fft.spectrum.empty(),
            *(fft.buffer(16 * size).view(complex) for _ in range(2)),
        )
        arrays = (ctypes.c_void_p(each.ctypes.data) for each in (theirs, result))
        made = fftw_function("fftw", "mpi_plan_dft_1d")(ctypes.c_ssize_t(length), *arrays, comm, -1, 0)
        theirs[: len(x)] = x
        race(
            "2^24 points",
            {
                "distfft": partial(fft.forward, x, y),
                "FFTW-MPI": partial(fftw_function("fftw", "execute"), ctypes.c_void_p(made)),
            },
        )
        check(y, result[: len(y)])


class PeerFlow:
    """The example's equations and time steps on mpi4py-fft in its fastest mode, with NumPy working in place."""

    def __init__(self, shape) -> None:
        from mpi4py_fft import PFFT

        self.fft = fft = PFFT(COMM, shape, dtype=float, grid=(-1,), collapse=True, planner_effort="FFTW_MEASURE")
        numbers = [np.fft.fftfreq(n, 1 / n) for n in shape[:2]] + [np.arange(shape[2] // 2 + 1.0)]
        self.k = np.ix_(*(each[part] for each, part in zip(numbers, fft.local_slice(True), strict=True)))
        square = sum(each * each for each in self.k)
        self.damping, self.over_square = taylor_green.VISCOSITY * square, 1 / np.maximum(square, 1)
        self.u, self.w = np.zeros((2, 3, *fft.shape(False)))
        self.force, *self.states = np.zeros((6, 3, *square.shape), complex)
        self.spare, self.spare_real = np.empty(square.shape, complex), np.empty(fft.shape(False))
        x, y, z = np.ix_(
            *((np.arange(n) * 2 * np.pi / n)[part] for n, part in zip(shape, fft.local_slice(False), strict=True))
        )
        for state, values in zip(
            self.states[0], (np.sin(x) * np.cos(y) * np.cos(z), -np.cos(x) * np.sin(y) * np.cos(z)), strict=False
        ):
            fft.forward(values, state)

    def step(self) -> None:
        fft, k, u, w, force, spare = self.fft, self.k, self.u, self.w, self.force, self.spare
        for now, following, (weights, share) in zip(self.states, self.states[1:], taylor_green.STAGES, strict=False):
            for c, (a, b) in enumerate(map(taylor_green.others, range(3))):
                fft.backward(now[c], u[c])
                curl = np.multiply(1j * k[a], now[b], out=fft.backward.input_array)
                curl -= np.multiply(1j * k[b], now[a], out=spare)
                fft.backward(None, w[c])
            for c, (a, b) in enumerate(map(taylor_green.others, range(3))):
                cross = np.multiply(u[a], w[b], out=fft.forward.input_array)
                cross -= np.multiply(u[b], w[a], out=self.spare_real)
                fft.forward(None, force[c])
            pressure = np.multiply(k[0], force[0], out=fft.backward.input_array)
            for c in 1, 2:
                pressure += np.multiply(k[c], force[c], out=spare)
            pressure *= self.over_square
            for c in range(3):
                force[c] -= np.multiply(k[c], pressure, out=spare)
                force[c] -= np.multiply(self.damping, now[c], out=spare)
                np.multiply(force[c], share * taylor_green.STEP, out=following[c])
                for weight, state in zip(weights, self.states, strict=False):
                    following[c] += state[c] if weight == 1 else np.multiply(weight, state[c], out=spare)
        self.states.insert(0, self.states.pop())


def vortex(options) -> None:
    for engine in "generated", "auto":
        peer, flow = PeerFlow((128,) * 3), taylor_green.Flow((128,) * 3, engine=engine)
        race(f"a step of the vortex at 128^3, engine {engine}", {"distfft": flow.step, "mpi4py-fft": peer.step})
        theirs = COMM.allreduce(sum(np.square(peer.fft.backward(each)).sum() for each in peer.states[0])) / 2 / 128**3
        if not all(abs(energy - taylor_green.ENERGY) <= 1e-11 for energy in (theirs, flow.energy_and_enstrophy()[0])):
            raise SystemExit("an energy is not the published one")


def main() -> None:
    # The peers go first: MKL has functions with FFTW's names, which they would otherwise be linked to.
    trials = {each.__name__: each for each in (vortex, line, filter, modes)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trials", nargs="*", default=list(trials))
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--size", type=int, default=256, help="of the filter's cube")
    options = parser.parse_args()
    options.types, options.calls = (
        (["complex128", "float64"], 1) if options.backend == "cpu" else (["complex64", "float32"], 10)
    )
    if "line" in options.trials:
        fftw_function("fftw", "execute")
    for name in trials:
        if name in options.trials:
            trials[name](options)


if __name__ == "__main__":
    main()
