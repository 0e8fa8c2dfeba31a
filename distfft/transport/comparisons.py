"""Two ways for ranks to compare a status and a digest: through shared memory, or by an allreduce.

In both, `matches` posts this rank's values. Unless it returns True, the caller polls `outcome` until that answers.
"""

import mmap
import platform
from array import array
from typing import Any

from distfft.transport.mpi import mpi, wait_until
from distfft.transport.shared_memory import share

# Each rank's flags have a pair of cache lines to themselves, since processors fetch lines in pairs.
_FLAG_WORDS = 16
# A flag's bits, from the lowest: the digest, the status, and one that tells a flag from the last in its place.
DIGEST_BITS, _STATUS_MASK, _PHASE = 56, 0b111, 1 << 60


class NodeFlags:
    """A barrier and a comparison between the ranks of a node, by plain loads and stores in shared memory.

    Each rank writes only its own words: a count of barriers, and two flags that comparisons use in turn. Two are
    enough, since no rank can post a third before all have posted the second, and so have read the first.
    """

    def __init__(self, node: Any, memory: mmap.mmap, spins: int) -> None:
        self._node, self._words, self._spins = node, memoryview(memory).cast("q"), range(spins)
        self._firsts = range(0, node.size * _FLAG_WORDS, _FLAG_WORDS)
        self._own = own = self._firsts[node.rank]
        self._others = [first for first in self._firsts if first != own]
        # For each of four turns: the flag's place among a rank's words, this rank's word, the others', and the phase.
        self._turns = [
            (place, own + place, [first + place for first in self._others], phase)
            for phase in (_PHASE, 0)
            for place in (1, 2)
        ]
        self._barriers, self._turn = 0, -1

    @staticmethod
    def of(node: Any, spins: int) -> "NodeFlags | None":
        """Collective. None on the ranks that cannot have them."""
        # Other processors reorder loads and stores unless there is a fence, which Python cannot issue.
        if node.size == 1 or platform.machine() != "x86_64":
            return None
        shared = share(node, 0 if node.rank else node.size * _FLAG_WORDS * 8)
        return NodeFlags(node, shared[0], spins) if shared else None

    def barrier(self) -> None:
        """Returns once all ranks of the node have called it."""
        words = self._words
        words[self._own] = self._barriers = count = self._barriers + 1
        for other in self._others:
            if words[other] < count:
                for _ in self._spins:
                    if words[other] >= count:
                        break
                else:
                    return wait_until(self._all_at_barrier)
        return None

    def matches(self, status: int, digest: int) -> bool:
        """Posts this rank's flag. True if the others soon post the same; otherwise ask `outcome`."""
        self._turn = turn = (self._turn + 1) & 3
        _, own, others, phase = self._turns[turn]
        words = self._words
        words[own] = flag = digest | status << DIGEST_BITS | phase if status else digest | phase
        for other in others:
            if words[other] != flag:
                for _ in self._spins:
                    if words[other] == flag:
                        break
                else:
                    return False
        return True

    def outcome(self) -> tuple[int, int, bool] | None:
        """The highest status, a rank that posted it, and whether all digests are equal. None until all have posted."""
        place, _, _, phase = self._turns[self._turn]
        flags = [self._words[first + place] for first in self._firsts]
        if any(flag & _PHASE != phase for flag in flags):
            self._keep_messages_moving()
            return None
        status, rank = max((flag >> DIGEST_BITS & _STATUS_MASK, rank) for rank, flag in enumerate(flags))
        return status, rank, len({flag % (1 << DIGEST_BITS) for flag in flags}) == 1

    def _all_at_barrier(self) -> bool:
        self._keep_messages_moving()
        return all(self._words[other] >= self._barriers for other in self._others)

    def _keep_messages_moving(self) -> None:
        """A late rank may be waiting for a message from this one, which MPI sends only while it is called."""
        self._node.Iprobe()


class Allreduction:
    """The comparison of `NodeFlags` by an allreduce, for ranks that share no memory."""

    def __init__(self, comm: Any) -> None:
        self._comm, self._rank, self._size, self._values = comm, comm.rank, comm.size, array("q", (0, 0, 0))
        self._arguments = mpi().IN_PLACE, [self._values, mpi().INT64_T], mpi().MAX

    def matches(self, status: int, digest: int) -> bool:
        """Starts the allreduce. One maximum finds both the highest digest and, negated, the lowest."""
        values = self._values
        values[0], values[1], values[2] = status * self._size + self._rank, digest, -digest
        self._request = self._comm.Iallreduce(*self._arguments)
        return False

    def outcome(self) -> tuple[int, int, bool] | None:
        if not self._request.Test():
            return None
        highest, digest, negated = self._values
        return highest // self._size, highest % self._size, digest == -negated
