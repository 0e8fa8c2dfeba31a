"""Transforms contiguous lines with vectors that lie along them, which transposes once rather than twice.

A line is a matrix whose rows each fill neighbouring lanes of a vector. Its columns are transformed as any lines are.
A last step transposes each square of rows in registers and transforms those, which leaves the modes in their order.
Real columns leave only half of the rows, so modes past the middle stand for their mirror images.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from distfft.codegen.butterflies import roots_of_unity
from distfft.cpu.bodies import LANE_BUTTERFLY, RealLaneButterfly
from distfft.cpu.steps import Step
from distfft.cpu.tiles import PRODUCT_COST, Tile, butterfly_cost, operation_cost
from distfft.geometry.partition import Integers
from distfft.planner.problem import Operation


class Runs(NamedTuple):
    """Where in a line each of its vectors starts, and how many points it holds."""

    starts: Integers
    points: int


class Lengthwise(NamedTuple):
    """How lines lie in vectors."""

    down: Operation  # the transform of each column
    columns: int  # a power of two, up to `height`
    lines: int  # side by side in a vector

    @property
    def rows(self) -> int:
        return self.down.length

    @property
    def height(self) -> int:
        """The complex rows that the columns' transforms leave."""
        return self.down.spectrum_length

    @property
    def runs(self) -> tuple[Runs, Runs]:
        """Those of the input and of the output."""
        numbers, length = np.arange(self.columns)[:, None], self.rows * self.columns
        modes = numbers * self.rows + self._squares[:, 0]
        if self.down.is_real:
            modes = np.where(2 * numbers < self.columns, modes, length - modes - (self.columns - 1))
        space, spectrum = Runs(np.arange(0, length, self.columns), self.columns), Runs(modes.ravel(), self.columns)
        return (spectrum, space) if self._is_reversed else (space, spectrum)

    def cost(self, registers: int) -> float:
        """In vector operations, for one vector of lines."""
        # Each line of a vector is loaded and stored apart. The weight is fitted to timings.
        apart = self.lines * (2 if self.down.is_real else 1)
        down = operation_cost(self.down, registers) + apart
        across = butterfly_cost(self.columns, registers) + PRODUCT_COST + apart + 2 * math.log2(self.columns)
        return self.rows * down + self._squares.size * across

    def transform(self, tile: Tile, value: Integers) -> Integers:
        """Takes the slots of the input's `runs`, by vector of lines, run and part, and returns the output's."""
        if self._is_reversed:
            squares = self._across(tile, value.reshape(len(value), self.columns, -1, 2).swapaxes(1, 2))
            rows = np.empty((len(value), self.height, 2), np.int64)
            rows[:, self._squares] = squares
            return tile.transform(rows, 1, self.down)
        squares = self._across(tile, tile.transform(value, 1, self.down)[:, self._squares])
        return squares[:, :, self._signed_columns].swapaxes(1, 2).reshape(len(value), -1, 2)

    def _across(self, tile: Tile, reads: Integers) -> Integers:
        """Adds the step that transforms the rows. Its slots are by vector of lines, square, row or column, and part."""
        writes, turns = tile.allocate(reads.shape), math.prod(reads.shape[:2])
        body = RealLaneButterfly(self.down.inverse) if self.down.is_real else LANE_BUTTERFLY
        constants = np.tile(self._constants, (len(reads), 1))
        tile.steps.append(Step(body, reads.reshape(turns, -1), writes.reshape(turns, -1), constants))
        return writes

    @property
    def _constants(self) -> NDArray[np.float64]:
        """A row for each square."""
        squares = self._squares
        twiddles = roots_of_unity(self._signed_columns[1:, None] * squares[:, None], self.rows * self.columns)
        constants = np.stack([twiddles.real, twiddles.imag], 2).reshape(len(squares), -1)
        return np.hstack([constants, squares]) if self._is_reversed else constants

    @property
    def _is_reversed(self) -> bool:
        """Whether the rows go first. A complex inverse needs only other signs."""
        return self.down.is_real and self.down.inverse

    @property
    def _signed_columns(self) -> Integers:
        return np.arange(self.columns) * (-1 if self.down.inverse else 1)

    @property
    def _squares(self) -> Integers:
        """The rows of each. The last may overlap the one before."""
        firsts = np.minimum(np.arange(0, self.height, self.columns), self.height - self.columns)
        return firsts[:, None] + np.arange(self.columns)


def lengthwise_ways(operation: Operation, lanes: int) -> list[Lengthwise]:
    """Those for a plain transform. The widest is last."""
    if operation.is_real and lanes * operation.dtype.itemsize < 64:  # narrower vectors transpose cheaply enough
        return []
    ways = [
        Lengthwise(replace(operation, length=rows, modes=rows), columns, lanes // columns)
        for columns in (2, 4, 8, 16)
        if columns <= lanes and (rows := operation.length // columns) * columns == operation.length
    ]
    return [way for way in ways if way.columns <= way.height]
