"""Tiles: the lines that a block of threads holds in shared memory, and how they lie at the two ends of a sweep."""

import math
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from typing import NamedTuple

from distfft.codegen import lowering
from distfft.geometry.strides import SECTOR
from distfft.gpu.ends import End
from distfft.planner.problem import Operation

# Neighbouring threads should cover this many neighbouring bytes.
WIDE_RUN = 128


class Factor(NamedTuple):
    """An operation, or one of the shorter ones into which it was folded, each along an axis of its own.

    Its input is twiddled by the modes of the `earlier` factors. The last factor of a real line is `mirrored`: the
    modes past the middle stand for their conjugates.
    """

    operation: Operation
    earlier: tuple[Operation, ...] = ()
    mirrored: bool = False

    @property
    def period(self) -> int:
        return math.prod(each.length for each in (*self.earlier, self.operation))


class Tile(NamedTuple):
    """Whole lines along the axes of these factors. Only plain Fourier transforms can share one."""

    factors: tuple[Factor, ...]
    filters: bool = False  # goes on through the target's expression and the inverse operation
    backwards: bool = False  # the factors of a line come in reverse, so it is their outputs that are twiddled

    @property
    def operations(self) -> tuple[Operation, ...]:
        return tuple(factor.operation for factor in self.factors)

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(operation.axis for operation in self.operations)


class Stretch(NamedTuple):
    """An axis of one end, or a factor of one."""

    stride: int
    extent: int
    whole: bool  # in each tile


class Reach(NamedTuple):
    """How a tile lies in the memory of one end, in bytes."""

    run: int = WIDE_RUN  # of one line or plane that lie together
    step: int = WIDE_RUN  # between the points of the operation at that end
    alignment: int = WIDE_RUN  # of the runs

    @classmethod
    def of(cls, stretches: Iterable[Stretch], itemsize: int, step: int) -> "Reach":
        run = span = itemsize
        alignment = WIDE_RUN
        for stride, extent, whole in sorted(each for each in stretches if each.extent > 1):
            if stride > span or (whole and run != span):
                span, alignment = 0, math.gcd(alignment, stride)
            run, span = run * (extent if whole and run == span else 1), span * extent
        return cls(min(run, 8 * WIDE_RUN), min(step, WIDE_RUN), alignment)


class Workload(NamedTuple):
    """All that the time of a sweep depends on, beside the shape of its blocks."""

    operations: tuple[Operation, ...]
    beside: int = 1  # a tile's elements along its other axes
    tiles: int = 1
    reaches: tuple[Reach, Reach] = Reach(), Reach()
    in_place: bool = False
    filters: bool = False
    has_long_maps: bool = False

    @property
    def slot_bytes(self) -> int:
        """A cosine or sine transform takes the two parts of a complex line side by side."""
        return self.operations[0].spectrum_dtype.itemsize * (1 if self.operations[0].is_fourier else 2)

    @property
    def tile_bytes(self) -> int:
        """In the memory of an end."""
        itemsize = min(each.dtype.itemsize for each in self.operations)
        return self.beside * math.prod(each.length for each in self.operations) * itemsize

    def is_copied(self, end: int, turns: int) -> bool:
        """Whether so many turns to a line would touch too short runs at that end, so that a loop of its own copies."""
        has_time = [each.kind for each in self.operations] == ["fft"]
        return self.reaches[end].step * turns < SECTOR * (1 + has_time)


@cache
def points_of(operation: Operation) -> int:
    """The length of the complex transform that it is lowered to."""
    if operation.is_fourier:  # which may be too long to lower
        return operation.length // (2 if operation.is_real and operation.length % 2 == 0 else 1)
    return next(step.length for step in lowering.lower(operation) if isinstance(step, lowering.Dft))


def bystanders(ends: Sequence[End], axes: Collection[int]) -> list[int]:
    """Short axes, such as a vector's components, that lie fastest in memory. A tile takes them whole."""
    found = []
    for end in ends:
        run = end.dtype.itemsize
        for axis in reversed(end.main.order):
            run *= end.box.shape[axis]
            if run >= WIDE_RUN:
                break
            if axis not in axes and axis not in found and end.box.shape[axis] > 1:
                found.append(axis)
    return found
