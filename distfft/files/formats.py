"""The two formats, without MPI: opening an array to read parts of it, and laying out an empty one."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import distfft
from distfft import DistFFTError

_NAME = re.compile(r"(.*?\.(?:h5|hdf5|hdf))(?::(.+))?|(.*\.npy)", re.IGNORECASE | re.DOTALL)
DEFAULT_DATASET = "data"


@dataclass(frozen=True)
class ArrayFile:
    path: Path
    is_hdf5: bool
    dataset: str | None

    @classmethod
    def named(cls, name: str | PathLike[str], folder: Path = Path()) -> "ArrayFile":
        if not (match := _NAME.fullmatch(fspath(name))):
            raise DistFFTError(f"expected a name like a.npy, a.h5 or a.h5:/dataset, not {fspath(name)!r}")
        hdf5, dataset, npy = match.groups()
        return cls(folder / Path(hdf5 or npy).expanduser(), bool(hdf5), dataset)

    def shape(self) -> tuple[int, ...]:
        with self._opened() as stored:
            return tuple(stored.shape)

    def part(self, slices: tuple[slice, ...], shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        """Of an array that must have that shape, converted to `dtype`."""
        with self._opened() as stored:
            if stored.shape != shape:
                raise DistFFTError(f"{self.path} holds an array of shape {stored.shape}, but {shape} is needed")
            values = np.asarray(stored[slices])
            if values.dtype.names == ("real", "imag"):
                values = values["real"] + 1j * values["imag"]
            if values.dtype.kind not in ("biuf" if dtype.kind == "f" else "biufc"):
                raise DistFFTError(f"{self.path} holds {values.dtype}, which cannot be converted to {dtype}")
            with np.errstate(over="raise"):
                return distfft.to_half(values.astype(complex)) if dtype.names else values.astype(dtype)

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        try:
            if not self.is_hdf5:
                yield np.lib.format.open_memmap(self.path, "r")
                return
            with _h5py().File(self.path, "r") as file:
                names = _datasets(file)
                name = self.dataset or (names[0] if len(names) == 1 else None)
                if name is None or not isinstance(file.get(name), _h5py().Dataset):
                    raise DistFFTError(f"name a dataset of {self.path} after a colon; it has {names[:20]}")
                yield file[name]
        except (OSError, ValueError, FloatingPointError) as error:
            raise DistFFTError(f"cannot read {self.path}: {error}") from error

    def check_replaceable(self) -> None:
        if self.path.exists() and not self.path.is_file():
            raise DistFFTError(f"{self.path} is not a regular file")
        if self.is_hdf5 and self.path.exists():
            own = (self.dataset or DEFAULT_DATASET).strip("/")
            with _h5py().File(self.path, "r") as file:
                links: list[str] = []
                file.visit_links(links.append)
                others = [name for name in links if not f"{own}/".startswith(f"{name}/") or file[name].attrs]
                if others or file.attrs:
                    lost = others[:5] or list(file.attrs)[:5]
                    raise DistFFTError(f"replacing {self.path} would lose its other contents or attributes: {lost}")

    def lay_out(self, draft: Path, shape: tuple[int, ...], dtype: np.dtype[Any]) -> int:
        """Writes all but the values to `draft`. They go at the offset returned, in C order."""
        if not self.is_hdf5:
            header = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
            with draft.open("wb") as stream:
                np.lib.format.write_array_header_1_0(stream, header)
                stream.truncate(stream.tell() + math.prod(shape) * dtype.itemsize)
                return stream.tell()
        # A contiguous dataset is plain bytes, so ranks can fill it without a parallel build of HDF5.
        h5py = _h5py()
        early = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        early.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        with h5py.File(draft, "w") as file:
            dataset = file.create_dataset(self.dataset or DEFAULT_DATASET, shape, dtype, dcpl=early, fill_time="never")
            return int(dataset.id.get_offset())


def _datasets(file: Any) -> list[str]:
    names: list[str] = []
    file.visit(names.append)
    return [name for name in names if isinstance(file[name], _h5py().Dataset)]


def _h5py() -> Any:
    try:
        import h5py
    except ImportError as error:
        raise DistFFTError("HDF5 files need h5py; install distfft's hdf5 extra") from error
    return h5py
