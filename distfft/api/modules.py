"""C++ source compiled on its own, for the addresses of its functions or for device bitcode."""

import ctypes
from typing import Any

from distfft.api.arguments import DTYPES, dtype_from
from distfft.callbacks.cpp import PointerCallback, SourceCallback, address_on, check_source
from distfft.codegen.cpp import device_source, finder, function_in, reads_files, users_namespace, with_types
from distfft.errors import CallbackError

# The kind of hardware that each back end's addresses are valid on.
_HARDWARE = {"cpu": "cpu", "cuda": "cuda", "rocm": "rocm", "rocm-native": "rocm"}
# Where each address that was looked up is valid: the hardware, and the device.
_valid_on: dict[int, set[tuple[str, int | None]]] = {}
# Addresses stay valid, so what they point into is kept.
_loaded: dict[tuple[Any, ...], tuple[int, Any]] = {}
# An NVIDIA kernel cannot call into another module, whose constants it would not see. So an address there is a handle:
# that of a block which is kept for it. The function is compiled into each kernel that uses it.
_behind_handles: dict[int, tuple[str, str]] = {}
_WRAPPERS = {
    "load": "Tdata distfft_callback(Tdata* buffer, size_t offset, void* data, void*) "
    "{ return distfft_calls::load<Tdata, sizeof(Tdata)>(distfft_named(), buffer, offset, data); }",
    "store": "void distfft_callback(Tdata* buffer, size_t offset, Tdata value, void* data, void*) "
    "{ distfft_calls::store<Tdata, sizeof(Tdata)>(distfft_named(), buffer, offset, value, data); }",
}


class CallbackModule:
    """C++ callbacks, compiled on their own for a `PointerCallback` or for another library.

    Args:
        source: The text, which defines functions with the signature of rocFFT's load or store callback.
        dtype: What `Tdata` stands for: the type of the side that the functions load or store.
        backend: The back end of the plans that will call them.
    """

    def __init__(self, source: str, dtype: Any, backend: str = "cpu") -> None:
        check_source(source, "any")
        if backend not in list(_HARDWARE):
            raise CallbackError(f"a module's backend must be one of {', '.join(_HARDWARE)}, not {backend!r}")
        self._source, self._dtype, self._backend = source, dtype_from(dtype, DTYPES), backend
        # A header may change, so such a module shares its code with no other.
        self._identity = source, self._dtype, object() if reads_files(source) else None

    def address(self, symbol: str, device: int = 0) -> int:
        """Returns a function's address, which stays valid on that device for the life of the process.

        Args:
            symbol: The name of the function, or of a variable that points to it.
            device: The GPU's number. The CPU ignores it.
        """
        check_source(self._source, symbol)
        key = *self._identity, symbol, _place(self._backend, device)
        if key not in _loaded:
            users = users_namespace("module", self._source, self._dtype, finder(symbol))
            _loaded[key] = _on_cpu(users) if self._backend == "cpu" else _on_gpu(users, self._backend, device)
        address = _loaded[key][0]
        _valid_on.setdefault(address, set()).add(key[-1])
        if self._backend == "cuda":
            _behind_handles[address] = with_types(self._source, self._dtype), symbol
        return address

    def bitcode(self, symbol: str, architecture: str, direction: str = "load") -> bytes:
        """Returns LLVM bitcode for AMD or LTO-IR for NVIDIA, with the function as `distfft_callback`. Needs no GPU.

        Args:
            symbol: The function's name.
            architecture: The GPU's, such as "gfx90a" or "sm_90", where `distfft_callback` points to the function. With
                "amdgcnspirv" it is the function itself, in the SPIR-V that rocFFT takes as a JIT callback.
            direction: "load" or "store": the signature of that function.
        """
        check_source(self._source, symbol)
        if self._backend == "cpu":
            raise CallbackError("bitcode is for the cuda and rocm back ends")
        from distfft.gpu.rocm.hiprtc import SPIRV
        from distfft.gpu.selection import vendor_of

        if direction not in _WRAPPERS:
            raise CallbackError(f'direction must be "load" or "store", not {direction!r}')
        exported = f'extern "C" {{ __device__ auto distfft_callback = user::{symbol}; }}'
        if architecture == SPIRV:
            exported = f'{finder(symbol)}\nextern "C" __device__ {_WRAPPERS[direction]}'
        text = device_source(users_namespace("module", self._source, self._dtype, exported))
        return vendor_of(self._backend).compiler().bitcode(text, architecture)


def callable_on(callback: PointerCallback, backend: str, device: int) -> PointerCallback | SourceCallback:
    """Returns the callback as that device can call it. Only addresses that were looked up here can be checked."""
    address = address_on(callback, device)
    if address in _valid_on and _place(backend, device) not in _valid_on[address]:
        vendor, number = min(_valid_on[address])
        owner = "the CPU" if number is None else f"{vendor} device {number}"
        raise CallbackError(f"the function pointer belongs to {owner}, but a brick is on {backend} device {device}")
    if backend != "cuda":
        return callback
    if address not in _behind_handles:
        raise CallbackError(
            "an NVIDIA kernel cannot call another module's function; "
            "take the address from distfft.CallbackModule, or give a SourceCallback"
        )
    source, symbol = _behind_handles[address]
    return SourceCallback(source, symbol, callback.data, callback.shared_bytes, callback.elementwise)


def _place(backend: str, device: int) -> tuple[str, int | None]:
    return _HARDWARE[backend], None if backend == "cpu" else device


def _on_cpu(users: str) -> tuple[int, Any]:
    from distfft.cpu.cpp import host_library

    library = host_library(f'{users}\nextern "C" void* find() {{ return (void*){function_in("module")}; }}')
    library.find.restype = ctypes.c_size_t
    return library.find(), library


def _on_gpu(users: str, backend: str, number: int) -> tuple[int, Any]:
    from distfft.gpu.device import device_numbered
    from distfft.gpu.launching import DeviceFunction
    from distfft.gpu.memory import Block
    from distfft.gpu.selection import gpu_fault, vendor_of

    if (fault := gpu_fault(backend)) or number not in range(vendor_of(backend).runtime().device_count()):
        raise CallbackError(f"cannot load a module on device {number!r}: {fault or 'there is no such GPU'}")
    device = device_numbered(vendor_of(backend).runtime(), number)
    function = DeviceFunction(device, device_source(users), function_in("module"))
    if backend == "cuda":
        return (handle := Block(device, 8)).address, handle
    return function.address, function
