"""Shares out the prefetching of the next tile, and of the next plane, so that memory is busy beside the arithmetic."""

import math
from collections.abc import Sequence

import numpy as np

from distfft.cpu.loops import Geometry, Group, Loop
from distfft.cpu.sweeps import Piece, Sweep, View
from distfft.geometry.box import Shape, with_length
from distfft.geometry.partition import Integers
from distfft.geometry.strides import CACHE_LINE

_LINE = np.dtype((np.void, CACHE_LINE))


def with_next_planes(first: Sweep, second: Sweep, steps: Shape) -> Sweep:
    """Makes a block's second sweep prefetch the next block, if that has planes which the first reads by columns.

    `steps` lead from block to block. Each line of the second sweep takes an equal run of each piece's memory.
    """
    if len(first.axes) != 1 or len(second.axes) != 1 or not any(steps):
        return second
    (across,), (along,), batch = first.axes, second.axes, int(max(np.flatnonzero(steps)))
    if steps[batch] > 1 and not any(view.streams for view in second.targets):
        return second  # such small planes lose more while the array is in cache than they gain when it is not
    ahead = []
    for view in first.sources:
        has_planes = view.box.volume == math.prod(view.box.shape[axis] for axis in {batch, across, along})
        for piece in view.pieces if view.cold and has_planes and view.order[-2:] == (across, along) else ():
            span = piece.strides[across] * piece.box.shape[across]
            if 0 < span <= 2 * piece.box.shape[across] * piece.box.shape[along] * view.stored.itemsize:
                # Lines follow each other from plane to plane in one run of tiles, which this must not break.
                run = -(-span // second.box.shape[across])
                box = second.box.resized(along, -(-run // CACHE_LINE))
                strides = with_length(with_length(piece.strides, across, run), along, CACHE_LINE)
                runs = Piece(box, piece.base, piece.offset + piece.strides[batch] * steps[batch], strides)
                ahead.append(View(box, (runs,), _LINE, _LINE, cold=True))
    return second._replace(ahead=tuple(ahead))


def add_prefetches(loops: Sequence[Loop], name: str, groups: Sequence[Group], geometry: Geometry) -> None:
    """Spreads the next tile's cache lines evenly over the work on this one, in the order of their use."""
    cold = sorted((group for group in groups if group.view.cold), key=lambda group: -len(group.offsets))
    ends = [end for loop in loops for end in (loop.reader, loop.writer) if end.group]
    able = [loop for loop in loops if not any(end.group and end.group.view.cpp for end in (loop.reader, loop.writer))]
    for place, group in enumerate(cold[: len(able)]):
        lines = _cache_lines(group, geometry)
        for end in ends:
            if end.group is group and geometry.spacing(group) and not group.points:
                used = np.argsort(end.table, axis=None)
                lines = lines[np.argsort(used[np.searchsorted(end.table.flat[used], lines, "right") - 1])]
        sharing = able[place :: min(len(cold), len(able))]
        work = np.cumsum([loop.reals for loop in sharing])
        first = 0
        for loop, last in zip(sharing, work * len(lines) // work[-1], strict=True):
            turns = len(loop.reader.table)
            each = -((first - last) // turns) if loop is sharing[-1] else round((last - first) / turns)
            if each > 0 and first < len(lines):
                table = lines[np.minimum(first + np.arange(turns * each), len(lines) - 1)]
                loop.prefetches[name], first = (group, table.reshape(turns, each)), first + table.size


def _cache_lines(group: Group, geometry: Geometry) -> Integers:
    """An offset in each cache line that a tile takes and the one before has not, however the tile is aligned."""
    size, stride, lanes = group.view.stored.itemsize, geometry.lanes.strides[group.column], geometry.lines
    in_vector = np.arange(min(lanes, geometry.lanes.extent))[:, None] * stride + np.arange(group.points or 1) * size
    offsets = np.unique(group.offsets[:, None] + in_vector.ravel())
    apart = np.diff(offsets) > CACHE_LINE
    starts, ends = offsets[np.append(True, apart)], offsets[np.append(apart, True)] + size
    counts = -(-(ends - starts) // CACHE_LINE)
    step = stride * lanes * geometry.width
    continues = (ends - starts == step) & (geometry.lanes.extent > lanes * geometry.width)
    counts += ~continues & ~geometry.is_aligned(group.column, starts + group.view.misalignment)
    before_end = np.repeat(np.cumsum(counts), counts) - np.arange(counts.sum()) - 1
    return np.maximum(np.repeat(ends, counts) - 1 - CACHE_LINE * before_end, np.repeat(starts, counts))
