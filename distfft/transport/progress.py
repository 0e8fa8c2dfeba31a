"""Messages that travel while the passes run.

Most MPI libraries move a message on only while they are called, so the compiled loop calls `poll`. A large message
also waits for the receiver's answer, which queues behind all that the receiver is sending; the link then carries one
direction at a time. So messages go in slices, and only a few to each peer are under way.
"""

import ctypes
import math
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from distfft.transport.messages import Region, post
from distfft.transport.mpi import mpi, wait_until

SLICE_BYTES, SLICES_UNDER_WAY = 2**18, 2


class Progress:
    """Each batch of messages has a key."""

    def __init__(self, comm: Any) -> None:
        self._comm = comm
        self._arriving: dict[Hashable, list[Any]] = {}
        self._queues: dict[int, deque[tuple[Hashable, Region]]] = defaultdict(deque)  # by peer
        self._leaving: list[tuple[Any, Hashable, int]] = []
        self._unsent: Counter[Hashable] = Counter()
        self._failure: BaseException | None = None
        self._function: Any = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(_weakly(self))
        self.poll = ctypes.cast(self._function, ctypes.c_void_p).value or 0

    def start(self, key: Hashable, sends: Iterable[Region], receives: Iterable[Region]) -> None:
        self._arriving[key] = [post(self._comm.Irecv, part) for region in receives for part in sliced(region)]
        for region in sends:
            for part in sliced(region):
                self._queues[part.peer].append((key, part))
                self._unsent[key] += 1
        self._advance()

    def finish(self, key: Hashable) -> None:
        def done() -> bool:
            self._advance()
            return not self._unsent[key] and mpi().Request.Testall(self._arriving[key])

        if self._failure:
            raise self._failure
        wait_until(done)
        del self._arriving[key], self._unsent[key]

    def _advance(self) -> None:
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


def _weakly(progress: Progress) -> Callable[[int], int]:
    reference = weakref.proxy(progress)

    def poll(_: int) -> int:
        try:
            reference._advance()
        except BaseException as error:  # ctypes would print it and carry on
            reference._failure = error
        return 0

    return poll


def sliced(region: Region) -> Iterator[Region]:
    """Both ends cut alike, whatever their strides."""
    if not region.shape:
        region = region._replace(shape=(region.itemsize,), strides=(1,), itemsize=1)
    (count, *rest), stride = region.shape, region.strides[0]
    row_bytes = math.prod(rest) * region.itemsize
    rows = -(-count // -(-count * row_bytes // SLICE_BYTES))
    for first in range(0, count, rows):
        address = region.address + first * stride
        if row_bytes > SLICE_BYTES:
            yield from sliced(Region(region.peer, address, tuple(rest), region.strides[1:], region.itemsize))
        else:
            yield Region(region.peer, address, (min(rows, count - first), *rest), region.strides, region.itemsize)
