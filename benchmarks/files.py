"""Times distfft.files beside plain writes and reads of the same bytes, and adding a step to a short and a long series.

mpiexec -n 2 python benchmarks/files.py [FOLDER] [--length 256]

A plain write goes to one file per rank and ends with fsync, as distfft's does. Reads come from the page cache.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import distfft
from distfft import Grid, files

comm = distfft.world()


def seconds(work, repeats):
    """The slowest rank's median."""
    times = []
    for _ in range(repeats):
        comm.Barrier()
        began = time.perf_counter()
        work()
        times.append(max(comm.allgather(time.perf_counter() - began)))
    return statistics.median(times)


def say(text):
    if comm.rank == 0:
        print(text, flush=True)


def against_plain_files(folder, side, title, repeats):
    u, own = side.empty(), folder / f"plain{comm.rank}"
    u[...] = 1
    dense = np.ascontiguousarray(u)

    def write_plainly():
        with own.open("wb") as stream:
            stream.write(dense.data)
            stream.flush()
            os.fsync(stream.fileno())

    writing, reading = seconds(write_plainly, repeats), seconds(lambda: np.fromfile(own), repeats)
    say(f"{title}: plain write {writing:.3f} s, plain read {reading:.3f} s")
    for name in "u.npy", "u.h5":
        written = seconds(lambda name=name: files.write(side, u, folder / name), repeats)
        read = seconds(lambda name=name: files.read(side, folder / name), repeats)
        say(f"  {name:6} write {written / writing:.2f}x, read {read / reading:.2f}x")
    steps = iter(range(repeats))
    added = seconds(lambda: files.write(side, u, folder / f"u.h5:/{next(steps)}/u"), repeats)
    say(f"  adding a step {added / writing:.2f}x")
    if comm.rank == 0:
        (folder / "u.h5").unlink()


def along_a_series(folder, count):
    with distfft.plan((32, 32, 32), float) as fft:
        u, steps = fft.space.scatter(np.ones(fft.space.shape)), iter(range(count))
        tenths = [
            seconds(lambda: files.write(fft.space, u, folder / f"run.h5:/{next(steps)}/u"), count // 10)
            for _ in range(10)
        ]
    say(f"a step of 32^3 among {count}: {tenths[0] * 1e3:.1f} ms at first, {tenths[-1] * 1e3:.1f} ms at last")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", default=".")
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as own:
        folder = Path(comm.bcast(own))
        for title, grid in ("slabs", Grid(-1, 1, 1)), ("middle axis", Grid(1, -1, 1)), ("last axis", Grid(1, 1, -1)):
            with distfft.plan((options.length,) * 3, float, space=grid) as fft:
                against_plain_files(folder, fft.space, title, options.repeats)
        along_a_series(folder, options.steps)


if __name__ == "__main__":
    main()
