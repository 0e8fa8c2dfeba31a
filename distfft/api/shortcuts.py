"""A lone CPU worker's small calls that are like earlier ones, and take the back end's shortcut.

Callbacks need only have the same nodes as before. Each call brings their numbers and tables afresh.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from numpy import may_share_memory, ndarray

from distfft.api.calls import Traces, Transform
from distfft.recent import renewed
from distfft.runtime.backend import Shortcut
from distfft.runtime.executor import Executor
from distfft.runtime.replay import Packed, Replay

KEPT_CALLS = 64
# A call with callbacks gets a shortcut once it has come this often.
CALLS_BEFORE_SHORTCUT = 3


class _Entry(NamedTuple):
    shortcut: Shortcut
    empty: Callable[[], Any]  # makes a result
    executor: Executor
    phases: list[list[str]]


class Shortcuts:
    """One plan's, by the options of their calls. They keep none of the caller's arrays."""

    def __init__(self) -> None:
        self.known: dict[Hashable, _Entry] = {}
        self._counts: dict[Hashable, int] = {}

    def run(self, options: Hashable, x: Any, out: Any, traces: Traces = ()) -> Any:
        """Returns the result, or None if it has done nothing. The caller holds the plan's lock."""
        if not (entry := self.known.get(options)):
            return None
        (shortcut, empty, executor, phases), parameters = entry, []
        for each in traces:
            parameters.append(each and executor.resources.pack(each))
            for table in each.tables if each and type(out) is ndarray else ():
                if may_share_memory(table, out):
                    return None
        if executor.is_running or not shortcut.run(x, result := empty() if out is None else out, *parameters):
            return None
        executor.clock = phases, shortcut.stamps
        return result

    def is_due(self, call: Hashable) -> bool:
        """Counts a call that has taken the long way, and says whether it should now get a shortcut."""
        renewed(self._counts, call, count := self._counts.get(call, 0) + 1, KEPT_CALLS)
        return count == CALLS_BEFORE_SHORTCUT

    def keep(self, options: Hashable, transform: Transform, replay: Replay, packed: Packed, x: Any, out: Any) -> None:
        """Adds one for arrays like these, if the back end has any."""
        earlier = self.known.get(options)
        if shortcut := replay.shortcut(packed, x, out, earlier and earlier.shortcut):
            entry = _Entry(shortcut, transform.target.empty, transform.executor, packed.program.phases)
            renewed(self.known, options, entry, KEPT_CALLS)
