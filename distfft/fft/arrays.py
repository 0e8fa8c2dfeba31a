"""Converts, allocates, crops and pads arrays of NumPy, CuPy, PyTorch and JAX, and `DeviceArray`s."""

import operator
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

import distfft
from distfft.array_libraries import may_have_tangents, namespace_of, refuse_tracing, without_tangent
from distfft.fft.arguments import Shape

Slices = tuple[slice, ...]
# By DLPack's numbers for kinds of memory.
_BACKENDS = {2: "cuda", 10: "rocm", 13: "cuda"}
# Not functools.cache, of which torch.compile warns.
_uncompiled: dict[Callable[..., Any], Callable[..., Any]] = {}


def library_of(x: Any) -> str | None:
    """Returns the name of the module that has the functions for this array; None for NumPy's and the rest."""
    namespace = "distfft" if getattr(x, "in_device_memory", False) else namespace_of(x)
    return None if namespace == "numpy" else namespace


def as_array(x: Any) -> Any:
    """Returns the array of a known library, or on a GPU, as it is, and anything else as a NumPy array."""
    if type(x) is np.ndarray or library_of(x) or location_of(x)[0] != "cpu":
        return x
    if isinstance(x, np.ndarray) and np.ma.is_masked(x):
        raise ValueError("the array has masked elements; choose their values first, as with .filled(0)")
    if may_have_tangents():
        _refuse_tangents(x)
    return np.asarray(x)


def _refuse_tangents(x: Any) -> None:
    for entry in x if isinstance(x, list | tuple) else ():
        _refuse_tangents(without_tangent(entry))


def as_numbers(x: Any) -> Any:
    """Returns `as_array(x)`, with objects and strings converted to numbers, and JAX's integers to its own floats."""
    array = as_array(x)
    if library_of(array) == "jax.numpy" and array.dtype.kind in "biu":
        return array.astype(float)
    return array.astype(np.float64) if isinstance(array, np.ndarray) and array.dtype.kind in "OSUT" else array


def dtype_name(x: Any) -> str:
    if isinstance(x.dtype, np.dtype):
        return "complex32" if x.dtype == distfft.complex32 else x.dtype.name
    return str(x.dtype).removeprefix("torch.")


def location_of(x: Any) -> tuple[str, int | None]:
    """Returns the back end that computes where the array lies, and the number of its GPU."""
    if type(x) is np.ndarray:
        return "cpu", None
    if library_of(x) == "torch":  # which under `torch.func` cannot answer DLPack
        refuse_tracing()
        return ("rocm" if sys.modules["torch"].version.hip else "cuda", x.device.index) if x.is_cuda else ("cpu", None)
    if library_of(x) == "jax.numpy" and isinstance(x, sys.modules["jax"].core.Tracer):
        with sys.modules["jax"].ensure_compile_time_eval():
            x = sys.modules["jax.numpy"].zeros(())  # a traced array will be on the default device
    memory, device = x.__dlpack_device__() if hasattr(type(x), "__dlpack_device__") else (None, None)
    if memory is None and hasattr(type(x), "__cuda_array_interface__"):
        return "cuda", None
    return (_BACKENDS[memory], device) if memory in _BACKENDS else ("cpu", None)


def zeros_like(x: Any, shape: Shape, dtype: np.dtype[Any] | None = None) -> Any:
    """Returns an array of the same library, on the same device."""
    library = library_of(x)
    if library == "torch":
        return x.new_zeros(shape, dtype=None if dtype is None else getattr(sys.modules["torch"], dtype.name))
    if library == "distfft":
        order = tuple(range(len(shape)))
        zeros = x.empty(x.storage.device, x.storage.pool, shape, x.dtype if dtype is None else dtype, order)
        zeros[...] = np.zeros((), zeros.dtype)
        return zeros
    if library == "cupy":
        with x.device:
            return sys.modules["cupy"].zeros(shape, x.dtype if dtype is None else dtype)
    return sys.modules[library or "numpy"].zeros(shape, x.dtype if dtype is None else dtype)


def beside(x: Any, values: Any) -> Any:
    """Returns the values as an array that can be multiplied with those made from `x`."""
    library = library_of(x)
    if library in (library_of(values), "distfft"):
        return values
    if library == "torch":  # which has no negative strides, and would take JAX's array for plain bytes
        copy = values.copy() if library_of(values) in ("cupy", "distfft") else np.array(values)
        return sys.modules["torch"].asarray(copy, device=x.device)
    return sys.modules[library or "numpy"].asarray(without_tangent(values))


def uncompiled(function: Callable[..., Any], x: Any, *arguments: Any) -> Any:
    """Returns `function(x, *arguments)`, which `torch.compile` must not look into."""
    if library_of(x) != "torch":
        return function(x, *arguments)
    if function not in _uncompiled:
        _uncompiled[function] = sys.modules["torch"].compiler.disable(function)
    return _uncompiled[function](x, *arguments)


def assembled(x: Any, shape: Shape, moves: Iterable[tuple[Slices, Slices]], has_gaps: bool = True) -> Any:
    """Returns a new array that has parts of `x` in new places, given as pairs, and zeros in any gaps."""
    result = zeros_like(x, shape) if has_gaps or type(x) is not np.ndarray else np.empty(shape, x.dtype)
    for old, new in moves:
        if hasattr(result, "at"):
            result = result.at[new].set(x[old])
        else:
            result[new] = x[old]
    return result


def fitting(old: Shape, new: Shape) -> Callable[[Any], Any]:
    """Returns what crops each axis of an array to the new shape, or pads it with zeros at its end."""
    common = tuple(map(slice, map(min, old, new)))
    if all(map(operator.ge, old, new)):
        return operator.itemgetter(common)
    return partial(assembled, shape=new, moves=[(common, common)])
