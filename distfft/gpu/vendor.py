"""What a vendor supplies: a runtime with its compiler, and a library of transforms. Calls act on the entered device."""

import os
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

from distfft.codegen import cache
from distfft.codegen.cpp import reads_files
from distfft.errors import DistFFTError
from distfft.geometry.box import Shape

CopyKind = Literal["to device", "to host", "within"]
DEFAULT_STREAM = 0
# DLPack's kinds of device.
DLPACK_CUDA, DLPACK_ROCM, DLPACK_CUDA_MANAGED = 2, 10, 13
# The environment variables from which NVRTC, hiprtc and AMD's code object manager take further options.
_COMPILER_VARIABLE = re.compile("NVRTC|HIPRTC_|AMD_COMGR_")


class OutOfMemoryError(DistFFTError):
    pass


class Hardware(NamedTuple):
    name: str
    architecture: str
    shared_bytes: int  # the most that one block may have
    location: str  # tells the node's GPUs apart, however each rank numbers them


class Compiler(Protocol):
    version: str
    options: tuple[str, ...]

    def compile(self, source: str, architecture: str, relocatable: bool = False) -> bytes:
        """Returns a code object; if `relocatable`, other modules may call its functions."""

    def bitcode(self, source: str, architecture: str) -> bytes: ...


class Runtime(Hashable, Protocol):
    """A vendor's driver. Addresses and streams are integers."""

    dlpack_type: int
    compiler: Compiler

    def device_count(self) -> int: ...
    def hardware(self, device: int) -> Hardware: ...
    def enter(self, device: int) -> None: ...
    def leave(self) -> None: ...
    def device_of(self, address: int) -> int: ...

    def allocate(self, size: int, pinned: bool) -> int: ...
    def free(self, address: int, pinned: bool) -> None: ...
    def copy(self, target: int, source: int, size: int, kind: CopyKind, stream: int) -> None: ...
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
    def is_reached(self, event: Any) -> bool: ...
    def finish_event(self, event: Any) -> None: ...
    def finish_stream(self, stream: int) -> None: ...
    def finish_device(self) -> None: ...

    def load_module(self, code: bytes) -> Any: ...
    def unload_module(self, module: Any) -> None: ...
    def kernel_in(self, module: Any, shared_bytes: int) -> Any:
        """Returns the function named `kernel`."""

    def launcher(self, kernel: Any, blocks: int, threads: int, shared: int, stream: int) -> Callable[[bytes], None]:
        """Returns a function that launches the kernel, given the bytes of its one argument."""


class Grid(NamedTuple):
    """A launch without its argument."""

    kernel: Any
    blocks: int
    threads: int
    shared_bytes: int


class Graph(Protocol):
    """Launches that run one after another, and are issued as one."""

    def launch(self) -> None: ...
    def try_launching(self) -> bool:
        """Launches it if the calling thread is in its device already. Returns whether it did."""

    def update(self, node: int, argument: bytes) -> None:
        """Changes a launch's argument, for the launches of the graph that are still to be issued."""

    def destroy(self) -> None: ...


@runtime_checkable
class GraphRuntime(Protocol):
    def new_graph(self, launches: Sequence[tuple[Grid, bytes]]) -> Graph: ...
    def is_capturing(self, stream: int) -> bool: ...
    def ignore_captures(self) -> None:
        """Lets the calling thread wait and free memory without spoiling another thread's capture of a graph."""


@runtime_checkable
class SharedEventRuntime(Protocol):
    """A runtime whose streams can wait for another process's."""

    def new_shared_event(self) -> tuple[Any, bytes]:
        """Returns an event, and the handle by which other processes open it."""

    def open_event(self, handle: bytes) -> Any: ...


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
    """One maker's libraries. The functions load them, or raise an error that says what is missing."""

    library: str
    runtime: Callable[[], Runtime]
    compiler: Callable[[], Compiler]  # needs no GPU
    planner: Callable[[], Callable[[Transform], TransformPlan]]
    # Whether the library leaves its input alone, complex-to-real transforms aside.
    keeps_input: bool
    # Whether it takes a batch that lies between the elements at any lengths.
    interleaves_any: bool
    # Whether generated transforms and IPC are defaults, which takes having run them on this vendor's hardware.
    measured: bool
    usual_shared_bytes: int
    # Where MPI libraries say whether they take this vendor's device pointers.
    mpi_queries: tuple[str, ...]
    mpich_gpu_type: int


def compiled(compiler: Compiler, source: str, architecture: str, relocatable: bool = False) -> bytes:
    """Compiles through the disk cache. Neither compiler can list the files that it read, so such code is not kept."""
    inputs = source, architecture, relocatable
    variables = sorted(f"{name}={value}" for name, value in os.environ.items() if _COMPILER_VARIABLE.search(name))
    if reads_files("\n".join([source, *variables])):
        return compiler.compile(*inputs)
    return cache.compiled((compiler.version, compiler.options, variables, *inputs), partial(compiler.compile, *inputs))
