"""Starts ranks with the launcher that belongs to the MPI library which mpi4py loads."""

import ctypes
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from distfft import DistFFTError
from distfft.transport import environment

_LAUNCHED = "DISTFFT_LAUNCHED"
# The ranks cannot tell, since their output goes through the launcher.
ON_TERMINAL = "DISTFFT_ON_TERMINAL"


def relaunch(ranks: int, arguments: Sequence[str]) -> None:
    """Replaces this process with the launcher. Returns only in the ranks that it started."""
    if os.environ.pop(_LAUNCHED, None):
        return
    if environment.is_one_of_several_ranks():
        raise DistFFTError("-n starts a job of its own; drop it, since this command is already running in one")
    environment.forget_rank()
    if "SLURM_STEP_ID" in os.environ:
        # The launcher starts its helpers with srun, which would wait for the processors that this step holds.
        os.environ.setdefault("SLURM_OVERLAP", "1")
    command = [*launcher(), "-n", str(ranks), sys.executable, "-P", "-m", "distfft", *arguments]
    os.execve(command[0], command, os.environ | {_LAUNCHED: "1"} | ({ON_TERMINAL: "1"} if sys.stderr.isatty() else {}))


def launcher() -> list[str]:
    """Returns the launcher's command, up to `-n`. It loads the MPI library, but does not start it."""
    import mpi4py

    mpi4py.rc.initialize = False
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise DistFFTError(
            f"no MPI library could be loaded; load one, or install distfft's mpich extra: {error}"
        ) from error
    open_mpi = MPI.get_vendor()[0] == "Open MPI"
    library = _library_of(MPI.__file__)
    # Debian keeps several MPIs under one prefix, and tells their launchers apart by a suffix.
    names = ["mpiexec.openmpi" if open_mpi else "mpiexec.mpich", "mpiexec", "mpirun"]
    folders = [folder / "bin" for folder in library.parents[1:4]]
    found = [shutil.which(name, path=folder) for folder in folders for name in names] + list(map(shutil.which, names))
    for path in filter(None, found):
        return [path, "--oversubscribe", "-x", _LAUNCHED] if open_mpi else [path]
    raise DistFFTError(f"found no mpiexec for {library}; start the ranks yourself, as in `srun -n 4 distfft run`")


def _library_of(extension: str) -> Path:
    """The file that provides MPI to an extension module."""
    found = (ctypes.c_char_p * 4)()  # Dl_info, which begins with the file's name
    ctypes.CDLL(None).dladdr(ctypes.CDLL(extension).MPI_Init, found)
    return Path(os.fsdecode(found[0] or b"")).resolve()
