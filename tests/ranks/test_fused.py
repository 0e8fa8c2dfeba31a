"""Fused functions against the undecorated ones, what they cost, and what they refuse."""

import copy
import gc
import math
import re
import weakref
from collections import namedtuple
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.special

import distfft
from distfft import Callback, DistFFTError
from distfft.api.tracer import Tracer
from distfft.cpu import jit
from distfft.cpu.backend import CpuBackend
from distfft.fusion.trees import flatten
from distfft.planner import four_step

pytestmark = pytest.mark.mpi
slow = pytest.mark.slow
SHAPE = 12, 10
Pair = namedtuple("Pair", "first second")


@pytest.fixture
def fft():
    with distfft.plan(SHAPE, np.float64, spectrum="any") as plan:
        yield plan


class Model:
    rate = 0.5

    def __init__(self, field):
        self.field, self.unread = field, 0

    def force(self, u):
        return self.rate * self.field * u


def random(side, seed=0, fields=None):
    return np.array(side.random(seed, fields=fields))


class OnHost:
    """A plan whose transforms give NumPy arrays, so that an undecorated function can compute with them."""

    def __init__(self, plan):
        self._plan, self.space, self.spectrum = plan, plan.space, plan.spectrum

    def __getattr__(self, name):
        def transform(*args, **options):
            result = getattr(self._plan, name)(*args, **options)
            return [np.asarray(each) for each in result] if isinstance(result, list) else np.asarray(result)

        return transform


def assert_alike(got, expected, tolerance=1e-13):
    leaves, wanted = [], []
    assert flatten(got, leaves) == flatten(expected, wanted)
    for leaf, model in zip(leaves, wanted, strict=True):
        if isinstance(model, np.ndarray):
            assert (leaf.shape, leaf.dtype) == (model.shape, model.dtype)
        else:
            assert type(leaf) is type(model)
        if isinstance(model, str | None):
            assert leaf == model
        else:
            limit = tolerance * max(1, np.abs(np.nan_to_num(model)).max(initial=0))
            np.testing.assert_allclose(np.asarray(leaf) * 1, model * 1, rtol=0, atol=limit)


def check(fft, function, *args, static=False, tolerance=1e-13):
    """The function takes the plan first."""
    fused = fft.fuse(partial(function, fft), static=static)
    assert_alike(fused(*args), function(OnHost(fft), *args), tolerance)
    return fused


def cahn_hilliard(fft, c_hat, dt):
    (kx, ky), c = fft.spectrum.wavenumbers(), fft.inverse(c_hat)
    square = kx**2 + ky**2
    return (c_hat - dt * square * fft.forward(c**3 - c)) / (1 + dt * square**2), fft.space.max(abs(c))


@pytest.mark.parametrize("static", [False, True])
def test_a_step_in_place(fft, static):
    c_hat, step = random(fft.spectrum), fft.fuse(partial(cahn_hilliard, fft), static=static)
    for dt in 0.1, 0.3:
        expected = cahn_hilliard(OnHost(fft), c_hat, dt)
        result = step(c_hat, dt=dt, out=(c_hat, None))
        assert result[0] is c_hat
        assert_alike(result, expected)


@pytest.mark.backends("cpu")
def test_a_product_never_reaches_memory_and_transforms_share_their_messages(comm):
    with distfft.plan(SHAPE, np.float64, spectrum="any", transport="mpi", engine="generated") as fft:
        text = fft.fuse(partial(cahn_hilliard, fft)).explain(random(fft.spectrum), 0.1)
        assert "as 3 passes" in text and " 0 B of temporaries" in text and "allreduce" not in text
        text = fft.fuse(lambda u, v: fft.forward(fft.inverse(u) * fft.inverse(v))).explain(
            random(fft.spectrum, fields=2), random(fft.spectrum)
        )
        assert "5 transforms in 2 groups" in text and "as 3 passes" in text
        assert text.count("messages: send") == 2 * (comm.size > 1)


@slow
@pytest.mark.backends("cpu")
def test_temporaries_are_reused(fft):
    def steps(count, u):
        for _ in range(count):
            u = u + fft.forward(fft.inverse(u) ** 2)
        return u

    texts = [fft.fuse(partial(steps, count)).explain(random(fft.spectrum)) for count in (2, 9)]
    assert len({re.search(r"memory: .*", text)[0] for text in texts}) == 1


@slow
def test_values_that_several_passes_share_without_merging(fft, monkeypatch):
    def function(fft, u):
        for _ in range(2):
            v = fft.forward(fft.inverse(u) ** 2) / 200
            u = u + np.cross(u, v, axis=0) * np.sum(u * v, axis=0) / 50
        return u, fft.spectrum.sum(u)

    monkeypatch.setattr(CpuBackend, "fuses", lambda self, step: False)
    check(fft, function, random(fft.spectrum, fields=3))


def fields(fft, u, v):
    x, y = fft.space.coordinates()
    a, b, c = w = np.cross(u, fft.inverse(fft.forward(v)), axis=0)
    mixed = np.array([a * x, b + y, c]) * np.arange(3.0)[:, None, None]
    dot = (
        np.einsum("i...,i...->...", np.roll(u, 1, 0), np.flip(v, 0) + 0j).real
        + np.sum([a, b], axis=0)
        + np.add.reduce(w)
    )
    return Pair(
        mixed[::-1][:2].sum(0) + dot, {"outer": u[:, None] * w[None, [2, 0]], "size": np.linalg.norm(w, axis=0)}
    )


def normalised(fft, u, v):
    spectrum = fft.forward(u[0] - fft.space.sum(u[0]) / math.prod(SHAPE), scale=1 / fft.space.max(abs(v)))
    power = fft.spectrum.shell_sum(abs(spectrum) ** 2, [0, 2.5, 4, 9])
    return fft.inverse(spectrum / np.sqrt(power[1])), power / power.sum(), fft.spectrum.sum(spectrum), "done", None


def other_types(fft, u, v):
    positive, (x, _) = fft.inverse(fft.forward(u[0])) > 0, fft.space.coordinates()
    return positive, positive + 2, v.astype(np.float32), 2 * x, fft.space.sum(positive), fft.space.min(x)


def assignments(fft, u, v):
    total, alias = np.zeros_like(u), np.empty_like(v[0])
    view = total[1]
    total[0], total[2] = u[1] * v[2], 1
    view += np.maximum(u[0], v[0], out=alias)
    alias[alias > 1] = 0
    kx, ky = fft.spectrum.wavenumbers()
    square = kx**2 + ky**2
    square[:1, :1] = 1
    return total, alias, fft.forward(u[0]) / (square + 1) * scipy.special.erf(kx), np.clip(u, -0.5, v[1] ** 2)


def callbacks(fft, u, v):
    largest, window = fft.space.max(v), np.linspace(1, 2, SHAPE[1])
    load = Callback(
        lambda value, at, data: value * data["v"][1][at.local] * data["w"][at.index[1]] + data["by brick"][at.local],
        {"v": 2 * v, "w": window, "by brick": [u[2]]},
    )
    spectrum = fft.forward(u[0], load=load, store=lambda value, at, data: value * at.k[0] / largest)
    return spectrum, fft.filter(u[1:], lambda value, at, data: value / (1 + at.freq[0] ** 2 + at.index[1]))


def arithmetic_in_callbacks(fft, u, v):
    largest = fft.space.max(v)
    load = Callback(lambda value, at, data: value / (2 * largest) + (3 * data["v"])[at.local], {"v": v[0]})
    return fft.forward(u[0], load=load)


def aliases(fft, u, v):
    power = fft.space.shell_sum(u**2, [0, 2.5, 4, 9])
    same, other = power, copy.copy(power)
    power /= 2
    whole, real = (3 * u).astype(int), 2 * v
    changed = [np.clip(u, None, None), np.round(whole), copy.copy(v), copy.deepcopy(v), real.conj()]
    for array in changed:
        array += 1
    return same, other, changed, whole, real, u + v


def options(fft, u, v):
    x, _ = fft.space.coordinates()
    return u * np.max(x, initial=-1), np.einsum("i...->...", v > 0), np.add.reduce(u[None], 1)


def not_a_number(fft, u, v):
    spoiled = np.where(fft.space.indices()[0] == SHAPE[0] - 1, np.nan, u)
    return fft.space.sum(spoiled), fft.space.max(spoiled), fft.space.min(spoiled)


FUNCTIONS = fields, normalised, other_types, assignments, callbacks, not_a_number
FUNCTIONS += arithmetic_in_callbacks, aliases, options


@pytest.mark.parametrize(
    ("function", "static"),
    [
        pytest.param(function, static, marks=[slow] * (not static or function not in (fields, normalised, callbacks)))
        for function in FUNCTIONS
        for static in (False, True)
    ],
)
def test_it_gives_what_the_function_gives(fft, function, static):
    fused = check(fft, function, random(fft.space, 1, 3), random(fft.space, 2, 3), static=static)
    others = random(fft.space, 3, 3), random(fft.space, 4, 3)
    assert_alike(fused(*others), function(OnHost(fft), *others))


@slow
def test_large_integers_stay_exact(fft):
    whole = fft.space.zeros(np.int64)
    whole[...] = -(2**62) - 1
    np.testing.assert_array_equal(fft.fuse(lambda a: a - 2)(whole), np.asarray(whole) - 2)


@slow
@pytest.mark.parametrize("static", [False, True])
def test_numbers_adopt_single_precision_and_double_arrays_do_not(static):
    def function(fft, u, dt, double):
        v = fft.inverse(fft.forward(dt / 3 * u) * (1j * dt))
        return v * fft.space.max(v), v * double, v * np.float64(2)

    with distfft.plan(SHAPE, np.float32) as fft:
        check(fft, function, random(fft.space), 0.5, random(fft.space, 1).astype(float), static=static, tolerance=3e-6)


@slow
@pytest.mark.parametrize("dtype", [np.float16, "complex32"])
def test_half_precision(dtype):
    with distfft.plan(SHAPE, dtype, norm="ortho") as fft:
        x = random(fft.space)

        def function(x):
            spectrum = fft.forward(x)
            doubled = fft.inverse(distfft.to_half(2 * distfft.from_half(spectrum)))
            return spectrum, distfft.to_half(distfft.from_half(doubled) / 2)

        spectrum, back = fft.fuse(function)(x)
        assert (spectrum.dtype, back.dtype) == (fft.spectrum.dtype, fft.space.dtype)
        for got, expected in (spectrum, fft.forward(x)), (back, x):
            np.testing.assert_allclose(*(np.array(each).view(np.float16) for each in (got, expected)), atol=4e-3)


@slow
def test_fields_with_their_own_layouts(comm):
    space = distfft.Fields(distfft.Grid(-1, 1), distfft.Grid(-1, 1), distfft.Grid(1, -1))

    def function(fft, arrays):
        a, b, c = fft.inverse(fft.forward(arrays))
        return fft.forward([a * b, b - a, c**2]), fft.space.sum([a, b, c])

    with distfft.plan(SHAPE, np.float64, space=space) as fft:
        check(fft, function, [np.array(each) for each in fft.space.random(0)])


@slow
def test_messages_in_single_precision():
    with distfft.plan(SHAPE, np.float64, wire="single", transport="mpi") as fft:
        check(fft, cahn_hilliard, random(fft.spectrum), 0.1, tolerance=1e-6)


@slow
def test_a_rank_without_bricks_learns_the_number_of_fields(comm):
    def function(fft, bricks):
        spectra = fft.forward(bricks)
        return fft.inverse(spectra * spectra[0])

    space = [(slice(None),) * 2] * (comm.rank == 0)
    with distfft.plan(SHAPE, np.float64, space=space, spectrum=distfft.Grid(-1, 1)) as fft:
        fused = fft.fuse(partial(function, fft), static=True)
        for count in 2, 3:
            bricks = [np.array(each) for each in fft.space.random(0, fields=count)]
            assert_alike(fused(bricks), function(OnHost(fft), bricks))


@slow
def test_a_long_line():
    with distfft.plan((2**16,), np.complex128) as fft:
        check(fft, lambda fft, x: fft.inverse(fft.forward(x) * fft.forward(x.conj())), random(fft.space))


@slow
@pytest.mark.parametrize("transport", [None, "mpi"])
def test_long_rows_that_one_rank_has_too_few_of_to_merge(comm, monkeypatch, transport):
    def cubed(fft, u_hat):
        u = fft.inverse(u_hat)
        return fft.forward(u * u * fft.inverse(2j * u_hat)), fft.space.max(abs(u))

    monkeypatch.setattr(jit, "EARLY_ZENS", [jit.processor().name])
    with distfft.plan((32 * comm.size - 1, 3200), complex, spectrum="any", transport=transport, threads=1) as fft:
        check(fft, cubed, random(fft.spectrum))


@slow
@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("transport", [None, "mpi"])
@pytest.mark.parametrize(("length", "dtype"), [(1110, complex), (1110, float), (1009, complex)])
def test_a_long_line_stays_spread(monkeypatch, length, dtype, transport):
    def burgers(fft, u_hat):
        (k,), (x,) = fft.spectrum.wavenumbers(), fft.space.coordinates()
        u, slope = fft.inverse(u_hat), fft.inverse(1j * k * u_hat)
        return u_hat - k * fft.forward(u * slope * x) / length, slope * x, fft.space.max(abs(u))

    monkeypatch.setattr(four_step, "LEAST_LENGTH", 16)
    with distfft.plan((length,), dtype, transport=transport) as fft:
        u_hat = random(fft.spectrum)
        expected, step = burgers(OnHost(fft), u_hat), fft.fuse(partial(burgers, fft))
        assert "fft along axis 1" in step.explain(u_hat)
        assert_alike(step(u_hat, out=(u_hat, None, None)), expected)


@slow
def test_a_large_function_is_not_refused(fft):
    def function(fft, u):
        v = fft.inverse(fft.forward(u))
        for _ in range(300):
            v = v[::-1] if len(v) == 1 else v[1:] + v[0] / 8
        return v

    check(fft, function, random(fft.space, fields=24))


def test_a_static_function_is_traced_once_and_reads_everything_afresh(fft):
    mask, gains, traces = random(fft.space), np.ones(2), []

    @fft.fuse(static=True)
    def function(u, dt, options):
        traces.append(type(dt))
        return u * (2 * mask) * gains[1] + dt / options["parts"]

    for number, dt in enumerate([0.5, 0.25, 3, 4]):
        u, gains[1] = random(fft.space, number), number
        mask += 1
        assert_alike(function(u, dt, {"parts": number + 1}), u * (2 * mask) * number + dt / (number + 1))
    assert len(traces) == 2  # for floats and for integers
    assert function.explain(u, 0.5, {"parts": 1}).endswith("traced once")


@pytest.mark.parametrize("static", [False, True])
def test_nothing_is_stale(fft, static):
    u, state = random(fft.space), SimpleNamespace(mask=random(fft.space, 1, 2), traces=0)
    hidden = {"name": "no array", "mask": state.mask}

    @fft.fuse(static=static)
    def viewed(u):
        state.traces += 1
        return u * hidden["mask"][1] + 2 * state.mask[0]

    unseen = fft.fuse(lambda u: u * (2 * hidden["mask"][0]), static=static)
    branching = fft.fuse(lambda u, dt: u * math.exp(dt) if dt > 0 else -u, static=static)
    raised = fft.fuse(lambda u, power: u**power, static=static)
    for dt in 0.5, 0.25, -1.0:
        assert_alike(raised(u, int(8 * dt)), u ** int(8 * dt))
        state.mask += 1
        assert_alike([unseen(u), viewed(u)], [u * (2 * state.mask[0]), u * state.mask[1] + 2 * state.mask[0]])
        assert_alike(branching(u, dt), u * math.exp(dt) if dt > 0 else -u)
    assert "at every call" in unseen.explain(u)
    assert state.traces == (1 if static else 3)


def test_a_function_without_effects_is_traced_only_when_its_variables_change(fft, monkeypatch):
    traces, trace = [], Tracer.trace
    monkeypatch.setattr(Tracer, "trace", lambda *arguments: traces.append(None) or trace(*arguments))
    u, out, gain, mask = random(fft.space), fft.space.empty(), 2.0, random(fft.space, 1)
    options, model = {"shift": 1.0}, Model(random(fft.space, 2))

    def function(u, dt):
        return np.sin(gain * u) * (2 * mask) + options["shift"] * dt + model.force(u) + np.arange(u.shape[-1])

    def assert_fresh(count):
        traces.clear()
        for dt in 0.5, 0.5, 0.5, 0.5, 0.5, 0.25:
            assert_alike(np.asarray(fused(u, dt, out=out)), function(u, dt))
        assert len(traces) == count

    fused = fft.fuse(function)
    assert_fresh(1)
    mask += 1
    model.field *= 2
    model.unread += 1
    assert_fresh(0)
    gain = 3.0
    assert_fresh(1)
    mask = random(fft.space, 3)
    assert_fresh(1)
    options["shift"] = -0.5
    assert_fresh(1)
    model.rate = 0.25  # which hides the class's
    assert_fresh(1)
    monkeypatch.setattr(Model, "force", lambda self, u: -u)
    assert_fresh(1)
    monkeypatch.setattr(np, "sin", np.cos)
    assert_fresh(1)


def test_an_attribute_that_is_added_after_the_first_call_is_read_afresh(fft):
    u, model = random(fft.space), SimpleNamespace()
    fused = fft.fuse(lambda u, is_forced: u * model.gain if is_forced else -u)
    assert_alike(fused(u, False), -u)
    for model.gain in 2.0, 2.0, 3.0:
        assert_alike(fused(u, True), u * model.gain)


def test_a_function_with_effects_runs_at_every_call_with_real_numbers(fft):
    u, log, total, counts = random(fft.space), [], {"t": 0.0}, SimpleNamespace(array=SimpleNamespace(of=np.zeros(1)))

    def adding(u, dt):
        total["t"] += dt
        return u

    def counting(u, dt):
        counts.array.of[0] += dt
        return u

    for function in adding, counting, lambda u, dt: log.append(dt) or u:
        fused = fft.fuse(function)
        for _ in range(6):
            fused(u, 0.5)
        assert "at every call" in fused.explain(u, 0.0)
    assert (log, total["t"], counts.array.of[0]) == ([0.5] * 6 + [0.0], 3, 3)


def test_out_may_overlap_anything(fft):
    memory, scale = random(fft.space, fields=3), random(fft.space, 1)

    def function(fft, u, row):
        return np.stack([u[1] * scale + row, fft.inverse(fft.forward(u[0])) + u[1]]), u[0] + 1

    fused = fft.fuse(partial(function, fft))
    for out in (memory[:2], scale), (memory[1:], memory[0]), (memory[1::-1, :, ::-1], None):
        expected = function(OnHost(fft), memory[:2], memory[0, :1])
        assert_alike(fused(memory[:2], memory[0, :1], out=out), expected)


@slow
@pytest.mark.parametrize("name", ["torch", "jax.numpy", "cupy"])
def test_results_have_the_type_of_the_arguments(backend, name):
    module = pytest.importorskip(name)
    if backend != ("cuda" if name == "cupy" else "cpu"):
        pytest.skip("this back end does not take its arrays")
    with distfft.plan(SHAPE, np.float32) as fft:
        fused, host = fft.fuse(lambda x: 2 * fft.inverse(fft.forward(x)), static=True), random(fft.space)
        x = module.asarray(host.copy())
        results = [fused(x)] if name == "jax.numpy" else [fused(x), fused(x, out=x)]
        for result in results:
            assert type(result) is type(x)
            np.testing.assert_allclose(np.reshape(result.tolist(), host.shape), 2 * host, rtol=0, atol=3e-6)
        if name == "torch":
            with pytest.raises(DistFFTError, match="no gradient flows"):
                fused(x.requires_grad_())


def test_an_argument_can_be_changed_in_place(fft):
    @fft.fuse
    def function(u, spectrum):
        u[1] *= 2
        fft.forward(u[0] + u[1], out=spectrum)

    u, spectrum = random(fft.space, fields=2), random(fft.spectrum)
    expected = u * [[[1]], [[2]]]
    assert function(u, spectrum) is None
    assert_alike([u, spectrum], [expected, np.asarray(fft.forward(expected.sum(0)))])


def test_ranks_may_differ_in_their_arithmetic(fft, comm):
    def function(fft, u, turn):
        v = fft.inverse(fft.forward(u))
        return fft.forward(u * v if comm.rank == turn else u)

    fused, u = fft.fuse(partial(function, fft)), random(fft.space)
    for turn in -1, 0, -1:
        assert_alike(fused(u, turn), function(OnHost(fft), u, turn))


@pytest.mark.mpi(min_size=2)
def test_ranks_that_differ_in_their_collectives_raise_together(fft, comm):
    u = random(fft.space)
    fused = fft.fuse(lambda u, largest: fft.space.max(u) if largest else fft.space.sum(u))
    fused(u, True), fused(u, False)
    with pytest.raises(DistFFTError, match=r"rank 0 has \['space.max'\], but rank 1 has \['space.sum'\]"):
        fused(u, comm.rank == 0)
    with pytest.raises(DistFFTError, match="edges"):
        fft.fuse(lambda u: fft.space.shell_sum(u, [0, 1 + comm.rank]))(u)
    assert fused(u, True) == fft.space.max(u)


def into_numpy(fft, u):
    np.zeros((2, *u.shape))[0] = u


def changed_later(fft, u):
    factor = np.ones(u.shape)
    product = u * factor
    factor += 1
    return product


def accumulated(fft, u):
    total = np.zeros(u.shape)
    total += u


REFUSED = [
    (lambda fft, u: u[1:], r"np\.where\(condition"),
    (lambda fft, u: fft.forward(u)[0], "only a leading axis"),
    (lambda fft, u: u.__setitem__((0, 0), 1), "only a leading axis"),
    (lambda fft, u: np.sum(u), r"fft\.space\.sum"),
    (lambda fft, u: (2 * u).max(axis=0), r"fft\.space\.sum"),
    (lambda fft, u: np.roll(u, 1, 0), "only along a leading axis"),
    (lambda fft, u: np.fft.fft(u), "fft is not elementwise"),
    (lambda fft, u: u.T, "not elementwise"),
    (lambda fft, u: u @ u, "not elementwise"),
    (lambda fft, u: np.stack([u, u], axis=-1), "axis=0"),
    (lambda fft, u: u if u > 0 else -u, r"np\.where"),
    (lambda fft, u: u if fft.space.max(u) > 1 else -u, "reduction's result is not known"),
    (lambda fft, u: u / math.sqrt(fft.space.max(u)), r"np\.sqrt"),
    (lambda fft, u: 2 ** u.astype(int), r"2\.0 \*\* n"),
    (lambda fft, u: fft.forward(1j * u), "does not convert safely"),
    (lambda fft, u: fft.forward(np.ones(3)), "must have shape"),
    (lambda fft, u: fft.space.max(1j * u), "have no max"),
    (lambda fft, u: fft.space.shell_sum(u, [2, 1]), "ascend"),
    (lambda fft, u: fft.space.gather(u), "outside"),
    (lambda fft, u: fft.space.fields[0].sum(u) / undefined, "NameError"),  # noqa: F821
    (lambda fft, u: np.sum(u[None], axis=0, where=u > 0), "sum with these options"),
    (lambda fft, u: setattr(1j * u, "real", u), r"not through \.real"),
    (lambda fft, u: fft.space.shell_sum(u, [0, 1]).__setitem__(0, 1), r"np\.where"),
    (lambda fft, u: f"{fft.space.max(u):.2f}", "reduction's result is not known"),
    (lambda fft, u: SimpleNamespace(u=u), "tuples, lists or dicts, not SimpleNamespace"),
    (lambda fft, u: u[None][:0], "no fields"),
    (into_numpy, r"np\.zeros_like"),
    (changed_later, "changed in place"),
    (accumulated, r"a = a \+ b"),
]


@pytest.mark.parametrize(("function", "advice"), REFUSED)
def test_what_cannot_be_fused_on_one_rank_raises_on_all(fft, comm, function, advice):
    u = random(fft.space)
    before = u.copy()
    fused = fft.fuse(lambda u: function(fft, u) if comm.rank == comm.size - 1 else u + 1)
    with pytest.raises(DistFFTError, match=advice):
        fused(u, out=u)
    np.testing.assert_array_equal(u, before)
    assert type(np.array).__name__ == "builtin_function_or_method"


def test_a_bad_out_on_one_rank_raises_on_all(fft, comm):
    u, fused = random(fft.space), fft.fuse(lambda u: (u + 1, u + 2, fft.space.sum(u)))
    before, good = u.copy(), (u, None, None)
    for bad, text in [
        (u, "nested"),
        ((u, u, None), "overlap"),
        ((u, u.astype(complex), None), "dtype"),
        ((u, None, u), "None in the place"),
    ]:
        with pytest.raises(DistFFTError, match=text):
            fused(u, out=good if comm.rank else bad)
        np.testing.assert_array_equal(u, before)


def test_an_error_in_the_arithmetic_on_a_reduction_reaches_all(fft):
    u = np.zeros(fft.space.local_shape)
    with pytest.raises(DistFFTError, match="ZeroDivisionError"):
        fft.fuse(lambda u: (u + 1, u + 1 / fft.space.sum(u)))(u, out=(u, None))
    with pytest.raises(DistFFTError, match="ZeroDivisionError"):
        fft.fuse(lambda u: (u + 1, 1 / fft.space.max(u)))(u, out=(u, None))
    assert not u.any()


def test_other_plans_escaped_values_and_closed_plans_are_refused(fft):
    u, kept = random(fft.space), []
    with distfft.plan(SHAPE, np.float64) as other:
        with pytest.raises(DistFFTError, match="only on that plan's own"):
            fft.fuse(lambda u: other.forward(u))(u)
        fused = other.fuse(lambda u: kept.append(u), static=True)
        fused(u)
        with pytest.raises(DistFFTError, match="outer variable"):
            kept[0] + 1
    with pytest.raises(DistFFTError, match="closed"):
        fused(u)


@pytest.mark.parametrize("static", [False, True])
def test_a_call_keeps_none_of_its_arrays(fft, static):
    fused = fft.fuse(partial(cahn_hilliard, fft), static=static)
    gc.disable()
    try:
        for _ in range(2):
            c_hat, out = random(fft.spectrum), random(fft.spectrum)
            fused(c_hat, 0.1, out=(out, None))
            references = weakref.ref(c_hat), weakref.ref(out)
            del c_hat, out
            assert [reference() is None for reference in references] == [True, True]
    finally:
        gc.enable()


@pytest.mark.parametrize("shape", [(12,), (6, 8)])
def test_a_transform_whose_result_is_unused(shape):
    with distfft.plan(shape, complex) as fft:
        x = fft.space.random(0)
        result = fft.fuse(lambda x: [fft.forward(2 * x), x + 1][1])(x)
        np.testing.assert_array_equal(np.asarray(result), np.asarray(x) + 1)
