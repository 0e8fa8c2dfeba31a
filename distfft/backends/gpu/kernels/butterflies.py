"""Straight-line C++ for the forward transform of a few values in registers."""

import itertools
from functools import cache

import numpy as np

from distfft.backends.roots import roots_of_unity


def prime_factors(number: int, largest: int) -> list[int] | None:
    """None if one exceeds `largest`."""
    factors = []
    for factor in range(2, largest + 1):
        while number % factor == 0:
            factors.append(factor)
            number //= factor
    return factors if number == 1 else None


@cache
def butterfly_source(radix: int) -> str:
    """Defines `butterfly(Value (&v)[radix])`."""
    writer = _Writer()
    outputs = writer.transform([writer.value(f"v[{number}]") for number in range(radix)])
    lines = writer.lines + [f"v[{number}] = {name};" for number, name in enumerate(outputs)]
    return f"INLINE void butterfly(Value (&v)[{radix}]) {{\n    " + "\n    ".join(lines) + "\n}"


class _Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []

    def value(self, formula: str) -> str:
        self.lines.append(f"const Value t{len(self.lines)} = {formula};")
        return f"t{len(self.lines) - 1}"

    def transform(self, inputs: list[str]) -> list[str]:
        count = len(inputs)
        if count <= 2:
            return inputs if count == 1 else [self.value(f"{inputs[0]} {sign} {inputs[1]}") for sign in "+-"]
        outer = next(
            factor for factor in itertools.chain([4] * (count > 4), range(2, count + 1)) if count % factor == 0
        )
        if outer == count:
            return self._odd_prime(inputs)
        parts = [self.transform(inputs[start::outer]) for start in range(outer)]
        columns = [
            self.transform([self._turned(part[k], start * k, count) for start, part in enumerate(parts)])
            for k in range(count // outer)
        ]
        return [column[row] for row in range(outer) for column in columns]

    def _turned(self, name: str, exponent: int, count: int) -> str:
        if 4 * exponent % count == 0:
            return ["{}", "over_i({})", "(-{})", "times_i({})"][4 * exponent // count % 4].format(name)
        root = complex(roots_of_unity(np.array(exponent), count))
        return self.value(f"{name} * Value{{Real({root.real!r}), Real({root.imag!r})}}")

    def _odd_prime(self, inputs: list[str]) -> list[str]:
        """Outputs k and -k share their products with the sums and differences of inputs j and -j."""
        count, half = len(inputs), range(1, len(inputs) // 2 + 1)
        sums, differences = ([self.value(f"{inputs[j]} {sign} {inputs[-j]}") for j in half] for sign in "+-")
        outputs = [self.value(" + ".join([inputs[0], *sums]))] * count
        for k in half:
            roots = roots_of_unity(k * np.array(half), count).tolist()
            cosines = (f"{name} * Real({root.real!r})" for name, root in zip(sums, roots, strict=True))
            sines = (f"{name} * Real({root.imag!r})" for name, root in zip(differences, roots, strict=True))
            even, odd = self.value(" + ".join([inputs[0], *cosines])), self.value(f"times_i({' + '.join(sines)})")
            outputs[k], outputs[-k] = self.value(f"{even} + {odd}"), self.value(f"{even} - {odd}")
        return outputs
