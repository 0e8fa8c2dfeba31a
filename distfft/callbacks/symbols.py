"""The stand-in for one element that a callback computes with while it is traced. Types follow NumPy's rules."""

from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from distfft.callbacks.expression import Expression, Node
from distfft.errors import CallbackError
from distfft.geometry.dtypes import DType

UFUNCS = frozenset(
    """
    add subtract multiply divide floor_divide remainder fmod power float_power negative positive reciprocal square
    absolute fabs sign signbit copysign conjugate sqrt cbrt hypot exp exp2 expm1 log log2 log10 log1p logaddexp
    logaddexp2 sin cos tan arcsin arccos arctan arctan2 sinh cosh tanh arcsinh arccosh arctanh deg2rad rad2deg degrees
    radians floor ceil trunc rint minimum maximum fmin fmax isnan isinf isfinite nextafter spacing ldexp gcd lcm
    equal not_equal less less_equal greater greater_equal logical_and logical_or logical_xor logical_not
    bitwise_and bitwise_or bitwise_xor invert left_shift right_shift
    """.split()  # noqa: SIM905
)
SUPPORTED = "write it with arithmetic, comparisons, NumPy ufuncs, np.where, .real, .imag, .astype and np.conj"


@cache
def compiled_dtype(dtype: DType) -> DType:
    """The nearest type that compiled code has."""
    if dtype.kind not in "biufc" or dtype.char in "gG":
        raise CallbackError(f"callbacks compute with numbers of up to double precision, not {dtype}")
    return np.dtype(np.float32 if dtype.char == "e" else dtype.name)


class Symbol(NDArrayOperatorsMixin):
    __slots__ = ("expression", "node")

    def __init__(self, expression: Expression, node: int) -> None:
        self.expression, self.node = expression, node

    @property
    def dtype(self) -> DType:
        return self.expression.nodes[self.node].dtype

    @property
    def real(self) -> "Symbol":
        return self._part("real") if self.dtype.kind == "c" else self

    @property
    def imag(self) -> "Symbol":
        return self._part("imag") if self.dtype.kind == "c" else lift(self.expression, 0, self.dtype)

    def conjugate(self) -> "Symbol":
        return self._ufunc(np.conjugate, (self,))

    conj = conjugate

    def astype(self, dtype: Any) -> "Symbol":
        target = compiled_dtype(np.dtype(dtype))
        if self.dtype.kind == "c" and target.kind not in "cb":
            raise CallbackError(f"converting a complex value to {target} would lose half of it; take .real or abs()")
        return lift(self.expression, self, target)

    def _part(self, op: str) -> "Symbol":
        return self._new(op, np.finfo(self.dtype).dtype, self)

    def _new(self, op: str, dtype: DType, *args: "Symbol") -> "Symbol":
        return Symbol(self.expression, self.expression.add(Node(op, dtype, tuple(arg.node for arg in args))))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        # `a += b` arrives with out=(a,). Symbols are values, so the name is simply bound to the result.
        out = options.pop("out", ())
        if method != "__call__" or options or not all(target is inputs[0] for target in out):
            raise CallbackError(f"np.{ufunc.__name__} can only be called plainly on single elements; {SUPPORTED}")
        if ufunc in _REWRITTEN:
            return _REWRITTEN[ufunc](*inputs)
        return self._ufunc(ufunc, inputs)

    def _ufunc(self, ufunc: np.ufunc, inputs: tuple[Any, ...]) -> "Symbol":
        *operand_types, result_type = _resolve(ufunc, tuple(_promotion_type(operand) for operand in inputs))
        exponent = inputs[-1]
        if ufunc is np.power and result_type.kind == "i" and not isinstance(exponent, Symbol) and exponent < 0:
            raise CallbackError("an integer cannot be raised to a negative integer power; write k ** -2.0")
        operands = [lift(self.expression, *pair) for pair in zip(inputs, operand_types, strict=True)]
        return self._new(ufunc.__name__, result_type, *operands)

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, options: Any) -> Any:
        if function is np.where and len(args) == 3:
            kinds = [_promotion_type(branch) for branch in args[1:]]
            dtype = compiled_dtype(np.result_type(*(kind() if isinstance(kind, type) else kind for kind in kinds)))
            branches = [lift(self.expression, branch, dtype) for branch in args[1:]]
            return self._new("where", dtype, lift(self.expression, args[0], np.dtype(bool)), *branches)
        if function in _REWRITTEN:
            return _REWRITTEN[function](*args, **options)
        raise CallbackError(f"np.{function.__name__} is not an elementwise ufunc; {SUPPORTED}")

    def __bool__(self) -> NoReturn:
        raise CallbackError(
            "if, and, or, not, min and max cannot depend on an element or its position; "
            "write np.where(condition, a, b), &, |, ~, np.minimum or np.maximum"
        )

    def __float__(self) -> NoReturn:
        raise CallbackError(
            "an element cannot become a Python number; write np.exp for math.exp, a + 1j * b for complex(a, b), "
            "and x.astype(float) for float(x)"
        )

    __complex__ = __int__ = __float__

    def __array__(self, *args: Any, **options: Any) -> NoReturn:
        raise CallbackError(
            'to look up by position, put a NumPy array in the callback\'s data and write data["table"][at.index[0]]; '
            "to convert a type, write x.astype(np.float32)"
        )

    __index__ = __array__

    def __getitem__(self, *key: Any) -> NoReturn:
        raise CallbackError("a callback sees one element, which cannot be indexed; write np.where(condition, a, b)")

    __setitem__ = __getitem__


def lift(expression: Expression, operand: Any, dtype: DType) -> Symbol:
    """Any operand as a symbol of `dtype`."""
    if isinstance(operand, Symbol):
        if operand.expression is not expression:
            raise CallbackError("a value was kept from an earlier call of the callback; compute it afresh each time")
        if operand.dtype == dtype:
            return operand
        node = operand.node
    else:
        # A real constant stays real up to the cast, so that back ends can multiply by it without a complex product.
        real = np.dtype(_promotion_type(operand)).kind != "c" and dtype.kind == "c"
        node = expression.constant((np.finfo(dtype).dtype if real else dtype).type(np.asarray(operand).item()))
    return Symbol(expression, expression.cast(node, dtype))


def _promotion_type(operand: Any) -> DType | type:
    """Python's own numbers are weak: they adopt the other operand's precision."""
    if isinstance(operand, Symbol):
        return operand.dtype
    if type(operand) in (int, float, complex):
        return type(operand)
    array = np.asarray(operand)
    if array.ndim:
        raise CallbackError(
            f"a callback sees one element, so it cannot be combined with a whole array of shape {array.shape}; "
            'put the array in the callback\'s data and write data["table"][at.local]'
        )
    return compiled_dtype(array.dtype)


@cache
def _resolve(ufunc: np.ufunc, operand_types: tuple[DType | type, ...]) -> tuple[DType, ...]:
    if ufunc.__name__ not in UFUNCS or getattr(np, ufunc.__name__) is not ufunc:
        raise CallbackError(f"{ufunc.__name__} cannot be compiled; {SUPPORTED}, or pass its values as a table in data")
    return tuple(map(compiled_dtype, ufunc.resolve_dtypes((*operand_types, None))))


def _sinc(x: Any) -> Any:
    angle = np.pi * np.where(x == 0, 1e-20, x)
    return np.sin(angle) / angle


def _clip(x: Any, low: Any, high: Any) -> Any:
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


_REWRITTEN: dict[Any, Callable[..., Any]] = {
    np.real: lambda x: x.real,
    np.imag: lambda x: x.imag,
    np.angle: lambda x: np.arctan2(x.imag, x.real),
    np.clip: _clip,
    np.sinc: _sinc,
    np.divmod: lambda a, b: (a // b, a % b),
    np.heaviside: lambda x, at_zero: np.where(x == 0, at_zero, np.maximum(np.sign(x * 1.0), 0)),
    np.zeros_like: lambda x: lift(x.expression, 0, x.dtype),
    np.ones_like: lambda x: lift(x.expression, 1, x.dtype),
}
