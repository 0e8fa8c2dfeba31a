"""The kernels that transform lines, along one axis or two, with the maps and the copy to other owners inside them."""

import itertools
import math
import struct
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distfft.callbacks.expression import NOTHING
from distfft.codegen.butterflies import butterfly, prime_factors, radices_of, roots_of_unity, stage_twiddles
from distfft.codegen.cpp import header
from distfft.geometry.dtypes import DType
from distfft.gpu.ends import End
from distfft.gpu.kernels import launch
from distfft.gpu.kernels.launch import Digit, Launch, entry_source, kernel_source
from distfft.planner.problem import Operation


class Lines(NamedTuple):
    """An operation, or half of one.

    A line too long for a block is taken as `points` x `repeats`. The first half transforms at a stride, twiddles, and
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
    """Yields one for each part of the box in which the ends are cut along the lines alone. `block` is in threads."""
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
        "CROPPED": operation.space_length if operation.padding else 0,
        "SPLIT": lines.repeats > 1,
        "TWIDDLED": lines.first_half,
        "RADICES": ", ".join(map(str, shape.radices)),
        "BACK_RADICES": ", ".join(map(str, reversed(shape.radices))),
        "STAGES": len(shape.radices),
        "LINES": shape.lines,
        "BLOCK": shape.lines * shape.threads,
        "CPP_LOAD": source.dtype == NOTHING,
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
            f"{name}_PAIRED": real and length > lines.points and not operation.padding and contiguous and aligned,
            f"{name}_PIECES": end.box.shape[line_axis] if len(end.pieces) > 1 else 0,
        }
    body = [
        f"typedef {lines.dtype.name} Value;\ntypedef {np.finfo(lines.dtype).dtype.name} Real;",
        *map(butterfly_source, sorted(set(shape.radices))),
        header("gpu/kernels/twiddles"),
        header("gpu/kernels/lines"),
    ]
    count = math.prod(digit.radix for digit in digits)
    post_twiddles = operation.length if lines.first_half else lines.points * (length > lines.points)
    return Launch(
        kernel_source("\n".join(body), source, target, axes, digits, settings),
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
        twiddles=_twiddles(shape.radices, post_twiddles, operation.length, lines.dtype, lines.filters),
    )


@lru_cache(maxsize=32)
def _twiddles(radices: tuple[int, ...], post_twiddles: int, length: int, dtype: DType, and_back: bool) -> NDArray[Any]:
    parts = [*_stage_twiddles(radices), roots_of_unity(np.arange(post_twiddles + 1), length)]
    return np.concatenate([*parts, *_stage_twiddles(radices[::-1] * and_back)]).astype(dtype)


def _stage_twiddles(radices: tuple[int, ...]) -> Iterator[NDArray[np.complex128]]:
    for number, radix in enumerate(radices):
        yield stage_twiddles(radix, math.prod(radices[:number])).ravel()


def piece_table(end: End, axes: tuple[int, ...]) -> NDArray[np.int64]:
    """For a line that crosses several arrays: each position's strides along the other axes, then its offset."""
    *others, line_axis = axes
    table = np.empty((len(axes), end.box.shape[line_axis]), np.int64)
    for piece in end.pieces:
        span = piece.box.slices[line_axis]
        table[:-1, span] = np.array([piece.strides[axis] for axis in others]).reshape(-1, 1)
        table[-1, span] = piece.offset + piece.strides[line_axis] * np.arange(piece.box.shape[line_axis])
    return table


LARGEST_PRIME = 13
# By the size of a complex number: the largest butterfly that registers hold.
LARGEST_RADIX = {8: 32, 16: 16}
# Lines that lie across memory are taken side by side, in runs of this many bytes if they fit, and no fewer.
WIDE_RUN, NARROW_RUN = 128, 32
# From this stride on, each element of a line is on another page, and runs twice as wide pay even in one large block.
FAR_STRIDE = 2**19
USUAL_THREADS, MOST_THREADS = 128, 512
# Several blocks should fit on a multiprocessor, so that one computes while another loads.
USUAL_SHARED_BYTES = 72 * 1024
BANK_BYTES = 128
# Beside those that hold a thread's values.
SPARE_REGISTERS = 32


class LineShape(NamedTuple):
    """How a block of threads takes on lines of one length."""

    radices: tuple[int, ...]
    threads: int  # per line
    lines: int  # per block
    skew: int  # a slot is left empty after this many, which spreads strided accesses over the banks
    pitch: int  # slots per line

    def registers(self, points: int, itemsize: int) -> int:
        values = max(math.ceil(points / radix / self.threads) * radix for radix in self.radices)
        return values * itemsize // 4 + SPARE_REGISTERS

    def shared_bytes(self, itemsize: int) -> int:
        return self.lines * self.pitch * itemsize


def line_shape(
    points: int, itemsize: int, stride: int, shared_limit: int, block: int | None = None, *, interleaved: bool = False
) -> LineShape | None:
    """Returns None if the length has a large prime factor, or one line does not fit.

    `stride` is 0 unless the lines lie across memory at one end. Interleaved lines do so at both.
    """
    if points * itemsize > shared_limit or max(prime_factors(points), default=1) > LARGEST_PRIME:
        return None
    radices = radices_of(points, LARGEST_RADIX[itemsize])
    threads = _threads(points, radices)

    def with_lines(lines: int) -> LineShape:
        skew = 0 if radices[0] % 2 or (interleaved and lines * itemsize >= BANK_BYTES) else radices[0]
        # One more slot than points, for the Nyquist mode of a real line.
        return LineShape(radices, threads, lines, skew, (points + 1 + (points // skew if skew else 0)) | 1)

    width = 2 if stride >= FAR_STRIDE else 1
    usual = max(2 ** (USUAL_THREADS // threads).bit_length() // 2, width * WIDE_RUN // itemsize if stride else 1)
    shape = with_lines(max(1, block // threads) if block else usual)
    room = min(width * USUAL_SHARED_BYTES, shared_limit)
    while shape.lines > 1 and (shape.lines * threads > MOST_THREADS or shape.shared_bytes(itemsize) > room):
        shape = with_lines(shape.lines // 2)
    return shape if shape.shared_bytes(itemsize) <= shared_limit and threads <= MOST_THREADS else None


def _threads(points: int, radices: tuple[int, ...]) -> int:
    """The number that leaves the fewest idle, and then the smallest."""

    def slots(threads: int) -> int:
        return sum(math.ceil(points / radix / threads) * threads * radix for radix in radices)

    return min(sorted(points // radix for radix in radices), key=slots)


# A smaller box stays in the cache anyway.
UNCACHED_BYTES = 2**25
# The second sweep trails the first by this much: more than the blocks under way, and less than the cache.
LAG_BYTES = 2**23
LEAST_SLICE_BYTES, MOST_SLICE_BYTES = 2**20, 2**22


class Pair(NamedTuple):
    """A launch that transforms two axes in one trip through memory."""

    first: Launch
    second: Launch
    slices: int
    lag: int
    lines: tuple[int, int]  # per slice
    blocks_per_slice: tuple[int, int]

    @property
    def code(self) -> str:
        return entry_source({"first": self.first, "second": self.second})

    @property
    def blocks(self) -> int:
        return (self.slices + self.lag) * sum(self.blocks_per_slice)

    def progress(self, counters: int, launches: int) -> bytes:
        """The end of `Arguments` in entry.hpp."""
        return struct.pack(
            "Q8I8x", counters, launches % 2**32, self.slices, self.lag, 0, *self.lines, *self.blocks_per_slice
        )


def paired(first: Lines, second: Lines, source: End, work: End, target: End, shared_limit: int) -> Pair | None:
    """Returns None unless both sweeps can go through the same planes in the same order, with blocks of one size."""
    axes = (first.operation.axis, second.operation.axis)
    shape = work.box.shape
    itemsize = work.dtype.itemsize
    plane_bytes = shape[axes[0]] * shape[axes[1]] * itemsize
    plain = all(lines.repeats == 1 and lines.operation.kind == "fft" for lines in (first, second))
    if not plain or work.box.volume * itemsize < UNCACHED_BYTES or plane_bytes > MOST_SLICE_BYTES:
        return None

    def launches(block: int | None) -> list[Launch]:
        return [
            *line_launches(first, source, work, shared_limit, block),
            *line_launches(second, work, target, shared_limit, block),
        ]

    # Lines that lie across memory need the wider block.
    one, other, *more = launches(max(each.threads for each in launches(None)))
    alike = one.digits[1:] == other.digits[1:] and one.threads == other.threads
    if more or not alike or (other.digits[0].axis, one.digits[0].axis) != axes:
        return None
    planes = -(-LEAST_SLICE_BYTES // plane_bytes)
    lines = planes * one.digits[0].radix, planes * other.digits[0].radix
    blocks = [-(-count // each.lines_per_block) for count, each in zip(lines, (one, other), strict=True)]
    lag = max(1, round(LAG_BYTES / (planes * plane_bytes)))
    return Pair(one, other, -(-one.count // lines[0]), lag, lines, (blocks[0], blocks[1]))


_QUARTER_TURNS = {-1j: "over_i({})", -1: "-{}", 1j: "times_i({})"}


@cache
def butterfly_source(radix: int) -> str:
    """Defines `butterfly(Value (&v)[radix])`."""
    lines: list[str] = []
    outputs = butterfly([_Variable(lines, f"v[{number}]") for number in range(radix)])
    lines += [f"v[{number}] = {each.name};" for number, each in enumerate(outputs)]
    return f"INLINE void butterfly(Value (&v)[{radix}]) {{\n    " + "\n    ".join(lines) + "\n}"


class _Variable:
    """A C++ variable, whose arithmetic writes straight-line code."""

    def __init__(self, lines: list[str], formula: str) -> None:
        self.lines, self.name = lines, f"t{len(lines)}"
        lines.append(f"const Value {self.name} = {formula};")

    def __add__(self, other: "_Variable") -> "_Variable":
        return _Variable(self.lines, f"{self.name} + {other.name}")

    def __sub__(self, other: "_Variable") -> "_Variable":
        return _Variable(self.lines, f"{self.name} - {other.name}")

    def __mul__(self, constant: complex) -> "_Variable":
        if constant in _QUARTER_TURNS:
            return _Variable(self.lines, _QUARTER_TURNS[constant].format(self.name))
        real, imaginary = f"Real({constant.real!r})", f"Real({constant.imag!r})"
        return _Variable(self.lines, f"{self.name} * " + (f"Value{{{real}, {imaginary}}}" if constant.imag else real))
