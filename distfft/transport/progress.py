"""Messages that travel while the passes run.

Most MPI libraries move a message on only while they are called, so the passes call `test` as they go. A large message
also waits for the receiver's answer, which queues behind all that the receiver is sending; the link then carries one
direction at a time. So messages go in slices, and only a few to each peer are under way.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from distfft.transport.messages import Region, post
from distfft.transport.mpi import mpi, wait_until

SLICE_BYTES, SLICES_UNDER_WAY = 2**18, 2


class Progress:
    """Rounds of messages that are under way, each known by a key."""

    def __init__(self, comm: Any) -> None:
        self._comm = comm
        self._arriving: dict[Hashable, list[Any]] = {}
        self._queues: dict[int, deque[tuple[Hashable, Region]]] = defaultdict(deque)  # by peer
        self._leaving: list[tuple[Any, Hashable, int]] = []  # each slice's request, round and peer
        self._unsent: Counter[Hashable] = Counter()

    def start(self, key: Hashable, sends: Iterable[Region], receives: Iterable[Region]) -> None:
        """Posts all of the round's receives, and queues its sends."""
        self._arriving[key] = [post(self._comm.Irecv, part) for region in receives for part in sliced(region)]
        for region in sends:
            for part in sliced(region):
                self._queues[part.peer].append((key, part))
                self._unsent[key] += 1
        self.test()

    def wait(self, key: Hashable) -> None:
        """Returns once the round has been sent and received. Other rounds move on meanwhile."""

        def done() -> bool:
            self.test()
            return not self._unsent[key] and mpi().Request.Testall(self._arriving[key])

        wait_until(done)
        del self._arriving[key], self._unsent[key]

    def test(self) -> None:
        """Lets MPI move data, and starts the next slices in place of those that have left."""
        if not self._leaving and self._arriving:
            self._comm.Iprobe(tag=0)
        for number in sorted(mpi().Request.Testsome([each[0] for each in self._leaving]) or (), reverse=True):
            self._unsent[self._leaving.pop(number)[1]] -= 1
        busy = Counter(peer for *_, peer in self._leaving)
        for peer in sorted(self._queues, key=lambda peer: (peer - self._comm.rank) % self._comm.size):
            queue = self._queues[peer]
            for _ in range(min(len(queue), SLICES_UNDER_WAY - busy[peer])):
                key, part = queue.popleft()
                self._leaving.append((post(self._comm.Isend, part), key, peer))
            if not queue:
                del self._queues[peer]


def sliced(region: Region) -> Iterator[Region]:
    """Cuts a region into slices of about `SLICE_BYTES`. Both ends cut alike, whatever their strides."""
    if not region.shape:
        region = region._replace(shape=(region.itemsize,), strides=(1,), itemsize=1)
    (count, *rest), stride = region.shape, region.strides[0]
    row_bytes = math.prod(rest) * region.itemsize
    slices = -(-count * row_bytes // SLICE_BYTES)
    rows = -(-count // slices)
    for first in range(0, count, rows):
        address = region.address + first * stride
        if row_bytes > SLICE_BYTES:
            yield from sliced(Region(region.peer, address, tuple(rest), region.strides[1:], region.itemsize))
        else:
            yield Region(region.peer, address, (min(rows, count - first), *rest), region.strides, region.itemsize)
