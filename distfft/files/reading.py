"""Reads parts of a stored array, a portion at a time, as the numbers that the file means. It needs no MPI."""

import math
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distfft import DistFFTError
from distfft.files import hdf5, netcdf
from distfft.files.conversion import convert, converts
from distfft.files.names import ArrayName
from distfft.files.raw import PORTION, RawArray
from distfft.geometry.portions import Slices, extents, portions, within


class StoredArray:
    """An open array, or one entry of its leading axis.

    Args:
        name: For messages.
        source: An h5py dataset, or for a `.npy` file NumPy's mapping of it, which only describes it.
        raw: The same array, if plain reads can get at it. For Fortran order it is the transpose.
        index: The entry, or None.
    """

    def __init__(self, name: ArrayName, source: Any, raw: RawArray | None, index: Any) -> None:
        self._name, self._source, self._raw = name, source, raw
        self.shape: tuple[int, ...] = tuple(source.shape or ())
        self._in_fortran_order = not name.is_hdf5 and not source.flags.c_contiguous
        self.entry: tuple[int, ...] = ()
        if index is not None:
            if not (hasattr(index, "__index__") and self.shape and -self.shape[0] <= index < self.shape[0]):
                raise DistFFTError(f"{name} has shape {self.shape}, so its leading axis has no index {index!r}")
            self.entry, self.shape = (operator.index(index) % self.shape[0],), self.shape[1:]
        self._conventions = netcdf.conventions_of(source) if name.is_hdf5 else {}

    def check_fits(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        """Raises unless the whole array can be read as one of that shape and type."""
        if self._name.is_hdf5 and not self._raw:
            hdf5.sources_of(self._source, *self.entry)
        if self.shape != shape:
            hint = "; pass index= to read one entry" if self.shape[1:] == shape and not self.entry else ""
            raise DistFFTError(f"{self._name} holds an array of shape {self.shape}, but {shape} is needed{hint}")
        if not converts(self._source.dtype, dtype):
            raise DistFFTError(f"{self._name} holds {self._source.dtype}, which cannot be converted to {dtype}")

    def read_into(self, array: Any, brick: Slices) -> None:
        """Fills a host or device array with the part `brick` of the whole."""
        if isinstance(array, np.ndarray) and array.dtype == self._source.dtype and not self._conventions:
            return self._read(array, brick)
        for part in self._portions(brick):
            self._read(values := np.empty(extents(part), self._source.dtype), part)
            if self._conventions:
                values = self._unpacked(values, part)
            array[within(part, brick)] = convert(values, array.dtype)

    def elements_read(self, brick: Slices) -> int:
        """Counts the elements, gaps included, that reading a brick takes from a raw file in C order; else 0."""
        if not self._raw or self._in_fortran_order or 0 in extents(brick):
            return 0
        return math.prod(extents(self._raw.widened(self._in_file(brick))))

    def _in_file(self, box: Slices) -> Slices:
        return (*(slice(index, index + 1) for index in self.entry), *box)

    def _read(self, array: NDArray[Any], box: Slices) -> None:
        if self._raw:
            array, box = array[(None,) * len(self.entry)], self._in_file(box)
            if self._in_fortran_order:
                array, box = array.T, box[::-1]
            self._raw.read(box, array)
        elif array.flags.c_contiguous and array.size:
            self._source.read_direct(array, (*self.entry, *box))
        else:
            for part in self._portions(box):
                array[within(part, box)] = self._source[(*self.entry, *part)]

    def _portions(self, brick: Slices) -> Iterator[Slices]:
        """Cuts a brick in the file's order. Chunks stay whole, or they would be decompressed once for each piece."""
        if self._in_fortran_order:
            return (part[::-1] for part in portions(brick[::-1], PORTION))
        chunks = getattr(self._source, "chunks", None)
        return portions(brick, PORTION, chunks and chunks[len(self.entry) :])

    def _unpacked(self, packed: NDArray[Any], part: Slices) -> NDArray[Any]:
        """Applies netCDF's conventions to a part of the array. A missing element is an error."""
        values = netcdf.as_numbers(packed, self._conventions)
        for rule, given in self._conventions.items():
            if (missing := netcdf.missing(values, rule, given)) is not None and missing.any():
                first = np.unravel_index(missing.argmax(), missing.shape)
                at = (*self.entry, *(int(each.start + step) for each, step in zip(part, first, strict=True)))
                raise DistFFTError(f"{self._name} has no value at {at}: by its {rule}, {values[first]} means missing")
        return netcdf.scaled(values, self._conventions)


@contextmanager
def open_array(name: ArrayName, index: Any = None) -> Iterator[StoredArray]:
    """Opens an array for reading. Any failure in the block becomes an error that names the file."""
    with reporting(name):
        if name.is_hdf5:
            with hdf5.open_file(name.path) as file:
                dataset = hdf5.dataset_in(file, name.dataset)
                yield StoredArray(name, dataset, hdf5.as_raw(dataset), index)
        else:
            with name.path.open("rb") as stream:
                mapped = np.lib.format.open_memmap(name.path, "r")
                shape = mapped.shape if mapped.flags.c_contiguous else mapped.shape[::-1]
                yield StoredArray(name, mapped, RawArray(stream.fileno(), mapped.offset, shape, mapped.dtype), index)


def attributes_of(name: ArrayName) -> dict[str, Any]:
    """The attributes of the named object. A bare file name gives the file's own, and those of its only dataset."""
    if not name.is_hdf5:
        raise DistFFTError(f"{name} has no attributes; only HDF5 files do")
    with reporting(name), hdf5.open_file(name.path) as file:
        if name.dataset:
            return dict(hdf5.object_in(file, name.dataset).attrs)
        datasets = hdf5.dataset_names(file)
        return dict(file.attrs) | (dict(file[datasets[0]].attrs) if len(datasets) == 1 else {})


@contextmanager
def reporting(name: ArrayName) -> Iterator[None]:
    """Turns a failure to read into an error that names the file."""
    try:
        yield
    except (OSError, ValueError, RuntimeError, FloatingPointError) as error:
        raise DistFFTError(f"cannot read {name}: {error}") from error
