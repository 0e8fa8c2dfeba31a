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
    """Returns each shell's number of modes, and its power."""
    shape = distfft.files.shape_of(file)
    edges = np.arange(round(np.linalg.norm(np.array(shape) // 2)) + 2) - 0.5
    with distfft.plan(shape, np.float64, norm="forward", spectrum="any", backend=backend) as fft:
        power = np.abs(np.asarray(fft.forward(distfft.files.read(fft.space, file)))) ** 2
        return fft.spectrum.shell_sum(1, edges), fft.spectrum.shell_sum(power, edges)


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
