"""Runs a fused function on stand-ins, and records the calls that it makes on its plan."""

import math
from collections.abc import Callable, Sequence
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from numbers import Number
from typing import Any

import numpy as np

from distfft.api.arguments import NUMBER_DTYPES, checked_scale, dtype_from, natural_from
from distfft.api.arrays import as_input, check_broadcasts, check_input
from distfft.api.bricks import LocalBrick, LocalSide
from distfft.api.calls import filter_callback
from distfft.callbacks.cpp import CppCallback
from distfft.callbacks.symbols import Symbol, record
from distfft.callbacks.tables import NUMBERS, is_array
from distfft.errors import CallbackError, DistFFTError
from distfft.frameworks.results import without_gradient
from distfft.fusion.active import TRACER
from distfft.fusion.arrays import HostValue, Traced, TracedArray, refuse_write
from distfft.fusion.callbacks import inlined
from distfft.fusion.captures import Captures
from distfft.fusion.graph import HALF, SHELL_SUM, TRANSFORM, Collective, Graph, Result
from distfft.fusion.recorder import Recorder
from distfft.fusion.stacking import numpy_stacks
from distfft.fusion.trees import Tree, flatten, unflatten
from distfft.geometry.box import Shape
from distfft.geometry.dtypes import complex32, computed_as, name_of, part_of

# Stands for a reduction's result while its type alone matters. No likely formula divides by zero with it.
_SAMPLE = 0.7310585786


@dataclass
class Trace:
    """A graph, and how its results are handed back."""

    graph: Graph
    tree: Tree  # how the results are nested
    returned: list[int]  # for each leaf the slot of a value, or the complement of a result's number
    arguments: int  # how many there are; they come first among the graph's values
    strangers: dict[int, Any]  # as the recorder's


def adopted(side: LocalSide, given: Any) -> Any:
    """Returns any library's array as one that kernels can read."""
    if type(given) is np.ndarray and given.dtype.isbuiltin == 1:
        return given
    return as_input("an array", side.backend.adopt(without_gradient(given)))


class Tracer:
    """One run of a function. Its plan's calls come here while it is the `TRACER`."""

    def __init__(self, space: LocalSide, spectrum: LocalSide, told: Sequence[Shape], static: bool) -> None:
        """`told` has each transform's leading shape, for a rank that has no brick to see it in."""
        self._space, self._spectrum, self._told, self._static = space, spectrum, told, static
        self._constants: dict[Any, tuple[Tree, list[TracedArray]]] = {}
        self.leadings: list[Shape | None] = []
        shapes = {brick.box.shape for side in (space, spectrum) for brick in side.bricks}
        self._recorder = Recorder(len(space.shape), shapes, partial(adopted, space))
        self._captures = Captures(self._recorder, of_objects=static)

    def rebound(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Returns the function as it will be run, with stand-ins for those of its arrays that can have one."""
        try:
            return self._captures.rebound(function)
        finally:
            self._recorder.finish()

    def trace(self, function: Callable[..., Any], tree: Tree, leaves: Sequence[Any]) -> Trace:
        """Runs the function on stand-ins for the arrays among `leaves`, and in a static trace for the numbers too."""
        # In a context of its own, so that not even Ctrl-C can leave this thread with a `TRACER`.
        return copy_context().run(self._trace, function, tree, leaves)

    def _trace(self, function: Callable[..., Any], tree: Tree, leaves: Sequence[Any]) -> Trace:
        recorder, graph = self._recorder, self._recorder.graph
        try:
            TRACER.set(self)
            graph.values += leaves
            given = [
                recorder.argument(slot)
                if is_array(leaf) or (self._static and is_number(leaf))
                else self._captures.rebound(leaf)
                for slot, leaf in enumerate(leaves)
            ]
            before = {slot: each.nodes for slot, each in enumerate(given) if type(each) is TracedArray}
            args, options = unflatten(tree, iter(given))
            self._captures.watch((args, options), "among its arguments")
            with numpy_stacks(self):
                returned_tree = flatten(self.inline(function, args, options), returned := list[Any]())
            self._captures.finish()
            slots = list(map(self._returned, returned))
            graph.results += [
                _result(given[slot], slot) for slot, nodes in before.items() if given[slot].nodes != nodes
            ]
            return Trace(graph, returned_tree, slots, len(leaves), recorder.strangers)
        except ValueError as error:
            if "read-only" in str(error):
                refuse_write()
            raise error.__cause__ if isinstance(error.__cause__, CallbackError) else error from None
        finally:
            graph.expression.is_finished = True
            recorder.finish()

    def inline(
        self, function: Callable[..., Any], args: Sequence[Any], options: dict[str, Any], out: Any = None
    ) -> Any:
        """Runs a function as a part of the one that is being traced."""
        result = self._captures.rebound(function)(*args, **options)
        if out is not None:
            raise CallbackError("a fused function cannot be given out= inside another; assign its result")
        return result

    def transform(self, source: LocalSide, x: Any, out: Any, scale: Any, load: Any, store: Any) -> Any:
        target = self._spectrum if self._own(source).name == "space" else self._space
        loads = {} if load is None else source.callbacks("load", load)
        stores = {} if store is None else target.callbacks("store", store)
        leading, fields = self._fields(source, x)
        fields = [self._applied(source, loads, each) for each in fields]
        fields = [self._applied(target, stores, self._transformed(source, target, each, scale)) for each in fields]
        return self._delivered(target, leading, fields, out)

    def filter(self, space: LocalSide, x: Any, callback: Any, out: Any) -> Any:
        spectrum, (leading, fields) = self._spectrum, self._fields(self._own(space), x)
        callbacks = dict.fromkeys((brick.device for brick in spectrum.bricks), filter_callback(callback, space))
        fields = [self._applied(spectrum, callbacks, self._transformed(space, spectrum, each, 1.0)) for each in fields]
        return self._delivered(space, leading, [self._transformed(spectrum, space, each, 1.0) for each in fields], out)

    def reduce(self, side: LocalSide, kind: str, a: Any, edges: Any = None) -> HostValue:
        """Records `sum`, `max`, `min` or `shell_sum`."""
        recorder, graph, inputs = self._recorder, self._recorder.graph, list[tuple[int, int]]()
        for number, (brick, entry) in enumerate(zip(self._own(side).bricks, side.flat("a", a), strict=True)):
            array = self._broadcast(side, brick, recorder.operand(entry))
            cells = list(array.cells.flat)
            if kind == SHELL_SUM:
                first, *rest = (cell.astype(np.promote_types(cell.dtype, np.float64)) for cell in cells)
                cells = [sum(rest, first)]
            inputs += [(number, cell.node) for cell in cells]
        is_complex = any(graph.expression.nodes[node].dtype.kind == "c" for _, node in inputs)
        if is_complex and kind in ("max", "min"):
            raise DistFFTError(f"complex values have no {kind}; take abs() or .real first")
        sample: Any = _SAMPLE * (1 + 1j if is_complex else 1)
        bounds = -1
        if kind == SHELL_SUM:
            if (bounds := recorder.slot_of(recorder.operand(edges), may_be_local=True)) in graph.needs:
                raise CallbackError("a shell sum's edges cannot depend on a reduction; pass them as an argument")
            sample = np.full(max(np.size(graph.values[bounds]) - 1, 0), sample)
        slot = graph.add_value(sample, needs=1 << len(graph.collectives))
        graph.collectives.append(Collective(kind, side.name, tuple(inputs), (), slot, bounds))
        return HostValue(recorder, slot, is_array=kind == SHELL_SUM)

    def zeros(self, side: LocalSide, dtype: Any, fields: Any) -> Any:
        dtype = side.dtype if dtype is None else dtype_from(dtype, NUMBER_DTYPES)
        leading = () if fields is None else (natural_from("fields", fields, 32),)
        return side.each(lambda brick: self._recorder.zeros(leading + brick.box.shape, dtype))

    def constants(self, side: LocalSide, make: Callable[[LocalBrick], Any]) -> Any:
        """Returns stand-ins for a side's arrays that are the same at every call, such as its wave numbers."""
        if (side, make) not in self._constants:
            tree, values = flatten(side.each(make), leaves := list[Any]()), self._recorder.graph.values
            first = len(values)
            self._constants[side, make] = tree, list(map(self._recorder.captured, leaves))
            self._recorder.graph.immutable.update(range(first, len(values)))
        tree, arrays = self._constants[side, make]
        return unflatten(tree, (array.copy() for array in arrays))

    def _own(self, side: LocalSide) -> LocalSide:
        if side is not self._space and side is not self._spectrum:
            raise CallbackError(
                f"a function that is fused on {self._space.context.name} can transform and reduce only on that plan's "
                f"own two sides, not on {side.title}; make that call outside, or fuse a function for each plan"
            )
        return side

    def _fields(self, side: LocalSide, x: Any) -> tuple[Shape, list[list[Symbol]]]:
        """Checks a transform's input. Returns its leading shape, and for each field the symbol of each brick."""
        arrays = list(map(self._recorder.operand, side.flat("x", x)))
        leading = self._told[len(self.leadings)] if len(self.leadings) < len(self._told) else ()
        for brick, array in zip(side.bricks, arrays, strict=True):
            if type(array) is not TracedArray:
                raise DistFFTError(f"x{brick.label} is a number, but must have shape {brick.box.shape}")
            leading = arrays[0].cells.shape
            check_input("x" + brick.label, array, leading + brick.box.shape, side.dtype)
        self.leadings.append(leading if arrays else None)
        dtype = computed_as(side.dtype)
        return leading, [
            [array.cells.item(field).astype(dtype) for array in arrays] for field in range(math.prod(leading))
        ]

    def _applied(self, side: LocalSide, callbacks: dict[int, Any], symbols: list[Symbol]) -> list[Symbol]:
        """Returns each brick's symbol after its device's callback."""
        results = []
        for brick, symbol in zip(side.bricks, symbols, strict=True):
            function, data = callbacks.get(brick.device, (None, None))
            if isinstance(function, CppCallback):
                raise CallbackError(
                    "a C++ callback loads and stores by itself, so it cannot be fused; write it in Python"
                )
            applies = function is not None and brick.operand
            results.append(inlined(self._recorder, function, data, brick.place, symbol) if applies else symbol)
        return results

    def _transformed(self, source: LocalSide, target: LocalSide, symbols: list[Symbol], scale: Any) -> list[Symbol]:
        graph, dtype = self._recorder.graph, computed_as(target.dtype)
        checked_scale(scale.sample if type(scale) is HostValue else scale)
        arrivals = [record(graph.expression, "arrival", dtype, (), len(graph.collectives)) for _ in target.bricks]
        inputs = tuple((number, symbol.node) for number, symbol in enumerate(symbols))
        graph.collectives.append(Collective(TRANSFORM, source.name, inputs, tuple(each.node for each in arrivals)))
        factor = scale * source.context.spec.problem.norm_factor(inverse=source.name == "spectrum")
        if type(factor) is not HostValue and factor == 1:
            return arrivals
        real = self._recorder.converted(factor, part_of(dtype)).node
        return [record(graph.expression, "scale", dtype, (each.node, real)) for each in arrivals]

    def _delivered(self, side: LocalSide, leading: Shape, fields: list[list[Symbol]], out: Any) -> Any:
        """Returns a transform's result as the caller nests it, or writes it to `out`."""

        def array(number: int, brick: LocalBrick) -> TracedArray:
            symbols = [each[number] if side.dtype == complex32 else each[number].astype(side.dtype) for each in fields]
            return self._recorder.of_symbols(symbols, leading + brick.box.shape, side.dtype)

        arrays = [array(number, brick) for number, brick in enumerate(side.bricks)]
        if out is None:
            return side.nested(arrays)
        for result, target in zip(arrays, side.flat("out", out), strict=True):
            if type(target) is TracedArray and (target.shape, target.dtype) != (result.shape, result.dtype):
                raise DistFFTError(f"out must be {name_of(result.dtype)} {result.shape}, not {target!r}")
            self._recorder.store(result, target)
        return out

    def _broadcast(self, side: LocalSide, brick: LocalBrick, given: Any) -> TracedArray:
        if type(given) is not TracedArray:
            (array := self._recorder.zeros(brick.box.shape, np.result_type(given))).assign(given)
            return array
        check_broadcasts("a" + brick.label, given.shape, side.name, brick.box.shape)
        return given

    def _returned(self, leaf: Any) -> int:
        """Records one leaf of the results, and returns its entry in `Trace.returned`."""
        recorder, graph = self._recorder, self._recorder.graph
        if not isinstance(leaf, Traced) and not is_array(leaf):
            # Any other object could hold stand-ins, which would reach the caller.
            if not (leaf is None or isinstance(leaf, Number | np.generic | str)):
                raise CallbackError(
                    f"a fused function returns arrays and numbers, in tuples, lists or dicts, not {type(leaf).__name__}"
                )
            return graph.add_value(leaf)
        if type(leaf := recorder.operand(leaf)) is HostValue:
            return leaf.slot
        graph.results.append(_result(leaf))
        return -len(graph.results)


def is_number(given: Any) -> bool:
    """Whether an argument is a number that is read at each call. A bool is not, since it steers the function."""
    return (type(given) in NUMBERS and type(given) is not bool) or isinstance(given, np.number)


def _result(array: TracedArray, argument: int = -1) -> Result:
    if not array.cells.size:
        raise CallbackError(f"a result of shape {array.shape} has no fields")
    result = Result(array.cells.shape, array.grid, array.dtype, array.nodes, argument)
    if result.in_halves:
        halves = ((cell >> shift).astype(HALF) for cell in array.cells.flat for shift in (0, 32))
        return result._replace(nodes=tuple(half.node for half in halves))
    return result
