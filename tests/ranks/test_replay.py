"""Calls like earlier ones take shorter ways, and on a GPU become graphs. None of that may show in a result."""

import weakref

import numpy as np
import pytest
from drawing import draw_values
from stand_in import live_allocations

import distfft
from distfft.gpu.graphs import CALLS_BEFORE_GRAPH
from distfft.runtime.memory import laid_over, span_of

pytestmark = pytest.mark.mpi
SHAPE = 6, 8
OFTEN = range(CALLS_BEFORE_GRAPH + 4)


@pytest.fixture
def fft():
    with distfft.plan(SHAPE, complex) as plan:
        yield plan


def draw(seed):
    return draw_values(np.random.default_rng(seed), SHAPE, complex)


def check(fft, result, whole):
    np.testing.assert_allclose(np.asarray(result), whole[fft.spectrum.slices], atol=1e-12)


def test_new_contents_addresses_and_scales_after_many_equal_calls(fft):
    x, y = fft.space.empty(), fft.spectrum.empty()
    for seed in OFTEN:
        x[...] = draw(seed)[fft.space.slices]
        check(fft, fft.forward(x, y), np.fft.fftn(draw(seed)))
    other, whole = fft.space.scatter(draw(99)), np.fft.fftn(draw(99))
    check(fft, fft.forward(other, y), whole)
    check(fft, fft.forward(other, y, scale=-2.0), -2 * whole)
    check(fft, fft.forward(other), whole)
    for scale in OFTEN:
        check(fft, fft.forward(other, y, scale=scale + 2), (scale + 2) * whole)
    check(fft, fft.forward(other, other), whole)


def test_timings_follow_repeated_calls(fft):
    x, y = fft.space.scatter(draw(0)), fft.spectrum.empty()
    for _ in range(2 * len(OFTEN)):
        check(fft, fft.forward(x, y), np.fft.fftn(draw(0)))
        assert 0 < sum(fft.timings.values()) < 60


def test_new_numbers_tables_and_operations_after_many_equal_calls(fft):
    x, y = fft.space.scatter(draw(0)), fft.spectrum.empty()
    table, own = np.arange(8.0), fft.space.scatter(draw(1))
    data = {"factor": 2.0, "table": table, "own": own}

    def load(value, at, data):
        term = data["factor"] * data["table"][at.index[1]] * data["own"][at.local]
        return value - term if data.get("less") else value + term

    def run(expected):
        check(fft, fft.forward(x, y, load=distfft.Callback(load, data)), np.fft.fftn(expected))

    for _ in OFTEN:
        run(draw(0) + 2 * table * draw(1))
    data["factor"] = 3.0
    run(draw(0) + 3 * table * draw(1))
    data["factor"], table[3] = 2.0, -1
    run(draw(0) + 2 * table * draw(1))
    own[...] = draw(2)[fft.space.slices]
    run(draw(0) + 2 * table * draw(2))
    data["own"], data["less"] = fft.space.scatter(draw(3)), True
    run(draw(0) - 2 * table * draw(3))
    data["table"] = table[:7]
    with pytest.raises(distfft.CallbackError, match="out of range"):
        run(draw(0))


def test_callbacks_without_tables_after_many_equal_calls(fft):
    x, y, data, power = fft.space.scatter(draw(0)), fft.spectrum.empty(), {"offset": 0.0}, 3

    def load(value, at, _):
        if power is None and fft.comm.rank == 0:
            raise ValueError("no power")
        return value ** (power or 0)

    store = distfft.Callback(lambda value, at, data: value + np.copysign(2, data["offset"]) * at.index[1], data)
    for power, data["offset"], scale in (3, 0.0, 1), (4, 0.0, 1), (0, 0.0, 1), (1, -0.0, 1), (1, -0.0, 2), (3, 0.0, 1):
        for _ in OFTEN:
            fft.forward(x, y, scale=scale, load=load, store=store)
            check(fft, y, scale * np.fft.fftn(draw(0) ** power) + np.copysign(2, data["offset"]) * np.arange(8))
            assert fft.callbacks_by == "distfft"
            check(fft, fft.forward(x, y), np.fft.fftn(draw(0)))
            assert fft.callbacks_by is None
    power = None
    with pytest.raises(distfft.CallbackError, match="no power"):
        fft.forward(x, y, load=load, store=store)
    check(fft, y, np.fft.fftn(draw(0)))


@pytest.mark.parametrize("has_table", [False, True])
@pytest.mark.parametrize("has_out", [False, True])
def test_filters_after_many_equal_ones(fft, has_table, has_out):
    x, y, data = fft.space.scatter(draw(0)), fft.space.empty(), {}
    callback = distfft.Callback(
        lambda value, at, data: value * (data["w"][at.index[1]] if has_table else data["w"]), data
    )
    for weights in np.arange(8.0), np.arange(16.0)[::-2], np.arange(8, dtype=np.float32), np.ones(8):
        for _ in OFTEN:
            data["w"] = weights.copy() if has_table else weights[3]
            result = fft.filter(x, callback, y if has_out else None)
            expected = np.fft.ifftn(np.fft.fftn(draw(0)) * data["w"])
            np.testing.assert_allclose(np.asarray(result), expected[fft.space.slices], atol=1e-12)


def test_a_scale_beside_callbacks_after_many_other_scales(fft):
    x, y = fft.space.scatter(draw(0)), fft.spectrum.empty()
    for callback in {"load": lambda value, at, data: -value}, {"store": lambda value, at, data: -value}:
        for scale in *[2.0] * len(OFTEN), 3.0, 0.0, 1.0, 2.0:
            check(fft, fft.forward(x, y, scale=scale, **callback), -scale * np.fft.fftn(draw(0)))
        with pytest.raises(distfft.DistFFTError, match="finite"):
            fft.forward(x, y, scale=np.inf, **callback)


@pytest.mark.parametrize("entry", ["shift", "order"])
def test_an_index_that_leaves_its_table_after_many_that_did_not(fft, entry):
    x, data = fft.space.scatter(draw(0)), {"table": np.ones(8), "shift": 0, "order": np.arange(8)}

    def load(value, at, data):
        return value * data["table"][data["order"][at.index[1]] if entry == "order" else at.index[1] + data["shift"]]

    for _ in OFTEN:
        fft.forward(x, load=distfft.Callback(load, data))
    data[entry] += 1
    with pytest.raises(distfft.CallbackError, match="index 8 is out of range"):
        fft.forward(x, load=distfft.Callback(load, data))


def test_a_table_that_the_result_overwrites_after_one_that_it_did_not(fft):
    x, y = fft.space.scatter(draw(0)), fft.spectrum.empty()
    for table in [fft.spectrum.scatter(draw(1))] * len(OFTEN) + [y]:
        y[...] = draw(1)[fft.spectrum.slices]
        store = distfft.Callback(lambda value, at, data: data["t"][at.local[0], 7 - at.local[1]] + value, {"t": table})
        check(fft, fft.forward(x, y, store=store), np.fft.fftn(draw(0)) + draw(1)[:, ::-1])


@pytest.mark.parametrize("step", [1, -1])
def test_every_overlap_after_calls_without_any(step):
    with distfft.plan(SHAPE, complex, axes=(1,), comm=distfft.NO_MPI) as fft:
        memory = fft.space.empty(fields=4)
        rows = laid_over(span_of(memory), (24, 8), memory.dtype, (128, 16))
        x = rows[9:15][::step]
        for start in 0, 0, 0, *range(18), 9, 9, 0:
            x[...] = draw(start)
            check(fft, fft.forward(x, rows[start : start + 6]), np.fft.fft(draw(start)))


def test_stacks_that_overlap_after_stacks_that_did_not(fft):
    memory, whole = fft.space.empty(fields=6), np.stack([draw(seed) for seed in range(2)])
    for start in 0, 0, 0, 1, 2, 3, 4:
        memory[2:4] = whole[:, *fft.space.slices]
        result = fft.forward(memory[2:4], memory[start : start + 2])
        for field in range(2):
            check(fft, result[field], np.fft.fftn(whole[field]))


def test_arrays_that_differ_in_one_way_after_many_equal_calls():
    with distfft.plan((8, 8), complex, comm=distfft.NO_MPI, threads=2) as fft:
        whole, out = draw_values(np.random.default_rng(0), (8, 16), complex), np.empty((8, 8), complex)
        x = whole[:, :8].copy()
        for given in x, x.T, x[::-1], whole[:, ::2], x.astype(">c16"), x.astype("F"), x.tolist(), x.view(np.matrix):
            for _ in range(4):
                check(fft, fft.forward(x, out), np.fft.fftn(x))
                check(fft, fft.forward(given, out), np.fft.fftn(np.asarray(given, complex)))
                check(fft, fft.forward(x, out.T), np.fft.fftn(x))
        assert 0 < sum(fft.timings.values()) < 1
        for wrong in (x[:7], out), (x, out[:7]), (x, out.view("f8")[:, ::2]), (x[0], out), (None, out):
            with pytest.raises(distfft.DistFFTError):
                fft.forward(*wrong)


def test_what_is_refused_stays_so_after_calls_that_were_fine(fft):
    x, y = np.zeros(fft.space.local_shape, complex), np.zeros(fft.spectrum.local_shape, complex)
    for _ in OFTEN:
        fft.forward(x, y)
        fft.forward(x)
    with pytest.raises(distfft.DistFFTError, match="scale"):
        fft.forward(x, y, scale=1 + 0j)
    y.flags.writeable = False
    with pytest.raises(distfft.DistFFTError, match="read-only"):
        fft.forward(x, y)
    fft.close()
    with pytest.raises(distfft.DistFFTError, match="closed"):
        fft.forward(x)


def test_a_freed_communicator_is_noticed_after_many_calls(comm):
    own = comm.Dup()
    with distfft.plan(SHAPE, complex, comm=own) as fft:
        x = fft.space.scatter(draw(0))
        for _ in OFTEN:
            fft.forward(x, x)
        own.Free()
        with pytest.raises(distfft.DistFFTError, match="freed"):
            fft.forward(x, x)


def test_nothing_of_the_callers_is_kept(fft):
    x, y, table = fft.space.scatter(draw(0)), fft.spectrum.empty(), fft.space.scatter(draw(1))
    fused = fft.fuse(fft.forward, static=True)
    for _ in OFTEN:
        fused(x, out=y)
        fft.forward(x, y)
        fft.forward(x, y, load=distfft.Callback(lambda value, at, data: data["t"][at.local], {"t": table}))
    references = [weakref.ref(getattr(each, "storage", each)) for each in (x, y, table)]
    del x, y, table
    assert [each() for each in references] == [None] * 3


def test_a_static_function_sees_new_contents_numbers_and_arrays(fft):
    own, row = fft.space.scatter(draw(1)), np.arange(8.0)

    def step(u, dt, name):
        v = fft.inverse(fft.forward(u[0] * row + u[1] * own) * (dt / 2 if name == "half" else dt))
        size = fft.space.sum(abs(v) ** 2)
        return np.stack([v / size**0.5, u[0]]), dt + 1, size

    fused, u, whole = fft.fuse(step, static=True), fft.space.empty(fields=2), np.stack([draw(2), draw(3)])
    u[0], u[1] = whole[0][fft.space.slices], whole[1][fft.space.slices]
    weights = draw(1)
    for count, dt in enumerate([2.0] * 12 + [3.0, 2.0, -1.0, -1.0, 2.0] * 3):
        name = "half" if count % 7 else "whole"
        if count % 5 == 4:
            row[count % 8], weights = -count, draw(count)
            own[...] = weights[fft.space.slices]
        v = (whole[0] * row + whole[1] * weights) * (dt / 2 if name == "half" else dt)
        whole = np.stack([v / np.linalg.norm(v), whole[0]])
        u, later, size = fused(u, dt, name, out=(u, None, None)) if count < 20 else fused(u, dt, name)
        np.testing.assert_allclose(np.asarray(u), whole[:, *fft.space.slices], atol=1e-12)
        assert (later, size) == (dt + 1, pytest.approx(np.linalg.norm(v) ** 2))
    reference = weakref.ref(getattr(u, "storage", u))
    del u
    assert reference() is None


@pytest.mark.backends("gpu")
def test_closing_frees_what_repeated_calls_have_kept():
    before, fft = live_allocations(), distfft.plan(SHAPE, complex, comm=distfft.NO_MPI)
    row, x = np.arange(8.0), fft.space.scatter(draw(0))
    fused = fft.fuse(lambda u: fft.inverse(fft.forward(u) * row), static=True)
    for _ in OFTEN:
        fused(x, out=x)
        fft.forward(x, x)
    del x
    fft.close()
    assert live_allocations() <= before


def test_a_static_function_reads_afresh_what_the_host_computes_from_arrays(fft):
    fused = fft.fuse(lambda u, pair, flag: fft.forward(u * pair[0] if flag > 0 else u), static=True)
    x, y, pair = fft.space.scatter(draw(0)), fft.spectrum.empty(), np.zeros(())
    for factor, flag in enumerate([1.0] * 5 + [-1.0] * 4 + [1.0, -1.0]):
        pair[()] = factor
        check(fft, fused(x, [pair], flag, out=y), np.fft.fftn(draw(0)) * (factor if flag > 0 else 1))


@pytest.fixture
def alone():
    with distfft.plan(SHAPE, complex, comm=distfft.NO_MPI) as plan:
        yield plan


@pytest.mark.parametrize("has_out", [True, False])
def test_a_recurring_static_call_sees_each_change(alone, has_out):
    row, own, x, y = np.arange(8.0), alone.space.scatter(draw(1)), alone.space.scatter(draw(0)), alone.space.empty()
    fused = alone.fuse(lambda u, c: alone.forward(u * row + own) * np.copysign(2, c), static=True)
    values, weights = draw(0), draw(1)

    def run(c):
        for _ in OFTEN:
            result = fused(x, c, out=y if has_out else None)
            check(alone, result, np.fft.fftn(values * row + weights) * np.copysign(2, c))

    for c in 0.0, -0.0, 0, -1, np.float32(1), np.float32(-1), -0.0:
        run(c)
    row[3] = -5
    run(0.0)
    own[...] = weights = draw(2)
    x[...] = values = draw(3)
    run(0.0)
    alone.close()
    with pytest.raises(distfft.DistFFTError, match="closed"):
        run(0.0)


def test_recurring_static_calls_return_what_the_function_does(alone):
    x, y, z, table = alone.space.scatter(draw(0)), alone.space.empty(), alone.space.empty(), np.arange(3.0)

    def double(u):
        u *= 2

    pair = alone.fuse(lambda u: (alone.forward(u), -u), static=True)
    with_table = alone.fuse(lambda u: (-u, table), static=True)
    in_place = alone.fuse(double, static=True)
    copy = np.zeros(3)
    for count in OFTEN:
        for out in (y, z), [y, z], (y, None):
            results = pair(x, out=out)
            assert type(results) is tuple and results[0] is y and (results[1] is z) == (out[1] is z)
            check(alone, np.asarray(y) / 2**count, np.fft.fftn(draw(0)))
            check(alone, np.asarray(results[1]) / 2**count, -draw(0))
        table += 1
        with_table(x, out=(y, copy))
        np.testing.assert_array_equal(copy, table)
        assert in_place(x) is None
    with pytest.raises(distfft.DistFFTError, match="nested"):
        pair(x, out=y)
