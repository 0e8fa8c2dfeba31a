"""The Taylor-Green vortex: incompressible Navier-Stokes in a periodic box, by a pseudo-spectral method.

    mpiexec -n 4 python examples/taylor_green.py [64 | 15 17 19] [--backend cuda]
    mpiexec -n 4 python examples/taylor_green.py 96 --dealias --steps 500 --picture vorticity.png
    mpiexec -n 4 python examples/taylor_green.py --steps 4 --checkpoint flow.h5
    mpiexec -n 3 python examples/taylor_green.py --restart flow.h5

A whole Runge-Kutta step is one fused function, on a CPU or a GPU alike. After the default ten steps it exits
non-zero unless the energy and the enstrophy match those published with spectralDNS. A picture needs Matplotlib.
A checkpoint needs h5py. Its file also keeps the velocity at each saved step, which ParaView opens as flow.xdmf.
"""

import argparse
import math
import sys
import time

import numpy as np

import distfft
from distfft import files

VISCOSITY, STEP = 0.000625, 0.01
ENERGY, ENSTROPHY = 0.124953117517, 0.375249930801


class Flow:
    def __init__(self, shape, backend="cpu", dealias=False, engine="generated"):
        options = {"spectrum": "any", "modes": "2/3" if dealias else None, "backend": backend, "engine": engine}
        self.fft = fft = distfft.plan(shape, np.float64, norm="forward", **options)
        self.shells = np.arange(1, min(shape) // (3 if dealias else 2))

        def wave_vector():
            return np.stack(np.broadcast_arrays(*fft.spectrum.wavenumbers()))

        def start():
            x, y, z = np.broadcast_arrays(*fft.space.coordinates())
            u, v = np.sin(x) * np.cos(y) * np.cos(z), -np.cos(x) * np.sin(y) * np.cos(z)
            return fft.forward(np.stack([u, v, np.zeros_like(u)]))

        def velocity_and_vorticity(u_hat):
            return fft.inverse(u_hat), fft.inverse(1j * np.cross(wave_vector(), u_hat, axis=0))

        def slope(u_hat):
            k = wave_vector()
            square = np.sum(k * k, axis=0)
            force = fft.forward(np.cross(*velocity_and_vorticity(u_hat), axis=0))
            pressure = np.sum(k * force, axis=0) / np.where(square > 0, square, 1)
            return force - k * pressure - VISCOSITY * square * u_hat

        def runge_kutta(u_hat, dt):
            k1 = slope(u_hat)
            k2 = slope(u_hat + dt / 2 * k1)
            k3 = slope(u_hat + dt / 2 * k2)
            k4 = slope(u_hat + dt * k3)
            return u_hat + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)

        def measures(u_hat, edges):
            u, w = velocity_and_vorticity(u_hat)
            cells_crossed = sum(abs(each) * STEP * length / (2 * np.pi) for each, length in zip(u, shape, strict=True))
            return {
                "energy": fft.space.sum(u * u) / 2 / math.prod(shape),
                "enstrophy": fft.space.sum(w * w) / 2 / math.prod(shape),
                "CFL number": fft.space.max(cells_crossed),
                "spectrum": fft.spectrum.shell_sum(abs(u_hat) ** 2 / 2, edges),
            }

        self._step, self._measures = fft.fuse(runge_kutta, static=True), fft.fuse(measures)
        self._in_space = fft.fuse(velocity_and_vorticity)
        self.u_hat = fft.fuse(start)()

    def step(self, dt=STEP):
        self._step(self.u_hat, dt, out=self.u_hat)

    def measures(self):
        """The spectrum is the energy in each of `shells`."""
        return self._measures(self.u_hat, np.append(self.shells, self.shells[-1] + 1) - 0.5)

    def energy_and_enstrophy(self):
        measures = self.measures()
        return measures["energy"], measures["enstrophy"]

    def save(self, file, step):
        """Adds the velocity to a time series, and replaces the checkpoint."""
        fft, about = self.fft, {"t": step * STEP, "step": step, "grid": self.fft.space.shape}
        velocity, spectra = (dict(zip("uvw", each, strict=True)) for each in (fft.inverse(self.u_hat), self.u_hat))
        files.write(fft.space, velocity, f"{file}:/{step}", attrs=about, dtype="f4")
        files.write(fft.spectrum, spectra, f"{file}:/checkpoint", attrs=about)
        files.xdmf(file, spacing=[2 * np.pi / length for length in fft.space.shape])

    def restore(self, file):
        """Returns the checkpoint's step."""
        about = files.attrs(f"{file}:/checkpoint")
        if tuple(about["grid"]) != self.fft.space.shape:
            sys.exit(f"the checkpoint is for the grid {about['grid'].tolist()}")
        for component, name in enumerate("uvw"):
            self.u_hat[component] = files.read(self.fft.spectrum, f"{file}:/checkpoint/{name}")
        return int(about["step"])

    def draw(self, file, title):
        size = self.fft.space.gather(np.linalg.norm(self._in_space(self.u_hat)[1], axis=0))
        spectrum = self.measures()["spectrum"]
        if size is not None:
            from picture import draw

            curve = self.shells[1:], spectrum[1:], "wave number", "energy"
            draw(file, size[0], [0, 2 * np.pi] * 2, title, "|vorticity| at x = 0", "yz", curve=curve)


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
    measures, seconds = flow.measures(), time.perf_counter() - began
    energy, enstrophy = measures["energy"], measures["enstrophy"]
    matches = abs(energy - ENERGY) <= 1e-11 and abs(enstrophy - ENSTROPHY) <= 1e-9
    verdict = "" if options.steps != 10 else ": verified" if matches else ": WRONG"
    if distfft.world().rank == 0:
        taken = options.steps - first
        print(f"{taken} steps in {seconds:.2f} s; energy {energy:.12f}, enstrophy {enstrophy:.12f}{verdict}")
        print(
            f"CFL number {measures['CFL number']:.4f}; energy by shell:",
            *(f"{e:.3e}" for e in measures["spectrum"][:6]),
        )
    if options.picture:
        flow.draw(options.picture, f"Taylor-Green vortex, t = {options.steps * STEP:g}")
    return options.steps == 10 and not matches


if __name__ == "__main__":
    sys.exit(main())
