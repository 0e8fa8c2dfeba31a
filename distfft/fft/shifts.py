"""`fftshift` and `ifftshift`. Over ranks, a roll is a redistribution from bricks that are named by their new places."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import distfft
from distfft.fft.arguments import Shape, axes_from, slab_of
from distfft.fft.arrays import Slices, as_array, assembled, beside, uncompiled, zeros_like
from distfft.fft.cache import cached
from distfft.fft.slabs import Slabs, together

_PLANNED_DTYPES = ("float16", "float32", "float64", "complex32", "complex64", "complex128")


def fftshift(x: Any, axes: Any = None, *, comm: Any = None) -> Any:
    """Returns a spectrum with its zero frequency in the middle, as `scipy.fft.fftshift` does.

    Args:
        x: The array.
        axes: The axes to shift; all by default.
        comm: An mpi4py communicator. Each rank then passes a slab along axis 0, and gets a balanced one. Collective.
    """
    return uncompiled(_shifted, x, axes, comm, 1)


def ifftshift(x: Any, axes: Any = None, *, comm: Any = None) -> Any:
    """Undoes `fftshift`, which on an odd length is not its own inverse.

    Args:
        x: The array.
        axes: The axes to shift; all by default.
        comm: As for `fftshift`.
    """
    return uncompiled(_shifted, x, axes, comm, -1)


def _shifted(x: Any, axes: Any, comm: Any, sign: int) -> Any:
    with together(comm):
        x = as_array(x)
    return cached(shift, x, comm, (axes, sign))(x)


def shift(slabs: Slabs, axes: Any, sign: int) -> Callable[[Any], Any]:
    """Returns what rolls the array by half of each axis, forward or back."""
    ndim = len(slabs.shape)
    axes = axes_from(range(ndim) if axes is None else axes, ndim, repeats=True)
    return rolling(slabs, tuple(sign * (length // 2) * axes.count(axis) for axis, length in enumerate(slabs.shape)))


def rolling(slabs: Slabs, steps: Shape) -> Callable[[Any], Any]:
    """Returns what rolls the array by that many places along each axis, and leaves it in balanced slabs."""
    shape, dtype = slabs.shape, slabs.dtype
    held = (slabs.rows, *(slice(0, length) for length in shape[1:]))
    moves: list[tuple[Slices, Slices]] = [
        (tuple(old for old, _ in runs), tuple(new for _, new in runs))
        for runs in itertools.product(*map(_runs, held, shape, steps))
    ]
    if slabs.is_alone:
        return lambda x: assembled(x, shape, moves, has_gaps=False)
    rows = slabs.balanced_rows(shape[0])
    if 0 in shape:
        return lambda x: zeros_like(x, slab_of(shape, rows))
    is_integer = slabs.backend == "cpu" and dtype.startswith(("bool", "int", "uint"))
    if dtype not in _PLANNED_DTYPES and not is_integer:
        raise TypeError(f"an array of {dtype} on {slabs.backend} cannot be moved between ranks; convert it to floats")
    sources = [slabs.brick(*new) for _, new in moves]
    move = slabs.keep(distfft.redistribution, shape, "float64" if is_integer else dtype, sources, slabs.brick(rows))

    def roll(x: Any) -> Any:
        return move.forward([x[old] for old, _ in moves])

    def roll_integers(x: Any) -> Any:
        """A plan moves only floats, but leaves their bits alone."""
        return beside(x, roll(np.asarray(x).astype(np.int64).view(float)).view(np.int64).astype(dtype))

    return roll_integers if is_integer else roll


def _runs(held: slice, length: int, steps: int) -> Iterator[tuple[slice, slice]]:
    """Yields the one or two runs into which a roll cuts a range: each within that range, and in the rolled axis."""
    count, start = held.stop - held.start, (held.start + steps) % max(length, 1)
    before_end = min(count, length - start)
    yield slice(0, before_end), slice(start, start + before_end)
    if before_end < count:
        yield slice(before_end, count), slice(0, count - before_end)
