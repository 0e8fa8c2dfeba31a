"""The kernel that ends several transforms along one axis, runs a fused function's map, and begins others."""

import math
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distfft.codegen.butterflies import divisors, prime_factors, radices_of, roots_of_unity, stage_twiddles
from distfft.codegen.cpp import header
from distfft.geometry.box import Box
from distfft.geometry.dtypes import part_of
from distfft.geometry.strides import round_up
from distfft.gpu.ends import End
from distfft.gpu.kernels.launch import MOST_SHARED_BYTES
from distfft.gpu.kernels.lines import butterfly_source, piece_table
from distfft.gpu.kernels.maps import ArrayMap, MapLaunch, cut_of, map_source, offset_source
from distfft.planner.problem import Operation

LARGEST_PRIME = 13
# By the size of a complex number: the largest butterfly that registers hold.
LARGEST_RADIX = {8: 32, 16: 16}
BANK_BYTES = 128
# Lines that lie across memory are taken side by side, in runs of this many bytes if they fit, and no fewer.
WIDE_RUN, NARROW_RUN = 128, 32
# Other lines make blocks of about this much shared memory.
USUAL_SHARED_BYTES = 24 * 1024
# Of a multiprocessor, which leaves each thread 128 registers. A small box is spread over this many of them.
THREADS, MOST_RESIDENT, MULTIPROCESSORS = 512, 4, 128
# The last radix is 1, unless the map has no arrays and its butterflies take no more than this of a thread's registers.
MOST_MAPPED_BYTES = 192


class Turn(NamedTuple):
    """Where transforms turn round: the operation by which fields arrive, and how many arrive and depart."""

    operation: Operation
    arrivals: int
    departures: int
    lines: int  # of each field
    across: bool  # neighbouring lines lie closer in memory than a line's neighbouring points
    has_arrays: bool  # that the map loads or stores

    @property
    def fields(self) -> int:
        return max(self.arrivals, self.departures)

    @property
    def is_halved(self) -> bool:
        return self.operation.is_real and self.operation.length % 2 == 0

    @property
    def points(self) -> int:
        return self.operation.length // (1 + self.is_halved)

    @property
    def itemsize(self) -> int:
        return self.operation.spectrum_dtype.itemsize


class BlockShape(NamedTuple):
    radices: tuple[int, ...]  # the first next to global memory, and the last next to the map
    lines: int
    threads: int
    resident: int  # blocks on one multiprocessor

    def pitch(self, turn: Turn) -> int:
        """An odd one spreads the rows over the banks."""
        return turn.points // self.radices[0] | (not turn.across or self.lines * turn.itemsize < BANK_BYTES)

    def shared_bytes(self, turn: Turn) -> int:
        return max(turn.fields * self.lines * self.radices[0] * self.pitch(turn) * turn.itemsize, 8 * self.threads)


def can_turn(operation: Operation) -> bool:
    return operation.is_fourier and max(prime_factors(operation.length), default=1) <= LARGEST_PRIME


def block_shape(turn: Turn, shared_limit: int) -> BlockShape | None:
    """Returns None if too few lines fit in shared memory."""
    line_bytes = turn.fields * turn.points * turn.itemsize
    if line_bytes > shared_limit:
        return None
    most_last = 1 if turn.has_arrays else MOST_MAPPED_BYTES // (turn.fields * turn.itemsize)
    radices = _radices(turn.points, LARGEST_RADIX[turn.itemsize], turn.is_halved, min(max(most_last, 1), 4))
    lines = max(1, USUAL_SHARED_BYTES // line_bytes, WIDE_RUN // turn.itemsize * turn.across)
    lines, least = 2 ** lines.bit_length() // 2, NARROW_RUN // turn.itemsize if turn.across else 1
    while lines > (least if turn.lines >= least else 1) and (
        BlockShape(radices, lines, THREADS, 1).shared_bytes(turn) > shared_limit
        or (turn.lines < lines * MULTIPROCESSORS and lines > 2 * least * turn.across)
    ):
        lines //= 2
    size = BlockShape(radices, lines, THREADS, 1).shared_bytes(turn)
    resident = max(1, min(MOST_SHARED_BYTES // size, MOST_RESIDENT, -(-turn.lines // (lines * MULTIPROCESSORS))))
    threads = min(THREADS // resident // 32 * 32, round_up(-(-turn.fields * lines * turn.points // 6), 32))
    return BlockShape(radices, lines, threads, resident) if size <= shared_limit else None


@cache
def _radices(points: int, largest: int, is_halved: bool, most_last: int) -> tuple[int, ...]:
    """The fewest stages. A real line's first takes two butterflies at once, and wastes one in each line."""

    def cost(radices: tuple[int, ...]) -> tuple[float, ...]:
        first, *middle, last = radices
        if not is_halved:
            return len(middle), last, sum(radices), -first
        return len(middle) + (2 * first > largest) + (first**2 > points // 2), last, -first

    choices = (
        (first, *(radices_of(rest, largest) if (rest := points // first // last) > 1 else ()), last)
        for first in divisors(points)
        for last in divisors(points // first)
        if first <= largest and last <= most_last
    )
    return min(choices, key=cost)


def merged_launches(turn: Turn, fields: End, work: ArrayMap, shared_limit: int) -> Iterator[MapLaunch]:
    """Yields one for each part of the box in which the fields, the last axis of `fields`, are cut along lines alone."""
    line_axis, field_axis = turn.operation.axis, len(fields.box.shape) - 1
    others = [axis for axis in fields.main.order if axis not in (line_axis, field_axis)]
    if parts := cut_of([fields], others):
        for part in parts:
            yield from merged_launches(turn, fields.along(*part), work.along(*part), shared_limit)
        return
    operation, box, piece = turn.operation, Box(fields.box.lower[:-1], fields.box.upper[:-1]), fields.main
    shape = block_shape(turn, shared_limit)
    assert shape
    blocks = work.grid(-(-math.prod(box.shape[axis] for axis in others) // shape.lines))
    spectrum = operation.untruncated.spectrum_length, *operation.kept, operation.spectrum_length
    space = operation.length, operation.space_length, 0, operation.space_length
    outer, inner = (spectrum, space) if operation.inverse else (space, spectrum)
    is_whole, size = len(fields.pieces) == 1, shape.shared_bytes(turn)
    settings = {
        "BLOCK": shape.threads,
        "GRID": blocks,
        "LEAST_BLOCKS": shape.resident,
        "ARRIVALS": turn.arrivals,
        "DEPARTURES": turn.departures,
        "POINTS": turn.points,
        "LENGTH": operation.length,
        "REAL": operation.is_real,
        "SPECTRAL": not operation.inverse,
        "OUTER_SIDE": ", ".join(map(str, outer)),
        "INNER_SIDE": ", ".join(map(str, inner)),
        "FIRST": shape.radices[0],
        "LATER_RADICES": ", ".join(map(str, shape.radices[1:])),
        "LAST": shape.radices[-1],
        "LINES": shape.lines,
        "PITCH": shape.pitch(turn),
        "ACROSS": turn.across,
        "LINE_AXIS": line_axis,
        "PIECES": 0 if is_whole else box.shape[line_axis],
        "LINE_STRIDE": f"{piece.strides[line_axis] * is_whole}ll",
        "FIELD_STRIDE": f"{piece.strides[field_axis] * is_whole}ll",
    }
    dtype = operation.spectrum_dtype
    types = {"Value": dtype, "Real": part_of(dtype), "Flying": operation.dtype_out, "Stored": fields.dtype}
    source = [
        map_source(work, box, others, settings, turn.arrivals),
        *(f"typedef {each.name} {name};" for name, each in types.items()),
        f"INLINE int64 line_offset(const Place& at) {{ return {offset_source(piece, others * is_whole, 'at')}; }}",
        *map(butterfly_source, sorted(set(shape.radices))),
        header("gpu/kernels/twiddles"),
        header("gpu/kernels/merged"),
    ]
    pieces = None if is_whole else piece_table(fields, (*sorted(others), field_axis, line_axis))
    twiddles = _twiddles(shape.radices, turn).astype(dtype)
    start = piece.offset * is_whole
    yield MapLaunch("\n".join(source), blocks, shape.threads, size, work, box.lower, start, pieces, twiddles)


def _twiddles(radices: tuple[int, ...], turn: Turn) -> NDArray[Any]:
    stages = (stage_twiddles(radix, math.prod(radices[place + 1 :])).ravel() for place, radix in enumerate(radices))
    of_real = roots_of_unity(np.arange(turn.points * turn.is_halved), turn.operation.length)
    return np.concatenate([*stages, [0], of_real])
