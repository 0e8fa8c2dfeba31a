"""Users' suites under `mpiexec pytest --with-mpi`."""

from xml.etree import ElementTree

import pytest
from launching import PYTHON, run

HEAD = """
import numpy as np, pytest, distfft
comm = distfft.world()
last = comm.rank == comm.size - 1

def transform(comm=None):
    with distfft.plan((6, 4), complex, comm=comm, engine="scipy") as fft:
        whole = fft.spectrum.gather(fft.forward(fft.space.scatter(np.ones((6, 4)))))
    assert whole is None or whole[0, 0] == 24
"""
SUITE = """
@pytest.fixture(scope="module")
def pair():
    transform(pair := comm.Split(comm.rank > 0))
    return pair

@pytest.fixture
def fragile():
    assert not last, "no mesh"
    yield
    transform()

@pytest.fixture
def messy():
    yield
    assert not last, "no cleanup"

def test_fails_while_others_wait():
    print("said on", comm.rank)
    assert not last, "the last rank's own trouble"
    transform()

def test_fails_while_others_wait_on_two_communicators(pair):
    assert not last
    transform(pair if comm.rank else comm)

def test_fails_while_others_make_their_first_call_on_a_communicator():
    own = comm.Dup()
    assert not last, "before the plan"
    transform(own)

def test_fails_while_others_expect_an_error():
    assert comm.rank
    for _ in range(3):
        with pytest.raises(distfft.DistFFTError):
            transform()

def test_fails_after_others_have_freed_their_communicator():
    transform(own := comm.Dup())
    assert not last
    own.Free()

def test_fails_differently():
    assert comm.rank == 0, f"trouble {comm.rank}"

def test_fails_by_returning_early():
    if not last:
        transform()

def test_error_in_setup(fragile):
    comm.Barrier()

def test_error_in_teardown(messy):
    pass

def test_skipped_on_one_rank():
    if last:
        pytest.skip("no GPU here")
    transform()

@pytest.mark.xfail(strict=True)
def test_skipped_as_expected_to_fail():
    assert not last

@pytest.mark.skipif(not last, reason="serial")
def test_fails_on_the_only_rank_that_runs_it():
    assert False

@pytest.mark.skipif(not last, reason="serial")
def test_passes_on_the_only_rank_that_runs_it():
    pass

@pytest.fixture(scope="module")
def shared():
    transform()

@pytest.mark.skipif(last, reason="not here")
def test_skipped_before_a_shared_fixture(shared):
    pass

def test_passes_with_that_fixture(shared):
    transform()

@pytest.mark.parametrize("word", ["a", "b", "c"][:: -1 if last else 1])
def test_passes_in_step(pair, word):
    assert set(comm.allgather(word)) == {word}
    transform(pair)
    transform()
"""


def run_suite(folder, text, *options, ranks=2):
    (folder / "test_own.py").write_text(HEAD + text)
    # By its module, so that it need not be installed.
    plugins = ["-p", "pytest_mpi", "-p", "pytest_distfft"]
    command = [PYTHON, "-m", "pytest", "--with-mpi", *plugins, "--junitxml=out.xml", *options]
    return run(command, ranks=ranks, cwd=folder, seconds=120, PYTEST_DISABLE_PLUGIN_AUTOLOAD=1)


def test_a_failure_on_any_rank_fails_that_test_alone(tmp_path):
    status, output = run_suite(tmp_path, SUITE, ranks=3)
    assert (status, output.count("test session starts"), output.count(" passed")) == (1, 1, 1), output
    cases = {case.get("name"): list(case) for case in ElementTree.parse(tmp_path / "out.xml").iter("testcase")}
    tags = {"fails": ["failure"], "error": ["error"], "skipped": ["skipped"], "passes": []}
    assert len(cases) == 18
    assert {name: [child.tag for child in case] for name, case in cases.items()} == {
        name: tags[name.split("_")[1]] for name in cases
    }, output
    (failure,) = cases["test_fails_while_others_wait"]
    assert failure.get("message").startswith("rank 2: AssertionError: the last rank's own trouble")
    assert ("assert not last" in failure.text, "disagree" in failure.text, "said on 2" in output) == (True, False, True)
    assert all(f"trouble {rank}" in cases["test_fails_differently"][0].text for rank in (1, 2))


def test_a_rank_that_waits_in_mpi_itself_ends_the_job_with_the_traceback(tmp_path):
    text = "def test_stuck():\n    assert not last, 'the cause'\n    comm.Barrier()"
    status, output = run_suite(tmp_path, text, "-o", "distfft_grace=0.5")
    assert (status != 0, "AssertionError: the cause" in output, "rank 1 failed" in output) == (True, True, True)


@pytest.mark.slow
def test_the_reason_for_ending_a_job_is_not_captured(tmp_path):
    text = "import scipy.fft\nif last: scipy.fft.fft = lambda *_, **__: 1 / 0\ndef test_midway(): transform()"
    status, output = run_suite(tmp_path, text)
    assert (status != 0, "rank 1 failed during" in output, "ZeroDivisionError" in output) == (True, True, True), output


LATER = "\ndef test_later():\n    transform()"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "options", "expected", "message"),
    [
        (LATER, [], 0, "1 passed"),
        ("def test_first():\n    assert not last" + LATER, ["-x"], 1, "1 failed in"),
        ("if last:\n    import absent\ntransform()" + LATER, [], 2, "1 error"),
        ("if last:\n    import absent" + LATER, [], 2, "No module named 'absent'"),
        ("if last:\n    def test_own(): pass" + LATER, [], 4, "only some have ['test_own.py::test_own']"),
        (
            "def test_exit():\n    if last:\n        pytest.exit('enough')\n    transform()" + LATER,
            [],
            2,
            "rank 1 has left",
        ),
        (
            "def test_sub(subtests):\n    with subtests.test():\n        assert not last" + LATER,
            [],
            1,
            "1 failed, 1 passed",
        ),
    ],
    ids=["passing", "-x", "import error while others wait", "import error", "other tests", "exit", "subtests"],
)
def test_one_exit_status(tmp_path, text, options, expected, message):
    status, output = run_suite(tmp_path, text, *options)
    assert (status, message in output) == (expected, True), output
