"""mpi4py-fft's interface, with its arguments, layouts and scaling. The modules have that package's names."""

from distfft.compat.mpi4py_fft import fftw
from distfft.compat.mpi4py_fft.distarray import DistArray, newDistArray
from distfft.compat.mpi4py_fft.fftw import fftlib
from distfft.compat.mpi4py_fft.io import HDF5File, NCFile, generate_xdmf
from distfft.compat.mpi4py_fft.mpifft import PFFT
from distfft.compat.mpi4py_fft.pencil import Pencil, Subcomm

# The release whose behaviour this follows.
__version__ = "2.0.6"
__all__ = [
    "PFFT",
    "DistArray",
    "HDF5File",
    "NCFile",
    "Pencil",
    "Subcomm",
    "fftlib",
    "fftw",
    "generate_xdmf",
    "newDistArray",
]
