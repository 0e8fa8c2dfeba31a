"""Runs a schedule on the CPU, with a node's arenas in one shared mapping."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distfft.cpu.backend import CpuBackend
from distfft.geometry.box import Shape
from distfft.planner.steps import Arena, Barrier, Message, Pass, Start, Step
from distfft.runtime.aliasing import bound, outputs_of, protect_inputs, protect_tables
from distfft.runtime.executor import Action, Bindings, Executor, end_to_end
from distfft.runtime.memory import workspace_memory
from distfft.runtime.specification import PlanSpec
from distfft.transport import messages, shared_memory
from distfft.transport.communicator import Communicator
from distfft.transport.mpi import mpi, wait
from distfft.transport.progress import Progress

TOO_LITTLE_SHARED_MEMORY = "there is too little shared memory"


class HostExecutor(Executor):
    def __init__(self, spec: PlanSpec, communicator: Communicator, backend: CpuBackend) -> None:
        super().__init__(spec, communicator)
        self._backend = backend
        self.memory: NDArray[np.uint8] | None = None
        self._addresses: dict[Arena, int] = {}
        self._requests: list[Any] = []
        self._progress = Progress(communicator.comm)
        if spec.shares:
            fits = communicator.node.allreduce(spec.arena_bytes) <= shared_memory.room() or communicator.node.size == 1
            self._fall_back_unless(fits)

    def _fall_back_unless(self, fine_here: bool) -> None:
        if not self._communicator.comm.allreduce(fine_here, mpi().LAND):
            self.spec = self.spec.unshared(TOO_LITTLE_SHARED_MEMORY)

    def make_ready(self, inverse: bool) -> None:
        communicator, shared = self._communicator, None
        if self.spec.borrows:
            self._allocated = True
            return
        if self.spec.shares:
            size = end_to_end(self.spec.schedule.arenas)[1]
            shared = shared_memory.share(communicator.node, size) if communicator.node.size > 1 else None
            self._fall_back_unless(shared is not None or communicator.node.size == 1)
        own, size = end_to_end(self.spec.schedule.arenas)
        if not self.spec.shares:
            shared = None
        with communicator.check_collectively("the allocation of a plan's memory"):
            memory = np.frombuffer(shared[0], np.uint8) if shared else workspace_memory(size)
        starts, arenas = (shared[1], communicator.node.allgather(own)) if shared else ([0], [own])
        self.memory, self._allocated = memory, True
        self._addresses = {
            arena: memory.ctypes.data + start + offset
            for start, offsets in zip(starts, arenas, strict=True)
            for arena, offset in offsets.items()
        }

    def borrow(self, workspace: Any) -> None:
        offsets, size = end_to_end(self.spec.schedule.arenas)
        self._addresses = {arena: workspace.ctypes.data + offset for arena, offset in offsets.items()}
        self._backend.use_scratch(workspace[size:])

    def release(self) -> None:
        self.memory, self._addresses = None, {}
        self._backend.release()

    def prepare(self, inverse: bool, bindings: Bindings, upper: Shape) -> list[Action]:
        return self._prepare(self._steps(inverse, upper), inverse, bindings)

    def prepare_filter(self, bindings: Bindings) -> list[Action]:
        return self._prepare(self.spec.schedule.filter, False, bindings)

    def _prepare(self, steps: Sequence[Step], inverse: bool, bindings: Bindings) -> list[Action]:
        protect_tables(bindings, outputs_of(bindings, inverse))
        protect_inputs(steps, bindings)
        return [self._action(step, bindings) for step in steps]

    def for_repeating(self, actions: list[Action], bindings: Bindings) -> list[Action] | None:
        return actions

    def _action(self, step: Step, bindings: Bindings) -> Action:
        if isinstance(step, Pass):
            poll = self._progress.poll if self._overlaps else 0
            return Action(
                f"stage {step.stage + 1}", self._backend.prepare(step, *bound(step, bindings), self._addresses, poll)
            )
        if isinstance(step, Barrier):
            return Action("barriers", self._communicator.node_barrier)
        return Action(
            "messages", partial(self._start, step) if isinstance(step, Start) else partial(self._wait, step.start)
        )

    @property
    def _overlaps(self) -> bool:
        return self.spec.delivery.chunks > 1

    def _start(self, step: Start) -> None:
        sends, receives = map(self._region, step.sends), map(self._region, step.receives)
        if self._overlaps:
            self._progress.start(step, sends, receives)
        else:
            self._requests = messages.start(self._communicator.comm, sends, receives)

    def _wait(self, step: Start) -> None:
        if self._overlaps:
            self._progress.finish(step)
        else:
            wait(self._requests)

    def _region(self, message: Message) -> messages.Region:
        address = self._addresses[message.arena] + message.offset
        return messages.Region(message.peer, address, message.shape, message.strides, message.itemsize)
