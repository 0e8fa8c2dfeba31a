"""`fftconvolve`: two transforms that pad implicitly, a product, and an inverse that crops."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import distfft
from distfft.fft.arguments import Shape, axes_from, computed_as, is_long_double, threads_from, with_lengths
from distfft.fft.arrays import Slices, as_numbers, beside, dtype_name, library_of, uncompiled, zeros_like
from distfft.fft.cache import cached
from distfft.fft.slabs import Slabs, together
from distfft.fft.transforms import by_scipy


def fftconvolve(
    in1: Any, in2: Any, mode: str = "full", axes: Any = None, *, workers: Any = None, comm: Any = None
) -> Any:
    """Returns the linear convolution of two arrays, as `scipy.signal.fftconvolve` does. It runs where `in1` lives.

    Args:
        in1: The first array.
        in2: The second, with as many axes.
        mode: "full" gives all of the convolution; "same" its middle, in the shape of `in1`; and "valid" the part that
            needs no padding.
        axes: The axes to convolve along; all by default. Along the others, the arrays are broadcast and multiplied.
        workers: The number of threads; -1 means all CPUs. By default one, or with `comm` the rank's own cores.
        comm: An mpi4py communicator. Each rank then passes a slab of `in1` along axis 0 and all of `in2`, and gets a
            balanced slab. Collective.
    """
    return uncompiled(_convolved, in1, in2, mode, axes, workers, comm)


def _convolved(in1: Any, in2: Any, mode: str, axes: Any, workers: Any, comm: Any) -> Any:
    with together(comm):
        in1 = as_numbers(in1)
        in2 = as_numbers(beside(in1, as_numbers(in2)))
    return cached(convolution, in1, comm, (tuple(in2.shape), dtype_name(in2), mode, axes, workers))(in1, in2)


def convolution(
    slabs: Slabs, second: Shape, second_dtype: str, mode: str, axes: Any, workers: Any
) -> Callable[[Any, Any], Any]:
    """Returns what convolves the array with one of the second shape and type."""
    first, dtype = slabs.shape, computed_as(slabs.dtype, second_dtype)
    if len(first) != len(second):
        raise ValueError("in1 and in2 should have the same dimensionality")
    if not first:
        return operator.mul
    if 0 in first + second:
        return lambda in1, in2: zeros_like(in1, (0,), np.dtype(float))
    chosen = axes_from(range(len(first)) if axes is None else axes, len(first))
    window = _window(first, second, mode, chosen)
    if is_long_double(slabs.dtype) or is_long_double(second_dtype):
        return by_scipy(slabs, "signal", "fftconvolve", mode=mode, axes=axes)
    if slabs.is_alone and slabs.backend == "cpu" and all(1 in (first[axis], second[axis]) for axis in chosen):
        return lambda in1, in2: (in1 * in2)[window]
    # Stretching an axis of length 1 is a convolution too, so only the second spectrum ever has to be broadcast.
    along = tuple(axis for axis, length in enumerate(second) if length > 1 and (axis in chosen or first[axis] == 1))
    return _planned(slabs, second, dtype, along or chosen[:1], window, threads_from(workers))


def _window(first: Shape, second: Shape, mode: str, axes: Shape) -> Slices:
    """Checks that the shapes fit, and returns the part of the full convolution that the mode keeps."""
    if not axes:
        raise ValueError("when provided, axes cannot be empty")
    if mode not in ("full", "same", "valid"):
        raise ValueError("acceptable mode flags are 'valid', 'same', or 'full'")
    pairs = {axis: pair for axis, pair in enumerate(zip(first, second, strict=True)) if 1 not in pair}
    if any(one != other for axis, (one, other) in pairs.items() if axis not in axes):
        raise ValueError(f"incompatible shapes for in1 and in2: {first} and {second}")
    if mode == "valid" and len({one < other for one, other in pairs.values() if one != other}) > 1:
        raise ValueError("For 'valid' mode, one must be at least as large as the other in every dimension")

    def kept(axis: int) -> slice:
        one, other = first[axis], second[axis]
        full = one + other - 1 if axis in axes else max(one, other)
        size = {"full": full, "same": one, "valid": abs(one - other) + 1 if axis in axes else full}[mode]
        return slice((full - size) // 2, (full - size) // 2 + size)

    return tuple(map(kept, range(len(first))))


def _planned(
    slabs: Slabs, second: Shape, dtype: np.dtype[Any], axes: Shape, window: Slices, threads: int | None
) -> Callable[[Any, Any], Any]:
    """Returns what convolves along the axes by transforms, and keeps the window."""
    first, (kept, *others) = slabs.shape, window
    # What wraps round in the circular convolution may land anywhere before the window.
    least = [max(first[axis] + second[axis] - 1 - window[axis].start, second[axis]) for axis in axes]
    lengths = tuple(map(_fast_length, least))
    spectrum = with_lengths(first, axes, lengths if dtype.kind == "c" else (*lengths[:-1], lengths[-1] // 2 + 1))
    plan = partial(slabs.plan, dtype=dtype, axes=axes, s=lengths, threads=threads)
    plan_with_rows = partial(plan, spectrum=slabs.balanced_rows(spectrum[0]))

    first_plan = plan_with_rows(first, space=slabs.rows)
    if 0 in axes or second[0] > 1:
        second_rows = slabs.balanced_rows(second[0])
        second_plan = plan_with_rows(second, space=second_rows)
    else:  # every rank needs all of its spectrum
        second_rows = slice(None)
        second_plan = plan(second, space=second_rows, spectrum=second_rows, comm=distfft.NO_MPI)
    # Rank 0 also computes the rows before the window, and drops them.
    rows = slabs.balanced_rows(kept.stop - kept.start)
    dropped = kept.start if slabs.comm.rank == 0 else 0
    computed = slice(kept.start + rows.start - dropped, kept.start + rows.stop)
    inverse = plan_with_rows(tuple(each.stop for each in window), space=computed).inverse
    is_cut = any(each.start for each in window)

    def convolve(in1: Any, in2: Any) -> Any:
        product, factors = first_plan.forward(in1), second_plan.forward(in2[second_rows])
        if library_of(product) == "distfft":  # a DeviceArray has no arithmetic
            result = inverse(product, load=distfft.Callback(_multiplied, {"factors": factors}))
        elif library_of(product) == "torch":  # under vmap, only the factors may have a batch
            result = inverse(product * factors)
        else:
            product *= factors
            result = inverse(product)
        if is_cut:
            result = result[slice(dropped, None), *others]
        return np.ascontiguousarray(result) if isinstance(result, np.ndarray) else result

    return convolve


def _multiplied(value: Any, at: distfft.Position, data: Any) -> Any:
    factors = data["factors"]
    broadcast = tuple(index if extent > 1 else 0 for index, extent in zip(at.local, factors.shape, strict=True))
    return value * factors[broadcast]


def _fast_length(least: int) -> int:
    """An even length, at least `least` and little more, that has no prime factor above 5."""
    odds = (3**threes * 5**fives for threes in range(4) for fives in range(4))
    return min(odd << max((-(-least // odd) - 1).bit_length(), 1) for odd in odds)
