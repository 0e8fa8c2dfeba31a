"""The programs in examples/, and every example in the docs."""

import re

import numpy as np
import pytest
from launching import DISTFFT, PYTHON, ROOT, slow, succeed

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RUN_EACH = """
import runpy, sys
for program in sys.argv[1:]:
    runpy.run_path(program, run_name="__main__")
    print("ran to its end\\n", end="", flush=True)
"""


def blocks(language):
    return {
        f"{page.stem}-{number}": block
        for page in PAGES
        for number, block in enumerate(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S))
    }


@pytest.mark.parametrize(("ranks", "size"), [(3, "S"), slow(1, "S"), slow(2, "A"), slow(5, "A")])
def test_nas_ft(ranks, size):
    assert f"class {size} on {ranks} ranks: verified" in succeed([PYTHON, "examples/nas_ft.py", size], ranks=ranks)


@pytest.mark.parametrize(
    ("ranks", "arguments"), [(2, [24, "--dealias"]), slow(1, [16]), slow(3, [15, 17, 19])], ids=str
)
def test_taylor_green(ranks, arguments, tmp_path):
    command = [PYTHON, "examples/taylor_green.py", *arguments, "--picture", tmp_path / "flow.png"]
    assert "verified" in succeed(command, ranks=ranks)
    assert (tmp_path / "flow.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("ranks", [slow(1), 3])
def test_poisson_in_a_channel(ranks):
    assert "verified" in succeed([PYTHON, "examples/poisson_channel.py"], ranks=ranks)


@pytest.mark.parametrize(
    ("ranks", "program"),
    [
        (2, "cahn_hilliard"),
        (1, "gross_pitaevskii"),
        (2, "free_space_poisson"),
        slow(1, "cahn_hilliard"),
        slow(3, "gross_pitaevskii"),
        slow(3, "free_space_poisson"),
    ],
)
def test_the_fused_solvers(ranks, program, tmp_path):
    assert "verified" in succeed([PYTHON, f"examples/{program}.py", "--picture", tmp_path / "a.png"], ranks=ranks)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_the_power_spectrum(tmp_path):
    x, y, z = np.ix_(*(np.arange(n) * 2 * np.pi / n for n in (12, 15, 10)))
    np.save(tmp_path / "field.npy", 3 + 2 * np.cos(3 * x + 4 * y) + np.sin(2 * z) + 0.5 * np.cos(5 * z))
    output = succeed([PYTHON, "examples/power_spectrum.py", tmp_path / "field.npy"], ranks=3)
    _, counts, powers = np.loadtxt(output.splitlines()).T
    assert (counts.sum(), counts[1]) == (12 * 15 * 10, 18)
    np.testing.assert_allclose(powers, [9, 0, 0.5, 0, 0, 2.25, 0, 0, 0, 0, 0], atol=1e-13)


@pytest.mark.parametrize("ranks", [slow(1), 3])
def test_python_in_the_docs(ranks, tmp_path):
    for name, program in blocks("python").items():
        assert "assert" in program, name
        (tmp_path / f"{name}.py").write_text(program)
    output = succeed([PYTHON, "-c", RUN_EACH, *sorted(tmp_path.iterdir())], ranks=ranks)
    assert output.count("ran to its end") == ranks * len(blocks("python")) > 0


def test_cases_in_the_docs(tmp_path):
    for name, case in blocks("yaml").items():
        (tmp_path / f"{name}.yaml").write_text(case)
    passed = re.search(r"\n(\d+) passed\n$", succeed([*DISTFFT, "run", tmp_path], ranks=4))
    assert int(passed[1]) >= len(blocks("yaml")) > 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_in_the_docs(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.slow
def test_the_benchmark_checks_and_reports():
    command = [
        PYTHON,
        "benchmarks/compare.py",
        "40x30x20:float32",
        "--rounds",
        1,
        "--only",
        "distfft,any,callbacks,mpi",
    ]
    assert "time with callbacks, over without" in succeed(command, ranks=2)
