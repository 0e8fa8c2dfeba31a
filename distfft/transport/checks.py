"""The collective calls on a communicator, and the checks that keep ranks in step.

In a check every rank posts a status and a digest of the call's name, and learns the highest status and whether the
digests are equal.
"""

import hashlib
import math
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache, partial
from threading import get_ident
from typing import Any, NoReturn

from distfft.errors import DistFFTError
from distfft.interruptions import interruption
from distfft.transport import aborting
from distfft.transport.comparisons import DIGEST_BITS, Allreduction, NodeFlags
from distfft.transport.failures import common_error, describe
from distfft.transport.mpi import end_job, forked, wait_until

Span = AbstractContextManager[None]

# A rank's status in a check.
FINE = 0
THREADED = 1  # fine, but not in the main thread
FAILED = 2  # its local work raised
OVERLAPPED = 3  # another thread is in a call, or may be
RAISING = 4  # it is leaving the call with an error that all ranks should have
LEFT = 5

CACHED_NAMES = 256


class Checks:
    """One rank's part in a communicator's calls and checks. `Communicator` sets these two attributes as it connects."""

    _comparison: NodeFlags | Allreduction
    _control: Any

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        # False until it is connected, and once it has been freed.
        self.is_open = False
        self._departed: int | None = None
        self._named_calls = lru_cache(CACHED_NAMES)(partial(_Call, self))
        self._named_checks = lru_cache(CACHED_NAMES)(partial(_Check, self))

        # The running call: its thread, and what this rank has done in it.
        self._lock = threading.Lock()
        self._owner: int | None = None
        self._depth, self._name, self._timeout = 0, "its first call", math.inf
        self._status, self._checked, self._threaded = FINE, False, False
        self._agreed_error: BaseException | None = None
        # Threads that wait for the lock, and threads whose calls have been refused for overlapping.
        self._queued: list[int] = []
        self._racing: set[threading.Thread] = set()
        self._main_thread = threading.main_thread().ident

    def call(self, name: str, timeout: float | None = None) -> Span:
        """Spans one whole collective call of the public interface. A thread may nest it.

        Calls from several threads that overlap are refused on all ranks. An exception that leaves the call on only
        some ranks, after they have agreed to go on, ends the job. `timeout` limits each wait, until another is given.
        """
        return self._named_calls(name, timeout) if self.size > 1 else nullcontext()

    def check_collectively(self, call: str, timeout: float | None = None) -> Span:
        """Runs local work, then raises on every rank if it failed on any, or if they are in different calls.

        No rank leaves before all have entered, so this also fences the previous call's use of shared memory.
        """
        if self._owner == get_ident():
            return self._named_checks(call, timeout)
        return self._call_with_check(call, timeout) if self.size > 1 else _CheckAlone(self, call)

    def spans(self, name: str, timeout: float) -> tuple[Span | None, Span]:
        """Returns `call`, which one rank can do without, and the check inside it. Both serve any number of calls."""
        if self.size == 1:
            return None, _CheckAlone(self, name)
        return self._named_calls(name, timeout), self._named_checks(name, timeout)

    def are_equal(self, number: int) -> bool:
        """Whether all ranks give the same number, of up to `DIGEST_BITS` bits. Use it in a call, after a check."""
        if self._comparison.matches(FINE, number):
            return True
        status, same = self._outcome(self._name, None)
        if status == RAISING:
            self._wait_for_abort(self._name)
        if status == LEFT:
            self._raise_agreed(self._name, LEFT, None)
        return same

    # Calls from threads

    def _wait_for_turn(self) -> None:
        """An overlapping call still takes part in one check, so that all ranks refuse equally many calls."""
        try:
            self._queued.append(get_ident())
            self._lock.acquire()
        finally:
            self._queued.remove(get_ident())

    def _status_of_thread(self) -> int:
        """Returns this thread's status. Threads that have once overlapped stay out of step between the ranks."""
        main = threading.main_thread()
        if not any(thread is not main and thread.is_alive() for thread in self._racing.copy()):
            self._racing.clear()
        if get_ident() != main.ident:
            return OVERLAPPED if self._racing else THREADED
        if main not in self._racing:
            self._racing.clear()
        return FINE

    # Checks

    @contextmanager
    def _call_with_check(self, call: str, timeout: float | None) -> Iterator[None]:
        with self._named_calls(call, timeout), self._named_checks(call, timeout):
            yield

    def _check(self, call: str, digest: int, failure: BaseException | None) -> None:
        """Posts this rank's status, and raises unless all are fine and in the same call."""
        status = OVERLAPPED if self._queued else self._status if failure is None else max(self._status, FAILED)
        self._checked = True
        if self._departed is not None:
            self._raise_agreed(call, LEFT, failure)
        if not self._comparison.matches(status, digest):
            status, same = self._outcome(call, interruption(failure))
            if status == RAISING:
                self._wait_for_abort(call)
            if not same:
                status = max(status, FAILED)
        if status == THREADED:
            self._threaded = True
        elif status:
            self._raise_agreed(call, status, failure)

    def _outcome(self, call: str, stop: BaseException | None) -> tuple[int, bool]:
        """Waits for the highest status, and whether the digests are equal. With `stop`, it does not wait long."""
        outcomes, end = [], time.monotonic() + aborting.GRACE_SECONDS

        def done() -> bool:
            if outcome := self._comparison.outcome():
                outcomes.append(outcome)
            elif stop is not None and time.monotonic() > end:
                aborting.abort(self.rank, stop, call)
            return bool(outcomes)

        wait_until(done)
        status, rank, same = outcomes[0]
        if status == LEFT:
            self._departed = rank
        return status, same

    def _wait_for_abort(self, call: str) -> NoReturn:
        """Another rank is about to end the job with its traceback."""
        time.sleep(aborting.GRACE_SECONDS)
        end_job(f"rank {self.rank} is in {call}, but another has failed")

    def _raise_agreed(self, call: str, status: int, failure: BaseException | None) -> NoReturn:
        """Raises the error that the highest status stands for, or else this rank's own request to stop."""
        error: BaseException
        if status == LEFT:
            text = f"rank {self._departed} has exited or freed the communicator, but rank {self.rank} called {call}"
            error = DistFFTError(text)
        elif status == OVERLAPPED:
            self._racing.add(threading.current_thread())
            error = DistFFTError(_OVERLAPPED)
        else:
            error = common_error(self._control.allgather((call, None if failure is None else describe(failure))))
        self._agreed_error = interruption(failure) or error
        if self._agreed_error is not error:
            raise self._agreed_error
        try:
            raise error from failure
        finally:
            del error  # or the traceback would hold the caller's arrays in a cycle

    def _end_call(self, call: "_Call", error: BaseException | None) -> None:
        """Ends a call that raised, or that other threads may have overlapped since its last check."""
        try:
            if not self._checked and error is not None:
                self._check(call.name, call.digest, error)  # the others are waiting in the call's first check
            elif error is None:
                self._check(f"the end of {call.name}", 0, None)
            elif not self._is_agreed(error) and not self._is_raised_by_all(call, error):
                aborting.abort(self.rank, error, call.name)
        except BaseException as later:
            if not self._is_agreed(later):
                aborting.abort(self.rank, later, call.name)
            raise

    def _is_agreed(self, error: BaseException) -> bool:
        return self._agreed_error is not None and self._agreed_error in (error, error.__cause__)

    def _is_raised_by_all(self, call: "_Call", error: BaseException) -> bool:
        """Asks whether all ranks raise this class of error, since a device's failure on one rank may look the same."""
        if not isinstance(error, DistFFTError) or interruption(error) or self._departed is not None:
            return False
        self._agreed_error = error
        if self._comparison.matches(RAISING, digest_of(f"raising {type(error).__name__}")):
            return True
        return self._outcome(call.name, error) == (RAISING, True)


class _Call:
    """What `Checks.call` returns. The state is the communicator's, so one object serves every call of a name."""

    __slots__ = ("_checks", "_timeout", "digest", "name")

    def __init__(self, checks: Checks, name: str, timeout: float | None) -> None:
        self._checks, self.name, self._timeout, self.digest = checks, name, timeout, digest_of(name)

    def __enter__(self) -> None:
        state, thread = self._checks, get_ident()
        if state._owner == thread:
            state._depth += 1
            return
        if not state.is_open:
            raise DistFFTError(FORKED if forked.is_set() else _FREED)
        try:
            if not state._lock.acquire(False):
                state._wait_for_turn()
                state._status = OVERLAPPED
            elif thread == state._main_thread and not state._racing:
                state._status = FINE
            else:
                state._status = state._status_of_thread()
        except BaseException as error:  # from a signal handler, and the lock may be held
            aborting.abort(state.rank, error, self.name)
        if not state.is_open:
            state._lock.release()
            raise DistFFTError(_FREED)
        # Python runs no signal handler from here until the block begins.
        state._owner = thread
        state._depth = 1
        state._name = self.name
        state._checked = state._threaded = False
        if self._timeout is not None:
            state._timeout = self._timeout

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        state = self._checks
        try:
            if error is not None or (state._threaded and state._depth == 1):
                state._end_call(self, error)
        finally:
            state._depth -= 1
            if not state._depth:
                state._owner = state._agreed_error = None
                state._lock.release()


class _Check:
    """What `Checks.check_collectively` returns inside a call."""

    __slots__ = ("_checks", "_digest", "_name", "_timeout")

    def __init__(self, checks: Checks, name: str, timeout: float | None) -> None:
        self._checks, self._name, self._timeout, self._digest = checks, name, timeout, digest_of(name)

    def __enter__(self) -> None:
        if self._timeout is not None:
            self._checks._timeout = self._timeout

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._checks._check(self._name, self._digest, error)


class _CheckAlone:
    """A check on a communicator of one rank, which only gives errors the form that they have on several."""

    __slots__ = ("_checks", "_name")

    def __init__(self, checks: Checks, name: str) -> None:
        self._checks, self._name = checks, name

    def __enter__(self) -> None:
        if not self._checks.is_open:
            raise DistFFTError(_FREED)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None and isinstance(error, Exception):
            if stop := interruption(error):
                raise stop from None
            raise common_error([(self._name, describe(error))]) from error


_FREED = "the plan's communicator has been freed"
FORKED = (
    "a forked process cannot use a communicator of several ranks; "
    "make the call in the rank itself, or plan with comm=MPI.COMM_SELF"
)
_OVERLAPPED = (
    "calls from several threads overlap on one communicator, so ranks could pair different calls. Make them one at a "
    "time and in the same order on all ranks, or plan on a comm.Dup() for each thread. Calls from threads stay refused "
    "until those that overlapped have ended, or the main thread has made a call after them"
)


@lru_cache(CACHED_NAMES)
def digest_of(name: str) -> int:
    """A number that ranks can compare in a check."""
    return int.from_bytes(hashlib.blake2b(name.encode(errors="replace"), digest_size=DIGEST_BITS // 8).digest())
