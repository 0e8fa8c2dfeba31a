"""Copies a strided box, as runs or vector transposes wherever the strides allow."""

from collections.abc import Callable
from typing import Any

from numba import njit

from distfft.cpu.intrinsics import copier, prefetch, stack_integers, touch, transposer
from distfft.cpu.jobs import MAX_AXES
from distfft.geometry.strides import CACHE_LINE

native = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)
Integers = Any  # a pointer to int64, indexed like an array

# Which side of a copy lies outside the cache, if any.
CACHED, COLD_SOURCE, COLD_TARGET = 0, 1, 2
# How much is requested ahead of a strided walk, which hardware does not follow. Further requests would be dropped.
PREFETCH_BYTES = 2048
# A longer line would push itself out of the cache before it is used.
LONGEST_FETCH = 256 * 1024

_copy_1, _copy_2, _copy_4, _copy_8, _copy_16, _copy_64 = (copier(size) for size in (1, 2, 4, 8, 16, 64))
_stream_4, _stream_16, _stream_64 = copier(4, 4), copier(16, 16), copier(64, 32)


@native
def fetch_line(address: int, size: int, stride: int) -> None:
    """Reads a line in order before an FFT reads it out of order, and requests the next to arrive meanwhile."""
    if size <= LONGEST_FETCH:
        for offset in range(0, size, CACHE_LINE):
            touch(address + offset)
        touch(address + size - 1)
        for offset in range(0, min(size, PREFETCH_BYTES), CACHE_LINE):
            prefetch(address + stride + offset)


@native
def _copy_run(source: int, target: int, size: int) -> None:
    """At least a cache line. The C library's memcpy is several times slower at some distances between the two."""
    for done in range(0, size, CACHE_LINE):
        offset = min(done, size - CACHE_LINE)
        _copy_64(source + offset, target + offset)


@native
def stream_run(source: int, target: int, size: int) -> None:
    """Writes past the cache, which saves reading the target first. The target is aligned to 4 bytes."""
    done = 0
    while done < size and (target + done) % 16:
        _stream_4(source + done, target + done)
        done += 4
    while done + 16 <= size and (target + done) % CACHE_LINE:
        _stream_16(source + done, target + done)
        done += 16
    while done + CACHE_LINE <= size:
        _stream_64(source + done, target + done)
        done += CACHE_LINE
    while done + 16 <= size:
        _stream_16(source + done, target + done)
        done += 16
    while done < size:
        _stream_4(source + done, target + done)
        done += 4


def _plane_transposer(itemsize: int) -> Callable[..., None]:
    side = CACHE_LINE // itemsize
    transpose, transpose_streaming = transposer(itemsize, stream=False), transposer(itemsize, stream=True)

    @native
    def transpose_plane(
        source: int, source_pitch: int, target: int, target_pitch: int, rows: int, columns: int, cold: int
    ) -> None:
        """Walks the longer-strided side row by row. A last square overlaps its neighbour rather than being ragged."""
        if cold == COLD_TARGET and (target | target_pitch | rows * itemsize) % CACHE_LINE == 0:
            for start in range(0, columns, side):
                column = min(start, columns - side)
                for row in range(0, rows, side):
                    transpose_streaming(
                        source + row * source_pitch + column * itemsize,
                        source_pitch,
                        target + column * target_pitch + row * itemsize,
                        target_pitch,
                    )
            return
        by_source = abs(source_pitch) > abs(target_pitch) if cold == CACHED else cold == COLD_SOURCE
        outer_count, inner_count = (rows, columns) if by_source else (columns, rows)
        walked, pitch = (source, source_pitch) if by_source else (target, target_pitch)
        ahead = max(side, PREFETCH_BYTES // (inner_count * itemsize))
        for outer_start in range(0, outer_count, side):
            outer = min(outer_start, outer_count - side)
            fetching = cold != CACHED and outer + ahead + side <= outer_count
            for inner_start in range(0, inner_count, side):
                inner = min(inner_start, inner_count - side)
                if fetching:
                    for line in range(side):
                        prefetch(walked + (outer + ahead + line) * pitch + inner * itemsize)
                row, column = (outer, inner) if by_source else (inner, outer)
                transpose(
                    source + row * source_pitch + column * itemsize,
                    source_pitch,
                    target + column * target_pitch + row * itemsize,
                    target_pitch,
                )

    return transpose_plane


_transpose_plane_8, _transpose_plane_16 = _plane_transposer(8), _plane_transposer(16)


@native
def _copy_elements(source: int, source_stride: int, target: int, target_stride: int, count: int, itemsize: int) -> None:
    for _ in range(count):
        if itemsize == 16:
            _copy_16(source, target)
        elif itemsize == 8:
            _copy_8(source, target)
        elif itemsize == 4:
            _copy_4(source, target)
        elif itemsize == 2:
            _copy_2(source, target)
        else:
            _copy_1(source, target)
        source += source_stride
        target += target_stride


@native
def _copy_plane(
    source: int, target: int, counts: Integers, reads: Integers, writes: Integers, itemsize: int, cold: int
) -> None:
    """The first two axes: the target's fastest, then the source's."""
    if reads[0] == itemsize == writes[0] and counts[0] * itemsize >= CACHE_LINE:
        size = counts[0] * itemsize
        streaming = cold == COLD_TARGET and size >= 4 * CACHE_LINE and (target | writes[1] | size) % 4 == 0
        for row in range(counts[1]):
            if streaming:
                stream_run(source + row * reads[1], target + row * writes[1], size)
            else:
                _copy_run(source + row * reads[1], target + row * writes[1], size)
            for offset in range(0, min(size, PREFETCH_BYTES) if cold == COLD_SOURCE else 0, CACHE_LINE):
                prefetch(source + (row + 1) * reads[1] + offset)
    elif reads[1] == itemsize == writes[0] and itemsize >= 8 and min(counts[0], counts[1]) * itemsize >= CACHE_LINE:
        if itemsize == 16:
            _transpose_plane_16(source, reads[0], target, writes[1], counts[0], counts[1], cold)
        else:
            _transpose_plane_8(source, reads[0], target, writes[1], counts[0], counts[1], cold)
    else:
        inner = 0 if counts[0] >= counts[1] else 1
        for row in range(counts[1 - inner]):
            row_source, row_target = source + row * reads[1 - inner], target + row * writes[1 - inner]
            _copy_elements(row_source, reads[inner], row_target, writes[inner], counts[inner], itemsize)


@native
def _swap_axes(counts: Integers, reads: Integers, writes: Integers, first: int, second: int) -> None:
    counts[first], counts[second] = counts[second], counts[first]
    reads[first], reads[second] = reads[second], reads[first]
    writes[first], writes[second] = writes[second], writes[first]


@native
def copy_box(
    source: int, target: int, ndim: int, counts: Integers, reads: Integers, writes: Integers, itemsize: int, cold: int
) -> None:
    """`reads` and `writes` are byte strides. All three arrays are rearranged, and need two spare entries."""
    used = 0
    for axis in range(ndim):
        if counts[axis] > 1:
            _swap_axes(counts, reads, writes, used, axis)
            for place in range(used, 0, -1):
                if abs(writes[place]) < abs(writes[place - 1]):
                    _swap_axes(counts, reads, writes, place, place - 1)
            used += 1
    ndim = min(used, 1)
    for axis in range(1, used):
        last = ndim - 1
        if reads[axis] == reads[last] * counts[last] and writes[axis] == writes[last] * counts[last]:
            counts[last] *= counts[axis]
        else:
            _swap_axes(counts, reads, writes, ndim, axis)
            ndim += 1
    while ndim < 2:
        counts[ndim], reads[ndim], writes[ndim] = 1, itemsize, itemsize
        ndim += 1
    for axis in range(2, ndim):
        if abs(reads[axis]) < abs(reads[1]):
            _swap_axes(counts, reads, writes, 1, axis)

    index = stack_integers(MAX_AXES)
    for axis in range(ndim):
        index[axis] = 0
    while True:
        _copy_plane(source, target, counts, reads, writes, itemsize, cold)
        axis = 2
        while axis < ndim and index[axis] + 1 == counts[axis]:
            source -= index[axis] * reads[axis]
            target -= index[axis] * writes[axis]
            index[axis] = 0
            axis += 1
        if axis == ndim:
            return
        index[axis] += 1
        source += reads[axis]
        target += writes[axis]
