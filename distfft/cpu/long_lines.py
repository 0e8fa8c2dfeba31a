"""Transforms lines that are too long for a tile, or too few to fill its lanes.

The four-step method folds such a line into rows and columns, each of which are neighbours for the other. Any other
step of the lowering runs along the line: a pick is a view of a buffer, and a rotation is a map.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distfft.array_libraries import host_address
from distfft.callbacks.expression import INT64, Expression, Node
from distfft.callbacks.symbols import Symbol
from distfft.codegen import lowering
from distfft.codegen.lowering import ZERO, whole_pairs
from distfft.cpu.brick_tables import brick_tables
from distfft.cpu.chains import Chain, Fold, Scatter, folded
from distfft.cpu.expressions import pack_parameters
from distfft.cpu.folding import Factoring
from distfft.cpu.records import NULL
from distfft.cpu.sweeps import Join, Mapping, Piece, Twiddles, View
from distfft.geometry.box import with_length
from distfft.geometry.dtypes import DType
from distfft.geometry.partition import Integers
from distfft.geometry.strides import lay_out
from distfft.planner.factors import Factors
from distfft.planner.problem import Operation
from distfft.runtime.four_step import conjugation, twiddles
from distfft.runtime.memory import aligned_bytes

# Up to here, a map with a table of all twiddles is faster than one with a product for each.
MOST_LISTED_TWIDDLES = 2**17
# A butterfly that applies them has an entry for each vector, which beyond this would take too much memory.
MOST_FUSED_TWIDDLES = 2**23
# Reals that lie further apart are gathered by a sweep of their own, which is faster than scattering them.
MOST_SCATTERED_STEP = 2


def transform_long_lines(chain: Chain, operation: Operation) -> None:
    if operation.is_fourier or operation.dtype.kind == "f":
        _Line(chain, operation).transform()
        return
    # The real and the imaginary parts are lines of their own.
    source = chain.materialize(chain.order)
    target = chain.buffer(source.box.resized(operation.axis, operation.length_out), source.computed, source.order)
    chain.held += source, target
    for part in range(2):
        chain.start([_part_of(source, part)], source.box)
        _Line(chain, operation).transform()
        chain.finish([_part_of(target, part)])
    del chain.held[-2:]
    chain.start([target], target.box)


class _Line:
    """Adds the steps of one lowered operation to a chain."""

    def __init__(self, chain: Chain, operation: Operation) -> None:
        self._chain, self._operation, self._axis = chain, operation, operation.axis
        self._real = np.finfo(chain.dtypes[0]).dtype
        self._complex = np.promote_types(self._real, np.complex64)
        self._factoring = Factoring(
            self._axis, chain.processor.vector_bytes // self._real.itemsize, chain.processor.registers
        )
        self._picks: Integers | None = None  # that have yet to be applied

    def transform(self) -> None:
        chain, operation = self._chain, self._operation
        if chain.is_rearranged or any(isinstance(item, Operation) for item in chain.body):
            chain.materialize(chain.line_order(self._axis) if chain.dtypes[0] == self._real else chain.order)
        if (
            operation.is_real
            and operation.is_plain
            and (factors := self._factoring.if_worthwhile(operation.length, real=True))
        ):
            self._real_four_step(factors)
            return
        for step in lowering.lower(operation):
            if isinstance(step, lowering.Pick):
                picks = step.indices
                self._picks = picks if self._picks is None else np.where(picks == ZERO, ZERO, self._picks[picks])
            elif isinstance(step, lowering.RealSplit):
                self._split(step)
            elif isinstance(step, lowering.Rotate):
                self._in_pairs()
                self._rotate(step.matrices)
            else:
                self._in_pairs()
                self._dft(step)
        if operation.dtype_out.kind == "f" or not operation.is_fourier:
            self._as_reals(np.arange(operation.length_out) if self._picks is None else self._picks)
        else:
            self._in_pairs()

    def _as_reals(self, picks: Integers) -> None:
        """Makes the result these of the parts of its complex values, none of which is picked twice."""
        chain = self._chain
        places = np.full(2 * chain.box.shape[self._axis], ZERO)
        places[picks] = np.arange(len(picks))
        if any(abs(step) > MOST_SCATTERED_STEP and count > 2 for _, step, count in _runs(places[::2])):
            self._in_pairs()
            places = whole_pairs(np.arange(len(picks)))
        chain.scatter(
            Scatter(self._axis, partial(self._picked, picks=places)), chain.box.resized(self._axis, len(picks))
        )

    def _in_pairs(self) -> None:
        """Makes the sweep's result the line as complex numbers, with any picks applied."""
        chain, picks = self._chain, self._picks
        if picks is not None:
            self._picks = None
            self._restart(*self._picked(self._dense(), whole_pairs(picks)))
            if len(chain.sources) == 2:
                chain.apply(Join())
        elif chain.dtypes[0] == self._real:
            self._restart(self._as(self._dense(), self._complex, chain.box.shape[self._axis] // 2))

    def _rotate(self, matrices: NDArray[np.float64]) -> None:
        (a, b), (c, d) = matrices.transpose(1, 2, 0)
        plain, conjugate = (a + d + 1j * (c - b)) / 2, (a - d + 1j * (c + b)) / 2
        if not conjugate.any():
            self._apply(np.multiply, 1, plain)
        elif not plain.any():
            self._apply(lambda value, factor: np.conj(value) * factor, 1, conjugate)
        else:
            self._apply(lambda value, one, other: value * one + np.conj(value) * other, 1, plain, conjugate)

    def _split(self, step: lowering.RealSplit) -> None:
        dense, picks, self._picks = self._dense(), self._picks, None
        count, length = step.half + (not step.inverse), step.half + step.inverse
        # The ends' imaginary parts are all that a plain inverse drops, and a view of whole elements is faster.
        drops = picks is not None and len(picks) == 2 * dense.box.shape[self._axis]
        if picks is not None and not (drops := drops and np.array_equal(picks[2:-1], np.arange(2, len(picks) - 1))):
            self._picks = picks
            self._in_pairs()
            dense = self._dense()
        run = min(count, length)
        ahead = [(0, 1, run), (0, 0, count - run)]
        behind = [(step.half, -1, count)] if step.inverse else [(0, 0, 1), (step.half - 1, -1, step.half)]
        self._restart(*(self._in_runs(dense, self._complex, runs) for runs in (ahead, behind)))

        def split(value: Any, mirror: Any, weight: Any, index: Any) -> Any:
            if drops:
                value, mirror = (np.where(index == 0, each.real, each) for each in (value, mirror))
            mirror = np.conj(mirror)
            return (mirror + mirror if step.inverse else mirror) + weight * (value - mirror)

        self._apply(split, 2, step.weights(count), with_index=True)

    def _dft(self, step: lowering.Dft) -> None:
        if factors := self._factoring.if_worthwhile(step.length):
            self._four_step(factors, step.inverse)
        else:
            self._bluestein(self._factoring.for_convolution(step.length), step)

    def _four_step(self, factors: Factors, inverse: bool, *, spectral: bool = False) -> None:
        """Leaves the second sweep open. From a `spectral` order, it ends in the natural one."""
        if not spectral:
            self._fold_sources(factors)
        down = Operation(self._axis, "fft", factors.rows, factors.rows, self._complex, inverse)
        along = Operation(self._axis + 1, "fft", factors.columns, factors.columns, self._complex, inverse)
        self._two_sweeps(*((along, down) if spectral else (down, along)), Fold(factors, not spectral))

    def _real_four_step(self, factors: Factors) -> None:
        """Real columns leave half of the rows. Their modes past the middle are the mirror images of the others."""
        chain, operation, spectrum = self._chain, self._operation, Fold(factors, spectral=True, mirrored=True)
        down = replace(operation, length=factors.rows, modes=factors.rows)
        along = Operation(self._axis + 1, "fft", factors.columns, factors.columns, self._complex, operation.inverse)
        dense = self._dense() if operation.inverse else None
        result = chain.box.resized(self._axis, operation.length_out)
        if dense:
            chain.start([folded(dense, spectrum)], result, spectrum)
            chain.body.append(self._conjugating(factors))
            self._two_sweeps(along, down, Fold(factors, spectral=False))
        else:
            self._fold_sources(factors)
            self._two_sweeps(down, along, spectrum)
            chain.body.append(self._conjugating(factors))
        chain.box, chain.dtypes = result, [operation.dtype_out]

    def _conjugating(self, factors: Factors) -> Mapping:
        return _fixed(conjugation(factors, self._chain.sources[0].box, self._complex))

    def _fold_sources(self, factors: Factors) -> None:
        """Begins the sweep anew, with the line as rows and columns in their natural order."""
        chain = self._chain
        if chain.fold:
            chain.materialize(chain.order)
        body, fold = chain.body, Fold(factors, spectral=False)
        chain.start([folded(view, fold) for view in chain.sources], chain.box, fold)
        for item in body:
            assert isinstance(item, Mapping | Join)
            chain.apply(item)

    def _two_sweeps(self, first: Operation, second: Operation, ending: Fold) -> None:
        """Ends the sweep with the first operation and the twiddles, and begins one with the second."""
        chain, source = self._chain, self._chain.sources[0]
        box = source.box.resized(first.axis, first.length_out)
        order = [each for each in source.order if each != first.axis]
        # The axis that has been transformed is where the second sweep's lanes run, unless a batch axis is faster.
        order.insert(order.index(second.axis) + 1, first.axis)
        expression = twiddles(ending.factors, first, box, self._complex, MOST_LISTED_TWIDDLES)
        may_fuse = ending.factors.length <= MOST_FUSED_TWIDDLES
        meaning = Twiddles(self._axis, ending.factors.length, first.inverse) if may_fuse else None
        chain.body += first, _fixed(expression)._replace(twiddles=meaning)
        middle = chain.buffer(box, self._complex, tuple(order))
        chain.finish([middle], is_folded=True)
        chain.start([middle], chain.box, ending)
        chain.body.append(second)

    def _bluestein(self, factors: Factors, step: lowering.Dft) -> None:
        length, padded = step.length, factors.length
        chirp = lowering.chirp(length, step.inverse)
        self._restart(self._in_runs(self._dense(), self._complex, [(0, 1, length), (ZERO, 0, padded - length)]))
        self._apply(np.multiply, 1, np.pad(chirp, (0, padded - length)))
        self._four_step(factors, inverse=False)
        self._apply(np.multiply, 1, lowering.chirp_spectrum(length, padded, step.inverse))
        self._four_step(factors, inverse=True, spectral=True)
        self._restart(self._as(self._dense(), self._complex, length))
        self._apply(np.multiply, 1, chirp)

    def _dense(self) -> View:
        """Returns the sweep's result so far as one array in which lines are contiguous."""
        chain, view = self._chain, self._chain.sources[0]
        if not (chain.body or chain.is_rearranged) and view.has_dense_lines(self._axis):
            return view
        return chain.materialize(chain.line_order(self._axis))

    def _restart(self, *sources: View) -> None:
        self._chain.start(sources, sources[0].box)

    def _as(self, dense: View, dtype: DType, length: int) -> View:
        return self._in_runs(dense, dtype, [(0, 1, length)])

    def _picked(self, dense: View, picks: Integers) -> tuple[View, ...]:
        """One view of complex numbers if the picks keep pairs together, or else one of each part."""
        real, imag = picks[::2], picks[1::2]
        if np.where(real == ZERO, imag == ZERO, (real % 2 == 0) & (imag == real + 1)).all():
            return (self._in_runs(dense, self._complex, _runs(real // 2)),)
        return tuple(self._in_runs(dense, self._real, _runs(part)) for part in (real, imag))

    def _in_runs(self, dense: View, dtype: DType, runs: Any) -> View:
        """A view of contiguous lines, from runs of elements of that type: each a first index, a step and a count."""
        axis, piece, pieces, done = self._axis, dense.main, [], 0
        for first, step, count in runs:
            box = dense.box.along(axis, done, done + count)
            if count and first == ZERO:
                pieces.append(Piece(box, NULL, 0, (0,) * len(box.shape), moves=False))
            elif count:
                strides = with_length(piece.strides, axis, step * dtype.itemsize)
                pieces.append(piece._replace(box=box, offset=piece.offset + first * dtype.itemsize, strides=strides))
            done += count
        return View(dense.box.resized(axis, done), tuple(pieces), dtype, dtype, cold=dense.cold)

    def _apply(
        self, function: Callable[..., Any], values: int, *tables: NDArray[Any], with_index: bool = False
    ) -> None:
        """Adds a map of the sweep's values and of each table's entry for the element."""
        expression = Expression(tables=[table.astype(self._complex) for table in tables])
        nodes = [expression.add(Node("value", self._complex, slot=slot)) for slot in range(values)]
        index = expression.add(Node("index", INT64, slot=self._axis))
        nodes += [expression.add(Node("lookup", self._complex, (index,), slot)) for slot in range(len(tables))]
        function(*(Symbol(expression, node) for node in [*nodes, *[index] * with_index]))
        fixed = _fixed(expression)
        self._chain.apply(fixed._replace(tables=tuple(brick_tables(fixed.nodes, expression, self._chain.box.shape))))


def _fixed(expression: Expression) -> Mapping:
    """A map whose parameters never change, with the rows of its tables on cache lines."""
    for number, table in enumerate(expression.tables):
        strides, size = lay_out(table.shape, tuple(range(table.ndim)), table.itemsize, pad=True)
        expression.tables[number] = np.ndarray(table.shape, table.dtype, aligned_bytes(size), 0, strides)
        expression.tables[number][...] = table
    parameters = np.frombuffer(pack_parameters(expression), np.uint8)
    return Mapping(tuple(expression.nodes), NULL, host_address(parameters), (expression, parameters))


def _part_of(view: View, part: int) -> View:
    real = np.finfo(view.computed).dtype
    piece = view.main._replace(offset=view.main.offset + part * real.itemsize)
    return view._replace(pieces=(piece,), stored=real, computed=real)


def _runs(indices: Integers) -> Iterator[tuple[int, int, int]]:
    """Splits indices into runs of one step each. Zeros make runs of their own."""
    edges = np.flatnonzero(np.diff(indices == ZERO)) + 1
    for start, stop in itertools.pairwise([0, *edges.tolist(), len(indices)]):
        while start < stop:
            steps = np.diff(indices[start:stop])
            count = 1 + (int(np.argmax(np.append(steps != steps[0], True))) if len(steps) else 0)
            yield int(indices[start]), int(steps[0]) if len(steps) else 0, count
            start += count
