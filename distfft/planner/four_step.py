"""One long axis as rows x columns, so that its line can stay spread over the workers.

Index j = j1 * columns + j2 and wave number k = k1 + rows * k2. The transform runs along j1, multiplies by
exp(-2 pi i k1 j2 / length), and runs along j2. A length that does not factor well is a convolution with a chirp, which
is a filter on a longer line that does (Bluestein's method).
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from distfft.geometry.box import Box, Shape
from distfft.geometry.dtypes import DType
from distfft.geometry.partition import Partition, spread
from distfft.planner.problem import Operation, Problem, Topology
from distfft.planner.route import Route, Stage

# A shorter line is faster on one worker, and small there.
LEAST_LENGTH = 2**16
ROWS_PER_WORKER = 4


class FourStep(NamedTuple):
    axis: int
    rows: int
    columns: int

    @property
    def length(self) -> int:
        return self.rows * self.columns

    def with_axis_as(self, shape: Shape, first: int, second: int) -> Shape:
        return (*shape[: self.axis], first, second, *shape[self.axis + 1 :])

    def pieces(self, box: Box, spectral: bool) -> Iterator[tuple[slice, Box]]:
        """A range is the end of a run, whole runs, and the start of one: each with its place in the range."""
        low, high, run = box.lower[self.axis], box.upper[self.axis], self.rows if spectral else self.columns
        first = min(-(-low // run) * run, high)
        last = max(high // run * run, first)
        for start, stop in (low, first), (first, last), (last, high):
            if start < stop:
                corners = divmod(start, run), ((stop - 1) // run + 1, (stop - 1) % run + 1)
                lower, upper = (corner[:: -1 if spectral else 1] for corner in corners)
                yield (
                    slice(start - low, stop - low),
                    Box(self.with_axis_as(box.lower, *lower), self.with_axis_as(box.upper, *upper)),
                )

    def partition(self, line: Partition, spectral: bool, workers: int) -> Partition:
        boxes = [
            [piece for box in line.boxes_of(worker) for _, piece in self.pieces(box, spectral)]
            for worker in range(workers)
        ]
        return Partition.of(self.with_axis_as(line.shape, self.rows, self.columns), boxes)

    def route(self, space: Partition, spectrum: Partition | None, dtype: DType, topology: Topology) -> Route:
        """Between partitions of the line. Without a spectrum, it ends where the last transform does."""
        start = self.partition(space, False, topology.workers)
        legs = [Stage(start, dtype, ())]
        for whole, cut in (self.axis, self.axis + 1), (self.axis + 1, self.axis):
            boxes = spread(start.shape, [cut], topology.workers).dealt_to(topology.workers_by_group).occupied
            operation = Operation(whole, "fft", start.shape[whole], start.shape[whole], dtype)
            legs.append(Stage(boxes, dtype, (operation,), twiddled=whole == self.axis))
        return (*legs, Stage(self.partition(spectrum, True, topology.workers), dtype, ())) if spectrum else tuple(legs)


def fold_for(problem: Problem, route: Route, topology: Topology) -> FourStep | None:
    """None unless the route would leave most workers idle on a line that the caller has spread."""
    if (
        len(problem.operations) != 1
        or not (operation := problem.operations[0]).is_plain
        or operation.length < LEAST_LENGTH
    ):
        return None
    busy = next(leg.before.busy_ranks for leg in route if leg.operations)
    if 2 * busy > max(route[0].before.busy_ranks, route[-1].after.busy_ranks):
        return None
    length, root = operation.length, math.isqrt(operation.length)
    divisors = np.flatnonzero(length % np.arange(1, root + 1) == 0) + 1
    if (rows := int(divisors[-1])) >= max(2, min(ROWS_PER_WORKER * topology.workers, root // 4)):
        return FourStep(operation.axis, rows, length // rows)
    rows = 2 ** math.isqrt(2 * length).bit_length() // 2
    least = -(-2 * length // rows)
    return FourStep(
        operation.axis, rows, min(odd * 2 ** (-(-least // odd) - 1).bit_length() for odd in (1, 3, 5, 7, 9, 15))
    )
