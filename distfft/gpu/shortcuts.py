"""A transform on one GPU, in as few of Python's steps as its checks allow."""

from collections.abc import Callable, Hashable
from time import perf_counter
from typing import Any

from distfft.gpu.arrays import DeviceArray
from distfft.gpu.graphs import KEPT_GRAPHS
from distfft.gpu.interop import DESCRIBERS, locate
from distfft.gpu.memory import count_write
from distfft.gpu.passes import Arguments
from distfft.recent import recalled
from distfft.runtime.backend import Runner
from distfft.runtime.memory import Distances


class Shortcut:
    """Implements `runtime.backend.Shortcut`, for calls in the default stream."""

    def __init__(self, may_start: Callable[[], bool]) -> None:
        self._may_start, self.stamps = may_start, (0.0, 0.0)
        self._cases: dict[Hashable, tuple[Runner, Distances, tuple[int, ...], Any]] = {}
        # The cases of recent pairs of arrays, with their arguments.
        self._bound: dict[Hashable, tuple[Runner, Arguments]] = {}

    def add(self, runner: Runner, arguments: Arguments, x: Any, out: Any, meeting: Distances) -> None:
        facts, (source, target) = locate((x, out))
        case = runner, meeting, arguments.addresses[2:], arguments.parameters
        recalled(self._cases, (facts, source == target), lambda: case)

    def run(self, x: Any, out: Any) -> bool:
        key = DESCRIBERS[type(x)](x), DESCRIBERS[kind := type(out)](out)
        if not (bound := self._bound.get(key) or self._bind(key, x, out)) or not self._may_start():
            return False
        count_write(out.storage.owner if kind is DeviceArray else out)
        began = perf_counter()
        bound[0](bound[1])
        self.stamps = began, perf_counter()
        return True

    def _bind(self, key: Hashable, x: Any, out: Any) -> tuple[Runner, Arguments] | None:
        facts, addresses = locate((x, out))
        if not facts or not (case := self._cases.get((facts, addresses[0] == addresses[1]))):
            return None
        (source, target), (runner, (low, high), own, parameters) = addresses, case
        if source != target and low < target - source < high:
            return None
        return recalled(
            self._bound, key, lambda: (runner, Arguments((source, target, *own), parameters, 0)), KEPT_GRAPHS
        )
