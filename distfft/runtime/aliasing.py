"""Makes private copies of what a call would overwrite before it has read it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from distfft.callbacks.expression import CppCode
from distfft.planner.steps import Operand, Pass
from distfft.runtime.backend import Call
from distfft.runtime.memory import address_of, layout_of, span_of, surroundings_of, twin

# An input and an output that coincide, so that a pass stores each line where it loaded it.
Pairs = tuple[tuple[int, int], ...]


class Hazard(NamedTuple):
    """An input, and the outputs that are written before it has been read in full. Operands go by their numbers."""

    source: int
    targets: Sequence[int]
    own_targets: Sequence[int]  # of the pass that reads it, which may work in place


class TableHazard(NamedTuple):
    """The same for one of an expression's tables."""

    expression: int
    table: int
    targets: Sequence[int]


def hazards(passes: Sequence[Pass], numbers: Mapping[Operand, int]) -> list[Hazard]:
    def operands(ports: Sequence[Any]) -> list[int]:
        return [numbers[port.memory] for port in ports if isinstance(port.memory, Operand)]

    written: dict[int, list[int]] = defaultdict(list)
    for step in passes:
        written[step.stage] += operands(step.outputs)
    return [
        Hazard(source, written[step.stage], operands(step.outputs))
        for step in passes
        for source in operands(step.inputs)
        if written[step.stage]
    ]


def protect_inputs(call: Call, hazards: Sequence[Hazard]) -> Pairs:
    """Copies the inputs that are at risk, and returns those that are transformed in place."""
    in_place: Pairs = ()
    for source, targets, own_targets in hazards:
        array = call.arrays[source]
        for target in targets:
            if not np.may_share_memory(layout_of(array), layout_of(call.arrays[target])):
                continue
            if target in own_targets and _coincide(call, source, target):
                in_place += ((source, target),)
                continue
            cpp = _cpp_of(call, source)
            call.replace(source, copy_for_cpp(array, cpp.elementwise) if cpp else _copy(array))
            in_place = tuple(pair for pair in in_place if pair[0] != source)
            break
    return in_place


def copy_for_cpp(array: Any, elementwise: bool = False) -> Any:
    """A C++ callback may know the strides and read neighbours, such as ghost cells."""
    span = span_of(array) if elementwise else surroundings_of(array)
    return twin(array, span, _copy(span))


def protect_tables(call: Call) -> None:
    """A table must read as it was at the call, even if the result is about to overwrite it."""
    for number, expression in enumerate(call.expressions):
        if expression and expression.tables:
            protect_listed_tables(call, [(number, table, call.outputs) for table in range(len(expression.tables))])


def protect_listed_tables(call: Call, hazards: Sequence[tuple[int, int, Sequence[int]]]) -> None:
    """Copies the tables of these `TableHazard`s that are at risk, each once."""
    copies: dict[int, tuple[Any, Any]] = {}
    for number, place, targets in hazards:
        expression: Any = call.expressions[number]
        layout = layout_of(table := expression.tables[place])
        for target in targets:
            if np.may_share_memory(layout, layout_of(call.arrays[target])):
                copies[id(table)] = copies.get(id(table)) or (table, _copy(table))
                tables = [*expression.tables[:place], copies[id(table)][1], *expression.tables[place + 1 :]]
                call.expressions[number], call.has_copies = replace(expression, tables=tables), True
                break


def _coincide(call: Call, source: int, target: int) -> bool:
    one, other = call.arrays[source], call.arrays[target]
    alike = one is other or (address_of(one), one.strides, one.dtype) == (address_of(other), other.strides, other.dtype)
    return alike and not _cpp_of(call, source) and not _cpp_of(call, target)


def _cpp_of(call: Call, number: int) -> CppCode | None:
    return expression.cpp if (expression := call.expressions[number]) else None


def _copy(array: Any) -> Any:
    return array.copy("K") if isinstance(array, np.ndarray) else array.compacted()
