"""Device and pinned memory, which is freed when the last reference to it goes, and the order of work on it."""

import sys
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from operator import call
from typing import Any

from distfft.array_libraries import in_device_memory
from distfft.gpu.device import Device
from distfft.gpu.releases import finish_releases
from distfft.gpu.vendor import OutOfMemoryError
from distfft.recent import recalled

SPARE_SIZES, SPARES_OF_ONE_SIZE = 8, 2
# When a plan first makes an array this large, other plans' spares go.
LARGE_BYTES = 2**26


class Block:
    """One allocation."""

    def __init__(self, device: Device, size: int, *, pinned: bool = False) -> None:
        self.device, self.size = device, size
        # Whether another library has seen it, and whether that one has streams that distfft does not know.
        self.exported = self.unfollowed = False
        with device as runtime:
            try:
                self.address = runtime.allocate(max(size, 1), pinned)
            except OutOfMemoryError as error:
                where = "pinned host memory" if pinned else f"memory on device {device.number} ({device.hardware.name})"
                raise OutOfMemoryError(f"out of {where}: {size} more bytes are needed") from error
        device.when_dropped(self, runtime.free, self.address, pinned)


class Storage:
    """What all views of one device array have in common."""

    __slots__ = ("__weakref__", "block", "device", "followed", "owner", "pool", "spare", "streams")

    def __init__(
        self, device: Device, pool: "Pool", owner: Any, streams: tuple[int, ...] = (), followed: bool = True
    ) -> None:
        """`owner` is a block, or another library's array. That may name `streams`, or have some that are unknown."""
        self.device, self.pool, self.owner, self.streams, self.followed = device, pool, owner, streams, followed
        self.block: Block | None = owner if type(owner) is Block else None
        self.spare: _Spare | None = None

    def count_write(self) -> None:
        count_writes((self.owner,), (0,))


def count_writes(arrays: Sequence[Any], outputs: Iterable[int]) -> None:
    """Tells PyTorch if its tensors change, so that autograd refuses to use a value that it had saved."""
    if torch := sys.modules.get("torch"):
        for number in outputs:
            owner = arrays[number].storage.owner if in_device_memory(arrays[number]) else arrays[number]
            if isinstance(owner, torch.Tensor):
                torch.autograd.graph.increment_version(owner)


class _Spare(weakref.ref[Storage]):
    """Puts itself among a pool's spares when the storage goes. Unlike `__del__`, that cannot swallow a signal."""

    __slots__ = ("block",)
    block: Block


def _no_spares() -> deque[_Spare]:
    return deque(maxlen=SPARES_OF_ONE_SIZE)


class Pool:
    """Keeps a few dropped blocks for the next call, since allocating and freeing both stall the device."""

    def __init__(self) -> None:
        self._spares: dict[tuple[Device, int], deque[_Spare]] = {}
        self._in_use: dict[tuple[Device, int], weakref.ref[Storage]] = {}  # by address
        self._lock, self._closed = threading.RLock(), False
        _pools[self] = None

    def storage(self, device: Device, size: int) -> Storage:
        """Returns memory that comes back to the pool when it is dropped."""
        with self._lock:
            if size >= LARGE_BYTES and (device, size) not in self._spares:  # the program has turned to other work
                _drop_all_spares(but=self)
            spares = recalled(self._spares, (device, size), _no_spares, SPARE_SIZES)
            block = spares.pop().block if spares else self.allocate(device, size)
            if block.exported:
                device.finish_all_streams()
                block.exported = block.unfollowed = False
            storage = Storage(device, self, block)
            if not self._closed:
                storage.spare = _Spare(storage, spares.append)
                storage.spare.block = block
                self._in_use[device, block.address] = weakref.ref(storage)
            return storage

    def allocate(self, device: Device, size: int) -> Block:
        """Returns a block that does not come back to the pool."""
        with self._lock:
            if len(self._in_use) % 64 == 63:
                self._in_use = {key: storage for key, storage in self._in_use.items() if storage()}
            with suppress(OutOfMemoryError):
                return Block(device, size)
            _drop_all_spares()
            finish_releases()
            return Block(device, size)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for storage in filter(None, [reference() for reference in self._in_use.values()]):
                storage.spare = None
            self._in_use.clear()
            self._drop_spares()
        finish_releases()

    def _drop_spares(self) -> None:
        for spares in self._spares.values():
            spares.clear()


# Unlike a set's, its members can be listed while another thread adds one.
_pools = weakref.WeakKeyDictionary[Pool, None]()


def _drop_all_spares(*, but: Pool | None = None) -> None:
    """It passes over a pool that another thread is in, which may be waiting for this thread's."""
    for pool in filter(None, map(call, _pools.keyrefs())):
        if pool is not but and pool._lock.acquire(blocking=False):
            try:
                pool._drop_spares()
            finally:
                pool._lock.release()


class StreamOrder:
    """Puts distfft's work after the caller's, and the caller's next work after it, without making the host wait.

    Only where an array's library has streams that distfft does not know, the host waits instead.
    """

    __slots__ = ("_streams",)

    def __init__(self, storages: Iterable[Storage], devices: Iterable[Device] = ()) -> None:
        """Begins the span that `end` closes."""
        streams: dict[Device, frozenset[int] | None] = {}
        for device in devices:
            streams[device] = device.callers_streams()
        for storage in storages:
            device = storage.device
            if not storage.followed or (storage.block and storage.block.unfollowed):
                streams[device] = None
            elif device not in streams:
                streams[device] = device.callers_streams().union(storage.streams)
            elif storage.streams and (known := streams[device]) is not None:
                streams[device] = known.union(storage.streams)
        self._streams = streams
        for device, known in streams.items():
            if known is None:
                device.finish_all_streams()
            elif known:
                device.follow(known)

    def end(self) -> None:
        for device, known in self._streams.items():
            if known is None:
                device.finish()
            elif known:
                device.lead(known)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        self.end()
