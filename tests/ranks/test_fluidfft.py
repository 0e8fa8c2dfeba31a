"""The plug-ins for fluidfft. Only the last test needs that package."""

import unittest
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest
from launching import slow

from distfft import LayoutError
from distfft.compat.fluidfft import fft2d, fft3d, mpi_fft2d, mpi_fft3d

pytestmark = pytest.mark.backends("cpu")


def part(whole, first, shape):
    return whole[tuple(slice(start, start + length) for start, length in zip(first, shape, strict=True))]


@pytest.mark.parametrize(
    ("module", "shape"),
    [(mpi_fft3d, (6, 8, 10)), slow(mpi_fft2d, (8, 11)), slow(fft3d, (5, 4, 7)), slow(fft2d, (6, 8))],
)
def test_transforms_wave_numbers_and_sums(module, shape):
    fft, whole = module.FFTclass(*shape), np.random.default_rng(0).random(shape)
    spectrum = np.fft.rfftn(whole, norm="forward").transpose(fft.get_dimX_K())
    last = fft.nb_proc - 1
    field = fft.scatter_Xspace(whole if fft.rank == last else None, root=last)
    np.testing.assert_array_equal(field, part(whole, fft.get_seq_indices_first_X(), fft.get_shapeX_loc()))
    np.testing.assert_array_equal(fft.gather_Xspace(field), whole)
    np.testing.assert_array_equal(fft.gather_Xspace(field, root=last), whole if fft.rank == last else None)
    modes, own = fft.fft(field), (fft.get_seq_indices_first_K(), fft.get_shapeK_loc())
    assert modes.flags.c_contiguous and fft.get_shapeK_seq() == spectrum.shape
    np.testing.assert_allclose(modes, part(spectrum, *own), atol=1e-14)
    np.testing.assert_allclose(fft.ifft(modes), field, atol=1e-14)
    for k, axis, first, count in zip(fft.get_k_adim_loc(), fft.get_dimX_K(), *own, strict=True):
        index = np.arange(first, first + count)
        np.testing.assert_array_equal(k, np.where(2 * index > shape[axis], index - shape[axis], index))
    energies = fft.compute_energy_from_X(field), fft.compute_energy_from_K(modes)
    assert energies == pytest.approx([np.mean(whole**2) / 2] * 2, rel=1e-13)
    assert fft.run_tests() == 1


@pytest.mark.parametrize(("module", "shape"), [(fft2d, (6, 8)), (fft3d, (5, 4, 7))])
def test_the_transforms_are_also_named_by_their_dimensions(module, shape):
    fft, field = module.FFTclass(*shape), np.random.default_rng(0).random(shape)
    modes = getattr(fft, f"fft{len(shape)}d")(field)
    np.testing.assert_allclose(modes, np.fft.rfftn(field, norm="forward"), atol=1e-14)
    np.testing.assert_allclose(getattr(fft, f"ifft{len(shape)}d")(modes), field, atol=1e-14)


@pytest.mark.slow
def test_a_plane_is_repeated_along_the_first_axis():
    fft, plane = mpi_fft3d.FFTclass(6, 8, 10), np.random.default_rng(0).random((8, 10))
    operators = SimpleNamespace(shapeX_seq=(8, 10), shapeX_loc=(8, 10))
    field = fft.build_invariant_arrayX_from_2d_indices12X(operators, plane)
    modes = fft.build_invariant_arrayK_from_2d_indices12X(operators, np.fft.rfftn(plane, norm="forward"))
    assert (field == plane).all()
    np.testing.assert_allclose(fft.fft(field), modes, atol=1e-14)
    with pytest.raises(LayoutError, match="whole plane"):
        fft.build_invariant_arrayX_from_2d_indices12X(SimpleNamespace(shapeX_seq=(8, 10), shapeX_loc=(4, 10)), plane)


@pytest.mark.slow
@pytest.mark.parametrize("dimensions", [2, 3])
def test_fluidffts_own_tests_of_a_plug_in(comm, dimensions):
    fluidfft, suite = pytest.importorskip("fluidfft"), type("Suite", (unittest.TestCase,), {})
    complete = getattr(import_module(f"fluidfft.fft{dimensions}d.testing"), f"complete_test_class_{dimensions}d")
    for name in ["mpi_with_distfft"] + ["with_distfft"] * (comm.size == 1):
        method = f"fft{dimensions}d.{name}"
        # Those tests pass without a word if the operators cannot be built.
        assert fluidfft.create_fft_object(method, *(4, 8, 12)[:dimensions]).nb_proc == comm.size
        if dimensions == 3:
            import_module("fluidfft.fft3d.operators").OperatorsPseudoSpectral3D(12, 8, 4, 12, 8, 4, fft=method)
        complete(method, suite)
    tests = unittest.defaultTestLoader.loadTestsFromTestCase(suite)
    assert tests.countTestCases()
    tests.debug()
