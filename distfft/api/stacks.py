"""Arrays with a leading axis of fields, which a plan transforms one field after another."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import methodcaller
from typing import Any

import numpy as np

from distfft.api.arrays import Array, Planar, as_input, as_output, check_disjoint, check_input, check_output
from distfft.api.bricks import LocalSide
from distfft.api.stack_callbacks import has_cpp, meets
from distfft.errors import DistFFTError
from distfft.geometry.box import Shape
from distfft.recent import recalled
from distfft.runtime.aliasing import copy_for_cpp
from distfft.runtime.backend import Locate, nowhere
from distfft.runtime.memory import Distances, addresses_of, layout_of, meeting_of

# One array, or the two of planar data.
Planes = list[Array]


class Stacks:
    """Runs a transform on each field of its arrays."""

    def __init__(self, source: LocalSide, target: LocalSide, locate: Locate) -> None:
        self._source, self._target = source, target
        self._locate = locate if source.is_single and target.is_single else nowhere
        # For pairs of arrays that have passed the checks, by what `locate` says of them.
        self._meetings: dict[Hashable, Distances] = {}

    def run(
        self,
        transform: Callable[..., Any],
        fix: Callable[..., tuple[Any, Any]],
        x: Any,
        out: Any,
        load: Any,
        store: Any,
        call: str,
    ) -> Any:
        """Runs the transform once if there is no leading axis. It belongs within a collective call.

        `fix` is `Transform.fixed`.
        """
        source, target = self._source, self._target
        count = stacked_fields(source, x)
        if source.has_idle_ranks:
            count = _told_to_idle_ranks(source, count, call)
        if count is None:
            return transform(x, out, load=load, store=store)
        with source.context.check_collectively(f"{call}, for {count} fields"):
            if out is None:
                out = target.each(lambda brick: target.new_stack(brick, count))
            fields, written = self._fields(x, out, count, has_cpp(load))
            if load is not None or store is not None:
                load, store = fix(load, store, list(map(source.backend.adopt, written)))
        for field in fields:
            transform(*field, load=load, store=store)
        return out

    def _fields(self, x: Any, out: Any, count: int, loads_by_cpp: bool) -> tuple[list[tuple[Any, Any]], list[Array]]:
        """Checks the arrays. Returns each field's input and output, and all arrays that will be written."""
        facts, addresses = self._locate((x, out))
        if (meeting := self._meetings.get(facts)) and (
            (x is out and not loads_by_cpp) or not meeting[0] < addresses[1] - addresses[0] < meeting[1]
        ):
            return [(x[field], out[field]) for field in range(count)], [out]
        inputs, outputs = _planes(self._source, "x", x, count), _planes(self._target, "out", out, count)
        if facts and addresses == addresses_of([*inputs[0], *outputs[0]]):
            recalled(self._meetings, facts, partial(meeting_of, inputs[0][0], outputs[0][0]))
        written = [plane for planes in outputs for plane in planes]
        check_disjoint("out", written)
        is_at_risk, copy = (meets, copy_for_cpp) if loads_by_cpp else (_is_overwritten, methodcaller("copy"))
        inputs = [[copy(each) if is_at_risk(each, written) else each for each in planes] for planes in inputs]
        fields = [(_field(self._source, inputs, field), _field(self._target, outputs, field)) for field in range(count)]
        return fields, written


def stacked_fields(side: LocalSide, x: Any) -> int | None:
    """Returns the length of the leading axis that this rank's arrays have beside the side's own, if they have one."""
    try:
        shape = _shape_of(side.flat("x", x)[0]) if side.bricks else ()
    except DistFFTError:
        return None
    return shape[0] if shape and shape[1:] == side.shapes[0] else None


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
