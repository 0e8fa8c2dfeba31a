"""One executor's memory and transport on this rank's GPUs, and the staging of a call's arrays.

With one worker the host only issues work. With more, a call returns when this rank's own is done.
"""

import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from distfft.callbacks.expression import CppCode, Expression
from distfft.errors import DistFFTError
from distfft.gpu.arrays import DeviceArray
from distfft.gpu.device import Device, Event, noted
from distfft.gpu.exchanges import Exchanges
from distfft.gpu.graphs import Starter
from distfft.gpu.interop import locate
from distfft.gpu.ipc import DeviceArenas, StreamBarrier, free_closed_exports
from distfft.gpu.memory import Block, StreamOrder, count_writes
from distfft.gpu.passes import Arguments, Parameters, PassBuilder, parameters_of
from distfft.gpu.transports import Transport, open_transport
from distfft.planner.steps import Arena, Operand, Pass, Start
from distfft.recent import recalled
from distfft.runtime.backend import BoundPass, Call, Closing, Restart, Runner
from distfft.runtime.executor import Executor, Program
from distfft.runtime.memory import Distances, address_of, end_to_end, span_of, surroundings_of, twin
from distfft.runtime.specification import WORKSPACE_ALIGNMENT, PlanSpec
from distfft.transport.communicator import Communicator

if TYPE_CHECKING:
    from distfft.gpu.backend import GpuBackend

NO_ACCESS = "the GPUs cannot reach each other's memory"
# Timing a smaller pass by events would cost the host as much as the pass takes.
TIMED_BYTES = 2**25
# A host table of up to this size is compared with those of recent calls, which is quicker than uploading it.
KEPT_TABLE_BYTES, KEPT_TABLES = 2**16, 32


class GpuResources:
    """Implements `Resources`. `devices` has an entry for each of this rank's workers."""

    def __init__(
        self, spec: PlanSpec, communicator: Communicator, backend: "GpuBackend", devices: Mapping[int, Device]
    ) -> None:
        self.spec, self._communicator, self._backend, self._devices = spec, communicator, backend, devices
        self._arenas: DeviceArenas | None = None  # which keeps their memory alive
        self._barrier: StreamBarrier | None = None
        self._builders: dict[int, PassBuilder] = {}
        self._offsets: Mapping[Arena, int] = {}
        self._packing: list[Block] = []  # kept alive for the exchanges, which hold only addresses
        self._exchanges: Exchanges | None = None
        self._small_tables: dict[tuple[Any, ...], DeviceArray] = {}  # by device and content
        self._workspace: DeviceArray | None = None  # the caller's, for the call that is being prepared
        self._borrowed = self._scratch_offset = 0  # its address, and a place within it
        self._timed, self._is_alone = False, spec.topology.workers == 1
        self._starters: weakref.WeakSet[Starter] = weakref.WeakSet()
        self._events: dict[Pass, tuple[Event, Event]] = {}
        # What the call under way has measured so far, and what the last one did: passes, and seconds on the host.
        self._measured: list[Pass | tuple[str, float]] = []
        self._last = self._measured
        free_closed_exports(communicator)

    def allocate(self) -> None:
        communicator, backend, transport = self._communicator, self._backend, None
        free_closed_exports(communicator)
        arenas = None if self.spec.borrows else self._new_arenas()
        if arenas and self.spec.shares and not communicator.comm.allreduce(arenas.share(communicator), min):
            if self.spec.links.must_share:
                raise DistFFTError(f"transport ipc was asked for, but {NO_ACCESS}")
            del arenas
            free_closed_exports(communicator)
            self.spec = self.spec.unshared(NO_ACCESS)
            arenas = self._new_arenas()
        if self.spec.shares:
            self._barrier = StreamBarrier.of(communicator, self._devices[communicator.rank])
        if self.spec.topology.groups > 1:
            transport = open_transport(self.spec.links.messages, communicator, self._devices[communicator.rank])
        with communicator.check_collectively("the allocation of a plan's buffers"):
            self._builders = {
                worker: PassBuilder(device, backend.vendor, backend.policy, backend.pool)
                for worker, device in self._devices.items()
            }
            self._lay_out(arenas, transport)
        self._arenas = arenas
        passes = [step for step in self.spec.schedule.forward if isinstance(step, Pass)]
        sizes = (step.inputs[0].box.volume * step.inputs[0].dtype.itemsize * step.chunks for step in passes)
        self._timed |= max(sizes, default=0) >= TIMED_BYTES

    def _new_arenas(self) -> DeviceArenas:
        with self._communicator.check_collectively("the allocation of a plan's memory"):
            return DeviceArenas(self.spec.schedule.arenas, self._devices, self._backend.pool, self.spec.shares)

    def _lay_out(self, arenas: DeviceArenas | None, transport: Transport | None) -> None:
        """Places arenas and packed messages: at their addresses, or at offsets into any workspace of the caller's."""
        sizes = self.spec.packing_bytes
        if arenas:
            blocks = {worker: self._backend.pool.allocate(self._devices[worker], sizes[worker]) for worker in sizes}
            self._offsets, self._packing = arenas.addresses, list(blocks.values())
            packing = {worker: block.address for worker, block in blocks.items()}
        else:
            self._offsets, size = end_to_end(self.spec.schedule.arenas)
            packing, self._scratch_offset = {self._communicator.rank: size}, size + sizes.total()
        if transport:
            self._exchanges = Exchanges(self.spec, self._devices, self._offsets, packing, transport)

    def borrow(self, workspace: DeviceArray) -> None:
        self._workspace, offset = workspace, self._scratch_offset
        room = self.spec.workspace_bytes - WORKSPACE_ALIGNMENT - offset  # in any workspace, however it was aligned
        self._borrowed = workspace.address
        for builder in self._builders.values():
            builder.borrow(workspace.address, workspace.address + offset, room)

    def stage(self, call: Call) -> None:
        """Brings arrays and tables to where kernels can use them: on the brick's device, and aligned."""
        storages, misplaced, with_tables = [], [], []
        for number, array in enumerate(call.arrays):
            if type(array) is DeviceArray:
                storages.append(array.storage)
                if array.storage.block is None and number in call.outputs:
                    call.closing.append(array.storage.count_write)
            if array is not None and not (type(array) is DeviceArray and array.aligned):
                misplaced.append(number)
            if (expression := call.expressions[number]) and expression.tables:
                with_tables.append((number, expression))
                storages += [table.storage for table in expression.tables if type(table) is DeviceArray]
        if self._workspace is not None:
            storages.append(self._workspace.storage)
            call.closing.append(self._workspace.storage.count_write)
            self._workspace = None
        order = StreamOrder(storages, self._devices.values())
        for number in misplaced:
            if operand := call.operands[number]:
                call.replace(number, self._usable(call, number, self._devices[operand.worker]))
        brought: dict[Hashable, tuple[Any, DeviceArray]] = {}
        for number, expression in with_tables:
            if operand := call.operands[number]:
                tables = [self._table(table, self._devices[operand.worker], brought) for table in expression.tables]
                call.uploads += [new for old, new in zip(expression.tables, tables, strict=True) if new is not old]
                call.expressions[number] = Expression(expression.nodes, expression.constants, tables)
        call.has_copies |= bool(brought)
        call.closing += order.end, self._close_call

    def locate(self, arrays: Sequence[Any]) -> tuple[Hashable, list[int]]:
        return (None, []) if self._workspace is not None and not self._workspace.is_in_order else locate(arrays)

    def restage(self, arrays: Sequence[Any], outputs: Sequence[int]) -> Closing:
        closing: list[Callable[[], object]] = [self._close_call]
        for device in self._devices.values():
            if streams := device.callers_streams():
                device.follow(streams)
                closing.insert(0, partial(device.lead, streams))
        count_writes(arrays, outputs)
        if self._workspace is not None:
            self._workspace.storage.count_write()
            self._workspace = None
        return closing

    def restarter(self, executor: Executor, program: Program, arguments: Arguments, outputs: Sequence[int]) -> Restart:
        """Each Python call within it would add a twentieth to a small transform's time."""
        (start,), callers_streams = cast(list[Runner], program.runners), self._devices[0].callers_streams

        def restart(arrays: Sequence[Any]) -> bool:
            if executor.is_running or callers_streams():
                return False
            if arrays and "torch" in sys.modules:
                count_writes(arrays, outputs)
            self._last = self._measured = []
            began = perf_counter()
            start(arguments)
            executor.clock = program.phases, (began, perf_counter())
            return True

        return restart

    def with_usable_tables(self, expression: Expression, operand: Operand) -> Expression | None:
        device, tables = self._devices[operand.worker], []
        for table in expression.tables:
            if type(table) is not DeviceArray and table.nbytes <= KEPT_TABLE_BYTES:
                table = self._small_table(table, device)
            elif not (type(table) is DeviceArray and table.is_in_order and _is_usable(table, device)):
                return None
            tables.append(table)
        return Expression(expression.nodes, expression.constants, tables)

    def _usable(self, call: Call, number: int, device: Device) -> DeviceArray:
        """Returns what kernels take in the place of an array that is on the host, or not aligned."""
        array = call.arrays[number]
        expression = call.expressions[number]
        is_output = number in call.outputs
        if expression and expression.cpp:
            return array if type(array) is DeviceArray else self._twin(array, device, call, is_output, expression.cpp)
        return self._stand_in(array, device, call) if is_output else self._brought(array, device)

    def _table(self, table: Any, device: Device, brought: dict[Hashable, tuple[Any, DeviceArray]]) -> DeviceArray:
        """Each goes to a device once, however many bricks read it. Keeping the original keeps its address unique."""
        if type(table) is DeviceArray:
            if _is_usable(table, device):
                return table
        elif table.nbytes <= KEPT_TABLE_BYTES:
            return self._small_table(table, device)
        if (key := (device, address_of(table), table.shape, table.strides, table.dtype)) not in brought:
            brought[key] = table, self._brought(table, device)
        return brought[key][1]

    def _small_table(self, table: Any, device: Device) -> DeviceArray:
        content = device, table.shape, table.dtype, table.tobytes()
        return recalled(self._small_tables, content, partial(self._brought, table, device), KEPT_TABLES)

    def _brought(self, array: Any, device: Device) -> DeviceArray:
        if isinstance(array, DeviceArray) and array.device == device.number:
            return array if array.aligned else array.compacted()
        return self._backend.uploaded(np.asarray(array), device.number)

    def _twin(self, host: Any, device: Device, call: Call, is_output: bool, cpp: CppCode) -> DeviceArray:
        """A copy of a host array for a C++ callback, which may know the strides and read what it will overwrite."""
        span = span_of(host) if cpp.elementwise else surroundings_of(host)
        copy = self._backend.uploaded(span, device.number)
        if is_output:
            landing = np.empty(span.size, np.uint8)
            for action in copy.downloader(landing), partial(np.copyto, host, twin(host, span, landing)):
                call.closing.append(partial(self._after_passes, "copies", action))
        return twin(host, span, copy)

    def _stand_in(self, output: Any, device: Device, call: Call) -> DeviceArray:
        if isinstance(output, DeviceArray):
            written = output.empty_like()
            call.closing.append(output.copier(written))
        else:
            written = self._backend.empty_like(output, device.number)
            call.closing.append(partial(self._after_passes, "copies", written.downloader(output)))
        return written

    def compile(self, bound: BoundPass) -> Runner:
        self._forget_graphs()  # this may move the scratch memory
        return self._builders[bound.step.worker].build(bound, self._offsets)

    def link(self, passes: Sequence[Pass], runners: Sequence[Runner]) -> Runner:
        timed = [partial(self._run_pass, *each) for each in zip(passes, runners, strict=True)]
        self._starters.add(starter := Starter(self._devices[passes[0].worker], timed))
        return starter.start

    def _forget_graphs(self) -> None:
        for starter in self._starters:
            starter.forget()

    def _run_pass(self, step: Pass, runner: Runner, arguments: Arguments) -> None:
        """Runs it between two events, if passes are timed."""
        if not self._timed:
            runner(arguments)
            return
        if step not in self._events:
            device = self._devices[step.worker]
            self._events[step] = Event(device, timed=True), Event(device, timed=True)
        noted(self._events[step][0].record)
        runner(arguments)
        noted(self._end_pass, step)

    def _end_pass(self, step: Pass) -> None:
        self._events[step][1].record()
        self._measured.append(step)

    def pack(self, expression: Expression) -> Parameters:
        return parameters_of(expression)

    def bind(self, arrays: Sequence[Any], addresses: list[int], parameters: tuple[Parameters, ...]) -> Arguments:
        if len(self._devices) > 1:
            self.synchronize()  # one device's stores must not overtake the private copies made on another
        self._measured = []
        return tuple.__new__(Arguments, (tuple(addresses), parameters, self._borrowed))

    def shortcut(
        self, runners: Sequence[Any], arguments: Arguments, x: Any, out: Any, meeting: Distances, earlier: Any
    ) -> None:
        return None

    def _close_call(self) -> None:
        if not self._is_alone:
            self.synchronize()  # the next call's check can then vouch that nobody still reads a peer's arena
        self._last = self._measured

    def start(self, step: Start) -> None:
        assert self._exchanges
        self._on_the_clock("messages", partial(self._exchanges.start, step, self._builders[self.spec.rank].bases))

    def wait(self, step: Start) -> None:
        assert self._exchanges
        self._exchanges.wait_for_passes_before(step)  # their time is not the messages'
        self._on_the_clock("messages", partial(self._exchanges.wait, step, self._builders[self.spec.rank].bases))

    def barrier(self) -> None:
        if self._barrier:
            self._on_the_clock("barriers", partial(self._barrier.issue, self._communicator))
            return
        if self._exchanges:
            self._exchanges.finish_passes()
        self._after_passes("barriers", self._communicator.node_barrier)

    def _after_passes(self, phase: str, action: Callable[[], object]) -> None:
        self.synchronize()
        self._on_the_clock(phase, action)

    def _on_the_clock(self, phase: str, action: Callable[[], object]) -> None:
        began = perf_counter()
        action()
        self._measured.append((phase, perf_counter() - began))

    def timings(self) -> dict[str, float]:
        """A stage takes as long as its busiest device. Small passes are timed once this has been asked for."""
        if not self._timed:
            self._timed = True
            self._forget_graphs()
        busy: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        for entry in self._last:
            if isinstance(entry, Pass):
                before, after = self._events[entry]
                busy[f"stage {entry.stage + 1}"][entry.worker] += after.seconds_since(before)
            else:
                busy[entry[0]][0] += entry[1]
        return {phase: max(seconds.values()) for phase, seconds in busy.items()}

    def synchronize(self) -> None:
        for device in self._devices.values():
            device.finish()

    def release(self) -> None:
        self._arenas, self._builders, self._packing, self._exchanges, self._workspace = None, {}, [], None, None
        self._small_tables = {}


def _is_usable(table: DeviceArray, device: Device) -> bool:
    return table.aligned and table.device == device.number
