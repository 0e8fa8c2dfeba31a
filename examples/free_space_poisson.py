"""The potential of charges in empty space, with no periodic images: -laplacian(u) = density, and u = 0 far away.

    mpiexec -n 4 python examples/free_space_poisson.py [--backend cuda] [--picture potential.png]

The Green's function 1 / (4 pi r) is cut off beyond the box's diagonal, which changes nothing within the box and makes
its transform smooth. `s` pads the box with zeros, so that the periodic images are out of its reach. Exits non-zero
unless the result is the exact potential of Gaussian charges.
"""

import argparse
import math
import sys

import numpy as np

import distfft

POINTS, WIDTH = 64, 0.04
CHARGES = {(0.35, 0.4, 0.5): 1.0, (0.65, 0.45, 0.5): -0.7, (0.45, 0.68, 0.5): -0.5}
REACH = math.sqrt(3)


def gaussian(r):
    return np.exp(-(r**2) / (2 * WIDTH**2)) / (2 * np.pi * WIDTH**2) ** 1.5


def its_potential(r):
    return np.vectorize(math.erf, otypes=[float])(r / (math.sqrt(2) * WIDTH)) / (4 * np.pi * r)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--picture", metavar="FILE")
    options = parser.parse_args()
    shape, padded = (POINTS,) * 3, (3 * POINTS,) * 3
    fft = distfft.plan(shape, np.float64, box=(1, 1, 1), s=padded, spectrum="any", backend=options.backend)
    (x, y, z), (kx, ky, kz) = fft.space.coordinates(), fft.spectrum.wavenumbers()

    @fft.fuse
    def potential(density):
        k = np.sqrt(kx**2 + ky**2 + kz**2)
        return fft.inverse(REACH**2 / 2 * np.sinc(REACH * k / (2 * np.pi)) ** 2 * fft.forward(density))

    def of_all_charges(profile):
        return sum(q * profile(np.sqrt((x - a) ** 2 + (y - b) ** 2 + (z - c) ** 2)) for (a, b, c), q in CHARGES.items())

    u, exact = potential(of_all_charges(gaussian)), of_all_charges(its_potential)
    error = fft.space.max(abs(np.asarray(u) - exact)) / fft.space.max(abs(exact))
    good = error < 1e-12
    if fft.comm.rank == 0:
        print(f"largest relative error {error:.1e}: {'verified' if good else 'WRONG'}")
    if options.picture and (whole := fft.space.gather(u)) is not None:
        from picture import draw

        draw(options.picture, whole[:, :, POINTS // 2], [0, 1] * 2, "Three charges in free space", "u at z = 1/2")
    return not good


if __name__ == "__main__":
    sys.exit(main())
