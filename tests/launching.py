"""Starts jobs for the tests, and ends any that hangs."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest

from distfft.cli.launcher import launcher

ROOT = Path(__file__).parents[1]
PYTHON = sys.executable
DISTFFT = [PYTHON, "-m", "distfft"]


def slow(*values):
    """One of a test's parameter sets that a plain run leaves out."""
    return pytest.param(*values, marks=pytest.mark.slow)


@cache
def mpiexec():
    return launcher()


def is_mpich():
    return "--oversubscribe" not in mpiexec()


def run(command, *, ranks=None, seconds=300, cwd=ROOT, **environment):
    """The exit status, and both output streams as one text."""
    command = [*mpiexec(), "-n", ranks, *command] if ranks else command
    with subprocess.Popen(
        list(map(str, command)),
        cwd=cwd,
        env=os.environ | {name: str(value) for name, value in environment.items()},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as job:
        try:
            output, _ = job.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            os.killpg(job.pid, signal.SIGTERM)
            time.sleep(2)
            with suppress(ProcessLookupError):  # Open MPI's launcher can itself hang
                os.killpg(job.pid, signal.SIGKILL)
            pytest.fail(f"no end after {seconds} s:\n{job.communicate()[0]}")
    return job.returncode, output


def succeed(command, **options):
    status, output = run(command, **options)
    assert status == 0, output
    return output


def until(condition, seconds=120):
    """The limit only keeps a failure from hanging."""
    for _ in range(50 * seconds):
        if found := condition():
            return found
        time.sleep(0.02)
    pytest.fail(f"still waiting after {seconds} s")


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def run_ranks(request, folder, ranks, *arguments, prefix=(), marks="slow or not slow", **environment):
    """Runs tests under pytest-mpi, the slow ones too unless `marks` says otherwise, and notes their summary."""
    options = "--with-mpi", "-q", "--color=no", "-p", "no:cacheprovider", "-m", marks
    command = [*prefix, PYTHON, "-m", "pytest", *options, *arguments]
    log = folder / "hip_on_cpu.log"
    status, output = run(
        command, ranks=ranks, seconds=2400, PYTEST_DEBUG_TEMPROOT=folder, HIP_ON_CPU_LOG=log, **environment
    )
    summaries = re.findall(r"\d+ passed(?:, \d+ skipped)?", output)
    assert (status, len(summaries)) == (0, 1), output + (log.read_text() if log.exists() else "")
    request.node.user_properties.append(("inside", summaries[0]))
