"""Faults that need a job of their own."""

import re

import pytest
from launching import PYTHON, is_alive, run, slow, succeed, until

PLAN = "import numpy as np, distfft\nrank = distfft.world().rank\nfft = distfft.plan((16, 8), complex)\n"
TRANSFORM = "fft.forward(np.ones_like(fft.space.empty()))\n"
NEW_CALLBACK = (
    PLAN
    + "y = fft.forward(np.ones_like(fft.space.empty()), load=lambda value, at, data: value * at.index[1])\n"
    + "assert np.allclose(y, np.fft.fftn(np.indices((16, 8))[1])[fft.spectrum.slices])\n"
)


@pytest.mark.parametrize("inside_with", [slow(False), True])
def test_an_uncaught_exception_on_one_rank_ends_the_job(inside_with):
    block = (
        f"{'with fft' if inside_with else 'if True'}:\n  if rank == 1: raise ValueError('lost my mesh')\n  {TRANSFORM}"
    )
    status, output = run([PYTHON, "-c", PLAN + block], ranks=3, seconds=120)
    assert status != 0
    assert "Traceback" in output
    assert "ValueError: lost my mesh" in output


@pytest.mark.parametrize(
    "leaving", [slow("sys.exit()"), "sys.exit('no more input')", slow("MPI.Finalize(); sys.exit()")]
)
def test_a_rank_that_exits_alone_ends_the_job(leaving):
    program = f"{PLAN}{TRANSFORM}import sys\nfrom mpi4py import MPI\nif rank == 1: {leaving}\n{TRANSFORM}"
    status, output = run([PYTHON, "-c", program], ranks=3, seconds=120)
    assert status != 0
    assert "rank 1 has exited" in output
    assert "no more input" in output or "no more input" not in leaving


@pytest.mark.slow
def test_an_exit_with_status_0_under_mpi4pys_runner_ends_the_job():
    program = f"{PLAN}import sys\nif rank == 1: sys.exit()\n{TRANSFORM}"
    status, output = run([PYTHON, "-m", "mpi4py", "-c", program], ranks=2, seconds=120)
    assert (status != 0, "rank 1 has exited" in output) == (True, True)


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ("os.kill(os.getpid(), 9)", "signal 9"),
        slow("raise ValueError('lost')", "lost"),
        slow("sys.exit(3)", "has exited"),
    ],
)
def test_a_failed_job_leaves_no_process_and_no_shared_memory(ending, cause, tmp_path):
    shared = tmp_path / "shared"
    shared.mkdir()
    note = f"import os, sys\nopen(f'{tmp_path}/{{os.getpid()}}.pid', 'w').close()\n"
    program = f"{note}{PLAN}assert 'shared memory' in fft.explain()\n{TRANSFORM}if rank == 1: {ending}\n{TRANSFORM}"
    status, output = run([PYTHON, "-c", program], ranks=3, seconds=120, DISTFFT_SHM_DIR=shared)
    assert (status != 0, cause in output) == (True, True), output
    processes = [int(file.stem) for file in tmp_path.glob("*.pid")]
    until(lambda: not any(map(is_alive, processes)))
    assert (len(processes), list(shared.iterdir())) == (3, [])


@pytest.mark.parametrize(
    ("program", "environment", "message"),
    [
        slow(PLAN.replace("complex", "complex, timeout=8") + "LATE" + TRANSFORM, {}, "8 s in forward"),
        (PLAN.replace("fft =", "LATEfft ="), {"DISTFFT_TIMEOUT": 2}, "2 s in its first call"),
    ],
    ids=["a transform", "the first plan"],
)
def test_a_timeout_names_the_ranks_that_never_arrived(program, environment, message):
    program = program.replace("LATE", "import time\nif rank in (0, 2): time.sleep(1000)\n")
    status, output = run([PYTHON, "-c", program], ranks=4, seconds=120, **environment)
    assert status != 0
    assert re.search(f"{message}.*; ranks 0, 2 never arrived", output), output


@pytest.mark.slow
def test_a_timeout_names_a_rank_that_stalls_while_data_is_moving():
    stall = "import scipy.fft, time\nif rank == 1: scipy.fft.fft = lambda *args, **options: time.sleep(1000)\n"
    again = "fft = distfft.plan((16, 8), complex, timeout=3)\n"
    status, output = run([PYTHON, "-c", PLAN + TRANSFORM + again + stall + TRANSFORM], ranks=3, DISTFFT_ENGINE="scipy")
    assert (status != 0, "rank 1 never arrived" in output) == (True, True), output


@pytest.mark.parametrize(
    "accident",
    ["os.fsync = lambda _: os.kill(os.getpid(), 9)", slow("resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))")],
    ids=["kill", "no room"],
)
def test_an_accident_while_writing_leaves_the_earlier_file(accident, tmp_path):
    (file := tmp_path / "result.npy").write_bytes(b"earlier")
    program = f"""
import os, resource, distfft.files
side = distfft.plan((64, 64), float).space
if distfft.world().rank == 1:
    {accident}
print("writing", flush=True)
distfft.files.write(side, side.empty(), {str(file)!r})
"""
    status, output = run([PYTHON, "-c", program], ranks=2)
    assert (status != 0, "writing" in output, file.read_bytes()) == (True, True, b"earlier")


@pytest.mark.slow
def test_a_message_past_2_to_the_31_elements():
    program = (
        "import numpy as np, distfft\nfrom distfft.transport.messages import Region, exchange\n"
        "comm, data, marks = distfft.world(), np.zeros(2**31 + 5, np.uint8), [0, 2**30, 2**31 - 1, 2**31 + 4]\n"
        "data[marks] = 7 * comm.rank\n"
        "exchange(comm, *[[Region.of(1 - comm.rank, data)], []][:: 1 if comm.rank else -1])\n"
        "print(np.flatnonzero(data).tolist() == marks)"
    )
    assert succeed([PYTHON, "-c", program], ranks=2).count("True") == 2


@pytest.mark.parametrize("environment", [{}, slow({"DISTFFT_SHM_DIR": "/nowhere"})], ids=["flags", "messages"])
def test_the_others_may_catch_an_exit_and_go_on(environment):
    attempt = f"  try: {TRANSFORM}  except distfft.DistFFTError as error: print(error)\n"
    program = f"{PLAN}for _ in range(2 * (rank != 1)):\n{attempt}"
    assert succeed([PYTHON, "-c", program], ranks=3, seconds=120, **environment).count("rank 1 has exited") == 4


@pytest.mark.parametrize("last_act", [slow("pass"), "MPI.Finalize()", slow("comm.Free()")])
def test_ranks_may_finish_in_their_own_ways(last_act):
    program = f"{PLAN}from mpi4py import MPI\ncomm = MPI.COMM_WORLD.Dup()\ndistfft.plan((4, 4), float, comm=comm)\n"
    assert "done" in succeed([PYTHON, "-c", f"{program}if rank == 0: print('done'); {last_act}"], ranks=3, seconds=120)


@pytest.mark.parametrize(
    ("runner", "ending"), [([], "raise ValueError"), slow(["-m", "mpi4py"], "raise SystemExit(3)")]
)
def test_an_abort_does_not_wait_for_ranks_in_their_own_messages(runner, ending):
    program = f"{PLAN}if rank == 1: {ending}\ndistfft.world().Barrier()"
    assert run([PYTHON, *runner, "-c", program], ranks=2, seconds=120)[0] != 0


def test_a_caught_exception_never_aborts():
    logging = "print('caught'); import sys; sys.excepthook(*sys.exc_info())"
    program = f"{PLAN}try: fft.forward(np.ones(rank))\nexcept distfft.DistFFTError: {logging}\n{TRANSFORM}"
    assert succeed([PYTHON, "-c", program], ranks=2).count("caught") == 2


@pytest.mark.slow
@pytest.mark.parametrize(("context", "hooked"), [("0", False), ("", True)])
def test_the_hook_can_be_turned_off(context, hooked):
    program = PLAN + f"import sys; assert (sys.excepthook is not sys.__excepthook__) == {hooked}"
    succeed([PYTHON, "-c", program], ranks=2, DISTFFT_ABORT=context)


def test_a_failure_while_data_is_moving_ends_the_job():
    sabotage = "import scipy.fft\nif rank == 1: scipy.fft.fft = lambda *args, **options: 1 / 0\n"
    program = f"{PLAN}{sabotage}try: {TRANSFORM}except Exception: pass"
    status, output = run([PYTHON, "-c", program], ranks=2, seconds=120, DISTFFT_ENGINE="scipy")
    assert status != 0
    assert "rank 1 failed during" in output
    assert "ZeroDivisionError" in output


@pytest.mark.parametrize("others", ["check()", slow("communicator.node_barrier()")])
def test_one_ranks_own_distfft_error_after_a_check_ends_the_job(others):
    program = f"""
import distfft
from distfft.transport.communicator import Communicator
communicator = Communicator.of(None)
def check():
    with communicator.check_collectively("a call"):
        pass
try:
    with communicator.call("a call"):
        check()
        if communicator.rank == 1:
            raise distfft.DistFFTError("the device is lost")
        {others}
except Exception:
    pass
"""
    status, output = run([PYTHON, "-c", program], ranks=2, seconds=120)
    assert (status != 0, "rank 1 failed during a call" in output, "device is lost" in output) == (True,) * 3, output


def test_a_launcher_from_another_mpi_is_refused():
    # What such a launcher leaves behind: a one-rank world, and its own idea of the job's size.
    status, output = run([PYTHON, "-c", PLAN], SLURM_STEP_NUM_TASKS=4)
    assert status != 0
    assert "started 4 processes" in output
    assert "distfft run -n N" in output


@pytest.mark.slow
def test_eight_ranks_fill_an_empty_cache_and_survive_a_useless_one(tmp_path):
    cache = tmp_path / "cache"
    succeed([PYTHON, "-c", NEW_CALLBACK], ranks=8, seconds=600, DISTFFT_CACHE_DIR=cache)
    compiled = {file: file.stat().st_mtime_ns for file in cache.rglob("*.code")}
    assert compiled

    succeed([PYTHON, "-c", NEW_CALLBACK], ranks=8, DISTFFT_CACHE_DIR=cache)
    assert {file: file.stat().st_mtime_ns for file in cache.rglob("*.code")} == compiled

    # Permissions do not bind root, so writing is refused from inside.
    read_only = (
        "import sys\n"
        "def refuse(event, args):\n"
        f"    if event == 'open' and str(args[0]).startswith({str(cache)!r}) and args[2] & 3:\n"
        "        raise OSError(30, 'Read-only file system')\n"
        "sys.addaudithook(refuse)\n"
    )
    succeed(
        [PYTHON, "-c", read_only + NEW_CALLBACK.replace("value *", "0 +")],
        ranks=8,
        seconds=600,
        DISTFFT_CACHE_DIR=cache,
    )
    assert set(cache.rglob("*.code")) == set(compiled)

    for file in compiled:
        file.write_bytes(file.read_bytes()[:100])
    succeed([PYTHON, "-c", NEW_CALLBACK], DISTFFT_CACHE_DIR=cache)
