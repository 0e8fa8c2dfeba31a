"""What a rank does when it fails or exits, so that no other waits for it for ever."""

import atexit
import faulthandler
import math
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from types import TracebackType
from typing import Any, NoReturn

from distfft.errors import DistFFTError
from distfft.transport import environment
from distfft.transport.exit_notices import LOOKUP_SECONDS, announce_exit, has_exited
from distfft.transport.mpi import deliver_output, end_job, forked, mpi, on_start, running
from distfft.transport.watchdog import default_timeout

# How long a failed rank waits, for the others or for its own threads, before it ends the job.
GRACE_SECONDS = 10.0

# Called before this process finalizes MPI. Each says whether it has waited for all ranks of the job.
before_finalize: list[Callable[[], bool]] = []
# Set once an exception has gone uncaught, or mpi4py has been told to abort at exit.
_failed = threading.Event()


def abort(rank: int, error: BaseException, call: str) -> NoReturn:
    """Ends the job for an exception that the ranks cannot raise together."""
    status = 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        status = error.code % 256 or 1
    end_job(f"rank {rank} failed during {call}", "".join(traceback.format_exception(error)), status)


def watch_process() -> None:
    """Installs the hooks for an uncaught exception and for the exit. Does not start MPI."""
    if "mpi4py.MPI" not in sys.modules and environment.in_interactive_shell():
        environment.forget_rank()  # or MPI would wait for the shell's other tasks
    abort_on_uncaught_exceptions()
    on_start.append(hook_into_mpi)
    hook_into_mpi()
    atexit.register(_at_exit, os.getpid(), environment.launcher_socket())


class _ExceptHook:
    """Marks this rank as failed, so that its exit aborts the job, and then calls the earlier `sys.excepthook`."""

    def __init__(self) -> None:
        self._earlier = sys.excepthook

    def __call__(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        # A program may call the hook to log an exception, and a prompt goes on after one.
        fatal = getattr(sys, "last_value", None) is error and not (hasattr(sys, "ps1") or sys.flags.inspect)
        if fatal and _may_abort() and not forked.is_set():
            _failed.set()
            if running() and mpi().COMM_WORLD.size > 1:
                from mpi4py.run import set_abort_status

                set_abort_status(error)
                timer = threading.Timer(GRACE_SECONDS, _abort_if_threads_remain)
                timer.daemon = True
                timer.start()
        self._earlier(kind, error, trace)


def _abort_if_threads_remain() -> None:
    """mpi4py aborts at exit, which Python reaches only when all its threads have ended."""
    if any(not thread.daemon and thread is not threading.main_thread() for thread in threading.enumerate()):
        end_job(f"rank {mpi().COMM_WORLD.rank} has failed, but its threads keep it from exiting")


def _may_abort() -> bool:
    return os.environ.get("DISTFFT_ABORT") != "0"


def abort_on_uncaught_exceptions() -> None:
    """Chains `sys.excepthook`, unless that is done or DISTFFT_ABORT is 0."""
    if _may_abort() and not isinstance(sys.excepthook, _ExceptHook):
        sys.excepthook = _ExceptHook()


def hook_into_mpi() -> None:
    """Arranges to hear of `MPI.Finalize` and of mpi4py's aborts, if MPI is running."""
    if (module := running()) and not forked.is_set():
        _hook_into(module)


@cache
def _hook_into(module: Any) -> None:
    earlier = module._set_abort_status

    def set_abort_status(status: int) -> None:
        (_failed.set if status else _failed.clear)()
        earlier(status)

    # mpi4py aborts only after Python's exit handlers, which must then not wait for other ranks. It has no getter.
    module._set_abort_status = set_abort_status
    # MPI.Finalize deletes COMM_SELF's attributes first. At exit it can no longer call Python, hence `_at_exit`.
    module.COMM_SELF.Set_attr(module.Comm.Create_keyval(delete_fn=lambda *_: _leave_job()), None)


def _at_exit(process: int, socket: int | None) -> None:
    if os.getpid() != process and (forked.is_set() or not running()):
        return
    if socket and "mpi4py.MPI" not in sys.modules and socket == environment.launcher_socket() and _is_last_chance():
        _start_mpi_to_leave()
    _leave_job()


def _is_last_chance() -> bool:
    """Whether no other process has started MPI as this rank, or will: a wrapper may go on to another program."""
    wrappers = environment.wrappers()
    try:
        return not wrappers or (_failed.is_set() and not any("libmpi" in (w / "maps").read_text() for w in wrappers))
    except OSError:
        return False


def _start_mpi_to_leave() -> None:
    """MPICH's launcher overlooks a rank that exits before it starts MPI, and leaves the others in MPI_Init."""
    import mpi4py

    mpi4py.rc.initialize, mpi4py.rc.finalize = False, True
    with suppress(DistFFTError):
        if mpi().get_vendor()[0] == "Open MPI" or mpi().Is_initialized():  # Open MPI cannot use that socket
            return
        _flush()
        # MPI_Init waits for all ranks. Exiting from inside it ends the job.
        if _failed.is_set():
            deliver_output()
            faulthandler.dump_traceback_later(LOOKUP_SECONDS, exit=True, file=os.open(os.devnull, os.O_WRONLY))
        elif default_timeout() < math.inf:
            faulthandler.dump_traceback_later(default_timeout(), exit=True, file=2)
        mpi().Init()
        faulthandler.cancel_dump_traceback_later()
        if _failed.is_set():
            mpi().COMM_WORLD.Abort(1)


@cache  # MPI.Finalize may be called by a later exit handler
def _leave_job() -> None:
    """Tells the other ranks of this one's exit. After a failure it only delivers the output, since an abort follows."""
    if forked.is_set() or not running() or (world := mpi().COMM_WORLD).size == 1:
        return
    if _failed.is_set():
        deliver_output()
        return
    _flush()
    try:
        waited = [hook() for hook in before_finalize]
        if not any(waited) and announce_exit():
            _wait_for_next_rank_to_exit()
    except BaseException as error:
        abort(world.rank, error, "its exit")


def _flush() -> None:
    """The job may be aborted before Python would flush this."""
    with suppress(OSError, ValueError, AttributeError):
        sys.stdout.flush()


def _wait_for_next_rank_to_exit() -> None:
    """Keeps DISTFFT_TIMEOUT for a rank that has no private communicator, and would wait in MPI_Finalize."""
    world, timeout, began = mpi().COMM_WORLD, default_timeout(), time.monotonic()
    following = (world.rank + 1) % world.size
    while timeout < math.inf and not has_exited(following):
        if time.monotonic() - began > timeout:
            end_job(f"rank {world.rank} waited more than {timeout:g} s in its exit; rank {following} never arrived")
        world.Iprobe()  # keeps this rank's last messages moving
        time.sleep(LOOKUP_SECONDS / 10)
