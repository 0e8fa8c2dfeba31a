"""The CUDA driver, through cuda-bindings. It works in each device's primary context, as CuPy and PyTorch do."""

import ctypes
from functools import cache
from typing import Any

from distfft.errors import DistFFTError
from distfft.gpu import dlpack
from distfft.gpu.cuda.libraries import package
from distfft.gpu.cuda.nvrtc import Nvrtc
from distfft.gpu.vendor import Compiler, Direction, Hardware, OutOfMemoryError

# Flags of cuda.h.
_STREAM_NON_BLOCKING, _EVENT_DISABLE_TIMING, _HOST_ALLOC_PORTABLE, _IPC_LAZY_PEER_ACCESS = 1, 2, 1, 1
_IPC_HANDLE_BYTES = 64
_COPIES = {"to device": "cuMemcpyHtoDAsync", "to host": "cuMemcpyDtoHAsync", "within": "cuMemcpyDtoDAsync"}


@cache
def cuda_runtime() -> "CudaRuntime":
    return CudaRuntime()


class CudaRuntime:
    dlpack_type = dlpack.CUDA

    def __init__(self) -> None:
        self._driver = package("bindings.driver")
        self._contexts: dict[int, Any] = {}
        try:
            self._call("cuInit", 0)
        except (RuntimeError, OSError) as error:
            raise DistFFTError("NVIDIA's driver, libcuda, could not be loaded") from error
        self.compiler: Compiler = Nvrtc()

    def _call(self, name: str, *arguments: Any) -> Any:
        result = getattr(self._driver, name)(*arguments)
        if status := result[0]:
            raise (OutOfMemoryError if status.name == "CUDA_ERROR_OUT_OF_MEMORY" else DistFFTError)(
                f"{name} failed: {status.name}"
            )
        return result[-1]

    def _context(self, device: int) -> Any:
        if device not in self._contexts:
            self._contexts[device] = self._call("cuDevicePrimaryCtxRetain", self._call("cuDeviceGet", device))
        return self._contexts[device]

    def device_count(self) -> int:
        return self._call("cuDeviceGetCount")

    def hardware(self, device: int) -> Hardware:
        handle = self._call("cuDeviceGet", device)

        def attribute(name: str) -> int:
            return self._call(
                "cuDeviceGetAttribute", getattr(self._driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), handle
            )

        return Hardware(
            self._call("cuDeviceGetName", 256, handle).partition(b"\0")[0].decode(),
            f"sm_{attribute('COMPUTE_CAPABILITY_MAJOR')}{attribute('COMPUTE_CAPABILITY_MINOR')}",
            attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            ":".join(str(attribute(f"PCI_{part}_ID")) for part in ("DOMAIN", "BUS", "DEVICE")),
        )

    def enter(self, device: int) -> None:
        self._call("cuCtxPushCurrent", self._context(device))

    def leave(self) -> None:
        self._call("cuCtxPopCurrent")

    def device_of(self, address: int) -> int:
        attribute = self._driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        return int(self._call("cuPointerGetAttribute", attribute, address))

    def allocate(self, size: int, pinned: bool) -> int:
        return int(
            self._call("cuMemHostAlloc", size, _HOST_ALLOC_PORTABLE) if pinned else self._call("cuMemAlloc", size)
        )

    def free(self, address: int, pinned: bool) -> None:
        self._call("cuMemFreeHost" if pinned else "cuMemFree", address)

    def copy(self, target: int, source: int, size: int, direction: Direction, stream: int) -> None:
        self._call(_COPIES[direction], target, source, size, stream)

    def copy_between(self, target: int, to_device: int, source: int, from_device: int, size: int, stream: int) -> None:
        self._call(
            "cuMemcpyPeerAsync", target, self._context(to_device), source, self._context(from_device), size, stream
        )

    def enable_peer(self, other: int) -> bool:
        (status,) = self._driver.cuCtxEnablePeerAccess(self._context(other), 0)
        return status.name in ("CUDA_SUCCESS", "CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED")

    def export_memory(self, address: int) -> bytes:
        handle = self._call("cuIpcGetMemHandle", address)
        return ctypes.string_at(handle.getPtr(), _IPC_HANDLE_BYTES)

    def open_memory(self, handle: bytes) -> int:
        given = self._driver.CUipcMemHandle()
        ctypes.memmove(given.getPtr(), handle, _IPC_HANDLE_BYTES)
        return int(self._call("cuIpcOpenMemHandle", given, _IPC_LAZY_PEER_ACCESS))

    def close_memory(self, address: int) -> None:
        self._call("cuIpcCloseMemHandle", address)

    def new_stream(self) -> int:
        return int(self._call("cuStreamCreate", _STREAM_NON_BLOCKING))

    def new_event(self, timed: bool) -> Any:
        return self._call("cuEventCreate", 0 if timed else _EVENT_DISABLE_TIMING)

    def destroy_event(self, event: Any) -> None:
        self._call("cuEventDestroy", event)

    def record(self, event: Any, stream: int) -> None:
        self._call("cuEventRecord", event, stream)

    def wait(self, stream: int, event: Any) -> None:
        self._call("cuStreamWaitEvent", stream, event, 0)

    def seconds_between(self, start: Any, stop: Any) -> float:
        return self._call("cuEventElapsedTime", start, stop) / 1000

    def finish_event(self, event: Any) -> None:
        self._call("cuEventSynchronize", event)

    def finish_stream(self, stream: int) -> None:
        self._call("cuStreamSynchronize", stream)

    def finish_device(self) -> None:
        self._call("cuCtxSynchronize")

    def load_kernel(self, code: bytes, shared_bytes: int) -> Any:
        kernel = self._call("cuModuleGetFunction", self._call("cuModuleLoadData", code), b"kernel")
        attribute = self._driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self._call("cuFuncSetAttribute", kernel, attribute, shared_bytes)
        return kernel

    def launch(self, kernel: Any, blocks: int, threads: int, shared_bytes: int, stream: int, argument: bytes) -> None:
        pointer = ctypes.c_char_p(argument)
        self._call(
            "cuLaunchKernel", kernel, blocks, 1, 1, threads, 1, 1, shared_bytes, stream, ctypes.addressof(pointer), 0
        )
