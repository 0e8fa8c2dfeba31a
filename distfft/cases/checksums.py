"""Validation without gathering, by random checksums, as Freivalds' algorithm checks a matrix product.

A transform is linear, so its output's dot product with an outer product of random vectors equals its input's with
those vectors transformed. Each rank sums over its own bricks, a portion at a time.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import distfft
from distfft import Planar
from distfft.cases.callbacks import Array, PlacedBrick
from distfft.cases.case import Axis, Case, CppCallback
from distfft.cases.prepared import LocalArrays, PreparedCase, input_values
from distfft.cases.reference import HIDDEN_RESULT, Verdict, cosine_or_sine, padded, truncated, truncation_slack
from distfft.geometry.portions import Slices, portions, within
from distfft.testing import in_double, l2_norm

CHECKSUMS = 2
# A checksum sees the L2 error times a normal deviate.
DEVIATIONS = 4
PORTION = 2**16  # elements
SAMPLED_PORTIONS = 8
# The ends of a line that a cosine or sine transform counts half, and those that its inverse does.
_HALVED_ENDS = {
    "dct1": ([0, -1], [0, -1]),
    "dct2": ([], [0]),
    "dct3": ([0], []),
    "dst2": ([], [-1]),
    "dst3": ([-1], []),
}


class _Sums(NamedTuple):
    """The checksums and norms of a transform's input or output, over all ranks."""

    checksums: Array
    norm: float
    offset_norm: float  # of the constants that its callbacks add


class _Sample(NamedTuple):
    """A portion in which a store callback is checked, with what it held before if the callback can read that."""

    brick: PlacedBrick
    array: Any
    part: Slices
    earlier: Array | None


class ChecksumCheck:
    """Validates a transform by checksums. Make it before the transform, and call `verdict` after. Collective."""

    def __init__(self, prepared: PreparedCase) -> None:
        self._prepared, self._case, self._comm = prepared, prepared.case, prepared.comm
        with distfft.together(self._comm):
            self._samples = [
                _Sample(brick, array, part, _read(array, brick, part) if prepared.store_reads_output else None)
                for brick, array in zip(prepared.output.bricks, prepared.output.arrays, strict=True)
                if brick.callback
                for part in _sampled(brick, self._case.seed)
            ]

    def verdict(self) -> Verdict:
        """Judges the result. With a store callback, which checksums cannot see through, it transforms again without."""
        prepared, case = self._prepared, self._case
        with distfft.together(self._comm):
            stored = [_read(sample.array, sample.brick, sample.part) for sample in self._samples]
        way_back = self._round_trip() if case.round_trip else None
        if case.output.callbacks or case.round_trip:
            prepared.transform_without_store()
        outward, inward = _vectors(case)
        generated = (
            (brick, part, in_double(input_values(case, part)))
            for brick in prepared.input.bricks
            for part in _portions(brick)
        )
        before = self._sums(generated, inward, "load")
        after = self._sums(_contents(prepared.output), outward)
        slack = truncation_slack(case, before.norm, after.norm)
        verdict = _compare(case, before, after, slack)
        if verdict.status != "passed":
            return verdict
        if way_back:
            back = _compare(case.opposite(), *way_back, slack * _round_trip_slack(way_back))
            if back.status != "passed":
                return back._replace(message=f"after the round trip, {back.message}")
        with distfft.together(self._comm), np.errstate(all="ignore"):
            own = next(filter(None, map(self._store_fault, self._samples, stored)), None)
        for rank, fault in enumerate(self._comm.allgather(own)):
            if fault:
                return verdict._replace(status="failed", message=f"on rank {rank}, {fault}")
        return verdict._replace(message="validated by random checksums, without gathering")

    def _round_trip(self) -> tuple[_Sums, _Sums]:
        """Runs the opposite transform, and returns the sums of its input and output, without their callbacks."""
        prepared, (outward, inward) = self._prepared, _vectors(self._case.opposite())
        before = self._sums(_contents(prepared.output), inward, "store")
        prepared.undo()
        return before, self._sums(_contents(prepared.input), outward, "load")

    def _sums(
        self,
        parts: Iterable[tuple[PlacedBrick, Slices, Array]],
        vectors: Sequence[Sequence[Array]],
        direction: str = "",
    ) -> _Sums:
        """Sums some portions. A direction first applies the load callback, or undoes the store callback."""
        terms, norms, offsets = [], [], []
        apply = partial(self._prepared.callbacks.apply, self._case, direction, undo=direction == "store")
        with distfft.together(self._comm), np.errstate(all="ignore"):
            for brick, part, values in parts:
                if direction:
                    apply(brick, part, values)
                    if self._case.round_trip:
                        offsets.append(l2_norm(apply(brick, part, np.zeros_like(values))))
                terms.append([_dot(values, part, each) for each in vectors])
                norms.append(l2_norm(values))
            own = _summed(terms), math.hypot(*norms), math.hypot(*offsets)
        sums, norms_by_rank, offsets_by_rank = zip(*self._comm.allgather(own), strict=True)
        return _Sums(_summed(sums), math.hypot(*norms_by_rank), math.hypot(*offsets_by_rank))

    def _store_fault(self, sample: _Sample, got: Array) -> str | None:
        """Says where `got` is not what the store callback makes of the output, which now holds the run without it."""
        brick, array, part, earlier = sample
        before = _read(array, brick, part)
        expected = self._prepared.callbacks.apply(self._case, "store", brick, part, before, earlier=earlier)
        errors = np.abs(got - expected)
        if errors.max() <= self._case.limits.largest * np.abs(expected).max() < math.inf:
            return None
        worst = np.unravel_index(errors.argmax(), errors.shape)
        index = tuple(int(each.start + step) for each, step in zip(part, worst, strict=True))
        return f"the store callback left {got[worst]} at {index}, which should be {expected[worst]}"


def _round_trip_slack(ends: Sequence[_Sums]) -> float:
    """Returns how much the limit grows because a callback's constant, added and subtracted, costs digits."""
    return 2 * max(1 + end.offset_norm / end.norm if end.norm else 1 for end in ends)


def _compare(case: Case, before: _Sums, after: _Sums, slack: float) -> Verdict:
    with np.errstate(all="ignore"):
        total = after.checksums - before.checksums * (case.scale * case.norm_factor)
    difference = float(np.abs(total.real if case.real and case.inverse else total).max())
    if difference == after.norm == 0:
        return Verdict("unchecked", f"{HIDDEN_RESULT}: the result is zero")
    error = difference / after.norm if 0 < after.norm < math.inf else math.inf
    if not error <= (limit := DEVIATIONS * slack * case.limits.l2):
        return Verdict("failed", f"random checksums put the L2 error at {error:.1e} (limit {limit:.1e})", error)
    if limit >= 1:
        return Verdict("unchecked", f"a wrong result would pass too: the limit on the L2 error is {limit:.1e}", error)
    return Verdict("passed", "", error)


def _vectors(case: Case) -> tuple[list[list[Array]], list[list[Array]]]:
    """For each checksum, a vector per axis of the output, and the same through the transposed transform."""
    outward, inward, transformed = [], [], {axis.number: axis for axis in case.transformed}
    for number in range(CHECKSUMS):
        rng = np.random.default_rng([case.seed, number])
        outward.append([_random_vector(rng, size, real=case.real and case.inverse) for size in case.output_shape])
        inward.append(
            [
                _transposed(case, transformed[n], each) if n in transformed else each
                for n, each in enumerate(outward[-1])
            ]
        )
    return outward, inward


def _random_vector(rng: Any, size: int, *, real: bool) -> Array:
    """Returns a vector of mean square 1 whose entries all differ and none is small, so that no error hides."""
    phases = rng.choice([-1, 1], size) if real else np.exp(2j * np.pi * rng.random(size))
    vector = phases * rng.uniform(0.75, 1.25, size)
    return vector * math.sqrt(size) / np.linalg.norm(vector)


def _transposed(case: Case, axis: Axis, vector: Array) -> Array:
    """Takes a vector along an output axis through the transpose of that axis's transform."""
    vector = np.pad(vector, (0, axis.length - axis.points)) if case.inverse else padded(vector, axis, 0)
    if not axis.is_fourier:
        # Its kernel's transpose is its inverse's kernel. Only the weights of their ends differ.
        ortho, weights = case.norm == "ortho", np.ones((2, axis.length))
        for row, ends in zip(weights, () if ortho else _HALVED_ENDS.get(axis.kind, ()), strict=False):
            row[ends] = 0.5
        own, other = weights[::-1] if case.inverse else weights
        vector = own * cosine_or_sine(vector / other, axis, 0, inverse=not case.inverse, ortho=ortho)
    elif not case.inverse:
        vector = np.fft.fft(vector, axis.length)
    else:
        vector = np.fft.ifft(vector, norm="forward")
        if axis.kind == "rfft":
            vector = vector[: axis.length // 2 + 1]
            vector[1 : (axis.length + 1) // 2] *= 2  # these stand for their conjugates too
    return truncated(vector, axis, 0) if case.inverse else vector[: axis.points]


def _dot(values: Array, part: Slices, vectors: Sequence[Array]) -> complex:
    for span, vector in zip(part[::-1], vectors[::-1], strict=True):
        # NumPy sums a contiguous axis pairwise, which keeps the check's own error small.
        values = np.multiply(values, vector[span], order="C").sum(axis=-1)
    return complex(values)


def _summed(rows: Sequence[Any]) -> Array:
    columns = np.array(rows, complex).reshape(-1, CHECKSUMS).T
    return np.ascontiguousarray(columns).sum(axis=-1)


def _contents(local: LocalArrays) -> Iterator[tuple[PlacedBrick, Slices, Array]]:
    for brick, array in zip(local.bricks, local.arrays, strict=True):
        yield from ((brick, part, _read(array, brick, part)) for part in _portions(brick))


def _portions(brick: PlacedBrick) -> Iterator[Slices]:
    """Cuts a brick into portions, unless it has a C++ callback, which may read anywhere in it."""
    return portions(brick.slices, math.inf if isinstance(brick.callback, CppCallback) else PORTION)


def _sampled(brick: PlacedBrick, seed: int) -> list[Slices]:
    """Picks the portions in which a store callback is checked: the first, the last, and some between."""
    parts = list(_portions(brick))
    if len(parts) <= SAMPLED_PORTIONS:
        return parts
    between = 1 + np.random.default_rng(seed).choice(len(parts) - 2, SAMPLED_PORTIONS - 2, replace=False)
    return [parts[number] for number in (0, *between, -1)]


def _read(array: Any, brick: PlacedBrick, part: Slices) -> Array:
    """Copies a part of a brick to the host, in double."""
    if isinstance(array, Planar):
        return _read(array.real, brick, part) + 1j * _read(array.imag, brick, part)
    return in_double(array[within(part, brick.slices)]).copy()
