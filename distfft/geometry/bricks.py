"""How users name a part of the array: a brick of slices, or a grid of ranks."""

import math
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from distfft.errors import LayoutError
from distfft.geometry.box import Box, Shape


@dataclass(frozen=True)
class Brick:
    """A box of the global array, written with `np.s_`, and the device that holds it."""

    slices: Any
    device: int | None = None

    def box(self, shape: Shape) -> Box:
        """What `whole[self.slices]` selects."""
        entries = list(self.slices) if isinstance(self.slices, tuple) else [self.slices]
        if not all(isinstance(entry, slice) or entry is Ellipsis for entry in entries):
            raise LayoutError(f"a brick is made of ranges, such as np.s_[0:8, :, 4:5], not {self.slices!r}")
        if Ellipsis not in entries:
            entries.append(Ellipsis)
        gap, missing = entries.index(Ellipsis), len(shape) - len(entries) + 1
        if missing < 0 or entries.count(Ellipsis) > 1:
            raise LayoutError(f"the brick {self.slices!r} does not fit an array of {len(shape)} axes")
        entries[gap : gap + 1] = [slice(None)] * missing
        try:
            ranges = [range(length)[entry] for length, entry in zip(shape, entries, strict=True)]
        except (TypeError, ValueError):
            raise LayoutError(f"a brick's bounds must be integers, not {self.slices!r}") from None
        if any(indices.step != 1 for indices in ranges):
            raise LayoutError(f"a brick's ranges cannot have a step: {self.slices!r}")
        return Box(tuple(r.start for r in ranges), tuple(max(r.start, r.stop) for r in ranges))


class Grid:
    """The number of ranks along each axis. One entry may be -1, which takes the rest."""

    def __init__(self, *counts: int) -> None:
        # Checked in `resolve`, within planning, so that one rank's mistake reaches the others.
        self.counts = counts

    def __repr__(self) -> str:
        return f"Grid({', '.join(map(str, self.counts))})"

    def resolve(self, ndim: int, ranks: int) -> Shape:
        if not all(isinstance(count, Integral) and (count >= 1 or count == -1) for count in self.counts):
            raise LayoutError(f"{self} must hold positive integers or -1, one argument per axis")
        if len(self.counts) != ndim:
            raise LayoutError(f"{self} has {len(self.counts)} entries, but the array has {ndim} axes")
        if self.counts.count(-1) > 1:
            raise LayoutError(f"{self} may hold -1 only once")
        fixed = math.prod(int(count) for count in self.counts if count != -1)
        if -1 not in self.counts and fixed != ranks:
            raise LayoutError(f"{self} needs {fixed} ranks, but there are {ranks}")
        if ranks % fixed:
            raise LayoutError(f"{self} needs a multiple of {fixed} ranks, but there are {ranks}")
        return tuple(ranks // fixed if count == -1 else int(count) for count in self.counts)
