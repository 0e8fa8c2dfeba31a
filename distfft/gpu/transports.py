"""The ways to carry spans of device memory between ranks, and the choice among them."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

from distfft.geometry.strides import round_up
from distfft.gpu.cuda.nccl import nccl
from distfft.gpu.device import Device, Event
from distfft.gpu.memory import Block
from distfft.transport import messages
from distfft.transport.communicator import Communicator
from distfft.transport.messages import Region
from distfft.transport.mpi import each_completed, wait

GPU_AWARE_MPI, NCCL, HOST_STAGING = "GPU-aware MPI", "NCCL", "MPI through pinned host memory"
# Staged messages travel in pieces of this size, so that copies and sends overlap.
STAGING_CHUNK_BYTES = 4 * 2**20


class Parcel(NamedTuple):
    peer: int
    device: Device
    address: int
    size: int

    def chunks(self, most: int) -> Iterator["Parcel"]:
        for start in range(0, self.size, most):
            yield self._replace(address=self.address + start, size=min(most, self.size - start))

    def at(self, address: int) -> Region:
        return Region(self.peer, address, (), (), self.size)


class Transport(Protocol):
    def prepare(self, sends: Sequence[Parcel], receives: Sequence[Parcel]) -> Callable[[], None]:
        """What it returns is ordered with the devices' streams, before and after."""


def open_transport(kind: str, communicator: Communicator, device: Device) -> Transport:
    """Collective."""
    return (
        _Nccl.of(communicator, device)
        if kind == NCCL
        else _GpuAwareMpi(communicator)
        if kind == GPU_AWARE_MPI
        else _HostStaging(communicator)
    )


class _GpuAwareMpi:
    def __init__(self, communicator: Communicator) -> None:
        self._comm = communicator.comm

    def prepare(self, sends: Sequence[Parcel], receives: Sequence[Parcel]) -> Callable[[], None]:
        # Plain counts only: MPI libraries are slow, or wrong, with derived types on devices.
        outgoing, incoming = (
            [chunk.at(chunk.address) for parcel in parcels for chunk in parcel.chunks(messages.LARGEST_COUNT)]
            for parcels in (sends, receives)
        )

        def carry() -> None:
            _finish([*sends, *receives])
            with [*sends, *receives][0].device:  # MPI needs a current device to recognise its pointers
                messages.exchange(self._comm, outgoing, incoming)

        return carry


class _HostStaging:
    def __init__(self, communicator: Communicator) -> None:
        self._comm = communicator.comm
        self._pinned: Block | None = None

    def prepare(self, sends: Sequence[Parcel], receives: Sequence[Parcel]) -> Callable[[], None]:
        comm = self._comm
        staggered = sorted(sends, key=lambda parcel: (parcel.peer - comm.rank) % comm.size)
        outgoing, incoming = (
            [chunk for parcel in parcels for chunk in parcel.chunks(STAGING_CHUNK_BYTES)]
            for parcels in (staggered, receives)
        )
        size = sum(round_up(chunk.size) for chunk in outgoing + incoming)
        if self._pinned is None or self._pinned.size < size:
            self._pinned = Block([*sends, *receives][0].device, size, pinned=True)
        pinned, places = self._pinned, [self._pinned.address]
        for chunk in outgoing + incoming:
            places.append(places[-1] + round_up(chunk.size))
        leaving = [(chunk, place, Event(chunk.device)) for chunk, place in zip(outgoing, places, strict=False)]
        arriving = list(zip(incoming, places[len(outgoing) :], strict=False))

        def carry(_: object = pinned) -> None:
            requests = messages.start(comm, [], [chunk.at(place) for chunk, place in arriving])
            for chunk, place, copied in leaving:
                with chunk.device as runtime:
                    runtime.copy(place, chunk.address, chunk.size, "to host", chunk.device.stream)
                    copied.record()
            sent = []
            for chunk, place, copied in leaving:
                copied.finish()
                sent += messages.start(comm, [chunk.at(place)], [])
            for number in each_completed(requests):
                chunk, place = arriving[number]
                chunk.device.copy(chunk.address, place, chunk.size, "to device")
            wait(sent)
            _finish(receives)  # the next exchange reuses the pinned memory

        return carry


class _Nccl:
    """Joining takes about a second, so a communicator's ranks do it once for each choice of devices."""

    _joined: weakref.WeakKeyDictionary[Communicator, dict[Any, "_Nccl"]] = weakref.WeakKeyDictionary()  # noqa: RUF012

    @classmethod
    def of(cls, communicator: Communicator, device: Device) -> "_Nccl":
        joined, devices = cls._joined.setdefault(communicator, {}), tuple(communicator.comm.allgather(device.number))
        if devices not in joined:
            joined[devices] = cls(communicator, device)
        return joined[devices]

    def __init__(self, communicator: Communicator, device: Device) -> None:
        self._device = device
        with communicator.check_collectively("naming an NCCL communicator"):
            name = nccl().new_name() if communicator.rank == 0 else None
        name = communicator.comm.bcast(name)
        with communicator.check_collectively("joining an NCCL communicator"), device:
            self._comm = nccl().join(name or b"", communicator.size, communicator.rank)
            device.when_dropped(self, nccl().leave, self._comm)

    def prepare(self, sends: Sequence[Parcel], receives: Sequence[Parcel]) -> Callable[[], None]:
        outgoing, incoming = (
            [(each.peer, each.address, each.size) for each in parcels] for parcels in (sends, receives)
        )
        return partial(self._carry, outgoing, incoming)

    def _carry(self, sends: Sequence[Any], receives: Sequence[Any]) -> None:
        with self._device:
            nccl().exchange(self._comm, sends, receives, self._device.stream)


def _finish(parcels: Sequence[Parcel]) -> None:
    for device in {parcel.device for parcel in parcels}:
        device.finish()
