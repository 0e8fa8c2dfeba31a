"""Breaks the body of a pass into a chain of sweeps over one block, with buffers between them."""

import math
from typing import NamedTuple

from distfft.cpu.jit import Processor
from distfft.cpu.sweeps import MOST_TILE_ELEMENTS, Item, Mapping, Piece, Sweep, View, best_tiling
from distfft.geometry.box import Box, with_length
from distfft.geometry.dtypes import DType
from distfft.geometry.strides import Order, lay_out
from distfft.planner.four_step import Factors
from distfft.planner.problem import Operation
from distfft.runtime.four_step import in_folded_indices

# Until the buffers are placed, number n has the base `FIRST_BUFFER - n`.
FIRST_BUFFER = -2
# A larger buffer does not stay in a core's own cache.
WARM_BYTES = 2**20
MOST_TILE_AXES = 8


class LibraryCall(NamedTuple):
    """A transform of the contiguous lines in one buffer into another."""

    operation: Operation
    source: View
    target: View


class Fold(NamedTuple):
    """How the sweep that is being collected sees a long axis."""

    factors: Factors
    spectral: bool


class Chain:
    """Collects items into a sweep for as long as one tile can do them, and then ends it in a buffer."""

    def __init__(self, source: View, processor: Processor) -> None:
        self.processor = processor
        self.links: list[Sweep | LibraryCall] = []
        self.buffer_sizes: list[int] = []
        self.held: list[View] = []  # buffers that a later sweep is still to read
        self.start((source,), source.box, source.computed)

    def start(self, sources: tuple[View, ...], box: Box, dtype: DType, fold: Fold | None = None) -> None:
        """Begins a sweep. `box` and `dtype` are those of its result so far, before any folding."""
        self.sources, self.box, self.dtype, self.fold = sources, box, dtype, fold
        self.body: list[Item] = []

    def apply(self, mapping: Mapping) -> None:
        folding = self.fold.factors.folding(len(self.box.shape), self.fold.spectral) if self.fold else ()
        self.body.append(mapping._replace(nodes=in_folded_indices(mapping.nodes, folding)))
        self.dtype = mapping.nodes[-1].dtype

    def transform(self, operation: Operation) -> None:
        if self.fold or not self._joins(operation):
            self.materialize(self.order, overwrites=True)
        self.body.append(operation)
        self.box, self.dtype = resized(self.box, operation.axis, operation.length_out), operation.dtype_out

    def call_library(self, operation: Operation) -> None:
        order = (*(axis for axis in self.order if axis != operation.axis), operation.axis)
        source = self.materialize(order, padded=False)
        target = self.buffer(
            resized(self.box, operation.axis, operation.length_out), operation.dtype_out, order, padded=False
        )
        self.links.append(LibraryCall(operation, source, target))
        self.start((target,), target.box, target.computed)

    def finish(self, target: View, *, is_folded: bool = False) -> None:
        """Ends the sweep there."""
        if self.fold:
            folding = self.fold.factors.folding(len(self.box.shape), self.fold.spectral)
            self.links.append(
                Sweep(self.sources, tuple(self.body), target if is_folded else folded(target, self.fold), folding)
            )
        else:
            self.links.append(Sweep(self.sources, tuple(self.body), target))

    def materialize(self, order: Order, *, padded: bool = True, overwrites: bool = False) -> View:
        """Ends the sweep in a buffer, from which the next begins."""
        source, target = self.sources[0], None
        if overwrites and len(self.sources) == 1 and not self.fold and source not in self.held:
            fits = (source.box, source.computed, len(source.pieces)) == (self.box, self.dtype, 1)
            target = source if fits and source.main.base <= FIRST_BUFFER and min(source.main.strides) > 0 else None
        target = target or self.buffer(self.box, self.dtype, order, padded=padded)
        self.finish(target)
        self.start((target,), self.box, self.dtype)
        return target

    def buffer(self, box: Box, dtype: DType, order: Order, *, padded: bool = True) -> View:
        """Returns room that neither the sweep's sources nor the held views take."""
        view, size = _unplaced(box, dtype, order, padded)
        busy = {FIRST_BUFFER - piece.base for each in (*self.sources, *self.held) for piece in each.pieces}
        number = min(set(range(len(self.buffer_sizes) + 1)) - busy)
        self.buffer_sizes[number : number + 1] = [max(size, *self.buffer_sizes[number : number + 1], 0)]
        return view._replace(pieces=(view.main._replace(base=FIRST_BUFFER - number),))

    @property
    def order(self) -> Order:
        """The order of axes in which the sweep's result is best kept."""
        order = self.sources[0].order
        if not self.fold:
            return order
        axis = self.fold.factors.axis
        return tuple(reversed(dict.fromkeys(each - (each > axis) for each in reversed(order))))

    def _joins(self, operation: Operation) -> bool:
        """Whether one tile should also take this axis, rather than leave it to another sweep."""
        pending = Sweep(self.sources, tuple(self.body), _unplaced(self.box, self.dtype, self.order)[0])
        if not pending.axes or operation.axis in pending.axes:
            return True
        elements = operation.length * math.prod(
            max(view.box.shape[axis] for view in pending.views) for axis in pending.axes
        )
        if elements > MOST_TILE_ELEMENTS or len(pending.axes) >= MOST_TILE_AXES:
            return False
        target = _unplaced(resized(self.box, operation.axis, operation.length_out), operation.dtype_out, self.order)[0]
        options = (
            Sweep(self.sources, (*self.body, operation), target),
            pending,
            Sweep((pending.target,), (operation,), target),
        )
        together, first, second = (best_tiling(sweep, self.processor).cost for sweep in options)
        return together <= first + second


def resized(box: Box, axis: int, length: int) -> Box:
    return Box(box.lower, with_length(box.upper, axis, length))


def folded(view: View, fold: Fold) -> View:
    """The same memory, with a long axis as rows and columns."""
    (factors, spectral), pieces = fold, []
    folding = factors.folding(len(view.box.shape), spectral)
    for piece in view.pieces:
        strides = tuple(piece.strides[axis] * multiple for axis, multiple in folding)
        start = piece.offset - sum(low * stride for low, stride in zip(piece.box.lower, piece.strides, strict=True))
        for box in factors.pieces(piece.box, spectral):
            offset = start + sum(low * stride for low, stride in zip(box.lower, strides, strict=True))
            pieces.append(piece._replace(box=box, offset=offset, strides=strides))
    box = Box(
        factors.with_axis_as(view.box.lower, 0, 0), factors.with_axis_as(view.box.upper, factors.rows, factors.columns)
    )
    return view._replace(box=box, pieces=tuple(pieces))


def _unplaced(box: Box, dtype: DType, order: Order, padded: bool = True) -> tuple[View, int]:
    strides, size = lay_out(box.shape, order, dtype.itemsize, pad=padded)
    piece = Piece(box, FIRST_BUFFER, 0, strides, moves=False)
    return View(box, (piece,), dtype, dtype, cold=size > WARM_BYTES), size
