"""Fits operations to the vendor's library, which takes up to three axes and one batch axis.

It is given dense arrays only. What it does in the gaps of any other is not documented.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from distfft.gpu.ends import End, Piece
from distfft.gpu.vendor import Transform
from distfft.planner.problem import Operation

MOST_AXES = 3


class LibraryCall(NamedTuple):
    """One transform, repeated at byte steps along a second batch axis."""

    transform: Transform
    source: Piece
    target: Piece
    runs: int
    source_step: int
    target_step: int


def library_call(operations: Sequence[Operation], source: End, target: End, *, in_place: bool) -> LibraryCall | None:
    """None if the library cannot go straight from the one array to the other."""
    ends, real = (source, target), next((operation for operation in operations if operation.is_real), None)
    if not all(end.is_dense or (in_place and end.dtype.kind == "f") for end in ends):
        return None
    lengths = {operation.axis: operation.length for operation in operations}
    if min(lengths.values()) == 1:
        return None
    extents = tuple(map(max, source.box.shape, target.box.shape))
    order = [axis for axis in max(ends, key=lambda end: end.box.volume).main.order if extents[axis] > 1]
    places = sorted(map(order.index, lengths))
    if places[-1] - places[0] >= len(places) or (real and order[-1] != real.axis):
        return None
    if not all(_in_order(end, order) for end in ends):
        return None

    def batch(axes: list[int]) -> tuple[int, int, int]:
        steps = [
            end.main.strides[axes[-1]] if axes else end.main.strides[order[0]] * end.box.shape[order[0]] for end in ends
        ]
        return math.prod(extents[axis] for axis in axes), steps[0], steps[1]

    outer, inner = batch(order[: places[0]]), batch(order[places[-1] + 1 :])
    # Neighbouring transforms of the inner batch share cache lines, so it goes to the library unless it is tiny.
    (count, *distances), loop = (inner, outer) if inner[0] > 1 and 16 * inner[0] ** 2 >= outer[0] else (outer, inner)
    axes, pair_bytes = [order[place] for place in places], max(end.dtype.itemsize for end in ends)
    if any(end.main.offset % pair_bytes for end in ends):
        return None
    source_strides, target_strides = (
        tuple(step // end.dtype.itemsize for step in (distance, *(end.main.strides[axis] for axis in axes)))
        for end, distance in zip(ends, distances, strict=True)
    )
    transform = Transform(
        tuple(lengths[axis] for axis in axes),
        count,
        source_strides,
        target_strides,
        real=real is not None,
        inverse=operations[0].inverse,
        double=pair_bytes == 16,
        in_place=in_place,
    )
    return LibraryCall(transform, source.main, target.main, *loop)


def _in_order(end: End, order: Sequence[int]) -> bool:
    return all(end.main.strides[slow] > end.main.strides[fast] for slow, fast in itertools.pairwise(order))
