"""An operation as part of a complex Fourier transform, for those that the vendor's library lacks.

A cosine or sine transform is the transform of the line's even or odd extension, with both shifted by a half or a whole
step. A truncated one picks some modes, or pads them with zeros.
"""

import math

import numpy as np
from numpy.typing import NDArray

from distfft.codegen.butterflies import roots_of_unity
from distfft.gpu.kernels.copies import Picks
from distfft.planner.problem import Operation

# In half steps, where a kind's first point and its first mode lie.
_SHIFTS = {
    "dct1": (0, 0), "dct2": (1, 0), "dct3": (0, 1), "dct4": (1, 1),
    "dst1": (2, 2), "dst2": (1, 2), "dst3": (2, 1), "dst4": (1, 1),
}  # fmt: skip


def embedded(operation: Operation) -> tuple[Picks, Operation, Picks]:
    """What goes into the transform, the transform, and what comes out of it."""
    period, dtype = operation.period, np.promote_types(operation.dtype, np.complex64)
    transform = Operation(operation.axis, "fft", period, period, dtype, operation.inverse and operation.is_fourier)
    before, after = (_fourier if operation.is_fourier else _mirrored)(operation)
    return before, transform, after


def _fourier(operation: Operation) -> tuple[Picks, Picks]:
    axis, length, (head, tail) = operation.axis, operation.length, operation.kept
    whole = Picks(axis, np.arange(length), np.ones(length, complex))
    modes = np.arange(-tail, head)
    if not operation.inverse:
        return whole, Picks(axis, np.roll(modes, -tail) % length, np.ones(len(modes), complex))
    padded = Picks(axis, np.zeros(length, np.int64), np.zeros(length, complex))
    padded.positions[modes] = modes % operation.spectrum_length
    # A real line is the real part of its positive modes, counted twice.
    padded.weights[modes] = np.where(operation.is_real & (modes > 0), 2, 1)
    return padded, whole


def _mirrored(operation: Operation) -> tuple[Picks, Picks]:
    period, sine = operation.period, operation.kind.startswith("dst")
    point_shift, mode_shift = _SHIFTS[operation.kind][:: -1 if operation.inverse else 1]
    points, modes = 2 * np.arange(operation.length_in) + point_shift, 2 * np.arange(operation.length_out) + mode_shift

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
