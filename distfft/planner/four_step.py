"""The four-step transform, which takes one long axis as rows x columns so that its line can stay spread over workers.

With index j = j1 * columns + j2 and wave number k = k1 + rows * k2, it transforms along j1, multiplies by the twiddles
exp(-2 pi i k1 j2 / length), and transforms along j2. A length that does not factor well is a convolution with a chirp,
which is a filter on a longer line that does (Bluestein's method).
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from distfft.geometry.box import Box, Shape, with_length
from distfft.geometry.partition import Partition, spread
from distfft.planner.factors import Factors
from distfft.planner.problem import Operation, Problem
from distfft.planner.route import Route, Stage, moving_route
from distfft.planner.schedule import Schedule
from distfft.planner.steps import DIRECTED_ROLES, SIDES, Folding, Map, Operand, Pass, Port, SideName, Step
from distfft.planner.topology import Topology

# A shorter line is faster on one worker, and small there.
LEAST_LENGTH = 2**16
ROWS_PER_WORKER = 4


@dataclass(frozen=True, eq=False)
class FourStep:
    """A long line's routes and steps.

    A whole line that factors well is transformed in the caller's bricks. If it is real, its columns leave half of the
    rows, whose later modes are the mirror images of the others. Any other line is embedded in a complex buffer, to and
    from which it is moved.
    """

    problem: Problem
    factors: Factors
    callers: tuple[dict[SideName, Partition], ...]  # by field
    topology: Topology

    @classmethod
    def of(cls, problem: Problem, routes: Sequence[Route], topology: Topology) -> "FourStep | None":
        """Returns None unless a field's route would leave most workers idle on a line that the caller has spread."""
        line, *others = problem.operations or [None]
        if line is None or others or not line.is_fourier or line.length < LEAST_LENGTH:
            return None
        callers = tuple(dict(zip(SIDES, (route[0].before, route[-1].after), strict=True)) for route in routes)
        for route, sides in zip(routes, callers, strict=True):
            busy = next(stage.before.busy_ranks for stage in route if stage.operations)
            if 2 * busy <= max(side.busy_ranks for side in sides.values()):
                return cls(problem, _factors(line, topology.workers), callers, topology)
        return None

    @property
    def is_padded(self) -> bool:
        """Whether it is a convolution on a line that is longer than the transform."""
        return self.factors.length > self.problem.padded_shape[self.factors.axis]

    @property
    def is_embedded(self) -> bool:
        return self.is_padded or not self.problem.operations[0].is_plain

    @property
    def has_real_columns(self) -> bool:
        return self.problem.operations[0].is_real and not self.is_embedded

    @cached_property
    def buffer(self) -> Partition:
        """The bricks of an embedded line."""
        shape = with_length(self.problem.shape, self.factors.axis, self.factors.length)
        return spread(shape, [self.factors.axis], self.topology.workers).occupied

    @cached_property
    def routes(self) -> tuple[Route, ...]:
        """Each field's folded transform and, for embedded lines, then its moves from each side to the buffer."""
        dtypes = self.problem.dtype, self.problem.spectrum_dtype
        moves = [
            moving_route(sides[side], self._in_buffer(side), dtype)
            for side, dtype in zip(SIDES, dtypes, strict=True)
            for sides in self.callers * self.is_embedded
        ]
        return *map(self._folded_route, range(len(self.callers))), *moves

    def schedule(self, build: Callable[[slice], Schedule]) -> Schedule:
        """Joins the routes' steps. `build` gives the schedule of some of them, with their numbers as the fields'."""
        fields = len(self.callers)
        parts = [build(slice(first, first + fields)) for first in range(0, len(self.routes), fields)]
        inner = parts[0]
        arenas = {arena: size for part in parts for arena, size in part.arenas.items()}
        if not self.is_embedded:
            return Schedule(self._unfolded(inner.forward), self._unfolded(inner.inverse), arenas)

        def embedded(source: int, target: int, prefix: str) -> tuple[Step, ...]:
            steps = inner.filter if self.is_padded else inner.inverse if prefix else inner.forward
            return _in_turn(
                self._moving(parts[source].forward, SIDES[source - 1]),
                self._unfolded(steps, prefix),
                self._moving(parts[target].inverse, SIDES[target - 1]),
            )

        setup = self._unfolded(build(slice(0, 1)).forward, "setup ") if self.is_padded else ()
        return Schedule(embedded(1, 2, ""), embedded(2, 1, "inverse "), arenas, setup)

    def buffer_bytes(self, rank: int) -> int:
        """The size of the buffers, and of the chirp's spectrum."""
        elements = sum(box.volume for box in self.buffer.boxes_of(rank))
        return elements * self.problem.spectrum_dtype.itemsize * (self.is_embedded * len(self.callers) + self.is_padded)

    def _folded_route(self, field: int) -> Route:
        axis, topology, is_real = self.factors.axis, self.topology, self.has_real_columns
        stages = [
            Stage(self._folded("space", field), self.problem.dtype if is_real else self.problem.spectrum_dtype, ())
        ]
        for whole, cut, role in (axis, axis + 1, "twiddle"), (axis + 1, axis, "conjugate" if is_real else None):
            shape, dtype = stages[-1].after.shape, stages[-1].dtype_out
            boxes = spread(shape, [cut], topology.workers).dealt_to(topology.workers_by_group).occupied
            operation = Operation(whole, "rfft" if dtype.kind == "f" else "fft", shape[whole], shape[whole], dtype)
            stages.append(Stage(boxes, dtype, (operation,), map_role=role))
        return *stages, *[Stage(self._folded("spectrum", field), stages[-1].dtype_out, ())] * (not self.is_padded)

    def _line(self, side: SideName, field: int) -> Partition:
        """The bricks of the complex line, before folding."""
        return self.buffer if self.is_embedded else self.callers[field][side]

    def _folded(self, side: SideName, field: int) -> Partition:
        boxes = [[each for _, _, each in self._pieces(side, field, worker)] for worker in range(self.topology.workers)]
        rows = self.factors.rows // 2 + 1 if self._has_images(side) else self.factors.rows
        return Partition.of(self.factors.with_axis_as(self.problem.shape, rows, self.factors.columns), boxes)

    def _has_images(self, side: SideName) -> bool:
        return side == "spectrum" and self.has_real_columns

    def _repeats_modes(self, step: Step) -> bool:
        """Whether it would load or store some of the caller's modes a second time, which a callback could notice."""
        ports = step.inputs + step.outputs if isinstance(step, Pass) and self.has_real_columns else ()
        modes = [port.box for port in ports if isinstance(port.memory, Operand) and port.memory.role == "spectrum"]
        return any(map(self.factors.is_repeat, modes))

    def _pieces(self, side: SideName, field: int, worker: int) -> list[tuple[int, Box, Box]]:
        """Each folded piece of the worker's bricks, after that brick's number and box."""
        factors, bricks = self.factors, enumerate(self._line(side, field).boxes_of(worker))
        fold = factors.real_pieces if self._has_images(side) else partial(factors.pieces, spectral=side == "spectrum")
        return [(number, box, piece) for number, box in bricks for piece in fold(box)]

    def _in_buffer(self, side: SideName) -> Partition:
        boxes = [[box for box, _ in self._parts(side, worker)] for worker in range(self.topology.workers)]
        return Partition.of(self.callers[0][side].shape, boxes)

    def _parts(self, side: SideName, worker: int) -> Iterator[tuple[Box, Shape]]:
        """The boxes of a side that a worker's buffer holds, each with that side's index of the buffer's start.

        A truncated spectrum's negative modes lie at the end of the whole one.
        """
        (line,), axis, shape = self.problem.operations, self.factors.axis, self.callers[0][side].shape
        negative = self.problem.negative_from(True)[axis] if side == "spectrum" and line.truncates else shape[axis]
        for brick in self.buffer.boxes_of(worker):
            for low, high, shift in (0, negative, 0), (negative, shape[axis], line.length - shape[axis]):
                origin = with_length(brick.lower, axis, brick.lower[axis] - shift)
                low, high = max(low, origin[axis]), min(high, brick.upper[axis] - shift)
                if low < high:
                    yield brick.along(axis, low, high), origin

    def _unfolded(self, steps: Sequence[Step], prefix: str = "") -> tuple[Step, ...]:
        """The folded transform's steps, with its pieces found in the bricks of the line.

        An embedded line's maps get the roles "embed", "filter" and "extract", after the prefix.
        """

        def find(piece: Operand) -> tuple[Operand, Shape, Folding, Shape] | None:
            """Returns the brick's operand and origin, and the piece's folding and shift."""
            if piece.role not in ("space", "spectrum", "result") or (self.is_padded and piece.role == "spectrum"):
                return None
            side: SideName = "spectrum" if piece.role == "spectrum" else "space"
            number, brick, box = self._pieces(side, piece.field, piece.worker)[piece.number]
            operand = Operand("buffer" if self.is_embedded else side, piece.worker, piece.field, number)
            folding = self.factors.folding(len(brick.lower), side == "spectrum")
            if self._has_images(side) and self.factors.is_image(box):
                axis = self.factors.axis
                backwards = tuple((each, -multiple if each == axis else multiple) for each, multiple in folding)
                return operand, brick.lower, backwards, with_length((0,) * len(brick.lower), axis, self.factors.length)
            return operand, brick.lower, folding, ()

        def unfold_port(port: Port) -> Port:
            if not isinstance(port.memory, Operand):
                return port
            if found := find(port.memory):
                return replace(port, memory=found[0], origin=found[1], folding=found[2], shift=found[3])
            return replace(port, memory=Operand("chirp spectrum", port.memory.worker))

        def unfold_body(step: Pass) -> Iterator[Operation | Map]:
            for place, item in enumerate(step.body):
                if isinstance(item, Operation):
                    yield item
                elif item.operand.role.endswith(DIRECTED_ROLES):
                    yield Map(replace(item.operand, field=0))
                elif not (found := find(item.operand)):
                    yield Map(Operand(prefix + item.operand.role, item.operand.worker))
                elif self.is_embedded:
                    loading = place == 0 and isinstance(step.inputs[0].memory, Operand)
                    yield Map(Operand(prefix + ("embed" if loading else "extract"), item.operand.worker), found[2])
                else:
                    yield Map(found[0], found[2], shift=found[3])

        unfolded: list[Step] = []
        for step in itertools.filterfalse(self._repeats_modes, steps):
            if isinstance(step, Pass):
                step = replace(step.with_ports(unfold_port), body=tuple(unfold_body(step)))
            unfolded.append(step)
        return tuple(unfolded)

    def _moving(self, steps: Sequence[Step], side: SideName) -> list[Step]:
        """The steps of a move between one side and the buffer, under those names."""
        buffer = "real buffer" if side == "space" and self.problem.dtype.kind == "f" else "buffer"

        def operand(old: Operand) -> Operand:
            role, number = (side, old.number) if old.role == "space" else (buffer, 0)
            return Operand(role, old.worker, old.field % len(self.callers), number)

        def port(old: Port) -> Port:
            if not isinstance(piece := old.memory, Operand):
                return old
            parts = list(self._parts(side, piece.worker))
            origin = old.origin if piece.role == "space" else parts[piece.number][1]
            return replace(old, memory=operand(piece), origin=origin)

        def renamed(step: Pass) -> Pass:
            body = tuple(Map(operand(item.operand)) for item in step.body if isinstance(item, Map))
            return replace(step.with_ports(port), body=body)

        return [renamed(step) if isinstance(step, Pass) else step for step in steps]


def _in_turn(*parts: Sequence[Step]) -> tuple[Step, ...]:
    """Joins lists of steps, and numbers their stages anew."""
    numbers: dict[tuple[int, int], int] = {}
    steps = itertools.chain.from_iterable(zip(itertools.repeat(part), steps) for part, steps in enumerate(parts))
    return tuple(
        replace(step, stage=numbers.setdefault((part, step.stage), len(numbers))) if isinstance(step, Pass) else step
        for part, step in steps
    )


def _factors(line: Operation, workers: int) -> Factors:
    length, root = line.length, math.isqrt(line.length)
    divisors = np.flatnonzero(length % np.arange(1, root + 1) == 0) + 1
    if (rows := int(divisors[-1])) >= max(2, min(ROWS_PER_WORKER * workers, root // 4)):
        rows = length // rows if line.is_real else rows  # of which half are left
        return Factors(line.axis, rows, length // rows)
    rows = 2 ** math.isqrt(2 * length).bit_length() // 2
    least = -(-2 * length // rows)
    return Factors(line.axis, rows, min(odd * 2 ** (-(-least // odd) - 1).bit_length() for odd in (1, 3, 5, 7, 9, 15)))
