"""An array written by all ranks beside its destination, which it replaces only once it is whole."""

import fcntl
import math
import os
import shutil
import uuid
from contextlib import suppress
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

import distfft
from distfft import DistFFTError, Planar, Side
from distfft.files.formats import ArrayFile


class Draft:
    """Collective throughout. Leaving it removes what was not published."""

    def __init__(self, file: ArrayFile, comm: Any) -> None:
        self._file, self._comm = file, comm
        with distfft.together(comm):
            self._destination = file.path.resolve()
        name, destinations = (
            comm.bcast(f".distfft-{uuid.uuid4().hex}"),
            comm.allgather((self._destination, file.dataset)),
        )
        if len(set(destinations)) > 1:
            raise DistFFTError(
                f"ranks disagree on the file to write: {sorted({str(path) for path, _ in destinations})[:2]}"
            )
        self._path = self._destination.with_name(name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._comm.rank == 0:
            with suppress(OSError):
                self._path.unlink()

    def fill(self, side: Side, local: Any) -> None:
        offset = None
        with distfft.together(self._comm):
            arrays = local if isinstance(side.slices, list) else [local]
            if not isinstance(arrays, list | tuple) or len(arrays) != len(side.bricks):
                raise DistFFTError(f"expected a list with an array for each of {len(side.bricks)} bricks")
            if self._comm.rank == 0:
                self._file.check_replaceable()
                if not self._path.parent.is_dir():
                    raise DistFFTError(f"cannot write {self._file.path}: there is no such folder")
                self._path.touch(exist_ok=False)
                offset = self._file.lay_out(self._path, tuple(side.shape), side.dtype)
        offset = self._comm.bcast(offset)
        with distfft.together(self._comm):
            try:
                with self._path.open("r+b") as stream:
                    _keep_writes_exact(stream)
                    for brick, array in zip(side.bricks, arrays, strict=True):
                        values = _on_host(array, tuple(part.stop - part.start for part in brick.slices), side.dtype)
                        _write_runs(stream, offset, tuple(side.shape), [part.start for part in brick.slices], values)
                    stream.flush()
                    os.fsync(stream.fileno())
            except OSError as error:
                raise DistFFTError(f"cannot write {self._file.path}: {error.strerror}") from error

    def publish(self) -> None:
        with distfft.together(self._comm):
            if self._comm.rank == 0:
                if self._destination.exists():
                    shutil.copymode(self._destination, self._path)
                self._path.replace(self._destination)


def _keep_writes_exact(stream: Any) -> None:
    """Without a lock on some range, Linux's NFS client widens a write to its page, over another host's bytes."""
    with suppress(OSError):  # a parallel file system may have no locks, and needs none
        fcntl.lockf(stream, fcntl.LOCK_SH | fcntl.LOCK_NB, 1)


def _on_host(array: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    if isinstance(array, Planar):
        array = np.stack([np.asarray(array.real), np.asarray(array.imag)], axis=-1)
        array = np.ascontiguousarray(array).view(dtype)[..., 0] if 2 * array.itemsize == dtype.itemsize else array
    values = np.asarray(array)
    if (values.shape, values.dtype) != (shape, dtype):
        raise DistFFTError(
            f"a brick needs shape {shape} and {dtype}, but its array has {values.shape} and {values.dtype}"
        )
    return values


def _write_runs(stream: Any, offset: int, shape: tuple[int, ...], lower: list[int], values: NDArray[Any]) -> None:
    """A run is what lies together in the file, but at most a plane, to keep its copy small."""
    cut = [axis for axis, (extent, length) in enumerate(zip(values.shape, shape, strict=True)) if extent < length]
    outer = max([*cut, int(len(shape) > 2)])
    strides = [math.prod(shape[axis + 1 :]) * values.itemsize for axis in range(len(shape))]
    offset += sum(low * stride for low, stride in zip(lower, strides, strict=True))
    for index in np.ndindex(values.shape[:outer]) if values.size else ():
        stream.seek(offset + sum(step * stride for step, stride in zip(index, strides, strict=False)))
        stream.write(np.ascontiguousarray(values[index]).view(np.uint8).data)
