"""mpi4py-fft's interface, against NumPy and SciPy on the whole array."""

from functools import partial
from xml.etree import ElementTree

import numpy as np
import pytest
import scipy.fft
from launching import slow

import distfft
from distfft import DistFFTError, LayoutError
from distfft.compat.mpi4py_fft import (
    PFFT,
    DistArray,
    HDF5File,
    NCFile,
    Pencil,
    Subcomm,
    fftw,
    generate_xdmf,
    libfft,
    newDistArray,
)


def noise(shape, dtype):
    values = np.random.default_rng(1).normal(size=(2, *shape))
    return (values[0] + 1j * values[1] if np.dtype(dtype).kind == "c" else values[0]).astype(dtype)


def assert_part(actual, whole, slices):
    np.testing.assert_allclose(np.asarray(actual), whole[slices], rtol=0, atol=1e-12 * abs(whole).max())


def truncation(kept, length, is_real):
    """The matrix from a padded axis's spectrum to the kept one, and the matrix back."""
    if is_real:
        return np.eye(kept // 2 + 1, length // 2 + 1), np.eye(length // 2 + 1, kept // 2 + 1)
    k, fine = (np.rint(np.fft.fftfreq(n) * n) for n in (kept, length))
    there = (k[:, None] == fine) | ((2 * k[:, None] == -kept) & (k[:, None] == -fine))
    return there * 1.0, (there / there.sum(axis=1, keepdims=True)).T


def along(matrix, array, axis):
    return np.moveaxis(np.tensordot(matrix, array, (1, axis)), 0, axis)


def test_layouts_scaling_and_the_transforms_own_arrays(comm, backend):
    whole, fft = noise((12, 9, 10), float), PFFT(comm, (12, 9, 10), grid=(-1,), backend=backend)
    rows, columns = (np.array_split(np.arange(n), comm.size)[comm.rank] for n in (12, 9))
    assert fft.local_slice(False) == np.s_[rows[0] : rows[-1] + 1, 0:9, 0:10]
    assert fft.local_slice() == np.s_[0:12, columns[0] : columns[-1] + 1, 0:6]
    assert (fft.global_shape(True), fft.dtype(True), fft.axes) == ((12, 9, 6), complex, ((0,), (1,), (2,)))
    u, u_hat, spectrum = newDistArray(fft, False), newDistArray(fft), np.fft.rfftn(whole, norm="forward")
    u[:] = whole[u.local_slice()]
    assert fft.forward(u, u_hat) is u_hat
    assert_part(u_hat, spectrum, fft.local_slice())
    assert_part(fft.backward(), whole, fft.local_slice(False))
    assert fft.forward(2 * u, normalize=False) is fft.backward.input_array
    assert_part(fft.backward(normalize=True), 2 * whole, fft.local_slice(False))
    fft.forward(3, u_hat)
    assert_part(fft.backward(), np.full(whole.shape, 3.0), fft.local_slice(False))
    fft.destroy()
    fft.destroy()
    assert not any(fft.subcomm)


@pytest.mark.parametrize(
    ("shape", "dtype"), [((8, 6), float), slow((8, 6, 8), float), slow((7, 8, 7), float), slow((6, 9, 8), complex)]
)
def test_padding_folds_nyquist_modes(comm, backend, shape, dtype):
    fft = PFFT(comm, shape, dtype=dtype, padding=[1.5] * len(shape), backend=backend)
    fine, last = tuple(3 * n // 2 for n in shape), len(shape) - 1
    assert fft.global_shape() == fine
    whole = forward = noise(fine, dtype)
    spectrum = backward = noise(fft.global_shape(True), complex)
    doubles = dtype is float and spectrum.shape[-1] % 2 == 0
    for axis in reversed(range(len(shape))):
        is_real = dtype is float and axis == last
        forward = (np.fft.rfft if is_real else np.fft.fft)(forward, axis=axis, norm="forward")
        forward = along(truncation(shape[axis], fine[axis], is_real)[0], forward, axis)
        if is_real and doubles:
            forward[..., -1] = 2 * forward[..., -1].real
    for axis in range(len(shape)):
        is_real = dtype is float and axis == last
        if is_real and doubles:
            backward[..., -1] = backward[..., -1].real / 2
        backward = along(truncation(shape[axis], fine[axis], is_real)[1], backward, axis)
        backward = (np.fft.irfft if is_real else np.fft.ifft)(backward, fine[axis], axis, norm="forward")
    assert_part(fft.forward(whole[fft.local_slice(False)]), forward, fft.local_slice())
    assert_part(fft.backward(spectrum[fft.local_slice()]), backward, fft.local_slice(False))
    fft.destroy()


@pytest.mark.slow
def test_cosine_and_sine_planners(comm, backend):
    transforms = {(1,): (partial(fftw.idstn, type=3), partial(fftw.dstn, type=3)), (2,): (fftw.dctn, fftw.idctn)}
    whole, fft = noise((10, 7, 6), float), PFFT(comm, (10, 7, 6), transforms=transforms, backend=backend)
    spectrum = np.fft.rfft(scipy.fft.dst(scipy.fft.dct(whole, 2, axis=2), 2, axis=1), axis=0) / (10 * 14 * 12)
    assert_part(fft.forward(whole[fft.local_slice(False)]), spectrum, fft.local_slice())
    assert_part(fft.backward(), whole, fft.local_slice(False))
    fft.destroy()


@pytest.mark.slow
@pytest.mark.backends("cpu")
def test_the_programs_own_functions(comm):
    def there(x, s, axes):
        x *= 1 / allowed
        return scipy.fft.dctn(x, axes=axes)

    allowed, pair = 1, (there, lambda x, s, axes: scipy.fft.idctn(x, axes=axes))
    whole, fft = noise((7, 8), complex), PFFT(comm, (7, 8), dtype=complex, backend="numpy", transforms={(0,): pair})
    allowed = comm.rank
    with pytest.raises(DistFFTError, match="ZeroDivisionError"):
        fft.forward(whole[fft.local_slice(False)])
    allowed = 1
    spectrum = scipy.fft.dct(np.fft.fft(whole), axis=0) / whole.size
    assert_part(fft.forward(whole[fft.local_slice(False)]), spectrum, fft.local_slice())
    assert_part(fft.backward(), whole, fft.local_slice(False))
    fft.destroy()


@pytest.mark.slow
@pytest.mark.backends("gpu")
@pytest.mark.parametrize("padding", [False, 1.5])
def test_device_arrays(comm, backend, padding):
    fft, on_host = (PFFT(comm, (8, 8), dtype=complex, padding=padding, backend=name) for name in (backend, "fftw"))
    with (
        distfft.plan(fft.global_shape(), complex, space=fft.local_slice(False)) as space,
        distfft.plan(fft.global_shape(True), complex, space=fft.local_slice()) as spectrum,
    ):
        x, y = space.space.scatter(noise(fft.global_shape(), complex)), spectrum.space.empty()
        assert fft.forward(x, y) is y
        assert_part(y, on_host.forward(np.asarray(x)), ...)
    fft.destroy()
    on_host.destroy()


@pytest.mark.slow
@pytest.mark.backends("cuda")
@pytest.mark.parametrize("padding", [False, 1.5])
def test_cupy_arrays(comm, padding):
    cupy = pytest.importorskip("cupy")
    fft, on_host = (PFFT(comm, (8, 6), padding=padding, backend=name) for name in ("cupy", "fftw"))
    u, own = newDistArray(fft, False), noise(fft.global_shape(), float)[fft.local_slice(False)]
    u[...] = cupy.asarray(own)
    assert_part(fft.forward(u).get(), on_host.forward(own), ...)
    assert_part(fft.backward(None, u).get(), on_host.backward(), ...)


@pytest.mark.parametrize("dtype", [complex, slow(np.int64), slow(np.int32), slow(bool)])
@pytest.mark.backends("cpu")
def test_a_vector_field_is_realigned_and_sampled(comm, dtype):
    whole = (np.arange(2 * 7 * 9).reshape(2, 7, 9) % 5 - 2).astype(dtype)
    u = DistArray(whole.shape, dtype=dtype, rank=1)
    u[:] = whole[u.local_slice()]
    assert (type(u[0]), u[0].rank, u[0].global_shape, type(u[0, 1:])) == (DistArray, 0, (7, 9), np.ndarray)
    moved = u.redistribute(0)
    assert (moved.alignment, moved.commsizes, moved.redistribute(0) is moved) == (0, [1, 1, comm.size], True)
    np.testing.assert_array_equal(moved, whole[moved.local_slice()])
    back = moved.redistribute(out=DistArray(whole.shape, (0, 1), dtype=dtype, rank=1))
    np.testing.assert_array_equal(back, whole[back.local_slice()])
    for key in np.s_[1, :, 4], np.s_[:, -1, ::-2]:
        np.testing.assert_array_equal(moved.get(key), None if comm.rank else whole[key])


@pytest.mark.slow
@pytest.mark.backends("cpu")
def test_snapshots_in_hdf5(comm, tmp_path):
    h5py, file = pytest.importorskip("h5py"), comm.bcast(str(tmp_path / "run.h5"))
    whole = noise((2, 7, 9), complex)
    u, v = (DistArray(whole.shape, dtype=complex, alignment=axis, rank=1) for axis in (0, 1))
    u[:] = whole[u.local_slice()]
    u.write(file, "u", 3)
    v.read(file, "u", 3)
    np.testing.assert_array_equal(v, whole[v.local_slice()])
    with h5py.File(file) as stored:
        np.testing.assert_array_equal(stored["u/2D/3"], whole)
    with pytest.raises(DistFFTError, match="has the shape"):
        DistArray((7, 9)).write(file, "u", 4)
    with pytest.raises(DistFFTError, match="origin and a length"):
        u.write(file, "v", domain=[list(range(7)), list(range(9))])


@pytest.mark.slow
@pytest.mark.backends("cpu")
@pytest.mark.parametrize("kind", [HDF5File, NCFile])
def test_files_of_fields_and_their_slices(comm, tmp_path, kind):
    h5py = pytest.importorskip("h5py")
    if kind is NCFile:
        pytest.importorskip("netCDF4")
    path, whole = comm.bcast(tmp_path / "run.h5"), noise((3, 4, 5, 6), float)
    u, back = DistArray(whole.shape, rank=1), DistArray(whole.shape[1:], alignment=0)
    file = kind(path, domain=[(1, 2), (0, 5), (0, 3)], mode="w")
    for step in 0, 1, 1:
        u[:] = (step + 1) * whole[u.local_slice()]
        file.write(step, {"u": [u, (u, [3, slice(None), slice(None)])]}, as_scalar=True)
    back.read(kind(path, mode="r"), "u2", 1)
    np.testing.assert_array_equal(back, 2 * whole[2][back.local_slice()])
    with h5py.File(path) as stored:
        plane = stored["u1/2D/3_slice_slice/0"] if kind is HDF5File else stored["u1_3_slice_slice"][0]
        np.testing.assert_array_equal(plane, whole[1, 3])
    for cause, action in [
        ("an index or slice", lambda: u.write(file, global_slice=[4, slice(None), slice(None)])),
        ("needs a list", lambda: file.write(2, {"w": u})),
        ("only DistArrays", lambda: file.write(2, {"w": [whole]})),
        ("only DistArrays", lambda: file.read(whole, "u2")),
        ("only DistArrays", lambda: DistArray((4,)).write(path)),
        ("exists already", lambda: kind(path, mode="w", clobber=False)),
        ("does not exist", lambda: kind(path.with_stem("absent"), mode="r")),
    ]:
        with pytest.raises(DistFFTError, match=cause):
            action()
    if kind is HDF5File and comm.rank == 0:
        generate_xdmf(path)
        *_, last = ElementTree.parse(path.with_name("run_3_slice_slice.xdmf")).iter("Grid")
        assert [item.text for item in last.iter("DataItem")][1:4] == [
            "0.0 1.0 2.0 3.0 4.0",
            "2.5",
            "run.h5:/u0/2D/3_slice_slice/1",
        ]


@pytest.mark.slow
@pytest.mark.backends("cpu")
def test_transforms_of_one_process():
    x, kinds = noise((6, 9), float), [fftw.FFTW_REDFT01, fftw.FFTW_RODFT00]
    y = fftw.get_planned_FFT(x, np.empty_like(x), (0, 1), kinds)()
    assert_part(y, scipy.fft.dct(scipy.fft.dst(x, 1), 3, axis=0), ...)
    back = fftw.get_planned_FFT(y, np.empty_like(x), (0, 1), [fftw.inverse[kind] for kind in kinds])()
    assert_part(back * fftw.get_normalization(kinds, x.shape, (0, 1)), x, ...)
    assert_part(libfft.FFT(x.shape, -1, padding=9 / 5).forward(x), np.fft.rfft(x, norm="forward")[:, :3], ...)
    whole = libfft.FFT(x.shape, (1,), backend="numpy", transforms={(1,): (np.fft.fftn, np.fft.ifftn)})
    assert_part(whole.forward(x), np.fft.fft(x, norm="forward"), ...)
    assert_part(whole.backward(), x, ...)


@pytest.mark.backends("cpu")
def test_bad_input_is_refused_on_all_ranks(comm):
    for options, message in [
        ({"dtype": np.longdouble}, "precision"),
        ({"backend": "fftx"}, "backend must be"),
        ({"axes": (0, 2)}, "not an axis"),
        ({"padding": [1.5]}, "padding needs"),
        ({"grid": (comm.size + 1,)}, "do not make a grid"),
        ({"transforms": {(1,): (fftw.dctn, fftw.dctn)}}, "with its inverse"),
    ]:
        with pytest.raises(DistFFTError, match=message):
            PFFT(comm, (8, 8), **options)
    fft = PFFT(Subcomm(comm, [0, 1]), (8, 8))
    for arrays in [np.zeros((9, 9))], [None, np.zeros((9, 9), complex)]:
        with pytest.raises(DistFFTError, match="shape"):
            fft.forward(*arrays * (comm.rank == 0))
    with pytest.raises(DistFFTError, match="subcomm needs"):
        DistArray((8, 8), comm)
    with pytest.raises(LayoutError, match="cannot move"):
        fft.pencil[0].transfer(Pencil(fft.subcomm, (8, 9)), float)
    fft.destroy()


@pytest.mark.slow
@pytest.mark.backends("cpu")
def test_planners_on_one_process():
    x = noise((4, 7), float)
    forward = fftw.rfftn(fftw.aligned_like(x), None, (0, 1), 1, (fftw.FFTW_ESTIMATE,))
    assert_part(forward(x), np.fft.rfftn(x), ...)
    assert_part(fftw.irfftn(forward.output_array, x.shape, (0, 1))(normalize=True), x, ...)
    assert_part(fftw.idctn(x, type=2)(), scipy.fft.dct(x, 3), ...)


def test_the_back_end_scipy_keeps_all_modes_of_real_data(comm):
    whole, fft = noise((8, 6), float), PFFT(comm, (8, 6), backend="scipy")
    assert_part(fft.forward(whole[fft.local_slice(False)]), np.fft.fft2(whole, norm="forward"), fft.local_slice())
    assert_part(fft.backward(), whole, fft.local_slice(False))


def test_a_given_array_has_the_padded_shape():
    fft = PFFT(None, darray=DistArray((6, 6, 6), alignment=2), padding=[1.5] * 3)
    assert (fft.global_shape(False), fft.global_shape(True)) == ((6, 6, 6), (4, 4, 3))


def test_a_planned_transform_converts_what_it_copies():
    planned, out = fftw.fftn(fftw.aligned((8,), dtype="F")), np.zeros(8, "D")
    assert planned(np.arange(8.0), out, implicit=False)[0] == out[0] == planned.output_array[0] == 28


def test_a_file_that_was_opened_for_reading_is_not_written(comm, tmp_path):
    name, u = comm.bcast(tmp_path / "u.h5"), DistArray((6, 4), val=1)
    HDF5File(name, mode="w").write(0, {"u": [u]})
    with pytest.raises(DistFFTError, match='mode="r"'):
        HDF5File(name, mode="r").write(0, {"u": [u]})
