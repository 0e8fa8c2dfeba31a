"""CuPy, PyTorch and JAX, where they are installed."""

import weakref

import numpy as np
import pytest
from drawing import assert_close, draw_values
from holding import assert_holds, parts
from stand_in import ACTIVE

import distfft
from distfft import Callback, DistFFTError
from distfft.gpu.graphs import CALLS_BEFORE_GRAPH
from distfft.gpu.memory import LARGE_BYTES
from distfft.gpu.releases import finish_releases

pytestmark = [pytest.mark.mpi, pytest.mark.backends("gpu"), pytest.mark.skipif(ACTIVE, reason="needs a real GPU")]
WHOLE = draw_values(np.random.default_rng(5), (32, 24, 20), np.complex64)
SPECTRUM = np.fft.fftn(WHOLE.astype(complex))
SLOW_CYCLES = 10**8


class Cupy:
    def __init__(self, device):
        self.module = cupy = pytest.importorskip("cupy")
        cupy.cuda.Device(device).use()
        self.upload, self.download, self.from_dlpack = cupy.asarray, cupy.asnumpy, cupy.from_dlpack
        self.from_interface = cupy.asarray
        source = 'extern "C" __global__ void spin(long long n) { for (long long t = clock64(); clock64() - t < n;); }'
        self.stall = lambda: cupy.RawKernel(source, "spin")((1,), (1,), (np.int64(SLOW_CYCLES),))
        self.new_stream = lambda: cupy.cuda.Stream(non_blocking=True)
        self.address = lambda array: array.data.ptr


class Torch:
    def __init__(self, device):
        self.module = torch = pytest.importorskip("torch")
        torch.cuda.set_device(device)
        self.upload = self.from_interface = lambda array: torch.as_tensor(array, device="cuda")
        self.download, self.from_dlpack = lambda tensor: tensor.cpu().numpy(), torch.from_dlpack
        self.stall = lambda: torch.cuda._sleep(SLOW_CYCLES)
        self.new_stream = lambda: torch.cuda.stream(torch.cuda.Stream())
        self.address = torch.Tensor.data_ptr


@pytest.fixture
def fft():
    with distfft.plan(WHOLE.shape, np.complex64) as fft:
        yield fft


@pytest.fixture(params=[Cupy, Torch])
def library(request, fft):
    return request.param(fft.space.bricks[0].device)


def test_strided_views_in_and_out(fft, library):
    padded = np.pad(parts(fft.space, WHOLE), 2, constant_values=9)
    x, y, inside = (
        library.upload(padded),
        library.upload(padded.swapaxes(0, 2).copy()).swapaxes(0, 2),
        np.s_[2:-2, 2:-2, 2:-2],
    )
    out = y[inside]
    assert fft._backend.adopt(out).address == library.address(out)
    assert fft.forward(x[inside], out) is out
    assert_holds(fft.spectrum, library.download(out), SPECTRUM)
    out[...] = 9
    assert (library.download(y) == 9).all()
    np.testing.assert_array_equal(library.download(x), padded)


def test_results_are_handed_back_without_a_copy(fft, library):
    x = library.upload(parts(fft.space, WHOLE))
    assert type(fft.forward(x)) is type(x)
    assert_holds(fft.spectrum, library.download(fft.forward(x)), SPECTRUM)
    y = fft.forward(fft.space.scatter(WHOLE))
    views, address = [library.from_dlpack(y), library.from_interface(y)], y.address
    del y
    fft.forward(fft.space.scatter(0 * WHOLE))
    fft.close()
    for view in views:
        assert library.address(view) == address
        assert_holds(fft.spectrum, library.download(view), SPECTRUM)


@pytest.mark.parametrize("own_arrays", [False, True])
def test_a_slow_kernel_on_each_of_two_streams_in_turn(fft, library, own_arrays):
    source, given, out = library.upload(parts(fft.space, WHOLE)), fft.space.empty(), fft.spectrum.empty()
    x, y = library.from_dlpack(given), library.from_dlpack(out)
    fft.forward(source, y)
    library.download(y)
    for factor in 2, 3, 4:
        with library.new_stream():
            library.stall()
            x[...] = factor * source
            fft.forward(*((given, out) if own_arrays else (x, y)))
            assert_holds(fft.spectrum, library.download(y + 0), factor * SPECTRUM)


def test_graphs_keep_in_order_with_the_callers_streams(fft, library):
    source = library.upload(parts(fft.space, WHOLE))
    x, y = source * 1, fft.forward(source)
    step = fft.fuse(lambda u, factor: fft.forward(u) * factor, static=True)
    for _ in range(2 * CALLS_BEFORE_GRAPH):
        fft.forward(x, y)
        assert type(step(x, 1.0)) is type(fft.forward(x)) is type(x)
    library.download(y)
    for factor in 2.0, 3.0:
        with library.new_stream():
            library.stall()
            x[...] = factor * source
            results = fft.forward(x, y) + 0, step(x, factor) / factor, step(x, 1.0), fft.forward(x)
            for result in results:
                assert_holds(fft.spectrum, library.download(result), factor * SPECTRUM)


def test_a_recurring_call_tells_autograd_that_it_writes(fft):
    library = Torch(fft.space.bricks[0].device)
    x, torch = library.upload(parts(fft.space, WHOLE)), library.module
    y = fft.forward(x)
    for write in fft.forward, fft.fuse(fft.forward, static=True):
        for _ in range(2 * CALLS_BEFORE_GRAPH):
            saved = (torch.ones_like(y, requires_grad=True) * y).abs().sum()
            write(x, out=y)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                saved.backward()


def test_tables_are_read_in_place_and_never_stale(fft, library):
    table, x = library.upload(np.ones(20, np.float32)), fft.space.scatter(WHOLE)
    load = Callback(lambda value, at, data: value * data["w"][at.index[2]], {"w": table})
    for factor in 2, 4:
        library.stall()
        table *= 2
        assert_holds(fft.spectrum, fft.forward(x, load=load), factor * SPECTRUM)


def test_reversed_cupy_views(fft):
    cupy = Cupy(fft.space.bricks[0].device)
    x = cupy.upload(parts(fft.space, WHOLE)[:, ::-1].copy())[:, ::-1]
    assert_close(cupy.download(fft.forward(x)), SPECTRUM[fft.spectrum.slices], SPECTRUM)


def test_a_lazy_conjugate_is_refused_as_out(fft):
    x = Torch(fft.space.bricks[0].device).upload(parts(fft.space, WHOLE))
    with pytest.raises(DistFFTError, match="resolve_conj"):
        fft.forward(x, x.conj())


@pytest.mark.parametrize("way", ["out", "view", "plane", "assignment", "halo fill", "halo sum", "workspace", "input"])
def test_autograd_hears_of_each_write_to_a_tensor_that_it_saved(comm, fft, way):
    torch, x = Torch(fft.space.bricks[0].device).module, fft.space.scatter(WHOLE)
    with distfft.Halo(fft.space) as halo, distfft.plan(WHOLE.shape, np.complex64, workspace="caller") as borrower:
        shape = {"halo fill": halo.empty().shape, "halo sum": halo.empty().shape}.get(way, x.shape)
        shape = (borrower.workspace_bytes // 8 + 1,) if way == "workspace" else shape
        saved = torch.ones(shape, dtype=torch.float32 if way == "plane" else torch.complex64, device="cuda")
        loss = (torch.ones_like(saved, requires_grad=True) * saved).abs().sum()
        pack = {borrower.space.uids: x, borrower.spectrum.uids: borrower.spectrum.empty()}
        fft.forward(x, torch.empty(x.shape, dtype=torch.complex64, device="cuda"))  # so that "out" is replayed
        {
            "out": lambda: fft.forward(x, saved),
            "view": lambda: fft.forward(x, fft.spectrum.view(saved)),
            "plane": lambda: fft.forward(x, distfft.Planar(saved, saved.clone())),
            "assignment": lambda: fft.space.view(saved).__setitem__(..., 2),
            "halo fill": lambda: halo.fill(saved),
            "halo sum": lambda: halo.sum(saved),
            "workspace": lambda: borrower.execute(pack, workspace=saved),
            "input": lambda: fft.forward(saved),
        }[way]()
    if way == "input":
        loss.backward()
    else:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_tensors_under_autograd_and_in_inference_mode(fft):
    library = Torch(fft.space.bricks[0].device)
    with pytest.raises(DistFFTError, match="detach"):
        fft.space.gather(library.upload(parts(fft.space, WHOLE)).requires_grad_())
    with library.module.inference_mode():
        x = library.upload(parts(fft.space, WHOLE))
    assert_holds(fft.spectrum, library.download(fft.forward(x, x)), SPECTRUM)


@pytest.fixture
def jax(fft, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    module = pytest.importorskip("jax")
    with module.default_device(module.devices()[fft.space.bricks[0].device]):
        yield module


def test_a_jax_array_is_waited_for_and_never_written(fft, jax):
    def slowly(x, factor):
        delay = jax.lax.fori_loop(0, 30, lambda _, m: m @ m, jax.numpy.eye(2048) * factor / factor)
        return x * factor * delay[0, 0]

    source, compute = jax.numpy.asarray(parts(fft.space, WHOLE)), jax.jit(slowly)
    for factor in 2.0, 4.0, 8.0:
        assert_holds(fft.spectrum, fft.forward(compute(source, factor)), factor * SPECTRUM)
    with pytest.raises(DistFFTError, match="read-only"):
        fft.forward(source, source)


def test_bfloat16_from_pytorch_and_jax(fft, jax):
    whole, library = np.round(64 * WHOLE.real), Torch(fft.space.bricks[0].device)
    with distfft.plan(whole.shape, np.float32) as real:
        own = parts(real.space, whole)
        strided = library.upload(own.swapaxes(0, 2).copy()).bfloat16().swapaxes(0, 2)
        for y in real.forward(strided).cpu().numpy(), real.forward(jax.numpy.asarray(own, jax.numpy.bfloat16)):
            assert_holds(real.spectrum, y, np.fft.rfftn(whole.astype(float)))


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((256, 256, 256), "F"),
        ((200, 360, 300), "D"),
        ((300, 512, 510), "f"),
        ((8192, 4096), "F"),
        ((257, 251, 263), "d"),
        ((2**22,), "F"),
    ],
    ids=str,
)
@pytest.mark.parametrize("spectrum", [None, "any"])
def test_arrays_larger_than_the_cache(fft, shape, dtype, spectrum):
    cupy = Cupy(fft.space.bricks[0].device).module
    parts_of = cupy.random.default_rng(0).random((2, *shape)) - 0.5
    whole = (parts_of[0] + 1j * parts_of[1] if dtype.isupper() else parts_of[0]).astype(dtype)
    expected = (cupy.fft.fftn if dtype.isupper() else cupy.fft.rfftn)(whole.astype(np.promote_types(dtype, "d")))
    limit = (1e-15 if dtype in "dD" else 5e-7) * np.log2(whole.size)
    with distfft.plan(shape, dtype, spectrum=spectrum) as large:
        for _ in range(3):
            y = large.forward(whole[large.space.slices], store=lambda value, at, data: -value)
            x = large.inverse(y, load=lambda value, at, data: -value)
            for got, wanted, side in (y, -expected, large.spectrum), (x, whole, large.space):
                assert (
                    not got.size or abs(cupy.from_dlpack(got) - wanted[side.slices]).max() <= limit * abs(wanted).max()
                )


def test_closed_plans_give_their_memory_back(comm, fft):
    cupy = Cupy(fft.space.bricks[0].device).module
    plans = []
    # Each takes three times 1 GiB, so together they take more than the device has.
    for _ in range(cupy.cuda.Device().mem_info[1] // 2**30):
        with distfft.plan((1024, 512, 512), np.float32) as large:
            large.inverse(large.spectrum.empty())
        plans.append(large)
    assert cupy.zeros(2**30, np.uint8).sum() == 0


def test_more_elements_than_32_bits_can_count(comm, fft):
    cupy, shape = Cupy(fft.space.bricks[0].device).module, (2052, 2048, 1024)
    if comm.size > 1 or cupy.cuda.Device().mem_info[0] < 40 * 2**30:
        pytest.skip("needs one rank and 40 GiB")

    def wave(value, at, data):
        return np.exp(2j * np.pi * sum(index * (n - 1) % n / n for index, n in zip(at.index, shape, strict=True)))

    with distfft.plan(shape, np.complex64, norm="forward") as large:
        y = large.spectrum.empty()
        spectrum = cupy.from_dlpack(large.forward(y, y, load=wave))
        spectrum[-1, -1, -1] -= 1
        assert max(float(abs(part).max()) for part in cupy.array_split(spectrum, 36)) <= 5e-7 * 32


@pytest.mark.parametrize("kind", [Cupy, Torch])
def test_a_load_reads_the_ghost_cells_of_a_view_in_place(kind):
    library, source = kind(0), "__device__ Tdata above(Tdata* own, size_t at, void*, void*) { return (own + at)[-20]; }"
    with distfft.plan((22, 20), np.complex64, comm=distfft.NO_MPI) as fft:
        view = library.upload(WHOLE[0].copy())[1:-1]
        fft.forward(view, view, load=distfft.SourceCallback(source, "above"))
        assert_close(library.download(view), *[np.fft.fftn(WHOLE[0, :-2])] * 2)


def test_beside_the_callers_capture_of_a_graph():
    torch = pytest.importorskip("torch")
    x, graph = torch.ones(8, 8, dtype=torch.complex64, device="cuda"), torch.cuda.CUDAGraph()
    with distfft.plan((8, 8), np.complex64, comm=distfft.NO_MPI) as fft:
        y = fft.forward(x + 0)
        with distfft.plan((8, 8), np.complex64, comm=distfft.NO_MPI) as closed:
            dropped = closed.space.zeros()
        with torch.cuda.graph(graph):
            del dropped
            finish_releases()
            with pytest.raises(DistFFTError, match="cannot be captured"):
                fft.forward(x, y)
            x *= 2
    graph.replay()
    assert x[0, 0] == 2


def test_a_new_large_array_frees_other_plans_spares():
    with distfft.plan((8,), complex) as first, distfft.plan((8,), complex) as second:
        block = weakref.ref(first.buffer(LARGE_BYTES).storage.block)
        assert block()
        second.buffer(LARGE_BYTES)
        assert not block()
