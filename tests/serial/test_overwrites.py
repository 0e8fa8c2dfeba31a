"""No output of a run may overwrite another, or anything that the run reads."""

import h5py
import numpy as np
import pytest

from distfft import CaseError
from distfft.cases.overwrites import check_outputs
from distfft.cases.reading import read_cases


@pytest.fixture
def check(tmp_path):
    np.save(tmp_path / "in.npy", np.ones(4))
    (tmp_path / "soft.npy").symlink_to("in.npy")
    (tmp_path / "hard.npy").hardlink_to(tmp_path / "in.npy")
    (tmp_path / "hard.json").hardlink_to(tmp_path / "in.npy")
    (tmp_path / "ahead.npy").symlink_to("new.npy")
    (tmp_path / "here").symlink_to(".")
    (tmp_path / "code.txt").write_text("")
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["g/u"], file["g/v"], file["soft"] = np.ones(4), np.ones(4), h5py.SoftLink("/g")
    with h5py.File(tmp_path / "view.h5", "w") as file:
        layout = h5py.VirtualLayout((4,), float)
        layout[:] = h5py.VirtualSource("in.h5", "g/u", (4,))
        file.create_virtual_dataset("u", layout)
        file["link"] = h5py.ExternalLink("in.h5", "g/v")

    def check(*documents, reports=()):
        (tmp_path / "case.yaml").write_text("\n---\n".join(f"shape: [4]\n{text}" for text in documents))
        named = [("--json", tmp_path / name) for name in reports]
        cases = list(read_cases([tmp_path / "case.yaml"]))
        return check_outputs(cases, cases, [], named)

    return check


def reads(name):
    return f"input: {{file: '{name}'}}\n"


def writes(name):
    return f"output: {{file: '{name}'}}\n"


@pytest.mark.parametrize(
    "documents",
    [
        [writes("new.npy") + "matrix: {norm: [ortho, none]}"],
        [writes("new.npy"), writes("here/ahead.npy")],
        [writes("new.h5"), writes("new.h5://data")],
        [writes("in.h5:g/new"), writes("in.h5:soft/new")],
        [reads("in.npy") + writes("hard.npy")],
        [reads("soft.npy"), writes("here/in.npy")],
        [writes("in.npy"), reads("in.npy")],
        [writes("in.npy"), reads("in.npy") + "precison: single"],
        [reads("in.h5:soft/u") + writes("in.h5:g/u")],
        [reads("view.h5:u") + writes("in.h5:g/u")],
        [reads("view.h5:link") + writes("in.h5:g/v")],
    ],
)
def test_clashing_outputs_are_refused(check, documents):
    with pytest.raises(CaseError, match=r"case.yaml:\d+: the output would overwrite"):
        check(*documents)


@pytest.mark.parametrize(
    "documents",
    [
        [writes("new.npy"), reads("new.npy") + writes("in.npy")],
        ["matrix: {output.file: ['new.h5:a', 'new.h5:b']}"],
        [reads("in.h5:g/u") + writes("in.h5:g/v"), writes("in.h5:new")],
    ],
)
def test_outputs_of_their_own_are_allowed(check, documents):
    assert check(*documents, reports=["out.json", "/dev/null", "/dev/null"]) is None


@pytest.mark.parametrize(
    ("output", "bad"),
    [
        ("in.npy", "inptu: {file: in.npy}"),
        ("in.npy", "input: {flie: soft.npy}"),
        ("in.npy", "input: {file:in.npy}"),
        ("in.npy", 'inptu: {file: "\\x69n.npy"}'),
        ("in.npy", "input: {file: 'here/in.npy"),
        ("in.npy", "input: ]\n---\n" + reads("in.npy")),
        ("in.npy", "matrix: {input.file: [in.npy], norm: []}"),
        ("in.npy", "input:\n\tfile: two words.npy"),
        ("in.h5:g/u", "input: {file: view.h5:u"),
    ],
)
def test_what_an_unreadable_case_may_name_is_kept(check, tmp_path, output, bad):
    (tmp_path / "two words.npy").symlink_to("in.npy")
    with pytest.raises(CaseError, match=r"would overwrite .*, which the unreadable case .* may read"):
        check(writes(output), bad)


@pytest.mark.parametrize("bad", ["inptu: {file: 'NAME'}", "input: {file: NAME"])
@pytest.mark.parametrize(("output", "named"), [("in.npy", "in.h5"), ("new.npy", "new.npy"), ("in.h5:new", "in.h5")])
def test_an_unreadable_case_stops_no_other_output(check, bad, output, named):
    assert check(writes(output), bad.replace("NAME", named)) is None


@pytest.mark.parametrize(
    ("document", "reports"),
    [
        (reads("in.npy"), ["hard.json"]),
        (writes("out.dat:/u"), ["out.dat"]),
        ("input: {load: {python: 'code.txt:f'}}", ["here/code.txt"]),
        ("input: {load: {source: code.txt, symbol: f}}", ["code.txt"]),
        ("", ["imported.py"]),
        ("", ["out.json", "here/out.json"]),
    ],
)
def test_a_report_overwrites_nothing_of_the_run(check, document, reports):
    with pytest.raises(CaseError, match="--json would overwrite"):
        check(document, reports=reports)
