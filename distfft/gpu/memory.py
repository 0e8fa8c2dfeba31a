"""Device and pinned memory, freed when the last reference to it goes."""

from collections import deque
from contextlib import suppress
from typing import NamedTuple

from distfft.gpu.device import Device
from distfft.gpu.vendor import OutOfMemoryError

SPARE_BLOCKS, SPARES_OF_ONE_SIZE = 16, 2


class Block:
    def __init__(self, device: Device, size: int, *, pinned: bool = False) -> None:
        self.device, self.size = device, size
        # Another library has seen it; perhaps one whose streams we cannot follow.
        self.exported = self.unfollowed = False
        with device as runtime:
            try:
                self.address = runtime.allocate(max(size, 1), pinned)
            except OutOfMemoryError as error:
                where = "pinned host memory" if pinned else f"memory on device {device.number} ({device.hardware.name})"
                raise OutOfMemoryError(f"out of {where}: {size} more bytes are needed") from error
        device.when_dropped(self, runtime.free, self.address, pinned)


class ExternalBuffer(NamedTuple):
    """Memory of the caller's, in the place of a block."""

    address: int
    size: int


class Pool:
    """Keeps a few dropped blocks for the next call, since allocating and freeing both stall the device."""

    def __init__(self) -> None:
        self._spares: deque[Block] = deque(maxlen=SPARE_BLOCKS)

    def lease(self, device: Device, size: int) -> "Lease":
        for block in self._matching(device, size):
            with suppress(ValueError):  # another thread took it
                self._spares.remove(block)
                if block.exported:
                    device.finish_all_streams()
                    block.exported = block.unfollowed = False
                return Lease(block, self)
        return Lease(self.allocate(device, size), self)

    def allocate(self, device: Device, size: int) -> Block:
        """A block that does not come back to the pool."""
        with suppress(OutOfMemoryError):
            return Block(device, size)
        self._spares.clear()
        return Block(device, size)

    def take_back(self, block: Block) -> None:
        if len(self._matching(block.device, block.size)) < SPARES_OF_ONE_SIZE:
            self._spares.append(block)

    def close(self) -> None:
        self._spares = deque(maxlen=0)

    def _matching(self, device: Device, size: int) -> list[Block]:
        return [block for block in self._spares.copy() if block.size == size and block.device is device]


class Lease:
    def __init__(self, block: Block, pool: Pool) -> None:
        self.block, self._pool = block, pool

    def __del__(self) -> None:
        self._pool.take_back(self.block)
