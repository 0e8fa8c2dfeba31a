"""The GPU kernels of fused functions, on the lengths and sizes that choose their different paths."""

import re
from functools import partial

import numpy as np
import pytest
from drawing import DTYPES, draw, draw_values, seeds, spectral

import distfft
from distfft.api import planning
from distfft.gpu.kernels import maps
from distfft.runtime.specification import Choices

pytestmark = [pytest.mark.mpi, pytest.mark.backends("gpu")]
LENGTHS = [2, 3, 6, 10, 14, 15, 16, 22, 26, 32, 45, 48, 64, 96, 100, 128, 135, 192, 256, 360, 512]


def products(forward, inverse, total, u_hat, weights):
    """Fields arrive and depart at each side, beside loads, stores and reductions."""
    u = inverse(u_hat)
    v_hat = forward(np.stack([u[0] * u[-1] + weights, np.sum(u * u, axis=0)]))
    return inverse(v_hat[0] - u_hat[0] * v_hat[1]), v_hat[1], u[0] * weights, total(u[0].real ** 2)


def passes_in(text):
    return int(re.search(r"as (\d+) pass", text)[1])


@seeds(48, 2)
def test_random_lengths(comm, monkeypatch, seed):
    rng = np.random.default_rng([seed, comm.size])
    monkeypatch.setattr(maps, "MOST_REDUCING_BLOCKS", draw(rng, [3, 4096]))
    shape = (2**14,)
    while np.prod(shape) > 12_000:
        shape = tuple(draw(rng, LENGTHS) for _ in range(rng.integers(2, 4)))
    dtype, axes = draw(rng, DTYPES), tuple(rng.permutation(len(shape)).tolist())
    lengths = [draw(rng, [shape[axis]] * 3 + [2 * shape[axis]]) for axis in axes]
    modes = [draw(rng, [length, 2 * ((length - 1) // 3) + 1, int(rng.integers(length)) + 1]) for length in lengths]
    options = {"axes": axes, "norm": "ortho", "kinds": ["fft"] * len(axes), "modes": modes, "s": lengths}
    whole = partial(spectral, shape=shape, dtype=dtype, **options)
    how = {"engine": "generated", "spectrum": draw(rng, ["any", None]), "transport": draw(rng, [None, "mpi"])}
    monkeypatch.setattr(planning, "Choices", partial(Choices, chunks=draw(rng, [1, 3])))
    wire = draw(rng, [None, None, "single"]) if comm.size > 1 and np.finfo(dtype).bits == 64 else None
    with distfft.plan(shape, dtype, wire=wire, **options, **how) as fft:
        u_hat = draw_values(rng, (rng.integers(1, 4), *fft.spectrum.shape), fft.spectrum.dtype)
        weights = draw_values(rng, shape, dtype)
        expected = products(
            lambda fields: np.array([whole(each) for each in fields]),
            lambda u: whole(u, inverse=True) if u.ndim == len(shape) else np.array([whole(x, inverse=True) for x in u]),
            np.sum,
            u_hat,
            weights,
        )
        fused = fft.fuse(partial(products, fft.forward, fft.inverse, fft.space.sum))
        own = u_hat[:, *fft.spectrum.slices], weights[fft.space.slices]
        for got, wanted, side in zip(fused(*own), expected, (fft.space, fft.spectrum, fft.space, None), strict=True):
            limit = 100 * np.finfo("f" if wire else dtype).eps * abs(wanted).max()
            np.testing.assert_allclose(got, wanted[side.slices] if side else wanted, rtol=0, atol=limit)
        if comm.size == 1:
            assert passes_in(fused.explain(*own)) == 3 * len(shape) - 2


@pytest.mark.parametrize(("dtype", "length"), [("d", 36), ("f", 64), ("f", 66), ("D", 21)])
def test_the_padding_of_odd_rows_reaches_no_result(dtype, length):
    def step(forward, inverse, total, u):
        u_hat = forward(np.stack([u, u * u])) + 1
        return inverse(u_hat[0] * u_hat[1]), total(abs(u_hat[0]) ** 2)

    shape, there, back = (
        (8, 6, length),
        *((np.fft.rfftn, np.fft.irfftn) if dtype in "fd" else (np.fft.fftn, np.fft.ifftn)),
    )
    u = draw_values(np.random.default_rng(0), shape, np.dtype(dtype))
    field, greatest = step(partial(there, axes=(1, 2, 3)), back, np.max, u.astype(np.promote_types(dtype, float)))
    with distfft.plan(shape, dtype, engine="generated", spectrum="any") as fft:
        fused = fft.fuse(partial(step, fft.forward, fft.inverse, fft.spectrum.max))
        fused(np.full_like(u, np.nan)[fft.space.slices])
        got, tolerance = fused(u[fft.space.slices]), 100 * np.finfo(dtype).eps
        np.testing.assert_allclose(got[0], field[fft.space.slices], rtol=0, atol=tolerance * abs(field).max())
        np.testing.assert_allclose(got[1], greatest, rtol=tolerance)


@pytest.mark.parametrize("dtype", "Fd")
def test_only_a_side_where_transforms_turn_round_gets_a_pass_of_its_own(comm, dtype):
    u = draw_values(np.random.default_rng(0), (8, 6, 10), np.dtype(dtype))
    u_hat = np.fft.fftn(u * u)[..., : 6 if dtype == "d" else 10]
    with distfft.plan(u.shape, dtype, engine="generated", spectrum="any") as fft:
        space, spectrum = u[fft.space.slices], u_hat[fft.spectrum.slices]
        for function, given, expected, passes in [
            (lambda x: fft.forward(x * x) + 1, space, spectrum + 1, 1),
            (lambda x: fft.inverse(2 * fft.forward(x * x)) - x, space, 2 * space**2 - space, 3),
            (lambda y: fft.forward(fft.inverse(y) / 2) - y, spectrum, -spectrum / 2, 3),
        ]:
            fused = fft.fuse(function)
            np.testing.assert_allclose(fused(given), expected, rtol=0, atol=20 * np.finfo(dtype).eps * abs(u_hat).max())
            assert comm.size > 1 or passes_in(fused.explain(given)) == passes


@pytest.mark.slow
@pytest.mark.parametrize("fields", [3, 20, 130])
def test_what_one_kernel_cannot_hold_is_split(comm, fields):
    """Twenty fields exceed shared memory, and 130 a kernel's arguments, as the constants of three do."""

    def squares(forward, inverse, u_hat):
        u = inverse(u_hat)
        for number in range(600 // fields):
            u = u + u[::-1] * (1 / (100 + number))
        return forward(u * u[0])

    shape, rng = (2, 768), np.random.default_rng(0)
    u_hat = draw_values(rng, (fields, *shape), complex)
    with distfft.plan(shape, complex, engine="generated", spectrum="any") as fft:
        fused, own = fft.fuse(partial(squares, fft.forward, fft.inverse)), u_hat[:, *fft.spectrum.slices]
        expected = squares(np.fft.fft2, np.fft.ifft2, u_hat)
        np.testing.assert_allclose(fused(own), expected[:, *fft.spectrum.slices], rtol=0, atol=1e-14)
        if comm.size == 1:
            assert (passes_in(fused.explain(own)) == 3) == (fields == 3)
