"""Point-to-point messages of strided bytes, which MPI reads and writes where they lie."""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distfft.transport.mpi import mpi, wait

# Counts stay below this, since some MPI libraries still hold them in 32 bits.
LARGEST_COUNT = 2**30


class Region(NamedTuple):
    """Memory to exchange with `peer`. Elements travel in C order of `shape`."""

    peer: int
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    @classmethod
    def of(cls, peer: int, array: NDArray[Any]) -> "Region":
        return cls(peer, array.ctypes.data, array.shape, array.strides, array.itemsize)

    def as_array(self) -> NDArray[Any]:
        interface = {"version": 3, "data": (self.address, False), "shape": self.shape, "strides": self.strides}
        return np.asarray(SimpleNamespace(__array_interface__=interface | {"typestr": f"V{self.itemsize}"}))


def start(comm: Any, sends: Iterable[Region], receives: Iterable[Region]) -> list[Any]:
    """Returns the requests, which the memory must outlive. Messages between two ranks match in the order given."""
    # Each rank begins with its neighbour, so that they do not all send to rank 0 first.
    staggered = sorted(sends, key=lambda region: (region.peer - comm.rank) % comm.size)
    return [post(comm.Irecv, region) for region in receives] + [post(comm.Isend, region) for region in staggered]


def exchange(comm: Any, sends: Iterable[Region], receives: Iterable[Region]) -> None:
    """Sends and receives host memory, and waits for both."""
    sends, receives = list(sends), list(receives)
    # Threads may share a communicator of one rank, and their messages would cross.
    own = ([region for region in regions if region.peer == comm.rank] for regions in (sends, receives))
    for source, target in zip(*own, strict=True):
        target.as_array()[...] = source.as_array()
    if comm.size > 1:
        others = ([region for region in regions if region.peer != comm.rank] for regions in (sends, receives))
        wait(start(comm, *others))


def post(function: Any, region: Region) -> Any:
    """Starts `Isend` or `Irecv` on the region: as plain bytes if it is one run of them, or else by a datatype."""
    run, repeats = region.itemsize, list(zip(region.shape, region.strides, strict=True))
    while repeats and (repeats[-1][0] == 1 or repeats[-1][1] == run):
        run *= repeats.pop()[0]
    memory = mpi().buffer.fromaddress(region.address, run)
    if not repeats and run <= LARGEST_COUNT:
        return function([memory, run, mpi().BYTE], region.peer, 0)
    made = [_repeated(mpi().BYTE, run, 1)]
    for count, stride in reversed(repeats):
        made.append(_repeated(made[-1], count, stride))
    try:
        return function([memory, 1, made[-1].Commit()], region.peer, 0)
    finally:
        for datatype in made:  # MPI keeps a type until the messages that use it are done
            datatype.Free()


def _repeated(element: Any, count: int, stride: int) -> Any:
    """Returns the datatype of `count` elements that lie `stride` bytes apart, however large the count is."""
    if count <= LARGEST_COUNT:
        return element.Create_contiguous(count) if element is mpi().BYTE else element.Create_hvector(count, 1, stride)
    chunks, rest = divmod(count, LARGEST_COUNT)
    chunk = _repeated(element, LARGEST_COUNT, stride)
    parts = [chunk.Create_hvector(chunks, 1, LARGEST_COUNT * stride), _repeated(element, rest, stride)]
    whole = mpi().Datatype.Create_struct([1, 1], [0, (count - rest) * stride], parts)
    for datatype in chunk, *parts:
        datatype.Free()
    return whole
