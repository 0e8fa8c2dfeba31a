"""Timing and printing for a whole job."""

import time
from collections.abc import Callable

from mpi4py import MPI

COMM = MPI.COMM_WORLD


def say(text: str) -> None:
    if COMM.rank == 0:
        print(text, flush=True)


def seconds(function: Callable[[], object]) -> float:
    """The slowest rank's time."""
    COMM.Barrier()
    began = time.perf_counter()
    function()
    return COMM.allreduce(time.perf_counter() - began, MPI.MAX)
