"""How a call's array is spread over the ranks, and the plans that are made for it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import distfft
from distfft.fft.arguments import Shape


@dataclass
class Slabs:
    """An array that is spread along axis 0, or lies whole in this process."""

    shape: Shape  # of the whole array
    dtype: str
    backend: str
    device: int | None
    comm: Any
    rows: slice  # this rank's
    plans: list[distfft.Plan] = field(default_factory=list)

    @property
    def is_alone(self) -> bool:
        return self.comm is distfft.NO_MPI

    def own_rows(self, length: int) -> slice:
        """This rank's rows once the array is cropped to that many, or is padded on the last rank."""
        is_last = self.comm.rank == self.comm.size - 1
        return slice(min(self.rows.start, length), length if is_last else min(self.rows.stop, length))

    def balanced_rows(self, length: int) -> slice:
        """This rank's share of that many rows, as `np.array_split` deals them."""
        each, rest = divmod(length, self.comm.size)
        return slice(*(rank * each + min(rank, rest) for rank in (self.comm.rank, self.comm.rank + 1)))

    def brick(self, *slices: slice) -> distfft.Brick:
        return distfft.Brick(slices, self.device)

    def plan(self, shape: Shape, dtype: Any, space: slice, spectrum: slice, **options: Any) -> distfft.Plan:
        """Plans a transform between two sides of which this rank has those rows."""
        return self.keep(distfft.plan, shape, dtype, space=self.brick(space), spectrum=self.brick(spectrum), **options)

    def keep(self, make: Callable[..., distfft.Plan], *arguments: Any, **options: Any) -> distfft.Plan:
        """Makes any plan where the array lives. As in SciPy, a process on its own takes one thread by default."""
        options = {"comm": self.comm, "backend": self.backend} | options
        if self.is_alone and not options.get("threads"):
            options["threads"] = 1
        self.plans.append(make(*arguments, **options))
        return self.plans[-1]


def together(comm: Any) -> AbstractContextManager[None]:
    """`distfft.together`, but without a communicator errors stay as they are."""
    return nullcontext() if comm is None else distfft.together(comm)


def thicknesses_of(comm: Any, shape: Shape, call: str, dtype: str, backend: str) -> Shape:
    """Returns the number of rows in each rank's slab, and raises unless the ranks agree on all else. Collective."""
    text = f"{call}, on a {dtype} slab of shape {('any', *shape[1:])} on {backend}"
    texts, rows = zip(*comm.allgather((text, shape[:1])), strict=True)
    for rank, other in enumerate(texts):
        if other != texts[0]:
            raise distfft.DistFFTError(f"ranks disagree: rank 0 called {texts[0]}, but rank {rank} called {other}")
    if not all(rows):
        raise ValueError("with comm, each rank passes a slab of at least one axis")
    return tuple(thickness for (thickness,) in rows)
