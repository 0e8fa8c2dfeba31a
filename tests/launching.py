"""Starts jobs for the tests, and ends any that hangs."""

import os
import signal
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from distfft.cli.launcher import launcher

ROOT = Path(__file__).parents[1]
PYTHON = sys.executable
DISTFFT = [PYTHON, "-m", "distfft"]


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
            pytest.fail(f"no end after {seconds} s:\n{job.communicate()[0]}")
    return job.returncode, output


def succeed(command, **options):
    status, output = run(command, **options)
    assert status == 0, output
    return output
