"""A communicator of one process, for plans that must not start MPI."""

from typing import Any


class NoMPI:
    """The type of `distfft.NO_MPI`. It has those calls of an mpi4py communicator that one process needs."""

    rank, size = 0, 1

    def __repr__(self) -> str:
        return "distfft.NO_MPI"

    def __reduce__(self) -> str:
        return "NO_MPI"

    def allgather(self, sendobj: Any) -> list[Any]:
        return [sendobj]

    def gather(self, sendobj: Any, root: int = 0) -> list[Any]:
        return [sendobj]

    def allreduce(self, sendobj: Any, op: Any = None) -> Any:
        return sendobj

    def bcast(self, obj: Any, root: int = 0) -> Any:
        return obj

    def Barrier(self) -> None:
        pass


NO_MPI = NoMPI()
