"""Layouts, sides and transports, as a user sees them."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from drawing import draw_values
from holding import assert_holds, check_both_ways, parts

import distfft
from distfft.api import planning
from distfft.transport import messages, shared_memory

pytestmark = pytest.mark.mpi


@pytest.fixture
def nodes(comm):
    from mpi4py import MPI

    node = comm.Split_type(MPI.COMM_TYPE_SHARED)
    count = comm.allreduce(node.rank == 0)
    node.Free()
    return count


@pytest.mark.backends("cpu")
def test_the_default_is_balanced_slabs(comm):
    with distfft.plan((11, 4, 6), float) as fft:
        rows = np.array_split(np.arange(11), comm.size)[comm.rank]
        assert fft.space.slices == np.s_[rows[0] : rows[-1] + 1, 0:4, 0:6]
        assert fft.spectrum.bricks == [distfft.Brick(np.s_[rows[0] : rows[-1] + 1, 0:4, 0:4], 0)]
        assert (fft.spectrum.shape, fft.spectrum.dtype) == ((11, 4, 4), np.complex128)
        assert type(fft.space.empty()) is np.ndarray
        assert fft.space.empty().flags.c_contiguous


def test_indices_and_frequencies():
    with distfft.plan((3, 7, 6, 8), float, axes=(1, 2, 3), spectrum="any") as fft:
        signed = [np.arange(3), np.fft.fftfreq(7, 1 / 7), np.fft.fftfreq(6, 1 / 6)]
        for side, last in (fft.space, np.fft.fftfreq(8, 1 / 8)), (fft.spectrum, np.fft.rfftfreq(8, 1 / 8)):
            assert side.slices[0] == slice(0, 3)
            for got, whole in zip(side.indices(), np.indices(side.shape), strict=True):
                np.testing.assert_array_equal(np.broadcast_to(got, side.empty().shape), whole[side.slices])
            for got, whole in zip(side.frequencies(), np.meshgrid(*signed, last, indexing="ij"), strict=True):
                assert got.dtype == np.int64
                np.testing.assert_array_equal(np.broadcast_to(got, side.empty().shape), whole[side.slices].round())


def test_following_another_plan(engine):
    with distfft.plan((8, 9, 10), float, spectrum="any") as scalar:
        options = {"axes": (1, 2, 3), "space": scalar.space, "spectrum": scalar.spectrum}
        with distfft.plan((3, 8, 9, 10), float, **options) as vector:
            assert vector.spectrum.slices == (slice(0, 3), *scalar.spectrum.slices)
            assert vector.spectrum.empty()[0].strides == scalar.spectrum.empty().strides
            check_both_ways(vector, axes=(1, 2, 3))
        with pytest.raises(distfft.LayoutError, match="cannot follow"):
            distfft.plan((8, 9, 10), complex, spectrum=scalar.spectrum)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f4", "c16"])
@pytest.mark.parametrize("shape", [(96, 130, 140), (1100, 1500)], ids=str)
@pytest.mark.backends("cpu")
def test_arrays_larger_than_the_cache(engine, shape, dtype):
    with distfft.plan(shape, dtype, spectrum="any" if dtype == "f4" else None) as fft:
        check_both_ways(fft)


@pytest.mark.backends("cpu")
def test_every_short_length(comm, engine):
    if comm.size > 1:
        pytest.skip("concerns the engine alone")
    for length in range(1, 140):
        for dtype in "fdFD":
            with distfft.plan((5, length), dtype, axes=(1,)) as fft:
                check_both_ways(fft, axes=(1,))


@pytest.mark.backends("cpu")
def test_explain_names_the_engine_and_transport(comm, nodes, engine):
    assert nodes == int(os.environ.get("EXPECTED_NODES", nodes))
    with distfft.plan((16, 16, 16), complex) as fft:
        text = fft.explain()
    assert f"engine: {'generated' if engine == 'auto' else engine}" in text.lower()
    assert ("shared memory" in text) == (nodes < comm.size)
    assert ("MPI" in text) == (nodes > 1)
    assert all(topic in text for topic in ("stages", "bytes exchanged", "workspace per rank", "fused"))


@pytest.mark.parametrize("failure", ["no room", "no folder", "reserving fails"])
@pytest.mark.backends("cpu")
def test_too_little_shared_memory_selects_mpi(comm, nodes, monkeypatch, failure):
    if nodes == comm.size:
        pytest.skip("no rank shares a node")
    whole = draw_values(np.random.default_rng(0), (12, 10, 9), complex)
    with distfft.plan(whole.shape, complex) as fft:
        expected = fft.forward(parts(fft.space, whole))

    def refuse(*args):
        raise OSError(28, "No space left on device")

    if failure == "no room":
        monkeypatch.setattr(shared_memory, "room", lambda: 1000)
    elif failure == "no folder":
        monkeypatch.setenv("DISTFFT_SHM_DIR", "/nowhere")
    else:
        monkeypatch.setattr(os, "posix_fallocate", refuse if comm.rank == 0 else os.posix_fallocate)
    with distfft.plan(whole.shape, complex) as fft:
        result = fft.forward(parts(fft.space, whole))
        assert "transport: MPI, since there is too little shared memory" in fft.explain()
        assert_holds(fft.spectrum, result, np.fft.fftn(whole))
        np.testing.assert_allclose(result, expected, rtol=0, atol=1e-13)


@pytest.mark.backends("cpu")
def test_shared_memory_leaves_no_file(comm, monkeypatch, tmp_path):
    monkeypatch.setenv("DISTFFT_SHM_DIR", comm.bcast(str(tmp_path)))
    with distfft.plan((12, 10), complex) as fft:
        check_both_ways(fft)
        assert "too little" not in fft.explain()
        assert list(shared_memory.folder().iterdir()) == []


@pytest.mark.backends("cpu")
def test_messages_longer_than_a_count_can_hold(monkeypatch):
    monkeypatch.setattr(messages, "LARGEST_COUNT", 7)
    with distfft.plan((20, 18, 17), complex, space=distfft.Grid(1, 1, -1), transport="mpi") as fft:
        check_both_ways(fft)
        whole = draw_values(np.random.default_rng(0), fft.space.shape, complex)
        np.testing.assert_array_equal(fft.space.scatter(whole), whole[fft.space.slices])


@pytest.mark.mpi(min_size=2)
@pytest.mark.backends("cpu")
def test_a_line_that_lands_on_one_rank_is_announced(comm, monkeypatch, recwarn):
    monkeypatch.setattr(planning, "QUIET_GATHER_BYTES", 0)
    with distfft.plan((64,), complex) as fft:
        assert f"only 1 of {comm.size} ranks" in fft.explain()
    assert ["one rank will hold all" in str(warning.message) for warning in recwarn] == [True] * (comm.rank == 0)


def test_threads_may_share_a_one_rank_plan(comm, engine):
    if comm.size > 1:
        pytest.skip("collective calls cannot race")
    wholes = draw_values(np.random.default_rng(0), (16, 100, 120), complex)
    with distfft.plan((100, 120), complex) as fft, ThreadPoolExecutor(4) as pool:
        for result, whole in zip(pool.map(fft.forward, wholes), wholes, strict=True):
            assert_holds(fft.spectrum, result, np.fft.fftn(whole))
