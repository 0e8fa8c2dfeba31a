"""What a vendor supplies: a runtime with its compiler, and a library of transforms. Calls act on the entered device."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from distfft.errors import DistFFTError
from distfft.geometry.box import Shape

Direction = Literal["to device", "to host", "within"]


class OutOfMemoryError(DistFFTError):
    pass


class Hardware(NamedTuple):
    name: str
    architecture: str
    shared_bytes: int  # the most that one block may have
    location: str  # tells the node's GPUs apart, however each rank numbers them


class Compiler(Protocol):
    version: str

    def compile(self, source: str, architecture: str, relocatable: bool = False) -> bytes:
        """A code object; if `relocatable`, other modules may call its functions. A failure carries the log."""

    def bitcode(self, source: str, architecture: str) -> bytes: ...


class Runtime(Hashable, Protocol):
    """Addresses and streams are integers. Stream 0 is the default stream."""

    dlpack_type: int
    compiler: Compiler

    def device_count(self) -> int: ...
    def hardware(self, device: int) -> Hardware: ...
    def enter(self, device: int) -> None: ...
    def leave(self) -> None: ...
    def device_of(self, address: int) -> int: ...

    def allocate(self, size: int, pinned: bool) -> int: ...
    def free(self, address: int, pinned: bool) -> None: ...
    def copy(self, target: int, source: int, size: int, direction: Direction, stream: int) -> None: ...
    def copy_between(
        self, target: int, to_device: int, source: int, from_device: int, size: int, stream: int
    ) -> None: ...

    def enable_peer(self, other: int) -> bool: ...
    def export_memory(self, address: int) -> bytes: ...
    def open_memory(self, handle: bytes) -> int: ...
    def close_memory(self, address: int) -> None: ...

    def new_stream(self) -> int: ...
    def new_event(self, timed: bool) -> Any: ...
    def destroy_event(self, event: Any) -> None: ...
    def record(self, event: Any, stream: int) -> None: ...
    def wait(self, stream: int, event: Any) -> None: ...
    def seconds_between(self, start: Any, stop: Any) -> float: ...
    def finish_event(self, event: Any) -> None: ...
    def finish_stream(self, stream: int) -> None: ...
    def finish_device(self) -> None: ...

    def load_kernel(self, code: bytes, shared_bytes: int) -> Any:
        """The function named `kernel`. It stays loaded."""

    def launch(
        self, kernel: Any, blocks: int, threads: int, shared_bytes: int, stream: int, argument: bytes
    ) -> None: ...


class Transform(NamedTuple):
    """A batch of transforms of up to three axes. Strides are in elements, the batch's first; a real axis is last."""

    lengths: Shape
    batch: int
    source_strides: Shape
    target_strides: Shape
    real: bool
    inverse: bool
    double: bool
    in_place: bool


class TransformPlan(Protocol):
    work_bytes: int

    def run(self, source: int, target: int, work: int) -> None: ...
    def destroy(self) -> None: ...


@dataclass(frozen=True)
class Vendor:
    """The functions load their libraries, or say what is missing."""

    backend: str
    library: str
    runtime: Callable[[], Runtime]
    compiler: Callable[[], Compiler]  # needs no GPU
    planner: Callable[[], Callable[[Transform, int], TransformPlan]]
    # Whether the library leaves its input alone, complex-to-real transforms aside.
    keeps_input: bool
    # Whether generated transforms and IPC are defaults, which takes having run them on this vendor's hardware.
    measured: bool
    usual_shared_bytes: int
    # Where MPI libraries say whether they take this vendor's device pointers.
    mpi_queries: tuple[str, ...]
