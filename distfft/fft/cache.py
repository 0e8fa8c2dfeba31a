"""Keeps the plans of recent calls, by their function, array type and arguments."""

import itertools
import os
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache
from threading import get_ident
from typing import Any

import numpy as np
from numpy import ndarray

import distfft
from distfft.fft.arrays import as_array, as_numbers, dtype_name, location_of, uncompiled
from distfft.fft.slabs import Slabs, thicknesses_of, together

# The cache holds this many kinds of call, and beside the latest no more than this much workspace.
MOST_CALLS, MOST_BYTES = 64, 2**30
_PLAIN = frozenset({type(None), bool, int, str})

# `prepare(slabs, *arguments)` checks a call's arguments, plans, and returns the function that computes the call.
Prepare = Callable[..., Callable[..., Any]]


@dataclass(slots=True)
class _Entry:
    run: Callable[..., Any]
    workspace_bytes: int
    last_use: int = 0


# Each thread has its own plans, since a plan runs one call at a time.
_entries: dict[Hashable, _Entry] = {}
_clock, _lock = itertools.count(), threading.Lock()


def run_cached(prepare: Prepare, x: Any, comm: Any, arguments: tuple[Any, ...]) -> Any:
    """Returns `prepare(slabs, *arguments)(x)`. Collective if there is a communicator."""
    # A NumPy array on one process is looked up here, since a small transform takes only microseconds.
    if comm is None and (type(x) is ndarray or type(x := as_array(x)) is ndarray):
        try:
            entry = _entries.get((prepare, x.shape, x.dtype, arguments, get_ident()))
        except TypeError:  # lists are among the arguments
            entry = _entries.get((prepare, x.shape, x.dtype, tuple(map(_hashable, arguments)), get_ident()))
        if entry:
            entry.last_use = next(_clock)
            return entry.run(x)
    return uncompiled(_run, x, prepare, comm, arguments)


def _run(x: Any, prepare: Prepare, comm: Any, arguments: tuple[Any, ...]) -> Any:
    with together(comm):
        x = as_numbers(x)
    return cached(prepare, x, comm, arguments)(x)


def cached(prepare: Prepare, x: Any, comm: Any, arguments: tuple[Any, ...]) -> Callable[..., Any]:
    """Returns `prepare(slabs, *arguments)` for arrays like `x`. Collective if there is a communicator."""
    with together(comm):
        arguments, shape = tuple(map(_hashable, arguments)), tuple(x.shape)
        backend, device = location_of(x)
        key: tuple[Any, ...] = prepare, shape, x.dtype, arguments, get_ident()
    if comm is None:
        if backend != "cpu":
            key += backend, device
        entry = _entries.get(key)
        rows = slice(0, shape[0] if shape else 0)
    else:
        call = f"{prepare.__name__} with arguments {arguments}"
        thicknesses = thicknesses_of(comm, shape, call, dtype_name(x), backend)
        key += backend, device, thicknesses, _identity(comm)
        entry = _entries.get(key)
        if not all(comm.allgather(entry is not None)):
            entry = None  # planning takes all ranks
        start = sum(thicknesses[: comm.rank])
        rows, shape = slice(start, start + shape[0]), (sum(thicknesses), *shape[1:])
    if entry is None:
        slabs = Slabs(shape, dtype_name(x), backend, device, distfft.NO_MPI if comm is None else comm, rows)
        run = prepare(slabs, *arguments)
        entry = _Entry(run, sum(plan.workspace_bytes for plan in slabs.plans))
        _add(key, entry)
    entry.last_use = next(_clock)
    return entry.run


def clear_cache() -> None:
    """Drops the plans that recent calls have left, and with them their memory."""
    with _lock:
        _entries.clear()


def _add(key: Hashable, entry: _Entry) -> None:
    """Adds the entry, and drops the least recently used ones beyond the limits."""
    with _lock:
        newest_first = sorted(_entries.items(), key=lambda item: -item[1].last_use)
        totals = itertools.accumulate(each.workspace_bytes for _, each in newest_first)
        for count, ((old, _), total) in enumerate(zip(newest_first, totals, strict=True), 1):
            if count >= MOST_CALLS or total > MOST_BYTES:
                del _entries[old]
        _entries[key] = entry


def _hashable(argument: Any) -> Any:
    """Turns lists and arrays into tuples."""
    if type(argument) in _PLAIN:
        return argument
    if type(argument) is not list and hasattr(argument, "tolist"):
        return _hashable(argument.tolist())
    return tuple(map(_hashable, argument)) if np.iterable(argument) and not isinstance(argument, str) else argument


def _identity(comm: Any) -> object:
    """Tells communicators apart, although MPI gives a freed one's handle to the next."""
    if comm is distfft.NO_MPI:
        return comm
    if comm.Get_attr(key := _attribute_key()) is None:
        comm.Set_attr(key, object())
    return comm.Get_attr(key)


@cache
def _attribute_key() -> int:
    from mpi4py import MPI

    return MPI.Comm.Create_keyval()


def _renew_lock() -> None:
    """A forked child has none of the threads that may have held it."""
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)
