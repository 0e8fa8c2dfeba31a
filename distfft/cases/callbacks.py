"""A case's callbacks: as the library takes them, and as validation applies them by plain NumPy."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import distfft
from distfft import Callback, Position, Side, SourceCallback
from distfft.cases.case import ArithmeticCallback, Case, CaseCallback, CppCallback
from distfft.cases.scripts import Scripts
from distfft.geometry.box import Shape
from distfft.geometry.dtypes import converted
from distfft.geometry.portions import Slices
from distfft.testing import op_callback

Array = NDArray[Any]
# In steps from zero, for the kinds that do not begin there.
_FIRST_POINT = {"dct2": 0.5, "dct4": 0.5, "dst1": 1, "dst2": 0.5, "dst3": 1, "dst4": 0.5}
_FIRST_MODE = {"dct3": 0.5, "dct4": 0.5, "dst1": 1, "dst2": 1, "dst3": 0.5, "dst4": 0.5}
OPPOSITE = {"multiply": "divide", "divide": "multiply", "add": "subtract", "subtract": "add"}


class PlacedBrick(NamedTuple):
    """One brick of one rank, with its strides in elements and the callback that acts on it."""

    slices: Slices
    strides: Shape
    callback: CaseCallback | None


class CaseCallbacks:
    """Makes and applies one case's callbacks. Close it when the case has ended."""

    def __init__(self, backend: str) -> None:
        self._backend, self._scripts = backend, Scripts()

    def close(self) -> None:
        self._scripts.close()

    def make(self, callback: CaseCallback | None, direction: str, side: Side | None, *, undo: bool = False) -> Any:
        """Returns the library's form of a callback. Without a side it is for validation, and an op is in Python."""
        if callback is None:
            return None
        if isinstance(callback, ArithmeticCallback):
            op = OPPOSITE[callback.op] if undo else callback.op
            form = callback.form if side else "python"
            return op_callback(op, callback.scalar, form, direction=direction, side=side, backend=self._backend)
        if isinstance(callback, CppCallback):
            return SourceCallback(callback.source, callback.symbol, callback.data, elementwise=callback.elementwise)
        return Callback(self._scripts.function(callback), callback.data)

    def apply(
        self,
        case: Case,
        direction: str,
        brick: PlacedBrick,
        part: Slices,
        values: Array,
        *,
        undo: bool = False,
        earlier: Array | None = None,
    ) -> Array:
        """Applies a brick's callback on the host, with positions worked out here. Changes and returns `values`.

        Args:
            case: The transform that the callback belongs to.
            direction: "load" or "store".
            brick: The brick that has the callback.
            part: Where `values` lie in the global array. For C++ that must be the whole brick.
            values: In double.
            undo: Applies the opposite of an op.
            earlier: What a C++ store finds in its buffer.
        """
        callback = self.make(brick.callback, direction, None, undo=undo)
        spectral = case.inverse == (direction == "load")
        if isinstance(callback, SourceCallback) and values.size:
            dtype = case.dtype(spectral=spectral)
            values[...] = _through_cpp(values, callback, direction, brick.strides, dtype, earlier)
        elif callback and values.size:
            values[...] = callback.function(values.copy(), _position(case, brick, part, spectral), callback.data)
        return values


def _position(case: Case, brick: PlacedBrick, part: Slices, spectral: bool) -> Position:
    """The `at` that a Python callback gets for a part of a brick."""
    signed = [axis.number for axis in case.transformed if axis.kind == "fft" or (axis.is_fourier and not spectral)]
    index, freq, local = [], [], []
    for axis, length in enumerate(case.spectrum_shape if spectral else case.shape):
        index.append(plain := np.arange(part[axis].start, part[axis].stop))
        freq.append((plain + length // 2) % length - length // 2 if axis in signed else plain)
        local.append(plain - brick.slices[axis].start)
    x, k = [each.astype(float) for each in index], [0.0 * each for each in freq]
    for each, size in zip(case.transformed, case.box or [math.tau] * len(case.axes), strict=True):
        # A cosine or sine transform's period is that of its mirrored line, which is twice as long as the box.
        mirrors = 1 if each.is_fourier else 2
        spacing = mirrors * size / max(each._replace(length=each.points).period, mirrors)
        x[each.number] = (index[each.number] + _FIRST_POINT.get(each.kind, 0)) * spacing
        k[each.number] = (freq[each.number] + _FIRST_MODE.get(each.kind, 0)) * (2 * np.pi / (each.period * spacing))
    return Position(*(tuple(np.broadcast_arrays(*np.ix_(*axes))) for axes in (index, freq, local, x, k)))


def _through_cpp(
    values: Array, callback: SourceCallback, direction: str, strides: Shape, dtype: np.dtype[Any], earlier: Array | None
) -> Array:
    """Applies a C++ callback on the CPU, in the case's precision and strides, by a plan of length 1."""
    from mpi4py import MPI

    def stored(array: Array) -> Array:
        return converted(array, dtype)[..., None]

    with distfft.plan((*values.shape, 1), dtype, axes=[-1], comm=MPI.COMM_SELF) as fft:
        memory = np.full(span(values.shape, strides) * dtype.itemsize, 0xFF, np.uint8)
        brick = fft.space.view(memory, (*strides, 1))
        if direction == "store":
            if earlier is not None:
                brick[...] = stored(earlier)
            return distfft.from_half(fft.inverse(stored(values), brick, store=callback))[..., 0]
        brick[...] = stored(values)
        loaded = distfft.from_half(fft.forward(brick, load=callback))[..., 0]
    return loaded if values.dtype.kind == "c" else loaded.real


def span(shape: Shape, strides: Shape | None) -> int:
    """The number of elements from a brick's first to its last."""
    if strides is None or 0 in shape:
        return math.prod(shape)
    return 1 + sum((extent - 1) * step for extent, step in zip(shape, strides, strict=True))
