"""Issues the launches of calls that recur with the same addresses and numbers as one graph, where the runtime has them.

A runner sees nothing of a call but its `Arguments`, so a graph that is kept by them cannot be stale.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial

from distfft.codegen.cache import recalled
from distfft.gpu.device import TAPE, Device, Note
from distfft.gpu.vendor import GraphRuntime, OutOfMemoryError
from distfft.runtime.backend import Runner

# Making a graph costs about what it saves in this many calls, so that many come first.
CALLS_BEFORE_GRAPH = 6
# For each executor. The oldest goes first.
KEPT_GRAPHS, KEPT_COUNTS = 64, 256
Tape = list[Note | None]


class Graphs:
    """One executor's graphs, and its counts of the calls that have none yet."""

    def __init__(self) -> None:
        self._starts: dict[Hashable, list[Callable[[], object]]] = {}
        self._counts: dict[Hashable, tuple[int, Tape]] = {}
        self._numbers = itertools.count()

    def clear(self) -> None:
        self._starts.clear()
        self._counts.clear()

    def starter(self, device: Device, runners: Sequence[Runner]) -> Runner:
        """Returns what starts these within their device."""
        number, starts = next(self._numbers), self._starts

        def start(arguments: Hashable) -> None:
            if actions := starts.get(key := (number, arguments)):
                for action in actions:
                    action()
            else:
                self._start_each(device, runners, arguments, key)

        return start

    def _start_each(self, device: Device, runners: Sequence[Runner], arguments: Hashable, key: Hashable) -> None:
        """Two calls are taped. If they differ, a runner has a state of its own, and must always run."""
        count, earlier = self._counts.pop(key, (0, []))
        tape: Tape = []
        token = TAPE.set(tape if CALLS_BEFORE_GRAPH - 2 <= count < CALLS_BEFORE_GRAPH else None)
        try:
            for runner in runners:
                runner(arguments)
        finally:
            TAPE.reset(token)
        if tape and tape == earlier and all(tape):
            with suppress(OutOfMemoryError):
                recalled(self._starts, key, lambda: list(_actions(device, filter(None, tape))), KEPT_GRAPHS)
        else:
            recalled(self._counts, key, lambda: (count + 1, tape), KEPT_COUNTS)


def _actions(device: Device, notes: Iterable[Note]) -> Iterator[Callable[[], object]]:
    """A library's calls stay as they are, between the graphs."""
    runtime = device.runtime
    for are_launches, group in itertools.groupby(notes, lambda note: note.grid is not None):
        run = list(group)
        if are_launches and len(run) > 1 and isinstance(runtime, GraphRuntime):
            graph = runtime.new_graph([(note.grid, note.arguments[0]) for note in run if note.grid])
            device.when_dropped(launch := partial(runtime.launch_graph, graph), runtime.destroy_graph, graph)
            yield launch
        else:
            yield from (partial(note.function, *note.arguments) for note in run)
