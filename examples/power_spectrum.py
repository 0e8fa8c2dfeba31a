"""The power spectrum of a real field in a file. No rank holds more than its own part.

    mpiexec -n 4 python examples/power_spectrum.py density.npy [--backend cuda] > spectrum.txt

Prints, for each shell of integer wave numbers, its number of modes and their power. The powers add up to the field's
mean square. The file may also be HDF5, as in snapshot.h5:/density.
"""

import argparse
import sys

import numpy as np

import distfft
import distfft.files


def power_by_shell(file, backend):
    comm, shape = distfft.world(), distfft.files.shape_of(file)
    with distfft.plan(shape, np.float64, norm="forward", spectrum="any", backend=backend) as fft:
        power = np.abs(np.asarray(fft.forward(distfft.files.read(fft.space, file)))) ** 2
        k = fft.spectrum.frequencies()
    shell = np.rint(np.sqrt(sum(each * each for each in k))).astype(int)
    # A mode of the halved axis also stands for its mirror image, unless it is its own.
    count = np.broadcast_to(np.where(2 * k[-1] % shape[-1] == 0, 1, 2), shell.shape)
    shells = round(np.linalg.norm(np.array(shape) // 2)) + 1
    return [comm.reduce(np.bincount(shell.ravel(), each.ravel(), shells)) for each in (count, count * power)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("--backend", default="cpu")
    options = parser.parse_args()
    try:
        counts, powers = power_by_shell(options.file, options.backend)
    except distfft.DistFFTError as error:
        return str(error)
    if distfft.world().rank == 0:
        np.savetxt(
            sys.stdout, np.column_stack((range(len(counts)), counts, powers)), "%d %d %.17g", header="k modes power"
        )


if __name__ == "__main__":
    sys.exit(main())
