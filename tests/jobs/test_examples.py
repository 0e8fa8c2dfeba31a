"""The programs in examples/, and every example in the docs."""

import re

import numpy as np
import pytest
from launching import DISTFFT, PYTHON, ROOT, succeed

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    return [
        pytest.param(block, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, block in enumerate(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S))
    ]


@pytest.mark.parametrize(("ranks", "size"), [(1, "S"), (2, "A"), (3, "S"), (5, "A")])
def test_nas_ft(ranks, size):
    assert f"class {size} on {ranks} ranks: verified" in succeed([PYTHON, "examples/nas_ft.py", size], ranks=ranks)


@pytest.mark.parametrize(("ranks", "arguments"), [(1, [16]), (3, [15, 17, 19]), (2, [24, "--dealias"])], ids=str)
def test_taylor_green(ranks, arguments, tmp_path):
    command = [PYTHON, "examples/taylor_green.py", *arguments, "--picture", tmp_path / "flow.png"]
    assert "verified" in succeed(command, ranks=ranks)
    assert (tmp_path / "flow.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("ranks", [1, 3])
def test_poisson_in_a_channel(ranks):
    assert "verified" in succeed([PYTHON, "examples/poisson_channel.py"], ranks=ranks)


def test_the_power_spectrum(tmp_path):
    x, y, z = np.ix_(*(np.arange(n) * 2 * np.pi / n for n in (12, 15, 10)))
    np.save(tmp_path / "field.npy", 3 + 2 * np.cos(3 * x + 4 * y) + np.sin(2 * z) + 0.5 * np.cos(5 * z))
    output = succeed([PYTHON, "examples/power_spectrum.py", tmp_path / "field.npy"], ranks=3)
    _, counts, powers = np.loadtxt(output.splitlines()).T
    assert (counts.sum(), counts[1]) == (12 * 15 * 10, 18)
    np.testing.assert_allclose(powers, [9, 0, 0.5, 0, 0, 2.25, 0, 0, 0, 0, 0], atol=1e-13)


@pytest.mark.parametrize("program", blocks("python"))
@pytest.mark.parametrize("ranks", [1, 3])
def test_python_in_the_docs(program, ranks):
    assert "assert" in program
    succeed([PYTHON, "-c", program], ranks=ranks)


@pytest.mark.parametrize("case", blocks("yaml"))
def test_cases_in_the_docs(case, tmp_path):
    (tmp_path / "case.yaml").write_text(case)
    assert re.search(r"\n\d+ passed\n$", succeed([*DISTFFT, "run", tmp_path], ranks=4))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_in_the_docs(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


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
