"""NumPy's functions of a complex number, from real ones, with the special values and branch cuts of C99's Annex G.

The inverse functions follow Kahan, "Branch cuts for complex elementary functions" (1987).
"""

import math
from collections.abc import Callable

import numpy as np

from distfft.codegen.scalars import Complex, Number, rarely, where

_LN2 = math.log(2)


def reciprocal(z: Complex) -> Complex:
    wide = abs(z.im) <= abs(z.re)
    large, small = where(wide, z.re, z.im), where(wide, z.im, z.re)
    ratio = small / large
    size = large + small * ratio
    return Complex(where(wide, 1, ratio) / size, -where(wide, ratio, 1) / size)


def sign(z: Complex) -> Complex:
    size, one = abs(z), z.re.like(1)
    axis = where(z.re.is_inf(), Complex(one.with_sign(z.re)), Complex(one.like(0), one.with_sign(z.im)))
    unit = where(size.is_inf() & ~(z.re.is_inf() & z.im.is_inf()), axis, Complex(z.re / size, z.im / size))
    return where(size.equals(0), Complex(size), unit)


def _in_range(z: Complex) -> tuple[Complex, Callable[[Callable[[float], float]], Number]]:
    """Returns `z` scaled to a size that is finite and not subnormal, and a way to get any function of the factor."""
    limits, size = np.finfo(z.re.dtype), abs(z.re) + abs(z.im)
    huge, tiny = size > float(limits.max) / 4, size < float(limits.tiny) * 4

    def of_factor(function: Callable[[float], float]) -> Number:
        return where(huge, function(1 / 16), where(tiny, function(2.0**60), size.like(function(1))))

    return z.scaled(of_factor(float)), of_factor


def sqrt(z: Complex) -> Complex:
    scaled, of_factor = _in_range(z)
    large = ((abs(scaled.re) + abs(scaled)) * 0.5).apply("sqrt") * of_factor(lambda factor: factor**-0.5)
    small = where(large.equals(0), 0, abs(z.im) / (large + large))
    root = where(z.re >= 0, Complex(large, small), Complex(small, large))
    root = where(z.im.is_inf(), Complex(abs(z.im), z.im), root)
    return Complex(root.re, root.im.with_sign(z.im))


def _exp_limit(x: Number) -> int:
    """Returns a whole number whose exponential is a little short of overflow."""
    return int(math.log(np.finfo(x.dtype).max))


def exp(z: Complex) -> Complex:
    turn = Complex(z.im.apply("cos"), z.im.apply("sin"))

    def extreme() -> Complex:
        # A product may be finite although the exponential alone is not.
        root = (z.re * 0.5).apply("exp")
        result = turn.scaled(root).scaled(root)
        endless = where(z.re > 0, Complex(z.re, np.nan), Complex(z.re.like(0), z.re.like(0).with_sign(z.im)))
        result = where(z.re.is_inf() & ~z.im.is_finite(), endless, result)
        return Complex(result.re, where(z.im.equals(0), z.im, result.im))

    def scaled() -> Complex:
        return rarely(~((z.re <= _exp_limit(z.re)) & z.im.is_finite()), extreme, turn.scaled(z.re.apply("exp")))

    # Most of a solver's exponents are imaginary.
    return rarely(~z.re.equals(0), scaled, turn)


def expm1(z: Complex) -> Complex:
    half = (z.im * 0.5).apply("sin")
    return Complex(z.re.apply("expm1") * z.im.apply("cos") - 2 * half * half, z.re.apply("exp") * z.im.apply("sin"))


def _log_of_size(z: Complex) -> Number:
    scaled, of_factor = _in_range(z)
    return abs(scaled).apply("log") - of_factor(math.log)


def log(z: Complex) -> Complex:
    x, y = abs(z.re), abs(z.im)
    large, small, square = where(x < y, y, x), where(x < y, x, y), x * x + y * y
    size = rarely(
        (square > 0.5) & (square < 2),
        lambda: ((large - 1) * (large + 1) + small * small).apply("log1p") * 0.5,
        _log_of_size(z),
    )
    return Complex(size, z.im.apply("atan2", z.re))


def power(base: Complex, exponent: Complex) -> Complex:
    """Returns exp(exponent log base), with C99's product: an infinite factor gives an infinity, even beside a NaN."""

    def direction(z: Complex) -> Complex:
        is_inf, one = z.is_inf(), z.re.like(1)
        re, im = (where(is_inf, where(x.is_inf(), one, 0), where(x.is_nan(), 0, x)).with_sign(x) for x in (z.re, z.im))
        return Complex(re, im)

    logarithm = log(base)
    product = exponent * logarithm
    is_lost = product.re.is_nan() & product.im.is_nan() & (exponent.is_inf() | logarithm.is_inf())
    return exp(rarely(is_lost, lambda: (direction(exponent) * direction(logarithm)).scaled(np.inf), product))


def log1p(z: Complex) -> Complex:
    shifted = Complex(z.re + 1, z.im)
    return Complex(abs(shifted).apply("log"), z.im.apply("atan2", shifted.re))


def _hyperbolic(z: Complex, real_factor: str, imaginary_factor: str) -> Complex:
    """Returns f(x) cos y + i g(x) sin y, where f and g are sinh and cosh in either order."""
    is_halved = abs(z.re) > _exp_limit(z.re)
    x = where(is_halved, z.re * 0.5, z.re)
    result = Complex(x.apply(real_factor) * z.im.apply("cos"), x.apply(imaginary_factor) * z.im.apply("sin"))
    result = rarely(is_halved, lambda: result.scaled(abs(x).apply("exp")), result)
    return Complex(where(z.re.is_inf() & ~z.im.is_finite(), np.inf, result.re), result.im)


def sinh(z: Complex) -> Complex:
    result = _hyperbolic(z, "sinh", "cosh")
    return Complex(where(z.re.equals(0) & ~z.im.is_finite(), z.re, result.re), where(z.im.equals(0), z.im, result.im))


def cosh(z: Complex) -> Complex:
    result = _hyperbolic(z, "cosh", "sinh")
    im = where(z.re.equals(0) & ~z.im.is_finite(), 0, result.im)
    return Complex(result.re, where(z.im.equals(0), z.im * z.re.like(1).with_sign(z.re), im))


def tanh(z: Complex) -> Complex:
    sine, cosine, grown = z.im.apply("sin"), z.im.apply("cos"), z.re.apply("sinh")
    size = grown * grown + cosine * cosine
    near = Complex(grown * z.re.apply("cosh") / size, sine * cosine / size)
    decayed = where(z.im.is_finite(), 4 * sine * cosine * (abs(z.re) * -2).apply("exp"), sine.like(0).with_sign(z.im))
    is_far = (abs(z.re) > 22) & (z.im.is_finite() | z.re.is_inf())
    result = where(is_far, Complex(sine.like(1).with_sign(z.re), decayed), near)
    return Complex(where(z.re.equals(0), z.re, result.re), where(z.im.equals(0), z.im, result.im))


def _is_far(z: Complex) -> Number:
    """Whether 1 is lost beside z, or z is not a number."""
    return ~(abs(z.re) + abs(z.im) < 1 / float(np.finfo(z.re.dtype).eps))


def _roots(z: Complex) -> tuple[Complex, Complex, Number]:
    """Returns the roots of 1 - z and 1 + z, and the imaginary part of arcsin(z)."""
    below, above = sqrt(Complex(1 - z.re, -z.im)), sqrt(Complex(1 + z.re, z.im))
    height = (below.re * above.im - below.im * above.re).apply("asinh")
    return below, above, rarely(_is_far(z), lambda: _log_of_size(z) + _LN2, height).with_sign(z.im)


def arcsin(z: Complex) -> Complex:
    below, above, height = _roots(z)
    across = where(_is_far(z), abs(z.im), below.re * above.re - below.im * above.im)
    return Complex(where(z.re.equals(0), z.re, z.re.apply("atan2", across)), height)


def arccos(z: Complex) -> Complex:
    below, above, height = _roots(z)
    angle = rarely(_is_far(z), lambda: abs(z.im).apply("atan2", z.re), 2 * below.re.apply("atan2", above.re))
    return Complex(where(z.re.equals(0), math.pi / 2, angle), -height)


def arccosh(z: Complex) -> Complex:
    turned = arccos(z)
    return Complex(abs(turned.im), turned.re.with_sign(z.im))


def arctanh(z: Complex) -> Complex:
    x, y = abs(z.re), abs(z.im)
    re = (4 * x / ((1 - x) * (1 - x) + y * y)).apply("log1p") * 0.25
    # Beside the pole, the square of y may underflow.
    re = rarely(x.equals(1) & (y < 2.0**-30), lambda: (_LN2 - y.apply("log")) * 0.5, re)
    near = Complex(re, (2 * y).apply("atan2", (1 - x) * (1 + x) - y * y) * 0.5)

    def far() -> Complex:
        half = abs(z.scaled(0.5))
        inverse = where(z.is_inf() | x.equals(0), 0, x * 0.25 / half / half)
        return Complex(inverse, where(y.is_nan() | half.is_nan(), np.nan, y.like(math.pi / 2)))

    result = rarely(_is_far(z), far, near)
    return Complex(result.re.with_sign(z.re), result.im.with_sign(z.im))


FUNCTIONS: dict[str, Callable[[Complex], Complex]] = {
    "conjugate": lambda z: Complex(z.re, -z.im),
    "rint": lambda z: Complex(z.re.apply("rint"), z.im.apply("rint")),
    "reciprocal": reciprocal,
    "sign": sign,
    "sqrt": sqrt,
    "exp": exp,
    "exp2": lambda z: exp(z.scaled(_LN2)),
    "expm1": expm1,
    "log": log,
    "log2": lambda z: log(z).scaled(1 / _LN2),
    "log10": lambda z: log(z).scaled(math.log10(math.e)),
    "log1p": log1p,
    "sinh": sinh,
    "cosh": cosh,
    "tanh": tanh,
    "sin": lambda z: sinh(z.swapped()).swapped(),
    "cos": lambda z: cosh(Complex(-z.im, z.re)),
    "tan": lambda z: tanh(z.swapped()).swapped(),
    "arcsin": arcsin,
    "arccos": arccos,
    "arctan": lambda z: arctanh(z.swapped()).swapped(),
    "arcsinh": lambda z: arcsin(z.swapped()).swapped(),
    "arccosh": arccosh,
    "arctanh": arctanh,
}
