"""Owns a plan's memory, and runs its schedule.

Memory is taken at the first transform, so a plan that is only inspected costs none.
"""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distfft.api.arrays import Array
from distfft.api.binding import Bindings, safe_to_read
from distfft.api.blueprint import Blueprint
from distfft.backends.host_memory import workspace_memory
from distfft.geometry.strides import round_up
from distfft.planning.steps import Arena, Barrier, CallerBrick, Message, Pass, Start, Step
from distfft.transport import messages, shared_memory
from distfft.transport.aborting import abort
from distfft.transport.mpi import mpi, wait
from distfft.transport.team import Team

Action = tuple[Step, Callable[[], object]]
TOO_LITTLE_SHARED_MEMORY = "there is too little shared memory"


class Executor:
    def __init__(self, blueprint: Blueprint, team: Team) -> None:
        """Collective."""
        self.blueprint, self._team = blueprint, team
        self.allocated = False
        self.memory: NDArray[np.uint8] | None = None
        self._addresses: dict[Arena, int] = {}
        self._requests: list[Any] = []
        self._timings: list[tuple[Step, float]] = []
        if self._shares:
            fits = team.node.allreduce(blueprint.arena_bytes) <= shared_memory.room() or team.node.size == 1
            self._fall_back_unless(fits)

    @property
    def _shares(self) -> bool:
        return self.blueprint.topology.groups < self._team.size

    def _fall_back_unless(self, fine_here: bool) -> None:
        if not self._team.comm.allreduce(fine_here, mpi().LAND):
            self.blueprint = self.blueprint.unshared(TOO_LITTLE_SHARED_MEMORY)

    def allocate(self) -> None:
        """Collective."""
        team, shared = self._team, None
        if self._shares:
            shared = shared_memory.share(team.node, self._own_offsets()[1]) if team.node.size > 1 else None
            self._fall_back_unless(shared is not None or team.node.size == 1)
        own, size = self._own_offsets()
        if not self._shares:
            shared = None
        with team.agree("the allocation of a plan's memory"):
            memory = np.frombuffer(shared[0], np.uint8) if shared else workspace_memory(size)
        starts, arenas = (shared[1], team.node.allgather(own)) if shared else ([0], [own])
        self.memory, self.allocated = memory, True
        self._addresses = {
            arena: memory.ctypes.data + start + offset
            for start, offsets in zip(starts, arenas, strict=True)
            for arena, offset in offsets.items()
        }

    def _own_offsets(self) -> tuple[dict[Arena, int], int]:
        arenas = self.blueprint.schedule.arenas
        offsets = list(itertools.accumulate(map(round_up, arenas.values()), initial=0))
        return dict(zip(arenas, offsets, strict=False)), offsets[-1]

    def release(self) -> None:
        self.memory, self._addresses = None, {}
        self.blueprint.backend.release()

    def prepare(self, inverse: bool, bindings: Bindings, outputs: Sequence[Array]) -> list[Action]:
        """Local. Does all that can fail, and touches none of the caller's data. `bindings` must outlive the run."""
        schedule = self.blueprint.schedule
        steps = schedule.inverse if inverse else schedule.forward
        return [(step, self._action(step, bindings, outputs)) for step in steps]

    def _action(self, step: Step, bindings: Bindings, outputs: Sequence[Array]) -> Callable[[], object]:
        if isinstance(step, Pass):
            source, target = (
                bindings[port.memory] if isinstance(port.memory, CallerBrick) else None
                for port in (step.source, step.target)
            )
            if source and target:
                assert isinstance(step.source.memory, CallerBrick)
                source = bindings[step.source.memory] = safe_to_read(source, target, outputs)
            return self.blueprint.backend.prepare(step, source, target, self._addresses)
        if isinstance(step, Barrier):
            return lambda: wait([self._team.node.Ibarrier()])
        return partial(self._start, step) if isinstance(step, Start) else self._wait

    def _start(self, step: Start) -> None:
        self._requests += messages.start(
            self._team.comm, map(self._region, step.sends), map(self._region, step.receives)
        )

    def _wait(self) -> None:
        wait(self._requests)
        self._requests = []

    def _region(self, message: Message) -> messages.Region:
        address = self._addresses[message.arena] + message.offset
        return messages.Region(message.peer, address, message.shape, message.strides, message.itemsize)

    def run(self, actions: Sequence[Action]) -> None:
        self._timings = []
        try:
            for step, action in actions:
                began = time.perf_counter()
                action()
                self._timings.append((step, time.perf_counter() - began))
        except BaseException as error:
            if self._team.size > 1:
                abort(self._team.rank, error)
            raise

    def timings(self) -> dict[str, float]:
        phases: dict[str, float] = defaultdict(float)
        for step, seconds in self._timings:
            waiting = "barriers" if isinstance(step, Barrier) else "messages"
            phases[f"stage {step.stage + 1}" if isinstance(step, Pass) else waiting] += seconds
        return dict(phases)
