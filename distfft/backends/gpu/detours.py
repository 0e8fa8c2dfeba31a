"""A filter's pass that no one kernel can do: it goes through an array of its own, in two or three passes."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from distfft.backends import Binding
from distfft.backends.gpu.arrays import DeviceArray
from distfft.backends.gpu.units import Abilities, filters_in_one_kernel
from distfft.callbacks.expression import Expression
from distfft.geometry.box import Box, Shape, with_length
from distfft.geometry.elements import DType
from distfft.geometry.strides import Order
from distfft.planning.steps import CallerBrick, Pass, Port


class Detour(NamedTuple):
    array: DeviceArray
    there: Pass
    turn: Pass | None  # the last operation, the filter and the first inverse one
    back: Pass

    def bound(
        self, source: Binding | None, target: Binding | None, callback: Expression | None
    ) -> Iterator[tuple[Pass, Binding | None, Binding | None, Expression | None]]:
        plain = Binding(self.array, None)
        yield self.there, source, plain if self.turn else Binding(self.array, callback), None
        if self.turn:
            yield self.turn, plain, plain, callback
        yield self.back, plain, target, None


def detour(step: Pass, abilities: Abilities, empty: Callable[[Shape, DType, Order], DeviceArray]) -> Detour | None:
    forward = step.operations[: step.before_pointwise]
    fuses = bool(forward) and filters_in_one_kernel(forward[-1], abilities)
    if fuses and len(forward) == 1 and not (isinstance(step.source.memory, CallerBrick) or step.source.narrow):
        return None
    upper, dtype = step.source.box.upper, forward[-1].dtype_out if forward else step.source.dtype
    for operation in forward:
        upper = with_length(upper, operation.axis, operation.length_out)
    box = Box(step.source.box.lower, upper)
    assert step.pointwise is not None
    port, fuses = Port(box, dtype, step.pointwise, origin=box.lower), fuses and len(forward) > 1
    there = replace(step, operations=forward[: len(forward) - fuses], target=port, pointwise=None)
    turn = replace(step, source=port, operations=(forward[-1], forward[-1].reversed()), target=port) if fuses else None
    return Detour(
        empty(box.shape, dtype, tuple(range(len(upper)))), there, turn, replace(there.reversed(), target=step.target)
    )
