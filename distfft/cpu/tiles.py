"""Turns the work on one tile into a list of steps between slots of scratch memory.

A slot holds one vector: the same real number of several neighbouring lines. A value is an array of slot numbers, so
reordering, truncating, padding with zeros and a transform's direction only change that array, and cost nothing.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distfft.codegen import lowering
from distfft.codegen.butterflies import divisors, operations_in, prime_factors, roots_of_unity, smooth_lengths
from distfft.cpu.bodies import ROTATION, Body, Butterfly, RealButterfly, RealSplit
from distfft.cpu.steps import Step, with_rotations_joined
from distfft.geometry.dtypes import parts_in
from distfft.geometry.partition import Integers
from distfft.planner.problem import Operation

# The first pair of slots is always zero.
ZERO_SLOTS = 2
LARGEST_RADIX, LARGEST_PRIME_RADIX = 20, 31
# In vector operations for each element: a step's loads and stores, and a complex product.
STEP_COST, PRODUCT_COST = 12.0, 4.0


class Method(NamedTuple):
    """How to do a complex transform, and its cost for each element."""

    cost: float
    name: str
    size: int = 0  # the first factor, or Bluestein's padded length


class Tile:
    def __init__(self, registers: int) -> None:
        self.steps: list[Step] = []
        self.slot_count, self._registers = ZERO_SLOTS, registers

    def allocate(self, shape: Sequence[int]) -> Integers:
        first, count = self.slot_count, math.prod(shape)
        self.slot_count += count + count % 2
        return np.arange(first, first + count).reshape(shape)

    def add(
        self, body: Body, reads: Integers, constants: NDArray[Any] | None = None, shared: bool | None = None
    ) -> Integers:
        """Appends a step on pairs of slots, in place where that is safe, and returns where its results lie.

        A slot that is read twice must outlast the step. `shared` says whether one is, apart from those in one turn.
        """
        pairs, shared = reads.reshape(-1, 2), _has_repeats(reads) if shared is None else shared
        fresh = (pairs < ZERO_SLOTS).any(axis=1) | shared
        writes = pairs.copy()
        writes[fresh] = self.allocate((int(fresh.sum()), 2))
        self.steps.append(Step(body, reads.reshape(len(reads), -1), writes.reshape(len(reads), -1), constants))
        return writes.reshape(reads.shape)

    def transform(self, value: Integers, position: int, operation: Operation) -> Integers:
        """Transforms a value along one of its axes. Its last axis holds the parts of an element, one or two."""
        lines = np.moveaxis(value, position, -2 if operation.is_fourier else -1)
        outer = lines.shape[: -2 if operation.is_fourier else -1]
        first = len(self.steps)
        reals = self._through(lines.reshape(math.prod(outer), -1), lowering.outline(operation))
        self.steps[first:] = with_rotations_joined(self.steps[first:], reals)
        if operation.is_fourier:
            return np.moveaxis(reals.reshape(*outer, operation.length_out, -1), -2, position)
        return np.moveaxis(reals.reshape(*outer, -1), -1, position)

    def _through(self, reals: Integers, steps: Sequence[lowering.Step | lowering.OddReal]) -> Integers:
        for step in steps:
            reals = self._lowered(reals, step).reshape(len(reals), -1)
        return reals

    def _lowered(self, reals: Integers, step: lowering.Step | lowering.OddReal) -> Integers:
        if isinstance(step, lowering.Pick):
            return np.where(step.indices == lowering.ZERO, np.arange(len(step.indices)) % 2, reals[:, step.indices])
        if isinstance(step, lowering.OddReal):
            return self._odd_real(reals, step)
        lines = reals.reshape(len(reals), -1, 2)
        if isinstance(step, lowering.Rotate):
            return self._rotate(lines, step)
        if isinstance(step, lowering.RealSplit):
            return self._split(lines, step)
        return _reversed(self._dft(lines)) if step.inverse else self._dft(lines)

    def _rotate(self, lines: Integers, step: lowering.Rotate) -> Integers:
        matrices = np.tile(step.matrices.reshape(-1, 4), (len(lines), 1))
        return self.add(ROTATION, lines.reshape(-1, 2), matrices).reshape(lines.shape)

    def _multiply(self, lines: Integers, factors: NDArray[np.complex128]) -> Integers:
        return self._rotate(lines, lowering.products(factors))

    def _split(self, lines: Integers, step: lowering.RealSplit) -> Integers:
        low = np.arange(step.half // 2 + 1)
        high, weights = step.half - low, step.weights(len(low))
        turns = np.stack([lines[:, low], lines[:, high % lines.shape[1]]], axis=2)
        constants = np.tile(np.column_stack([weights.real, weights.imag, low > 0]), (len(lines), 1))
        body = RealSplit(step.gain, step.inverse)
        writes = self.add(body, turns.reshape(-1, 2, 2), constants, _has_repeats(lines)).reshape(turns.shape)
        if not step.inverse:
            writes[:, 0, 1] = self.allocate((len(lines), 2))  # for the Nyquist mode; the step's table is a view
        result = np.empty((len(lines), step.half + 1, 2), np.int64)
        result[:, high], result[:, low] = writes[:, :, 1], writes[:, :, 0]
        return result[:, : step.half + (not step.inverse)]

    def _odd_real(self, reals: Integers, step: lowering.OddReal) -> Integers:
        """A stage of real butterflies leaves half the complex transforms. The other modes are their mirror images."""
        count, length = len(reals), step.length
        radix = best_real_method(length, self._registers).size
        if radix == 1:
            return self._through(reals, lowering.as_complex(step))
        rest, rows = length // radix, np.arange(radix // 2 + 1)[:, None]
        modes = rows + radix * np.arange(rest)
        is_negative = 2 * modes > length
        # The first row's negative modes are the images of its own others.
        mirrored, spare, places = is_negative & (rows > 0), is_negative & (rows == 0), np.minimum(modes, length - modes)
        twiddles = np.tile(roots_of_unity(np.arange(rest)[:, None] * rows[1:, 0], length), (count, 1)).view(float)
        body, constants = RealButterfly(radix, rest > 1, step.inverse), twiddles if rest > 1 else None
        if step.inverse:
            grid = np.where(spare[..., None], [0, 1], reals.reshape(count, -1, 2)[:, places])
            doubled = (rows == 0) & (modes > 0) & ~spare
            factors = np.where(doubled[..., None], 2, [1, -1])
            grid = self._dft(self._scaled(grid, mirrored | doubled, factors).reshape(-1, rest, 2))
            reads = grid.reshape(count, -1, rest, 2).swapaxes(1, 2).reshape(count * rest, -1)
            self.steps.append(Step(body, reads, writes := self.allocate((count * rest, radix)), constants))
            return _reversed(writes.reshape(count, rest, radix).swapaxes(1, 2).reshape(count, -1))
        reads = reals.reshape(count, radix, rest).swapaxes(1, 2).reshape(-1, radix)
        self.steps.append(Step(body, reads, writes := self.allocate((count * rest, radix + 1)), constants))
        grid = self._dft(writes.reshape(count, rest, -1, 2).swapaxes(1, 2).reshape(-1, rest, 2))
        grid = self._scaled(grid.reshape(count, -1, rest, 2), mirrored, np.broadcast_to([1, -1], (*modes.shape, 2)))
        return grid[:, ~spare][:, np.argsort(places[~spare])]

    def _scaled(self, lines: Integers, chosen: NDArray[np.bool], factors: NDArray[Any]) -> Integers:
        """Multiplies each part of the chosen elements by its own factor."""
        if chosen.any():
            lines[:, chosen] = self._rotate(lines[:, chosen], lowering.Rotate(factors[chosen][..., None] * np.eye(2)))
        return lines

    def _unshared(self, lines: Integers) -> Integers:
        """Copies lines that hold a slot twice, for a method that overwrites some of them before it reads the rest."""
        if not _has_repeats(lines):
            return lines
        return self.add(Butterfly(1, twiddled=False), lines.reshape(-1, 2)).reshape(lines.shape)

    def _dft(self, lines: Integers) -> Integers:
        """The forward transforms of an array of slots by line, element and part."""
        count, length, _ = lines.shape
        _, name, size = best_method(length, self._registers)
        if name == "butterfly":
            return self.add(Butterfly(length, twiddled=False), lines) if length > 1 else lines
        if name == "rader":
            return self._rader(self._unshared(lines))
        if name == "bluestein":
            return self._bluestein(lines, size)
        rest, modes = length // size, np.arange(length)
        if name == "coprime":
            # Good and Thomas's order needs no twiddles.
            points = (np.arange(rest)[:, None] * size + np.arange(size) * rest) % length
            first, columns = self._dft(lines[:, points].reshape(-1, size, 2)), modes % rest
        else:
            grouped = lines.reshape(count, size, rest, 2).swapaxes(1, 2).reshape(-1, size, 2)
            twiddles = roots_of_unity(np.outer(np.arange(rest), np.arange(size)), length)
            columns = modes // size
            if best_method(size, self._registers).name == "butterfly":
                constants = np.tile(twiddles[:, 1:], (count, 1)).view(float)
                first = self.add(Butterfly(size, twiddled=True), grouped, constants)
            else:
                first = self._multiply(self._dft(grouped).reshape(count, -1, 2), twiddles.ravel())
        second = self._dft(first.reshape(count, rest, size, 2).swapaxes(1, 2).reshape(-1, rest, 2))
        return second.reshape(count, size, rest, 2)[:, modes % size, columns]

    def _rader(self, lines: Integers) -> Integers:
        """In the order of a primitive root's powers, a prime length is a convolution of all points but the first."""
        length = lines.shape[1]
        powers = _powers_of_primitive_root(length)
        kernel = np.fft.fft(roots_of_unity(powers[-np.arange(length - 1)], length), norm="forward")
        spectrum = self._dft(lines[:, powers])
        # The first point and the others' sum make the zero mode, and the first point is added to every other mode.
        both = np.stack([lines[:, 0], spectrum[:, 0]], axis=2)
        matrices = np.append(
            np.tile([[1, 1], [1, kernel[0].real]], (2, 1, 1)), lowering.products(kernel[1:]).matrices, 0
        )
        mixed = self._rotate(np.append(both, spectrum[:, 1:], axis=1), lowering.Rotate(matrices))
        result = np.empty_like(lines)
        result[:, 0] = mixed[:, :2, 0]
        result[:, powers] = self._dft(np.append(mixed[:, None, :2, 1], mixed[:, 2:], axis=1))
        return result

    def _bluestein(self, lines: Integers, padded: int) -> Integers:
        count, length, _ = lines.shape
        chirp = lowering.chirp(length, inverse=False)
        zeros = np.tile([0, 1], (count, padded - length, 1))
        spectrum = self._dft(np.append(self._multiply(lines, chirp), zeros, axis=1))
        product = self._multiply(spectrum, lowering.chirp_spectrum(length, padded, inverse=False))
        return self._multiply(_reversed(self._dft(product))[:, :length], chirp)


def _has_repeats(slots: Integers) -> bool:
    return bool(np.bincount(slots.ravel())[ZERO_SLOTS:].max(initial=0) > 1)


def _reversed(lines: Integers) -> Integers:
    """The inverse transform is the forward one, read at the negative wave numbers."""
    return lines[:, -np.arange(lines.shape[1])]


def operation_cost(operation: Operation, registers: int) -> float:
    """For each element."""
    if operation.kind == "fft":
        return best_method(operation.length, registers).cost
    # A cosine or sine transform is a real one and a rotation, of each part.
    others = 0.0 if operation.is_real else STEP_COST / 2
    if operation.length % 2:
        cost = best_real_method(operation.length, registers).cost
    else:
        cost = (best_method(operation.length // 2, registers).cost + STEP_COST + PRODUCT_COST) / 2
    return (cost + others) * parts_in(operation.dtype)


@lru_cache(maxsize=4096)
def best_method(length: int, registers: int) -> Method:
    factors = prime_factors(length)
    methods = []
    if length <= (LARGEST_PRIME_RADIX if len(factors) == 1 else LARGEST_RADIX):
        methods.append(Method(butterfly_cost(length, registers), "butterfly"))
    for size in divisors(length)[1:-1]:
        one, other = best_method(size, registers), best_method(length // size, registers)
        twiddles = PRODUCT_COST * (1 - 1 / size) + STEP_COST * (one.name != "butterfly")
        coprime = math.gcd(size, length // size) == 1
        methods.append(
            Method(one.cost + other.cost + twiddles * (not coprime), "coprime" if coprime else "twiddled", size)
        )
    if len(factors) == 1 and length > 16:
        methods.append(Method(2 * best_method(length - 1, registers).cost + 2 * STEP_COST + PRODUCT_COST, "rader"))
    if factors and max(factors) > LARGEST_PRIME_RADIX:
        for padded in smooth_lengths(2 * length - 1):
            cost = (2 * best_method(padded, registers).cost + 2 * (STEP_COST + PRODUCT_COST)) * padded / length
            methods.append(Method(cost, "bluestein", padded))
    return min(methods, key=lambda method: (round(method.cost, 6), method.name, -method.size))


@lru_cache(maxsize=4096)
def best_real_method(length: int, registers: int) -> Method:
    """For an odd length. The size is the real butterflies' radix, or 1 for a complex transform."""
    methods = [best_method(length, registers)._replace(size=1)]
    for radix in divisors(length)[1:]:
        if radix <= LARGEST_PRIME_RADIX:
            cost = butterfly_cost(radix, 2 * registers) / 2
            if radix < length:
                others = best_method(length // radix, registers).cost + PRODUCT_COST
                cost += others * (radix + 1) / (2 * radix) + (STEP_COST + PRODUCT_COST) / 4
            methods.append(Method(cost, "real", radix))
    return min(methods)


def butterfly_cost(radix: int, registers: int) -> float:
    """Fitted to timings. A prime factor takes about that many products a point, which have fewer ports than sums."""
    spills = max(0, 2 * radix + 4 - registers) * STEP_COST / 2
    products = sum(1.4 * max(0, factor - 4) + 2 * max(0, factor - 13) for factor in prime_factors(radix))
    return STEP_COST * (radix > 1) + (operations_in(radix) + spills) / radix + products


def _powers_of_primitive_root(prime: int) -> Integers:
    orders = [(prime - 1) // factor for factor in set(prime_factors(prime - 1))]
    root = next(each for each in range(2, prime) if all(pow(each, order, prime) != 1 for order in orders))
    return np.array([pow(root, exponent, prime) for exponent in range(prime - 1)])
