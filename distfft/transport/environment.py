"""What the launcher that started this process has told it. Nothing here needs MPI."""

import os
import stat
from contextlib import suppress
from pathlib import Path

PROCESSES = Path("/proc")
# Where launchers state the size of the job. Slurm's is last, since an mpiexec may run inside one of its steps.
_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
# Only an mpiexec sets these: Open MPI's, and Hydra, which is MPICH's.
_MPIEXEC_MARKS = ("OMPI_COMM_WORLD_SIZE", "MPI_LOCALRANKID")
# An MPI library finds its job through variables that begin so.
_RANK_PREFIXES = ("PMI_", "PMIX_", "OMPI_COMM_WORLD_", "OMPI_UNIVERSE_SIZE", "MPI_LOCAL")


def launched_size() -> int:
    """How many ranks the launcher meant this process's job to have; 1 without a launcher."""
    if _in_slurm_terminal():
        return 1
    sizes = (os.environ.get(name, "").strip() for name in _SIZES)
    return next((int(size) for size in sizes if size.isdecimal()), 1)


def is_one_of_several_ranks() -> bool:
    """Whether a launcher has set this process up to join an MPI job with others."""
    if "PMIX_RANK" in os.environ and not any(name in os.environ for name in _SIZES):
        return True  # PMIx has no variable for the size
    return launched_size() > 1 and any(name in os.environ for name in (*_SIZES[:2], "PMIX_RANK"))


def forget_rank() -> None:
    """Removes the variables that would make MPI, here or in a child process, join the launcher's job."""
    for name in list(os.environ):
        if name.startswith(_RANK_PREFIXES) and not name.startswith("PMIX_MCA_"):
            del os.environ[name]


def in_interactive_shell() -> bool:
    """Whether this process was started from the shell of `srun --pty bash`, whose rank variables it has inherited."""
    if not _in_slurm_terminal():
        return False
    try:
        command = (PROCESSES / os.environ["SLURM_TASK_PID"] / "cmdline").read_bytes()
    except (KeyError, OSError):
        return True
    return all(word.startswith(b"-") for word in command.split(b"\0")[1:-1])  # a script would be named


def _in_slurm_terminal() -> bool:
    """Whether this process descends, with no launcher between, from the task to which `srun --pty` gave a terminal."""
    task = os.environ.get("SLURM_TASK_PID", "")
    if (
        "SLURM_PTY_PORT" not in os.environ
        or os.environ.get("SLURM_PROCID", "0") != "0"
        or task == str(os.getpid())
        or any(name in os.environ for name in _MPIEXEC_MARKS)
    ):
        return False
    try:
        # An srun that is typed in such a shell passes SLURM_PTY_PORT on, but gives its tasks pipes.
        return not stat.S_ISFIFO((PROCESSES / task / "fd/0").stat().st_mode)
    except OSError:
        return True


def launcher_socket() -> int | None:
    """The inode of the socket over which this process, as one of several ranks, would start MPI; None without one."""
    with suppress(KeyError, ValueError, OSError):
        status = os.fstat(int(os.environ["PMI_FD"]))
        if stat.S_ISSOCK(status.st_mode) and launched_size() > 1:
            return status.st_ino
    return None


def wrappers() -> list[Path]:
    """The folders in /proc of the processes between the launcher and this one, such as a shell script."""
    found, parent, mark = [], os.getppid(), f"PMI_FD={os.environ.get('PMI_FD')}".encode()
    with suppress(OSError):
        while mark in ((folder := PROCESSES / str(parent)) / "environ").read_bytes().split(b"\0"):
            found.append(folder)
            parent = int((folder / "stat").read_text().rpartition(")")[2].split()[1])
    return found
