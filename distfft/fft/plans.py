"""Finds out how a call's array is spread, and keeps the plans of recent calls."""

import itertools
import os
import threading
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cache
from threading import get_ident
from typing import Any

import numpy as np
from numpy import ndarray

import distfft
from distfft.fft.arguments import Shape
from distfft.fft.arrays import as_array, as_numbers, dtype_name, location_of

# The cache holds this many kinds of call, and beside the latest no more than this much workspace.
MOST_CALLS, MOST_BYTES = 64, 2**30
_PLAIN = frozenset({type(None), bool, int, str})


@dataclass
class Slabs:
    """An array that is spread along axis 0, or lies whole in this process, and the plans that are made for it."""

    shape: Shape
    dtype: str
    backend: str
    device: int | None
    comm: Any
    rows: slice  # this rank's
    plans: list[distfft.Plan] = field(default_factory=list)

    @property
    def is_alone(self) -> bool:
        return self.comm is distfft.NO_MPI

    def own_rows(self, length: int) -> slice:
        """This rank's rows once the array is cropped to that many, or is padded on the last rank."""
        is_last = self.comm.rank == self.comm.size - 1
        return slice(min(self.rows.start, length), length if is_last else min(self.rows.stop, length))

    def balanced_rows(self, length: int) -> slice:
        """This rank's share of that many rows, as `np.array_split` deals them."""
        each, rest = divmod(length, self.comm.size)
        return slice(*(rank * each + min(rank, rest) for rank in (self.comm.rank, self.comm.rank + 1)))

    def brick(self, *slices: slice) -> distfft.Brick:
        return distfft.Brick(slices, self.device)

    def plan(self, shape: Shape, dtype: Any, space: slice, spectrum: slice, **options: Any) -> distfft.Plan:
        """Plans a transform between two sides of which this rank has those rows."""
        return self.keep(distfft.plan, shape, dtype, space=self.brick(space), spectrum=self.brick(spectrum), **options)

    def keep(self, make: Callable[..., distfft.Plan], *arguments: Any, **options: Any) -> distfft.Plan:
        """Makes any plan where the array lives. As in SciPy, a process on its own takes one thread by default."""
        options = {"comm": self.comm, "backend": self.backend} | options
        if self.is_alone and not options.get("threads"):
            options["threads"] = 1
        self.plans.append(make(*arguments, **options))
        return self.plans[-1]


# Checks the arguments that follow the array, and returns what computes the call from this rank's array.
Prepare = Callable[..., Callable[..., Any]]


@dataclass(slots=True)
class _Entry:
    run: Callable[..., Any]
    workspace_bytes: int
    last_use: int


# Each thread has its own plans, since a plan runs one call at a time.
_entries: dict[Hashable, _Entry] = {}
_clock, _lock = itertools.count(), threading.Lock()


def prepared(prepare: Prepare, x: Any, comm: Any, arguments: tuple[Any, ...]) -> Any:
    """Returns what `prepare(slabs, *arguments)` makes of `x`. Collective if there is a communicator."""
    if comm is None and (type(x) is ndarray or type(x := as_array(x)) is ndarray):
        try:
            entry = _entries.get((prepare, x.shape, x.dtype, arguments, get_ident()))
        except TypeError:  # lists are among the arguments
            entry = _entries.get((prepare, x.shape, x.dtype, tuple(map(_hashable, arguments)), get_ident()))
        if entry:
            entry.last_use = next(_clock)
            return entry.run(x)
    with locally(comm):
        x = as_numbers(x)
    return recalled(prepare, x, comm, arguments)(x)


def recalled(prepare: Prepare, x: Any, comm: Any, arguments: tuple[Any, ...]) -> Callable[..., Any]:
    """Returns `prepare(slabs, *arguments)` for an array, from the cache if it is there."""
    with locally(comm):
        arguments, location = tuple(map(_hashable, arguments)), location_of(x)
        key: tuple[Any, ...] = prepare, tuple(x.shape), x.dtype, arguments, get_ident()
    if comm is None:
        key += location if location[0] != "cpu" else ()
        entry, shape, rows = _entries.get(key), key[1], slice(0, x.shape[0] if x.shape else 0)
    else:
        call = getattr(prepare, "__name__", ""), arguments, dtype_name(x), location[0]
        thicknesses = _thicknesses(comm, key[1], call)
        key += location, thicknesses, _identity(comm)
        entry, start = _entries.get(key), sum(thicknesses[: comm.rank])
        entry = entry if all(comm.allgather(entry is not None)) else None  # planning takes all ranks
        shape, rows = (sum(thicknesses), *key[1][1:]), slice(start, start + x.shape[0])
    if entry is None:
        slabs = Slabs(shape, dtype_name(x), *location, distfft.NO_MPI if comm is None else comm, rows)
        entry = _Entry(prepare(slabs, *arguments), sum(plan.workspace_bytes for plan in slabs.plans), 0)
        _add(key, entry)
    entry.last_use = next(_clock)
    return entry.run


def locally(comm: Any) -> AbstractContextManager[None]:
    """Spans work that may fail on one rank alone. Without a communicator, errors stay as they are."""
    return nullcontext() if comm is None else distfft.together(comm)


def clear_cache() -> None:
    """Drops the plans that recent calls have left, and with them their memory."""
    with _lock:
        _entries.clear()


def _add(key: Hashable, entry: _Entry) -> None:
    with _lock:
        newest_first = sorted(_entries.items(), key=lambda item: -item[1].last_use)
        totals = itertools.accumulate(each.workspace_bytes for _, each in newest_first)
        for count, ((old, _), total) in enumerate(zip(newest_first, totals, strict=True), 1):
            if count >= MOST_CALLS or total > MOST_BYTES:
                del _entries[old]
        _entries[key] = entry


def _hashable(argument: Any) -> Any:
    if type(argument) in _PLAIN:
        return argument
    if type(argument) is not list and hasattr(argument, "tolist"):
        return _hashable(argument.tolist())
    return tuple(map(_hashable, argument)) if np.iterable(argument) and not isinstance(argument, str) else argument


def _thicknesses(comm: Any, shape: Shape, call: tuple[Any, ...]) -> Shape:
    """Returns those of all ranks' slabs, once they agree on all else."""
    name, arguments, dtype, backend = call
    text = f"{name} with arguments {arguments}, on a {dtype} slab of shape {('any', *shape[1:])} on {backend}"
    texts, rows = zip(*comm.allgather((text, shape[:1])), strict=True)
    for rank, other in enumerate(texts):
        if other != texts[0]:
            raise distfft.DistFFTError(f"ranks disagree: rank 0 called {texts[0]}, but rank {rank} called {other}")
    if not all(rows):
        raise ValueError("with comm, each rank passes a slab of at least one axis")
    return tuple(thickness for (thickness,) in rows)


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
