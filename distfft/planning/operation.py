"""What is done to the lines along one axis."""

from dataclasses import dataclass, replace

import numpy as np

from distfft.geometry.elements import DType

KINDS = ("fft", *(f"{family}{number}" for family in ("dct", "dst") for number in range(1, 5)))


@dataclass(frozen=True)
class Operation:
    """A one-dimensional transform, never normalised. Lengths and the type are those of the space side."""

    axis: int
    kind: str  # one of KINDS, or "rfft"
    length: int
    modes: int  # the length of the grid whose wave numbers are kept
    dtype: DType
    inverse: bool = False
    orthogonal: bool = False  # weighs a cosine or sine transform's ends, as SciPy's norm="ortho" does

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
        return self.is_fourier and not self.truncates

    @property
    def reshapes(self) -> bool:
        return self.is_real or self.truncates

    @property
    def untruncated(self) -> "Operation":
        return replace(self, modes=self.length)

    @property
    def spectrum_length(self) -> int:
        return self.modes // 2 + 1 if self.is_real else self.modes

    @property
    def spectrum_dtype(self) -> DType:
        return np.promote_types(self.dtype, np.complex64) if self.is_real else self.dtype

    @property
    def kept(self) -> tuple[int, int]:
        """How many modes at the spectrum's start and at its end take part. The inverse skips a truncated Nyquist."""
        tail = self.modes // 2 if self.kind == "fft" else 0
        head = self.spectrum_length - tail
        skipped = self.inverse and self.truncates and self.is_fourier and self.modes % 2 == 0
        return (head - skipped, 0) if self.is_real else (head, tail - skipped)

    @property
    def period(self) -> int:
        """The length of the Fourier transform that it is a part of, by which a round trip multiplies."""
        return self.length if self.is_fourier else 2 * (self.length + {"dct1": -1, "dst1": 1}.get(self.kind, 0))

    @property
    def length_in(self) -> int:
        return self.spectrum_length if self.inverse else self.length

    @property
    def length_out(self) -> int:
        return self.length if self.inverse else self.spectrum_length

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
