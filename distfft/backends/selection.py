"""Turns the `backend`, `engine` and `transport` options into a back end and a transport."""

import os
from functools import cache

from distfft.backends import Backend
from distfft.backends.cpu.backend import CpuBackend
from distfft.backends.cuda import CUDA
from distfft.backends.gpu.backend import GpuBackend, engines_of, transports_of
from distfft.backends.gpu.device import device_numbered
from distfft.backends.rocm import ROCM
from distfft.errors import DistFFTError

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
