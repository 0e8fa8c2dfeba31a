"""Two sweeps in one launch, the second a few planes behind the first, so that it reads from the cache."""

import math
import struct
from typing import NamedTuple

from distfft.gpu.ends import End
from distfft.gpu.kernels.launch import MOST_ITEMS, Launch, entry_source, most_threads
from distfft.gpu.kernels.lines import Kernel
from distfft.gpu.kernels.tiles import Tile

# A smaller box stays in the cache anyway.
UNCACHED_BYTES = 2**25
# The second sweep trails the first by this much: more than the blocks under way, and less than the cache.
LAG_BYTES = 2**23
LEAST_SLICE_BYTES, MOST_SLICE_BYTES = 2**20, 2**22
# What the second sweep then takes of its time alone.
SHARE_OF_TIME = 0.87


class Pair(NamedTuple):
    first: Launch
    second: Launch
    slices: int
    lag: int
    lines: tuple[int, int]  # per slice
    blocks_per_slice: tuple[int, int]

    @property
    def code(self) -> str:
        return entry_source({"first": self.first, "second": self.second})

    @property
    def blocks(self) -> int:
        return (self.slices + self.lag) * sum(self.blocks_per_slice)

    def progress(self, counters: int) -> bytes:
        """The end of `Arguments` in entry.hpp."""
        return struct.pack("Q6I", counters, self.slices, self.lag, *self.lines, *self.blocks_per_slice)


def is_worthwhile(plane_bytes: int, box_bytes: int) -> bool:
    return plane_bytes <= MOST_SLICE_BYTES and box_bytes >= UNCACHED_BYTES


def paired(first: Tile, second: Tile, source: End, work: End, target: End, shared_limit: int) -> Pair | None:
    """Returns None unless both sweeps can go through the same planes in the same order, with blocks of one size."""
    axes, itemsize = first.axes + second.axes, work.dtype.itemsize
    plane_bytes = math.prod(work.box.shape[axis] for axis in axes) * itemsize
    whole = source.cut_axes <= {*first.axes} and target.cut_axes <= {*second.axes}
    if not (whole and is_worthwhile(plane_bytes, work.box.volume * itemsize)):
        return None
    sweeps = (first, (source, work)), (second, (work, target))
    apart = [Kernel(*sweep, shared_limit).shape for sweep in sweeps]
    threads = min(max(each.threads for each in apart), most_threads(max(each.registers for each in apart)))
    one, other = (Kernel(*sweep, shared_limit, threads) for sweep in sweeps)
    outer = [axis for axis in one.batch if axis not in axes]
    if not outer or any(each.batch[-len(outer) :] != outer for each in (one, other)):
        return None
    launches, count = (one.launch(), other.launch()), math.prod(work.box.shape[axis] for axis in outer)
    if max(each.count for each in launches) > MOST_ITEMS:
        return None
    planes = -(-LEAST_SLICE_BYTES // plane_bytes)
    lines = [planes * each.count // count for each in launches]
    blocks = [-(-own // each.lines_per_block) for own, each in zip(lines, launches, strict=True)]
    lag = max(1, round(LAG_BYTES / (planes * plane_bytes)))
    return Pair(*launches, -(-count // planes), lag, (lines[0], lines[1]), (blocks[0], blocks[1]))
