"""Tables that a callback reads at each element's own position, which the CPU's kernels walk without checks."""

import numpy as np
import pytest
from drawing import DTYPES, assert_close, between_guards, draw, draw_axes, draw_shape, draw_values, spectral

import distfft
from distfft.cpu import jit

SHAPES = [(3, 4100), (9001,), (2, 1366), (70, 84), (40, 36, 50), (130, 256)]


def times_table(value, at, data):
    return value * data["table"][at.local] + 1


def draw_table(rng, shape, dtype):
    """In any order, with gaps, backwards or repeated, and right beside a page that cannot be read."""
    dtype = np.dtype(draw(rng, [dtype, dtype, "d", "f", "e", "?", "i2", "i8"]))
    order = rng.permutation(len(shape)) if rng.random() < 0.3 else np.arange(len(shape))
    steps = [draw(rng, [1, 1, 1, 1, -1, 2]) for _ in shape]
    extents = np.array([(extent - 1) * abs(step) + 1 for extent, step in zip(shape, steps, strict=True)])
    values = 4 * draw_values(rng, extents[order], np.result_type(dtype, "d"))
    memory = between_guards(values.astype(dtype), at_end=rng.random() < 0.5)
    table = memory.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]
    return np.broadcast_to(table[:1], shape) if rng.random() < 0.1 else table


@pytest.mark.parametrize("seed", range(40))
def test_tables_of_any_layout_and_type(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    processor = jit.processor().limited_to(draw(rng, [64, 64, 32, 16]))
    monkeypatch.setattr(jit, "processor", lambda: processor)
    shape, dtype = draw(rng, SHAPES) if seed % 3 == 0 else draw_shape(rng), draw(rng, DTYPES)
    axes, order = draw_axes(rng, len(shape)), draw(rng, "CCF")
    kinds = [draw(rng, ["fft"] * 6 + ["dct2", "dst4"]) for _ in axes]
    modes = [draw(rng, [shape[axis], shape[axis], (shape[axis] + 1) // 2]) for axis in axes]
    options = {"axes": axes, "kinds": kinds, "modes": modes, "threads": draw(rng, [1, 2])}
    with distfft.plan(shape, dtype, comm=distfft.NO_MPI, **options) as fft:
        sides = fft.space, fft.spectrum
        for inverse, transform in enumerate([fft.forward, fft.inverse]):
            source, target = sides[inverse], sides[not inverse]
            x = np.asarray(draw_values(rng, source.shape, source.dtype), order=order)
            before, after = (draw_table(rng, side.shape, side.dtype) for side in (source, target))
            load, store = (distfft.Callback(times_table, {"table": table}) for table in (before, after))
            loaded = (x * before + 1).astype(x.dtype)
            expected = spectral(loaded, shape, dtype, axes, "backward", kinds, modes, inverse)
            got = transform(x, np.empty(target.shape, target.dtype, order), load=load, store=store)
            assert_close(got, expected * after + 1, 2 * abs(expected) + 1)


@pytest.mark.parametrize("shape", [(12, 20), (300, 260)], ids=str)
def test_a_table_may_have_other_strides_at_each_call(shape):
    rng = np.random.default_rng(0)
    x, values = draw_values(rng, shape, complex), draw_values(rng, shape, complex)
    tables = [values, np.asfortranarray(values), values[::-1].copy()[::-1], np.repeat(values, 2, 1)[:, ::2]]
    with distfft.plan(shape, complex, comm=distfft.NO_MPI) as fft:
        fused, out = fft.fuse(lambda x, table: fft.forward(x) * table + 1, static=True), np.empty_like(x)
        for table in tables * 2:
            for _ in range(6):  # until each way of repeating a call has come
                expected = np.fft.fft2(x) * values + 1
                assert_close(fft.forward(x, out, store=distfft.Callback(times_table, {"table": table})), expected)
                assert_close(fused(x, table, out=out), expected)


def test_a_shifted_index_still_counts_from_the_end():
    def shifted(value, at, data):
        return value * data["table"][at.index[0] - data["shift"], at.index[1]]

    rng = np.random.default_rng(1)
    x, table = draw_values(rng, (24, 40), complex), draw_values(rng, (24, 40), complex)
    with distfft.plan(x.shape, complex, comm=distfft.NO_MPI) as fft:
        for shift in 0, 5, 0, 23:
            got = fft.forward(x, store=distfft.Callback(shifted, {"table": table, "shift": shift}))
            assert_close(got, np.fft.fft2(x) * np.roll(table, shift, 0))
