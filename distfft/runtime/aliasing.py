"""Private copies of what a call would overwrite before it has read it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from distfft.callbacks.cpp import aim
from distfft.callbacks.expression import Expression
from distfft.gpu.arrays import DeviceArray, layout_of
from distfft.gpu.spans import address_of, span_of, twin
from distfft.planner.steps import CallerBrick, Pass, Step
from distfft.runtime.backend import Binding
from distfft.runtime.executor import Bindings


def outputs_of(bindings: Bindings, inverse: bool) -> list[Any]:
    return [binding.array for brick, binding in bindings.items() if brick.is_output(inverse)]


def protect_tables(bindings: Bindings, outputs: Sequence[Any]) -> None:
    """A table must read as it was at the call, even if the result is about to overwrite it."""
    for binding in bindings.values():
        if binding.expression and binding.expression.tables:
            tables = binding.expression.tables
            tables[:] = [
                _copy(table) if not layout_of(table).flags.aligned or _may_overlap(table, outputs) else table
                for table in tables
            ]


def protect_inputs(steps: Sequence[Step], bindings: Bindings) -> None:
    """An input is at risk from the stores of its own stage, unless it is transformed in place by one pass of ours."""
    passes = [step for step in steps if isinstance(step, Pass)]
    stores = [(step, bindings[step.target.memory]) for step in passes if isinstance(step.target.memory, CallerBrick)]
    for step in passes:
        if isinstance(step.source.memory, CallerBrick):
            source = bindings[step.source.memory]
            risks = [
                target.array
                for other, target in stores
                if other.stage == step.stage and not (other is step and _in_place(source, target))
            ]
            if _may_overlap(source.array, risks):
                # A C++ callback may know the strides.
                copy = twin(source.array, _copy(span_of(source.array))) if is_cpp(source) else _copy(source.array)
                bindings[step.source.memory] = Binding(copy, source.expression)


def bound(step: Pass, bindings: Bindings) -> tuple[Binding | None, Binding | None, Expression | None]:
    """Both ends and the pointwise step, with any C++ callback aimed at the array that it is finally to see."""
    ends = [
        bindings[port.memory] if isinstance(port.memory, CallerBrick) else None for port in (step.source, step.target)
    ]
    for end, port in zip(ends, (step.source, step.target), strict=True):
        if end and end.expression and is_cpp(end):
            aim(end.expression, address_of(end.array), port.origin, end.array.strides, end.array.itemsize)
    return ends[0], ends[1], bindings[step.pointwise].expression if step.pointwise else None


def is_cpp(binding: Binding) -> bool:
    return bool(binding.expression and binding.expression.cpp)


def _in_place(source: Binding, target: Binding) -> bool:
    one, other = ((address_of(each.array), each.array.strides, each.array.dtype) for each in (source, target))
    return one == other and not is_cpp(source) and not is_cpp(target)


def _copy(array: Any) -> Any:
    return array.compacted() if isinstance(array, DeviceArray) else array.copy("K")


def _may_overlap(array: Any, others: Sequence[Any]) -> bool:
    return any(np.may_share_memory(layout_of(array), layout_of(other)) for other in others)
