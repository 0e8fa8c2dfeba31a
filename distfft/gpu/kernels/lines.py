"""The kernel that transforms lines, with the callbacks and the copy to other owners inside it."""

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distfft.callbacks.expression import NOTHING
from distfft.codegen.butterflies import roots_of_unity, stage_twiddles
from distfft.codegen.cpp import header
from distfft.geometry.dtypes import DType
from distfft.gpu.ends import End
from distfft.gpu.kernels import launch
from distfft.gpu.kernels.butterflies import butterfly_source
from distfft.gpu.kernels.launch import Digit, Launch, kernel_source
from distfft.gpu.kernels.line_shapes import line_shape
from distfft.planner.problem import Operation


class Lines(NamedTuple):
    """An operation, or half of one.

    A line too long for a block is taken as `points` x `repeats`. The first half transforms at a stride, turns, and
    writes its short lines one after another, so it cannot work in place. The second transforms across those.
    """

    operation: Operation
    points: int
    repeats: int = 1
    first_half: bool = False
    filters: bool = False  # goes on through the target's expression and the inverse operation

    @classmethod
    def whole(cls, operation: Operation) -> "Lines":
        halved = operation.is_real and operation.length % 2 == 0
        return cls(operation, operation.length // 2 if halved else operation.length)

    @property
    def dtype(self) -> DType:
        return np.promote_types(self.operation.dtype_in, np.complex64)


def line_launches(
    lines: Lines, source: End, target: End, shared_limit: int, block: int | None = None
) -> Iterator[Launch]:
    """One for each part of the box in which the ends are cut along the lines alone. `block` is in threads."""
    box, line_axis = source.box, lines.operation.axis
    for axis in set(range(len(box.shape))) - {line_axis}:
        cuts = {piece.box.lower[axis] for piece in source.pieces + target.pieces} | {box.upper[axis]}
        if box.volume // box.shape[line_axis] * lines.repeats > launch.MOST_ITEMS:
            cuts.add(box.lower[axis] + box.shape[axis] // 2)
        if len(cuts) > 2:
            for bounds in itertools.pairwise(sorted(cuts)):
                yield from line_launches(
                    lines, source.along(axis, *bounds), target.along(axis, *bounds), shared_limit, block
                )
            return
    yield _launch(lines, source, target, shared_limit, block)


def _launch(lines: Lines, source: End, target: End, shared_limit: int, block: int | None) -> Launch:
    operation, extents, line_axis = lines.operation, source.box.shape, lines.operation.axis
    digits = [Digit(axis, extent) for axis, extent in enumerate(extents) if axis != line_axis and extent > 1]
    steps = lines.repeats, 1 if lines.first_half else lines.repeats
    if lines.repeats > 1 or not digits:
        digits.append(Digit(line_axis, lines.repeats, 1, lines.points if lines.first_half else 1))

    def distances(digit: Digit) -> list[int]:
        ends = (source, digit.source_step), (target, digit.target_step)
        return [abs(end.main.strides[digit.axis]) * step for end, step in ends]

    along = distances(Digit(line_axis, lines.points, *steps))
    across = [any(digit.radix > 1 and distances(digit)[end] < along[end] for digit in digits) for end in (0, 1)]
    digits.sort(key=lambda digit: distances(digit)[across[1]])
    axes = (*(digit.axis for digit in digits if digit.axis != line_axis), line_axis)

    stride = max((distance for distance, crosswise in zip(along, across, strict=True) if crosswise), default=0)
    if lines.filters:
        stride = min(stride, 1)  # it computes twice as long, which a second block on the multiprocessor must hide
    shape = line_shape(lines.points, lines.dtype.itemsize, stride, shared_limit, block, interleaved=all(across))
    assert shape is not None
    length = operation.length if operation.is_real else lines.points
    settings: dict[str, object] = {
        "POINTS": lines.points,
        "LENGTH": length,
        "REAL": operation.is_real,
        "INVERSE": operation.inverse,
        "FILTER": lines.filters,
        "TRUNCATED": operation.truncates,
        "FULL": operation.untruncated.spectrum_length * operation.truncates,
        "KEPT": operation.spectrum_length * operation.truncates,
        "HEAD": operation.kept[0] * operation.truncates,
        "TAIL": operation.kept[1] * operation.truncates,
        "SPLIT": lines.repeats > 1,
        "TURNED": lines.first_half,
        "RADICES": ", ".join(map(str, shape.radices)),
        "BACK_RADICES": ", ".join(map(str, reversed(shape.radices))),
        "STAGES": len(shape.radices),
        "LINES": shape.lines,
        "BLOCK": shape.lines * shape.threads,
        "FOREIGN_LOAD": source.dtype == NOTHING,
        "SKEW": shape.skew,
        "PITCH": shape.pitch,
    }
    real_ends = operation.dtype_in.kind == "f", operation.dtype_out.kind == "f"
    for name, end, step, crosswise, real in zip(
        ("SOURCE", "TARGET"), (source, target), steps, across, real_ends, strict=True
    ):
        contiguous = len(end.pieces) == 1 and end.main.strides[line_axis] == end.dtype.itemsize > 1
        starts = end.main.offset, *(end.main.strides[axis] for axis in axes[:-1])
        aligned = all(start % (2 * end.dtype.itemsize) == 0 for start in starts)
        settings |= {
            f"{name}_ACROSS": crosswise,
            f"{name}_STEP": step,
            f"{name}_STRIDE": f"{end.main.strides[line_axis] if len(end.pieces) == 1 else 0}ll",
            f"{name}_PAIRED": real and length > lines.points and contiguous and aligned,
            f"{name}_PIECES": end.box.shape[line_axis] if len(end.pieces) > 1 else 0,
        }
    body = [
        f"typedef {lines.dtype.name} Value;\ntypedef {np.finfo(lines.dtype).dtype.name} Real;",
        *map(butterfly_source, sorted(set(shape.radices))),
        header("gpu/kernels/lines"),
    ]
    count = math.prod(digit.radix for digit in digits)
    turns = operation.length if lines.first_half else lines.points * (length > lines.points)
    return Launch(
        kernel_source("\n".join(body), source, target, axes, digits, settings, [line_axis]),
        source,
        target,
        axes,
        tuple(digits),
        count,
        blocks=-(-count // shape.lines),
        threads=shape.lines * shape.threads,
        shared_bytes=shape.shared_bytes(lines.dtype.itemsize),
        lines_per_block=shape.lines,
        registers=shape.registers(lines.points, lines.dtype.itemsize),
        twiddles=_twiddles(shape.radices, turns, operation.length, lines.dtype, lines.filters),
    )


@lru_cache(maxsize=32)
def _twiddles(radices: tuple[int, ...], turns: int, length: int, dtype: DType, and_back: bool) -> NDArray[Any]:
    parts = [*_stage_twiddles(radices), roots_of_unity(np.arange(turns + 1), length)]
    return np.concatenate([*parts, *_stage_twiddles(radices[::-1] * and_back)]).astype(dtype)


def _stage_twiddles(radices: tuple[int, ...]) -> Iterator[NDArray[np.complex128]]:
    for number, radix in enumerate(radices):
        yield stage_twiddles(radix, math.prod(radices[:number])).ravel()


def piece_table(end: End, axes: tuple[int, ...]) -> NDArray[np.int64]:
    """For a line that crosses several arrays: each position's strides along the other axes, then its address."""
    *others, line_axis = axes
    table = np.empty((len(axes), end.box.shape[line_axis]), np.int64)
    for piece in end.pieces:
        span = piece.box.slices[line_axis]
        table[:-1, span] = np.array([piece.strides[axis] for axis in others]).reshape(-1, 1)
        table[-1, span] = piece.offset + piece.strides[line_axis] * np.arange(piece.box.shape[line_axis])
    return table
