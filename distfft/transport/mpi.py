"""MPI, imported late because importing it starts it, and the one way that distfft waits for it."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

from distfft.errors import DistFFTError
from distfft.transport.watchdog import Watchdog

# Where launchers state the size of the job that they started.
_LAUNCHER_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
# That of the latest collective call, to which every wait belongs.
current_watchdog: ContextVar[Watchdog | None] = ContextVar("current_watchdog", default=None)


@cache
def mpi() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise DistFFTError(
            f"no MPI library could be loaded; load your cluster's MPI module, or install distfft's mpich extra: {error}"
        ) from error
    return MPI


def world() -> Any:
    """COMM_WORLD, unless a launcher from another MPI has made every process a job of its own."""
    comm = mpi().COMM_WORLD
    if not mpi().Is_initialized() or mpi().Is_finalized():
        raise DistFFTError("MPI is not running: it has been finalized, or was never initialized")
    meant = next((os.environ[name] for name in _LAUNCHER_SIZES if name in os.environ), "1")
    if comm.size == 1 and meant != "1":
        raise DistFFTError(
            f"the launcher started {meant} processes, but each is rank 0 of its own job, so it does not belong to the "
            f"loaded MPI library ({mpi().get_vendor()[0]}). Launch with that library's mpiexec, with "
            "`distfft run -n N`, or with srun and the right --mpi option. For separate jobs, pass comm=MPI.COMM_SELF"
        )
    return comm


def wait(requests: Sequence[Any]) -> None:
    """Yields between polls. MPI's own waits spin, which costs milliseconds when ranks outnumber cores."""
    wait_until(partial(mpi().Request.Testall, requests))


def wait_until(done: Callable[[], bool]) -> None:
    began = time.monotonic()
    while not done():
        _pause(began)


def each_completed(requests: Sequence[Any]) -> Iterator[int]:
    """Their numbers, as they complete."""
    began = time.monotonic()
    while (completed := mpi().Request.Testsome(requests)) is not None:
        yield from completed
        if not completed:
            _pause(began)


def _pause(began: float) -> None:
    os.sched_yield()
    if watchdog := current_watchdog.get():
        watchdog.attend(time.monotonic() - began)
