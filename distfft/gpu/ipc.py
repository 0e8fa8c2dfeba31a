"""A plan's arenas on GPUs, and access to those of the other workers on the node.

Memory that was exported must outlive the peers' handles to it, and closing a plan never communicates. So it stays in
a ledger, until a later collective call finds that every rank of the node has let go.
"""

import itertools
import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from distfft.errors import DistFFTError
from distfft.geometry.strides import round_up
from distfft.gpu.device import Device
from distfft.gpu.memory import Block, Pool
from distfft.gpu.releases import finish_releases
from distfft.gpu.vendor import DEFAULT_STREAM, SharedEventRuntime
from distfft.planner.steps import Arena
from distfft.runtime.memory import end_to_end
from distfft.transport.communicator import Communicator

# The driver packs smaller allocations together, and a handle would open them all.
EXPORT_GRANULE = 2**21


class _Ledger:
    def __init__(self) -> None:
        self.numbers = itertools.count()
        self.exported: dict[int, Block] = {}
        self.closed: set[int] = set()
        self.barriers: dict[tuple[int, ...], StreamBarrier] = {}  # by each rank's device


_ledgers: weakref.WeakKeyDictionary[Communicator, _Ledger] = weakref.WeakKeyDictionary()


def free_closed_exports(communicator: Communicator) -> None:
    """Frees the memory of the plans that all ranks of the node have closed. Collective."""
    if ledger := _ledgers.get(communicator):
        finish_releases(quietly=True)
        for number in set.intersection(*communicator.node.allgather(ledger.closed.copy())):
            ledger.closed.remove(number)
            ledger.exported.pop(number, None)


class DeviceArenas:
    """One block for each of this rank's workers, and the address of every arena that they can reach."""

    def __init__(self, sizes: Mapping[Arena, int], devices: Mapping[int, Device], pool: Pool, shared: bool) -> None:
        self._devices = devices
        self.blocks: dict[int, Block] = {}
        self.addresses: dict[Arena, int] = {}
        for worker, device in devices.items():
            offsets, size = end_to_end({arena: size for arena, size in sizes.items() if arena.owner == worker})
            if size:
                self.blocks[worker] = block = pool.allocate(device, round_up(size, EXPORT_GRANULE) if shared else size)
                self.addresses |= {arena: block.address + offset for arena, offset in offsets.items()}

    def share(self, communicator: Communicator) -> bool:
        """Collective. Whether this rank now reaches all arenas of its node."""
        if communicator.node.size == 1:
            return all(self._enable_peer(*pair) for pair in itertools.permutations(self._devices.values(), 2))
        ledger = _ledgers.setdefault(communicator, _Ledger())
        number = next(ledger.numbers)
        device = self._devices[communicator.rank]
        block = self.blocks.get(communicator.rank)
        opened: list[int] = []
        device.when_dropped(self, _close, device, opened, ledger.closed, number)
        offer: tuple[bytes | None, dict[Arena, int]] = None, {}
        if block:
            offer = None, {arena: address - block.address for arena, address in self.addresses.items()}
            with suppress(DistFFTError), device as runtime:
                offer, ledger.exported[number] = (runtime.export_memory(block.address), offer[1]), block
        for rank, (handle, offsets) in enumerate(communicator.node.allgather(offer)):
            if offsets and rank != communicator.node.rank:
                if handle is None:
                    return False
                try:
                    with device as runtime:
                        opened.append(runtime.open_memory(handle))
                except DistFFTError:
                    return False
                self.addresses |= {arena: opened[-1] + offset for arena, offset in offsets.items()}
        return True

    @staticmethod
    def _enable_peer(device: Device, other: Device) -> bool:
        with device as runtime:
            return runtime.enable_peer(other.number)


def _close(device: Device, opened: list[int], closed: set[Any], number: int) -> None:
    for address in opened:
        device.runtime.close_memory(address)
    closed.add(number)


class StreamBarrier:
    """Holds each rank's later work until the node's earlier work is done, without making the host wait for a GPU."""

    @classmethod
    def of(cls, communicator: Communicator, device: Device) -> "StreamBarrier | None":
        """Collective. A node's ranks make one for each choice of devices, which then serves all their plans."""
        if communicator.size == 1 or not isinstance(device.runtime, SharedEventRuntime):
            return None
        barriers = _ledgers.setdefault(communicator, _Ledger()).barriers
        devices = tuple(communicator.comm.allgather(device.number))
        if devices not in barriers:
            barriers[devices] = cls(communicator, device, device.runtime)
        return barriers[devices] if communicator.node.size > 1 else None

    def __init__(self, communicator: Communicator, device: Device, runtime: SharedEventRuntime) -> None:
        self._device, node = device, communicator.node
        with communicator.check_collectively("sharing an event"), device:
            self._own, handle = runtime.new_shared_event()
            device.when_dropped(self, device.runtime.destroy_event, self._own)
        handles = node.allgather(handle)
        with communicator.check_collectively("opening the other ranks' events"), device:
            self._others = [runtime.open_event(each) for rank, each in enumerate(handles) if rank != node.rank]
            for event in self._others:
                device.when_dropped(self, device.runtime.destroy_event, event)

    def issue(self, communicator: Communicator) -> None:
        """A wait is for an event's latest record, so the hosts meet both before and after they issue their waits."""
        with self._device as runtime:
            runtime.record(self._own, DEFAULT_STREAM)
            communicator.node_barrier()
            for event in self._others:
                runtime.wait(DEFAULT_STREAM, event)
            communicator.node_barrier()
