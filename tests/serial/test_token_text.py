"""Tokens as text, the matrix, and the limits on files."""

import pytest
from drawn_tokens import token_for

from distfft import CaseError
from distfft.cases.case import Unreadable
from distfft.cases.reading import read_cases
from distfft.cases.token_writing import token_of
from distfft.cases.tokens import read_tokens, token_case, token_text

PLAIN = "real_forward_len_6_8_single_op_batch_2_istride_8_1_R_ostride_5_1_HP"


def read(tmp_path, text):
    (tmp_path / "case.yaml").write_text(text)
    return list(read_cases([tmp_path / "case.yaml"]))


@pytest.mark.parametrize("seed", range(150))
def test_a_token_survives_its_case_file(tmp_path, seed):
    token = token_for(seed, 3, 2)
    (case,) = read(tmp_path, token_text(token, "here"))
    assert token_of(case) == token == case.name


def test_what_a_token_means():
    case = token_case(f"{PLAIN}_odist_40_ooffset_3_4_scale_multigpu_2_autoallocation_on", "here")
    assert (case.shape, case.axes, case.norm, case.scale, case.devices) == ((2, 6, 8), (1, 2), "none", 0.1239, 2)
    assert [
        (side.bricks[0].upper, side.bricks[0].stride, side.planar, side.offset) for side in (case.input, case.output)
    ] == [
        ((2, 6, 8), (48, 8, 1), False, ()),
        ((2, 6, 5), (40, 5, 1), True, (3, 4)),
    ]


@pytest.mark.parametrize(
    ("token", "message"),
    [
        ("", "part 1 of the token: expected complex or real, but found ''"),
        (PLAIN.replace("single", "singel"), "part 6 of the token, after ...forward_len_6_8_: expected half or single"),
        (PLAIN.replace("len_6", "len_0"), "part 4 .*a number from 1"),
        (PLAIN.replace("8_1_R", "8_R"), "expected number 2 of 2, but found 'R'"),
        (PLAIN.replace("HP", "R"), "expected HI or HP"),
        (PLAIN.replace("_2_", f"_{'9' * 5000}_"), "to 10\\^18"),
        (PLAIN + "_scale_CB", "expected the end, or in this order .* found 'CB'"),
        (PLAIN.partition("_ostride")[0], "expected ofield or ostride, but found the end"),
    ],
    ids=range(8),
)
def test_a_malformed_token(token, message):
    with pytest.raises(CaseError, match=f"^list.txt:3: .*{message}"):
        token_text(token, "list.txt:3")


def test_a_file_of_tokens_as_people_save_it(tmp_path):
    file = tmp_path / "tokens.txt"
    file.write_bytes(f"\ufeff# from a log\r\n\r\n  {PLAIN}  # small\r\n".encode())
    assert list(read_tokens([], [file])) == [(PLAIN, f"{file}:3")]
    file.write_text(PLAIN, "utf-16")
    assert "save the file as UTF-8" in next(read_tokens([], [file])).message


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("norm: ortho", "a norm"),
        ("axes: [0]", "these axes"),
        ("scale: 2", "a scale"),
        ("input: {grid: [2, 1]}", "a grid"),
        ("wire: single", "`wire`"),
        ("input: {bricks: []}", "a side without bricks"),
        ("input: {load: {op: multiply, scalar: 0.457813941}}", "callbacks other than"),
        ("input: {planar: true, bricks: [{rank: 1, lower: [0, 0], upper: [4, 4]}]}", "planar data in bricks"),
    ],
)
def test_what_no_token_can_express(tmp_path, text, cause):
    with pytest.raises(CaseError, match=f"cannot express {cause}"):
        token_of(*read(tmp_path, f"shape: [4, 4]\n{text}"))


def test_a_token_keeps_the_layout_of_its_case(tmp_path):
    (case,) = read(tmp_path, "shape: 4\ninput: {planar: true, offset: 3}\noutput: {bricks: [{lower: 2, upper: 4}]}")
    again = token_case(token_of(case), "here")
    assert (again.input.offset, again.output.bricks[0].lower) == ((3, 3), (0, 2))


def test_a_matrix(tmp_path):
    cases = read(
        tmp_path,
        "input: {planar: yes}\nmatrix:\n  shape: [[4], [4, 6]]\n  Precision: [half, quad]\n  input.offset: [3]",
    )
    assert [case.name for case in cases[::2]] == [
        f"case [shape={shape}, Precision=half, input.offset=3]" for shape in ("[4]", "[4, 6]")
    ]
    assert (cases[2].shape, cases[2].precision, cases[2].input.planar, cases[2].input.offset) == (
        (4, 6),
        "half",
        True,
        (3,),
    )
    assert "case.yaml:4: Precision: expected one of" in cases[1].message


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("matrix: {shape: [4, 5]}\nshape: 4", "also given outside the matrix"),
        ("matrix: {shape: []}", "1 to 1000 combinations, not 0"),
        (f"matrix: {{shape: {list(range(1, 41))}, seed: {list(range(40))}}}", "not 1600"),
        ("shape: " + "[" * 33 + "]" * 33, "the limit is 32 levels"),
        ("a: &a0 [1]\n" + "".join(f"b{n}: &a{n + 1} [*a{n}]\n" for n in range(40)), "the limit is 32 levels"),
        ("a: &a0 [1]\n" + "".join(f"b{n}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)), "at most 1000000 values"),
        ("shape: !!python/object/apply:os.getpid []", "at least one length"),
    ],
    ids=range(7),
)
def test_refusals(tmp_path, text, cause):
    (case,) = read(tmp_path, text)
    assert isinstance(case, Unreadable)
    assert cause in case.message
