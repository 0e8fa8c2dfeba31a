"""Validation must be able to fail: a sabotaged transform is caught, in both precisions."""

import re
import sys
from dataclasses import replace

import numpy as np
import pytest
from drawing import draw, draw_axes, draw_boxes, draw_shape

import distfft
from distfft import Plan, Side
from distfft.cases import checksums, running
from distfft.cases.case import ArithmeticCallback, Case, CaseBrick, CaseSide
from distfft.cases.keys import KINDS, TRANSFORMS
from distfft.cases.reading import read_cases
from distfft.cases.running import Job, run_case
from distfft.testing import OPS

pytestmark = [pytest.mark.mpi, pytest.mark.backends("cpu")]
FORWARD, INVERSE = Plan.forward, Plan.inverse
PLAIN = Case("case.yaml:1", "case", (10, 6, 7), (0, 1, 2))


def brick(rank, lower, upper, device=0, callback=None):
    return CaseBrick("case.yaml:2", rank, device, lower, upper, None, callback)


@pytest.fixture(params=["double", "single"])
def case(comm, request):
    halves = brick(comm.size - 1, (0, 0, 0), (5, 6, 7)), brick(comm.size - 1, (5, 0, 0), (10, 6, 7))
    return replace(
        PLAIN,
        precision=request.param,
        input=CaseSide(callback=ArithmeticCallback("multiply", 0.457813941)),
        output=CaseSide(bricks=halves, callback=ArithmeticCallback("add", 0.391504938)),
    )


def wrong_sign(fft, x, out, **options):
    FORWARD(fft, x.conj(), out, **options)
    for array in out:
        np.conjugate(array, out=array)


def swapped_bricks(fft, x, out, **options):
    FORWARD(fft, x, out[::-1], **options)


def load_twice(fft, x, out, *, load, **options):
    FORWARD(fft, load.function(x, None, load.data), out, load=load, **options)


def store_twice(fft, x, out, *, store, **options):
    for array in FORWARD(fft, x, out, store=store, **options):
        array[...] = store.function(array, None, store.data)


def one_nan(fft, x, out, **options):
    for array in FORWARD(fft, x, out, **options)[1:]:
        array[2, 3, 4] = np.nan


def nothing_written(fft, x, out, **options):
    pass


@pytest.mark.parametrize("sabotage", [wrong_sign, swapped_bricks, load_twice, store_twice, one_nan, nothing_written])
def test_a_wrong_transform_fails(comm, case, monkeypatch, sabotage):
    assert run_case(case, Job(comm, "cpu")).status == "passed"
    monkeypatch.setattr(Plan, "forward", sabotage)
    result = run_case(case, Job(comm, "cpu"))
    assert result.status == "failed"
    assert sabotage is not one_nan or "at (7, 3, 4)" in result.message


def one_flipped_sign(fft, x, out, **options):
    for array in FORWARD(fft, x, out, **options)[1:]:
        array[2, 3, 4] *= -1


@pytest.mark.slow
@pytest.mark.parametrize(
    "sabotage", [wrong_sign, swapped_bricks, load_twice, one_nan, nothing_written, one_flipped_sign]
)
@pytest.mark.parametrize("stores", [False, True])
def test_checksums_catch_a_wrong_transform(comm, case, monkeypatch, sabotage, stores):
    output = case.output if stores else replace(case.output, callback=None)
    case = replace(case, validate="distributed", output=output)
    monkeypatch.setattr(Side, "gather", None)
    assert run_case(case, Job(comm, "cpu")).status == "passed"
    monkeypatch.setattr(Plan, "forward", sabotage)
    assert run_case(case, Job(comm, "cpu")).status == "failed"


def test_samples_catch_a_wrong_store(comm, case, monkeypatch):
    monkeypatch.setattr(checksums, "PORTION", 7)
    monkeypatch.setattr(
        Plan, "forward", lambda *args, **given: (store_twice if "store" in given else FORWARD)(*args, **given)
    )
    result = run_case(replace(case, validate="distributed"), Job(comm, "cpu"))
    assert (result.status, "the store callback left" in result.message) == ("failed", True)


def test_auto_takes_checksums_when_rank_0_has_no_room(comm, monkeypatch):
    monkeypatch.setattr(running, "VALIDATION_BYTES", 2**50)
    result = run_case(PLAIN, Job(comm, "cpu"))
    assert (result.status, "without gathering" in result.message) == ("passed", True)
    assert run_case(replace(PLAIN, scale=0.0), Job(comm, "cpu")).status == "unchecked"
    assert run_case(replace(PLAIN, round_trip=True), Job(comm, "cpu")).status == "passed"
    assert "use `validate: distributed`" in run_case(replace(PLAIN, validate="gather"), Job(comm, "cpu")).message


@pytest.mark.slow
@pytest.mark.parametrize("validate", ["gather", "distributed"])
@pytest.mark.parametrize("modes", [None, (10, 6, 4)])
def test_a_wrong_way_back_fails_the_round_trip(comm, case, monkeypatch, validate, modes):
    case = replace(case, validate=validate, modes=modes, output=replace(case.output, bricks=None))
    assert run_case(replace(case, round_trip=True), Job(comm, "cpu")).status == "passed"
    monkeypatch.setattr(Plan, "inverse", lambda *args, scale, **options: INVERSE(*args, scale=1.001 * scale, **options))
    result = run_case(replace(case, round_trip=True), Job(comm, "cpu"))
    assert (result.status, result.message[:20]) == ("failed", "after the round trip")


@pytest.mark.parametrize(
    "change",
    [
        {"scale": 0.0},
        {"validate": "none"},
        {"output": CaseSide(callback=ArithmeticCallback("add", 1e20))},
        {"input": CaseSide(callback=ArithmeticCallback("multiply", 0))},
    ],
)
def test_a_check_that_could_not_fail_is_unchecked(comm, change):
    result = run_case(replace(PLAIN, **change), Job(comm, "cpu"))
    assert result.status == "unchecked"
    assert result.message


def test_expectations(comm):
    outside = CaseSide(bricks=(brick(0, (0, 0, 0), (11, 6, 7)),))
    assert run_case(replace(PLAIN, input=outside, expect="layout_error"), Job(comm, "cpu")).status == "passed"
    assert run_case(replace(PLAIN, input=outside, expect="callback_conflict"), Job(comm, "cpu")).status == "error"
    assert run_case(replace(PLAIN, expect="layout_error"), Job(comm, "cpu")).status == "failed"


def test_input_strides_that_collide_are_bad_input_not_a_wrong_result(comm):
    folded = replace(brick(0, (0, 0, 0), PLAIN.shape), stride=(7, 7, 1))
    result = run_case(replace(PLAIN, input=CaseSide(bricks=(folded,))), Job(comm, "cpu"))
    assert (result.status, "several elements in the same place" in result.message) == ("error", True)


def test_cases_that_do_not_fit_the_job(comm):
    result = run_case(replace(PLAIN, input=CaseSide(bricks=(brick(7, (0, 0, 0), PLAIN.shape),))), Job(comm, "cpu"))
    assert (result.status, result.message) == (
        "error",
        f"case.yaml:1: the case needs 8 ranks, but the job has {comm.size}; --fold wraps them",
    )
    result = run_case(replace(PLAIN, shape=(2**14,) * 3), Job(comm, "cpu"))
    assert result.status == "error"
    assert re.search(r"needs [\d,]{18,} bytes .* has [\d,]+ bytes .* available", result.message)


def run_text(comm, folder, text, **neighbours):
    """Each rank has its own copy of the files."""
    for name, content in {"case.yaml": text, **neighbours}.items():
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_text(content)
    return [run_case(case, Job(comm, "cpu")) for case in read_cases([folder / "case.yaml"])]


BOTH_WAYS = "matrix: {validate: [gather, distributed]}\n"


@pytest.mark.parametrize(("tolerance", "status"), [("1e-2", "passed"), ("1e-5", "failed"), ("2", "unchecked")])
def test_a_stated_tolerance(comm, tmp_path, monkeypatch, tolerance, status):
    monkeypatch.setattr(Plan, "forward", lambda *args, scale, **options: FORWARD(*args, scale=1.001, **options))
    results = run_text(comm, tmp_path, f"shape: [9, 8]\n{BOTH_WAYS}tolerance: {tolerance}\nengine: SciPy")
    assert [(result.status, "scipy" in result.engine.lower()) for result in results] == [(status, True)] * 2


@pytest.mark.parametrize(
    ("keys", "mistake"),
    [("kinds: [dct2, fft]", {"kinds": ("dct3", "fft")}), ("kinds: [fft, dst1]", {"kinds": ("dst1", "fft")})],
)
def test_the_wrong_kind_of_transform_fails(comm, tmp_path, monkeypatch, keys, mistake):
    text, plan = f"shape: [9, 9]\n{BOTH_WAYS}{keys}\nmodes: [5, 7]", distfft.plan
    assert [result.status for result in run_text(comm, tmp_path, text)] == ["passed"] * 2
    monkeypatch.setattr(distfft, "plan", lambda **options: plan(**options | mistake))
    assert [result.status for result in run_text(comm, tmp_path, text)] == ["failed"] * 2


def test_the_box_and_the_two_thirds_rule(comm, tmp_path):
    text = f"shape: [9, 10]\nkinds: [fft, dst2]\nmodes: 2/3\nbox: [3, 0.5]\n{BOTH_WAYS}"
    text += "input: {load: {python: 'f.py:f'}}\noutput: {store: {python: 'f.py:g'}}"
    code = "f = lambda value, at, data: value * sum(at.x)\ng = lambda value, at, data: value * sum(at.k)"
    assert [result.status for result in run_text(comm, tmp_path, text, **{"f.py": code})] == ["passed"] * 2
    if comm.rank == 0:
        case = next(read_cases([tmp_path]))
        assert (case.modes, case.plan_options(1, 0)["box"]) == ((5, 6), (3, 0.5))


def test_a_callback_imports_its_neighbours_afresh(comm, tmp_path):
    files = {
        "own.py": "import gains\ndef f(value, at, data):\n    from wave import one\n"
        "    return value * gains.GAIN * one.ONE * (at.freq[0] + 2 * at.freq[1] + 0.5)",
        "wave/__init__.py": "",  # which the standard library has too
        "wave/one.py": "ONE = 1",
    }
    text = f"shape: [9, 8]\n{BOTH_WAYS}kinds: [fft, dct2]\nmodes: [5, 7]\noutput: {{store: {{python: 'own.py:f'}}}}"
    for gain, status in (2, "passed"), (0, "unchecked"):
        result, _ = run_text(comm, tmp_path, text, **files, **{"gains.py": f"GAIN = {gain}"})
        assert result.status == status, result.message
    assert not {"gains", "later", "later.one"} & set(sys.modules)
    assert str(tmp_path) not in sys.path


def test_a_callback_leaves_neither_its_search_path_nor_its_error_state(comm, tmp_path):
    code = "import os, sys, numpy\nsys.path.append(os.path.dirname(__file__) + '/lib')\nnumpy.seterr(all='raise')\n"
    files = {"own.py": code + "from gains import GAIN\nf = lambda value, at, data: GAIN * value"}
    before = sys.path.copy(), np.geterr()
    for gain, status in (2, "passed"), (0, "unchecked"):
        files["lib/gains.py"] = f"GAIN = {gain}"
        (result,) = run_text(comm, tmp_path, "shape: [9, 8]\noutput: {store: {python: 'own.py:f'}}", **files)
        assert (result.status, sys.path, np.geterr()) == (status, *before)


def test_a_case_that_should_have_been_refused_saves_nothing(comm, tmp_path):
    output = comm.bcast(tmp_path / "out.npy")
    (result,) = run_text(comm, tmp_path, f"shape: [4, 4]\nexpect: layout_error\noutput: {{file: '{output}'}}")
    assert (result.status, output.exists()) == ("failed", False)


ADDING_STORE = {
    "store.hip": '#include "parts/gain.h"\n/*\n#include "store.hip"\n*/\n#include "parts/gain.h" // twice\n'
    "__device__ void store(Tdata* out, size_t at, Tdata value, void*, void*) { out[at] += value * gain(); }",
    "parts/gain.h": '#pragma once\n#include "two.h"\n__device__ Treal gain() { return TWO; }',
    "parts/two.h": "#define TWO 2",
}


@pytest.mark.slow
@pytest.mark.parametrize("placement", ["out_of_place", "in_place"])
def test_a_store_that_includes_its_neighbours_and_adds_to_its_buffer(comm, tmp_path, monkeypatch, placement):
    text = f"shape: [9, 8]\n{BOTH_WAYS}placement: {placement}\noutput: {{store: {{source: store.hip, symbol: store}}}}"
    results = run_text(comm, tmp_path, text, **ADDING_STORE)
    assert [result.status for result in results] == ["passed"] * 2, results

    def twice(fft, x, out, **options):
        x = x.copy()
        FORWARD(fft, x, FORWARD(fft, x, out, **options), **options)

    monkeypatch.setattr(Plan, "forward", twice)
    assert [result.status for result in run_text(comm, tmp_path, text)] == ["failed"] * 2


@pytest.mark.slow
def test_a_compile_error_names_the_header_and_its_line(comm, tmp_path):
    text = "shape: [4]\noutput: {store: {source: store.hip, symbol: store}}"
    (result,) = run_text(comm, tmp_path, text, **ADDING_STORE | {"parts/two.h": "\n\n#error no two"})
    assert (result.status, "two.h:3" in result.message) == ("error", True)


@pytest.mark.parametrize("seed", range(40))
def test_random_cases_pass(comm, engine, seed, monkeypatch):
    rng = np.random.default_rng([seed, comm.size])
    shape = draw_shape(rng, 5000)
    case = replace(
        PLAIN,
        shape=shape,
        axes=draw_axes(rng, len(shape)),
        transform=draw(rng, TRANSFORMS),
        precision=draw(rng, ["single", "double"]),
        placement=draw(rng, ["in_place", "out_of_place"]),
        norm=draw(rng, ["backward", "ortho", "forward", "none"]),
        scale=draw(rng, [1.0, 0.1239, -3.0]),
        round_trip=True,
    )
    lengths = [shape[axis] for axis in case.axes]
    if seed % 3 == 1:
        lengths = [n + int(rng.integers(n // 2 + 2)) for n in lengths]
        case = replace(case, s=tuple(lengths))
    if seed % 2:
        case = replace(case, kinds=tuple(draw(rng, [*KINDS[1 + (n == 1) :], *["fft"] * 4]) for n in lengths))
    if seed % 4 > 1:
        case = replace(case, modes=tuple(int(rng.integers(1, n + 1)) for n in lengths))

    def side(shape):
        callbacks = [ArithmeticCallback(draw(rng, list(OPS)), rng.uniform(0.3, 2)) for _ in range(2)] + [None]
        bricks = [
            brick(rank, box.lower, box.upper, number % 2, draw(rng, callbacks) if number < 2 else None)
            for rank, boxes in enumerate(draw_boxes(rng, shape, comm.size))
            for number, box in enumerate(boxes)
        ]
        return CaseSide(bricks=tuple(bricks)) if rng.random() < 0.7 else CaseSide(callback=draw(rng, callbacks))

    space, spectrum = side(shape), side(case.spectrum_shape)
    sides = {"input": spectrum, "output": space} if case.inverse else {"input": space, "output": spectrum}
    result = run_case(replace(case, **sides), Job(comm, "cpu"))
    assert result.status == "passed", result.message
    monkeypatch.setattr(checksums, "PORTION", 100)
    result = run_case(replace(case, **sides, validate="distributed"), Job(comm, "cpu"))
    assert result.status == "passed", result.message
