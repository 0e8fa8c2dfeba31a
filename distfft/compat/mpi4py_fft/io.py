"""Snapshots of distributed arrays, in mpi4py-fft's layouts for HDF5 and netCDF. Neither needs a parallel build."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import distfft
from distfft import DistFFTError, files
from distfft.compat.mpi4py_fft.pencil import Shape
from distfft.compat.mpi4py_fft.xdmf import generate_xdmf
from distfft.files import hdf5
from distfft.files.names import h5py

__all__ = ["FileBase", "HDF5File", "NCFile", "generate_xdmf"]


class _Selection(NamedTuple):
    """What is stored of an array, with this rank's part of that."""

    label: str  # such as "slice_4_slice", or empty for all
    axes: Shape  # those of the array that remain, tensor axes included
    shape: Shape
    slices: tuple[slice, ...]
    values: Any


class FileBase(ABC):
    """A file of numbered snapshots. Its methods are collective over their arrays' ranks.

    Args:
        filename: The file.
        domain: For each axis, its origin and length, or an array of its coordinates; 0 and 2 pi by default.
        mode: "r" to read, "w" to start an empty file, or "a" to add to it.
        clobber: Whether "w" may replace a file.
        comm: The ranks that make it; all by default.
        **ignored: Options for the file's library.
    """

    def __init__(
        self,
        filename: Any,
        domain: Any = None,
        mode: str = "a",
        clobber: bool = True,
        *,
        comm: Any = None,
        **ignored: Any,
    ) -> None:
        self.filename, self.domain, self._mode, comm = filename, domain, mode, comm or distfft.world()
        with distfft.together(comm):
            if mode not in ("r", "r+", "w", "a"):
                raise DistFFTError(f"mode must be r, r+, w or a, not {mode!r}")
        with distfft.together(comm):  # a second block, so that no rank is still removing the old file
            if comm.rank == 0:
                exists = Path(filename).exists()
                if exists and mode == "w" and not clobber:
                    raise DistFFTError(f"{filename} exists already")
                if not exists and mode.startswith("r"):
                    raise DistFFTError(f"{filename} does not exist")
                if mode == "w" or not exists:
                    self._opened("w").close()

    def write(self, step: int, fields: Mapping[str, Sequence[Any]], *, as_scalar: bool = False) -> None:
        """Adds or replaces a snapshot.

        Args:
            step: Its number.
            fields: By name, a list of `DistArray`s, or of pairs of one and an index or `slice(None)` for each axis.
            as_scalar: Stores each component of a tensor as a field, with its index after the name.
        """
        for name, array, index in _listed(fields):
            for component in np.ndindex(array.shape[: array.rank] if as_scalar else ()):
                field = array[component] if component else array
                with distfft.together(array.pencil.comm):
                    if self._mode == "r":
                        raise DistFFTError(f'{self.filename} was opened with mode="r"; open it with "a" to write')
                    selection = _selected(field, index)
                    if self.domain is not None and len(self.domain) != field.dimensions:
                        raise DistFFTError(f"domain needs an entry for each of {field.dimensions} axes")
                self._write(name + "".join(map(str, component)), step, field, selection)

    def read(self, u: Any, name: str, *, step: int = 0) -> None:
        """Fills the `DistArray` `u` from the snapshot `step` of the field `name`."""
        _check_distributed(u)
        dataset, index = self._place(name, step, u.dimensions)
        with _side_of(_selected(u, None), u.pencil.comm) as side:
            u.v[...] = files.read(side, f"{self.filename}:/{dataset}", index=index)

    def _domain_of(self, field: Any) -> Sequence[Any]:
        return [(0, 2 * np.pi)] * field.dimensions if self.domain is None else self.domain

    @abstractmethod
    def _opened(self, mode: str) -> Any: ...

    @abstractmethod
    def _write(self, name: str, step: int, field: Any, selection: _Selection) -> None: ...

    @abstractmethod
    def _place(self, name: str, step: int, dimensions: int) -> tuple[str, int | None]:
        """A whole field's dataset, and its entry in that."""


class HDF5File(FileBase):
    """Keeps a snapshot in a dataset such as `/u/3D/7` or `/u/2D/slice_4_slice/7`. `FileBase` has the arguments."""

    @staticmethod
    def backend() -> str:
        return "hdf5"

    def _opened(self, mode: str) -> Any:
        return h5py.File(self.filename, mode)

    def _place(self, name: str, step: int, dimensions: int) -> tuple[str, int | None]:
        return f"{name}/{dimensions}D/{step}", None

    def _write(self, name: str, step: int, field: Any, selection: _Selection) -> None:
        with distfft.together(comm := field.pencil.comm):
            if comm.rank == 0:
                self._describe(name, field)
        with _side_of(selection, comm) as side:
            group = f"{name}/{len(selection.axes) - field.rank}D/{selection.label}"
            files.write(side, selection.values, f"{self.filename}:/{group}/{step}")

    def _describe(self, name: str, field: Any) -> None:
        """Gives a new field's group its shape and its grid."""
        with hdf5.open_file(Path(self.filename)) as file:
            known = dict(file[name].attrs) if name in file else {}
        if "shape" in known:
            if (tuple(known["shape"]), known["rank"]) != (field.pencil.shape, field.rank):
                raise DistFFTError(
                    f"in {self.filename}, {name} has the shape {known['shape']} and rank {known['rank']}"
                )
            return
        domain = self._domain_of(field)
        is_mesh = isinstance(domain[0], np.ndarray)
        if not is_mesh and any(np.size(along) != 2 for along in domain):
            raise DistFFTError("domain needs an origin and a length for each axis, or a NumPy array for each")
        with self._opened("r+") as file:
            group = file.require_group(name)
            grid = group.require_group("mesh" if is_mesh else "domain")
            grid.update({f"x{axis}": np.ravel(along) for axis, along in enumerate(domain) if f"x{axis}" not in grid})
            group.attrs.update(rank=field.rank, shape=field.pencil.shape)


class NCFile(FileBase):
    """Keeps a snapshot as an entry of a variable such as `u` or `u_slice_4_slice`. `FileBase` has the arguments.

    Writing needs the package netCDF4, and the ranks take turns. `read` takes `step` for the entry's index.
    """

    @staticmethod
    def backend() -> str:
        return "netcdf4"

    def _opened(self, mode: str) -> Any:
        file = import_module("netCDF4").Dataset(self.filename, mode)
        if "time" not in file.variables:
            file.createVariable("time", float, file.createDimension("time", None))
        return file

    def _place(self, name: str, step: int, dimensions: int) -> tuple[str, int | None]:
        return name, step

    def _write(self, name: str, step: int, field: Any, selection: _Selection) -> None:
        name, comm = "_".join(filter(None, [name, selection.label])), field.pencil.comm
        for turn in range(comm.size):
            with distfft.together(comm):
                if comm.rank == turn and selection.values.size:
                    with self._opened("a") as file:
                        variable = self._variable(file, name, field, selection)
                        variable[(self._entry(file, step), *selection.slices)] = selection.values

    def _entry(self, file: Any, step: int) -> int:
        """Returns the step's index in time, which is added if it is new."""
        times = file["time"][:].tolist()
        if step in times:
            return times.index(step)
        file["time"][len(times)] = step
        return len(times)

    def _variable(self, file: Any, name: str, field: Any, selection: _Selection) -> Any:
        """Returns the variable of that name, which is added with its coordinates if it is new."""
        axes = "ijk"[: field.rank] + "xyzrst"[: field.dimensions]
        ends = [(0, length - 1) for length in field.shape[: field.rank]]
        for axis, length, along in zip(axes, field.global_shape, [*ends, *self._domain_of(field)], strict=True):
            if axis not in file.variables:
                coordinates = file.createVariable(axis, float, file.createDimension(axis, length))
                coordinates[:] = np.linspace(along[0], along[1], length) if len(along) == 2 else np.ravel(along)
        dimensions = ("time", *(axes[axis] for axis in selection.axes))
        if name not in file.variables:
            file.createVariable(name, field.dtype, dimensions)
        variable = file.variables[name]
        if (variable.dimensions, variable.shape[1:]) != (dimensions, selection.shape):
            raise DistFFTError(f"in {self.filename}, {name} cannot hold an array of shape {selection.shape}")
        if not np.can_cast(field.dtype, variable.dtype):
            raise DistFFTError(f"in {self.filename}, {name} holds {variable.dtype}, not {field.dtype}")
        return variable


def file_for(file: Any, array: Any, mode: str, domain: Any = None) -> FileBase:
    """The file itself, or for a name an `HDF5File` if that ends in ".h5" and else an `NCFile`."""
    if isinstance(file, FileBase):
        return file
    _check_distributed(array)
    return (HDF5File if str(file).endswith(".h5") else NCFile)(file, domain, mode, comm=array.pencil.comm)


def _listed(fields: Mapping[str, Sequence[Any]]) -> list[tuple[str, Any, Any]]:
    """Returns the name, the array and the index of each entry, once all of them are known to be distributed arrays."""
    listed = []
    for name, entries in fields.items():
        if not isinstance(entries, tuple | list):
            raise DistFFTError(f"the field {name} needs a list of arrays, not a {type(entries).__name__}")
        for entry in entries:
            array, index = entry if isinstance(entry, tuple | list) else (entry, None)
            _check_distributed(array)
            listed.append((name, array, index))
    return listed


def _check_distributed(array: Any) -> None:
    if getattr(array, "pencil", None) is None:
        raise DistFFTError("a file takes only DistArrays that have two or more axes beside their tensor's")


def _selected(array: Any, index: Any) -> _Selection:
    """Returns what `index` selects from each component of the array; None selects all."""
    shape, own = array.global_shape, array.local_slice()
    keys = [slice(None)] * array.ndim if index is None else [slice(None)] * array.rank + list(index)
    axes = tuple(axis for axis, key in enumerate(keys) if key == slice(None))
    fixed = {axis: key for axis, key in enumerate(keys) if axis not in axes}
    if len(keys) != len(shape) or not axes or any(key not in range(shape[axis]) for axis, key in fixed.items()):
        raise DistFFTError(f"{index} must have an index or slice(None) for each axis of {array.pencil.shape}")
    label = "" if index is None else "_".join(str(fixed.get(axis, "slice")) for axis in range(array.rank, array.ndim))
    if all(own[axis].start <= key < own[axis].stop for axis, key in fixed.items()):
        local = tuple(fixed[axis] - part.start if axis in fixed else slice(None) for axis, part in enumerate(own))
        slices, values = tuple(own[axis] for axis in axes), array.v[local]
    else:
        slices, values = (slice(0, 0),) * len(axes), np.empty((0,) * len(axes), array.dtype)
    return _Selection(label, axes, tuple(shape[axis] for axis in axes), slices, values)


@contextmanager
def _side_of(selection: _Selection, comm: Any) -> Iterator[distfft.Side]:
    """Yields the selection's layout as a side, which is what `distfft.files` takes."""
    shape, own, dtype = selection.shape, selection.slices, selection.values.dtype
    with distfft.redistribution(shape, dtype, own, own, comm=comm, backend="cpu") as layout:
        yield layout.space
