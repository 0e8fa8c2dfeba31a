"""Validation by gathering: rank 0 compares the output with one serial transform in double.

The reference uses none of the library's code for layouts, wave numbers, norms, truncation or Python callbacks.
"""

import math
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

import distfft
from distfft.cases.callbacks import Array, CaseCallbacks, PlacedBrick
from distfft.cases.case import Axis, Case
from distfft.cases.prepared import PreparedCase, input_values
from distfft.testing import in_double, l2_norm, mismatch, norm_ratio

Bricks = Sequence[Sequence[PlacedBrick]]  # by rank
HIDDEN_RESULT = "a transform that returned zeros would pass too"


class Verdict(NamedTuple):
    status: str
    message: str = ""
    l2_error: float | None = None
    linf_error: float | None = None


def serial_transform(case: Case, values: Array) -> Array:
    """The case's transform of a whole array, with its norm and scale."""
    fourier = [axis for axis in case.transformed if axis.is_fourier]
    for axis in case.transformed if case.inverse else ():
        values = padded(values, axis, axis.number)
    if fourier:
        transform = getattr(np.fft, "i" * case.inverse + "r" * case.real + "fftn")
        lengths, axes = [axis.length for axis in fourier], [axis.number for axis in fourier]
        values = transform(values, lengths, axes, "forward" if case.inverse else "backward")
    for axis in case.transformed:
        if not axis.is_fourier:
            values = cosine_or_sine(values, axis, axis.number, inverse=case.inverse, ortho=case.norm == "ortho")
        if not case.inverse:
            values = truncated(values, axis, axis.number)
    if case.inverse:
        values = values[tuple(map(slice, case.shape))]
    values *= case.scale * case.norm_factor
    return values


def cosine_or_sine(values: Array, axis: Axis, along: int, *, inverse: bool, ortho: bool) -> Array:
    """The axis's transform by SciPy, unscaled."""
    import scipy.fft

    if values.dtype.kind == "c":  # for which SciPy ignores `orthogonalize`
        real, imag = (
            cosine_or_sine(part, axis, along, inverse=inverse, ortho=ortho) for part in (values.real, values.imag)
        )
        return real + 1j * imag
    transform = getattr(scipy.fft, "i" * inverse + axis.kind[:3])
    norm = "forward" if inverse else "backward"
    return transform(values, int(axis.kind[3]), axis.length, axis=along, norm=norm, orthogonalize=ortho)


def truncated(values: Array, axis: Axis, along: int) -> Array:
    """The modes that the axis keeps."""
    if axis.modes == axis.length:
        return values
    kept = np.take(values, _kept_indices(axis), along)
    if axis.is_fourier and axis.modes % 2 == 0:  # the Nyquist mode, whose partner is dropped
        np.moveaxis(kept, along, 0)[axis.modes // 2] = 0
    return kept


def padded(values: Array, axis: Axis, along: int) -> Array:
    """The transpose of `truncated`."""
    if axis.modes == axis.length:
        return values
    shape, indices = list(values.shape), _kept_indices(axis)
    shape[along] = axis._replace(modes=axis.length).spectrum_length
    full = np.zeros(shape, values.dtype)
    np.moveaxis(full, along, 0)[indices] = np.moveaxis(values, along, 0)
    if axis.is_fourier and axis.modes % 2 == 0:
        np.moveaxis(full, along, 0)[indices[axis.modes // 2]] = 0
    return full


def _kept_indices(axis: Axis) -> Array:
    indices = np.arange(axis.spectrum_length)
    return (indices + axis.modes // 2) % axis.modes - axis.modes // 2 if axis.kind == "fft" else indices


def truncation_slack(case: Case, input_norm: float, output_norm: float) -> float:
    """Returns how much the limits grow where the kept part is weak, since rounding errors spread over all modes."""
    if not case.drops or case.tolerance or not output_norm:
        return 1
    typical = input_norm * case.gain * math.sqrt(math.prod(case.output_shape) / math.prod(case.input_shape))
    return max(1, typical / output_norm)


class GatheredCheck:
    """Validates a transform on rank 0. Make it before the transform, and call `verdict` after. Collective."""

    def __init__(self, prepared: PreparedCase) -> None:
        self._prepared, output = prepared, prepared.output
        self._earlier = output.side.gather(output.argument) if prepared.store_reads_output else None

    def verdict(self) -> Verdict:
        prepared, case, comm, verdict = self._prepared, self._prepared.case, self._prepared.comm, None
        output, returned = prepared.output.side.gather(prepared.output.argument), None
        if case.round_trip:
            prepared.undo()
            returned = prepared.input.side.gather(prepared.input.argument)
        inputs, outputs = (comm.gather(side.bricks) for side in (prepared.input, prepared.output))
        with distfft.together(comm), np.errstate(all="ignore"):
            if output is not None:
                verdict = _Reference(case, inputs, outputs, prepared.callbacks, self._earlier).judge(output, returned)
        return comm.bcast(verdict)


class _Reference:
    def __init__(
        self, case: Case, inputs: Bricks, outputs: Bricks, callbacks: CaseCallbacks, earlier: Array | None
    ) -> None:
        self._case, self._inputs, self._outputs, self._callbacks = case, inputs, outputs, callbacks
        self._earlier = earlier
        loaded = self._loaded(self._input())
        self._before_store = serial_transform(case, loaded)
        self._slack = truncation_slack(case, l2_norm(loaded), l2_norm(self._before_store)) if case.drops else 1

    def judge(self, output: Array, returned: Array | None) -> Verdict:
        """Compares the output with the reference, and the result of a round trip, `returned`, with the input."""
        expected = self._stored(self._before_store.copy())
        if not np.isfinite(expected).all():
            return Verdict("failed", "the reference has NaN or infinite values; check the callbacks and the scale")
        verdict = self._compare(output, expected, self._outputs)
        if verdict.status != "passed":
            return verdict
        if returned is not None:
            # What a callback added is subtracted again, and takes digits of the rest with it.
            wanted, growth = self._round_trip()
            back = self._compare(returned, wanted, self._inputs, 2 * growth * self._growth(expected))
            if back.status != "passed":
                return back._replace(message=f"after the round trip, {back.message}")
        if self._compare(self._stored(np.zeros_like(self._before_store)), expected, []).status == "passed":
            cause = "the scale, the tolerance or a callback hides the result"
            return verdict._replace(status="unchecked", message=f"{HIDDEN_RESULT}: {cause}")
        return verdict

    def _growth(self, expected: Array) -> float:
        return max(1, norm_ratio(expected, self._before_store))

    def _compare(self, got: Array, expected: Array, bricks: Bricks, slack: float = 1) -> Verdict:
        slices = [[brick.slices for brick in own] for own in bricks]
        message, l2, linf = mismatch(got, expected, slices, self._case.limits.times(slack * self._slack))
        return Verdict("failed" if message else "passed", message or "", l2, linf)

    def _round_trip(self) -> tuple[Array, float]:
        """Returns what a round trip should give back, and the factor by which its errors may grow."""
        case = self._case
        if not (case.truncates or case.drops or (case.real and case.inverse)):
            return self._input(), 1
        loaded = serial_transform(case.opposite(), self._before_store)
        unloaded = self._loaded(loaded.copy(), undo=True)
        # Little may be left of the input, beside a constant that the load added.
        offset = self._loaded(np.zeros_like(loaded), undo=True) if case.truncates or case.drops else None
        return unloaded, 1 if offset is None else max(1, norm_ratio(offset, unloaded))

    def _input(self) -> Array:
        return in_double(input_values(self._case, tuple(slice(0, length) for length in self._case.input_shape)))

    def _loaded(self, whole: Array, *, undo: bool = False) -> Array:
        for brick in chain(*self._inputs):
            self._callbacks.apply(self._case, "load", brick, brick.slices, whole[brick.slices], undo=undo)
        return whole

    def _stored(self, whole: Array) -> Array:
        for brick in chain(*self._outputs):
            earlier = None if self._earlier is None else in_double(self._earlier[brick.slices])
            self._callbacks.apply(self._case, "store", brick, brick.slices, whole[brick.slices], earlier=earlier)
        return whole
