"""Turns the `backend`, `engine` and `transport` options into a back end, and decides which ranks share memory."""

import os
from collections.abc import Sequence

import numpy as np

from distfft.cpu.backend import CpuBackend
from distfft.errors import DistFFTError
from distfft.geometry.partition import Integers
from distfft.planner.topology import Topology
from distfft.runtime.backend import Backend
from distfft.runtime.specification import Capabilities, Links
from distfft.transport.communicator import Communicator

_ROCM_ENGINES = ("auto", "rocfft", "generated")
_ROCM_TRANSPORTS = ("auto", "ipc", "mpi", "host")
ENGINES = {
    "cpu": ("auto", "generated", "mkl", "scipy"),
    "cuda": ("auto", "cufft", "generated"),
    "rocm": _ROCM_ENGINES,
    "rocm-native": _ROCM_ENGINES,
}
TRANSPORTS = {
    "cpu": ("auto", "mpi"),
    "cuda": (*_ROCM_TRANSPORTS, "nccl"),
    "rocm": _ROCM_TRANSPORTS,
    "rocm-native": _ROCM_TRANSPORTS,
}
BACKENDS = (*ENGINES, "auto")
# Where launchers state a process's number within its node. One that another has started comes first.
_LOCAL_RANKS = (
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "PALS_LOCAL_RANKID",
    "FLUX_TASK_LOCAL_ID",
    "SLURM_LOCALID",
)


def number_in_node(communicator: Communicator) -> int:
    """The rank's place in the job's node, so that ranks which plan apart do not all take the first GPU."""
    if not communicator.is_whole_job:
        for name in _LOCAL_RANKS:
            if os.environ.get(name, "").isdecimal():
                return int(os.environ[name])
    return communicator.node.rank


def candidates(name: object, engine: object, transport: object, in_node: int = 0) -> list[str]:
    """The back ends that this process could use, the best first. The list is never empty."""
    if name not in BACKENDS:
        raise DistFFTError(f"backend must be one of {', '.join(BACKENDS)}, not {name!r}")
    if name != "auto":
        return [str(name)]
    from distfft.gpu.selection import works

    suitable = [
        each
        for each in ("cuda", "rocm", "cpu")
        if engine in (None, *ENGINES[each]) and transport in (None, *TRANSPORTS[each])
    ]
    return [each for each in suitable if each == "cpu" or works(each, in_node)] or [(suitable or ["cpu"])[0]]


def select_backend(name: str, engine: object, threads: int = 1, *, offline: bool = False) -> Backend:
    """Offline, it only explains plans, and needs no GPU."""
    chosen = _option("engine", engine, name, ENGINES)
    if name == "cpu":
        return CpuBackend(chosen, threads)
    from distfft.gpu.selection import gpu_backend  # late, so that a job on the CPU starts sooner

    return gpu_backend(name, chosen, offline=offline)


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


def link(
    backend: Backend,
    transport: str,
    node_of: Integers,
    ranks: Sequence[Capabilities],
    borrows: bool = False,
    sharing: str = "domain",
) -> tuple[Topology, Links]:
    """Chooses who shares memory with whom, and what carries the rest. All ranks choose alike."""
    further = tuple(rank for rank, own in enumerate(ranks) for _ in own.devices[1:])
    why_unshared = "" if transport in ("auto", "ipc") else "it was asked for"
    if sharing == "none" and transport == "auto":
        why_unshared = "tuning found that faster"
    if borrows:
        why_unshared = "the workspace is the caller's"
    links = backend.links(transport, node_of, ranks, why_unshared)
    domains = np.array([own.numa_domain + 1 if sharing == "domain" else 0 for own in ranks])
    group = np.unique(node_of * (domains.max() + 1) + domains, return_inverse=True)[1]
    topology = Topology(np.concatenate([group, group[list(further)]]), further, keeps_rows=not backend.dense)
    return topology.unshared() if links.why_unshared else topology, links
