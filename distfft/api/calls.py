"""The local part of a call: it checks the caller's arrays, traces the callbacks, and hands both to the executor."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from distfft.api.arrays import Planar, check_disjoint, is_addressable
from distfft.api.bricks import LocalBrick, LocalSide
from distfft.callbacks.cpp import CppCallback, PointerCallback, cpp_expression
from distfft.callbacks.device_map import DeviceCallbacks, callback_map
from distfft.callbacks.expression import Expression, Place
from distfft.callbacks.forms import Function
from distfft.callbacks.tracing import trace
from distfft.errors import CallbackError
from distfft.geometry.box import Box, Shape
from distfft.geometry.dtypes import computed_as
from distfft.planner.steps import Direction, Operand
from distfft.runtime.executor import Executor, Prepared, Replay
from distfft.runtime.memory import allocator

CallbackMap = Mapping[int, DeviceCallbacks]
KEPT_SIGNATURES = 64
_NO_CALLBACKS = DeviceCallbacks()
_PLANAR_REFUSAL = "callbacks cannot be used with planar data, as in rocFFT"


class Transform:
    """One direction of a plan, from the bricks of one side to those of another."""

    def __init__(
        self,
        executor: Executor,
        direction: Direction,
        source: LocalSide,
        target: LocalSide,
        upper: Shape,
        further: Sequence[Operand] = (),
    ) -> None:
        """`further` operands have an expression but no array."""
        self.source, self.target, self._backend = source, target, source.backend
        self._norm_factor = executor.spec.problem.norm_factor(inverse=direction != "forward")
        role = "result" if direction == "filter" else target.name
        outputs = [brick.operand and replace(brick.operand, role=role) for brick in target.bricks]
        self._task = executor.task(direction, [*(brick.operand for brick in source.bricks), *outputs, *further], upper)
        self._checked: set[Hashable] = set()
        self._plain: tuple[float, list[Expression | None]] | None = None
        # A small call takes far less time than its checks, so one without callbacks is kept, by its `replay_key`.
        self.replays: dict[Hashable, Replay | None] = {}

    def prepare(
        self, x: Any, out: Any, scale: float, load: Any, store: Any, further: Sequence[Expression | None] = ()
    ) -> Prepared:
        """Does all that can fail on this rank, and changes none of the caller's data."""
        source, target = self.source, self.target
        splits: list[Callable[[], None]] = []
        outputs = target.arrays("out", out, splits)
        inputs = source.arrays("x", x)
        arrays = inputs + outputs
        signatures = tuple(map(self._backend.signature, arrays))
        callbacks = {} if load is None and store is None else self.callback_map(load, store)
        if signatures not in self._checked:
            self._check(inputs, outputs, signatures, callbacks)
        if len(outputs) > 1 or splits:
            check_disjoint(
                "out, over all fields," if target.has_fields else "out", _callers_arrays(target, out, outputs)
            )
        if (callbacks or further) and (splits or Planar in map(type, source.flat("x", x))):
            raise CallbackError(_PLANAR_REFUSAL)
        scale *= self._norm_factor
        if callbacks:
            expressions = self._traced(arrays, callbacks, scale)
        else:
            if not self._plain or self._plain[0] != scale or not scale:  # zeros are equal, whatever their signs
                self._plain = scale, self._traced(arrays, {}, scale)
            expressions = self._plain[1]
        if further:
            arrays, expressions = arrays + [None] * len(further), [*expressions, *further]
        run = self._task.prepare(arrays, signatures, expressions)
        return partial(_run_all, [run, *splits]) if splits else run

    def keep_for_replay(self, key: Hashable, prepared: Prepared, x: NDArray[Any]) -> None:
        target = self.target
        if key not in self.replays and target.is_single and self._backend.name == "cpu" and x.dtype.isbuiltin == 1:
            if len(self.replays) >= KEPT_SIGNATURES:
                self.replays.clear()
            (brick,) = target.bricks
            self.replays[key] = self._task.replay(prepared, allocator(brick.box.shape, target.dtype, brick.order))

    def callback_map(self, load: Any, store: Any) -> dict[int, DeviceCallbacks]:
        rank = self.source.context.spec.rank
        return callback_map(load, store, self.source.placed, self.target.placed, rank, self._backend.adopt)

    def _check(self, inputs: list[Any], outputs: list[Any], signatures: Hashable, callbacks: CallbackMap) -> None:
        # A C++ callback does its own loading, so its input may have any type.
        any_type = [device for device, entry in callbacks.items() if isinstance(entry.load_fn, CppCallback)]
        self.target.check("out", outputs, writing=True)
        self.source.check("x", inputs, writing=False, any_type=any_type)
        if not any_type or all(array.dtype == self.source.dtype for array in inputs):
            if len(self._checked) >= KEPT_SIGNATURES:
                self._checked.clear()
            self._checked.add(signatures)

    def _traced(self, arrays: Sequence[Any], callbacks: CallbackMap, scale: float) -> list[Expression | None]:
        expressions: list[Expression | None] = []
        for brick in self.source.bricks:
            entry, array = callbacks.get(brick.device, _NO_CALLBACKS), arrays[len(expressions)]
            arguments = self.source, brick, array, entry.load_fn, entry.load_data, 1.0, callbacks
            expressions.append(None if entry.load_fn is None else _expression("load", *arguments))
        for brick in self.target.bricks:
            entry, array = callbacks.get(brick.device, _NO_CALLBACKS), arrays[len(expressions)]
            arguments = self.target, brick, array, entry.store_fn, entry.store_data, scale, callbacks
            expressions.append(None if entry.store_fn is None and scale == 1 else _expression("store", *arguments))
        return expressions


class Filter:
    """A forward transform, a callback and the inverse, on a route that ends wherever the last transform does."""

    def __init__(self, executor: Executor, space: LocalSide, spectrum: LocalSide) -> None:
        self._spec, self._places = executor.spec, dict[Operand, Place]()
        if all(layout.free for layout in spectrum.layouts):
            self._places = {
                replace(each.operand, role="filter"): each.place for each in spectrum.bricks if each.operand
            }
        else:
            problem, fields = self._spec.problem, len(self._spec.routes)
            whole = spectrum.shape, problem.negative_from(spectral=True), problem.rulers
            for field, route in enumerate(self._spec.routes):
                for worker in self._spec.topology.workers_of(self._spec.rank):
                    for number, box in enumerate(route[-1].after.boxes_of(worker)):
                        place = Place(box, field, fields, *whole, is_callers=False)
                        self._places[Operand("filter", worker, field, number)] = place
        self._transform = Transform(
            executor, "filter", space, space, self._spec.problem.padded_shape, list(self._places)
        )

    def prepare(self, x: Any, callback: Any, out: Any) -> Prepared:
        problem = self._spec.problem
        (function, data) = filter_callback(callback, self._transform.source)
        dtype, scale = problem.spectrum_dtype, problem.norm_factor(inverse=False)
        traced = [trace(function, data, place, dtype, scale=scale) for place in self._places.values()]
        return self._transform.prepare(x, out, 1.0, None, None, traced)


def replay_key(x: Any, out: Any, scale: float | None, load: Any, store: Any) -> Hashable:
    """All that a call's checks and its program depend on, or None if it cannot be replayed."""
    if type(x) is not np.ndarray or not scale or load is not None or store is not None:
        return None
    if out is None:
        return scale, x.shape, x.strides, x.dtype
    if type(out) is not np.ndarray or not out.flags.writeable or np.may_share_memory(x, out):
        return None
    return scale, x.shape, x.strides, x.dtype, out.shape, out.strides, out.dtype


def filter_callback(callback: Any, side: LocalSide) -> tuple[Function, Any]:
    """Returns a filter's function, and its data as a device takes it."""
    if isinstance(callback, list | tuple):
        raise CallbackError("a filter takes one callback, for all bricks")
    entry = callback_map(None, callback, [], [(Box((), ()), 0)], side.context.spec.rank, side.backend.adopt).get(0)
    if entry is None or entry.store_fn is None or isinstance(entry.store_fn, CppCallback):
        raise CallbackError("a filter needs a Python callback; there is no buffer for a C++ one to load or store")
    return entry.store_fn, entry.store_data


def _expression(
    direction: Literal["load", "store"],
    side: LocalSide,
    brick: LocalBrick,
    array: Any,
    function: Function | CppCallback | None,
    data: Any,
    scale: float,
    callbacks: CallbackMap,
) -> Expression | None:
    if not brick.operand or not array.size:
        return None
    if not isinstance(function, CppCallback):
        dtype = computed_as(side.dtype)
        return trace(function, data, brick.place, dtype, scale=scale)
    if isinstance(function, PointerCallback):
        from distfft.api.modules import callable_on

        served = sum(function in (entry.load_fn, entry.store_fn) for entry in callbacks.values())
        if side.backend.name != "cpu" and served > 1 and not isinstance(function.address, Mapping):
            raise CallbackError("a function pointer belongs to one device; give a mapping from each device to its own")
        function = callable_on(function, side.backend.name, brick.device)
    if not is_addressable(array):
        raise CallbackError(
            f"a C++ callback needs the {side.name} brick {brick.box} to be aligned, with strides of whole elements"
        )
    return cpp_expression(function, data, direction, brick.device, side.dtype, array.itemsize, scale)


def _callers_arrays(side: LocalSide, given: Any, arrays: Sequence[Any]) -> list[Any]:
    """The arrays, but both planes in place of an interleaved copy."""
    return [
        each
        for entry, array in zip(side.flat("out", given), arrays, strict=True)
        for each in (map(side.backend.adopt, (entry.real, entry.imag)) if isinstance(entry, Planar) else [array])
    ]


def _run_all(actions: Sequence[Callable[[], None]]) -> None:
    for action in actions:
        action()
