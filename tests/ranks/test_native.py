"""rocFFT's own plan runs wherever it can, and the result is right on the plans that rocFFT alone gets wrong."""

import itertools
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from drawing import DTYPES, draw, draw_axes, draw_boxes, draw_values, numpy_forward
from holding import as_list, assert_holds, check_both_ways, parts
from rocfft_double import RocfftDouble
from stand_in import ACTIVE, only_on_the_stand_in

import distfft
from distfft import Brick, Callback, DistFFTError, Grid, SourceCallback
from distfft.geometry.partition import spread
from distfft.gpu.rocm.bricks import arrange
from distfft.gpu.rocm.rocfft import Rocfft, RocfftPlan, rocfft
from distfft.planner.problem import Problem
from distfft.planner.topology import Topology
from distfft.testing import FORMS, op_callback

pytestmark = [pytest.mark.mpi, pytest.mark.backends("rocm-native")]
SHAPE = (12, 6, 8)


@pytest.fixture
def executions(monkeypatch):
    """The arguments of each execution of rocFFT's own plan."""
    seen, execute = [], RocfftPlan.execute

    def spy(plan, execution):
        if isinstance(execution.sources, list):  # a pass on the rocm route gives tuples
            seen.append(execution.callbacks)
        execute(plan, execution)

    monkeypatch.setattr(RocfftPlan, "execute", spy)
    return seen


@pytest.fixture
def owners(comm, devices):
    """How many take part: the ranks, or a lone rank's devices."""
    return comm.size if comm.size > 1 else min(devices, 3)


def dealt(comm, owners, boxes):
    """Box n goes to owner n, and the last owner takes the rest."""
    places = [min(number, owners - 1) for number in range(len(boxes))]
    if comm.size == 1:
        return [Brick(box, place) for box, place in zip(boxes, places, strict=True) if box is not None]
    return [box for box, place in zip(boxes, places, strict=True) if place == comm.rank and box is not None]


def slabs(axis, count, bounds=None):
    bounds = bounds or [SHAPE[axis] * number // count for number in range(count + 1)]
    return [(*[slice(None)] * axis, slice(*pair)) for pair in itertools.pairwise(bounds)]


def assert_ran(comm, fft, executions, call):
    executions.clear()
    call()
    assert "rocFFT's own plan, along" in fft.explain()
    assert "rocm route" not in fft.explain()
    assert fft.transformed_by == "rocFFT"
    assert len(executions) == 1 if comm.rank == 0 else len(executions) <= 1


def check_native(comm, fft, executions, **options):
    check_both_ways(fft, **options)
    assert_ran(comm, fft, executions, lambda: fft.forward(fft.space.empty()))
    assert_ran(comm, fft, executions, lambda: fft.inverse(fft.spectrum.empty()))


ROWS = {
    "complex slabs": (complex, lambda n: slabs(0, n), lambda n: slabs(1, n)),
    "uneven bricks": (complex, lambda n: slabs(0, n, [*[0, 1, 3][:n], 12]), lambda n: slabs(2, n)),
    "real slabs in order": (float, lambda n: slabs(0, n), lambda n: slabs(0, n)),
    "slabs in reverse order": (complex, lambda n: slabs(0, n)[::-1], lambda n: slabs(0, n)[::-1]),
    "real slabs in reverse order": (float, lambda n: slabs(0, n)[::-1], lambda n: slabs(0, n)[::-1]),
    "one slab and two pencils": (float, lambda n: [np.s_[:6], np.s_[6:, :3], np.s_[6:, 3:]], lambda n: slabs(0, n)),
    "complex, one slab and two pencils": (
        complex,
        lambda n: [np.s_[:6], np.s_[6:, :3], np.s_[6:, 3:]],
        lambda n: slabs(2, n),
    ),
    "real, cut along the middle axis": (float, lambda n: slabs(1, n), lambda n: slabs(0, n)),
    "two bricks on a rank": (complex, lambda n: slabs(0, n + 1), lambda n: slabs(1, n)),
    "a rank with none": (complex, lambda n: [None, *slabs(0, 2)], lambda n: slabs(1, n)),
    "an empty brick": (complex, lambda n: [np.s_[:0], *slabs(0, 2)], lambda n: slabs(1, n)),
}


@pytest.mark.parametrize("row", ROWS)
def test_brick_layouts(comm, owners, executions, row):
    dtype, space, spectrum = ROWS[row]
    layouts = {"space": dealt(comm, owners, space(owners)), "spectrum": dealt(comm, owners, spectrum(owners))}
    with distfft.plan(SHAPE, dtype, **layouts) as fft:
        check_native(comm, fft, executions, scale=0.1239)
        assert ("move" in fft.explain()) != (
            row in list(ROWS)[:3] or (row.startswith("complex,") and owners == 3)
        ) or owners == 1


@pytest.mark.mpi(min_size=4)
def test_pencils(comm, executions):
    with distfft.plan(SHAPE, complex, space=Grid(2, -1, 1), spectrum=Grid(1, 2, -1)) as fft:
        check_native(comm, fft, executions)
        assert "move" not in fft.explain()


@pytest.mark.parametrize("dtype", [complex, float])
def test_a_batch_and_in_place(comm, executions, dtype):
    whole = draw_values(np.random.default_rng(0), (2, *SHAPE), dtype)
    with distfft.plan(whole.shape, dtype, axes=(1, 2, 3)) as fft:
        check_native(comm, fft, executions, axes=(1, 2, 3))
        memory = fft.buffer(2 * whole.nbytes)
        x, y = fft.space.view(memory), fft.spectrum.view(memory)
        x[...] = parts(fft.space, whole)
        assert_ran(comm, fft, executions, lambda: fft.forward(x, y))
        assert_holds(fft.spectrum, y, numpy_forward(whole, (1, 2, 3)))


def times(value, at, data):
    return value * data["s"]


def plus(value, at, data):
    return value + data["s"]


@pytest.mark.parametrize("dtype", [complex, np.complex64, float])
def test_callbacks_and_the_scale_act_once(comm, owners, executions, dtype):
    whole = draw_values(np.random.default_rng(0), SHAPE, dtype)
    spectrum = dealt(comm, owners, slabs(1, owners))
    with distfft.plan(SHAPE, dtype, space=dealt(comm, owners, slabs(0, owners)), spectrum=spectrum) as fft:
        x, y = parts(fft.space, whole), fft.spectrum.empty()
        callbacks = {"load": Callback(times, {"s": 2}), "store": Callback(plus, {"s": 1})}
        fft.forward(x, y, scale=3, **callbacks)
        assert_ran(comm, fft, executions, lambda: fft.forward(x, y, scale=3, **callbacks))
        assert_holds(fft.spectrum, y, 6 * numpy_forward(whole) + 1)
        handed = rocfft().version >= (1, 0, 36)
        assert ("rocFFT gets" in fft.explain(), fft.callbacks_by) == (handed, "rocFFT" if handed else "distfft")
        for direction in "load", "store":
            if handed:
                functions, data = executions[0][direction]
                assert len(set(functions)) == len(set(data)) == len(as_list(x))
            else:
                assert direction not in executions[0]
        # rocFFT 7.2 would go on calling the callbacks of the call before.
        assert_holds(fft.spectrum, fft.forward(x, y, load=callbacks["load"]), 2 * numpy_forward(whole))
        assert_holds(fft.spectrum, fft.forward(x, y), numpy_forward(whole))


def test_callbacks_that_differ_or_use_position_stay_with_distfft(comm, owners, executions):
    whole = draw_values(np.random.default_rng(0), SHAPE, complex)
    layouts = {"space": dealt(comm, owners, slabs(0, owners)), "spectrum": dealt(comm, owners, slabs(1, owners))}
    with distfft.plan(SHAPE, complex, **layouts) as fft:
        load = [Callback(times, {"s": 1 + brick.slices[0].start}) for brick in fft.space.bricks]
        result = fft.forward(parts(fft.space, whole), load=load, store=lambda value, at, data: value + at.index[2])
    factors = 1 + np.arange(12) // (12 // owners) * (12 // owners)
    assert_holds(fft.spectrum, result, np.fft.fftn(whole * factors[:, None, None]) + np.arange(8))
    assert (executions[-1], fft.callbacks_by) == ({}, "distfft") or owners == 1


def test_a_split_communicator(comm, executions):
    own = comm.Split(comm.rank > 0, -comm.rank)
    with distfft.plan(SHAPE, complex, comm=own) as fft:
        check_native(own, fft, executions)
    own.Free()


def random_plan(comm, devices, seed, dtypes):
    rng = np.random.default_rng([seed, comm.size])
    shape, dtype = tuple(draw(rng, [2, 3, 4, 6, 8, 12, 17]) for _ in range(rng.integers(1, 5))), draw(rng, dtypes)
    axes = draw_axes(rng, len(shape))[:3]
    layouts = {
        name: [
            Brick(box.slices, number % devices)
            for number, box in enumerate(draw_boxes(rng, side, comm.size)[comm.rank])
        ]
        for name, side in (("space", shape), ("spectrum", numpy_forward(np.zeros(shape, dtype), axes).shape))
    }
    return distfft.plan(shape, dtype, axes=axes, **layouts), axes


@pytest.mark.parametrize("seed", range(40))
def test_random_bricks(comm, devices, executions, seed):
    fft, axes = random_plan(comm, devices, seed, DTYPES)
    with fft:
        check_native(comm, fft, executions, axes=axes)


def test_four_dimensions_take_the_rocm_route(executions):
    with distfft.plan((4, 6, 4, 8), complex) as fft:
        check_both_ways(fft)
        assert "takes the rocm route, since rocFFT's plans have at most 3 dimensions" in fft.explain()
        assert fft.transformed_by == "distfft"
    assert executions == []
    with pytest.raises(DistFFTError, match=r"strict allows only.*at most 3 dimensions"):
        distfft.plan((4, 6, 4, 8), complex, strict=True)


def test_strict_refuses_what_rocfft_would_not_do():
    with pytest.raises(DistFFTError, match="strict needs the back end rocm-native"):
        distfft.plan(SHAPE, complex, backend="rocm", strict=True)
    with distfft.plan(SHAPE, complex, strict=True) as fft:
        check_both_ways(fft, scale=2)
        assert (fft.transformed_by, fft.callbacks_by) == ("rocFFT", None)
        x, y = fft.space.scatter(np.ones(SHAPE)), fft.spectrum.scatter(np.zeros(SHAPE))
        with pytest.raises(DistFFTError, match="distfft would apply the store callback, since it reads its position"):
            fft.forward(x, y, store=lambda value, at, data: value + at.index[0])
        assert not np.asarray(y).any()
        with pytest.raises(DistFFTError, match=r"strict allows only.*filter"):
            fft.filter(x, lambda value, at, data: value)


def forms_agree(fft, forms):
    """Every form runs in rocFFT's plan, in both directions, with data that changes from call to call."""
    whole = draw_values(np.random.default_rng(0), fft.space.shape, fft.space.dtype)
    for number, form in enumerate(forms, 2):

        def made(op, scalar, direction, side, form=form):
            return op_callback(op, scalar, form, direction=direction, side=side, backend=fft.backend)

        there = {"load": made("multiply", number, "load", fft.space), "store": made("add", 1, "store", fft.spectrum)}
        y = fft.forward(parts(fft.space, whole), scale=3, **there)
        assert (fft.transformed_by, fft.callbacks_by) == ("rocFFT", "rocFFT")
        assert_holds(fft.spectrum, y, 3 * number * numpy_forward(whole) + 1)
        back = {"load": made("multiply", 4, "load", fft.spectrum), "store": made("divide", number, "store", fft.space)}
        x = fft.inverse(parts(fft.spectrum, numpy_forward(whole).astype(fft.spectrum.dtype)), **back)
        assert fft.callbacks_by == "rocFFT"
        assert_holds(fft.space, x, whole * 4 / number)
    assert_holds(fft.spectrum, fft.forward(parts(fft.space, whole)), numpy_forward(whole))
    assert fft.callbacks_by is None


@pytest.mark.parametrize("dtype", [complex, np.float32])
@pytest.mark.parametrize("row", ["complex slabs", "two bricks on a rank"])
def test_the_real_library_runs_every_form_itself(comm, owners, dtype, row):
    if rocfft().version < (1, 0, 36):
        pytest.skip("this rocFFT applies callbacks more than once")
    space, spectrum = (dealt(comm, owners, boxes(owners)) for boxes in ROWS[row][1:])
    with distfft.plan(SHAPE, dtype, space=space, spectrum=spectrum, strict=True) as fft:
        forms_agree(fft, FORMS)


@pytest.fixture
def double(request, monkeypatch, comm):
    if not ACTIVE or rocfft().version >= (1, 0, 36):
        pytest.skip("the double stands on rocFFT 6.4.3, on the stand-in for HIP")
    return RocfftDouble(monkeypatch, request.param, comm)


@pytest.mark.parametrize("double", [36, 37, 40, 41], indirect=True)
def test_every_form_reaches_a_double_of_each_version(comm, owners, double):
    space, spectrum = (dealt(comm, owners, boxes) for boxes in (slabs(0, owners + 1), slabs(1, owners)))
    jit = double.version >= (41 if owners > 1 else 40)
    with distfft.plan(SHAPE, complex, space=space, spectrum=spectrum, strict=True) as fft:
        forms_agree(fft, FORMS[:2] if jit else FORMS)
        if jit:
            with pytest.raises(DistFFTError, match="takes no function pointers"):
                forms_agree(fft, ["pointer"])
    assert double.runs[-1] == dict.fromkeys(["load", "store"], "JIT" if jit else "pointers")
    # Each plan keeps its buffers, so the last call's are those of the very first.
    assert double.work_buffers[:1] == double.work_buffers[-1:]
    assert bool(double.work_buffers) == (double.version >= 38 and owners > 1)


REAL_ROWS = {
    "slabs": (float, lambda n: slabs(0, n, [*[0, 1, 3, 8][:n], 12]), lambda n: slabs(1, n)),
    "uneven": (np.float32, lambda n: slabs(2, n + 1), lambda n: slabs(0, n + 2)),
    "a rank with none": (float, lambda n: [None, *slabs(1, 2)], lambda n: [np.s_[:, :, :2], None, np.s_[:, :, 2:]]),
}


@pytest.mark.parametrize(
    ("double", "row"),
    [(37, "uneven"), (38, "slabs"), (38, "uneven"), (40, "slabs"), (41, "uneven"), (41, "a rank with none")],
    indirect=["double"],
)
def test_real_plans_on_a_double_of_each_version(comm, owners, double, row):
    dtype, *boxes = REAL_ROWS[row]
    space, spectrum = (dealt(comm, owners, each(owners)) for each in boxes)
    with distfft.plan(SHAPE, dtype, space=space, spectrum=spectrum, strict=True) as fft:
        check_both_ways(fft, scale=0.1239)
        # A rank without bricks has no address for a pointer.
        takes_pointers = double.version < (41 if owners > 1 else 40) and "none" not in row
        forms_agree(fft, FORMS if takes_pointers else FORMS[:2])
        if owners > 1:
            assert ("gathers" not in fft.explain()) == bool(double.distributed_real_runs) == (double.version >= 38)
            assert "move" not in fft.explain() or row != "slabs"


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("double", [38], indirect=True)
def test_random_real_bricks_on_the_double(comm, devices, executions, double, seed):
    fft, axes = random_plan(comm, devices, seed, [np.float32, np.float64])
    with fft:
        check_native(comm, fft, executions, axes=axes)
        several = "cut along" in fft.explain().partition("rocFFT's own plan, along")[2].splitlines()[0]
        assert bool(comm.allreduce(double.distributed_real_runs)) == (several and "gathers" not in fft.explain())


def check_loads_of_a_real_inverse():
    """rocFFT sees a Hermitian spectrum, so it gets a load only if that makes no difference."""
    spectrum = draw_values(np.random.default_rng(0), (12, 6, 5), complex)
    for strict, addend in itertools.product((False, True), (2, 1j)):
        with distfft.plan(SHAPE, float, strict=strict) as fft:
            y, x, load = parts(fft.spectrum, spectrum), parts(fft.space, np.zeros(SHAPE)), Callback(plus, {"s": addend})
            if strict and addend == 1j:
                with pytest.raises(DistFFTError, match=r"load callback, since .* not Hermitian"):
                    fft.inverse(y, x, load=load)
                assert_holds(fft.space, x, np.zeros(SHAPE))
                continue
            assert_holds(fft.space, fft.inverse(y, x, load=load), np.fft.irfftn(spectrum + addend))
            assert fft.callbacks_by == ("rocFFT" if addend == 2 else "distfft")


@pytest.mark.parametrize("double", [38, 41], indirect=True)
def test_loads_of_a_real_inverse_on_the_double(double):
    check_loads_of_a_real_inverse()


def test_loads_of_a_real_inverse_on_the_real_library():
    if rocfft().version < (1, 0, 36):
        pytest.skip("this rocFFT applies callbacks more than once")
    check_loads_of_a_real_inverse()


@pytest.mark.parametrize("double", [40], indirect=True)
def test_a_lone_brick_takes_jit_callbacks_a_version_earlier(comm, double):
    own = comm.Split(comm.rank)
    with distfft.plan(SHAPE, complex, comm=own, strict=True) as fft:
        forms_agree(fft, ["source"])
    own.Free()
    assert double.runs[-1] == {"load": "JIT", "store": "JIT"}


@pytest.mark.parametrize("double", [37], indirect=True)
@pytest.mark.parametrize("cause", ["not declared elementwise", "fail on gfx1250", "not the same on all bricks"])
def test_distfft_keeps_the_callbacks_that_rocfft_must_not_get(comm, owners, double, monkeypatch, cause):
    whole, load = draw_values(np.random.default_rng(0), SHAPE, complex), op_callback("multiply", 2, "source")
    with distfft.plan(SHAPE, complex) as other:
        device = other.space.empty().storage.device
    if "gfx1250" in cause:
        monkeypatch.setattr(device, "hardware", device.hardware._replace(architecture="gfx1250"))
    with distfft.plan(SHAPE, complex, space=dealt(comm, owners, slabs(0, owners))) as fft:
        factors = np.full(12, 2)
        if "declared" in cause:
            load = SourceCallback(load.source, load.symbol, load.data)
        elif "same" in cause:
            load = [load if brick.slices[0].start == 0 else None for brick in fft.space.bricks]
            factors[12 // owners :] = 1
        y = fft.forward(parts(fft.space, whole), load=load)
        assert_holds(fft.spectrum, y, np.fft.fftn(whole * factors[:, None, None]))
        assert (fft.callbacks_by, double.runs, cause in fft.explain()) == ("distfft", [], True)


@only_on_the_stand_in
@pytest.mark.parametrize("direction", ["load", "store"])
def test_a_module_gives_the_function_that_a_jit_callback_is(direction):
    source = op_callback("add", 1, "source", direction=direction).source
    code = distfft.CallbackModule(source, complex, "rocm").bitcode(direction, "amdgcnspirv", direction)
    assert b"distfft_callback" in code
    with pytest.raises(distfft.CallbackError, match="could not compile"):
        distfft.CallbackModule(source, complex, "rocm").bitcode(
            direction, "amdgcnspirv", "store" if direction == "load" else "load"
        )


def test_real_plans_are_distributed_from_1_0_38():
    problem, topology = Problem(SHAPE, np.dtype(float), (0, 1, 2), "none"), Topology(np.arange(3))
    sides = spread(SHAPE, [2], 3), spread(problem.spectrum_shape, [0], 3)
    older, newer = (arrange(problem, *sides, topology, distributes) for distributes in (False, True))
    assert (older.gathers, older.space.cut_axes, older.spectrum.cut_axes) == (True, (0,), (0,))
    assert (newer.gathers, len(newer.space.owner)) == (False, 3)
    assert not set(newer.space.cut_axes) & {2, *newer.spectrum.cut_axes}


def test_rocfft_is_found_beside_the_hipfft_of_a_pip_install(monkeypatch, tmp_path):
    tried, own = [], rocfft()._library
    monkeypatch.setitem(
        sys.modules, "rocm_sdk", SimpleNamespace(find_libraries=lambda name: [tmp_path / f"lib{name}.so"])
    )
    monkeypatch.setattr(sys.modules[Rocfft.__module__], "_load", lambda names: tried.extend(names) or own)
    Rocfft()
    assert str(tmp_path / "librocfft.so.0") in tried


@pytest.mark.parametrize("fault", ["wrong", "refused", "failing"])
def test_a_plan_that_fails_its_check_is_not_used(comm, monkeypatch, fault):
    execute, make = RocfftPlan.execute, Rocfft.plan_bricks
    if fault == "failing" and comm.size > 1:
        pytest.skip("the other ranks would be left inside rocFFT")

    def run_and_spoil(plan, execution):
        execute(plan, execution)
        if isinstance(execution.sources, list):
            if fault == "failing":
                raise DistFFTError("rocfft_execute returned failure")
            value, device = np.zeros(1, complex), fft.space.empty().storage.device
            device.finish_all_streams()
            device.copy(execution.targets[0], value.ctypes.data, value.nbytes, "to device")

    def make_and_refuse(*arguments):
        make(*arguments).destroy()
        raise DistFFTError("rocfft_plan_create returned failure")

    if comm.rank == comm.size - 1:
        monkeypatch.setattr(
            *(
                (Rocfft, "plan_bricks", make_and_refuse)
                if fault == "refused"
                else (RocfftPlan, "execute", run_and_spoil)
            )
        )
    cause = {"wrong": "rocFFT's own plan gave a wrong", "refused": "rocfft_plan_create", "failing": "rocfft_execute"}[
        fault
    ]
    with distfft.plan(SHAPE, complex) as fft:
        check_both_ways(fft)
        assert f"the inverse transform takes the rocm route, since {cause}" in fft.explain()
        assert fft.transformed_by == "distfft"
    with distfft.plan(SHAPE, complex, strict=True) as fft:
        for _ in range(2):
            with pytest.raises(DistFFTError, match=f"strict allows only.*{cause}"):
                fft.forward(fft.space.empty())


@only_on_the_stand_in
@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("missing", ["built without MPI", "GPU-aware MPI"])
def test_what_rocfft_needs_of_mpi(comm, monkeypatch, missing):
    if missing == "GPU-aware MPI":
        monkeypatch.setenv("MPICH_GPU_SUPPORT_ENABLED", "0")
    elif comm.rank == 1:
        monkeypatch.setitem(rocfft()._functions, "plan_description_set_comm", lambda *_: 1)
    with pytest.raises(DistFFTError, match=f"{missing}.*use backend 'rocm'"):
        distfft.plan(SHAPE, complex)
