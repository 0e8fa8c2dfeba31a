"""Reads and writes `.npy` and HDF5 files, each rank its own bricks."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from os import PathLike
from typing import Any

import distfft
from distfft import DistFFTError, Side
from distfft.files.names import ArrayName
from distfft.files.reading import attributes_of, open_array, reporting
from distfft.files.stripes import Stripes, box_hash, cover_once
from distfft.files.writing import PendingWrite, check_side

__all__ = ["attrs", "read", "shape_of", "write", "xdmf"]

# Ranks that would read an array more often than this, with the gaps in their bricks, read stripes and exchange them.
MOST_REREADS = 4


def shape_of(file: str | PathLike[str], comm: Any = None) -> tuple[int, ...]:
    """Returns the shape of a stored array. Collective.

    Args:
        file: A name such as "u.npy", "u.h5" or "run.h5:/7/u".
        comm: The ranks that call; all by default.
    """
    with distfft.together(comm, name="files.shape_of"), open_array(ArrayName.parse(file)) as stored:
        return stored.shape


def attrs(file: str | PathLike[str], comm: Any = None) -> dict[str, Any]:
    """Returns the attributes of an HDF5 dataset or group, on every rank. Collective.

    Args:
        file: A name such as "run.h5:/7/u". A bare "u.h5" gives the file's own, and those of its only dataset.
        comm: The ranks that call; all by default.
    """
    with distfft.together(comm, name="files.attrs"):
        return attributes_of(ArrayName.parse(file))


def read(side: Side, file: str | PathLike[str], comm: Any = None, *, index: int | None = None) -> Any:
    """Returns this rank's part of a stored array, laid out like `side.empty()`. Collective.

    Args:
        side: `fft.space`, `fft.spectrum`, or one of their `fields`. Values are rounded to its dtype.
        file: A name such as "u.npy", "u.h5" or "run.h5:/7/u".
        comm: The ranks that call; those of the side by default.
        index: Reads this entry of a leading axis that the side lacks, such as a time.
    """
    comm = _callers(side, comm)

    @contextmanager
    def step() -> Iterator[None]:
        with distfft.together(comm), reporting(name):
            yield

    with ExitStack() as cleanup:
        with distfft.together(comm, name="files.read"):
            check_side(side)
            name, shape = ArrayName.parse(file), tuple(side.shape)
            with reporting(name):
                stored = cleanup.enter_context(open_array(name, index))
                stored.check_fits(shape, side.dtype)
            local, bricks = side.empty(), [brick.slices for brick in side.bricks]
            request = name.path.resolve(), name.dataset, stored.entry, side.dtype
            own = request, bricks, box_hash(*bricks), sum(map(stored.elements_read, bricks))
        arrays = local if isinstance(local, list) else [local]
        requests, all_bricks, hashes, elements = zip(*comm.allgather(own), strict=True)
        rereads_often = sum(elements) > MOST_REREADS * math.prod(shape)
        if rereads_often and len(set(requests)) == 1 and cover_once(hashes, shape):
            Stripes(comm, shape, side.dtype, all_bricks).read(arrays, stored.read_into, step)
        else:
            with step():
                for brick, array in zip(bricks, arrays, strict=True):
                    stored.read_into(array, brick)
        with step():  # so that on return no rank's lock keeps HDF5 from writing the file
            cleanup.close()
    return local


def write(
    side: Side,
    local: Any,
    file: str | PathLike[str],
    comm: Any = None,
    *,
    attrs: Mapping[str, Any] | None = None,
    dtype: Any = None,
) -> None:
    """Writes a `.npy` file, or adds or replaces HDF5 datasets and keeps all else in the file. Collective.

    The file gets all of the call or none of it, even if the job is killed or the disk fills up.

    Args:
        side: `fft.space`, `fft.spectrum`, or one of their `fields`.
        local: This rank's part, or a dict of such parts by name, which go into the group that `file` names.
        file: A name such as "u.npy", "u.h5" or "run.h5:/7/u".
        comm: The ranks that call; those of the side by default.
        attrs: Rank 0's numbers, strings and small arrays, stored on each dataset and on a dict's group.
        dtype: The type in the file, such as "f4"; the side's by default.

    Example:
        files.write(fft.space, {"u": u, "v": v}, f"run.h5:/{step}", attrs={"t": t}, dtype="f4")
    """
    with PendingWrite(side, local, file, _callers(side, comm), attrs, dtype) as pending:
        pending.publish()


def xdmf(file: str | PathLike[str], comm: Any = None, *, spacing: float | Sequence[float] = 1.0) -> None:
    """Writes an `.xdmf` file beside an HDF5 file, which shows its numbered groups as a time series. Collective.

    Args:
        file: "run.h5", or "run.h5:/steps" if the numbered groups lie in that group.
        comm: The ranks that call; all by default.
        spacing: The distance between grid points, for all axes or for each.
    """
    comm = distfft.world() if comm is None else comm
    with distfft.together(comm, name="files.xdmf"):
        name = ArrayName.parse(file)
        if not name.is_hdf5:
            raise DistFFTError(f"XDMF describes HDF5 files, not {name.path}")
        if comm.rank == 0:
            from distfft.files.paraview import write_xdmf

            write_xdmf(name, spacing)


def _callers(side: Side, comm: Any) -> Any:
    """The ranks that call. If `side` is no side, all ranks meet to refuse it."""
    if comm is not None:
        return comm
    return side.comm if hasattr(side, "comm") else distfft.world()
