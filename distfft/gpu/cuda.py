"""NVIDIA's side of the back end: the driver and NVRTC through cuda-bindings, and cuFFT and NCCL through ctypes."""

import ctypes
import importlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_longlong, c_size_t, c_void_p
from functools import cache, partial
from typing import Any

from distfft.errors import CallbackError, DistFFTError
from distfft.gpu.kernels.launch import RESERVED_SHARED_BYTES, ROOMY_SHARED_BYTES
from distfft.gpu.vendor import DLPACK_CUDA, Compiler, CopyKind, Grid, Hardware, OutOfMemoryError, Transform, Vendor


def package(name: str) -> Any:
    try:
        return importlib.import_module(f"cuda.{name}")
    except ImportError as error:
        raise DistFFTError(
            f"cuda.{name} could not be imported; install distfft's extra cuda, or cuda12 for CUDA 12: {error}"
        ) from error


def shared_library(name: str) -> ctypes.CDLL:
    """Returns the copy that CuPy or PyTorch has loaded, if one has."""
    try:
        return ctypes.CDLL(package("pathfinder").load_nvidia_dynamic_lib(name).abs_path)
    except (RuntimeError, OSError) as error:
        raise DistFFTError(
            f"lib{name} could not be loaded; install distfft's extra cuda, or cuda12 for CUDA 12: {error}"
        ) from error


class Nvrtc:
    """NVIDIA's run-time compiler."""

    # A callback's helpers need not say that they are for the device. Warnings would bury an error.
    options: tuple[str, ...] = "--std=c++17", "-default-device", "--disable-warnings"

    def __init__(self) -> None:
        self._rtc = package("bindings.nvrtc")
        shared_library("nvrtc")
        self.version = f"NVRTC {self._rtc.nvrtcVersion()[1:]}"

    def _call(self, name: str, *arguments: Any) -> Any:
        status, *results = getattr(self._rtc, name)(*arguments)
        if int(status):
            raise DistFFTError(f"{name} failed: {status.name}")
        return results[0] if results else None

    def compile(self, source: str, architecture: str, relocatable: bool = False) -> bytes:
        """Machine code rather than PTX, which a driver older than NVRTC would refuse."""
        return self._translate(source, architecture, "CUBIN")

    def bitcode(self, source: str, architecture: str) -> bytes:
        return self._translate(source, architecture, "LTOIR", b"-dlto", b"--relocatable-device-code=true")

    def _translate(self, source: str, architecture: str, product: str, *more: bytes) -> bytes:
        options = [*map(str.encode, self.options), f"--gpu-architecture={architecture}".encode(), *more]
        program = self._call("nvrtcCreateProgram", source.encode(), b"distfft.cu", 0, [], [])
        try:
            if int(self._rtc.nvrtcCompileProgram(program, len(options), options)[0]):
                log = self._fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
                raise CallbackError(f"NVRTC could not compile for {architecture}:\n{log}")
            return self._fetch(program, product)
        finally:
            self._call("nvrtcDestroyProgram", program)

    def _fetch(self, program: Any, what: str) -> bytes:
        self._call(f"nvrtcGet{what}", program, content := bytearray(self._call(f"nvrtcGet{what}Size", program)))
        return bytes(content)


# Flags of cuda.h.
_STREAM_NON_BLOCKING, _EVENT_DISABLE_TIMING, _HOST_ALLOC_PORTABLE, _IPC_LAZY_PEER_ACCESS = 1, 2, 1, 1
_EVENT_INTERPROCESS, _IPC_HANDLE_BYTES = 4, 64
_HIGHEST_PRIORITY = -100  # the driver clamps it
# The default stream of all threads. An environment variable can make cuda-bindings take 0 for the calling thread's own.
_LEGACY_STREAM = 1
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

    def new_graph(self, launches: Sequence[tuple[Grid, bytes]]) -> "CudaGraph":
        return CudaGraph(self, launches)

    def current_test(self, device: int) -> Callable[[], bool]:
        context, current = int(self._context(device)), self._driver.cuCtxGetCurrent
        return lambda: int(current()[1] or 0) == context


class CudaGraph:
    """It is built node by node, since no thread of the caller's may wait for the device while a stream is captured."""

    def __init__(self, runtime: CudaRuntime, launches: Sequence[tuple[Grid, bytes]]) -> None:
        self._call, self._driver, library = runtime._call, runtime._driver, runtime._library
        self._graph = self._call("cuGraphCreate", 0)
        nodes, self._arguments, self._settings = list[Any](), list[c_char_p](), list[Any]()
        try:
            for grid, argument in launches:
                settings, pointer = self._driver.CUDA_KERNEL_NODE_PARAMS(), c_char_p(argument)
                settings.func, settings.kernelParams = grid.kernel, ctypes.addressof(pointer)
                settings.gridDimX, settings.blockDimX, settings.sharedMemBytes = grid[1:]
                settings.gridDimY = settings.gridDimZ = settings.blockDimY = settings.blockDimZ = 1
                nodes.append(self._call("cuGraphAddKernelNode", self._graph, nodes[-1:], len(nodes[-1:]), settings))
                self._arguments.append(pointer)
                self._settings.append(settings)
            self._executable = self._call("cuGraphInstantiate", self._graph, 0)
        except DistFFTError:
            self._call("cuGraphDestroy", self._graph)
            raise
        handle = c_void_p(int(self._executable))
        self._launch = partial(library.cuGraphLaunch, handle, c_void_p(_LEGACY_STREAM))
        self._updates = [
            partial(library.cuGraphExecKernelNodeSetParams_v2, handle, c_void_p(int(node)), c_void_p(each.getPtr()))
            for node, each in zip(nodes, self._settings, strict=True)
        ]

    def launch(self) -> None:
        if status := self._launch():
            raise _failure("cuGraphLaunch", self._driver.CUresult(status))

    def update(self, node: int, argument: bytes) -> None:
        self._arguments[node].value = argument
        if status := self._updates[node]():
            raise _failure("cuGraphExecKernelNodeSetParams", self._driver.CUresult(status))

    def destroy(self) -> None:
        self._call("cuGraphExecDestroy", self._executable)
        self._call("cuGraphDestroy", self._graph)


_LONGS = POINTER(c_longlong)
_CUFFT_SIGNATURES: dict[str, list[Any]] = {
    "Create": [POINTER(c_int)],
    "SetAutoAllocation": [c_int, c_int],
    "MakePlanMany64": [
        c_int,
        c_int,
        _LONGS,
        *[_LONGS, c_longlong, c_longlong] * 2,
        c_int,
        c_longlong,
        POINTER(c_size_t),
    ],
    "SetWorkArea": [c_int, c_void_p],
    "XtExec": [c_int, c_void_p, c_void_p, c_int],
    "Destroy": [c_int],
}
_C2C, _R2C, _C2R, _DOUBLE = 0x29, 0x2A, 0x2C, 0x40
_ALLOC_FAILED = 2


@cache
def cufft() -> "Cufft":
    return Cufft()


class Cufft:
    def __init__(self) -> None:
        library = shared_library("cufft")
        self._functions = {name: getattr(library, f"cufft{name}") for name in _CUFFT_SIGNATURES}
        for name, function in self._functions.items():
            function.argtypes, function.restype = _CUFFT_SIGNATURES[name], c_int

    def call(self, name: str, *arguments: Any) -> None:
        if status := self._functions[name](*arguments):
            if status == _ALLOC_FAILED:
                raise OutOfMemoryError(f"out of device memory in cufft{name}")
            raise DistFFTError(f"cufft{name} returned {status}")

    def plan(self, transform: Transform) -> "CufftPlan":
        return CufftPlan(self, transform)


class CufftPlan:
    """One batch of transforms, in the default stream."""

    def __init__(self, library: Cufft, transform: Transform) -> None:
        self._call = library.call
        self._plan = c_int()
        self._work: int | None = None
        self._direction = 1 if transform.inverse else -1
        kind = ((_C2R if transform.inverse else _R2C) if transform.real else _C2C) | _DOUBLE * transform.double
        layouts = [
            argument
            for distance, *strides in (transform.source_strides, transform.target_strides)
            for argument in (_embedding(transform.lengths[0], strides), strides[-1], distance)
        ]
        self._call("Create", byref(self._plan))
        try:
            self._call("SetAutoAllocation", self._plan, 0)
            size = len(transform.lengths), _longs(transform.lengths)
            self._call("MakePlanMany64", self._plan, *size, *layouts, kind, transform.batch, byref(work := c_size_t()))
        except DistFFTError:
            self.destroy()
            raise
        self.work_bytes = work.value

    def run(self, source: int, target: int, work: int) -> None:
        if self.work_bytes and work != self._work:
            self._work = None  # in case of an interruption
            self._call("SetWorkArea", self._plan, work)
            self._work = work
        self._call("XtExec", self._plan, source, target, self._direction)

    def destroy(self) -> None:
        self._call("Destroy", self._plan)


def _embedding(slowest_length: int, strides: Sequence[int]) -> "ctypes.Array[c_longlong]":
    """cuFFT takes strides as the shape of an enclosing array."""
    return _longs([slowest_length, *(slow // fast for slow, fast in itertools.pairwise(strides))])


def _longs(values: Sequence[int]) -> "ctypes.Array[c_longlong]":
    return (c_longlong * len(values))(*values)


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


_TRANSFER = [c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p]
_NCCL_SIGNATURES: dict[str, list[Any]] = {
    "GetUniqueId": [POINTER(_UniqueId)],
    "CommInitRank": [POINTER(c_void_p), c_int, _UniqueId, c_int],
    "CommAbort": [c_void_p],
    "GroupStart": [],
    "GroupEnd": [],
    "Send": _TRANSFER,
    "Recv": _TRANSFER,
}
_UINT8 = 1

# A peer, an address and a size.
Span = tuple[int, int, int]


@cache
def nccl() -> "Nccl":
    return Nccl()


class Nccl:
    """NCCL's point-to-point messages. Calls on a communicator belong within its device."""

    def __init__(self) -> None:
        self._library = shared_library("nccl")
        self._library.ncclGetErrorString.restype = c_char_p
        for name, signature in _NCCL_SIGNATURES.items():
            getattr(self._library, f"nccl{name}").argtypes = signature

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, f"nccl{name}")(*arguments):
            raise DistFFTError(f"nccl{name} failed: {self._library.ncclGetErrorString(status).decode()}")

    def new_name(self) -> bytes:
        self._call("GetUniqueId", byref(name := _UniqueId()))
        return bytes(name)

    def join(self, name: bytes, size: int, rank: int) -> c_void_p:
        """Collective."""
        self._call("CommInitRank", byref(comm := c_void_p()), size, _UniqueId.from_buffer_copy(name), rank)
        return comm

    def leave(self, comm: c_void_p) -> None:
        """Does not wait for the other ranks."""
        self._call("CommAbort", comm)

    def exchange(self, comm: c_void_p, sends: Iterable[Span], receives: Iterable[Span], stream: int) -> None:
        self._call("GroupStart")
        for name, spans in ("Send", sends), ("Recv", receives):
            for peer, address, size in spans:
                self._call(name, address, size, _UINT8, peer, comm, stream)
        self._call("GroupEnd")


CUDA = Vendor(
    backend="cuda",
    library="cuFFT",
    runtime=cuda_runtime,
    compiler=Nvrtc,
    planner=lambda: cufft().plan,
    keeps_input=True,
    measured=True,
    usual_shared_bytes=99 * 1024,
    mpi_queries=("MPIX_Query_cuda_support",),
    mpich_gpu_type=0,
)
