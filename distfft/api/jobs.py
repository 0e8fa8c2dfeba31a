"""What concerns a job rather than a plan: its communicator, and failing together."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from distfft.api.arguments import timeout_from
from distfft.errors import DistFFTError
from distfft.transport import mpi
from distfft.transport.aborting import abort_on_uncaught_exceptions
from distfft.transport.communicator import Communicator


def world() -> Any:
    """Starts MPI if need be, and returns `MPI.COMM_WORLD`. A launcher from another MPI library is refused."""
    comm = mpi.world()
    if comm.size > 1:
        abort_on_uncaught_exceptions()
    return comm


@contextmanager
def collective_call(comm: Any, call: str, timeout: Any) -> Iterator[tuple[Communicator, float]]:
    """Spans a call that may be the communicator's first, and gives the timeout in seconds.

    A bad timeout counts as none here. The call's first check should refuse it, as it does any other argument.
    """
    seconds = math.inf
    with suppress(DistFFTError):
        seconds = timeout_from(timeout)
    communicator = Communicator.of(comm, seconds)
    with communicator.call(call, seconds):
        yield communicator, seconds


@contextmanager
def together(comm: Any = None, *, name: str = "together") -> Iterator[None]:
    """Collective. An exception in the block on any rank is raised as a `DistFFTError` on all.

    The block itself must not communicate. An exit, Ctrl-C, or a signal handler's exception stays what it is on its
    own rank.

    Args:
        comm: An mpi4py communicator; `COMM_WORLD` by default.
        name: Ranks that meet in blocks of different names raise an error.
    """
    with collective_call(comm, name, None) as (communicator, _), communicator.check_collectively(name):
        timeout_from(None)
        yield
