"""The Gross-Pitaevskii equation by split steps: two condensates fall together in a harmonic trap, and interfere.

    mpiexec -n 4 python examples/gross_pitaevskii.py [--backend cuda] [--picture fringes.png]

    i dpsi/dt = -laplacian(psi) / 2 + (r^2 / 2 + g |psi|^2) psi

Exits non-zero unless the norm and the energy are conserved, and the centre of mass swings at the trap's frequency, as
Kohn's theorem says that it does whatever the interaction.
"""

import argparse
import sys

import numpy as np

import distfft

SHAPE, LENGTH, INTERACTION, STEP, STEPS = (160, 160), 24.0, 40.0, 0.002, 700


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--picture", metavar="FILE")
    options = parser.parse_args()
    fft = distfft.plan(
        SHAPE, np.complex128, box=(LENGTH, LENGTH), norm="ortho", spectrum="any", backend=options.backend
    )
    x, y = (each - LENGTH / 2 for each in fft.space.coordinates())
    (kx, ky), area = fft.spectrum.wavenumbers(), LENGTH**2 / np.prod(SHAPE)

    def density(psi):
        return psi.real**2 + psi.imag**2

    def kicked(psi, dt):
        return psi * np.exp(-1j * dt * ((x**2 + y**2) / 2 + INTERACTION * density(psi)))

    @fft.fuse(static=True)
    def step(psi, dt):
        drifted = fft.inverse(np.exp(-0.5j * dt * (kx**2 + ky**2)) * fft.forward(kicked(psi, dt / 2)))
        return kicked(drifted, dt / 2)

    @fft.fuse
    def start():
        psi = np.exp(-((x - 4) ** 2 + (y - 1) ** 2) / 2) + np.exp(-((x + 3) ** 2 + (y - 1) ** 2) / 2) + 0j
        return psi / np.sqrt(area * fft.space.sum(density(psi)))

    @fft.fuse
    def measure(psi):
        """Returns the norm, the energy and the centre of mass."""
        n = density(psi)
        kinetic = fft.spectrum.sum((kx**2 + ky**2) / 2 * density(fft.forward(psi)))
        potential = fft.space.sum((x**2 + y**2) / 2 * n + INTERACTION / 2 * n**2)
        return area * fft.space.sum(n), area * (kinetic + potential), area * fft.space.sum((x + 1j * y) * n)

    psi = start()
    _, first_energy, first_centre = measure(psi)
    for _ in range(STEPS):
        step(psi, STEP, out=psi)
    norm, energy, centre = measure(psi)
    errors = abs(norm - 1), abs(energy / first_energy - 1), abs(centre - first_centre * np.cos(STEPS * STEP))
    good = errors[0] < 1e-11 and errors[1] < 1e-5 and errors[2] < 1e-5  # the last two are of second order in the step
    if fft.comm.rank == 0:
        print("errors: norm {:.1e}, energy {:.1e}, centre {:.1e}:".format(*errors), "verified" if good else "WRONG")
    if options.picture and (whole := fft.space.gather(psi)) is not None:
        from picture import draw

        title = f"Gross-Pitaevskii, t = {STEPS * STEP:g}"
        draw(options.picture, density(whole[40:120, 40:120]), [-LENGTH / 4, LENGTH / 4] * 2, title, "density")
    return not good


if __name__ == "__main__":
    sys.exit(main())
