"""What a back end keeps of the programs that it has built for one pass."""

from collections.abc import Callable, Hashable
from typing import TypeVar

# Combinations of strides, types and callbacks.
KEPT_PROGRAMS = 16

Program = TypeVar("Program")


def recalled(recent: dict[Hashable, Program], key: Hashable, build: Callable[[], Program]) -> Program:
    program = recent[key] = recent.pop(key) if key in recent else build()
    if len(recent) > KEPT_PROGRAMS:
        del recent[next(iter(recent))]
    return program
