"""Memory that the ranks of a node share: one file in /dev/shm, mapped by all and unlinked at once.

An MPI window would have to be freed by all ranks together. A plain mapping can be dropped by each on its own.
"""

import mmap
import os
import shutil
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from distfft.transport.mpi import mpi


def folder() -> Path:
    """Where the files of shared mappings are made."""
    return Path(os.environ.get("DISTFFT_SHM_DIR") or "/dev/shm")


def room() -> int:
    """The bytes that could be shared on this node now."""
    try:
        return shutil.disk_usage(folder()).free
    except OSError:
        return 0


def share(node: Any, size: int) -> tuple[mmap.mmap, list[int]] | None:
    """Gives each rank of `node` that many bytes of one mapping, and returns it with each rank's offset.

    Collective. None on the ranks where it failed; what the others get is then of no use.
    """
    sizes = [-(-wanted // mmap.PAGESIZE) * mmap.PAGESIZE for wanted in node.allgather(size)]
    offsets = [sum(sizes[:rank]) for rank in range(len(sizes))]
    total = max(sum(sizes), mmap.PAGESIZE)
    path = folder() / node.bcast(f"distfft-{uuid.uuid4().hex}")
    with ExitStack() as cleanup:
        descriptor = None
        try:
            if node.rank == 0:
                with suppress(OSError):
                    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
                    cleanup.callback(os.close, descriptor)
                    os.ftruncate(descriptor, total)
            node.Barrier()
            if node.rank != 0:
                with suppress(OSError):
                    descriptor = os.open(path, os.O_RDWR)
                    cleanup.callback(os.close, descriptor)
            attached = node.allreduce(descriptor is not None and room() >= total, mpi().LAND)
        finally:
            with suppress(OSError):
                path.unlink()
        if not attached or descriptor is None:
            return None
        try:
            memory = mmap.mmap(descriptor, total)
            # Touching a page that the file system cannot supply kills the process, so each rank reserves its own
            # now. That also places them near it.
            if sizes[node.rank]:
                os.posix_fallocate(descriptor, offsets[node.rank], sizes[node.rank])
        except (OSError, ValueError):
            return None
        return memory, offsets
