"""Variant packs, overrides and the caller's workspace."""

import numpy as np
import pytest
from drawing import draw_values
from holding import as_list, assert_holds

import distfft
from distfft import DistFFTError, Grid, Override
from distfft.cpu import resources
from distfft.testing import random_bricks

pytestmark = pytest.mark.mpi
WHOLE, AXES = draw_values(np.random.default_rng(4), (6, 10, 6), float), (1, 2)
SPECTRUM = np.fft.rfftn(WHOLE, axes=AXES)


def pack_of(fft, x, y):
    return dict(zip(as_list(fft.space.uids) + as_list(fft.spectrum.uids), as_list(x) + as_list(y), strict=True))


@pytest.fixture
def fft():
    with distfft.plan(WHOLE.shape, float, axes=AXES) as fft:
        yield fft


def test_buffers_by_id_in_both_directions(engine):
    with distfft.plan(WHOLE.shape, float, axes=AXES, space=random_bricks(WHOLE.shape, 3)) as fft:
        x, memory = fft.space.scatter(WHOLE), [fft.buffer(SPECTRUM.nbytes) for _ in fft.spectrum.bricks]
        fft.execute(pack_of(fft, x, memory), scale=2)
        assert_holds(fft.spectrum, fft.spectrum.view(memory), 2 * SPECTRUM)
        fft.execute(pack_of(fft, x, memory), inverse=True, store=lambda value, at, data: value / 4)
        assert_holds(fft.space, x, WHOLE / 2)


@pytest.mark.parametrize("space", [None, Grid(-1, 1, 1), "bricks"], ids=str)
@pytest.mark.parametrize("workspace", ["own", "caller"])
def test_a_smaller_batch_for_one_call(engine, space, workspace):
    space = random_bricks(WHOLE.shape, 5) if space == "bricks" else space
    with distfft.plan(WHOLE.shape, float, axes=AXES, space=space, workspace=workspace) as fft:
        x, memory = fft.space.scatter(WHOLE), fft.buffer(fft.workspace_bytes)
        for batch in 2, 6, 3, 5, 2:
            y = fft.spectrum.scatter(np.full_like(SPECTRUM, 9))
            pack, bricks = pack_of(fft, x, y), fft.space.bricks + fft.spectrum.bricks
            overrides = [
                Override(uid, (len(range(batch)[brick.slices[0]]), *array.shape[1:]))
                for (uid, array), brick in zip(pack.items(), bricks, strict=True)
                if array.size
            ]
            fft.execute(pack, overrides=overrides, workspace=memory)
            assert_holds(fft.spectrum, y, np.where(np.arange(6)[:, None, None] < batch, SPECTRUM, 9))


def test_other_strides_for_one_call(fft):
    x, rows = fft.space.scatter(WHOLE), fft.spectrum.empty().shape[1]
    memory, strides = fft.buffer(16 * 6 * 200), (200, 10, 2)
    memory[...] = 0
    fft.execute(pack_of(fft, x, memory), overrides={fft.spectrum.uids: ((6, rows, 4), strides)})
    assert_holds(fft.spectrum, fft.spectrum.view(memory, strides), SPECTRUM)
    assert not np.asarray(memory).view(complex)[1::2].any()


MISTAKES = {
    "unknown id": (lambda shape: [Override(7)], "unknown id 7"),
    "twice": (lambda shape: [Override(0), Override(0)], "given twice"),
    "axes": (lambda shape: [Override(0, shape[1:])], "3 positive integers"),
    "zero": (lambda shape: [Override(0, shape, (60, 6, 0))], "3 positive integers"),
    "larger": (lambda shape: [Override(0, (7, *shape[1:]))], "exceeds the declared 6"),
    "transformed": (lambda shape: [Override(0, (*shape[:2], 4))], "shortens a transformed axis"),
    "order": (lambda shape: [Override(0, shape, (1, 6, 60))], "order of strides"),
    "past the buffer": (lambda shape: [Override(0, shape, (600, 6, 1))], "bytes, but shape"),
    "one side only": (lambda shape: [Override(0, (3, *shape[1:]))], "disagree on the batch"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_bad_override_on_one_rank_writes_nothing(comm, fft, name):
    x, y = fft.space.scatter(WHOLE), fft.spectrum.scatter(0 * SPECTRUM)
    overrides, cause = MISTAKES[name]
    with pytest.raises(DistFFTError, match=cause):
        fft.execute(pack_of(fft, x, y), overrides=overrides(x.shape) if comm.rank == comm.size - 1 else None)
    assert not np.asarray(y).any()


def test_a_pack_that_lacks_a_buffer(fft):
    with pytest.raises(DistFFTError, match="no buffer for id 1, the spectrum brick"):
        fft.execute({0: fft.space.empty()})
    with pytest.raises(DistFFTError, match="id 1 is not in the pack"):
        fft.execute({0: fft.space.empty()}, overrides=[Override(1)])


def test_the_callers_workspace(comm, backend, monkeypatch):
    monkeypatch.setattr(resources, "workspace_memory", lambda size: np.empty(size // (size == 0), np.uint8))
    with distfft.plan(WHOLE.shape, float, space=Grid(1, 1, -1), workspace="caller") as fft:
        size, x, y = fft.workspace_bytes, fft.space.scatter(WHOLE), fft.spectrum.empty()
        assert comm.size == 1 or "the workspace is the caller's" in fft.explain()
        for start in 1, 1, 40:
            memory = fft.buffer(size + 64)
            memory[...] = 0xFF
            fft.execute(pack_of(fft, x, y), workspace=memory[start : start + size])
            assert_holds(fft.spectrum, y, np.fft.rfftn(WHOLE))
            assert (np.asarray(memory[start + size :]) == 0xFF).all()
        fft.execute(pack_of(fft, x, y), workspace=memory, inverse=True)
        assert_holds(fft.space, x, WHOLE)
        big = fft.buffer(size + 9999)
        for call, cause in [
            (lambda: fft.forward(x), "needs the caller's workspace"),
            (lambda: fft.execute(pack_of(fft, x, y)), "needs the caller's workspace, of"),
            (lambda: fft.execute(pack_of(fft, x, y), workspace=memory[:8]), "the workspace has 8 bytes"),
            (lambda: fft.execute(pack_of(fft, x, big), workspace=big), "workspace overlaps"),
        ]:
            with pytest.raises(DistFFTError, match=cause):
                call()
