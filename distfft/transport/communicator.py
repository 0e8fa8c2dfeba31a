"""distfft's private view of a communicator: how it is connected, and how a rank leaves it.

It is made once for each of the caller's communicators, so plans create no MPI objects and closing one never
communicates. A rank that exits or frees the communicator posts LEFT, which the others' next check reads.
"""

import math
import os
import threading
import time
from collections.abc import Callable
from functools import cache
from threading import get_ident
from typing import Any

import numpy as np

from distfft.errors import DistFFTError
from distfft.transport import aborting, cores, environment
from distfft.transport.alone import NO_MPI
from distfft.transport.checks import FORKED, LEFT, Checks
from distfft.transport.comparisons import Allreduction, NodeFlags
from distfft.transport.exit_notices import LOOKUP_SECONDS, announce_exit, has_exited
from distfft.transport.mpi import end_job, forked, mpi, thread_safe, wait, watchers, world
from distfft.transport.watchdog import Watchdog

# Polls of shared memory before a waiting rank starts to yield its core: some tens of microseconds.
SPINS = 1000
# How often an exiting rank looks whether the others have left too.
EXIT_POLL_SECONDS = 0.001

# Each is called with the caller's communicator before the first collective on it, and may raise.
before_connecting: list[Callable[[Any], None]] = []
_by_handle: dict[int, "Communicator"] = {}
_registry_lock = threading.RLock()
# Those that have posted LEFT, which not all ranks have read yet.
_leaving: list["Communicator"] = []


class Communicator(Checks):
    """`comm` is a duplicate of `callers_comm`, and `node` has those of its ranks that are on this node."""

    comm: Any
    node: Any

    def __init__(self, comm: Any) -> None:
        super().__init__(comm.rank, comm.size)
        self.callers_comm = comm
        # For each rank, the lowest rank on its node.
        self.node_of = np.zeros(1, int)
        self.plans_made, self._connected = 0, False
        self._node_flags: NodeFlags | None = None

    @staticmethod
    def of(comm: Any, timeout: float = math.inf) -> "Communicator":
        """The view of `comm`, or of COMM_WORLD for None. Collective the first time."""
        if comm is NO_MPI:
            return _without_mpi()
        comm = world() if comm is None else comm
        if not isinstance(comm, mpi().Intracomm) or not comm:
            raise DistFFTError(f"comm must be an mpi4py intracommunicator that this rank belongs to, not {comm!r}")
        if forked.is_set() and comm.size > 1:
            raise DistFFTError(FORKED)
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
        """Makes the private communicators, and chooses how the ranks compare their checks. Collective."""
        aborting.hook_into_mpi()
        aborting.abort_on_uncaught_exceptions()
        _finish_leaving()
        self._wait_for_first_call()
        self.comm = thread_safe(self.callers_comm.Dup())
        # Checks and the watchdog have their own, since a failing rank uses them while the others do something else.
        self._control = self.comm.Dup()
        self.node = thread_safe(self.comm.Split_type(mpi().COMM_TYPE_SHARED, key=self.rank))
        ranks, cpus = zip(*self.node.allgather((self.rank, cores.bound_cpus())), strict=True)
        crowded = len(ranks) > (len(frozenset().union(*cpus)) or os.cpu_count() or 1)
        flags = NodeFlags.of(self.node, 0 if crowded else SPINS)
        self._node_flags = flags if self.node.allreduce(flags is not None, mpi().LAND) else None
        self.node_of = np.array(self.comm.allgather(ranks[0]))
        on_one_node = self._node_flags if self.node.size == self.size else None
        self._comparison = on_one_node or Allreduction(self._control)
        self._watchdog = Watchdog(self._control)
        watchers.append(self._attend)
        self.is_open = self._connected = True

    def _wait_for_first_call(self) -> None:
        """A barrier that ends the job if a rank has exited. Each watches the next, so any exit is noticed."""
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
            if waited > LOOKUP_SECONDS * lookups**2:  # ever more rarely, to spare the launcher
                lookups += 1
                if has_exited(in_world):
                    end_job(f"rank {following} has exited, but rank {self.rank} waits for it in {self._name}")

    def _attend(self, waited: float) -> None:
        """Keeps the time limit, if the waiting thread is in a call on this communicator."""
        if self._owner == get_ident():
            self._watchdog.attend(waited, self._name, self._timeout)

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
        """Frees the private communicators once all ranks know that one has left, and returns whether it has."""
        if self._departed is None and not self._comparison.outcome():
            return False
        for comm in self.node, self.comm, self._control:
            comm.Free()
        self._node_flags = None
        del self._comparison
        return True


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


@cache
def _attribute_key() -> int:
    """The key of an attribute that closes the view when MPI deletes it, as it does on freeing the communicator."""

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
        announce_exit()
    began = time.monotonic()
    while _leaving:
        time.sleep(EXIT_POLL_SECONDS)
        if (waited := time.monotonic() - began) > LOOKUP_SECONDS:
            announce_exit()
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
