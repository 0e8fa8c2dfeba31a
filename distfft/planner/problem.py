"""What is to be computed, as an operation for each axis."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from distfft.geometry.box import Shape
from distfft.geometry.dtypes import DType, in_half
from distfft.geometry.rulers import Ruler, Rulers

KINDS = ("fft", *(f"{family}{number}" for family in ("dct", "dst") for number in range(1, 5)))
# A kind's basis function m is the cosine or sine of pi (j + first) (m + second) / cells at point j.
SHIFTS = {
    "dct1": (0.0, 0.0),
    "dct2": (0.5, 0.0),
    "dct3": (0.0, 0.5),
    "dct4": (0.5, 0.5),
    "dst1": (1.0, 1.0),
    "dst2": (0.5, 1.0),
    "dst3": (1.0, 0.5),
    "dst4": (0.5, 0.5),
}


def _cells(kind: str, points: int) -> int:
    """How many grid spacings that many points span. A dct1 has a point on each wall, and a dst1 on neither."""
    return max(points + {"dct1": -1, "dst1": 1}.get(kind, 0), 1)


@dataclass(frozen=True)
class Operation:
    """A one-dimensional transform, never normalised. The type is that of the space side."""

    axis: int
    kind: str  # one of KINDS, or "rfft"
    length: int
    modes: int  # the length of the grid whose wave numbers are kept
    dtype: DType
    inverse: bool = False
    orthogonal: bool = False  # weighs a cosine or sine transform's ends, as SciPy's norm="ortho" does
    padding: int = 0  # the points at the end of the line that the space side lacks: they are zeros, or are cropped

    @property
    def is_real(self) -> bool:
        return self.kind == "rfft"

    @property
    def is_fourier(self) -> bool:
        return self.kind in ("fft", "rfft")

    @property
    def truncates(self) -> bool:
        return self.modes < self.length

    @property
    def is_plain(self) -> bool:
        """Whether every vendor's library has it."""
        return self.is_fourier and not self.truncates and not self.padding

    @property
    def reshapes(self) -> bool:
        return self.is_real or self.truncates or self.padding > 0

    @property
    def untruncated(self) -> "Operation":
        """The same transform between a whole line and its whole spectrum."""
        return replace(self, modes=self.length, padding=0)

    @property
    def space_length(self) -> int:
        return self.length - self.padding

    @property
    def spectrum_length(self) -> int:
        return self.modes // 2 + 1 if self.is_real else self.modes

    @property
    def spectrum_dtype(self) -> DType:
        return np.promote_types(self.dtype, np.complex64) if self.is_real else self.dtype

    @property
    def kept(self) -> tuple[int, int]:
        """How many modes at the spectrum's start and at its end take part. A truncated Nyquist mode is zero."""
        tail = self.modes // 2 if self.kind == "fft" else 0
        head = self.spectrum_length - tail
        skipped = self.truncates and self.is_fourier and self.modes % 2 == 0
        return (head - skipped, 0) if self.is_real else (head, tail - skipped)

    @property
    def period(self) -> int:
        """The length of the Fourier transform that it is a part of, by which a round trip multiplies."""
        return self.length if self.is_fourier else 2 * _cells(self.kind, self.length)

    @property
    def length_in(self) -> int:
        return self.spectrum_length if self.inverse else self.space_length

    @property
    def length_out(self) -> int:
        return self.space_length if self.inverse else self.spectrum_length

    @property
    def dtype_in(self) -> DType:
        return self.spectrum_dtype if self.inverse else self.dtype

    @property
    def dtype_out(self) -> DType:
        return self.dtype if self.inverse else self.spectrum_dtype

    @property
    def line_bytes(self) -> int:
        return self.untruncated.spectrum_length * self.spectrum_dtype.itemsize

    def reversed(self) -> "Operation":
        return replace(self, inverse=not self.inverse)


NORMS = ("backward", "ortho", "forward", "none")


@dataclass(frozen=True)
class Problem:
    shape: Shape
    dtype: DType
    axes: tuple[int, ...]
    norm: str
    half: bool = False  # the caller's arrays are; `dtype` is what is computed with
    # One for each of `axes`, or none for full Fourier transforms.
    kinds: tuple[str, ...] = ()
    modes: Shape = ()
    box: tuple[float, ...] = ()  # physical lengths, or none for 2 pi
    s: Shape = ()  # the transforms' lengths, to which the shape is padded with zeros

    def stored(self, computed: DType) -> DType:
        return in_half(computed) if self.half else computed

    @cached_property
    def fourier_axes(self) -> tuple[int, ...]:
        return tuple(axis for place, axis in enumerate(self.axes) if not self.kinds or self.kinds[place] == "fft")

    @property
    def halved_axis(self) -> int | None:
        return self.fourier_axes[-1] if self.dtype.kind == "f" and self.fourier_axes else None

    @property
    def spectrum_dtype(self) -> DType:
        return np.promote_types(self.dtype, np.complex64) if self.fourier_axes else self.dtype

    @cached_property
    def padded_shape(self) -> Shape:
        """Neither side is anywhere longer than this."""
        lengths = dict(zip(self.axes, self.s, strict=False))
        return tuple(lengths.get(axis, length) for axis, length in enumerate(self.shape))

    @cached_property
    def spectrum_shape(self) -> Shape:
        lengths = {operation.axis: operation.length_out for operation in self.operations}
        return tuple(lengths.get(axis, length) for axis, length in enumerate(self.shape))

    @cached_property
    def operations(self) -> tuple[Operation, ...]:
        """The forward transform: the real axis first, then the others from the fastest in C order."""
        operations = []
        for place, axis in enumerate(self.axes):
            kind, length = self.kinds[place] if self.kinds else "fft", self.padded_shape[axis]
            modes = self.modes[place] if self.modes else length
            orthogonal = kind != "fft" and self.norm == "ortho"
            kind, dtype = ("rfft", self.dtype) if axis == self.halved_axis else (kind, self.spectrum_dtype)
            if length > 1 or kind != "fft":
                padding = length - self.shape[axis]
                operations.append(Operation(axis, kind, length, modes, dtype, orthogonal=orthogonal, padding=padding))
        return tuple(sorted(operations, key=lambda operation: (not operation.is_real, -operation.axis)))

    def negative_from(self, spectral: bool) -> Shape:
        """For each axis of a side, the first index that stands for a negative wave number."""
        signed = set(self.fourier_axes) - {self.halved_axis if spectral else None}
        lengths = enumerate(self.spectrum_shape if spectral else self.shape)
        return tuple((length + 1) // 2 if axis in signed else length for axis, length in lengths)

    @cached_property
    def rulers(self) -> Rulers:
        """Along a batch axis, the position is the index and the wave number is zero. Padding lies beyond the box."""
        real = np.finfo(self.dtype).dtype.type
        x, k = ([Ruler(0, real(step))] * len(self.shape) for step in (1, 0))
        for place, axis in enumerate(self.axes):
            kind = self.kinds[place] if self.kinds else "fft"
            size = self.box[place] if self.box else math.tau
            point_shift, mode_shift = SHIFTS.get(kind, (0, 0))
            cells, padded_cells = _cells(kind, self.shape[axis]), _cells(kind, self.padded_shape[axis])
            x[axis] = Ruler(point_shift, real(size / cells))
            k[axis] = Ruler(mode_shift, real((math.tau if kind == "fft" else math.pi) / size * (cells / padded_cells)))
        return Rulers(tuple(x), tuple(k))

    def norm_factor(self, inverse: bool) -> float:
        points = math.prod(operation.period for operation in self.operations)
        if self.norm == "ortho":
            return 1 / math.sqrt(points)
        return 1 / points if self.norm == ("backward" if inverse else "forward") else 1.0
