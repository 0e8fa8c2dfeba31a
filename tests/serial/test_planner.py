"""Every rank's schedule is played out here with NumPy, so topologies can be tested that no job here could have."""

from collections import Counter, defaultdict, deque
from dataclasses import replace

import numpy as np
import pytest
from drawing import (
    DTYPES,
    along_axis,
    assert_close,
    draw,
    draw_axes,
    draw_boxes,
    draw_shape,
    draw_spectral_options,
    draw_values,
    spectral,
)

import distfft
from distfft.geometry.partition import Partition, grid
from distfft.planner.blocking import Cache, fit_to_cache
from distfft.planner.delivery import Delivery, usual_delivery
from distfft.planner.layouts import default_partition
from distfft.planner.problem import Problem
from distfft.planner.route import find_route
from distfft.planner.schedule import build_schedule
from distfft.planner.steps import Barrier, Message, Operand, Pass, Start, Wait
from distfft.planner.topology import Topology

COMPLEX = np.dtype(complex)


class Machine:
    """Runs ranks in a random order, as far apart as barriers allow, and moves bytes as early or as late as it may."""

    def __init__(self, schedules, topology, rng):
        self.schedules, self.topology, self.rng = schedules, topology, rng
        self.arenas = {
            arena: np.full(size, 0xFF, np.uint8) for each in schedules for arena, size in each.arenas.items()
        }

    def run(self, direction, inputs, outputs):
        self.barriers = np.zeros(self.topology.ranks, int)
        self.sends, self.receives = defaultdict(deque), defaultdict(deque)
        self.pending, self.eager = Counter(), self.rng.random() < 0.5
        steps = [getattr(schedule, direction) for schedule in self.schedules]
        running = [self.play(rank, own, inputs, outputs) for rank, own in enumerate(steps)]
        for _ in range(100_000):
            chosen = draw(self.rng, running)
            if next(chosen, "done") == "done":
                running.remove(chosen)
            if not running:
                return
        pytest.fail("the ranks are deadlocked")

    def play(self, rank, steps, inputs, outputs):
        for step in steps:
            if isinstance(step, Pass):
                self.transform(rank, step, inputs, outputs)
            elif isinstance(step, Barrier):
                self.barriers[rank] += 1
                while self.barriers[self.topology.group == self.topology.group[rank]].min() < self.barriers[rank]:
                    yield
            elif isinstance(step, Start):
                self.pending[step] = len(step.sends + step.receives)
                for message in step.sends:
                    self.sends[rank, message.peer].append((step, message))
                for message in step.receives:
                    self.receives[message.peer, rank].append((step, message))
                while self.eager and self.deliver(rank):
                    pass
            else:
                while self.pending[step.start]:
                    self.deliver(rank, step.start)
                    yield
            yield

    def deliver(self, rank, wanted=None):
        """Moves the next message of each of the rank's pairs. Returns whether there was any."""
        pairs = [
            pair
            for pair in list(self.sends)
            if rank in pair and self.sends[pair] and self.receives[pair]
            if wanted is None or wanted in (start for start, _ in self.sends[pair] + self.receives[pair])
        ]
        for pair in pairs:
            starts, messages = zip(self.sends[pair].popleft(), self.receives[pair].popleft(), strict=True)
            source, target = map(self.bytes_of, messages)
            target[...] = source.reshape(target.shape)
            self.pending.subtract(starts)
        return bool(pairs)

    def bytes_of(self, message):
        shape, strides = (*message.shape, message.itemsize), (*message.strides, 1)
        return np.ndarray(shape, np.uint8, self.arenas[message.arena], message.offset, strides)

    def parts(self, rank, port, wholes):
        if isinstance(port.memory, Operand):
            yield ..., wholes[port.memory.field][port.box.slices]
            return
        assert sum(segment.box.volume for segment in port.memory) == port.box.volume
        for segment in port.memory:
            assert self.topology.group[segment.arena.owner] == self.topology.group[rank]
            inside = tuple(
                map(slice, *(np.subtract(c, port.box.lower) for c in (segment.box.lower, segment.box.upper)))
            )
            yield (
                inside,
                np.ndarray(segment.box.shape, port.stored, self.arenas[segment.arena], segment.offset, segment.strides),
            )

    def transform(self, rank, step, inputs, outputs):
        data = np.empty(step.inputs[0].box.shape, np.promote_types(step.inputs[0].dtype, np.float64))
        for inside, part in self.parts(rank, step.inputs[0], inputs):
            data[inside] = part
        for operation in step.operations:
            assert data.shape[operation.axis] == operation.length_in
            norm = "forward" if operation.inverse else "backward"
            data = along_axis(
                data, operation.axis, operation.kind, operation.length, operation.modes, operation.inverse, norm
            ).take(range(operation.length_out), operation.axis)
        for inside, part in self.parts(rank, step.outputs[0], outputs):
            part[...] = data[inside]


def draw_partition(rng, problem, shape, ranks):
    kind = draw(rng, ["free", "default", "bricks", "bricks"])
    if kind == "bricks":
        return Partition.of(shape, draw_boxes(rng, shape, ranks))
    return default_partition(problem, shape, ranks) if kind == "default" else None


@pytest.mark.parametrize("seed", range(400))
def test_schedules_compute_the_transform(seed):
    rng = np.random.default_rng(seed)
    shape, ranks = draw_shape(rng, 3000), int(rng.integers(1, 13))
    axes = draw_axes(rng, len(shape))
    options = draw_spectral_options(rng, shape, axes)
    problem = Problem(shape, draw(rng, DTYPES), axes, "none", **options)
    topology = draw(rng, [Topology(np.arange(ranks)), *(Topology(rng.integers(n, size=ranks)) for n in (1, 2, 4))])
    routes = []
    for _ in range(draw(rng, [1, 1, 2])):
        space, spectrum = (draw_partition(rng, problem, side, ranks) for side in (shape, problem.spectrum_shape))
        route = fit_to_cache(find_route(problem, space, spectrum, topology), Cache(draw(rng, [1, 500, 2**22])))
        assert space is None or route[0].before.ownership == space.ownership
        assert spectrum is None or route[-1].after.ownership == spectrum.ownership
        routes.append(route)
    ways = [
        Delivery(),
        Delivery(combined=True),
        *(Delivery(chunks, paired=paired) for chunks in (2, 3, 8) for paired in (False, True)),
    ]
    delivery = replace(draw(rng, ways), narrow=problem.dtype.char in "fF") if topology.groups > 1 else None
    schedules = [
        build_schedule(
            routes, topology, rank, padding=["strides", "none", "rows"][seed % 3], fortran=seed % 2, delivery=delivery
        )
        for rank in range(ranks)
    ]
    machine = Machine(schedules, topology, rng)

    spaces = [draw_values(rng, shape, problem.dtype) for _ in routes]
    spectra = [np.full(problem.spectrum_shape, np.nan, problem.spectrum_dtype) for _ in routes]
    machine.run("forward", spaces, spectra)
    for space, spectrum in zip(spaces, spectra, strict=True):
        assert_close(spectrum, spectral(space, shape, problem.dtype, axes, "none", **options))
        space[...] = np.nan
    machine.run("inverse", spectra, spaces)
    for space, spectrum in zip(spaces, spectra, strict=True):
        assert_close(space, spectral(spectrum, shape, problem.dtype, axes, "none", inverse=True, **options))
    given, filtered = [space.copy() for space in spaces], [np.full_like(space, np.nan) for space in spaces]
    machine.run("filter", given, filtered)
    for space, result in zip(spaces, filtered, strict=True):
        there = spectral(space, shape, problem.dtype, axes, "none", **options)
        assert_close(result, spectral(there, shape, problem.dtype, axes, "none", inverse=True, **options))


def route_of(shape, ranks, *, axes=None, counts=None, free=False, group=None, dtype=COMPLEX):
    problem = Problem(shape, dtype, axes or tuple(range(len(shape))), "backward")
    topology = Topology(np.zeros(ranks, int) if group is None else group)
    space = grid(shape, counts) if counts else default_partition(problem, shape, ranks)
    spectrum = None if free else space.resized(problem.spectrum_shape)
    return fit_to_cache(find_route(problem, space, spectrum, topology), Cache(2**22)), topology


def test_slabs_take_planes_then_lines_and_a_free_spectrum_saves_the_copy():
    assert [stage.axes for stage in route_of((256, 256, 256), 2)[0]] == [(2, 1), (0,), ()]
    assert [stage.axes for stage in route_of((256, 256, 256), 2, free=True)[0]] == [(2, 1), (0,)]


@pytest.mark.parametrize("dtype", [COMPLEX, np.dtype(float)])
@pytest.mark.parametrize(("shape", "ranks"), [((121, 125, 120), 2), ((108, 140, 63), 8), ((200, 154, 121), 64)])
def test_uneven_slabs_take_the_same_route(shape, ranks, dtype):
    assert [stage.axes for stage in route_of(shape, ranks, dtype=dtype)[0]] == [(2, 1), (0,), ()]


def test_short_rows_are_not_cut_while_other_axes_can_be():
    for shape, axes in ((20, 22, 28, 16), None), ((105, 105, 120, 3), (0, 1, 2)):
        route, _ = route_of(shape, 16, axes=axes, free=True)
        assert not any(3 in stage.before.cut_axes for stage in route)


def test_a_shared_stage_keeps_short_rows_in_order_with_equal_strides():
    route, topology = route_of((64, 63, 20), 2, free=True)
    (output,) = build_schedule([route], topology, 0).forward[0].outputs
    assert [segment.strides for segment in output.memory] == [(10304, 320, 16)] * 2


def test_planes_too_large_for_the_cache_need_no_extra_pass():
    assert [stage.axes for stage in route_of((1024, 1024, 1024), 8)[0]] == [(2,), (0,), (1,)]


def test_a_batch_split_exchanges_nothing():
    route, topology = route_of((8, 32, 32), 4, axes=(1, 2), counts=(4, 1, 1), group=np.arange(4))
    assert [type(step) for step in build_schedule([route], topology, 1).forward] == [Pass]


def test_pencils_trade_within_their_row_and_column():
    route, topology = route_of((128, 128, 128), 4096, counts=(64, 64, 1), free=True, group=np.arange(4096))
    steps = build_schedule([route], topology, 9).forward
    assert [type(step) for step in steps] == [Pass, Start, Wait, Pass, Start, Wait, Pass]
    assert [len(step.sends) for step in steps if isinstance(step, Start)] == [63, 63]


@pytest.mark.parametrize("free", [False, True])
def test_a_vector_stays_together_unless_ranks_would_idle(free):
    route, _ = route_of((4, 16, 16), 4, axes=(1, 2), free=free)
    assert 0 not in route[0].before.cut_axes + route[-1].after.cut_axes
    route, _ = route_of((12, 3), 4, axes=(1,), free=free)
    assert route[0].before.busy_ranks == route[-1].after.busy_ranks == 4


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("counts", [(2, 1, 1), (5, 1, 1), (4, 4, 1), (2, 2, 2), (1, 1, 4)])
@pytest.mark.parametrize(("shared", "most"), [(True, 1.15), (False, 2.2)])
def test_stage_memory(dtype, counts, shared, most):
    ranks = int(np.prod(counts))
    route, topology = route_of(
        (256,) * 3, ranks, counts=counts, dtype=dtype, group=None if shared else np.arange(ranks)
    )
    used = sum(sum(build_schedule([route], topology, rank).arenas.values()) for rank in range(ranks))
    assert used <= most * np.prod(route[-1].after.shape) * route[-1].dtype_out.itemsize


def test_chunks_leave_before_the_last_is_made_and_are_used_before_the_last_arrives():
    route, topology = route_of((256,) * 3, 2, free=True, group=np.arange(2))
    schedule = build_schedule([route], topology, 0, delivery=usual_delivery([route], topology))
    for steps in schedule.forward, schedule.inverse:
        passes = [number for number, step in enumerate(steps) if isinstance(step, Pass)]
        sends = [number for number, step in enumerate(steps) if isinstance(step, Start) and step.sends]
        arrivals = [number for number, step in enumerate(steps) if isinstance(step, Wait) and step.start.receives]
        assert len(passes) == 16
        assert sends[0] < passes[1]
        assert arrivals[-1] > passes[-2]
        assert all(message.is_span for number in sends for message in steps[number].sends)


def test_nodes_combine_small_messages_and_share_the_work():
    route, topology = route_of((32, 32, 32), 32, free=True, group=np.arange(32) // 8)
    delivery = usual_delivery([route], topology)
    steps = [build_schedule([route], topology, rank, delivery=delivery).forward for rank in range(8)]
    sends = [[message for step in own if isinstance(step, Start) for message in step.sends] for own in steps]
    assert sorted(map(len, sends)) == [0] * 5 + [1] * 3
    assert sum(message.size for own in sends for message in own) == 32**3 * 16 // 4 * 3 // 4


def test_counts_past_32_bits():
    text = distfft.explain(np.array([2048, 1024, 1024], np.int32), complex, ranks=2, transport="mpi", spectrum="any")
    assert "8.0 GiB sent in 1 message" in text
    assert Problem((2048, 1024, 1024), COMPLEX, (0, 1, 2), "backward").norm_factor(inverse=True) == 2.0**-31


@pytest.mark.slow
def test_many_dimensions_and_many_ranks():
    assert "on 16 ranks" in distfft.explain((2,) * 20, complex, ranks=16, ranks_per_node=4)
    assert "within each of 64 nodes" in distfft.explain((1024,) * 3, float, ranks=4096, ranks_per_node=64)


def test_a_transposed_message_is_no_span_although_it_has_no_gaps():
    message = Message(1, None, 0, (3, 1, 6, 23), (1104, 0, 184, 8), 8)
    assert (message.is_span, replace(message, strides=(184, 0, 552, 8)).is_span) == (True, False)
