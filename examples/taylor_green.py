"""The Taylor-Green vortex: incompressible Navier-Stokes in a periodic box, by a pseudo-spectral method.

    mpiexec -n 4 python examples/taylor_green.py [64 | 15 17 19] [--backend cuda]
    mpiexec -n 4 python examples/taylor_green.py 96 --dealias --steps 500 --picture vorticity.png
    mpiexec -n 4 python examples/taylor_green.py --steps 4 --checkpoint flow.h5
    mpiexec -n 3 python examples/taylor_green.py --restart flow.h5

All arithmetic is in callbacks, so the same program runs on a CPU or a GPU. After the default ten steps it exits
non-zero unless the energy and the enstrophy match those published with spectralDNS. A picture needs Matplotlib.
A checkpoint needs h5py. Its file also keeps the velocity at each saved step, which ParaView opens as flow.xdmf.
"""

import argparse
import math
import sys
import time

import numpy as np

import distfft
from distfft import Callback, files

VISCOSITY, STEP = 0.000625, 0.01
ENERGY, ENSTROPHY = 0.124953117517, 0.375249930801
# Classical Runge-Kutta. Each state is a sum of the earlier ones, plus this share of a step along the latest's slope.
STAGES = [((1,), 1 / 2), ((1,), 1 / 2), ((1,), 1), ((-1 / 3, 1 / 3, 2 / 3, 1 / 3), 1 / 6)]


def others(component):
    return (component + 1) % 3, (component + 2) % 3


def curl(value, at, data):
    a, b = others(data["component"])
    return 1j * (at.freq[a] * data["u"][b][at.local] - at.freq[b] * value)


def cross(value, at, data):
    (a, b), u, w = others(data["component"]), data["u"], data["w"]
    return value * w[b][at.local] - u[b][at.local] * w[a][at.local]


def advance(value, at, data):
    k = [table[index] for table, index in zip(data["k"], at.local, strict=True)]
    force, own = [each[at.local] for each in data["force"]], data["component"]
    square = k[0] * k[0] + k[1] * k[1] + k[2] * k[2]
    pressure = (k[0] * force[0] + k[1] * force[1] + k[2] * force[2]) * (k[own] / np.where(square > 0, square, 1))
    slope = force[own] - pressure - VISCOSITY * square * value
    return data["share"] * STEP * slope + sum(weight * state[at.local] for weight, state in data["earlier"])


class Flow:
    def __init__(self, shape, backend="cpu", dealias=False, engine="generated"):
        modes = [2 * length // 3 for length in shape] if dealias else None
        options = {"spectrum": "any", "modes": modes, "backend": backend, "engine": engine}
        self.fft = fft = distfft.plan(shape, np.float64, **options)
        # A move between equal layouts is one pass over the spectrum, with its callback.
        self.pointwise = distfft.redistribution(
            fft.spectrum.shape, complex, fft.spectrum, fft.spectrum, backend=backend
        )
        self.k = tuple(each.ravel().astype(float) for each in fft.spectrum.frequencies())
        self.u, self.w = vectors(fft.space, 2)
        self.force, *self.states = vectors(fft.spectrum, 2 + len(STAGES))
        x, y, z = (index * 2 * np.pi / length for index, length in zip(fft.space.indices(), shape, strict=True))
        start = np.sin(x) * np.cos(y) * np.cos(z), -np.cos(x) * np.sin(y) * np.cos(z), 0
        for u, values, spectrum in zip(self.u, start, self.states[0], strict=True):
            u[...] = values
            fft.forward(u, spectrum)

    def to_space(self, state):
        """Sets the velocity and the vorticity."""
        for c in range(3):
            self.fft.inverse(state[c], self.u[c])
            self.fft.inverse(state[others(c)[0]], self.w[c], load=Callback(curl, {"component": c, "u": state}))

    def step(self):
        for now, following, (weights, share) in zip(self.states, self.states[1:], STAGES, strict=False):
            self.to_space(now)
            for c in range(3):
                data = {"component": c, "u": self.u, "w": self.w}
                self.fft.forward(self.u[others(c)[0]], self.force[c], load=Callback(cross, data))
            for c in range(3):
                earlier = tuple((weight, state[c]) for weight, state in zip(weights, self.states, strict=False))
                data = {"component": c, "k": self.k, "force": self.force, "share": share, "earlier": earlier}
                self.pointwise.forward(now[c], following[c], load=Callback(advance, data))
        self.states.insert(0, self.states.pop())

    def energy_and_enstrophy(self):
        self.to_space(self.states[0])
        sums = (sum(np.square(np.asarray(each)).sum() for each in field) for field in (self.u, self.w))
        return [distfft.world().allreduce(total) / 2 / math.prod(self.fft.space.shape) for total in sums]

    def save(self, file, step):
        """Adds the velocity to a time series, and replaces the checkpoint."""
        self.to_space(self.states[0])
        shape, about = self.fft.space.shape, {"t": step * STEP, "step": step, "grid": self.fft.space.shape}
        files.write(self.fft.space, dict(zip("uvw", self.u, strict=True)), f"{file}:/{step}", attrs=about, dtype="f4")
        files.write(
            self.fft.spectrum, dict(zip("uvw", self.states[0], strict=True)), f"{file}:/checkpoint", attrs=about
        )
        files.xdmf(file, spacing=[2 * np.pi / length for length in shape])

    def restore(self, file):
        """Returns the checkpoint's step."""
        about = files.attrs(f"{file}:/checkpoint")
        if tuple(about["grid"]) != self.fft.space.shape:
            sys.exit(f"the checkpoint is for the grid {about['grid'].tolist()}")
        self.states[0] = tuple(files.read(self.fft.spectrum, f"{file}:/checkpoint/{name}") for name in "uvw")
        return int(about["step"])

    def draw(self, file, title):
        self.to_space(self.states[0])
        size = self.fft.space.gather(np.sqrt(sum(np.square(np.asarray(each)) for each in self.w)))
        if size is not None:
            from matplotlib.figure import Figure

            axes = (figure := Figure(figsize=(5, 4), layout="constrained")).subplots()
            image = axes.imshow(
                size[0].T, origin="lower", extent=[0, 2 * np.pi] * 2, cmap="magma", interpolation="bicubic"
            )
            axes.set(title=title, xlabel="y", ylabel="z")
            figure.colorbar(image, label="|vorticity| at x = 0")
            figure.savefig(file)


def vectors(side, count):
    return [tuple(side.empty() for _ in range(3)) for _ in range(count)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("lengths", nargs="*", type=int, default=[64], help="one, or three")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--steps", type=int, default=10, help="in all, counting those before a restart")
    parser.add_argument("--dealias", action="store_true", help="by the 2/3 rule")
    parser.add_argument("--picture", metavar="FILE")
    parser.add_argument("--checkpoint", metavar="FILE", help="an HDF5 file to save to, at the end and every so often")
    parser.add_argument("--every", type=int, default=100, metavar="STEPS")
    parser.add_argument("--restart", metavar="FILE", help="go on from this file's checkpoint")
    options = parser.parse_args()
    if options.every < 1:
        parser.error("--every must be at least 1")
    if len(options.lengths) not in (1, 3):
        parser.error("give one length, or three")
    flow, began = Flow((options.lengths * 3)[:3], options.backend, options.dealias), time.perf_counter()
    first = flow.restore(options.restart) if options.restart else 0
    if first > options.steps:
        parser.error(f"the checkpoint is at step {first} already; raise --steps")
    for step in range(first + 1, options.steps + 1):
        flow.step()
        if options.checkpoint and (step % options.every == 0 or step == options.steps):
            flow.save(options.checkpoint, step)
    (energy, enstrophy), seconds = flow.energy_and_enstrophy(), time.perf_counter() - began
    matches = abs(energy - ENERGY) <= 1e-11 and abs(enstrophy - ENSTROPHY) <= 1e-9
    verdict = "" if options.steps != 10 else ": verified" if matches else ": WRONG"
    if distfft.world().rank == 0:
        taken = options.steps - first
        print(f"{taken} steps in {seconds:.2f} s; energy {energy:.12f}, enstrophy {enstrophy:.12f}{verdict}")
    if options.picture:
        flow.draw(options.picture, f"Taylor-Green vortex, t = {options.steps * STEP:g}")
    return options.steps == 10 and not matches


if __name__ == "__main__":
    sys.exit(main())
