"""The processors that this process may run on. Nothing here needs MPI."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

SYSTEM = Path("/sys")


def bound_cpus() -> frozenset[int]:
    """The CPUs that this process may run on; none if the system cannot tell."""
    return frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ())


def own_cores(mine: frozenset[int], node: Sequence[frozenset[int]]) -> int:
    """How many physical cores only this rank is bound to, within its quotas. `node` has every rank's CPUs."""
    takers = Counter(core for cpus in node for core in set(map(_core_of, cpus)))
    count = sum(takers[core] == 1 for core in set(map(_core_of, mine)))
    with suppress(OSError, ValueError):
        quota, period = (SYSTEM / "fs/cgroup/cpu.max").read_text().split()
        count = min(count, math.ceil(int(quota) / int(period) / len(node)))
    with suppress(ValueError):
        count = min(count, int(os.environ.get("OMP_NUM_THREADS", "").split(",")[0]))  # one for each nesting level
    return max(count, 1)


def numa_domain(cpus: frozenset[int]) -> int:
    """The number of the NUMA domain that holds all these CPUs, or -1 if they span several."""
    domains = set(map(_domain_of, cpus))
    return domains.pop() if len(domains) == 1 else -1


@cache
def _core_of(cpu: int) -> str:
    try:
        return (SYSTEM / f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
    except OSError:
        return str(cpu)


@cache
def _domain_of(cpu: int) -> int:
    return min((int(link.name[4:]) for link in SYSTEM.glob(f"devices/system/cpu/cpu{cpu}/node[0-9]*")), default=-1)
