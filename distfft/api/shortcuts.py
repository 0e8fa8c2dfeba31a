"""A lone worker's calls from one array to another that are like earlier ones, in as few of Python's steps as can be.

Each Python call on the way would add a twentieth to a small transform's time.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from threading import RLock
from typing import Any, NamedTuple

from numpy import may_share_memory, ndarray

from distfft.api.bricks import Context
from distfft.api.calls import Traces, Transform
from distfft.array_libraries import namespace_of
from distfft.fusion.active import TRACER
from distfft.recent import renewed
from distfft.runtime.backend import Restart, Shortcut
from distfft.runtime.executor import Executor
from distfft.runtime.replay import Packed, Replay

KEPT_CALLS = 64
# A call with callbacks gets a shortcut once it has come this often.
CALLS_BEFORE_SHORTCUT = 3


@dataclass(slots=True)
class Calls:
    """What all calls of a plan share."""

    lock: RLock  # since they work in the same memory, without the interpreter's lock
    last: tuple[Executor, bool]  # the last one's executor, and whether it had callbacks of the caller's


class Recurring(NamedTuple):
    """All that a call needs beside its arrays."""

    replay: Replay
    packed: Packed
    transform: Transform
    last: tuple[Executor, bool]  # for `Calls`


class Shortcuts:
    """A CPU's small calls, by their options. They keep none of the caller's arrays.

    Callbacks need only have the same nodes as before. Each call brings their numbers and tables afresh.
    """

    def __init__(self, context: Context, calls: Calls) -> None:
        self._communicator, self._calls = context.communicator, calls
        self.types: set[type] = set()  # of the inputs that may have one
        self.known: dict[Hashable, tuple[Shortcut, Callable[[], Any], tuple[Executor, bool], Any]] = {}
        self._counts: dict[Hashable, int] = {}

    def run(self, options: Hashable, x: Any, out: Any, traces: Traces = ()) -> Any:
        """Returns the result, or None if it has done nothing."""
        with self._calls.lock:
            if not (entry := self.known.get(options)) or not self._communicator.is_open or TRACER.get():
                return None
            shortcut, empty, last, clock = entry
            executor, run, out = last[0], shortcut.run, empty() if out is None else out
            if executor.is_running or not (_with_traces(run, executor, traces, x, out) if traces else run(x, out)):
                return None
            self._calls.last, executor.clock = last, clock
        return out

    def is_due(self, call: Hashable) -> bool:
        """Counts a call that has taken the long way, and says whether it should now get a shortcut."""
        renewed(self._counts, call, count := self._counts.get(call, 0) + 1, KEPT_CALLS)
        return count == CALLS_BEFORE_SHORTCUT

    def keep(self, options: Hashable, call: Recurring, x: Any, out: Any) -> bool:
        """Adds one for arrays like these, if the back end has any. Returns True, since it holds at any address."""
        earlier = self.known.get(options)
        if shortcut := call.replay.shortcut(call.packed, x, out, earlier and earlier[0]):
            entry = shortcut, call.transform.target.empty, call.last, (call.packed.program.phases, shortcut.stamps)
            renewed(self.known, options, entry, KEPT_CALLS)
            self.types.add(ndarray)
        return True

    def clear(self) -> None:
        self.known.clear()
        self._counts.clear()


def _with_traces(run: Callable[..., bool], executor: Executor, traces: Traces, x: Any, out: Any) -> bool:
    parameters = []
    for each in traces:
        parameters.append(each and executor.resources.pack(each))
        for table in each.tables if each else ():
            if type(out) is not ndarray or may_share_memory(table, out):
                return False
    return run(x, out, *parameters)


class Restarts:
    """A GPU's calls that have had these very addresses and callbacks before."""

    def __init__(self, context: Context, calls: Calls) -> None:
        self._communicator, self._calls, self._describers = context.communicator, calls, context.spec.backend.describers
        self.types: set[type] = set()  # apart from PyTorch's, which `torch.compile` must not follow here
        self.known: dict[Hashable, tuple[Restart, Recurring]] = {}

    def run(self, options: Hashable, x: Any, out: Any, is_new: bool = False) -> Any:
        """Returns `out`, or None if it has done nothing."""
        key = options, self._describers[type(x)](x), self._describers[type(out)](out)
        with self._calls.lock:
            found = self._communicator.is_open and not TRACER.get() and self.known.get(key)
            if not found or not found[0](() if is_new else (x, out)):
                return None
            self._calls.last = found[1].last
        return out

    def run_into_new(self, options: Hashable, make: Callable[[], Any], x: Any) -> Any:
        return self.run(options, x, make(), True)

    def keep(self, options: Hashable, call: Recurring, x: Any, out: Any) -> bool:
        """Adds one for these arrays. Returns False, since others will need their own."""
        key = options, self._describers[type(x)](x), self._describers[type(out)](out)
        renewed(self.known, key, (call.replay.restarter(call.packed, x, out), call), KEPT_CALLS)
        if namespace_of(x) != "torch":
            self.types.add(type(x))
        return False

    def clear(self) -> None:
        self.known.clear()
