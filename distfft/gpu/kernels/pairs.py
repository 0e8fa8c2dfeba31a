"""The kernel that transforms two axes in one trip through memory."""

import struct
from typing import NamedTuple

from distfft.gpu.ends import End
from distfft.gpu.kernels.launch import Launch, entry_source
from distfft.gpu.kernels.lines import Lines, line_launches

# A smaller box stays in the cache anyway.
UNCACHED_BYTES = 2**25
# The second sweep trails the first by this much: more than the blocks under way, and less than the cache.
LAG_BYTES = 2**23
LEAST_SLICE_BYTES, MOST_SLICE_BYTES = 2**20, 2**22


class Pair(NamedTuple):
    first: Launch
    second: Launch
    slices: int
    lag: int
    lines: tuple[int, int]  # per slice
    blocks_per_slice: tuple[int, int]

    @property
    def code(self) -> str:
        return entry_source("two_axes", {"first": self.first, "second": self.second})

    @property
    def blocks(self) -> int:
        return (self.slices + self.lag) * sum(self.blocks_per_slice)

    def progress(self, counters: int, launches: int) -> bytes:
        """The end of `Arguments` in two_axes.hpp."""
        return struct.pack(
            "Q8I8x", counters, launches % 2**32, self.slices, self.lag, 0, *self.lines, *self.blocks_per_slice
        )


def paired(first: Lines, second: Lines, source: End, work: End, target: End, shared_limit: int) -> Pair | None:
    """None unless both sweeps can go through the same planes in the same order, with blocks of one size."""
    axes, shape, itemsize = (first.operation.axis, second.operation.axis), work.box.shape, work.dtype.itemsize
    plane_bytes = shape[axes[0]] * shape[axes[1]] * itemsize
    plain = all(lines.repeats == 1 and lines.operation.kind == "fft" for lines in (first, second))
    if not plain or work.box.volume * itemsize < UNCACHED_BYTES or plane_bytes > MOST_SLICE_BYTES:
        return None

    def launches(block: int | None) -> list[Launch]:
        return [
            *line_launches(first, source, work, shared_limit, block),
            *line_launches(second, work, target, shared_limit, block),
        ]

    # Lines that lie across memory need the wider block.
    one, other, *more = launches(max(each.threads for each in launches(None)))
    alike = one.digits[1:] == other.digits[1:] and one.threads == other.threads
    if more or not alike or (other.digits[0].axis, one.digits[0].axis) != axes:
        return None
    planes = -(-LEAST_SLICE_BYTES // plane_bytes)
    lines = planes * one.digits[0].radix, planes * other.digits[0].radix
    blocks = [-(-count // each.lines_per_block) for count, each in zip(lines, (one, other), strict=True)]
    lag = max(1, round(LAG_BYTES / (planes * plane_bytes)))
    return Pair(one, other, -(-one.count // lines[0]), lag, lines, (blocks[0], blocks[1]))
