"""Which bricks hold the cells round a box."""

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from distfft.geometry.box import Box, Shape
from distfft.geometry.partition import Partition


class Ghost(NamedTuple):
    """A block of ghost cells, and the cells that it stands for. Both are in the indices of padded arrays."""

    cells: Box
    row: int
    owned: Box


def ghosts_of(box: Box, partition: Partition, width: Shape, periodic: Sequence[bool]) -> Iterator[Ghost]:
    """A halo may be wider than a neighbour, or than the array. Beyond an edge that is not periodic lies nothing."""
    padded = grown(box, width)
    periods = [
        range(low // length * length, high, length) if wraps else [0]
        for low, high, length, wraps in zip(padded.lower, padded.upper, partition.shape, periodic, strict=True)
    ]
    for shift in itertools.product(*periods) if box.volume else ():
        image = _seen_from(padded, shift)
        for row, piece in partition.overlaps(image):
            if any(shift) or piece != box:
                yield Ghost(
                    _seen_from(piece, image.lower), row, _seen_from(piece, grown(partition.box(row), width).lower)
                )


def grown(box: Box, width: Shape) -> Box:
    return Box(tuple(map(operator.sub, box.lower, width)), tuple(map(operator.add, box.upper, width)))


def _seen_from(box: Box, origin: Shape) -> Box:
    return Box(*(tuple(map(operator.sub, corner, origin)) for corner in (box.lower, box.upper)))
