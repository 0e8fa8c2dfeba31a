"""distfft's private view of a communicator: its collective calls, and the checks that keep ranks in step.

It is made once for each of the caller's communicators, so plans create no MPI objects and closing one never
communicates. In a check every rank posts a status and a digest of the call's name, and learns the highest status and
whether the digests are equal. A rank that exits or frees the communicator posts LEFT, which the others' next check
reads.
"""

import hashlib
import math
import os
import threading
import time
from array import array
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, lru_cache, partial
from threading import get_ident
from typing import Any, NoReturn

import numpy as np

from distfft.errors import DistFFTError
from distfft.transport import aborting, environment
from distfft.transport.alone import NO_MPI
from distfft.transport.failures import common_error, describe
from distfft.transport.mpi import Watchdog, end_job, forked, mpi, thread_safe, wait, wait_until, watchers, world
from distfft.transport.shared_memory import DIGEST_BITS, NodeFlags

Span = AbstractContextManager[None]

# A rank's status in a check.
FINE = 0
THREADED = 1  # fine, but not in the main thread
FAILED = 2  # its local work raised
OVERLAPPED = 3  # another thread is in a call, or may be
RAISING = 4  # it is leaving the call with an error that all ranks should have
LEFT = 5

# Polls of shared memory before a waiting rank starts to yield its core: some tens of microseconds.
SPINS = 1000
CACHED_NAMES = 256

# Each is called with the caller's communicator before the first collective on it, and may raise.
before_connecting: list[Callable[[Any], None]] = []
_by_handle: dict[int, "Communicator"] = {}
_registry_lock = threading.RLock()
# Those that have posted LEFT, which not all ranks have read yet.
_leaving: list["Communicator"] = []


class Communicator:
    """`comm` is a duplicate of `callers_comm`, and `node` has those of its ranks that are on this node."""

    comm: Any
    node: Any

    def __init__(self, comm: Any) -> None:
        self.callers_comm = comm
        self.rank: int = comm.rank
        self.size: int = comm.size
        # For each rank, the lowest rank on its node.
        self.node_of = np.zeros(1, int)
        self.plans_made = 0
        # False until it is connected, and once it has been freed.
        self.is_open = False
        self._connected = False
        self._departed: int | None = None
        self._node_flags: NodeFlags | None = None
        self._calls = lru_cache(CACHED_NAMES)(partial(_Call, self))
        self._checks = lru_cache(CACHED_NAMES)(partial(_Check, self))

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

    @staticmethod
    def of(comm: Any, timeout: float = math.inf) -> "Communicator":
        """The view of `comm`, or of COMM_WORLD for None. Collective the first time."""
        if comm is NO_MPI:
            return _without_mpi()
        comm = world() if comm is None else comm
        if not isinstance(comm, mpi().Intracomm) or not comm:
            raise DistFFTError(f"comm must be an mpi4py intracommunicator that this rank belongs to, not {comm!r}")
        if forked.is_set() and comm.size > 1:
            raise DistFFTError(_FORKED)
        with _registry_lock:
            communicator = _by_handle.get(comm.handle)
            if communicator is None:
                communicator = Communicator(comm)
                if communicator.size == 1:
                    communicator._connect_alone()
                if not forked.is_set():
                    comm.Set_attr(_attribute_key(), (comm.handle, communicator))
                _by_handle[comm.handle] = communicator
        if not communicator._connected:
            for hook in before_connecting:
                hook(comm)
            communicator._connect_once(timeout)
        return communicator

    @property
    def is_whole_job(self) -> bool:
        """Whether the job has no ranks beside these."""
        return self.size == (environment.launched_size() if self.comm is NO_MPI else mpi().COMM_WORLD.size)

    def call(self, name: str, timeout: float | None = None) -> Span:
        """Spans one whole collective call of the public interface. A thread may nest it.

        Calls from several threads that overlap are refused on all ranks. An exception that leaves the call on only
        some ranks, after they have agreed to go on, ends the job. `timeout` limits each wait, until another is given.
        """
        return self._calls(name, timeout) if self.size > 1 else nullcontext()

    def check_collectively(self, call: str, timeout: float | None = None) -> Span:
        """Runs local work, then raises on every rank if it failed on any, or if they are in different calls.

        No rank leaves before all have entered, so this also fences the previous call's use of shared memory.
        """
        if self._owner == get_ident():
            return self._checks(call, timeout)
        return self._call_with_check(call, timeout) if self.size > 1 else _CheckAlone(self, call)

    def spans(self, name: str, timeout: float) -> tuple[Span | None, Span]:
        """Returns `call`, which one rank can do without, and the check inside it. Both serve any number of calls."""
        if self.size == 1:
            return None, _CheckAlone(self, name)
        return self._calls(name, timeout), self._checks(name, timeout)

    def node_barrier(self) -> None:
        """Waits for the ranks of this node, whose earlier writes to shared memory are then visible."""
        if self._node_flags:
            self._node_flags.barrier()
        elif self.node.size > 1:
            wait([self.node.Ibarrier()])

    # Connecting

    def _connect_alone(self) -> None:
        self._is_duplicate = not forked.is_set()
        self.comm = self.node = thread_safe(self.callers_comm.Dup() if self._is_duplicate else self.callers_comm)
        self.is_open = self._connected = True

    def _connect_once(self, timeout: float) -> None:
        if self._lock.locked():
            self._racing.add(threading.current_thread())
        with self._lock:
            try:
                if not self._connected:
                    self._owner, self._timeout = get_ident(), timeout
                    self._connect()
            except BaseException as error:
                aborting.abort(self.rank, error, self._name)
            finally:
                self._owner = None

    def _connect(self) -> None:
        aborting.hook_into_mpi()
        aborting.abort_on_uncaught_exceptions()
        _finish_leaving()
        self._wait_for_first_call()
        self.comm = thread_safe(self.callers_comm.Dup())
        # Checks and the watchdog have their own, since a failing rank uses them while the others do something else.
        self._control = self.comm.Dup()
        self.node = thread_safe(self.comm.Split_type(mpi().COMM_TYPE_SHARED, key=self.rank))
        ranks, cpus = zip(*self.node.allgather((self.rank, environment.bound_cpus())), strict=True)
        crowded = len(ranks) > (len(frozenset().union(*cpus)) or os.cpu_count() or 1)
        flags = NodeFlags.of(self.node, 0 if crowded else SPINS)
        self._node_flags = flags if self.node.allreduce(flags is not None, mpi().LAND) else None
        self.node_of = np.array(self.comm.allgather(ranks[0]))
        on_one_node = self._node_flags if self.node.size == self.size else None
        self._comparison = on_one_node or _Reduction(self._control)
        self._watchdog = Watchdog(self._control)
        watchers.append(self._attend)
        self.is_open = self._connected = True

    def _wait_for_first_call(self) -> None:
        """Each rank looks out for the exit of the next, so some waiting rank hears of any."""
        comm, following = self.callers_comm, (self.rank + 1) % self.size
        groups = comm.group, mpi().COMM_WORLD.group
        [in_world] = groups[0].Translate_ranks([following], groups[1])
        for group in groups:
            group.Free()
        request, watchdog, began, lookups = comm.Ibarrier(), Watchdog(comm), time.monotonic(), 1
        while not request.Test():
            os.sched_yield()
            waited = time.monotonic() - began
            if self._timeout < math.inf:
                watchdog.attend(waited, self._name, self._timeout)
            if waited > aborting.LOOKUP_SECONDS * lookups**2:  # ever more rarely, to spare the launcher
                lookups += 1
                if aborting.has_exited(in_world):
                    end_job(f"rank {following} has exited, but rank {self.rank} waits for it in {self._name}")

    def _attend(self, waited: float) -> None:
        if self._owner == get_ident():
            self._watchdog.attend(waited, self._name, self._timeout)

    # Calls from threads

    def _wait_for_turn(self) -> None:
        """An overlapping call still takes part in one check, so that all ranks refuse equally many calls."""
        try:
            self._queued.append(get_ident())
            self._lock.acquire()
        finally:
            self._queued.remove(get_ident())

    def _status_of_thread(self) -> int:
        """Threads that have overlapped are not in the same order on all ranks, even when they happen not to overlap."""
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
        with self._calls(call, timeout), self._checks(call, timeout):
            yield

    def _check(self, call: str, digest: int, failure: BaseException | None) -> None:
        """Posts this rank's status, and raises unless all are fine and in the same call."""
        status = OVERLAPPED if self._queued else self._status if failure is None else max(self._status, FAILED)
        self._checked = True
        if self._departed is not None:
            self._raise_agreed(call, LEFT, failure)
        if not self._comparison.matches(status, digest):
            status, same = self._outcome(call, aborting.interruption(failure))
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
        error: BaseException
        if status == LEFT:
            text = f"rank {self._departed} has exited or freed the communicator, but rank {self.rank} called {call}"
            error = DistFFTError(text)
        elif status == OVERLAPPED:
            self._racing.add(threading.current_thread())
            error = DistFFTError(_OVERLAPPED)
        else:
            error = common_error(self._control.allgather((call, None if failure is None else describe(failure))))
        self._agreed_error = aborting.interruption(failure) or error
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
        """Ranks that know the same raise the same error unprompted. A device's failure on one rank may look alike."""
        if not isinstance(error, DistFFTError) or aborting.interruption(error) or self._departed is not None:
            return False
        self._agreed_error = error
        if self._comparison.matches(RAISING, _digest(f"raising {type(error).__name__}")):
            return True
        return self._outcome(call.name, error) == (RAISING, True)

    # Leaving

    def _leave(self) -> None:
        """Closes this view, without waiting for the other ranks."""
        if not self.is_open:
            return
        if self.size == 1:
            self.is_open = False
            if self._is_duplicate and not forked.is_set():
                self.comm.Free()
            return
        # The lock stays with a thread that is in a call, such as a daemon thread at exit.
        locked = self._owner != get_ident()
        if locked and not self._lock.acquire(timeout=aborting.GRACE_SECONDS):
            end_job(f"rank {self.rank} exited or freed the communicator while another thread was in {self._name}")
        self.is_open = False
        if locked:
            self._lock.release()
        watchers.remove(self._attend)
        if self._departed is None:
            self._comparison.matches(LEFT, 0)
        with _registry_lock:
            _leaving.append(self)
        _finish_leaving()

    def _free_if_all_know(self) -> bool:
        if self._departed is None and not self._comparison.outcome():
            return False
        for comm in self.node, self.comm, self._control:
            comm.Free()
        self._node_flags = None
        del self._comparison
        return True


class _Call:
    """What `Communicator.call` returns. The state is the communicator's, so one object serves every call of a name."""

    __slots__ = ("_communicator", "_timeout", "digest", "name")

    def __init__(self, communicator: Communicator, name: str, timeout: float | None) -> None:
        self._communicator, self.name, self._timeout, self.digest = communicator, name, timeout, _digest(name)

    def __enter__(self) -> None:
        state, thread = self._communicator, get_ident()
        if state._owner == thread:
            state._depth += 1
            return
        if not state.is_open:
            raise DistFFTError(_FORKED if forked.is_set() else _FREED)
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
        state = self._communicator
        try:
            if error is not None or (state._threaded and state._depth == 1):
                state._end_call(self, error)
        finally:
            state._depth -= 1
            if not state._depth:
                state._owner = state._agreed_error = None
                state._lock.release()


class _Check:
    """What `Communicator.check_collectively` returns inside a call."""

    __slots__ = ("_communicator", "_digest", "_name", "_timeout")

    def __init__(self, communicator: Communicator, name: str, timeout: float | None) -> None:
        self._communicator, self._name, self._timeout, self._digest = communicator, name, timeout, _digest(name)

    def __enter__(self) -> None:
        if self._timeout is not None:
            self._communicator._timeout = self._timeout

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._communicator._check(self._name, self._digest, error)


class _CheckAlone:
    """The same on one rank."""

    __slots__ = ("_communicator", "_name")

    def __init__(self, communicator: Communicator, name: str) -> None:
        self._communicator, self._name = communicator, name

    def __enter__(self) -> None:
        if not self._communicator.is_open:
            raise DistFFTError(_FREED)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None and isinstance(error, Exception):
            if stop := aborting.interruption(error):
                raise stop from None
            raise common_error([(self._name, describe(error))]) from error


class _Reduction:
    """The comparison of `NodeFlags` by an allreduce, for ranks that share no memory."""

    def __init__(self, comm: Any) -> None:
        self._comm, self._rank, self._size, self._values = comm, comm.rank, comm.size, array("q", (0, 0, 0))
        self._arguments = mpi().IN_PLACE, [self._values, mpi().INT64_T], mpi().MAX

    def matches(self, status: int, digest: int) -> bool:
        values = self._values
        values[0], values[1], values[2] = status * self._size + self._rank, digest, -digest
        self._request = self._comm.Iallreduce(*self._arguments)
        return False

    def outcome(self) -> tuple[int, int, bool] | None:
        if not self._request.Test():
            return None
        highest, digest, negated = self._values
        return highest // self._size, highest % self._size, digest == -negated


_FREED = "the plan's communicator has been freed"
_FORKED = (
    "a forked process cannot use a communicator of several ranks; "
    "make the call in the rank itself, or plan with comm=MPI.COMM_SELF"
)
_OVERLAPPED = (
    "calls from several threads overlap on one communicator, so ranks could pair different calls. Make them one at a "
    "time and in the same order on all ranks, or plan on a comm.Dup() for each thread. Calls from threads stay refused "
    "until those that overlapped have ended, or the main thread has made a call after them"
)


def open_communicators() -> list[Communicator]:
    """Those of several ranks that no rank is known to have left."""
    with _registry_lock:
        return [each for each in _by_handle.values() if each.size > 1 and each.is_open and each._departed is None]


@cache
def _without_mpi() -> Communicator:
    communicator = Communicator(NO_MPI)
    communicator.comm = communicator.node = NO_MPI
    communicator.is_open = True
    return communicator


def _digest(name: str) -> int:
    return int.from_bytes(hashlib.blake2b(name.encode(errors="replace"), digest_size=DIGEST_BITS // 8).digest())


@cache
def _attribute_key() -> int:
    """MPI deletes a communicator's attributes when it is freed."""

    def forget(comm: Any, key: int, value: tuple[int, Communicator]) -> None:
        _by_handle.pop(value[0], None)
        value[1]._leave()

    return mpi().Comm.Create_keyval(delete_fn=forget)


def _finish_leaving() -> None:
    with _registry_lock:
        _leaving[:] = [each for each in _leaving if not each._free_if_all_know()]


def _leave_all() -> bool:
    """Leaves every communicator, and waits for their other ranks as MPI_Finalize would, but within the timeouts."""
    for communicator in _by_handle.copy().values():
        if communicator.size > 1:
            communicator._leave()
    # Where all ranks wait for each other anyway, the name service is used only if some are late.
    on_world = _by_handle.get(mpi().COMM_WORLD.handle)
    all_wait = on_world is not None and on_world._connected and on_world._departed is None
    if not all_wait:
        aborting.announce_exit()
    began = time.monotonic()
    while _leaving:
        time.sleep(aborting.EXIT_POLL_SECONDS)
        if (waited := time.monotonic() - began) > aborting.LOOKUP_SECONDS:
            aborting.announce_exit()
        for communicator in _leaving.copy():
            communicator._watchdog.attend(waited, "its exit", communicator._timeout)
        _finish_leaving()
    return on_world is not None


def _close_in_child() -> None:
    global _registry_lock
    _registry_lock = threading.RLock()
    for communicator in _by_handle.values():
        if communicator.size > 1:
            communicator.is_open, communicator._owner = False, None


aborting.before_finalize.append(_leave_all)
os.register_at_fork(after_in_child=_close_in_child)
