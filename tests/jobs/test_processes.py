"""Importing, ranks that end before their first plan, and forked children."""

import pytest
from launching import PYTHON, is_mpich, run, slow, succeed

RANK = "import os, sys, time, distfft\nrank = int(os.environ.get('PMI_RANK') or os.environ['PMIX_RANK'])\n"
STARTS = {"before MPI": "", "after mpi4py": "from mpi4py import MPI\n", "after world": "distfft.world()\n"}
PLAN = "distfft.plan((8, 8), complex)\n"


def test_modules_are_imported_lazily_and_without_mpi():
    program = """
import sys, distfft
names = "files", "service", "testing"
assert not any(f"distfft.{name}" in sys.modules for name in names) and set(names) <= set(dir(distfft))
assert all(getattr(distfft, name) is sys.modules[f"distfft.{name}"] for name in names)
assert "mpi4py" not in sys.modules and not hasattr(distfft, "nothing")
"""
    succeed([PYTHON, "-c", program])


@pytest.mark.parametrize(
    ("start", "ending", "message"),
    [
        ("before MPI", "raise ValueError('no mesh')", "ValueError: no mesh"),
        ("after mpi4py", "raise ValueError('no mesh')", "ValueError: no mesh"),
        ("before MPI", "sys.exit()", "rank 1 has exited"),
        slow("after mpi4py", "sys.exit('no mesh')", "rank 1 has exited"),
        slow("after world", "sys.modules['mpi4py.MPI'].Finalize(); sys.exit()", "rank 1 has exited"),
    ],
)
def test_a_rank_ends_before_the_first_plan(start, ending, message):
    if start == "before MPI" and not is_mpich():
        pytest.skip("Open MPI's launcher ends such a job itself")
    status, output = run([PYTHON, "-c", f"{RANK}{STARTS[start]}if rank == 1: {ending}\n{PLAN}"], ranks=3, seconds=120)
    assert (status != 0, message in output) == (True, True), output


@pytest.mark.slow
def test_a_rank_exits_before_the_first_plan_on_a_second_communicator():
    program = f"{RANK}{PLAN}comm = distfft.world().Dup()\nif rank == 0: distfft.plan((4,), float, comm=comm)"
    status, output = run([PYTHON, "-c", program], ranks=2, seconds=120)
    assert (status != 0, "rank 1 has exited" in output) == (True, True), output


@pytest.mark.slow
def test_a_rank_under_a_wrapper_raises_before_mpi():
    if not is_mpich():
        pytest.skip("Open MPI's launcher ends such a job itself")
    program = f"{RANK}if rank == 1: raise ValueError('no mesh')\ntime.sleep(1000)"
    status, output = run(["sh", "-c", '"$@"; exit $?', "sh", PYTHON, "-c", program], ranks=2, seconds=120)
    assert (status != 0, "no mesh" in output) == (True, True), output


def test_programs_that_only_import_leave_the_job_alone():
    """One runs before the rank's own program, and two under it, with the launcher's socket."""
    children = "".join(f"os.system(sys.executable + ' -c \"import distfft; {end}\"')\n" for end in ("pass", "1 / 0"))
    script = '"$0" -c "import distfft" && "$0" -c "$1"'
    output = succeed(["sh", "-c", script, PYTHON, f"{RANK}{PLAN}{children}{PLAN}print('done')"], ranks=2, seconds=120)
    assert output.count("done") == 2


@pytest.mark.slow
def test_ranks_that_never_plan_end_well():
    program = f"{RANK}if rank: time.sleep(1)\nprint('done')"
    assert succeed([PYTHON, "-c", program], ranks=2, seconds=120, DISTFFT_TIMEOUT=60).count("done") == 2


@pytest.mark.parametrize(
    ("start", "environment"), [(PLAN, {}), slow(PLAN, {"DISTFFT_SHM_DIR": "/nowhere"}), slow("distfft.world()\n", {})]
)
def test_a_timeout_with_one_rank_gone_and_one_stuck(start, environment):
    program = f"{RANK}distfft.world().Barrier()\n{start}if rank == 1: time.sleep(1000)"
    status, output = run([PYTHON, "-c", program], ranks=2, seconds=120, DISTFFT_TIMEOUT=3, **environment)
    assert (status != 0, "3 s in its exit; rank 1 never arrived" in output) == (True, True), output


@pytest.mark.slow
def test_a_thread_does_not_keep_a_failed_rank_alive():
    stuck = "import threading\nthreading.Thread(target=time.sleep, args=[1000]).start()\n"
    program = f"{RANK}{PLAN}{stuck}if rank == 1: raise ValueError('no mesh')\n{PLAN}"
    status, output = run([PYTHON, "-c", program], ranks=2, seconds=120)
    assert (status != 0, "no mesh" in output) == (True, True), output


FORKING = """
import multiprocessing
import numpy as np, distfft
from mpi4py import MPI

whole = np.random.default_rng(0).random((64, 64, 64)) + 0j
shared = distfft.plan(whole.shape, complex, threads=2)
alone = distfft.plan(whole.shape, complex, threads=2, comm=MPI.COMM_SELF)

def attempt(name):
    try:
        fft = {"new shared": distfft.world(), "new alone": MPI.COMM_SELF}.get(name) or globals()[name]
        if name.startswith("new"):
            fft = distfft.plan(whole.shape, complex, threads=2, comm=fft)
        result = fft.forward(fft.space.scatter(whole))
    except distfft.DistFFTError as error:
        return "refused" if "forked" in str(error) else str(error)
    return "right" if np.allclose(result, np.fft.fftn(whole)[fft.spectrum.slices]) else "wrong"

assert [attempt("shared"), attempt("alone")] == ["right"] * 2
alone._executor.is_running = True  # as while another thread is in a call
with multiprocessing.get_context("fork").Pool(2) as pool:
    outcomes = pool.map(attempt, ["alone", "new alone", "shared", "new shared"])
assert outcomes == ["right"] * 2 + ["right" if distfft.world().size == 1 else "refused"] * 2, outcomes
assert attempt("shared") == "right"
"""


@pytest.mark.parametrize("ranks", [None, 2])
def test_a_forked_child_gets_right_values_on_one_rank_and_a_refusal_on_several(ranks):
    succeed([PYTHON, "-c", FORKING], ranks=ranks, seconds=120)
