"""Times what solvers use: filters, truncation, one long line, and fused steps. Checks every result.

    mpiexec -n 2 python benchmarks/solvers.py [filter modes line real_line vortex planes] [--backend cuda --size 512]

`line` needs FFTW-MPI, and `vortex` mpi4py-fft. Each rank runs `planes` alone.
Times and ratios are taken as in compare.py.
"""

import argparse
import ctypes
import sys
from functools import partial
from pathlib import Path

import numpy as np
import scipy.fft
from clock import COMM, say, seconds
from contestants import fftw_function
from mpi4py import MPI

import distfft

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import taylor_green


def race(title: str, contestants: dict, rounds: int = 9) -> None:
    times = np.array([[seconds(run) for run in contestants.values()] for _ in range(1 + rounds)])[1:]
    columns = (f"{name} {1e3 * median:.3g} ms" for name, median in zip(contestants, np.median(times, 0), strict=True))
    say(f"{title}: {', '.join(columns)}; second over first {np.median(times[:, 1] / times[:, 0]):.2f}")


def check(got, expected) -> None:
    got, expected = np.asarray(got), np.asarray(expected)
    wrong, size = (COMM.allreduce(float(np.linalg.norm(np.ravel(each))) ** 2) for each in (got - expected, expected))
    if not (wrong / size) ** 0.5 <= 20 * np.finfo(got.dtype).eps:
        raise SystemExit(f"wrong by {(wrong / size) ** 0.5:.1e}")


def repeated(fft, run, calls: int):
    def runs() -> None:
        for _ in range(calls):
            run()
        fft.synchronize()

    return runs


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


def real_line(options) -> None:
    """No peer spreads a real line, so it is compared with rank 0 alone."""
    whole = np.random.default_rng(0).random(2**24) - 0.5
    plan = partial(distfft.plan, whole.shape, float, threads=1)
    with plan() as fft, plan(comm=MPI.COMM_SELF) as alone:
        x, y, spectrum = fft.space.scatter(whole), fft.spectrum.empty(), alone.spectrum.empty()
        on_one = repeated(alone, partial(alone.forward, whole, spectrum), calls=int(COMM.rank == 0))
        race("2^24 real points", {"all ranks": partial(fft.forward, x, y), "one rank": on_one})
        check(y, scipy.fft.rfft(whole)[fft.spectrum.slices])


# Classical Runge-Kutta. Each state is a sum of the earlier ones, plus this share of a step along the latest's slope.
STAGES = [((1,), 1 / 2), ((1,), 1 / 2), ((1,), 1), ((-1 / 3, 1 / 3, 2 / 3, 1 / 3), 1 / 6)]
OTHERS = [(1, 2), (2, 0), (0, 1)]


class PeerFlow:
    """The example's equations and time steps on mpi4py-fft, with NumPy working in place.

    It keeps the modes of the 2/3 rule: `truncated` by mpi4py-fft's padding, and otherwise by a mask.
    """

    def __init__(self, length: int, truncated: bool) -> None:
        from mpi4py_fft import PFFT

        shape, modes = (length,) * 3, 2 * ((length - 1) // 3) + 1 if truncated else length
        how = {"padding": [(length + 0.5) / modes] * 3} if truncated else {"collapse": True}
        self.fft = fft = PFFT(COMM, (modes,) * 3, dtype=float, grid=(-1,), planner_effort="FFTW_MEASURE", **how)
        numbers = [np.fft.fftfreq(modes, 1 / modes)] * 2 + [np.arange(modes // 2 + 1.0)]
        self.k = kx, ky, kz = np.ix_(*(each[part] for each, part in zip(numbers, fft.local_slice(True), strict=True)))
        self.mask = None if truncated else 3 * np.maximum(np.maximum(abs(kx), abs(ky)), kz) < length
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
        for now, following, (weights, share) in zip(self.states, self.states[1:], STAGES, strict=False):
            for c, (a, b) in enumerate(OTHERS):
                fft.backward(now[c], u[c])
                curl = np.multiply(1j * k[a], now[b], out=fft.backward.input_array)
                curl -= np.multiply(1j * k[b], now[a], out=spare)
                fft.backward(None, w[c])
            for c, (a, b) in enumerate(OTHERS):
                cross = np.multiply(u[a], w[b], out=fft.forward.input_array)
                cross -= np.multiply(u[b], w[a], out=self.spare_real)
                fft.forward(None, force[c])
            if self.mask is not None:
                force *= self.mask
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
    for truncated in True, False:
        peer, flow = PeerFlow(128, truncated), taylor_green.Flow((128,) * 3, dealias=True)
        title = f"a step of the vortex at 128^3, with mpi4py-fft {'truncated' if truncated else 'masked'}"
        race(title, {"distfft": flow.step, "mpi4py-fft": peer.step})
        theirs = COMM.allreduce(sum(np.square(peer.fft.backward(each)).sum() for each in peer.states[0])) / 2 / 128**3
        if not all(abs(energy - taylor_green.ENERGY) <= 1e-11 for energy in (theirs, flow.energy_and_enstrophy()[0])):
            raise SystemExit("an energy is not the published one")


def plane_steps(forward, inverse, kx, ky, mask) -> dict:
    """Steps in two dimensions, for either library. What is constant is computed beforehand."""
    square, dt = kx**2 + ky**2, 1e-3
    driving, damping = mask * dt * square, 1 / (1 + dt * square**2)
    ikx, iky, stream, decay = 1j * kx, 1j * ky, 1 / np.maximum(square, 1e-9), np.exp(-dt * square)

    def cahn_hilliard(c_hat):
        c = inverse(c_hat)
        return (c_hat - driving * forward(c * c * c - c)) * damping

    def vorticity(w_hat):
        psi_hat = stream * w_hat
        advection = inverse(iky * psi_hat) * inverse(ikx * w_hat) - inverse(ikx * psi_hat) * inverse(iky * w_hat)
        return decay * (w_hat - dt * mask * forward(advection))

    return {"Cahn-Hilliard": cahn_hilliard, "vorticity": vorticity}


def planes(options) -> None:
    for length in 64, 128, 256, 512, 1024, 2048:
        plane(length)


def plane(length: int) -> None:
    shape, calls, numbers = (length, length), max(1, 2**20 // length**2), np.fft.fftfreq(length, 1 / length)
    kx, ky = np.ix_(numbers, abs(numbers[: length // 2 + 1]))
    mask = 3 * np.maximum(abs(kx), ky) < length
    theirs = plane_steps(scipy.fft.rfft2, partial(scipy.fft.irfft2, s=shape), kx, ky, mask * 1.0)
    with distfft.plan(shape, float, comm=MPI.COMM_SELF, modes="2/3", spectrum="any", threads=1) as fft:
        kept, whole = fft.spectrum.frequencies(), mask * scipy.fft.rfft2(0.1 * fft.space.random(0))
        for name, function in plane_steps(fft.forward, fft.inverse, *fft.spectrum.wavenumbers(), 1).items():
            step, state, result = fft.fuse(function, static=True), whole[kept], fft.spectrum.empty()
            runs = {"distfft": partial(step, state, out=result), "SciPy": partial(theirs[name], whole)}
            race(
                f"{name} at {length}^2, {calls} steps", {key: repeated(fft, run, calls) for key, run in runs.items()}, 5
            )
            check(result, theirs[name](whole)[kept])


def main() -> None:
    # The peers go first: MKL has functions with FFTW's names, which they would otherwise be linked to.
    trials = {each.__name__: each for each in (vortex, line, real_line, filter, modes, planes)}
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
