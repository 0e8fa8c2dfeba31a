"""The executor for a back end."""

from functools import partial

from distfft.backends import Backend
from distfft.backends.cpu.backend import CpuBackend
from distfft.backends.gpu.backend import GpuBackend
from distfft.backends.gpu.device import Device
from distfft.backends.rocm.arrangement import refusal
from distfft.execution.blueprint import Blueprint
from distfft.execution.executor import Executor
from distfft.execution.forecast import Network, forecast
from distfft.execution.gpu.executor import DeviceExecutor
from distfft.execution.linking import Equipment
from distfft.execution.long_line.blueprint import FoldedBlueprint
from distfft.execution.long_line.executor import LongLineExecutor
from distfft.execution.native.blueprint import NativeBlueprint
from distfft.execution.native.executor import NativeExecutor, check_support
from distfft.execution.on_host import HostExecutor
from distfft.execution.report import report
from distfft.transport.team import Team

NATIVE = "rocm-native"


def check_equipment(backend: Backend, team: Team, own: Equipment) -> None:
    if backend.name == NATIVE:
        check_support(team, own.gpu_aware_mpi)


def executor_for(blueprint: Blueprint, team: Team, own: Equipment) -> Executor:
    """Collective."""
    backend = blueprint.backend
    if isinstance(backend, GpuBackend) and backend.name == NATIVE and not _refusal(blueprint):
        return NativeExecutor(blueprint, team, backend, _devices(blueprint, backend, own))
    if folded := FoldedBlueprint.of(blueprint):
        executor: Executor = LongLineExecutor(
            folded, team, own.devices[0], partial(schedule_executor, team=team, own=own)
        )
    else:
        executor = schedule_executor(blueprint, team, own)
    executor.remarks = _remarks(blueprint)
    return executor


def schedule_executor(blueprint: Blueprint, team: Team, own: Equipment) -> Executor:
    """Collective. It runs the blueprint's own steps."""
    if isinstance(backend := blueprint.backend, CpuBackend):
        return HostExecutor(blueprint, team, backend)
    assert isinstance(backend, GpuBackend)
    return DeviceExecutor(blueprint, team, backend, _devices(blueprint, backend, own))


def _devices(blueprint: Blueprint, backend: GpuBackend, own: Equipment) -> dict[int, Device]:
    return dict(zip(blueprint.topology.workers_of(blueprint.rank), map(backend.device, own.devices), strict=True))


def explain_offline(blueprint: Blueprint, network: Network) -> str:
    if blueprint.backend.name == NATIVE and not _refusal(blueprint):
        return NativeBlueprint(blueprint).report(rocfft_takes_callbacks=False)
    folded = FoldedBlueprint.of(blueprint)
    predicted = [] if folded and folded.embeds else [forecast(folded.inner if folded else blueprint, network)]
    return "\n".join([folded.report() if folded else report(blueprint), *_remarks(blueprint), *predicted])


def _refusal(blueprint: Blueprint) -> str | None:
    if len(blueprint.routes) > 1:
        return "rocFFT ignores all fields but the first"
    return "rocFFT allocates its own workspace" if blueprint.borrows else refusal(blueprint.problem)


def _remarks(blueprint: Blueprint) -> list[str]:
    native = blueprint.backend.name == NATIVE
    return [f"the plan takes the rocm route, since {_refusal(blueprint)}"] if native else []
