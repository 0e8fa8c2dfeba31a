"""Generated transforms against SciPy, in every shape that the model of their time might pick."""

import numpy as np
import pytest
from drawing import DTYPES, draw, draw_axes, draw_spectral_options, draw_values, seeds, spectral
from holding import assert_holds

import distfft
from distfft import Position
from distfft.gpu import folding
from distfft.gpu.kernels import access, lines, pairs, shapes, timing

pytestmark = [pytest.mark.mpi, pytest.mark.backends("cuda", "rocm")]
LENGTHS = [1, 2, 3, 6, 8, 15, 16, 17, 30, 36, 64, 67, 74, 105, 134, 240, 1024]
# A second call for an element would show.
ONLY_ONCE = """
__device__ Tdata load(Tdata* x, size_t offset, void*, void*) { return x[offset] = x[offset] * Treal(-1); }
__device__ void store(Tdata* y, size_t offset, Tdata value, void*, void*) { y[offset] += value; }
"""


@pytest.fixture
def any_shape(monkeypatch, seed):
    """Tiles, radices and blocks are drawn by lot, and even short lines are folded."""
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(timing, "cycles", lambda *arguments: rng.lognormal(0, 3))
    monkeypatch.setattr(lines, "is_long", lambda nodes: seed % 3 == 2)
    monkeypatch.setattr(folding, "LONG_LINE", 4)
    monkeypatch.setattr(folding, "LEAST_FACTOR", 2)
    monkeypatch.setattr(access, "LONGEST_TABLE", draw(rng, [0, 2**14]))
    for name, value in {
        "UNCACHED_BYTES": draw(rng, [0, 2**25]),
        "LAG_BYTES": 2**13,
        "LEAST_SLICE_BYTES": 2**11,
    }.items():
        monkeypatch.setattr(pairs, name, value)
    shapes.best_shape.cache_clear()
    yield
    shapes.best_shape.cache_clear()


def times_sum_of_indices(value, at, data):
    return value * (1 + sum(index / (64 * (axis + 1)) for axis, index in enumerate(at.index)))


@seeds(48, 3)
def test_random_tiles(any_shape, seed):
    rng, shape = np.random.default_rng(seed), (10**5,)
    while np.prod(shape) > 20_000:
        shape = tuple(draw(rng, LENGTHS) for _ in range(rng.integers(1, 4)))
    dtype, axes, norm = draw(rng, DTYPES), draw_axes(rng, len(shape)), draw(rng, ["backward", "ortho"])
    lengths = tuple(shape[axis] for axis in axes)
    options = {"kinds": ("fft",) * len(axes), "modes": lengths, "s": lengths}
    if seed % 2:
        options = draw_spectral_options(rng, shape, axes)

    def called_back(values):
        return times_sum_of_indices(values, Position(np.indices(values.shape), (), ()), {})

    choices = {"engine": "generated", "transport": draw(rng, ["ipc", "host"]), "spectrum": draw(rng, [None, "any"])}
    with distfft.plan(shape, dtype, axes=axes, norm=norm, **choices, **options) as fft:
        for inverse, run in enumerate([fft.forward, fft.inverse]):
            source, target = (fft.space, fft.spectrum)[:: -1 if inverse else 1]
            whole = draw_values(rng, source.shape, source.dtype)
            form = draw(rng, ["plain", "in place", "python", "C++"])
            x, keywords, changed = np.asarray(whole[source.slices], order=draw(rng, "CCF")), {}, np.asarray
            alike = (source.shape, source.dtype) == (target.shape, target.dtype) and not choices["spectrum"]
            if form == "python":
                keywords, changed = dict.fromkeys(["load", "store"], times_sum_of_indices), called_back
            elif form == "C++":
                keywords = {name: distfft.SourceCallback(ONLY_ONCE, name) for name in ("load", "store")}
                x, keywords["out"] = source.scatter(-whole), target.scatter(np.zeros(target.shape, target.dtype))
            elif form == "in place" and alike:
                x = keywords["out"] = source.scatter(whole)
            expected = spectral(changed(whole), shape, dtype, axes, norm, inverse=inverse, **options)
            assert_holds(target, run(x, **keywords), changed(expected))
            if form == "C++" and not (inverse and options["modes"] != options["s"]):  # or a mode may be left out
                assert_holds(source, x, whole)
