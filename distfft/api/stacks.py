"""Arrays with a leading axis of fields, which a plan transforms one field after another."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from distfft.api.arrays import Array, Planar, as_input, as_output, check_disjoint, check_input, check_output
from distfft.api.bricks import LocalSide
from distfft.errors import DistFFTError
from distfft.geometry.box import Shape
from distfft.runtime.memory import layout_of

# One array, or the two of planar data.
Planes = list[Array]


def stacked_fields(side: LocalSide, x: Any) -> int | None:
    """Returns the length of the leading axis that this rank's arrays have beside the side's own, if they have one."""
    with suppress(DistFFTError):
        for brick, entry in zip(side.bricks[:1], side.flat("x", x), strict=False):
            if (shape := _shape_of(entry))[1:] == brick.box.shape:
                return shape[0]
    return None


def field_by_field(
    transform: Callable[[Any, Any], Any], source: LocalSide, target: LocalSide, x: Any, out: Any, call: str
) -> Any:
    """Runs `transform(x, out)` on each field, or once without a leading axis. It belongs within a collective call."""
    count = stacked_fields(source, x)
    if source.has_idle_ranks:
        count = _told_to_idle_ranks(source, count, call)
    if count is None:
        return transform(x, out)
    with source.context.check_collectively(f"{call}, for {count} fields"):
        out = target.each(lambda brick: target.new_stack(brick, count)) if out is None else out
        inputs, outputs = _planes(source, "x", x, count), _planes(target, "out", out, count)
        written = [plane for planes in outputs for plane in planes]
        check_disjoint("out", written)
        inputs = [[each.copy() if _is_overwritten(each, written) else each for each in planes] for planes in inputs]
    for field in range(count):
        transform(_field(source, inputs, field), _field(target, outputs, field))
    return out


def _told_to_idle_ranks(side: LocalSide, count: int | None, call: str) -> int | None:
    """A rank without bricks has no array to look at, so it goes by the first that has."""
    with side.context.check_collectively(call):
        own = [count] if side.bricks else []
    first = next(filter(None, side.context.communicator.comm.allgather(own)))
    return (own or first)[0]


def _shape_of(entry: Any) -> Shape:
    if isinstance(entry, list | tuple):
        return (len(entry), *_shape_of(entry[0])) if entry else (0,)
    return _shape_of(entry.real) if isinstance(entry, Planar) else tuple(getattr(entry, "shape", ()))


def _planes(side: LocalSide, name: str, given: Any, count: int) -> list[Planes]:
    """Checks what the transform of one field will not: the leading axis, and that the output's fields lie apart."""
    convert, check = (as_output, check_output) if name == "out" else (as_input, check_input)
    found = []
    for brick, entry in zip(side.bricks, side.flat(name, given), strict=True):
        planes = [entry.real, entry.imag] if isinstance(entry, Planar) else [entry]
        found.append([convert(name + brick.label, side.backend.adopt(plane)) for plane in planes])
        for plane in found[-1]:
            check(name + brick.label, plane, (count, *brick.box.shape), plane.dtype)
    return found


def _is_overwritten(array: Array, outputs: Sequence[Array]) -> bool:
    """Whether the result of one field could land on a later one, before that has been read."""
    layout = layout_of(array)
    return any(
        np.may_share_memory(layout[field:], output[:field])
        for output in map(layout_of, outputs)
        if np.may_share_memory(layout, output)
        for field in range(1, len(layout))
    )


def _field(side: LocalSide, bricks: Sequence[Planes], field: int) -> Any:
    fields = ([plane[field] for plane in planes] for planes in bricks)
    return side.nested([Planar(*planes) if len(planes) > 1 else planes[0] for planes in fields])
