"""The ways in which a block of threads can take on its tiles: the radices, the tiles side by side, and the threads."""

import math
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from distfft.codegen.butterflies import operations_in, prime_factors, radices_of, smooth_lengths
from distfft.geometry.strides import round_up
from distfft.gpu.kernels import timing
from distfft.gpu.kernels.launch import RESERVED_SHARED_BYTES, ROOMY_SHARED_BYTES, most_threads
from distfft.gpu.kernels.tiles import Workload, points_of
from distfft.gpu.kernels.timing import WARP, Loop
from distfft.planner.problem import Operation

# By the bytes of a slot: the widest turns to try, and the largest prime whose butterfly registers hold.
WIDTHS = {8: (32, 16, 8), 16: (16, 8), 32: (8,)}
LARGEST_PRIME = {8: 61, 16: 53, 32: 13}
# Up to this prime factor, a convolution never pays.
SMALL_PRIME = 13
# Beside those that hold a thread's values.
SPARE_REGISTERS = 32
# Multiplies the time of tiles that leave no room for gaps, or for the L1 cache.
CRAMPED = 1.5
MOST_BLOCKS, MOST_TURNS = 16, 4096

Radices = tuple[int, ...]


class Shape(NamedTuple):
    cycles: float  # of the whole launch
    radices: tuple[Radices, ...]  # for each operation; with Bluestein's method, their product is above its length
    lines: int  # or planes, side by side
    threads: int
    width: int  # the most complex numbers that a thread holds
    shared_bytes: int  # that the tiles may fill with gaps
    registers: int


def fits(operation: Operation, shared_limit: int, run: int = 0) -> bool:
    """Whether a tile holds one line, or `run` bytes of them side by side."""
    return best_shape(Workload((operation,), max(1, run // operation.dtype.itemsize)), shared_limit) is not None


@lru_cache(maxsize=4096)
def best_shape(work: Workload, shared_limit: int, threads: int | None = None) -> Shape | None:
    """Returns None if one tile does not fit."""
    if work.tile_bytes > shared_limit:
        return None
    ways = {_way(work, width): width for width in WIDTHS[work.slot_bytes]}
    # A turn has a copy of the maps for each of its points, so long ones take the narrowest turns that fit.
    choices = (
        (width * work.has_long_maps, shape)
        for way, width in ways.items()
        for shape in _shapes(work, *way, shared_limit, threads)
    )
    return min(choices, default=(0, None))[1]


def _shapes(
    work: Workload, radices: tuple[Radices, ...], loops: Sequence[Loop], shared_limit: int, given_threads: int | None
) -> Iterator[Shape]:
    slots = (math.prod(own) + (each.kind != "fft") for own, each in zip(radices, work.operations, strict=True))
    size, width = work.beside * math.prod(slots) * work.slot_bytes, max(loop.width for loop in loops)
    registers = width * work.slot_bytes // 4 + SPARE_REGISTERS
    # Threads that go along a line need gaps in it to miss each other's banks.
    with_gaps = 9 / 8 if any(each.run > work.slot_bytes for each in work.reaches) else 1 + 1 / 256
    for lines in (2**power for power in range((work.tiles - 1).bit_length() + 1)):
        needed, turns = lines * size, lines * min(loop.turns for loop in loops)
        if needed > shared_limit or (lines > 1 and turns > MOST_TURNS):
            return
        if turns < WARP and 2 * needed <= shared_limit and lines < work.tiles:
            continue
        by_memory = max(1, int(ROOMY_SHARED_BYTES / (needed * with_gaps + RESERVED_SHARED_BYTES)))
        cramped = needed * with_gaps > min(shared_limit, ROOMY_SHARED_BYTES)
        fewest = math.ceil(turns / most_threads(registers))
        choices = {round_up(math.ceil(turns / rounds), WARP) for rounds in (fewest, fewest + 1, 2 * fewest, 4 * fewest)}
        for threads in [given_threads] if given_threads else choices:
            if blocks := min(by_memory, most_threads(registers) // threads, MOST_BLOCKS):
                room = max(int(needed * with_gaps), ROOMY_SHARED_BYTES // blocks - RESERVED_SHARED_BYTES)
                cycles = timing.cycles(work, loops, lines, threads, blocks) * (CRAMPED if cramped else 1)
                yield Shape(cycles, radices, lines, threads, width, min(room, shared_limit), registers)


def _way(work: Workload, width: int) -> tuple[tuple[Radices, ...], tuple[Loop, ...]]:
    """The radices for turns of up to that width, and roughly the loops that the kernel would have."""
    all_radices, loops, may_merge = [], list[Loop](), False
    elements = work.beside * math.prod(map(points_of, work.operations))
    for operation in work.operations:
        # The small radices of two axes meet, in case one loop can take both.
        radices = _radices(points_of(operation), work.slot_bytes, width)[
            :: -1 if loops and not operation.is_real else 1
        ]
        all_radices.append(radices)
        own = _loops(operation, radices, elements)
        for end in 0, 1:
            turns = points_of(operation) // own[-end].width
            if operation is work.operations[-end] and work.is_copied(end, turns):
                own.insert(end * len(own), Loop(elements, 1, 0))
        if merges := may_merge and loops[-1].width * own[0].width <= width:
            one, other = loops.pop(), own[0]
            instructions = one.instructions * other.width + (other.instructions - 2 * other.width) * one.width
            own[0] = Loop(math.ceil(one.turns / other.width), one.width * other.width, instructions)
        loops, may_merge = loops + own, len(own) > merges
    return tuple(all_radices), tuple(loops) * (1 + work.filters)


def _loops(operation: Operation, radices: Radices, elements: int) -> list[Loop]:
    points, length = points_of(operation), math.prod(radices)
    loops = [
        Loop(elements // points * length // radix, radix, _instructions(radix, twiddled=number > 0))
        for number, radix in enumerate(radices)
    ]
    if length > points:
        loops = [*loops[:-1], loops[-1]._replace(instructions=2 * loops[-1].instructions), *loops[-2::-1]]
    split = [Loop(math.ceil(elements / 2), 2, 30)] * (points != operation.length and not operation.kind.endswith("4"))
    return split + loops if operation.inverse else loops + split


@cache
def _radices(points: int, slot_bytes: int, width: int) -> Radices:
    """Those of the length itself, or of a convolution if that is cheaper."""
    largest = max(prime_factors(points), default=1)
    lengths = [points] * (largest <= LARGEST_PRIME[slot_bytes]) + smooth_lengths(2 * points - 2) * (
        largest > SMALL_PRIME
    )

    def split(length: int) -> Radices:
        large = [prime for prime in prime_factors(length) if prime > width]
        rest = length // math.prod(large)
        return tuple(sorted([*large, *radices_of(rest, width) * (rest > 1 or not large)], reverse=True))

    def cost(radices: Radices) -> float:
        length = math.prod(radices)
        one_way = sum(length // radix * (_instructions(radix, twiddled=True) + 4 * radix) for radix in radices)
        return one_way * (1 + (length > points))

    return min(map(split, lengths), key=cost)


def _instructions(radix: int, *, twiddled: bool) -> float:
    return operations_in(radix) + 2 * radix + 7 * (radix - 1) * twiddled
