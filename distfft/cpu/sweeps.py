"""A sweep takes a box from memory through one tile's worth of work and back."""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from distfft.callbacks.expression import Node, Place, result_nodes, used_nodes
from distfft.callbacks.tracing import trace
from distfft.cpu.brick_tables import BrickTable
from distfft.cpu.records import NULL
from distfft.geometry.box import Box, Shape, with_length
from distfft.geometry.dtypes import DType
from distfft.geometry.strides import Order
from distfft.planner.problem import Operation
from distfft.planner.steps import Folding, Reduction

# A short map has only a few operations, of these kinds. A butterfly can have a copy of it for each of its results.
MOST_SHORT_OPERATIONS = 16
_SHORT = {"scale", "add", "subtract", "multiply", "negative", "conjugate", "square", "frequency"}
_FREE = {"value", "constant", "literal", "index", "cast", "real", "imag"}


class Piece(NamedTuple):
    """A box in one strided array. Its lower corner lies `offset` bytes after the address in argument `base`.

    With the base `NULL` it has no memory: it is all zeros, and drops what is stored in it.
    """

    box: Box
    base: int
    offset: int
    strides: Shape
    moves: bool = True  # with the block that is being worked on, unlike a block's buffer

    @property
    def is_zeros(self) -> bool:
        return self.base == NULL

    def part(self, box: Box) -> "Piece":
        steps = map(operator.sub, box.lower, self.box.lower)
        return self._replace(box=box, offset=self.offset + sum(map(operator.mul, steps, self.strides)))


class Twiddles(NamedTuple):
    """Each element's factor is the root of unity whose power is its index along `axis` times that along the next."""

    axis: int
    length: int
    inverse: bool


class Mapping(NamedTuple):
    """An expression, whose parameters lie `offset` bytes after the address in argument `base`."""

    nodes: tuple[Node, ...]
    base: int
    offset: int = 0
    owner: Any = None  # of the parameters, if they do not come with the call
    # As in the pass's map.
    loads: int = 0
    stores: int = 0
    reductions: tuple[Reduction, ...] = ()
    first_total: int = 0  # the place of its first reduction among those of the pass
    twiddles: Twiddles | None = None  # if it only applies those
    tables: tuple[BrickTable, ...] = ()

    @property
    def computed(self) -> list[Node]:
        """The nodes that a kernel works out, which leaves out the brick tables' entries and indices."""
        located = [table.slot for table in self.tables]
        nodes = map(self.nodes.__getitem__, used_nodes(self.nodes, located))
        return [node for node in nodes if not (node.op == "lookup" and node.slot in located)]

    @property
    def is_short(self) -> bool:
        operations = [node.op for node in self.computed if node.op not in _FREE]
        return len(operations) <= MOST_SHORT_OPERATIONS and _SHORT.issuperset(operations)

    @property
    def axes(self) -> list[int]:
        """Those whose index it needs."""
        return sorted({node.slot for node in self.computed if node.op == "index"})

    @property
    def results(self) -> list[DType]:
        """The types of those that are not reduced."""
        numbers = result_nodes(self.nodes)
        return [self.nodes[number].dtype for number in numbers[: len(numbers) - len(self.reductions)]]


@cache
def scale_nodes(dtype: DType) -> tuple[Node, ...]:
    """Those of a map that only scales."""
    expression = trace(None, None, Place(Box((), ()), 0, 1, (), ()), dtype, scale=2.0)
    return tuple(expression.nodes) if expression else ()


class View(NamedTuple):
    """The pieces that tile a box."""

    box: Box
    pieces: tuple[Piece, ...]
    stored: DType
    computed: DType
    cpp: Mapping | None = None  # a C++ callback, whose owner is the kernel that loads or stores
    cold: bool = False  # it is not in this core's cache
    streams: bool = False  # it is too large to stay in cache until it is read
    misalignment: int = 0  # of the base
    overflows: bool = False  # a tile's rows push each other out of this core's cache, on an early Zen

    def part(self, box: Box) -> "View":
        pieces = tuple(piece.part(common) for piece in self.pieces if (common := piece.box & box).volume)
        return self._replace(box=box, pieces=pieces)

    def within(self, box: Box, whole_axes: Sequence[int]) -> "View":
        """The part in that box, except that some axes stay whole."""
        lower, upper = box.lower, box.upper
        for axis in whole_axes:
            lower = with_length(lower, axis, self.box.lower[axis])
            upper = with_length(upper, axis, self.box.upper[axis])
        return self if (lower, upper) == (self.box.lower, self.box.upper) else self.part(Box(lower, upper))

    @property
    def main(self) -> Piece:
        return self.pieces[0] if len(self.pieces) == 1 else max(self.pieces, key=lambda piece: piece.box.volume)

    def has_dense_lines(self, axis: int) -> bool:
        """Whether its lines along that axis are contiguous in one array, which needs no conversion or callback."""
        is_plain = len(self.pieces) == 1 and self.stored == self.computed and not self.cpp
        return is_plain and self.main.strides[axis] == self.stored.itemsize

    @property
    def order(self) -> Order:
        """The axes from the slowest to the fastest. Those of extent 1 count as the slowest."""
        shape, strides = self.box.shape, self.main.strides
        return tuple(sorted(range(len(shape)), key=lambda axis: (shape[axis] > 1, -abs(strides[axis]))))


class Join:
    """Makes one complex value of two real ones."""


class Split:
    """Makes two real values of a complex one."""


Item = Operation | Mapping | Join | Split


class Sweep(NamedTuple):
    """Its sources and targets are shared out between the values in flight and the maps, as a pass's are."""

    sources: tuple[View, ...]
    body: tuple[Item, ...]
    targets: tuple[View, ...]
    folding: Folding = ()  # relates its axes to those of the pass
    ahead: tuple[View, ...] = ()  # what it only prefetches, for the next block

    @property
    def views(self) -> tuple[View, ...]:
        return self.sources + self.targets

    @property
    def box(self) -> Box:
        """That of any of its views, which differ only along the axes that it transforms."""
        return self.views[-1].box

    @property
    def axes(self) -> tuple[int, ...]:
        """Those that it transforms."""
        return tuple(dict.fromkeys(item.axis for item in self.body if isinstance(item, Operation)))

    @property
    def maps(self) -> list[Mapping]:
        return [item for item in self.body if isinstance(item, Mapping)]

    @property
    def real(self) -> DType:
        return np.finfo(self.views[0].computed).dtype

    def with_views(self, change: Callable[[View], View]) -> "Sweep":
        sources, targets, ahead = (tuple(map(change, views)) for views in (self.sources, self.targets, self.ahead))
        return self._replace(sources=sources, targets=targets, ahead=ahead)

    def within(self, box: Box) -> "Sweep":
        return self.with_views(lambda view: view.within(box, self.axes))


def cells(box: Box, views: Sequence[View], whole_axes: Sequence[int]) -> Iterator[Box]:
    """Cuts a box wherever a piece ends, except along the axes that stay whole."""
    ranges = []
    for axis, (low, high) in enumerate(zip(box.lower, box.upper, strict=True)):
        cuts = {low} if axis in whole_axes else {piece.box.lower[axis] for view in views for piece in view.pieces}
        ranges.append(itertools.pairwise([*sorted(cuts), high]))
    return (Box(*zip(*spans, strict=True)) for spans in itertools.product(*ranges))


def evenly_divided(box: Box, extents: dict[int, int]) -> Iterator[tuple[Box, dict[int, int]]]:
    """Cuts a box into parts that a tile or a block divides exactly. Each comes with that one's extents."""
    choices = []
    for axis, extent in extents.items():
        low, high = box.lower[axis], box.upper[axis]
        middle = high - (high - low) % extent
        spans = (low, middle, extent), (middle, high, high - middle)
        choices.append([(axis, *span) for span in spans if span[0] < span[1]])
    for choice in itertools.product(*choices):
        lower, upper = box.lower, box.upper
        for axis, low, high, _ in choice:
            lower, upper = with_length(lower, axis, low), with_length(upper, axis, high)
        yield Box(lower, upper), {axis: extent for axis, _, _, extent in choice}
