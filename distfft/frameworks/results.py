"""New arrays in the type of a call's arguments, and the arguments of a fused function, which has no gradient."""

import math
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

import distfft
from distfft.array_libraries import has_tangent, namespace_of

_DLPACK_HOST = 1


def allocator_like(model: Any, shape: tuple[int, ...], dtype: np.dtype[Any], device: int) -> Callable[[], Any] | None:
    """Returns what makes a C-ordered array on that GPU, if the model is on one and is CuPy's or PyTorch's.

    Handing them an array of distfft's would take longer, and make the host wait before its memory is used again.
    """
    library = namespace_of(model)
    if library == "cupy" and dtype != distfft.complex32:
        return partial(import_module("distfft.frameworks.cupy_arrays").empty, shape, dtype, device)
    if library == "torch" and dtype != distfft.complex32 and model.is_cuda:
        torch = sys.modules["torch"]
        empty = torch.empty(0, dtype=getattr(torch, dtype.name), device=torch.device("cuda", device))
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        return partial(empty.new_empty_strided, shape, strides)  # which is quicker than `torch.empty`
    return None


def like(model: Any, array: Any) -> Any:
    """Returns a new array as one of the model's framework, on the model's kind of device."""
    if namespace_of(array) == namespace_of(model) or array.dtype == distfft.complex32:
        return array
    on_host = model.__dlpack_device__()[0] == _DLPACK_HOST
    return import_module(str(namespace_of(model))).from_dlpack(np.asarray(array) if on_host else array)


def without_gradient(given: Any, *, is_written: bool = False) -> Any:
    """Returns a framework's array, unless a gradient would be cut there. JAX's tracers refuse by themselves."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(given, torch.Tensor):
        return given
    if (given.requires_grad and torch.is_grad_enabled()) or has_tangent(given):
        raise distfft.DistFFTError(
            "no gradient flows through a fused function; pass x.detach(), or call the function without fusing it"
        )
    if is_written:
        torch.autograd.graph.increment_version(given)
    return given.detach()
