"""Straight-line C++ for the body of a loop, written by doing arithmetic on symbols.

What depends on a counter is given as a column, with an entry for each count `j`, and becomes a formula or a table.
"""

import copy
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distfft.geometry.partition import Integers

Mask = NDArray[np.bool_]
# A column with more straight pieces than this is taken at even and at odd `j` apart.
MOST_PIECES = 4


class Tables:
    """A kernel's complex constants, each table once."""

    def __init__(self) -> None:
        self.values: list[NDArray[Any]] = [np.zeros(0, complex)]
        self._starts: dict[bytes, int] = {}

    def start_of(self, table: NDArray[Any]) -> int:
        if (key := table.tobytes()) not in self._starts:
            self._starts[key] = sum(map(len, self.values))
            self.values.append(table)
        return self._starts[key]


class Body:
    """Fetches come first, then the other reads. Each write follows once its value is known, which frees registers."""

    def __init__(self, tables: Tables) -> None:
        self.counter, self.j, self.zero = "j", np.arange(1), Real(self, None)
        self._tables, self._numbers, self._reads = tables, dict[str, int](), [0]
        self._columns: list[Integers] = []
        self._fetches: list[int] = []
        self._writes: list[tuple[int, str]] = []

    def along(self, counter: str, count: int) -> "Body":
        """The same body, with columns that go by that counter of its loop."""
        view = copy.copy(self)
        view.counter, view.j, view._columns = counter, np.arange(count), []
        return view

    def covering(self, column: Integers) -> Integers:
        """The first column asked about that has all of this one's entries, so that a complex number is read once."""
        self._columns.append(column)
        return next(each for each in self._columns if ((each == column) | (column < 0)).all())

    def let(self, formula: str) -> str:
        """Returns a variable that holds it."""
        return f"t{self._numbers.setdefault(formula, len(self._numbers))}"

    def read(self, formula: str) -> str:
        name = self.let(formula)
        self._reads.append(int(name[1:]) + 1)
        return name

    def fetch(self, formula: str) -> str:
        """Reads global memory. A compiler moves no load above a callback's branch, so each would wait for the last."""
        name = self.read(formula)
        self._fetches.append(int(name[1:]))
        return name

    def write(self, statement: str, value: object) -> None:
        self._writes.append((max(_variables(str(value)), default=0), statement))

    def lines(self) -> Iterator[str]:
        left = dict(enumerate(self._numbers))

        def defined(numbers: Iterable[int]) -> Iterator[str]:
            for number in numbers:
                if formula := left.pop(number, None):
                    yield from defined(_variables(formula))
                    yield f"const auto t{number} = {formula};"

        yield from defined([*self._fetches, *range(max(self._reads))])
        for _, statement in sorted(self._writes):
            yield from defined(_variables(statement))
            yield statement

    def real(self, formula: str) -> "Real":
        return Real(self, self.let(formula))

    def value(self, formula: str) -> "Value":
        name = self.read(formula)
        return Value(Real(self, f"{name}.re"), Real(self, f"{name}.im"))

    def looked_up(self, table: NDArray[Any], index: str = "") -> "Value":
        return self.value(
            f"((const Complex<Scalar>*)a.twiddles)[{self._tables.start_of(table)} + {index or self.counter}]"
        )

    def index(self, column: Integers) -> str:
        """Negative entries may come out as anything."""
        return self.let(_formula(self.counter, column))

    def condition(self, mask: Mask) -> str:
        edges = np.flatnonzero(mask[1:] != mask[:-1]) + 1
        if len(edges) >= MOST_PIECES:
            return self.index(mask.astype(np.int64))
        return self.let(" ^ ".join([str(int(mask[0])), *(f"({self.counter} >= {edge})" for edge in edges)]))

    def where(self, mask: Mask, chosen: "Real", other: "Real") -> "Real":
        if mask.all() or not mask.any():
            return chosen if mask[0] else other
        return self.real(f"{self.condition(mask)} ? {chosen} : {other}")

    def scaled(self, real: "Real", column: NDArray[np.float64]) -> "Real":
        """For a column of few different numbers."""
        last, *others = np.unique(column).tolist()
        choices = "".join(f"{self.condition(column == each)} ? Scalar({each!r}) : " for each in others)
        return real * (self.real(f"{choices}Scalar({last!r})") if others else last)


def _variables(text: str) -> list[int]:
    return sorted(map(int, re.findall(r"\bt(\d+)", text)))


def _formula(variable: str, column: Integers) -> str:
    points, pieces = np.flatnonzero(column >= 0), list[str]()
    while len(points) and len(pieces) < MOST_PIECES:
        known = column[points]
        slope = (known[1] - known[0]) // (points[1] - points[0]) if len(points) > 1 else 0
        start = known[0] - slope * points[0]
        points = points[np.logical_or.accumulate(known != start + slope * points)]
        line = f"{start} + {slope} * {variable}"
        pieces.append(f"{variable} < {points[0]} ? {line} : " if len(points) else line)
    if len(points):
        even, odd = (_formula(f"({variable} >> 1)", column[parity::2]) for parity in (0, 1))
        return f"{variable} & 1 ? ({odd}) : ({even})"
    return "".join(pieces) or "0"


@dataclass(frozen=True, slots=True)
class Real:
    """A variable, its negative, or zero. Signs and zeros cost nothing."""

    body: Body
    name: str | None
    negated: bool = False

    def __str__(self) -> str:
        return "-" * self.negated + self.name if self.name else "Part{}"

    def __neg__(self) -> "Real":
        return Real(self.body, self.name, not self.negated)

    def __add__(self, other: "Real") -> "Real":
        if not (self.name and other.name):
            return self if self.name else other
        sign = "+" if self.negated == other.negated else "-"
        return Real(self.body, self.body.let(f"{self.name} {sign} {other.name}"), self.negated)

    def __sub__(self, other: "Real") -> "Real":
        return self + -other

    def __mul__(self, factor: "Real | float") -> "Real":
        if not self.name or factor == 0:
            return self.body.zero
        if not isinstance(factor, Real):
            if abs(factor) == 1:
                return self if factor > 0 else -self
            factor = Real(self.body, f"Scalar({abs(factor)!r})", factor < 0)
        return replace(self.body.real(f"{self.name} * {factor.name}"), negated=self.negated != factor.negated)


@dataclass(frozen=True, slots=True)
class Value:
    """A complex number."""

    re: Real
    im: Real

    @classmethod
    def paired(cls, reals: Sequence[Real]) -> list["Value"]:
        return list(map(cls, reals[::2], reals[1::2]))

    def __str__(self) -> str:
        return f"Value{{{self.re}, {self.im}}}"

    def __add__(self, other: "Value") -> "Value":
        return Value(self.re + other.re, self.im + other.im)

    def __sub__(self, other: "Value") -> "Value":
        return Value(self.re - other.re, self.im - other.im)

    def __mul__(self, factor: "Value | complex") -> "Value":
        if isinstance(factor, Value):
            return self._times(factor.re, factor.im)
        if np.isclose(abs(factor.real), abs(factor.imag), rtol=4e-16, atol=0) and abs(factor.real) not in (0, 1):
            return self._times(1, round(factor.imag / factor.real)) * factor.real
        return self._times(factor.real, factor.imag)

    def _times(self, re: Real | float, im: Real | float) -> "Value":
        return Value(self.re * re - self.im * im, self.re * im + self.im * re)

    @property
    def conjugate(self) -> "Value":
        return Value(self.re, -self.im)

    @property
    def exchanged(self) -> "Value":
        """An inverse transform is a forward one with the parts exchanged on the way in and out."""
        return Value(self.im, self.re)
