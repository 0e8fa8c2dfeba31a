"""What both ways of validating share: a case's serial transform in double, and the verdict.

It uses none of the library's code for layouts, wave numbers, norms or truncation.
"""

import math
from typing import NamedTuple

import numpy as np

from distfft.cases.callbacks import Array
from distfft.cases.case import Axis, Case

HIDDEN_RESULT = "a transform that returned zeros would pass too"


class Verdict(NamedTuple):
    """The fields of a case's `Result` that validation gives."""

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
        lengths, axes = [axis.length for axis in fourier], [axis.number for axis in fourier]
        if case.inverse:
            values = (np.fft.irfftn if case.real else np.fft.ifftn)(values, lengths, axes, "forward")
        else:
            values = (np.fft.rfftn if case.real else np.fft.fftn)(values, lengths, axes)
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
