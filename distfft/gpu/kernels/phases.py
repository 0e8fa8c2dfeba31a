"""Turns an operation's lowered steps into phases, which are loops whose turns are independent.

A turn reads a few points of one line, computes in registers and writes. Within a tile it writes where it read, so
one barrier separates two phases. Picks and rotations ride on the reads and writes of the phase next to them.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from distfft.codegen import lowering
from distfft.codegen.butterflies import butterfly, stage_twiddles
from distfft.codegen.lowering import ZERO, Dft, Pick, RealSplit, Rotate
from distfft.geometry.partition import Integers
from distfft.gpu.kernels.symbols import Body, Real, Value

# Only a few powers of a twiddle are read; each of the others is one product of two of those.
TWIDDLE_RUN = 4


class Pointwise(NamedTuple):
    """A step that takes each complex number through a function of it and its column of positions."""

    function: Callable[[Body, Integers, Value], Value]


Simple = Pick | Rotate | Pointwise
Step = Simple | Dft | RealSplit
# These take columns of the indices of a line's reals, in which ZERO stands for none.
Read = Callable[[Integers], Real]
Write = Callable[[list[Integers], list[Real]], None]


class Phase(NamedTuple):
    """`digits` name the stages whose radices make up a position in the tile, the least significant first."""

    turns: int  # for each line
    digits: tuple[int, ...]
    compute: Callable[[Body, Read, Write], None]
    width: int  # the complex numbers that a turn holds


def convolved(steps: Sequence[Step], padded: int) -> Iterator[Step]:
    """Replaces each transform that is shorter than `padded` by Bluestein's convolution of that length."""
    for step in steps:
        if not isinstance(step, Dft) or step.length == padded:
            yield step
            continue
        chirp, reals = lowering.products(lowering.chirp(*step)), np.arange(2 * padded)
        kernel = lowering.products(lowering.chirp_spectrum(step.length, padded, step.inverse))
        yield from (chirp, Pick(np.where(reals < 2 * step.length, reals, ZERO)), Dft(padded))
        yield from (kernel, Dft(padded, inverse=True), Pick(reals[: 2 * step.length]), chirp)


def phases_of(steps: Sequence[Step], radices: Sequence[int], copy_in: bool = False, copy_out: int = 0) -> list[Phase]:
    """A copy in or out lets neighbouring threads take neighbouring elements. The latter has this many reals a turn."""
    phases, pending = list[Phase](), list[Simple]()
    points, digits = math.prod(radices), tuple(reversed(range(len(radices))))
    last = max(number for number, step in enumerate(steps) if isinstance(step, Dft | RealSplit))
    trailing = [step for step in steps[last + 1 :] if isinstance(step, Simple)]
    turning: list[_Butterflies] = []
    for number, step in enumerate(steps[: last + 1]):
        if isinstance(step, Simple):
            pending.append(step)
            continue
        after = trailing if number == last and not copy_out else []
        if isinstance(step, RealSplit):
            phases.append(Phase(step.half // 2 + 1, digits, partial(_split, pending, step, after), 2))
        else:
            if copy_in and not phases and not turning:
                phases.append(Phase(points, digits, partial(_copy, pending, 2), 1))
                pending = []
            order = digits[::-1]
            for stage, digit in enumerate(order):
                done, ends = math.prod(radices[each] for each in order[:stage]), stage == len(order) - 1
                turning.append(_Butterflies(pending, radices[digit], done, step.inverse))
                pending, digits = [], (*order[:stage], *order[:stage:-1], digit)
                # The way back begins in the registers where the way there has ended.
                if not (ends and _turns_back(steps[number + 1 :])):
                    compute = partial(_stages, turning, after if ends else [])
                    phases.append(Phase(points // radices[digit], digits, compute, radices[digit]))
                    turning = []
        pending = []
    if copy_out:
        picks = [step.indices for step in trailing if isinstance(step, Pick)]
        reals = len(picks[-1]) if picks else 2 * points + 2 * isinstance(steps[last], RealSplit)
        phases.append(Phase(reals // copy_out, digits, partial(_copy, trailing, copy_out), 1))
    return phases


def _turns_back(later: Sequence[Step]) -> bool:
    return isinstance(next((step for step in later if not isinstance(step, Rotate | Pointwise)), None), Dft)


class _Butterflies(NamedTuple):
    """One stage of a transform. `done` is the product of the earlier stages' radices."""

    before: list[Simple]
    radix: int
    done: int
    inverse: bool


def _stages(stages: Sequence[_Butterflies], after: Sequence[Simple], body: Body, read: Read, write: Write) -> None:
    rows = [body.j + row * len(body.j) for row in range(stages[0].radix)]
    for stage in stages:
        values = [_pulled_value(body, stage.before, positions, read) for positions in rows]
        if stage.inverse:
            values = [value.exchanged for value in values]
        if stage.done > 1:
            table = stage_twiddles(stage.radix, stage.done)
            values[1:] = [value * _power(body, table, row) for row, value in enumerate(values[1:], 1)]
        values = [value.exchanged if stage.inverse else value for value in butterfly(values)]
        read = partial(_held, values)
    _push(body, after, rows, values, write)


def _held(values: Sequence[Value], column: Integers) -> Real:
    value = values[column[0] // 2 // len(column)]
    return value.im if column[0] % 2 else value.re


def _power(body: Body, table: np.ndarray, exponent: int) -> Value:
    index = body.let(f"uint32({body.counter}) % {table.shape[1]}")
    low, *high = (
        body.looked_up(table[each - 1], index) for each in (exponent % TWIDDLE_RUN, exponent & -TWIDDLE_RUN) if each
    )
    return low * high[0] if high else low


def _split(
    before: Sequence[Simple], step: RealSplit, after: Sequence[Simple], body: Body, read: Read, write: Write
) -> None:
    low, half = body.j, step.half
    high = np.where(2 * low == half, ZERO, half - low)
    value = _pulled_value(body, before, low, read)
    # The middle mode is its own mirror image, and so is the first of a transform.
    alone = (high == ZERO) | ((low == 0) & (not step.inverse))
    other = _pulled_value(body, before, np.where(alone, ZERO, high), read)
    mirror = Value(body.where(alone, value.re, other.re), -body.where(alone, value.im, other.im))
    change = (value - mirror) * body.looked_up(step.weights(len(low)))
    results = [mirror * step.gain + change, (value * step.gain - change).conjugate]
    _push(body, after, [low, np.where((low == 0) & step.inverse, ZERO, high)], results, write)


def _copy(steps: Sequence[Simple], reals: int, body: Body, read: Read, write: Write) -> None:
    columns = [reals * body.j + part for part in range(reals)]
    write(columns, [_pulled(body, steps, column, read) for column in columns])


def _parts(positions: Integers) -> list[Integers]:
    return [np.where(positions == ZERO, ZERO, 2 * positions + part) for part in (0, 1)]


def part_of(body: Body, value: Value, column: Integers) -> Real:
    """The parts of `value` that a column of the indices of reals asks for."""
    odd = column % 2 == 1
    return body.where(np.where(column == ZERO, odd[column.argmax()], odd), value.im, value.re)


def _pulled_value(body: Body, steps: Sequence[Simple], positions: Integers, read: Read) -> Value:
    return Value(*(_pulled(body, steps, column, read) for column in _parts(positions)))


def _pulled(body: Body, steps: Sequence[Simple], column: Integers, read: Read) -> Real:
    """Reals of the line that the steps make, from those that they need of the line before."""
    if (column == ZERO).all():
        return body.zero
    if not steps:
        return read(column)
    *earlier, step = steps
    if isinstance(step, Pick):
        picked = np.append(step.indices, ZERO)[column]
        real = _pulled(body, earlier, picked, read)
        return body.where((picked != ZERO) | (column == ZERO), real, body.zero)
    if isinstance(step, Rotate) and _only_scales(step):
        return _scaled(body, step, column, _pulled(body, earlier, column, read))
    return part_of(body, _applied(body, step, column // 2, _pulled_value(body, earlier, column // 2, read)), column)


def _push(body: Body, steps: Sequence[Simple], rows: Sequence[Integers], values: Sequence[Value], write: Write) -> None:
    """Writes what the steps make of complex numbers at those columns of positions."""
    columns = [column for positions in rows for column in _parts(positions)]
    reals = [real for value in values for real in (value.re, value.im)]
    for step in steps:
        if isinstance(step, Pick):
            places = np.full(max(step.indices.max(), np.max(columns)) + 2, ZERO)
            places[step.indices] = np.arange(len(step.indices))
            places[ZERO] = ZERO
            columns = [places[column] for column in columns]
        elif isinstance(step, Rotate) and _only_scales(step):
            reals = [_scaled(body, step, *each) for each in zip(columns, reals, strict=True)]
        else:
            pairs = zip(columns[::2], Value.paired(reals), strict=True)
            results = [_applied(body, step, column // 2, value) for column, value in pairs]
            reals = [real for value in results for real in (value.re, value.im)]
    # A truncated Nyquist mode comes from nowhere, so the first turn writes its zeros.
    zeros = np.flatnonzero(steps[-1].indices == ZERO).tolist() if steps and isinstance(steps[-1], Pick) else []
    write(columns + [np.where(body.j, ZERO, index) for index in zeros], reals + [body.zero] * len(zeros))


def _only_scales(step: Rotate) -> bool:
    return not (step.matrices[:, 0, 1].any() or step.matrices[:, 1, 0].any())


def _scaled(body: Body, step: Rotate, column: Integers, real: Real) -> Real:
    column = np.where(column == ZERO, column.max(), column)
    return body.scaled(real, step.matrices[column // 2, column % 2, column % 2])


def _applied(body: Body, step: Rotate | Pointwise, positions: Integers, value: Value) -> Value:
    if (positions == ZERO).all():
        return value
    if isinstance(step, Pointwise):
        return step.function(body, positions, value)
    # The lowering's other rotations are complex products, perhaps with a conjugate before or after.
    upper, lower = (step.matrices[positions, row] @ np.array([1, -1j]) for row in (0, 1))
    product = value * body.looked_up(upper)
    if np.array_equal(lower, -1j * upper):
        return product
    assert np.array_equal(lower, 1j * upper)
    return product.conjugate
