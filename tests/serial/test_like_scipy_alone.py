"""`distfft.fft` on one process: no MPI, SciPy's types and errors, and a part of SciPy's own tests."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import scipy.fft
import scipy.signal
from drawing import assert_close, draw_values

import distfft.fft

TESTS = Path(__file__).parents[1]
WITHOUT_MPI = """
import sys, numpy as np, distfft
x = np.ones((6, 8))
assert distfft.fft.fftshift(distfft.fft.rfft2(x, workers=-1))[3, 2] == 48
assert np.isclose(distfft.fft.fftconvolve(x, x).max(), 48)
with distfft.plan(x.shape, float, comm=distfft.NO_MPI, tune=True) as fft:
    assert fft.space.sum(fft.space.scatter(x)) == fft.spectrum.gather(fft.forward(x))[0, 0]
print([name for name in sys.modules if name.startswith(("mpi4py", "scipy"))])
"""


def test_neither_mpi_nor_scipy_is_loaded():
    assert subprocess.check_output([sys.executable, "-c", WITHOUT_MPI], text=True) == "[]\n"


@pytest.mark.parametrize("dtype", "?bqefdgFDGO")
@pytest.mark.parametrize("name", ["fft", *(pytest.param(name, marks=pytest.mark.slow) for name in ("irfft", "dst"))])
def test_types(name, dtype):
    x = np.arange(6).astype(dtype)
    result, expected = getattr(distfft.fft, name)(x), getattr(scipy.fft, name)(x)
    assert result.dtype == expected.dtype
    assert_close(result, expected, 2 * expected)


@pytest.mark.parametrize(
    ("name", "x", "options"),
    [
        ("fft", [], {}),
        ("fft", 1.0, {}),
        ("fft", [1, 2], {"n": 0}),
        ("fft", [1, 2], {"n": 2.5}),
        ("fft", [1, 2], {"axis": 1}),
        ("fft", [1, 2], {"norm": "none"}),
        ("fft", [1, 2], {"workers": 0}),
        ("fft", [1, 2], {"plan": 1}),
        ("fft", ["a"], {}),
        ("fft2", [1, 2], {}),
        ("fftn", [[1, 2]], {"axes": (1, -1)}),
        ("fftn", [[1, 2]], {"s": (2,), "axes": (0, 1)}),
        ("fftn", [[1, 2]], {"s": (2, 2, 2)}),
        ("rfft", [1j], {}),
        ("rfftn", [1], {"axes": ()}),
        ("irfft", [1], {}),
        ("dct", [1, 2], {"type": 5}),
    ],
    ids=str,
)
def test_errors_are_of_scipys_classes(name, x, options):
    with pytest.raises((ValueError, TypeError, IndexError, NotImplementedError)) as expected:
        getattr(scipy.fft, name)(x, **options)
    with pytest.raises(expected.type):
        getattr(distfft.fft, name)(x, **options)


def test_masked_elements_are_refused():
    with pytest.raises(ValueError, match="masked"):
        distfft.fft.fft(np.ma.masked_equal([1, 2], 2))


def test_results_are_apart_also_in_threads():
    inputs = draw_values(np.random.default_rng(0), (40, 64), complex)
    with ThreadPoolExecutor(4) as pool:
        assert_close(np.array(list(pool.map(distfft.fft.ifft, inputs))), np.fft.ifft(inputs))


def test_as_a_back_end_of_scipy():
    distfft.fft.clear_cache()
    x = np.arange(8.0)
    with scipy.fft.set_backend(distfft.fft):
        assert_close(scipy.signal.hilbert(x).real, x)
        assert scipy.fft.fft(x.astype(np.longdouble)).dtype == np.clongdouble
    assert any(key[1:3] == ((8,), np.dtype(complex)) for key in distfft.fft.cache._entries)


@pytest.mark.slow
def test_a_part_of_scipys_own_tests(tmp_path):
    modules = [
        "scipy.fft.tests.test_basic",
        "scipy.fft.tests.test_real_transforms",
        "scipy.signal.tests.test_signaltools",
    ]
    chosen = (
        "(TestFFT and not (Thread or identity or ifft or axes or many or random or long)) or orthogonalize or AllFreq"
    )
    command = [sys.executable, "-m", "pytest", "-q", "-p", "in_place_of_scipy", "-p", "no:distfft", "-k", chosen]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (TESTS, Path(distfft.__file__).parents[1])))}
    run = subprocess.run(
        [*command, "--pyargs", *modules], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout
    assert int(run.stdout.rpartition(" passed")[0].split()[-1]) > 100
