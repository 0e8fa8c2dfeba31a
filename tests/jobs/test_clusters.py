"""Two hosts with a real link, a real Slurm, and the launch scripts."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from launching import DISTFFT, PYTHON, ROOT, is_mpich, mpiexec, run, succeed

PATH = f"{Path(PYTHON).parent}{os.pathsep}{os.environ['PATH']}"


def needs(*programs):
    missing = [program for program in ("unshare", "ip", *programs) if not shutil.which(program)]
    usable = not missing and subprocess.run(["unshare", "--net", "true"], check=False).returncode == 0
    return pytest.mark.skipif(not usable, reason=f"needs root and {', '.join(missing) or 'network namespaces'}")


def on_two_hosts(each, *command):
    return ["tests/cluster/two_hosts", "1gbit", each, mpiexec()[0], *command]


@pytest.mark.slow
@needs("tc")
@pytest.mark.parametrize("each", [1, 2])
def test_cases_on_two_hosts(each, tmp_path):
    (tmp_path / "cube.yaml").write_text(
        "shape: [128, 96, 130]\nround_trip: true\n"
        "matrix: {transform: [complex_forward, real_inverse], output.layout: [any, null], wire: [single, null]}"
    )
    output = succeed(on_two_hosts(each, *DISTFFT, "run", "--backend", "cpu", tmp_path, "yaml_cases/pencils.yaml"))
    assert "9 passed" in output


@pytest.mark.slow
@needs("tc")
def test_doctor_reports_each_host():
    output = succeed(on_two_hosts(1, *DISTFFT, "doctor"))
    assert ("host1, ranks: 1" in output, "host2, ranks: 1" in output) == (True, True)


@pytest.mark.slow
@needs("tc")
def test_the_network_benchmark_checks_and_reports():
    options = "32x32x32", "--only", "any,tuned,single", "--rounds", 1
    assert "predicted time" in succeed(on_two_hosts(1, PYTHON, "benchmarks/network.py", *options))


@pytest.mark.slow
@needs("sbatch", "slurmctld", "slurmd", "munged")
@pytest.mark.parametrize(
    ("matching", "case", "status", "message"),
    [
        (True, "shape: [8, 9]", 0, "(3 ranks"),
        (True, "shape: [8, 9]\ninput: {load: {python: 'die.py:f'}}", None, "Killed"),
        (False, "shape: [8, 9]", None, "distfft run -n N"),
    ],
    ids=["passes", "a rank is killed", "the wrong launcher"],
)
def test_the_slurm_script(matching, case, status, message, tmp_path):
    if not (matching or is_mpich()):
        pytest.skip("Open MPI refuses that launcher itself")
    (tmp_path / "a case.yaml").write_text(case)
    (tmp_path / "die.py").write_text(
        "import os\nif os.environ['SLURM_PROCID'] == '1': os.kill(os.getpid(), 9)\nf = lambda value, at, data: value"
    )
    sbatch = "sbatch", "--wait", "-n", 3, "-o", tmp_path / "log", "launch/slurm.sh", tmp_path / "a case.yaml"
    kind = "none" if not matching else "pmi2" if is_mpich() else "pmix"
    ended, output = run(["tests/cluster/with_slurm", *sbatch], PATH=PATH, SLURM_MPI_TYPE=kind)
    assert (ended == 0) == (status == 0), output
    assert message in (tmp_path / "log").read_text()


ON_A_TERMINAL = """
import os, pty, sys
child, terminal = pty.fork()
if not child:
    os.execvp("srun", ["srun", *sys.argv[2:], "--pty", "bash", "--norc"])
os.write(terminal, f"{sys.argv[1]}; exit\\n".encode())
try:
    while text := os.read(terminal, 4096):
        os.write(1, text)
except OSError:
    pass
sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@pytest.mark.slow
@needs("srun", "slurmctld", "slurmd", "munged")
@pytest.mark.parametrize(("tasks", "kind"), [(1, "pmi2"), (4, "pmi2"), (4, "none")])
def test_an_interactive_slurm_shell(tasks, kind, tmp_path):
    (tmp_path / "size.py").write_text(
        "import distfft\ndistfft.plan((4, 4), float)\nprint(f'size {distfft.world().size}')"
    )
    size = f"python {tmp_path}/size.py"
    typed = [size, size, "distfft run -n 2 --backend cpu", f"SLURM_OVERLAP=1 {' '.join(mpiexec()[:2])} -n 3 {size}"]
    if is_mpich() and tasks == 4:
        typed += [f"srun --overlap --mpi=pmi2 -n 4 sh -c '{size}; exit'"]
    command = [
        "tests/cluster/with_slurm",
        PYTHON,
        "-c",
        ON_A_TERMINAL,
        " && ".join(typed),
        "-n",
        tasks,
        f"--mpi={kind}",
    ]
    output = succeed(command, seconds=120, PATH=PATH)
    counts = [output.count(text) for text in ("size 1", "(2 ranks", "size 3", "size 4")]
    assert counts == [2, 1, 3, 4 * (len(typed) == 5)], output


def test_the_mpirun_script():
    flags = {} if is_mpich() else {"MPIRUN_FLAGS": "--oversubscribe"}
    output = succeed(["launch/mpirun.sh", 2, "yaml_cases/pencils.yaml"], PATH=PATH, MPIRUN=mpiexec()[0], **flags)
    assert "1 passed" in output


@pytest.mark.parametrize(
    ("script", "arguments", "expected"),
    [
        ("pbs", [], "-n|2|--bind-to|core|distfft|run|a case|"),
        ("flux", [4, 0, "a case"], "run|--nodes=3|--tasks-per-node=4|-o|"),
        ("flux", [4, 2, "a case"], "|--gpus-per-node=2|"),
    ],
)
def test_what_the_other_scripts_would_launch(script, arguments, expected, tmp_path):
    for name in "mpiexec", "flux":
        (tmp_path / name).write_text('#!/bin/sh\n[ "$1" = getattr ] && echo 3 || printf "%s|" "$@"\n')
        (tmp_path / name).chmod(0o755)
    (tmp_path / "nodes").write_text("a\nb\n")
    pbs = {"PBS_O_WORKDIR": ROOT, "PBS_NODEFILE": tmp_path / "nodes", "CASE": "a case"}
    output = succeed([f"launch/{script}.sh", *arguments], PATH=f"{tmp_path}{os.pathsep}{PATH}", **pbs)
    assert expected in output
    assert output.endswith("distfft|run|a case|")
