"""Runs a schedule on GPUs. With one worker the host only issues work; with more, it returns when its own is done."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from distfft.errors import DistFFTError
from distfft.geometry.box import Shape
from distfft.gpu.backend import GpuBackend
from distfft.gpu.device import Device, Event
from distfft.gpu.exchange import DeviceExchange
from distfft.gpu.ipc import DeviceArenas, free_closed_exports
from distfft.gpu.kernels.expressions import is_plain
from distfft.gpu.memory import Block, ExternalBuffer
from distfft.gpu.ordering import CallersOrder
from distfft.gpu.staging import Staging
from distfft.gpu.transports import Transport, open_transport
from distfft.planner.steps import Arena, Barrier, Pass, Start, Step
from distfft.runtime.aliasing import bound, protect_inputs
from distfft.runtime.executor import Action, Bindings, Executor, end_to_end
from distfft.runtime.specification import PlanSpec
from distfft.transport.communicator import Communicator
from distfft.transport.mpi import mpi, wait

NO_ACCESS = "the GPUs cannot reach each other's memory"


class DeviceExecutor(Executor):
    def __init__(
        self, spec: PlanSpec, communicator: Communicator, backend: GpuBackend, devices: Mapping[int, Device]
    ) -> None:
        """`devices` has an entry for each of this rank's workers."""
        super().__init__(spec, communicator)
        self._backend, self._devices = backend, devices
        self.arenas: DeviceArenas | None = None
        self._addresses: dict[Arena, int] = {}
        self._transport: Transport | None = None
        self._packing: Mapping[int, Block | ExternalBuffer] = {}
        self._exchanges: dict[Start, DeviceExchange] = {}
        self._clocks: dict[Pass, tuple[Event, Event]] = {}
        self._clocked: list[Pass] = []
        self._order = CallersOrder(())
        free_closed_exports(communicator)

    def make_ready(self, inverse: bool) -> None:
        communicator = self._communicator
        free_closed_exports(communicator)
        arenas = None if self.spec.borrows else self._allocate()
        if arenas and self.spec.shares and not communicator.comm.allreduce(arenas.share(communicator), mpi().LAND):
            if self.spec.links.must_share:
                raise DistFFTError(f"transport ipc was asked for, but {NO_ACCESS}")
            del arenas
            free_closed_exports(communicator)
            self.spec = self.spec.unshared(NO_ACCESS)
            arenas = self._allocate()
        if self.spec.topology.groups > 1:
            self._transport = open_transport(self.spec.links.messages, communicator, self._devices[communicator.rank])
        if arenas:
            with communicator.check_collectively("the allocation of a plan's buffers"):
                sizes, pool = self.spec.packing_bytes, self._backend.pool
                self._settle_in(
                    arenas.addresses, {each: pool.allocate(self._devices[each], sizes[each]) for each in sizes}
                )
        self.arenas, self._allocated = arenas, True

    def borrow(self, workspace: Any) -> None:
        offsets, size = end_to_end(self.spec.schedule.arenas)
        packing = ExternalBuffer(workspace.address + size, self.spec.packing_bytes.total())
        self._settle_in(
            {arena: workspace.address + offset for arena, offset in offsets.items()}, {self._communicator.rank: packing}
        )
        self._backend.use_scratch(workspace[size + packing.size :])

    def _settle_in(self, addresses: dict[Arena, int], packing: Mapping[int, Block | ExternalBuffer]) -> None:
        starts = [step for step in self._steps(False) + self._steps(True) if isinstance(step, Start)]
        if self._transport:
            self._exchanges = {
                step: DeviceExchange(step, self.spec, self._devices, addresses, packing, self._transport)
                for step in starts
            }
        self._addresses, self._packing = addresses, packing

    def _allocate(self) -> DeviceArenas:
        with self._communicator.check_collectively("the allocation of a plan's memory"):
            return DeviceArenas(self.spec.schedule.arenas, self._devices, self._backend.pool, self.spec.shares)

    def release(self) -> None:
        self.arenas, self._transport, self._packing, self._exchanges = None, None, {}, {}
        self._backend.release()

    def synchronize(self) -> None:
        for device in self._devices.values():
            device.finish()

    def prepare(self, inverse: bool, bindings: Bindings, upper: Shape) -> list[Action]:
        return self._prepare(self._steps(inverse, upper), inverse, bindings)

    def prepare_filter(self, bindings: Bindings) -> list[Action]:
        return self._prepare(self.spec.schedule.filter, False, bindings)

    def _prepare(self, steps: Sequence[Step], inverse: bool, bindings: Bindings) -> list[Action]:
        staging = Staging(self._backend, self._devices, bindings, inverse)
        protect_inputs(steps, bindings)
        return [*self._actions(steps, bindings), *staging.closing]

    def for_repeating(self, actions: list[Action], bindings: Bindings) -> list[Action] | None:
        expressions = [binding.expression for binding in bindings.values() if binding.expression]
        if not all(is_plain(expression) or expression.cpp for expression in expressions):
            return None
        # The last action is for the streams that were the caller's then.
        return [Action(None, self._follow_caller), *actions[:-1], Action(None, self._lead_caller)]

    def _follow_caller(self) -> None:
        self._order = CallersOrder((), self._devices.values())
        self._order.begin()

    def _lead_caller(self) -> None:
        self._order.end()

    def actions(self, inverse: bool, bindings: Bindings, upper: Shape) -> list[Action]:
        """For bindings that are already on their devices."""
        return self._actions(self._steps(inverse, upper), bindings)

    def _actions(self, steps: Sequence[Step], bindings: Bindings) -> list[Action]:
        finish = Action(None, self.synchronize)
        actions = [Action(None, self._clocked.clear)]
        if len(self._devices) > 1:
            actions.append(finish)  # one device's stores must not overtake the private copies made on another
        for step in steps:
            if isinstance(step, Pass):
                device = self._devices[step.worker]
                run = self._backend.prepare(step, *bound(step, bindings), self._addresses, device)
                if step not in self._clocks:
                    self._clocks[step] = Event(device, timed=True), Event(device, timed=True)
                actions.append(Action(None, partial(self._run_pass, step, device, run)))
            elif isinstance(step, Barrier):
                actions += [finish, Action("barriers", self._barrier)]
            elif isinstance(step, Start):
                actions += [finish, Action("messages", self._exchanges[step])]
        # The next call's agreement can then vouch that nobody still reads a peer's arena.
        return actions + [finish] * (self.spec.topology.workers > 1)

    def _barrier(self) -> None:
        wait([self._communicator.node.Ibarrier()])

    def _run_pass(self, step: Pass, device: Device, run: Callable[[], None]) -> None:
        start, stop = self._clocks[step]
        with device:
            start.record()
            run()
            stop.record()
        self._clocked.append(step)

    def timings(self) -> dict[str, float]:
        """A stage takes as long as its busiest device."""
        busy: dict[tuple[int, int], float] = {}
        for step in self._clocked:
            start, stop = self._clocks[step]
            busy[step.stage, step.worker] = busy.get((step.stage, step.worker), 0) + stop.seconds_since(start)
        stages = {
            f"stage {stage + 1}": max(time for (other, _), time in busy.items() if other == stage) for stage, _ in busy
        }
        return stages | super().timings()
