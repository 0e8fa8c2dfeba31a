"""Lets `np.array([a, b])` and `np.sum([a, b])` take stand-ins.

NumPy has no protocol by which a list's entries could take such a call over, so a trace wraps those functions.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import numpy as np

from distfft.fusion.arrays import Traced, TracedArray
from distfft.fusion.trees import flatten


def _stacking(original: Callable[..., Any], copies: bool) -> Callable[..., Any]:
    @wraps(original)
    def array(*args: Any, **options: Any) -> Any:
        flatten(args[0] if args else None, leaves := list[Any]())
        traced = next((each for each in leaves if isinstance(each, Traced)), None)
        if traced is None or traced.recorder.in_callback:
            return original(*args, **options)
        if not any(type(each) is TracedArray for each in leaves):
            return traced.recorder.on_host(original, *args, **options)
        result = traced.recorder.operand(args[0])
        dtype = args[1] if len(args) > 1 else options.get("dtype")
        return result.astype(result.dtype if dtype is None else dtype, copy=options.get("copy") or copies)

    return array


def _of_list(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def reduce(a: Any, *args: Any, **options: Any) -> Any:
        is_traced = isinstance(a, list | tuple) and any(isinstance(each, Traced) for each in a)
        return original(np.array(a) if is_traced else a, *args, **options)

    return reduce


_STACKING = {"array": _stacking(np.array, copies=True), "asarray": _stacking(np.asarray, copies=False)}
_STACKING |= {name: _of_list(getattr(np, name)) for name in ("sum", "max", "min")}
_ORIGINALS = {name: getattr(np, name) for name in _STACKING}
_lock = threading.Lock()
# Of the traces under way in all threads. One that an interruption has left here goes once it is collected.
_tracers: weakref.WeakSet[Any] = weakref.WeakSet()


@contextmanager
def numpy_stacks(tracer: Any) -> Iterator[None]:
    """Wraps NumPy's functions until the last thread leaves this block."""
    try:
        _note(_tracers.add, tracer)
        yield
    finally:
        _note(_tracers.discard, tracer)


def _note(change: Callable[[Any], None], tracer: Any) -> None:
    with _lock:
        change(tracer)
        vars(np).update(_STACKING if _tracers else _ORIGINALS)
