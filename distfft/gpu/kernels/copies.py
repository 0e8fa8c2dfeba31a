"""The kernel that copies boxes, converts them and applies callbacks."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from distfft.codegen.cpp import header
from distfft.gpu.ends import End
from distfft.gpu.kernels import launch
from distfft.gpu.kernels.launch import Digit, Launch, kernel_source

BLOCK, EACH = 256, 4
TILE = 32


class Picks(NamedTuple):
    """Element p of the target's line is weights[p] times element positions[p] of the source's, or its real part."""

    axis: int
    positions: NDArray[np.int64]
    weights: NDArray[np.complex128]


def pick_launches(source: End, target: End, picks: Picks) -> Iterator[Launch]:
    """Between single arrays without expressions."""
    return _between_arrays(End.of(source.main._replace(box=target.box), source.dtype), target, picks=picks)


def copy_launches(source: End, target: End, *, adding: bool = False) -> Iterator[Launch]:
    for piece in source.pieces:
        for common in target.part(piece.box).pieces:
            reading = End.of(piece.part(common.box), source.dtype, source.nodes)
            yield from _between_arrays(reading, End.of(common, target.dtype, target.nodes), adding)


def _between_arrays(source: End, target: End, adding: bool = False, picks: Picks | None = None) -> Iterator[Launch]:
    box, shape = source.box, source.box.shape
    axes = [axis for axis in reversed(source.main.order) if shape[axis] > 1 or (picks and axis == picks.axis)] or [0]
    read, written = axes[0], target.main.order[-1]
    tiled = written != read and min(shape[read], shape[written]) >= TILE // 2
    if tiled:
        # A warp covers a patch of whole memory sectors at both ends, and a block covers a tile.
        axes = [read, written, *(axis for axis in axes[1:] if axis != written)]
        digits = [Digit(read, 8), Digit(written, 4), Digit(read, 4, 8, 8), Digit(written, 8, 4, 4)]
        digits += [Digit(axis, -(-shape[axis] // TILE), TILE, TILE) for axis in axes[:2]]
        digits += [Digit(axis, shape[axis]) for axis in axes[2:]]
    else:
        digits = [Digit(axis, shape[axis]) for axis in axes]
    count = math.prod(digit.radix for digit in digits)
    if count > launch.MOST_ITEMS:
        axis = max(axes, key=lambda axis: 0 if picks and axis == picks.axis else shape[axis])
        middle = box.lower[axis] + shape[axis] // 2
        for bounds in (box.lower[axis], middle), (middle, box.upper[axis]):
            yield from _between_arrays(source.along(axis, *bounds), target.along(axis, *bounds), adding, picks)
        return
    settings = {"BLOCK": BLOCK, "EACH": EACH, "TILED": tiled, "ADDING": adding, "REAL_RESULT": target.dtype.kind == "f"}
    code = kernel_source(
        header("gpu/kernels/copy"),
        source,
        target,
        axes,
        digits,
        settings | {"PICKING": axes.index(picks.axis) if picks else -1},
    )
    table = np.column_stack((picks.weights, picks.positions)).astype(complex) if picks else None
    yield Launch(
        code, source, target, tuple(axes), tuple(digits), count, -(-count // (BLOCK * EACH)), BLOCK, twiddles=table
    )
