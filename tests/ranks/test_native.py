"""rocFFT's own plan runs wherever it can, and the result is right on the plans that rocFFT alone gets wrong."""

import itertools

import numpy as np
import pytest
from drawing import DTYPES, draw, draw_axes, draw_boxes, draw_values, numpy_forward
from holding import as_list, assert_holds, check_both_ways, parts
from stand_in import only_on_the_stand_in

import distfft
from distfft import Brick, Callback, DistFFTError, Grid
from distfft.gpu.rocm.callback_functions import rocfft_takes_callbacks
from distfft.gpu.rocm.rocfft import Rocfft, RocfftPlan, rocfft

pytestmark = [pytest.mark.mpi, pytest.mark.backends("rocm-native")]
SHAPE = (12, 6, 8)


@pytest.fixture
def executions(monkeypatch):
    """The arguments of each execution of a plan that was made with `plan_bricks`."""
    seen, run = [], RocfftPlan.run_bricks

    def spy(plan, sources, targets, load=None, store=None, work=0):
        if plan._stream is None:
            seen.append({"sources": sources, "load": load, "store": store})
        run(plan, sources, targets, load, store, work)

    monkeypatch.setattr(RocfftPlan, "run_bricks", spy)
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
        handed = rocfft_takes_callbacks() and dtype is not float
        assert ("rocFFT gets" in fft.explain()) == handed
        for direction in "load", "store":
            if handed:
                functions, data = executions[0][direction]
                assert len(set(functions)) == len(set(data)) == len(as_list(x))
            else:
                assert executions[0][direction] is None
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
    assert executions[-1]["load"] is executions[-1]["store"] is None or owners == 1


def test_a_split_communicator(comm, executions):
    own = comm.Split(comm.rank > 0, -comm.rank)
    with distfft.plan(SHAPE, complex, comm=own) as fft:
        check_native(own, fft, executions)
    own.Free()


@pytest.mark.parametrize("seed", range(40))
def test_random_bricks(comm, devices, executions, seed):
    rng = np.random.default_rng([seed, comm.size])
    shape, dtype = tuple(draw(rng, [2, 3, 4, 6, 8, 12, 17]) for _ in range(rng.integers(1, 5))), draw(rng, DTYPES)
    axes = draw_axes(rng, len(shape))[:3]
    layouts = {
        name: [
            Brick(box.slices, number % devices)
            for number, box in enumerate(draw_boxes(rng, side, comm.size)[comm.rank])
        ]
        for name, side in (("space", shape), ("spectrum", numpy_forward(np.zeros(shape, dtype), axes).shape))
    }
    with distfft.plan(shape, dtype, axes=axes, **layouts) as fft:
        check_native(comm, fft, executions, axes=axes)


def test_four_dimensions_take_the_rocm_route(executions):
    with distfft.plan((4, 6, 4, 8), complex) as fft:
        check_both_ways(fft)
        assert "takes the rocm route, since rocFFT's plans have at most 3 dimensions" in fft.explain()
    assert executions == []


@pytest.mark.parametrize("fault", ["wrong", "refused"])
def test_a_plan_that_fails_its_check_is_not_used(comm, monkeypatch, fault):
    run, make = RocfftPlan.run_bricks, Rocfft.plan_bricks

    def run_and_spoil(plan, sources, targets, *others, **options):
        run(plan, sources, targets, *others, **options)
        if plan._stream is None:
            value, device = np.zeros(1, complex), fft.space.empty().storage.device
            device.finish_all_streams()
            device.copy(targets[0], value.ctypes.data, value.nbytes, "to device")

    def make_and_refuse(*arguments):
        make(*arguments).destroy()
        raise DistFFTError("rocfft_plan_create returned failure")

    if comm.rank == comm.size - 1:
        monkeypatch.setattr(
            *(
                (RocfftPlan, "run_bricks", run_and_spoil)
                if fault == "wrong"
                else (Rocfft, "plan_bricks", make_and_refuse)
            )
        )
    with distfft.plan(SHAPE, complex) as fft:
        check_both_ways(fft)
        cause = "rocFFT's own plan gave a wrong result" if fault == "wrong" else "rocfft_plan_create returned failure"
        assert f"the inverse transform takes the rocm route, since {cause}" in fft.explain()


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
