"""Scalar functions for generated code, where Numba's own differ from NumPy's or are slow."""

import cmath
import math
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload, register_jitable

_OPTIONS = {"error_model": "numpy"}


@register_jitable
def wrap(index: int, length: int) -> int:
    """Indices were checked with NumPy. The clamp keeps a last-bit difference in rounding from leaving the table."""
    return min(max(index + length if index < 0 else index, 0), length - 1)


def _by_kind(*, integer: Any = None, real: Any = None, imaginary: Any = None) -> Any:
    """A function that compiles to the version for its first argument's kind."""

    def function(*args: Any) -> Any:
        raise NotImplementedError("only for compiled code")

    versions = [(types.Complex, imaginary), (types.Float, real), (types.Integer, integer)]

    @overload(function, jit_options=_OPTIONS, strict=False)
    def choose(*args: Any) -> Any:
        return next(version for kind, version in versions if isinstance(args[0], kind))

    return function


def _real_power(base: Any, exponent: Any) -> Any:
    # The exponent is a parameter, so the common ones are told apart at run time.
    if exponent == 2:
        return base * base
    return np.sqrt(base) if exponent == 0.5 else np.power(base, exponent)


def _complex_power(base: Any, exponent: Any) -> Any:
    if base == 0 and exponent.real > 0:
        return 0j
    count = abs(exponent.real)
    if exponent.imag != 0 or count > 100 or count != math.floor(count):
        return complex(np.power(base, exponent))
    result, square, bits = 1 + 0j, complex(base), int(count)
    while bits:
        if bits & 1:
            result *= square
        square *= square
        bits >>= 1
    return np.divide(1 + 0j, result) if exponent.real < 0 else result


def _complex_sign(z: Any) -> Any:
    size = abs(z)
    return complex(z.real / size, z.imag / size) if size != 0 else z


def _complex_expm1(z: Any) -> Any:
    half = math.sin(z.imag / 2)
    return complex(math.expm1(z.real) * math.cos(z.imag) - 2 * half * half, math.exp(z.real) * math.sin(z.imag))


def _integer_fmod(a: Any, b: Any) -> Any:
    return np.sign(a) * np.remainder(np.abs(a), np.abs(b))


floor_divide = _by_kind(integer=lambda a, b: np.floor_divide(a, b), real=lambda a, b: a // b if b else a / b)
left_shift = _by_kind(integer=lambda a, count: a << count if 0 <= count < 64 else a ^ a)
right_shift = _by_kind(integer=lambda a, count: a >> count if 0 <= count < 64 else a >> 63 >> 1)
tanh = _by_kind(real=lambda x: np.tanh(x), imaginary=lambda z: cmath.tanh(z))
fmod = _by_kind(integer=_integer_fmod, real=lambda a, b: np.fmod(a, b))
power = _by_kind(integer=lambda base, exponent: np.power(base, exponent), real=_real_power, imaginary=_complex_power)
float_power = power
sign = _by_kind(integer=lambda x: np.sign(x), real=lambda x: np.sign(x), imaginary=_complex_sign)
expm1 = _by_kind(real=lambda x: np.expm1(x), imaginary=_complex_expm1)


@register_jitable
def _widened(bits: Any) -> Any:
    # Moved to a float's places, the bits stand for the value over 2^112, subnormal or not.
    size = np.uint32((bits & 0x7FFF) << 13)
    value = (
        np.uint32(size | 0x7F800000).view(np.float32)
        if size >= 0x7C00 << 13
        else size.view(np.float32) * np.float32(2.0**112)
    )
    return -value if bits & 0x8000 else value


@register_jitable
def _narrowed(value: Any) -> Any:
    bits = np.int64(np.float32(value).view(np.uint32))
    size, sign = bits & 0x7FFFFFFF, bits >> 16 & 0x8000
    if size >= 0x47800000:
        return sign | (0x7E00 if size > 0x7F800000 else 0x7C00)
    if size < 0x38800000:  # a subnormal half: a count of 2^-24
        return sign | np.int64(np.rint(abs(value) * 2.0**24))
    return sign | (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13


@register_jitable
def from_half_pair(bits: Any) -> Any:
    return complex(_widened(bits & 0xFFFF), _widened(bits >> 16))


from_half = _by_kind(integer=lambda bits: _widened(bits))
to_half = _by_kind(real=lambda x: _narrowed(x), imaginary=lambda z: _narrowed(z.real) | _narrowed(z.imag) << 16)
