"""Carries rounds of messages between GPUs: by a GPU-aware MPI, by NCCL, or through pinned host memory."""

import ctypes
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from distfft.errors import DistFFTError
from distfft.geometry.box import Box
from distfft.geometry.partition import Integers
from distfft.geometry.strides import lay_out, round_up
from distfft.gpu.cuda import nccl
from distfft.gpu.device import Device, Event
from distfft.gpu.ends import Base, End, Piece
from distfft.gpu.kernels.copies import copy_launches
from distfft.gpu.launching import copier
from distfft.gpu.memory import Block
from distfft.gpu.vendor import DEFAULT_STREAM, Vendor
from distfft.planner.steps import Arena, Message, Start
from distfft.runtime.specification import Capabilities, PlanSpec
from distfft.transport import messages
from distfft.transport.communicator import Communicator
from distfft.transport.messages import Region
from distfft.transport.mpi import each_completed, mpi, wait

GPU_AWARE_MPI = "GPU-aware MPI"
NCCL = "NCCL"
HOST_STAGING = "MPI through pinned host memory"
# Staged messages travel in pieces of this size, so that copies and sends overlap.
STAGING_CHUNK_BYTES = 4 * 2**20


def mpi_takes_device_pointers(vendor: Vendor) -> bool:
    """An MPI that does not would crash on them, so the answer is no unless it says yes."""
    if forced := os.environ.get("DISTFFT_GPU_AWARE_MPI"):
        return forced == "1"
    if "CRAY" in mpi().Get_library_version():
        return os.environ.get("MPICH_GPU_SUPPORT_ENABLED") == "1"
    libraries = ctypes.CDLL(None), ctypes.CDLL(mpi().__file__)

    def function(name: str) -> Any:
        return next((getattr(library, name) for library in libraries if hasattr(library, name)), None)

    # MPICH and its derivatives have this one. Before version 4, the others can abort there.
    if query := function("MPIX_GPU_query_support"):
        return query(vendor.mpich_gpu_type, ctypes.byref(answer := ctypes.c_int())) == 0 and bool(answer.value)
    return any(query() == 1 for query in filter(None, map(function, vendor.mpi_queries)))


def has_nccl(*, required: bool) -> bool:
    try:
        return bool(nccl())
    except DistFFTError:
        if required:
            raise
        return False


def choose_transport(asked: str, node_of: Integers, ranks: Sequence[Capabilities]) -> str:
    """Returns what carries the messages. All ranks choose alike."""
    one_device_each = all(len(own.devices) == 1 for own in ranks)
    if asked == "nccl":
        if not one_device_each:
            raise DistFFTError("transport nccl takes one device per rank")
        return NCCL
    if asked != "host" and all(own.gpu_aware_mpi for own in ranks):
        return GPU_AWARE_MPI
    own_gpus = len({(node, own.location) for node, own in zip(node_of.tolist(), ranks, strict=True)}) == len(ranks)
    return NCCL if one_device_each and own_gpus and all(own.nccl for own in ranks) else HOST_STAGING


class Span(NamedTuple):
    """Contiguous device memory that goes to or comes from rank `peer`. Its offset is from `Base.ARENAS`."""

    peer: int
    device: Device
    offset: int
    size: int

    def chunks(self, most: int) -> Iterator["Span"]:
        for start in range(0, self.size, most):
            yield self._replace(offset=self.offset + start, size=min(most, self.size - start))

    def at(self, address: int) -> Region:
        return Region(self.peer, address, (), (), self.size)


# Starts a round, given the address that offsets count from, and returns what completes it.
Round = Callable[[int], Callable[[], None]]


class Transport(Protocol):
    def prepare(self, sends: Sequence[Span], receives: Sequence[Span]) -> Round:
        """The round begins after the work on the devices' streams, and their work after its completion sees it."""


def open_transport(kind: str, communicator: Communicator, device: Device) -> Transport:
    """Collective."""
    if kind == NCCL:
        return _Nccl.of(communicator, device)
    return (_GpuAwareMpi if kind == GPU_AWARE_MPI else _HostStaging)(communicator)


class Exchange:
    """One round of messages: packing, copies between a rank's own devices, and the transport."""

    def __init__(
        self,
        step: Start,
        spec: PlanSpec,
        devices: Mapping[int, Device],
        arenas: Mapping[Arena, int],
        packing: Mapping[int, int],
        transport: Transport,
    ) -> None:
        """`arenas` and each worker's `packing` room are offsets from `Base.ARENAS`."""
        self._devices, self._arenas, self._topology, self._free = devices, arenas, spec.topology, dict(packing)
        # Both ranks of a pair then list their messages alike, however many devices each has.
        sends, self._packs = self._spans(sorted(step.sends, key=lambda m: (m.arena.owner, m.peer)), sending=True)
        receives, self._unpacks = self._spans(sorted(step.receives, key=lambda m: (m.peer, m.arena.owner)))
        own, remote = (
            [[span for span in spans if (span.peer == spec.rank) == local] for spans in (sends, receives)]
            for local in (True, False)
        )
        self._own = list(zip(*own, strict=True))
        self._round = transport.prepare(*remote) if any(remote) else None
        self._complete: Callable[[], None] | None = None

    def _spans(
        self, messages: Sequence[Message], *, sending: bool = False
    ) -> tuple[list[Span], list[Callable[[Sequence[int]], None]]]:
        spans, copies = [], []
        for message in messages:
            worker, offset = message.arena.owner, self._arenas[message.arena] + message.offset
            if not message.is_span:
                box = Box.whole(message.shape)
                dtype = np.dtype({4: "f4", 8: "f8", 16: "c16"}[message.itemsize])
                dense = lay_out(message.shape, tuple(range(len(message.shape))), message.itemsize, pad=False)[0]
                strided = End.of(Piece(box, Base.ARENAS, offset, message.strides), dtype)
                offset = self._free[worker]
                self._free[worker] += round_up(message.size)
                packed = End.of(Piece(box, Base.ARENAS, offset, dense), dtype)
                launches = copy_launches(strided, packed) if sending else copy_launches(packed, strided)
                copies.append(copier(launches, self._devices[worker]))
            spans.append(Span(self._topology.rank_of(message.peer), self._devices[worker], offset, message.size))
        return spans, copies

    def start(self, bases: Sequence[int]) -> None:
        for pack in self._packs:
            pack(bases)
        _finish([span for pair in self._own for span in pair])
        for source, target in self._own:  # a rank with several devices borrows no workspace
            with source.device as runtime:
                ends = target.offset, target.device.number, source.offset, source.device.number
                runtime.copy_between(*ends, source.size, DEFAULT_STREAM)
        self._complete = self._round(bases[Base.ARENAS]) if self._round else None

    def wait(self, bases: Sequence[int]) -> None:
        if self._complete:
            self._complete()
        _finish([source for source, _ in self._own])
        for unpack in self._unpacks:
            unpack(bases)


class _GpuAwareMpi:
    def __init__(self, communicator: Communicator) -> None:
        self._comm = communicator.comm

    def prepare(self, sends: Sequence[Span], receives: Sequence[Span]) -> Round:
        # Plain counts only: MPI libraries are slow, or wrong, with derived types on devices.
        chunks = [
            [chunk for span in each for chunk in span.chunks(messages.LARGEST_COUNT)] for each in (sends, receives)
        ]
        device = [*sends, *receives][0].device  # MPI needs a current device to recognise its pointers

        def start(base: int) -> Callable[[], None]:
            _finish([*sends, *receives])
            with device:
                requests = messages.start(
                    self._comm, *([each.at(base + each.offset) for each in some] for some in chunks)
                )

            def complete() -> None:
                with device:
                    wait(requests)

            return complete

        return start


class _HostStaging:
    def __init__(self, communicator: Communicator) -> None:
        self._comm = communicator.comm
        self._pinned: Block | None = None

    def prepare(self, sends: Sequence[Span], receives: Sequence[Span]) -> Round:
        comm = self._comm
        staggered = sorted(sends, key=lambda span: (span.peer - comm.rank) % comm.size)
        outgoing, incoming = (
            [chunk for span in spans for chunk in span.chunks(STAGING_CHUNK_BYTES)] for spans in (staggered, receives)
        )
        size = sum(round_up(chunk.size) for chunk in outgoing + incoming)
        if self._pinned is None or self._pinned.size < size:
            self._pinned = Block([*sends, *receives][0].device, size, pinned=True)
        pinned, places = self._pinned, [self._pinned.address]
        for chunk in outgoing + incoming:
            places.append(places[-1] + round_up(chunk.size))
        leaving = [(chunk, place, Event(chunk.device)) for chunk, place in zip(outgoing, places, strict=False)]
        arriving = list(zip(incoming, places[len(outgoing) :], strict=False))

        def start(base: int, _: object = pinned) -> Callable[[], None]:
            requests = messages.start(comm, [], [chunk.at(place) for chunk, place in arriving])
            sent = []
            for chunk, place, copied in leaving:
                with chunk.device as runtime:
                    runtime.copy(place, base + chunk.offset, chunk.size, "to host", DEFAULT_STREAM)
                    copied.record()
            for chunk, place, copied in leaving:
                copied.finish()
                sent += messages.start(comm, [chunk.at(place)], [])

            def complete() -> None:
                for number in each_completed(requests):
                    chunk, place = arriving[number]
                    chunk.device.copy(base + chunk.offset, place, chunk.size, "to device")
                wait(sent)
                _finish(receives)  # the next round reuses the pinned memory

            return complete

        return start


class _Nccl:
    """Joining takes about a second, so a communicator's ranks do it once for each choice of devices."""

    _joined: weakref.WeakKeyDictionary[Communicator, dict[Any, "_Nccl"]] = weakref.WeakKeyDictionary()  # noqa: RUF012

    @classmethod
    def of(cls, communicator: Communicator, device: Device) -> "_Nccl":
        joined = cls._joined.setdefault(communicator, {})
        devices = tuple(communicator.comm.allgather(device.number))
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

    def prepare(self, sends: Sequence[Span], receives: Sequence[Span]) -> Round:
        def start(base: int) -> Callable[[], None]:
            outgoing, incoming = (
                [(each.peer, base + each.offset, each.size) for each in some] for some in (sends, receives)
            )
            with self._device:
                nccl().exchange(self._comm, outgoing, incoming, DEFAULT_STREAM)
            return self._device.finish

        return start


def _finish(spans: Sequence[Span]) -> None:
    for device in {span.device for span in spans}:
        device.finish()
