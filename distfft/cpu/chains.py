"""Breaks the body of a pass into a chain of sweeps over one block, with buffers between them."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from distfft.callbacks.expression import index_axes
from distfft.cpu.jit import Processor
from distfft.cpu.sweeps import Item, Join, Mapping, Piece, Split, Sweep, View, scale_nodes
from distfft.cpu.tilings import MOST_TILE_ELEMENTS, best_across, best_tiling
from distfft.geometry.box import Box
from distfft.geometry.dtypes import DType
from distfft.geometry.strides import Order, lay_out
from distfft.planner.factors import Factors
from distfft.planner.problem import Operation
from distfft.planner.steps import Folding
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
    mirrored: bool = False  # a real line's modes past the middle stand for their conjugates


class Scatter(NamedTuple):
    """Where the complex values in flight go in real lines."""

    axis: int
    views: Callable[[View], Sequence[View]]  # of dense lines: one for whole values, or one for each of their parts


class Chain:
    """Collects items into a sweep for as long as one tile can do them, and then ends it in a buffer."""

    def __init__(self, sources: Sequence[View], box: Box, processor: Processor, *, padded: bool = True) -> None:
        self.processor, self._padded = processor, padded
        self.links: list[Sweep | LibraryCall] = []
        self.buffer_sizes: list[int] = []
        self.held: list[View] = []  # buffers that a later sweep is still to read
        self.start(sources, box)

    def start(self, sources: Sequence[View], box: Box, fold: Fold | None = None) -> None:
        """Begins a sweep with these values in flight. `box` is theirs before any folding."""
        self.sources, self.box, self.fold = list(sources), box, fold
        self.dtypes = [view.computed for view in sources]
        self.body: list[Item] = []
        self._stores: list[View] = []
        self._scatter: Scatter | None = None

    def scatter(self, scatter: Scatter, box: Box) -> None:
        """Makes the result real lines in that box. The sweep's stores will do that, so it can take only a scale."""
        self._scatter, self.box, self.dtypes = scatter, box, [np.finfo(self.dtypes[0]).dtype]

    @property
    def is_rearranged(self) -> bool:
        """Whether the values in flight do not lie as `box` has them."""
        return bool(self.fold or self._scatter)

    def apply(self, item: Mapping | Join, loads: Sequence[View] = (), stores: Sequence[View] = ()) -> None:
        if self._scatter and isinstance(item, Mapping) and item.nodes == scale_nodes(self.dtypes[0]):
            self.body.append(item._replace(nodes=scale_nodes(np.promote_types(self.dtypes[0], np.complex64))))
            return
        if self._scatter or (self._is_mirrored and isinstance(item, Mapping) and index_axes(item.nodes)):
            self.materialize(self.order)
        if isinstance(item, Join):
            self.dtypes = [np.promote_types(self.dtypes[0], np.complex64)]
        else:
            if folding := self._folding:
                tables = tuple(table.folded(folding) for table in item.tables)
                item = item._replace(nodes=in_folded_indices(item.nodes, folding), tables=tables)
            self.dtypes = item.results[: len(item.results) - len(stores)]
        self.body.append(item)
        self.sources += loads
        self._stores += stores

    def transform(self, operation: Operation) -> None:
        if self.is_rearranged or not self._joins(operation):
            self.materialize(self.order, overwrites=True)
        self.body.append(operation)
        self.box = self.box.resized(operation.axis, operation.length_out)
        self.dtypes = [operation.dtype_out] * len(self.dtypes)

    def call_library(self, operation: Operation) -> None:
        order = self.line_order(operation.axis)
        source = self.materialize(order, padded=False)
        box = self.box.resized(operation.axis, operation.length_out)
        target = self.buffer(box, operation.dtype_out, order, padded=False)
        self.links.append(LibraryCall(operation, source, target))
        self.start([target], box)

    def finish(self, targets: Sequence[View], *, is_folded: bool = False) -> None:
        """Ends the sweep, with the values in flight going there."""
        if self._is_mirrored and not is_folded and any(view.cpp or view.pieces[1:] for view in targets):
            self.materialize(self.order)
        if self._scatter and not targets[0].has_dense_lines(self._scatter.axis):
            self.materialize(self.order)
        if self._scatter:
            targets = self._scatter.views(targets[0])
            self.body += [Split()] * (len(targets) == 2)
        if self.fold and not is_folded:
            targets = [folded(view, self.fold) for view in targets]
        self.links.append(self._sweep(self.body, targets))

    def materialize(self, order: Order, *, padded: bool = True, overwrites: bool = False) -> View:
        """Ends the sweep in buffers, from which the next begins. Returns the first."""
        targets: list[View] = []
        order = self.line_order(self._scatter.axis) if self._scatter else order
        for source, dtype in itertools.zip_longest(self.sources[: len(self.dtypes)], self.dtypes):
            reusable = overwrites and source and self._may_overwrite(source, dtype)
            targets.append(source if reusable else self.buffer(self.box, dtype, order, padded=padded, avoiding=targets))
        self.finish(targets)
        self.start(targets, self.box)
        return targets[0]

    def buffer(
        self, box: Box, dtype: DType, order: Order, *, padded: bool = True, avoiding: Sequence[View] = ()
    ) -> View:
        """Returns room that neither the sweep's sources nor the held views take."""
        view, size = _unplaced(box, dtype, order, padded and self._padded)
        busy = {FIRST_BUFFER - piece.base for each in (*self.sources, *self.held, *avoiding) for piece in each.pieces}
        number = min(set(range(len(self.buffer_sizes) + 1)) - busy)
        self.buffer_sizes[number : number + 1] = [max(size, *self.buffer_sizes[number : number + 1], 0)]
        return view._replace(pieces=(view.main._replace(base=FIRST_BUFFER - number),))

    @property
    def order(self) -> Order:
        """The order of axes in which the sweep's result is best kept."""
        order = self.sources[0].order if self.sources else tuple(range(len(self.box.shape)))
        if not self.fold:
            return order
        axis = self.fold.factors.axis
        return tuple(reversed(dict.fromkeys(each - (each > axis) for each in reversed(order))))

    def line_order(self, axis: int) -> Order:
        """That order, but with contiguous lines along this axis."""
        return *(each for each in self.order if each != axis), axis

    @property
    def _is_mirrored(self) -> bool:
        return bool(self.fold and self.fold.mirrored)

    @property
    def _folding(self) -> Folding:
        return self.fold.factors.folding(len(self.box.shape), self.fold.spectral) if self.fold else ()

    def _sweep(self, body: Sequence[Item], targets: Sequence[View]) -> Sweep:
        return Sweep(tuple(self.sources), tuple(body), (*targets, *self._stores), self._folding)

    def _may_overwrite(self, source: View, dtype: DType) -> bool:
        alike = (source.box, source.computed, len(source.pieces)) == (self.box, dtype, 1)
        is_buffer = source.main.base <= FIRST_BUFFER and min(source.main.strides) > 0
        return alike and is_buffer and not self.is_rearranged and source not in self.held

    def _joins(self, operation: Operation) -> bool:
        """Whether one tile should also take this axis, rather than leave it to another sweep."""
        middles = [_unplaced(self.box, dtype, self.order)[0] for dtype in self.dtypes]
        pending = self._sweep(self.body, middles)
        if not pending.axes or operation.axis in pending.axes:
            return True
        elements = operation.length * math.prod(
            max(view.box.shape[axis] for view in pending.views) for axis in pending.axes
        )
        if elements > MOST_TILE_ELEMENTS or len(pending.axes) >= MOST_TILE_AXES:
            return False
        box = self.box.resized(operation.axis, operation.length_out)
        targets = (_unplaced(box, operation.dtype_out, self.order)[0],) * len(middles)
        options = self._sweep([*self.body, operation], targets), pending, Sweep(tuple(middles), (operation,), targets)
        # With narrower vectors, a lengthwise sweep does not make up for leaving the tile.
        best = best_tiling if self.processor.vector_bytes == 64 else best_across
        together, first, second = (best(sweep, self.processor).cost for sweep in options)
        return together <= first + second


def folded(view: View, fold: Fold) -> View:
    """The same memory, with a long axis as rows and columns."""
    if fold.mirrored:
        return _mirrored(view, fold.factors)
    factors, spectral, pieces = fold.factors, fold.spectral, []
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


def _mirrored(view: View, factors: Factors) -> View:
    """A half spectrum in one piece, as half of the rows. The later columns run backwards through the mirror images."""
    (piece,), axis, rows = view.pieces, factors.axis, factors.rows // 2 + 1
    stride, middle = piece.strides[axis], -(-factors.columns // 2)

    def columns(first: int, last: int) -> Box:
        return Box(factors.with_axis_as(view.box.lower, 0, first), factors.with_axis_as(view.box.upper, rows, last))

    pieces = (
        piece._replace(
            box=box,
            offset=piece.offset + mode * stride,
            strides=factors.with_axis_as(piece.strides, sign * stride, sign * stride * factors.rows),
        )
        for box, mode, sign in (
            (columns(0, middle), 0, 1),
            (columns(middle, factors.columns), factors.length - middle * factors.rows, -1),
        )
        if box.volume
    )
    return view._replace(box=columns(0, factors.columns), pieces=tuple(pieces))


def _unplaced(box: Box, dtype: DType, order: Order, padded: bool = True) -> tuple[View, int]:
    strides, size = lay_out(box.shape, order, dtype.itemsize, pad=padded)
    piece = Piece(box, FIRST_BUFFER, 0, strides, moves=False)
    return View(box, (piece,), dtype, dtype, cold=size > WARM_BYTES), size
