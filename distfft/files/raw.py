"""Reads and writes boxes of an array that lies uncompressed and in one piece in a file, by few system calls."""

import ctypes
import itertools
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distfft.files.storage import write_at
from distfft.geometry.box import Shape
from distfft.geometry.portions import Slices, extents, portions, within
from distfft.geometry.strides import c_strides

PORTION = 2**18  # elements
# Reading over a gap of fewer bytes is quicker than another system call.
SHORTEST_GAP = 2**14
_SYNC_FILE_RANGE_WRITE = 2

# Python lacks these two. Its posix_fallocate writes every block where the file system cannot reserve them.
_libc = ctypes.CDLL(None)


def reserve(descriptor: int, offset: int, size: int) -> None:
    """Allocates blocks in advance if the file system can, which shortens the time that each write locks the file."""
    _libc.fallocate(descriptor, 0, ctypes.c_int64(offset), ctypes.c_int64(size))


def run_length(shape: Shape, box: Slices) -> int:
    """How many of a box's elements follow one another in C order."""
    return math.prod(extents(box)[_last_cut(shape, box) :])


def _last_cut(shape: Shape, box: Slices) -> int:
    return max((axis for axis, extent in enumerate(extents(box)) if extent < shape[axis]), default=0)


@dataclass(frozen=True)
class RawArray:
    """An array in C order, from `offset` on in an open file."""

    descriptor: int
    offset: int
    shape: Shape
    dtype: np.dtype[Any]

    def write(self, box: Slices, values: NDArray[Any]) -> None:
        """Writes a dense array, and sends it on its way to the disk, so that `fsync` has little left to wait for."""
        for offset, content in self._runs(box, values):
            write_at(self.descriptor, content, offset)
            _libc.sync_file_range(self.descriptor, *map(ctypes.c_int64, (offset, len(content))), _SYNC_FILE_RANGE_WRITE)

    def read(self, box: Slices, target: NDArray[Any]) -> None:
        """Fills an array of the file's type. Short runs are read with their gaps and then picked out (data sieving)."""
        if not target.size:
            return
        wide = self.widened(box)
        if wide == box and target.flags.c_contiguous:
            return self._read_runs(box, target)
        buffer = np.empty(min(PORTION, math.prod(extents(wide))), self.dtype)
        for part in portions(wide, PORTION):
            common = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(part, box, strict=True))
            if min(extents(common)) > 0:
                self._read_runs(part, values := buffer[: math.prod(extents(part))].reshape(extents(part)))
                target[within(common, box)] = values[within(common, part)]

    def widened(self, box: Slices) -> Slices:
        """Returns the box that also holds the short gaps between this one's runs."""
        while axis := _last_cut(self.shape, box):
            gap = math.prod(self.shape[axis:]) - run_length(self.shape, box)
            if gap * self.dtype.itemsize >= SHORTEST_GAP:
                break
            box = (*box[:axis], slice(0, self.shape[axis]), *box[axis + 1 :])
        return box

    def _read_runs(self, box: Slices, target: NDArray[Any]) -> None:
        for offset, content in self._runs(box, target):
            while (count := os.preadv(self.descriptor, [content], offset)) < len(content):
                if not count:
                    raise OSError("the file has been cut short")
                content, offset = content[count:], offset + count

    def _runs(self, box: Slices, values: NDArray[Any]) -> Iterator[tuple[int, memoryview]]:
        """Each run's offset in the file, and its bytes in `values`."""
        cut = _last_cut(self.shape, box)
        strides = c_strides(self.shape, self.dtype.itemsize)[: cut + 1]
        outer = (
            range(part.start * step, part.stop * step, step) for part, step in zip(box, strides[:-1], strict=False)
        )
        first, size = self.offset + box[cut].start * strides[cut], values.shape[cut] * strides[cut]
        content = values.reshape(-1).view(np.uint8).data
        for number, offsets in enumerate(itertools.product(*outer)):
            yield first + sum(offsets), content[number * size : (number + 1) * size]
