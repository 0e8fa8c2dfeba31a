"""A real inverse's input. NumPy ignores what is not Hermitian in its zero and Nyquist planes, but rocFFT does not."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distfft.geometry.box import with_length
from distfft.gpu.rocm.plan import DistributedPlan
from distfft.transport.communicator import Communicator
from distfft.transport.mpi import mpi

# In units of the precision, relative to a plane's largest element.
ROUNDING = 4


@np.errstate(all="ignore")
def keep_hermitian_part(
    plan: DistributedPlan, communicator: Communicator, load: Callable[[NDArray[Any]], NDArray[Any]] | None
) -> bool:
    """Makes those planes of the plan's input Hermitian. Collective.

    Returns whether rocFFT may then apply `load`: whether that gives the Hermitian part of what it gave before.
    """
    others, axis = plan.arrangement.axes[:-1], plan.arrangement.axes[-1]
    shape, dtype, commutes = plan.problem.spectrum_shape, plan.problem.spectrum_dtype, True

    def hermitian(plane: NDArray[Any]) -> NDArray[Any]:
        def mirrored(array: NDArray[Any]) -> NDArray[Any]:
            return np.roll(np.flip(array, others), 1, others)

        # Part by part, so that no NaN spreads from one that is ignored.
        places, kept = np.arange(plane.size).reshape(plane.shape), np.empty_like(plane)
        kept.real = plane.real / 2 + mirrored(plane.real) / 2
        kept.imag = np.where(places == mirrored(places), 0, plane.imag / 2 - mirrored(plane.imag) / 2)
        return kept

    for mode in sorted({0, (shape[axis] - 1) * (plan.problem.shape[axis] % 2 == 0)}):
        plane = np.zeros(with_length(shape, axis, 1), dtype)
        parts = [
            (
                array[(slice(None),) * axis + (slice(mode - box.lower[axis], mode - box.lower[axis] + 1),)],
                (*box.slices[:axis], slice(None), *box.slices[axis + 1 :]),
            )
            for box, array in plan.sources.values()
            if box.lower[axis] <= mode < box.upper[axis]
        ]
        for part, place in parts:
            plane[place] = part.download()
        if communicator.size > 1:
            communicator.comm.Allreduce(mpi().IN_PLACE, plane)
        kept = hermitian(plane)
        for part, place in parts:
            part.upload(kept[place])
        if load:
            before, after = load(np.stack((plane, kept)))
            limit = ROUNDING * np.finfo(dtype).eps * np.abs(before).max(others, keepdims=True)
            commutes &= not (np.abs(after - hermitian(before)) > limit).any()
    return communicator.comm.allreduce(commutes, min)
