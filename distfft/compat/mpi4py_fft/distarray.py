"""A NumPy array that knows which part of a global array it is."""

from collections.abc import Sequence
from functools import cache
from typing import Any, Self

import numpy as np
from mpi4py import MPI

import distfft
from distfft import DistFFTError, LayoutError
from distfft.compat.mpi4py_fft.io import file_for
from distfft.compat.mpi4py_fft.mpifft import PFFT
from distfft.compat.mpi4py_fft.pencil import Pencil, Shape, Subcomm, Transfer, axis_number


class DistArray(np.ndarray[Any, Any]):
    """This rank's pencil of a global array. With fewer than two axes beside the tensor's, every rank has all of it.

    Args:
        global_shape: The shape of the global array, tensor axes first.
        subcomm: A `Subcomm`, a communicator for each axis, or the `dims` of a `Subcomm` of `COMM_WORLD`. By default,
            all axes but the aligned one are cut.
        val: A number to fill new memory with.
        dtype: The elements' type.
        buffer: Memory to use in place of new memory.
        strides: The strides within `buffer`, in bytes.
        alignment: The axis that is whole, not counting tensor axes; the last whole one by default.
        rank: The number of tensor axes, which are never cut: 1 for a vector, 2 for a matrix.
    """

    _pencil: Any
    _rank: int

    def __new__(
        cls,
        global_shape: Sequence[int],
        subcomm: Any = None,
        val: Any = None,
        dtype: Any = float,
        buffer: Any = None,
        strides: Any = None,
        alignment: int | None = None,
        rank: int = 0,
    ) -> Self:
        tensor, field = tuple(global_shape[:rank]), tuple(global_shape[rank:])
        pencil = _pencil_of(field, subcomm, alignment) if len(field) > 1 else None
        array = super().__new__(cls, tensor + (pencil.subshape if pencil else field), dtype, buffer, strides=strides)
        if buffer is None and val is not None:
            array.fill(val)
        array._pencil, array._rank = pencil, rank
        return array

    def __array_finalize__(self, parent: Any) -> None:
        self._pencil, self._rank = getattr(parent, "_pencil", None), getattr(parent, "_rank", 0)

    def __getitem__(self, key: Any) -> Any:
        """Components of a tensor stay distributed arrays. Any other selection is a plain array."""
        keys = key if isinstance(key, tuple) else (key,)
        if len(keys) > self._rank or not all(isinstance(each, int | np.integer | slice) for each in keys):
            return self.v[key]
        part = super().__getitem__(key)
        if isinstance(part, DistArray):
            part._rank -= self.ndim - part.ndim
        return part

    @property
    def v(self) -> np.ndarray[Any, Any]:
        """The same memory as a plain array."""
        return self.view(np.ndarray)

    @property
    def pencil(self) -> Any:
        """The `Pencil` of each component."""
        return self._pencil

    @property
    def rank(self) -> int:
        """The number of tensor axes."""
        return self._rank

    @property
    def dimensions(self) -> int:
        """The number of other axes."""
        return len(self._pencil.shape)

    @property
    def alignment(self) -> int:
        """The axis that is whole, not counting tensor axes."""
        return self._pencil.axis

    @property
    def global_shape(self) -> Shape:
        """The shape of the global array."""
        return self.shape[: self._rank] + self._pencil.shape

    @property
    def substart(self) -> Shape:
        """The global index of this rank's first element."""
        return (0,) * self._rank + self._pencil.substart

    @property
    def subcomm(self) -> tuple[Any, ...]:
        """The communicator along each axis."""
        return (MPI.COMM_SELF,) * self._rank + self._pencil.subcomm

    @property
    def commsizes(self) -> list[int]:
        """The number of ranks along each axis."""
        return [line.size for line in self.subcomm]

    def local_slice(self) -> tuple[slice, ...]:
        """Returns the slices that select this rank's part from the global array."""
        return tuple(slice(0, length) for length in self.shape[: self._rank]) + self._pencil.slices

    def get(self, gslice: Sequence[int | slice]) -> Any:
        """Returns a selection from the global array on rank 0, and None elsewhere. Collective.

        Args:
            gslice: An integer or a slice for each axis.
        """
        comm = self._pencil.comm
        with distfft.together(comm):
            if len(gslice) != self.ndim:
                raise DistFFTError(f"gslice needs an integer or a slice for each of {self.ndim} axes, not {gslice}")
            wanted = [np.arange(length)[key] for length, key in zip(self.global_shape, gslice, strict=True)]
            places, indices = [], []
            for along, part in zip(map(np.atleast_1d, wanted), self.local_slice(), strict=True):
                places.append(np.flatnonzero((part.start <= along) & (along < part.stop)))
                indices.append(along[places[-1]] - part.start)
        pieces = comm.gather((np.ix_(*places), self.v[np.ix_(*indices)]))
        if pieces is None:
            return None
        selection = np.empty([along.size for along in wanted], self.dtype)
        for place, values in pieces:
            selection[place] = values
        return selection.reshape([along.size for along in wanted if along.ndim])

    def get_pencil_and_transfer(self, axis: int) -> tuple[Pencil, Transfer]:
        """Returns the pencil that is aligned along `axis`, and the move of one component to it."""
        target = self._pencil.pencil(axis)
        return target, self._pencil.transfer(target, self.dtype)

    def redistribute(self, axis: int | None = None, out: "DistArray | None" = None) -> "DistArray":
        """Aligns the array along another axis. Collective.

        Args:
            axis: That axis, not counting tensor axes.
            out: Where the result goes, which also gives the axis.

        Returns:
            `out`, or this array if it is whole along `axis` already, or else a new one.
        """
        with distfft.together(self._pencil.comm):
            if out is None:
                axis = axis_number(axis, self.dimensions)
                if self._pencil.subcomm[axis].size == 1:
                    self._pencil.axis = axis
                    return self
                lines = self._pencil.pencil(axis).subcomm
                out = DistArray(self.global_shape, lines, dtype=self.dtype, alignment=axis, rank=self._rank)
            elif not isinstance(out, DistArray) or out.global_shape != self.global_shape:
                raise LayoutError(f"out must be a DistArray of global shape {self.global_shape}")
            elif axis is not None and axis_number(axis, self.dimensions) != out.alignment:
                raise LayoutError(f"out is aligned along axis {out.alignment}, not {axis}")
        transfer = self._pencil.transfer(out.pencil, self.dtype)
        for component in np.ndindex(self.shape[: self._rank]):
            transfer.forward(self.v[component], out.v[component])
        transfer.destroy()
        return out

    def write(
        self,
        filename: Any,
        name: str = "darray",
        step: int = 0,
        global_slice: Any = None,
        domain: Any = None,
        as_scalar: bool = False,
    ) -> None:
        """Adds a snapshot of the array to a file. Collective.

        Args:
            filename: An `HDF5File` or `NCFile`, or a name, which means the first if it ends in ".h5".
            name: The field's name.
            step: The snapshot's number.
            global_slice: An index or `slice(None)` for each axis, to store only that part.
            domain: As for `HDF5File`.
            as_scalar: Stores each component of a tensor as a field of its own.
        """
        file_for(filename, self, "a", domain).write(step, {name: [(self, global_slice)]}, as_scalar=as_scalar)

    def read(self, filename: Any, name: str = "darray", step: int = 0) -> None:
        """Fills the array from a file. Collective. `filename`, `name` and `step` are as for `write`."""
        file_for(filename, self, "r").read(self, name, step=step)


def newDistArray(pfft: PFFT, forward_output: bool = True, val: Any = 0, rank: int = 0, view: bool = False) -> Any:
    """Returns a new `DistArray` for one side of a transform, or a CuPy array if the transform works on those.

    Args:
        pfft: The transform.
        forward_output: Whether it is for the spectrum, rather than for space.
        val: A number to fill it with.
        rank: The number of tensor axes, each as long as the field has axes.
        view: Whether to return a plain array, whose `base` is the `DistArray`.
    """
    pencil, dtype = pfft.pencil[bool(forward_output)], pfft.dtype(forward_output)
    tensor = (pfft.dimensions,) * rank
    if pfft.arrays is not np:
        return pfft.arrays.full(tensor + pencil.subshape, val or 0, dtype)
    array = DistArray(tensor + pencil.shape, pencil.subcomm, val, dtype, alignment=pencil.axis, rank=rank)
    return array.v if view else array


def _pencil_of(shape: Shape, subcomm: Any, alignment: int | None) -> Pencil:
    if subcomm is None:
        whole = axis_number(-1 if alignment is None else alignment, len(shape))
        subcomm, alignment = [int(axis == whole) for axis in range(len(shape))], whole
    if not np.iterable(subcomm):
        raise DistFFTError(f"subcomm needs a communicator or a number of ranks for each axis, not {subcomm!r}")
    if not all(isinstance(line, MPI.Comm) for line in subcomm):
        subcomm = _grid_of_world(tuple(subcomm))
    if alignment is None:
        alignment = max((axis for axis, line in enumerate(subcomm) if line.size == 1), default=-1)
    return Pencil(subcomm, shape, alignment)


@cache
def _grid_of_world(dims: Shape) -> Subcomm:
    """Returns a grid that all arrays share, since nothing frees an array's communicators and MPI has few."""
    return Subcomm(distfft.world(), dims)
