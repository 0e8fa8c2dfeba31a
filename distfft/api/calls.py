"""The local part of a call: it checks the caller's arrays, traces the callbacks, and hands both to the executor."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import FunctionType
from typing import Any

from numpy import complex64, complex128, float32, float64, int64, ndarray

from distfft.api.arrays import Planar, check_disjoint, is_addressable
from distfft.api.bricks import LocalBrick, LocalSide
from distfft.api.stack_callbacks import Fixed, Traced, spared
from distfft.api.stacks import Stacks
from distfft.callbacks.cpp import CppCallback, PointerCallback, cpp_expression
from distfft.callbacks.device_map import by_device
from distfft.callbacks.expression import Expression, Place
from distfft.callbacks.forms import Callback, FixedFunction, Function
from distfft.callbacks.reuse import traced
from distfft.callbacks.tables import NUMBERS
from distfft.errors import CallbackError
from distfft.geometry.box import Box, Shape
from distfft.geometry.dtypes import DType, converts_safely
from distfft.planner.route import with_free_end
from distfft.planner.steps import Direction, Operand
from distfft.recent import recalled
from distfft.runtime.backend import Locate, nowhere
from distfft.runtime.executor import Executor, Prepared, Task
from distfft.runtime.lone_worker import Variant, has_variants, steps_for, variant_for
from distfft.runtime.memory import address_of
from distfft.runtime.replay import Packed, Replay

# Each device's function and data, for loading or for storing.
Entries = Mapping[int, tuple[Any, Any]]
# For each operand, its callback's expression or None.
Traces = tuple[Expression | None, ...]
# The types of `load` and `store` that are not the caller's, and do the same at every call.
OWN_CALLBACKS = frozenset({type(None), FixedFunction})
KEPT_REPLAYS = 64
# A replay compares all pairs of arrays.
MOST_REPLAYED_ARRAYS = 32
_NO_ENTRIES: Entries = {}
_NO_ENTRY = None, None
_NO_REPLAY = None, ()
_PLAIN_DATA = NUMBERS | {ndarray, float32, float64, complex64, complex128, int64}
_ONE_BRICK = [(Box((), ()), 0)]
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
        """`upper` is the padded shape, perhaps with a shorter batch. `further` operands have no array, only a map."""
        self.executor, self.source, self.target, self._backend = executor, source, target, source.backend
        self._norm_factor = executor.spec.problem.norm_factor(inverse=direction != "forward")
        role = "result" if direction == "filter" else target.name
        outputs = [brick.operand and replace(brick.operand, role=role) for brick in target.bricks]
        self._direction, self._upper = direction, upper
        self._operands = [*(brick.operand for brick in source.bricks), *outputs, *further]
        self._tasks = {Variant(): executor.task(direction, self._operands, upper)}
        self._is_single = source.is_single and target.is_single
        bricks = *source.bricks, *target.bricks
        self._lone_bricks = (
            bricks if self._is_single and all(each.operand and each.box.volume for each in bricks) else ()
        )
        is_replayed = len(source.bricks) + len(outputs) <= MOST_REPLAYED_ARRAYS
        self._locate = locator(executor) if is_replayed else nowhere
        self.stacks = Stacks(source, target, self._locate)
        # For arrays that have passed the checks, by what `locate` says of them. With each go their `_units`.
        self._replays: dict[Hashable, tuple[Replay, list[int]]] = {}

    def prepare(self, x: Any, out: Any, scale: float, load: Any, store: Any) -> Prepared:
        """Does all that can fail on this rank, and changes none of the caller's data."""
        given = (x, out) if self._is_single else self.source.flat("x", x) + self.target.flat("out", out)
        facts, addresses = self._locate(given)
        replay, units = self._replays.get(facts, _NO_REPLAY)
        loads, stores = self._entries(load, store)
        if replay:
            expressions = self._traced(units, loads, stores, scale)
            if packed := replay.pack(addresses, expressions):
                return replay.prepare(packed, given, addresses)
        arrays, splits = self._arrays(x, out, loads, is_checked=bool(replay))
        if (loads or stores) and Planar in map(type, given):
            raise CallbackError(_PLANAR_REFUSAL)
        signatures = tuple(map(self._backend.signature, arrays))
        padded = arrays + [None] * (len(self._operands) - len(arrays))
        task = self._task_for(arrays, loads, stores)
        if not replay:
            expressions = self._traced(units := _units(arrays), loads, stores, scale)
            if facts and addresses == list(map(address_of, arrays)) and self._suit_any_load(arrays):
                entry = task.replay(padded, signatures, len(arrays)), units
                recalled(self._replays, facts, lambda: entry, KEPT_REPLAYS)
        run = task.prepare(padded, signatures, expressions)
        return partial(_run_all, [run, *splits]) if splits else run

    def repeatable(self, x: Any, out: Any, scale: float, load: Any, store: Any) -> tuple[Replay, Packed] | None:
        """Returns what repeats a prepared call from one array to another, whose callbacks cannot change."""
        facts, addresses = self._locate((x, out))
        replay, units = self._replays.get(facts, _NO_REPLAY)
        if not replay or not self._is_single or self.source.has_idle_ranks:
            return None
        packed = replay.pack(addresses, self._traced(units, *self._entries(load, store), scale))
        return (replay, packed) if packed else None

    def traces(self, load: Any, store: Any, scale: float) -> Traces | None:
        """Traces plain callbacks on a lone brick, or returns None. The first and the last result stand for them."""
        if not (self._lone_bricks and _is_plain(load) and _is_plain(store)):
            return None
        source, target = self._lone_bricks
        return (
            load and _trace(load, source.place, self.source.computed_as, 1.0),
            store and _trace(store, target.place, self.target.computed_as, scale * self._norm_factor),
        )

    def fixed(self, scale: float, load: Any, store: Any, written: Sequence[Any]) -> tuple[Any, Any]:
        """Returns the callbacks in a form that no write to these arrays can change."""
        if traces := self.traces(load, store, scale):
            return spared(traces[0], written), spared(traces[-1], written)
        if type(load) in OWN_CALLBACKS and type(store) in OWN_CALLBACKS:
            return load, store
        return self._fixed(*self._entries(load, store), scale, written)

    def _fixed(self, loads: Entries, stores: Entries, scale: float, written: Sequence[Any]) -> tuple[Any, Any]:
        load, store = (
            Fixed(entries, _places_of(side), side.computed_as, factor, written) if entries else None
            for side, entries, factor in ((self.source, loads, 1.0), (self.target, stores, scale * self._norm_factor))
        )
        return load, store

    def _task_for(self, arrays: Sequence[Any], *callbacks: Entries) -> Task:
        direction, spec = self._direction, self.executor.spec
        variant = variant_for(direction, *arrays) if len(arrays) == 2 and has_variants(spec) else Variant()
        # A C++ callback may read the output, or store elsewhere.
        if any(isinstance(function, CppCallback) for entries in callbacks for function, _ in entries.values()):
            variant = variant._replace(in_output=False)
        if variant not in self._tasks:
            steps = steps_for(variant, spec, direction, self._upper)
            self._tasks[variant] = Task(self.executor, steps, self._operands, {})
        return self._tasks[variant]

    def _arrays(self, x: Any, out: Any, loads: Entries, is_checked: bool) -> tuple[list[Any], list[Callable[[], None]]]:
        """Returns the inputs and then the outputs, and what copies planar results to where they belong."""
        source, target = self.source, self.target
        splits: list[Callable[[], None]] = []
        outputs = target.arrays("out", out, splits)
        inputs = source.arrays("x", x)
        if not is_checked:
            # A C++ callback does its own loading, so its input may have any type.
            any_type = [device for device, (function, _) in loads.items() if isinstance(function, CppCallback)]
            target.check("out", outputs, writing=True)
            source.check("x", inputs, writing=False, any_type=any_type)
        if len(outputs) > 1 or splits:
            check_disjoint(
                "out, over all fields," if target.has_fields else "out", _callers_arrays(target, out, outputs)
            )
        return inputs + outputs, splits

    def _suit_any_load(self, arrays: Sequence[Any]) -> bool:
        inputs = arrays[: len(self.source.bricks)]
        return all(each.dtype == self.source.dtype or converts_safely(each.dtype, self.source.dtype) for each in inputs)

    def _entries(self, load: Any, store: Any) -> tuple[Entries, Entries]:
        return _entries_of(self.source, "load", load), _entries_of(self.target, "store", store)

    def _traced(self, units: Sequence[int], loads: Entries, stores: Entries, scale: float) -> list[Expression | None]:
        expressions: list[Expression | None] = []
        for direction, side, entries, factor in (
            ("load", self.source, loads, 1.0),
            ("store", self.target, stores, scale * self._norm_factor),
        ):
            for brick in side.bricks:
                function, data = entries.get(brick.device, _NO_ENTRY)
                if (function is None and factor == 1) or not brick.operand or (unit := units[len(expressions)]) < 0:
                    expressions.append(None)
                elif isinstance(function, CppCallback):
                    expressions.append(_cpp_expression(direction, side, brick, unit, entries, factor))
                else:
                    expressions.append(_expression(function, data, brick.place, side.computed_as, factor))
        return expressions


class Filter(Transform):
    """A forward transform, a callback and the inverse, on a route that ends wherever the last transform does."""

    def __init__(self, executor: Executor, space: LocalSide, spectrum: LocalSide) -> None:
        self._spec, self._places = executor.spec, dict[Operand, Place]()
        if spectrum.is_free:
            self._places = {
                replace(each.operand, role="filter"): each.place for each in spectrum.bricks if each.operand
            }
        else:
            for field, route in enumerate(self._spec.routes):
                for worker in self._spec.topology.workers_of(self._spec.rank):
                    for number, box in enumerate(route[-1].after.boxes_of(worker)):
                        self._places[Operand("filter", worker, field, number)] = filter_place(spectrum, field, box)
        super().__init__(executor, "filter", space, space, self._spec.problem.padded_shape, list(self._places))
        self._dtype, self._scale = self._spec.problem.spectrum_dtype, self._spec.problem.norm_factor(inverse=False)

    def traces(self, load: Any, store: Any, scale: float) -> Traces | None:
        if not (self._lone_bricks and len(self._places) == 1 and store is not None and _is_plain(store)):
            return None
        (place,) = self._places.values()
        return None, None, _trace(store, place, self._dtype, self._scale)

    def _entries(self, load: Any, store: Any) -> tuple[Entries, Entries]:
        """`store` is the filter's callback."""
        if type(store) is Fixed:
            return _NO_ENTRIES, store
        return _NO_ENTRIES, {0: (store, None) if type(store) is Expression else filter_callback(store, self.source)}

    def _fixed(self, loads: Entries, stores: Entries, scale: float, written: Sequence[Any]) -> tuple[Any, Any]:
        return None, Fixed(stores, [(0, place) for place in self._places.values()], self._dtype, self._scale, written)

    def _traced(self, units: Sequence[int], loads: Entries, stores: Entries, scale: float) -> list[Expression | None]:
        own = [_expression(*stores[0], place, self._dtype, self._scale) for place in self._places.values()]
        return super()._traced(units, loads, _NO_ENTRIES, scale) + own


def locator(executor: Executor) -> Locate:
    """Returns `Resources.locate`. An adapter for another library's plan replays nothing."""
    return executor.resources.locate if isinstance(executor, Executor) else nowhere


def filter_executor(plain: Executor, spectrum: LocalSide) -> Executor:
    """Returns what runs a plan's filter: the plan's own executor if it can. Collective."""
    spec = plain.spec
    if not spectrum.is_free:
        spec = replace(spec, routes=tuple(with_free_end(spec.problem, route, spec.topology) for route in spec.routes))
    elif isinstance(plain, Executor):
        return plain
    return spectrum.context.executor(spec)


def filter_place(spectrum: LocalSide, field: int, box: Box) -> Place:
    """The place of a box in which a filter meets the spectrum, when that is none of the caller's bricks."""
    problem, fields = spectrum.context.spec.problem, len(spectrum.layouts)
    return Place(box, field, fields, spectrum.shape, problem.negative_from(True), problem.rulers, is_callers=False)


def filter_callback(callback: Any, side: LocalSide) -> tuple[Function, Any]:
    """Returns a filter's function, and its data as a device takes it."""
    if isinstance(callback, list | tuple):
        raise CallbackError("a filter takes one callback, for all bricks")
    function, data = by_device("store", callback, _ONE_BRICK, side.context.spec.rank, side.backend.adopt)[0]
    if function is None or isinstance(function, CppCallback):
        why = "; there is no buffer for a C++ one to load or store" if function else ", not None"
        raise CallbackError(f"a filter needs a Python callback{why}")
    return function, data


def _entries_of(side: LocalSide, direction: str, given: Any) -> Entries:
    if type(given) is Expression:
        return {side.bricks[0].device: (given, None)}
    if type(given) is Fixed:
        return given
    return _NO_ENTRIES if given is None else side.callbacks(direction, given)


def _places_of(side: LocalSide) -> list[tuple[int, Place]]:
    """The device and place of each brick that has elements."""
    return [(brick.device, brick.place) for brick in side.bricks if brick.operand and brick.box.volume]


def _expression(function: Any, data: Any, place: Place, dtype: DType, scale: float) -> Expression | None:
    if type(function) is Traced:
        return function[place]
    return function if type(function) is Expression else traced(function, data, place, dtype, scale)


def _is_plain(given: Any) -> bool:
    """Whether it is None, a trace or a Python function, with no data but numbers and NumPy's arrays."""
    if type(given) is not Callback:
        return given is None or type(given) is FunctionType or type(given) is Expression
    data = given.data
    is_plain = data is None or (type(data) is dict and _PLAIN_DATA.issuperset(map(type, data.values())))
    return is_plain and type(given.function) is FunctionType


def _trace(given: Any, place: Place, dtype: DType, scale: float) -> Expression | None:
    if type(given) is Expression:
        return given
    function, data = (given, None) if type(given) is FunctionType else (given.function, given.data)
    return traced(function, data, place, dtype, scale)


def _units(arrays: Sequence[Any]) -> list[int]:
    """For each array, the bytes that a C++ callback counts as one: 0 if it cannot, and -1 if the array is empty."""
    return [array.itemsize * is_addressable(array) if array.size else -1 for array in arrays]


def _cpp_expression(
    direction: Any, side: LocalSide, brick: LocalBrick, unit: int, entries: Entries, scale: float
) -> Expression:
    function, data = entries[brick.device]
    if isinstance(function, PointerCallback):
        from distfft.api.modules import callable_on

        served = sum(function is other for other, _ in entries.values())
        if side.backend.name != "cpu" and served > 1 and not isinstance(function.address, Mapping):
            raise CallbackError("a function pointer belongs to one device; give a mapping from each device to its own")
        function = callable_on(function, side.backend.name, brick.device)
    if not unit:
        raise CallbackError(
            f"a C++ callback needs the {side.name} brick {brick.box} to be aligned, with strides of whole elements"
        )
    return cpp_expression(function, data, direction, brick.device, side.dtype, unit, scale)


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
