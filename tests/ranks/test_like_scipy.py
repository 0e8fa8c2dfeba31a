"""`distfft.fft` against SciPy, on slabs of any thickness and on one process."""

import numpy as np
import pytest
import scipy.fft
import scipy.signal
from drawing import assert_close, draw, draw_axes, draw_shape, draw_values, seeds

import distfft
from distfft.fft import cache

pytestmark = pytest.mark.mpi
FAMILIES = ["fft", "rfft", "hfft", "dct", "dst"]
DTYPES = ["float32", "float64", "complex64", "complex128", "float16", "int16"]


@pytest.fixture(autouse=True)
def _empty_cache(backend):
    yield
    distfft.fft.clear_cache()


@pytest.fixture
def placed(backend):
    """Puts an array where the back end computes."""

    def place(values):
        if backend == "cpu" or not values.size:
            return values if backend == "cpu" else place(np.zeros(np.maximum(values.shape, 1), values.dtype))[:0]
        with distfft.plan(values.shape, float, comm=distfft.NO_MPI) as fft:
            array = fft.space.empty(values.dtype)
        array[...] = values
        return array

    return place


def draw_array(rng, shape, dtype):
    return (50 * draw_values(rng, shape, np.result_type(dtype, 1.0))).astype(dtype)


def check(function, whole, expected, rng, comm, placed, size=None):
    """On this process alone, and on slabs. Errors count against `size` if the result may be smaller than its terms."""
    cuts = np.sort(rng.integers(len(whole) + 1, size=comm.size - 1))
    slab, balanced = np.split(whole, cuts)[comm.rank], np.array_split(expected, comm.size)[comm.rank]
    for given, wanted, options in (whole, expected, {}), (slab, balanced, {"comm": comm}):
        x = placed(given.copy())
        for _ in range(2):
            result = function(x, **options)
            assert (type(result), result.dtype) == (type(x), expected.dtype)
            assert_close(np.asarray(result), wanted, 2 * (expected if size is None else size))  # SciPy errs too
        np.testing.assert_array_equal(x, given)


@seeds(100, quick=2)
def test_random_transforms(seed, comm, placed):
    rng = np.random.default_rng([seed, comm.size])
    family, inverse, shape = FAMILIES[seed % 5], seed % 2, draw_shape(rng, 2000)
    name, axes = "i" * inverse + family, draw_axes(rng, len(shape))
    takes_real = name in ("rfft", "ihfft")
    whole = draw_array(rng, shape, draw(rng, [each for each in DTYPES if not (takes_real and "complex" in each)]))
    s = [max(2, shape[axis] + draw(rng, [0, 0, -1, 1, 4])) for axis in axes]
    options = {"norm": draw(rng, [None, "backward", "ortho", "forward"]), "workers": draw(rng, [None, -1])}
    if "fft" not in family:
        weighings = [None] if whole.dtype.kind == "c" else [None, True, False]  # SciPy ignores it on complex values
        options |= {"type": draw(rng, [1, 2, 3, 4]), "orthogonalize": draw(rng, weighings)}
    given = draw(rng, [True, min(shape[axis] for axis in axes) < 2])
    if rng.random() < 0.4:
        options |= {"n": s[0] if given else None, "axis": axes[0] - len(shape)}
    else:
        name, options = name + "n", options | {"s": s if given else None, "axes": axes}
    expected = getattr(scipy.fft, name)(whole, **options)
    check(lambda x, **more: getattr(distfft.fft, name)(x, **options, **more), whole, expected, rng, comm, placed)


@seeds(60, quick=1)
def test_random_convolutions(seed, comm, placed):
    rng = np.random.default_rng([seed, comm.size])
    ndim, mode = draw(rng, [1, 2, 2, 3]), ["full", "same", "valid"][seed % 3]
    axes = draw_axes(rng, ndim)
    larger = [draw(rng, [1, 5, 8, 13]) for _ in range(ndim)]
    smaller = [draw(rng, [1, n, *([n // 2 + 1] * 3 if axis in axes else [])]) for axis, n in enumerate(larger)]
    shapes = draw(rng, [(larger, smaller), (larger, smaller), (smaller, larger)])
    first, second = (draw_array(rng, shape, draw(rng, DTYPES[:4])) for shape in shapes)
    expected = scipy.signal.fftconvolve(first, second, mode, axes)
    doubles = (each.astype(np.result_type(each, np.float64)) for each in (first, second))
    expected = scipy.signal.fftconvolve(*doubles, mode, axes).astype(expected.dtype)
    terms = scipy.signal.fftconvolve(abs(first), abs(second), "full", axes)

    def convolve(x, **options):
        return distfft.fft.fftconvolve(x, draw(rng, [second, placed(second)]), mode, axes, **options)

    check(convolve, first, expected, rng, comm, placed, terms)


@seeds(12, quick=1)
def test_random_shifts(seed, comm, placed, backend):
    rng = np.random.default_rng([seed, comm.size])
    shape, name = draw_shape(rng, 500)[:3], ["fftshift", "ifftshift"][seed % 2]
    whole, axes = draw_array(rng, shape, draw(rng, DTYPES[:4])), draw(rng, [None, draw_axes(rng, len(shape))])
    expected = getattr(np.fft, name)(whole, axes)
    check(lambda x, **more: getattr(distfft.fft, name)(x, axes, **more), whole, expected, rng, comm, placed)


@pytest.mark.backends("cpu")
def test_integers_are_shifted_exactly(comm):
    whole = np.array([-1, 2**63 - 1, -(2**63), 0x7FF0000000000001, 1])
    result = distfft.fft.fftshift(np.array_split(whole, comm.size)[comm.rank], comm=comm)
    np.testing.assert_array_equal(result, np.array_split(np.fft.fftshift(whole), comm.size)[comm.rank], strict=True)


def test_an_empty_batch(comm, placed):
    result = distfft.fft.rfft(placed(np.zeros((0, 8), np.float32)), comm=comm)
    assert (result.shape, result.dtype) == ((0, 5), np.complex64)


def test_ranks_whose_caches_differ_plan_together(comm, placed):
    x = placed(np.ones(3))
    for rank in range(comm.size):
        if comm.rank == rank:
            distfft.fft.clear_cache()
        assert np.asarray(distfft.fft.fft(x, comm=comm))[0] == pytest.approx(3 * comm.size * (comm.rank == 0))


@pytest.mark.slow
def test_a_new_communicator_with_an_old_handle(comm, placed):
    for _ in range(3):
        duplicate = comm.Dup()
        assert distfft.fft.ifft(placed(np.ones(4)), comm=duplicate).shape == (4,)
        duplicate.Free()


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize(
    "mistake",
    [
        lambda x, comm: distfft.fft.ifft2(x, comm=comm),
        lambda x, comm: distfft.fft.fft2(x, norm="ortho", comm=comm),
        lambda x, comm: distfft.fft.fft2(x[:, 1:], comm=comm),
        lambda x, comm: distfft.fft.fft2([[1], [1, 2]], comm=comm),
        lambda x, comm: distfft.fft.fft2(x, axes=[{}], comm=comm),
        lambda x, comm: distfft.fft.fftshift(x, comm=comm),
    ],
    ids=["function", "norm", "shape", "ragged", "axes", "shift"],
)
def test_a_mistake_on_one_rank_reaches_all(mistake, comm, placed):
    x = placed(np.ones((2, 4)))
    for _ in range(2):
        with pytest.raises(distfft.DistFFTError):
            mistake(x, comm) if comm.rank == 0 else distfft.fft.fft2(x, comm=comm)
        assert distfft.fft.fft2(x, comm=comm).shape == (2, 4)


def test_the_same_mistake_on_all_ranks_is_scipys_error(comm, placed):
    with pytest.raises(ValueError, match="Invalid norm"):
        distfft.fft.fft(placed(np.ones(4)), norm="none", comm=comm)


def test_the_cache_is_bounded_and_keeps_the_latest(monkeypatch, placed):
    monkeypatch.setattr(cache, "MOST_CALLS", 3)
    for length in 2, 3, 4, 2, 5:
        distfft.fft.fft(placed(np.ones(length)))
    assert sorted(key[1] for key in cache._entries) == [(2,), (4,), (5,)]
    monkeypatch.setattr(cache, "MOST_BYTES", -1)
    distfft.fft.fft(placed(np.ones(6)))
    assert len(cache._entries) == 1


LINEAR_CALLS = {
    "padded": lambda module, x, **options: module.rfftn(x, (8, 4), **options),
    "padded inverse": lambda module, x, **options: module.irfftn(x, (8, 12), **options),
    "hermitian": lambda module, x, **options: module.ihfft2(x, **options),
    "cosine": lambda module, x, **options: module.idct(x, axis=0, orthogonalize=True, **options),
    "shift": lambda module, x, **options: module.fftshift(x, **options),
    "convolution": lambda module, x, **options: (scipy.signal if module is scipy.fft else module).fftconvolve(
        x, np.arange(6.0).reshape(3, 2), "same", **options
    ),
}


@pytest.mark.slow
@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize("on_slabs", [False, True])
@pytest.mark.parametrize("name", LINEAR_CALLS)
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_gradients_in_the_arrays_own_type(framework, name, on_slabs, comm, backend):
    module, call = pytest.importorskip(framework), LINEAR_CALLS[name]
    whole = draw_values(np.random.default_rng(0), (6, 5), float)
    matrix = np.array([call(scipy.fft, unit.reshape(6, 5)).ravel() for unit in np.eye(30)])
    expected = 2 * (matrix.conj() @ (whole.ravel() @ matrix)).real.reshape(6, 5)
    rows = np.array_split(np.arange(6), comm.size)[comm.rank] if on_slabs else np.arange(6)

    def loss(x):
        y = call(distfft.fft, x, comm=comm if on_slabs else None)
        return (y * y.conj()).real.sum()

    if framework == "torch":
        x = module.asarray(whole[rows], device=backend, requires_grad=True)
        gradient = module.autograd.grad(loss(x), x)[0].cpu()
    else:
        with module.enable_x64():
            gradient = module.jit(module.grad(loss))(module.numpy.asarray(whole[rows]))
    assert_close(np.asarray(gradient), expected[rows], 4 * expected)  # two transforms here, and two in the matrix
