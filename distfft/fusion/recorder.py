"""Records what a function does to its stand-ins, as a graph.

Elementwise work on arrays becomes nodes. Any other work is done by the host if it can know the operands, as it can for
numbers and captured arrays, and is recorded so that it can be done again at the next call.
"""

import inspect
import itertools
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any

import numpy as np

from distfft.array_libraries import in_device_memory
from distfft.callbacks import symbols
from distfft.callbacks.expression import reach
from distfft.callbacks.symbols import UFUNCS, Symbol, compiled_dtype, lift, record
from distfft.callbacks.tables import NUMBERS, is_array
from distfft.errors import CallbackError
from distfft.fusion.arrays import Cells, HostValue, Traced, TracedArray, Unfusable, refuse_write, sliced
from distfft.fusion.functions import FUNCTIONS, QUESTIONS, stack
from distfft.fusion.graph import Graph, kind_of
from distfft.fusion.host import check_shape, computed, evaluated, plane
from distfft.fusion.trees import flatten, positional, unflatten
from distfft.fusion.views import Views
from distfft.geometry.box import Shape
from distfft.geometry.dtypes import DType, complex32, computed_as, part_of
from distfft.runtime.memory import layout_of

_NOT_ELEMENTWISE = (
    "is not elementwise; write it with arithmetic, NumPy's ufuncs, np.where and the reductions of a side, such as "
    "fft.space.sum(a), or apply it to the result, outside the function"
)
_NO_VALUES = (
    "an array has no values while the function is traced, so it cannot be put in a NumPy array or given to another "
    "library; write np.stack([a, b]), or begin with np.zeros_like(a) or side.zeros(fields=3)"
)
_NOT_YET = (
    "a reduction's result is not known while the function is traced, so it cannot decide an if or become a Python "
    "number; write np.where(condition, a, b), np.maximum for max, or np.sqrt for math.sqrt"
)
_STALE_VIEW = "an array is changed in place while a slice or another view of it is in use; take a .copy() of the view"
# A device array does these itself. For any other function it is downloaded.
_VIEWS_ON_DEVICE = (sliced, np.transpose, np.moveaxis, np.flip)
_broadcast_shapes = lru_cache(maxsize=1024)(np.broadcast_shapes)


class Recorder:
    """One trace. `adopt` turns a caller's array into one that kernels can read."""

    def __init__(self, axes: int, brick_shapes: Collection[Shape], adopt: Callable[[Any], Any]) -> None:
        self.axes, self._brick_shapes, self._adopt = axes, brick_shapes, adopt
        self._graph: Graph | None = Graph()
        self._local: set[int] = set()  # the nodes of arguments that are this rank's part of an array
        self._captured: dict[int, tuple[Any, TracedArray]] = {}
        self._wholes: dict[tuple[Any, ...], int] = {}  # the slots of arrays, by their shape and their cells' nodes
        self._locked: list[np.ndarray[Any, Any]] = []
        self.views = Views()
        # By slot: the arrays that had no stand-in, which the function may therefore have computed with NumPy, unseen.
        self.strangers: dict[int, Any] = {}
        # While a callback is traced, this finds its symbol for an element of an array, or for a number.
        self.in_callback: Callable[[Traced, Any], Any] | None = None

    @property
    def graph(self) -> Graph:
        if self._graph is None:
            raise CallbackError(
                "a fused function left one of its values in an outer variable, but they have no contents while it is "
                "traced; return the value instead"
            )
        return self._graph

    def check_live(self) -> None:
        """Refuses a stand-in that has left its own trace."""
        if self.graph:
            raise CallbackError("a value of a fused function cannot be used by another thread, or in another's trace")

    def finish(self) -> None:
        """Ends the trace. Stand-ins that outlive it keep none of the caller's arrays."""
        for array in sorted(self._locked, key=lambda array: array.base is not None):
            array.flags.writeable = True
        self._graph, self._captured, self._locked, self.strangers, self.views = None, {}, [], {}, Views()

    # Values that enter

    def argument(self, slot: int) -> Any:
        """Returns the stand-in for an array or a number among the arguments."""
        if not getattr(self.graph.values[slot], "ndim", 0):
            return self._stand_in(slot, writable=False)
        array = self._array(slot)
        self._lock(self.graph.values[slot])
        if array.grid in self._brick_shapes:
            self._local.update(array.nodes)
        return array

    def captured(self, given: Any, *, is_stranger: bool = False) -> Any:
        """Returns the stand-in for an array that is not an argument."""
        if id(given) not in self._captured:
            slot = self.stranger(given) if is_stranger else self._readable(self.graph.add_value(given))
            self._captured[id(given)] = given, self._stand_in(slot, writable=False)
            self._lock(given)
        return self._captured[id(given)][1]

    def stranger(self, given: Any) -> int:
        """Returns the slot of a plain array that the function has combined with a stand-in."""
        self.strangers[slot := self.graph.add_value(given)] = given
        self._lock(given, with_bases=True)
        return self._readable(slot)

    def operand(self, given: Any) -> Any:
        """Returns a stand-in or a plain number."""
        if type(given) in NUMBERS or isinstance(given, np.generic):
            return given
        if isinstance(given, Traced):
            if given.recorder is not self:
                given.recorder.check_live()
            return given
        if isinstance(given, list | tuple):
            return self.stacked(given)
        if is_array(given):
            return self.captured(given, is_stranger=True)
        raise CallbackError(f"an array or a number is needed, not {type(given).__name__}")

    def stacked(self, entries: Sequence[Any]) -> Any:
        """Does `np.array(entries)`."""
        try:
            return stack([self.operand(entry) for entry in entries])
        except Unfusable as refusal:
            return self.instead(str(refusal), np.asarray, entries)

    def zeros(self, shape: Shape, dtype: Any) -> TracedArray:
        zero = self.converted(0, compiled_dtype(computed_as(np.dtype(dtype))))
        return self.of_symbols([zero] * int(np.prod(shape[: -self.axes])), shape, np.dtype(dtype))

    def of_symbols(self, fields: Sequence[Symbol], shape: Shape, dtype: DType | None = None) -> TracedArray:
        if not fields:
            raise CallbackError(f"an array of shape {shape} has no fields")
        cells: Cells = np.fromiter(fields, object, len(fields)).reshape(shape[: -self.axes])
        return TracedArray(self, cells, shape[-self.axes :], dtype)

    def _readable(self, slot: int) -> int:
        """Returns the slot of the array as kernels read it. Adopting may copy or wait, so each call does it anew."""
        array = self.graph.values[slot]
        if self._adopt(array) is not array:
            return computed(self.graph, self._adopt, (slot,))
        self.graph.captured[slot] = kind_of(array)
        return slot

    def _lock(self, given: Any, *, with_bases: bool = False) -> None:
        """Makes an array read-only until the trace ends, since passes would see only its last contents."""
        while isinstance(given, np.ndarray):
            base = given.base  # from which it must be able to become writable again
            is_open = isinstance(base, np.ndarray) and (base.flags.writeable or id(base) in map(id, self._locked))
            if given.flags.writeable and (given.flags.owndata or is_open):
                given.flags.writeable = False
                self._locked.append(given)
            given = base if with_bases else None

    def _stand_in(self, slot: int, *, writable: bool = True) -> Any:
        value = self.graph.values[slot]
        if slot not in self.graph.needs and (isinstance(value, np.ndarray) or in_device_memory(value)):
            if not value.ndim:
                number = computed(self.graph, lambda array: np.asarray(array)[()], (slot,))
                return HostValue(self, number, is_array=True, is_writable=writable)
            if computed_as(value.dtype).kind in "biufc":
                array = self._array(slot)
                array.cells.flags.writeable = writable
                return array
        if isinstance(value, list | tuple):
            parts = (computed(self.graph, itemgetter(number), (slot,)) for number in range(len(value)))
            return getattr(value, "_make", tuple)(self._stand_in(part, writable=writable) for part in parts)
        return HostValue(self, slot, is_array=isinstance(value, np.ndarray))

    def _array(self, slot: int) -> TracedArray:
        """Returns the stand-in for an array, with a view of each field as a value of its own."""
        shape, dtype = self.graph.values[slot].shape, self.graph.values[slot].dtype
        indices = itertools.product(*map(range, shape[: -self.axes]))
        slots = [
            computed(self.graph, itemgetter(index), (slot,), checked=False) if index else slot for index in indices
        ]
        array = self.of_symbols(list(map(self._element, slots)), shape, dtype)
        self._wholes[array.shape, array.nodes] = slot
        return array

    def _element(self, slot: int) -> Any:
        graph = self.graph
        array = graph.values[slot]
        if array.dtype == complex32:
            real, imag = (self._element(computed(graph, partial(plane, part), (slot,))) for part in range(2))
            return real + np.complex64(1j) * imag
        graph.arrays[slot] = array.shape, array.device if in_device_memory(array) else None
        return record(graph.expression, "array", compiled_dtype(array.dtype), (), slot)

    # Elementwise work

    def call(self, function: Callable[..., Any], args: Sequence[Any], options: dict[str, Any]) -> Any:
        """Does a ufunc or another of NumPy's functions."""
        if (out := options.pop("out", None)) is not None:
            (out,) = out if type(out) is tuple else (out,)
            chosen = options.pop("where", True)
            result = self.call(function, args, options)
            self.store(result if chosen is True else np.where(chosen, result, out), out)
            return out
        try:
            if type(function) is np.ufunc and function.__name__ in UFUNCS and not options:
                if function is np.power:
                    args = args[0], self._exponent(*map(self.operand, args))
                return self.mapped(partial(symbols.apply, self.graph.expression, function), *args, ufunc=function)
            if function in QUESTIONS:
                for each in args if function in (np.shape, np.size) else ():
                    if type(each) is HostValue:
                        self.shape_of(each)
                return function(*map(_model, args), **options)
            if function in FUNCTIONS and not (args and type(args[0]) is HostValue and function is not np.where):
                try:
                    return FUNCTIONS[function](*args, **options)
                except TypeError:
                    if _accepts(FUNCTIONS[function], args, options):
                        raise
            refusal = f"{function.__name__}{' with these options' * bool(options)} {_NOT_ELEMENTWISE}"
        except Unfusable as error:
            refusal = str(error)
        return self.instead(refusal, function, *args, **options)

    def store(self, result: Any, out: Any) -> None:
        if type(out) is not TracedArray:
            refuse_write()
        if not np.can_cast(given := np.result_type(result), computed_as(out.dtype), "same_kind"):
            raise CallbackError(f"a result of dtype {given} cannot be written to an array of {out.dtype}")
        out.assign(result)

    def mapped(self, function: Callable[..., Any], *given: Any, ufunc: np.ufunc | None = None) -> TracedArray:
        """Applies a function of symbols, which may stand for a ufunc, to each field of the broadcast operands."""
        operands = [
            each if type(each) is TracedArray and each.recorder is self else self.operand(each) for each in given
        ]
        arrays = [each for each in operands if type(each) is TracedArray]
        if not arrays:
            raise Unfusable("only numbers are given")
        grid, leading = arrays[0].grid, arrays[0].cells.shape
        for array in arrays[1:]:
            if array.grid != grid or array.cells.shape != leading:
                shape = _broadcast_shapes(leading + grid, array.shape)
                grid, leading = shape[-self.axes :], shape[: -self.axes]
        if HostValue in map(type, operands):
            operands = [
                self._weakly(operands, place, ufunc) if type(each) is HostValue else each
                for place, each in enumerate(operands)
            ]
        cells: Cells = np.empty(leading, object)
        if not leading:
            cells[()] = function(*[each.cells.item() if type(each) is TracedArray else each for each in operands])
        else:
            columns = [
                _spread(each.cells, leading).flat if type(each) is TracedArray else [each] * cells.size
                for each in operands
            ]
            cells[...] = np.fromiter(map(function, *columns), object, cells.size).reshape(leading)
        return TracedArray(self, cells, grid)

    def converted(self, element: Any, dtype: DType) -> Symbol:
        """Returns the symbol of a number or another symbol in that type."""
        if type(element) is Symbol:
            return element.astype(dtype)
        if type(element) is HostValue:
            return self.number(element, np.result_type(element.sample)).astype(dtype)
        return Symbol(self.graph.expression, lift(self.graph.expression, element, dtype))

    def number(self, value: HostValue, dtype: DType) -> Symbol:
        if np.ndim(value.sample):
            raise Unfusable("an array that a reduction gives cannot be combined with one on the grid; index it first")
        return record(self.graph.expression, "number", compiled_dtype(dtype), (), value.slot)

    def _weakly(self, operands: Sequence[Any], place: int, ufunc: np.ufunc | None) -> Symbol:
        """Gives a Python number the precision of the other operands, as NumPy does."""
        if type((value := operands[place]).sample) not in (int, float, complex):
            return self.number(value, np.result_type(value.sample))
        models = [each.cells.item(0).dtype.type() if type(each) is TracedArray else _model(each) for each in operands]
        dtype = symbols.operand_types(ufunc, *models)[place] if ufunc else np.result_type(*models)
        return self.number(value, part_of(dtype) if dtype.kind == "c" and type(value.sample) is not complex else dtype)

    def _exponent(self, base: Any, exponent: Any) -> Any:
        """Returns the exponent. An integer that the host knows is revealed, so that it can become products."""
        if type(exponent) is HostValue and type(exponent.sample) is int and exponent.slot not in self.graph.needs:
            exponent = self.revealed(exponent)
        # NumPy raises for a negative power of an integer, and compiled code cannot.
        if np.result_type(_model(base), _model(exponent)).kind == "i" and np.result_type(_model(exponent)).kind == "i":
            refusal = "an integer's exponent cannot be computed in a pass, as it might be negative; write 2.0 ** n"
            self.instead(refusal, np.power, 1, exponent)
        return exponent

    # Work on the host

    def on_host(self, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Returns the stand-in for a function's result, which the host computes at each call."""
        leaves: list[Any] = []
        tree = flatten((args, options), leaves)
        slots = tuple(map(self.slot_of if function in _VIEWS_ON_DEVICE else self._host_slot_of, leaves))

        def nested(*values: Any) -> Any:
            args, options = unflatten(tree, iter(values))
            return function(*args, **options)

        slot = computed(self.graph, function if tree == positional(len(leaves)) else nested, slots)
        values = self.graph.values
        viewed = [leaf for leaf, own in zip(leaves, slots, strict=True) if _is_view(values[slot], values[own])]
        # A write to a view would have to reach the array under it.
        result = self._stand_in(slot, writable=not viewed)
        if arrays := [each for each in viewed if type(each) is TracedArray]:
            self.views.follow(result, arrays, partial(self.instead, _STALE_VIEW, function, *args, **options))
        return result

    def instead(self, refusal: str, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Leaves to the host what no pass can do, or refuses it if only passes know the operands."""
        try:
            return self.on_host(function, *args, **options)
        except Unfusable:
            raise CallbackError(refusal) from None

    def slot_of(self, given: Any, *, may_be_local: bool = False) -> int:
        """Returns where the host has a value. An array's nodes are evaluated there by NumPy.

        An argument that is this rank's part of an array is refused, unless `may_be_local` and it is unchanged.
        """
        if not isinstance(given, Traced) and not is_array(given):
            return self.graph.add_value(given)
        given, graph = self.operand(given), self.graph
        if type(given) is HostValue:
            return given.slot
        roots = given.nodes
        slot = self._wholes.get((given.shape, roots))
        if slot is not None and (may_be_local or roots[0] not in self._local):
            return slot
        needed = reach(graph.expression.nodes, roots)
        nodes = [graph.expression.nodes[number] for number in needed]
        if not self._local.isdisjoint(needed) or any(node.op == "arrival" for node in nodes):
            raise Unfusable(_NO_VALUES)
        inputs = {
            number: node.slot for number, node in zip(needed, nodes, strict=True) if node.op in ("array", "number")
        }
        function = partial(evaluated, graph.expression, needed, tuple(inputs), roots, given.cells.shape, given.grid)
        return computed(self.graph, function, tuple(inputs.values()))

    def _host_slot_of(self, given: Any) -> int:
        """Returns where a value lies on the host. It is read-only, since a change would not reach its stand-in."""
        if in_device_memory(self.graph.values[slot := self.slot_of(given)]):
            slot = computed(self.graph, np.asarray, (slot,))
        self._lock(self.graph.values[slot])
        return slot

    def shape_of(self, value: HostValue) -> Shape:
        """Returns its sample's. One that follows from a reduction, as a mask's count does, is checked at each call."""
        graph, shape = self.graph, np.shape(value.sample)
        if shape and any(each.slot == value.slot for each in graph.late):
            computed(graph, partial(check_shape, shape), (value.slot,))
            graph.risky |= graph.needs[value.slot]
        return shape

    def revealed(self, given: Traced, refusal: str = _NO_VALUES) -> Any:
        """Returns the actual value, on which the rest of the trace may then depend."""
        if self.in_callback and type(given) is HostValue and not np.ndim(given.sample) and refusal is _NO_VALUES:
            return self.in_callback(given, None)
        try:
            slot, graph = self.slot_of(given), self.graph
        except Unfusable:
            raise CallbackError(refusal) from None
        if slot in graph.needs:
            raise CallbackError(_NOT_YET)
        if not np.ndim(value := graph.values[slot]):
            graph.fixed.append((slot, value))
            return value
        graph.single_use = "it hands an array to code that cannot be traced"
        value = np.asarray(value).view()
        value.flags.writeable = False
        return value

    def element(self, array: TracedArray, key: Any) -> Any:
        """Does `array[key]` for a callback's position."""
        if not self.in_callback:
            raise symbols.left_behind()
        return self.in_callback(array, key)


def _is_view(value: Any, of: Any) -> bool:
    """Whether the value, or one of its entries, is an array that lies in the other's memory."""
    if isinstance(value, list | tuple):
        return any(_is_view(each, of) for each in value)
    are_arrays = all(isinstance(each, np.ndarray) or in_device_memory(each) for each in (value, of))
    return are_arrays and np.may_share_memory(layout_of(value), layout_of(of))


def _spread(cells: Cells, leading: Shape) -> Cells:
    return cells if cells.shape == leading else np.broadcast_to(cells, leading)


def _accepts(function: Callable[..., Any], args: Sequence[Any], options: dict[str, Any]) -> bool:
    try:
        inspect.signature(function).bind(*args, **options)
    except TypeError:
        return False
    return True


def _model(given: Any) -> Any:
    """Returns something of the same shape and type that is not a stand-in."""
    if type(given) is TracedArray:
        return np.ndarray(given.shape, computed_as(given.dtype), bytes(16), 0, (0,) * given.ndim)
    return given.sample if type(given) is HostValue else given
