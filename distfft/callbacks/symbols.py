"""The stand-in for one element that a callback computes with while it is traced. Types follow NumPy's rules."""

from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import Any, NoReturn

import numpy as np

from distfft.array_libraries import without_tangent
from distfft.callbacks.expression import INT64, Expression, Node, new_node
from distfft.errors import CallbackError
from distfft.geometry.dtypes import DType, part_of

_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
UFUNCS = frozenset(
    """
    add subtract multiply divide floor_divide remainder fmod power float_power negative positive reciprocal square
    absolute fabs sign signbit copysign conjugate sqrt cbrt hypot exp exp2 expm1 log log2 log10 log1p logaddexp
    logaddexp2 sin cos tan arcsin arccos arctan arctan2 sinh cosh tanh arcsinh arccosh arctanh deg2rad rad2deg degrees
    radians floor ceil trunc rint minimum maximum fmin fmax isnan isinf isfinite nextafter spacing ldexp gcd lcm
    heaviside logical_and logical_or logical_xor logical_not
    bitwise_and bitwise_or bitwise_xor invert left_shift right_shift
    """.split()  # noqa: SIM905
).union(_COMPARISONS)
SUPPORTED = "write it with arithmetic, comparisons, NumPy ufuncs, np.where, .real, .imag, .astype and np.conj"
HOW_TO_INDEX = 'to look up by position, put the array in the callback\'s data and write data["table"][at.index[0]]'
# A whole power up to this is compiled as products. Their rounding errors grow with the exponent.
MOST_FACTORS = 8
_BOOL = np.dtype(np.bool_)
_PART: dict[str, Any] = {"F": np.float32, "D": np.float64}
# Python's own numbers are weak: they adopt the other operand's precision.
_WEAK = frozenset({int, float, complex})


@cache
def compiled_dtype(dtype: DType) -> DType:
    """Returns the type in the processor's byte order, or refuses one that compiled code lacks."""
    if dtype.kind not in "biufc" or dtype.char in "gG":
        raise CallbackError(f"callbacks compute with numbers of up to double precision, not {dtype}")
    return np.dtype(dtype.name)


def _unary(ufunc: np.ufunc) -> Callable[["Symbol"], "Symbol"]:
    return lambda self: apply(self.expression, ufunc, self)


def _binary(ufunc: np.ufunc) -> tuple[Callable[["Symbol", Any], Any], Callable[["Symbol", Any], Any]]:
    """Returns an operator's method, and its reflected one."""
    return (
        lambda self, other: apply(self.expression, ufunc, self, other),
        lambda self, other: apply(self.expression, ufunc, other, self),
    )


class Symbol:
    """A node of the expression being traced. Like a NumPy scalar it never changes, so `a += b` binds a new one."""

    __slots__ = ("dtype", "expression", "node")

    def __init__(self, expression: Expression, node: int) -> None:
        self.expression, self.node, self.dtype = expression, node, expression.nodes[node].dtype

    __add__, __radd__ = _binary(np.add)
    __sub__, __rsub__ = _binary(np.subtract)
    __mul__, __rmul__ = _binary(np.multiply)
    __truediv__, __rtruediv__ = _binary(np.divide)
    __floordiv__, __rfloordiv__ = _binary(np.floor_divide)
    __mod__, __rmod__ = _binary(np.remainder)
    __divmod__, __rdivmod__ = (lambda a, b: (a // b, a % b)), (lambda a, b: (b // a, b % a))
    __and__, __rand__ = _binary(np.bitwise_and)
    __or__, __ror__ = _binary(np.bitwise_or)
    __xor__, __rxor__ = _binary(np.bitwise_xor)
    __lshift__, __rlshift__ = _binary(np.left_shift)
    __rshift__, __rrshift__ = _binary(np.right_shift)
    __lt__, __gt__ = _binary(np.less)
    __le__, __ge__ = _binary(np.less_equal)
    __eq__ = _binary(np.equal)[0]
    __ne__ = _binary(np.not_equal)[0]
    __neg__, __pos__, __abs__, __invert__ = map(_unary, (np.negative, np.positive, np.absolute, np.invert))
    conj = conjugate = _unary(np.conjugate)

    def __pow__(self, exponent: Any) -> "Symbol":
        # NumPy's operator does the same, and the zeros and infinities of complex numbers show it.
        if type(exponent) is int and exponent in (2, -1) and self.dtype.kind in "fc":
            return apply(self.expression, np.square if exponent == 2 else np.reciprocal, self)
        return apply(self.expression, np.power, self, exponent)

    def __rpow__(self, base: Any) -> "Symbol":
        # `(-1) ** k` centres a transform, and is an integer for a negative k too.
        alternates = type(base) is int and base == -1 and self.dtype.kind == "i"
        return apply(self.expression, np.power, base, self & 1 if alternates else self)

    @property
    def real(self) -> "Symbol":
        return self._part("real") if self.dtype.kind == "c" else self

    @property
    def imag(self) -> "Symbol":
        return self._part("imag") if self.dtype.kind == "c" else _full_like(self, 0)

    def _part(self, op: str) -> "Symbol":
        return record(self.expression, op, part_of(self.dtype), (self.node,))

    def astype(self, dtype: Any, *, copy: bool = True) -> "Symbol":
        target = compiled_dtype(np.dtype(dtype))
        if self.dtype.kind == "c" and target.kind not in "cb":
            raise CallbackError(f"converting a complex value to {target} would lose half of it; take .real or abs()")
        return Symbol(self.expression, lift(self.expression, self, target))

    def clip(self, min: Any = None, max: Any = None) -> Any:
        return _clip(self, min, max)

    def round(self, decimals: int = 0) -> Any:
        return _round(self, decimals)

    def __getattr__(self, name: str) -> Any:
        # On an array of symbols, such as np.array(at.freq), np.sqrt calls each one's method `sqrt`.
        if name in UFUNCS:
            return lambda *others: getattr(np, name)(self, *others)
        raise AttributeError(f"an element has no attribute {name!r}")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if "out" in options:
            raise CallbackError(f"np.{ufunc.__name__} cannot write an element into an array; write a = a + b, not +=")
        if method != "__call__" or options:
            raise CallbackError(f"np.{ufunc.__name__} can only be called plainly on single elements; {SUPPORTED}")
        if ufunc is np.divmod:
            return np.floor_divide(*inputs), np.remainder(*inputs)
        if len(inputs) > 2:
            _resolve(ufunc)  # which refuses it
        return apply(self.expression, ufunc, *inputs)

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, options: Any) -> Any:
        if function is np.where and len(args) == 3:
            return where(self.expression, *args)
        if function in REWRITTEN:
            return REWRITTEN[function](*args, **options)
        raise CallbackError(f"np.{function.__name__} is not an elementwise ufunc; {SUPPORTED}")

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        """Lets np.sum, np.dot and np.linalg.norm work on several symbols, as on any Python objects."""
        self._check_live()
        # On objects, NumPy would not conjugate for a norm, nor widen bools and short integers for a sum.
        if (dtype is not None and np.dtype(dtype).kind != "O") or (self.dtype != INT64 and self.dtype.kind != "f"):
            raise CallbackError(
                f"an element of type {self.dtype} cannot be put in this array; write sum([a, b]) for np.sum([a, b]) "
                f"and x.astype(np.float32) for np.float32(x); {HOW_TO_INDEX}"
            )
        holder, self.expression.has_arrays = np.empty(1, object), True
        holder[0] = self
        return holder.reshape(())

    def __repr__(self) -> str:
        return f"<{self.dtype} symbol of a callback>"

    def __str__(self) -> str:
        self._check_live()
        return repr(self)

    def __format__(self, specification: str) -> str:
        return str(self)

    def _check_live(self) -> None:
        if self.expression.is_finished:
            raise left_behind()

    def __bool__(self) -> NoReturn:
        self._check_live()
        raise CallbackError(
            "if, and, or, not, min and max cannot depend on an element or its position; "
            "write np.where(condition, a, b), &, |, ~, np.minimum or np.maximum"
        )

    def __float__(self, *digits: Any) -> NoReturn:
        self._check_live()
        raise CallbackError(
            "an element cannot become a Python number; write np.exp for math.exp, np.round for round, "
            "a + 1j * b for complex(a, b), and x.astype(float) for float(x)"
        )

    __complex__ = __int__ = __round__ = __float__

    def __index__(self) -> NoReturn:
        self._check_live()
        raise CallbackError(HOW_TO_INDEX)

    def __getitem__(self, *key: Any) -> NoReturn:
        self._check_live()
        raise CallbackError("a callback sees one element, which cannot be indexed; write np.where(condition, a, b)")

    __setitem__ = __getitem__


class _Alone:
    """The second operand of a ufunc that has none."""


_ALONE = _Alone()
# The operands whose type, or for a symbol whose node, decides what a ufunc adds to an expression.
_BY_TYPE = _WEAK | {Symbol, _Alone, np.float32, np.float64, np.complex64, np.complex128, np.int64}
# By the key of `apply`: the nodes that it adds, and the type of the constant among them.
_added: dict[Any, tuple[list[Node], Any]] = {}
_MOST_ADDED = 2**14


def left_behind() -> CallbackError:
    """Returns the error for a symbol that is used after its callback has returned."""
    return CallbackError(
        "a callback left one of its elements in an outer variable, but elements have no values while it is traced; "
        "compute everything afresh in each call, and take sums or extremes from the result array"
    )


def record(expression: Expression, op: str, dtype: DType, args: tuple[int, ...], slot: int = 0) -> Symbol:
    """Appends a node, and returns its symbol."""
    if expression.is_finished:
        raise left_behind()
    nodes = expression.nodes
    nodes.append(new_node(Node, (op, dtype, args, slot, None)))
    return Symbol(expression, len(nodes) - 1)


def lift(expression: Expression, operand: Any, dtype: DType) -> int:
    """Returns the node of a symbol or a number, converted to `dtype`."""
    if type(operand) is not Symbol and type(operand) not in _WEAK:
        operand = as_scalar(operand)
    if type(operand) is Symbol:
        if operand.expression is not expression or expression.is_finished:
            raise left_behind()
        return operand.node if operand.dtype is dtype else expression.cast(operand.node, dtype)
    if dtype.kind == "c" and not isinstance(operand, complex | np.complexfloating):
        # A real constant stays real up to the cast, so that back ends know its imaginary part.
        return expression.cast(expression.constant(_PART[dtype.char](operand)), dtype)
    return expression.constant(dtype.type(operand))


def as_scalar(operand: Any) -> Any:
    """Returns a symbol or a NumPy scalar, taking it out of an array without axes."""
    if isinstance(operand, Symbol | np.generic):
        return operand
    array = np.asarray(unmasked(without_tangent(operand)))
    if array.ndim:
        raise CallbackError(
            f"a callback sees one element, so it cannot be combined with a whole array of shape {array.shape}; "
            'put the array in the callback\'s data and write data["table"][at.local]'
        )
    if array.dtype.kind == "O" and type(array.item()) is Symbol:
        return array.item()
    return array.astype(compiled_dtype(array.dtype))[()]


def unmasked(array: Any) -> Any:
    """Returns its argument, unless that hides elements under a mask."""
    if (mask := getattr(array, "_mask", None)) is not None and np.any(mask):
        raise CallbackError("an array has masked elements, whose values mean nothing; pass array.filled(0)")
    return array


def _promotion_type(operand: Any) -> Any:
    if type(operand) is Symbol:
        return operand.dtype
    return type(operand) if type(operand) in _WEAK else compiled_dtype(as_scalar(operand).dtype)


def apply(expression: Expression, ufunc: np.ufunc, first: Any, second: Any = _ALONE) -> Any:
    """Records a ufunc of one or two operands. The nodes that it adds depend only on the key, and are remembered."""
    nodes, constants = expression.nodes, expression.constants
    key = (
        ufunc,
        (first.node, first.dtype) if type(first) is Symbol and first.expression is expression else type(first),
        (second.node, second.dtype) if type(second) is Symbol and second.expression is expression else type(second),
        ufunc is np.power and type(second) is int and second,
        len(nodes),
        len(constants),
    )
    if (known := _added.get(key)) and not expression.is_finished:
        added, convert = known
        try:
            if convert:
                constants.append(convert(second if type(first) is Symbol else first))
        except OverflowError:
            pass
        else:
            nodes += added
            return Symbol(expression, len(nodes) - 1)
    try:
        result = _applied(expression, ufunc, first, second)
    except OverflowError:
        if ufunc.__name__ not in _COMPARISONS:
            raise
        # NumPy compares with any Python integer, in or out of the other operand's range.
        return apply(expression, ufunc, as_scalar(first), as_scalar(second))
    kinds = {type(first), type(second)}
    if _BY_TYPE.issuperset(kinds) and Symbol in kinds and not (ufunc is np.power and np.int64 in kinds):
        if len(_added) >= _MOST_ADDED:
            _added.clear()
        _added[key] = nodes[key[-2] :], type(constants[-1]) if len(constants) > key[-1] else None
    return result


def _applied(expression: Expression, ufunc: np.ufunc, first: Any, second: Any) -> Any:
    if second is _ALONE:
        name, result, first_type = _resolve(ufunc, first.dtype)
        return record(expression, name, result, (lift(expression, first, first_type),))
    try:
        name, result, first_type, second_type = _resolve(ufunc, _promotion_type(first), _promotion_type(second))
    except CallbackError:
        if not any(isinstance(operand, np.ndarray) and operand.dtype.kind == "O" for operand in (first, second)):
            raise
        return _apply_to_each(expression, ufunc, first, second)
    if name == "power" and isinstance(second, int | np.integer) and _is_multiplied_out(int(second), result):
        exponent = expression.add(Node("literal", INT64, slot=int(second)))
        return record(expression, name, result, (lift(expression, first, first_type), exponent))
    return record(
        expression, name, result, (lift(expression, first, first_type), lift(expression, second, second_type))
    )


def _apply_to_each(expression: Expression, ufunc: np.ufunc, first: Any, second: Any) -> Any:
    """Combines a symbol with an array of symbols."""
    if type(first) is Symbol:
        return np.frompyfunc(lambda item: apply(expression, ufunc, first, item), 1, 1)(second)
    return np.frompyfunc(lambda item: apply(expression, ufunc, item, second), 1, 1)(first)


def _is_multiplied_out(exponent: int, result: DType) -> bool:
    return (-MOST_FACTORS if result.kind in "fc" else 0) <= exponent <= MOST_FACTORS


@cache
def _resolve(ufunc: np.ufunc, *operand_types: Any) -> tuple[Any, ...]:
    """Returns the ufunc's name, the type of its result, and those in which NumPy takes its operands."""
    if ufunc.__name__ not in UFUNCS or getattr(np, ufunc.__name__) is not ufunc:
        raise CallbackError(f"{ufunc.__name__} cannot be compiled; {SUPPORTED}, or pass its values as a table in data")
    *operands, result = map(compiled_dtype, ufunc.resolve_dtypes((*operand_types, None)))
    return ufunc.__name__, result, *operands


def operand_types(ufunc: np.ufunc, *numbers: Any) -> list[DType]:
    """Returns the types in which the ufunc takes these numbers. A comparison takes any integer as it is."""
    types, compares = _resolve(ufunc, *map(_promotion_type, numbers))[2:], ufunc.__name__ in _COMPARISONS
    return [INT64 if compares and np.can_cast(each, INT64) else each for each in types]


def where(expression: Expression, condition: Any, chosen: Any, otherwise: Any) -> Symbol:
    dtype = _common_type(_promotion_type(chosen), _promotion_type(otherwise))
    args = lift(expression, condition, _BOOL), lift(expression, chosen, dtype), lift(expression, otherwise, dtype)
    return record(expression, "where", dtype, args)


@cache
def _common_type(*types: Any) -> DType:
    return compiled_dtype(np.result_type(*(each() if isinstance(each, type) else each for each in types)))


def _full_like(model: Symbol, fill_value: Any, dtype: Any = None) -> Symbol:
    dtype = model.dtype if dtype is None else compiled_dtype(np.dtype(dtype))
    return Symbol(model.expression, lift(model.expression, fill_value, dtype))


def _angle(z: Any, deg: bool = False) -> Any:
    angle = np.arctan2(z.imag, z.real) if z.dtype.kind == "c" else np.arctan2(0, z)
    return angle * (180 / np.pi) if deg else angle


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    for bound, limit in (a_min, np.maximum), (min, np.maximum), (a_max, np.minimum), (max, np.minimum):
        a = a if bound is None else limit(a, bound)
    return a


def _round(a: Any, decimals: int = 0) -> Any:
    if a.dtype.kind in "iu" and decimals >= 0:
        return a
    if decimals == 0:
        return np.rint(a)
    if a.dtype.kind == "c":
        return _round(a.real, decimals) + 1j * _round(a.imag, decimals)
    unit = 10.0 ** abs(decimals)
    return (np.rint(a * unit) / unit if decimals > 0 else np.rint(a / unit) * unit).astype(a.dtype)


def _sinc(x: Any) -> Any:
    angle = np.pi * x
    angle = np.where(angle, angle, np.finfo(angle.dtype).eps)
    return np.sin(angle) / angle


def _select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Any:
    if type(default) in _WEAK:  # it takes the type of all choices, not of the last alone
        typed = [getattr(each, "dtype", each) for each in choicelist if hasattr(each, "dtype") or type(each) in _WEAK]
        default = np.result_type(*typed, default).type(default)
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        default = np.where(condition, choice, default)
    return default


# NumPy's functions that are not ufuncs, in terms of those that are.
REWRITTEN: dict[Any, Callable[..., Any]] = {
    np.real: lambda val: val.real,
    np.imag: lambda val: val.imag,
    np.astype: Symbol.astype,
    np.angle: _angle,
    np.clip: _clip,
    np.round: _round,
    np.around: _round,
    np.sinc: _sinc,
    np.select: _select,
    np.dot: np.multiply,
    np.polyval: lambda p, x: reduce(lambda total, term: total * x + term, np.asarray(p), np.zeros_like(x)),
    np.full_like: _full_like,
    np.zeros_like: lambda a, dtype=None: _full_like(a, 0, dtype),
    np.ones_like: lambda a, dtype=None: _full_like(a, 1, dtype),
}
