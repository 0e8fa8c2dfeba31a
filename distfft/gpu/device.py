"""One GPU as this process uses it. All of distfft's work on it goes through one stream, in order."""

import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

from distfft.gpu.compiling import compiled
from distfft.gpu.vendor import Direction, Runtime


class Device:
    """Runtime calls belong inside `with device:`, which then restores the caller's own current device."""

    def __init__(self, runtime: Runtime, number: int) -> None:
        self.runtime, self.number = runtime, number
        self.hardware = runtime.hardware(number)
        with self:
            self.stream = runtime.new_stream()
            self._link = runtime.new_event(timed=False)
        self._link_lock = threading.Lock()
        self._kernels: dict[tuple[str, int], Any] = {}

    def __enter__(self) -> Runtime:
        self.runtime.enter(self.number)
        return self.runtime

    def __exit__(self, *exception: object) -> None:
        self.runtime.leave()

    def kernel(self, source: str, shared_bytes: int, *, relocatable: bool = False) -> Any:
        if (source, shared_bytes) not in self._kernels:
            with self as runtime:
                code = compiled(runtime.compiler, source, self.hardware.architecture, relocatable)
                self._kernels[source, shared_bytes] = runtime.load_kernel(code, shared_bytes)
        return self._kernels[source, shared_bytes]

    def copy(self, target: int, source: int, size: int, direction: Direction) -> None:
        if size:
            with self as runtime:
                runtime.copy(target, source, size, direction, self.stream)

    def finish(self) -> None:
        with self as runtime:
            runtime.finish_stream(self.stream)

    def finish_all_streams(self) -> None:
        with self as runtime:
            runtime.finish_device()

    def callers_streams(self) -> set[int]:
        """The default stream, and the current ones of the array libraries that are in use."""
        streams, cupy, torch = {0}, sys.modules.get("cupy"), sys.modules.get("torch")
        if cupy:
            streams.add(cupy.cuda.get_current_stream(self.number).ptr)
        if torch and torch.cuda.is_initialized():
            streams.add(torch.cuda.current_stream(self.number).cuda_stream)
        return streams

    def follow(self, streams: Iterable[int]) -> None:
        """Our later work waits for what is on those streams now."""
        with self as runtime, self._link_lock:
            for stream in streams:
                runtime.record(self._link, stream)
                runtime.wait(self.stream, self._link)

    def lead(self, streams: Iterable[int]) -> None:
        """Later work on those streams waits for ours."""
        with self as runtime, self._link_lock:
            runtime.record(self._link, self.stream)
            for stream in streams:
                runtime.wait(stream, self._link)

    def when_dropped(self, holder: object, release: Callable[..., None], *arguments: Any) -> Callable[[], object]:
        """Calls `release` once `holder` is gone and our work is done, or when the returned function is called."""
        finalizer = weakref.finalize(holder, self._release, release, *arguments)
        # At exit the driver takes everything back, and the caller's own exit handlers may still need their arrays.
        finalizer.atexit = False
        return finalizer

    def _release(self, release: Callable[..., None], *arguments: Any) -> None:
        with self as runtime:
            runtime.finish_stream(self.stream)
            release(*arguments)


@cache
def device_numbered(runtime: Runtime, number: int) -> Device:
    return Device(runtime, number)


class Event:
    """A point in a device's stream."""

    def __init__(self, device: Device, *, timed: bool = False) -> None:
        self._device = device
        with device as runtime:
            self._handle = runtime.new_event(timed)
        device.when_dropped(self, runtime.destroy_event, self._handle)

    def record(self) -> None:
        """Within `with device`."""
        self._device.runtime.record(self._handle, self._device.stream)

    def finish(self) -> None:
        with self._device as runtime:
            runtime.finish_event(self._handle)

    def seconds_since(self, start: "Event") -> float:
        self.finish()
        with self._device as runtime:
            return runtime.seconds_between(start._handle, self._handle)
