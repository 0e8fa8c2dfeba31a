"""C++ source compiled on its own, for the addresses of its functions or for device bitcode."""

import ctypes
import struct
from functools import cache
from typing import Any

import numpy as np

from distfft.callbacks.cpp import PointerCallback, SourceCallback, address_on, check_source
from distfft.codegen.cpp import finder, function_in, header, users_namespace, with_types
from distfft.cpu.cpp import host_library
from distfft.errors import CallbackError
from distfft.geometry.dtypes import DType, complex32
from distfft.gpu.device import device_numbered
from distfft.gpu.memory import Block
from distfft.gpu.selection import VENDORS, gpu_fault

ELEMENTS = (*map(np.dtype, "efdFD"), complex32)
# Where each address that was looked up is valid: the back end's vendor, and the device.
_homes: dict[int, set[tuple[str, int | None]]] = {}
# An NVIDIA kernel cannot call into another module, whose constants it would not see. So an address there is a handle:
# that of a block which is kept for it. The function is compiled into each kernel that uses it.
_behind_handles: dict[int, tuple[str, str, Block]] = {}


class CallbackModule:
    """`dtype` is what `Tdata` stands for: that of the side which the functions load or store."""

    def __init__(self, source: str, dtype: Any, backend: str = "cpu") -> None:
        check_source(source, "any")
        if backend not in ("cpu", *VENDORS) or dtype not in ELEMENTS:
            raise CallbackError(f"a module takes a plan's back end and a side's dtype, not {backend!r} and {dtype!r}")
        self._source, self._dtype, self._backend = source, np.dtype(dtype), backend

    def address(self, symbol: str, device: int = 0) -> int:
        """Of the function, or of the one that a variable of that name points to. It stays valid on that device."""
        check_source(self._source, symbol)
        on_gpu = self._backend != "cpu"
        if on_gpu and (
            (fault := gpu_fault(self._backend)) or device not in range(VENDORS[self._backend].runtime().device_count())
        ):
            raise CallbackError(f"cannot load a module on device {device!r}: {fault or 'there is no such GPU'}")
        found = _address(self._source, self._dtype, self._backend, symbol, device if on_gpu else 0)
        _homes.setdefault(found, set()).add(_home(self._backend, device))
        return found

    def bitcode(self, symbol: str, architecture: str) -> bytes:
        """LLVM bitcode for AMD or LTO-IR for NVIDIA, which exports the function as `distfft_callback`. Needs no GPU."""
        check_source(self._source, symbol)
        if self._backend == "cpu":
            raise CallbackError("bitcode is for the cuda and rocm back ends")
        exported = f'extern "C" {{ __device__ auto distfft_callback = user::{symbol}; }}'
        text = _device_source(users_namespace("module", self._source, self._dtype, exported))
        return VENDORS[self._backend].compiler().bitcode(text, architecture)


def callable_on(callback: PointerCallback, backend: str, device: int) -> PointerCallback | SourceCallback:
    """A call on another device would crash. Only addresses that were looked up here can be checked."""
    address = address_on(callback, device)
    if address in _homes and _home(backend, device) not in _homes[address]:
        vendor, number = min(_homes[address])
        owner = "the CPU" if number is None else f"{vendor} device {number}"
        raise CallbackError(f"the function pointer belongs to {owner}, but a brick is on {backend} device {device}")
    if backend != "cuda":
        return callback
    if address not in _behind_handles:
        raise CallbackError(
            "an NVIDIA kernel cannot call another module's function; "
            "take the address from distfft.CallbackModule, or give a SourceCallback"
        )
    source, symbol, _ = _behind_handles[address]
    return SourceCallback(source, symbol, callback.data, callback.shared_bytes)


def _home(backend: str, device: int) -> tuple[str, int | None]:
    return (backend, None) if backend == "cpu" else (VENDORS[backend].backend, device)


def _device_source(*parts: str) -> str:
    return "\n".join([header("codegen/numerics"), header("codegen/prelude"), *parts])


@cache
def _address(source: str, dtype: DType, backend: str, symbol: str, number: int) -> int:
    function, found = f"(void*){function_in('module')}", ctypes.c_size_t()
    users = users_namespace("module", source, dtype, finder(symbol))
    if backend == "cpu":
        library = host_library(f'{users}\nextern "C" void* find() {{ return {function}; }}')
        library.find.restype = ctypes.c_size_t
        return library.find()
    device = device_numbered(VENDORS[backend].runtime(), number)
    writer = f'extern "C" __global__ void kernel(void** distfft_found) {{ *distfft_found = {function}; }}'
    kernel, block = device.kernel(_device_source(users, writer), 0, relocatable=True), Block(device, 8)
    if backend == "cuda":
        _behind_handles[block.address] = with_types(source, dtype), symbol, block
        return block.address
    with device as runtime:
        runtime.launch(kernel, 1, 1, 0, device.stream, struct.pack("Q", block.address))
    device.copy(ctypes.addressof(found), block.address, 8, "to host")
    device.finish()
    return found.value
