"""Plans the chain of loops that takes one tile from memory through a sweep's body and back.

Where neighbouring lines are neighbours in memory, or short enough to gather, the first step loads from the array and
the last stores to it. Otherwise a step of its own transposes the lines into scratch or out of it.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from distfft.codegen.butterflies import roots_of_unity
from distfft.cpu.access import Elements, Slots
from distfft.cpu.bodies import COPY, Elementwise
from distfft.cpu.codelets import as_codelet
from distfft.cpu.jit import Processor
from distfft.cpu.kernels import slots_access
from distfft.cpu.lengthwise import Runs
from distfft.cpu.loops import GATHERED, End, Geometry, Group, LaneTwiddles, Loop
from distfft.cpu.maps import Positions, joined
from distfft.cpu.prefetching import add_prefetches
from distfft.cpu.records import FIRST_OPERAND, GAP
from distfft.cpu.steps import rows_of
from distfft.cpu.sweeps import Item, Join, Mapping, Split, Sweep, Twiddles, View, scale_nodes
from distfft.cpu.tiles import ZERO_SLOTS, Tile
from distfft.cpu.tilings import Columns
from distfft.geometry.box import Shape, with_length
from distfft.geometry.dtypes import parts_in
from distfft.geometry.partition import Integers
from distfft.geometry.strides import CACHE_LINE
from distfft.planner.problem import Operation

# A larger table of all twiddles takes longer to read than a product for each takes.
MOST_LISTED_BYTES = 2**17


class Routine:
    """The `loops` of one tile, which work in `slot_count` slots."""

    def __init__(self, sweep: Sweep, columns: Columns, geometry: Geometry, processor: Processor) -> None:
        self._sweep, self._columns, self._geometry = sweep, columns, geometry
        self._real, self._lanes = sweep.real, processor.vector_bytes // sweep.real.itemsize
        self._axes = [*geometry.extents, *sweep.axes]
        self._tile, self._registers = Tile(processor.registers), processor.registers
        self.loops = self._plan()
        self.slot_count = self._tile.slot_count

    def _plan(self) -> list[Loop]:
        sweep, body = self._sweep, list(self._sweep.body)
        last, scale = body[-1] if body else None, None
        only_scales = len(sweep.targets) == 1 and scale_nodes(sweep.targets[0].computed)
        if isinstance(last, Mapping) and last.nodes == only_scales:  # which is left to the step that stores
            scale, body = last, body[:-1]
        lengthwise = self._geometry.lengthwise
        before, after = lengthwise.runs if lengthwise else (None, None)
        given = [
            self._tile.allocate((*self._shape(view.box.shape, before), parts_in(view.computed)))
            for view in sweep.sources
        ]
        sources = list(map(partial(self._groups, runs=before), sweep.sources, given))
        loops, results = self._body_loops(body, given)
        # A loop's table may be the same array. A scale takes only the first value, and drops any others.
        results = [value.copy() for value in results[: 1 if scale else None]]
        targets = list(map(partial(self._groups, runs=after), sweep.targets, results))
        for groups, value in zip(sources, given, strict=True):
            place = next((place for place, loop in enumerate(loops) if _touches(loop.reader, value)), 0)
            if not (loops and _fuse(groups, loops, place, results, self._fuse_load)):
                loops[place:place] = [Loop(COPY, *ends) for group in groups for ends in self._copies(group, False)]
        for groups, value in zip(targets, results, strict=True):
            # Nothing is stored before all that may be the same memory has been loaded.
            places = [
                place
                for place, loop in enumerate(loops)
                if _touches(loop.writer, value) or any(_may_overlap(loop.reader.group, group) for group in groups)
            ]
            place = max(places, default=-1)
            if not (stores := _fuse(groups, loops, place, results, self._fuse_store) if places else []):
                stores = [Loop(COPY, *ends[::-1]) for group in groups for ends in self._copies(group, True)]
                loops[place + 1 : place + 1] = stores
            for loop in stores:
                loop.scale = scale
        line = given[0].size // self._geometry.width // math.prod(self._geometry.extents.values()) if given else 0
        if codelet := as_codelet(loops, line, self._registers):
            loops = [codelet]
        unfetched = {
            id(end.group)
            for end in (loop.writer for loop in loops)
            if isinstance(end.access, Elements) and end.group and (end.access.streaming or end.group.view.overflows)
        }
        sources += [self._groups(view, np.zeros((*self._shape(view.box.shape), 1), int)) for view in sweep.ahead]
        for name, views in ("next_input", sources), ("next_output", targets):
            fetched = [group for groups in views for group in groups if id(group) not in unfetched]
            add_prefetches(loops, name, fetched, self._geometry)
        return loops

    def _body_loops(self, body: Sequence[Item], given: Sequence[Integers]) -> tuple[list[Loop], list[Integers]]:
        """Returns the loops between slots, and the value for each target."""
        count = len(given) - sum(item.loads for item in body if isinstance(item, Mapping))
        values, waiting, stored, loops = list(given[:count]), list(given[count:]), list[Integers](), list[Loop]()
        lengths, lengthwise = self._sweep.box.shape, self._geometry.lengthwise
        runs = lengthwise.runs[0] if lengthwise else None
        for item in reversed(body):
            lengths = with_length(lengths, item.axis, item.length_in) if isinstance(item, Operation) else lengths
        for item in body:
            if isinstance(item, Join):
                values = [np.concatenate(values, axis=-1)]
            elif isinstance(item, Split):
                values = np.split(values[0], 2, axis=-1)
            elif (
                isinstance(item, Mapping)
                and item.twiddles
                and self._fuse_twiddles(item.twiddles, loops[-1:], values[0])
            ):
                pass
            elif isinstance(item, Mapping):
                loop, values = self._elementwise(item, values + waiting[: item.loads], lengths, runs)
                kept, waiting = len(values) - item.stores, waiting[item.loads :]
                values, stored = values[:kept], stored + values[kept:]
                both = loops and item is body[-1] and joined(loops[-1], loop)
                loops = [*loops[:-1], both] if both else [*loops, loop]
            else:
                if lengthwise:
                    values, runs = [lengthwise.transform(self._tile, values[0])], lengthwise.runs[1]
                else:
                    values = [self._tile.transform(value, 1 + self._axes.index(item.axis), item) for value in values]
                loops += [
                    Loop(body, _slots(reads), _slots(writes), constants)
                    for body, reads, writes, constants in self._tile.steps
                ]
                self._tile.steps.clear()
                lengths = with_length(lengths, item.axis, item.length_out)
        return loops, values + stored

    def _shape(self, lengths: Shape, runs: Runs | None = None) -> Shape:
        if runs:
            return self._geometry.width, len(runs.starts)
        return self._geometry.width, *(self._geometry.extents.get(axis, lengths[axis]) for axis in self._axes)

    def _groups(self, view: View, value: Integers, runs: Runs | None = None) -> list[Group]:
        """Also gives the value the zero slots where the view is zeros."""
        found: dict[tuple[int, int], list[tuple[Integers, Integers]]] = defaultdict(list)
        for piece in view.pieces:
            column, spans = self._columns.of(piece), [slice(None)]
            offsets = piece.offset + np.arange(self._geometry.width) * (
                self._geometry.lines * self._geometry.lanes.strides[column]
            )
            for axis in self._axes:
                first = piece.box.lower[axis] - view.box.lower[axis]
                places = runs.starts if runs else np.arange(self._geometry.extents.get(axis, piece.box.shape[axis]))
                offsets = offsets[..., None] + places * piece.strides[axis]
                spans.append(slice(first, first + len(places)))
            if piece.is_zeros:
                value[tuple(spans)] = np.arange(value.shape[-1])
            else:
                found[piece.base, column].append((offsets.ravel(), value[tuple(spans)].reshape(offsets.size, -1)))
        groups = []
        for (base, column), parts in found.items():
            offsets, slots = map(np.concatenate, zip(*parts, strict=True))
            groups.append(Group(view, base, column, offsets, slots, runs.points if runs else 0))
        return groups

    def _elementwise(
        self, mapping: Mapping, values: Sequence[Integers], lengths: Shape, runs: Runs | None
    ) -> tuple[Loop, list[Integers]]:
        """Returns the loop and its results, which take the slots of its values where they can."""
        spare, results = [value for value in values if value.min() >= ZERO_SLOTS], []
        shape = self._shape(lengths, runs)
        for parts in map(parts_in, mapping.results):
            place = next((place for place, value in enumerate(spare) if value.shape[-1] == parts), None)
            results.append(self._tile.allocate((*shape, parts)) if place is None else spare.pop(place))
        reads, writes = (_slots(_side_by_side(each, math.prod(shape))) for each in (values, results))
        positions = Positions(self._sweep, self._columns, self._geometry, shape, runs)
        return positions.loop(mapping, tuple(value.shape[-1] for value in values), reads, writes), results

    def _fuse_twiddles(self, twiddles: Twiddles, last: Sequence[Loop], value: Integers) -> bool:
        """Makes the last loop apply them, if it writes all of the value and the lanes run along their other axis."""
        geometry, lower = self._geometry, self._sweep.box.lower
        along, across = self._axes[0], geometry.lanes.axis
        if not last or across is None or {*self._axes, across} != {twiddles.axis, twiddles.axis + 1}:
            return False
        pairs, written = value.reshape(-1, 2), last[0].writer.table
        found = rows_of(written, pairs).reshape(len(written), -1)
        if not np.array_equal(np.unique(found), np.arange(len(pairs))):
            return False
        vector, row = np.divmod(found[..., None, None], value.shape[1])
        tiles = np.arange(0, geometry.lanes.extent, geometry.width * self._lanes)[:, None]
        first, lanes = lower[across] + geometry.first + tiles + vector * self._lanes, np.arange(self._lanes)
        row = (lower[along] + row) * (-1 if twiddles.inverse else 1)
        is_listed = self._sweep.box.shape[across] * value.shape[1] * 2 * self._real.itemsize <= MOST_LISTED_BYTES
        powers = [row * (first + lanes)] if is_listed else [row * first, row[:, :, 0] * lanes]
        last[0].twiddles = LaneTwiddles(*(roots_of_unity(each, twiddles.length) for each in powers))
        last[0].columns = [self._columns.of_index(across)]
        return True

    def _direct(self, group: Group, offsets: Integers, storing: bool) -> End:
        view = group.view
        if not (spacing := self._geometry.spacing(group)):
            return End(Elements(GATHERED, GATHERED, offsets.shape[1], run=1), offsets, group)
        gaps = tuple((place, bool(each.all())) for place, each in enumerate(offsets.T == GAP) if each.any())
        access = Elements(view.stored, view.computed, offsets.shape[1], spacing=spacing, gaps=gaps, points=group.points)
        streams = storing and view.streams and spacing == 1 and self._fills_cache_lines(group, offsets)
        return End(access._replace(streaming=streams), offsets, group)

    def _fills_cache_lines(self, group: Group, offsets: Integers) -> bool:
        """Whether every tile's vectors at these offsets do, together."""
        geometry, first = self._geometry, int(offsets.flat[0])
        size = min(CACHE_LINE, (group.points or self._lanes) * group.view.stored.itemsize)
        if group.points:
            is_wide = size == CACHE_LINE and geometry.lanes.strides[group.column] % CACHE_LINE == 0
        else:
            is_wide = size * geometry.width >= CACHE_LINE
        is_aligned = bool(geometry.is_aligned(group.column, first + group.view.misalignment))
        return is_wide and is_aligned and not ((offsets - first) % size).any()

    def _offsets_for(self, group: Group, end: End, storing: bool) -> Integers | None:
        """Where the elements lie that are in a loop's slots, or None unless all are whole and the group's, or gaps."""
        parts, slots, spacing = group.slots.shape[1], end.table, self._geometry.spacing(group)
        if (
            end.group
            or (group.view.overflows and not storing)  # a copy takes each row's run at once
            or not slots.size
            or slots.shape[1] % parts
            or not (spacing or self._geometry.is_gathered(group, storing, self._lanes))
            or group.view.stored != group.view.computed
        ):
            return None
        elements = np.full(self._tile.slot_count, -1)
        elements[group.slots[:, 0]] = np.arange(len(group.slots))
        found = elements[slots[:, ::parts]]
        is_own, given = found >= 0, slots.reshape(*found.shape, parts)
        # A padded line's zeros and a truncated line's dropped modes are gaps.
        is_gap = (not group.view.streams if storing else (given < ZERO_SLOTS).all(-1)) & (abs(spacing) == 1)
        if not np.where(is_own, (group.slots[found] == given).all(-1), is_gap).all():
            return None
        if storing and len(np.unique(found[is_own])) < len(group.slots):
            return None
        offsets = np.where(is_own, group.offsets[found], GAP)
        if parts == 2 or spacing:
            return offsets
        # Neighbouring reals are gathered as one complex number.
        first, second = offsets[:, ::2], offsets[:, 1::2]
        return first if np.array_equal(first + self._real.itemsize, second) else None

    def _fuse_load(self, group: Group, loops: list[Loop], results: Sequence[Integers]) -> bool:
        """Makes the first loop load, unless something later needs a slot that it would then leave unfilled."""
        first = loops[0]
        if (offsets := self._offsets_for(group, first.reader, storing=False)) is None:
            return False
        if self._needs(loops[1:], results, group.slots, but=first.writer.table):
            return False
        first.reader = self._direct(group, offsets, storing=False)
        first.keep_turns(np.argsort(offsets.min(axis=1), kind="stable"))
        return True

    def _fuse_store(self, group: Group, loops: list[Loop], results: Sequence[Integers]) -> bool:
        """Makes the first loop store, unless it would then drop a slot that something later needs."""
        last, loading = loops[0], loops[0].reader.group
        if loading and loading.view.cpp:
            return False
        # In place, a turn must not store an element that a later one is to load.
        keeps_places = isinstance(last.body, Elementwise) or last.body is COPY or group.slots.shape[1] == 2
        has_repeats = len(np.unique(last.writer.table)) < last.writer.table.size  # as runs that overlap do
        if loading and (has_repeats or not keeps_places or loading.slots.shape != group.slots.shape):
            return False
        offsets = self._offsets_for(group, last.writer, storing=True)
        if offsets is None or self._needs(loops[1:], results, last.writer.table, but=group.slots):
            return False
        last.writer = self._direct(group, offsets, storing=True)
        last.keep_turns(np.argsort(offsets.min(axis=1), kind="stable"))
        return True

    def _needs(self, loops: Sequence[Loop], results: Sequence[Integers], slots: Integers, *, but: Integers) -> bool:
        """Whether the loops or the results take any of the slots, with some exceptions."""
        chosen = np.zeros(self._tile.slot_count, bool)
        chosen[slots], chosen[but] = True, False
        read = (loop.reader.table for loop in loops if not loop.reader.group)
        return any(chosen[each].any() for each in (*results, *read))

    def _copies(self, group: Group, storing: bool) -> Iterator[tuple[End, End]]:
        """The ends in memory and in scratch of the loops that only load or store a group."""
        order = np.argsort(group.offsets, kind="stable")
        view, offsets, slots = group.view, group.offsets[order], group.slots[order]
        if view.cpp:
            access = Elements(view.stored, view.computed, 1, run=1)
            yield End(access, offsets[:, None], group), End(Slots(slots.shape[1], paired=False), slots)
            return
        if self._geometry.spacing(group):
            yield self._direct(group, offsets[:, None], storing), _slots(slots)
            return
        size, streamed = view.stored.itemsize, np.zeros(len(offsets), bool)
        most = self._lanes // parts_in(view.stored)
        if (
            storing
            and view.streams
            and self._geometry.lanes.strides[group.column] % CACHE_LINE == 0
            and most * size >= 16
        ):
            streamed = self._in_whole_cache_lines(group, offsets)
        for chosen, streaming in (streamed, True), (~streamed, False):
            if chosen.any():
                runs = _runs(offsets[chosen], size, most, parts_in(view.stored), whole=streaming)
                access = Elements(view.stored, view.computed, runs.shape[1], runs.shape[1], streaming=streaming)
                yield (
                    End(access, offsets[chosen][runs[:, :1]], group),
                    _slots(slots[chosen][runs].reshape(len(runs), -1)),
                )

    def _in_whole_cache_lines(self, group: Group, offsets: Integers) -> NDArray[np.bool]:
        size = group.view.stored.itemsize
        shifts = [
            shift
            for shift in range(0, CACHE_LINE, size)
            if self._geometry.is_aligned(group.column, int(offsets[0]) + group.view.misalignment - shift)
        ]
        if not shifts or ((offsets - offsets[0]) % size).any():
            return np.zeros(len(offsets), bool)
        _, line, counts = np.unique(
            (offsets - offsets[0] + shifts[0]) // CACHE_LINE, return_inverse=True, return_counts=True
        )
        return counts[line] * size == CACHE_LINE


def _fuse(
    groups: Sequence[Group],
    loops: list[Loop],
    place: int,
    results: Sequence[Integers],
    fuse_one: Callable[[Group, list[Loop], Sequence[Integers]], bool],
) -> list[Loop]:
    """Lets the loop at that place load or store the groups, if it can, and returns what it has become.

    A map's turns are independent, so it becomes a loop for each group.
    """
    loop, later = loops[place], loops[place + 1 :]
    parts = [loop]
    if len(groups) > 1 and isinstance(loop.body, Elementwise) and not (loop.reader.group or loop.writer.group):
        slots = np.hstack([loop.reader.table, loop.writer.table])
        parts = [replace(loop, prefetches={}) for _ in groups]
        for part, group in zip(parts, groups, strict=True):
            part.keep_turns(np.flatnonzero(np.isin(slots, group.slots).any(axis=1)))
    turns = [len(part.reader.table) for part in parts]
    if len(parts) != len(groups) or not all(turns) or sum(turns) != len(loop.reader.table):
        return []
    if not all(fuse_one(group, [part, *later], results) for group, part in zip(groups, parts, strict=True)):
        return []
    loops[place : place + 1] = parts
    return parts


def _slots(table: Integers) -> End:
    return End(slots_access(table), table)


def _side_by_side(values: Sequence[Integers], elements: int) -> Integers:
    """A row for each element, with the slots of all these values."""
    return np.hstack([np.empty((elements, 0), np.int64), *(value.reshape(elements, -1) for value in values)])


def _may_overlap(source: Group | None, target: Group) -> bool:
    """Scratch memory, plan memory and the caller's arrays lie apart from each other."""
    return source is not None and min(source.base, FIRST_OPERAND) == min(target.base, FIRST_OPERAND)


def _touches(end: End, value: Integers) -> bool:
    return not end.group and bool(np.isin(end.table, value[value >= ZERO_SLOTS], kind="table").any())


def _runs(offsets: Integers, itemsize: int, most: int, parts: int, *, whole: bool) -> Integers:
    """Covers sorted elements by runs of neighbours, all of one length: a row of their numbers for each.

    A stretch's last run may overlap the one before. With `whole`, the stretches are multiples of the longest run.
    """
    starts = np.flatnonzero(np.diff(offsets, prepend=offsets[0] - 2 * itemsize) != itemsize)
    lengths = np.diff(starts, append=len(offsets))

    def cost(run: int) -> float:
        """Taking a cache line in parts costs double, since rows a power of two apart evict it between them."""
        return float((-(-lengths // run)).sum()) * (2 * most * parts + run * parts * (1 + math.log2(run * parts)))

    fitting = [run for run in (1, 2, 4, 8, 16) if run <= min(most, lengths.min())]
    run = fitting[-1] if whole else min(fitting, key=cost)
    counts = -(-lengths // run)
    within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    firsts = np.repeat(starts, counts) + np.minimum(within * run, np.repeat(lengths - run, counts))
    return firsts[:, None] + np.arange(run)
