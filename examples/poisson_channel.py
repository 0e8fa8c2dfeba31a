"""Poisson's equation in a channel: periodic along x, zero on the walls in y, and without flux through those in z.

    mpiexec -n 4 python examples/poisson_channel.py [--backend cuda]

One filter solves it. The result is compared with an exact solution, and put through the finite-difference Laplacian on
a halo as a second check. Exits non-zero unless both agree.
"""

import argparse
import sys

import numpy as np

import distfft

SHAPE = nx, ny, nz = 96, 63, 48
KINDS, BOX = ("fft", "dst1", "dct2"), (2 * np.pi, np.pi, np.pi)
# A dst1 leaves the walls out, and a dct2 has its points at the cells' centres.
SPACING = np.divide(BOX, (nx, ny + 1, nz))


def invert_laplacian(value, at, data):
    kx, ky, kz = at.k
    return -value / (kx**2 + ky**2 + kz**2)


def exact(x, y, z):
    """A solution with all wave numbers along x and z, and its Laplacian."""
    u = np.exp(np.sin(x) + np.cos(z)) * np.sin(2 * y)
    return u, u * (np.cos(x) ** 2 - np.sin(x) - 4 + np.sin(z) ** 2 - np.cos(z))


def differenced(padded):
    inside = (slice(1, -1),) * 3
    neighbours = (np.roll(padded, 1, axis)[inside] + np.roll(padded, -1, axis)[inside] for axis in range(3))
    return sum((pair - 2 * padded[inside]) / step**2 for pair, step in zip(neighbours, SPACING, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", default="cpu")
    options = parser.parse_args()
    with (
        distfft.plan(SHAPE, np.float64, kinds=KINDS, box=BOX, backend=options.backend) as fft,
        distfft.Halo(fft.space, width=1, periodic=(True, False, False)) as halo,
    ):
        solution, source = exact(*fft.space.coordinates())
        padded = halo.empty()
        padded[...] = 0
        u = fft.filter(source, invert_laplacian, out=halo.interior(padded))
        halo.fill(padded)
        _, _, k = fft.space.indices()
        away_from_z_walls = (k > 0) & (k < nz - 1)
        error = fft.space.max(abs(np.asarray(u) - solution))
        residual = fft.space.max(abs(differenced(np.asarray(padded)) - source) * away_from_z_walls)
    good = error < 1e-13 and residual < 0.05  # second-order differences on this grid
    if fft.comm.rank == 0:
        print(
            f"largest error {error:.1e}, finite-difference residual {residual:.1e}: {'verified' if good else 'WRONG'}"
        )
    return not good


if __name__ == "__main__":
    sys.exit(main())
