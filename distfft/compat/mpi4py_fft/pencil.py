"""Grids of ranks, the pencils that they cut an array into, and moves between pencils."""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from mpi4py import MPI

import distfft
from distfft import DistFFTError, LayoutError

Shape = tuple[int, ...]
# A move only copies bits, so any type can travel as the floating-point type of its size.
_CARRIERS = {4: np.float32, 8: np.float64, 16: np.complex128}


class _GridLine(MPI.Cartcomm):
    """The ranks along one axis of a grid. Plans run on `whole`, the communicator that the grid was made from."""

    whole: Any


class Subcomm(tuple[Any, ...]):
    """A communicator for each axis of a grid of ranks. Collective.

    Args:
        comm: The ranks. A Cartesian communicator brings its own grid.
        dims: The number of ranks along each axis, with 0 where MPI may choose; or just the number of axes.
        reorder: Whether MPI may renumber the ranks.
    """

    def __new__(cls, comm: Any, dims: Any = None, reorder: bool = True) -> Self:
        with distfft.together(comm):
            counts = None if comm.topology == MPI.CART and dims is None else _counts(comm.size, dims)
        grid = comm if counts is None else comm.Create_cart(counts, reorder=reorder)
        lines = [_GridLine(grid.Sub([other == axis for other in range(grid.ndim)])) for axis in range(grid.ndim)]
        for line in lines:
            line.whole = comm
        if grid is not comm:
            grid.Free()
        return super().__new__(cls, lines)

    def destroy(self) -> None:
        """Frees the communicators."""
        for line in filter(None, self):
            line.Free()


class Pencil:
    """This rank's part of an array that is whole along one axis.

    Args:
        subcomm: A communicator for each axis. With fewer, `axis` and the last axes stay whole.
        shape: The global shape.
        axis: The axis that is whole, along which the pencil is aligned.

    Attributes:
        subshape: The shape of this rank's part.
        substart: The global index of its first element.
        slices: Both as slices.
    """

    def __init__(self, subcomm: Sequence[Any], shape: Sequence[int], axis: int = -1) -> None:
        self.shape: Shape = tuple(map(int, shape))
        self.axis, lines = axis_number(axis, len(shape)), list(subcomm)
        if len(lines) < len(shape):
            lines += [MPI.COMM_SELF] * (len(shape) - 1 - len(lines))
            lines.insert(self.axis, MPI.COMM_SELF)
        if len(lines) != len(shape) or lines[self.axis].size > 1:
            counts = tuple(line.size for line in lines)
            raise LayoutError(f"a grid of {counts} ranks does not leave axis {self.axis} of shape {self.shape} whole")
        self.subcomm = tuple(lines)
        self.slices = tuple(map(share_of, self.shape, lines))
        self.substart: Shape = tuple(part.start for part in self.slices)
        self.subshape: Shape = tuple(part.stop - part.start for part in self.slices)

    @property
    def comm(self) -> Any:
        """The communicator of all the ranks that share the array."""
        return whole_of(self.subcomm)

    def pencil(self, axis: int) -> "Pencil":
        """Returns the pencil that is aligned along `axis`, whose ranks take over this one's aligned axis."""
        axis, lines = axis_number(axis, len(self.shape)), list(self.subcomm)
        lines[axis], lines[self.axis] = lines[self.axis], lines[axis]
        return Pencil(lines, self.shape, axis)

    def transfer(self, pencil: "Pencil", dtype: Any) -> "Transfer":
        """Returns the move of arrays of type `dtype` from this pencil to `pencil`."""
        return Transfer(self, pencil, dtype)


class Transfer:
    """A move between two pencils, as `Pencil.transfer` returns it. It is planned when it first runs."""

    def __init__(self, source: Pencil, target: Pencil, dtype: Any) -> None:
        if source.shape != target.shape:
            raise LayoutError(f"an array of shape {source.shape} cannot move to a pencil of shape {target.shape}")
        self.dtype, self._source, self._target = np.dtype(dtype), source, target
        self.subshapeA, self.axisA = source.subshape, source.axis
        self.subshapeB, self.axisB = target.subshape, target.axis
        self._plan: distfft.Plan | None = None

    def forward(self, arrayA: Any, arrayB: Any) -> None:
        """Moves `arrayA`, on the first pencil, into `arrayB`, on the second. Collective."""
        self._move("forward", arrayA, arrayB)

    def backward(self, arrayB: Any, arrayA: Any) -> None:
        """Moves `arrayB`, on the second pencil, into `arrayA`, on the first. Collective."""
        self._move("inverse", arrayB, arrayA)

    def destroy(self) -> None:
        """Frees the plan."""
        if self._plan:
            self._plan.close()

    def _move(self, direction: str, given: Any, out: Any) -> None:
        source, carrier = self._source, _CARRIERS.get(self.dtype.itemsize, np.float32)
        with distfft.together(source.comm):
            if self.dtype.kind not in "biufc" or self.dtype.itemsize > max(_CARRIERS):
                raise DistFFTError(f"arrays of dtype {self.dtype} cannot be moved")
            if not given.dtype == out.dtype == self.dtype:
                raise DistFFTError(f"the move is for dtype {self.dtype}, not from {given.dtype} to {out.dtype}")
        self._plan = self._plan or distfft.redistribution(
            source.shape, carrier, source.slices, self._target.slices, comm=source.comm
        )
        move = getattr(self._plan, direction)
        if self.dtype.itemsize in _CARRIERS:
            move(np.asarray(given).view(carrier), np.asarray(out).view(carrier))
        else:
            out[...] = move(np.asarray(given, carrier))


def axis_number(axis: Any, dimensions: int) -> int:
    """Returns the axis counted from the front."""
    if not (isinstance(axis, int | np.integer) and -dimensions <= int(axis) < dimensions):
        raise DistFFTError(f"{axis!r} is not an axis of an array with {dimensions} axes")
    return int(axis) % dimensions


def share_of(length: int, comm: Any) -> slice:
    """Returns this rank's part of an axis, as `np.array_split` cuts it."""
    each, longer = divmod(length, comm.size)
    return slice(*(rank * each + min(rank, longer) for rank in (comm.rank, comm.rank + 1)))


def whole_of(lines: Sequence[Any]) -> Any:
    """Returns the communicator that a grid's communicators span together."""
    ranks = math.prod(line.size for line in lines)
    wholes = [line.whole for line in lines if isinstance(line, _GridLine)]
    for comm in (*wholes, *lines, MPI.COMM_WORLD):
        if comm and comm.size == ranks:
            return comm
    raise LayoutError("the grid's communicators must come from a Subcomm whose own communicator has not been freed")


def _counts(ranks: int, dims: Any) -> list[int]:
    """Returns the number of ranks along each axis, from `Subcomm`'s `dims`."""
    dims = 1 if dims is None else dims
    wanted = [max(int(count), 0) for count in dims] if np.ndim(dims) else [0] * dims
    fixed = math.prod(filter(None, wanted))
    if not wanted or ranks % fixed or (all(wanted) and fixed != ranks):
        raise LayoutError(f"{ranks} ranks do not make a grid of {dims}")
    return MPI.Compute_dims(ranks, wanted)
