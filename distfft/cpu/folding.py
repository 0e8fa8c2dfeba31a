"""Decides which lines are folded into rows and columns, and into how many of each."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from distfft.codegen.butterflies import divisors, prime_factors, smooth_lengths
from distfft.cpu import jit
from distfft.cpu.sweeps import Sweep, View
from distfft.cpu.tiles import best_method
from distfft.cpu.tilings import best_tiling, lengthwise_options
from distfft.geometry.box import Box
from distfft.geometry.strides import round_up
from distfft.planner.factors import Factors
from distfft.planner.problem import Operation

# In complex points. A tile of longer lines outgrows a core's cache.
MOST_TILE_POINTS = 3072
# An early Zen's shared cache is fast enough for tiles up to here, if each thread has that many.
MOST_BATCHED_POINTS, LEAST_TILES = 2**14, 4
# A shorter line takes less time in one lane than the calls of several sweeps do.
LEAST_FOLDED_POINTS = 160
# Lengthwise tiles beat folding if they keep this share of all threads' lanes busy, up to that many rows.
LEAST_BUSY_SHARE, MOST_LENGTHWISE_ROWS = 0.75, 2048
# With 64-byte vectors, a small array's other smooth, contiguous lines are folded from this size.
LEAST_SMOOTH_BYTES, SMALL_ARRAY_BYTES, MOST_SMOOTH_FACTOR = 14 * 2**10, 2**22, 7


def is_long(operation: Operation, lines: int, lanes: int, threads: int) -> bool:
    points = operation.length // (1 if operation.kind == "fft" or operation.length % 2 else 2)
    # Real lines gain less by folding, and whole lines that are a power of two apart crowd the cache.
    least_share = 0.5 if operation.kind != "fft" else 0.6 if points % 1024 else 0.9
    if (room := operation.length // (1 if operation.kind == "fft" else 2)) > MOST_TILE_POINTS:
        is_batch = room <= MOST_BATCHED_POINTS and lines >= LEAST_TILES * lanes * threads
        return not (is_batch and jit.processor().is_early_zen)
    return points >= LEAST_FOLDED_POINTS and lines < least_share * round_up(lines, lanes)


def folds_alone(operation: Operation, work: Sweep, processor: jit.Processor, threads: int) -> bool:
    """Whether to fold the lines of a pass's only operation, where the strides of both its ends are known."""
    lines, lanes = work.box.volume // work.box.shape[operation.axis], processor.vector_bytes // work.real.itemsize
    if ways := lengthwise_options(work, lanes):
        way = ways[-1]
        is_busy = lines >= LEAST_BUSY_SHARE * round_up(lines, way.lines * threads)
        fits = way.lines <= 2 and way.rows * way.lines**2 <= MOST_LENGTHWISE_ROWS
        if is_busy and fits and best_tiling(work, processor).lengthwise:
            return False
    return is_long(operation, lines, lanes, threads) or _is_crowded(operation, work.views)


def _is_crowded(operation: Operation, views: Sequence[View]) -> bool:
    """Whether a tile of whole lines would crowd the first cache, where folded ones fill all of their lanes."""
    length, itemsize = operation.length, operation.dtype.itemsize
    return (
        operation.kind == "fft"
        and operation.is_plain
        and all(view.has_dense_lines(operation.axis) for view in views)
        and length * itemsize >= LEAST_SMOOTH_BYTES
        and views[0].box.volume * itemsize <= SMALL_ARRAY_BYTES
        and jit.processor().vector_bytes == 64
        and prime_factors(length)[-1] <= MOST_SMOOTH_FACTOR
    )


def long_operations(box: Box, operations: Sequence[Operation], lanes: int, threads: int) -> set[Operation]:
    return {each for each in operations if is_long(each, box.volume // box.shape[each.axis], lanes, threads)}


class Factoring(NamedTuple):
    """Chooses the rows and columns of lines along one axis."""

    axis: int
    lanes: int
    registers: int

    def if_worthwhile(self, length: int, *, real: bool = False) -> Factors | None:
        """Returns None if Bluestein's method would be faster."""
        factors, cost = self._best(length, real=real)
        points = length // 2 if real and length % 2 == 0 else length
        return factors if cost <= 2.5 * self._best_padded(points)[1] else None

    def for_convolution(self, length: int) -> Factors:
        return self._best_padded(length)[0]

    def _best_padded(self, length: int) -> tuple[Factors, float]:
        return min(map(self._best, smooth_lengths(2 * length - 1)), key=lambda found: found[1])

    def _best(self, length: int, *, real: bool = False) -> tuple[Factors, float]:
        def cost(rows: int) -> float:
            total, columns, kept = 0.0, length // rows, rows // 2 + 1 if real else rows
            for transformed, points, lines in (rows, kept, columns), (columns, columns, kept):
                if points > max(4 * MOST_TILE_POINTS, 4 * math.isqrt(length)):
                    return math.inf
                crowding = 1 + 0.25 * max(0.0, math.log2(points / 256))
                each = (best_method(transformed, self.registers).cost + 15) * crowding
                total += each * points * round_up(lines, self.lanes)
            # The stages' costs miss that the longer tile is the slower, for each element.
            return total * (1 + 0.05 * abs(math.log2(kept / columns)))

        rows = min(divisors(length), key=cost)
        return Factors(self.axis, rows, length // rows), cost(rows)
