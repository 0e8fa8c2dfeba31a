"""distfft's private view of a communicator, and agreement between its ranks.

It is made once per communicator and kept as its attribute, so plans create no MPI objects and closing one never
communicates. A rank that frees the communicator or exits casts a last vote, so that no other waits for it in vain.
"""

import hashlib
import math
import re
import time
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from distfft import errors
from distfft.errors import DistFFTError
from distfft.transport.aborting import aborting, notice_aborts
from distfft.transport.leaving import before_finalize
from distfft.transport.mpi import current_watchdog, mpi, wait, world
from distfft.transport.watchdog import Watchdog

_EXIT_POLL_SECONDS = 0.001
# Those that are owed a last vote, and those whose last vote is under way, with its request and its buffer.
_joined: set["Communicator"] = set()
_leaving: dict["Communicator", tuple[Any, Any]] = {}


class Communicator:
    is_open = True

    def __init__(self, comm: Any, timeout: float) -> None:
        _finish_leaving()
        current_watchdog.set(Watchdog(comm, "its first call", timeout) if timeout < math.inf else None)
        wait([comm.Ibarrier()])
        self.callers_comm, self.comm = comm, comm.Dup()
        self.rank: int = comm.rank
        self.size: int = comm.size
        self.node = self.comm.Split_type(mpi().COMM_TYPE_SHARED, key=self.rank)
        # For each rank, the lowest rank on its node.
        self.node_of = np.array(self.comm.allgather(self.node.bcast(self.rank)))
        self.plans_made = 0
        self._departed: int | None = None
        if self.size > 1:
            notice_aborts()
            before_finalize(_leave_all)
            _joined.add(self)

    @staticmethod
    def of(comm: Any, timeout: float = math.inf) -> "Communicator":
        """Collective the first time."""
        comm = world() if comm is None else comm
        if not isinstance(comm, mpi().Intracomm) or not comm:
            raise DistFFTError(f"comm must be an mpi4py intracommunicator that this rank belongs to, not {comm!r}")
        communicator: Communicator | None = comm.Get_attr(_attribute_key())
        if communicator is None:
            communicator = Communicator(comm, timeout)
            comm.Set_attr(_attribute_key(), communicator)
        return communicator

    @contextmanager
    def call(self, name: str, timeout: float | None = None) -> Iterator[None]:
        """Spans one whole collective call of the public interface. A thread may nest it."""
        if timeout is not None and self.size > 1:
            current_watchdog.set(Watchdog(self.comm, name, timeout))
        yield

    def node_barrier(self) -> None:
        """Waits for the ranks of this node, whose earlier writes to shared memory are then visible."""
        wait([self.node.Ibarrier()])

    @contextmanager
    def check_collectively(self, call: str, timeout: float | None = None) -> Iterator[None]:
        """Runs local work, then raises on every rank if it failed on any, or if they are in different calls.

        No rank leaves before all have entered, so this also fences the previous call's use of shared memory.
        A timeout holds for all waits until the next is given.
        """
        if not self.node or mpi().Is_finalized():
            raise DistFFTError("the plan's communicator has been freed")
        if timeout is not None and self.size > 1:
            current_watchdog.set(Watchdog(self.comm, call, timeout))
        try:
            yield
        except BaseException as error:
            self._settle(call, error)
        self._settle(call, None)

    def _settle(self, call: str, failure: BaseException | None) -> None:
        if self.size > 1:
            digest = int.from_bytes(hashlib.blake2b(call.encode(), digest_size=7).digest())
            votes = array("q", (failure is not None, digest, -digest, -1))
            if self._departed is None:
                wait([self._vote(votes)])
                self._departed = votes[3] if votes[3] >= 0 else None
            if self._departed is not None:
                _joined.discard(self)
                raise DistFFTError(
                    f"rank {self._departed} has exited or freed the communicator, but rank {self.rank} called {call}"
                ) from failure
            if not votes[0] and votes[1] == -votes[2]:
                return
        elif failure is None:
            return
        reports = self.comm.allgather((call, None if failure is None else _describe(failure)))
        if failure is not None and not isinstance(failure, Exception):
            raise failure
        raise _common_error(reports) from failure

    def _vote(self, votes: Any) -> Any:
        return self.comm.Iallreduce(mpi().IN_PLACE, [votes, mpi().INT64_T], mpi().MAX)

    def leave(self) -> None:
        """Does not wait for the others."""
        if not self.node:
            return
        self.node.Free()
        if self in _joined:
            _joined.remove(self)
            votes = array("q", (0, 0, 0, self.rank))
            _leaving[self] = self._vote(votes), votes
        else:
            self.comm.Free()


def _finish_leaving() -> None:
    for communicator, (request, _) in list(_leaving.items()):
        if request.Test():
            del _leaving[communicator]
            communicator.comm.Free()


def _leave_all() -> None:
    if aborting.is_set():
        return
    for communicator in list(_joined):
        communicator.leave()
    _finish_leaving()
    while _leaving:
        time.sleep(_EXIT_POLL_SECONDS)
        _finish_leaving()


def _describe(failure: BaseException) -> tuple[str, str]:
    """The error's class among distfft's, and its text. The error itself might not survive pickling."""
    known = [kind.__name__ for kind in type(failure).__mro__ if kind.__module__ == errors.__name__]
    return (known[0], str(failure)) if known else (DistFFTError.__name__, f"{type(failure).__name__}: {failure}")


def _common_error(reports: list[tuple[str, tuple[str, str] | None]]) -> Exception:
    failures = [(rank, *failure) for rank, (_, failure) in enumerate(reports) if failure]
    if not failures:
        rank = next(rank for rank, (call, _) in enumerate(reports) if call != reports[0][0])
        return DistFFTError(f"ranks disagree: rank 0 called {reports[0][0]}, but rank {rank} called {reports[rank][0]}")
    rank, kind, text = failures[0]
    if not re.search(rf"\brank {rank}\b", text):
        text = f"rank {rank}: {text}"
    if len(failures) > 1:
        text += f" ({len(failures)} of {len(reports)} ranks failed)"
    return getattr(errors, kind)(text)


@cache
def _attribute_key() -> int:
    return mpi().Comm.Create_keyval(delete_fn=lambda comm, key, communicator: communicator.leave())
