"""What the sweep asks of an FFT library: to transform a group of contiguous lines, called from native code."""

from dataclasses import dataclass
from typing import Protocol

from distfft.planner.problem import Operation


@dataclass(frozen=True)
class LineGroup:
    """`count` lines that start `pitch` bytes apart, in both the input and the output."""

    operation: Operation
    count: int
    pitch: int


class LineTransform(Protocol):
    """`function` is the address of `int64 f(handle, input, output)`, which returns 0 on success."""

    function: int
    handle: int

    def failure(self, status: int) -> BaseException: ...


class Engine(Protocol):
    name: str
    # One call should get at least this many points, to hide its overhead.
    points_per_call: int
    # Whether the output may be the input itself, which is then the faster way.
    works_in_place: bool

    def plan(self, group: LineGroup) -> LineTransform: ...
