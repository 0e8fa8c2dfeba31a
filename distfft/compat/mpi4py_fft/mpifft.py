"""`PFFT`: it works out mpi4py-fft's layouts and scaling from the arguments, and leaves the rest to plans."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any

import numpy as np

import distfft
from distfft import DistFFTError, LayoutError
from distfft.compat.mpi4py_fft import fftw
from distfft.compat.mpi4py_fft.groups import groups_of
from distfft.compat.mpi4py_fft.pencil import Pencil, Shape, Subcomm, axis_number, whole_of
from distfft.compat.mpi4py_fft.stages import Chain
from distfft.compat.mpi4py_fft.transform import End, Transform

# The distfft back end for each name.
BACKENDS = {
    **dict.fromkeys(("fftw", "pyfftw", "numpy", "scipy", "mkl_fft"), "cpu"),
    **dict.fromkeys(("cupy", "cupyx-scipy"), "cuda"),
    **{name: name for name in ("cpu", "cuda", "rocm", "rocm-native", "auto")},
}


class PFFT:
    """A transform of an array in slabs or pencils. `forward` divides by the number of points. Collective.

    Args:
        comm: A communicator, or a `Subcomm` with an entry for each axis.
        shape: The global shape, without padding.
        axes: The axes to transform, last first; all by default. An entry may be a group of axes.
        dtype: The type in space: single or double precision, real or complex.
        grid: The number of ranks along the first axes, with 0 or -1 where MPI may choose.
        padding: For each axis, how many times finer the grid in space is than the spectrum's.
        collapse: Whether to join whole axes into groups, which changes the spectrum's layout.
        backend: "cuda" or "rocm" for a GPU, and "cupy" for one with CuPy's arrays. mpi4py-fft's names mean the CPU.
        transforms: For a group of axes, its forward and backward planners from `fftw`. With the back ends "numpy"
            and "scipy", they are functions of arrays.
        darray: A `DistArray` that gives the type, the layout, and the shape with any padding.
        slab: True or an axis, to cut that axis alone.
        threads: For each rank; by default, the cores that it has to itself.
        **ignored: Options for FFTW's planner.

    Attributes:
        forward: The `Transform` from space to the spectrum.
        backward: The one back.
        pencil: The pencils of space and of the spectrum.
        axes: The groups of axes.
        xfftn: A description of each group, in the forward transform's order.
        transfer: The moves between their pencils.
        arrays: NumPy or CuPy, whichever the transform's own arrays come from.
    """

    _is_given_padded = False

    def __init__(
        self,
        comm: Any,
        shape: Any = None,
        axes: Any = None,
        dtype: Any = float,
        grid: Any = None,
        padding: Any = False,
        collapse: bool = False,
        backend: str = "fftw",
        transforms: Mapping[Shape, Sequence[Callable[..., Any]]] | None = None,
        darray: Any = None,
        *,
        slab: Any = False,
        threads: int | None = None,
        **ignored: Any,
    ) -> None:
        if darray is not None:
            comm, shape, dtype = darray.pencil.subcomm, darray.pencil.shape, darray.dtype
            axes = np.roll(range(len(shape)), -1 - darray.alignment) if axes is None else axes
        has_grid = isinstance(comm, tuple)
        whole = whole_of(comm) if has_grid else comm
        with distfft.together(whole):
            if backend not in BACKENDS:
                raise DistFFTError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}")
            if np.ndim(shape) != 1 or not fftw.get_fftw_lib(dtype):
                raise DistFFTError(f"PFFT needs a shape and single or double precision, not {shape} and {dtype}")
            if has_grid and darray is None and (grid is not None or len(comm) != len(shape)):
                raise LayoutError(f"a Subcomm needs an entry for each of {len(shape)} axes, and replaces grid")
            self.arrays = import_module("cupy") if backend.startswith("cupy") else np
            self.axes, self.collapse = _grouped(axes, len(shape)), collapse
            shape, padded = _shapes(shape, padding, self.axes, is_padded=darray is not None or self._is_given_padded)
            dims = _dims(len(shape), self.axes[-1], grid, slab)
        self.subcomm = comm if has_grid else Subcomm(comm, dims)
        with distfft.together(whole):
            if collapse:
                self.axes = _collapsed(self.axes, self.subcomm)
            space = Pencil(self.subcomm, padded, self.axes[-1][-1])
            self.xfftn = groups_of(self.axes, space, shape, np.dtype(dtype), backend, transforms or {}, self.arrays)
        self.pencil = [space, self.xfftn[-1].after]
        self.transfer = [a.after.transfer(b.before, b.dtypes[0]) for a, b in itertools.pairwise(self.xfftn)]
        self._chain = Chain(space, self.xfftn, self.arrays, {"backend": BACKENDS[backend], "threads": threads})
        dtypes = np.dtype(dtype), self.xfftn[-1].dtypes[1]
        self._ends = [End(*end, self.arrays, self._chain.is_one_plan) for end in zip(self.pencil, dtypes, strict=True)]
        points = math.prod(group.points for group in self.xfftn)
        self.forward = Transform(self._chain, self._ends[0], self._ends[1], points, inverse=False)
        self.backward = Transform(self._chain, self._ends[1], self._ends[0], points, inverse=True)

    @property
    def dimensions(self) -> int:
        """The number of axes."""
        return len(self.pencil[0].shape)

    def shape(self, forward_output: bool = True) -> Shape:
        """Returns this rank's shape in the spectrum, or with `forward_output=False` in space."""
        return self.pencil[bool(forward_output)].subshape

    def local_slice(self, forward_output: bool = True) -> tuple[slice, ...]:
        """Returns the slices of this rank's part of the spectrum, or with `forward_output=False` of space."""
        return self.pencil[bool(forward_output)].slices

    def global_shape(self, forward_output: bool = False) -> Shape:
        """Returns the global shape in space, or with `forward_output=True` in the spectrum."""
        return self.pencil[bool(forward_output)].shape

    def dtype(self, forward_output: bool = False) -> np.dtype[Any]:
        """Returns the type in space, or with `forward_output=True` in the spectrum."""
        return self._ends[bool(forward_output)].dtype

    def destroy(self) -> None:
        """Frees the plans and the grid's communicators. Arrays stay valid."""
        self._chain.close()
        for transfer in self.transfer:
            transfer.destroy()
        if isinstance(self.subcomm, Subcomm):
            self.subcomm.destroy()


def _grouped(axes: Any, dimensions: int) -> tuple[Shape, ...]:
    """Returns the argument `axes` as a tuple of groups."""
    entries = range(dimensions) if axes is None else axes if np.iterable(axes) else [axes]
    groups = tuple(tuple(axis_number(axis, dimensions) for axis in np.atleast_1d(entry)) for entry in entries)
    if not groups or not all(group and len(set(group)) == len(group) for group in groups):
        raise DistFFTError(f"axes must name at least one axis, and none twice in a group, but are {axes}")
    return groups


def _shapes(shape: Shape, padding: Any, groups: Sequence[Shape], *, is_padded: bool) -> tuple[Shape, Shape]:
    """Returns the shape without and with padding, given one of them. Only a group of one axis is padded."""
    factors = list(padding) if np.ndim(padding) else [padding or 1] * len(shape)
    if len(factors) != len(shape) or min(factors) < 1 - 1e-6:
        raise DistFFTError(f"padding needs a factor of at least 1 for each of {len(shape)} axes, not {padding}")
    padded = [axis for axis, factor in enumerate(factors) if factor > 1 + 1e-6]
    if any(len(group) > 1 and group[-1] in padded for group in groups):
        raise DistFFTError(f"a padded axis must be a group of its own, but the groups are {groups}")
    factors = [factor if axis in padded and (axis,) in groups else 1 for axis, factor in enumerate(factors)]
    if is_padded:
        return tuple(round(n / factor) for n, factor in zip(shape, factors, strict=True)), shape
    return shape, tuple(int(n * factor) for n, factor in zip(shape, factors, strict=True))


def _dims(dimensions: int, first: Shape, grid: Any, slab: Any) -> list[int]:
    """The argument for `Subcomm`. `first` is the group that is transformed first."""
    if grid is not None:
        return [*grid, *[1] * (dimensions - len(grid))]
    if slab is False or slab is None:
        return [int(axis in first) for axis in range(dimensions)]
    cut = (first[-1] + 1) % dimensions if slab is True else axis_number(slab, dimensions)
    return [int(axis != cut) for axis in range(dimensions)]


def _collapsed(groups: Sequence[Shape], lines: Sequence[Any]) -> tuple[Shape, ...]:
    """Joins each group whose axes are not cut to the group after it."""
    joined = [groups[-1]]
    for group in reversed(groups[:-1]):
        if all(lines[axis].size == 1 for axis in group):
            joined[0] = group + joined[0]
        else:
            joined.insert(0, group)
    return tuple(joined)
