"""MPI itself: starting it late, waiting for its requests, and ending the job."""

import fcntl
import os
import stat
import sys
import termios
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial, reduce
from typing import Any, NoReturn

from distfft.errors import DistFFTError
from distfft.transport import environment

# Waits that last longer than this call the watchers, with the seconds so far. Shorter ones pay nothing for them.
LONG_WAIT_SECONDS = 0.05
watchers: list[Callable[[float], None]] = []
# Called when distfft first uses MPI.
on_start: list[Callable[[], None]] = []
# Called before a job is ended, while it can still print.
before_ending: list[Callable[[], None]] = []
# Set in a child forked after MPI was started. It shares its parent's connections, and must not use them.
forked = threading.Event()

# How long a launcher gets to read a rank's last output, and then to pass it on.
READING_SECONDS, FORWARDING_SECONDS = 5.0, 0.2


@cache
def mpi() -> Any:
    """The module `mpi4py.MPI`. Importing it starts MPI, so that waits until it is needed."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise DistFFTError(
            f"no MPI library could be loaded; load your cluster's MPI module, or install distfft's mpich extra: {error}"
        ) from error
    for hook in on_start:
        hook()
    return MPI


def running() -> Any:
    """`mpi4py.MPI` if MPI has been started and not finalized, else None. Never starts it."""
    module: Any = sys.modules.get("mpi4py.MPI")
    return module if hasattr(module, "Is_finalized") and module.Is_initialized() and not module.Is_finalized() else None


def world() -> Any:
    """COMM_WORLD, unless a launcher from another MPI has made every process a job of its own."""
    comm = mpi().COMM_WORLD
    if not running():
        raise DistFFTError("MPI is not running: it has been finalized, or was never initialized")
    if comm.size == 1 and (meant := environment.launched_size()) > 1:
        raise DistFFTError(
            f"the launcher started {meant} processes, but each is rank 0 of its own job, so it does not belong to the "
            f"loaded MPI library ({mpi().get_vendor()[0]}). Launch with that library's mpiexec, with "
            "`distfft run -n N`, or with srun and the right --mpi option. For separate jobs, pass comm=MPI.COMM_SELF"
        )
    return comm


def thread_safe(comm: Any) -> Any:
    """The same communicator, with collectives on Python objects that are safe in threads and in a forked child."""
    return _thread_safe_classes()[comm.size > 1](comm)


@cache
def _thread_safe_classes() -> tuple[type, type]:
    class SeveralRanks(mpi().Intracomm):  # type: ignore[misc]
        def allreduce(self, sendobj: Any, op: Any = None) -> Any:
            """mpi4py's own first duplicates the communicator, which deadlocks if several threads do it at once."""
            return reduce(mpi().SUM if op is None else op, self.allgather(sendobj))

    class OneRank(SeveralRanks):
        """Makes no MPI calls."""

        def allgather(self, sendobj: Any) -> list[Any]:
            return [sendobj]

        def bcast(self, obj: Any, root: int = 0) -> Any:
            return obj

        def Barrier(self) -> None:
            pass

    return OneRank, SeveralRanks


def wait(requests: Sequence[Any]) -> None:
    """Waits for all the requests. MPI's own waits spin, which costs milliseconds when ranks outnumber cores."""
    if requests:
        wait_until(partial(mpi().Request.Testall, requests))


def wait_until(done: Callable[[], object]) -> None:
    """Polls `done`, and between polls yields the core and keeps the running call's time limit."""
    if not done():
        began = time.monotonic()
        while not done():
            os.sched_yield()
            if (waited := time.monotonic() - began) > LONG_WAIT_SECONDS:
                for watcher in watchers.copy():
                    watcher(waited)


def end_job(reason: str, details: str = "", status: int = 1) -> NoReturn:
    """Prints the reason, and ends every rank of the job."""
    try:
        for hook in before_ending:
            hook()
        with suppress(OSError):
            # Past sys.stderr, which the program may have replaced with a buffer.
            os.write(2, f"distfft: {reason}; ending the job\n{details}".encode(errors="backslashreplace"))
        deliver_output()
    finally:
        mpi().COMM_WORLD.Abort(status)
        os._exit(status)


def deliver_output() -> None:
    """Waits until the launcher has taken this rank's output. It drops what is unread when the job is aborted."""
    for stream in sys.stdout, sys.stderr:
        with suppress(OSError, ValueError, AttributeError, RuntimeError):
            stream.flush()
    end = time.monotonic() + READING_SECONDS
    while (_is_unread(1) or _is_unread(2)) and time.monotonic() < end:
        time.sleep(0.01)
    time.sleep(FORWARDING_SECONDS)


def _is_unread(descriptor: int) -> bool:
    try:
        return stat.S_ISFIFO(os.fstat(descriptor).st_mode) and any(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)))
    except OSError:
        return False


def _note_fork() -> None:
    if running():
        forked.set()


os.register_at_fork(after_in_child=_note_fork)
