"""Prepares passes for GPUs, keeping what it builds for the next call with arrays of the same kind."""

import struct
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distfft.callbacks.expression import Expression
from distfft.callbacks.tracing import conversion
from distfft.codegen.cache import recalled
from distfft.geometry.box import Shape
from distfft.geometry.dtypes import DType
from distfft.geometry.strides import Order, lay_out
from distfft.gpu.adopting import adopt, signature
from distfft.gpu.arrays import DeviceArray
from distfft.gpu.detours import Detour, arena_of, detour
from distfft.gpu.device import Device, device_numbered
from distfft.gpu.ends import BASE_ALIGNMENT, Base, End, Piece
from distfft.gpu.kernels.expressions import MOST_INLINE_BYTES, NO_PARAMETERS, Nodes, is_plain, pack_values
from distfft.gpu.launching import Call
from distfft.gpu.memory import ExternalBuffer, Pool
from distfft.gpu.resources import DeviceResources
from distfft.gpu.sweeps import plan_sweeps
from distfft.gpu.units import Abilities, fused_ends
from distfft.gpu.vendor import Vendor
from distfft.planner.blocking import lend_to_closing_copy, unusual_apart
from distfft.planner.route import Route
from distfft.planner.steps import Arena, Operand, Pass, Port
from distfft.runtime.backend import Binding

# Bytes per second along one axis.
AXIS_RATE = 1.7e12


def engines_of(vendor: Vendor) -> tuple[str, ...]:
    return "auto", vendor.library.lower(), "generated"


def transports_of(vendor: Vendor) -> tuple[str, ...]:
    return "auto", "ipc", "mpi", "host", *["nccl"] * (vendor.backend == "cuda")


class _ArrayKind(NamedTuple):
    """All that a program depends on in the caller's array."""

    base: Base
    offset: int
    strides: Shape
    dtype: DType
    nodes: Nodes


class _Program(NamedTuple):
    runners: list[Callable[[Call], None]]
    scratch_bytes: int
    work_bytes: int


class GpuBackend:
    dense = True
    threads = 1

    def __init__(self, name: str, vendor: Vendor, engine: str, *, offline: bool = False) -> None:
        self.name, self.vendor, self.transports, self._offline = name, vendor, transports_of(vendor), offline
        by_default: Literal["where it pays", "never"] = "where it pays" if vendor.measured else "never"
        self._generates: Literal["never", "where it pays", "always"] = (
            by_default if engine == "auto" else "always" if engine == "generated" else "never"
        )
        self.engine_name = vendor.library if self._generates == "never" else f"{vendor.library} and generated kernels"
        self._engine, self.pool = engine, Pool()
        self._resources: dict[Device, DeviceResources] = {}
        self._programs: dict[Pass, dict[Hashable, _Program]] = {}
        self._detours: dict[Pass, Detour | None] = {}

    def another(self) -> "GpuBackend":
        return GpuBackend(self.name, self.vendor, self._engine, offline=self._offline)

    def release(self) -> None:
        self.pool.close()
        self._programs.clear()
        self._resources.clear()
        self._detours.clear()

    def use_scratch(self, memory: DeviceArray) -> None:
        """For a caller's workspace. Programs hold addresses, so they are built anew."""
        self._programs.clear()
        self._resources_on(memory.storage.device).lend("scratch", ExternalBuffer(memory.address, memory.nbytes))

    def _resources_on(self, device: Device) -> DeviceResources:
        if device not in self._resources:
            self._resources[device] = DeviceResources(device, self.vendor, self.pool)
        return self._resources[device]

    def device_count(self) -> int:
        return self.vendor.runtime().device_count()

    def device(self, number: int) -> Device:
        return device_numbered(self.vendor.runtime(), number)

    def empty(self, shape: Shape, dtype: DType, order: Order, device: int) -> DeviceArray:
        return DeviceArray.empty(self.device(device), self.pool, shape, dtype, order)

    def signature(self, given: Any) -> Hashable:
        return signature(given)

    def adopt(self, given: Any) -> Any:
        return adopt(given, self.vendor.runtime(), self.pool)

    @cached_property
    def _abilities(self) -> Abilities:
        devices = [] if self._offline else range(self.device_count())
        limits = (self.vendor.runtime().hardware(device).shared_bytes for device in devices)
        return Abilities(self._generates, self.vendor.keeps_input, min(limits, default=self.vendor.usual_shared_bytes))

    def stages(self, route: Route) -> Route:
        # Only a generated kernel reads the other owners' pieces while it transforms.
        return unusual_apart(route if self._generates == "never" else lend_to_closing_copy(route, cache_bytes=0))

    def scratch_bytes(self, step: Pass) -> int:
        return plan_sweeps(*self._usual_ends(step), step.operations, step.in_place, self._abilities).scratch_bytes

    def usual_seconds(self, step: Pass) -> float:
        return step.source.box.volume * step.source.dtype.itemsize * max(len(step.operations), 1) / AXIS_RATE

    def fusion(self, passes: Sequence[Pass], stages: int) -> str:
        fused = [
            (step.stage, fused_ends(self._usual_ends(step)[0], step.operations, self._abilities)) for step in passes
        ]
        load, store = (
            all(ends[end] for number, ends in fused if number == stage) for end, stage in enumerate((0, stages - 1))
        )
        if load and store:
            return f"compiled and fused, load into stage 1 and store into stage {stages}"
        apart = f"in a copying kernel next to {self.vendor.library}"
        loading, storing = "fused into stage 1" if load else apart, f"fused into stage {stages}" if store else apart
        return f"compiled; load {loading}, store {storing}"

    def prepare(
        self,
        step: Pass,
        source: Binding | None,
        target: Binding | None,
        pointwise: Expression | None,
        arenas: Mapping[Arena, int],
        device: Device,
    ) -> Callable[[], None]:
        """Does all that can fail. Arrays and tables are aligned and on the device, within which the result runs.

        It holds only the addresses of the arrays.
        """
        if step.filters and step not in self._detours:
            self._detours[step] = detour(step, self._abilities, partial(self.empty, device=device.number))
        if way := self._detours.get(step):
            arenas, first, last = {**arenas, arena_of(step): way.array.address}, way.passes[0], way.passes[-1]
            runs = [
                self._prepare(
                    each,
                    source if each is first else None,
                    target if each is last else None,
                    pointwise if each.pointwise else None,
                    arenas,
                    device,
                )
                for each in way.passes
            ]
            return partial(_run_all, runs)
        return self._prepare(step, source, target, pointwise, arenas, device)

    def _prepare(
        self,
        step: Pass,
        source: Binding | None,
        target: Binding | None,
        pointwise: Expression | None,
        arenas: Mapping[Arena, int],
        device: Device,
    ) -> Callable[[], None]:
        resources, pointwise_end = self._resources_on(device), min(step.before_pointwise, 1)
        same = bool(source and target and source.array.address == target.array.address)
        key = (
            _kind(source, Base.SOURCE, storing=False),
            _kind(target, Base.SOURCE if same else Base.TARGET, storing=True),
            tuple(pointwise.nodes) if pointwise else (),
        )

        def build() -> _Program:
            ends = [
                _end(step, port, kind, arenas) for port, kind in zip((step.source, step.target), key[:2], strict=True)
            ]
            if pointwise:
                ends[pointwise_end] = ends[pointwise_end]._replace(nodes=key[2])
            sweeps, scratch_bytes = plan_sweeps(
                ends[0], ends[1], step.operations, same or step.in_place, self._abilities
            )
            return _Program(resources.ready(sweeps), scratch_bytes, resources.work_bytes(sweeps))

        program = recalled(self._programs.setdefault(step, {}), key, build)
        held: list[Any] = [
            resources.block("scratch", program.scratch_bytes),
            resources.block("work", program.work_bytes),
        ]
        scratch, work = (block.address if block else 0 for block in held)
        bases = [
            binding.array.address // BASE_ALIGNMENT * BASE_ALIGNMENT if binding else 0 for binding in (source, target)
        ]
        expressions = [binding.expression if binding else None for binding in (source, target)]
        expressions[pointwise_end] = pointwise or expressions[pointwise_end]
        addresses = 0, *bases, scratch
        fixed = [self.parameters(each, device, held) if each and not is_plain(each) else None for each in expressions]

        def run(_: object = held) -> None:
            # Constants are read now, so that a repeated call can bring new ones.
            load, store = (
                packed or (pack_values(each.constants, ()) if each else NO_PARAMETERS)
                for packed, each in zip(fixed, expressions, strict=True)
            )
            call = Call(addresses, load, store, work)
            for runner in program.runners:
                runner(call)

        return run

    def parameters(self, expression: Expression, device: Device, held: list[Any]) -> bytes:
        """Memory that they point to is added to `held`."""
        values = pack_values(expression.constants, expression.tables)
        if len(values) <= MOST_INLINE_BYTES:
            return values
        held.append(self.uploaded(np.frombuffer(values, np.uint8), device.number))
        return struct.pack("2q", held[-1].address, 0)

    def empty_like(self, host: NDArray[Any], device: int) -> DeviceArray:
        order = tuple(sorted(range(host.ndim), key=lambda axis: -abs(host.strides[axis])))
        return self.empty(host.shape, host.dtype, order, device)

    def uploaded(self, values: NDArray[Any], device: int) -> DeviceArray:
        array = self.empty_like(values, device)
        array.upload(values)
        return array

    def _usual_ends(self, step: Pass) -> tuple[End, End]:
        """As if the caller's arrays were in C order."""

        def end(port: Port, base: Base) -> End:
            if not isinstance(port.memory, Operand):
                return _end(step, port, None, {segment.arena: 0 for segment in port.memory})
            strides = lay_out(port.box.shape, tuple(range(len(port.box.shape))), port.dtype.itemsize, pad=False)[0]
            return End.of(Piece(port.box, base, 0, strides), port.dtype)

        return end(step.source, Base.SOURCE), end(step.target, Base.TARGET)


def _run_all(runs: Sequence[Callable[[], None]]) -> None:
    for run in runs:
        run()


def _kind(binding: Binding | None, base: Base, *, storing: bool) -> _ArrayKind | None:
    if binding is None:
        return None
    array, nodes = binding.array, tuple(binding.expression.nodes) if binding.expression else ()
    # Kernels see half precision as bits, and nothing of what a C++ callback loads or stores.
    dtype = (nodes[-1] if storing else nodes[0]).dtype if nodes else array.dtype
    return _ArrayKind(base, array.address % BASE_ALIGNMENT, array.strides, dtype, nodes)


def _end(step: Pass, port: Port, kind: _ArrayKind | None, arenas: Mapping[Arena, int]) -> End:
    if kind:
        return End.of(Piece(port.box, kind.base, kind.offset, kind.strides), kind.dtype, kind.nodes)
    assert isinstance(port.memory, tuple)
    pieces = (
        Piece(
            segment.box,
            Base.ZERO,
            arenas[segment.arena] + segment.offset,
            segment.strides,
            segment.arena.owner == step.worker,
        )
        for segment in port.memory
    )
    types = (port.stored, port.dtype)[:: 1 if port is step.source else -1]
    return End(port.box, tuple(pieces), port.stored, conversion(*types) if port.narrow else ())
