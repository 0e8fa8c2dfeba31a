"""The Cahn-Hilliard equation in two dimensions: a mixture separates into two phases, which then coarsen.

    mpiexec -n 4 python examples/cahn_hilliard.py [--steps 2000] [--backend cuda] [--picture phases.png]

    dc/dt = laplacian(c^3 - c - laplacian(c))

The fourth-order term is implicit. Exits non-zero unless the mass is conserved, the free energy falls, and a weak wave
grows as linear theory says.
"""

import argparse
import sys

import numpy as np

import distfft

SHAPE, LENGTH, STEP, MEAN = (192, 192), 128.0, 0.1, 0.1


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--picture", metavar="FILE")
    parser.add_argument("--steps", type=int, default=2000)
    options = parser.parse_args()
    fft = distfft.plan(SHAPE, np.float64, box=(LENGTH, LENGTH), modes="2/3", spectrum="any", backend=options.backend)
    kx, ky = fft.spectrum.wavenumbers()

    @fft.fuse(static=True)
    def step(c_hat, dt):
        c, square = fft.inverse(c_hat), kx**2 + ky**2
        return (c_hat - dt * square * fft.forward(c**3 - c)) / (1 + dt * square**2)

    @fft.fuse
    def measure(c_hat):
        """Returns the mean, the free energy per area, and the largest value."""
        c, cx, cy = fft.inverse(np.stack([c_hat, 1j * kx * c_hat, 1j * ky * c_hat]))
        density = (c**2 - 1) ** 2 / 4 + (cx**2 + cy**2) / 2
        return fft.space.sum(c) / np.prod(SHAPE), fft.space.sum(density) / np.prod(SHAPE), fft.space.max(c)

    k, (x, y) = 14 * 2 * np.pi / LENGTH, fft.space.coordinates()
    wave = fft.forward(1e-6 * np.cos(k * x + 0 * y))
    for _ in range(100):
        step(wave, 0.001, out=wave)
    rate = np.log(measure(wave)[2] / 1e-6) / 0.1

    c_hat = fft.forward(MEAN + 0.05 * np.asarray(fft.space.random(seed=1)))
    history = [measure(c_hat)]
    for number in range(1, options.steps + 1):
        step(c_hat, STEP, out=c_hat)
        if number % 100 == 0 or number == options.steps:
            history.append(measure(c_hat))
    means, energies, _ = np.transpose(history)
    good = np.ptp(means) < 1e-13 and all(np.diff(energies) < 0) and abs(rate - (k**2 - k**4)) < 1e-3
    if fft.comm.rank == 0:
        print(
            f"growth rate {rate:.4f}, in theory {k**2 - k**4:.4f}; "
            f"free energy from {energies[0]:.4f} to {energies[-1]:.4f}: {'verified' if good else 'WRONG'}"
        )
    if options.picture and (c := fft.space.gather(fft.inverse(c_hat))) is not None:
        from picture import draw

        draw(options.picture, c, [0, LENGTH] * 2, f"Cahn-Hilliard, t = {options.steps * STEP:g}", "c", colours="RdBu")
    return not good


if __name__ == "__main__":
    sys.exit(main())
