"""Turns a pass into the jobs that the driver runs: it cuts the box into blocks, and each sweep into tasks."""

import itertools
import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from distfft.array_libraries import host_address
from distfft.cpu import records
from distfft.cpu.caching import (
    columns_stream_by_copy,
    least_width,
    marked_for_tiles,
    rows_stream_by_copy,
    with_rows_last,
)
from distfft.cpu.chains import FIRST_BUFFER, Chain, LibraryCall
from distfft.cpu.folding import folds_alone, long_operations
from distfft.cpu.jit import Processor
from distfft.cpu.linking import LinkedRoutine
from distfft.cpu.long_lines import transform_long_lines
from distfft.cpu.loops import Geometry
from distfft.cpu.prefetching import with_next_planes
from distfft.cpu.records import HEADER_BYTES, JOB, OWN_SCRATCH, SCRATCH, TASK
from distfft.cpu.sweeps import Mapping, Sweep, View, cells, evenly_divided
from distfft.cpu.tilings import (
    HALF_COST,
    MOST_TILE_ELEMENTS,
    Columns,
    Dimension,
    Tiling,
    can_halve,
    last_lines,
    tile_width,
    tiled_parts,
)
from distfft.geometry.box import Box, Shape
from distfft.geometry.partition import Integers
from distfft.geometry.strides import CACHE_LINE, Order, round_up
from distfft.planner.problem import Operation

# A block is at least this large, and one for a library, which is called from Python, this large for each thread.
LEAST_BLOCK_BYTES, LIBRARY_BLOCK_BYTES = 2**15, 2**19
# Less is done before another thread has joined in.
LEAST_THREAD_BYTES = 2**14
# Threads that share a block take this much longer for each byte, and each adds a wait as long as these bytes take.
SHARING_FACTOR, SHARING_BYTES = 1.25, 10 * 2**10
# Between the threads' scratch memory, or a core's prefetcher would follow a tile's strides into another's.
THREAD_GAP_BYTES = 2**17
ITEMS_PER_THREAD, MOST_ITEM_BYTES = 8, 2**18


class Job(NamedTuple):
    """Items that threads may do in any order. Item i is the tasks from address `starts[i]` up to `starts[i + 1]`."""

    starts: Integers
    size: int  # of its data, in bytes
    earlier_items: int  # in the pass


class _Tasks(NamedTuple):
    """Task records for the first block, and how far each of their words moves along each axis of the pass."""

    words: Integers
    moves: Integers


def _threads_for(size: int, most: int) -> int:
    """Returns how many threads share `size` bytes of work."""
    return max(1, min(most, size // LEAST_THREAD_BYTES))


class Pass:
    """The jobs and library calls of one pass, in their order. It owns all that the jobs' records point to."""

    def __init__(self, work: Sweep, processor: Processor, threads: int, by_library: bool) -> None:
        """`work` is the whole pass, as if one tile could do it."""
        work = with_rows_last(work)
        self._processor, self._by_library, views = processor, by_library, work.views
        self._operations = [item for item in work.body if isinstance(item, Operation)]
        self._itemsize = max(view.computed.itemsize for view in views) * max(len(work.sources), len(work.targets))
        self.lanes = processor.vector_bytes // work.real.itemsize
        box = max((view.box for view in views), key=lambda box: box.volume)
        self.threads = _threads_for(box.volume * self._itemsize, threads)
        maps = work.maps
        self.reductions = [name for item in maps for name in item.reductions]
        one_value = len(work.sources) == len(work.targets) == 1 and not any(each.loads or each.stores for each in maps)
        folds = one_value and not self.reductions and not by_library
        if folds and len(self._operations) == 1:
            self._long = {each for each in self._operations if folds_alone(each, work, processor, self.threads)}
        else:
            self._long = long_operations(box, self._operations, self.lanes, self.threads) if folds else set()
        self._copies_rows = not (self._long or by_library) and rows_stream_by_copy(work)
        self._owned: list[Any] = []
        self._tile_bytes = self._own_buffer_bytes = self._shared_bytes = self._items = 0
        self.actions: list[Job | LibraryCall] = []
        independent: list[Integers] = []
        for cell in cells(box, views, work.axes):
            part = work.within(cell)
            if sweep := self._as_one_sweep(part):
                independent += [tasks.words for tasks in self._tasks(sweep, (0,) * len(cell.shape), shared=True)]
                continue
            least = min(LEAST_BLOCK_BYTES, cell.volume * self._itemsize // self.threads)
            least = LIBRARY_BLOCK_BYTES * self.threads if by_library else least
            extents = block_extents(
                cell, self._operations, self._long, views[0].order, self._itemsize, self.lanes, least
            )
            if self._copies_rows:  # so that each block starts on a cache line
                extents = {axis: round_up(each, self.lanes) if each > 1 else 1 for axis, each in extents.items()}
            for region, block in evenly_divided(cell, extents):
                independent += self._in_blocks(part, region, block)
        if independent:
            self.actions.append(self._job(independent, box.volume))
        # With threads each item has its own row, so that sums do not depend on who did which.
        self.totals = np.empty((self._items if self.threads > 1 else 1, len(self.reductions)))

    @property
    def scratch_bytes(self) -> int:
        return self._shared_bytes + self.threads * self._thread_bytes

    def record(self, job: Job, first: int, last: int, following: int = 0) -> int:
        """Returns the address of a record for some of a job's items."""
        totals_stride = 8 * len(self.reductions) * (self.threads > 1)
        words = records.filled(
            JOB,
            next=following,
            starts=host_address(job.starts),
            first=first,
            last=last,
            threads=_threads_for(job.size, min(self.threads, last - first)),
            scratch_offset=self._shared_bytes + self._slots_offset,
            scratch_stride=self._thread_bytes,
            totals=host_address(self.totals) + job.earlier_items * totals_stride,
            totals_stride=totals_stride,
        )
        self._owned += np.array(words, np.int64), job
        return host_address(self._owned[-2])

    @property
    def _thread_bytes(self) -> int:
        return self._slots_offset + round_up(max(self._tile_bytes, 128), 128)

    @property
    def _slots_offset(self) -> int:
        """In a thread's scratch memory."""
        return THREAD_GAP_BYTES * (self.threads > 1) + self._own_buffer_bytes + HEADER_BYTES

    def _chain(self, work: Sweep) -> Chain:
        maps, sources, targets = work.maps, iter(work.sources), list(work.targets)
        box, kept = work.box, len(targets) - sum(item.stores for item in maps)
        for operation in reversed(self._operations):
            box = box.resized(operation.axis, operation.length_in)
        in_flight = list(itertools.islice(sources, len(work.sources) - sum(item.loads for item in maps)))
        ends_in_copy = self._ends_in_copy(targets[:kept])
        chain, stores = Chain(in_flight, box, self._processor, padded=not ends_in_copy), iter(targets[kept:])
        for item in work.body:
            if isinstance(item, Mapping):
                chain.apply(
                    item, list(itertools.islice(sources, item.loads)), list(itertools.islice(stores, item.stores))
                )
            elif isinstance(item, Operation) and self._by_library:
                chain.call_library(item)
            elif isinstance(item, Operation):
                transform_long_lines(chain, item) if item in self._long else chain.transform(item)
        if ends_in_copy and (chain.links or self._copies_rows):
            chain.materialize(chain.order, overwrites=True)
        chain.finish(targets[:kept])
        return chain

    def _ends_in_copy(self, targets: Sequence[View]) -> bool:
        """Whether a block's last transform should stay in a dense buffer, from which its results can stream."""
        if not (targets and self._operations) or self._long or self._by_library:
            return False
        return self._copies_rows or all(columns_stream_by_copy(view, self._operations[-1].axis) for view in targets)

    def _as_one_sweep(self, work: Sweep) -> Sweep | None:
        lengths = {operation.axis: operation.length for operation in self._operations}
        too_large = len(lengths) > 1 and math.prod(lengths.values()) > MOST_TILE_ELEMENTS
        if self._long or (self._by_library and lengths) or too_large:
            return None
        first, *others = self._chain(work).links
        return first if isinstance(first, Sweep) and not others else None

    def _in_blocks(self, work: Sweep, region: Box, block: dict[int, int]) -> list[Integers]:
        """Returns an item for each block if each thread can take whole ones. Otherwise they share every sweep."""
        extents = tuple(block.get(axis, extent) for axis, extent in enumerate(region.shape))
        first = Box(region.lower, tuple(low + extent for low, extent in zip(region.lower, extents, strict=True)))
        counts = [whole // extent for whole, extent in zip(region.shape, extents, strict=True)]
        steps = tuple(extent * (count > 1) for extent, count in zip(extents, counts, strict=True))
        corners, volume = _grid(counts, np.diag(steps)), first.volume
        chain = self._chain(work.within(first))
        starts = list(itertools.accumulate(map(round_up, chain.buffer_sizes), initial=0))
        if shared := self._by_library or self._is_worth_sharing(len(corners), volume * self._itemsize):
            self._shared_bytes = max(self._shared_bytes, starts[-1])
        else:
            self._own_buffer_bytes = max(self._own_buffer_bytes, starts[-1])
        base, offset = (SCRATCH, 0) if shared else (OWN_SCRATCH, -HEADER_BYTES - starts[-1])
        match chain.links:
            case [Sweep() as one, Sweep() as other, *_] if not shared and not self._long:
                chain.links[1] = with_next_planes(one, other, steps)
        place = partial(_placed, starts, base, offset)
        links = [
            link._replace(source=place(link.source), target=place(link.target))
            if isinstance(link, LibraryCall)
            else self._tasks(link.with_views(place), steps, shared)
            for link in chain.links
        ]
        if not shared:
            tasks = [each for link in links if isinstance(link, list) for each in link]
            words = np.concatenate([each.words.ravel() for each in tasks])
            return [words + corners @ np.concatenate([np.tile(each.moves, len(each.words)) for each in tasks], axis=1)]
        for corner, link in itertools.product(corners, links):
            if isinstance(link, list):
                self.actions.append(self._job([each.words + corner @ each.moves for each in link], volume))
            else:
                self.actions.append(link)
        return []

    def _is_worth_sharing(self, blocks: int, size: int) -> bool:
        threads = _threads_for(size, self.threads)
        together = SHARING_FACTOR * size / threads + SHARING_BYTES * (threads + 2)
        return blocks * together < -(-blocks // self.threads) * size

    def _job(self, items: Sequence[Integers], elements: int) -> Job:
        """Each row of the arrays is an item."""
        words = np.concatenate([each.ravel() for each in items])
        sizes = np.repeat([each.shape[1] for each in items], [len(each) for each in items])
        self._owned.append(words)
        self._items += len(sizes)
        starts = host_address(words) + 8 * np.append(0, np.cumsum(sizes))
        return Job(starts, elements * self._itemsize, self._items - len(sizes))

    def _tasks(self, sweep: Sweep, block_steps: Shape, shared: bool) -> list[_Tasks]:
        """With `shared`, the tasks are small enough to be items."""
        size = sweep.box.volume * self._itemsize
        item_bytes = min(MOST_ITEM_BYTES, size // (ITEMS_PER_THREAD * self.threads) if self.threads > 1 else size)
        item_bytes = max(item_bytes, LEAST_THREAD_BYTES // 4) if shared else sys.maxsize
        found: list[_Tasks] = []
        for cell in cells(sweep.box, sweep.views, sweep.axes):
            for part, tiling in tiled_parts(sweep.within(cell), self._processor):
                found.append(self._tiled(part, tiling, block_steps, item_bytes, self._narrowed(part, tiling, shared)))
        return found

    def _narrowed(self, sweep: Sweep, tiling: Tiling, shared: bool) -> Processor:
        """Returns the processor with half its vectors, if whole ones would leave threads idle."""
        processor, rows = self._processor, math.prod(each.extent for each in tiling.outer)
        threads = _threads_for(sweep.box.volume * self._itemsize, self.threads)
        whole, half = (-(rows * (-tiling.lanes.extent // lanes) // threads) for lanes in (self.lanes, self.lanes // 2))
        is_faster = shared and threads > 1 and half * HALF_COST < whole
        return processor.halved() if is_faster and can_halve(sweep, processor) and not tiling.lengthwise else processor

    def _tiled(self, sweep: Sweep, tiling: Tiling, block_steps: Shape, item_bytes: int, widest: Processor) -> _Tasks:
        columns, along = Columns(sweep), tiling.lanes
        sweep = sweep if tiling.lengthwise else marked_for_tiles(sweep, columns, along, widest)
        target = (sweep.targets or sweep.sources)[0]
        moves = columns.between_blocks(sweep.folding, len(block_steps))
        to_blocks = [tuple((row * step).tolist()) for row, step in zip(moves, block_steps, strict=True) if step]
        # What follows a lone row, and is prefetched, is the next block's.
        rows, *outer = tiling.outer or [Dimension(1, to_blocks[-1] if to_blocks else columns.along(0, 0))]
        strides = np.array([*(each.strides for each in (rows, *outer)), *to_blocks])

        def on_cache_lines(first_lane: int, column: int, offset: Any) -> Any:
            start = offset + first_lane * along.strides[column]
            return (start % CACHE_LINE == 0) & ~(strides[:, column] % CACHE_LINE).any()

        elements = math.prod(tiling.extents.values()) * math.prod(target.box.shape[axis] for axis in sweep.axes)
        if way := tiling.lengthwise:
            width = tile_width(way.height, along.extent, way.lines)
            spans = [(*span, widest) for span in _wide_and_rest(0, along.extent, width, way.lines)]
        else:
            width = tile_width(elements, along.extent, widest.vector_bytes // sweep.real.itemsize)
            if widest == self._processor:  # since half vectors are there to give more tiles
                least = least_width(sweep, columns, along, elements, self.lanes)
                width = max(width, min(least, along.extent // self.lanes))
            spans = _spans(sweep, columns, along, width, widest, on_cache_lines)
        lines = max(1, item_bytes // (elements * self._itemsize))
        rows_each, tasks = min(max(1, lines // along.extent), rows.extent), []
        for first, count, vectors, processor in spans:
            lanes = way.lines if way else processor.vector_bytes // sweep.real.itemsize
            tile_lanes = vectors * lanes
            span = along._replace(extent=count)
            spaced_reals = lanes // 4 * processor.has("avx512f")
            geometry = Geometry(
                tiling.extents, vectors, first, span, rows, partial(on_cache_lines, first), spaced_reals, lanes, way
            )
            self._owned.append(routine := LinkedRoutine(sweep, columns, geometry, processor))
            self._tile_bytes = max(self._tile_bytes, routine.scratch_bytes)
            lanes_each = min(round_up(lines, tile_lanes), count)
            counts = [*(each.extent for each in reversed(outer)), -(-rows.extent // rows_each), -(-count // lanes_each)]
            steps = np.zeros((len(counts), 2 + len(along.strides)), np.int64)
            steps[:, 2:] = [*(each.strides for each in reversed(outer)), rows.strides, along.strides]
            steps[-2, 1], steps[-1, 0] = 1, 1
            steps[-2:] *= [[rows_each], [lanes_each]]
            places, size = _grid(counts, steps), len(TASK) + len(along.strides)
            words = np.empty((len(places), size), np.int64)
            words[:, : len(TASK)] = records.filled(
                TASK, size=8 * size, steps=routine.address, tile_lanes=tile_lanes, vector_lanes=lanes
            )
            words[:, TASK["lanes"] // 8] = np.minimum(lanes_each, count - places[:, 0])
            words[:, TASK["rows"] // 8] = np.minimum(rows_each, rows.extent - places[:, 1])
            words[:, len(TASK) :] = places[:, 2:] + np.multiply(first, along.strides)
            tasks.append(words.reshape(-1, counts[-1], size))
        # The spans of the same rows follow each other, while the cache lines that they share are still at hand.
        return _Tasks(np.hstack(tasks).reshape(-1, size), np.pad(moves, [(0, 0), (len(TASK), 0)]))


def _spans(
    sweep: Sweep,
    columns: Columns,
    along: Dimension,
    width: int,
    processor: Processor,
    on_cache_lines: Callable[[int, int, int], bool],
) -> list[tuple[int, int, int, Processor]]:
    """Splits the lanes into spans: each a first lane, a count, the width of its tiles in vectors, and whose those are.

    Streaming stores need a first span that ends on a cache line, and a wide tile must have all of its lanes.
    """
    target, lanes = (sweep.targets or sweep.sources)[0], processor.vector_bytes // sweep.real.itemsize
    column, head = columns.of(target.main), 0
    if target.streams and along.strides[column] == target.stored.itemsize and along.extent >= 4 * lanes:
        heads = range(CACHE_LINE // target.stored.itemsize)
        head = next(
            (lane for lane in heads if on_cache_lines(lane, column, target.main.offset + target.misalignment)), 0
        )
        width = min(width, (along.extent - head) // lanes)
        width = max(width, CACHE_LINE // (lanes * target.stored.itemsize))
    last = last_lines(along.extent, sweep, processor)
    rest = along.extent - head - last
    spans = [(0, head, 1)] * bool(head) + _wide_and_rest(head, rest, width, lanes)
    return [(*span, processor) for span in spans] + [(head + rest, last, 1, processor.halved())] * bool(last)


def _wide_and_rest(first: int, count: int, width: int, lanes: int) -> list[tuple[int, int, int]]:
    """The span of whole wide tiles and that of the lines left over, where they are not empty."""
    wide = count - count % (width * lanes) if width > 1 else count
    return [span for span in ((first, wide, width), (first + wide, count - wide, 1)) if span[1]]


def block_extents(
    box: Box, operations: Sequence[Operation], long: set[Operation], order: Order, itemsize: int, lanes: int, least: int
) -> dict[int, int]:
    """The extents along the batch axes of a block that holds whole lines, and enough of them to fill the lanes."""
    lengths = {operation.axis: box.shape[operation.axis] for operation in operations}
    elements, extents = math.prod(lengths.values()), {}
    longest = max((lengths[each.axis] for each in operations if each not in long), default=1)
    for axis in reversed(order):
        if axis not in lengths:
            extent = box.shape[axis]
            wanted = max(-(-least // (elements * itemsize)), -(-2 * lanes * longest // elements))
            if axis == order[-1] or extent * elements < 4 * lanes * longest:
                wanted = round_up(wanted, lanes)
            extents[axis] = extent if extent < 1.5 * wanted else wanted
            elements *= extents[axis]
    return extents


def _grid(counts: Sequence[int], steps: Integers) -> Integers:
    """All sums of fewer than `counts[i]` times row i of `steps`, with the last changing fastest."""
    points = np.zeros((1, steps.shape[1]), np.int64)
    for count, step in zip(counts, steps, strict=True):
        points = (points[:, None] + np.arange(count)[:, None] * step).reshape(-1, len(step))
    return points


def _placed(starts: Sequence[int], base: int, offset: int, view: View) -> View:
    """Puts a view's buffers in the scratch memory."""
    return view._replace(
        pieces=tuple(
            piece._replace(base=base, offset=offset + starts[FIRST_BUFFER - piece.base] + piece.offset)
            if piece.base <= FIRST_BUFFER
            else piece
            for piece in view.pieces
        )
    )
