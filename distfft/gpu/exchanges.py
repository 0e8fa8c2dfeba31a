"""A schedule's rounds of messages on GPUs: packing, copies between a rank's own devices, and waiting for the rest."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from distfft.geometry.box import Box
from distfft.geometry.strides import c_strides
from distfft.gpu.device import Device, Event
from distfft.gpu.ends import Base, End, Piece
from distfft.gpu.kernels.copies import copy_launches
from distfft.gpu.launching import copier
from distfft.gpu.transports import Round, Span, Transport
from distfft.gpu.vendor import DEFAULT_STREAM
from distfft.planner.delivery import packing_places
from distfft.planner.steps import Arena, Message, Start
from distfft.runtime.specification import PlanSpec
from distfft.transport.mpi import wait_until

# Runs kernels, given an address for each `Base`.
Copier = Callable[[Sequence[int]], None]


class _Exchange(NamedTuple):
    packs: list[Copier]
    own: list[tuple[Span, Span]]  # from one of this rank's devices to another
    round: Round
    unpacks: list[Copier]


class Exchanges:
    """Starting a round does not wait for the GPU, so the passes that follow are issued while it travels."""

    def __init__(
        self,
        spec: PlanSpec,
        devices: Mapping[int, Device],
        arenas: Mapping[Arena, int],
        packing: Mapping[int, int],
        transport: Transport,
    ) -> None:
        """`arenas` and each worker's `packing` room are offsets from `Base.ARENAS`."""
        self._spec, self._devices, self._arenas, self._packing = spec, devices, arenas, packing
        steps = spec.schedule.forward + spec.schedule.inverse + spec.schedule.setup
        self._places = packing_places(steps)
        self._exchanges = {step: self._exchange(step) for step in steps if isinstance(step, Start)}
        self._transport, self._idle = transport, self._events()
        transport.prepare([exchange.round for exchange in self._exchanges.values()])

    def _events(self) -> list[Event]:
        return list(map(Event, self._devices.values()))

    def _exchange(self, step: Start) -> _Exchange:
        # Both ranks of a pair then list their messages alike, however many devices each has.
        sends, packs = self._spans(step, sorted(step.sends, key=lambda m: (m.arena.owner, m.peer)), sending=True)
        receives, unpacks = self._spans(step, sorted(step.receives, key=lambda m: (m.peer, m.arena.owner)))
        own, remote = (
            [[span for span in spans if (span.peer == self._spec.rank) == local] for spans in (sends, receives)]
            for local in (True, False)
        )
        return _Exchange(packs, list(zip(*own, strict=True)), Round(remote[0], remote[1], self._events()), unpacks)

    def _spans(
        self, step: Start, messages: Sequence[Message], *, sending: bool = False
    ) -> tuple[list[Span], list[Copier]]:
        spans, copies = [], []
        for message in messages:
            worker, offset = message.arena.owner, self._arenas[message.arena] + message.offset
            if not message.is_span:
                box = Box.whole(message.shape)
                dtype = np.dtype({4: "f4", 8: "f8", 16: "c16"}[message.itemsize])
                dense = c_strides(message.shape, message.itemsize)
                strided = End.of(Piece(box, Base.ARENAS, offset, message.strides), dtype)
                offset = self._packing[worker] + self._places[step, message]
                packed = End.of(Piece(box, Base.ARENAS, offset, dense), dtype)
                launches = copy_launches(strided, packed) if sending else copy_launches(packed, strided)
                copies.append(copier(launches, self._devices[worker]))
            spans.append(Span(self._spec.topology.rank_of(message.peer), self._devices[worker], offset, message.size))
        return spans, copies

    def start(self, step: Start, bases: Sequence[int]) -> None:
        packs, own, round, _ = self._exchanges[step]
        for pack in packs:
            pack(bases)
        if own:
            self.finish_passes()
        for source, target in own:  # a rank with several devices borrows no workspace
            with source.device as runtime:
                ends = target.offset, target.device.number, source.offset, source.device.number
                runtime.copy_between(*ends, source.size, DEFAULT_STREAM)
        self._record(round.ready)
        round.base = bases[Base.ARENAS]
        self._transport.start(round)

    def wait_for_passes_before(self, step: Start) -> None:
        self._advance_until(self._exchanges[step].round.is_ready)

    def wait(self, step: Start, bases: Sequence[int]) -> None:
        _, _, round, unpacks = self._exchanges[step]
        self._advance_until(lambda: self._transport.is_complete(round) and round.is_ready())
        for unpack in unpacks:
            unpack(bases)

    def finish_passes(self) -> None:
        """Waits for all that have been issued."""
        self._record(self._idle)
        self._advance_until(lambda: all(event.is_reached() for event in self._idle))

    def _record(self, events: Sequence[Event]) -> None:
        for device, event in zip(self._devices.values(), events, strict=True):
            with device:
                event.record()

    def _advance_until(self, done: Callable[[], bool]) -> None:
        def advanced() -> bool:
            self._transport.advance()
            return done()

        wait_until(advanced)
