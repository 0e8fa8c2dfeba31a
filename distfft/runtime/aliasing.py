"""Makes private copies of what a call would overwrite before it has read it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from distfft.planner.steps import Operand, Pass
from distfft.runtime.backend import Call
from distfft.runtime.memory import address_of, layout_of, span_of, twin


class Hazard(NamedTuple):
    """An input, and the outputs that are written in the stage that reads it. Operands go by their numbers."""

    source: int
    targets: Sequence[int]
    own_target: int | None  # of the pass that reads it, which may work in place


def hazards(passes: Sequence[Pass], numbers: Mapping[Operand, int]) -> list[Hazard]:
    def operands(ports: Sequence[Any]) -> list[int]:
        return [numbers[port.memory] for port in ports if isinstance(port.memory, Operand)]

    written: dict[int, list[int]] = defaultdict(list)
    for step in passes:
        written[step.stage] += operands(step.outputs)
    return [
        Hazard(source, written[step.stage], next(iter(operands(step.outputs)), None))
        for step in passes
        for source in operands(step.inputs)
        if written[step.stage]
    ]


def protect_inputs(call: Call, hazards: Sequence[Hazard]) -> tuple[int, ...]:
    """Copies the inputs that are at risk, and returns the numbers of those that are transformed in place."""
    in_place: tuple[int, ...] = ()
    for source, targets, own_target in hazards:
        array = call.arrays[source]
        for target in targets:
            if not np.may_share_memory(layout_of(array), layout_of(call.arrays[target])):
                continue
            if target == own_target and _coincide(call, source, target):
                in_place += (source,)
                continue
            # A C++ callback may know the strides.
            call.replace(source, twin(array, _copy(span_of(array))) if _is_cpp(call, source) else _copy(array))
            in_place = tuple(number for number in in_place if number != source)
            break
    return in_place


def protect_tables(call: Call) -> None:
    """A table must read as it was at the call, even if the result is about to overwrite it."""
    for number, expression in enumerate(call.expressions):
        for table in expression.tables if expression else ():
            if expression and _is_written(table, call):
                tables = [_copy(each) if _is_written(each, call) else each for each in expression.tables]
                call.expressions[number] = replace(expression, tables=tables)
                break


def _is_written(array: Any, call: Call) -> bool:
    layout = layout_of(array)
    return any(np.may_share_memory(layout, layout_of(call.arrays[number])) for number in call.outputs)


def _coincide(call: Call, source: int, target: int) -> bool:
    one, other = call.arrays[source], call.arrays[target]
    alike = one is other or (address_of(one), one.strides, one.dtype) == (address_of(other), other.strides, other.dtype)
    return alike and not _is_cpp(call, source) and not _is_cpp(call, target)


def _is_cpp(call: Call, number: int) -> bool:
    return bool((expression := call.expressions[number]) and expression.cpp)


def _copy(array: Any) -> Any:
    return array.copy("K") if isinstance(array, np.ndarray) else array.compacted()
