"""Times fused steps on one GPU against cuFFT with hand-fused CuPy kernels, in double. Checks that both sides agree.

    python benchmarks/gpu_solvers.py [vortex:128 Cahn-Hilliard:512 vorticity:512 condensate:256x256 peak:512 ...]

The contestants take turns. A turn is a run of steps, timed on the host from an idle GPU to an idle GPU.
Memory is what the driver has handed out while a contestant was made and took its first step.
`peak` follows the vortex at Re = 1600 to its largest enstrophy, and compares with van Rees et al.
"""

import sys
import time
from functools import partial
from pathlib import Path

import cupy as cp
import numpy as np
import on_cupy

import distfft

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import taylor_green

STEP, ROUNDS, TURN_SECONDS = 1e-3, 5, 0.01
# Compiling would otherwise count in the choice of a turn's length.
WARM_STEPS = 10
# The time, the energy and the enstrophy.
VAN_REES = [(5, 0.118435751, 3.3016988), (8.97, 0.086789565, 10.286127)]
USUAL = [
    *(f"vortex:{length}" for length in (64, 128, 256, 384, 512)),
    *(f"{name}:{length}" for name in on_cupy.EQUATIONS for length in (256, 1024, 2048, 4096)),
    *(f"condensate:{shape}" for shape in ("256x256", "2048x2048", "128x128x128", "320x320x320")),
]


def seconds(step, count: int) -> float:
    """For each step."""
    cp.cuda.Device().synchronize()
    began = time.perf_counter()
    for _ in range(count):
        step()
    cp.cuda.Device().synchronize()
    return (time.perf_counter() - began) / count


def race(title: str, ours, *peers) -> None:
    """Against the quickest of the peers. All take the same number of steps."""
    steps = ours, *peers
    for step in steps:
        seconds(step, WARM_STEPS)
    count = int(np.clip(TURN_SECONDS / min(seconds(step, 3) for step in steps), 1, 100))
    times = np.array([[seconds(step, count) for step in steps] for _ in range(1 + ROUNDS)])[1:]
    own, best = times[:, 0], times[:, 1 + np.median(times[:, 1:], 0).argmin()]
    report = f"distfft {1e3 * np.median(own):.3g} ms, CuPy {1e3 * np.median(best):.3g} ms"
    print(f"{title}: {report}, {np.median(best / own):.2f}x", flush=True)


def check(ours, theirs) -> None:
    error = float(cp.linalg.norm((cp.from_dlpack(ours) - theirs).ravel()) / cp.linalg.norm(theirs.ravel()))
    if not error < 1e-11:
        raise SystemExit(f"the two sides differ by {error:.1e}")


def started(make):
    """Returns a solver after its first step, with the seconds of that and the bytes that it has taken."""
    cp.get_default_memory_pool().free_all_blocks()
    free, solver = cp.cuda.Device().mem_info[0], make()
    return solver, seconds(solver.step, 1), free - cp.cuda.Device().mem_info[0]


def kept_modes(fft, whole):
    return whole[(..., *map(cp.asarray, fft.spectrum.frequencies()))]


def vortex(length: int) -> None:
    flow, first, size = started(partial(taylor_green.Flow, (length,) * 3, "cuda", dealias=True))
    make = partial(on_cupy.Vortex, length, taylor_green.VISCOSITY, taylor_green.STEP)
    peers, _, sizes = zip(*(started(partial(make, batched)) for batched in (False, True)), strict=True)
    with flow.fft:
        race(f"vortex at {length}^3", flow.step, *(peer.step for peer in peers))
        print(f"  first step {first:.1f} s; memory {size / 1e9:.2f} GB, CuPy's least {min(sizes) / 1e9:.2f} GB")
        check(flow.u_hat, kept_modes(flow.fft, peers[0].state))


def plane(name: str, length: int) -> None:
    with distfft.plan((length, length), float, modes="2/3", norm="forward", spectrum="any", backend="cuda") as fft:

        def cahn_hilliard(c_hat):
            (kx, ky), c = fft.spectrum.wavenumbers(), fft.inverse(c_hat)
            square = kx**2 + ky**2
            return (c_hat - STEP * square * fft.forward(c * c * c - c)) / (1 + STEP * square**2)

        def vorticity(w_hat):
            kx, ky = fft.spectrum.wavenumbers()
            square = kx**2 + ky**2
            psi_hat = w_hat / np.maximum(square, 1)
            u, w_x, v, w_y = (fft.inverse(1j * each) for each in (ky * psi_hat, kx * w_hat, kx * psi_hat, ky * w_hat))
            return np.exp(-STEP * square) * (w_hat - STEP * fft.forward(u * w_x - v * w_y))

        noise = 0.1 * cp.random.default_rng(0).standard_normal((length, length))
        peer = on_cupy.Plane(name, cp.fft.rfft2(noise, norm="forward"), STEP)
        step, state = fft.fuse(vorticity if name == "vorticity" else cahn_hilliard, static=True), fft.forward(noise)
        race(f"{name} at {length}^2", partial(step, state, out=state), peer.step)
        check(state, kept_modes(fft, peer.state))


def condensate(*shape: int) -> None:
    with distfft.plan(shape, complex, spectrum="any", backend="cuda") as fft:

        def trap():
            return sum((x - np.pi) ** 2 for x in fft.space.coordinates()) / 2

        def kicked(psi):
            return psi * np.exp(-0.5j * STEP * (trap() + abs(psi) ** 2))

        @fft.fuse(static=True)
        def step(psi):
            square = sum(k * k for k in fft.spectrum.wavenumbers())
            return kicked(fft.inverse(np.exp(-0.5j * STEP * square) * fft.forward(kicked(psi))))

        state = fft.fuse(lambda: np.exp(-8 * trap()) + 0j)()
        peer = on_cupy.Condensate(cp.from_dlpack(state), STEP)
        race(f"condensate at {shape}", partial(step, state, out=state), peer.step)
        check(state, peer.state)


def peak(length: int) -> None:
    flow, step, done, began = taylor_green.Flow((length,) * 3, "cuda", dealias=True), 0.005, 0, time.perf_counter()
    for when, *published in VAN_REES:
        for _ in range(round((when - done) / step)):
            flow.step(step)
        found, done = flow.energy_and_enstrophy(), when
        columns = (f"{got:.9g} ({got / wanted - 1:+.1e})" for got, wanted in zip(found, published, strict=True))
        print("t = {}: energy {}, enstrophy {}, after {:.0f} s".format(when, *columns, time.perf_counter() - began))


def main() -> None:
    trials = {name: partial(plane, name) for name in on_cupy.EQUATIONS}
    trials |= {each.__name__: each for each in (vortex, condensate, peak)}
    for name, _, lengths in (each.partition(":") for each in sys.argv[1:] or USUAL):
        if name not in trials or not lengths:
            sys.exit(__doc__)
        trials[name](*map(int, lengths.split("x")))


if __name__ == "__main__":
    main()
