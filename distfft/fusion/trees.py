"""Takes nested tuples, lists and dicts apart into their leaves, and puts them together again."""

from collections.abc import Iterator
from functools import cache
from typing import Any

from distfft.errors import DistFFTError

# None for a leaf, and otherwise the container's type, a dict's keys, and the trees of its entries.
Tree = tuple[type, tuple[Any, ...], tuple[Any, ...]] | None


def flatten(given: Any, leaves: list[Any]) -> Tree:
    """Appends the leaves, and returns how they were nested."""
    kind = type(given)
    if kind is dict:
        return kind, tuple(given), tuple([flatten(each, leaves) for each in given.values()])
    if kind is tuple or kind is list or (isinstance(given, tuple) and hasattr(given, "_make")):
        return kind, (), tuple([flatten(each, leaves) for each in given])
    leaves.append(given)
    return None


@cache
def positional(count: int) -> Tree:
    """Returns the tree of `(args, options)` for that many leaves as `args`, and no options."""
    return flatten(((None,) * count, {}), [])


def unflatten(tree: Tree, leaves: Iterator[Any]) -> Any:
    if tree is None:
        return next(leaves)
    kind, keys, trees = tree
    entries = [next(leaves) if each is None else unflatten(each, leaves) for each in trees]
    if kind is dict:
        return dict(zip(keys, entries, strict=True))
    return kind(entries) if kind is tuple or kind is list else kind(*entries)


def flatten_like(tree: Tree, out: Any, leaves: list[Any]) -> None:
    """Appends the entry of `out` for each of the tree's leaves. None stands for all below it, as does a missing key."""
    if tree is None:
        leaves.append(out)
        return
    kind, keys, trees = tree
    if out is None:
        out = [None] * len(trees)
    elif kind is dict and isinstance(out, dict) and out.keys() <= set(keys):
        out = [out.get(key) for key in keys]
    elif kind is dict or not isinstance(out, list | tuple) or len(out) != len(trees):
        wanted = f"a dict with the keys {list(keys)}" if kind is dict else f"a tuple or list of {len(trees)}"
        raise DistFFTError(f"out must be nested as the results are, with None for any to be allocated: give {wanted}")
    for each, entry in zip(trees, out, strict=True):
        flatten_like(each, entry, leaves)
