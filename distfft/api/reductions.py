"""Sums, extremes and shell sums over a whole side. Each brick is reduced where it lies, and all ranks combine alike."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distfft.api.arrays import Array, check_broadcasts, check_device
from distfft.api.bricks import LocalBrick, LocalSide
from distfft.array_libraries import on_host
from distfft.errors import DistFFTError
from distfft.fusion.active import TRACER
from distfft.geometry.box import Box, Shape
from distfft.geometry.dtypes import computed_as, name_of, parts_in, planes_of
from distfft.geometry.portions import CACHED_PORTION, portions
from distfft.interruptions import ignoring_errors
from distfft.planner.steps import COMBINERS, IDENTITIES, Reduction
from distfft.runtime.memory import layout_of
from distfft.transport.communicator import Communicator

Doubles = NDArray[np.float64]


def reduced(side: LocalSide, reduction: Reduction, given: Any) -> Any:
    """Returns the sum or an extreme over all ranks, as a Python number. Collective."""
    if tracer := TRACER.get():
        return tracer.reduce(side, reduction, given)
    context, call = side.context, f"{reduction} on {side.title}"
    with context.call(call):
        with context.check_collectively(call), np.errstate(all="ignore"):
            partials = [brick_result(array, reduction) for array in _broadcast_arrays(side, given)]
        return over_ranks(context.communicator, reduction, partials).item()


def shell_sum(side: LocalSide, given: Any, edges: Any) -> NDArray[Any]:
    """Returns the weighted sums over shells of wave numbers, over all ranks. Collective."""
    if tracer := TRACER.get():
        return tracer.reduce(side, "shell_sum", given, edges)
    context, bounds = side.context, shell_bounds(edges)
    digest = hashlib.sha256(b"" if bounds is None else bounds.tobytes()).hexdigest()[:8]
    call = f"shell_sum on {side.title}, with edges of checksum {digest}"
    with context.call(call):
        with context.check_collectively(call), np.errstate(all="ignore"):
            bounds = checked_bounds(edges) if bounds is None else bounds
            partials = [np.zeros(len(bounds) - 1)]
            for brick, array in zip(side.bricks, _broadcast_arrays(side, given), strict=True):
                partials.append(_joined([_shell_sums(side, brick, part, bounds) for part in _parts(array)]))
        return over_ranks(context.communicator, "sum", partials)


def shell_bounds(edges: Any) -> Doubles | None:
    """Returns the bounds of half-open shells, of which the last takes in its edge; None for invalid edges."""
    with ignoring_errors():  # another library's array may raise anything, on this rank alone
        bounds = np.asarray(on_host(edges)).astype(np.float64, casting="same_kind") + 0.0  # so all zeros are alike
        if bounds.ndim == 1 and len(bounds) > 1 and (bounds[:-1] <= bounds[1:]).all():
            return np.append(bounds[:-1], np.nextafter(bounds[-1], np.inf))
    return None


def checked_bounds(edges: Any) -> Doubles:
    if (bounds := shell_bounds(edges)) is None:
        raise DistFFTError(f"edges must be a sequence of at least two numbers that ascend, not {edges!r}")
    return bounds


def over_ranks(communicator: Communicator, reduction: Reduction, partials: Sequence[Any]) -> Any:
    """Combines all ranks' partial results. Unlike MPI's reductions, this spreads NaN and rounds alike on every rank."""
    ufunc, identity = COMBINERS[reduction], IDENTITIES[reduction]
    with np.errstate(all="ignore"):
        own = ufunc.reduce(partials, initial=identity)
        # Python's numbers are pickled several times as fast as NumPy's.
        return ufunc.reduce(communicator.comm.allgather(own if own.ndim else own.item()), initial=identity)


def _broadcast_arrays(side: LocalSide, given: Any) -> list[Array]:
    """Returns an array for each brick, of its shape after any leading axes."""
    arrays = []
    for brick, array in zip(side.bricks, side.arrays("a", given), strict=True):
        name, shape = "a" + brick.label, array.shape[: -len(side.shape)] + brick.box.shape
        if computed_as(array.dtype).kind not in "biufc":
            raise DistFFTError(f"{name} must hold numbers, but has dtype {name_of(array.dtype)}")
        check_broadcasts(name, array.shape, side.name, brick.box.shape)
        check_device(name, array, brick.device)
        view = np.broadcast_to(layout_of(array), shape, subok=True)
        arrays.append(view if isinstance(array, np.ndarray) else type(array)(array.storage, view))
    return arrays


def _parts(array: Array) -> Sequence[Array]:
    return planes_of(array) if parts_in(array.dtype) == 2 else [array]


def _joined(parts: Sequence[Any]) -> Any:
    """The opposite of `_parts`. Multiplying by 1j would turn an infinity into NaN."""
    return parts[0] if len(parts) == 1 else np.stack(parts, -1).view(np.complex128)[..., 0]


def brick_result(array: Array, reduction: Reduction) -> Any:
    """Reduces one host or device array in double, where it lies."""
    ufunc, identity = COMBINERS[reduction], IDENTITIES[reduction]
    parts = _parts(array)
    if len(parts) > 1 and reduction != "sum":
        raise DistFFTError(f"complex values have no {reduction}; take abs() or .real first")
    if not isinstance(array, np.ndarray):
        from distfft.gpu.reductions import partial_results

        parts = [partial_results(part, reduction) for part in parts]
    return _joined([ufunc.reduce(part, None, np.float64, initial=identity) for part in parts])


def _shell_sums(side: LocalSide, brick: LocalBrick, array: Array, bounds: Doubles) -> Doubles:
    squares, weights = [k * k for k in brick.wavenumbers()], side.weights(brick)
    if not isinstance(array, np.ndarray):
        from distfft.gpu.reductions import shell_sums

        return shell_sums(array, squares, weights, bounds)
    # Finding the shells takes most of the time, and a solver asks for the same ones at every step.
    if (known := side.context.shells.get(brick.uid)) is None or known[0] != bounds.tobytes():
        known = side.context.shells[brick.uid] = bounds.tobytes(), _shells(squares, brick.box.shape, bounds)
    shells, weights = known[1], np.broadcast_to(weights, brick.box.shape)
    sums, leading = np.zeros(len(bounds) + 1), tuple(range(array.ndim - shells.ndim))
    for portion in portions(Box.whole(shells.shape).slices, CACHED_PORTION):
        values = array[(slice(None),) * len(leading) + portion].sum(leading, np.float64) * weights[portion]
        sums += np.bincount(shells[portion].ravel(), values.ravel(), len(sums))
    return sums[1:-1]


def _shells(squares: Sequence[NDArray[Any]], shape: Shape, bounds: Doubles) -> NDArray[Any]:
    """Returns each mode's shell: the number of bounds that its wave number has reached."""
    shells = np.empty(shape, np.min_scalar_type(len(bounds)))
    squares = [np.broadcast_to(square, shape) for square in squares]
    for portion in portions(Box.whole(shape).slices, CACHED_PORTION):
        shells[portion] = bounds.searchsorted(np.sqrt(sum(square[portion] for square in squares)), "right")
    return shells
