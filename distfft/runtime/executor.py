"""What executors share. They take memory at the first transform, so a plan that is only inspected costs none."""

import itertools
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from distfft.geometry.box import Shape
from distfft.geometry.strides import round_up
from distfft.planner.steps import Arena, CallerBrick, Step, clipped
from distfft.runtime.backend import Binding
from distfft.runtime.report import report
from distfft.runtime.specification import PlanSpec
from distfft.transport.aborting import abort
from distfft.transport.communicator import Communicator

Bindings = dict[CallerBrick, Binding]


class Action(NamedTuple):
    phase: str | None  # under which the host's time for it is reported
    run: Callable[[], object]


class Executor(ABC):
    def __init__(self, spec: PlanSpec, communicator: Communicator) -> None:
        """Collective."""
        self.spec, self._communicator = spec, communicator
        self.remarks: list[str] = []
        self._allocated = False
        self._clipped: dict[tuple[bool, Shape], tuple[Step, ...]] = {}
        self._seconds: list[tuple[str, float]] = []

    def is_ready(self, inverse: bool) -> bool:
        return self._allocated

    @abstractmethod
    def make_ready(self, inverse: bool) -> None:
        """Collective."""

    @abstractmethod
    def prepare(self, inverse: bool, bindings: Bindings, upper: Shape) -> list[Action]:
        """Local. Does all that can fail, and changes none of the caller's data. `bindings` must outlive the run.

        `upper` is the space side's shape, in which batch axes may be shorter.
        """

    def prepare_filter(self, bindings: Bindings) -> list[Action]:
        """Likewise, once ready for the forward transform."""
        raise NotImplementedError

    def borrow(self, workspace: Any) -> None:
        """Local, once ready. Later calls work in these aligned bytes."""
        raise NotImplementedError

    def for_repeating(self, actions: list[Action], bindings: Bindings) -> list[Action] | None:
        """The prepared call in a form that can run again on the same arrays, after its constants have changed."""
        return None

    @abstractmethod
    def release(self) -> None: ...

    def synchronize(self) -> None:  # noqa: B027  (the host's work is done when it returns)
        """Waits for the work that has been issued."""

    def explain(self) -> str:
        return "\n".join([report(self.spec), *self.remarks])

    @property
    def workspace_bytes(self) -> int:
        return self.spec.workspace_bytes

    @property
    def gathers(self) -> str | None:
        """Why data that the caller has spread comes together on one worker."""
        return "only the one axis of a plain transform can be split" if self.spec.gathers else None

    def run(self, actions: Sequence[Action]) -> None:
        self._seconds = []
        try:
            for phase, action in actions:
                began = time.perf_counter()
                action()
                if phase:
                    self._seconds.append((phase, time.perf_counter() - began))
        except BaseException as error:
            if self._communicator.size > 1:
                abort(self._communicator.rank, error)
            raise

    def timings(self) -> dict[str, float]:
        phases: dict[str, float] = defaultdict(float)
        for phase, seconds in self._seconds:
            phases[phase] += seconds
        return dict(phases)

    def _steps(self, inverse: bool, upper: Shape | None = None) -> tuple[Step, ...]:
        steps = self.spec.schedule.inverse if inverse else self.spec.schedule.forward
        if upper is None or upper == self.spec.problem.shape:
            return steps
        if (inverse, upper) not in self._clipped:
            self._clipped[inverse, upper] = clipped(steps, upper)
        return self._clipped[inverse, upper]


def end_to_end(arenas: Mapping[Arena, int]) -> tuple[dict[Arena, int], int]:
    """Each arena's offset in one stretch of memory, and the size of that."""
    offsets = list(itertools.accumulate(map(round_up, arenas.values()), initial=0))
    return dict(zip(arenas, offsets, strict=False)), offsets[-1]
