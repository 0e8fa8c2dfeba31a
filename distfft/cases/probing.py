"""Validation without gathering.

A transform is linear, so its output's dot product with an outer product of random vectors equals its input's with
those vectors transformed. Each rank sums over its own bricks, a portion at a time.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import distfft
from distfft import Planar
from distfft.cases.case import Case, CppCallback
from distfft.cases.held import Piece
from distfft.cases.host_callbacks import Slices, called_back
from distfft.cases.trial import Trial
from distfft.cases.validation import Verdict
from distfft.cases.values import generate
from distfft.testing import EPSILON, in_double, l2_norm

Array = NDArray[Any]
PROBES = 2
# A probe sees the L2 error times a normal deviate.
DEVIATIONS = 4
PORTION = 2**16
SAMPLED_PORTIONS = 8


def probe(trial: Trial, comm: Any) -> Verdict:
    """Collective. Runs the transform again, without its store callback."""
    case, outputs = trial.case, list(zip(trial.output.pieces, trial.output.arrays, strict=True))
    with distfft.together(comm):
        samples = [
            (piece, array, slices, _read(array, piece, slices))
            for piece, array in outputs
            if piece.callback
            for slices in _sampled(piece, case.seed)
        ]
    if case.output.callbacks:
        trial.transform_without_store()
    stages = max(1, math.log2(case.points))
    epsilon = EPSILON[case.weakest_type.itemsize // 2]
    with distfft.together(comm), np.errstate(all="ignore"):
        probes = [_vectors(case, number) for number in range(PROBES)]
        terms, norms = [], []
        for piece, array in outputs:
            for slices in _portions(piece):
                values = _read(array, piece, slices)
                norms.append(l2_norm(values))
                terms.append([_dot(values, slices, outward) for outward, _ in probes])
        for piece in trial.input.pieces:
            for slices in _portions(piece):
                values = in_double(generate(slices, case))
                values = called_back(case, trial.maker, piece, slices, values, "load", spectral=case.inverse)
                terms.append([-_dot(values, slices, inward) * case.scale * case.norm_factor for _, inward in probes])
        own = _summed(terms), math.hypot(*norms), _store_fault(trial, samples, epsilon * stages)
    differences, norms_by_rank, faults = zip(*comm.allgather(own), strict=True)
    total, norm = _summed(differences), math.hypot(*norms_by_rank)
    difference = float(np.abs(total.real if case.real and case.inverse else total).max())
    if difference == norm == 0:
        return Verdict("unchecked", "a transform that returned zeros would pass too: the result is zero")
    error, limit = difference / norm if 0 < norm < math.inf else math.inf, DEVIATIONS * epsilon * math.sqrt(stages)
    if not error <= limit:
        return Verdict("failed", f"random probes put the L2 error at {error:.1e} (limit {limit:.1e})", error)
    for rank, fault in enumerate(faults):
        if fault:
            return Verdict("failed", f"on rank {rank}, {fault}", error)
    return Verdict("passed", "validated by random probes, without gathering", error)


def _vectors(case: Case, number: int) -> tuple[list[Array], list[Array]]:
    """One per axis for the output, each of mean square 1, and the same through the transposed transform."""
    rng, outward, inward = np.random.default_rng([case.seed, number]), [], []
    for axis, (length, kept) in enumerate(zip(case.shape, case.spectrum_shape, strict=True)):
        size = length if case.inverse else kept
        # No entry is small, so no element goes unseen; no two are equal, so no exchange does.
        phases = rng.choice([-1, 1], size) if case.real and case.inverse else np.exp(2j * np.pi * rng.random(size))
        vector = phases * rng.uniform(0.75, 1.25, size)
        outward.append(vector := vector * math.sqrt(size) / np.linalg.norm(vector))
        if axis in case.axes:
            vector = np.fft.ifft(vector, norm="forward")[:kept] if case.inverse else np.fft.fft(vector, length)
        if case.real and case.inverse and axis == case.axes[-1]:
            vector[1 : (length + 1) // 2] *= 2  # these stand for their conjugates too
        inward.append(vector)
    return outward, inward


def _dot(values: Array, slices: Slices, vectors: Sequence[Array]) -> complex:
    for part, vector in zip(slices[::-1], vectors[::-1], strict=True):
        # NumPy sums a contiguous axis pairwise, which keeps the check's own error small.
        values = np.multiply(values, vector[part], order="C").sum(axis=-1)
    return complex(values)


def _summed(rows: Sequence[Any]) -> Array:
    columns = np.array(rows, complex).reshape(-1, PROBES).T
    return np.ascontiguousarray(columns).sum(axis=-1)


def _store_fault(trial: Trial, samples: Sequence[tuple[Piece, Any, Slices, Array]], limit: float) -> str | None:
    case = trial.case
    for piece, array, slices, got in samples:
        before = _read(array, piece, slices)
        expected = called_back(case, trial.maker, piece, slices, before, "store", spectral=not case.inverse)
        errors = np.abs(got - expected)
        if not errors.max() <= limit * np.abs(expected).max() < math.inf:
            worst = np.unravel_index(errors.argmax(), errors.shape)
            index = tuple(int(part.start + step) for part, step in zip(slices, worst, strict=True))
            return f"the store callback left {got[worst]} at {index}, which should be {expected[worst]}"
    return None


def _portions(piece: Piece) -> Iterator[Slices]:
    """A C++ callback may read anywhere in its brick, so it gets the whole."""
    most, pending = math.inf if isinstance(piece.callback, CppCallback) else PORTION, [piece.slices]
    while pending:
        slices = pending.pop()
        extents = [part.stop - part.start for part in slices]
        if math.prod(extents) > most:
            axis = next(axis for axis, extent in enumerate(extents) if extent > 1)
            start, middle, stop = slices[axis].start, slices[axis].start + extents[axis] // 2, slices[axis].stop
            pending += [
                (*slices[:axis], half, *slices[axis + 1 :]) for half in (slice(middle, stop), slice(start, middle))
            ]
        elif all(extents):
            yield slices


def _sampled(piece: Piece, seed: int) -> list[Slices]:
    """The first portion, the last, and some between."""
    portions = list(_portions(piece))
    if len(portions) <= SAMPLED_PORTIONS:
        return portions
    between = 1 + np.random.default_rng(seed).choice(len(portions) - 2, SAMPLED_PORTIONS - 2, replace=False)
    return [portions[number] for number in (0, *between, -1)]


def _read(array: Any, piece: Piece, slices: Slices) -> Array:
    """A copy on the host, in double."""
    if isinstance(array, Planar):
        return _read(array.real, piece, slices) + 1j * _read(array.imag, piece, slices)
    pairs = zip(slices, piece.slices, strict=True)
    within = tuple(slice(part.start - whole.start, part.stop - whole.start) for part, whole in pairs)
    return in_double(array[within]).copy()
