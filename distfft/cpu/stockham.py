"""Writes the function that transforms a group of lines, as LLVM's text, and the twiddles that it reads.

A vector holds neighbouring butterflies of one line. An inverse transform is a forward one with the parts exchanged
on the way in and out, and a real line is transformed as a complex one of half its length.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from distfft.codegen.butterflies import butterfly, prime_factors, radices_of, roots_of_unity, stage_twiddles
from distfft.cpu.vectors import I64, Vector, Writer
from distfft.planner.problem import Operation

LARGEST_RADIX = 16


def line_function(operation: Operation, vector_bytes: int) -> tuple[str, NDArray[Any]]:
    """`lines(job, input, output)`. The job is the count and pitch of lines, the twiddles, and two spare lines."""
    points, dtype = operation.length // (2 if operation.is_real else 1), operation.spectrum_dtype
    lanes = vector_bytes // dtype.itemsize
    radices = _radices(points, lanes)
    while lanes > min(radices[0], points // radices[0]):
        lanes //= 2
    function = ir.Function(ir.Module(), ir.FunctionType(I64, [I64] * 3), "lines")
    builder = ir.IRBuilder(function.append_basic_block())
    job = builder.inttoptr(function.args[0], I64.as_pointer())
    count, pitch, twiddles, *spare = (builder.load(builder.gep(job, [I64(word)])) for word in range(5))
    stages = _Stages(Writer(builder, dtype, lanes), points, operation.inverse, twiddles)
    steps: list[Callable[[Any, Any], None]] = [partial(stages.first, radices[0])]
    steps += [partial(stages.later, radices[number], math.prod(radices[:number])) for number in range(1, len(radices))]
    if operation.is_real:
        steps.insert(0 if operation.inverse else len(steps), stages.untangle)
    with stages.writer.repeat(count) as line:
        source, output = (builder.add(end, builder.mul(line, pitch)) for end in function.args[1:])
        for number, step in enumerate(steps):
            target = output if number == len(steps) - 1 else spare[number % 2]
            step(source, target)
            source = target
    builder.ret(I64(0))
    return str(function.module), np.concatenate(stages.tables).astype(dtype)


def _radices(points: int, lanes: int) -> list[int]:
    """At least two. The first is the largest that fills whole vectors, if any does."""
    large = [
        factor for factor in prime_factors(points, math.isqrt(points) + LARGEST_RADIX) or () if factor > LARGEST_RADIX
    ]
    rest = points // math.prod(large)
    radices = large + [each for each in radices_of(rest, min(LARGEST_RADIX, points // 2)) if each > 1]
    return sorted(radices, key=lambda radix: (radix % lanes > 0, -radix))


class _Stages:
    def __init__(self, writer: Writer, points: int, inverse: bool, twiddles: Any) -> None:
        self.writer, self.points, self.inverse, self.twiddles = writer, points, inverse, twiddles
        self.tables: list[NDArray[Any]] = []

    def first(self, radix: int, source: Any, target: Any) -> None:
        """A butterfly's outputs become neighbours, so squares of them are transposed."""
        writer, count, lanes = self.writer, self.points // radix, self.writer.lanes
        with writer.cover(count) as j:
            reading, writing = writer.advanced(source, j), writer.advanced(target, j, radix)
            values = butterfly([self._oriented(writer.load(reading, r * count)) for r in range(radix)])
            for start in (min(start, radix - lanes) for start in range(0, radix, lanes)):
                for lane, row in enumerate(writer.transposed(values[start : start + lanes])):
                    writer.store(row, writing, lane * radix + start)

    def later(self, radix: int, done: int, source: Any, target: Any) -> None:
        """`done` is the product of the earlier radices."""
        writer, count = self.writer, self.points // radix
        turned = self._table(stage_twiddles(radix, done))
        with writer.repeat(I64(count // done)) as group, writer.cover(done) as k:
            reading = writer.advanced(writer.advanced(source, group, done), k)
            writing = writer.advanced(writer.advanced(target, group, done * radix), k)
            values = [writer.load(reading, r * count) for r in range(radix)]
            values[1:] = [turned(value, row, k) for row, value in enumerate(values[1:])]
            for r, value in enumerate(butterfly(values)):
                writer.store(self._oriented(value) if count == done else value, writing, r * done)

    def untangle(self, source: Any, target: Any) -> None:
        """Between a real line's spectrum and that of its even and odd samples, taken as complex numbers."""
        writer, points, builder = self.writer, self.points, self.writer.builder
        count = points if self.inverse else points + 1
        weights = 1 - 1j * roots_of_unity(np.arange(count), 2 * points)
        weighed = self._table((weights.conj() if self.inverse else weights / 2)[None])
        if not self.inverse:
            number = ir.IntType(8 * writer.itemsize)
            first = builder.load(writer.pointer(source, 0, number), align=1)
            builder.store(first, writer.pointer(source, points, number), align=1)
        with writer.cover(count) as k:
            mirror = writer.load(writer.advanced(source, k, -1), points + 1 - writer.lanes).mirrored()
            difference = weighed(writer.load(writer.advanced(source, k)) - mirror, 0, k)
            writer.store(difference + mirror * (2 if self.inverse else 1), writer.advanced(target, k))

    def _oriented(self, value: Vector) -> Vector:
        return value.exchanged() if self.inverse else value

    def _table(self, factors: NDArray[np.complex128]) -> Callable[[Vector, int, Any], Vector]:
        """Returns what multiplies a vector by a row's factors, from a column on."""
        writer, start = self.writer, sum(map(len, self.tables))
        factors = np.pad(factors, [(0, 0), (0, -factors.shape[1] % writer.lanes)])
        self.tables.append(np.stack([factors.real * (1 + 1j), factors.imag * (1j - 1)], 1).ravel())

        def multiply(value: Vector, row: int, column: Any) -> Vector:
            address = writer.advanced(self.twiddles, column)
            return value.times(*(writer.load(address, start + (2 * row + part) * factors.shape[1]) for part in (0, 1)))

        return multiply
