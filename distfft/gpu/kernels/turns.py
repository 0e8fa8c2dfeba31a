"""Where a fused function's transforms turn round, and how a block of threads takes on their lines there."""

from functools import cache
from typing import NamedTuple

from distfft.codegen.butterflies import divisors, prime_factors, radices_of
from distfft.geometry.strides import round_up
from distfft.planner.problem import Operation

LARGEST_PRIME = 13
# By the size of a complex number: the largest butterfly that registers hold.
LARGEST_RADIX = {8: 32, 16: 16}
# The last butterflies of all fields are in a thread's registers together, and may take this much of them.
LARGEST_LAST_RADIX, MOST_MAPPED_BYTES = 4, 192
WARP, BANK_BYTES = 32, 128
# Lines that lie across memory are taken side by side, in runs of this many bytes if they fit, and no fewer.
WIDE_RUN, NARROW_RUN = 128, 32
# Other lines make blocks of about this much shared memory.
USUAL_SHARED_BYTES = 24 * 1024
# What one multiprocessor takes on. Each thread then has 128 registers, and enough L1 cache is left for the loads.
THREADS, MOST_BLOCKS, SHARED_BYTES, RESERVED_BYTES = 512, 4, 196 * 1024, 1024
# A small box is spread over this many, with no fewer points for a thread.
MULTIPROCESSORS, LEAST_POINTS = 128, 6


class Turn(NamedTuple):
    """The operation by which fields arrive at a map, and how many arrive and depart."""

    operation: Operation
    arrivals: int
    departures: int
    lines: int  # of each field
    across: bool  # neighbouring lines lie closer in memory than a line's neighbouring points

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
    """How a block takes on the lines of a turn."""

    radices: tuple[int, ...]  # the first next to global memory, and the last next to the map
    lines: int
    threads: int
    resident: int  # blocks on one multiprocessor
    pitches: tuple[int, int]  # the slots of a row, and of a line
    swizzle: int  # as in merged.hpp
    shared_bytes: int


def can_turn(operation: Operation) -> bool:
    return operation.is_fourier and max(prime_factors(operation.length), default=1) <= LARGEST_PRIME


def block_shape(turn: Turn, shared_limit: int, *, is_light: bool = False) -> BlockShape | None:
    """Returns None if too few lines fit. A light map leaves registers for a last butterfly and one more block."""
    line_bytes = turn.fields * turn.points * turn.itemsize
    if line_bytes > shared_limit:
        return None
    most_last = min(LARGEST_LAST_RADIX, MOST_MAPPED_BYTES // (turn.fields * turn.itemsize)) * is_light
    radices = _radices(turn.points, LARGEST_RADIX[turn.itemsize], turn.is_halved, max(most_last, 1))
    wide, narrow = (run // turn.itemsize if turn.across else 1 for run in (WIDE_RUN, NARROW_RUN))
    lines = 2 ** max(wide, USUAL_SHARED_BYTES // line_bytes).bit_length() // 2
    while lines > (2 * narrow if turn.across else 1) and turn.lines < lines * MULTIPROCESSORS:
        lines //= 2
    while (shape := _shape(turn, radices, lines, is_light)).shared_bytes > shared_limit:
        if (lines := lines // 2) < min(narrow, turn.lines):
            return None
    return shape


def _shape(turn: Turn, radices: tuple[int, ...], lines: int, is_light: bool) -> BlockShape:
    rows, span = radices[0], turn.points // radices[0]
    banks = max(1, BANK_BYTES // (turn.itemsize * (lines if turn.across else 1)))
    pitch, swizzle = (span, banks - 1) if turn.across and span % banks == 0 else (span | 1, 0)
    pitches = pitch, rows * pitch + (not turn.across and rows % banks == 0)
    size = turn.fields * lines * pitches[1] * turn.itemsize
    queued = -(-turn.lines // (lines * MULTIPROCESSORS))
    resident = max(1, min(SHARED_BYTES // (size + RESERVED_BYTES), MOST_BLOCKS + is_light, queued))
    useful = round_up(-(-turn.fields * lines * turn.points // LEAST_POINTS), WARP)
    threads = min(THREADS // min(resident, MOST_BLOCKS) // WARP * WARP, useful)
    # Reductions end with a double for each thread in the same memory.
    return BlockShape(radices, lines, threads, resident, pitches, swizzle, max(size, 8 * threads))


@cache
def _radices(points: int, largest: int, is_halved: bool, most_last: int) -> tuple[int, ...]:
    """The fewest stages. A real line's first takes two butterflies at once, and wastes one in each line."""

    def cost(radices: tuple[int, ...]) -> tuple[float, ...]:
        first, *middle, last = radices
        if not is_halved:
            return len(middle), last, sum(radices), -first
        return len(middle) + (2 * first > largest) + (first**2 > points // 2), max(radices), last, -first

    choices = (
        (first, *(radices_of(rest, largest) if (rest := points // first // last) > 1 else ()), last)
        for first in divisors(points)
        for last in divisors(points // first)
        if first <= largest and last <= most_last
    )
    return min(choices, key=cost)
