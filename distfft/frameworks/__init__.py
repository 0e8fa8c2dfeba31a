"""Results in the caller's array type, and gradients. A framework's module is imported when its first array comes."""

from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, Any

from distfft.array_libraries import namespace_of

if TYPE_CHECKING:
    from distfft.api.plan_calls import PlanCall

# Runs a call on a framework's arrays: `apply(call, x, out)`.
Apply = Callable[["PlanCall", Any, Any], Any]
_MODULES = {"cupy": "cupy_arrays", "torch": "torch_tensors", "jax.numpy": "jax_arrays"}
# Not functools.cache, of which torch.compile warns.
_imported: dict[str, Apply] = {}


def framework_of(x: Any) -> Apply | None:
    """Returns what takes this array, or these lists of arrays, if they are CuPy's, PyTorch's or JAX's."""
    if isinstance(x, list | tuple):
        return next(filter(None, map(framework_of, x)), None)
    if (namespace := namespace_of(x)) not in _MODULES:
        return None
    if namespace not in _imported:
        _imported[namespace] = import_module(f"distfft.frameworks.{_MODULES[namespace]}").apply
    return _imported[namespace]
