"""Opens HDF5 files and finds datasets in them, with the other files that their values come from."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from distfft import DistFFTError
from distfft.files.names import h5py
from distfft.files.raw import RawArray
from distfft.files.storage import POLL_SECONDS, is_being_written, try_lock

# A file, and the address of a dataset in it or None for all of it.
Source = tuple[Path, int | None]
MOST_LISTED = 20


@contextmanager
def open_file(path: Path) -> Iterator[Any]:
    """Opens a file for reading its present values, and those of the files that it refers to."""
    may_be_stale = _holds_read_only_file()
    with _opened(path, None) as file:
        if file.mode != "r" or not may_be_stale:  # a handle for writing has the newest values
            yield file
            return
    # Handles of one driver share a cache for each file, and links and virtual datasets pass their driver on.
    with _opened(path, "stdio") as file:
        yield file


def _holds_read_only_file() -> bool:
    """Whether this process has any file open whose cache a write would leave behind.

    Any file counts, since an open virtual dataset keeps its sources open too, and HDF5 does not list those.
    """
    h5f = h5py.h5f
    with h5py._objects.phil:  # h5py's lock, so that no other thread closes a handle meanwhile
        handles = h5f.get_obj_ids(types=h5f.OBJ_FILE | h5f.OBJ_GROUP | h5f.OBJ_DATASET | h5f.OBJ_ATTR)
        return any((file.mode, file.driver) == ("r", "sec2") for file in map(h5py.File, handles))


@contextmanager
def _opened(path: Path, driver: str | None) -> Iterator[Any]:
    """Opens a file for reading, even without `flock`. It waits while another job publishes a dataset."""
    with path.open("rb") as stream:
        while (locked := try_lock(stream, fcntl.LOCK_SH)) is False and is_being_written(path):
            time.sleep(POLL_SECONDS)
        if stream.read(3) == b"CDF":
            raise DistFFTError(f"{path} is classic netCDF, which is not HDF5; convert it with `nccopy -k nc4`")
        # HDF5 refuses to open one file both with and without locking, and the caller may have it open.
        with h5py.File(path, "r", driver=driver, locking=False if locked is None else None) as file:
            yield file


def dataset_names(file: Any) -> list[str]:
    """Lists the first few datasets, leaving out netCDF's coordinates unless there is nothing else."""
    variables: list[str] = []
    coordinates: list[str] = []

    def note(name: str, item: Any) -> bool | None:
        if isinstance(item, h5py.Dataset):
            (coordinates if item.is_scale else variables).append(name)
        return len(variables) >= MOST_LISTED or None  # anything but None ends the visit

    file.visititems(note)
    return variables or coordinates[:MOST_LISTED]


def object_in(file: Any, name: str) -> Any:
    """The dataset or group of that name, or an error that names the link that leads nowhere."""
    if (found := file.get(name)) is not None:
        return found
    group = file
    for part in filter(None, name.split("/")):
        link = group.get(part, getlink=True) if isinstance(group, h5py.Group) else None
        if link is None:
            break
        if (group := group.get(part)) is None:
            target = f"{link.filename}:{link.path}" if isinstance(link, h5py.ExternalLink) else link.path
            raise DistFFTError(f"in {file.filename}, {part} is a link to {target}, which cannot be opened")
    raise DistFFTError(f"{file.filename} has no {name}; name a dataset after a colon, such as {dataset_names(file)}")


def dataset_in(file: Any, name: str | None) -> Any:
    """The dataset of that name, or the file's only one."""
    if name is None and len(names := dataset_names(file)) == 1:
        name = names[0]
    if name is None or not isinstance(dataset := object_in(file, name), h5py.Dataset):
        raise DistFFTError(f"name a dataset of {file.filename} after a colon; it has {dataset_names(file)}")
    if not dataset.is_virtual:
        return dataset
    # One that grows with its sources must end with the shortest, rather than fill in the others.
    del dataset
    access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
    access.set_virtual_view(h5py.h5d.VDS_FIRST_MISSING)
    return h5py.Dataset(h5py.h5d.open(file.id, name.encode(), access))


def as_raw(dataset: Any) -> RawArray | None:
    """Returns a dataset for plain reads, which beat HDF5's own, or None unless it is stored as NumPy would."""
    file, offset = dataset.file, dataset.id.get_offset()
    if offset is None or not dataset.shape or dataset.id.get_storage_size() != dataset.nbytes:
        return None
    # If this process has the file open for writing too, HDF5 may hold newer values than the disk.
    if (file.mode, file.driver) != ("r", "sec2") or dataset.id.get_type() != h5py.h5t.py_create(dataset.dtype):
        return None
    return RawArray(file.id.get_vfd_handle(), offset, dataset.shape, dataset.dtype)


def address_of(item: Any) -> int:
    """Tells an object from the others in its file, whichever link it was reached by."""
    return int(h5py.h5o.get_info(item.id).addr)


def sources_of(dataset: Any, index: int | None = None, *, above: tuple[Source, ...] = ()) -> list[Source]:
    """Lists the files and datasets that a dataset's values come from. Raises if any is missing or too short."""
    own = (Path(dataset.file.filename), address_of(dataset))
    title = f"{dataset.file.filename}:{dataset.name}"
    if (identity := (own[0].resolve(), own[1])) in above:
        raise DistFFTError(f"the virtual dataset {title} is made from itself")
    if dataset.is_virtual and dataset.file.mode != "r":  # that handle may keep old sources, or fill in for locked ones
        raise DistFFTError(f"the file of the virtual dataset {title} is open for writing; close it first")
    found: list[Source] = [own, *((file, None) for file in _external_files(dataset, title))]
    for file_name, name, target, selection in _mappings(dataset, index):
        path = _virtual_source(file_name, dataset)
        try:
            with _opened(path, dataset.file.driver) as file:  # as HDF5 will
                source = dataset_in(file, name)
                found += sources_of(source, above=(*above, identity))
                if not _holds(source, target, selection):
                    raise DistFFTError(f"{name} has only the shape {source.shape}")
        except (OSError, DistFFTError) as error:
            raise DistFFTError(f"the virtual dataset {title} needs {path}: {error}") from error
    return found


def _external_files(dataset: Any, title: str) -> Iterator[Path]:
    """Yields the raw files that hold a dataset's values. Raises if any is missing or too short."""
    remaining = dataset.nbytes if dataset.external else 0
    for name, offset, size in dataset.external or ():
        path = Path(os.fsdecode(dataset.id.get_access_plist().get_efile_prefix()), name)
        if (needed := min(size, remaining)) and (not path.is_file() or path.stat().st_size < offset + needed):
            raise DistFFTError(f"{title} keeps its values in {path}, which is missing or cut short")
        remaining -= needed
        yield path


def _mappings(dataset: Any, index: int | None) -> Iterator[tuple[str, str, Any, Any]]:
    """Each source of a virtual dataset that the entry needs: its file, its name, and both ends' selections."""
    for target, file_name, name, source in dataset.virtual_sources() if dataset.is_virtual else ():
        if not _is_unlimited(target):
            bounds = target.get_select_bounds()
            if not bounds or (index is not None and not bounds[0][0] <= index <= bounds[1][0]):
                continue
        yield _first_of_series(file_name), _first_of_series(name), target, source


def _first_of_series(name: str) -> str:
    """A name with %b stands for a numbered series, whose first member must be there."""
    return "%".join(piece.replace("%b", "0") for piece in name.split("%%"))


def _is_unlimited(selection: Any) -> bool:
    regular = selection.get_select_type() == h5py.h5s.SEL_HYPERSLABS and selection.is_regular_hyperslab()
    return regular and any(h5py.h5s.UNLIMITED in numbers for numbers in selection.get_regular_hyperslab())


def _holds(source: Any, target: Any, selection: Any) -> bool:
    """Whether a source dataset is large enough for what a virtual one takes from it."""
    if _is_unlimited(target):
        return True
    if selection.get_select_type() == h5py.h5s.SEL_ALL:
        return source.size == target.get_select_npoints()
    return all(last < length for last, length in zip(selection.get_select_bounds()[1], source.shape, strict=False))


def _virtual_source(name: str, dataset: Any) -> Path:
    """Finds a virtual dataset's source file, by HDF5's own order of search."""
    own, given = Path(dataset.file.filename), Path(name)
    if name == ".":
        return own
    prefixes = [
        *os.environ.get("HDF5_VDS_PREFIX", "").split(":"),
        os.fsdecode(dataset.id.get_access_plist().get_virtual_prefix()),
    ]
    folders = [*map(Path, filter(None, prefixes)), own.parent, Path(), own.resolve().parent]
    if given.is_absolute():
        places = [given, *(folder / given.name for folder in folders)]
    else:
        places = [folder / given for folder in folders]
    return next((place for place in places if place.exists()), own.parent / given)
