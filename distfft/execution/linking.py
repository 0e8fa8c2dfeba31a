"""Chooses who shares memory with whom, and what carries the rest. All ranks choose alike."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from distfft.backends import Backend
from distfft.backends.cuda.nccl import nccl
from distfft.backends.gpu.backend import GpuBackend
from distfft.errors import DistFFTError
from distfft.execution.blueprint import Links
from distfft.execution.gpu.carriers import GPU_AWARE_MPI, HOST_STAGING, NCCL
from distfft.geometry.partition import Integers
from distfft.planning.problem import Topology
from distfft.transport import cores
from distfft.transport.gpu_awareness import mpi_takes_device_pointers


class Equipment(NamedTuple):
    """What one rank brings to a plan."""

    devices: tuple[int, ...] = (0,)
    location: str = ""  # of its first device
    gpu_aware_mpi: bool = False
    nccl: bool = False
    numa_domain: int = -1


def equipment(backend: Backend, devices: tuple[int, ...], transport: str, nodes: int) -> Equipment:
    if not isinstance(backend, GpuBackend):
        return Equipment(numa_domain=cores.numa_domain(cores.bound_cpus()))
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
    return Equipment(devices, backend.device(devices[0]).hardware.location, aware, has_nccl)


def link(
    backend: Backend,
    transport: str,
    node_of: Integers,
    ranks: Sequence[Equipment],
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
        links = Links("IPC", _carrier(transport, node_of, ranks), why_unshared, must_share=transport == "ipc")
    if why_unshared:
        return Topology.unshared(len(ranks), further), links
    domains = np.array([own.numa_domain + 1 if sharing == "domain" else 0 for own in ranks])
    group = np.unique(node_of * (domains.max() + 1) + domains, return_inverse=True)[1]
    return Topology(np.concatenate([group, group[list(further)]]), further), links


def _carrier(transport: str, node_of: Integers, ranks: Sequence[Equipment]) -> str:
    one_device_each = all(len(own.devices) == 1 for own in ranks)
    if transport == "nccl":
        if not one_device_each:
            raise DistFFTError("transport nccl takes one device per rank")
        return NCCL
    if transport != "host" and all(own.gpu_aware_mpi for own in ranks):
        return GPU_AWARE_MPI
    own_gpus = len({(node, own.location) for node, own in zip(node_of.tolist(), ranks, strict=True)}) == len(ranks)
    return NCCL if one_device_each and own_gpus and all(own.nccl for own in ranks) else HOST_STAGING
