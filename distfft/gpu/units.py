"""Decides who transforms each axis of a pass, a generated kernel or the vendor's library, and in which order."""

import math
from dataclasses import dataclass
from typing import Literal

from distfft.gpu.ends import End
from distfft.gpu.kernels.line_shapes import NARROW_RUN, line_shape
from distfft.gpu.kernels.lines import Lines
from distfft.gpu.library_calls import MOST_AXES
from distfft.planner.problem import Operation

# A split line's table of twiddles is as long as the line.
LONGEST_SPLIT = 2**18

Operations = tuple[Operation, ...]
Unit = Lines | Operations  # a generated kernel, or what the library does in one call


@dataclass(frozen=True)
class Abilities:
    generates: Literal["never", "where it pays", "always"]
    library_keeps_input: bool
    shared_bytes: int


def fused_ends(source: End, operations: Operations, abilities: Abilities) -> tuple[bool, bool]:
    """Whether the load and the store function run inside a sweep that the pass needs anyway."""
    units = split_into_units(operations, source, abilities)
    return (isinstance(units[0], Lines), isinstance(units[-1], Lines)) if units else (True, True)


def split_into_units(operations: Operations, source: End, abilities: Abilities) -> list[Unit]:
    """A real axis stays first, or last in the inverse. Generated kernels go outside the rest, next to the callbacks."""
    real = [operation for operation in operations if operation.is_real]
    head, tail = (real, []) if real and not real[0].inverse else ([], real)
    plans = {operation: _generated(operation, source, abilities) for operation in operations}
    middle = [operation for operation in operations if not operation.is_real]
    # Only the first operation can be split, since only it is sure to work out of place.
    split = [] if head else [operation for operation in middle if len(plans[operation]) > 1][:1]
    for operation in operations:
        if operation not in split and len(plans[operation]) > 1:
            plans[operation] = _generated(operation, source, abilities, may_split=False)
    generated = split + [operation for operation in middle if plans[operation] and operation not in split]
    opening = generated[: 0 if head else 1]
    library = [operation for operation in middle if not plans[operation]]
    units: list[Unit] = []
    for operation in head + opening + library + generated[len(opening) :] + tail:
        group = units[-1] if units and not isinstance(units[-1], Lines) else None
        if plans[operation]:
            units += plans[operation]
        elif group and len(group) < MOST_AXES and not operation.is_real and group[0].length > 1:
            units[-1] = (*group, operation)
        else:
            units.append((operation,))
    return units


def as_one_kernel(operation: Operation, source: End, abilities: Abilities) -> Lines | None:
    return next(iter(_generated(operation, source, abilities, may_split=False)), None)


def filters_in_one_kernel(operation: Operation, abilities: Abilities) -> bool:
    """However the lines lie in memory."""
    if abilities.generates == "never" or operation.kind != "fft" or operation.truncates:
        return False
    itemsize = operation.dtype.itemsize
    shape = line_shape(operation.length, itemsize, itemsize, abilities.shared_bytes)
    return shape is not None and shape.lines * itemsize >= NARROW_RUN


def _generated(operation: Operation, source: End, abilities: Abilities, *, may_split: bool = True) -> list[Lines]:
    """Empty if the library must do it."""
    if abilities.generates == "never" or not operation.is_fourier:
        return []
    whole = Lines.whole(operation)
    itemsize, across = whole.dtype.itemsize, source.main.order[-1] != operation.axis
    shape = line_shape(whole.points, itemsize, itemsize * across, abilities.shared_bytes)
    if shape and (not across or shape.lines * itemsize >= NARROW_RUN):
        return [whole]
    if may_split and operation.kind == "fft" and not operation.truncates and operation.length <= LONGEST_SPLIT:
        short = max(factor for factor in range(1, math.isqrt(operation.length) + 1) if operation.length % factor == 0)
        long = operation.length // short
        if short > 1 and all(
            line_shape(points, itemsize, itemsize, abilities.shared_bytes) for points in (short, long)
        ):
            return [Lines(operation, long, short, first_half=True), Lines(operation, short, long)]
    return [whole] if shape and not across else []
