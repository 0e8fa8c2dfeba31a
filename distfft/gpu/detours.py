"""A filter's pass that no one kernel can do: it goes through an array of its own, in two or three passes."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from distfft.geometry.box import Box, Shape, with_length
from distfft.geometry.dtypes import DType
from distfft.geometry.strides import Order
from distfft.gpu.arrays import DeviceArray
from distfft.gpu.units import Abilities, filters_in_one_kernel
from distfft.planner.steps import Arena, Operand, Pass, Port, Segment


def arena_of(step: Pass) -> Arena:
    """Of the detour's array, as plan memory that no schedule names."""
    return Arena(step.worker, -1, 0)


class Detour(NamedTuple):
    array: DeviceArray
    passes: tuple[Pass, ...]


def detour(step: Pass, abilities: Abilities, empty: Callable[[Shape, DType, Order], DeviceArray]) -> Detour | None:
    forward = step.operations[: step.before_pointwise]
    fuses = bool(forward) and filters_in_one_kernel(forward[-1], abilities)
    if fuses and len(forward) == 1 and not (isinstance(step.source.memory, Operand) or step.source.narrow):
        return None
    upper, dtype = step.source.box.upper, forward[-1].dtype_out if forward else step.source.dtype
    for operation in forward:
        upper = with_length(upper, operation.axis, operation.length_out)
    box = Box(step.source.box.lower, upper)
    array = empty(box.shape, dtype, tuple(range(len(upper))))
    port = Port(box, dtype, (Segment(box, arena_of(step), 0, array.strides),))
    fused = forward[-1:] if fuses and len(forward) > 1 else ()
    there = replace(step, operations=forward[: len(forward) - len(fused)], target=port, pointwise=None)
    back = replace(there.reversed(), target=step.target)
    if forward and not fused:
        return Detour(array, (replace(there, pointwise=step.pointwise), back))
    turn = replace(step, source=port, operations=(*fused, *(each.reversed() for each in fused)), target=port)
    return Detour(array, (there, turn, back))
