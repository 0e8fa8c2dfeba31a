"""Makes a transform's callback a part of the graph. The callback may read the function's own arrays and numbers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from distfft.callbacks.expression import INT64, Expression, Node, Place
from distfft.callbacks.forms import Function
from distfft.callbacks.sampling import sample_of
from distfft.callbacks.symbols import Symbol, record
from distfft.callbacks.tables import Data
from distfft.callbacks.tracing import trace
from distfft.errors import CallbackError
from distfft.fusion.arrays import HostValue, Traced, TracedArray, Unfusable
from distfft.fusion.recorder import Recorder

_ONLY_HERE = (
    "a callback can read an array that the function computes only at its own element, one field at a time; "
    "write array[at.local], or compute with the whole arrays outside the callback"
)


def inlined(
    recorder: Recorder, function: Function, data: Mapping[str, Any] | None, place: Place, value: Symbol
) -> Symbol:
    """Returns the symbol of what the callback makes of a brick's element."""
    whole = recorder.graph.expression
    given: list[int] = []  # the graph's node for each `value` of the callback
    slots: dict[int, tuple[int, Any]] = {}  # by id: the tables that are values of the graph, each after its slot

    def with_stand_ins(element: Symbol, at: Any, data: Any) -> Any:
        # The run that checks for purity computes anew with the stand-ins, and must number them as the first did.
        if not (is_sample := type(element) is not Symbol):
            given[:] = [value.node]
        numbers: dict[int, int] = {}  # their nodes, by slot

        def own(node: int) -> Any:
            if is_sample:
                return sample_of(whole.nodes[node].dtype)
            if node not in given:
                given.append(node)
            return record(element.expression, "value", whole.nodes[node].dtype, (), given.index(node))

        def read(traced: Traced, key: Any) -> Any:
            if type(traced) is HostValue:
                if traced.slot not in numbers:
                    numbers[traced.slot] = recorder.number(traced, np.result_type(traced.sample)).node
                return np.fromiter([own(numbers[traced.slot])], object).reshape(())
            assert type(traced) is TracedArray
            if traced.shape == place.box.shape and key is at.local:
                return own(traced.cells.item().node)
            try:
                slot = recorder.slot_of(traced, may_be_local=True)
            except Unfusable:
                raise CallbackError(_ONLY_HERE) from None
            if slot in recorder.graph.needs:
                raise CallbackError(_ONLY_HERE)
            found = Data({"table": recorder.graph.values[slot]}, place)["table"][key]
            if not is_sample:
                table = element.expression.tables[-1]
                slots[id(table)] = slot, table
            return found

        recorder.in_callback = read
        try:
            return function(element, at, data)
        finally:
            recorder.in_callback = None

    with_stand_ins.__name__ = with_stand_ins.__qualname__ = getattr(function, "__name__", type(function).__name__)
    expression = trace(with_stand_ins, data, place, value.dtype)
    assert expression
    return _appended(recorder, expression, place, given, slots)


def _appended(
    recorder: Recorder, expression: Expression, place: Place, given: Sequence[int], slots: Mapping[int, tuple[int, Any]]
) -> Symbol:
    """Copies a callback's nodes into the graph, and returns the symbol of the last."""
    whole = recorder.graph.expression
    moved: list[int] = []
    for node in expression.nodes:
        node = node._replace(args=tuple(moved[arg] for arg in node.args))
        if node.op == "value":
            moved.append(given[node.slot])
        elif node.op == "constant":
            moved.append(whole.constant(expression.constants[node.slot]))
        elif node.op == "index":
            corner = whole.constant(np.int64(place.box.lower[node.slot]))
            moved.append(whole.add(Node("add", INT64, (whole.add(node), corner))))
        elif node.op == "lookup":
            table = expression.tables[node.slot]
            slot = slots[id(table)][0] if id(table) in slots else recorder.stranger(table)
            moved.append(whole.add(node._replace(slot=slot)))
        else:
            moved.append(whole.add(node))
    return Symbol(whole, moved[-1])
