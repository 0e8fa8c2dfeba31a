"""The compiled loop that runs a pass: for each block, each axis and each tile, load, transform and store.

A tile is a few whole lines. They are gathered into contiguous rows unless they already lie that way, so the engine
and the callbacks only ever see contiguous lines in cache.
"""

from typing import Any

from numba import from_dtype, int32, int64

from distfft.cpu.intrinsics import address_of, call, drain_stores, move, pointer, stack_integers
from distfft.cpu.jobs import MAX_AXES, PASS, SWEEP
from distfft.cpu.mover import CACHED, COLD_SOURCE, COLD_TARGET, Integers, copy_box, fetch_line, native, stream_run

Record = Any
POLL_BYTES = 2**19
_PASS, _SWEEP, _SWEEP_BYTES = from_dtype(PASS), from_dtype(SWEEP), SWEEP.itemsize


@native
def run_pass(address: int, source_array: int, load_parameters: int, target_array: int, store_parameters: int) -> int:
    """The arrays are the caller's, or 0 at an end in plan memory. Returns the engine's status."""
    job = pointer(address, _PASS)
    _bind(_sweep(job, 0).source, source_array, load_parameters)
    _bind(_sweep(job, job.sweep_count - 1).target, target_array, store_parameters)
    ndim = job.ndim
    lower, upper = stack_integers(MAX_AXES), stack_integers(MAX_AXES)
    for axis in range(ndim):
        lower[axis] = job.lower[axis]
    while True:
        for axis in range(ndim):
            upper[axis] = min(lower[axis] + job.block[axis], job.upper[axis])
        for number in range(job.sweep_count):
            status = _run_sweep(job, _sweep(job, number), ndim, lower, upper)
            if status:
                job.failed_sweep = number
                return status
        if not _advance(lower, job.lower, job.upper, job.block, job.order, ndim):
            drain_stores()
            return 0


@native
def _sweep(job: Record, number: int) -> Record:
    return pointer(job.sweeps + number * _SWEEP_BYTES, _SWEEP)


@native
def _bind(end: Record, array: int, parameters: int) -> None:
    if array:
        pointer(end.segments, int64)[0] = array
        end.parameters = parameters


@native
def _advance(corner: Integers, lower: Integers, upper: Integers, step: Integers, order: Integers, ndim: int) -> bool:
    """Moves a corner to the next part of a box. False after the last."""
    for position in range(ndim):
        axis = order[position]
        corner[axis] += step[axis]
        if corner[axis] < upper[axis]:
            return True
        corner[axis] = lower[axis]
    return False


@native
def _run_sweep(job: Record, sweep: Record, ndim: int, lower: Integers, block_upper: Integers) -> int:
    _follow_block(sweep.source, ndim, lower)
    _follow_block(sweep.target, ndim, lower)
    corner, extent, upper = stack_integers(MAX_AXES), stack_integers(MAX_AXES), stack_integers(MAX_AXES)
    for axis in range(ndim):
        corner[axis] = lower[axis]
        upper[axis] = sweep.lengths[axis] if sweep.lengths[axis] else block_upper[axis]
    while True:
        for axis in range(ndim):
            extent[axis] = min(sweep.tile[axis], upper[axis] - corner[axis])
        status = _run_tile(sweep, ndim, corner, extent)
        if job.poll:
            _poll(job, sweep.source.itemsize, extent)
        if status or not _advance(corner, lower, upper, sweep.tile, sweep.order, ndim):
            return status


@native
def _poll(job: Record, size: int, extent: Integers) -> None:
    for axis in range(job.ndim):
        size *= extent[axis]
    job.unpolled += size
    if job.unpolled >= POLL_BYTES:
        job.unpolled = 0
        call(job.poll, (0,))


@native
def _follow_block(end: Record, ndim: int, lower: Integers) -> None:
    if end.is_block:
        segment = pointer(end.segments, int64)
        for axis in range(ndim):
            segment[1 + axis] = lower[axis]


@native
def _run_tile(sweep: Record, ndim: int, corner: Integers, extent: Integers) -> int:
    source, target = sweep.source, sweep.target
    reads, writes = stack_integers(MAX_AXES), stack_integers(MAX_AXES)
    length_in = extent[sweep.axis]
    read_from = _find_lines(sweep, source, ndim, corner, extent, reads)
    length_out = extent[sweep.axis] = sweep.length_out if sweep.engine else length_in
    write_to = _find_lines(sweep, target, ndim, corner, extent, writes)
    extent[sweep.axis] = length_in
    copying = not (sweep.engine or source.kernel or target.kernel)
    if copying and write_to != target.rows and not target.cold:
        _copy_segments(source, ndim, corner, extent, write_to, writes, True)
        return 0
    if source.tile_kernel:
        _call_on_tile(sweep, source, corner, extent, reads)
    elif read_from == source.rows:
        _copy_segments(source, ndim, corner, extent, read_from, reads, True)
    if copying:
        _copy_segments(target, ndim, corner, extent, read_from, reads, False)
        return 0
    extent[sweep.axis] = length_out
    status = _run_lines(sweep, ndim, corner, extent, length_in, read_from, reads, write_to, writes)
    if target.tile_kernel and not status:
        _call_on_tile(sweep, target, corner, extent, writes)
    elif write_to == target.rows and not status:
        _copy_segments(target, ndim, corner, extent, write_to, writes, False)
    return status


@native
def _call_on_tile(sweep: Record, end: Record, corner: Integers, extent: Integers, strides: Integers) -> None:
    lower, counts, steps = address_of(corner), address_of(extent), address_of(strides)
    call(end.tile_kernel, (end.rows, steps, lower, counts, sweep.axis, end.across, end.parameters))


@native
def _find_lines(sweep: Record, end: Record, ndim: int, corner: Integers, extent: Integers, strides: Integers) -> int:
    """The address of the tile's first line, in one of the segments if it can be used there, else in scratch."""
    for number in range(end.segment_count if end.direct else 0):
        segment = pointer(end.segments + 8 * number * (1 + 3 * ndim), int64)
        address = segment[0]
        usable = segment[1 + 2 * ndim + sweep.axis] == end.itemsize
        for axis in range(ndim):
            inset = corner[axis] - segment[1 + axis]
            usable = usable and inset >= 0 and corner[axis] + extent[axis] <= segment[1 + ndim + axis]
            strides[axis] = segment[1 + 2 * ndim + axis]
            address += inset * strides[axis]
        if usable:
            return address
    stride = sweep.pitch
    for position in range(ndim):
        axis = sweep.order[position]
        if axis == sweep.axis:
            strides[axis] = end.itemsize
        else:
            strides[axis] = stride
            stride *= extent[axis]
    return end.rows


@native
def _copy_segments(
    end: Record, ndim: int, corner: Integers, extent: Integers, lines: int, strides: Integers, gather: bool
) -> None:
    """Copies between a tile's lines and each segment that holds a part of it."""
    counts, reads, writes = stack_integers(MAX_AXES), stack_integers(MAX_AXES), stack_integers(MAX_AXES)
    in_segment, in_lines = (reads, writes) if gather else (writes, reads)
    cold = CACHED if not end.cold else COLD_SOURCE if gather else COLD_TARGET
    for number in range(end.segment_count):
        segment = pointer(end.segments + 8 * number * (1 + 3 * ndim), int64)
        segment_address, lines_address = segment[0], lines
        for axis in range(ndim):
            low = max(corner[axis], segment[1 + axis])
            counts[axis] = min(corner[axis] + extent[axis], segment[1 + ndim + axis]) - low
            if counts[axis] <= 0:
                break
            in_segment[axis], in_lines[axis] = segment[1 + 2 * ndim + axis], strides[axis]
            segment_address += (low - segment[1 + axis]) * in_segment[axis]
            lines_address += (low - corner[axis]) * in_lines[axis]
        else:
            source, target = (segment_address, lines_address) if gather else (lines_address, segment_address)
            copy_box(source, target, ndim, counts, reads, writes, end.itemsize, cold)


@native
def _run_lines(
    sweep: Record,
    ndim: int,
    corner: Integers,
    extent: Integers,
    length_in: int,
    read_from: int,
    reads: Integers,
    write_to: int,
    writes: Integers,
) -> int:
    """Takes each group of lines through the load kernel, the engine and the store kernel, those that there are."""
    source, target = sweep.source, sweep.target
    loading, storing = stack_integers(MAX_AXES), stack_integers(MAX_AXES)  # each cursor's global index
    lines = 1
    for axis in range(ndim):
        loading[axis] = storing[axis] = corner[axis]
        lines *= 1 if axis == sweep.axis else extent[axis]
    fetching = source.cold and read_from != source.rows and ndim > 1
    # A finished line is streamed out at once, while it is in the nearest cache, and drains during the next FFT.
    streaming = target.cold and write_to != target.rows
    length_out = extent[sweep.axis]
    for first in range(0, lines, sweep.group):
        count = min(sweep.group, lines - first)
        current, output = read_from, target.rows if streaming else write_to
        if source.kernel or sweep.pads:
            current = source.kernel_rows if sweep.engine or target.kernel else output
        for line in range(count):
            if fetching:
                fetch_line(read_from, length_in * source.itemsize, reads[sweep.order[1]])
            if source.kernel:
                into = current + line * sweep.pitch
                call(source.kernel, (read_from, into, length_in, address_of(loading), sweep.axis, source.parameters))
            if sweep.pads:
                _pad(sweep, current + line * sweep.pitch if source.kernel else read_from, current + line * sweep.pitch)
            if sweep.zeroed_first:
                _zero(current + line * sweep.pitch + sweep.zeroed_first, sweep.zeroed_first)
                _zero(current + line * sweep.pitch + sweep.zeroed_last, sweep.zeroed_first)
            read_from += _next_line(sweep, ndim, loading, corner, extent, reads)
        if sweep.engine:
            transformed = target.kernel_rows if target.kernel or sweep.trims else output
            status = call(sweep.engine, (sweep.handle, current, transformed))
            if status:
                return status
            current = transformed
        for line in range(count):
            row = current + line * sweep.pitch
            if sweep.trims:
                into = row if target.kernel or streaming else write_to
                _trim(sweep, row, into)
                row = into
            if target.kernel:
                into = output if streaming else write_to
                call(target.kernel, (row, into, length_out, address_of(storing), sweep.axis, target.parameters))
                row = into
            if streaming:
                stream_run(row, write_to, length_out * target.itemsize)
            write_to += _next_line(sweep, ndim, storing, corner, extent, writes)
    return 0


@native
def _trim(sweep: Record, full: int, truncated: int) -> None:
    """The two may be the same line."""
    if truncated != full:
        move(full, truncated, sweep.head)
    move(full + sweep.full - sweep.tail, truncated + sweep.truncated - sweep.tail, sweep.tail)


@native
def _pad(sweep: Record, truncated: int, full: int) -> None:
    move(truncated + sweep.truncated - sweep.tail, full + sweep.full - sweep.tail, sweep.tail)
    if truncated != full:
        move(truncated, full, sweep.head)
    for word in range(sweep.head // 4, (sweep.full - sweep.tail) // 4):
        pointer(full, int32)[word] = 0


@native
def _next_line(sweep: Record, ndim: int, index: Integers, corner: Integers, extent: Integers, strides: Integers) -> int:
    """Moves a cursor to the tile's next line, and returns how far its address moves."""
    distance = 0
    for position in range(ndim):
        axis = sweep.order[position]
        if axis != sweep.axis:
            if index[axis] + 1 < corner[axis] + extent[axis]:
                index[axis] += 1
                return distance + strides[axis]
            distance -= (extent[axis] - 1) * strides[axis]
            index[axis] = corner[axis]
    return distance


@native
def _zero(address: int, size: int) -> None:
    pointer(address, int32)[0] = 0
    pointer(address + size - 4, int32)[0] = 0
