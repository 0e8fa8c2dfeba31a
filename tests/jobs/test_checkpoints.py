"""Real jobs that are killed or run out of room while they write, and that restart."""

import os
import signal
import subprocess
import sys
import time

import h5py
import numpy as np
import pytest
from launching import PYTHON, is_alive, mpiexec, run, slow, succeed, until

# Adds steps to a series, and replaces a checkpoint beside it. Given a seed, each write has a random limit on size.
WRITER = """
import itertools, os, pathlib, random, resource, sys, distfft, distfft.files as files
side, file = distfft.plan((32, 32), float).space, sys.argv[1]
pathlib.Path(f"{file}.{side.comm.rank}.pid").write_text(str(os.getpid()))
rng, u, first = random.Random(0), side.empty(), int(sys.argv[2])
for step in range(first, first + 60) if sys.argv[3:] else itertools.count(first):
    u[...] = step
    if sys.argv[3:]:
        rank, room = rng.randrange(2), side.comm.bcast(os.path.getsize(file)) + rng.randrange(-2000, 60000)
        resource.setrlimit(resource.RLIMIT_FSIZE, (room if rank == side.comm.rank else -1, -1))
    try:
        for group in step, "latest":
            files.write(side, {"u": u, "v": u}, f"{file}:/{group}", attrs={"t": step})
    except distfft.DistFFTError as error:
        assert "File too large" in str(error), error
        print("full", flush=True)
    else:
        if side.comm.rank == 0:
            print("wrote", step, flush=True)
"""


def check(file, output):
    """Every group is whole, and none that was reported is missing."""
    written = [line.split()[1] for line in output.splitlines() if line.startswith("wrote ")]
    with h5py.File(file) as stored:
        assert stored.keys() >= {*written, "latest"}
        assert stored["latest"].attrs["t"] >= int(written[-1])
        for group in stored.values():
            assert (np.array([group["u"], group["v"]]) == group.attrs["t"]).all()


@pytest.mark.parametrize("kills", [1, slow(16)])
def test_a_kill_at_a_random_moment_keeps_every_earlier_step(tmp_path, kills):
    file, output, rng = tmp_path / "run.h5", "", np.random.default_rng(kills)
    for number in range(kills):
        command = [*mpiexec(), "-n", "2", PYTHON, "-c", WRITER, file, str(10**6 * number)]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True) as job:
            output += job.stdout.readline() + job.stdout.readline()
            ranks = [int((tmp_path / f"run.h5.{rank}.pid").read_text()) for rank in range(2)]
            time.sleep(rng.uniform(0, 0.1))
            os.kill(ranks[number % 2], signal.SIGKILL)
            output += job.stdout.read()
        until(lambda ranks=ranks: not any(map(is_alive, ranks)))
        check(file, output)


def test_a_disk_that_fills_at_a_random_byte_keeps_every_earlier_step(tmp_path):
    h5py.File(file := tmp_path / "run.h5", "w").close()
    output = succeed([PYTHON, "-c", WRITER, file, 0, "limited"], ranks=2)
    assert min(output.count("full"), output.count("wrote")) > 10
    check(file, output)
    assert not list(tmp_path.glob(".*"))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("ranks", [1, slow(2)])
def test_a_large_brick_is_never_copied(tmp_path, ranks):
    program = """
import pathlib, h5py, numpy as np, distfft, distfft.files as files
files.MOST_REREADS = 1
side = distfft.plan((256, 256, 128 * distfft.world().size), float, space=distfft.Grid(1, 1, -1)).space
def peak():
    return 1024 * int(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
u = np.ones(side.local_shape[::-1]).T
before, stored = peak(), {"u.npy": None, "single.npy": "f4", "u.h5": "f4"}
for name, dtype in stored.items():
    files.write(side, u, name, dtype=dtype)
writing = (peak() - before) / u.nbytes
assert all(files.read(side, name).min() == 1 for name in stored)
print(f"{max(writing, (peak() - before) / u.nbytes - 1)} ", end="")
"""
    assert max(map(float, succeed([PYTHON, "-c", program], ranks=ranks, cwd=tmp_path).split())) < 0.3


@pytest.mark.slow
def test_taylor_green_restarts_on_other_ranks(tmp_path):
    command = [PYTHON, "examples/taylor_green.py", 16, "--checkpoint", tmp_path / "flow.h5"]
    succeed([*command, "--steps", 4, "--every", 3], ranks=2)
    output = succeed([*command, "--restart", tmp_path / "flow.h5"], ranks=1)
    assert ("6 steps" in output, "verified" in output) == (True, True)
    with h5py.File(tmp_path / "flow.h5") as file:
        assert (list(file), file["checkpoint"].attrs["step"]) == (["10", "3", "4", "checkpoint"], 10)
    assert (tmp_path / "flow.xdmf").exists()


@pytest.mark.slow
def test_taylor_green_refuses_a_checkpoint_of_another_grid(tmp_path):
    succeed([PYTHON, "examples/taylor_green.py", 16, "--steps", 1, "--checkpoint", tmp_path / "flow.h5"])
    status, output = run([PYTHON, "examples/taylor_green.py", 24, "--dealias", "--restart", tmp_path / "flow.h5"])
    assert (status, "is for the grid [16, 16, 16]" in output) == (1, True)
