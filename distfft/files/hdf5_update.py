"""Rank 0's part in adding datasets to an HDF5 file, such that a kill at any moment leaves the old file or the new.

HDF5 itself rewrites its indexes in place, in several steps. So it works here on an overlay in memory, which yields
the changed bytes and the offsets of the new datasets. Those are contiguous, so ranks fill them with plain writes.
The changes then reach the disk in one of two ways:

- In place, through a shadow of the changed indexes (see hdf5_format.py), without touching the other datasets.
- In a copy that replaces the file, if there is little to keep or a shadow cannot stand in for all that changes.
"""

import fcntl
import itertools
import math
import operator
import os
import struct
import time
import zlib
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from distfft import DistFFTError
from distfft.files import hdf5_format
from distfft.files.hdf5 import address_of
from distfft.files.hdf5_format import UNDEFINED, Link, OtherFormatError, Overlay, Superblock
from distfft.files.names import h5py
from distfft.files.storage import POLL_SECONDS, Allocation, Draft, Marker, try_lock, write_at

COPY_BYTES = 2**22
# A reader that stays longer has found its dataset, whose values are not touched.
READERS_SECONDS = 1.0
# Ends the list of unused extents, with the list's length and checksum.
_TRAILER, _TRAILER_NAME = struct.Struct("<II16s"), b"distfft unused 1"


class Extent(NamedTuple):
    offset: int
    size: int


@dataclass(frozen=True)
class Addition:
    """Datasets of one shape and type for one group."""

    group: Sequence[str]
    names: Sequence[str]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    attrs: Mapping[str, Any]
    attrs_on_group: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Update:
    """One change to one file. Closing it takes back what was not published.

    HDF5 forgets the space of a deleted dataset when it closes the file. So that replacing a checkpoint again and
    again does not grow the file, such extents are listed after the end that HDF5 knows of, and used again. Any
    other program that writes the file cuts that list off.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._cleanup = path, ExitStack()
        self._stream: IO[bytes] | None = None
        self._draft: Draft | None = None
        self._end, self._unused = 0, list[Extent]()
        self._take_back = False

    def prepare(self, addition: Addition) -> Allocation:
        """Makes room for the datasets, in the file or in a copy of it. Nothing shows until `publish`."""
        if not self._path.exists() or not self._path.stat().st_size:
            return self._prepare_copy(addition, {})
        self._stream = stream = self._cleanup.enter_context(self._path.open("r+b", buffering=0))
        # HDF5 holds an exclusive lock on a file that it writes.
        if try_lock(stream, fcntl.LOCK_SH) is False:
            raise DistFFTError(f"cannot write {self._path}: it is open for writing elsewhere; close it first")
        self._end = size = os.fstat(stream.fileno()).st_size
        with self._open(overlay := self._overlay(), "r") as file:
            if hdf5_format.is_marked_open(overlay, file.userblock_size):  # as by an SWMR writer, which has no lock
                raise DistFFTError(
                    f"cannot write {self._path}: it is open for writing elsewhere; "
                    "close it first, or if that program was killed, run `h5clear -s` on it"
                )
            replaced = self._replaced(file, addition)
        with suppress(OtherFormatError):
            self._end = Superblock(overlay).end
            self._unused = _read_trailer(stream.fileno(), self._end, size)
            in_use = self._end - sum(each.size for each in self._unused)
            has_backup = os.fstat(stream.fileno()).st_nlink > 1  # by a hard link, which must keep the old contents
            if sum(each.size for each in replaced.values()) < in_use / 2 and not has_backup:
                return self._prepare_in_place(stream, addition, replaced)
        return self._prepare_copy(addition, replaced)

    def publish(self) -> None:
        if self._draft:
            self._draft.publish()
            return
        assert self._stream is not None
        descriptor, overlay = self._stream.fileno(), self._changed
        self._exclude_readers(self._stream, READERS_SECONDS)
        is_untouched = self._marker.is_in(descriptor)
        self._take_back = False  # from here on, the file's end is committed or another program's
        if not is_untouched:
            raise DistFFTError(f"cannot write {self._path}: another program is writing it too")
        superblock = Superblock(overlay).content
        indexes = list(overlay.changes(len(superblock), self._end))
        # Switch to the shadow, rewrite the indexes, and switch back.
        for step in [(0, self._shadow_superblock)], indexes, [(0, superblock)]:
            for at, content in step:
                write_at(descriptor, content, at)
            os.fsync(descriptor)
        self._cut(descriptor, overlay.size, self._unused_after)

    def close(self) -> None:
        with self._cleanup:
            if self._take_back and self._stream:
                self._cut(self._stream.fileno(), self._end, self._unused)

    def _prepare_in_place(self, stream: IO[bytes], addition: Addition, replaced: Mapping[int, Extent]) -> Allocation:
        # A program that has the file open may still be reading a dataset that was replaced.
        may_reuse = bool(self._unused) and self._exclude_readers(stream, 0)
        try_lock(stream, fcntl.LOCK_SH)
        unused, overlay = list(self._unused), self._overlay()
        reused = [_take(unused, addition.size) if may_reuse else None for _ in addition.names]
        for header in replaced:  # or HDF5 would put new indexes into their space
            hdf5_format.point_dataset_at(overlay, header, UNDEFINED)
        with self._open(overlay, "r+") as file:
            _check_shadow_suffices(file, overlay, addition)
            created = _add(file, addition, [offset is None for offset in reused])
            groups = _groups_on_the_way(file, overlay, addition)
        for (header, _), offset in zip(created, reused, strict=True):
            if offset is not None:
                hdf5_format.point_dataset_at(overlay, header, offset)
        shadow, self._shadow_superblock = hdf5_format.shadow(overlay, groups)
        self._changed, self._unused_after = overlay, [*unused, *replaced.values()]
        self._marker, self._take_back = Marker(overlay.size + len(shadow), os.urandom(16)), True
        stream.truncate(self._end)
        for at, content in *overlay.changes(self._end, overlay.size), (overlay.size, shadow), self._marker:
            write_at(stream.fileno(), content, at)
        os.fsync(stream.fileno())
        offsets = [old or new for old, (_, new) in zip(reused, created, strict=True)]
        return Allocation(self._path, offsets, self._marker)

    def _prepare_copy(self, addition: Addition, replaced: Mapping[int, Extent]) -> Allocation:
        overlay = self._overlay()
        with self._open(overlay, "r+" if self._stream else "w") as file:
            group, missing = _deepest_group(file, addition.group)
            for name in addition.names:  # first, so that their space is used again
                if not missing and group.id.links.exists(name.encode()):
                    del group[name]
            created = _add(file, addition, [True] * len(addition.names))
        self._draft = self._cleanup.enter_context(closing(Draft(self._path)))
        descriptor, kept_from = self._draft.stream.fileno(), 0
        for skipped in sorted([*replaced.values(), *self._unused, Extent(self._end, 0)]):
            for at in range(kept_from, skipped.offset, COPY_BYTES):
                write_at(descriptor, overlay.original(at, min(COPY_BYTES, skipped.offset - at)), at)
            kept_from = skipped.offset + skipped.size
        for at, content in overlay.changes(0, overlay.size):
            write_at(descriptor, content, at)
        self._cut(descriptor, overlay.size, self._unused)
        os.fsync(descriptor)
        return Allocation(self._draft.path, [offset for _, offset in created])

    def _overlay(self) -> Overlay:
        return Overlay(self._stream.fileno() if self._stream else -1, self._end)

    def _open(self, overlay: Overlay, mode: str) -> Any:
        try:
            return h5py.File(overlay, mode, libver=("earliest", "latest"), track_order=False)
        except OSError as error:
            raise DistFFTError(f"cannot add to {self._path}, since HDF5 cannot open it: {error}") from error

    def _replaced(self, file: Any, addition: Addition) -> dict[int, Extent]:
        """Returns the extents of the contiguous datasets that the addition frees, by their headers' addresses."""
        found = {}
        try:
            group, missing = _deepest_group(file, addition.group)
            for name in () if missing else addition.names:
                if (link := group.get(name, getlink=True)) is None:
                    continue
                if not isinstance(link, h5py.HardLink) or not isinstance(old := group[name], h5py.Dataset):
                    raise DistFFTError(f"{name} is a group or a link, and only a dataset is replaced")
                if h5py.h5o.get_info(old.id).rc == 1 and (size := old.id.get_storage_size()) and old.id.get_offset():
                    found[address_of(old)] = Extent(old.id.get_offset(), size)
        except DistFFTError as error:
            raise DistFFTError(f"cannot write into {self._path}: {error}") from None
        return found

    @staticmethod
    def _exclude_readers(stream: IO[bytes], seconds: float) -> bool:
        """Tries for that long to lock the file exclusively. False if a reader stays."""
        deadline = time.monotonic() + seconds
        while try_lock(stream, fcntl.LOCK_EX) is False:
            try_lock(stream, fcntl.LOCK_SH)  # the failed attempt has dropped it
            if time.monotonic() >= deadline:
                return False
            time.sleep(POLL_SECONDS)
        return True

    @staticmethod
    def _cut(descriptor: int, end: int, unused: Sequence[Extent]) -> None:
        """Ends the file where HDF5 does, but for the list of unused extents."""
        os.ftruncate(descriptor, end)
        if unused:
            extents = np.array(unused, "<u8").tobytes()
            with suppress(OSError):  # on a full disk, the space is only not used again
                write_at(descriptor, extents + _TRAILER.pack(len(extents), zlib.crc32(extents), _TRAILER_NAME), end)


def _read_trailer(descriptor: int, end: int, size: int) -> list[Extent]:
    """The unused extents that are listed between HDF5's end and the file's, or none if that list is not whole."""
    if size - end <= _TRAILER.size:
        return []
    length, checksum, name = _TRAILER.unpack(os.pread(descriptor, _TRAILER.size, size - _TRAILER.size))
    if (name, end + length + _TRAILER.size) != (_TRAILER_NAME, size):
        return []
    extents = os.pread(descriptor, length, end)
    return [Extent(*pair) for pair in struct.iter_unpack("<QQ", extents)] if zlib.crc32(extents) == checksum else []


def _take(unused: list[Extent], size: int) -> int | None:
    """Takes that many bytes from the smallest extent that has them."""
    if not (fitting := [extent for extent in unused if extent.size >= size]):
        return None
    unused.remove(best := min(fitting, key=lambda extent: extent.size))
    if best.size > size:
        unused.append(Extent(best.offset + size, best.size - size))
    return best.offset


def _deepest_group(file: Any, parts: Sequence[str]) -> tuple[Any, Sequence[str]]:
    """The last group on a path that exists, and the rest of the path."""
    group = file["/"]
    for depth, part in enumerate(parts):
        if (link := group.get(part, getlink=True)) is None:
            return group, parts[depth:]
        if isinstance(link, h5py.ExternalLink):
            raise DistFFTError(f"{part} is a link to {link.filename}:{link.path}; name that file instead")
        if not isinstance(group := group.get(part), h5py.Group) or group.id.fileno != file.id.fileno:
            raise DistFFTError(f"{part} is not a group of this file")
    return group, []


def _check_shadow_suffices(file: Any, overlay: Overlay, addition: Addition) -> None:
    """Raises if the addition changes a block that would still be in use beside the shadow."""
    group, missing = _deepest_group(file, addition.group)
    if missing:
        return
    if addition.attrs and addition.attrs_on_group and hdf5_format.indexes_attributes(overlay, address_of(group)):
        raise OtherFormatError
    # Deleting a dataset changes its count of links, or that of its named type.
    for old in (group[name] for name in addition.names if group.id.links.exists(name.encode())):
        if h5py.h5o.get_info(old.id).rc > 1 or old.id.get_type().committed():
            raise OtherFormatError


def _groups_on_the_way(file: Any, overlay: Overlay, addition: Addition) -> dict[int, list[Link]]:
    """Returns the old groups from the root down to the addition's, as `hdf5_format.shadow` takes them."""
    groups = {}
    for group in itertools.accumulate(_hard_path(file, addition.group), operator.getitem, initial=file["/"]):
        if (info := h5py.h5o.get_info(group.id)).rc > 1:  # its other link would bypass the shadow
            raise OtherFormatError
        if info.addr >= overlay.original_size:
            break
        groups[info.addr] = _links(group.id.links) if hdf5_format.indexes_links(overlay, info.addr) else []
    return groups


def _hard_path(file: Any, parts: Sequence[str]) -> list[str]:
    """A path to the same group without soft links."""
    path: list[str] = []
    for part in parts:
        link = file["/".join(["", *path, "."])].get(part, getlink=True)
        if isinstance(link, h5py.SoftLink):
            target = [each for each in link.path.split("/") if each not in ("", ".")]
            path = _hard_path(file, target if link.path.startswith("/") else path + target)
        else:
            path.append(part)
    return path


def _links(links: Any) -> list[Link]:
    found, h5l = [], h5py.h5l

    def note(name: bytes, info: Any) -> None:
        if info.type == h5l.TYPE_HARD:
            target = info.u
        elif info.type == h5l.TYPE_SOFT:
            target = links.get_val(name)
        elif info.type == h5l.TYPE_EXTERNAL:
            target = b"\0%b\0%b\0" % links.get_val(name)
        else:
            raise OtherFormatError
        found.append(Link(name, info.type, target, info.corder if info.corder_valid else None, info.cset))

    links.iterate(note, info=True)
    return found


def _add(file: Any, addition: Addition, allocate: Sequence[bool]) -> list[tuple[int, int]]:
    """Creates the datasets, and returns the address of each one's header and the offset of its values.

    All is made before anything is linked. Linking frees space, which the old file uses until the commit.
    """
    parent, missing = _deepest_group(file, addition.group)
    # netCDF writes to a file only if all of it tracks the order of creation.
    tracks = bool(parent.id.get_create_plist().get_link_creation_order())
    datasets = [_new_dataset(file, addition, allocate=now, track_order=tracks) for now in allocate]
    groups = [parent, *(file.create_group(None, track_order=tracks) for _ in missing)]
    for dataset in datasets:
        _set_attributes(dataset, addition.attrs)
    if addition.attrs_on_group:
        _set_attributes(groups[-1], addition.attrs)
    links = [(groups[-1], name, dataset) for name, dataset in zip(addition.names, datasets, strict=True)]
    for group, name, item in links + list(zip(groups, missing, groups[1:], strict=False))[::-1]:
        if group.id.links.exists(name.encode()):
            del group[name]
        # h5py would mark a name as UTF-8, for which HDF5 converts the group to its later format.
        h5py.h5o.link(item.id, group.id, name.encode())
    return [(address_of(dataset), dataset.id.get_offset()) for dataset in datasets]


def _new_dataset(file: Any, addition: Addition, *, allocate: bool, track_order: bool) -> Any:
    """A contiguous dataset without a name. Unless it is allocated, its values get their place later."""
    options = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    options.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY if allocate else h5py.h5d.ALLOC_TIME_LATE)
    return file.create_dataset(
        None, addition.shape, addition.dtype, dcpl=options, fill_time="never", track_order=track_order
    )


def _set_attributes(item: Any, attrs: Mapping[str, Any]) -> None:
    for key, value in attrs.items():
        try:
            item.attrs[key] = value
        except (TypeError, ValueError, OSError, RuntimeError) as error:
            raise DistFFTError(
                f"the attribute {key!r} must be a number, a string or an array of up to 64 kB: {error}"
            ) from error
