"""A transform on one GPU, in as few of Python's steps as its checks allow."""

from collections.abc import Callable, Hashable
from time import perf_counter
from typing import Any

from distfft.gpu.arrays import DeviceArray
from distfft.gpu.interop import locate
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

    def add(self, runner: Runner, arguments: Arguments, x: Any, out: Any, meeting: Distances) -> None:
        facts, (source, target) = locate((x, out))
        case = runner, meeting, arguments.addresses[2:], arguments.parameters
        recalled(self._cases, (facts, source == target), lambda: case)

    def run(self, x: Any, out: Any) -> bool:
        facts, addresses = locate((x, out))
        if not facts:
            return False
        source, target = addresses
        if not (case := self._cases.get((facts, source == target))):
            return False
        runner, (low, high), own, parameters = case
        if (source != target and low < target - source < high) or not self._may_start():
            return False
        count_write(out.storage.owner if type(out) is DeviceArray else out)
        began = perf_counter()
        runner(tuple.__new__(Arguments, ((source, target, *own), parameters, 0)))
        self.stamps = began, perf_counter()
        return True
