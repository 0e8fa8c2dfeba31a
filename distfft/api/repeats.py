"""Prepared calls, kept for solvers that repeat a few on the same arrays, where preparing would rival the transform."""

from collections.abc import Hashable
from typing import Any, TypeVar

from distfft.api.binding import Expressions
from distfft.callbacks.expression import Expression
from distfft.geometry.dtypes import DType
from distfft.runtime.executor import Action

REMEMBERED = 32
Value = TypeVar("Value")
Fingerprints = tuple[Hashable, Hashable]  # of the load and the store callback


class CheckedArrays:
    """An input and an output that have passed the checks, and the calls that were prepared on them."""

    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype  # of the input
        self._by_structure: dict[Hashable, tuple[list[Action], Expressions]] = {}
        self._by_fingerprints: dict[Hashable, tuple[list[Action], list[tuple[Expression, list[Any]]]]] = {}

    def untraced(self, fingerprints: Fingerprints) -> list[Action] | None:
        """The call whose callbacks, if any, are certain to be the same."""
        actions, settings = self._by_fingerprints.get(fingerprints, (None, []))
        for expression, constants in settings:
            expression.constants = constants
        return actions

    def alike(self, fingerprints: Fingerprints, traced: Expressions) -> list[Action] | None:
        """The call with expressions of the same structure, which now takes these constants."""
        if (found := self._by_structure.get(_structure(traced))) is None:
            return None
        actions, kept = found
        settings = [
            (old, new.constants) for old, new in zip(kept.values(), traced.values(), strict=True) if old and new
        ]
        for expression, constants in settings:
            expression.constants = constants
        if None not in fingerprints:
            keep(self._by_fingerprints, fingerprints, (actions, settings))
        return actions

    def remember(self, actions: list[Action], traced: Expressions, fingerprints: Fingerprints) -> None:
        if not any(expression and expression.tables for expression in traced.values()):
            keep(self._by_structure, _structure(traced), (actions, traced))
        elif None not in fingerprints:  # the only tables are C++ callbacks' data
            keep(self._by_fingerprints, fingerprints, (actions, []))


def keep(recent: dict[Any, Value], key: Hashable, value: Value) -> Value:
    if len(recent) >= REMEMBERED:
        del recent[next(iter(recent))]
    recent[key] = value
    return value


def _structure(traced: Expressions) -> Hashable:
    return tuple(expression and tuple(expression.nodes) for expression in traced.values())
