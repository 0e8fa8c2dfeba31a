"""Where a kernel or a vendor's transform reads and writes. Addresses that change between calls stay symbolic."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from distfft.callbacks.expression import Node
from distfft.geometry.box import Box, Shape, with_length
from distfft.geometry.dtypes import DType
from distfft.geometry.strides import SECTOR, Order, lay_out, round_up
from distfft.planner.problem import Operation


class Base(IntEnum):
    """What an offset counts from. Each is aligned to 16 bytes, and its address is looked up at each call."""

    ARENAS = 0  # the caller's workspace, or address zero if the plan has its own
    SOURCE = 1
    TARGET = 2
    SCRATCH = 3
    SPECTRUM = 4  # between a filter's forward and inverse transforms
    WORK = 5  # the library's own work area

    @property
    def may_be_overwritten(self) -> bool:
        return self not in (Base.SOURCE, Base.TARGET)


BASE_ALIGNMENT = 16


class Piece(NamedTuple):
    """A box in one strided array. The offset is that of its lower corner."""

    box: Box
    base: Base
    offset: int
    strides: Shape
    near: bool = True  # in this device's own memory
    row_end: int = -1  # as a segment's

    def part(self, box: Box) -> "Piece":
        steps = zip(box.lower, self.box.lower, self.strides, strict=True)
        return self._replace(box=box, offset=self.offset + sum((low - start) * step for low, start, step in steps))

    @property
    def order(self) -> Order:
        """Axes of extent 1 count as the slowest."""
        shape = self.box.shape
        return tuple(sorted(range(len(shape)), key=lambda axis: (shape[axis] > 1, -abs(self.strides[axis]))))


class End(NamedTuple):
    """The pieces that tile a box, their type, and the expression that elements pass through there."""

    box: Box
    pieces: tuple[Piece, ...]
    dtype: DType
    nodes: tuple[Node, ...] = ()

    @classmethod
    def of(cls, piece: Piece, dtype: DType, nodes: tuple[Node, ...] = ()) -> "End":
        return cls(piece.box, (piece,), dtype, nodes)

    def part(self, box: Box) -> "End":
        pieces = tuple(piece.part(common) for piece in self.pieces if (common := piece.box & box).volume)
        return End(box, pieces, self.dtype, self.nodes)

    def along(self, axis: int, lower: int, upper: int) -> "End":
        return self.part(self.box.along(axis, lower, upper))

    @property
    def main(self) -> Piece:
        return max(self.pieces, key=lambda piece: piece.box.volume)

    @property
    def cut_axes(self) -> set[int]:
        lower = self.box.lower
        return {axis for piece in self.pieces for axis, low in enumerate(piece.box.lower) if low != lower[axis]}

    @property
    def plain(self) -> "End":
        return self._replace(nodes=())

    @property
    def is_near_array(self) -> bool:
        return len(self.pieces) == 1 and self.main.near

    @property
    def is_dense(self) -> bool:
        shape, piece = self.box.shape, self.main
        strides = lay_out(shape, piece.order, self.dtype.itemsize, pad=False)[0]
        return self.is_near_array and all(
            n == 1 or a == b for n, a, b in zip(shape, piece.strides, strides, strict=True)
        )

    def in_sectors(self, axis: int) -> int:
        """The extent along an axis with the padding that follows it. Writing a part of a sector is slow."""
        extent, size = self.box.shape[axis], self.dtype.itemsize
        for piece in self.pieces:
            is_whole_row = (piece.strides[axis], piece.box.shape[axis], piece.box.upper[axis]) == (
                size,
                extent,
                piece.row_end,
            )
            if not is_whole_row or any(
                start % SECTOR for start in (piece.offset, *with_length(piece.strides, axis, 0))
            ):
                return extent
        return round_up(extent * size, SECTOR) // size

    def as_real(self, operation: Operation) -> "End":
        """The real lines that take the same place as this array's half spectra, which must be contiguous."""
        dtype, axis = np.finfo(self.dtype).dtype, operation.axis
        box = self.box.resized(axis, operation.length)
        return End.of(self.main._replace(box=box, strides=with_length(self.main.strides, axis, dtype.itemsize)), dtype)
