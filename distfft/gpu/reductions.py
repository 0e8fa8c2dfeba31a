"""Reduces a real device array in double. Only a few partial results, or the sums of shells, reach the host."""

import struct
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distfft.codegen.cpp import header
from distfft.geometry.box import Shape
from distfft.geometry.dtypes import DType
from distfft.gpu.arrays import DeviceArray
from distfft.gpu.memory import StreamOrder
from distfft.gpu.vendor import DEFAULT_STREAM
from distfft.planner.steps import Reduction

BLOCK, MOST_BLOCKS = 256, 1024
# A thread takes at least this many elements, unless the array is tiny.
EACH = 8
# One launch keeps this many sums in shared memory.
MOST_SHELLS = 2048

Doubles = NDArray[np.float64]


def partial_results(array: DeviceArray, reduction: Reduction) -> Doubles:
    """Returns a few numbers that have the same sum, maximum or minimum as the array. NaN spreads."""
    if not array.size:
        return np.empty(0)
    with StreamOrder([array.storage]):
        array = array if array.aligned else array.compacted()
        extents, strides = _merged_axes(array)
        source = reduction_source(array.dtype, len(extents), reduction)
        results = _doubles_beside(array, _blocks(array))
        _launch(source, array, (results.address, 0, 0, array.size, 0, *extents, *strides))
        return results.download()


def shell_sums(array: DeviceArray, squares: Sequence[NDArray[Any]], weights: NDArray[Any], bounds: Doubles) -> Doubles:
    """Returns the sums of `array * weights` where the root of the sum of `squares` lies between neighbouring bounds.

    `squares` has an entry for each of the array's last axes, and `weights` varies along one of them at most.
    """
    shells, leading = len(bounds) - 1, array.ndim - len(squares)
    if not array.size:
        return np.zeros(shells)
    modes = [np.tile([0.0, 1.0], (extent, 1)) for extent in array.shape]
    for axis, square in enumerate(squares):
        modes[leading + axis][:, 0] = square.ravel()
    modes[leading + int(np.argmax(weights.shape))][:, 1] = weights.ravel()
    host = np.concatenate([np.zeros(shells), bounds, *map(np.ravel, modes)])
    with StreamOrder([array.storage]):
        array, tables = array if array.aligned else array.compacted(), _doubles_beside(array, len(host))
        tables.upload(host)
        source = shell_source(array.dtype, array.ndim, squares[0].dtype)
        for first in range(0, shells, MOST_SHELLS):
            addresses = (tables.address + tables.itemsize * start for start in (first, shells + first, 2 * shells + 1))
            count = min(shells - first, MOST_SHELLS)
            _launch(source, array, (*addresses, array.size, count, *array.shape, *array.strides))
        return tables[:shells].download()


@cache
def reduction_source(stored: DType, axes: int, reduction: Reduction) -> str:
    return _source(stored, axes, f"#define KIND {reduction.upper()}\n{header('gpu/kernels/totals')}")


@cache
def shell_source(stored: DType, axes: int, real: DType) -> str:
    return _source(stored, axes, f"#define MOST_SHELLS {MOST_SHELLS}\ntypedef {real.name} Real;")


def _source(stored: DType, axes: int, settings: str) -> str:
    common = f"#define BLOCK {BLOCK}\n#define AXES {axes}\ntypedef {stored.name} Stored;"
    return "\n".join([header("codegen/numerics"), common, settings, header("gpu/kernels/reduce")])


def _merged_axes(array: DeviceArray) -> tuple[Shape, Shape]:
    """Returns extents and strides in the order of memory, with axes that continue each other made one."""
    extents, strides = [1], [0]
    for stride, extent in sorted(zip(array.strides, array.shape, strict=True), key=lambda axis: -abs(axis[0])):
        if extents[-1] == 1 or strides[-1] == stride * extent:
            extents[-1], strides[-1] = extents[-1] * extent, stride
        elif extent > 1:
            extents.append(extent)
            strides.append(stride)
    return tuple(extents), tuple(strides)


def _blocks(array: DeviceArray) -> int:
    return min(-(-array.size // (BLOCK * EACH)), MOST_BLOCKS)


def _doubles_beside(array: DeviceArray, count: int) -> DeviceArray:
    return DeviceArray.empty(array.storage.device, array.storage.pool, (count,), np.dtype(np.float64), (0,))


def _launch(source: str, array: DeviceArray, arguments: Sequence[int]) -> None:
    """`arguments` are those of reduce.hpp after the array's address."""
    device = array.storage.device
    kernel = device.kernel(source)
    with device as runtime:
        start = runtime.launcher(kernel.handle, _blocks(array), BLOCK, 0, DEFAULT_STREAM)
        start(struct.pack(f"{1 + len(arguments)}q", array.address, *arguments))
