"""The functions of <math.h> on vectors of floats or doubles, or on single ones."""

from distfft.cpu import jit
from distfft.cpu.ir import I32, Value, Variable

_INSTRUCTIONS = ("fabs", "copysign", "sqrt", "floor", "ceil", "trunc", "rint")


def call(name: str, *args: Value) -> Value:
    """Emits a function by its name in C. The arguments have equal lanes."""
    if name in _INSTRUCTIONS:
        return args[0].function.intrinsic(name, *args)
    return _from_library(name, *args)


def any_lane(mask: Value) -> Value:
    if not mask.type.lanes:
        return mask
    return mask.function.call(f"llvm.vector.reduce.or.{mask.type.suffix}", mask.type.times(0), mask)


def _from_library(name: str, *args: Value) -> Value:
    function, type = args[0].function, args[0].type
    name += "f" * (type.bits == 32)
    if not type.lanes:
        return function.call(name, type, *args)
    result = Variable(args[0])
    with function.count(0, type.lanes) as lane:
        result.set(result.get().with_lane(lane, function.call(name, type.times(0), *(arg.lane(lane) for arg in args))))
    return result.get()


def from_half(bits: Value) -> Value:
    """Widens the bits of halves to floats."""
    single = bits.type.of("float")
    if _converts_halves():
        return bits.convert("bitcast", bits.type.of("half")).convert("fpext", single)
    word = bits.convert("zext", bits.type.of(I32.scalar))
    size = (word & 0x7FFF) << 13
    normal = size + (size >= 0x7C00 << 13).select(224 << 23, size.like(112 << 23))
    subnormal = ((word & 0x3FF).convert("sitofp", single) * 2.0**-24).convert("bitcast", word.type)
    return ((size < 0x400 << 13).select(subnormal, normal) | (word & 0x8000) << 16).convert("bitcast", single)


def to_half(value: Value) -> Value:
    """Rounds floats to the bits of halves."""
    short = value.type.of("i16")
    if _converts_halves():
        return value.convert("fptrunc", value.type.of("half")).convert("bitcast", short)
    word = value.convert("bitcast", value.type.of(I32.scalar))
    size = word & 0x7FFFFFFF
    normal = (size + (0xFFF - (112 << 23)) + (size >> 13 & 1)) >> 13
    # Beside 0.5, a float's last place is that of a subnormal half.
    subnormal = (call("fabs", value) + 0.5).convert("bitcast", word.type) - 0x3F000000
    beyond = (size > 0x7F800000).select(0x7E00, size.like(0x7C00))
    bits = (size >= 0x47800000).select(beyond, (size < 0x38800000).select(subnormal, normal))
    return (bits | word >> 16 & 0x8000).convert("trunc", short)


def _converts_halves() -> bool:
    """Without an instruction for it, LLVM would call a library that the process may lack."""
    return jit.processor().has("f16c") or jit.processor().has("fp-armv8")
