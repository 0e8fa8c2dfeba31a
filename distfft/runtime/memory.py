"""Allocates host memory, and views the bytes of an array that is on the host or on a device."""

import ctypes
import itertools
import mmap
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy import ndarray
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from distfft.array_libraries import allocation_of, host_address
from distfft.geometry.box import Shape
from distfft.geometry.dtypes import DType
from distfft.geometry.strides import CACHE_LINE, Order, lay_out, round_up
from distfft.planner.steps import Arena

HUGE_PAGE = 2**21
HUGE_FROM = 2**17
# Aligning a smaller array takes longer than it saves.
ALIGNED_FROM = 2**13
# Two arrays overlap if the second's address less the first's lies between these.
Distances = tuple[int, int]


def aligned_bytes(size: int) -> NDArray[np.uint8]:
    """Bytes that start on a cache line, which vector loads and streaming stores need for full speed."""
    memory = np.empty(size + CACHE_LINE, np.uint8)
    start = -host_address(memory) % CACHE_LINE
    return memory[start : start + size]


def aligned_empty(shape: Shape, dtype: DType, order: Order) -> NDArray[Any]:
    return allocator(shape, dtype, order)()


@lru_cache(maxsize=256)
def allocator(shape: Shape, dtype: DType, order: Order) -> Callable[[], NDArray[Any]]:
    """Returns what makes such arrays. Working out the strides takes longer than a small transform."""
    strides, size = lay_out(shape, order, dtype.itemsize, pad=False)

    def aligned() -> NDArray[Any]:
        memory = np.empty(size + CACHE_LINE, np.uint8)
        return np.ndarray(shape, dtype, memory, -host_address(memory) % CACHE_LINE, strides)

    new: Callable[..., NDArray[Any]] = np.ndarray
    return aligned if size >= ALIGNED_FROM else partial(new, shape, dtype, None, 0, strides if size else None)


def workspace_memory(size: int) -> NDArray[np.uint8]:
    """Private memory, in huge pages if it is large enough for strided walks to miss in the TLB."""
    if size < HUGE_FROM or not hasattr(mmap, "MADV_HUGEPAGE"):
        return aligned_bytes(size)
    mapping = mmap.mmap(-1, round_up(size, HUGE_PAGE) + HUGE_PAGE, mmap.MAP_PRIVATE)
    with suppress(OSError):  # a kernel without them
        mapping.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(mapping, np.uint8)
    return memory[-host_address(memory) % HUGE_PAGE :][:size]


def end_to_end(arenas: Mapping[Arena, int]) -> tuple[dict[Arena, int], int]:
    """Returns each arena's offset in one stretch of memory, and the size of that."""
    offsets = list(itertools.accumulate(map(round_up, arenas.values()), initial=0))
    return dict(zip(arenas, offsets, strict=False)), offsets[-1]


def layout_of(array: Any) -> NDArray[Any]:
    """A NumPy array with the same addresses, for questions of overlap. That of a device array must not be read."""
    return array if isinstance(array, ndarray) else array.layout


def address_of(array: Any) -> int:
    return host_address(array) if isinstance(array, ndarray) else array.address


def addresses_of(arrays: Sequence[Any]) -> list[int]:
    """The address of None is 0."""
    return [0 if array is None else address_of(array) for array in arrays]


def unowned(array: Any) -> Any:
    """A stand-in that says where an array lies, without keeping its memory."""
    if isinstance(array, ndarray):
        return np.asarray(SimpleNamespace(__array_interface__=array.__array_interface__))
    return SimpleNamespace(address=array.address, shape=array.shape, strides=array.strides, ndim=array.ndim)


def strides_of(array: Any) -> list[int]:
    """Those of the axes that have more than one element."""
    return [stride for stride, extent in zip(array.strides, array.shape, strict=True) if extent > 1]


def is_fortran(array: Any) -> bool:
    """Whether its first axis is faster than its last."""
    strides = strides_of(array)
    return bool(strides) and abs(strides[0]) < abs(strides[-1])


def reach_of(array: Any) -> tuple[int, int]:
    """Where an array's bytes start and end, counted from its address."""
    layout = layout_of(array)
    if layout.flags.forc:
        return 0, layout.nbytes
    start, end = byte_bounds(layout)
    return start - host_address(layout), end - host_address(layout)


def meeting_of(one: Any, other: Any) -> Distances:
    (start, end), (other_start, other_end) = reach_of(one), reach_of(other)
    return start - other_end, end - other_start


def span_of(array: Any) -> Any:
    """The bytes from an array's lowest address to its highest."""
    return _bytes_between(array, *_bounds_of(array))


def surroundings_of(array: Any) -> Any:
    """Its span, with a margin for ghost cells and other fields within the array that it is a view of."""
    start, end = _bounds_of(array)
    if isinstance(array, ndarray):
        low, high = _bounds_of(owner := owner_of(array))
        low, size = allocation_of(owner.base) or (low, high - low)
    elif block := array.storage.block:
        low, size = block.address, block.size
    else:
        low, size = allocation_of(array.storage.owner) or (start, 0)
    margin = 2 * (end - start) + 16 * max(map(abs, array.strides))
    return _bytes_between(array, min(start, max(low, start - margin)), max(end, min(low + size, end + margin)))


def _bounds_of(array: Any) -> tuple[int, int]:
    return byte_bounds(layout_of(array)) if array.size else (address_of(array), address_of(array))


def _bytes_between(array: Any, start: int, end: int) -> Any:
    """They must lie in the memory that the array keeps alive."""
    if not isinstance(array, ndarray):
        return array.reinterpreted(start, (end - start,), np.dtype(np.uint8), (1,))
    memory = (ctypes.c_uint8 * (end - start)).from_address(start)
    vars(memory)["owner"] = array
    span = np.frombuffer(memoryview(memory), np.uint8)
    span.flags.writeable = array.flags.writeable
    return span


def owner_of(array: Any) -> Any:
    """The NumPy array that it is a view of, or else itself."""
    while isinstance(array, ndarray) and isinstance(array.base, ndarray):
        array = array.base
    return array


def laid_over(span: Any, shape: Shape, dtype: DType, strides: Shape, offset: int = 0) -> Any:
    """An array over those bytes."""
    if not isinstance(span, np.ndarray):
        return span.reinterpreted(span.address + offset, shape, dtype, strides)
    return np.ndarray(shape, dtype, span, offset, strides) if 0 not in shape else np.empty(shape, dtype)


def twin(array: Any, span: Any, copy: Any) -> Any:
    """The array as it lies in a copy of the bytes that hold it."""
    return laid_over(copy, array.shape, array.dtype, array.strides, address_of(array) - address_of(span))
