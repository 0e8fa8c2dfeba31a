"""Generated device code against NumPy. It concerns one device, so it runs on one rank."""

import numpy as np
import pytest
from callback_samples import DATA, EXTREMES, FUNCTIONS, sample_values, ufunc_cases, ufunc_sample
from drawing import (
    assert_close,
    draw_values,
    numpy_forward,
)
from holding import check_both_ways

import distfft
from distfft import Callback, Position
from distfft.gpu import folding, sweeps
from distfft.gpu.kernels import launch, pairs, tiles

pytestmark = [pytest.mark.mpi, pytest.mark.backends("cuda", "rocm")]


@pytest.fixture(autouse=True)
def _one_rank(comm):
    if comm.size > 1:
        pytest.skip("concerns one device")


def check_rows(functions, dtype):
    """Row n of a plan that transforms nothing goes through function n, all in one kernel."""

    def call(function, value, index):
        at = Position((index[0], index[1] + 2), (index[0], index[1] - 5), (0 * index[0], index[1]))
        return function(value, at, data)

    def chosen(value, at, given):
        nonlocal data
        data, result = given, 0
        for row, function in enumerate(functions.values()):
            result = np.where(at.index[0] == row, call(function, value, at.index) + np.zeros_like(value), result)
        return result

    data, values = DATA, sample_values(dtype)
    with distfft.plan((len(functions), 12, 1), np.promote_types(dtype, "F"), axes=(2,)) as fft:
        x = np.broadcast_to(values[:, None], fft.space.shape)
        real = np.dtype(dtype).kind == "f"
        callback = Callback(lambda value, at, given: chosen(value.real if real else value, at, given), DATA)
        results = np.asarray(fft.forward(x, load=callback))[..., 0]
    data = DATA
    wrong = {}
    for got, (name, function) in zip(results, functions.items(), strict=True):
        with np.errstate(all="ignore"):
            expected = np.broadcast_to(call(function, values, (np.zeros(12, int), np.arange(12))), 12).astype(dtype)
        finite = np.isfinite(expected)
        close = np.isclose(got, expected, rtol=8 * np.finfo(dtype).eps, atol=0)
        if (off := np.where(finite, ~close, np.isfinite(got))).any():
            wrong[name] = values[off], got[off], expected[off]
    assert not wrong, str(wrong)


@pytest.mark.parametrize(("kind", "dtype"), ["ld", "dd", "df", "DD", "DF"])
def test_ufuncs(kind, dtype):
    check_rows({name: ufunc_sample(name, kind) for name, other in ufunc_cases() if other == kind}, dtype)


@pytest.mark.parametrize("dtype", "fdFD")
def test_functions(dtype):
    check_rows(FUNCTIONS | {repr(function): function for function, own in EXTREMES if own == dtype}, dtype)


@pytest.mark.parametrize("kind", ["i1", "u1", "i2", "u4", "i8", "u8"])
def test_integers_wrap_and_never_trap(kind):
    limits = np.iinfo(kind)
    edges = np.array([limits.min, limits.max, 0, 1, 2, 7, limits.max - 1, -limits.min // 2, 64, 9, 3, 5], kind)
    edges[-1] = ~edges[2]  # -1, where the type has it

    def pairwise(name):
        def function(value, at, data):
            result = getattr(np, name)(data["a"][at.local[1]], data["a"][(at.local[1] + 11) % 12])
            return (result.astype(np.uint64) % 251).astype(float)

        return function

    names = "add subtract multiply floor_divide remainder fmod left_shift right_shift minimum less"
    DATA["a"] = edges
    try:
        check_rows({name: pairwise(name) for name in names.split()}, "d")
    finally:
        del DATA["a"]


def times_position(value, at, data):
    return value * (1 + 0.25 * at.index[0] - at.index[1] / 4096)


@pytest.mark.parametrize(
    ("shape", "dtype", "axes"),
    [
        *(((3, length), dtype, (1,)) for length, dtype in [(2, "F"), (32, "F"), (512, "F"), (480, "D"), (1001, "F")]),
        *(((length, 19), dtype, (0,)) for length, dtype in [(16, "D"), (256, "F"), (360, "D")]),
        *(((3, length), dtype, (1,)) for length, dtype in [(1, "f"), (2, "d"), (6, "f"), (75, "d"), (512, "f")]),
        ((100, 9), "d", (0,)),
        ((4096, 5), "F", (0,)),  # folded
        ((2, 30000), "D", (1,)),
        ((4096, 6), "f", (0, 1)),
        ((17, 20, 12), "d", (0, 1, 2)),
        ((2, 67), "D", (1,)),  # as a convolution
        ((1, 40000), "d", (1,)),  # with its modes mirrored
    ],
    ids=str,
)
def test_generated_transforms(shape, dtype, axes):
    whole = draw_values(np.random.default_rng(0), shape, dtype)
    with distfft.plan(shape, dtype, axes=axes, engine="generated") as fft:
        check_both_ways(fft, axes)
        assert "compiled and fused" in fft.explain()
        result = np.asarray(fft.forward(np.asfortranarray(whole), load=times_position, store=times_position))
    expected = numpy_forward(times_position(whole, Position(np.indices(shape), (), ()), {}), axes)
    assert_close(result, times_position(expected, Position(np.indices(expected.shape), (), ()), {}))


def axis_by_axis(source, target, operations, **_):
    return folding.Tiling(source, target, [tiles.Tile((tiles.Factor(each),)) for each in operations])


@pytest.mark.parametrize(("shape", "dtype"), [((7, 64, 64), "F"), ((3, 5, 64, 128), "F"), ((11, 36, 36), "D")], ids=str)
def test_two_axes_in_one_kernel(monkeypatch, shape, dtype):
    for name, value in {"UNCACHED_BYTES": 0, "LAG_BYTES": 2**15, "LEAST_SLICE_BYTES": 2**14}.items():
        monkeypatch.setattr(pairs, name, value)
    made = []
    monkeypatch.setattr(sweeps, "tiling", axis_by_axis)
    monkeypatch.setattr(sweeps, "paired", lambda *arguments: made.append(pairs.paired(*arguments)) or made[-1])
    with distfft.plan(shape, dtype, engine="generated") as fft:
        for _ in range(2):
            check_both_ways(fft)
    assert sum(pair is not None for pair in made) == 2


def test_boxes_with_more_items_than_a_launch_can_number(monkeypatch):
    monkeypatch.setattr(launch, "MOST_ITEMS", 100)
    with distfft.plan((40, 20, 6), complex, axes=(0, 2), engine="generated") as fft:
        check_both_ways(fft, (0, 2))
        x, whole = fft.space.empty(), draw_values(np.random.default_rng(0), fft.space.shape, complex)
        x[::-1] = whole
        np.testing.assert_array_equal(x, whole[::-1])


@pytest.mark.parametrize("generated", [False, True])
@pytest.mark.parametrize(("dtype", "modes"), [("D", (8, 6)), ("d", (8, 6)), ("d", (7, 2)), ("F", (2, 5))], ids=str)
def test_a_truncated_nyquist_mode_is_zero(generated, dtype, modes):
    whole = draw_values(np.random.default_rng(0), (12, 10), dtype)
    with distfft.plan(whole.shape, dtype, modes=modes, engine="generated" if generated else None) as fft:
        result = np.asarray(fft.forward(whole, fft.spectrum.scatter(np.full(fft.spectrum.shape, np.nan, np.float32))))
        first, second = fft.spectrum.frequencies()
    kept = (2 * abs(first) < modes[0]) & (2 * abs(second) < modes[1])
    assert_close(result, np.fft.fftn(whole.astype(complex))[first, second] * kept)
    assert not result[~kept].any()


@pytest.mark.parametrize(("shape", "dtype", "axes"), [((2053, 4), complex, [0]), ((2, 8192, 2), np.complex64, [0, 1])])
def test_a_long_axis_with_a_batch_between_its_elements(shape, dtype, axes):
    whole = draw_values(np.random.default_rng(0), shape, dtype)
    with distfft.plan(shape, dtype, axes=axes) as fft:
        stack, expected = fft.spectrum.zeros(fields=3), np.fft.fftn(whole.astype(complex), axes=axes)
        assert_close(np.asarray(fft.forward(whole, stack[0])), expected, expected)
        assert not np.asarray(stack[1:]).any()


def test_a_real_plane_with_long_prime_columns():
    with distfft.plan((2053, 4), float) as fft:
        check_both_ways(fft)


def test_more_parameters_than_a_kernels_arguments_hold():
    whole = draw_values(np.random.default_rng(0), (6, 8), complex)
    with distfft.plan(whole.shape, complex) as fft:
        x = fft.space.scatter(whole)
        results = [
            fft.filter(x, lambda value, at, data, first=first: sum(value * (first + n) for n in range(60)))
            for first in (0.5, 1.5)
        ]
    for result, first in zip(results, (0.5, 1.5), strict=True):
        assert_close(np.asarray(result), whole * (60 * first + sum(range(60))))
