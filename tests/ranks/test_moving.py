"""Redistribution and halos."""

import numpy as np
import pytest
from drawing import DTYPES, draw, draw_shape, draw_values
from holding import as_list

import distfft
from distfft.testing import random_bricks

pytestmark = pytest.mark.mpi
UNTOUCHED = 77


def assert_exactly(side, local, whole):
    for array, brick in zip(as_list(local), side.bricks, strict=True):
        np.testing.assert_array_equal(np.asarray(array), whole[brick.slices], strict=True)


@pytest.mark.parametrize("seed", range(15))
def test_redistribution(seed, devices):
    rng = np.random.default_rng(seed)
    shape, dtype = draw_shape(rng), draw(rng, DTYPES)
    source, target = (draw(rng, [None, *[random_bricks(shape, seed + n, devices=devices)] * 2]) for n in (0, 99))
    whole = draw_values(rng, shape, dtype)
    with distfft.redistribution(shape, dtype, source, target, transport=draw(rng, [None, "mpi"])) as move:
        there = move.forward(move.space.scatter(whole))
        assert_exactly(move.spectrum, there, whole)
        assert_exactly(move.space, move.inverse(there), whole)
        assert_exactly(move.space, distfft.redistribute(there, move.spectrum, move.space), whole)


def test_redistributing_a_spectrum(comm):
    with distfft.plan((12, 10, 8), float, spectrum="any") as fft:
        whole = draw_values(np.random.default_rng(0), fft.spectrum.shape, complex)
        moved = distfft.redistribute(fft.spectrum.scatter(whole), fft.spectrum, distfft.Grid(-1, 1, 1))
        np.testing.assert_array_equal(np.asarray(moved), np.array_split(whole, comm.size)[comm.rank])
        with pytest.raises(distfft.LayoutError):
            distfft.redistribute(fft.space.empty(), fft.space, np.s_[:1])


@pytest.mark.parametrize("seed", range(20))
def test_halos(seed, comm, devices):
    rng = np.random.default_rng(seed)
    shape, dtype = tuple(rng.integers(1, 9, rng.integers(1, 4)).tolist()), draw(rng, DTYPES)
    width, periodic = rng.integers(3, size=len(shape)), (rng.random(len(shape)) < 0.7).tolist()
    layout = draw(rng, [None, random_bricks(shape, seed, devices=devices)])
    side = distfft.plan(shape, dtype, space=layout, transport=draw(rng, [None, "mpi"])).space
    whole = rng.integers(100, size=shape).astype(dtype)

    def stood_for(brick):
        """Each padded cell's global index, and whether there is one."""
        index = np.ix_(*(np.arange(part.start - n, part.stop + n) for part, n in zip(brick.slices, width, strict=True)))
        real = np.full(np.broadcast(*index).shape, whole[brick.slices].size > 0)
        for along, length, wraps in zip(index, shape, periodic, strict=True):
            real &= wraps | (along == along % length)
        return tuple(
            np.broadcast_to(along % length, real.shape) for along, length in zip(index, shape, strict=True)
        ), real

    with distfft.Halo(side, width, periodic) as halo:
        padded, copies = halo.empty(), np.zeros(shape, int)
        for array, inside, brick in zip(as_list(padded), as_list(halo.interior(padded)), side.bricks, strict=True):
            array[...] = UNTOUCHED
            inside[...] = whole[brick.slices]
        halo.fill(padded)
        for array, brick in zip(as_list(padded), side.bricks, strict=True):
            index, real = stood_for(brick)
            np.testing.assert_array_equal(np.asarray(array), np.where(real, whole[index], UNTOUCHED))
            np.add.at(copies, index, real)
        halo.sum(padded)
        assert_exactly(side, halo.interior(padded), (whole * comm.allreduce(copies)).astype(dtype))


def test_a_mistake_with_a_halo_reaches_all_ranks(comm):
    side = distfft.plan((8, 8), float).space
    for options in {"width": -1}, {"width": (1, 1, 1)}, {"width": 10**9}, {"periodic": "yes"}:
        with pytest.raises(distfft.DistFFTError, match="must be"):
            distfft.Halo(side, **options if comm.rank == 0 else {})
    if comm.size > 1:
        with pytest.raises(distfft.DistFFTError, match="disagree"):
            distfft.Halo(side, 1 + comm.rank)
    with distfft.Halo(side) as halo, pytest.raises(distfft.DistFFTError, match="must have shape"):
        halo.fill(halo.empty() if comm.rank else side.empty())
    with pytest.raises(distfft.DistFFTError, match="closed"):
        halo.fill(halo.empty())
