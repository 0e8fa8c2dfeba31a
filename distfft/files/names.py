"""Names such as `run.h5:/7/u`: a file and, in HDF5, a place within it."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from distfft import DistFFTError

DEFAULT_DATASET = "data"
HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5", ".nc", ".nc4")
# The other surrogates stand for the bytes of a file name that is not UTF-8.
_UNUSABLE = re.compile(r"[\0\ud800-\udc7f\udd00-\udfff]")


@dataclass(frozen=True)
class ArrayName:
    """A `.npy` file, or an HDF5 file with the dataset or group that follows the colon, if any."""

    path: Path
    is_hdf5: bool
    dataset: str | None

    @classmethod
    def parse(cls, name: str | os.PathLike[str], folder: Path = Path()) -> Self:
        """Splits a name, which is relative to `folder`. HDF5 is known by its suffix, its content or a `:/dataset`."""
        text = os.fspath(name)
        if _UNUSABLE.search(text):
            raise DistFFTError(f"a name cannot hold a null character or half a surrogate pair, as {text!r} does")
        # A colon may also belong to the file's own name.
        splits = [(text[: colon.start()], text[colon.end() :]) for colon in re.finditer(":(?=.)", text)]
        candidates = [(folder / Path(file).expanduser(), inner) for file, inner in [*splits, (text, "")] if file]
        for path, inner in candidates:
            suffix = path.suffix.lower()
            if suffix == ".npy" and not inner:
                return cls(path, False, None)
            if inner.endswith(".npy") and not inner.startswith("/") and suffix not in (".h5", ".hdf5"):
                continue  # as in "ocean.nc:salt.npy", which is named after its source
            if suffix in HDF5_SUFFIXES or (suffix != ".npy" and path.is_file() and h5py.is_hdf5(path)):
                return cls(path, True, inner or None)
        for path, inner in candidates:
            if inner.startswith("/") and path.suffix.lower() != ".npy":
                return cls(path, True, inner)
        raise DistFFTError(f"expected a name like a.npy, a.h5 or a.h5:/dataset, or an HDF5 file, not {text!r}")

    def __str__(self) -> str:
        return f"{self.path}:{self.dataset}" if self.dataset else str(self.path)

    def parts(self, default: str = "") -> list[str]:
        """The names of the links from the file's root to the dataset or group."""
        return [part for part in (self.dataset or default).split("/") if part not in ("", ".")]


def _import_h5py() -> Any:
    """Imports h5py, which is optional and slow to load."""
    try:
        import h5py
    except ImportError as error:
        raise DistFFTError("HDF5 files need h5py; install distfft's hdf5 extra") from error
    return h5py


class _LazyH5py:
    """Stands for h5py, and imports it when it is first used."""

    def __getattr__(self, name: str) -> Any:
        return getattr(_import_h5py(), name)


h5py: Any = _LazyH5py()
