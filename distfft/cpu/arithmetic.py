"""Complex arithmetic on vectors, for butterflies, in as few instructions and registers as possible.

A product with a constant emits nothing: the factor waits for the next sum, which takes it in one fused multiply-add.
Zeros vanish, so a real or a pruned butterfly is the complex one's formula.
"""

import math
from collections import deque
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from distfft.cpu.ir import Value

# Emits what a vector needs when it is first called, so that a load stands just before its use.
Load = Callable[[], Value]


class Term(NamedTuple):
    """A constant times a vector."""

    factor: float
    vector: Load
    number: int = 0  # of the sum that makes the vector

    def times(self, factor: float) -> "Term":
        return self._replace(factor=self.factor * factor)


class Sums:
    """Holds sums back until a result is asked for, so that each result can be stored before the next is begun."""

    def __init__(self) -> None:
        self._waiting: deque[Term] = deque()
        self._count = 0

    def add(self, *terms: Term) -> Term:
        """The factor that goes on waiting is 1 if either is, and else the larger."""
        other, kept = sorted(terms, key=lambda term: (abs(term.factor) == 1, round(abs(term.factor), 12), term.factor))
        if not other.factor:
            return kept
        ratio = other.factor / kept.factor

        @cache
        def total() -> Value:
            first, second = kept.vector(), other.vector()
            if math.isclose(abs(ratio), 1, rel_tol=1e-15):
                return first + second if ratio > 0 else first - second
            return first.function.intrinsic("fmuladd", second if ratio > 0 else -second, first.like(abs(ratio)), first)

        self._count += 1
        self._waiting.append(Term(kept.factor, total, self._count))
        return self._waiting[-1]

    def emit(self, term: Term) -> Value:
        """Emits the sums up to this term's, in the order in which they were written."""
        while self._waiting and self._waiting[0].number <= term.number:
            self._waiting.popleft().vector()
        vector = term.vector()
        if abs(term.factor) == 1:
            return vector if term.factor > 0 else -vector
        return vector * term.factor if term.factor else vector.like(0)


class Complex:
    def __init__(self, sums: Sums, real: Term, imag: Term) -> None:
        self._sums, self.real, self.imag = sums, real, imag

    def __add__(self, other: "Complex") -> "Complex":
        return Complex(self._sums, self._sums.add(self.real, other.real), self._sums.add(self.imag, other.imag))

    def __sub__(self, other: "Complex") -> "Complex":
        return self + other * -1

    def __mul__(self, constant: complex) -> "Complex":
        a, b, add = constant.real, constant.imag, self._sums.add
        return Complex(
            self._sums, add(self.real.times(a), self.imag.times(-b)), add(self.real.times(b), self.imag.times(a))
        )

    @property
    def number(self) -> int:
        return max(self.real.number, self.imag.number)

    def emit(self) -> tuple[Value, Value]:
        return self._sums.emit(self.real), self._sums.emit(self.imag)
