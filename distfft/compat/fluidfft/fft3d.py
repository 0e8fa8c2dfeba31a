"""The method `fft3d.with_distfft`."""

from typing import Any

import numpy as np

from distfft import LayoutError
from distfft.compat.fluidfft import Array, FluidFFT


class FFT3DWithDistFFT(FluidFFT):
    """A transform of `n0` by `n1` by `n2` points on this process."""

    fft3d, ifft3d = FluidFFT.fft, FluidFFT.ifft

    def __init__(self, n0: int, n1: int, n2: int) -> None:
        super().__init__(n0, n1, n2)

    def get_dim_first_fft(self) -> int:
        """Returns the axis that is halved."""
        return 2

    def build_invariant_arrayX_from_2d_indices12X(self, o2d: Any, arr2d: Array) -> Array:
        """Returns the field that repeats `arr2d`, a whole field of the 2-D operators `o2d`, along axis 0."""
        self._check_plane(o2d)
        return self.create_arrayX(arr2d)

    def build_invariant_arrayK_from_2d_indices12X(self, o2d: Any, arr2d: Array) -> Array:
        """Returns that field's spectrum, where `arr2d` is the spectrum of the plane."""
        self._check_plane(o2d)
        spectrum = self.create_arrayK(0)
        self._swapped(spectrum)[0] = np.asarray(arr2d)[self._spectrum.slices[1:]]
        return spectrum

    def _check_plane(self, o2d: Any) -> None:
        shapes = (
            (o2d.get_shapeX_seq(), o2d.get_shapeX_loc())
            if hasattr(o2d, "get_shapeX_seq")
            else (o2d.shapeX_seq, o2d.shapeX_loc)
        )
        if any(tuple(shape) != self._space.shape[1:] for shape in shapes):
            raise LayoutError(f"the 2-D operators must hold a whole plane of shape {self._space.shape[1:]}")


FFTclass = FFT3DWithDistFFT
