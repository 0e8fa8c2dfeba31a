"""The steps of a schedule. They name memory symbolically, so a back end can put it anywhere."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from distfft.geometry.box import Box, Shape
from distfft.geometry.dtypes import DType, in_single
from distfft.geometry.strides import c_strides
from distfft.planner.problem import Operation

SideName = Literal["space", "spectrum"]
SIDES: tuple[SideName, SideName] = ("space", "spectrum")
Reduction = Literal["sum", "max", "min"]
# For each reduction: how two values combine, and the value that changes nothing.
COMBINERS: dict[str, np.ufunc] = {"sum": np.add, "max": np.maximum, "min": np.minimum}
IDENTITIES: dict[str, float] = {"sum": 0.0, "max": -np.inf, "min": np.inf}
Direction = Literal["forward", "inverse", "filter"]
# For each axis of a pass, the axis of the array along which it moves, and by how many elements. Empty if alike.
Folding = tuple[tuple[int, int], ...]
# Those of a four-step transform's maps that the inverse has its own version of.
DIRECTED_ROLES = "twiddle", "conjugate"


@dataclass(frozen=True)
class Operand:
    """Names an array or an elementwise expression, or one of each, that comes with a call.

    The roles "space" and "spectrum" are the caller's non-empty bricks with their callbacks, numbered for each worker
    and field. A filter adds "filter" and "result", and a four-step transform has roles of its own.
    """

    role: str
    worker: int
    field: int = 0
    number: int = 0


@dataclass(frozen=True)
class Arena:
    """A stretch of one worker's plan memory, for one field. Its group can reach it."""

    owner: int
    field: int
    number: int


class Segment(NamedTuple):
    """Where a box of one stage lies in plan memory. Offset and strides are in bytes."""

    box: Box
    arena: Arena
    offset: int
    strides: Shape
    row_end: int = -1  # the index along the fastest axis from which rows are padding, to the end of a sector

    def part(self, box: Box) -> "Segment":
        offset = self.offset + sum(map(operator.mul, map(operator.sub, box.lower, self.box.lower), self.strides))
        return Segment(box, self.arena, offset, self.strides, self.row_end)


Memory = Operand | tuple[Segment, ...]


@dataclass(frozen=True)
class Port:
    """An input or an output of a pass: a box, the type in which it is computed with, and the memory that holds it."""

    box: Box
    dtype: DType
    memory: Memory
    origin: Shape = ()  # the global index of an operand's first element
    folding: Folding = ()
    shift: Shape = ()  # the global index at which a folded pass has its zero, unless that is zero too
    narrow: bool = False  # plan memory holds it in single precision

    def locate(self, strides: Shape) -> tuple[int, Shape]:
        """Returns the box's offset and strides within an operand that has these strides."""
        steps = tuple(strides[axis] * multiple for axis, multiple in self.folding) or strides
        zero = sum(map(operator.mul, self.shift, strides)) - sum(map(operator.mul, self.origin, strides))
        return zero + sum(map(operator.mul, self.box.lower, steps)), steps

    @property
    def stored(self) -> DType:
        return in_single(self.dtype) if self.narrow else self.dtype

    def part(self, box: Box) -> "Port":
        if isinstance(self.memory, Operand):
            return replace(self, box=box)
        segments = tuple(segment.part(common) for segment in self.memory if (common := segment.box & box).volume)
        return replace(self, box=box, memory=segments)

    def along(self, axis: int, lower: int, upper: int) -> "Port":
        return self.part(self.box.along(axis, lower, upper))


@dataclass(frozen=True)
class Map:
    """Applies an operand's expression, if the call brings one, to every element.

    Its `value` nodes are the values in flight and then the `loads` inputs that it takes. Its results are the new values
    in flight, then the `stores` outputs that it fills, and then a real value for each reduction. Those are combined,
    in double, into the operand's array.
    """

    operand: Operand
    folding: Folding = ()  # relates the pass's indices to those that the expression reads
    loads: int = 0
    stores: int = 0
    reductions: tuple[Reduction, ...] = ()
    shift: Shape = ()  # as a port's

    def reversed(self) -> "Map":
        role = self.operand.role
        return replace(self, operand=replace(self.operand, role=f"inverse {role}")) if role in DIRECTED_ROLES else self


Body = tuple[Operation | Map, ...]


@dataclass(frozen=True, eq=False)
class Pass:
    """One trip through memory: load a box of each input, run the body on them in cache, and store the outputs.

    The first inputs start out in flight, and whatever is in flight at the end goes to the first outputs. An operation
    transforms all that is in flight. The body's maps take the other inputs and outputs, in their order.
    """

    stage: int
    worker: int
    inputs: tuple[Port, ...]
    body: Body
    outputs: tuple[Port, ...]
    chunks: int = 1  # how many passes like this make up the brick

    @property
    def operations(self) -> tuple[Operation, ...]:
        return tuple(item for item in self.body if isinstance(item, Operation))

    @property
    def operands(self) -> list[Operand]:
        arrays = [port.memory for port in self.inputs + self.outputs if isinstance(port.memory, Operand)]
        return arrays + [item.operand for item in self.body if isinstance(item, Map)]

    @cached_property
    def in_place(self) -> bool:
        """Whether it writes to plan memory that it also reads."""
        read, written = (
            {segment.arena for port in ports if isinstance(port.memory, tuple) for segment in port.memory}
            for ports in (self.inputs, self.outputs)
        )
        return not read.isdisjoint(written)

    def reversed(self) -> "Pass":
        body = tuple(item.reversed() for item in reversed(self.body))
        return replace(self, inputs=self.outputs, body=body, outputs=self.inputs)

    def with_ports(self, change: Callable[[Port], Port]) -> "Pass":
        return replace(self, inputs=tuple(map(change, self.inputs)), outputs=tuple(map(change, self.outputs)))

    def with_role(self, old: str, new: str) -> "Pass":
        """Returns the pass with one role of its operands renamed."""

        def renamed(operand: Any) -> Any:
            return replace(operand, role=new) if isinstance(operand, Operand) and operand.role == old else operand

        body = tuple(
            replace(item, operand=renamed(item.operand)) if isinstance(item, Map) else item for item in self.body
        )
        return replace(self.with_ports(lambda port: replace(port, memory=renamed(port.memory))), body=body)


@dataclass(frozen=True)
class Message:
    """Strided bytes in this worker's arena, going to or coming from `peer`. Axes are in their order on the wire."""

    peer: int
    arena: Arena
    offset: int
    shape: Shape
    strides: Shape
    itemsize: int

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @property
    def is_span(self) -> bool:
        """Whether its bytes lie as they travel: without gaps, and in the order of its axes."""
        axes = zip(self.shape, self.strides, c_strides(self.shape, self.itemsize), strict=True)
        return all(extent == 1 or stride == dense for extent, stride, dense in axes)


@dataclass(frozen=True, eq=False)
class Start:
    """Posts messages. Those between one pair of workers are listed in the same order on both."""

    stage: int
    sends: tuple[Message, ...]
    receives: tuple[Message, ...]


@dataclass(frozen=True)
class Wait:
    """Completes the messages that were started."""

    start: Start


@dataclass(frozen=True)
class Barrier:
    """Waits for the workers that share stage memory with this rank's."""

    stage: int


@dataclass(frozen=True)
class Allreduce:
    """Completes the reductions so far over all ranks, and gives the later passes the numbers that follow from them."""

    stage: int


Step = Pass | Start | Wait | Barrier | Allreduce


def backwards(steps: Sequence[Step]) -> list[Step]:
    """The inverse transform. Reversing time keeps every ordering that makes the forward steps safe."""
    starts = {step: Start(step.stage, step.receives, step.sends) for step in steps if isinstance(step, Start)}

    def opposite(step: Step) -> Step:
        if isinstance(step, Wait):
            return starts[step.start]
        return Wait(starts[step]) if isinstance(step, Start) else step.reversed() if isinstance(step, Pass) else step

    return [opposite(step) for step in reversed(steps)]


def there_and_back(forward: Sequence[Step], inverse: Sequence[Step]) -> tuple[Step, ...]:
    """A filter: the forward steps and then the inverse, with the two passes that meet made one.

    That pass writes where it read, which is where the inverse's first pass would have written.
    """
    last = max((step.stage for step in forward if isinstance(step, Pass)), default=0)
    steps: list[Step] = []
    for step in forward:
        if isinstance(step, Pass) and isinstance(step.outputs[0].memory, Operand):
            there = step.with_role("spectrum", "filter")
            back = step.reversed().with_role("space", "result")
            step = replace(there, body=there.body + back.body[1:], outputs=back.outputs)
        steps.append(step)
    for step in inverse:
        if not isinstance(step, Pass):
            steps.append(step)
        elif not isinstance(step.inputs[0].memory, Operand):
            steps.append(replace(step.with_role("space", "result"), stage=2 * last - step.stage))
    return tuple(steps)


def clipped(steps: Sequence[Step], limit_for: Callable[[Pass], Box]) -> tuple[Step, ...]:
    """The steps for a shorter batch. Memory and messages stay as they are, and the passes do less."""

    def clip(step: Pass) -> Pass:
        return step.with_ports(lambda port: port.part(port.box & limit_for(step)))

    parts = (clip(step) if isinstance(step, Pass) else step for step in steps)
    return tuple(step for step in parts if not isinstance(step, Pass) or step.inputs[0].box.volume)
