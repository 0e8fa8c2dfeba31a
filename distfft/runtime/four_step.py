"""What a long line is multiplied by between its transforms, as callbacks on its folded form."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from distfft.callbacks.expression import Expression, Place
from distfft.callbacks.forms import Function, Position
from distfft.callbacks.tracing import trace
from distfft.codegen.butterflies import roots_of_unity
from distfft.geometry.box import Box, Shape, with_length
from distfft.geometry.dtypes import DType
from distfft.geometry.partition import Partition, spread
from distfft.gpu.arrays import DeviceArray, layout_of
from distfft.planner.four_step import FourStep, fold_for
from distfft.planner.problem import Operation, Problem
from distfft.planner.route import moving_route
from distfft.planner.steps import SIDES, CallerBrick, SideName
from distfft.runtime.backend import Binding
from distfft.runtime.executor import Action, Bindings, Executor
from distfft.runtime.report import report
from distfft.runtime.specification import PlanSpec
from distfft.transport.communicator import Communicator


def traced(function: Function, data: dict[str, Any], box: Box, dtype: DType) -> Expression | None:
    return trace(function, data, Place(box, 0, 1, box.upper, box.upper), stored=dtype, computed=dtype)


def twiddles(fold: FourStep, inverse: bool, box: Box, dtype: DType) -> Expression | None:
    """A table of them all would be as large as the box, so each is a product from two short rows for its column."""
    bits = fold.rows.bit_length() // 2

    def twiddle(value: Any, at: Position, data: Any) -> Any:
        row, column = at.index[fold.axis], at.local[fold.axis + 1]
        return value * (data["coarse"][column, row >> bits] * data["fine"][column, row & (2**bits - 1)])

    columns = np.arange(box.lower[fold.axis + 1], box.upper[fold.axis + 1]) * (-1 if inverse else 1)
    rows = {"coarse": np.arange(0, fold.rows, 2**bits), "fine": np.arange(2**bits)}
    tables = {name: roots_of_unity(np.outer(columns, each), fold.length).astype(dtype) for name, each in rows.items()}
    return traced(twiddle, tables, box, dtype)


class Embedding:
    """A real line as a complex one, and one of any length in a longer line. `operation` has the direction."""

    def __init__(self, fold: FourStep, operation: Operation) -> None:
        self._fold, self._operation, self._padded = fold, operation, fold.length > operation.length

    def _position(self, at: Position, spectral: bool) -> Any:
        row, column = at.index[self._fold.axis : self._fold.axis + 2]
        return row + self._fold.rows * column if spectral else row * self._fold.columns + column

    def _chirp(self, position: Any) -> Any:
        # In two steps, since the square may pass 64 bits.
        length = self._operation.length
        square = (position * (position >> 20) % (2 * length) * 2**20 + position * (position & (2**20 - 1))) % (
            2 * length
        )
        return np.exp(
            (1j if self._operation.inverse else -1j)
            * np.pi
            / length
            * np.where(square > length, square - 2 * length, square)
        )

    def load(self, value: Any, at: Position, data: Any) -> Any:
        operation = self._operation
        position = self._position(at, spectral=operation.inverse and not self._padded)
        if operation.is_real and operation.inverse:
            # The result is the real part of the positive modes, counted twice.
            value = np.where((position == 0) | (2 * position == operation.length), value.real, 2 * value)
        elif operation.is_real:
            value = value.real
        return np.where(position < operation.length_in, value * self._chirp(position) if self._padded else value, 0)

    def store(self, value: Any, at: Position, data: Any) -> Any:
        return value * self._chirp(self._position(at, spectral=False))

    def kernel(self, value: Any, at: Position, data: Any) -> Any:
        """What the line is convolved with, over the round trip's factor."""
        position = self._position(at, spectral=False)
        distance = np.minimum(position, self._fold.length - position)
        return np.where(distance < self._operation.length, np.conj(self._chirp(distance)) / self._fold.length, 0)

    def convolve(self, value: Any, at: Position, data: Any) -> Any:
        """The data is the forward kernel's spectrum. The kernel is even, so the inverse's is its conjugate."""
        factor = data["kernel"][at.local]
        return value * (np.conj(factor) if self._operation.inverse else factor)


class FourStepSpec(NamedTuple):
    """`lines` are the bricks of the folded transform, before folding, and `movers` lead from the caller's to those."""

    whole: PlanSpec
    fold: FourStep
    lines: dict[SideName, Partition]
    inner: PlanSpec
    movers: dict[SideName, PlanSpec]

    @classmethod
    def of(cls, whole: PlanSpec) -> "FourStepSpec | None":
        problem, topology, (route, *more) = whole.problem, whole.topology, whole.routes
        if more or topology.further or whole.borrows or not (fold := fold_for(problem, route, topology)):
            return None
        lines = callers = dict(zip(SIDES, (route[0].before, route[-1].after), strict=True))
        padded, dtype = fold.length > problem.shape[fold.axis], problem.spectrum_dtype
        if padded or problem.halved_axis is not None:
            even = spread(with_length(problem.shape, fold.axis, fold.length), [fold.axis], topology.workers)
            lines = dict.fromkeys(SIDES, even.occupied)
        folded = fold.route(lines["space"], None if padded else lines["spectrum"], dtype, topology)
        inner = Problem(folded[0].before.shape, dtype, (fold.axis, fold.axis + 1), "none")
        whole = replace(whole, single_on_wire=False)
        movers = {
            name: replace(whole, routes=(moving_route(side, lines[name].within(side.shape), own),))
            for (name, side), own in zip(callers.items(), (problem.dtype, dtype), strict=True)
        }
        return cls(whole, fold, lines, replace(whole, problem=inner, routes=(folded,)), movers)

    @property
    def padded(self) -> bool:
        return self.fold.length > self.whole.problem.shape[self.fold.axis]

    @property
    def embeds(self) -> bool:
        return self.padded or self.whole.problem.halved_axis is not None

    @property
    def workspace_bytes(self) -> int:
        """Without the buffers that a complex line needs only for callbacks that depend on position."""
        held = (
            sum(box.volume for box in self.lines["space"].boxes_of(self.whole.rank)) * self.inner.problem.dtype.itemsize
        )
        return sum(each.workspace_bytes for each in (self.inner, *self.movers.values())) + held * (
            self.embeds + self.padded
        )

    def report(self) -> str:
        problem, fold = self.whole.problem, self.fold
        how = f"as a convolution of length {fold.length}, there and back, " * self.padded
        title = f"a line of {problem.shape[fold.axis]} stays spread, {how}folded to {fold.rows} x {fold.columns}:"
        return f"{title}\n{report(self.inner, self.workspace_bytes)}"


# By the number of the brick.
Arrays = dict[int, Binding]


class LongLineExecutor(Executor):
    def __init__(
        self, folded: FourStepSpec, communicator: Communicator, device: int, executor_of: Callable[[PlanSpec], Executor]
    ) -> None:
        super().__init__(folded.whole, communicator)
        self._folded, self._fold, self._device, self._rank = folded, folded.fold, device, communicator.rank
        self._dtype, (self._operation,) = folded.inner.problem.dtype, folded.whole.problem.operations
        self._inner = executor_of(folded.inner)
        self._movers = {name: executor_of(each) for name, each in folded.movers.items()}
        self._buffers: dict[Partition, Arrays] = {}
        self._expressions: dict[Hashable, Expression | None] = {}
        self._twiddled: Bindings = {}
        self._kernel: Any = None

    def make_ready(self, inverse: bool) -> None:
        for executor in self._inner, *self._movers.values():
            if not executor.is_ready(inverse):
                executor.make_ready(inverse)
        if self._folded.padded:
            with self._communicator.check_collectively("preparing a long line's chirp"):
                kernel = Embedding(self._fold, self._operation).kernel
                bindings = self._twiddles() | self._in_pieces("space", "space", self._buffered("space"), kernel, False)
                for box in self._boxes_on_leg(2):
                    self._kernel = self._empty(box)
                    bindings[CallerBrick("spectrum", self._rank, 0, 0)] = Binding(self._kernel, None)
                actions = self._inner.prepare(False, bindings, self._inner.spec.problem.shape)
            self.run(actions)
        self._allocated = True

    def prepare(self, inverse: bool, bindings: Bindings, upper: Shape) -> list[Action]:
        folded, fold = self._folded, self._fold
        embedding = Embedding(fold, self._operation.reversed() if inverse else self._operation)
        factors = embedding.load if folded.embeds else None, embedding.store if folded.padded else None
        inner, moves, kept = self._twiddles(), list[list[Action]](), list[Bindings]()
        for name, storing in zip(SIDES[:: -1 if inverse else 1], (False, True), strict=True):
            own = {replace(brick, side="space"): each for brick, each in bindings.items() if brick.side == name}
            arrays, move = {brick.number: each for brick, each in own.items()}, []
            if folded.embeds or any(map(_knows_position, own.values())):
                arrays = self._buffered(name)
                kept.append(own | self._unpadded(name, arrays))
                move = self._movers[name].prepare(storing, kept[-1], upper)
            moves.append(move)
            # A filter's input and output lie alike, and it names them as a forward transform does.
            inner |= self._in_pieces(name, SIDES[storing] if folded.padded else name, arrays, factors[storing], inverse)
        if folded.padded:
            for box in self._boxes_on_leg(2):
                expression = self._traced(embedding.convolve, inverse, box, {"kernel": self._kernel})
                inner[CallerBrick("filter", self._rank, 0, 0)] = Binding(None, expression)
            actions = self._inner.prepare_filter(inner)
        else:
            actions = self._inner.prepare(inverse, inner, fold.with_axis_as(upper, fold.rows, fold.columns))
        # Actions know only addresses.
        return [*moves[0], *actions, *moves[1], Action(None, [inner, *kept].clear)]

    def _in_pieces(
        self, name: SideName, role: SideName, arrays: Arrays, factor: Function | None, inverse: bool
    ) -> Bindings:
        spectral = name == "spectrum" and not self._folded.padded
        boxes = enumerate(self._folded.lines[name].boxes_of(self._rank))
        pieces = [(number, *piece) for number, box in boxes for piece in self._fold.pieces(box, spectral)]
        return {
            CallerBrick(role, self._rank, 0, place): Binding(
                _folded_view(arrays[number].array, self._fold.axis, span, box, spectral),
                self._traced(factor, inverse, box, {}) if factor else arrays[number].expression,
            )
            for place, (number, span, box) in enumerate(pieces)
            if number in arrays  # a shorter batch leaves some out
        }

    def _buffered(self, name: SideName) -> Arrays:
        line = self._folded.lines[name]
        if line not in self._buffers:
            self._buffers[line] = dict(enumerate(Binding(self._empty(box), None) for box in line.boxes_of(self._rank)))
        return self._buffers[line]

    def _unpadded(self, name: SideName, buffers: Arrays) -> Bindings:
        """The part of the buffers that the caller's side fills."""
        leg = self._folded.movers[name].routes[0][-1]
        views = [
            buffers[number].array[tuple(map(slice, box.shape))]
            for number, box in enumerate(leg.after.boxes_of(self._rank))
        ]
        return {
            CallerBrick("spectrum", self._rank, 0, number): Binding(
                view.real if leg.dtype_in.kind == "f" else view, None
            )
            for number, view in enumerate(views)
        }

    def _twiddles(self) -> Bindings:
        if not self._twiddled:
            self._twiddled = {
                CallerBrick("inverse twiddle" if inverse else "twiddle", self._rank, 0, 0): Binding(
                    None, twiddles(self._fold, inverse, box, self._dtype)
                )
                for box in self._boxes_on_leg(1)
                for inverse in (False, True)
            }
        return self._twiddled.copy()

    def _boxes_on_leg(self, position: int) -> list[Box]:
        return self._folded.inner.routes[0][position].before.boxes_of(self._rank)

    def _traced(self, function: Function, inverse: bool, box: Box, data: dict[str, Any]) -> Expression | None:
        if (key := (function.__name__, inverse, box)) not in self._expressions:
            self._expressions[key] = traced(function, data, box, self._dtype)
        return self._expressions[key]

    def _empty(self, box: Box) -> Any:
        return self.spec.backend.empty(box.shape, self._dtype, tuple(range(len(box.shape))), self._device)

    def release(self) -> None:
        self._buffers, self._expressions, self._twiddled, self._kernel = {}, {}, {}, None
        for executor in self._inner, *self._movers.values():
            executor.release()

    def synchronize(self) -> None:
        self._inner.synchronize()

    def timings(self) -> dict[str, float]:
        return self._inner.timings() | super().timings()

    def explain(self) -> str:
        return "\n".join([self._folded._replace(inner=self._inner.spec).report(), *self.remarks])

    @property
    def workspace_bytes(self) -> int:
        return self._folded.workspace_bytes

    @property
    def gathers(self) -> None:
        return None


def _knows_position(binding: Binding) -> bool:
    return bool(binding.expression and any(node.op == "index" for node in binding.expression.nodes))


def _folded_view(array: Any, axis: int, span: slice, box: Box, spectral: bool) -> Any:
    """Splitting one axis never needs a copy."""
    line, runs = layout_of(array)[(slice(None),) * axis + (span,)], box.shape[axis : axis + 2]
    view = line.reshape(*line.shape[:axis], *runs[:: -1 if spectral else 1], *line.shape[axis + 1 :])
    view = view.swapaxes(axis, axis + 1) if spectral else view
    return DeviceArray(array.storage, view) if isinstance(array, DeviceArray) else view
