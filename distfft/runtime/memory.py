"""Host arrays that start on a cache line, which vector loads and streaming stores need for full speed."""

import mmap
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distfft.geometry.box import Shape
from distfft.geometry.dtypes import DType
from distfft.geometry.strides import CACHE_LINE, Order, lay_out, round_up

HUGE_PAGE = 2**21
HUGE_FROM = 2**17


def aligned_bytes(size: int) -> NDArray[np.uint8]:
    memory = np.empty(size + CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    return memory[start : start + size]


def workspace_memory(size: int) -> NDArray[np.uint8]:
    """Private memory, in huge pages if it is large enough for strided walks to miss in the TLB."""
    if size < HUGE_FROM or not hasattr(mmap, "MADV_HUGEPAGE"):
        return aligned_bytes(size)
    mapping = mmap.mmap(-1, round_up(size, HUGE_PAGE) + HUGE_PAGE, mmap.MAP_PRIVATE)
    with suppress(OSError):  # a kernel without them
        mapping.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(mapping, np.uint8)
    return memory[-memory.ctypes.data % HUGE_PAGE :][:size]


def aligned_empty(shape: Shape, dtype: DType, order: Order) -> NDArray[Any]:
    strides, size = lay_out(shape, order, dtype.itemsize, pad=False)
    return np.ndarray(shape, dtype, aligned_bytes(size), 0, strides) if size else np.empty(shape, dtype)
