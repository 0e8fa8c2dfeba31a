"""The steps of a schedule. They name memory symbolically, so a back end can put it anywhere."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from distfft.geometry.box import Box, Shape, with_length
from distfft.geometry.dtypes import DType, in_single
from distfft.planner.problem import Operation

SideName = Literal["space", "spectrum"]
SIDES: tuple[SideName, SideName] = ("space", "spectrum")
# Where a call brings an expression but no array.
PointwiseName = Literal["filter", "twiddle", "inverse twiddle"]


@dataclass(frozen=True)
class CallerBrick:
    """The caller's array for one of this worker's non-empty bricks."""

    side: SideName | PointwiseName
    worker: int
    field: int
    number: int

    def is_output(self, inverse: bool) -> bool:
        """A filter's output counts as the spectrum."""
        return self.side == ("space" if inverse else "spectrum")


@dataclass(frozen=True)
class Arena:
    """A stretch of one worker's plan memory, for one field. Its group can reach it."""

    owner: int
    field: int
    number: int


@dataclass(frozen=True)
class Segment:
    """Where a box of one stage lies in plan memory. Offset and strides are in bytes."""

    box: Box
    arena: Arena
    offset: int
    strides: Shape

    def part(self, box: Box) -> "Segment":
        offset = self.offset + sum(map(operator.mul, map(operator.sub, box.lower, self.box.lower), self.strides))
        return Segment(box, self.arena, offset, self.strides)


Memory = CallerBrick | tuple[Segment, ...]


@dataclass(frozen=True)
class Port:
    """One end of a pass: a box, and the memory that holds it."""

    box: Box
    dtype: DType
    memory: Memory
    origin: Shape = ()  # the lower corner of a caller's brick, of which the box may be a part
    narrow: bool = False  # plan memory holds it in single precision

    @property
    def stored(self) -> DType:
        return in_single(self.dtype) if self.narrow else self.dtype

    def part(self, box: Box) -> "Port":
        if isinstance(self.memory, CallerBrick):
            return replace(self, box=box)
        segments = tuple(segment.part(common) for segment in self.memory if (common := segment.box & box).volume)
        return replace(self, box=box, memory=segments)

    def along(self, axis: int, lower: int, upper: int) -> "Port":
        return self.part(Box(with_length(self.box.lower, axis, lower), with_length(self.box.upper, axis, upper)))


@dataclass(frozen=True, eq=False)
class Pass:
    """Load a box, transform it, store it. Callbacks, conversion and scaling happen at the caller's ports."""

    stage: int
    worker: int
    source: Port
    operations: tuple[Operation, ...]
    target: Port
    chunks: int = 1  # how many passes like this make up the brick
    pointwise: CallerBrick | None = None

    @property
    def before_pointwise(self) -> int:
        """The number of operations. A filter stands between the forward and inverse ones, and twiddles face them."""
        return sum(not operation.inverse for operation in self.operations)

    @property
    def filters(self) -> bool:
        return self.pointwise is not None and self.pointwise.side == "filter"

    @cached_property
    def in_place(self) -> bool:
        """Whether it writes to plan memory that it also reads."""
        source, target = self.source.memory, self.target.memory
        if isinstance(source, CallerBrick) or isinstance(target, CallerBrick):
            return False
        return not {segment.arena for segment in source}.isdisjoint(segment.arena for segment in target)

    def reversed(self) -> "Pass":
        operations = tuple(operation.reversed() for operation in reversed(self.operations))
        pointwise = self.pointwise and replace(self.pointwise, side="inverse twiddle")
        return replace(self, source=self.target, operations=operations, target=self.source, pointwise=pointwise)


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
        reach = sum((extent - 1) * stride for extent, stride in zip(self.shape, self.strides, strict=True))
        return reach + self.itemsize == self.size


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


Step = Pass | Start | Wait | Barrier


def backwards(steps: Sequence[Step]) -> list[Step]:
    """The inverse transform. Reversing time keeps every ordering that makes the forward steps safe."""
    starts = {step: Start(step.stage, step.receives, step.sends) for step in steps if isinstance(step, Start)}

    def opposite(step: Step) -> Step:
        if isinstance(step, Wait):
            return starts[step.start]
        return Wait(starts[step]) if isinstance(step, Start) else step.reversed() if isinstance(step, Pass) else step

    return [opposite(step) for step in reversed(steps)]


def clipped(steps: Sequence[Step], upper: Shape) -> tuple[Step, ...]:
    """`upper` is the space side's shape, with shorter batch axes. The spectrum is nowhere longer."""
    limit, kept = Box.whole(upper), list[Step]()
    for step in steps:
        if not isinstance(step, Pass):
            kept.append(step)
        elif (step.source.box & limit).volume:
            source, target = (port.part(port.box & limit) for port in (step.source, step.target))
            kept.append(replace(step, source=source, target=target))
    return tuple(kept)


def there_and_back(forward: Sequence[Step], inverse: Sequence[Step]) -> tuple[Step, ...]:
    """The fused pass writes where it read, which is where the inverse's first pass would have written."""
    last = max((step.stage for step in forward if isinstance(step, Pass)), default=0)
    steps: list[Step] = []
    for step in forward:
        if isinstance(step, Pass) and isinstance(brick := step.target.memory, CallerBrick):
            operations = step.operations + step.reversed().operations
            step = replace(
                step, operations=operations, target=_as_output(step.source), pointwise=replace(brick, side="filter")
            )
        steps.append(step)
    for step in inverse:
        if not isinstance(step, Pass):
            steps.append(step)
        elif not isinstance(step.source.memory, CallerBrick):
            steps.append(replace(step, stage=2 * last - step.stage, target=_as_output(step.target)))
    return tuple(steps)


def _as_output(port: Port) -> Port:
    return replace(port, memory=replace(port.memory, side="spectrum")) if isinstance(port.memory, CallerBrick) else port
