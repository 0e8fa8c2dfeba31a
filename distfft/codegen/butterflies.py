"""The arithmetic of a small forward transform, on values that write code, and the choice of radices."""

import itertools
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
    count = len(inputs)
    if count <= 2:
        return list(inputs) if count == 1 else [inputs[0] + inputs[1], inputs[0] - inputs[1]]
    outer = next(factor for factor in itertools.chain([4] * (count > 4), range(2, count + 1)) if count % factor == 0)
    if outer == count:
        return _odd_prime(inputs)
    parts = [butterfly(inputs[start::outer]) for start in range(outer)]
    columns = [
        butterfly([part[k] * _root(start * k, count) if start * k else part[k] for start, part in enumerate(parts)])
        for k in range(count // outer)
    ]
    return [column[row] for row in range(outer) for column in columns]


def _root(exponent: int, count: int) -> complex:
    return complex(roots_of_unity(np.array(exponent), count))


def _odd_prime(inputs: Sequence[Value]) -> list[Value]:
    """Outputs k and -k share their products with the sums and differences of inputs j and -j."""
    count, half = len(inputs), range(1, len(inputs) // 2 + 1)
    sums, differences = [inputs[j] + inputs[-j] for j in half], [inputs[j] - inputs[-j] for j in half]
    outputs = [sum(sums, inputs[0])] * count
    for k in half:
        roots = [_root(k * j, count) for j in half]
        even = sum((value * root.real for value, root in zip(sums, roots, strict=True)), inputs[0])
        odd = reduce(operator.add, (value * root.imag for value, root in zip(differences, roots, strict=True))) * 1j
        outputs[k], outputs[-k] = even + odd, even - odd
    return outputs


def prime_factors(number: int, largest: int) -> list[int] | None:
    """None if one exceeds `largest`."""
    factors = []
    for factor in range(2, largest + 1):
        while number % factor == 0:
            factors.append(factor)
            number //= factor
    return factors if number == 1 else None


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
