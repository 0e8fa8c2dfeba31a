import json
import re
from xml.etree import ElementTree

import pytest
from launching import DISTFFT, PYTHON, ROOT, run, slow, succeed

FIELDS = {"name", "status", "l2_error", "linf_error", "ranks", "backend", "seconds", "message"}
CASES = {
    "good": "shape: [6, 5]",
    "bad": "shape: [6, 5]\nprecission: single",
    "wrong": "shape: [6, 5]\nexpect: layout_error",
    "nan": "shape: [6, 5]\ninput: {load: {python: 'own.py:spoil'}}",
    "unchecked": "shape: [6, 5]\nvalidate: none",
    "no_function": "shape: [6, 5]\ninput: {load: {python: 'own.py:absent'}}",
    "conflict": (ROOT / "yaml_cases/conflict.yaml").read_text().replace("expect: callback_conflict", ""),
}


@pytest.fixture(autouse=True)
def _without_gpus(monkeypatch):
    for name in "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "HIP_ON_CPU_DEVICES":
        monkeypatch.setenv(name, "")


@pytest.fixture
def folder(tmp_path):
    for name, text in CASES.items():
        (tmp_path / f"{name}.yaml").write_text(text)
    (tmp_path / "own.py").write_text("def spoil(value, at, data):\n    return value / at.index[0]\n")
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["auto", "scipy"])
def test_the_shipped_cases_pass(tmp_path, engine):
    succeed([*DISTFFT, "run", "-n", 4, "yaml_cases", "--json", tmp_path / "out.json"], DISTFFT_ENGINE=engine)
    results = json.loads((tmp_path / "out.json").read_text())
    assert len(results) >= 12
    assert {(result["status"], result["ranks"]) for result in results} == {("passed", 4)}
    assert all(result.keys() >= FIELDS for result in results)


@pytest.mark.parametrize("ranks", [None, slow(3)])
def test_the_built_in_case(ranks, tmp_path):
    assert f"passed    built-in ({ranks or 1} rank" in succeed([*DISTFFT, "run"], ranks=ranks, cwd=tmp_path)


@pytest.mark.parametrize(
    ("names", "statuses", "exit_status", "message"),
    [
        (["unchecked", "good"], ["unchecked", "passed"], 0, "validate is none"),
        (["bad", "missing", "good"], ["error", "error", "passed"], 2, "bad.yaml:2: precission: unknown key"),
        (
            ["conflict", "no_function", "good"],
            ["error", "error", "passed"],
            2,
            "Conflicting load callbacks for device 0",
        ),
        (["bad", "wrong", "nan"], ["error", "failed", "failed"], 1, "NaN"),
    ],
)
def test_exit_status_and_later_cases(folder, names, statuses, exit_status, message):
    command = [*DISTFFT, "run", *(f"{name}.yaml" for name in names), "--json", "out.json"]
    status, output = run(command, ranks=2, cwd=folder)
    assert (status, "Traceback" in output) == (exit_status, False), output
    assert message in output
    assert [result["status"] for result in json.loads((folder / "out.json").read_text())] == statuses


@pytest.mark.parametrize("destination", ["good.yaml", slow("absent/out.json"), slow(".")])
def test_json_is_checked_before_the_run_and_never_replaces_a_case(folder, destination):
    status, output = run([*DISTFFT, "run", "--json", destination], cwd=folder)
    assert (status, "--json" in output, "passed" in output) == (2, True, False)
    assert (folder / "good.yaml").read_text() == CASES["good"]


def test_cases_that_share_an_output_are_refused_before_any_runs(tmp_path):
    (tmp_path / "case.yaml").write_text("shape: [4]\noutput: {file: out.npy}\nmatrix: {norm: [ortho, none]}")
    status, output = run([*DISTFFT, "run", tmp_path])
    assert (status, "would overwrite the output of" in output, (tmp_path / "out.npy").exists()) == (2, True, False)
    assert "1 passed" in succeed([*DISTFFT, "run", tmp_path, "-k", "ortho"])


@pytest.mark.slow
def test_a_report_to_redirected_output_keeps_the_log(tmp_path):
    (tmp_path / "log").write_text("earlier\n")
    run(["sh", "-c", '"$@" >> log', "sh", *DISTFFT, "run", "--token", "bad", "--json", "/dev/stdout"], cwd=tmp_path)
    assert re.fullmatch(r'earlier\n.*1 error\n.*"status": "error".*', (tmp_path / "log").read_text(), re.S)


def test_a_run_outlasts_its_standard_output(folder):
    command = ["sh", "-c", '"$@" > /dev/full', "sh", *DISTFFT, "run", "good.yaml", "--json", "out.json"]
    status, output = run(command, cwd=folder)
    assert (status, "cannot write to standard output" in output) == (2, True)
    assert json.loads((folder / "out.json").read_text())[0]["status"] == "passed"


def test_junit_and_a_filter(folder):
    (folder / "odd.yaml").write_text('shape: [4]\nname: "o <&\\0\\ud800>"')
    status, _ = run([*DISTFFT, "run", ".", "-k", "*o*", "--junit", "report.xml"], cwd=folder)
    cases = {
        case.get("name"): [child.tag for child in case]
        for case in ElementTree.parse(folder / "report.xml").iter("testcase")
    }
    assert (status, "nan" in cases) == (1, False)
    assert (cases["good"], cases["wrong"], cases["bad"], cases["o <&\\x00\\ud800>"]) == ([], ["failure"], ["error"], [])
    assert run([*DISTFFT, "run", "good.yaml", "-k", "absent"], cwd=folder)[0] == 2


@pytest.mark.slow
def test_tokens_and_converting_them(tmp_path):
    token = "real_inverse_len_6_8_half_ip_batch_2_istride_5_1_HI_ostride_10_1_R_idist_30_odist_60"
    token += "_ioffset_0_0_ooffset_0_0_CB"
    (tmp_path / "tokens.txt").write_text(f"{token}\nreal_backward\n")
    status, output = run([*DISTFFT, "run", "--token", token, "--tokens", "tokens.txt"], ranks=2, cwd=tmp_path)
    assert (status, "2 passed, 1 error" in output, "tokens.txt:2: part 2 of the token" in output) == (2, True, True)
    (tmp_path / "case.yaml").write_text(succeed([*DISTFFT, "convert", "--token", token]))
    assert succeed([*DISTFFT, "convert", tmp_path]) == f"{token}\n"


@pytest.mark.slow
def test_fold_wraps_ranks_and_grids():
    assert "3 passed" in succeed([*DISTFFT, "run", "--fold", "yaml_cases/pencils.yaml", "yaml_cases/real.yaml"])


@pytest.mark.slow
def test_a_name_stays_text(tmp_path):
    (tmp_path / "case.yaml").write_text('shape: [4]\nname: "a\\npassed \\e[2J"')
    assert "a\\npassed \\x1b[2J (1 rank" in succeed([*DISTFFT, "run", tmp_path])


@pytest.mark.parametrize("backend", ["cuda", slow("rocm"), slow("rocm-native")])
def test_a_gpu_back_end_is_never_replaced_by_the_cpu(backend):
    status, output = run([*DISTFFT, "run", "--backend", backend], ranks=2)
    assert (status, f"the {backend} back end cannot run here" in output) == (2, True)


def test_launching_from_inside_a_job_is_refused():
    status, output = run([*DISTFFT, "run", "-n", 2], ranks=2)
    assert (status, "already running in one" in output) == (2, True)


def test_bench(folder):
    output = succeed([*DISTFFT, "bench", "-n", 2, "good.yaml", "--repeats", 3, "--json", "out.json"], cwd=folder)
    assert all(topic in output for topic in ("median", "GFlop/s", "stage 1", "peak memory"))
    (timing,) = json.loads((folder / "out.json").read_text())
    assert (timing["name"], timing["ranks"], "stage 1" in timing["phases"]) == ("good", 2, True)


def test_explain_needs_no_job_and_no_memory(tmp_path):
    (tmp_path / "huge.yaml").write_text("shape: [4096, 4096, 4096]")
    output = succeed([*DISTFFT, "explain", tmp_path, "--ranks", 4096], MPI4PY_LIBMPI="none")
    assert "4096 bricks of up to (1, 4096, 4096)" in output
    assert "workspace per rank" in output
    assert "2 ranks" in succeed([*DISTFFT, "explain", "yaml_cases/uneven_bricks.yaml"])
    status, output = run([*DISTFFT, "explain", "yaml_cases/uneven_bricks.yaml", "--ranks", 1])
    assert (status, "needs 2 ranks, but the job has 1" in output) == (2, True)


SLOW = "import time\ntime.sleep({})\nf = lambda value, at, data: value"


@pytest.mark.slow
def test_a_long_case_logs_plain_lines(tmp_path):
    (tmp_path / "slow.py").write_text(SLOW.format(6))
    (tmp_path / "slow.yaml").write_text("shape: [4, 4]\ninput: {load: {python: 'slow.py:f'}}")
    output = succeed([*DISTFFT, "run", "-n", 2, tmp_path])
    assert re.search(r"^\[1/1] \d+ s, filling the input: slow$", output, re.M)
    assert "\x1b" not in output


@pytest.mark.slow
def test_a_long_case_redraws_one_line_on_a_terminal(tmp_path):
    (tmp_path / "slow.py").write_text(SLOW.format(2))
    (tmp_path / "slow.yaml").write_text("shape: [4, 4]\ninput: {load: {python: 'slow.py:f'}}")
    on_terminal = [PYTHON, "-c", "import pty, sys; pty.spawn(sys.argv[1:])"]
    output = succeed([*on_terminal, *DISTFFT, "run", "-n", 2, tmp_path], TERM="xterm")
    assert output.count("\x1b[K[1/1]") > 1
    assert "1 passed" in output


def test_doctor():
    output = succeed([*DISTFFT, "doctor", "-n", 2], CXX="no-such-compiler")
    assert (output.count("ranks: 2"), output.count("ok      SciPy"), output.count("ok      all ranks")) == (2, 1, 1)
    assert "install one or set CXX" in output


@pytest.mark.slow
def test_doctor_names_a_fault():
    status, output = run([*DISTFFT, "doctor"], DISTFFT_TRANSPORT="pigeon")
    assert (status, "fault   all ranks" in output, "pigeon" in output) == (2, True, True)
    status, output = run([*DISTFFT, "doctor"], SLURM_STEP_NUM_TASKS=4)
    assert (status, "distfft run -n N" in output) == (2, True)
