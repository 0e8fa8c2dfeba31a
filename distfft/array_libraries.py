"""Tells which library an array belongs to and where it lies, without importing any but NumPy."""

import ctypes
import sys
from typing import Any

from numpy.typing import NDArray

from distfft.errors import DistFFTError

_NAMESPACES = {"numpy": "numpy", "cupy": "cupy", "torch": "torch", "jax": "jax.numpy", "jaxlib": "jax.numpy"}
# Not functools.cache, of which torch.compile warns.
_by_type: dict[type, str | None] = {}
# Where the contents of a bytes object begin.
BYTES_OFFSET = bytes.__basicsize__ - 1
# All of memory as 64-bit words, shifted so that word `id(x) // 8` is the first field after the header of the object x.
_FIRST_FIELDS = memoryview((ctypes.c_uint8 * 2**62).from_address(object.__basicsize__)).cast("B").cast("Q")


def namespace_of(array: object) -> str | None:
    """Returns the name of the module with the functions for this array, or for its base class, if that is known."""
    if (kind := type(array)) not in _by_type:
        names = (_NAMESPACES.get(base.__module__.partition(".")[0]) for base in kind.__mro__)
        _by_type[kind] = next(filter(None, names), None)
    return _by_type[kind]


def may_have_tangents() -> bool:
    """Whether PyTorch's forward differentiation is on. Asking a tensor takes much longer."""
    forward = sys.modules.get("torch.autograd.forward_ad")
    return forward is not None and getattr(forward, "_current_level", 0) >= 0


def has_tangent(tensor: Any) -> bool:
    """Whether PyTorch carries a forward derivative with it."""
    return may_have_tangents() and sys.modules["torch.autograd.forward_ad"].unpack_dual(tensor).tangent is not None


def torch_is_tracing() -> bool:
    """Whether `torch.jit.trace` or `make_fx` is recording. They would see a result's allocation, but not its values."""
    core = sys.modules["torch"]._C
    proxies = core._len_torch_function_stack() and sys.modules.get("torch.fx.experimental.proxy_tensor")
    return core._is_tracing() or bool(proxies and proxies.get_proxy_mode())


def refuse_tracing() -> None:
    if torch_is_tracing():
        raise DistFFTError(
            "torch.jit.trace, make_fx and torch.func.linearize cannot record a transform; use torch.compile or jvp"
        )


def host_address(array: NDArray[Any]) -> int:
    """Returns `array.ctypes.data`, but quickly. It is the first field of NumPy's array object."""
    return _FIRST_FIELDS[id(array) >> 3]


def allocation_of(array: Any) -> tuple[int, int] | None:
    """Returns the address and the size of all the memory that CuPy's or PyTorch's array is a view of."""
    if (library := namespace_of(array)) == "cupy":
        return array.data.mem.ptr, array.data.mem.size
    return (array.untyped_storage().data_ptr(), array.untyped_storage().nbytes()) if library == "torch" else None


def in_device_memory(value: Any) -> bool:
    """Whether it is a `DeviceArray`, as other libraries' arrays are once a GPU back end has adopted them."""
    return getattr(value, "in_device_memory", False)


def on_host(array: Any) -> Any:
    """Returns a CuPy array or a tensor in the host's memory, since NumPy would not fetch it. Others stay."""
    library = hasattr(array, "__dlpack__") and namespace_of(array)
    return array.get() if library == "cupy" else array.detach().cpu() if library == "torch" else array


def without_tangent(value: Any) -> Any:
    """Returns its argument, unless that is a tensor whose tangent or trace PyTorch would drop without a word."""
    if namespace_of(value) == "torch" and isinstance(value, sys.modules["torch"].Tensor):
        refuse_tracing()
        if has_tangent(value):
            raise DistFFTError("the tensor has a tangent, which this call would cut; pass tensor.detach()")
    return value
