"""Launchers' variables mean what their own documents say."""

import os

import pytest

from distfft.transport import environment

TERMINAL = {"SLURM_PTY_PORT": "4000", "SLURM_PROCID": "0", "SLURM_TASK_PID": "1", "SLURM_STEP_NUM_TASKS": "4"}
PMI = {"PMI_SIZE": "4", "PMI_RANK": "0"}


@pytest.fixture
def task(tmp_path, monkeypatch):
    """The folder in /proc of Slurm's task, which is a login shell."""
    for name in os.environ:
        if name.startswith(("SLURM_", "PMI", "OMPI_", "MPI_")):
            monkeypatch.delenv(name)
    monkeypatch.setattr(environment, "PROCESSES", tmp_path)
    (tmp_path / "1/fd").mkdir(parents=True)
    (tmp_path / "1/fd/0").symlink_to(os.devnull)
    (tmp_path / "1/cmdline").write_bytes(b"/bin/bash\0-l\0")
    return tmp_path / "1"


def reading(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return environment.launched_size(), environment.is_one_of_several_ranks(), environment.in_interactive_shell()


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, (1, False, False)),
        ({"PMI_SIZE": "1"}, (1, False, False)),
        ({"PMI_SIZE": ""}, (1, False, False)),
        (PMI, (4, True, False)),
        ({"PMIX_RANK": "0"}, (1, True, False)),
        ({"PMIX_RANK": "0", "SLURM_STEP_NUM_TASKS": "1"}, (1, False, False)),
        ({"PMIX_RANK": "0", "SLURM_STEP_NUM_TASKS": "4"}, (4, True, False)),
        ({"SLURM_NTASKS": "4"}, (1, False, False)),
        ({"SLURM_STEP_NUM_TASKS": "4"}, (4, False, False)),
        ({"SLURM_STEP_NUM_TASKS": "4", "OMPI_COMM_WORLD_SIZE": "1"}, (1, False, False)),
        (TERMINAL, (1, False, True)),
        (TERMINAL | PMI, (1, False, True)),
        (TERMINAL | PMI | {"MPI_LOCALRANKID": "0"}, (4, True, False)),
        (TERMINAL | PMI | {"SLURM_PROCID": "2"}, (4, True, False)),
    ],
)
def test_variables(variables, expected, task, monkeypatch):
    assert reading(monkeypatch, variables) == expected


def test_a_program_that_is_itself_the_task_on_the_terminal_is_a_rank(task, monkeypatch):
    assert reading(monkeypatch, TERMINAL | PMI | {"SLURM_TASK_PID": str(os.getpid())}) == (4, True, False)


def test_a_script_on_the_terminal_keeps_its_rank(task, monkeypatch):
    (task / "cmdline").write_bytes(b"/bin/sh\0wrapper.sh\0")
    assert not reading(monkeypatch, TERMINAL | PMI)[2]


def test_an_srun_from_the_interactive_shell_starts_ranks(task, monkeypatch):
    (task / "fd/0").unlink()
    os.mkfifo(task / "fd/0")
    assert reading(monkeypatch, TERMINAL | PMI) == (4, True, False)
