"""Cuts a brick into portions, so that work on it needs little memory beside it."""

import math
from collections.abc import Iterator

Slices = tuple[slice, ...]
# In elements. The temporary arrays of this many stay in a core's cache.
CACHED_PORTION = 2**16


def portions(slices: Slices, most: float, grain: tuple[int, ...] | None = None) -> Iterator[Slices]:
    """Cuts a box, in C order, into boxes of at most `most` elements, as far as cuts at multiples of `grain` can."""
    shape = extents(slices)
    for axis, (part, step) in enumerate(zip(slices, grain or [1] * len(slices), strict=True)):
        first, last = part.start // step, (part.stop - 1) // step
        if math.prod(shape) > most and first < last:
            middle = (first + last + 1) // 2 * step
            for half in slice(part.start, middle), slice(middle, part.stop):
                yield from portions((*slices[:axis], half, *slices[axis + 1 :]), most, grain)
            return
    if all(shape):
        yield slices


def extents(slices: Slices) -> tuple[int, ...]:
    """A box's shape."""
    return tuple(part.stop - part.start for part in slices)


def within(part: Slices, brick: Slices) -> Slices:
    """Where a part of the whole array lies in a brick's own array."""
    return tuple(slice(own.start - box.start, own.stop - box.start) for own, box in zip(part, brick, strict=True))
