"""The functions of <math.h> on vectors of floats or doubles, or on single ones.

The common ones reduce their argument to a short range and sum a Taylor series there, to within 2 units in the last
place or so. Unusual lanes, and all other functions, go to the C library one by one.
"""

import math
from collections.abc import Callable, Sequence
from decimal import Context, Decimal
from fractions import Fraction
from typing import NamedTuple

from distfft.cpu import jit
from distfft.cpu.ir import Operand, Value, Variable

_INSTRUCTIONS = ("fabs", "copysign", "sqrt", "floor", "ceil", "trunc", "rint")
_LN2 = Fraction(Decimal(2).ln(Context(prec=50)))
_HALF_PI = Fraction("3.14159265358979323846264338327950288419716939937510582097") / 2
# Below this angle, a count of quarter turns times a 30-bit piece of pi / 2 is exact.
_MOST_ANGLE = 2.0**23


class _Format(NamedTuple):
    """A floating-point type, and how many terms each series needs for it."""

    fraction_bits: int
    bias: int
    exp_terms: int
    log_terms: int
    sine_terms: int
    atan_terms: int


_FORMATS = {"float": _Format(23, 127, 7, 4, 4, 8), "double": _Format(52, 1023, 13, 10, 8, 19)}


def call(name: str, *args: Value) -> Value:
    """Emits a function by its name in C. The arguments have equal lanes."""
    if name in _INSTRUCTIONS:
        return args[0].function.intrinsic(name, *args)
    return _FUNCTIONS[name](*args) if name in _FUNCTIONS else _from_library(name, *args)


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


def _except_where(is_unusual: Value, usual: Value, name: str, *args: Value) -> Value:
    """Returns `usual`, but the C library's value in the unusual lanes."""
    result = Variable(usual)
    with usual.function.when(any_lane(is_unusual)):
        result.set(is_unusual.select(_from_library(name, *args), usual))
    return result.get()


def _fma(a: Value, b: Operand, c: Operand) -> Value:
    """Returns a * b + c, with one rounding if the processor can."""
    return a.function.intrinsic("fmuladd", a, a.like(b), a.like(c))


def _series(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = _fma(total, x, coefficient)
    return total


def _pieces(number: Fraction, bits: int, count: int) -> list[float]:
    """Splits a number into a sum. All but the last piece have few bits, so that their products are exact."""
    pieces = []
    for _ in range(count - 1):
        unit = Fraction(2) ** (math.frexp(number)[1] - bits)
        pieces.append(float(round(number / unit) * unit))
        number -= Fraction(pieces[-1])
    return [*pieces, float(number)]


def _bits(x: Value) -> Value:
    return x.convert("bitcast", x.type.of(f"i{x.type.bits}"))


def _float(bits: Value) -> Value:
    return bits.convert("bitcast", bits.type.of("float" if bits.type.bits == 32 else "double"))


def _nearest(x: Value, factor: float) -> tuple[Value, Value]:
    """Returns x * factor rounded to a whole number, as a float and as an integer, without a conversion."""
    shift = x.like(1.5 * 2 ** _FORMATS[x.type.scalar].fraction_bits)
    shifted = _fma(x, factor, shift)
    return shifted - shift, _bits(shifted) - _bits(shift)


def _power_of_two(exponent: Value) -> Value:
    format = _FORMATS["float" if exponent.type.bits == 32 else "double"]
    return _float((exponent + format.bias) << format.fraction_bits)


def _less_multiple_of_ln2(x: Value) -> tuple[Value, Value]:
    """Returns k and r of x = k ln 2 + r."""
    whole, count = _nearest(x, float(1 / _LN2))
    high, low = _pieces(_LN2, x.type.bits // 2, 2)
    return count, _fma(whole, -low, _fma(whole, -high, x))


def _small_expm1(r: Value) -> Value:
    terms = _FORMATS[r.type.scalar].exp_terms
    return _fma(r * r, _series(r, [1 / math.factorial(n) for n in range(2, terms + 1)]), r)


def _exponential(x: Value, doubling: float, reduce: Callable[[Value], tuple[Value, Value]]) -> Value:
    """Returns 2^k e^r, where `reduce` gives k and r. Each `doubling` of x doubles the result."""
    format = _FORMATS[x.type.scalar]
    most = (format.bias + 2) * doubling
    vanishes = x < -(format.bias + format.fraction_bits + 1) * doubling
    # Products that underflow are slow on many processors, so lanes that come to zero compute exp(0).
    count, r = reduce(vanishes.select(0, (x > most).select(most, x)))
    # Two factors, since the result may be subnormal. The count is made positive for a shift that all processors have.
    half = (count + 4096).apply("lshr", 1) - 2048
    return vanishes.select(0, (_small_expm1(r) + 1) * _power_of_two(half) * _power_of_two(count - half))


def _exp(x: Value) -> Value:
    return _exponential(x, math.log(2), _less_multiple_of_ln2)


def _exp2(x: Value) -> Value:
    def reduce(x: Value) -> tuple[Value, Value]:
        whole, count = _nearest(x, 1)
        return count, (x - whole) * math.log(2)

    return _exponential(x, 1, reduce)


def _moderate_expm1(x: Value) -> Value:
    count, r = _less_multiple_of_ln2(x)
    power = _power_of_two(count)
    return _fma(power, _small_expm1(r), power - 1)


def _expm1(x: Value) -> Value:
    usual = call("copysign", _moderate_expm1((x < -64).select(-64, x)), x)
    return _except_where(x > 64, usual, "expm1", x)


def _tanh(x: Value) -> Value:
    size = call("fabs", x)
    grown = _moderate_expm1((size > 20).select(20, size) * 2)
    return call("copysign", grown / (grown + 2), x)


def _sinh(x: Value) -> Value:
    size = call("fabs", x)
    grown = _moderate_expm1(size)
    return _except_where(size > 64, call("copysign", (grown + grown / (grown + 1)) * 0.5, x), "sinh", x)


def _cosh(x: Value) -> Value:
    size = call("fabs", x)
    grown = _exp(size)
    return _except_where(size > 64, _fma(grown, 0.5, x.like(0.5) / grown), "cosh", x)


def _split_exponent(x: Value) -> tuple[Value, Value]:
    """Returns e and f of a positive x = 2^e (1 + f), where 1 + f is within a factor of sqrt(2) of 1."""
    format = _FORMATS[x.type.scalar]
    is_subnormal, whole = x < 2.0 ** (1 - format.bias), x.like(2.0**format.fraction_bits)
    bits, least = _bits(is_subnormal.select(x * whole, x)), _bits(x.like(math.sqrt(0.5)))
    bits += _bits(x.like(1)) - least
    exponent = _float(bits.apply("lshr", format.fraction_bits) | _bits(whole)) - (whole + format.bias)
    mantissa = _float((bits & 2**format.fraction_bits - 1) + least)
    return is_subnormal.select(exponent - format.fraction_bits, exponent), mantissa - 1


def _atanh_excess(s: Value) -> Value:
    """Returns 2 atanh(s) / s - 2. With s = f / (2 + f), 2 atanh(s) is log(1 + f)."""
    square = s * s
    return square * _series(square, [2 / (2 * n + 3) for n in range(_FORMATS[s.type.scalar].log_terms)])


def _logarithm(x: Value, combine: Callable[[Value, Value, Value], Value]) -> Value:
    """`combine` gets x's exponent, f, and what log(1 + f) falls short of f."""
    exponent, f = _split_exponent(x)
    s = f / (f + 2)
    usual = combine(exponent, f, s * (f - _atanh_excess(s)))
    return (x > 0).select((x < math.inf).select(usual, x), x.equals(0).select(-math.inf, x.like(math.nan)))


def _log(x: Value) -> Value:
    high, low = _pieces(_LN2, x.type.bits // 2, 2)
    return _logarithm(x, lambda exponent, f, short: _fma(exponent, high, f - _fma(exponent, -low, short)))


def _log1p(x: Value) -> Value:
    rounded = x + 1
    # The second term makes up for the rounding of the sum.
    usual = call("copysign", _log(rounded) + (x - (rounded - 1)) / rounded, x)
    return ((x > -1) & (x < math.inf)).select(usual, _log(rounded))


def _log2(x: Value) -> Value:
    return _logarithm(x, lambda exponent, f, short: _fma(f - short, float(1 / _LN2), exponent))


def _sine(x: Value, quarter_turns: int) -> Value:
    """Returns sin(x + quarter_turns pi / 2). LLVM shares most of the work between a sine and a cosine."""
    size, terms = call("fabs", x), _FORMATS[x.type.scalar].sine_terms
    wide = size.convert("fpext", x.type.of("double"))
    whole, count = _nearest(wide, float(1 / _HALF_PI))
    if x.type.bits == 32:
        high, low = _pieces(_HALF_PI, 30, 2)
        r = _fma(whole, -low, _fma(whole, -high, wide)).convert("fptrunc", x.type)
    else:
        high, *middle, low = _pieces(_HALF_PI, 30, 4)
        r, lost = _fma(whole, -high, wide), whole * -low
        for piece in middle:
            before, r = r, _fma(whole, -piece, r)
            lost += _fma(whole, -piece, before - r)
        r += lost
    square, orders = r * r, range(1, terms + 1)
    sine = _fma(r * square, _series(square, [(-1) ** n / math.factorial(2 * n + 1) for n in orders]), r)
    cosine = _series(square, [(-1) ** n / math.factorial(2 * n) for n in range(terms + 1 + (x.type.bits == 32))])
    quadrant = count.convert("trunc", _bits(x).type) + quarter_turns
    sign = -(2 ** (x.type.bits - 1))
    flips = quadrant << x.type.bits - 2
    flips = flips if quarter_turns else flips ^ _bits(x)
    usual = _float(_bits((quadrant & 1).equals(0).select(sine, cosine)) ^ flips & sign)
    return _except_where(size > _MOST_ANGLE, usual, "cos" if quarter_turns else "sin", x)


def _atan2(y: Value, x: Value) -> Value:
    across, up = call("fabs", x), call("fabs", y)
    is_steep = up > across
    small, large = is_steep.select(across, up), is_steep.select(up, across)
    # The angle is measured from the nearest multiple of pi / 4.
    is_diagonal = small > large * math.tan(math.pi / 8)
    ratio = is_diagonal.select(small - large, small) / is_diagonal.select(small + large, large)
    ratio, eighths = large.equals(0).select(0, ratio), is_diagonal.select(1, x.like(0))
    square, orders = ratio * ratio, range(1, _FORMATS[x.type.scalar].atan_terms + 1)
    angle = _fma(ratio * square, _series(square, [(-1) ** n / (2 * n + 1) for n in orders]), ratio)
    for is_mirrored, mirror in (is_steep, 2), (_bits(x) < 0, 4):
        angle = is_mirrored.select(-angle, angle)
        eighths = is_mirrored.select(mirror - eighths, eighths)
    high, low = _pieces(_HALF_PI / 2, _FORMATS[x.type.scalar].fraction_bits - 2, 2)
    usual = call("copysign", _fma(eighths, high, _fma(eighths, low, angle)), y)
    return _except_where(~(across + up < math.inf), usual, "atan2", y, x)


def _hypot(x: Value, y: Value) -> Value:
    format, square = _FORMATS[x.type.scalar], _fma(x, x, y * y)
    is_safe = (square < math.inf) & (square > 2.0 ** (format.fraction_bits - format.bias))
    return _except_where(~(is_safe | x.equals(0) & y.equals(0)), call("sqrt", square), "hypot", x, y)


def _pow(x: Value, y: Value) -> Value:
    if x.type.bits == 64 and not (jit.processor().has("fma") or jit.processor().has("fp-armv8")):
        return _from_library("pow", x, y)
    size, is_whole = call("fabs", x), call("rint", y).equals(y)
    is_usual = (size < math.inf) & (call("fabs", y) < 2.0**30) & ((x > 0) | (x < 0) & is_whole | x.equals(0) & (y > 0))
    if x.type.bits == 32:
        wide_size, wide_y = (each.convert("fpext", x.type.of("double")) for each in (size, y))
        power = _exp2(wide_y * _log2(wide_size)).convert("fptrunc", x.type)
    else:
        power, is_accurate = _positive_power(size, y)
        is_usual &= is_accurate
    power = x.equals(0).select(0, power)
    is_odd = is_whole & ~call("rint", y * 0.5).equals(y * 0.5)
    return _except_where(~is_usual, is_odd.select(call("copysign", power, x), power), "pow", x, y)


def _positive_power(x: Value, y: Value) -> tuple[Value, Value]:
    """Returns exp(y log x) and where it is accurate. The exponent is a sum of two doubles, by fused products."""
    exponent, f = _split_exponent(x)
    reciprocal = f.like(1) / (f + 2)
    s = f * reciprocal
    s_rest = _fma(-s, f, _fma(s, -2, f)) * reciprocal
    cubic = s * _atanh_excess(s)
    high, low = _pieces(_LN2, 32, 2)
    leading = _fma(exponent, high, s + s)
    rest = (_fma(exponent, high, -leading) + (s + s)) + _fma(exponent, low, _fma(s_rest + s_rest, _fma(s, s, 1), cubic))
    logarithm = leading + rest
    product = y * logarithm
    product_rest = _fma(y, (leading - logarithm) + rest, _fma(y, logarithm, -product))

    def reduce(clamped: Value) -> tuple[Value, Value]:
        count, r = _less_multiple_of_ln2(clamped)
        return count, r + product_rest

    return _exponential(product, math.log(2), reduce), call("fabs", y * cubic) < 0.25


_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "exp": _exp,
    "exp2": _exp2,
    "expm1": _expm1,
    "tanh": _tanh,
    "sinh": _sinh,
    "cosh": _cosh,
    "log": _log,
    "log1p": _log1p,
    "log2": _log2,
    "sin": lambda x: _sine(x, 0),
    "cos": lambda x: _sine(x, 1),
    "atan": lambda x: _atan2(x, x.like(1)),
    "atan2": _atan2,
    "hypot": _hypot,
    "pow": _pow,
}


def from_int64(value: Value) -> Value:
    """Converts to doubles. Before AVX-512, x86 has only an instruction for one lane, so this adds two halves."""
    double, target = value.type.of("double"), jit.processor()
    if not value.type.lanes or not target.has("avx2") or target.has("avx512dq"):
        return value.convert("sitofp", double)
    low = _float(value & 0xFFFFFFFF | _bits(value.function.constant(double, 2.0**52)))
    high = _float(value.apply("lshr", 32) ^ _bits(low.like(2.0**84 + 2.0**63)))
    return high - (2.0**84 + 2.0**63 + 2.0**52) + low


def from_half(bits: Value) -> Value:
    """Widens the bits of halves to floats."""
    single = bits.type.of("float")
    if _converts_halves():
        return bits.convert("bitcast", bits.type.of("half")).convert("fpext", single)
    word = bits.convert("zext", bits.type.of("i32"))
    size = (word & 0x7FFF) << 13
    normal = size + (size >= 0x7C00 << 13).select(224 << 23, size.like(112 << 23))
    subnormal = ((word & 0x3FF).convert("sitofp", single) * 2.0**-24).convert("bitcast", word.type)
    return ((size < 0x400 << 13).select(subnormal, normal) | (word & 0x8000) << 16).convert("bitcast", single)


def to_half(value: Value) -> Value:
    """Rounds floats to the bits of halves."""
    short = value.type.of("i16")
    if _converts_halves():
        return value.convert("fptrunc", value.type.of("half")).convert("bitcast", short)
    word = value.convert("bitcast", value.type.of("i32"))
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
