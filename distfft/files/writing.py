"""One collective write: the ranks agree, rank 0 makes room in the file, and each fills in its bricks."""

import fcntl
import io
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

import distfft
from distfft import DistFFTError, Planar, Side
from distfft.array_libraries import on_host
from distfft.files.conversion import convert, converts
from distfft.files.names import DEFAULT_DATASET, ArrayName
from distfft.files.netcdf import SCALING
from distfft.files.raw import PORTION, RawArray, reserve, run_length
from distfft.files.storage import Allocation, Draft, only_writer, write_at
from distfft.files.stripes import Stripes, box_hash, cover_once
from distfft.geometry.portions import Slices, extents, portions, within

# Bricks whose runs in the file have fewer bytes, on average, are exchanged for stripes.
SHORTEST_WRITE = 2**18


def check_side(side: Any) -> None:
    """Raises unless it is a plan's side with a single field."""
    if not hasattr(side, "fields"):
        raise DistFFTError(f"side must be a plan's space or spectrum, not {type(side).__name__}")
    if side.fields[0] is not side:
        raise DistFFTError(
            f"this side has {len(side.fields)} fields, and a stored array holds one; "
            "pass one of its `fields` at a time, as in files.write(fft.space.fields[0], x[0], name)"
        )


class PendingWrite:
    """Arrays that are on the disk, but no part of their file until `publish`. Collective throughout."""

    def __init__(self, side: Side, local: Any, file: Any, comm: Any, attrs: Any = None, dtype: Any = None) -> None:
        self._comm, self._cleanup = comm, ExitStack()
        self._side, self._grouped = side, isinstance(local, Mapping)
        with distfft.together(self._comm, name="files.write"):
            check_side(side)
            self._shape = tuple(side.shape)
            self._name = file if isinstance(file, ArrayName) else ArrayName.parse(file)
            self._dtype, self._attrs = _stored_type(dtype, side), _attributes(attrs, self._name)
            self._nbytes = math.prod(self._shape) * self._dtype.itemsize
            self._group, parts = _datasets(local, self._name)
            self._arrays = {key: self._checked(key, parts[key], any_type=dtype is not None) for key in sorted(parts)}
            self._destination = self._name.path.resolve()
        self._bricks = self._agreed_bricks()

    def __enter__(self) -> Self:
        with ExitStack() as self._cleanup:
            allocation = None
            with self._step():
                if self._comm.rank == 0:
                    allocation = self._allocate()
            self._fill(self._comm.bcast(allocation))
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        with self._step() if exception[0] is None else suppress(OSError):
            self._cleanup.close()

    def publish(self) -> None:
        with self._step():
            if self._comm.rank == 0:
                self._target.publish()

    @contextmanager
    def _step(self) -> Iterator[None]:
        """Spans a rank's own work. A failure becomes an error on all ranks that names the file."""
        with distfft.together(self._comm):
            try:
                yield
            except (OSError, FloatingPointError) as error:
                raise DistFFTError(f"cannot write {self._name}: {getattr(error, 'strerror', 0) or error}") from error

    def _checked(self, key: str, local: Any, *, any_type: bool) -> list[Any]:
        """Checks one dataset's local data, and returns an array for each brick."""
        side, title = self._side, f"the array {key!r}" if self._grouped else "the array"
        arrays = local if isinstance(side.slices, list) else [local]
        if not isinstance(arrays, list | tuple) or len(arrays) != len(side.bricks):
            raise DistFFTError(f"{title} must be a list with an array for each of {len(side.bricks)} bricks")
        arrays = [_PlanePair(each) if isinstance(each, Planar) else _unmasked(each) for each in arrays]
        for brick, array in zip(side.bricks, arrays, strict=True):
            if array.shape != (shape := extents(brick.slices)):
                raise DistFFTError(f"this rank's brick needs shape {shape}, but {title} has {array.shape}")
            if not converts(array.dtype, self._dtype):
                raise DistFFTError(f"{title} holds {array.dtype}, which cannot be converted to {self._dtype}")
            if array.dtype != side.dtype and not any_type:
                raise DistFFTError(f"{title} holds {array.dtype}, but the side {side.dtype}; pass dtype= to choose")
        return arrays

    def _agreed_bricks(self) -> Sequence[list[Slices]]:
        """Each rank's bricks. Raises unless all ranks write the same."""
        side, bricks = self._side, [brick.slices for brick in self._side.bricks]
        own = {
            "the file to write": f"{self._destination}:/{'/'.join(self._group)}",
            "the datasets to write": list(self._arrays),
            "the side to write": f"a {side.name} of {side.dtype} {self._shape}",
            "the dtype to write": str(self._dtype),
        }
        everyone, all_bricks, hashes = zip(*self._comm.allgather((own, bricks, box_hash(*bricks))), strict=True)
        for subject, first in everyone[0].items():
            for rank, other in enumerate(everyone):
                if other[subject] != first:
                    raise DistFFTError(
                        f"ranks disagree on {subject}: rank 0 has {first}, but rank {rank} has {other[subject]}"
                    )
        if not cover_once(hashes, self._shape):
            raise DistFFTError(
                f"cannot write {self._name}: the bricks of the calling ranks ({self._comm.size}) do not cover the "
                f"array exactly once; all ranks of the side ({side.comm.size}) must pass that same side"
            )
        return all_bricks

    def _allocate(self) -> Allocation:
        """Rank 0's part: locks the file, and makes room for the arrays in it or in a draft."""
        destination, shape = self._destination, self._shape
        if not destination.parent.is_dir():
            raise DistFFTError(f"cannot write {self._name}: there is no such folder")
        if destination.exists() and not destination.is_file():
            raise DistFFTError(f"{self._name.path} is not a regular file")
        self._cleanup.enter_context(only_writer(destination))
        self._target: Any
        if self._name.is_hdf5:
            from distfft.files.hdf5_update import Addition, Update

            self._target = update = self._cleanup.enter_context(closing(Update(destination)))
            return update.prepare(
                Addition(self._group, list(self._arrays), shape, self._dtype, self._attrs, self._grouped)
            )
        self._target = draft = self._cleanup.enter_context(closing(Draft(destination)))
        np.lib.format.write_array_header_1_0(
            header := io.BytesIO(),
            {"descr": np.lib.format.dtype_to_descr(self._dtype), "fortran_order": False, "shape": shape},
        )
        write_at(draft.stream.fileno(), header.getvalue(), 0)
        draft.stream.truncate(header.tell() + self._nbytes)
        return Allocation(draft.path, [header.tell()])

    def _fill(self, allocation: Allocation) -> None:
        path, offsets, marker = allocation
        shape, bricks = self._shape, self._bricks[self._comm.rank]
        with ExitStack() as cleanup:
            with self._step():
                descriptor = cleanup.enter_context(path.open("r+b", buffering=0)).fileno()
                # Without a lock on some range, Linux's NFS client widens a write to its page, over other hosts' bytes.
                with suppress(OSError):  # a parallel file system may have no locks, and needs none
                    fcntl.lockf(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB, 1)
                if not marker.is_in(descriptor):
                    raise DistFFTError(f"{path} is not the file that rank 0 sees; write to a shared file system")
                if self._comm.rank == 0:
                    for offset in offsets:
                        reserve(descriptor, offset, self._nbytes)
            stripes = Stripes(self._comm, shape, self._dtype, self._bricks) if self._has_short_runs() else None
            for offset, arrays in zip(offsets, self._arrays.values(), strict=True):
                stored = RawArray(descriptor, offset, shape, self._dtype)
                if stripes:
                    stripes.write(arrays, stored.write, self._step)
                    continue
                with self._step():
                    for brick, array in zip(bricks, arrays, strict=True):
                        for part in portions(brick, PORTION):
                            stored.write(part, convert(np.asarray(array[within(part, brick)]), self._dtype))
            with self._step():
                os.fsync(descriptor)
                cleanup.close()

    def _has_short_runs(self) -> bool:
        bricks = [brick for own in self._bricks for brick in own if all(extents(brick))]
        runs = sum(math.prod(extents(brick)) // run_length(self._shape, brick) for brick in bricks)
        return runs > len(bricks) and self._nbytes < SHORTEST_WRITE * runs


class _PlanePair:
    """Planar data that is interleaved a part at a time."""

    def __init__(self, planar: Planar) -> None:
        self._real, self._imag = real, imag = _unmasked(planar.real), _unmasked(planar.imag)
        if (real.shape, real.dtype) != (imag.shape, imag.dtype) or real.dtype.char not in "efd":
            raise DistFFTError("the two planes of planar data must be real arrays of one shape and dtype")
        self.shape = real.shape
        self.dtype = distfft.complex32 if real.dtype.char == "e" else np.dtype(real.dtype.char.upper())

    def __getitem__(self, part: Slices) -> NDArray[Any]:
        pairs = np.stack([np.asarray(self._real[part]), np.asarray(self._imag[part])], axis=-1)
        return np.ascontiguousarray(pairs, pairs.dtype.char).view(self.dtype)[..., 0]


def _unmasked(array: Any) -> Any:
    """Returns a plain host or device array. Raises if it has masked elements."""
    if type(array) is np.ndarray or isinstance(array, distfft.DeviceArray):
        return array
    if np.ma.is_masked(array := np.ma.asanyarray(on_host(array))):
        raise DistFFTError("the array has masked elements, whose hidden values would be written; use its .filled(...)")
    return np.asarray(array)


def _stored_type(given: Any, side: Side) -> np.dtype[Any]:
    with suppress(TypeError, ValueError):
        dtype = side.dtype if given is None else distfft.complex32 if str(given) == "complex32" else np.dtype(given)
        if dtype.kind in "fc" or dtype == distfft.complex32:
            return dtype
    raise DistFFTError(f"dtype must be a real or complex floating-point type, such as 'f4' or 'c8', not {given!r}")


def _attributes(given: Any, name: ArrayName) -> dict[str, Any]:
    if given is not None and not (isinstance(given, Mapping) and all(_is_name(key) for key in given)):
        raise DistFFTError("attrs must be a dict whose keys are names")
    if given and not name.is_hdf5:
        raise DistFFTError(f"{name} cannot hold attributes; name an HDF5 file")
    if scaling := [key for key in SCALING if key in (given or {})]:
        raise DistFFTError(
            f"the attribute {scaling[0]} would make netCDF's readers, and files.read, change the values; "
            "give it another name, or leave it out"
        )
    for value in (given or {}).values():
        if hasattr(value, "mask"):
            _unmasked(value)
    return dict(given or {})


def _datasets(local: Any, name: ArrayName) -> tuple[list[str], Mapping[str, Any]]:
    """Returns the path of the group to write into, and the local data by dataset name."""
    if not isinstance(local, Mapping):
        if not (parts := name.parts(DEFAULT_DATASET)):
            raise DistFFTError(f"{name} names no dataset; write {name.path}:/u, or pass a dict of arrays")
        return parts[:-1], {parts[-1]: local}
    if not name.is_hdf5:
        raise DistFFTError(f"{name} holds one array; name an HDF5 file for a dict of them")
    if not local or not all(_is_name(key) and "/" not in key and key != "." for key in local):
        raise DistFFTError(f"a dict of arrays needs one or more names without a slash, not {list(local)}")
    return name.parts(), local


def _is_name(key: object) -> bool:
    return isinstance(key, str) and bool(key) and "\0" not in key
