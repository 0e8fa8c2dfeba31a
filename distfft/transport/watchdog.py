"""The time limit on waiting for other ranks."""

import math
import os
import time
from contextlib import suppress
from typing import Any

from distfft.transport.mpi import end_job, mpi

# The tags are unusual, since before a communicator's first plan they travel on the caller's own.
PING, REPLY = 32_717, 32_719
REPLY_SECONDS = 1.0
# Ranks reach their limits this much apart, first to last, so that one reports for all.
STAGGER_SECONDS = 1.0
# How many of the missing ranks a message lists.
MOST_NAMED = 32


def default_timeout() -> float:
    """DISTFFT_TIMEOUT in seconds; infinite unless it is a positive number."""
    with suppress(KeyError, ValueError):
        if (seconds := float(os.environ["DISTFFT_TIMEOUT"])) > 0:
            return seconds
    return math.inf


class Watchdog:
    """A rank that reaches the limit pings the others, names the silent ones, and ends the job.

    It cannot raise instead: a collective operation is under way, which a late rank would complete and go on from.
    """

    def __init__(self, comm: Any) -> None:
        self._comm, self._reported = comm, False

    def attend(self, waited: float, call: str, timeout: float) -> None:
        """Called again and again by a rank that has waited that many seconds in that call."""
        comm = self._comm
        self._reply()
        if self._reported or waited <= timeout + STAGGER_SECONDS * comm.rank / comm.size:
            return
        silent = set(range(comm.size)) - {comm.rank}
        for rank in silent:
            comm.Isend(b"", rank, PING).Free()
        end = time.monotonic() + REPLY_SECONDS
        while time.monotonic() < end:
            self._reply()
            silent.discard(self._receive(REPLY))
            os.sched_yield()
        end_job(f"rank {comm.rank} waited more than {timeout:g} s in {call}; {_diagnosis(sorted(silent))}")

    def _reply(self) -> None:
        """Answers a ping. Its sender is about to report, so this rank will not."""
        if (rank := self._receive(PING)) is not None:
            self._comm.Isend(b"", rank, REPLY).Free()
            self._reported = True

    def _receive(self, tag: int) -> int | None:
        if not self._comm.Iprobe(tag=tag, status=(status := mpi().Status())):
            return None
        self._comm.Recv(bytearray(), status.source, tag)
        return status.source


def _diagnosis(silent: list[int]) -> str:
    if not silent:
        return "all ranks are waiting too, so the network is slow or has failed"
    ranks = ", ".join(map(str, silent[:MOST_NAMED]))
    if len(silent) > MOST_NAMED:
        ranks += f" and {len(silent) - MOST_NAMED} more"
    return f"ranks {ranks} never arrived" if len(silent) > 1 else f"rank {ranks} never arrived"
