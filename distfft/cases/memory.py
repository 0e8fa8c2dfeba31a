"""Whether a case fits in host memory. The kernel promises more than it has, and then kills the process."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path("/")
# By the controllers that a line of /proc/self/cgroup names: the mount, the limit, and what cannot be reclaimed.
_CGROUPS = {
    "": ("sys/fs/cgroup", "memory.max", ("anon", "shmem")),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


def shortage(comm: Any, size: int) -> str | None:
    """Says what memory is lacking if each rank allocates its `size` bytes, or returns None. Collective."""
    needed: Counter[str] = Counter()
    available: dict[str, int] = {}
    for wanted, pools in comm.allgather((size, dict(_pools()))):
        needed.update(dict.fromkeys(pools, wanted))
        available |= pools
    lacking = [pool for pool in available if needed[pool] > max(available[pool], 0)]
    if not lacking:
        return None
    pool = min(lacking, key=available.__getitem__)
    return f"the case needs {_amount(needed[pool])} {pool}, which has {_amount(available[pool])} available"


def _amount(size: int) -> str:
    return f"{size:,} bytes ({size / 2**30:.1f} GiB)"


def _pools() -> Iterator[tuple[str, int]]:
    """Each limit that binds this process, and the bytes left under it."""
    host, free_kib = os.uname().nodename, _counters(ROOT / "proc/meminfo").get("MemAvailable:")
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    yield f"on {host}", installed if free_kib is None else 1024 * free_kib
    for line in _text(ROOT / "proc/self/cgroup").splitlines():
        _, controllers, own = line.split(":", 2)
        for mount, limit_file, pinned in (_CGROUPS[name] for name in controllers.split(",") if name in _CGROUPS):
            for group in Path(own), *Path(own).parents:
                folder = ROOT / mount / group.relative_to("/")
                if (limit := _text(folder / limit_file).strip()).isdecimal():
                    used = _counters(folder / "memory.stat")
                    yield f"in cgroup {group} on {host}", int(limit) - sum(used.get(name, 0) for name in pinned)


def _counters(file: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, _text(file).splitlines())}


def _text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
