"""A traced function: elementwise nodes, the transforms and reductions between them, and what the host computes.

The nodes are those of a callback's expression, with these differences:

    array       the element of the array values[slot], which broadcasts
    number      the number values[slot]
    arrival     the element of an unscaled transform's result; `slot` is the transform's place in `collectives`
    index       the index within the brick, so that a node means the same in any brick of one shape
    lookup      reads values[slot]
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from distfft.callbacks.expression import Expression
from distfft.geometry.box import Box, Shape
from distfft.geometry.dtypes import DType
from distfft.geometry.strides import Order
from distfft.planner.steps import Operand, SideName

# Either half of a 64-bit integer.
HALF = np.dtype(np.uint32)
TRANSFORM, SHELL_SUM = "transform", "shell_sum"


class Site(NamedTuple):
    """A box in which elementwise work is done: one of this rank's bricks, or the shape of a result that is none."""

    side: SideName | None
    box: Box
    worker: int
    device: int
    order: Order
    operand: Operand | None = None  # how a schedule names the brick, unless it is empty


class Collective(NamedTuple):
    """A transform of one field, or a reduction."""

    kind: str  # TRANSFORM, SHELL_SUM or a `Reduction`
    side: SideName  # which it reads
    inputs: tuple[tuple[int, int], ...]  # pairs of a brick's number and a node
    arrivals: tuple[int, ...] = ()  # a transform's node for each brick of the other side
    slot: int = -1  # of a reduction's result
    edges: int = -1  # the slot of a shell sum's edges

    @property
    def name(self) -> str:
        if self.kind == TRANSFORM:
            return "forward" if self.side == "space" else "inverse"
        return f"{self.side}.{self.kind}"


class Result(NamedTuple):
    """An array that the function returns, or an argument that it changes."""

    leading: Shape
    grid: Shape
    dtype: DType
    nodes: tuple[int, ...]  # by field in C order, or by half of a field
    argument: int = -1  # the slot of the array that it overwrites

    @property
    def shape(self) -> Shape:
        return self.leading + self.grid

    @property
    def in_halves(self) -> bool:
        """Whether it has 64-bit integers. Passes store floating-point numbers, which hold only half of one."""
        return self.dtype.kind in "iu" and self.dtype.itemsize == 8


class Computation(NamedTuple):
    """Sets values[slot] on the host, from other values."""

    slot: int
    function: Callable[..., Any]
    args: tuple[int, ...]
    kind: object  # what `kind_of` gave while tracing, or None if it cannot change
    needs: int = 0  # a bit for each collective whose result it waits for


@dataclass
class Graph:
    """`values` are the arrays and numbers that the nodes read. The first are the arguments."""

    expression: Expression = field(default_factory=Expression)
    values: list[Any] = field(default_factory=list)
    # The shape and the device of the values that `array` nodes read.
    arrays: dict[int, tuple[Shape, int | None]] = field(default_factory=dict)
    needs: dict[int, int] = field(default_factory=dict)  # as a computation's, for the values that wait
    early: list[Computation] = field(default_factory=list)  # before the first pass
    late: list[Computation] = field(default_factory=list)  # once the reductions that they need are complete
    collectives: list[Collective] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    fixed: list[tuple[int, Any]] = field(default_factory=list)  # the values that Python's control flow has seen
    captured: dict[int, object] = field(default_factory=dict)  # each captured array's `kind_of`, which could change
    immutable: set[int] = field(default_factory=set)  # the arrays that nobody else can reach
    risky: int = 0  # a bit for each reduction whose result could make the host's arithmetic raise
    # Why it holds for this call alone, if it does.
    single_use: str = ""

    def add_value(self, value: Any, needs: int = 0) -> int:
        """Appends a value that waits for the collectives in `needs`, and returns its slot."""
        self.values.append(value)
        if needs:
            self.needs[len(self.values) - 1] = needs
        return len(self.values) - 1

    def structure(self) -> Hashable:
        """All that the passes depend on."""
        parts = self.expression.nodes, self.arrays.items(), self.needs.items(), self.collectives, self.results
        return (*map(tuple, parts), self.risky)

    def replayed(self, arguments: Sequence[Any]) -> list[Any] | None:
        """Returns the values for other arguments of the same types, or None if the trace does not hold for them."""
        values = self.values.copy()
        values[: len(arguments)] = arguments
        if any(kind_of(values[slot]) != kind for slot, kind in self.captured.items()):
            return None
        return values if self.holds_for(values, self.early) else None

    def holds_for(self, values: list[Any], computations: Sequence[Computation]) -> bool:
        """Does these computations on the values, and says whether the trace holds for what they give."""
        for slot, function, args, kind, _ in computations:
            values[slot] = value = function(*[values[arg] for arg in args])
            if kind is not None and kind_of(value) != kind:
                return False
        return not (self.fixed and any(not is_same_number(values[slot], seen) for slot, seen in self.fixed))

    def forget(self, slots: Sequence[int]) -> None:
        """Lets go of these values, and of those that the host computes from the arguments."""
        for slot in *slots, *(each.slot for each in self.early):
            self.values[slot] = None


def is_same_number(one: Any, other: Any) -> bool:
    """Unlike equality, it tells zeros apart by their signs."""
    may_have_zero = not one or isinstance(one, complex | np.complexfloating)
    return bool(one == other) and (one is other or not may_have_zero or repr(one) == repr(other))


def kind_of(value: Any) -> object:
    """Returns all that a trace may assume of a value whose contents are read afresh."""
    if isinstance(value, list | tuple):
        return len(value)
    if isinstance(value, np.generic) or not hasattr(value, "shape"):
        return type(value)
    return value.shape, value.dtype, value.device
