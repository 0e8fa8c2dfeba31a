"""The back end for GPUs: what a plan asks of it before there is any memory, and its arrays."""

from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distfft.errors import DistFFTError
from distfft.geometry.box import Shape
from distfft.geometry.dtypes import DType
from distfft.geometry.partition import Integers
from distfft.geometry.strides import Order
from distfft.gpu.arrays import DeviceArray
from distfft.gpu.device import Device, device_numbered
from distfft.gpu.interop import DESCRIBERS, adopt
from distfft.gpu.kernels.turns import can_turn
from distfft.gpu.memory import Pool
from distfft.gpu.merged import can_merge
from distfft.gpu.passes import plan_pass, usual_ends
from distfft.gpu.resources import GpuResources
from distfft.gpu.sweeps import Generates, Policy, fused_ends
from distfft.gpu.transports import choose_transport, has_nccl, mpi_takes_device_pointers
from distfft.gpu.vendor import Vendor
from distfft.planner.blocking import Cache, lend_to_closing_copy, unusual_apart
from distfft.planner.route import Route
from distfft.planner.steps import Map, Pass
from distfft.runtime.executor import Executor
from distfft.runtime.forecast import Network, report_with_forecast
from distfft.runtime.specification import Capabilities, Links, PlanSpec
from distfft.transport.alone import NO_MPI
from distfft.transport.communicator import Communicator

# Bytes per second along one axis.
AXIS_RATE = 1.7e12


class GpuBackend:
    """Implements `Backend` for one vendor. Offline, it only explains plans, and needs no GPU."""

    dense = True
    threads = 1
    describers = DESCRIBERS

    def __init__(self, name: str, vendor: Vendor, engine: str, *, offline: bool = False) -> None:
        self.name, self.vendor, self._offline, self.pool = name, vendor, offline, Pool()
        by_default: Generates = "where it pays" if vendor.measured else "never"
        self._generates: Generates = by_default if engine == "auto" else "always" if engine == "generated" else "never"
        self.engine_name = vendor.library if self._generates == "never" else f"{vendor.library} and generated kernels"

    @cached_property
    def policy(self) -> Policy:
        devices = [] if self._offline else range(self.device_count())
        limits = (self.vendor.runtime().hardware(device).shared_bytes for device in devices)
        shared_bytes = min(limits, default=self.vendor.usual_shared_bytes)
        return Policy(self._generates, self.vendor.keeps_input, shared_bytes, self.vendor.interleaves_any)

    def capabilities(self, devices: tuple[int, ...], transport: str, communicator: Communicator) -> Capabilities:
        aware = communicator.comm is not NO_MPI and mpi_takes_device_pointers(self.vendor)
        # NCCL's library is large, so it is loaded only where it might be used.
        useful = transport in ("auto", "ipc") and self.name == "cuda" and communicator.node_of.any() and not aware
        nccl = (transport == "nccl" or useful) and has_nccl(required=transport == "nccl")
        return Capabilities(devices, self.device(devices[0]).hardware.location, aware, bool(nccl))

    def links(self, transport: str, node_of: Integers, ranks: Sequence[Capabilities], why_unshared: str) -> Links:
        # A handle is opened for one device, so a rank with several can share only where it has a node to itself.
        several = [rank for rank, own in enumerate(ranks) if len(own.devices) > 1]
        if not why_unshared and transport == "auto" and not self.vendor.measured:
            why_unshared = "IPC is off by default on this back end"
        if not why_unshared and any(np.count_nonzero(node_of == node_of[rank]) > 1 for rank in several):
            why_unshared = "a rank with several devices shares its node"
        if transport == "ipc" and why_unshared:
            raise DistFFTError(f"transport ipc cannot be used, since {why_unshared}")
        return Links("IPC", choose_transport(transport, node_of, ranks), why_unshared, must_share=transport == "ipc")

    def executor(self, spec: PlanSpec, communicator: Communicator, own: Capabilities) -> Executor:
        return Executor(self.resources(spec, communicator, own), communicator, own.devices[0])

    def resources(self, spec: PlanSpec, communicator: Communicator, own: Capabilities) -> GpuResources:
        return GpuResources(spec, communicator, self, self.devices_of(spec, own))

    def devices_of(self, spec: PlanSpec, own: Capabilities) -> dict[int, Device]:
        """Returns the device of each of this rank's workers."""
        return dict(zip(spec.topology.workers_of(spec.rank), map(self.device, own.devices), strict=True))

    def explain(self, spec: PlanSpec, network: Network) -> str:
        return report_with_forecast(spec, network)

    def stages(self, route: Route, spec: PlanSpec) -> Route:
        # Only a generated kernel reads the other owners' pieces while it transforms.
        return unusual_apart(route if self._generates == "never" else lend_to_closing_copy(route, Cache(0)))

    def fuses(self, step: Pass) -> bool:
        """Without a map, only the operations count, so all ranks give the same answer."""
        if any(isinstance(item, Map) for item in step.body):
            return can_merge(step, self.policy)
        return self._generates != "never" and all(map(can_turn, step.operations))

    def scratch_bytes(self, step: Pass) -> int:
        return sum(plan_pass(*usual_ends(step), step.operations, (), step.in_place, self.policy).sizes.values())

    def usual_seconds(self, step: Pass) -> float:
        return step.inputs[0].box.volume * step.inputs[0].dtype.itemsize * max(len(step.operations), 1) / AXIS_RATE

    def fusion(self, passes: Sequence[Pass], stages: int) -> str:
        fused = [(step.stage, fused_ends(*usual_ends(step), step.operations, self.policy)) for step in passes]
        load, store = (all(ends for number, ends in fused if number == stage) for stage in (0, stages - 1))
        if load and store:
            return f"compiled and fused, load into stage 1 and store into stage {stages}"
        apart = f"in a copying kernel next to {self.vendor.library}"
        loading = "fused into stage 1" if load else apart
        storing = f"fused into stage {stages}" if store else apart
        return f"compiled; load {loading}, store {storing}"

    def device_count(self) -> int:
        return self.vendor.runtime().device_count()

    def device(self, number: int) -> Device:
        return device_numbered(self.vendor.runtime(), number)

    def empty(self, shape: Shape, dtype: DType, order: Order, device: int) -> DeviceArray:
        return DeviceArray.empty(self.device(device), self.pool, shape, dtype, order)

    def empty_like(self, host: NDArray[Any], device: int) -> DeviceArray:
        axes = range(host.ndim)
        order = axes if host.flags.c_contiguous else sorted(axes, key=lambda axis: -abs(host.strides[axis]))
        return self.empty(host.shape, host.dtype, tuple(order), device)

    def uploaded(self, values: NDArray[Any], device: int) -> DeviceArray:
        array = self.empty_like(values, device)
        array.upload(values)
        return array

    def adopt(self, given: Any) -> Any:
        return given if type(given) is DeviceArray else adopt(given, self.vendor.runtime(), self.pool)

    def signature(self, array: Any) -> Hashable:
        if type(array) is DeviceArray:
            return array.signature
        return array.shape, array.strides, array.dtype, array.flags.writeable

    def release(self) -> None:
        self.pool.close()
