"""Whether MPI takes device pointers. One that does not would crash on them, so the answer is no unless it says yes."""

import ctypes
import os
from collections.abc import Sequence

from distfft.transport.mpi import mpi


def mpi_takes_device_pointers(queries: Sequence[str]) -> bool:
    """`queries` name the functions with which MPI libraries answer for one vendor's GPUs."""
    # Cray's MPICH has no such function, but a switch.
    for variable in "DISTFFT_GPU_AWARE_MPI", "MPICH_GPU_SUPPORT_ENABLED":
        if os.environ.get(variable):
            return os.environ[variable] == "1"
    library = ctypes.CDLL(mpi().__file__)
    return any(getattr(library, query)() == 1 for query in queries if hasattr(library, query))
