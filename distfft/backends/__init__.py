"""Back ends: memory, local transforms and kernels. They know nothing of ranks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from numpy.typing import NDArray

from distfft.callbacks.expression import Expression
from distfft.planning.steps import Arena, Pass


@dataclass(frozen=True)
class Binding:
    """The caller's array at one port of a pass, and what is done to each element on its way."""

    array: NDArray[Any]
    expression: Expression | None


class Backend(Protocol):
    name: str
    engine_name: str
    # A pass takes several axes only while their lines fit in this.
    cache_bytes: int

    def scratch_bytes(self, step: Pass) -> int:
        """The memory that a pass needs beside the arenas. Allocates nothing."""

    def prepare(
        self, step: Pass, source: Binding | None, target: Binding | None, arenas: Mapping[Arena, int]
    ) -> Callable[[], None]:
        """Does all that can fail, given each arena's address, and returns the function that runs the pass.

        The function holds only the addresses of the bound arrays and tables.
        """

    def release(self) -> None:
        """Frees scratch memory and vendor plans."""
