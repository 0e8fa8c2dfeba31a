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
_by_type: dict[type, Apply | None] = {}


def framework_of(x: Any) -> Apply | None:
    """Returns what takes this array, or these lists of arrays, if they are CuPy's, PyTorch's or JAX's."""
    if (kind := type(x)) not in _by_type:
        if isinstance(x, list | tuple):
            return next(filter(None, map(framework_of, x)), None)
        module = _MODULES.get(namespace_of(x) or "")
        _by_type[kind] = import_module(f"distfft.frameworks.{module}").apply if module else None
    return _by_type[kind]
