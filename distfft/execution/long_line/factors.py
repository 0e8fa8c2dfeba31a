"""What a long line is multiplied by between its transforms, as callbacks on its folded form."""

from typing import Any

import numpy as np

from distfft.backends.roots import roots_of_unity
from distfft.callbacks.expression import Expression, Place
from distfft.callbacks.forms import Function, Position
from distfft.callbacks.tracing import trace
from distfft.geometry.box import Box
from distfft.geometry.elements import DType
from distfft.planning.long_lines import Fold
from distfft.planning.operation import Operation


def traced(function: Function, data: dict[str, Any], box: Box, dtype: DType) -> Expression | None:
    return trace(function, data, Place(box, 0, 1, box.upper, box.upper), stored=dtype, computed=dtype)


def twiddles(fold: Fold, inverse: bool, box: Box, dtype: DType) -> Expression | None:
    """A table of them all would be as large as the box, so each is a product from two short rows for its column."""
    bits = fold.rows.bit_length() // 2

    def twiddle(value: Any, at: Position, data: Any) -> Any:
        row, column = at.index[fold.axis], at.local[fold.axis + 1]
        return value * (data["coarse"][column, row >> bits] * data["fine"][column, row & (2**bits - 1)])

    columns = np.arange(box.lower[fold.axis + 1], box.upper[fold.axis + 1]) * (-1 if inverse else 1)
    rows = {"coarse": np.arange(0, fold.rows, 2**bits), "fine": np.arange(2**bits)}
    tables = {name: roots_of_unity(np.outer(columns, each), fold.length).astype(dtype) for name, each in rows.items()}
    return traced(twiddle, tables, box, dtype)


class Embedding:
    """A real line as a complex one, and one of any length in a longer line. `operation` has the direction."""

    def __init__(self, fold: Fold, operation: Operation) -> None:
        self._fold, self._operation, self._padded = fold, operation, fold.length > operation.length

    def _position(self, at: Position, spectral: bool) -> Any:
        row, column = at.index[self._fold.axis : self._fold.axis + 2]
        return row + self._fold.rows * column if spectral else row * self._fold.columns + column

    def _chirp(self, position: Any) -> Any:
        # In two steps, since the square may pass 64 bits.
        length = self._operation.length
        square = (position * (position >> 20) % (2 * length) * 2**20 + position * (position & (2**20 - 1))) % (
            2 * length
        )
        return np.exp(
            (1j if self._operation.inverse else -1j)
            * np.pi
            / length
            * np.where(square > length, square - 2 * length, square)
        )

    def load(self, value: Any, at: Position, data: Any) -> Any:
        operation = self._operation
        position = self._position(at, spectral=operation.inverse and not self._padded)
        if operation.is_real and operation.inverse:
            # The result is the real part of the positive modes, counted twice.
            value = np.where((position == 0) | (2 * position == operation.length), value.real, 2 * value)
        elif operation.is_real:
            value = value.real
        return np.where(position < operation.length_in, value * self._chirp(position) if self._padded else value, 0)

    def store(self, value: Any, at: Position, data: Any) -> Any:
        return value * self._chirp(self._position(at, spectral=False))

    def kernel(self, value: Any, at: Position, data: Any) -> Any:
        """What the line is convolved with, over the round trip's factor."""
        position = self._position(at, spectral=False)
        distance = np.minimum(position, self._fold.length - position)
        return np.where(distance < self._operation.length, np.conj(self._chirp(distance)) / self._fold.length, 0)

    def convolve(self, value: Any, at: Position, data: Any) -> Any:
        """The data is the forward kernel's spectrum. The kernel is even, so the inverse's is its conjugate."""
        factor = data["kernel"][at.local]
        return value * (np.conj(factor) if self._operation.inverse else factor)
