"""The buffers and expressions that a four-step transform brings to each call, beside the caller's."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from distfft.callbacks.expression import INT64, Expression, Node, Place
from distfft.callbacks.forms import Function, Position
from distfft.callbacks.tracing import trace
from distfft.codegen.butterflies import roots_of_unity
from distfft.geometry.box import Box, Shape
from distfft.geometry.dtypes import DType
from distfft.planner.factors import Factors
from distfft.planner.four_step import FourStep
from distfft.planner.problem import Operation
from distfft.planner.steps import Folding, Operand
from distfft.runtime.backend import Backend

# An array or an expression for each operand.
Supplied = dict[Operand, tuple[Any, Expression | None]]


def four_step_operands(four_step: FourStep, rank: int, backend: Backend, device: int) -> Supplied:
    factors = four_step.factors
    (line,) = four_step.problem.operations
    dtype = four_step.problem.spectrum_dtype
    columns, rows = (stage.after.boxes_of(rank) for stage in four_step.routes[0][1:3])
    bricks = four_step.buffer.boxes_of(rank) if four_step.is_embedded else []
    arrays: dict[Operand, Any] = {}
    expressions: dict[str, Expression] = {}

    def empty(box: Box) -> Any:
        return backend.empty(box.shape, dtype, tuple(range(len(box.shape))), device)

    def placed(expression: Expression) -> Expression:
        """Moves its tables to where the back end computes, or a GPU would upload them at each call."""
        tables = [empty(Box.whole(table.shape)) for table in expression.tables]
        for table, values in zip(tables, expression.tables, strict=True):
            table[...] = values
        return replace(expression, tables=tables)

    for box in bricks:
        for field in range(len(four_step.callers)):
            arrays[Operand("buffer", rank, field)] = buffer = empty(box)
            arrays[Operand("real buffer", rank, field)] = buffer.real
        expressions["setup embed"] = traced(_Embedding(factors, line).kernel, {}, box, dtype)
    for box in rows if four_step.is_padded else ():
        arrays[Operand("chirp spectrum", rank)] = chirp = empty(box)
    for prefix, operation in ("", line), ("inverse ", line.reversed()):
        embedding = _Embedding(factors, operation)
        for box in columns:
            expressions[prefix + "twiddle"] = placed(twiddles(factors, operation, box, dtype))
        for box in rows if four_step.has_real_columns else ():
            expressions[prefix + "conjugate"] = conjugation(factors, box, dtype, has_gaps=operation.inverse)
        for box in bricks:
            expressions[prefix + "embed"] = traced(embedding.embed, {}, box, dtype)
            if four_step.is_padded or (operation.truncates and not operation.inverse):
                expressions[prefix + "extract"] = traced(embedding.extract, {}, box, dtype)
        for box in rows if four_step.is_padded else ():
            expressions[prefix + "filter"] = traced(embedding.convolve, {"chirp": chirp}, box, dtype)
    supplied: Supplied = {Operand(role, rank): (None, expression) for role, expression in expressions.items()}
    return supplied | {operand: (array, None) for operand, array in arrays.items()}


def in_folded_indices(nodes: Sequence[Node], folding: Folding, shift: Shape = ()) -> tuple[Node, ...]:
    """Rewrites an expression's indices of the array as sums of the indices of a pass."""
    if not folding:
        return tuple(nodes)
    folded, moved = Expression(), list[int]()

    def literal(number: int) -> int:
        return folded.add(Node("literal", INT64, slot=number))

    def applied(op: str, *args: int) -> int:
        return folded.add(Node(op, INT64, args))

    for node in nodes:
        if node.op != "index":
            moved.append(folded.add(node._replace(args=tuple(moved[arg] for arg in node.args))))
            continue
        terms = [literal(shift[node.slot])] if shift and shift[node.slot] else []
        for place, (axis, multiple) in enumerate(folding):
            if axis == node.slot:
                index = folded.add(Node("index", INT64, slot=place))
                terms.append(index if multiple == 1 else applied("multiply", index, literal(multiple)))
        moved.append(reduce(partial(applied, "add"), terms))
    return tuple(folded.nodes)


def traced(function: Function, data: dict[str, Any], box: Box, dtype: DType) -> Expression:
    expression = trace(function, data, Place(box, 0, 1, box.upper, box.upper), dtype)
    assert expression
    return expression


def twiddles(factors: Factors, operation: Operation, box: Box, dtype: DType, most_listed: int = 0) -> Expression:
    """Those that go with the operation on the rows or on the columns.

    Where they are more than `most_listed`, each is a product from two short tables for its line.
    """
    along, across = operation.axis, 2 * factors.axis + 1 - operation.axis
    bits = 0 if factors.length <= most_listed else box.upper[along].bit_length() // 2

    def twiddle(value: Any, at: Position, data: Any) -> Any:
        point, line = at.index[along], at.local[across]
        coarse = data["coarse"][point >> bits, line]
        return value * (coarse * data["fine"][point & (2**bits - 1), line] if bits else coarse)

    lines = np.arange(box.lower[across], box.upper[across]) * (-1 if operation.inverse else 1)
    points = {"coarse": np.arange(0, box.upper[along], 2**bits), "fine": np.arange(2**bits)}
    tables = {
        name: roots_of_unity(np.outer(each, lines), factors.length).astype(dtype) for name, each in points.items()
    }
    return traced(twiddle, tables, box, dtype)


def conjugation(factors: Factors, box: Box, dtype: DType, *, has_gaps: bool = False) -> Expression:
    """The map between a real line's later columns and their mirror images. A mode that is its own image is real.

    With `has_gaps`, the first and the middle row lack their later columns, which repeat the others. The inverse
    keeps only the real parts of those rows' transforms, which twice their earlier columns give as well.
    """

    def conjugated(value: Any, at: Position, data: Any) -> Any:
        row, column = at.index[factors.axis : factors.axis + 2]
        is_real = (row == 0) & (column == 0)
        if factors.length % 2 == 0:
            middle_column, middle_row = divmod(factors.length // 2, factors.rows)
            is_real |= (row == middle_row) & (column == middle_column)
        earlier, later = value, np.conj(value)
        if has_gaps:
            is_half = (row == 0) | (2 * row == factors.rows)
            earlier, later = np.where(is_half, value + value, earlier), np.where(is_half, 0, later)
        return np.where(is_real, value.real, np.where(2 * column < factors.columns, earlier, later))

    return traced(conjugated, {}, box, dtype)


class _Embedding:
    """Callbacks that treat a real line as a complex one, and a line of any length as part of a longer one."""

    def __init__(self, factors: Factors, operation: Operation) -> None:
        self._axis, self._length, self._operation = factors.axis, factors.length, operation

    def _chirp(self, index: Any) -> Any:
        length = self._operation.length
        # In two steps, since the square may pass 64 bits.
        square = (index * (index >> 20) % (2 * length) * 2**20 + index * (index & (2**20 - 1))) % (2 * length)
        angle = np.pi / length * np.where(square > length, square - 2 * length, square)
        return np.exp((1j if self._operation.inverse else -1j) * angle)

    def _is_kept(self, index: Any) -> Any:
        (head, tail), length = self._operation.kept, self._operation.length
        return (index < head) | ((index >= length - tail) & (index < length))

    def embed(self, value: Any, at: Position, data: Any) -> Any:
        operation, index = self._operation, at.index[self._axis]
        if operation.is_real and operation.inverse:
            # The result is the real part of the positive modes, counted twice.
            value = np.where((index == 0) | (2 * index == operation.length), value.real, 2 * value)
        elif operation.is_real:
            value = value.real
        if self._length > operation.length:
            value = value * self._chirp(index)
        return np.where(self._is_kept(index) if operation.inverse else index < operation.length_in, value, 0)

    def extract(self, value: Any, at: Position, data: Any) -> Any:
        operation, index = self._operation, at.index[self._axis]
        if self._length > operation.length:
            value = value * self._chirp(index)
        return value if operation.inverse else np.where(self._is_kept(index), value, 0)

    def kernel(self, value: Any, at: Position, data: Any) -> Any:
        """What the line is convolved with, divided by the factor of the round trip."""
        distance = np.minimum(at.index[self._axis], self._length - at.index[self._axis])
        return np.where(distance < self._operation.length, np.conj(self._chirp(distance)) / self._length, 0)

    def convolve(self, value: Any, at: Position, data: Any) -> Any:
        """The data is the forward kernel's spectrum. The kernel is even, so the inverse's is its conjugate."""
        factor = data["chirp"][at.local]
        return value * (np.conj(factor) if self._operation.inverse else factor)
