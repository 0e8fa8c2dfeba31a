"""Random problems and bricks for the property tests, and what NumPy makes of them."""

import ctypes
import mmap
from functools import partial

import numpy as np
import pytest
import scipy.fft

from distfft.geometry.box import Box, with_length
from distfft.planner.problem import KINDS

DTYPES = [np.dtype(name) for name in ("float32", "float64", "complex64", "complex128")]


def seeds(count, quick):
    """Each seed compiles several plans, so only the first few are quick."""
    return pytest.mark.parametrize(
        "seed", [*range(quick), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, count))]
    )


def draw(rng, options):
    return options[rng.integers(len(options))]


def draw_shape(rng, most_elements=20_000):
    while True:
        shape = tuple(draw(rng, [1, 2, 3, 4, 5, 7, 8, 9, 12, 16, 17, 33, 64, 70]) for _ in range(rng.integers(1, 6)))
        if np.prod(shape) <= most_elements:
            return shape


def draw_axes(rng, ndim):
    return tuple(range(ndim)) if rng.random() < 0.4 else tuple(rng.permutation(ndim)[: rng.integers(ndim) + 1].tolist())


def draw_boxes(rng, shape, ranks):
    """A list of boxes for each rank, from random cuts. Some boxes are empty, and some ranks get none."""
    boxes = [Box.whole(shape)]
    for _ in range(rng.integers(2 * ranks + 2)):
        box, axis = boxes.pop(rng.integers(len(boxes))), rng.integers(len(shape))
        cut = int(rng.integers(box.lower[axis], box.upper[axis] + 1))
        boxes += [box.resized(axis, cut), Box(with_length(box.lower, axis, cut), box.upper)]
    owners = rng.integers(ranks, size=len(boxes))
    return [[box for box, owner in zip(boxes, owners, strict=True) if owner == rank] for rank in range(ranks)]


def draw_values(rng, shape, dtype):
    values = rng.uniform(-0.5, 0.5, shape)
    return (values + 1j * rng.uniform(-0.5, 0.5, shape) if np.dtype(dtype).kind == "c" else values).astype(dtype)


def between_guards(values, at_end=True):
    """A copy beside a page that cannot be read."""
    size = mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, (values.nbytes // size + 3) * size), np.uint8)
    for guard in memory[:size], memory[-size:]:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard.ctypes.data), ctypes.c_size_t(size), 0) == 0
    room = memory[size:-size].view(values.dtype)
    copy = (room[-values.size :] if at_end else room[: values.size]).reshape(values.shape)
    copy[...] = values
    return copy


def numpy_forward(whole, axes=None, norm="backward"):
    transform = np.fft.fftn if whole.dtype.kind == "c" else np.fft.rfftn
    whole = whole.astype(np.promote_types(whole.dtype, np.float64))
    return transform(whole, axes=axes, norm="backward" if norm == "none" else norm)


def numpy_inverse(whole, shape, dtype, axes=None, norm="backward"):
    transform = np.fft.ifftn if np.dtype(dtype).kind == "c" else np.fft.irfftn
    axes = range(len(shape)) if axes is None else axes
    return transform(whole.astype(complex), [shape[axis] for axis in axes], axes, "forward" if norm == "none" else norm)


def draw_spectral_options(rng, shape, axes):
    lengths, unusual, truncated = [shape[axis] for axis in axes], *(rng.random(2) < 0.5)
    if rng.random() < 0.4:
        padded = [draw(rng, [length, length + 1, 2 * length - 1, 2 * length]) for length in lengths]
        lengths = padded if np.prod(padded) <= 6 * np.prod(lengths) else [*lengths[:-1], padded[-1]]
    kinds = (draw(rng, ["fft", draw(rng, KINDS[1 + (length == 1) :])]) if unusual else "fft" for length in lengths)
    modes = (draw(rng, [length, int(rng.integers(length)) + 1]) if truncated else length for length in lengths)
    return {"kinds": tuple(kinds), "modes": tuple(modes), "s": tuple(lengths)}


def along_axis(values, axis, kind, length, modes, inverse, norm):
    """By SciPy. A truncated Fourier transform leaves out an even size's Nyquist mode."""
    fourier = kind.endswith("fft")
    options = {"axis": axis, "norm": norm, "n": length} | ({} if fourier else {"type": int(kind[-1])})
    transform = partial(getattr(scipy.fft, "i" * inverse + kind.rstrip("1234")), **options)
    numbers = (
        np.fft.fftfreq(modes, 1 / modes).round().astype(int)
        if kind == "fft"
        else np.arange(modes // 2 + 1 if fourier else modes)
    )
    used = 2 * abs(numbers) < modes if fourier and modes < length else numbers == numbers
    if not inverse:
        kept = transform(values).take(numbers, axis)
        kept.swapaxes(0, axis)[~used] = 0
        return kept
    full = np.zeros(with_length(values.shape, axis, length // 2 + 1 if kind == "rfft" else length), values.dtype)
    full.swapaxes(0, axis)[numbers[used]] = values.swapaxes(0, axis)[used]
    return transform(full)


def spectral(values, shape, dtype, axes, norm, kinds, modes, inverse=False, s=None):
    steps = list(zip(axes, kinds, modes, s or [shape[axis] for axis in axes], strict=True))
    fourier = [step for step in steps if step[1] == "fft"]
    if np.dtype(dtype).kind == "f" and fourier:
        steps.remove(fourier[-1])
        steps.insert(0, (fourier[-1][0], "rfft", *fourier[-1][2:]))
    values = values.astype(np.promote_types(values.dtype, np.float64))
    norm = norm if norm != "none" else "forward" if inverse else "backward"
    for axis, kind, kept, length in steps[:: -1 if inverse else 1]:
        values = along_axis(values, axis, kind, length, kept, inverse, norm)
    return values[tuple(map(slice, shape))] if inverse else values


def assert_close(got, expected, whole=None):
    """Within the case files' limit on the largest error, relative to the largest element of the whole result."""
    whole = expected if whole is None else whole
    assert got.shape == expected.shape
    epsilon = 1e-15 if got.dtype.char in "dD" else 5e-7
    limit = epsilon * max(1, np.log2(whole.size)) * np.abs(whole).max()
    assert np.abs(got - expected).max(initial=0) <= limit
