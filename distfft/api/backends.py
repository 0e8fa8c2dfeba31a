"""Turns the `backend`, `engine` and `transport` options into a back end and a transport."""

import os
from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from distfft.cpu.backend import CpuBackend
from distfft.cpu.executor import HostExecutor
from distfft.errors import DistFFTError
from distfft.geometry.partition import Integers
from distfft.gpu.awareness import mpi_takes_device_pointers
from distfft.gpu.backend import GpuBackend, engines_of, transports_of
from distfft.gpu.cuda import CUDA
from distfft.gpu.cuda.nccl import nccl
from distfft.gpu.device import Device, device_numbered
from distfft.gpu.executor import DeviceExecutor
from distfft.gpu.rocm import ROCM
from distfft.gpu.rocm.arrangement import refusal
from distfft.gpu.rocm.plan_executor import RocfftExecutor, check_support
from distfft.gpu.rocm.plan_spec import RocfftPlanSpec
from distfft.gpu.transports import GPU_AWARE_MPI, HOST_STAGING, NCCL
from distfft.planner.problem import Topology
from distfft.runtime.backend import Backend
from distfft.runtime.executor import Executor
from distfft.runtime.four_step import FourStepSpec, LongLineExecutor
from distfft.runtime.report import Network, forecast, report
from distfft.runtime.specification import Links, PlanSpec
from distfft.transport import cores
from distfft.transport.communicator import Communicator

VENDORS = {"cuda": CUDA, "rocm": ROCM, "rocm-native": ROCM}
BACKENDS = ("cpu", *VENDORS, "auto")
ENGINES = {"cpu": CpuBackend.engines} | {name: engines_of(vendor) for name, vendor in VENDORS.items()}
TRANSPORTS = {"cpu": CpuBackend.transports} | {name: transports_of(vendor) for name, vendor in VENDORS.items()}
_EMPTY_KERNEL = 'extern "C" __global__ void kernel() {}'


def candidates(name: object, engine: object, transport: object, number_in_node: int = 0) -> list[str]:
    """The back ends that this process could use, the best first. The list is never empty."""
    if name not in BACKENDS:
        raise DistFFTError(f"backend must be one of {', '.join(BACKENDS)}, not {name!r}")
    if name != "auto":
        return [str(name)]
    suitable = [
        each
        for each in ("cuda", "rocm", "cpu")
        if engine in (None, *ENGINES[each]) and transport in (None, *TRANSPORTS[each])
    ]
    return [each for each in suitable if each == "cpu" or _works(each, number_in_node)] or [(suitable or ["cpu"])[0]]


def _works(name: str, number_in_node: int) -> bool:
    """A GPU that is there may still be taken, or too old for the compiler."""
    if gpu_fault(name):
        return False
    runtime = VENDORS[name].runtime()
    try:
        device_numbered(runtime, number_in_node % runtime.device_count()).kernel(_EMPTY_KERNEL, 0)
    except DistFFTError:
        return False
    return True


@cache
def gpu_fault(name: str) -> str | None:
    """Why that back end cannot run here."""
    vendor = VENDORS[name]
    try:
        if vendor.runtime().device_count() < 1:
            return "no GPU is visible"
        vendor.planner()
    except DistFFTError as error:
        return str(error)
    return None


def select_backend(name: str, engine: object, threads: int = 1, *, offline: bool = False) -> Backend:
    """Offline, it only explains plans, and needs no GPU."""
    chosen = _option("engine", engine, name, ENGINES)
    if name == "cpu":
        return CpuBackend(chosen, threads)
    if not offline and (fault := gpu_fault(name)):
        raise DistFFTError(f"the {name} back end cannot run here: {fault}")
    return GpuBackend(name, VENDORS[name], chosen, offline=offline)


def select_transport(name: str, transport: object) -> str:
    return _option("transport", transport, name, TRANSPORTS)


def _option(option: str, given: object, backend: str, choices: dict[str, tuple[str, ...]]) -> str:
    if not given:
        given = os.environ.get(f"DISTFFT_{option.upper()}") or "auto"
        if given not in choices[backend] and any(given in others for others in choices.values()):
            given = "auto"  # the variable is meant for plans on another back end
    if given not in choices[backend]:
        raise DistFFTError(
            f"{option} must be one of {', '.join(choices[backend])} on back end {backend}, not {given!r}"
        )
    return str(given)


class Capabilities(NamedTuple):
    """What one rank brings to a plan."""

    devices: tuple[int, ...] = (0,)
    location: str = ""  # of its first device
    gpu_aware_mpi: bool = False
    nccl: bool = False
    numa_domain: int = -1


def capabilities(backend: Backend, devices: tuple[int, ...], transport: str, nodes: int) -> Capabilities:
    if not isinstance(backend, GpuBackend):
        return Capabilities(numa_domain=cores.numa_domain(cores.bound_cpus()))
    aware = mpi_takes_device_pointers(backend.vendor.mpi_queries)
    has_nccl = False
    # The library is large, so it is loaded only where it might be used.
    if transport == "nccl" or (
        transport in ("auto", "ipc") and "nccl" in backend.transports and nodes > 1 and not aware
    ):
        try:
            has_nccl = bool(nccl())
        except DistFFTError:
            if transport == "nccl":
                raise
    return Capabilities(devices, backend.device(devices[0]).hardware.location, aware, has_nccl)


def link(
    backend: Backend,
    transport: str,
    node_of: Integers,
    ranks: Sequence[Capabilities],
    borrows: bool = False,
    sharing: str = "domain",
) -> tuple[Topology, Links]:
    further = tuple(rank for rank, own in enumerate(ranks) for _ in own.devices[1:])
    why_unshared = "" if transport in ("auto", "ipc") else "it was asked for"
    if sharing == "none" and transport == "auto":
        why_unshared = "tuning found that faster"
    if borrows:
        why_unshared = "the workspace is the caller's"
    links = Links(why_unshared=why_unshared)
    if isinstance(backend, GpuBackend):
        # A handle is opened for one device, so a rank with several can share only where it has a node to itself.
        crowded = any(np.count_nonzero(node_of == node_of[rank]) > 1 for rank in set(further))
        if transport == "auto" and not backend.vendor.measured and not borrows:
            why_unshared = "IPC is off by default on this back end"
        elif crowded and not why_unshared:
            why_unshared = "a rank with several devices shares its node"
        if transport == "ipc" and why_unshared:
            raise DistFFTError(f"transport ipc cannot be used, since {why_unshared}")
        links = Links("IPC", _transport(transport, node_of, ranks), why_unshared, must_share=transport == "ipc")
    if why_unshared:
        return Topology.unshared(len(ranks), further), links
    domains = np.array([own.numa_domain + 1 if sharing == "domain" else 0 for own in ranks])
    group = np.unique(node_of * (domains.max() + 1) + domains, return_inverse=True)[1]
    return Topology(np.concatenate([group, group[list(further)]]), further), links


def _transport(transport: str, node_of: Integers, ranks: Sequence[Capabilities]) -> str:
    one_device_each = all(len(own.devices) == 1 for own in ranks)
    if transport == "nccl":
        if not one_device_each:
            raise DistFFTError("transport nccl takes one device per rank")
        return NCCL
    if transport != "host" and all(own.gpu_aware_mpi for own in ranks):
        return GPU_AWARE_MPI
    own_gpus = len({(node, own.location) for node, own in zip(node_of.tolist(), ranks, strict=True)}) == len(ranks)
    return NCCL if one_device_each and own_gpus and all(own.nccl for own in ranks) else HOST_STAGING


NATIVE = "rocm-native"


def check_capabilities(backend: Backend, communicator: Communicator, own: Capabilities) -> None:
    if backend.name == NATIVE:
        check_support(communicator, own.gpu_aware_mpi)


def executor_for(spec: PlanSpec, communicator: Communicator, own: Capabilities) -> Executor:
    """Collective."""
    backend = spec.backend
    if isinstance(backend, GpuBackend) and backend.name == NATIVE and not _refusal(spec):
        return RocfftExecutor(spec, communicator, backend, _devices(spec, backend, own))
    if folded := FourStepSpec.of(spec):
        executor: Executor = LongLineExecutor(
            folded, communicator, own.devices[0], partial(schedule_executor, communicator=communicator, own=own)
        )
    else:
        executor = schedule_executor(spec, communicator, own)
    executor.remarks = _remarks(spec)
    return executor


def schedule_executor(spec: PlanSpec, communicator: Communicator, own: Capabilities) -> Executor:
    """Collective. It runs the spec's own steps."""
    if isinstance(backend := spec.backend, CpuBackend):
        return HostExecutor(spec, communicator, backend)
    assert isinstance(backend, GpuBackend)
    return DeviceExecutor(spec, communicator, backend, _devices(spec, backend, own))


def _devices(spec: PlanSpec, backend: GpuBackend, own: Capabilities) -> dict[int, Device]:
    return dict(zip(spec.topology.workers_of(spec.rank), map(backend.device, own.devices), strict=True))


def explain_offline(spec: PlanSpec, network: Network) -> str:
    if spec.backend.name == NATIVE and not _refusal(spec):
        return RocfftPlanSpec(spec).report(rocfft_takes_callbacks=False)
    folded = FourStepSpec.of(spec)
    predicted = [] if folded and folded.embeds else [forecast(folded.inner if folded else spec, network)]
    return "\n".join([folded.report() if folded else report(spec), *_remarks(spec), *predicted])


def _refusal(spec: PlanSpec) -> str | None:
    if len(spec.routes) > 1:
        return "rocFFT ignores all fields but the first"
    return "rocFFT allocates its own workspace" if spec.borrows else refusal(spec.problem)


def _remarks(spec: PlanSpec) -> list[str]:
    native = spec.backend.name == NATIVE
    return [f"the plan takes the rocm route, since {_refusal(spec)}"] if native else []
