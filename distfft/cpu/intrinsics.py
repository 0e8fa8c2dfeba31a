"""Machine operations that Numba lacks: access by address, streaming stores, prefetches and vector transposes.

Addresses are plain integers, so hot loops touch no array objects and no reference counts.
"""

import platform
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
VECTOR_BYTES = 32


def _at(builder: Any, address: Any, offset: Any, pointee: Any) -> Any:
    return builder.inttoptr(builder.add(address, offset), pointee.as_pointer())


def _store(builder: Any, value: Any, pointer: Any, stream_alignment: int) -> None:
    instruction = builder.store(value, pointer, align=stream_alignment or 1)
    if stream_alignment:
        instruction.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))


@intrinsic
def pointer(typing: Any, address: Any, element: Any) -> Any:
    """An address as a pointer to `element`, which is a type. A record is its own pointer."""
    pointee = element.instance_type
    result = pointee if isinstance(pointee, types.Record) else types.CPointer(pointee)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(types.int64, element), emit


@intrinsic(prefer_literal=True)
def stack_integers(typing: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return cgutils.alloca_once(builder, I64, size=count.literal_value)

    return types.CPointer(types.int64)(count), emit


@intrinsic
def address_of(typing: Any, target: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ptrtoint(args[0], I64)

    return types.int64(target), emit


@intrinsic
def call(typing: Any, function: Any, arguments: Any) -> Any:
    """Calls `int64 function(int64...)` by its address."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = cgutils.unpack_tuple(builder, args[1])
        # MKL's entry points are variadic; on x86 that differs only in a register that must be set.
        prototype = ir.FunctionType(I64, [I64] * len(values), var_arg=platform.machine() == "x86_64")
        return builder.call(builder.inttoptr(args[0], prototype.as_pointer()), values)

    return types.int64(types.int64, types.UniTuple(types.int64, len(arguments))), emit


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        prototype = ir.FunctionType(ir.VoidType(), [I8.as_pointer(), I32, I32, I32])
        function = cgutils.get_or_insert_function(builder.module, prototype, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(args[0], I8.as_pointer()), I32(0), I32(3), I32(1)])

    return types.void(types.int64), emit


@intrinsic
def touch(typing: Any, address: Any) -> Any:
    """A load whose value is not used. Unlike a prefetch, the processor cannot drop it."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.load_atomic(builder.inttoptr(args[0], I8.as_pointer()), "monotonic", 1)

    return types.void(types.int64), emit


@intrinsic
def move(typing: Any, source: Any, target: Any, size: Any) -> Any:
    """The two may overlap."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        reading, writing = (builder.inttoptr(address, I8.as_pointer()) for address in args[:2])
        cgutils.raw_memmove(builder, writing, reading, args[2], 1)

    return types.void(*[types.int64] * 3), emit


@intrinsic
def drain_stores(typing: Any) -> Any:
    """Streaming stores are weakly ordered; this makes them visible before a barrier says they are."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if platform.machine() == "x86_64":
            prototype = ir.FunctionType(ir.VoidType(), [])
            builder.call(cgutils.get_or_insert_function(builder.module, prototype, "llvm.x86.sse.sfence"), [])
        builder.fence("seq_cst")

    return types.void(), emit


def copier(size: int, stream_alignment: int = 0) -> Callable[[int, int], None]:
    """`copy(source, target)` of `size` bytes. Given the target's alignment, it writes past the cache."""
    word = ir.IntType(8 * size) if size <= 8 else ir.VectorType(I64, size // 8)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        value = builder.load(_at(builder, args[0], I64(0), word), align=1)
        _store(builder, value, _at(builder, args[1], I64(0), word), stream_alignment)

    return intrinsic(lambda typing, source, target: (types.void(types.int64, types.int64), emit))


def transposer(itemsize: int, *, stream: bool) -> Callable[[int, int, int, int], None]:
    """`transpose(source, source_pitch, target, target_pitch)` of a square with rows of one cache line."""
    side = VECTOR_BYTES // itemsize
    lane_bytes = min(itemsize, 8)
    vector = ir.VectorType(ir.IntType(8 * lane_bytes), VECTOR_BYTES // lane_bytes)

    def in_registers(builder: Any, rows: list[Any]) -> list[Any]:
        """Swaps the off-diagonal halves, then quarters, and so on."""
        half = side // 2
        while half:
            width = half * itemsize // lane_bytes
            lanes = range(vector.count)
            low = [lane + (vector.count - width if lane & width else 0) for lane in lanes]
            masks = [ir.Constant(ir.VectorType(I32, vector.count), [lane + up for lane in low]) for up in (0, width)]
            for row in (row for row in range(side) if not row & half):
                pair = rows[row], rows[row + half]
                rows[row], rows[row + half] = (builder.shuffle_vector(*pair, mask) for mask in masks)
            half //= 2
        return rows

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        source, source_pitch, target, target_pitch = args

        def place(base: Any, pitch: Any, row: int, column: int) -> Any:
            return _at(builder, base, builder.add(builder.mul(pitch, I64(row)), I64(column * itemsize)), vector)

        for column in 0, side:
            halves = [
                in_registers(
                    builder,
                    [builder.load(place(source, source_pitch, top + row, column), align=1) for row in range(side)],
                )
                for top in (0, side)
            ]
            # Both halves of a line are written together, so that a streamed line leaves whole.
            for row in range(side):
                for top, rows in zip((0, side), halves, strict=True):
                    _store(builder, rows[row], place(target, target_pitch, column + row, top), VECTOR_BYTES * stream)

    signature = types.void(*[types.int64] * 4)
    return intrinsic(lambda typing, source, source_pitch, target, target_pitch: (signature, emit))
