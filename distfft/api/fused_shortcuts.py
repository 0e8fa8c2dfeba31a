"""A fused function's calls that recur on a lone worker, with the same arrays and numbers."""

from collections.abc import Callable, Hashable, Sequence
from operator import is_
from typing import Any, NamedTuple

from distfft.api.bricks import Context
from distfft.api.shortcuts import KEPT_CALLS, Calls
from distfft.callbacks.tables import SCALAR_KEYS
from distfft.recent import renewed
from distfft.runtime.backend import Describers, Restart
from distfft.runtime.executor import Executor
from distfft.runtime.replay import Pinned

MISSED = object()


class FusedShortcut(NamedTuple):
    restart: Restart
    executor: Executor
    pinned: Pinned  # which keeps a GPU's copies of host tables


class FusedShortcuts:
    """They serve flat arguments, in a call that returns its `out` or else one new array."""

    def __init__(self, context: Context, calls: Calls) -> None:
        self._calls, self._communicator = calls, context.communicator
        self._describers = Describers(context.spec.backend.describers.__getitem__, SCALAR_KEYS)
        self.known: dict[Hashable, FusedShortcut] = {}
        self._make: Callable[[], Any] | None = None  # a result like the latest new one

    def run(self, args: tuple[Any, ...], out: Any) -> Any:
        """Returns the call's results, or `MISSED` if it has done nothing."""
        results = self._make() if out is None and self._make else out
        leaves, key = self._keyed(args, out, results)
        with self._calls.lock:
            if (found := self.known.get(key)) and self._communicator.is_open and found.restart(leaves):
                self._calls.last = found.executor, True
                return results
        return MISSED

    def keep(
        self,
        shortcut: FusedShortcut,
        made: Sequence[tuple[Any, Callable[[], Any]]],
        args: tuple[Any, ...],
        out: Any,
        results: Any,
    ) -> bool:
        """Keeps a call that has run, if it can. `made` has each array that it allocated, with what makes another."""
        is_new = out is None and len(made) == 1 and results is made[0][0]
        is_out = results is out or (type(results) is type(out) is tuple and all(map(is_, results, out)))
        if not (is_new or is_out) or None in (key := self._keyed(args, out, results)[1]):
            return False
        if is_new:
            self._make = made[0][1]
        renewed(self.known, key, shortcut, KEPT_CALLS)
        return True

    def clear(self) -> None:
        self.known.clear()
        self._make = None

    def _keyed(self, args: tuple[Any, ...], out: Any, results: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Returns a call's arrays and numbers, and all that tells it from other calls."""
        leaves, describers = args + (out if type(out) is tuple else (results,)), self._describers
        key = [len(args), type(out)]
        for leaf in leaves:
            key.append(describers[type(leaf)](leaf))
        return leaves, tuple(key)
