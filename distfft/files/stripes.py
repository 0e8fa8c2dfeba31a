"""Two-phase I/O, for bricks that lie in the file as many short runs.

The array is cut into stripes, each one long run, and each rank gets an equal stretch of them. In a round, each rank
reads or writes one stripe, and the ranks exchange the pieces in which these stripes meet their bricks.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distfft.files.conversion import convert
from distfft.files.raw import PORTION
from distfft.geometry.box import Shape
from distfft.geometry.portions import Slices, extents, within

_PRIME = 2**127 - 1

# A `with` block round a rank's own work, whose error it raises on all ranks.
Step = Callable[[], AbstractContextManager[None]]


class _Piece(NamedTuple):
    """A part of one of this rank's arrays, and the rank that it goes to or comes from."""

    rank: int
    array: Any
    part: Slices


class _Round(NamedTuple):
    """This rank's stripe with an array for it, and the pieces of that array and of the bricks, in the ranks' order."""

    stripe: Slices
    values: NDArray[Any]
    in_stripe: list[_Piece]
    in_bricks: list[_Piece]


class Stripes:
    """Moves an array between the ranks' bricks, which must tile it, and its stripes. Collective."""

    def __init__(self, comm: Any, shape: Shape, dtype: np.dtype[Any], bricks: Sequence[Sequence[Slices]]) -> None:
        self._comm, self._shape, self._dtype, self._own = comm, shape, dtype, bricks[comm.rank]
        self._owners = [rank for rank, own in enumerate(bricks) for _ in own]
        self._corners = np.array([[(part.start, part.stop) for part in box] for own in bricks for box in own])
        # A rank that holds more than its share exchanges more in a round, so the stripes shrink by as much.
        largest = max(sum(math.prod(extents(box)) for box in own) for own in bricks)
        self._most = max(1, PORTION * math.prod(shape) // (largest * comm.size))
        self._sent, self._received = _Message(comm, dtype), _Message(comm, dtype)

    def write(self, arrays: Sequence[Any], write: Callable[[Slices, NDArray[Any]], None], step: Step) -> None:
        """Calls `write` with each of this rank's stripes and its values."""
        ready: list[_Round] = []

        def flush() -> None:
            if ready and (last := ready.pop()).values.size:
                write(last.stripe, last.values)

        # A node's writes to one file take turns, so half of the ranks write while the others copy.
        for arrived, leaving in itertools.pairwise(itertools.chain([None], self._rounds(arrays), [None])):
            with step():
                flush()
                if arrived:
                    self._deliver(arrived.in_bricks, arrived.in_stripe)
                    ready.append(arrived)
                if leaving:
                    self._pack(leaving.in_bricks, leaving.in_stripe)
                if self._comm.rank % 2 or not leaving:
                    flush()
            if leaving:
                self._exchange()

    def read(self, arrays: Sequence[Any], read: Callable[[NDArray[Any], Slices], None], step: Step) -> None:
        """Calls `read` with an array to fill for each of this rank's stripes."""
        for stripe, values, in_stripe, in_bricks in self._rounds(arrays):
            with step():
                read(values, stripe)
                self._pack(in_stripe, in_bricks)
            self._exchange()
            with step():
                self._deliver(in_stripe, in_bricks)

    def _rounds(self, arrays: Sequence[Any]) -> Iterator[_Round]:
        shape, ranks = self._shape, self._comm.size
        # A stripe has one index of the first axes, several of the next, and all of the rest.
        block = [min(max(self._most // math.prod(shape[axis + 1 :]), 1), n) for axis, n in enumerate(shape)]
        grid = [-(-length // extent) for length, extent in zip(shape, block, strict=True)]
        count, buffer = math.prod(grid), np.empty(math.prod(block), self._dtype)
        for first in range(rounds := -(-count // ranks)):
            numbers = first + rounds * np.arange(ranks)
            lower = np.transpose(np.unravel_index(numbers % count, grid)) * block
            upper = np.where((numbers < count)[:, None], np.minimum(lower + block, shape), lower)
            stripes = np.stack([lower, upper], axis=-1)
            stripe = tuple(slice(*ends) for ends in stripes[self._comm.rank].tolist())
            values = np.ndarray(extents(stripe), self._dtype, buffer)
            in_stripe = [_Piece(self._owners[n], values, part) for n, part in _overlaps(stripe, self._corners)]
            in_bricks = [
                _Piece(rank, array, part)
                for box, array in zip(self._own, arrays, strict=True)
                for rank, part in _overlaps(box, stripes)
            ]
            yield _Round(stripe, values, in_stripe, sorted(in_bricks, key=lambda piece: piece.rank))

    def _pack(self, sources: Sequence[_Piece], targets: Sequence[_Piece]) -> None:
        self._received.lay_out(targets)
        self._sent.lay_out(sources)
        for piece, place in self._sent.places:
            convert(np.asarray(piece.array[piece.part]), self._dtype, place)

    def _exchange(self) -> None:
        if self._comm.size > 1:  # or it may be NO_MPI
            self._comm.Alltoallv(*((message.bytes, message.sizes) for message in (self._sent, self._received)))

    def _deliver(self, sources: Sequence[_Piece], targets: Sequence[_Piece]) -> None:
        """Unpacks the last exchange, and copies the pieces that stay on this rank."""
        for piece, place in self._received.places:
            piece.array[piece.part] = place
        staying = ([piece for piece in pieces if piece.rank == self._comm.rank] for pieces in (sources, targets))
        for source, target in zip(*staying, strict=True):
            values = np.asarray(source.array[source.part])
            target.array[target.part] = values if values.dtype == self._dtype else convert(values, self._dtype)


class _Message:
    """The pieces for or from other ranks, one after another. Its memory is used again, to spare page faults."""

    def __init__(self, comm: Any, dtype: np.dtype[Any]) -> None:
        self._rank, self._dtype = comm.rank, dtype
        self.bytes, self.sizes = np.empty(0, np.uint8), np.zeros(comm.size, int)
        self.places: list[tuple[_Piece, NDArray[Any]]] = []

    def lay_out(self, pieces: Sequence[_Piece]) -> None:
        pieces = [piece for piece in pieces if piece.rank != self._rank]
        sizes = [math.prod(extents(piece.part)) * self._dtype.itemsize for piece in pieces]
        if sum(sizes) > len(self.bytes):
            self.bytes = np.empty(sum(sizes), np.uint8)
        self.sizes[:], self.places, start = 0, [], 0
        for piece, size in zip(pieces, sizes, strict=True):
            self.places.append((piece, np.ndarray(extents(piece.part), self._dtype, self.bytes, start)))
            self.sizes[piece.rank] += size
            start += size


def _overlaps(box: Slices, corners: NDArray[Any]) -> Iterator[tuple[int, Slices]]:
    """Yields the index of each box in `corners` that meets `box`, and the part of `box` that they share."""
    lower = np.maximum(corners[..., 0], [part.start for part in box])
    upper = np.minimum(corners[..., 1], [part.stop for part in box])
    for number in np.flatnonzero((lower < upper).all(axis=1)).tolist():
        yield number, within(tuple(map(slice, lower[number].tolist(), upper[number].tolist())), box)


def box_hash(*boxes: Slices) -> int:
    """Sums a polynomial with a term for each element, so boxes tile an array if their hashes add up to its own."""
    return sum(math.prod(_span_hash(axis, part) for axis, part in enumerate(box)) for box in boxes)


def cover_once(hashes: Sequence[int], shape: Shape) -> bool:
    """Whether the boxes with these hashes cover an array exactly once."""
    whole = tuple(slice(0, length) for length in shape)
    return (sum(hashes) - box_hash(whole)) % _PRIME == 0


def _span_hash(axis: int, part: slice) -> int:
    base = pow(3, 1000 + 97 * axis, _PRIME) + axis
    return pow(base, part.stop, _PRIME) - pow(base, part.start, _PRIME)
