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
_by_type: dict[tuple[type, bool], Apply | None] = {}


def framework_of(x: Any, out: Any = None) -> Apply | None:
    """Returns the `apply` for this array, or these lists of arrays, if they are CuPy's, PyTorch's or JAX's.

    For CuPy's it only allocates the result, so with `out` there is none.
    """
    if (key := (type(x), out is None)) not in _by_type:
        if isinstance(x, list | tuple):
            return next(filter(None, (framework_of(each, out) for each in x)), None)
        library = namespace_of(x) or ""
        is_needed = library in _MODULES and (out is None or library != "cupy")
        _by_type[key] = import_module(f"distfft.frameworks.{_MODULES[library]}").apply if is_needed else None
    return _by_type[key]
