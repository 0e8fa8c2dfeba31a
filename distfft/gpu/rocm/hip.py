"""HIP, through hip-python. Its calls return a status and then their results."""

import ctypes
import os
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

from distfft.errors import DistFFTError
from distfft.gpu.rocm.hiprtc import Hiprtc, bindings
from distfft.gpu.vendor import DLPACK_ROCM, Compiler, CopyKind, Hardware, OutOfMemoryError

# Macros of hip_runtime_api.h.
_STREAM_NON_BLOCKING, _EVENT_DISABLE_TIMING, _HOST_MALLOC_PORTABLE, _IPC_LAZY_PEER_ACCESS = 1, 2, 1, 1
_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 3
_IPC_HANDLE_BYTES = 64


@cache
def hip_runtime() -> "HipRuntime":
    return HipRuntime()


class HipRuntime:
    dlpack_type = DLPACK_ROCM

    def __init__(self) -> None:
        self._hip = hip = bindings()[0]
        self._local = threading.local()
        kinds = hip.hipMemcpyKind
        self._kinds = {
            "to device": kinds.hipMemcpyHostToDevice,
            "to host": kinds.hipMemcpyDeviceToHost,
            "within": kinds.hipMemcpyDeviceToDevice,
        }
        try:
            self.device_count()
        except RuntimeError as error:
            raise DistFFTError(f"ROCm's libraries are not on the library path: {error}") from error
        self.compiler: Compiler = Hiprtc(self._call("hipRuntimeGetVersion"))

    def _call(self, name: str, *arguments: Any) -> Any:
        status, *results = getattr(self._hip, name)(*arguments)
        if int(status):
            self._hip.hipGetLastError()  # or rocFFT and the caller would take the error for their own
            raise (OutOfMemoryError if status.name == "hipErrorOutOfMemory" else DistFFTError)(
                f"{name} failed: {status.name}"
            )
        return results[0] if results else None

    def device_count(self) -> int:
        return self._call("hipGetDeviceCount")

    def hardware(self, device: int) -> Hardware:
        try:
            found = self._call("hipGetDeviceProperties", device)
        except TypeError:  # older hip-python fills in an argument
            self._call("hipGetDeviceProperties", found := self._hip.hipDeviceProp_t(), device)
        name, architecture = (os.fsdecode(text).partition("\0")[0] for text in (found.name, found.gcnArchName))
        location = f"{found.pciDomainID}:{found.pciBusID}:{found.pciDeviceID}"
        return Hardware(name, architecture, found.sharedMemPerBlock, location)

    def enter(self, device: int) -> None:
        earlier = self._call("hipGetDevice")
        self._call("hipSetDevice", device)
        vars(self._local).setdefault("earlier", []).append(earlier)

    def leave(self) -> None:
        self._call("hipSetDevice", self._local.earlier.pop())

    def device_of(self, address: int) -> int:
        found = ctypes.c_int()
        attribute = self._hip.hipPointer_attribute.HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        self._call("hipPointerGetAttribute", ctypes.addressof(found), attribute, address)
        return found.value

    def allocate(self, size: int, pinned: bool) -> int:
        return int(
            self._call("hipHostMalloc", size, _HOST_MALLOC_PORTABLE) if pinned else self._call("hipMalloc", size)
        )

    def free(self, address: int, pinned: bool) -> None:
        self._call("hipHostFree" if pinned else "hipFree", address)

    def copy(self, target: int, source: int, size: int, kind: CopyKind, stream: int) -> None:
        self._call("hipMemcpyAsync", target, source, size, self._kinds[kind], stream)

    def copy_between(self, target: int, to_device: int, source: int, from_device: int, size: int, stream: int) -> None:
        self._call("hipMemcpyPeerAsync", target, to_device, source, from_device, size, stream)

    def enable_peer(self, other: int) -> bool:
        if not self._call("hipDeviceCanAccessPeer", self._call("hipGetDevice"), other):
            return False
        (status,) = self._hip.hipDeviceEnablePeerAccess(other, 0)
        self._hip.hipGetLastError()
        return status.name in ("hipSuccess", "hipErrorPeerAccessAlreadyEnabled")

    def export_memory(self, address: int) -> bytes:
        handle = self._call("hipIpcGetMemHandle", address)
        return ctypes.string_at(int(handle), _IPC_HANDLE_BYTES)

    def open_memory(self, handle: bytes) -> int:
        given = self._hip.hipIpcMemHandle_st()
        ctypes.memmove(int(given), handle, _IPC_HANDLE_BYTES)
        return int(self._call("hipIpcOpenMemHandle", given, _IPC_LAZY_PEER_ACCESS))

    def close_memory(self, address: int) -> None:
        self._call("hipIpcCloseMemHandle", address)

    def new_stream(self) -> int:
        return int(self._call("hipStreamCreateWithFlags", _STREAM_NON_BLOCKING))

    def new_event(self, timed: bool) -> Any:
        return self._call("hipEventCreateWithFlags", 0 if timed else _EVENT_DISABLE_TIMING)

    def destroy_event(self, event: Any) -> None:
        self._call("hipEventDestroy", event)

    def record(self, event: Any, stream: int) -> None:
        self._call("hipEventRecord", event, stream)

    def wait(self, stream: int, event: Any) -> None:
        self._call("hipStreamWaitEvent", stream, event, 0)

    def seconds_between(self, start: Any, stop: Any) -> float:
        return self._call("hipEventElapsedTime", start, stop) / 1000

    def is_reached(self, event: Any) -> bool:
        (status,) = self._hip.hipEventQuery(event)
        if int(status):
            self._hip.hipGetLastError()
            if status.name != "hipErrorNotReady":
                raise DistFFTError(f"hipEventQuery failed: {status.name}")
        return not int(status)

    def finish_event(self, event: Any) -> None:
        self._call("hipEventSynchronize", event)

    def finish_stream(self, stream: int) -> None:
        self._call("hipStreamSynchronize", stream)

    def finish_device(self) -> None:
        self._call("hipDeviceSynchronize")

    def load_module(self, code: bytes) -> Any:
        # The code goes along, since HIP may read it as late as the first launch.
        return self._call("hipModuleLoadData", code), code

    def unload_module(self, module: Any) -> None:
        self._call("hipModuleUnload", module[0])

    def kernel_in(self, module: Any, shared_bytes: int) -> Any:
        return self._call("hipModuleGetFunction", module[0], b"kernel")

    def launcher(self, kernel: Any, blocks: int, threads: int, shared: int, stream: int) -> Callable[[bytes], None]:
        size, grid = ctypes.c_size_t(), (blocks, 1, 1, threads, 1, 1, shared, stream)
        extra = (ctypes.c_char_p * 5)(
            *map(ctypes.c_char_p, (_BUFFER_POINTER, 0, _BUFFER_SIZE, ctypes.addressof(size), _END))
        )

        def launch(argument: bytes) -> None:
            extra[1], size.value = argument, len(argument)
            self._call("hipModuleLaunchKernel", kernel, *grid, None, ctypes.addressof(extra))

        return launch
