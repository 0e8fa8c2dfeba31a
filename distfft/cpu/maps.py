"""Makes a map's loop in a tile, and lets a short map join the butterfly before it."""

from dataclasses import replace

import numpy as np

from distfft.cpu.bodies import Elementwise, Mapped
from distfft.cpu.brick_tables import BrickTable
from distfft.cpu.lengthwise import Runs
from distfft.cpu.loops import End, Geometry, Loop
from distfft.cpu.steps import rows_of
from distfft.cpu.sweeps import Mapping, Sweep
from distfft.cpu.tilings import Columns
from distfft.geometry.box import Shape, with_length
from distfft.geometry.partition import Integers


class Positions:
    """Where the turns of a map lie in the first tile of a sweep."""

    def __init__(self, sweep: Sweep, columns: Columns, geometry: Geometry, shape: Shape, runs: Runs | None) -> None:
        """`shape` has the tile's width, and then its extent along each axis, or its number of runs."""
        self._lower, self._columns, self._geometry = sweep.box.lower, columns, geometry
        self._axes, self._points = [*geometry.extents, *sweep.axes], runs.points if runs else 1
        self._grid = np.indices(shape).reshape(len(shape), -1)
        if runs:
            self._grid[1] = runs.starts[self._grid[1]]

    def loop(self, mapping: Mapping, parts: tuple[int, ...], reader: End, writer: End) -> Loop:
        """Returns the map's own loop. `parts` are those of each value."""
        units = {axis: with_length((0,) * len(self._lower), axis, 1) for axis in mapping.axes}
        indices = {axis: self._offsets(unit) for axis, unit in units.items()}
        body = Elementwise(
            mapping.nodes,
            parts,
            steps=tuple((axis, self._between_lanes(unit)) for axis, unit in units.items()),
            fixed=tuple(axis for axis, each in indices.items() if (each == each[0]).all()),
            tables=tuple((table.slot, self._has_neighbours(table)) for table in mapping.tables),
            reductions=mapping.reductions,
            points=self._points,
        )
        offsets = [*indices.values(), *(table.offset + self._offsets(table.strides) for table in mapping.tables)]
        columns = [*map(self._columns.with_strides, [*units.values(), *(table.strides for table in mapping.tables)])]
        return Loop(body, reader, writer, None, mapping, np.stack(offsets, 1) if offsets else None, columns)

    def _offsets(self, strides: Shape) -> Integers:
        """The first lane's index times the strides, for each turn."""
        steps = self._geometry.lines * self._between_lines(strides), *(strides[axis] for axis in self._axes)
        return np.dot(strides, self._lower) + np.dot(steps, self._grid)

    def _between_lines(self, strides: Shape) -> int:
        return self._geometry.lanes.strides[self._columns.with_strides(strides)]

    def _between_lanes(self, strides: Shape) -> int:
        return strides[self._axes[0]] if self._geometry.lengthwise else self._between_lines(strides)

    def _has_neighbours(self, table: BrickTable) -> bool:
        """Whether all of a vector's entries are. A lengthwise tile has only tables with contiguous lines."""
        return self._geometry.lines == 1 or self._between_lines(table.strides) == self._points * table.dtype.itemsize


def joined(loop: Loop, own: Loop) -> Loop | None:
    """Returns the loop with a map on its results, if the map's `own` loop is short and takes no other slots.

    Alone, a map's stores come in a burst that waits for the caches. A butterfly's arithmetic hides them.
    """
    body, elements, slots = own.body, own.reader.table, loop.writer.table
    assert isinstance(body, Elementwise) and own.mapping
    is_in_place = len(body.parts) == 1 and not body.reductions and np.array_equal(elements, own.writer.table)
    if not (is_in_place and own.mapping.is_short and all(are_neighbours for _, are_neighbours in body.tables)):
        return None
    if loop.mapping or loop.twiddles or slots.shape[1] % elements.shape[1]:
        return None
    turns = rows_of(slots, elements).reshape(len(slots), -1)
    if len(np.unique(turns[turns >= 0])) < len(elements):
        return None
    # A result that a truncation drops is mapped as the last element is.
    indices = None if own.indices is None else own.indices[turns].reshape(len(turns), -1)
    mapped = Mapped(loop.body, body, turns.shape[1])
    return replace(loop, body=mapped, mapping=own.mapping, indices=indices, columns=own.columns)
