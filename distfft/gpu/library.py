"""Fits operations to the vendor's library, which has plain Fourier transforms of up to three axes and one batch axis.

It is given dense arrays only, since what it does in the gaps of any other is not documented. A cosine or sine transform
is embedded in the transform of the line's even or odd extension. A truncated or padded one picks some modes or points.
"""

import itertools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from distfft.codegen.butterflies import prime_factors, roots_of_unity
from distfft.gpu.ends import End, Piece
from distfft.gpu.kernels.copies import Picks
from distfft.gpu.vendor import Transform
from distfft.planner.problem import SHIFTS, Operation

MOST_AXES = 3


class LibraryCall(NamedTuple):
    """One transform, repeated at byte steps along a second batch axis."""

    transform: Transform
    source: Piece
    target: Piece
    runs: int
    source_step: int
    target_step: int


def library_call(
    operations: Sequence[Operation], source: End, target: End, *, in_place: bool, interleaves_any: bool
) -> LibraryCall | None:
    """Returns None if the library cannot go straight from the one array to the other.

    `interleaves_any` is as for a `Vendor`.
    """
    ends = (source, target)
    real = next((operation for operation in operations if operation.is_real), None)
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
    interleaves = inner[0] > 1 and 16 * inner[0] ** 2 >= outer[0] and (interleaves_any or _is_usual(lengths.values()))
    (count, *distances), loop = (inner, outer) if interleaves else (outer, inner)
    axes = [order[place] for place in places]
    pair_bytes = max(end.dtype.itemsize for end in ends)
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


def _is_usual(lengths: Collection[int]) -> bool:
    """Whether rocFFT can take an inner batch of them.

    It writes out of bounds where Bluestein's method needs several kernels, and refuses several axes if one is long.
    """
    is_convolved = any(length > 2048 and prime_factors(length)[-1] > 13 for length in lengths)
    return not is_convolved and (len(lengths) == 1 or max(lengths) <= 4096)


def _in_order(end: End, order: Sequence[int]) -> bool:
    return all(end.main.strides[slow] > end.main.strides[fast] for slow, fast in itertools.pairwise(order))


def embedded(operation: Operation) -> tuple[Picks, Operation, Picks]:
    """Returns what goes into the transform, the transform, and what comes out of it."""
    period, dtype = operation.period, np.promote_types(operation.dtype, np.complex64)
    transform = Operation(operation.axis, "fft", period, period, dtype, operation.inverse and operation.is_fourier)
    before, after = (_fourier if operation.is_fourier else _mirrored)(operation)
    return before, transform, after


def _fourier(operation: Operation) -> tuple[Picks, Picks]:
    axis, length, (head, tail) = operation.axis, operation.length, operation.kept
    points = np.arange(operation.space_length if operation.inverse else length)
    stored = points < operation.space_length
    whole = Picks(axis, points * stored, stored.astype(complex))
    modes = np.arange(-tail, head)
    if not operation.inverse:
        kept = Picks(axis, np.zeros(operation.spectrum_length, np.int64), np.zeros(operation.spectrum_length, complex))
        kept.positions[modes], kept.weights[modes] = modes % length, 1
        return whole, kept
    padded = Picks(axis, np.zeros(length, np.int64), np.zeros(length, complex))
    padded.positions[modes] = modes % operation.spectrum_length
    # A real line is the real part of its positive modes, counted twice.
    padded.weights[modes] = np.where(operation.is_real & (modes > 0) & (2 * modes < length), 2, 1)
    return padded, whole


def _mirrored(operation: Operation) -> tuple[Picks, Picks]:
    period, sine = operation.period, operation.kind.startswith("dst")
    # In half steps, where the first point and the first mode lie.
    point_shift, mode_shift = (int(2 * each) for each in SHIFTS[operation.kind][:: -1 if operation.inverse else 1])
    points = 2 * np.arange(operation.length_in) + point_shift
    modes = 2 * np.arange(operation.length_out) + mode_shift

    def ends_weighed(places: NDArray[np.int64], factor: float) -> NDArray[np.float64]:
        return np.where(operation.orthogonal & (places % period == 0), factor, 1)

    before = Picks(operation.axis, np.zeros(period, np.int64), np.zeros(period, complex))
    # A point on an axis of symmetry is its own image, and counts once.
    for sign in -1, 1:
        slots = sign * points // 2 % period
        turns = roots_of_unity(sign * points * (mode_shift % 2), 4 * period)
        before.positions[slots] = np.arange(len(points))
        before.weights[slots] = turns * (sign * 1j if sine else 1) * ends_weighed(points, math.sqrt(2))
    turns = roots_of_unity(modes // 2 * (point_shift % 2), 2 * period)
    return before, Picks(operation.axis, modes // 2, turns * ends_weighed(modes, math.sqrt(0.5)))
