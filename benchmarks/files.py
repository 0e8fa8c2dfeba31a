"""Times distfft.files beside plain writes and reads of the same bytes, and adding a step to a short and a long series.

mpiexec -n 2 python benchmarks/files.py [FOLDER] [--length 256]

A plain write goes to one file per rank and ends with fsync, as distfft's does. It replaces a file, or
beside an added step makes a new one. Reads come from the page cache.
"""

import argparse
import itertools
import os
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import h5py
import numpy as np

import distfft
from distfft import Grid, files

comm = distfft.world()


def seconds(works, repeats):
    """The slowest rank's median for each work. They take turns, since a disk's speed drifts."""
    times = [[] for _ in works]
    for _ in range(repeats):
        for work, own in zip(works, times, strict=True):
            comm.Barrier()
            began = time.perf_counter()
            work()
            own.append(max(comm.allgather(time.perf_counter() - began)))
    return list(map(statistics.median, times))


def say(text):
    if comm.rank == 0:
        print(text, flush=True)


def write_plainly(file, array):
    with file.open("wb") as stream:
        stream.write(array.data)
        stream.flush()
        os.fsync(stream.fileno())


def against_plain_files(folder, side, title, options):
    u, own, names = side.zeros(), folder / f"plain{comm.rank}", [folder / "u.npy", folder / "u.h5"]
    u += 1
    dense = np.ones(side.shape if comm.rank == 0 else 1) if options.whole else np.ascontiguousarray(u)
    steps = itertools.count()
    writes = [partial(write_plainly, own, dense), *(partial(files.write, side, u, name) for name in names)]
    reads = [partial(np.fromfile, own), *(partial(files.read, side, name) for name in names)]
    additions = [
        lambda: write_plainly(Path(f"{own}-{next(steps)}"), dense),
        lambda: files.write(side, u, folder / f"u.h5:/{next(steps)}/u"),
    ]
    for name, works in ("write .npy, HDF5", writes), ("read .npy, HDF5", reads), ("add a step", additions):
        plain, *ours = seconds(works, options.repeats)
        say(f"{title}, {name}: {', '.join(f'{each / plain:.2f}x' for each in ours)} of {plain * 1e3:.1f} ms")
    comm.Barrier()
    for file in list(folder.iterdir()) if comm.rank == 0 else ():
        file.unlink()
    comm.Barrier()


def along_a_series(folder, count, libver):
    if comm.rank == 0:
        h5py.File(folder / "run.h5", "w", libver=libver).close()
    with distfft.plan((32, 32, 32), float) as fft:
        u, steps = fft.space.scatter(np.ones(fft.space.shape)), itertools.count()
        works = [lambda: files.write(fft.space, u, folder / f"run.h5:/{next(steps)}/u")]
        first, *_, last = (1e3 * seconds(works, count // 10)[0] for _ in range(10))
    say(f"a step of 32^3 among {count}, in the {libver} format: {first:.1f} ms at first, {last:.1f} ms at last")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", default=".")
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--whole", action="store_true", help="rank 0 alone writes and reads all bytes plainly")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as own:
        folder = Path(comm.bcast(own))
        for title, grid in ("slabs", Grid(-1, 1, 1)), ("middle axis", Grid(1, -1, 1)), ("last axis", Grid(1, 1, -1)):
            with distfft.plan((options.length,) * 3, float, space=grid) as fft:
                against_plain_files(folder, fft.space, title, options)
        for libver in "earliest", "latest":
            along_a_series(folder, options.steps, libver)


if __name__ == "__main__":
    main()
