"""Runs a farewell before this process ends MPI, so that no rank is left waiting for it."""

import atexit
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from distfft.transport.mpi import mpi


@cache
def before_finalize(farewell: Callable[[], None]) -> None:
    """It may run twice: MPI.Finalize deletes COMM_SELF's attributes first, but at exit it can no longer call Python."""
    owner = os.getpid()

    def run(*_: object) -> None:
        if os.getpid() == owner and not mpi().Is_finalized():
            # The job may be aborted meanwhile.
            with suppress(OSError, ValueError, AttributeError):
                sys.stdout.flush()
            farewell()

    mpi().COMM_SELF.Set_attr(mpi().Comm.Create_keyval(delete_fn=run), None)
    atexit.register(run)
