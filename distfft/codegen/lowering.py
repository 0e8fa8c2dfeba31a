"""Lowers any one-dimensional operation to complex Fourier transforms and a few simple steps round them.

A line is a flat row of reals, in which a complex number is two neighbours. Real lines, padded lines, truncated spectra
and the eight cosine and sine kinds all become picks, plane rotations and transforms of about their own length.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distfft.codegen.butterflies import roots_of_unity
from distfft.geometry.partition import Integers
from distfft.planner.problem import Operation

# The index that picks a zero.
ZERO = -1


class Pick(NamedTuple):
    """Real `i` of the new line is real `indices[i]` of the old."""

    indices: Integers


class Rotate(NamedTuple):
    """Multiplies each pair of reals by its own 2 x 2 matrix."""

    matrices: NDArray[np.float64]


class Dft(NamedTuple):
    """The complex transform of the whole line, not normalised."""

    length: int
    inverse: bool = False


class RealSplit(NamedTuple):
    """Turns the transform of a real line's `half` pairs into its `half + 1` modes, or back.

    Mode k comes to `gain * mirror + weights[k] * (value - mirror)`, with `mirror` the conjugate of entry `half - k`.
    """

    half: int
    inverse: bool = False

    @property
    def gain(self) -> int:
        return 2 if self.inverse else 1

    def weights(self, count: int) -> NDArray[np.complex128]:
        weights = 1 - 1j * roots_of_unity(np.arange(count), 2 * self.half)
        return weights.conj() if self.inverse else weights / 2


class OddReal(NamedTuple):
    """The transform between an odd number of reals and the modes up to the middle."""

    length: int
    inverse: bool = False


Step = Pick | Rotate | Dft | RealSplit
Outline = list[Step | OddReal]


def lower(operation: Operation) -> list[Step]:
    """The steps for one line. A cosine or sine transform takes one real line, so a complex one is two."""
    return [each for step in outline(operation) for each in _spelled_out(step)]


def _spelled_out(step: Step | OddReal) -> list[Step]:
    if isinstance(step, OddReal):
        return as_complex(step)
    return [_real_ends(2 * step.half), step] if isinstance(step, RealSplit) and step.inverse else [step]


def as_complex(step: OddReal) -> list[Step]:
    """The same by a complex transform of its length, which is twice the arithmetic."""
    length, points = step.length, np.arange(step.length)
    if not step.inverse:
        return [_pairs(points, ZERO), Dft(length), Pick(np.arange(length + 1))]
    # The line is the real part of its positive modes, counted twice.
    indices = np.arange(length + 1)
    padded = Pick(np.append(indices, np.full(length - 1, ZERO)))
    return [*_weighted(indices, np.where(indices > 1, 2, 1)), padded, Dft(length, inverse=True), Pick(2 * points)]


def outline(operation: Operation) -> Outline:
    """The steps of `lower`, for a back end that has odd real transforms, and whose inverse split takes real ends."""
    if not operation.is_fourier:
        steps = _trigonometric(operation)
    elif operation.is_real:
        steps = (_real_inverse if operation.inverse else _real_forward)(operation.length)
    else:
        steps = [Dft(operation.length, operation.inverse)]
    space = [_padded(operation)] if operation.padding else []
    spectrum = [_resized(operation)] if operation.truncates else []
    return [*spectrum, *steps, *space] if operation.inverse else [*space, *steps, *spectrum]


def products(factors: NDArray[Any]) -> Rotate:
    """The step that multiplies by complex numbers."""
    return Rotate(np.stack([factors.real, -factors.imag, factors.imag, factors.real], -1).reshape(-1, 2, 2))


def chirp(length: int, inverse: bool) -> NDArray[np.complex128]:
    """Bluestein's method multiplies by this, convolves with its conjugate, and multiplies by it again."""
    return roots_of_unity(np.arange(length) ** 2 % (2 * length) * (-1 if inverse else 1), 2 * length)


def chirp_spectrum(length: int, padded: int, inverse: bool) -> NDArray[np.complex128]:
    """The transform of that convolution's kernel on a longer line, divided by the factor of the round trip."""
    kernel, values = np.zeros(padded, complex), chirp(length, inverse).conj()
    kernel[:length], kernel[padded - length + 1 :] = values, values[:0:-1]
    return np.fft.fft(kernel, norm="forward")


def _pairs(real: Any, imag: Any) -> Pick:
    return Pick(np.stack(np.broadcast_arrays(real, imag), -1).ravel())


def _complex(indices: Integers) -> Pick:
    return _pairs(np.where(indices == ZERO, ZERO, 2 * indices), np.where(indices == ZERO, ZERO, 2 * indices + 1))


def whole_pairs(indices: Integers) -> Integers:
    """Follows an odd number of picks with that of a zero."""
    return np.append(indices, [ZERO] * (len(indices) % 2)).astype(np.int64)


def _weighted(indices: Integers, factors: NDArray[Any]) -> list[Step]:
    """Picks reals, and multiplies each by its factor."""
    if (factors == 1).all():
        return [Pick(indices)]
    matrices = np.append(factors, [0] * (len(indices) % 2)).reshape(-1, 2, 1) * np.eye(2)
    return [Pick(whole_pairs(indices)), Rotate(matrices), Pick(np.arange(len(indices)))]


def _padded(operation: Operation) -> Pick:
    """Pads a line with zeros, or crops it."""
    indices = np.append(np.arange(operation.space_length), np.full(0 if operation.inverse else operation.padding, ZERO))
    return _complex(indices) if operation.kind == "fft" else Pick(indices)


def _resized(operation: Operation) -> Pick:
    """Keeps the lowest modes, or pads them with zeros."""
    head, tail = operation.kept
    lengths = operation.spectrum_length, operation.untruncated.spectrum_length
    old, new = lengths if operation.inverse else lengths[::-1]
    indices = np.concatenate([np.arange(head), np.full(new - head - tail, ZERO), np.arange(old - tail, old)])
    return _complex(indices) if operation.is_fourier else Pick(indices)


def _real_forward(length: int) -> Outline:
    return [OddReal(length)] if length % 2 else [Dft(length // 2), RealSplit(length // 2)]


def _real_inverse(length: int) -> Outline:
    if length % 2:
        return [_real_ends(length), OddReal(length, inverse=True)]
    return [RealSplit(length // 2, inverse=True), Dft(length // 2, inverse=True)]


def _real_ends(length: int) -> Pick:
    """As in NumPy, the imaginary parts of the zero and Nyquist modes are ignored."""
    indices = np.arange(length // 2 * 2 + 2)
    indices[[1] if length % 2 else [1, -1]] = ZERO
    return Pick(indices)


def _trigonometric(operation: Operation) -> Outline:
    length = operation.length
    sine = operation.kind.startswith("dst")
    number = int(operation.kind[-1])
    root = math.sqrt(2) if operation.orthogonal else 1.0
    if number == 1:
        return _first_sine(length) if sine else _first_cosine(length, root)
    if number == 4:
        return _fourth(length, sine)
    return (_second if (number == 2) != operation.inverse else _third)(length, sine, root)


def _first_cosine(length: int, root: float) -> Outline:
    """The real transform of the line's even extension."""
    indices, ends = np.arange(length), np.r_[root, np.ones(length - 2), root]
    extension = Pick(np.append(indices, indices[-2:0:-1]))
    return [*_weighted(indices, ends), extension, *_real_forward(2 * length - 2), *_weighted(2 * indices, 1 / ends)]


def _first_sine(length: int) -> Outline:
    """The real transform of the line's odd extension, whose sign is chosen so that the modes need none."""
    indices = np.arange(length)
    extension = _weighted(np.r_[ZERO, indices, ZERO, indices[::-1]], np.repeat([-1, 1], length + 1))
    return [*extension, *_real_forward(2 * length + 2), Pick(2 * indices + 3)]


def _evens_then_odds(length: int) -> Integers:
    """Makhoul's order, in which a cosine transform is a Fourier transform of the same length."""
    return np.append(np.arange(0, length, 2), np.arange(1, length, 2)[::-1])


def _second(length: int, sine: bool, root: float) -> Outline:
    """A sine transform is the cosine transform of alternating signs, read backwards."""
    order, modes = _evens_then_odds(length), np.arange(length)
    rotation = products(2 * roots_of_unity(np.arange(length // 2 + 1), 4 * length))
    rotation.matrices[:, 1] *= -1
    rotation.matrices[0] /= root
    places = np.where(2 * modes <= length, 2 * modes, 2 * (length - modes) + 1)
    signs = 1 - 2 * (order % 2) * sine
    return [*_weighted(order, signs), *_real_forward(length), rotation, Pick(places[::-1] if sine else places)]


def _third(length: int, sine: bool, root: float) -> Outline:
    """The second kind's steps, backwards."""
    modes, points = np.arange(length // 2 + 1), np.arange(length)
    source = np.append(points[::-1] if sine else points, ZERO)
    rotation = products(roots_of_unity(-modes, 4 * length))
    rotation.matrices[:, :, 1] *= -1
    rotation.matrices[0] *= root
    reordered = _weighted(np.argsort(_evens_then_odds(length)), 1 - 2 * (points % 2) * sine)
    return [_pairs(source[modes], source[length - modes]), rotation, *_real_inverse(length), *reordered]


def _fourth(length: int, sine: bool) -> Outline:
    """A sine transform is the cosine transform of the reversed line, with alternating signs."""
    points = np.arange(length)
    source = points[::-1] if sine else points
    if length % 2:
        order = _evens_then_odds(length)
        before = products(roots_of_unity(points, 2 * length) * (1 - 2 * (order % 2)))
        after = products(2 * roots_of_unity(2 * points + 1, 8 * length) * (1 - 2 * (points % 2) * sine))
        return [_pairs(source[order], ZERO), before, Dft(length), after, Pick(2 * points)]
    pairs = np.arange(length // 2)
    before = products(roots_of_unity(4 * pairs + 1, 8 * length))
    after = products(2 * roots_of_unity(pairs, 2 * length))
    after.matrices[:, 1] *= 1 if sine else -1
    places = np.where(points % 2, length - points, points)
    return [_pairs(source[::2], source[::-2]), before, Dft(length // 2), after, Pick(places)]
