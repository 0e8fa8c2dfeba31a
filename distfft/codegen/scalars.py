"""Numbers in generated code, so that a formula is written once in Python for the CPU and for GPUs.

Arithmetic on a `Number` asks its `Target` to write one primitive operation: LLVM's instructions, or C++.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from distfft.geometry.dtypes import DType

BOOL = np.dtype(np.bool_)
Numbers = Sequence["Number"]


class Target(Protocol):
    """Writes code. Halves occur only in `cast` to and from single precision, in `view` and in `where`."""

    def literal(self, dtype: DType, number: float) -> Any:
        """Returns the code for a number that is known now."""

    def primitive(self, op: str, dtype: DType, args: Numbers) -> Any:
        """Writes one operation whose result has `dtype`, and returns its code.

        The operations are C's operators `+ - * / % & | ^ << >> < <= ==`, where integers wrap; `negative`; `where`;
        `cast`; `view`, which keeps the bits; `fma`, which need not fuse; and functions of <math.h> by their names.
        """

    def only_if(self, condition: "Number", compute: Callable[[], Numbers]) -> Numbers:
        """Writes `compute` under a branch. Its results mean nothing where the condition is false."""

    def iterate(self, state: Numbers, goes_on: Callable[..., "Number"], step: Callable[..., Numbers]) -> Numbers:
        """Writes `while goes_on(*state): state = step(*state)`, and returns the last state."""


class Number:
    """A real number, an integer or a bool. A Python number beside it takes its type."""

    __slots__ = ("code", "dtype", "known", "target")

    def __init__(self, target: Target, dtype: DType, code: Any, known: float | None = None) -> None:
        self.target, self.dtype, self.code, self.known = target, dtype, code, known

    def like(self, other: "Operand") -> "Number":
        return other if isinstance(other, Number) else literal(self.target, self.dtype, other)

    def apply(self, op: str, *others: "Operand", to: DType | None = None) -> "Number":
        """Writes a primitive with this as its first operand. The result has this type, unless `to` gives another."""
        dtype = self.dtype if to is None else to
        return Number(self.target, dtype, self.target.primitive(op, dtype, (self, *map(self.like, others))))

    def view(self, kind: str) -> "Number":
        """Returns the same bits as a signed integer (i), an unsigned one (u) or a float (f)."""
        return self if kind == self.dtype.kind else self.apply("view", to=np.dtype(f"{kind}{self.dtype.itemsize}"))

    def __add__(self, other: "Operand") -> "Number":
        return self.apply("+", other)

    def __sub__(self, other: "Operand") -> "Number":
        return self.apply("-", other)

    def __rsub__(self, other: float) -> "Number":
        return self.like(other) - self

    def __mul__(self, other: "Operand") -> "Number":
        return self.apply("*", other)

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: "Operand") -> "Number":
        return self.apply("/", other)

    def __rtruediv__(self, other: float) -> "Number":
        return self.like(other) / self

    def __neg__(self) -> "Number":
        return self.apply("negative") if self.dtype.kind == "f" else 0 - self

    def __abs__(self) -> "Number":
        if self.dtype.kind == "f":
            return self.apply("fabs")
        return where(self < 0, -self, self) if self.dtype.kind == "i" else self

    def __and__(self, other: "Operand") -> "Number":
        return self.apply("&", other)

    def __or__(self, other: "Operand") -> "Number":
        return self.apply("|", other)

    def __xor__(self, other: "Operand") -> "Number":
        return self.apply("^", other)

    def __invert__(self) -> "Number":
        return self ^ (True if self.dtype == BOOL else -1 if self.dtype.kind == "i" else np.iinfo(self.dtype).max)

    def __lt__(self, other: "Operand") -> "Number":
        return self.apply("<", other, to=BOOL)

    def __le__(self, other: "Operand") -> "Number":
        return self.apply("<=", other, to=BOOL)

    def __gt__(self, other: "Operand") -> "Number":
        return self.like(other) < self

    def __ge__(self, other: "Operand") -> "Number":
        return self.like(other) <= self

    def equals(self, other: "Operand") -> "Number":
        return self.apply("==", other, to=BOOL)

    def with_sign(self, source: "Operand") -> "Number":
        return self.apply("copysign", source)

    def is_nan(self) -> "Number":
        return ~self.equals(self)

    def is_inf(self) -> "Number":
        return abs(self).equals(np.inf) if self.dtype.kind == "f" else self.is_nan()

    def is_finite(self) -> "Number":
        return abs(self) < np.inf if self.dtype.kind == "f" else self.equals(self)


Operand = Number | float


class Complex:
    """A complex number, with NumPy's arithmetic."""

    __slots__ = ("im", "re")

    def __init__(self, re: Number, im: Operand = 0) -> None:
        self.re, self.im = re, re.like(im)

    def __add__(self, other: "Complex") -> "Complex":
        return Complex(self.re + other.re, self.im + other.im)

    def __sub__(self, other: "Complex") -> "Complex":
        return Complex(self.re - other.re, self.im - other.im)

    def __neg__(self) -> "Complex":
        return Complex(-self.re, -self.im)

    def __mul__(self, other: "Complex") -> "Complex":
        # A real factor's zero takes part too: it decides the sign of a zero, and so the side of a branch cut.
        return Complex(
            self.re.apply("fma", other.re, -(self.im * other.im)), self.re.apply("fma", other.im, self.im * other.re)
        )

    def __truediv__(self, other: "Complex") -> "Complex":
        """Divides through by the divisor's larger part, which avoids overflow (Smith's method)."""
        if other.im.known == 0:
            ratio, size = other.im.with_sign(other.re), other.re
            top = Complex(self.re + self.im * ratio, self.im - self.re * ratio)
        else:
            wide = abs(other.re) >= abs(other.im)
            large, small = where(wide, other.re, other.im), where(wide, other.im, other.re)
            ratio = small / large
            size, re, im = large + small * ratio, self.re * ratio, self.im * ratio
            top = where(wide, Complex(self.re + im, self.im - re), Complex(re + self.im, im - self.re))
        by_zero = other.is_zero()
        return where(by_zero, self, top).scaled(1 / where(by_zero, 0, size))

    def __abs__(self) -> Number:
        return self.re.apply("hypot", self.im)

    def __lt__(self, other: "Complex") -> Number:
        return self._is_left_of(other) | self.re.equals(other.re) & (self.im < other.im)

    def __le__(self, other: "Complex") -> Number:
        return self._is_left_of(other) | self.re.equals(other.re) & (self.im <= other.im)

    def _is_left_of(self, other: "Complex") -> Number:
        return (self.re < other.re) & ~self.im.is_nan() & ~other.im.is_nan()

    def equals(self, other: "Complex") -> Number:
        return self.re.equals(other.re) & self.im.equals(other.im)

    def scaled(self, factor: Operand) -> "Complex":
        return Complex(self.re * factor, self.im * factor)

    def swapped(self) -> "Complex":
        return Complex(self.im, self.re)

    def is_zero(self) -> Number:
        return self.re.equals(0) & self.im.equals(0)

    def is_nan(self) -> Number:
        return self.re.is_nan() | self.im.is_nan()

    def is_inf(self) -> Number:
        return self.re.is_inf() | self.im.is_inf()

    def is_finite(self) -> Number:
        return self.re.is_finite() & self.im.is_finite()


Scalar = Number | Complex
S = TypeVar("S", Number, Complex)


def literal(target: Target, dtype: DType, number: float) -> Number:
    return Number(target, dtype, target.literal(dtype, number), number)


def parts(value: Scalar) -> Numbers:
    return (value.re, value.im) if isinstance(value, Complex) else (value,)


def from_parts(numbers: Numbers) -> Any:
    return Complex(*numbers) if len(numbers) == 2 else numbers[0]


def where(condition: Number, chosen: S | float, otherwise: S | float) -> S:
    """Picks one of two values that are both computed. A Python number may stand for one of two real ones."""
    first: Any = chosen
    second: Any = otherwise
    if isinstance(first, Complex):
        return from_parts([where(condition, first.re, second.re), where(condition, first.im, second.im)])
    model = first if isinstance(first, Number) else second
    return from_parts([condition.apply("where", model.like(first), model.like(second), to=model.dtype)])


def rarely(condition: Number, compute: Callable[[], S], otherwise: S) -> S:
    """Like `where`, but the first value is computed only when it is needed."""
    return where(condition, _only_if(condition, compute), otherwise)


def either(condition: Number, compute: Callable[[], S], otherwise: Callable[[], S]) -> S:
    """Like `where`, but each value is computed only when it is needed."""
    return rarely(condition, compute, _only_if(~condition, otherwise))


def _only_if(condition: Number, compute: Callable[[], S]) -> S:
    return from_parts(condition.target.only_if(condition, lambda: parts(compute())))
