"""Ends the whole job when one rank cannot go on, since the others would wait for it for ever."""

import os
import sys
import threading
import traceback
from functools import cache
from types import TracebackType

from distfft.transport.mpi import mpi

# Set once mpi4py has been told to abort at exit.
aborting = threading.Event()


@cache
def notice_aborts() -> None:
    """mpi4py aborts only after Python's exit handlers, which must then not wait for other ranks. It has no getter."""
    earlier = mpi()._set_abort_status

    def set_abort_status(status: int) -> None:
        (aborting.set if status else aborting.clear)()
        earlier(status)

    mpi()._set_abort_status = set_abort_status


@cache
def abort_on_uncaught_exceptions() -> None:
    if os.environ.get("DISTFFT_ABORT") == "0":
        return
    earlier = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        from mpi4py.run import set_abort_status

        set_abort_status(error)
        earlier(kind, error, trace)

    sys.excepthook = hook


def abort(rank: int, error: BaseException) -> None:
    """For a failure while data is moving, when there is no point at which the ranks could agree on it."""
    print(f"distfft: rank {rank} failed during a transform; ending the job", file=sys.stderr)
    traceback.print_exception(error)
    sys.stderr.flush()
    mpi().COMM_WORLD.Abort(1)
