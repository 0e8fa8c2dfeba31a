"""Reads parts of a stored array, a portion at a time, as the numbers that the file means. It needs no MPI."""

import math
import operator
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from io import BufferedReader
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distfft import DistFFTError
from distfft.files import hdf5
from distfft.files.names import ArrayName
from distfft.geometry.portions import Slices, portions, within

PORTION = 2**18  # elements
# Shorter runs of bytes are quicker to copy from a mapping than to read one by one.
SHORTEST_READ = 2**15
# The fields of a complex number, as various programs name them.
COMPLEX_PAIRS = (("r", "i"), ("re", "im"), ("real", "imag"), ("real", "imaginary"))
# What netCDF leaves in unwritten elements of a variable that has no _FillValue.
NETCDF_FILLS = {
    "f4": 15 * 2.0**119,
    "f8": 15 * 2.0**119,
    **{f"i{size}": -(2 ** (8 * size - 1)) + size // 8 + 1 for size in (2, 4, 8)},
    **{f"u{size}": 2 ** (8 * size) - size // 8 - 1 for size in (2, 4, 8)},
}
_CONVENTIONS = ("scale_factor", "add_offset", "_FillValue", "missing_value", "valid_range", "valid_min", "valid_max")


def runs(shape: tuple[int, ...], box: Slices, values: NDArray[Any]) -> Iterator[tuple[int, memoryview]]:
    """Each run of a box's elements that lie together in a C-ordered file: its offset, and its bytes in `values`."""
    last_cut = max((axis for axis, length in enumerate(shape) if values.shape[axis] < length), default=0)
    starts = np.zeros(1, np.int64)
    for axis, part in enumerate(box[: last_cut + 1]):
        indices = np.arange(part.start, part.stop if axis < last_cut else part.start + 1)
        starts = np.add.outer(starts, indices * math.prod(shape[axis + 1 :]) * values.itemsize).ravel()
    content, run = values.reshape(-1).view(np.uint8).data, values.nbytes // len(starts)
    return zip(starts.tolist(), (content[at : at + run] for at in range(0, values.nbytes, run)), strict=True)


def is_complex(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "c" or _pair_names(dtype) is not None


def converts(given: np.dtype[Any], wanted: np.dtype[Any]) -> bool:
    """Whether `convert` loses nothing but digits."""
    return is_complex(wanted) if is_complex(given) else given.kind in "biuf"


def convert(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Rounds to a real or complex type, in C order. An overflow is a FloatingPointError."""
    with np.errstate(over="raise"):
        if values.dtype == dtype or not (values.dtype.names or dtype.names):
            return np.ascontiguousarray(values, dtype)
        result = np.empty(values.shape, dtype)
        for target, source in zip(_planes(result), _planes(values), strict=True):
            target[...] = source
        return result


def _pair_names(dtype: np.dtype[Any]) -> tuple[str, str] | None:
    names = {name.lower(): name for name in dtype.names or ()}
    for real, imag in COMPLEX_PAIRS:
        if (
            len(dtype.names or ()) == 2
            and names.keys() == {real, imag}
            and {dtype[0].kind, dtype[1].kind} <= set("iuf")
        ):
            return names[real], names[imag]
    return None


def _planes(values: NDArray[Any]) -> list[NDArray[Any]]:
    names = _pair_names(values.dtype)
    return [values[name] for name in names] if names else [values.real, values.imag]


class NpyArray:
    """A `.npy` file with h5py's ways to read. Each part is mapped anew, so its pages do not pile up in memory."""

    def __init__(self, stream: BufferedReader, name: ArrayName) -> None:
        mapped = np.lib.format.open_memmap(name.path, "r")
        self._stream, self._offset, self.shape, self.dtype = stream, mapped.offset, mapped.shape, mapped.dtype
        self.in_fortran_order = not mapped.flags.c_contiguous

    def __getitem__(self, key: Any) -> NDArray[Any]:
        order: Any = "F" if self.in_fortran_order else "C"
        return np.asarray(np.memmap(self._stream, self.dtype, "r", self._offset, self.shape, order)[key])

    def read_direct(self, array: NDArray[Any], key: tuple[Any, ...]) -> None:
        """Reads a part straight into a C-ordered array of the file's type, as h5py's datasets do."""
        box = tuple(part if isinstance(part, slice) else slice(part, part + 1) for part in key)
        boxed = array.reshape([part.stop - part.start for part in box])
        for part in portions(box, PORTION):
            target = boxed[within(part, box)]
            last_cut = max(axis for axis, n in enumerate(self.shape) if not axis or target.shape[axis] < n)
            if target[(0,) * last_cut].nbytes < SHORTEST_READ:
                target[...] = self[part]
                continue
            for start, content in runs(self.shape, part, target):
                self._stream.seek(self._offset + start)
                if self._stream.readinto(content) != len(content):
                    raise OSError("the file has been cut short")


class StoredArray:
    """An open array, or one entry of its leading axis."""

    def __init__(self, name: ArrayName, source: Any, index: Any) -> None:
        self._name, self._source = name, source
        self.shape: tuple[int, ...] = tuple(source.shape or ())
        self._in_fortran_order = getattr(source, "in_fortran_order", False)
        self._leading: tuple[int, ...] = ()
        if index is not None:
            if not (hasattr(index, "__index__") and self.shape and -self.shape[0] <= index < self.shape[0]):
                raise DistFFTError(f"{name} has shape {self.shape}, so its leading axis has no index {index!r}")
            self._leading, self.shape = (operator.index(index) % self.shape[0],), self.shape[1:]
        self._conventions = _conventions_of(source) if name.is_hdf5 else {}

    def check_fits(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        """Raises unless the whole array can be read as one of that shape and type."""
        if self._name.is_hdf5:
            hdf5.sources_of(self._source, *self._leading)
        if self.shape != shape:
            hint = "; pass index= to read one entry" * (self.shape[1:] == shape and not self._leading)
            raise DistFFTError(f"{self._name} holds an array of shape {self.shape}, but {shape} is needed{hint}")
        if not converts(self._source.dtype, dtype):
            raise DistFFTError(f"{self._name} holds {self._source.dtype}, which cannot be converted to {dtype}")

    def read_into(self, array: Any, brick: Slices) -> None:
        """Fills a host or device array with the part `brick` of the whole."""
        plain = self._source.dtype == array.dtype and not self._conventions
        dense = isinstance(array, np.ndarray) and array.flags.c_contiguous and array.size
        if plain and dense and not self._in_fortran_order:
            self._source.read_direct(array, (*self._leading, *brick))
            return
        for part in self._portions(brick):
            values = self._source[(*self._leading, *part)]
            if self._conventions:
                values = self._unpacked(values, part)
            array[within(part, brick)] = values if plain else convert(values, array.dtype)

    def _portions(self, brick: Slices) -> Iterator[Slices]:
        """In the file's order, and without cutting a chunk, which would be decompressed once for each piece."""
        if self._in_fortran_order:
            return (part[::-1] for part in portions(brick[::-1], PORTION))
        chunks = getattr(self._source, "chunks", None)
        return portions(brick, PORTION, chunks and chunks[len(self._leading) :])

    def _unpacked(self, raw: NDArray[Any], part: Slices) -> NDArray[Any]:
        """Applies netCDF's conventions, in which marks and limits are compared with the packed values."""
        rules = self._conventions
        values = convert(raw, np.dtype(complex)) if raw.dtype.names else _unsigned(raw) if "_Unsigned" in rules else raw
        for rule, given in rules.items():
            if (missing := _missing(values, rule, given)) is not None and missing.any():
                first = np.unravel_index(missing.argmax(), missing.shape)
                at = (*self._leading, *(int(each.start + step) for each, step in zip(part, first, strict=True)))
                raise DistFFTError(f"{self._name} has no value at {at}: by its {rule}, {values[first]} means missing")
        if "scale_factor" not in rules and "add_offset" not in rules:
            return values
        wide = values.astype(np.promote_types(values.dtype, np.float64))
        with np.errstate(over="raise"):
            return wide * rules.get("scale_factor", [1])[0] + rules.get("add_offset", [0])[0]


def _conventions_of(dataset: Any) -> Mapping[str, NDArray[Any]]:
    """The attributes that change what a dataset's numbers mean, each as an array of numbers."""
    dtype, attributes = dataset.dtype, dataset.attrs
    rules = {rule: np.ravel(attributes[rule]) for rule in _CONVENTIONS if rule in attributes}
    if (fill := NETCDF_FILLS.get(dtype.str[1:])) and dataset.fillvalue == fill:
        rules.setdefault("_FillValue", np.array([fill], dtype))
    for rule, given in rules.items():
        if given.dtype.kind in "SUO":
            rules[rule] = given = given.astype(float)
        if given.size != {"valid_range": 2, "missing_value": given.size}.get(rule, 1):
            raise DistFFTError(f"{dataset.file.filename}:{dataset.name} has a {rule} of {given}, which has no meaning")
        if given.dtype.names:
            rules[rule] = convert(given, np.dtype(complex))
        elif dtype.kind == "f" and rule not in ("scale_factor", "add_offset"):
            with np.errstate(over="ignore"):  # a mark is often given in more digits than the data has
                rules[rule] = given.astype(dtype)
    if dtype.kind == "i" and np.ravel(attributes.get("_Unsigned", ""))[0].lower() in ("true", b"true"):
        marks = {rule: given for rule, given in rules.items() if rule not in ("scale_factor", "add_offset")}
        rules |= {rule: _unsigned(given.astype(dtype)) for rule, given in marks.items()} | {"_Unsigned": np.ones(1)}
    return rules


def _unsigned(values: NDArray[Any]) -> NDArray[Any]:
    return values.view(values.dtype.str.replace("i", "u"))


def _missing(values: NDArray[Any], rule: str, given: NDArray[Any]) -> NDArray[np.bool] | None:
    match rule:
        case "_FillValue" | "missing_value":
            return np.isin(values, given) | (np.isnan(given).any() and np.isnan(values))
        case "valid_min":
            return values < given[0]
        case "valid_max":
            return values > given[0]
        case "valid_range":
            return (values < given[0]) | (values > given[1])
    return None


@contextmanager
def open_array(name: ArrayName, index: Any = None) -> Iterator[StoredArray]:
    """Opens an array for reading. Any failure in the block becomes an error that names the file."""
    with _reporting(name):
        if name.is_hdf5:
            with hdf5.open_file(name.path) as file:
                yield StoredArray(name, hdf5.dataset_in(file, name.dataset), index)
        else:
            with name.path.open("rb") as stream:
                yield StoredArray(name, NpyArray(stream, name), index)


def attributes_of(name: ArrayName) -> dict[str, Any]:
    if not name.is_hdf5:
        raise DistFFTError(f"{name} has no attributes; only HDF5 files do")
    with _reporting(name), hdf5.open_file(name.path) as file:
        if name.dataset:
            return dict(hdf5.object_in(file, name.dataset).attrs)
        datasets = hdf5.dataset_names(file)
        return dict(file.attrs) | (dict(file[datasets[0]].attrs) if len(datasets) == 1 else {})


@contextmanager
def _reporting(name: ArrayName) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, FloatingPointError) as error:
        raise DistFFTError(f"cannot read {name}: {error}") from error
