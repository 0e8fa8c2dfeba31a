"""The arithmetic of a small forward transform, on any values that write code, and its twiddles."""

import math
import operator
from collections.abc import Iterator, Sequence
from functools import cache, reduce
from typing import Protocol, Self, TypeVar

import numpy as np
from numpy.typing import NDArray


class Symbol(Protocol):
    def __add__(self, other: Self) -> Self: ...
    def __sub__(self, other: Self) -> Self: ...
    def __mul__(self, constant: complex) -> Self: ...


Value = TypeVar("Value", bound=Symbol)


def butterfly(inputs: Sequence[Value]) -> list[Value]:
    count, factors = len(inputs), prime_factors(len(inputs))
    if count <= 2:
        return list(inputs) if count == 1 else [inputs[0] + inputs[1], inputs[0] - inputs[1]]
    if len(factors) == 1:
        return _odd_prime(inputs)
    if (outer := factors[0] ** factors.count(factors[0])) < count:
        # Coprime factors need no twiddles, in Good and Thomas's order.
        inner = count // outer
        parts = [butterfly([inputs[(a * inner + b * outer) % count] for b in range(inner)]) for a in range(outer)]
        columns = [butterfly([part[k] for part in parts]) for k in range(inner)]
        return [columns[k % inner][k % outer] for k in range(count)]
    outer = 4 if count % 8 == 0 else factors[0]
    parts = [butterfly(inputs[start::outer]) for start in range(outer)]
    columns = [
        butterfly([part[k] * _root(start * k, count) if start * k else part[k] for start, part in enumerate(parts)])
        for k in range(count // outer)
    ]
    return [column[row] for row in range(outer) for column in columns]


@cache
def _root(exponent: int, count: int) -> complex:
    return complex(roots_of_unity(np.array(exponent), count))


def _odd_prime(inputs: Sequence[Value]) -> list[Value]:
    """Outputs k and -k share their products with the sums and differences of inputs j and -j."""
    count, half = len(inputs), range(1, len(inputs) // 2 + 1)
    sums, differences = zip(*((inputs[j] + inputs[-j], inputs[j] - inputs[-j]) for j in half), strict=True)
    outputs = [sum(sums, inputs[0])] * count
    roots = {k: [_root(k * j % count, count) for j in half] for k in half}
    # All cosines come before any sine, so that half as many values and constants need registers at a time.
    evens = {k: sum((value * root.real for value, root in zip(sums, roots[k], strict=True)), inputs[0]) for k in half}
    for k, even in evens.items():
        # With the largest sine first, a back end may leave that factor to the last sum.
        sines = sorted(zip(differences, roots[k], strict=True), key=lambda pair: -abs(pair[1].imag))
        odd = reduce(operator.add, (value * root.imag for value, root in sines)) * 1j
        outputs[k], outputs[-k] = even + odd, even - odd
    return outputs


@cache
def operations_in(radix: int) -> int:
    """About how many real operations a butterfly takes, where a product and a sum are one."""
    total = 0

    class Counted:
        def __add__(self, other: "Counted") -> "Counted":
            nonlocal total
            total += 2
            return self

        __sub__ = __add__

        def __mul__(self, constant: complex) -> "Counted":
            nonlocal total
            total += 4 * bool(constant.real and constant.imag)
            return self

    butterfly([Counted()] * radix)
    return total


def prime_factors(number: int) -> list[int]:
    """In rising order, each as often as it divides."""
    factors = []
    for factor in range(2, math.isqrt(number) + 1):
        while number % factor == 0:
            factors.append(factor)
            number //= factor
        if factor * factor > number:
            break
    return factors + [number] * (number > 1)


def divisors(number: int) -> list[int]:
    found = {1}
    for factor in prime_factors(number):
        found |= {each * factor for each in found}
    return sorted(found)


def smooth_lengths(least: int) -> list[int]:
    """Some lengths from `least` up that have only small factors."""
    return sorted({odd << (-(-least // odd) - 1).bit_length() for odd in (1, 3, 5, 7, 9, 15, 21, 25, 45, 75)})[:5]


@cache
def radices_of(points: int, largest: int) -> tuple[int, ...]:
    """The fewest stages, with radices as alike as possible."""
    return min(_factorings(points, largest), key=lambda radices: (len(radices), sum(radices))) or (1,)


def _factorings(number: int, largest: int) -> Iterator[tuple[int, ...]]:
    if number == 1:
        yield ()
    for radix in range(min(number, largest), 1, -1):
        if number % radix == 0:
            yield from ((radix, *rest) for rest in _factorings(number // radix, radix))


def roots_of_unity(exponents: NDArray[np.int64], length: int) -> NDArray[np.complex128]:
    """exp(-2 pi i exponents / length), reduced to the nearest quarter turn so that no digits are lost."""
    quarters = (8 * exponents + length) // (2 * length)
    rest = np.exp(-0.5j * np.pi * (4 * exponents - quarters * length) / length)
    return rest * np.array([1, -1j, -1, 1j])[quarters % 4]


def stage_twiddles(radix: int, done: int) -> NDArray[np.complex128]:
    """Of one stage of Stockham's method, a row for each input but the first. `done` is the earlier radices' product."""
    return roots_of_unity(np.outer(np.arange(1, radix), np.arange(done)), done * radix)
