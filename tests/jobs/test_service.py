import json
import os
import re
import signal
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import h5py
import numpy as np
import pytest
from launching import DISTFFT, PYTHON, mpiexec, run, succeed, until

from distfft import DistFFTError, service
from distfft.cli.main import main
from distfft.service.folder import Folder

GOOD = "shape: [6, 5]\n"
# Each rank notes that it ran the case, and then does as told.
HOOK = """
import os, pathlib, time
here = pathlib.Path(__file__)
with here.with_suffix(".log").open("a") as log:
    log.write("ran\\n")
{}
f = lambda value, at, data: value
"""
AT_GATE = "while not here.with_suffix('.gate').exists(): time.sleep(0.02)"


class Site:
    def __init__(self, path):
        self.path, self.folder, self.jobs = path, path / "the service", []

    def serve(self, ranks=2):
        command = [*mpiexec(), "-n", str(ranks), *DISTFFT, "serve", self.folder, "--backend", "cpu"]
        self.jobs.append(subprocess.Popen(command, stdin=subprocess.DEVNULL))
        return self.jobs[-1]

    def case(self, name, text=GOOD, hook=None):
        if hook is not None:
            (self.path / f"{name}.py").write_text(HOOK.format(hook))
            text = text.replace("HOOK", f"input: {{load: {{python: '{name}.py:f'}}}}")
        (self.path / f"{name}.yaml").write_text(text)
        return self.path / f"{name}.yaml"

    def submit(self, *case, **options):
        return service.submit(self.folder, self.case(*case, **options)).number

    def statuses(self, number):
        return [result.status for result in service.wait(self.folder, number, timeout=120).results]

    def runs(self, name):
        log = self.path / f"{name}.log"
        return log.read_text().count("ran") if log.exists() else 0


@pytest.fixture
def site(tmp_path):
    made = Site(tmp_path)
    yield made
    for job in made.jobs:
        job.terminate()
        job.wait()


def test_the_commands(site, tmp_path, capsys):
    def command(*arguments):
        status, streams = main(list(map(str, arguments))), capsys.readouterr()
        return status, streams.err + streams.out

    def output_of(*arguments):
        status, output = command(*arguments)
        assert status == 0, output
        return output

    good, bad, wrong = (
        site.case("good"),
        site.case("bad", "shape: x"),
        site.case("wrong", GOOD + "expect: layout_error"),
    )
    assert output_of("submit", site.folder, good, bad).splitlines()[1:] == ["1", "2"]
    assert "is cancelled" in output_of("cancel", site.folder, 2)
    assert re.search("services: none\n1 +queued .*\n2 +cancelled", output_of("status", site.folder))
    status, output = command("submit", site.folder, good, "--wait", "--timeout", 0.1)
    assert (status, "3 is still queued" in output) == (2, True)

    job = site.serve()
    for case, expected in (good, 0), (bad, 2), (wrong, 1):
        assert command("submit", site.folder, case, "--wait", "--json", tmp_path / "out.json")[0] == expected
    assert [(each["status"], each["ranks"]) for each in json.loads((tmp_path / "out.json").read_text())] == [
        ("failed", 2)
    ]
    both = site.case("both", f"{GOOD}name: chosen\n---\n{GOOD}expect: layout_error")
    output_of("submit", site.folder, both, wrong, "--wait", "-k", "cho*", "--junit", tmp_path / "out.xml")
    assert [case.get("name") for case in ElementTree.parse(tmp_path / "out.xml").iter("testcase")] == ["chosen"]
    assert "passed    good (2 ranks" in output_of("status", site.folder, 1)
    assert command("status", site.folder, 99)[0] == command("status", tmp_path / "typo")[0] == 2
    assert "stopped: 1" in output_of("stop", site.folder, "--wait")
    assert (job.wait(120), service.services(site.folder)) == (0, [])


def test_an_unusable_path_is_bad_input(site, capsys):
    folder, good, long = str(site.folder), str(site.case("good")), "x" * 300
    for arguments in [folder, long], [folder, good, "--wait", "--json", long], ["~no such user/jobs", good]:
        assert main(["submit", *arguments]) == 2
        assert capsys.readouterr().err.startswith("distfft: ")


def test_clients_start_no_mpi(site):
    program = "import sys; from distfft import service; service.submit(*sys.argv[1:]); print('mpi4py' in sys.modules)"
    assert succeed([PYTHON, "-c", program, site.folder, site.case("good")]) == "False\n"


def test_a_bad_case_fails_alone_and_a_file_runs_as_it_was_submitted(site):
    bad = [
        site.submit("syntax", "shape: [6"),
        site.submit("huge", "shape: [16384, 16384, 16384]"),
        site.submit("exits", GOOD + "HOOK", hook="raise SystemExit(3)"),
        site.submit("exits_later", GOOD + "input: {load: {python: 'exit.py:f'}}"),
        site.submit("clash", GOOD + "output: {file: out.npy}\nmatrix: {seed: [1, 2]}"),
        site.submit("damaged"),
    ]
    (site.path / "exit.py").write_text("def f(value, at, data): raise SystemExit")
    (site.folder / f"queue/{bad[-1]}.json").write_text("{")
    good = site.submit("good")
    site.case("good", "edited since")
    site.serve()
    assert site.statuses(good) == ["passed"]
    assert [site.statuses(number) for number in bad] == [["error"]] * 6


def test_a_case_with_an_unusable_file_fails_alone(site):
    with h5py.File(site.path / "loop.h5", "w") as file:
        file["u"] = h5py.SoftLink("/u")
    names = f"{'x' * 300}.npy", "loop.h5:/u", "\\ud800.npy"
    saving = GOOD + "output: {file: out.npy}"
    texts = [f'{GOOD}{side}: {{file: "{name}"}}\n---\n{saving}' for name in names for side in ("input", "output")]
    numbers = [site.submit("unusable", text) for text in texts]
    site.serve(1)
    assert [site.statuses(number) for number in numbers] == [["error", "passed"]] * 6


def test_a_kill_loses_nothing_and_a_cancel_drops_the_rest(site):
    slow, later = site.submit("slow", f"{GOOD}---\n{GOOD}HOOK\n---\n{GOOD}", hook=AT_GATE), site.submit("later")
    job = site.serve()
    until(lambda: site.runs("slow") == 2)
    assert [each.state for each in service.status(site.folder)] == ["running", "queued"]
    os.kill(service.services(site.folder)[0]["pid"], signal.SIGKILL)
    assert job.wait(120) != 0
    assert [each.state for each in service.status(site.folder)] == ["queued", "queued"]

    site.serve(3)
    until(lambda: site.runs("slow") == 5)
    assert service.cancel(site.folder, slow).state == "running"
    (site.path / "slow.gate").touch()
    assert site.statuses(later) == ["passed"]
    (record,) = service.status(site.folder, slow)
    assert (record.state, [(each.status, each.ranks) for each in record.results]) == (
        "cancelled",
        [("passed", 2), ("passed", 3)],
    )


@pytest.mark.slow
def test_a_piped_case_that_was_cut_short_after_it_had_saved(site):
    text = f"{GOOD}output: {{file: '{site.path}/mid.npy'}}\n---\n{GOOD}input: {{file: '{site.path}/mid.npy'}}"
    succeed(["sh", "-c", 'echo "$0" | "$@"', text, *DISTFFT, "submit", site.folder, "/dev/stdin"])
    np.save(site.path / "mid.npy", np.ones((6, 5), complex))
    with (folder := Folder(site.folder)).locked():
        folder.record(service.Submission(1, "/dev/stdin", "running", starts=1))
    site.serve(1)
    assert site.statuses(1) == ["passed", "passed"]


@pytest.mark.slow
def test_a_case_that_crashes_the_service_is_given_up(site):
    number = site.submit("crash", f"{GOOD}HOOK\n---\n{GOOD}", hook="os.kill(os.getpid(), 9)")
    assert all(site.serve(1).wait(120) for _ in range(3))
    site.serve(1)
    assert (site.statuses(number), site.runs("crash")) == (["error", "passed"], 3)


@pytest.mark.slow
def test_two_services_never_run_the_same_case(site):
    site.serve(1), site.serve(1)
    held = site.submit("held", GOOD + "HOOK", hook=AT_GATE)
    assert site.statuses(site.submit("overtaking")) == ["passed"]
    (site.path / "held.gate").touch()
    numbers = [held, *(site.submit(f"case{n}", GOOD + "HOOK", hook="") for n in range(60))]
    assert [site.statuses(number) for number in numbers] == [["passed"]] * 61
    assert {site.runs("held"), *(site.runs(f"case{n}") for n in range(60))} == {1}
    assert service.stop(site.folder, wait=True) == 2


@pytest.mark.slow
def test_memory_is_flat_over_a_thousand_mixed_cases(site, tmp_path, monkeypatch):
    # With a cache that other tests have partly filled, the compiler's 40 MB could first be touched after the warm-up.
    monkeypatch.setenv("DISTFFT_CACHE_DIR", str(tmp_path / "compiled"))
    rng = np.random.default_rng(0)

    def mixed():
        transform = rng.choice(["complex_forward", "complex_inverse", "real_forward", "real_inverse"])
        load = rng.choice(
            ["", f"input: {{load: {{op: multiply, scalar: {rng.uniform(1, 2)}}}}}", "oops: 1"], p=[0.5, 0.4, 0.1]
        )
        shape, precision = rng.integers(8, 33, 3).tolist(), rng.choice(["single", "double"])
        return f"shape: {shape}\ntransform: {transform}\nprecision: {precision}\n{load}\n"

    def usage_after(count):
        for number in [site.submit("mixed", "---\n".join(mixed() for _ in range(10))) for _ in range(count // 10)]:
            assert set(site.statuses(number)) <= {"passed", "error"}
        process = Path(f"/proc/{service.services(site.folder)[0]['pid']}")
        return int((process / "statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"), len(
            list(process.glob("fd/*"))
        )

    site.serve()
    (warm, warm_files), (later, later_files) = usage_after(200), usage_after(1000)
    assert later - warm < 2**24
    assert later_files - warm_files < 8


def test_only_the_owner_may_submit(site, monkeypatch):
    site.submit("good")
    assert site.folder.stat().st_mode & 0o777 == 0o700
    site.folder.chmod(0o770)
    with pytest.raises(DistFFTError, match="others have access"):
        site.submit("good")
    assert run([*DISTFFT, "serve", site.folder], ranks=2)[0] == 2
    site.folder.chmod(0o700)
    monkeypatch.setattr(os, "geteuid", lambda: site.folder.stat().st_uid + 1)
    with pytest.raises(DistFFTError, match="belongs to another user"):
        site.submit("good")


def test_other_folders_and_later_formats_are_left_alone(site):
    with pytest.raises(DistFFTError, match="holds other files"):
        service.submit(site.path, site.case("good"))
    assert [file.name for file in site.path.iterdir()] == ["good.yaml"]
    site.submit("good")
    (site.folder / "format").write_text("distfft service folder 2\n")
    with pytest.raises(DistFFTError, match="upgrade"):
        service.status(site.folder)


def test_a_folder_in_format_1_opens(site):
    result = {"name": "a", "status": "passed", "l2_error": 1e-16, "linf_error": None, "ranks": 2, "backend": "cpu"}
    result |= {"engine": "MKL", "seconds": 0.5, "message": ""}
    files = {
        "last": 2,
        "results/1.json": {"number": 1, "file": "/a.yaml", "state": "done", "results": [result], "starts": 0},
        "queue/2.json": {"file": "/b.yaml", "content": "c2hhcGU6IFs0XQ=="},
    }
    site.folder.mkdir(0o700)
    for part in "queue", "results", "services":
        (site.folder / part).mkdir()
    (site.folder / "format").write_text("distfft service folder 1\n")
    for name, value in files.items():
        (site.folder / name).write_text(json.dumps(value))
    site.serve(1)
    assert [site.statuses(number) for number in (1, 2, site.submit("good"))] == [["passed"]] * 3
