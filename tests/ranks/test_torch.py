"""Tensors and their gradients, on the device of the back end."""

import gc
import weakref

import numpy as np
import pytest
from differentiable import CALLS, SHAPE, calls, like_scipy, slab, twisted
from drawing import draw_values

import distfft
from distfft import Callback, CallbackError, DistFFTError, Grid, files

pytestmark = [pytest.mark.slow, pytest.mark.backends("cpu", "cuda")]


@pytest.fixture
def torch(backend):
    module = pytest.importorskip("torch")
    with distfft.plan((1,), complex) as fft:
        device = "cpu" if backend == "cpu" else f"cuda:{fft.space.bricks[0].device}"
    with module.device(device):
        yield module


def noise(torch, side, seed=0):
    return torch.asarray(draw_values(np.random.default_rng(seed), side.shape, side.dtype))


def own(side, whole):
    return whole[side.slices].detach().clone().requires_grad_()


def loss(y, weights):
    return (abs(y + weights) ** 4).sum()


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("name", CALLS)
def test_values_and_two_derivatives_are_those_of_torch_fft(torch, name, dtype):
    source, target, ours, theirs = calls(distfft.plan(SHAPE, getattr(torch, dtype), spectrum="any"), torch)[name]
    whole, weights = noise(torch, source).requires_grad_(), noise(torch, target, 1)

    def derivatives(function, x, weights):
        y = function(x)
        (first,) = torch.autograd.grad(loss(y, weights), x, create_graph=True)
        return y, first, *torch.autograd.grad((abs(first) ** 2).sum(), x)

    found, expected = derivatives(ours, own(source, whole), weights[target.slices]), derivatives(theirs, whole, weights)
    for side, part, all_of_it in zip((target, source, source), found, expected, strict=True):
        torch.testing.assert_close(part, all_of_it[side.slices], rtol=0, atol=1e-12 * abs(all_of_it).max().item())


@pytest.mark.parametrize(
    "options",
    [{"kinds": ("dct1", "fft")}, {"kinds": ("dst3", "dct2"), "norm": "forward"}, {"s": (5, 8), "modes": (4, 5)}],
    ids=str,
)
@pytest.mark.parametrize("dtype", [float, complex])
def test_gradcheck(torch, dtype, options):
    from mpi4py import MPI

    fft = distfft.plan((3, 4), dtype, comm=MPI.COMM_SELF, **options)
    for side, function in [
        (fft.space, fft.forward),
        (fft.spectrum, fft.inverse),
        (fft.spectrum, fft.adjoint),
        (fft.space, lambda x: fft.filter(x, lambda value, at, data: value * (1 + at.freq[0]))),
    ]:
        x = noise(torch, side).requires_grad_()
        assert torch.autograd.gradcheck(function, x, check_forward_ad=True)
        assert torch.autograd.gradgradcheck(function, x)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_gradients_after_many_equal_calls(torch, dtype):
    fft = distfft.plan(SHAPE, getattr(torch, dtype), comm=distfft.NO_MPI)
    x, weights = noise(torch, fft.space).requires_grad_(), noise(torch, fft.spectrum, 1)
    transforms = fft.forward, torch.fft.fftn if x.is_complex() else torch.fft.rfftn
    for cotangent in [weights] * 12 + [weights.conj(), weights[:1].expand_as(weights)]:
        torch.testing.assert_close(*(torch.autograd.grad(each(x), x, cotangent) for each in transforms))
        torch.testing.assert_close(*(each(x.detach().conj()) for each in transforms))
        torch.testing.assert_close(*(each(x.detach()) for each in transforms))
    weights.requires_grad_()
    firsts = [torch.autograd.grad(each(x), x, weights, create_graph=True) for each in transforms]
    torch.testing.assert_close(*(torch.autograd.grad(each, weights, x.detach()) for each in firsts))
    with torch.autograd.forward_ad.dual_level():
        for primal in x, x.detach():
            dual = torch.autograd.forward_ad.make_dual(primal, 3 * x.detach())
            torch.testing.assert_close(*(torch.autograd.forward_ad.unpack_dual(each(dual)) for each in transforms))
    with torch.no_grad():
        assert not fft.forward(x).requires_grad


def test_results_are_tensors_whatever_the_input(torch):
    fft = distfft.plan(SHAPE, torch.complex64)
    whole = noise(torch, fft.space)
    x, expected = whole[fft.space.slices], torch.fft.fftn(whole.conj())[fft.spectrum.slices]
    torch.testing.assert_close(fft.forward(x.conj()), expected)
    torch.testing.assert_close(fft.forward([x.conj(), 2 * x.conj()]), torch.stack([expected, 2 * expected]))
    torch.testing.assert_close(fft.forward(x.conj().cpu()), expected.cpu())
    out = torch.empty_like(expected)
    saved = (torch.ones_like(out, requires_grad=True) * out).abs().sum()
    assert fft.forward(x.conj(), out) is out
    torch.testing.assert_close(out, expected)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.backward()
    real = x.real.bfloat16().requires_grad_()
    fft.inverse(fft.forward(real)).real.sum().backward()
    torch.testing.assert_close(real.grad, torch.ones_like(real))
    half = distfft.plan(SHAPE, torch.float16, norm="ortho")
    assert half.forward(x.real.half()).dtype == torch.complex32
    torch.testing.assert_close(half.inverse(half.forward(x.real.half())), x.real.half(), rtol=0, atol=2e-3)


def test_bricks_and_redistribution(torch, comm):
    rows = np.array_split(np.arange(12), 2 * comm.size)[comm.rank :: comm.size]
    fft = distfft.plan((12, 6), float, space=[np.s_[each[0] : each[-1] + 1] for each in rows], spectrum="any")
    whole = noise(torch, fft.space)
    bricks = [whole[part].clone().requires_grad_() for part in fft.space.slices]
    (distfft.redistribute(bricks, fft.space, Grid(1, -1)) ** 3).sum().backward()
    for brick in bricks:
        torch.testing.assert_close(brick.grad, 3 * brick.detach() ** 2)
    flips = [Callback(lambda value, at, data: value * (1 + at.local[0]), {}), None]
    gradients = torch.autograd.grad(fft.inverse(fft.forward(bricks, load=flips))[1].sum(), bricks)
    torch.testing.assert_close(gradients[0], torch.zeros_like(bricks[0]))
    torch.testing.assert_close(gradients[1], torch.ones_like(bricks[1]).cumsum(0))


def test_func_and_compile(torch):
    fft = distfft.plan(SHAPE, float)
    x = noise(torch, fft.space)[fft.space.slices]

    def energy(x):
        return (fft.filter(torch.sin(x), twisted) ** 2).sum() + abs(fft.forward(x)).sum()

    def gradient(function, x):
        return torch.autograd.grad(function(x := x.clone().requires_grad_()), x)[0]

    batch = torch.stack([x, 2 * x], dim=1)
    expected = torch.stack([gradient(energy, each) for each in batch.unbind(1)])
    torch.testing.assert_close(torch.func.vmap(torch.func.grad(energy), in_dims=1)(batch), expected)
    torch.testing.assert_close(gradient(torch.compile(energy, backend="aot_eager"), x), expected[0])
    torch.testing.assert_close(torch.func.jvp(fft.forward, (x,), (3 * x,))[1], fft.forward(3 * x))


def test_func_and_compile_round_functions_like_scipys(torch):
    image, kernels = torch.rand(6, 5, dtype=float), torch.rand(4, 3, 3, dtype=float)
    fft, convolve = distfft.fft.fft, distfft.fft.fftconvolve
    for function in torch.func.vmap(fft), torch.compile(lambda x: fft(x + 0), backend="aot_eager"):
        torch.testing.assert_close(function(image), torch.fft.fft(image))
    gradients = torch.func.vmap(torch.func.grad(lambda kernel: convolve(image, kernel).sum()))(kernels)
    torch.testing.assert_close(gradients, image.sum().expand(4, 3, 3))
    torch.testing.assert_close(convolve(image, np.arange(2.0)[None, ::-1])[:, :-1], image)


def test_a_kernel_of_jaxs_beside_a_tensor(torch):
    kernel = pytest.importorskip("jax.numpy").ones((1, 2), "complex64")
    result = distfft.fft.fftconvolve(torch.ones(1, 2), kernel)
    torch.testing.assert_close(result, torch.asarray([[1, 2, 1 + 0j]]))


def test_a_second_derivative_that_is_zero(torch):
    x = torch.rand(8, dtype=float, requires_grad=True)
    (first,) = torch.autograd.grad(distfft.fft.dct(x).abs().sum() + (x**2).sum(), x, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], torch.full_like(x, 2))


@pytest.mark.filterwarnings("ignore")
def test_tracers_that_would_record_no_values_are_refused(torch):
    fft, x = distfft.plan((6, 5), float, comm=distfft.NO_MPI), torch.rand(6, 5, dtype=float)
    make_fx, fused = pytest.importorskip("torch.fx.experimental.proxy_tensor").make_fx, fft.fuse(lambda x: 2 * x)
    for function in lambda x: fft.forward(x), lambda x: distfft.fft.rfft2(x), lambda x: fused(x):
        for _ in range(6):
            function(x)
        for trace in torch.jit.trace, lambda f, x: make_fx(f)(x), lambda f, x: make_fx(f, pre_dispatch=True)(x):
            with pytest.raises(DistFFTError, match="cannot record"):
                trace(function, x)
    with pytest.raises(DistFFTError, match="jacrev"):
        torch.autograd.functional.jacobian(lambda x: fft.forward(x).real, x, vectorize=True)


def test_a_tangent_is_never_dropped(torch):
    fft, forward = distfft.plan((4,), float, comm=distfft.NO_MPI), torch.autograd.forward_ad
    with forward.dual_level():
        dual = forward.make_dual(torch.ones(4, dtype=float), torch.ones(4, dtype=float))
        for call in (
            lambda: fft.filter(np.ones(4), lambda value, at, data: value * dual[0]),
            lambda: distfft.fft.fftconvolve(np.ones(4), dual),
            lambda: distfft.fft.fft([[np.ones(4), dual]]),
        ):
            with pytest.raises(DistFFTError, match="tangent"):
                call()


def test_the_gradient_uses_a_callbacks_values_at_the_time_of_the_call(torch):
    fft, table, factor = distfft.plan(SHAPE, float), np.full(SHAPE[0], 2.0), 3
    x = own(fft.space, noise(torch, fft.space))
    y = fft.filter(x, Callback(lambda value, at, data: factor * value * data["t"][at.index[0]], {"t": table}))
    table[:], factor = 5, 7
    y.sum().backward()
    torch.testing.assert_close(x.grad, torch.full_like(x, 6))


def test_what_would_cut_a_gradient_is_refused_on_all_ranks(torch, comm):
    fft = distfft.plan(SHAPE, complex)
    x = own(fft.space, noise(torch, fft.space))
    for function in lambda v: v * v, lambda v: v + 1, abs, lambda v: 1 / v, lambda v: np.where(v.real > 0, v, 0):
        with pytest.raises(CallbackError, match="linear in value"):
            fft.forward(x, load=None if comm.rank else lambda value, at, data, function=function: function(value))
    with pytest.raises(DistFFTError, match="into out"):
        fft.forward(x, None if comm.rank else torch.empty_like(x))
    with pytest.raises(DistFFTError, match="out takes part"):
        fft.forward(x.detach(), x)
    with pytest.raises(DistFFTError, match="grad"):
        fft.filter(
            x,
            Callback(lambda value, at, data: value * data["t"][at.index[0]], {"t": torch.ones(6, requires_grad=True)}),
        )
    with pytest.raises(DistFFTError, match="grad"):
        fft.space.gather(x)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(DistFFTError, match="tangent"):
        fft.space.gather(torch.autograd.forward_ad.make_dual(x.detach(), x.detach()))
    if comm.size > 1:
        with pytest.raises(DistFFTError, match="with a gradient"):
            fft.forward(x.detach() if comm.rank else x)
    with torch.no_grad():
        assert not fft.forward(x, load=lambda value, at, data: value * value).requires_grad


def test_a_graph_keeps_its_plan_and_no_longer(torch):
    fft = distfft.plan(SHAPE, float)
    y, alive = fft.forward(own(fft.space, noise(torch, fft.space))), weakref.ref(fft)
    del fft
    abs(y).sum().backward()
    del y
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("is_spread", [True, False])
def test_functions_like_scipys(torch, comm, is_spread):
    comm, whole = comm if is_spread else None, torch.asarray(draw_values(np.random.default_rng(0), SHAPE, float))
    for ours, theirs in like_scipy(torch, comm):
        x, all_x = slab(whole, comm).clone().requires_grad_(), whole.clone().requires_grad_()
        y, all_y = ours(x), theirs(all_x)
        distfft.fft.clear_cache()
        (loss(y, 1) + loss(all_y, 1)).backward()
        torch.testing.assert_close((y, x.grad), (slab(all_y, comm), slab(all_x.grad, comm)))


def test_a_faulty_store_is_named_as_one(torch):
    with distfft.plan(SHAPE, complex) as fft, pytest.raises(DistFFTError, match="store"):
        fft.forward(own(fft.space, noise(torch, fft.space)), store=[None] * 9)


def test_a_list_of_bricks_may_have_a_reversed_array_of_another_library(torch, backend):
    other = pytest.importorskip("cupy") if backend == "cuda" else np
    with distfft.plan((8, 8), "f4", space=[np.s_[:4], np.s_[4:]], spectrum="any", comm=distfft.NO_MPI) as fft:
        assert fft.forward([torch.ones(4, 8), other.ones((4, 8), "f4")[::-1]])[0, 0] == 64


def test_tensors_as_edges_tables_and_contents_of_files(torch, tmp_path):
    with distfft.plan((8, 8), "f4", comm=distfft.NO_MPI) as fft, torch.no_grad():
        table = Callback(
            lambda value, at, data: value * data["w"][at.index], {"w": torch.nn.Parameter(torch.ones(8, 8))}
        )
        y = fft.forward(torch.ones(8, 8), load=table)
        assert fft.spectrum.shell_sum(y.real, torch.asarray([0, 0.5])).tolist() == [64]
        files.write(fft.spectrum, y, tmp_path / "y.npy")
        assert np.load(tmp_path / "y.npy").tolist() == y.tolist()
