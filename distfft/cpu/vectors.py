"""Vectors of complex numbers, whose arithmetic writes LLVM's instructions. Real and imaginary parts alternate."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from distfft.geometry.dtypes import DType

I32, I64 = ir.IntType(32), ir.IntType(64)


class Writer:
    """Addresses are integers, and offsets count complex numbers."""

    def __init__(self, builder: Any, dtype: DType, lanes: int) -> None:
        self.builder, self.lanes, self.itemsize = builder, lanes, dtype.itemsize
        self.type = ir.VectorType(ir.DoubleType() if dtype.itemsize == 16 else ir.FloatType(), 2 * lanes)
        name = f"llvm.fmuladd.v{2 * lanes}f{4 * dtype.itemsize}"
        self._multiply_add = ir.Function(builder.module, ir.FunctionType(self.type, [self.type] * 3), name)

    def advanced(self, address: Any, index: Any, step: int = 1) -> Any:
        return self.builder.add(address, self.builder.mul(index, I64(step * self.itemsize)))

    def pointer(self, address: Any, offset: int, pointee: Any) -> Any:
        moved = self.builder.add(address, I64(offset * self.itemsize))
        return self.builder.inttoptr(moved, pointee.as_pointer())

    def load(self, address: Any, offset: int = 0) -> "Vector":
        return Vector(self, self.builder.load(self.pointer(address, offset, self.type), align=1))

    def store(self, vector: "Vector", address: Any, offset: int = 0) -> None:
        self.builder.store(vector.value, self.pointer(address, offset, self.type), align=1)

    def constant(self, pair: tuple[float, float]) -> Any:
        return self.type(list(pair) * self.lanes)

    def multiply_add(self, a: Any, b: Any, c: Any) -> Any:
        return self.builder.call(self._multiply_add, [a, b, c])

    def shuffled(self, first: Any, second: Any, places: Iterable[int]) -> Any:
        return self.builder.shuffle_vector(first, second, ir.VectorType(I32, 2 * self.lanes)(list(places)))

    @contextmanager
    def repeat(self, count: Any) -> Iterator[Any]:
        """A loop that runs at least once."""
        builder = self.builder
        before, body, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        index = builder.phi(I64)
        yield index
        following = builder.add(index, I64(1))
        index.add_incoming(I64(0), before)
        index.add_incoming(following, builder.block)
        builder.cbranch(builder.icmp_signed("<", following, count), body, after)
        builder.position_at_end(after)

    @contextmanager
    def cover(self, count: int) -> Iterator[Any]:
        """A loop over the starts of vectors. The last overlaps its neighbour rather than being ragged."""
        with self.repeat(I64(-(-count // self.lanes))) as index:
            start, last = self.builder.mul(index, I64(self.lanes)), I64(count - self.lanes)
            ragged = count % self.lanes
            yield self.builder.select(self.builder.icmp_signed("<", start, last), start, last) if ragged else start

    def transposed(self, square: Sequence["Vector"]) -> list["Vector"]:
        rows, width = [each.value for each in square], 2 * self.lanes
        for _ in range(self.lanes.bit_length() - 1):
            rows = [
                self.shuffled(first, second, (4 * (part // 2) + 2 * odd + part % 2 for part in range(width)))
                for odd in (0, 1)
                for first, second in zip(rows[::2], rows[1::2], strict=True)
            ]
        return [Vector(self, row) for row in rows]


class Vector:
    """Constant factors of the two parts are held back, so that they can join the next sum."""

    def __init__(self, writer: Writer, bare: Any, factors: tuple[float, float] | None = None) -> None:
        self._writer, self._bare, self._factors = writer, bare, factors

    @property
    def value(self) -> Any:
        writer = self._writer
        return writer.builder.fmul(self._bare, writer.constant(self._factors)) if self._factors else self._bare

    def _scaled(self, real: float, imaginary: float) -> "Vector":
        first, second = self._factors or (1.0, 1.0)
        return Vector(self._writer, self._bare, (first * real, second * imaginary))

    def _shuffled(self, flipped_bits: int) -> Any:
        places = (place ^ flipped_bits for place in range(2 * self._writer.lanes))
        return self._writer.shuffled(self._bare, self._bare, places)

    def exchanged(self) -> "Vector":
        """Each real part with its imaginary part."""
        return Vector(self._writer, self._shuffled(1), self._factors and self._factors[::-1])

    def mirrored(self) -> "Vector":
        """The conjugates, in the opposite order."""
        return Vector(self._writer, self._shuffled(2 * self._writer.lanes - 2), self._factors)._scaled(1, -1)

    def __add__(self, other: "Vector") -> "Vector":
        writer = self._writer
        if other._factors:
            return Vector(writer, writer.multiply_add(other._bare, writer.constant(other._factors), self.value))
        return other + self if self._factors else Vector(writer, writer.builder.fadd(self._bare, other._bare))

    def __sub__(self, other: "Vector") -> "Vector":
        if other._factors:
            return self + other * -1
        return Vector(self._writer, self._writer.builder.fsub(self.value, other._bare))

    def __mul__(self, constant: complex) -> "Vector":
        straight = self._scaled(constant.real, constant.real)
        if not constant.imag:
            return straight
        crossed = self.exchanged()._scaled(-constant.imag, constant.imag)
        return straight + crossed if constant.real else crossed

    def times(self, real: "Vector", imaginary: "Vector") -> "Vector":
        """By numbers that are given as (re, re) and (-im, im)."""
        straight = self._writer.builder.fmul(self.value, real.value)
        return Vector(self._writer, self._writer.multiply_add(self.exchanged().value, imaginary.value, straight))
