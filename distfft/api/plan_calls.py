"""One call of a plan without its arrays, which a framework can keep, run later, and take the adjoint of."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np

from distfft.api.arguments import checked_scale
from distfft.api.bricks import LocalSide
from distfft.api.calls import filter_callback, filter_place
from distfft.api.shortcuts import Restarts
from distfft.callbacks.cpp import CppCallback
from distfft.callbacks.expression import Expression
from distfft.callbacks.forms import FixedFunction, Function
from distfft.callbacks.recording import PlaceKey, Recording, recorded
from distfft.errors import CallbackError, DistFFTError
from distfft.frameworks.results import allocator_like
from distfft.geometry.box import Box, Shape
from distfft.planner.adjoint import Weight, adjoint_weights
from distfft.planner.steps import Direction
from distfft.recent import recalled

if TYPE_CHECKING:
    from distfft.api.plan import Plan


class AdjointParts(NamedTuple):
    """The load, store and scale with which one direction of a plan is the adjoint of the other."""

    load: Function | None
    store: Function | None
    scale: float


class QuickCalls(NamedTuple):
    """Each takes an array and returns a new one, or None unless the call has had those addresses before."""

    call: Callable[[Any], Any]
    adjoint: Callable[[Any], Any]


class PlanCall:
    """`forward`, `inverse` or `filter` with its options, or the adjoint of that. A filter's callback is `store`.

    It never changes. It takes arrays from the side `source` to the side `target`.
    """

    __slots__ = ("__weakref__", "direction", "is_adjoint", "load", "plan", "scale", "source", "store", "target")

    def __init__(
        self,
        plan: "Plan",
        direction: Direction,
        scale: Any = 1.0,
        load: Any = None,
        store: Any = None,
        is_adjoint: bool = False,
    ) -> None:
        self.plan, self.direction, self.is_adjoint = plan, direction, is_adjoint
        self.scale, self.load, self.store = scale, load, store
        other = plan._space if direction == "filter" else plan._spectrum
        self.source, self.target = (
            (other, plan._space) if (direction == "inverse") != is_adjoint else (plan._space, other)
        )

    @classmethod
    def adjoint_of(cls, plan: "Plan", direction: Any) -> "PlanCall":
        if direction not in ("forward", "inverse"):
            with plan._context.check_collectively("adjoint"):
                raise DistFFTError(f'of must be "forward" or "inverse", not {direction!r}')
        return cls(plan, direction, is_adjoint=True)

    def __repr__(self) -> str:
        return f"{'the adjoint of ' * self.is_adjoint}{self.direction} on {self.plan._context.name}"

    def __call__(self, x: Any, out: Any = None) -> Any:
        """Runs it on arrays as they are, without gradients. Collective."""
        dispatcher = self.plan._dispatcher
        if self.direction == "filter":
            return self._filter_adjoint(x, out) if self.is_adjoint else dispatcher.filter(x, self.store, out)
        direction, *options = self._options()
        return dispatcher.transform(direction, x, out, *options)

    def restarts(self, model: Any) -> QuickCalls | None:
        """Returns the quickest way for a plain transform of a CuPy or PyTorch array on a lone GPU."""
        if self.load is not None or self.store is not None or type(self.scale) is not float:
            return None
        key: Any = self.direction, self.is_adjoint, self.scale, type(model)
        known = self.plan._quick_calls
        return known.get(key) or recalled(known, key, partial(self._new_restarts, model))

    @property
    def is_plain_and_alone(self) -> bool:
        """Whether it has nothing to record, and no other rank to agree with."""
        is_plain = self.load is None and self.store is None and type(self.scale) is float
        return is_plain and self.plan._communicator.size == 1

    def adjoint(self) -> "PlanCall":
        """Returns the call's adjoint, or fails on all ranks if it has none. The callbacks must have been recorded."""
        self.linear()
        return PlanCall(self.plan, self.direction, self.scale, self.load, self.store, not self.is_adjoint)

    def linear(self) -> "PlanCall":
        """Returns the call itself, or else fails on all ranks."""
        try:
            if self.load or self.store:
                self.check_linear()
        except CallbackError:
            self.fail()
        return self

    def check_linear(self) -> None:
        if not all(
            each is None or (isinstance(each, Recording) and each.is_linear) for each in (self.load, self.store)
        ):
            raise CallbackError(
                f"a gradient flows through {self} only if its callbacks are Python functions that are linear in value; "
                "do the rest with the framework's own operations"
            )

    def recorded(self) -> "PlanCall":
        """Returns the same call, with its Python callbacks fixed as they are now. Local."""
        scale, load, store = checked_scale(self.scale), self.load, self.store
        if self.direction == "filter":
            store = self._recorded_filter()
        elif load is not None or store is not None:
            source, target = self.plan._dispatcher.sides(self.direction)
            load, store = _recorded_on(source, "load", load), _recorded_on(target, "store", store)
        return PlanCall(self.plan, self.direction, scale, load, store, self.is_adjoint)

    def result_shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        """Returns the shape of each brick's result, given those of the inputs, which may have a leading axis."""
        if shapes and len(shapes[0]) == len(self.source.shape) + 1:
            return [(shapes[0][0], *shape) for shape in self.target.shapes]
        return self.target.shapes

    def check(self, arrays: Sequence[Any]) -> None:
        """Checks the shapes and types of inputs that have no values yet. Local."""
        self.plan._dispatcher.check_open()
        fields = len(arrays[0].shape) == len(self.source.shape) + 1
        blanks = [np.broadcast_to(np.zeros((), array.dtype), array.shape[fields:]) for array in arrays]
        self.source.check("x", blanks, writing=False)

    def agreed(self, purpose: str) -> AbstractContextManager[None]:
        """Runs local work, and raises on all ranks unless all do it for that purpose."""
        return self.plan._context.check_collectively(f"{self}, {purpose}")

    def fail(self) -> NoReturn:
        """Raises the exception that is being handled, on all ranks. The others hear of it in their next check."""
        with self.plan._context.check_collectively(repr(self)):
            raise

    def _options(self) -> tuple[Direction, Any, Any, Any]:
        """The direction, scale, load and store of the transform that it comes to."""
        if not self.is_adjoint:
            return self.direction, self.scale, self.load, self.store
        of_inverse = self.direction == "inverse"
        load, store, ratio = _adjoint_parts(self.plan, of_inverse)
        if self.load is not None or self.store is not None:
            load, store = _then_adjoint(load, self.store), _then_adjoint(store, self.load)
        return "forward" if of_inverse else "inverse", self.scale * ratio, load, store

    def _new_restarts(self, model: Any) -> QuickCalls | None:
        restarts = self.plan._shortcuts
        is_single = self.source.is_single and self.target.is_single and self.plan._dispatcher.is_alone
        if self.direction == "filter" or not is_single or type(restarts) is not Restarts:
            return None
        ways = [
            partial(restarts.run_into_new, call._options(), make)
            for call in (self, self.adjoint())
            if (make := allocator_like(model, call.target.shapes[0], call.target.dtype, call.target.bricks[0].device))
        ]
        return QuickCalls(*ways) if len(ways) == 2 else None

    def _filter_adjoint(self, x: Any, out: Any) -> Any:
        """Runs a filter's adjoint, in which the spectrum's weights cancel, and so do the norms."""
        if not (weights := adjoint_weights(self.plan._problem, "space")):
            return self.plan._dispatcher.filter(x, self.store.adjoint, out)
        spectrum = self.plan._dispatcher.transform("forward", x, None, 1.0, _weighing(weights, -1), self.store.adjoint)
        return self.plan._dispatcher.transform("inverse", spectrum, out, 1.0, None, _weighing(weights, 1))

    def _recorded_filter(self) -> Recording:
        spectrum = self.plan._spectrum
        function, data = filter_callback(self.store, spectrum)
        if spectrum.context.spec.four_step or spectrum.is_free:
            return _recorded_on(spectrum, "store", self.store)
        # The filter meets the spectrum in bricks of its own, so one trace for each field serves them all.
        expressions = dict[PlaceKey, Expression]()
        for number, field in enumerate(spectrum.fields()):
            place = filter_place(spectrum, number, Box.whole(spectrum.shape))
            keys = [(False, number), *((True, brick.place.number) for brick in field.bricks)]
            expressions |= dict.fromkeys(keys, recorded(function, data, place, spectrum.computed_as))
        return Recording(expressions)


def _recorded_on(side: LocalSide, direction: str, callback: Any) -> Any:
    """Returns the recording of a load or store, in any of its forms. A C++ callback stays as it is."""
    if callback is None or isinstance(callback, Recording):
        return callback
    entries = side.callbacks(direction, callback)
    if any(isinstance(function, CppCallback) for function, _ in entries.values()):
        return callback
    expressions = {}
    for brick in side.bricks:
        function, data = entries.get(brick.device, (None, None))
        if brick.operand and function:
            expressions[True, brick.place.number] = recorded(function, data, brick.place, side.computed_as)
    return Recording(expressions)


def _adjoint_parts(plan: "Plan", of_inverse: bool) -> AdjointParts:
    if of_inverse not in plan._adjoints:
        problem, sides = plan._problem, plan._dispatcher.sides("forward" if of_inverse else "inverse")
        load, store = (_weighing(adjoint_weights(problem, side.name), -1 if of_inverse else 1) for side in sides)
        ratio = problem.norm_factor(of_inverse) / problem.norm_factor(not of_inverse)
        plan._adjoints[of_inverse] = AdjointParts(load, store, ratio)
    return plan._adjoints[of_inverse]


def _weighing(weights: Sequence[Weight], power: int) -> Function | None:
    """Returns the callback that applies the weights to that power."""

    def weigh(value: Any, at: Any, data: Any) -> Any:
        for axis, indices, factor in weights:
            index = at.index[axis]
            value = np.where((indices.start <= index) & (index < indices.stop), value * factor**power, value)
        return value

    return FixedFunction(weigh) if weights else None


def _then_adjoint(weigh: Function | None, recording: Recording | None) -> Function | None:
    """Returns the callback that applies the weights and the recording's adjoint, which commute."""
    if not weigh or not recording:
        return recording.adjoint if recording else weigh
    return lambda value, at, data: recording.adjoint(weigh(value, at, data), at, data)
