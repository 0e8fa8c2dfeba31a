"""One call of a plan without its arrays, which a framework can keep, run later, and take the adjoint of."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from distfft.api.arguments import scale_from
from distfft.api.bricks import LocalSide
from distfft.api.calls import filter_callback
from distfft.callbacks.cpp import CppCallback
from distfft.callbacks.device_map import callback_map
from distfft.callbacks.expression import Expression, Place
from distfft.callbacks.forms import Function
from distfft.callbacks.recording import PlaceKey, Recording, recorded
from distfft.errors import CallbackError, DistFFTError
from distfft.geometry.box import Box, Shape
from distfft.geometry.dtypes import computed_as
from distfft.planner.adjoint import Weight, adjoint_weights
from distfft.planner.steps import Direction

if TYPE_CHECKING:
    from distfft.api.plan import Plan


@dataclass(frozen=True, eq=False)
class PlanCall:
    """`forward`, `inverse` or `filter` with its options, or the adjoint of that. A filter's callback is `store`."""

    plan: "Plan"
    direction: Direction
    scale: Any = 1.0
    load: Any = None
    store: Any = None
    is_adjoint: bool = False

    @classmethod
    def adjoint_of(cls, plan: "Plan", direction: Any) -> "PlanCall":
        if direction not in ("forward", "inverse"):
            with plan._context.check_collectively("adjoint"):
                raise DistFFTError(f'of must be "forward" or "inverse", not {direction!r}')
        return cls(plan, direction, is_adjoint=True)

    def __repr__(self) -> str:
        return f"{'the adjoint of ' * self.is_adjoint}{self.direction} on {self.plan._context.name}"

    @property
    def source(self) -> LocalSide:
        return self._sides[self.is_adjoint]

    @property
    def target(self) -> LocalSide:
        return self._sides[not self.is_adjoint]

    def __call__(self, x: Any, out: Any = None) -> Any:
        """Runs it on arrays as they are, without gradients. Collective."""
        if self.is_adjoint:
            return self._filter_adjoint(x, out) if self.direction == "filter" else self._transform_adjoint(x, out)
        if self.direction == "filter":
            return self.plan._run_filter(x, self.store, out)
        return self.plan._transform(self.direction, x, out, self.scale, self.load, self.store)

    def adjoint(self) -> "PlanCall":
        """The callbacks must have been recorded."""
        self.check_linear()
        return replace(self, is_adjoint=not self.is_adjoint)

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
        if scale_from(self.scale) is None:
            raise DistFFTError(f"scale must be a finite real number, not {self.scale!r}")
        if self.direction == "filter":
            return replace(self, store=self._recorded_filter())
        source, target = self._sides
        return replace(self, load=_recorded_on(source, self.load), store=_recorded_on(target, self.store))

    def result_shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        """Returns the shape of each brick's result, given those of the inputs, which may have a leading axis."""
        fields = tuple(shapes[0][:1]) if shapes and len(shapes[0]) == len(self.source.shape) + 1 else ()
        return [fields + brick.box.shape for brick in self.target.bricks]

    def check(self, arrays: Sequence[Any]) -> None:
        """Checks the shapes and types of inputs that have no values yet. Local."""
        self.plan._check_call()
        fields = len(arrays[0].shape) == len(self.source.shape) + 1
        blanks = [np.broadcast_to(np.zeros((), array.dtype), array.shape[fields:]) for array in arrays]
        self.source.check("x", blanks, writing=False)

    def agreed(self, purpose: str) -> AbstractContextManager[None]:
        """Runs local work, and raises on all ranks unless all do it for that purpose."""
        return self.plan._context.check_collectively(f"{self}, {purpose}")

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """Runs local work that only communicates if it fails. The other ranks hear of that in their next check."""
        try:
            yield
        except Exception:
            with self.plan._context.check_collectively(repr(self)):
                raise

    @property
    def _sides(self) -> tuple[LocalSide, LocalSide]:
        return (self.plan._space,) * 2 if self.direction == "filter" else self.plan._sides(self.direction)

    def _transform_adjoint(self, x: Any, out: Any) -> Any:
        problem, of_inverse = self.plan._problem, self.direction == "inverse"
        load, store = (
            _weighted(adjoint_weights(problem, side.name), -1 if of_inverse else 1, callback)
            for side, callback in ((self.source, self.store), (self.target, self.load))
        )
        scale = self.scale * problem.norm_factor(of_inverse) / problem.norm_factor(not of_inverse)
        return self.plan._transform("forward" if of_inverse else "inverse", x, out, scale, load, store)

    def _filter_adjoint(self, x: Any, out: Any) -> Any:
        """The spectrum's weights cancel, and so do the norms."""
        if not (weights := adjoint_weights(self.plan._problem, "space")):
            return self.plan._run_filter(x, self.store.adjoint, out)
        spectrum = self.plan._transform("forward", x, None, 1.0, _weighted(weights, -1), self.store.adjoint)
        return self.plan._transform("inverse", spectrum, out, 1.0, None, _weighted(weights, 1))

    def _recorded_filter(self) -> Recording:
        spectrum = self.plan._spectrum
        function, data = filter_callback(self.store, spectrum)
        if spectrum.context.spec.four_step or all(layout.free for layout in spectrum.layouts):
            return _recorded_on(spectrum, self.store)
        # The filter meets the spectrum in bricks of its own, so one trace for each field serves them all.
        fields = spectrum.fields()
        dtype = computed_as(spectrum.dtype)
        expressions = dict[PlaceKey, Expression]()
        for number, field in enumerate(fields):
            whole = Box.whole(spectrum.shape), number, len(fields), spectrum.shape
            place = Place(*whole, self.plan._problem.negative_from(True), self.plan._problem.rulers, is_callers=False)
            keys = [(False, number), *((True, brick.place.number) for brick in field.bricks)]
            expressions |= dict.fromkeys(keys, recorded(function, data, place, dtype))
        return Recording(expressions)


def _recorded_on(side: LocalSide, callback: Any) -> Any:
    """Returns the recording of a load or store, in any of its forms. A C++ callback stays as it is."""
    if callback is None or isinstance(callback, Recording):
        return callback
    entries = callback_map(callback, None, side.placed, [], side.context.spec.rank, side.backend.adopt)
    if any(isinstance(entry.load_fn, CppCallback) for entry in entries.values()):
        return callback
    expressions = {}
    for brick in side.bricks:
        entry: Any = entries.get(brick.device)
        if brick.operand and entry and entry.load_fn:
            key = True, brick.place.number
            expressions[key] = recorded(entry.load_fn, entry.load_data, brick.place, computed_as(side.dtype))
    return Recording(expressions)


def _weighted(weights: Sequence[Weight], power: int, recording: Recording | None = None) -> Function | None:
    """Returns the callback that applies the weights to that power and the recording's adjoint, which commute."""

    def weigh(value: Any, at: Any, data: Any) -> Any:
        for axis, indices, factor in weights:
            index = at.index[axis]
            value = np.where((indices.start <= index) & (index < indices.stop), value * factor**power, value)
        return recording.adjoint(value, at, data) if recording else value

    return weigh if weights or recording else None
