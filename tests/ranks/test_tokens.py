"""Generated tokens run and validate, and the helpers for users' own suites fail on all ranks."""

from dataclasses import replace

import numpy as np
import pytest
from drawn_tokens import token_for

import distfft
from distfft.cases.running import Job, run_case
from distfft.cases.tokens import token_case
from distfft.testing import assert_matches, random_bricks, reference

pytestmark = pytest.mark.mpi


@pytest.mark.parametrize("seed", range(60))
def test_generated_tokens(comm, backend, devices, seed):
    token = token_for(seed, comm.size, min(devices, 2))
    result = run_case(
        replace(token_case(token, "token:1"), validate="distributed" if seed % 4 == 3 else "gather"), Job(comm, backend)
    )
    assert result.status == "passed", f"{token}: {result.message}"


def test_folding(comm, backend):
    case = token_case(token_for(3, 9, 7), "token:1")
    assert (
        "--fold" in run_case(case, Job(comm, backend)).message or "GPUs" in run_case(case, Job(comm, backend)).message
    )
    assert run_case(case, Job(comm, backend, fold=True)).status == "passed"


def test_an_assertion_takes_integers_and_halves():
    whole = np.arange(120).reshape(12, 10)
    with distfft.plan(whole.shape, float) as fft:
        assert_matches(fft.space, fft.space.scatter(whole.astype(float)), whole)
    whole = np.ones((300, 300), np.float16)  # whose sum of squares is beyond half precision
    with distfft.plan(whole.shape, np.float16) as fft, pytest.raises(AssertionError, match=r"L2 error is 7\.8e-03"):
        assert_matches(fft.space, fft.space.scatter(whole + np.float16(2**-7)), whole)


def test_an_assertion_has_the_limits_of_the_side():
    whole = np.full((8, 6), 0.1)
    with distfft.plan(whole.shape, float) as fft, pytest.raises(AssertionError, match="L2 error"):
        assert_matches(fft.space, whole[fft.space.slices].astype(np.float32), whole)
    with distfft.plan(whole.shape, np.float32) as fft, pytest.raises(distfft.DistFFTError, match="holds float64"):
        assert_matches(fft.space, whole[fft.space.slices], whole)


def test_an_assertion_names_the_worst_element_on_all_ranks(comm):
    whole = np.arange(48.0).reshape(8, 6)
    with distfft.plan(whole.shape, float, spectrum=random_bricks((8, 4), 0)) as fft:
        y, expected = fft.forward(fft.space.scatter(whole)), reference(whole)
        assert_matches(fft.spectrum, y, expected if comm.rank == 0 else None)
        assert_matches(fft.space, fft.inverse(y), reference(expected, inverse=True, real_shape=whole.shape))
        expected[5, 2] = 7
        holds = [n for n, brick in enumerate(fft.spectrum.bricks) if (expected[brick.slices] == 7).any()]
        rank, (number,) = next((rank, found) for rank, found in enumerate(comm.allgather(holds)) if found)
        with pytest.raises(AssertionError, match=rf"at \(5, 2\), in brick {number} of rank {rank}, .* should be \(7"):
            assert_matches(fft.spectrum, y, expected)
