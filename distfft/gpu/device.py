"""One GPU as this process uses it: its stream, kernels and events.

All of distfft's work goes through the device's default stream. Most callers use that too, and then need no events.
"""

import sys
import threading
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, NamedTuple

from distfft.codegen.cpp import reads_files
from distfft.errors import DistFFTError
from distfft.gpu.releases import releaser
from distfft.gpu.vendor import DEFAULT_STREAM, CopyKind, GraphRuntime, Grid, Runtime, compiled
from distfft.recent import recalled

# For each device, beside those that open plans use.
KEPT_KERNELS = 128
_NO_STREAMS = frozenset[int]()


class Note(NamedTuple):
    """A call that issues work to a device. Only a launch has a grid."""

    function: Callable[..., object]
    arguments: tuple[Any, ...]
    grid: Grid | None


class Tape:
    """Work that is held back, to be issued together. Any other use of a device closes it."""

    __slots__ = ("is_open", "notes")

    def __init__(self) -> None:
        self.is_open = True
        self.notes: list[Note] = []

    def close(self) -> None:
        """Issues what it holds, one call after another, and holds nothing back from now on."""
        if self.is_open:
            self.is_open = False
            for function, arguments, _ in self.notes:
                function(*arguments)


TAPE: ContextVar[Tape | None] = ContextVar("tape", default=None)


def noted(function: Callable[..., object], *arguments: Any, grid: Grid | None = None) -> None:
    """Calls a function whose work on a device depends on these arguments alone, or leaves that to the tape."""
    if (tape := TAPE.get()) and tape.is_open:
        tape.notes.append(tuple.__new__(Note, (function, arguments, grid)))
    else:
        function(*arguments)


class Device:
    """A GPU. Runtime calls belong inside `with device:`, which then restores the caller's own current device."""

    def __init__(self, runtime: Runtime, number: int) -> None:
        self.runtime, self.number = runtime, number
        self.hardware = runtime.hardware(number)
        self._graphs = runtime if isinstance(runtime, GraphRuntime) else None
        with self:
            self._link = runtime.new_event(timed=False)
        self._lock = threading.RLock()
        self._torch_stream: Callable[[int], int] | None = None
        self._cupy_stream: Callable[[int], Any] | None = None
        self._kernels: dict[tuple[str, int, bool], Kernel] = {}

    def __enter__(self) -> Runtime:
        if tape := TAPE.get():
            tape.close()
        self.runtime.enter(self.number)
        return self.runtime

    def __exit__(self, *exception: object) -> None:
        self.runtime.leave()

    def kernel(self, source: str, shared_bytes: int = 0, *, relocatable: bool = False) -> "Kernel":
        """Compiles and loads a kernel, unless it was used recently."""
        build = partial(Kernel, self, source, shared_bytes, relocatable)
        if reads_files(source):
            return build()
        with self._lock:
            return recalled(self._kernels, (source, shared_bytes, relocatable), build, KEPT_KERNELS)

    def launcher(self, kernel: "Kernel", blocks: int, threads: int, shared_bytes: int = 0) -> Callable[[bytes], None]:
        """Returns what launches the kernel within the device, given the bytes of its one argument."""
        grid = Grid(kernel.handle, blocks, threads, shared_bytes)
        start = self.runtime.launcher(*grid, DEFAULT_STREAM)

        return lambda argument, _=kernel: noted(start, argument, grid=grid)  # type: ignore[misc]

    def copy(self, target: int, source: int, size: int, kind: CopyKind) -> None:
        if size:
            with self as runtime:
                runtime.copy(target, source, size, kind, DEFAULT_STREAM)

    def finish(self) -> None:
        """Waits for distfft's work."""
        with self as runtime:
            runtime.finish_stream(DEFAULT_STREAM)

    def finish_all_streams(self) -> None:
        with self as runtime:
            runtime.finish_device()

    def callers_streams(self) -> frozenset[int]:
        """Returns the current streams of CuPy and PyTorch, unless they are the default one."""
        if not self._torch_stream and "torch" in sys.modules:
            self._torch_stream = _torch_stream()
        if not self._cupy_stream and (cupy := sys.modules.get("cupy")):
            self._cupy_stream = cupy.cuda.get_current_stream
        of_cupy = self._cupy_stream(self.number).ptr if self._cupy_stream else 0
        of_torch = self._torch_stream(self.number) if self._torch_stream else 0
        return frozenset({of_cupy, of_torch} - {0}) if of_cupy or of_torch else _NO_STREAMS

    def follow(self, streams: Iterable[int]) -> None:
        """Makes distfft's later work wait for what is on those streams now."""
        with self as runtime, self._lock:
            for stream in streams:
                if self._graphs and self._graphs.is_capturing(stream):
                    raise DistFFTError("a call cannot be captured into a graph; make it between the graphs")
                runtime.record(self._link, stream)
                runtime.wait(DEFAULT_STREAM, self._link)

    def lead(self, streams: Iterable[int]) -> None:
        """Makes later work on those streams wait for distfft's."""
        with self as runtime, self._lock:
            runtime.record(self._link, DEFAULT_STREAM)
            for stream in streams:
                runtime.wait(stream, self._link)

    def when_dropped(self, holder: object, release: Callable[..., None], *arguments: Any) -> None:
        """Calls `release` within the device, once `holder` is gone and the work issued by then is done."""
        releaser().add(holder, partial(self._release, release, *arguments))

    def _release(self, release: Callable[..., None], *arguments: Any) -> None:
        with self as runtime:
            if self._graphs:
                self._graphs.ignore_captures()
            runtime.finish_stream(DEFAULT_STREAM)
            release(*arguments)


@cache
def device_numbered(runtime: Runtime, number: int) -> Device:
    return Device(runtime, number)


def _torch_stream() -> Callable[[int], int] | None:
    """Returns what finds PyTorch's current stream, once that uses GPUs."""
    if not (torch := sys.modules.get("torch")) or not torch.cuda.is_initialized():
        return None
    # The public way takes as long as launching a kernel, so the one that PyTorch's own compiler uses is preferred.
    return getattr(torch._C, "_cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream)


class Kernel:
    """The function named `kernel` in a module, which is unloaded when this is dropped."""

    def __init__(self, device: Device, source: str, shared_bytes: int, relocatable: bool) -> None:
        with device as runtime:
            code = compiled(runtime.compiler, source, device.hardware.architecture, relocatable)
            module = runtime.load_module(code)
            device.when_dropped(self, runtime.unload_module, module)
            self.handle = runtime.kernel_in(module, shared_bytes)


class Event:
    """A point in a device's stream."""

    def __init__(self, device: Device, *, timed: bool = False) -> None:
        self._device = device
        with device as runtime:
            self._handle = runtime.new_event(timed)
        device.when_dropped(self, runtime.destroy_event, self._handle)

    def record(self, stream: int = DEFAULT_STREAM) -> None:
        """Belongs within `with device`."""
        self._device.runtime.record(self._handle, stream)

    def hold(self, stream: int) -> None:
        """Makes that stream's later work wait for this. Belongs within `with device`."""
        self._device.runtime.wait(stream, self._handle)

    def is_reached(self) -> bool:
        with self._device as runtime:
            return runtime.is_reached(self._handle)

    def finish(self) -> None:
        with self._device as runtime:
            runtime.finish_event(self._handle)

    def seconds_since(self, start: "Event") -> float:
        self.finish()
        with self._device as runtime:
            return runtime.seconds_between(start._handle, self._handle)
