"""Physical boxes, reductions, random values and leading axes of fields, against NumPy."""

import weakref

import numpy as np
import pytest
from drawing import (
    DTYPES,
    assert_close,
    draw,
    draw_axes,
    draw_shape,
    draw_spectral_options,
    draw_values,
    numpy_forward,
    seeds,
)
from holding import as_list, assert_holds, parts

import distfft
from distfft import DistFFTError, Fields, Grid, Planar
from distfft.planner.problem import KINDS
from distfft.testing import random_bricks

pytestmark = pytest.mark.mpi


def whole_of(side, local):
    """On every rank, from arrays that may only broadcast to their bricks."""
    shapes = as_list(side.local_shape)
    full = [np.broadcast_to(np.asarray(array), shape) for array, shape in zip(as_list(local), shapes, strict=True)]
    return side.comm.bcast(side.gather(full if isinstance(local, list) else full[0]))


def each(function, local):
    return list(map(function, local)) if isinstance(local, list) else function(local)


def stack_on(side, wholes):
    """This rank's parts of several whole arrays along a leading axis, where the back end computes."""
    stack = side.empty(wholes.dtype, fields=len(wholes))
    for array, brick in zip(as_list(stack), side.bricks, strict=True):
        array[...] = wholes[:, *brick.slices]
    return stack


def draw_plan(seed, comm, devices):
    rng = np.random.default_rng([seed, comm.size])
    shape, dtype = draw_shape(rng, 5000), draw(rng, DTYPES)
    axes = draw_axes(rng, len(shape))
    options = draw_spectral_options(rng, shape, axes) | {"box": draw(rng, [None, rng.uniform(1, 9, len(axes))])}
    layout = draw(rng, [None, random_bricks(shape, seed, devices=devices)])
    return rng, distfft.plan(shape, dtype, axes=axes, space=layout, spectrum=draw(rng, [None, "any"]), **options)


@seeds(40, quick=2)
def test_random_reductions(seed, comm, devices):
    rng, fft = draw_plan(seed, comm, devices)
    for side in fft.space, fft.spectrum:
        wholes = draw_values(rng, (draw(rng, [1, 3]), *side.shape), draw(rng, DTYPES))
        stack, limit = stack_on(side, wholes), 1e-15 * abs(wholes).sum()
        total = side.sum(stack)
        assert type(total) is (complex if wholes.dtype.kind == "c" else float)
        assert abs(total - wholes.astype(np.clongdouble).sum()) <= limit
        assert set(comm.allgather(total)) == {total}
        first = each(lambda array: array[0].real, stack)
        assert (side.min(first), side.max(first)) == (wholes[0].real.min(), wholes[0].real.max())

        size = whole_of(side, each(lambda k: np.sqrt(sum(along**2 for along in k)), side.wavenumbers()))
        edges = np.sort([*rng.choice(size.ravel(), 4), *rng.uniform(0, size.max(), 3)])
        weighted = wholes.astype(np.promote_types(wholes.dtype, float)).sum(0) * whole_of(side, side.weights())
        expected = np.histogram(size, edges, weights=weighted)[0]
        np.testing.assert_allclose(side.shell_sum(stack, edges), expected, rtol=0, atol=limit)


@seeds(12, quick=1)
def test_callbacks_see_the_same_box(seed, comm, devices):
    _, fft = draw_plan(seed, comm, devices)
    y = fft.forward(fft.space.zeros(), store=lambda value, at, data: sum(at.k))
    x = fft.inverse(y, store=lambda value, at, data: sum(at.x))
    for side, got, expected in (fft.spectrum, y, fft.spectrum.wavenumbers()), (fft.space, x, fft.space.coordinates()):
        np.testing.assert_array_equal(whole_of(side, got), whole_of(side, each(sum, expected)))


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS[1:])
def test_a_basis_function_on_its_grid_has_one_mode(kind):
    with distfft.plan((9,), float, kinds=[kind], box=[3.0]) as fft:
        (x,), (k,) = fft.space.coordinates(), fft.spectrum.wavenumbers()
        wave = (np.cos if kind.startswith("dct") else np.sin)(whole_of(fft.spectrum, k)[2] * x)
        assert np.flatnonzero(abs(whole_of(fft.spectrum, fft.forward(wave))) > 1e-12).tolist() == [2]
        ends = whole_of(fft.space, x)[[0, -1]]
    first_and_last = {"dct1": (0, 3), "dct3": (0, 8 / 3), "dst1": (0.3, 2.7), "dst3": (1 / 3, 3)}
    assert tuple(ends) == pytest.approx(first_and_last.get(kind, (1 / 6, 17 / 6)))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(6, 8), (5, 7), (4, 1)])
def test_derivatives_and_parsevals_theorem(shape):
    with distfft.plan(shape, float, box=(3, 5), norm="ortho") as fft:
        (x, y), (kx, ky) = fft.space.coordinates(), fft.spectrum.wavenumbers()
        slope = fft.inverse(1j * kx * np.asarray(fft.forward(np.sin(2 * np.pi * x / 3) + 0 * y)))
        np.testing.assert_allclose(slope, 2 * np.pi / 3 * np.cos(2 * np.pi * x / 3) + 0 * y, atol=1e-14)
        assert fft.spectrum.max(ky) == pytest.approx(2 * np.pi / 5 * (shape[1] // 2))
        u = np.asarray(fft.space.random(1))
        power = abs(np.asarray(fft.forward(u))) ** 2
        assert fft.spectrum.sum(power * fft.spectrum.weights()) == pytest.approx(fft.space.sum(u**2), rel=1e-14)


def test_defaults_and_batch_axes():
    side = distfft.plan((3, 12, 10), np.float32, axes=(1, 2)).spectrum
    assert {each.dtype for each in (*side.wavenumbers(), *side.coordinates(), side.weights())} == {np.dtype("f")}
    assert all(map(np.array_equal, side.wavenumbers()[1:], side.frequencies()[1:]))
    assert not side.wavenumbers()[0].any()
    assert np.array_equal(side.coordinates()[0], side.indices()[0])


@pytest.mark.slow
@pytest.mark.parametrize("length", range(1, 14))
def test_the_two_thirds_rule(length):
    side = distfft.plan((length, 9, length), float, kinds=("fft", "dct2", "fft"), modes="2/3").spectrum
    kept = [k for k in range(-length, length) if 3 * abs(k) < length]
    assert side.shape == (len(kept), 6, max(kept) + 1)
    assert sorted(whole_of(side, side.frequencies()[0])[:, 0, 0]) == kept


def test_reductions_accumulate_in_double_and_spread_nan(comm):
    side = distfft.plan((40, 500), np.float32).space
    whole = np.ones(side.shape, np.float32)
    whole[0, 0] = 2**30
    assert side.sum(side.scatter(whole)) == 2**30 + whole.size - 1
    assert (side.sum(1), side.sum(side.scatter(whole > 1)), side.max(side.indices()[0])) == (whole.size, 1, 39)
    for place in (0, 0), (39, 499):
        spoiled = whole.copy()
        spoiled[place] = np.nan
        assert all(np.isnan(reduce(side.scatter(spoiled))) for reduce in (side.sum, side.max, side.min))
    assert side.sum(side.scatter(np.full(side.shape, complex(1, np.inf)))) == complex(whole.size, np.inf)


def test_many_shells():
    side = distfft.plan((10_000,), complex).spectrum
    expected = np.r_[1, np.full(4998, 2), 3]
    np.testing.assert_array_equal(side.shell_sum(side.scatter(np.ones(side.shape, int)), np.arange(5001)), expected)


def test_shells_follow_edges_that_change_in_place():
    side = distfft.plan((12, 10), complex).spectrum
    ones, edges = side.scatter(np.ones(side.shape)), np.array([0, 0.5, 1.2])
    assert side.shell_sum(ones, edges).tolist() == [1, 4]
    assert side.shell_sum(2 * np.asarray(ones), edges).tolist() == [2, 8]
    edges[1:] = 1.2, 1.5
    assert side.shell_sum(ones, edges).tolist() == [5, 4]


@pytest.mark.parametrize("of_a_field", [False, True])
@pytest.mark.backends("cpu")
def test_closing_frees_the_shells(of_a_field):
    with distfft.plan((12, 10), complex, space=Fields(Grid(-1, 1), Grid(1, -1))) as fft:
        side = fft.spectrum.fields[1] if of_a_field else fft.spectrum
        side.shell_sum(side.zeros(), [0, 1])
        kept = [weakref.ref(shells) for _, shells in fft._context.shells.values()]
    assert [each() for each in kept] == [None] * (1 if of_a_field else 2)


def test_half_precision_and_fields():
    with distfft.plan((12, 10), distfft.complex32, space=Fields(Grid(-1, 1), Grid(1, -1))) as fft:
        noise = fft.space.random(3)
        wholes = [distfft.from_half(whole) for whole in fft.comm.bcast(fft.space.gather(noise))]
        np.testing.assert_array_equal(*wholes)
        assert fft.space.sum(noise) == pytest.approx(np.sum(wholes, dtype=complex), rel=1e-14)
        assert fft.space.max([distfft.from_half(array).imag for array in noise]) == wholes[0].imag.max()
        assert fft.space.sum(fft.space.zeros(fields=2)) == 0
        assert fft.space.local_shape == [array.shape for array in noise]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
def test_random_values_are_normal_and_the_same_on_any_layout(dtype, devices):
    shape = (50, 40, 40)
    sides = [distfft.plan(shape, dtype, space=each).space for each in (None, random_bricks(shape, 1, devices=devices))]
    whole, again = (whole_of(side, side.random(7)) for side in sides)
    assert whole.dtype == dtype
    np.testing.assert_array_equal(whole, again)
    stack = sides[0].random(7, fields=2)
    others = whole_of(sides[0], stack[1]), whole_of(sides[0], sides[0].random(8)), np.roll(whole, 1), whole.conj() * 1j
    noise = 5 / np.sqrt(whole.size)
    assert max(abs(whole.mean()), abs(whole.var() - 1) / 2) < noise
    assert abs(np.mean(whole.real**4) / whole.real.var() ** 2 - 3) < 5 * noise
    assert all(abs(np.mean(whole * other.conj()).real) < noise for other in others)


def test_new_arrays():
    side = distfft.plan((6, 8), float).spectrum
    zeros = side.zeros(np.int16, fields=3)
    assert (zeros.shape, zeros.dtype) == ((3, *side.local_shape), np.int16)
    assert not np.asarray(zeros).any()
    assert (side.empty().shape, side.empty(dtype="f4").dtype) == (side.local_shape, np.float32)


@pytest.mark.parametrize("layout", ["slabs", "bricks", "on one rank"])
def test_a_leading_axis_of_fields(layout, comm, devices):
    wholes = draw_values(np.random.default_rng(0), (3, 6, 10), float)
    space = {"bricks": random_bricks((6, 10), 2, devices=devices), "on one rank": [np.s_[:]] * (comm.rank == 0)}
    with distfft.plan((6, 10), float, space=space.get(layout)) as fft:
        for _ in range(2):
            y = fft.forward(stack_on(fft.space, wholes))
            x, doubled = fft.inverse(y), fft.filter(stack_on(fft.space, wholes), lambda value, at, data: 2 * value)
            for field, whole in enumerate(wholes):
                checks = (fft.spectrum, y, numpy_forward(whole)), (fft.space, x, whole), (fft.space, doubled, 2 * whole)
                for side, stack, expected in checks:
                    assert_holds(side, each(lambda array, field=field: array[field], stack), expected)
            assert_holds(fft.spectrum, fft.forward(parts(fft.space, wholes[0])), numpy_forward(wholes[0]))


@pytest.mark.parametrize("fields", [np.s_[:3], np.s_[1:], np.s_[2::-1]], ids=["same", "later", "reversed"])
def test_fields_whose_results_overlap_them(fields):
    wholes = draw_values(np.random.default_rng(0), (4, 6, 10), complex)
    with distfft.plan((6, 10), complex) as fft:
        memory, expected = stack_on(fft.space, wholes), np.fft.fft2(wholes[:3])
        out = memory[fields]
        assert fft.forward(memory[:3], out) is out
        assert_close(np.asarray(out), expected[:, *fft.spectrum.slices], expected)


def test_a_table_that_is_one_of_the_fields_in_place():
    wholes = draw_values(np.random.default_rng(0), (3, 6, 10), complex)
    with distfft.plan((6, 10), complex) as fft:
        for _ in range(3):
            u, expected = stack_on(fft.space, wholes), np.fft.fft2(wholes * wholes[0])
            fft.forward(u, u, load=distfft.Callback(lambda v, at, data: v * data["rho"][at.local], {"rho": u[0]}))
            assert_close(np.asarray(u), expected[:, *fft.spectrum.slices], expected)


def test_a_callback_reads_the_fields_as_they_were_at_the_call():
    u = draw_values(np.random.default_rng(0), (3, 6, 10), complex)
    with distfft.plan((6, 10), complex, comm=distfft.NO_MPI) as fft:
        expected = np.fft.fft2(u / u[0, 0, 0])
        assert_close(fft.forward(u, u, load=lambda v, at, data: v / u[0, 0, 0]), expected, expected)


@pytest.mark.parametrize("call", ["load", "store", "filter"])
def test_so_it_does_on_several_bricks_and_with_any_data(call):
    def divide(value, at, data):
        return value * data["gains"][0] / u[0, 0, 0]

    u = draw_values(np.random.default_rng(0), (3, 6, 10), complex)
    callback, bricks = distfft.Callback(divide, {"gains": [2]}), [np.s_[:2], np.s_[2:]]
    expected = (u if call == "filter" else np.fft.fft2(u)) * 2 / u[0, 0, 0]
    with distfft.plan((6, 10), complex, space=bricks, spectrum=bricks, comm=distfft.NO_MPI) as fft:
        views = [u[:, :2], u[:, 2:]]
        fft.filter(views, callback, views) if call == "filter" else fft.forward(views, views, **{call: callback})
    assert_close(u, expected, expected)


def test_planar_fields_and_a_list_of_them():
    wholes = draw_values(np.random.default_rng(0), (2, 6, 10), complex)
    with distfft.plan((6, 10), complex) as fft:
        out, expected = Planar(*(fft.spectrum.empty(float, fields=2) for _ in range(2))), np.fft.fft2(wholes)
        fft.forward([parts(fft.space, whole) for whole in wholes], out)
        assert_close(np.asarray(out.real) + 1j * np.asarray(out.imag), expected[:, *fft.spectrum.slices], expected)


@pytest.mark.backends("cpu")
def test_repeated_small_calls_without_mpi_follow_their_arguments(engine):
    rng = np.random.default_rng(0)
    with distfft.plan((6, 10), float, comm=distfft.NO_MPI, norm="ortho") as fft:
        results = []
        for _ in range(3):
            whole = draw_values(rng, (6, 10), float)
            for x in whole, np.asfortranarray(whole), whole[::-1], whole.astype("f4"), whole.astype(">f8"):
                results += [(fft.forward(x, scale=scale), scale * numpy_forward(x, norm="ortho")) for scale in (1, -2)]
        for result, expected in results:
            assert_close(result, expected)
        assert fft.timings
    with pytest.raises(DistFFTError, match="closed"):
        fft.forward(whole)


MISTAKES = {
    "have no max": lambda fft, bad: fft.space.max(fft.space.zeros(complex if bad else float)),
    "does not broadcast": lambda fft, bad: fft.space.sum(np.ones(7 if bad else 8)),
    "must hold numbers": lambda fft, bad: fft.space.min("a" if bad else 1),
    "edges must": lambda fft, bad: fft.spectrum.shell_sum(1, [2, 1] if bad else [1, 2]),
    "must have shape": lambda fft, bad: fft.forward(fft.space.zeros(fields=2), fft.spectrum.empty(fields=2 + bad)),
    "box must": lambda fft, bad: distfft.plan((8, 8), float, box=(1, 0 if bad else 1)),
    "modes must": lambda fft, bad: distfft.plan((8, 8), float, modes="3/2" if bad else "2/3"),
}
DISAGREEMENTS = {
    "reduction": lambda fft, bad: (fft.space.max if bad else fft.space.min)(1),
    "edges": lambda fft, bad: fft.spectrum.shell_sum(1, [0, 1 + bad]),
    "count": lambda fft, bad: fft.forward(fft.space.zeros(fields=2 + bad)),
    "leading axis": lambda fft, bad: fft.forward(fft.space.zeros(fields=1 if bad else None)),
    "box": lambda fft, bad: distfft.plan((8, 8), float, box=1 + bad),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_on_one_rank_reaches_all(message, comm):
    with distfft.plan((8, 8), float) as fft:
        with pytest.raises(DistFFTError, match=message):
            MISTAKES[message](fft, comm.rank == 0)
        MISTAKES[message](fft, False)


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("name", DISAGREEMENTS)
def test_ranks_that_disagree_raise(name, comm):
    with distfft.plan((8, 8), float) as fft, pytest.raises(DistFFTError, match="disagree"):
        DISAGREEMENTS[name](fft, comm.rank == 0)


@pytest.mark.parametrize("options", [{"seed": -1}, {"seed": 0.5}, {"seed": 0, "fields": -1}], ids=str)
def test_bad_arguments_of_random(options):
    with pytest.raises(DistFFTError, match="must be an integer"):
        distfft.plan((8,), float).space.random(**options)
