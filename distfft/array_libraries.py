"""Tells which library an array belongs to, without importing any."""

import sys
from typing import Any

_NAMESPACES = {"numpy": "numpy", "cupy": "cupy", "torch": "torch", "jax": "jax.numpy", "jaxlib": "jax.numpy"}
# Not functools.cache, of which torch.compile warns.
_by_type: dict[type, str | None] = {}


def namespace_of(array: object) -> str | None:
    """Returns the name of the module with the functions for this array, or for its base class, if that is known."""
    if (kind := type(array)) not in _by_type:
        names = (_NAMESPACES.get(base.__module__.partition(".")[0]) for base in kind.__mro__)
        _by_type[kind] = next(filter(None, names), None)
    return _by_type[kind]


def has_tangent(tensor: Any) -> bool:
    """Whether PyTorch carries a forward derivative with it. Asking takes long, so the level of those comes first."""
    forward = sys.modules["torch.autograd.forward_ad"]
    return getattr(forward, "_current_level", 0) >= 0 and forward.unpack_dual(tensor).tangent is not None
