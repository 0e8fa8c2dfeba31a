"""What each traced operation computes, in primitives that every back end has. Values are NumPy's, and nothing traps."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from distfft.callbacks.expression import INT64, Node
from distfft.codegen import complex_functions
from distfft.codegen.scalars import BOOL, Complex, Number, S, Scalar, either, from_parts, parts, rarely, where
from distfft.geometry.dtypes import DType, float16, part_of

_SINGLE, _DOUBLE, _INT32 = np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.int32)
# NumPy multiplies out a complex number's whole powers below this.
_MOST_COMPLEX_FACTORS = 100


def compute(node: Node, nodes: Sequence[Node], args: Sequence[Scalar]) -> Scalar:
    """Writes the code of a node whose operands are `args`. Back ends write those that read memory or a position."""
    if node.op == "cast":
        return cast(args[0], node.dtype)
    if node.op not in ("where", "nextafter", "spacing"):
        # As in NumPy, halves are computed in single precision and rounded after each operation.
        args = [cast(arg, _SINGLE) if parts(arg)[0].dtype == float16 else arg for arg in args]
    if node.op in ("power", "float_power"):
        exponent = nodes[node.args[1]]
        exponent = nodes[exponent.args[0]] if exponent.op == "cast" else exponent
        return cast(_power(args[0], args[1], exponent), node.dtype)
    first = args[0]
    if isinstance(first, Complex) and node.op in complex_functions.FUNCTIONS:
        return complex_functions.FUNCTIONS[node.op](first)
    if isinstance(first, Number) and node.op in _LIBRARY:
        result = first.apply(_LIBRARY[node.op], *(parts(arg)[0] for arg in args[1:])) if _is_float(first) else first
        return cast(result, node.dtype)
    return cast(_FORMULAS[node.op](*args), node.dtype)


def cast(value: Scalar, dtype: DType) -> Any:
    """Converts as `astype` does."""
    if dtype.kind == "c":
        return Complex(*(cast(part, part_of(dtype)) for part in parts(value)))
    if isinstance(value, Complex):
        return ~value.is_zero() if dtype == BOOL else cast(value.re, dtype)
    if value.dtype == dtype:
        return value
    if value.dtype == float16:
        return cast(value.apply("cast", to=_SINGLE), dtype)
    if dtype == BOOL:
        return ~value.equals(0)
    if dtype == float16:
        return (_rounded_to_odd(value) if value.dtype == _DOUBLE else cast(value, _SINGLE)).apply("cast", to=dtype)
    if _is_float(value) and dtype.kind != "f" and dtype not in (_INT32, INT64):
        # Through a signed integer, so that a number outside the type's range wraps.
        wrapped = cast(cast(value, _INT32 if dtype.itemsize < 4 else INT64), dtype)
        return where(value < 0, wrapped, value.apply("cast", to=dtype)) if dtype.itemsize == 8 else wrapped
    converted = value.apply("cast", to=dtype)
    converted.known = 0 if value.known == 0 else None
    return converted


def _is_float(value: Number) -> bool:
    return value.dtype.kind == "f"


def _rounded_to_odd(value: Number) -> Number:
    """Narrows a double so that a second rounding, to a half, gives what a single rounding would."""
    single = cast(value, _SINGLE)
    back, bits = cast(single, _DOUBLE), single.view("u")
    return where(back.equals(value) | value.is_nan(), bits, where(abs(back) > abs(value), bits - 1, bits) | 1).view("f")


def _comparison(compare: Callable[[Any, Any], Number]) -> Callable[[Scalar, Scalar], Number]:
    def formula(a: Scalar, b: Scalar) -> Number:
        if isinstance(a, Complex) or isinstance(b, Complex) or a.dtype == b.dtype:
            return compare(a, b)
        # One is int64 and the other uint64. If just one is negative, the signs decide.
        a_is_natural, b_is_natural = a >= 0, b >= 0
        return where(
            a_is_natural & b_is_natural, compare(a.view("u"), b.view("u")), compare(a_is_natural, b_is_natural)
        )

    return formula


_equal = _comparison(lambda a, b: a.equals(b))
_less, _less_equal = _comparison(operator.lt), _comparison(operator.le)


def _minimum(a: S, b: S) -> S:
    return where(a.is_nan() | (a <= b), a, b)


def _maximum(a: S, b: S) -> S:
    return where(a.is_nan() | (b <= a), a, b)


def _frequency(index: Number, negative_from: Number, length: Number) -> Number:
    index = cast(index, length.dtype)
    return where(index >= negative_from, index - length, index)


def _sign(a: Number) -> Number:
    sign = cast(a > 0, a.dtype) - cast(a < 0, a.dtype)
    return where(a.is_nan(), a, sign)


def _reciprocal(a: Number) -> Number:
    if _is_float(a):
        return 1 / a
    # NumPy converts the infinite reciprocal of 0 to an integer. This is what x86 gives.
    of_zero = np.iinfo(a.dtype).min if a.dtype in (_INT32, INT64) else 0
    return where(a.equals(0), of_zero, where(abs(a).equals(1), a, 0))


def _divisor(b: Number) -> Number:
    """Puts 1 for the integers by which a division can trap."""
    return where(b.equals(0) | b.equals(-1) if b.dtype.kind == "i" else b.equals(0), 1, b)


def _fmod(a: Number, b: Number) -> Number:
    return a.apply("fmod", b) if _is_float(a) else a.apply("%", _divisor(b))


def _borrows(rest: Number, b: Number) -> Number:
    """Whether a division that rounds down differs from one that rounds towards zero and leaves `rest`."""
    return ~rest.equals(0) & ((rest < 0) ^ (b < 0))


def _remainder(a: Number, b: Number) -> Number:
    rest = _fmod(a, b)
    result = where(_borrows(rest, b), rest + b, rest)
    return result.with_sign(b) if _is_float(a) else result


def _floor_divide(a: Number, b: Number) -> Number:
    rest = _fmod(a, b)
    borrow = cast(_borrows(rest, b), a.dtype)
    if not _is_float(a):
        return where(b.equals(_divisor(b)), a / _divisor(b) - borrow, a * b)
    near = (a - rest) / b - borrow
    whole = near.apply("floor")
    return where(b.equals(0), a / b, where(near - whole > 0.5, whole + 1, whole).with_sign(a / b))


def _gcd(a: Number, b: Number) -> Number:
    sizes = [abs(a).view("u"), abs(b).view("u")]
    return a.target.iterate(sizes, lambda _, b: b > 0, lambda a, b: (b, _fmod(a, b)))[0]


def _shift(op: str, a: Number, count: Number) -> Number:
    fits = count.view("u") < 8 * a.dtype.itemsize
    return where(fits, a.apply(op, where(fits, count, 0)), -cast(a < 0, a.dtype) if op == ">>" else 0)


def _nextafter(a: Number, towards: Number) -> Number:
    x, y = (cast(each, _SINGLE) if each.dtype == float16 else each for each in (a, towards))
    bits = a.view("u")
    step = where(x.equals(0), cast(y < 0, bits.dtype) * 2 ** (8 * a.dtype.itemsize - 1) + 1, bits + 1)
    moved = where(~x.equals(0) & ((x < y) ^ (x > 0)), bits - 1, step).view("f")
    # Between equal zeros, older versions of NumPy keep a half's own sign.
    turns = np.signbit(np.nextafter(a.dtype.type(0), a.dtype.type(-0.0)))
    moved = where(x.equals(y), towards if turns else a, moved)
    return where(x.is_nan(), a, where(y.is_nan(), towards, moved))


def _spacing(a: Number) -> Number:
    # NumPy measures away from zero, but for halves upwards.
    if a.dtype == float16:
        x = cast(a, _SINGLE)
        return where(x.is_inf(), np.nan, cast(_nextafter(a, cast(x.like(np.inf), float16)), _SINGLE) - x)
    return _nextafter(a, where(a < 0, -np.inf, a.like(np.inf))) - a


def _ldexp(a: Number, exponent: Number) -> Number:
    return a.apply("ldexp", cast(_maximum(_minimum(exponent, exponent.like(9999)), exponent.like(-9999)), _INT32))


def _log_of_sum(a: Number, b: Number, exp: str, unit: float) -> Number:
    """`unit` is the logarithm of e in the base of `exp`."""
    excess = (-abs(a - b)).apply(exp).apply("log1p") * unit
    return where(a.equals(b), a + math.log(2) * unit, _maximum(a, b) + excess)


def _power(base: Any, exponent: Any, source: Node) -> Scalar:
    """`source` is the node that the exponent comes from."""
    if source.op == "literal":
        return _known_power(base, source.slot)
    if isinstance(base, Number) and not _is_float(base):
        # The powers of -1 are common, and need no loop.
        return _by_squaring(base, where(abs(base).equals(1), exponent & 1, exponent).view("u"))

    def general() -> Any:
        return _complex_power(base, exponent) if isinstance(base, Complex) else base.apply("pow", exponent)

    def root() -> Any:
        return complex_functions.sqrt(base) if isinstance(base, Complex) else base.apply("sqrt")

    def is_exactly(number: float) -> Number:
        return exponent.equals(_like(exponent, number))

    if source.op != "constant":
        return general()
    # The exponent is a parameter, so NumPy's special cases are told apart at run time.
    return either(is_exactly(2), lambda: _known_power(base, 2), lambda: either(is_exactly(0.5), root, general))


def _like(model: Scalar, number: float) -> Any:
    real = parts(model)[0].like(number)
    return Complex(real) if isinstance(model, Complex) else real


def _known_power(base: Any, exponent: int) -> Any:
    if exponent == 0:
        return _like(base, 1)
    one = _like(base, 1)
    # Beyond a cube NumPy starts from 1 + 0j, which shows in zeros and infinities.
    result: Any = one if isinstance(base, Complex) and not 0 < exponent <= 3 else None
    square: Any = base
    for bit in range(abs(exponent).bit_length()):
        square = square * square if bit else square
        if abs(exponent) >> bit & 1:
            result = square if result is None else result * square
    result = result if exponent > 0 else one / result
    if isinstance(base, Complex):
        return where(base.is_zero(), _power_of_zero(one.re.like(exponent)), result)
    return result


def _by_squaring(base: S, count: Number) -> S:
    """Returns `base` to the power of an unsigned integer."""
    size = len(parts(base))

    def step(count: Number, *numbers: Number) -> Sequence[Number]:
        result: Any = from_parts(numbers[:size])
        square: Any = from_parts(numbers[size:])
        return count.apply(">>", 1), *parts(where((count & 1) > 0, result * square, result)), *parts(square * square)

    state = count.target.iterate([count, *parts(_like(base, 1)), *parts(base)], lambda count, *_: count > 0, step)
    return from_parts(state[1 : 1 + size])


def _power_of_zero(exponent: Number) -> Complex:
    part = where(exponent > 0, 0, exponent.like(np.nan))
    return Complex(part, part)


def _complex_power(base: Complex, exponent: Complex) -> Complex:
    count, one = abs(exponent.re), _like(base, 1)
    is_whole = exponent.im.equals(0) & (count < _MOST_COMPLEX_FACTORS) & count.equals(count.apply("floor"))

    def multiplied() -> Complex:
        product = _by_squaring(base, cast(where(is_whole, count, 0), _INT32).view("u"))
        product = where(count.equals(1) & (exponent.re > 0), base, product)
        product = where(exponent.re.equals(2), base * base, where(exponent.re.equals(3), base * (base * base), product))
        return rarely(exponent.re < 0, lambda: one / product, product)

    def by_logarithm() -> Complex:
        double = np.dtype(np.complex128)
        result = complex_functions.power(cast(base, double), cast(exponent, double))
        return Complex(cast(result.re, count.dtype), cast(result.im, count.dtype))

    result = where(base.is_zero(), _power_of_zero(exponent.re), either(is_whole, multiplied, by_logarithm))
    return where(exponent.is_zero(), one, result)


def _truth(combine: Callable[..., Number]) -> Callable[..., Number]:
    return lambda *args: combine(*(cast(arg, BOOL) for arg in args))


def _is_bool(value: Scalar) -> bool:
    return parts(value)[0].dtype == BOOL


# Functions of real numbers that <math.h> has, with their names there. Those that take integers leave them as they are.
_LIBRARY = {
    name: name.replace("arc", "a")
    for name in """
    fabs copysign floor ceil trunc rint sqrt cbrt hypot exp exp2 expm1 log log2 log10 log1p
    sin cos tan sinh cosh tanh arcsin arccos arctan arctan2 arcsinh arccosh arctanh
    """.split()  # noqa: SIM905
}
_FORMULAS: dict[str, Callable[..., Any]] = {
    "real": lambda z: z.re,
    "imag": lambda z: z.im,
    "where": where,
    "scale": lambda a, factor: from_parts([part * factor for part in parts(a)]),
    "frequency": _frequency,
    "add": lambda a, b: a | b if _is_bool(a) else a + b,
    "subtract": operator.sub,
    "multiply": lambda a, b: a & b if _is_bool(a) else a * b,
    "divide": operator.truediv,
    "negative": operator.neg,
    "positive": lambda a: a,
    "conjugate": lambda a: a,
    "absolute": abs,
    "square": lambda a: a * a,
    "reciprocal": _reciprocal,
    "sign": _sign,
    "signbit": lambda a: a.view("i") < 0,
    "heaviside": lambda a, at_zero: where(a.equals(0), at_zero, where(a < 0, 0, _sign(a))),
    "fmod": _fmod,
    "remainder": _remainder,
    "floor_divide": _floor_divide,
    "gcd": _gcd,
    "lcm": lambda a, b: abs(a).view("u") / _divisor(_gcd(a, b)) * abs(b).view("u"),
    "nextafter": _nextafter,
    "spacing": _spacing,
    "ldexp": _ldexp,
    "logaddexp": lambda a, b: _log_of_sum(a, b, "exp", 1),
    "logaddexp2": lambda a, b: _log_of_sum(a, b, "exp2", 1 / math.log(2)),
    **dict.fromkeys(["radians", "deg2rad"], lambda a: a * (a.like(math.pi) / 180)),
    **dict.fromkeys(["degrees", "rad2deg"], lambda a: a * (180 / a.like(math.pi))),
    "isnan": lambda a: a.is_nan(),
    "isinf": lambda a: a.is_inf(),
    "isfinite": lambda a: a.is_finite(),
    "equal": _equal,
    "not_equal": lambda a, b: ~_equal(a, b),
    "less": _less,
    "less_equal": _less_equal,
    "greater": lambda a, b: _less(b, a),
    "greater_equal": lambda a, b: _less_equal(b, a),
    "minimum": _minimum,
    "maximum": _maximum,
    "fmin": lambda a, b: where(b.is_nan() | (a <= b), a, b),
    "fmax": lambda a, b: where(b.is_nan() | (b <= a), a, b),
    "logical_and": _truth(operator.and_),
    "logical_or": _truth(operator.or_),
    "logical_xor": _truth(operator.xor),
    "logical_not": _truth(operator.invert),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "invert": operator.invert,
    "left_shift": lambda a, count: _shift("<<", a, count),
    "right_shift": lambda a, count: _shift(">>", a, count),
}
