"""NVIDIA's driver: memory, streams, events, kernels and graphs."""

import ctypes
import itertools
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_size_t, c_void_p
from functools import cache, partial
from typing import Any

from distfft.errors import DistFFTError
from distfft.gpu.cuda.libraries import package
from distfft.gpu.cuda.nvrtc import Nvrtc
from distfft.gpu.kernels.launch import RESERVED_SHARED_BYTES, ROOMY_SHARED_BYTES
from distfft.gpu.vendor import DLPACK_CUDA, Compiler, CopyKind, Grid, Hardware, OutOfMemoryError

# Flags of cuda.h.
_STREAM_NON_BLOCKING, _EVENT_DISABLE_TIMING, _HOST_ALLOC_PORTABLE, _IPC_LAZY_PEER_ACCESS = 1, 2, 1, 1
_EVENT_INTERPROCESS, _IPC_HANDLE_BYTES, _CAPTURE_MODE_RELAXED = 4, 64, 2
_HIGHEST_PRIORITY = -100  # the driver clamps it
# The default stream of all threads. An environment variable can make cuda-bindings take 0 for the calling thread's own.
_LEGACY_STREAM = 1
# The CUgraphEdgeData of a programmatic dependency, and the first driver that has those.
_EARLY_EDGE, _EARLY_EDGES_FROM = bytes([1, 0, 1, 0, 0, 0, 0, 0]), 12030
_COPIES = {"to device": "cuMemcpyHtoDAsync", "to host": "cuMemcpyDtoHAsync", "within": "cuMemcpyDtoDAsync"}


def _failure(name: str, status: Any) -> DistFFTError:
    return (OutOfMemoryError if status.name == "CUDA_ERROR_OUT_OF_MEMORY" else DistFFTError)(
        f"{name} failed: {status.name}"
    )


@cache
def cuda_runtime() -> "CudaRuntime":
    return CudaRuntime()


class CudaRuntime:
    """The driver. It works in each device's primary context, as CuPy and PyTorch do."""

    dlpack_type = DLPACK_CUDA

    def __init__(self) -> None:
        self._driver = package("bindings.driver")
        self._contexts: dict[int, Any] = {}
        try:
            self._call("cuInit", 0)
        except (RuntimeError, OSError) as error:
            raise DistFFTError("NVIDIA's driver, libcuda, could not be loaded") from error
        self.compiler: Compiler = Nvrtc()
        # Every call of a plan makes some of these, so they bypass cuda-bindings' conversions.
        self._library = library = ctypes.CDLL("libcuda.so.1")
        self._push, self._launch = library.cuCtxPushCurrent_v2, library.cuLaunchKernel
        self._pop = partial(library.cuCtxPopCurrent_v2, byref(c_void_p()))
        self._handles: dict[int, c_void_p] = {}  # of the contexts

    def _call(self, name: str, *arguments: Any) -> Any:
        result = getattr(self._driver, name)(*arguments)
        if result[0]:
            raise _failure(name, result[0])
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
        if device not in self._handles:
            self._handles[device] = c_void_p(int(self._context(device)))
        if status := self._push(self._handles[device]):
            raise _failure("cuCtxPushCurrent", self._driver.CUresult(status))

    def leave(self) -> None:
        if status := self._pop():
            raise _failure("cuCtxPopCurrent", self._driver.CUresult(status))

    def device_of(self, address: int) -> int:
        attribute = self._driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        return int(self._call("cuPointerGetAttribute", attribute, address))

    def allocate(self, size: int, pinned: bool) -> int:
        return int(
            self._call("cuMemHostAlloc", size, _HOST_ALLOC_PORTABLE) if pinned else self._call("cuMemAlloc", size)
        )

    def free(self, address: int, pinned: bool) -> None:
        self._call("cuMemFreeHost" if pinned else "cuMemFree", address)

    def copy(self, target: int, source: int, size: int, kind: CopyKind, stream: int) -> None:
        self._call(_COPIES[kind], target, source, size, stream or _LEGACY_STREAM)

    def copy_between(self, target: int, to_device: int, source: int, from_device: int, size: int, stream: int) -> None:
        self._call(
            "cuMemcpyPeerAsync",
            target,
            self._context(to_device),
            source,
            self._context(from_device),
            size,
            stream or _LEGACY_STREAM,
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
        """It has the highest priority, so that NCCL's kernels need not wait for the end of a pass."""
        return int(self._call("cuStreamCreateWithPriority", _STREAM_NON_BLOCKING, _HIGHEST_PRIORITY))

    def new_event(self, timed: bool) -> Any:
        return self._call("cuEventCreate", 0 if timed else _EVENT_DISABLE_TIMING)

    def new_shared_event(self) -> tuple[Any, bytes]:
        event = self._call("cuEventCreate", _EVENT_INTERPROCESS | _EVENT_DISABLE_TIMING)
        handle = self._call("cuIpcGetEventHandle", event)
        return event, ctypes.string_at(handle.getPtr(), _IPC_HANDLE_BYTES)

    def open_event(self, handle: bytes) -> Any:
        given = self._driver.CUipcEventHandle()
        ctypes.memmove(given.getPtr(), handle, _IPC_HANDLE_BYTES)
        return self._call("cuIpcOpenEventHandle", given)

    def destroy_event(self, event: Any) -> None:
        self._call("cuEventDestroy", event)

    def record(self, event: Any, stream: int) -> None:
        self._call("cuEventRecord", event, stream or _LEGACY_STREAM)

    def wait(self, stream: int, event: Any) -> None:
        self._call("cuStreamWaitEvent", stream or _LEGACY_STREAM, event, 0)

    def seconds_between(self, start: Any, stop: Any) -> float:
        return self._call("cuEventElapsedTime", start, stop) / 1000

    def is_reached(self, event: Any) -> bool:
        (status,) = self._driver.cuEventQuery(event)
        if status and status.name != "CUDA_ERROR_NOT_READY":
            raise _failure("cuEventQuery", status)
        return not status

    def finish_event(self, event: Any) -> None:
        self._call("cuEventSynchronize", event)

    def finish_stream(self, stream: int) -> None:
        self._call("cuStreamSynchronize", stream or _LEGACY_STREAM)

    def finish_device(self) -> None:
        self._call("cuCtxSynchronize")

    def load_module(self, code: bytes) -> Any:
        return self._call("cuModuleLoadData", code)

    def unload_module(self, module: Any) -> None:
        self._call("cuModuleUnload", module)

    def kernel_in(self, module: Any, shared_bytes: int) -> Any:
        kernel = self._call("cuModuleGetFunction", module, b"kernel")
        names = self._driver.CUfunction_attribute
        self._call("cuFuncSetAttribute", kernel, names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)
        threads = self._call("cuFuncGetAttribute", names.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, kernel)
        blocks = self._call("cuOccupancyMaxActiveBlocksPerMultiprocessor", kernel, threads, shared_bytes)
        if 3 <= ROOMY_SHARED_BYTES // (shared_bytes + RESERVED_SHARED_BYTES) < blocks:
            share = names.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
            self._call("cuFuncSetAttribute", kernel, share, 85)  # percent, which the driver rounds up to the roomy size
        return kernel

    def launcher(self, kernel: Any, blocks: int, threads: int, shared: int, stream: int) -> Callable[[bytes], None]:
        pointer = ctypes.c_char_p()
        grid = *map(ctypes.c_uint, (blocks, 1, 1, threads, 1, 1, shared)), c_void_p(stream or _LEGACY_STREAM)
        start = partial(self._launch, c_void_p(int(kernel)), *grid, byref(pointer), None)

        def launch(argument: bytes) -> None:
            pointer.value = argument
            if status := start():
                raise _failure("cuLaunchKernel", self._driver.CUresult(status))

        return launch

    def is_capturing(self, stream: int) -> bool:
        return bool(self._call("cuStreamIsCapturing", stream))

    def ignore_captures(self) -> None:
        self._library.cuThreadExchangeStreamCaptureMode(byref(ctypes.c_int(_CAPTURE_MODE_RELAXED)))

    def new_graph(self, launches: Sequence[tuple[Grid, bytes]]) -> "CudaGraph":
        major = self._driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
        can_wait = self._call("cuDeviceGetAttribute", major, self._call("cuCtxGetDevice")) >= 9
        return CudaGraph(self, launches, can_wait and self._call("cuDriverGetVersion") >= _EARLY_EDGES_FROM)


class CudaGraph:
    """It is built node by node, since no thread of the caller's may wait for the device while a stream is captured."""

    def __init__(self, runtime: CudaRuntime, launches: Sequence[tuple[Grid, bytes]], early: bool) -> None:
        """With `early`, each kernel is launched before the last has ended, and waits in `follow_earlier_kernel`."""
        self._call, self._driver, library = runtime._call, runtime._driver, runtime._library
        self._graph = self._call("cuGraphCreate", 0)
        nodes, self._arguments, self._settings = list[Any](), list[c_char_p](), list[Any]()
        try:
            for grid, argument in launches:
                settings, pointer = self._driver.CUDA_KERNEL_NODE_PARAMS(), c_char_p(argument)
                settings.func, settings.kernelParams = grid.kernel, ctypes.addressof(pointer)
                settings.gridDimX, settings.blockDimX, settings.sharedMemBytes = grid[1:]
                settings.gridDimY = settings.gridDimZ = settings.blockDimY = settings.blockDimZ = 1
                earlier = [] if early else nodes[-1:]
                nodes.append(self._call("cuGraphAddKernelNode", self._graph, earlier, len(earlier), settings))
                self._arguments.append(pointer)
                self._settings.append(settings)
            for pair in itertools.pairwise(nodes) if early else ():
                graph, *ends = (c_void_p(int(each)) for each in (self._graph, *pair))
                if status := library.cuGraphAddDependencies_v2(graph, *map(byref, ends), _EARLY_EDGE, c_size_t(1)):
                    raise _failure("cuGraphAddDependencies", self._driver.CUresult(status))
            self._executable = self._call("cuGraphInstantiate", self._graph, 0)
        except DistFFTError:
            self._call("cuGraphDestroy", self._graph)
            raise
        handle = c_void_p(int(self._executable))
        self._launch = partial(library.cuGraphLaunch, handle, c_void_p(_LEGACY_STREAM))
        self._context, self._current = int(self._call("cuCtxGetCurrent")), c_void_p()
        self._find_current = partial(library.cuCtxGetCurrent, byref(self._current))
        self._updates = [
            partial(library.cuGraphExecKernelNodeSetParams_v2, handle, c_void_p(int(node)), c_void_p(each.getPtr()))
            for node, each in zip(nodes, self._settings, strict=True)
        ]

    def launch(self) -> None:
        if status := self._launch():
            raise _failure("cuGraphLaunch", self._driver.CUresult(status))

    def try_launching(self) -> bool:
        if self._find_current() or self._current.value != self._context:
            return False
        if status := self._launch():
            raise _failure("cuGraphLaunch", self._driver.CUresult(status))
        return True

    def update(self, node: int, argument: bytes) -> None:
        self._arguments[node].value = argument
        if status := self._updates[node]():
            raise _failure("cuGraphExecKernelNodeSetParams", self._driver.CUresult(status))

    def destroy(self) -> None:
        self._call("cuGraphExecDestroy", self._executable)
        self._call("cuGraphDestroy", self._graph)
