"""JAX's arrays and transformations, on the device of the back end."""

import numpy as np
import pytest
from differentiable import CALLS, SHAPE, calls, like_scipy, slab
from drawing import draw_values

import distfft
from distfft import CallbackError, DistFFTError, Grid

pytestmark = [pytest.mark.slow, pytest.mark.backends("cpu", "cuda")]


@pytest.fixture
def jax(backend, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    module = pytest.importorskip("jax")
    with distfft.plan((1,), complex) as fft:
        device = module.devices("cpu" if backend == "cpu" else "gpu")[fft.space.bricks[0].device]
    with module.default_device(device), module.enable_x64(True):
        yield module


def noise(jax, side, seed=0):
    return jax.numpy.asarray(draw_values(np.random.default_rng(seed), side.shape, side.dtype))


def assert_part(part, whole, side):
    assert (type(part), part.dtype, part.devices()) == (type(whole), whole.dtype, whole.devices())
    np.testing.assert_allclose(part, whole[..., *side.slices], rtol=0, atol=1e-12 * float(abs(whole).max()))


@pytest.mark.parametrize(("dtype", "compiled"), [("float64", True), ("complex128", True), ("float64", False)])
@pytest.mark.parametrize("name", CALLS)
def test_values_and_derivatives_are_those_of_jax_fft(jax, name, dtype, compiled):
    source, target, ours, theirs = calls(distfft.plan(SHAPE, getattr(jax.numpy, dtype)), jax.numpy)[name]
    whole, weights = noise(jax, source), noise(jax, target, 1)

    def derivatives(function, x, weights):
        first = jax.grad(lambda x: (abs(function(x) + weights) ** 4).sum())
        return function(x), *jax.jvp(first, (x,), (x * x,))

    run = jax.jit(derivatives, static_argnums=0) if compiled else derivatives
    found, expected = run(ours, whole[source.slices], weights[target.slices]), run(theirs, whole, weights)
    for side, part, all_of_it in zip((target, source, source), found, expected, strict=True):
        assert_part(part, all_of_it, side)


def test_scan_vmap_and_fields(jax):
    jnp, fft = jax.numpy, distfft.plan(SHAPE, float, s=(8, 6), spectrum="any")
    whole = jnp.stack([noise(jax, fft.space, seed) for seed in range(3)])

    def gradient(forward, inverse):
        def loss(x):
            return (jax.lax.scan(lambda u, _: (jnp.sin(inverse(forward(u) ** 2) / 9), None), x, length=3)[0] ** 2).sum()

        return jax.grad(loss)

    theirs = gradient(lambda u: jnp.fft.rfft2(u, (8, 6)), lambda y: jnp.fft.irfft2(y, (8, 6))[..., :6, :4])(whole)
    ours, x = gradient(fft.forward, fft.inverse), whole[:, *fft.space.slices]
    assert_part(jax.jit(jax.vmap(ours, in_axes=1))(x.swapaxes(0, 1)), theirs, fft.space)
    assert_part(jax.jit(ours)(x), theirs, fft.space)


def test_independent_and_unused_calls_keep_their_order(jax, comm):
    """Each rank makes another input the slowest to come, and uses another result."""
    jnp, fft = jax.numpy, distfft.plan(SHAPE, complex)
    whole = noise(jax, fft.space)

    @jax.jit
    def four(x):
        one = jax.lax.fori_loop(0, 20, lambda _, m: m @ m, jnp.eye(200) + 0 * x.real.sum())[0, 0]
        results = [fft.forward(x * (number + 1) * (one if number == comm.rank % 4 else 1)) for number in range(4)]
        return results[comm.rank % 4]

    for _ in range(10):
        y = four(whole[fft.space.slices])
        fft.forward(np.asarray(whole)[fft.space.slices])
    assert_part(y, (comm.rank % 4 + 1) * jnp.fft.fftn(whole), fft.spectrum)


def test_redistribution_with_an_empty_brick(jax, comm):
    side = distfft.plan((6, 6), float, space=np.s_[: 0 if comm.rank else 6]).space
    whole = noise(jax, side)
    gradient = jax.grad(lambda x: (distfft.redistribute(x, side, Grid(1, -1)) ** 3).sum())
    assert_part(jax.jit(gradient)(whole[side.slices]), 3 * whole**2, side)


def test_what_cannot_be_done_is_refused_while_tracing(jax):
    fft = distfft.plan(SHAPE, float)
    x = noise(jax, fft.space)[fft.space.slices]

    def squared(x):
        return fft.inverse(fft.forward(x, load=lambda value, at, data: value * value))

    np.testing.assert_allclose(jax.jit(squared)(x), x * x, atol=1e-14)
    for function, error, message in [
        (jax.grad(lambda x: squared(x).sum()), CallbackError, "linear in value"),
        (lambda x: fft.forward(x[:, 1:]), DistFFTError, "shape"),
        (lambda x: fft.forward(1j * x), DistFFTError, "convert safely"),
        (lambda x: fft.forward(x, fft.spectrum.empty()), DistFFTError, "into out"),
        (lambda x: fft.forward(x, scale=x.sum()), DistFFTError, "scale"),
        (lambda x: fft.filter(x, lambda value, at, data: value * x.sum()), CallbackError, "[Tt]race"),
    ]:
        with pytest.raises(error, match=message):
            jax.jit(function)(x)
    with jax.enable_x64(False), pytest.raises(DistFFTError, match="jax_enable_x64"):
        fft.forward(jax.numpy.ones(x.shape))


@pytest.mark.parametrize("is_spread", [True, False])
def test_functions_like_scipys(jax, comm, is_spread):
    comm, whole = comm if is_spread else None, jax.numpy.asarray(draw_values(np.random.default_rng(0), SHAPE, float))

    def gradient(function):
        return jax.jit(jax.grad(lambda x: (abs(function(x) + 1) ** 4).sum()))

    for ours, theirs in like_scipy(jax.numpy, comm):
        expected = gradient(theirs)(whole)
        np.testing.assert_allclose(
            gradient(ours)(slab(whole, comm)), slab(expected, comm), atol=1e-12 * abs(expected).max()
        )


def test_integers_take_jaxs_own_precision(jax):
    with jax.enable_x64(False):
        result = distfft.fft.fftconvolve(jax.numpy.arange(3), [1, 2, 1])
    assert result.dtype == np.float32
    np.testing.assert_allclose(result, [0, 1, 4, 5, 2], atol=1e-5)
