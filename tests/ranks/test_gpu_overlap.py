"""Chunks that travel while the passes run."""

import itertools
import os

import numpy as np
import pytest
from drawing import DTYPES, draw, draw_values
from holding import assert_holds, check_both_ways, parts
from overlapping import WAYS, in_chunks, use_on_the_stand_in
from stand_in import ACTIVE

import distfft
from distfft import Grid
from distfft.gpu import transports
from distfft.gpu.device import Device
from distfft.gpu.exchanges import Exchanges
from distfft.planner.steps import Pass, Start, Wait
from distfft.testing import random_bricks
from distfft.transport import communicator

pytestmark = [pytest.mark.mpi(min_size=2), pytest.mark.backends("cuda", "rocm")]


@pytest.fixture(params=WAYS)
def transport(request, backend, monkeypatch):
    """What to ask a plan for."""
    if ACTIVE:
        use_on_the_stand_in(request.param, monkeypatch)
        return "mpi"
    if request.param == "nccl" and (backend != "cuda" or "NCCL_HOSTID" not in os.environ):
        pytest.skip("NCCL takes ranks that share a GPU only if each has its own NCCL_HOSTID")
    return "mpi" if request.param == "aware" else request.param


@pytest.mark.parametrize("seed", range(12))
def test_random_layouts(transport, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    in_chunks(draw(rng, [2, 3, 8]), seed, monkeypatch)
    shape, dtype = tuple(draw(rng, [8, 12, 15, 32]) for _ in range(rng.integers(2, 4))), draw(rng, DTYPES)
    layouts = {"space": draw(rng, [None, random_bricks(shape, seed)]), "spectrum": draw(rng, [None, "any"])}
    with distfft.plan(shape, dtype, transport=transport, **layouts) as fft:
        check_both_ways(fft)
        whole = draw_values(rng, shape, dtype)
        assert_holds(fft.space, fft.filter(parts(fft.space, whole), lambda value, at, data: 2 * value), 2 * whole)


def test_a_long_line_and_a_fused_function(transport, monkeypatch):
    in_chunks(3, 0, monkeypatch)
    with distfft.plan((48 * 48,), complex, transport=transport) as fft:
        check_both_ways(fft)
    whole = draw_values(np.random.default_rng(0), (12, 12, 4), float)
    with distfft.plan(whole.shape, float, spectrum="any", transport=transport) as fft:
        fused = fft.fuse(lambda x: fft.inverse(2 * fft.forward(x) + fft.forward(x * x)))
        assert_holds(fft.space, fused(parts(fft.space, whole)), 2 * whole + whole**2)


@pytest.mark.mpi(min_size=3)
def test_beside_ipc_within_each_node(comm, monkeypatch):
    own, thread_safe = comm.Dup(), communicator.thread_safe

    class OnTwoNodes(type(thread_safe(own))):
        def Split_type(self, *arguments, key):
            return self.Split(self.rank % 2, key)

    monkeypatch.setattr(communicator, "thread_safe", lambda given: OnTwoNodes(thread_safe(given)))
    in_chunks(3, 0, monkeypatch)
    for dtype, spectrum in (complex, "any"), (np.float32, None):
        with distfft.plan((12, 12, 8), dtype, spectrum=spectrum, transport="ipc", comm=own) as fft:
            check_both_ways(fft)
            assert "IPC within each of 2 nodes" in fft.explain()
            assert "3 chunks" in fft.explain()
    own.Barrier()
    own.Free()


def test_the_host_issues_passes_while_rounds_are_under_way(comm, transport, monkeypatch):
    in_chunks(4, 0, monkeypatch)
    with distfft.plan((4 * comm.size,) * 2 + (4,), complex, spectrum=Grid(1, -1, 1), transport=transport) as fft:
        x, y, calls = fft.space.empty(), fft.spectrum.empty(), []
        fft.forward(x, y)
        for kind, name in (Device, "finish"), (Exchanges, "start"), (Exchanges, "wait"), (Exchanges, "finish_passes"):
            method = getattr(kind, name)
            monkeypatch.setattr(kind, name, lambda *given, m=method, n=name: (calls.append(n), m(*given)))
        fft.forward(x, y)
        steps = fft._executor.spec.schedule.forward
    assert [name for name, _ in itertools.groupby(calls)] == ["start", "wait", "finish"]
    under_way = itertools.accumulate(isinstance(step, Start) - isinstance(step, Wait) for step in steps)
    beside = {step.stage for step, count in zip(steps, under_way, strict=True) if count and isinstance(step, Pass)}
    assert beside == {0, 1}


def test_pinned_memory_does_not_grow_with_the_messages(comm, monkeypatch):
    sizes, block = [], transports.Block
    monkeypatch.setattr(transports, "SLICE_BYTES", 512)
    monkeypatch.setattr(
        transports, "Block", lambda *given, pinned: sizes.append(given[1]) or block(*given, pinned=pinned)
    )
    with distfft.plan((32, 32, 16), complex, transport="host") as fft:
        check_both_ways(fft)
    assert 0 < sum(sizes) <= 2 * max(transports.SLOTS, 2 * (comm.size - 1)) * 512


@pytest.mark.parametrize(
    ("size", "spectrum", "chunks"), [(512, Grid(1, -1, 1), 8), (512, Grid(1, 1, -1), 2), (64, None, None)], ids=str
)
def test_large_plans_go_in_chunks_and_in_fewer_where_pieces_take_launches(backend, size, spectrum, chunks):
    text = distfft.explain((size,) * 3, np.complex64, ranks=2, spectrum=spectrum, backend=backend, transport="host")
    assert f"up to {chunks} chunks" in text if chunks else "chunks" not in text
