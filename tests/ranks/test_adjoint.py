"""`Re <A x, y> = Re <x, adjoint y>`, where A is SciPy's transform of the whole array."""

import numpy as np
import pytest
from drawing import draw, draw_axes, draw_boxes, draw_shape, draw_spectral_options, draw_values, spectral
from holding import as_list, parts

import distfft
from distfft import DistFFTError
from distfft.planner.problem import KINDS, NORMS


def check_adjoints(fft, rng, axes, norm, **options):
    for of, source, target in ("forward", fft.space, fft.spectrum), ("inverse", fft.spectrum, fft.space):
        x, y = (draw_values(rng, side.shape, side.dtype) for side in (source, target))
        image = spectral(x, fft.space.shape, fft.space.dtype, axes, norm, inverse=of == "inverse", **options)
        result = fft.adjoint(parts(target, y), of=of)
        own = sum(
            np.vdot(a, np.asarray(b)).real for a, b in zip(as_list(parts(source, x)), as_list(result), strict=True)
        )
        assert abs(fft.comm.allreduce(own) - np.vdot(image, y).real) <= 1e-13 * np.linalg.norm(image) * np.linalg.norm(
            y
        )


@pytest.mark.parametrize("seed", [0, 1, 2, *range(8, 60)])
def test_random_plans(comm, seed):
    rng = np.random.default_rng([seed, comm.size])
    shape, dtype, norm = draw_shape(rng, 2000), draw(rng, [float, complex]), draw(rng, NORMS)
    axes = draw_axes(rng, len(shape))
    options, space = (
        draw_spectral_options(rng, shape, axes),
        [box.slices for box in draw_boxes(rng, shape, comm.size)[comm.rank]],
    )
    with distfft.plan(shape, dtype, axes=axes, norm=norm, space=space, spectrum="any", **options) as fft:
        check_adjoints(fft, rng, axes, norm, **options)


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["backward", "ortho"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind(kind, norm):
    options = {"kinds": (kind, "fft"), "modes": (5, 6)}
    with distfft.plan((5, 6), float, norm=norm, **options) as fft:
        check_adjoints(fft, np.random.default_rng(0), (0, 1), norm, **options)


@pytest.mark.slow
def test_a_long_real_line():
    with distfft.plan((2**17,), float) as fft:
        check_adjoints(fft, np.random.default_rng(0), (0,), "backward", kinds=["fft"], modes=[2**17])


def test_out_fields_and_a_bad_direction(comm):
    with distfft.plan((6, 4), float) as fft:
        y, out = fft.spectrum.random(0, fields=2), fft.space.empty(fields=2)
        with pytest.raises(DistFFTError, match="of must be"):
            fft.adjoint(y, of="forward" if comm.rank else "backward")
        assert fft.adjoint(y, out) is out
        np.testing.assert_array_equal(np.asarray(out[1]), np.asarray(fft.adjoint(y[1])))
