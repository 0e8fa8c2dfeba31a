"""Shares out the axes of a pass among as few tiles as pay, folding an axis in two or three where a tile ends within it.

A folded axis becomes several axes of both ends. Its points count from the last of them and its modes from the first,
so the two ends order it differently, and some sweep must work out of place.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from distfft.callbacks.expression import NOTHING
from distfft.codegen.butterflies import divisors
from distfft.geometry.box import Box, with_length
from distfft.gpu.ends import End, Piece
from distfft.gpu.kernels import pairs
from distfft.gpu.kernels.shapes import best_shape
from distfft.gpu.kernels.tiles import Factor, Reach, Stretch, Tile, Workload, bystanders
from distfft.planner.factors import Factors
from distfft.planner.problem import Operation
from distfft.runtime.four_step import in_folded_indices

# A longer line may have a sweep for just a factor of it, and a shorter one is only folded to fill up tiles.
LONG_LINE = 1024
LEAST_FACTOR, LARGEST_FACTOR = 16, 4096


class Tiling(NamedTuple):
    """The ends, folded, and the tiles in the order of their sweeps."""

    source: End
    target: End
    tiles: list[Tile]

    @property
    def spectrum(self) -> End:
        """The end that is laid out as the data is between the sweeps."""
        return self.source if self.tiles[0].backwards else self.target

    @property
    def mirrors(self) -> bool:
        """Whether the spectrum's end stands for more modes than it stores, and so cannot be worked in."""
        return any(factor.mirrored for tile in self.tiles for factor in tile.factors)


class _Share(NamedTuple):
    """A factor of an operation's length that a tile takes."""

    operation: Operation
    length: int
    done: int = 1  # the product of the earlier factors


Shares = tuple[_Share, ...]


def tiling(
    source: End, target: End, operations: Sequence[Operation], shared_limit: int, *, folds: bool
) -> Tiling | None:
    """For plain Fourier transforms. Returns None if one does not fit. A real inverse goes the forward way backwards."""
    backwards = operations[-1].is_real and operations[-1].inverse
    space, spectrum = (target, source) if backwards else (source, target)
    order = space.main.order
    chain = sorted(operations, key=lambda each: (not each.is_real, -order.index(each.axis)))
    real = chain[0].is_real
    # Modes past the middle of a folded real line are found by their mirror images, and some twice.
    folds_real = len(chain) == 1 and len(spectrum.pieces) == 1 and not (backwards and spectrum.dtype == NOTHING)
    volume = math.prod(max(extents) for extents in zip(space.box.shape, spectrum.box.shape, strict=True))

    def may_fold(operation: Operation) -> bool:
        return folds and (folds_real or not operation.is_real)

    def cycles(shares: Shares, first: bool, last: bool) -> float:
        own = tuple(map(_shortened, shares))
        whole = [share.operation.axis for share in shares if share.length == share.operation.length]
        ends = space if first else spectrum, spectrum
        axes = {share.operation.axis for share in shares}
        if any(outer and len(end.cut_axes & axes) > 1 for end, outer in zip(ends, (first, last), strict=True)):
            return math.inf
        beside = [axis for axis in bystanders(ends, whole) if axis not in {each.axis for each in chain}]
        reaches = _reach(ends[0], shares, beside, 0, spectral=not first), _reach(spectrum, shares, beside, -1)
        extent = math.prod(space.box.shape[axis] for axis in beside)
        count = max(1, volume // extent // math.prod(share.length for share in shares) // (1 + (real and not first)))
        if backwards:
            own, reaches = own[::-1], reaches[::-1]
        shape = best_shape(
            Workload(own, extent, count, reaches, in_place=not (first or (last and backwards))), shared_limit
        )
        so_far = [*(each.length for each in chain[: chain.index(shares[-1].operation)]), *shares[-1][1:]]
        plane_bytes, size = (each * chain[0].dtype.itemsize for each in (extent * math.prod(so_far), volume))
        trails = not first and pairs.is_worthwhile(plane_bytes, size)
        return shape.cycles * (pairs.SHARE_OF_TIME if trails else 1) if shape else math.inf

    def next_tiles(number: int, left: int) -> Iterator[tuple[Shares, int, int]]:
        """Each with the operation at which the next tile begins, and what is left of that one's length."""
        operation, done = chain[number], chain[number].length // left
        shares: Shares = (_Share(operation, left, done),)
        if left > LONG_LINE and may_fold(operation):
            for factor in divisors(left):
                if LEAST_FACTOR <= factor <= min(left // LEAST_FACTOR, LARGEST_FACTOR):
                    yield (_Share(operation, factor, done),), number, left // factor
        for later, following in enumerate(chain[number + 1 :], number + 1):
            yield shares, later, following.length
            for factor in divisors(following.length)[1:-1] if done == 1 and may_fold(following) else ():
                yield (*shares, _Share(following, factor)), later, following.length // factor
            shares = (*shares, _Share(following, following.length))
        yield shares, len(chain), 1

    @cache
    def cheapest(number: int, left: int) -> tuple[float, tuple[Shares, ...]]:
        best: tuple[float, tuple[Shares, ...]] = (0.0 if number == len(chain) else math.inf), ()
        for shares, *rest in next_tiles(number, left) if number < len(chain) else ():
            if (own := cycles(shares, (number, left) == (0, chain[0].length), rest[0] == len(chain))) < best[0]:
                later, tiles = cheapest(*rest)
                best = min(best, (own + later, (shares, *tiles)), key=lambda each: each[0])
        return best

    _, chosen = cheapest(0, chain[0].length)
    if not chosen:
        return None
    space, spectrum, tiles = _folded(space, spectrum, chosen)
    if backwards:
        return Tiling(spectrum, space, [Tile(tile.factors[::-1], backwards=True) for tile in reversed(tiles)])
    return Tiling(space, spectrum, tiles)


def _shortened(share: _Share) -> Operation:
    """Only the first factor of a real line is real."""
    operation, length, done = share
    if done > 1:
        operation = replace(operation, kind="fft", dtype=operation.spectrum_dtype)
    return replace(operation, length=length, modes=length)


def _reach(end: End, shares: Shares, beside: Sequence[int], leading: int, *, spectral: bool = True) -> Reach:
    """As it will be once that end is folded."""
    strides, extents = [abs(stride) for stride in end.main.strides], end.box.shape
    stretches = {axis: [Stretch(strides[axis], extent, axis in beside)] for axis, extent in enumerate(extents)}
    for operation, length, done in shares:
        axis, left = operation.axis, operation.length // length // done
        slower, faster = (left, done) if spectral else (done, left)
        stride, length = strides[axis] * faster, min(length, extents[axis])
        stretches[axis] = [
            Stretch(stride, length, True),
            Stretch(strides[axis], faster, False),
            Stretch(stride * length, slower, False),
        ]
    step = stretches[shares[leading].operation.axis][0].stride
    return Reach.of(itertools.chain(*stretches.values()), end.dtype.itemsize, step)


def _folded(space: End, spectrum: End, chosen: Sequence[Shares]) -> tuple[End, End, list[Tile]]:
    """A factor keeps its axis's number, and what is left of the line becomes a new last axis."""
    tiles, done = list[Tile](), dict[int, tuple[Operation, ...]]()
    newest: dict[int, int] = {}
    for shares in chosen:
        factors = []
        for share in shares:
            whole = share.operation
            earlier, axis = done.get(whole.axis, ()), newest.get(whole.axis, whole.axis)
            operation = replace(_shortened(share), axis=axis)
            done[whole.axis] = (*earlier, operation)
            if (left := whole.length // Factor(operation, earlier).period) > 1:
                newest[whole.axis], halves = len(space.box.shape), Factors(axis, share.length, left)
                space = _fold(space, halves, spectral=False)
                spectrum = _fold(_as_rows(spectrum, operation, halves), halves, spectral=True)
                spectrum = spectrum.along(axis, 0, operation.spectrum_length)
            factors.append(Factor(operation, earlier, whole.is_real and bool(earlier) and left == 1))
        tiles.append(Tile(tuple(factors)))
    return space, spectrum, tiles


def _as_rows(spectrum: End, operation: Operation, halves: Factors) -> End:
    """A real line's spectrum with the modes that are not stored."""
    if not operation.is_real:
        return spectrum
    box = spectrum.box.resized(halves.axis, halves.length)
    return End.of(spectrum.main._replace(box=box), spectrum.dtype, spectrum.nodes)


def _fold(end: End, halves: Factors, *, spectral: bool) -> End:
    axis, ndim = halves.axis, len(end.box.shape)
    multiples = (1, halves.rows) if spectral else (halves.columns, 1)

    def appended(values: Sequence[int]) -> tuple[int, ...]:
        return (*values[: axis + 1], *values[axis + 2 :], values[axis + 1])

    pieces = []
    for piece in end.pieces:
        stride = piece.strides[axis]
        strides = appended(halves.with_axis_as(piece.strides, multiples[0] * stride, multiples[1] * stride))
        for box in halves.pieces(piece.box, spectral):
            start = int(np.dot(box.lower[axis : axis + 2], multiples)) - piece.box.lower[axis]
            folded = Box(appended(box.lower), appended(box.upper))
            pieces.append(Piece(folded, piece.base, piece.offset + start * stride, strides, piece.near))
    box = Box((*end.box.lower, 0), (*with_length(end.box.upper, axis, halves.rows), halves.columns))
    folding = [(each, multiples[0] if each == axis else 1) for each in range(ndim)] + [(axis, multiples[1])]
    return End(box, tuple(pieces), end.dtype, in_folded_indices(end.nodes, tuple(folding)))
