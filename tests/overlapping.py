"""Transforms in chunks over each GPU transport, with ranks that fall behind at random.

As a program, `overlapping.py WAY [EVENT]` runs one with that event left out, which must fail.
"""

import ctypes
import sys
import time
from functools import partial

import numpy as np
import pytest
from holding import check_both_ways

import distfft
from distfft.api import planning
from distfft.gpu import backend, transports
from distfft.gpu.device import Event, device_numbered
from distfft.gpu.exchanges import Exchanges
from distfft.gpu.rocm.hip import hip_runtime
from distfft.gpu.vendor import DEFAULT_STREAM
from distfft.runtime.specification import Choices
from distfft.transport import messages

WAYS = {"aware": transports.GPU_AWARE_MPI, "host": transports.HOST_STAGING, "nccl": transports.NCCL}


class NcclDouble:
    """Not NCCL. As there, a group runs when its stream gets to it, and holds that up until its peers have come."""

    def __init__(self):
        self._comm, self._functions = distfft.world().Dup(), []

    def new_name(self):
        return b"double"

    def join(self, name, size, rank):
        assert (name, size, rank) == (b"double", self._comm.size, self._comm.rank)
        return name

    def leave(self, comm):
        pass

    def exchange(self, comm, sends, receives, stream):
        regions = [[messages.Region(peer, at, (), (), size) for peer, at, size in some] for some in (sends, receives)]
        self._functions.append(ctypes.CFUNCTYPE(None)(partial(messages.exchange, self._comm, *regions)))
        assert not ctypes.CDLL("libamdhip64.so").hipLaunchHostFunc(ctypes.c_void_p(stream), self._functions[-1], None)


def use_on_the_stand_in(way, monkeypatch):
    monkeypatch.setattr(backend, "choose_transport", lambda *_: WAYS[way])
    monkeypatch.setenv("MPICH_GPU_SUPPORT_ENABLED", str(int(way != "host")))
    if way == "nccl":
        double = NcclDouble()
        monkeypatch.setattr(transports, "nccl", lambda: double)


def in_chunks(count, seed, monkeypatch):
    rng = np.random.default_rng([seed, distfft.world().rank])

    def late(method):
        return lambda *arguments: (time.sleep(0.003 * (rng.random() < 0.2)), method(*arguments))

    monkeypatch.setattr(planning, "Choices", partial(Choices, chunks=count))
    monkeypatch.setattr(transports, "SLICE_BYTES", 512)
    monkeypatch.setattr(transports, "SLOTS", 2)
    for name in "start", "wait":
        monkeypatch.setattr(Exchanges, name, late(getattr(Exchanges, name)))


def leave_out(event, monkeypatch):
    """An event that was never recorded counts as reached. They are known by their streams."""
    record, device = Event.record, device_numbered(hip_runtime(), distfft.world().rank)
    if event == "hold":
        monkeypatch.setattr(Event, "hold", lambda *_: None)
        return
    missing = DEFAULT_STREAM if event == "ready" else transports._stream(device, event)
    monkeypatch.setattr(Event, "record", lambda self, stream=DEFAULT_STREAM: stream == missing or record(self, stream))


if __name__ == "__main__":
    way, *events = sys.argv[1:]
    patches = pytest.MonkeyPatch()
    use_on_the_stand_in(way, patches)
    in_chunks(4, 0, patches)
    for event in events:
        leave_out(event, patches)
    with distfft.plan((16, 8, 8), complex, spectrum=distfft.Grid(1, -1, 1), backend="rocm") as fft:
        for _ in range(8):  # each call draws other delays
            check_both_ways(fft)
