"""The time limit on waiting. A rank that reaches it asks who else is waiting, names the others, and ends the job.

It cannot raise instead: a collective operation is under way, which a late rank would complete and go on from.
"""

import sys
import time
from typing import Any

# Unusual, since before a communicator's first plan these travel on the caller's own.
ASKING, PRESENT = 32_717, 32_719
# Shorter waits pay nothing for listening.
LISTENING_AFTER = 0.05
ANSWER_SECONDS = 1.0
# Ranks start asking this much apart, first to last, so that one does it for all.
STAGGER_SECONDS = 1.0
MOST_NAMED = 32


class Watchdog:
    def __init__(self, comm: Any, call: str, timeout: float) -> None:
        self.comm, self.call, self.timeout = comm, call, timeout
        self._answered = False

    def attend(self, waited: float) -> None:
        from mpi4py import MPI

        if waited < LISTENING_AFTER or not self.comm:
            return
        if self.comm.Iprobe(tag=ASKING, status=(status := MPI.Status())):
            self.comm.Recv(bytearray(), status.source, ASKING)
            self.comm.Isend(b"", status.source, PRESENT).Free()
            self._answered = True
        if not self._answered and waited > self.timeout + STAGGER_SECONDS * self.comm.rank / self.comm.size:
            self._take()

    def _take(self) -> None:
        from mpi4py import MPI

        absent = set(range(self.comm.size)) - {self.comm.rank}
        for rank in absent:
            self.comm.Isend(b"", rank, ASKING).Free()
        self._answered, end = True, time.monotonic() + ANSWER_SECONDS
        while time.monotonic() < end:
            self.attend(LISTENING_AFTER)
            if self.comm.Iprobe(tag=PRESENT, status=(status := MPI.Status())):
                self.comm.Recv(bytearray(), status.source, PRESENT)
                absent.discard(status.source)
        sys.stderr.write(
            f"distfft: rank {self.comm.rank} waited more than {self.timeout:g} s in {self.call}; "
            f"{_verdict(sorted(absent))}; ending the job\n"
        )
        sys.stderr.flush()
        MPI.COMM_WORLD.Abort(1)


def _verdict(absent: list[int]) -> str:
    if not absent:
        return "all ranks are waiting too, so the network is slow or has failed"
    more = f" and {len(absent) - MOST_NAMED} more" * (len(absent) > MOST_NAMED)
    return f"rank{'s' * (len(absent) > 1)} {', '.join(map(str, absent[:MOST_NAMED]))}{more} never arrived"
