"""A transform of one process, with `PFFT`'s scaling and padding."""

from typing import Any

import numpy as np
from mpi4py import MPI

from distfft.compat.mpi4py_fft.mpifft import PFFT
from distfft.compat.mpi4py_fft.pencil import axis_number


class FFT(PFFT):
    """One group of axes, on this process alone. The other arguments are as for `PFFT`.

    Args:
        shape: The shape in space, with any padding.
        axes: The axes to transform, last first; all by default.
        padding: How many times finer the last of these is in space than in the spectrum, or that for each axis.
    """

    _is_given_padded = True

    def __init__(
        self,
        shape: Any,
        axes: Any = None,
        dtype: Any = float,
        padding: Any = False,
        backend: str = "fftw",
        transforms: Any = None,
        **ignored: Any,
    ) -> None:
        shape = np.atleast_1d(shape).tolist()
        group = tuple(range(len(shape)) if axes is None else np.atleast_1d(axes))
        last, factors = axis_number(group[-1], len(shape)), [1.0] * len(shape)
        factors[last] = (padding[last] if np.ndim(padding) else padding) or 1
        super().__init__(MPI.COMM_SELF, shape, [group], dtype, None, factors, False, backend, transforms, threads=1)
        # Unlike a PFFT's, these are plain attributes.
        vars(self).update(shape=shape, dtype=np.dtype(dtype), axes=list(self.axes[0]))
        self.real_transform, self.M = self.xfftn[0].is_real, 1 / self.xfftn[0].points
