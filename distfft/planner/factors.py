"""A long axis, folded into rows and columns.

Point j is in row j // columns and column j % columns. Mode k is in row k % rows and column k // rows.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from distfft.geometry.box import Box, Shape
from distfft.planner.steps import Folding


class Factors(NamedTuple):
    """One axis, split in two."""

    axis: int
    rows: int
    columns: int

    @property
    def length(self) -> int:
        return self.rows * self.columns

    def with_axis_as(self, shape: Shape, first: int, second: int) -> Shape:
        return (*shape[: self.axis], first, second, *shape[self.axis + 1 :])

    def folding(self, ndim: int, spectral: bool) -> Folding:
        multiples = self.with_axis_as((1,) * ndim, *((1, self.rows) if spectral else (self.columns, 1)))
        return tuple(zip(self.with_axis_as(tuple(range(ndim)), self.axis, self.axis), multiples, strict=True))

    def pieces(self, box: Box, spectral: bool) -> Iterator[Box]:
        """Folds a range of the line into up to three boxes: the end of a run, whole runs, and the start of one."""
        low = box.lower[self.axis]
        high = box.upper[self.axis]
        run = self.rows if spectral else self.columns
        first = min(-(-low // run) * run, high)
        last = max(high // run * run, first)
        for start, stop in (low, first), (first, last), (last, high):
            if start < stop:
                corners = divmod(start, run), ((stop - 1) // run + 1, (stop - 1) % run + 1)
                lower, upper = (corner[:: -1 if spectral else 1] for corner in corners)
                yield Box(self.with_axis_as(box.lower, *lower), self.with_axis_as(box.upper, *upper))

    def real_pieces(self, box: Box) -> Iterator[Box]:
        """Folds a range of a real line's modes, and then their mirror images, into the rows up to the middle."""
        axis, length = self.axis, self.length
        low, high = max(length - box.upper[axis], length // 2) + 1, min(length - box.lower[axis] + 1, length)
        images = box.along(axis, low, max(low, high))
        # The images in the first and the middle row are kept apart, since those rows have the modes too.
        cuts = 0, 1, (self.rows + 1) // 2, self.rows // 2 + 1
        for modes, spans in (box, [(0, cuts[-1])]), (images, list(itertools.pairwise(cuts))):
            for piece, (first, last) in itertools.product(self.pieces(modes, spectral=True), spans):
                rows = piece.along(axis, first, last)
                yield from [piece & rows] * bool((piece & rows).volume)

    def is_image(self, piece: Box) -> bool:
        """Whether one of the `real_pieces` lies beyond the middle of the spectrum."""
        return 2 * (piece.lower[self.axis] + self.rows * piece.lower[self.axis + 1]) > self.length

    def is_repeat(self, piece: Box) -> bool:
        """Whether it is the image of modes that are among the `real_pieces` themselves."""
        return self.is_image(piece) and 2 * piece.lower[self.axis] % self.rows == 0
