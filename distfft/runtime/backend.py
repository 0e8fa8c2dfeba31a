"""Back ends: memory, local transforms and kernels. They know nothing of ranks."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from distfft.callbacks.expression import Expression
from distfft.geometry.box import Shape
from distfft.geometry.dtypes import DType
from distfft.geometry.strides import Order
from distfft.planner.route import Route
from distfft.planner.steps import Pass


@dataclass(frozen=True)
class Binding:
    """The caller's array at one port of a pass, and what is done to each element on its way."""

    array: Any  # None for a pointwise step
    expression: Expression | None


class Backend(Protocol):
    """What planning and the public interface need. How passes are prepared is between it and its executor."""

    name: str
    engine_name: str
    # Whether arrays keep C order without padding, rather than follow the lines of a pass.
    dense: bool
    transports: tuple[str, ...]
    threads: int  # of the host, that share a pass

    def another(self) -> "Backend":
        """The same choices, with memory and plans of its own."""

    def legs(self, route: Route) -> Route:
        """The route, regrouped into the passes that suit the hardware."""

    def scratch_bytes(self, step: Pass) -> int:
        """The memory that a pass needs beside the arenas. Allocates nothing."""

    def usual_seconds(self, step: Pass) -> float:
        """What the pass takes on the hardware that distfft was measured on."""

    def fusion(self, passes: Sequence[Pass], stages: int) -> str:
        """How callbacks are applied in these forward passes, in words."""

    def device_count(self) -> int | None:
        """None where device numbers are only labels."""

    def empty(self, shape: Shape, dtype: DType, order: Order, device: int) -> Any: ...

    def adopt(self, given: Any) -> Any:
        """A DeviceArray if `given` is on one of this back end's GPUs; otherwise `given` itself."""

    def signature(self, given: Any) -> Hashable:
        """Equal for arrays that one prepared call can serve; None if there is no quick way to tell."""

    def release(self) -> None:
        """Frees scratch memory and vendor plans."""
