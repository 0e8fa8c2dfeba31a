"""Byte strides for arrays that distfft lays out itself."""

from functools import lru_cache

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
def lay_out(shape: Shape, order: Order, itemsize: int, *, pad: bool) -> tuple[Shape, int]:
    """The strides, and the bytes that the array takes."""
    strides, size = [0] * len(shape), itemsize
    for axis in reversed(order):
        strides[axis] = size
        size *= shape[axis]
        if pad and shape[axis] > 1:
            size = padded(size)
    return tuple(strides), size
