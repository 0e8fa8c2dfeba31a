"""Reads parts of a stored array, a portion at a time, as the numbers that the file means. It needs no MPI."""

import math
import operator
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distfft import DistFFTError
from distfft.files import hdf5
from distfft.files.names import ArrayName
from distfft.files.raw import PORTION, RawArray
from distfft.geometry.portions import Slices, extents, portions, within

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


def is_complex(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "c" or _pair_names(dtype) is not None


def converts(given: np.dtype[Any], wanted: np.dtype[Any]) -> bool:
    """Whether `convert` loses nothing but digits."""
    return is_complex(wanted) if is_complex(given) else given.kind in "biuf"


def convert(values: NDArray[Any], dtype: np.dtype[Any], out: NDArray[Any] | None = None) -> NDArray[Any]:
    """Rounds to a real or complex type, in C order. An overflow is a FloatingPointError."""
    if out is None and values.dtype == dtype:
        return np.ascontiguousarray(values)
    out = np.empty(values.shape, dtype) if out is None else out
    by_planes = values.dtype != dtype and (values.dtype.names or dtype.names)
    with np.errstate(over="raise"):
        for target, source in zip(_planes(out), _planes(values), strict=True) if by_planes else [(out, values)]:
            target[...] = source
    return out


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
        self._conventions = _conventions_of(source) if name.is_hdf5 else {}

    def check_fits(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        """Raises unless the whole array can be read as one of that shape and type."""
        if self._name.is_hdf5 and not self._raw:
            hdf5.sources_of(self._source, *self.entry)
        if self.shape != shape:
            hint = "; pass index= to read one entry" * (self.shape[1:] == shape and not self.entry)
            raise DistFFTError(f"{self._name} holds an array of shape {self.shape}, but {shape} is needed{hint}")
        if not converts(self._source.dtype, dtype):
            raise DistFFTError(f"{self._name} holds {self._source.dtype}, which cannot be converted to {dtype}")

    def read_into(self, array: Any, brick: Slices) -> None:
        """Fills a host or device array with the part `brick` of the whole."""
        if isinstance(array, np.ndarray) and array.dtype == self._source.dtype and not self._conventions:
            return self._read(array, brick)
        for part in self._portions(brick):
            self._read(values := np.empty(extents(part), self._source.dtype), part)
            array[within(part, brick)] = convert(self._unpacked(values, part), array.dtype)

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
            self._raw.read(*((box[::-1], array.T) if self._in_fortran_order else (box, array)))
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

    def _unpacked(self, raw: NDArray[Any], part: Slices) -> NDArray[Any]:
        """Applies netCDF's conventions, in which marks and limits are compared with the packed values."""
        if not (rules := self._conventions):
            return raw
        values = convert(raw, np.dtype(complex)) if raw.dtype.names else _unsigned(raw) if "_Unsigned" in rules else raw
        for rule, given in rules.items():
            if (missing := _missing(values, rule, given)) is not None and missing.any():
                first = np.unravel_index(missing.argmax(), missing.shape)
                at = (*self.entry, *(int(each.start + step) for each, step in zip(part, first, strict=True)))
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
    except (OSError, ValueError, FloatingPointError) as error:
        raise DistFFTError(f"cannot read {name}: {error}") from error
