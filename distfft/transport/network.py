"""How fast the cores themselves move data between nodes, as they do over TCP."""

import resource
import time
import weakref

import numpy as np

from distfft.transport.communicator import Communicator
from distfft.transport.messages import Region, start
from distfft.transport.mpi import mpi, wait

# Each size is tried only if the last took less than this, so that a slow link is left soon.
SIZES, QUICK_SECONDS = (1, 2**20, 2**22, 2**25), 0.02
# A network card that works alone leaves the kernel less than this share of the time.
KERNEL_SHARE = 0.25

_measured: weakref.WeakKeyDictionary[Communicator, float] = weakref.WeakKeyDictionary()


def rate_by_cores(communicator: Communicator) -> float:
    """Collective. Bytes per second out of a node, or 0 if the kernel has little part in it. Measured once."""
    if communicator not in _measured:
        _measured[communicator] = _measure(communicator)
    return _measured[communicator]


def _measure(communicator: Communicator) -> float:
    leaders = np.unique(communicator.node_of).tolist()
    for size in SIZES:
        rate, seconds, kernel_share = np.inf, 0.0, 1.0
        if communicator.rank in leaders:
            rate, seconds, kernel_share = _ring(communicator, leaders, size)
        # The lowest rate, the longest time and the lowest share, by one maximum.
        worst = np.array([-rate, seconds, -kernel_share])
        wait([communicator.comm.Iallreduce(mpi().IN_PLACE, worst, mpi().MAX)])
        rate, seconds, kernel_share = -worst[0], worst[1], -worst[2]
        if size > 1 and seconds > QUICK_SECONDS:
            break
    return rate if kernel_share > KERNEL_SHARE else 0.0


def _ring(communicator: Communicator, leaders: list[int], size: int) -> tuple[float, float, float]:
    """Sends that many bytes to the next node. Returns the rate, the seconds, and the kernel's share of those."""
    place = leaders.index(communicator.rank)
    outgoing, incoming = np.ones((2, size), np.uint8)
    send, receive = Region.of(leaders[(place + 1) % len(leaders)], outgoing), Region.of(leaders[place - 1], incoming)
    began, kernel = time.perf_counter(), _kernel_seconds()
    # MPI's own wait, since yielding would count as the kernel's time.
    mpi().Request.Waitall(start(communicator.comm, [send], [receive]))
    seconds = time.perf_counter() - began
    return size / seconds, seconds, (_kernel_seconds() - kernel) / seconds


def _kernel_seconds() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_stime
