"""Strides: those of the arrays that distfft lays out itself, and whether others keep their elements apart."""

import itertools
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from distfft.geometry.box import Shape

# A GPU reads and writes its memory in sectors.
CACHE_LINE, SECTOR = 64, 32
# Addresses that lie a multiple of this apart share a set of a CPU's first cache.
CACHE_WAY = 4096

# Axes from the slowest to the fastest in memory.
Order = tuple[int, ...]


def round_up(size: int, multiple: int = CACHE_LINE) -> int:
    return -(-size // multiple) * multiple


def padded(stride: int) -> int:
    """A stride that starts rows on cache lines and does not map them all to the same few cache sets."""
    if stride < 8 * CACHE_LINE:
        return stride
    stride = round_up(stride)
    return stride + CACHE_LINE if stride % 1024 == 0 else stride


@lru_cache(maxsize=1024)
def lay_out(shape: Shape, order: Order, itemsize: int, *, pad: bool, dense_rows: bool = False) -> tuple[Shape, int]:
    """The strides, and the bytes that the array takes. With `dense_rows`, no row is padded to whole cache lines."""
    strides, size = [0] * len(shape), itemsize
    for axis in reversed(order):
        strides[axis] = size
        size *= shape[axis]
        if pad and shape[axis] > 1 and not (dense_rows and axis == order[-1] and size % CACHE_LINE):
            size = padded(size)
    return tuple(strides), size


def c_strides(shape: Sequence[int], itemsize: int = 1) -> Shape:
    """Those of a dense array in C order."""
    return lay_out(tuple(shape), tuple(range(len(shape))), itemsize, pad=False)[0]


def elements_overlap(shape: Shape, strides: Shape, itemsize: int = 1) -> bool:
    """Whether two indices share memory."""
    axes = sorted((abs(stride), extent) for stride, extent in zip(strides, shape, strict=True) if extent > 1)
    reaches = itertools.accumulate((stride * (extent - 1) for stride, extent in axes), initial=itemsize)
    if 0 in shape or all(stride >= reach for (stride, _), reach in zip(axes, reaches, strict=False)):
        return False
    # Some axes interleave. If any pair overlaps, so does one that is at zero before the first axis that differs.
    steps, extents = zip(*reversed(axes), strict=True)
    layout = np.lib.stride_tricks.as_strided(np.empty(1, f"V{itemsize}"), extents, steps)  # whose memory is never read
    return any(np.shares_memory(rest[:1], rest[1:]) for rest in (layout[(0,) * axis] for axis in range(len(axes))))
