"""Transforms contiguous complex lines with vectors that lie along them, which transposes once rather than twice.

A line is a matrix whose rows each fill neighbouring lanes of a vector. Its columns are transformed as any lines are.
A last step transposes each square of rows in registers and transforms those, which leaves the modes in their order.
"""

import math
from typing import NamedTuple

import numpy as np

from distfft.codegen.butterflies import roots_of_unity
from distfft.cpu.kernels import LANE_BUTTERFLY
from distfft.cpu.steps import Step
from distfft.cpu.tiles import PRODUCT_COST, Tile, best_method, butterfly_cost
from distfft.geometry.partition import Integers
from distfft.planner.problem import Operation


class Runs(NamedTuple):
    """Where in a line each of its vectors starts, and how many points it holds."""

    starts: Integers
    points: int


class Lengthwise(NamedTuple):
    """How lines lie in vectors."""

    rows: int
    columns: int  # a power of two, up to `rows`
    lines: int  # side by side in a vector

    @property
    def inputs(self) -> Runs:
        return Runs(np.arange(self.rows) * self.columns, self.columns)

    @property
    def outputs(self) -> Runs:
        return Runs((np.arange(self.columns)[:, None] * self.rows + self._squares[:, 0]).ravel(), self.columns)

    def cost(self, registers: int) -> float:
        """In vector operations, for one vector of lines."""
        # Each line of a vector is loaded and stored apart.
        down = best_method(self.rows, registers).cost + self.lines
        across = butterfly_cost(self.columns, registers) + PRODUCT_COST + self.lines + 2 * math.log2(self.columns)
        return self.rows * down + -(-self.rows // self.columns) * self.columns * across

    def transform(self, tile: Tile, value: Integers, operation: Operation) -> Integers:
        """Takes the slots of the `inputs`, by vector of lines, run and part, and returns those of the `outputs`."""
        down = Operation(operation.axis, "fft", self.rows, self.rows, operation.dtype, operation.inverse)
        reads = tile.transform(value, 1, down)[:, self._squares]
        writes, turns = tile.allocate(reads.shape), math.prod(reads.shape[:2])
        signed_columns = np.arange(self.columns) * (-1 if operation.inverse else 1)
        twiddles = roots_of_unity(signed_columns[1:, None] * self._squares[:, None], operation.length)
        constants = np.tile(np.stack([twiddles.real, twiddles.imag], 2), (len(value), 1, 1, 1))
        step = Step(LANE_BUTTERFLY, reads.reshape(turns, -1), writes.reshape(turns, -1), constants.reshape(turns, -1))
        tile.steps.append(step)
        return writes[:, :, signed_columns].swapaxes(1, 2).reshape(len(value), -1, 2)

    @property
    def _squares(self) -> Integers:
        """The rows of each. The last may overlap the one before."""
        firsts = np.minimum(np.arange(0, self.rows, self.columns), self.rows - self.columns)
        return firsts[:, None] + np.arange(self.columns)


def lengthwise_ways(length: int, lanes: int) -> list[Lengthwise]:
    """The widest is last."""
    widths = [columns for columns in (2, 4, 8, 16) if columns <= min(lanes, length // columns)]
    return [Lengthwise(length // columns, columns, lanes // columns) for columns in widths if length % columns == 0]
