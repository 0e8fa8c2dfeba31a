"""Reads and writes `.npy` and HDF5 files, each rank its own bricks."""

from os import PathLike
from typing import Any

import distfft
from distfft import Side
from distfft.files.drafts import Draft
from distfft.files.formats import ArrayFile


def shape_of(file: str | PathLike[str], comm: Any = None) -> tuple[int, ...]:
    """Collective."""
    with distfft.together(comm):
        return ArrayFile.named(file).shape()


def read(side: Side, file: str | PathLike[str], comm: Any = None) -> Any:
    """Collective. This rank's part, as `side.empty()` would give it."""
    with distfft.together(comm):
        source, local = ArrayFile.named(file), side.empty()
        for brick, array in zip(side.bricks, local if isinstance(local, list) else [local], strict=True):
            array[...] = source.part(brick.slices, tuple(side.shape), side.dtype)
    return local


def write(side: Side, local: Any, file: str | PathLike[str], comm: Any = None) -> None:
    """Collective. The file appears whole, or stays as it was."""
    comm = distfft.world() if comm is None else comm
    with distfft.together(comm):
        target = ArrayFile.named(file)
    with Draft(target, comm) as draft:
        draft.fill(side, local)
        draft.publish()
