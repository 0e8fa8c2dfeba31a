"""Runs the transform of one long line as a folded one, on views of the caller's arrays where it can.

Otherwise the line passes through buffers, with the callbacks in the moves to and from them.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

from distfft.backends import Binding
from distfft.backends.gpu.arrays import DeviceArray, layout_of
from distfft.callbacks.expression import Expression
from distfft.callbacks.forms import Function
from distfft.execution.blueprint import Blueprint
from distfft.execution.executor import Action, Bindings, Executor
from distfft.execution.long_line.blueprint import FoldedBlueprint
from distfft.execution.long_line.factors import Embedding, traced, twiddles
from distfft.geometry.box import Box, Shape
from distfft.geometry.partition import Partition
from distfft.planning.steps import SIDES, CallerBrick, SideName
from distfft.transport.team import Team

# By the number of the brick.
Arrays = dict[int, Binding]


class LongLineExecutor(Executor):
    def __init__(
        self, folded: FoldedBlueprint, team: Team, device: int, executor_of: Callable[[Blueprint], Executor]
    ) -> None:
        super().__init__(folded.whole, team)
        self._folded, self._fold, self._device, self._rank = folded, folded.fold, device, team.rank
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
            with self._team.agree("preparing a long line's chirp"):
                kernel = Embedding(self._fold, self._operation).kernel
                bindings = self._twiddles() | self._in_pieces("space", "space", self._buffered("space"), kernel, False)
                for box in self._boxes_on_leg(2):
                    self._kernel = self._empty(box)
                    bindings[CallerBrick("spectrum", self._rank, 0, 0)] = Binding(self._kernel, None)
                actions = self._inner.prepare(False, bindings, self._inner.blueprint.problem.shape)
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
        return self.blueprint.backend.empty(box.shape, self._dtype, tuple(range(len(box.shape))), self._device)

    def release(self) -> None:
        self._buffers, self._expressions, self._twiddled, self._kernel = {}, {}, {}, None
        for executor in self._inner, *self._movers.values():
            executor.release()

    def synchronize(self) -> None:
        self._inner.synchronize()

    def timings(self) -> dict[str, float]:
        return self._inner.timings() | super().timings()

    def explain(self) -> str:
        return "\n".join([self._folded._replace(inner=self._inner.blueprint).report(), *self.remarks])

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
