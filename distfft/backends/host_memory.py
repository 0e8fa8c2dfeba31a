"""Host arrays that start on a cache line, which vector loads and streaming stores need for full speed."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from distfft.geometry.box import Shape
from distfft.geometry.strides import CACHE_LINE, Order, lay_out
from distfft.planning.problem import DType


def aligned_bytes(size: int) -> NDArray[np.uint8]:
    memory = np.empty(size + CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    return memory[start : start + size]


def aligned_empty(shape: Shape, dtype: DType, order: Order) -> NDArray[Any]:
    strides, size = lay_out(shape, order, dtype.itemsize, pad=False)
    return np.ndarray(shape, dtype, aligned_bytes(size), 0, strides) if size else np.empty(shape, dtype)
