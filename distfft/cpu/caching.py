"""Fits a pass to the caches: which of its views are prefetched, stream or overflow, and how wide its tiles are."""

import math
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from distfft.cpu import jit
from distfft.cpu.jit import Processor
from distfft.cpu.loops import CROWDING_STRIDE
from distfft.cpu.sweeps import Sweep, View
from distfft.cpu.tilings import Columns, Dimension
from distfft.geometry.dtypes import parts_in
from distfft.geometry.strides import CACHE_LINE, CACHE_WAY
from distfft.planner.problem import Operation

# An array is prefetched unless this many of its size fit in the caches that its cores have to themselves.
ARRAYS_IN_CACHE = 5
# Except on an early Zen, a store goes past the caches once the array is this many times its cores' own.
STREAMS_FROM = 6
# Two vectors of longer lines overflow the first cache by too much, unless memory is what limits them.
WIDE_ELEMENTS = 256
# So many rows have left the first cache by the time that a tile stores over them.
TALL_ROWS = 256
# The next pass may find a smaller array in the shared cache, and a block of longer rows leaves a core's own.
COPIED_FROM_BYTES, MOST_COPIED_ROW_BYTES = 20 * 2**20, 2**14
# A smaller array stays in the shared cache, which delivers short runs well enough.
FAR_BYTES = 12 * 2**20
# About what each of a tile's rows takes of a core's cache, with the next tile's.
ROW_BYTES = 512
# A tile takes this much of each row that overflows, in at most that many vectors.
RUN_BYTES, MOST_WIDTH = 256, 8


@cache
def cache_sizes() -> tuple[int, int]:
    """The bytes in a core's own cache, and in the last level."""
    sizes = {2: 2**20, 3: 2**25}
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"):
        sizes[int(folder.with_name("level").read_text())] = int(folder.read_text().strip("K\n")) * 1024
    return sizes[2], sizes[3]


def is_cold(size: int, threads: int) -> bool:
    return size > cache_sizes()[0] * threads // ARRAYS_IN_CACHE


def is_streamed(size: int, threads: int, ranks_on_node: int) -> bool:
    """Whether an array of that many bytes would leave the caches before it is read again."""
    own, shared = cache_sizes()
    outgrows_own = size > STREAMS_FROM * own * threads and not jit.processor().is_early_zen
    return outgrows_own or size > shared // (2 * ranks_on_node)


def streams_in_place(operations: Sequence[Operation]) -> bool:
    """Whether a pass with these transforms should stream over its own input, which only pays on Zen 5."""
    is_tall = len(operations) == 1 and operations[0].length >= TALL_ROWS
    return is_tall and jit.processor().name == "znver5"


def with_rows_last(work: Sweep) -> Sweep:
    """Sorts a pass's plain complex transforms, if the last would otherwise store columns that crowd the cache."""
    places = [place for place, item in enumerate(work.body) if isinstance(item, Operation)]
    operations = [item for item in work.body if isinstance(item, Operation) and item.kind == "fft" and item.is_plain]
    if not (work.targets and places) or not len(operations) == len(work.axes) == places[-1] - places[0] + 1:
        return work
    target = work.targets[0]
    # Columns that come from memory are prefetched a whole block ahead, which needs room.
    size = math.prod(each.length for each in operations) * target.computed.itemsize
    if target.main.strides[operations[-1].axis] % CROWDING_STRIDE or (target.streams and 2 * size >= cache_sizes()[0]):
        return work
    operations.sort(key=lambda each: target.order.index(each.axis))
    return work._replace(body=(*work.body[: places[0]], *operations, *work.body[places[-1] + 1 :]))


def columns_stream_by_copy(view: View, axis: int) -> bool:
    """Whether a block's columns along that axis start within cache lines, while its runs of whole rows do not."""
    piece, run = view.main, view.stored.itemsize
    if not view.streams or view.cpp or axis == view.order[-1] or piece.strides[axis] % CACHE_LINE == 0:
        return False
    for each in reversed(view.order):
        run *= piece.box.shape[each] if piece.strides[each] == run else 1
    between_runs = [stride for stride in piece.strides if stride >= run] or [run]
    return piece.strides[axis] < run and not any(step % CACHE_LINE for step in between_runs)


def rows_stream_by_copy(work: Sweep) -> bool:
    """Whether a pass only transforms rows, into a large dense array in which they start within cache lines."""
    match [item for item in work.body if isinstance(item, Operation)], work.targets:
        case [Operation(is_fourier=True) as operation], [view] if view.streams and not view.cpp:
            size = view.stored.itemsize
            row = view.box.shape[operation.axis] * size
            pitches = [stride for stride in view.main.strides if stride > size and stride % CACHE_LINE]
            suits = view.has_dense_lines(operation.axis) and pitches == [row] and row <= MOST_COPIED_ROW_BYTES
            # Other transforms take so long that reading the target first costs nothing.
            is_quick = (operation.is_real and not operation.inverse) or view.stored.char == "D"
            return suits and is_quick and view.box.volume * size > COPIED_FROM_BYTES
    return False


def marked_for_tiles(sweep: Sweep, columns: Columns, along: Dimension, processor: Processor) -> Sweep:
    """Marks the views that overflow, and stops those from streaming that would do it slowly."""

    def marked(view: View) -> View:
        stride = along.strides[columns.of(view.main)]
        return view._replace(
            streams=view.streams and _streams_well(view, sweep, stride, processor),
            overflows=processor.is_early_zen and stride == view.stored.itemsize and _overflows(view, sweep),
        )

    return sweep.with_views(marked)


def least_width(sweep: Sweep, columns: Columns, along: Dimension, elements: int, lanes: int) -> int:
    """A tile takes several vectors if its rows overflow or are crowded, or if one would be part of a cache line."""
    if sizes := [view.stored.itemsize for view in sweep.views if view.overflows]:
        return min(RUN_BYTES // (lanes * max(sizes)), MOST_WIDTH)
    direct = [
        view for view in sweep.views if view.cold and along.strides[columns.of(view.main)] == view.stored.itemsize
    ]
    crowded = [view for view in direct if _is_crowded(view, sweep)]
    if any(view.streams for view in sweep.views):
        is_wide = elements > WIDE_ELEMENTS // 2 and any(view.streams for view in crowded)
    else:
        is_wide = elements <= WIDE_ELEMENTS and bool(crowded)
    return 2 if is_wide or (sweep.axes and any(lanes * view.stored.itemsize < CACHE_LINE for view in direct)) else 1


def _streams_well(view: View, sweep: Sweep, lane_stride: int, processor: Processor) -> bool:
    """Whether each store would fill a cache line.

    An early Zen streams parts of one well when it transposes, but nothing well if a turn's stores share few sets.
    """
    lanes, is_zen = processor.vector_bytes // sweep.real.itemsize, processor.is_early_zen
    if lane_stride != view.stored.itemsize:
        run = lanes * view.stored.itemsize // parts_in(view.stored)
        return lanes * lane_stride % CACHE_WAY > 0 if is_zen else run >= CACHE_LINE
    shares_sets = any(view.box.shape[axis] * view.main.strides[axis] % CACHE_WAY == 0 for axis in sweep.axes)
    return not sweep.axes or (lanes * lane_stride >= CACHE_LINE and not (is_zen and shares_sets))


def _overflows(view: View, sweep: Sweep) -> bool:
    """Whether its rows come from memory, and are too many or too crowded for a core's cache."""
    if not view.cold or view.box.volume * view.stored.itemsize <= FAR_BYTES:
        return False
    return any(view.box.shape[axis] * ROW_BYTES > cache_sizes()[0] for axis in sweep.axes) or _is_crowded(view, sweep)


def _is_crowded(view: View, sweep: Sweep) -> bool:
    """Whether its rows lie whole ways of a cache apart, and so share few sets."""
    return any(view.main.strides[axis] % CACHE_WAY == 0 for axis in sweep.axes)
