"""Issues a call's launches as one graph, where the runtime has them. That costs the host less than a single launch.

A runner sees nothing of a call but its `Arguments`, so calls that recur with equal ones get a graph of their own, and
their runners are skipped. All other calls share one, whose arguments are brought up to date first.
"""

import itertools
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from distfft.gpu.device import TAPE, Device, Note, Tape
from distfft.gpu.vendor import GraphRuntime, OutOfMemoryError
from distfft.recent import recalled
from distfft.runtime.backend import Runner

# Making a graph costs about what it saves in this many calls, so that many come first.
CALLS_BEFORE_GRAPH = 8
# For each program. The oldest goes first.
KEPT_GRAPHS, KEPT_COUNTS = 32, 64


class Chain:
    """The work on a tape. Each run of launches is a graph, and a library's calls stay as they are between those."""

    def __init__(self, device: Device, notes: Sequence[Note]) -> None:
        self.functions = [note.function for note in notes]
        self._arguments: list[tuple[Any, ...] | None] = [note.arguments for note in notes]
        self._setters: list[Callable[..., None]] = []
        self.actions: list[Callable[[], object]] = []
        # Issues it all without entering the device, if that can be done. Returns whether it was.
        self.try_issuing: Callable[[], bool] = bool
        for are_launches, run in itertools.groupby(notes, lambda note: note.grid is not None):
            if are_launches and isinstance(device.runtime, GraphRuntime):
                launches = [(note.grid, note.arguments[0]) for note in run if note.grid]
                graph = device.runtime.new_graph(launches)
                device.when_dropped(self, graph.destroy)
                self._setters += [partial(graph.update, node) for node in range(len(launches))]
                self.actions.append(graph.launch)
                self.try_issuing = graph.try_launching if len(launches) == len(notes) else bool
                continue
            for note in run:
                self._setters.append(partial(_set_action, self.actions, len(self.actions), note.function))
                self.actions.append(partial(note.function, *note.arguments))

    def update(self, notes: Sequence[Note]) -> None:
        """Takes the arguments of a tape with the same functions."""
        for place, (_, arguments, _) in enumerate(notes):
            if arguments != self._arguments[place]:
                self._arguments[place] = None  # in case of an interruption
                self._setters[place](*arguments)
                self._arguments[place] = arguments


def _set_action(actions: list[Callable[[], object]], place: int, function: Any, *arguments: Any) -> None:
    actions[place] = partial(function, *arguments)


class Starter:
    """Starts consecutive passes on one device."""

    def __init__(self, device: Device, runners: Sequence[Runner]) -> None:
        self._device, self._runners, self._calls = device, runners, 0
        self._own: dict[Hashable, Chain] = {}
        self._shared: Chain | None = None
        self._seen: dict[Hashable, tuple[int, list[Note]]] = {}  # how often, and with what tape

    def forget(self) -> None:
        """For when the runners would now do something else with the same arguments."""
        self._own.clear()
        self._seen.clear()

    def start(self, arguments: Hashable) -> None:
        if (chain := self._own.get(arguments)) and chain.try_issuing():
            return
        with self._device:
            chain = chain or self._chain(arguments)
            for action in chain.actions if chain else ():
                action()

    def _chain(self, arguments: Hashable) -> Chain | None:
        """Runs the runners onto a tape. Returns its chain, or None if the work has been issued."""
        token = TAPE.set(tape := Tape())
        try:
            for runner in self._runners:
                runner(arguments)
        finally:
            TAPE.reset(token)
        self._calls += 1
        with suppress(OutOfMemoryError):
            if tape.is_open and (chain := self._own_chain(arguments, tape.notes) or self._shared_chain(tape.notes)):
                return chain
        tape.close()
        return None

    def _own_chain(self, arguments: Hashable, notes: list[Note]) -> Chain | None:
        """If the tapes of equal calls differ, a runner has a state of its own, and must always run."""
        count, earlier = self._seen.pop(arguments, (0, notes))
        if (count := count + 1 if notes == earlier else 0) >= CALLS_BEFORE_GRAPH:
            return recalled(self._own, arguments, partial(Chain, self._device, notes), KEPT_GRAPHS)
        recalled(self._seen, arguments, lambda: (count, notes), KEPT_COUNTS)
        return None

    def _shared_chain(self, notes: list[Note]) -> Chain | None:
        if self._shared and self._shared.functions == [note.function for note in notes]:
            self._shared.update(notes)
        else:
            self._shared = Chain(self._device, notes) if self._calls > CALLS_BEFORE_GRAPH else None
        return self._shared
