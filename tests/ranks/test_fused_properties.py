"""Random fused functions on random layouts, against NumPy and SciPy on the whole arrays."""

import time
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from drawing import DTYPES, draw, draw_axes, draw_shape, draw_spectral_options, draw_values, spectral
from holding import as_list
from shrinking import shrink_thresholds
from test_properties import draw_layout

import distfft
from distfft.cpu.backend import CpuBackend
from distfft.planner import four_step
from distfft.planner.delivery import Delivery
from distfft.planner.steps import Allreduce
from distfft.runtime.executor import Executor
from distfft.runtime.specification import PlanSpec

pytestmark = pytest.mark.mpi
OTHER = {"space": "spectrum", "spectrum": "space"}
# Of two arrays, a number, and weights that broadcast. None changes the type, or lets values grow much.
ELEMENTWISE = [
    lambda a, b, number, weights: a * b - a,
    lambda a, b, number, weights: a + number * b,
    lambda a, b, number, weights: (a - b) / (1 + weights**2),
    lambda a, b, number, weights: np.where(weights > 0.1, a, b * number),
    lambda a, b, number, weights: a / (1 + abs(b)),
    lambda a, b, number, weights: np.conj(a) * np.exp(-abs(b)) + weights,
    lambda a, b, number, weights: b * np.tanh(a.real) / 2,
    lambda a, b, number, weights: np.zeros_like(a) + number * weights,
]


def draw_steps(rng):
    kinds = ["transform"] * 5 + ["map"] * 5 + ["sum", "max", "min", "stack", "pick"]
    return [
        (draw(rng, kinds), draw(rng, list(OTHER)), draw(rng, ELEMENTWISE), *rng.geometric(0.5, 2).tolist())
        for _ in range(rng.integers(1, 16))
    ]


def interpret(steps, transform, reduce, weights, arrays, number):
    """Runs the steps on arrays that are lists of bricks. Returns the last two arrays of each side, and the numbers."""
    arrays, numbers = {side: [(0, each) for each in given] for side, given in arrays.items()}, [number]
    for kind, side, function, first, second in steps:
        (fields, a), (other_fields, b) = (arrays[side][-min(back, len(arrays[side]))] for back in (first, second))
        if kind == "transform":
            arrays[OTHER[side]].append((fields, transform(side, a)))
        elif kind == "map":
            bricks = zip(a, b, weights[side], strict=True)
            arrays[side].append((fields | other_fields, [function(x, y, numbers[-1], w) for x, y, w in bricks]))
        elif kind in ("sum", "max", "min"):
            total = reduce(side, kind, [each.real for each in a])
            numbers.append(total / (10 + abs(total)))
        elif kind == "stack" and not fields | other_fields:
            arrays[side].append((2, [np.stack(pair) for pair in zip(a, b, strict=True)]))
        elif fields:
            arrays[side].append((0, [each[first % 2] - each.sum(axis=0) / 4 for each in a]))
    return {side: [each for _, each in made[-2:]] for side, made in arrays.items()}, numbers[1:]


@pytest.fixture
def jitter(monkeypatch, comm):
    """Ranks pause at random between steps, so that one that runs ahead would be caught."""
    rng, run = np.random.default_rng(comm.rank), Executor.run

    def late(runner):
        if isinstance(runner, Allreduce):
            return runner
        return lambda arguments: (time.sleep(0.001 * (rng.random() < 0.2)), runner(arguments))

    def run_late(self, program, *rest):
        run(self, replace(program, runners=map(late, program.runners)), *rest)

    monkeypatch.setattr(Executor, "run", run_late)


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed > 2)) for seed in range(60)])
def test_random_functions(comm, devices, engine, jitter, monkeypatch, backend, seed):
    rng = np.random.default_rng([seed, comm.size, engine == "mkl"])
    if rng.random() < 0.4:
        shrink_thresholds(monkeypatch, rng)
    if backend == "cpu" and rng.random() < 0.3:
        delivery = draw(rng, [Delivery(chunks=3), Delivery(combined=True)])
        monkeypatch.setattr(PlanSpec, "delivery", property(lambda s: delivery if s.topology.groups > 1 else Delivery()))
    if seed % 3 == 2:
        monkeypatch.setattr(CpuBackend, "fuses", lambda self, step: False)  # as with a library's transforms
    monkeypatch.setattr(four_step, "LEAST_LENGTH", 16)
    shape, dtype = draw_shape(rng, 5000), draw(rng, DTYPES)
    axes = draw_axes(rng, len(shape))
    options = draw_spectral_options(rng, shape, axes)
    whole_transform = partial(spectral, shape=shape, dtype=dtype, axes=axes, norm="ortho", **options)
    shapes = {"space": shape, "spectrum": whole_transform(np.zeros(shape, dtype)).shape}
    layouts = {name: draw_layout(rng, each, comm, devices) for name, each in shapes.items()}
    transport, steps = draw(rng, [None, None, "mpi"]), draw_steps(rng)
    with distfft.plan(shape, dtype, axes=axes, norm="ortho", transport=transport, **options, **layouts) as fft:
        sides = {"space": fft.space, "spectrum": fft.spectrum}

        def local(name, whole):
            extents = whole.shape[-len(shape) :]
            keys = (
                [
                    part if extent == length else slice(None)
                    for part, extent, length in zip(brick.slices, extents, shapes[name], strict=True)
                ]
                for brick in sides[name].bricks
            )
            return [whole[..., *key].copy() for key in keys]

        def nested(name, bricks):
            return bricks if isinstance(sides[name].slices, list) else bricks[0]

        def on_ranks(name, bricks):
            return as_list((fft.forward if name == "space" else fft.inverse)(nested(name, bricks)))

        def on_whole(name, bricks):
            fields = bricks[0].reshape(-1, *shapes[name])
            result = np.array([whole_transform(each, inverse=name == "spectrum") for each in fields])
            return [result.reshape(bricks[0].shape[: -len(shape)] + result.shape[1:])]

        real = np.finfo(dtype).dtype
        weights = {name: draw_values(rng, [draw(rng, [1, n]) for n in each], real) for name, each in shapes.items()}
        own_weights = {name: local(name, each) for name, each in weights.items()}

        @fft.fuse(static=rng.random() < 0.5)
        def fused(arrays, number):
            def reduce(name, kind, bricks):
                return getattr(sides[name], kind)(nested(name, bricks))

            return interpret(steps, on_ranks, reduce, own_weights, arrays, number)

        for number in 0.5, -0.25:
            wholes = {name: [draw_values(rng, side.shape, side.dtype) for _ in "ab"] for name, side in sides.items()}
            expected, expected_numbers = interpret(
                steps,
                on_whole,
                lambda name, kind, bricks: float(getattr(np, kind)(bricks[0].astype(float))),
                {name: [each] for name, each in weights.items()},
                {name: [[whole] for whole in each] for name, each in wholes.items()},
                number,
            )
            given = {name: [local(name, whole) for whole in each] for name, each in wholes.items()}
            # A result goes over either argument, or into a new array.
            out = {
                name: [
                    given[name][place] if whole.ndim == len(shape) and rng.random() < 0.6 else None
                    for place, (whole,) in zip(rng.permutation(2), each, strict=True)
                ]
                for name, each in expected.items()
            }
            results, numbers = fused(given, number, out=(out, None))
            tolerance = 500 * np.finfo(dtype).eps
            np.testing.assert_allclose(numbers, expected_numbers, rtol=0, atol=tolerance)
            for name, side in sides.items():
                for bricks, (whole,), wanted in zip(results[name], expected[name], out[name], strict=True):
                    assert wanted is None or all(map(lambda a, b: a is b, bricks, wanted))
                    for got, part in zip(bricks, local(name, whole), strict=True):
                        assert (got.dtype, got.shape) == (side.dtype, part.shape)
                        np.testing.assert_allclose(got, part, rtol=0, atol=tolerance * max(1, abs(whole).max()))
                for bricks, whole in zip(given[name], wholes[name], strict=True):
                    if not any(bricks is each for each in out[name]):
                        np.testing.assert_equal(bricks, local(name, whole))
