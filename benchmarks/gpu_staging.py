"""Times a transform through host staging beside its copies and its messages alone, on NVIDIA GPUs. Needs CuPy.

    mpiexec -n 2 python benchmarks/gpu_staging.py [--size 512]

All ranks copy, or send to each other, the bytes that the transform does. The messages go between pinned buffers in
slices of several sizes, and the best counts. They all take turns, and a time is the median over the rounds.
"""

import argparse
import statistics
from functools import partial

import cupy
import cupyx
import numpy as np
from clock import COMM, say, seconds
from mpi4py import MPI

import distfft

SLICES = [2**20, 2**22, 2**25, 2**30]


def alone(bytes_per_peer: int) -> dict:
    peers = [(COMM.rank + step) % COMM.size for step in range(1, COMM.size)]
    sent, received = (cupyx.zeros_pinned((len(peers), bytes_per_peer), np.uint8) for _ in range(2))
    leaving, arriving = cupy.zeros((2, *sent.shape), np.uint8)
    down, up = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))

    def copies() -> None:
        leaving.get(down, out=sent, blocking=False)
        arriving.set(received, up)
        down.synchronize()
        up.synchronize()

    def messages(size: int) -> None:
        MPI.Request.Waitall(
            [
                post(row[start : start + size], peer)
                for post, rows in ((COMM.Irecv, received), (COMM.Isend, sent))
                for row, peer in zip(rows, peers, strict=True)
                for start in range(0, bytes_per_peer, size)
            ]
        )

    return {"copies, both ways": copies} | {f"messages of {size >> 20} MiB": partial(messages, size) for size in SLICES}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", type=int, default=512, help="of the cube of complex64")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    shape = (options.size,) * 3
    with distfft.plan(shape, np.complex64, spectrum="any", backend="cuda", transport="host") as fft:
        cupy.cuda.Device(fft.space.bricks[0].device).use()
        whole = (
            cupy.random.default_rng(0).random((*shape[:2], 2 * shape[2]), np.float32).view(np.complex64) - 0.5 - 0.5j
        )
        x = cupy.ascontiguousarray(whole[fft.space.slices])
        y = fft.forward(x)
        for got, expected in (y, cupy.fft.fftn(whole)[fft.spectrum.slices]), (back := fft.inverse(y), x):
            if not cupy.linalg.norm((got - expected).ravel()) <= 2e-6 * cupy.linalg.norm(expected.ravel()):
                raise ArithmeticError("distfft's result is wrong")
        runs = alone(whole.nbytes // COMM.size**2)
        runs |= {"forward": partial(fft.forward, x, y), "inverse": partial(fft.inverse, y, back)}
        rounds = [[seconds(run) for run in runs.values()] for _ in range(options.rounds)]
    times = list(map(statistics.median, zip(*rounds, strict=True)))
    slowest = max(times[0], min(times[1:-2]))
    for name, each in zip(runs, times, strict=True):
        say(f"{name:24}{1000 * each:8.1f} ms{each / slowest:7.2f}")


if __name__ == "__main__":
    main()
