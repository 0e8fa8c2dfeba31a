"""One round of messages between GPUs: packing, copies between a rank's own devices, and the transport."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from distfft.geometry.box import Box
from distfft.geometry.strides import lay_out, round_up
from distfft.gpu.device import Device
from distfft.gpu.ends import Base, End, Piece
from distfft.gpu.kernels.copies import copy_launches
from distfft.gpu.launching import kernel_runner
from distfft.gpu.memory import Block, ExternalBuffer
from distfft.gpu.transports import Parcel, Transport
from distfft.planner.steps import Arena, Message, Start
from distfft.runtime.specification import PlanSpec


class DeviceExchange:
    def __init__(
        self,
        step: Start,
        spec: PlanSpec,
        devices: Mapping[int, Device],
        arenas: Mapping[Arena, int],
        packing: Mapping[int, Block | ExternalBuffer],
        transport: Transport,
    ) -> None:
        self._devices, self._arenas, self._topology = devices, arenas, spec.topology
        self._free = {worker: block.address for worker, block in packing.items()}
        # Both ranks of a pair then list their messages alike, however many devices each has.
        sends, self._packs = self._parcels(sorted(step.sends, key=lambda m: (m.arena.owner, m.peer)), sending=True)
        receives, self._unpacks = self._parcels(
            sorted(step.receives, key=lambda m: (m.peer, m.arena.owner)), sending=False
        )
        own, foreign = (
            [[parcel for parcel in parcels if (parcel.peer == spec.rank) == local] for parcels in (sends, receives)]
            for local in (True, False)
        )
        self._own = list(zip(*own, strict=True))
        self._carry: Callable[[], None] | None = transport.prepare(*foreign) if any(foreign) else None

    def _parcels(self, messages: Sequence[Message], *, sending: bool) -> tuple[list[Parcel], list[Callable[[], None]]]:
        parcels, copies = [], []
        for message in messages:
            worker, address = message.arena.owner, self._arenas[message.arena] + message.offset
            device = self._devices[worker]
            if not message.is_span:
                box, dtype = Box.whole(message.shape), np.dtype({4: "f4", 8: "f8", 16: "c16"}[message.itemsize])
                dense = lay_out(message.shape, tuple(range(len(message.shape))), message.itemsize, pad=False)[0]
                strided = End.of(Piece(box, Base.ZERO, address, message.strides), dtype)
                address = self._free[worker]
                self._free[worker] += round_up(message.size)
                packed = End.of(Piece(box, Base.ZERO, address, dense), dtype)
                launches = copy_launches(strided, packed) if sending else copy_launches(packed, strided)
                copies.append(kernel_runner(launches, device))
            parcels.append(Parcel(self._topology.rank_of(message.peer), device, address, message.size))
        return parcels, copies

    def __call__(self) -> None:
        for pack in self._packs:
            pack()
        if self._own:
            self._finish()
            for source, target in self._own:
                with source.device as runtime:
                    ends = target.address, target.device.number, source.address, source.device.number
                    runtime.copy_between(*ends, source.size, source.device.stream)
        if self._carry:
            self._carry()
        if self._own:
            self._finish()
        for unpack in self._unpacks:
            unpack()

    def _finish(self) -> None:
        for device in self._devices.values():
            device.finish()
