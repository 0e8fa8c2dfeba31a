"""Each way for data to get from one GPU to another."""

import os
from types import SimpleNamespace

import numpy as np
import pytest
from drawing import draw_values
from holding import assert_holds, check_both_ways
from stand_in import only_on_the_stand_in

import distfft
from distfft import Brick, DistFFTError, Grid
from distfft.gpu import ipc, transports
from distfft.gpu.cuda import CUDA
from distfft.testing import random_bricks
from distfft.transport import communicator

pytestmark = [pytest.mark.mpi, pytest.mark.backends("cuda", "rocm")]
WORDS = {"ipc": "IPC", "nccl": "NCCL", "host": "pinned host memory"}
SPIN = 'extern "C" __global__ void kernel(long long ticks) { for (long long t = clock64(); clock64() - t < ticks;); }'


def check_layouts(words, **options):
    for dtype, space, spectrum in (complex, None, None), (np.float32, Grid(1, 1, -1), Grid(1, -1, 1)):
        with distfft.plan((12, 6, 8), dtype, space=space, spectrum=spectrum, **options) as fft:
            check_both_ways(fft)
            assert words in fft.explain().partition("transport: ")[2].splitlines()[0]


@pytest.fixture(params=WORDS)
def transport(request, backend, monkeypatch):
    if request.param == "nccl" and (backend != "cuda" or "NCCL_HOSTID" not in os.environ):
        pytest.skip("NCCL takes ranks that share a GPU only if each has its own NCCL_HOSTID")
    monkeypatch.setattr(transports, "SLICE_BYTES", 512)
    return request.param


@pytest.mark.mpi(min_size=2)
def test_a_forced_transport(transport):
    check_layouts(WORDS[transport], transport=transport)


@pytest.mark.mpi(min_size=3)
def test_a_piece_that_lies_transposed_at_one_end():
    shape = 3, 67, 17
    layouts = {"space": random_bricks(shape, 32), "spectrum": random_bricks(shape, 1031)}
    with distfft.plan(shape, np.complex64, transport="mpi", **layouts) as fft:
        check_both_ways(fft)


@pytest.mark.parametrize("generated", [False, True])
def test_each_call_works_in_the_workspace_that_it_brings(generated):
    whole, engine = draw_values(np.random.default_rng(0), (48, 30, 32), float), "generated" if generated else None
    with distfft.plan(whole.shape, float, workspace="caller", engine=engine) as fft:
        x, spectrum = fft.space.empty(), np.fft.rfftn(whole)
        workspaces = [fft.buffer(fft.workspace_bytes + skip)[skip:] for skip in (0, 1)]
        for used, other in workspaces, workspaces[::-1]:
            used[...] = other[...] = 255
            pack = {fft.space.uids: x, fft.spectrum.uids: fft.spectrum.scatter(spectrum)}
            fft.execute(pack, workspace=used, inverse=True)
            assert_holds(fft.space, x, whole)
            assert ((np.asarray(used) != 255).any(), (np.asarray(other) != 255).any()) == (True, False)


@pytest.mark.mpi(min_size=3)
def test_ipc_within_nodes_and_messages_between_them(comm, monkeypatch):
    own, thread_safe = comm.Dup(), communicator.thread_safe

    class OnTwoNodes(type(thread_safe(own))):
        def Split_type(self, *arguments, key):
            return self.Split(self.rank % 2, key)

    monkeypatch.setattr(communicator, "thread_safe", lambda given: OnTwoNodes(thread_safe(given)))
    check_layouts("IPC within each of 2 nodes", transport="ipc", comm=own)
    own.Barrier()
    own.Free()


@only_on_the_stand_in
@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize(("switch", "words"), [("1", "GPU-aware MPI"), ("0", "pinned"), ("", "pinned")])
def test_device_pointers_reach_mpi_only_if_it_takes_them(monkeypatch, switch, words):
    monkeypatch.setenv("MPICH_GPU_SUPPORT_ENABLED", switch)
    check_layouts(words)


@pytest.mark.parametrize(("library", "trusted"), [("MPICH Version: 5.0", False), ("CRAY MPICH version 8.1", True)])
def test_crays_variable_counts_only_with_crays_mpi(monkeypatch, library, trusted):
    monkeypatch.setenv("MPICH_GPU_SUPPORT_ENABLED", "1")
    monkeypatch.setattr(transports, "mpi", lambda: SimpleNamespace(Get_library_version=lambda: library, __file__=None))
    # The query that can abort must not be called where the other exists.
    functions = SimpleNamespace(MPIX_GPU_query_support=lambda *_: 0, MPIX_Query_cuda_support=pytest.fail)
    monkeypatch.setattr(transports.ctypes, "CDLL", lambda name: functions)
    answer = transports.mpi_takes_device_pointers(CUDA)
    monkeypatch.undo()
    assert answer == trusted


@pytest.mark.mpi(min_size=2)
def test_without_ipc_the_default_falls_back_to_messages(comm, backend, monkeypatch):
    def refuse(*arguments):
        raise DistFFTError("no IPC here")

    with distfft.plan((12, 6, 8), complex, transport="ipc") as forced:
        if comm.rank == 0:
            monkeypatch.setattr(type(forced._backend.vendor.runtime()), "open_memory", refuse)
        with pytest.raises(DistFFTError, match="ipc was asked for"):
            forced.forward(forced.space.empty())
    check_layouts("cannot reach each other's memory" if backend == "cuda" else "IPC is off by default")


@pytest.mark.mpi(min_size=2)
def test_exported_memory_is_freed_once_every_rank_has_closed(comm):
    fft = distfft.plan((12, 6, 8), complex, transport="ipc")
    check_both_ways(fft)
    exported = ipc._ledgers[fft._communicator].exported
    number = max(exported)
    for closing, kept in (comm.rank > 0, True), (True, False):
        if closing:
            fft.close()
        distfft.plan((4,), complex)
        assert (number in exported) == kept


@pytest.mark.parametrize(("transport", "words"), [("ipc", "peer access"), ("mpi", "copies between")])
@pytest.mark.parametrize("alone", [None, distfft.NO_MPI], ids=["in a job", "without MPI"])
def test_one_rank_with_several_devices(comm, devices, transport, words, alone):
    if comm.size > 1 or devices < 2:
        pytest.skip("needs one rank with two GPUs")
    space = [Brick(np.s_[:5], 1), Brick(np.s_[5:, :, :3], 0), Brick(np.s_[5:, :, 3:], 1)]
    with distfft.plan((12, 6, 8), float, space=space, spectrum="any", transport=transport, comm=alone) as fft:
        check_both_ways(fft)
        assert words in fft.explain()


@pytest.mark.mpi(min_size=2)
@pytest.mark.backends("cuda")
def test_a_gpu_that_falls_behind_holds_up_the_others(comm, monkeypatch):
    """The hosts pass a barrier before their GPUs reach it. Without the streams' waits, the result is wrong."""
    rng = np.random.default_rng(0)
    with distfft.plan((12, 6, 8), complex, spectrum="any", transport="ipc") as fft:
        check_both_ways(fft)
        x, y = fft.space.empty(), fft.spectrum.empty()
        device = x.storage.device
        spin = device.launcher(device.kernel(SPIN), 1, 1)

        def is_right():
            whole = draw_values(rng, fft.space.shape, complex)
            x[...] = whole[fft.space.slices]
            comm.Barrier()
            with device:
                spin(np.int64(10**8 * (comm.rank == 0)).tobytes())
            result = np.asarray(fft.forward(x, y))
            return comm.allreduce(np.allclose(result, np.fft.fftn(whole)[fft.spectrum.slices]), min)

        assert all(is_right() for _ in range(3))
        monkeypatch.setattr(fft._executor.resources._barrier, "_others", [])
        assert not all(is_right() for _ in range(3))
