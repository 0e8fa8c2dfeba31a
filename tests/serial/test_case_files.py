from dataclasses import replace

import numpy as np
import pytest

from distfft.cases.case import ArithmeticCallback, Case, Unreadable
from distfft.cases.prepared import input_values
from distfft.cases.reading import LARGEST_FILE, read_cases

CLEAN = "shape: [10, 8]\ntransform: real_forward\nscale: 0.01\nround_trip: true\ninput: {load: {op: add, scalar: 2}}\n"


@pytest.fixture
def read(tmp_path):
    def read(content):
        file = tmp_path / "case.yaml"
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_cases([file]))

    return read


@pytest.mark.parametrize(
    "typed",
    [
        CLEAN.replace("0.01", "1e-2"),
        CLEAN.replace("0.01", '"+.01"'),
        CLEAN.replace("real_forward", "Real_Forward"),
        CLEAN.replace("real_forward", "real-forward"),
        CLEAN.replace("true", "Yes").replace("round_trip", "Round-Trip"),
        CLEAN.replace("[10, 8]", "\n  - 010\n  - 8.0"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "  # note\n\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"---\n{CLEAN}axes:\n---\n",
        CLEAN.replace("{op: add, scalar: 2}", "{<<: {op: add, scalar: 5}, scalar: 2}"),
    ],
)
def test_a_case_as_people_type_it(read, typed):
    (case,) = read(typed)
    assert (case.name, case.shape, case.axes, case.transform) == ("case", (10, 8), (0, 1), "real_forward")
    assert (case.scale, case.round_trip, case.input.callback) == (0.01, True, ArithmeticCallback("add", 2))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("shape: [4]\nprecission: single", ":2: precission: unknown key; did you mean 'precision'?"),
        ("shape: [4]\ninput:\n  brick: []", ":3: input.brick: unknown key; did you mean 'bricks'?"),
        ("shape: [4]\ninput:\n  store: {op: add, scalar: 1}", ":3: input.store: unknown key; the keys here are"),
        ("shape: [4]\nnorm: ortho\nnorm: none", ":3: norm: this key is repeated; it was first given on line 2"),
        ("shape: [4]\nShape: [5]", ":2: Shape: this key is repeated"),
        ("shape: [4]\ntransform: real_foward", "did you mean 'real_forward'?"),
        ("name: x", ":1: the key 'shape' is missing"),
        ("shape: [4, 0]", ":1: shape[1]: expected an integer of at least 1, but found '0'"),
        ("shape: [4.5]", "shape[0]: expected an integer"),
        ("shape: [1e400]", "shape[0]: expected an integer"),
        ("shape: 4x4", "shape: expected a list of integers such as [8, 8, 8], but found '4x4'"),
        ("shape: [4]\nscale: 0,5", ":2: scale: expected a number such as 0.5"),
        ("shape: [4]\nscale: nan", "finite"),
        ("shape: [4, 4]\naxes: [1, -1]", ":2: axes: expected different axes"),
        ("shape: [4, 4]\ninput: {grid: [2]}", "input.grid: expected 2 integers"),
        ("shape: [4]\ninput: {grid: [1], bricks: []}", "either grid or bricks"),
        ("shape: [4]\noutput:\n  bricks:\n    - {lower: [0]}", ":4: output.bricks[0]: the key 'upper' is missing"),
        ("shape: [4]\ninput: {load: {op:add}}", "put a space after the colon"),
        ("shape: [4]\ninput: {load: {op: divide, scalar: 0}}", "divide by 0"),
        ("shape: [4]\ninput: {load: {python: f.py}}", 'expected "file.py:function"'),
        ("shape: [4]\ninput: {load: {python: 'f.py:g', data: {w: [[1], [1, 2]]}}}", "data.w: the rows"),
        ("shape: [4]\ninput: {load: {python: 'f.py:g', data: {w: &a [*a]}}}", "contains itself"),
        ("shape: [4]\nround_trip: true\ninput: {load: {python: 'f.py:g'}}", ":2: round_trip: only op callbacks"),
        ("shape: [4, 4]\nkinds: [dct2]", ":2: kinds: expected 2 entries, one per transformed axis"),
        ("shape: [4]\nkinds: [dtc2]", ":2: kinds[0]: expected one of fft, dct1"),
        ("shape: [1]\nkinds: dct1", ":2: kinds: a dct1 needs a length of at least 2"),
        ("shape: [4]\nmodes: [5]", ":2: modes: axis 0 has 4 points"),
        ("shape: [4]\nbox: 0", ":2: box: expected positive"),
        ("shape: [4]\nbox: [1, 2]", ":2: box: expected 1 entries"),
        ("shape: [4]\ns: [3]", ":2: s: axis 0 has 4 points"),
        ("shape: [4]\ntolerance: 0", ":2: tolerance: expected a positive"),
        ("shape: [4]\ntransform: real_forward\nkinds: dct2\noutput: {planar: true}", "only complex data"),
        ("shape: [4]\ninput: {load: {python: '~nobody here/f.py:g'}}", "not a usable path"),
        pytest.param(f"shape: [4]\ninput: {{file: {'x' * 300}}}", ":2: input.file: ", id="long name"),
        ("shape: [4]\nprecision: quad", "precision: expected"),
        ("shape: [4]\ninput: {file: a.csv}", ":2: input.file: expected a name like a.npy"),
        ("shape: [4]\ninput:\n\tgrid: [1]", "line 3 has a tab"),
        ("name:\xa0a\nshape: [4]", "line 1 has a no-break space"),
        ("shape: [4, 4\nnorm: ortho", ":2: not valid YAML"),
        ("- shape: [4]", "expected keys and values"),
        ("# nothing", "holds no case"),
        ("shape: [4]\nname: café\n".encode("cp1252"), ":2: not UTF-8 text"),
        pytest.param("shape: " + "[" * 5000, "nested too deeply", id="deep"),
        pytest.param("#" * (LARGEST_FILE + 1), "at most 2 MiB", id="large"),
    ],
)
def test_errors_give_file_line_and_key(read, content, message):
    (case,) = read(content)
    assert isinstance(case, Unreadable)
    assert "case.yaml" in case.message
    assert message in case.message


def test_a_bad_document_does_not_hide_its_neighbours(read):
    first, bad, third = read("shape: [4]\n---\nshap: [5]\n---\nshape: [6]\nname: 12")
    assert (first.name, first.shape, third.name, third.shape) == ("case #1", (4,), "12", (6,))
    assert "case.yaml:3: shap" in bad.message


def test_folders_and_missing_files(tmp_path):
    for name in "b.yml", "a.YAML", "._a.yaml", "notes.txt":
        (tmp_path / name).write_text("shape: [2]")
    (tmp_path / "empty").mkdir()
    first, second, empty, missing = read_cases([tmp_path, tmp_path / "empty", tmp_path / "no.yaml"])
    assert (first.name, second.name) == ("a", "b")
    assert "no .yaml" in empty.message
    assert "No such file" in missing.message


def test_generated_input_depends_on_seed_and_global_index_alone():
    case = Case("", "", (50, 60, 70), (0, 1, 2))
    whole, other = (input_values(replace(case, seed=seed), np.s_[0:50, 0:60, 0:70]) for seed in (0, 1))
    part = input_values(case, np.s_[40:43, 0:60, 11:16])
    np.testing.assert_array_equal(part, whole[40:43, :, 11:16])
    assert len(np.unique(np.concatenate([whole, other]).view(float))) == 4 * whole.size
    assert 0.5 < np.fft.fftn(whole).std() < 2


def test_a_blank_key_leaves_its_place_to_the_matrix(read):
    (case,) = read("shape: [4]\nscale:\ninput:\nmatrix: {scale: [2], input.offset: [3]}")
    assert (case.scale, case.input.offset) == (2, (3,))
