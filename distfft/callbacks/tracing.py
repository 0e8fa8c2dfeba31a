"""Runs a callback on symbols, to learn what it computes."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import cache
from typing import Any

import numpy as np

from distfft.callbacks.expression import FROM_CORNER, INT64, Expression, Node, Place, structure_for
from distfft.callbacks.forms import Function
from distfft.callbacks.ranges import check_ranges
from distfft.callbacks.sampling import check_samples
from distfft.callbacks.symbols import HOW_TO_INDEX, SUPPORTED, Symbol, as_scalar, left_behind, lift, record
from distfft.callbacks.tables import READ_ONLY, Data
from distfft.errors import CallbackError
from distfft.geometry.dtypes import DType, part_of
from distfft.geometry.rulers import Ruler

# The keys of the traces that a second run has reproduced. A miss only costs that second run again.
_reproduced: set[Hashable] = set()
_MOST_REPRODUCED = 4096


def trace(
    function: Function | None, data: Mapping[str, Any] | None, place: Place, dtype: DType, scale: float = 1.0
) -> Expression | None:
    """Returns the expression that scales an element of a brick and then applies the function, or None for neither."""
    if function is None and scale == 1:
        return None
    # A function's value is scaled even by 1, so that a change of scale is not a change of structure.
    start, real = _start(dtype)
    expression = Expression([*start], [real(scale)], [])
    if function is not None:
        _call(function, data, place, expression)
    expression.structure = structure = structure_for(*expression.layout)
    key = getattr(function, "__qualname__", None), b"".join(expression.constants), structure  # type: ignore[arg-type]
    if expression.has_arrays:
        # A factor of zero could have hidden a difference.
        sampled = getattr(function, "__code__", None), structure, *map(bool, expression.constants)
        if sampled not in _reproduced:
            check_samples(function, Data(data or {}, place), expression, place)
            _note_reproduced(sampled)
    if not expression.tables and (shared := place.notes.get(key)):
        return shared
    if function is not None:
        check_ranges(expression, place)
        if key not in _reproduced:
            again = Expression([*start], expression.constants[:1], [])
            _call(function, data, place, again)
            _check_alike(function, expression, again)
            _note_reproduced(key)
    if not expression.tables:
        expression.is_shared = True
        place.note(key, expression)
    return expression


def _note_reproduced(key: Hashable) -> None:
    if len(_reproduced) >= _MOST_REPRODUCED:
        _reproduced.clear()
    _reproduced.add(key)


@cache
def _start(dtype: DType) -> tuple[list[Node], Any]:
    """Returns the nodes that come before a function's, and the type of the scale."""
    expression, real = Expression(), part_of(dtype).type
    value = expression.add(Node("value", dtype))
    expression.add(Node("scale", dtype, (value, expression.constant(real(1)))))
    return expression.nodes, real


def _recorded_once(build: Callable[[Any], Iterable[Symbol]]) -> Any:
    """Makes an attribute of the position. What it adds to an expression depends only on the key, and is noted."""
    name = build.__name__

    def get(self: "_TracedPosition") -> tuple[Symbol, ...]:
        if name in self._symbols:
            return self._symbols[name]
        expression = self._expression
        if expression.is_finished:
            raise left_behind()
        nodes, constants = expression.nodes, expression.constants
        if name not in self._nodes:
            key = self._key, name, len(nodes), len(constants)
            if known := self._place.notes.get(key):
                nodes += known[0]
                constants += known[1]
            else:
                own = [symbol.node for symbol in build(self)]
                self._place.note(key, known := (nodes[key[2] :], constants[key[3] :], self._nodes | {name: own}))
            self._key, self._nodes = key, known[2]
        symbols = self._symbols[name] = tuple([Symbol(expression, node) for node in self._nodes[name]])
        return symbols

    return property(get)


class _TracedPosition:
    """`Position`, recording only what the callback asks for."""

    __slots__ = ("_expression", "_key", "_nodes", "_place", "_symbols")

    def __init__(self, expression: Expression, place: Place) -> None:
        self._expression, self._place = expression, place
        self._key: Hashable = None  # says what has been recorded, and where
        self._nodes: dict[str, list[int]] = {}
        self._symbols: dict[str, tuple[Symbol, ...]] = {}

    @_recorded_once
    def index(self) -> Iterable[Symbol]:
        return [record(self._expression, "index", INT64, (), axis) for axis in range(len(self._place.lengths))]

    @_recorded_once
    def freq(self) -> Iterable[Symbol]:
        return map(_wave_number, self.index, self._place.negative_from, self._place.lengths)

    @_recorded_once
    def local(self) -> Iterable[Symbol]:
        if not self._place.is_callers:
            raise CallbackError('at.local in a filter needs a plan with spectrum="any"; otherwise use at.index')
        return map(_less, self.index, self._place.box.lower)

    @_recorded_once
    def x(self) -> Iterable[Symbol]:
        return map(Ruler.measure, self._place.rulers.x, self.index)

    @_recorded_once
    def k(self) -> Iterable[Symbol]:
        return map(Ruler.measure, self._place.rulers.k, self.freq)


def _wave_number(index: Symbol, negative_from: int, length: int) -> Symbol:
    # A product or conversion of 32-bit integers is one instruction.
    expression, integer = index.expression, np.int32 if length < 2**31 else np.int64
    turn, size = expression.constant(integer(negative_from)), expression.constant(integer(length))
    return record(expression, "frequency", INT64, (index.node, turn, size))


def _less(index: Symbol, lower: int) -> Symbol:
    corner = index.expression.constant(np.int64(lower))
    return record(index.expression, "subtract", INT64, (index.node, corner), FROM_CORNER)


def _name(function: Function) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _call(function: Function, data: Mapping[str, Any] | None, place: Place, expression: Expression) -> None:
    """Applies the function to the expression's last node. Its result becomes the last node."""
    if data is not None and type(data) is not dict and not isinstance(data, Mapping):
        raise CallbackError(f"callback data maps names to scalars and arrays; got {type(data).__name__}")
    nodes, position = expression.nodes, _TracedPosition(expression, place)
    dtype = nodes[-1].dtype
    try:
        result = function(Symbol(expression, len(nodes) - 1), position, Data(data or {}, place))  # type: ignore[arg-type]
        if result is None:
            raise CallbackError("it returned None; return the new value")
        if dtype.kind == "f" and as_scalar(result).dtype.kind == "c":
            raise CallbackError("it returned a complex value for real data; return its .real")
        if (last := lift(expression, result, dtype)) != len(nodes) - 1:
            expression.add(Node("cast", dtype, (last,)))
    except (Exception, SystemExit) as error:
        raise _explained(error, _name(function), data or {}) from error
    finally:
        expression.is_finished = True


def _explained(error: BaseException, name: str, data: Mapping[str, Any]) -> CallbackError:
    """Returns the error that tells a user what to write instead."""
    if isinstance(error, ValueError) and "read-only" in str(error):
        error = CallbackError(READ_ONLY)
    if isinstance(error, CallbackError):
        return CallbackError(f"callback {name} cannot be compiled: {error}")
    if isinstance(error, KeyError):
        return CallbackError(f"callback {name} asked for the key {error}; its data has {list(data)}")
    advice = HOW_TO_INDEX if isinstance(error, IndexError) and "integer" in str(error) else SUPPORTED
    return CallbackError(
        f"callback {name} raised {type(error).__name__}: {error}. "
        f"It is called as {name}(value, at, data), with one element; {advice}"
    )


def _check_alike(function: Function, first: Expression, second: Expression) -> None:
    if not are_alike(first, second):
        raise CallbackError(
            f"callback {_name(function)} is impure: two runs of it gave different numbers or operations. It does not "
            "run once for each element, so all elements would share one random number or count. For noise, draw an "
            'array beforehand, pass it in the data and write data["noise"][at.local]; pass a single draw as a scalar'
        )


def are_alike(first: Expression, second: Expression) -> bool:
    return (
        first.nodes == second.nodes
        and b"".join(first.constants) == b"".join(second.constants)  # type: ignore[arg-type]
        and all(map(_is_same_table, first.tables, second.tables))
    )


def _is_same_table(first: Any, second: Any) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    if not isinstance(first, np.ndarray) or not isinstance(second, np.ndarray):
        return getattr(first, "address", None) == getattr(second, "address", None)
    is_same_memory = (first.ctypes.data, first.strides) == (second.ctypes.data, second.strides)
    return is_same_memory or np.array_equal(first, second, equal_nan=True)
