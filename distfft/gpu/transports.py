"""Carries rounds of messages between GPUs: by a GPU-aware MPI, by NCCL, or through pinned host memory.

Rounds travel beside the passes, on streams of their own or in MPI's hands. The host moves them on whenever it waits.
"""

import ctypes
import os
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

from distfft.errors import DistFFTError
from distfft.geometry.partition import Integers
from distfft.geometry.strides import round_up
from distfft.gpu.cuda.nccl import nccl
from distfft.gpu.device import Device, Event
from distfft.gpu.memory import Block
from distfft.gpu.vendor import CopyKind, Vendor
from distfft.runtime.specification import Capabilities
from distfft.transport import messages
from distfft.transport.communicator import Communicator
from distfft.transport.mpi import mpi

GPU_AWARE_MPI = "GPU-aware MPI"
NCCL = "NCCL"
HOST_STAGING = "MPI through pinned host memory"
# Staged messages travel in slices, so that copies and sends overlap. Each way, all peers share this many pinned slots.
# With more messages under way at once, MPI was slower.
SLICE_BYTES, SLOTS = 4 * 2**20, 3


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

    def slices(self, most: int) -> Iterator["Span"]:
        for start in range(0, self.size, most):
            yield self._replace(offset=self.offset + start, size=min(most, self.size - start))


@dataclass(eq=False)
class Round:
    """Messages that start together, once the passes before them have reached `ready` on each device."""

    sends: Sequence[Span]
    receives: Sequence[Span]
    ready: Sequence[Event]
    base: int = 0  # the address that offsets count from, in this call

    def is_ready(self) -> bool:
        return all(event.is_reached() for event in self.ready)


class Transport(Protocol):
    """Between two ranks, rounds and their messages match in the order in which they start."""

    def prepare(self, rounds: Sequence[Round]) -> None:
        """Takes the memory that any of these need. Local."""

    def start(self, round: Round) -> None:
        """Returns at once. The round's events have been recorded."""

    def advance(self) -> None:
        """Moves on whatever is under way, without waiting."""

    def is_complete(self, round: Round) -> bool:
        """Whether passes may now read what it has received, and overwrite what it has sent."""


def open_transport(kind: str, communicator: Communicator, device: Device) -> Transport:
    """Collective."""
    if kind == NCCL:
        return _Nccl(_NcclCommunicator.of(communicator, device))
    return _Mpi(communicator.comm, device, staged=kind == HOST_STAGING)


@cache
def _stream(device: Device, purpose: str) -> int:
    with device as runtime:
        return runtime.new_stream()


class _Slot(NamedTuple):
    """Pinned memory for one slice."""

    address: int
    copied: dict[Device, Event]


# Begins one leg of a slice's way, given its address on the device and its slot. Returns what says whether that is done.
Leg = Callable[[Span, int, Any], Callable[[], bool]]


class _Lane:
    """The slices that go to one peer, or that come from one. They pass each leg in order, and hold a slot meanwhile."""

    def __init__(self, legs: Sequence[Leg], slots: Sequence[_Slot | None]) -> None:
        self._legs, self._free = legs, deque(slots)
        self.waiting: deque[tuple[Round, Span]] = deque()
        self._under_way: list[deque[tuple[Callable[[], bool], Round, Span, _Slot | None]]] = [deque() for _ in legs]

    def advance(self, unfinished: Counter[Round]) -> bool:
        """Returns whether any slice is left."""
        for leg, queue in enumerate(self._under_way, 1):
            while queue and queue[0][0]():
                _, round, span, slot = queue.popleft()
                if leg < len(self._legs):
                    self._begin(leg, round, span, slot)
                else:
                    unfinished[round] -= 1
                    self._free.append(slot)
        while self.waiting and self._free:
            self._begin(0, *self.waiting.popleft(), self._free.popleft())
        return any(self._under_way)

    def _begin(self, leg: int, round: Round, span: Span, slot: _Slot | None) -> None:
        self._under_way[leg].append((self._legs[leg](span, round.base + span.offset, slot), round, span, slot))


class _Mpi:
    """Sends plain counts only: MPI libraries are slow, or wrong, with derived types on devices."""

    def __init__(self, comm: Any, device: Device, *, staged: bool) -> None:
        self._comm, self._device, self._staged = comm, device, staged
        self._slices: dict[Round, list[tuple[_Lane, Span]]] = {}
        self._started: deque[Round] = deque()  # and not yet ready
        self._busy: list[_Lane] = []
        self._unfinished: Counter[Round] = Counter()  # slices

    def prepare(self, rounds: Sequence[Round]) -> None:
        comm, most = self._comm, SLICE_BYTES if self._staged else messages.LARGEST_COUNT
        by_lane: defaultdict[tuple[bool, int], list[tuple[Round, Span]]] = defaultdict(list)
        for round in rounds:
            self._slices[round] = []
            for sending, spans in (False, round.receives), (True, round.sends):
                for span in spans:
                    by_lane[sending, (span.peer - comm.rank) % comm.size] += ((round, s) for s in span.slices(most))
        # Receives come first, and each rank begins with its neighbour, so that they do not all send to rank 0 first.
        keys = sorted(by_lane)
        slices = [[span for _, span in by_lane[key]] for key in keys]
        slots = self._pin(slices) if self._staged and slices else [[None] * len(each) for each in slices]
        for key, own in zip(keys, slots, strict=True):
            lane = _Lane(self._legs(sending=key[0]), own)
            for round, span in by_lane[key]:
                self._slices[round].append((lane, span))

    def _legs(self, *, sending: bool) -> list[Leg]:
        message = partial(_post, self._comm.Isend if sending else self._comm.Irecv)
        if not self._staged:
            return [message]
        return [partial(_copy, "to host"), message] if sending else [message, partial(_copy, "to device")]

    def _pin(self, lanes: Sequence[Sequence[Span]]) -> list[list[Any]]:
        """Returns each lane's slots. With fewer than two, its copies and messages would take turns."""
        share = max(2, 2 * SLOTS // len(lanes))
        sizes = [[round_up(max(span.size for span in spans))] * min(share, len(spans)) for spans in lanes]
        self._pinned = Block(self._device, sum(map(sum, sizes)), pinned=True)
        places = accumulate((size for each in sizes for size in each), initial=self._pinned.address)
        return [
            [_Slot(next(places), {device: Event(device) for device in {span.device for span in spans}}) for _ in each]
            for spans, each in zip(lanes, sizes, strict=True)
        ]

    def start(self, round: Round) -> None:
        self._unfinished[round] = len(self._slices[round])
        self._started.append(round)
        self.advance()

    def advance(self) -> None:
        while self._started and self._started[0].is_ready():
            round = self._started.popleft()
            for lane, span in self._slices[round]:
                lane.waiting.append((round, span))
                self._busy.append(lane)
        with self._device:  # MPI needs a current device to recognise its pointers
            self._busy = [lane for lane in dict.fromkeys(self._busy) if lane.advance(self._unfinished)]

    def is_complete(self, round: Round) -> bool:
        return not self._unfinished[round]


def _post(function: Any, span: Span, address: int, slot: _Slot | None) -> Callable[[], bool]:
    region = messages.Region(span.peer, slot.address if slot else address, (), (), span.size)
    return messages.post(function, region).Test


def _copy(kind: CopyKind, span: Span, address: int, slot: _Slot) -> Callable[[], bool]:
    ends = (slot.address, address) if kind == "to host" else (address, slot.address)
    copied, stream = slot.copied[span.device], _stream(span.device, kind)
    with span.device as runtime:
        runtime.copy(*ends, span.size, kind, stream)
        copied.record(stream)
    return copied.is_reached


class _NcclCommunicator:
    """Joining takes about a second, so a communicator's ranks do it once for each choice of devices."""

    @classmethod
    def of(cls, communicator: Communicator, device: Device) -> "_NcclCommunicator":
        joined = _joined.setdefault(communicator, {})
        devices = tuple(communicator.comm.allgather(device.number))
        if devices not in joined:
            joined[devices] = cls(communicator, device)
        return joined[devices]

    def __init__(self, communicator: Communicator, device: Device) -> None:
        self.device = device
        with communicator.check_collectively("naming an NCCL communicator"):
            name = nccl().new_name() if communicator.rank == 0 else None
        name = communicator.comm.bcast(name)
        with communicator.check_collectively("joining an NCCL communicator"), device:
            self.handle = nccl().join(name or b"", communicator.size, communicator.rank)
            device.when_dropped(self, nccl().leave, self.handle)


_joined: weakref.WeakKeyDictionary[Communicator, dict[Any, _NcclCommunicator]] = weakref.WeakKeyDictionary()


class _Nccl:
    """NCCL runs one round after another, so a round's receives must start with its sends."""

    def __init__(self, communicator: _NcclCommunicator) -> None:
        self._communicator, self._device = communicator, communicator.device

    def prepare(self, rounds: Sequence[Round]) -> None:
        self._stream = _stream(self._device, NCCL)
        self._complete = {round: Event(self._device) for round in rounds}

    def start(self, round: Round) -> None:
        sends, receives = (
            [(span.peer, round.base + span.offset, span.size) for span in spans]
            for spans in (round.sends, round.receives)
        )
        with self._device:
            round.ready[0].hold(self._stream)
            nccl().exchange(self._communicator.handle, sends, receives, self._stream)
            self._complete[round].record(self._stream)

    def advance(self) -> None:
        pass

    def is_complete(self, round: Round) -> bool:
        return self._complete[round].is_reached()
