"""Recovers a 3-D image of beads from a blurred, noisy copy, by gradient descent in PyTorch across ranks.

    mpiexec -n 4 python examples/deconvolution.py 64 [--steps 150] [--backend cuda]

Each rank trains its own slab of the image. The blur couples the slabs, and its gradient carries that back.
"""

import argparse
import sys

import numpy as np
import torch

import distfft

# In voxels. A microscope blurs most along its axis.
WIDTHS = (2.0, 1.2, 1.2)
BEADS, BEAD_RADIUS, NOISE = 12, 1.5, 1e-3


def blur(value, at, data):
    return value * np.exp(-sum((width * k) ** 2 for width, k in zip(WIDTHS, at.k, strict=True)) / 2)


def beads(side):
    centres = np.random.default_rng(0).uniform(0.2, 0.8, (BEADS, 3)) * side.shape
    squares = (sum((x - c) ** 2 for x, c in zip(side.coordinates(), centre, strict=True)) for centre in centres)
    return sum(np.exp(-square / BEAD_RADIUS**2) for square in squares)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("points", type=int, nargs="?", default=32)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--backend", default="cpu")
    options = parser.parse_args()
    shape = (options.points,) * 3
    with distfft.plan(shape, torch.float32, box=shape, spectrum="any", backend=options.backend) as fft:
        device = "cpu" if fft.backend == "cpu" else fft.space.bricks[0].device
        truth, noise = (
            torch.asarray(np.asarray(each), dtype=torch.float32, device=device)
            for each in (beads(fft.space), fft.space.random(1))
        )
        observed = fft.filter(truth, blur) + NOISE * noise
        image = observed.clamp(min=0).requires_grad_()
        optimizer = torch.optim.SGD([image], lr=0.5, momentum=0.9)
        for _ in range(options.steps):
            optimizer.zero_grad()
            ((fft.filter(image, blur) - observed) ** 2).sum().backward()
            optimizer.step()
            with torch.no_grad():
                image.clamp_(min=0)
        before, after = (
            np.sqrt(fft.space.sum((each.detach() - truth) ** 2) / fft.space.sum(truth**2)) for each in (observed, image)
        )
    if fft.comm.rank == 0:
        print(f"relative error: {before:.3f} blurred, {after:.3f} recovered")
    return 0 if after < before / 2 else "the image was not recovered"


if __name__ == "__main__":
    sys.exit(main())
