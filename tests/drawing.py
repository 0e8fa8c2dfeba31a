"""Random problems and bricks for the property tests, and what NumPy makes of them."""

import numpy as np

from distfft.geometry.box import Box, with_length

DTYPES = [np.dtype(name) for name in ("float32", "float64", "complex64", "complex128")]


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
        boxes += [Box(box.lower, with_length(box.upper, axis, cut)), Box(with_length(box.lower, axis, cut), box.upper)]
    owners = rng.integers(ranks, size=len(boxes))
    return [[box for box, owner in zip(boxes, owners, strict=True) if owner == rank] for rank in range(ranks)]


def draw_values(rng, shape, dtype):
    values = rng.uniform(-0.5, 0.5, shape)
    return (values + 1j * rng.uniform(-0.5, 0.5, shape) if np.dtype(dtype).kind == "c" else values).astype(dtype)


def numpy_forward(whole, axes=None, norm="backward"):
    transform = np.fft.fftn if whole.dtype.kind == "c" else np.fft.rfftn
    whole = whole.astype(np.promote_types(whole.dtype, np.float64))
    return transform(whole, axes=axes, norm="backward" if norm == "none" else norm)


def numpy_inverse(whole, shape, dtype, axes=None, norm="backward"):
    transform = np.fft.ifftn if np.dtype(dtype).kind == "c" else np.fft.irfftn
    axes = range(len(shape)) if axes is None else axes
    return transform(whole.astype(complex), [shape[axis] for axis in axes], axes, "forward" if norm == "none" else norm)


def assert_close(got, expected, whole=None):
    """Within the case files' limit on the largest error, relative to the largest element of the whole result."""
    whole = expected if whole is None else whole
    assert got.shape == expected.shape
    epsilon = 1e-15 if got.dtype.char in "dD" else 5e-7
    limit = epsilon * max(1, np.log2(whole.size)) * np.abs(whole).max()
    assert np.abs(got - expected).max(initial=0) <= limit
