"""Runs a callback once on symbols, at every call, to learn what it computes."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, cast

import numpy as np

from distfft.callbacks.expression import INT64, Expression, Node, Place
from distfft.callbacks.forms import Function, Position
from distfft.callbacks.symbols import SUPPORTED, Symbol, lift
from distfft.callbacks.tables import check_lookups, indexable
from distfft.errors import CallbackError
from distfft.geometry.dtypes import DType, complex32, computed_as, float16


class _TracedPosition:
    """`Position`, recording only what the callback asks for."""

    def __init__(self, expression: Expression, place: Place) -> None:
        self._expression, self._place = expression, place

    @cached_property
    def index(self) -> tuple[Any, ...]:
        nodes = [Node("index", INT64, slot=axis) for axis in range(len(self._place.lengths))]
        return tuple(Symbol(self._expression, self._expression.add(node)) for node in nodes)

    @cached_property
    def freq(self) -> tuple[Any, ...]:
        return tuple(map(_wave_number, self.index, self._place.negative_from, self._place.lengths))

    @cached_property
    def local(self) -> tuple[Any, ...]:
        if not self._place.is_callers:
            raise CallbackError('at.local in a filter needs a plan with spectrum="any"; otherwise use at.index')
        return tuple(index - lower for index, lower in zip(self.index, self._place.box.lower, strict=True))


def _wave_number(index: Any, negative_from: int, length: int) -> Any:
    # A compiler that sees the narrow origin squares it in one instruction.
    narrow = index.astype(np.int32) if length < 2**31 else index
    return np.where(narrow >= negative_from, narrow - length, narrow).astype(INT64)


def trace(
    function: Function | None,
    data: Mapping[str, Any] | None,
    place: Place,
    *,
    stored: DType,
    computed: DType,
    scale: float = 1.0,
    result: DType | None = None,
) -> Expression | None:
    """Convert from `stored` to `computed`, scale, call the function, and round to a half `result`.

    None when there is nothing to do.
    """
    result = computed if result is None else result
    if function is None and stored == computed == result and scale == 1:
        return None
    expression = Expression()
    if stored in (float16, complex32):
        bits = expression.add(Node("value", np.dtype(f"u{stored.itemsize}")))
        given = expression.add(Node("from_half", computed_as(stored), (bits,)))
    else:
        given = expression.add(Node("value", stored))
    value = lift(expression, Symbol(expression, given), computed)
    if function is not None or scale != 1:
        # Even by 1, so that a change of scale is not a change of structure.
        value = value * scale
    if function is not None:
        if not isinstance(data, Mapping | None):
            raise CallbackError(f"callback data maps names to scalars and arrays; got {type(data).__name__}")
        value = _call(function, data or {}, place, value)
    last = expression.add(Node("cast", computed, (value.node,)))
    if result != computed:
        expression.add(Node("to_half", np.dtype(f"u{result.itemsize}"), (last,)))
    check_lookups(expression, place.box)
    return expression


def conversion(given: DType, wanted: DType) -> tuple[Node, ...]:
    return Node("value", given), Node("cast", wanted, (0,))


def _call(function: Function, data: Mapping[str, Any], place: Place, value: Symbol) -> Symbol:
    name = getattr(function, "__name__", type(function).__name__)
    position = cast(Position, _TracedPosition(value.expression, place))
    try:
        result = function(value, position, {key: indexable(key, item, place) for key, item in data.items()})
        if result is None:
            raise CallbackError("it returned None; return the new value")
        if value.dtype.kind == "f" and (result if isinstance(result, Symbol) else np.asarray(result)).dtype.kind == "c":
            raise CallbackError("it returned a complex value for real data; return its .real")
        return lift(value.expression, result, value.dtype)
    except CallbackError as error:
        raise CallbackError(f"callback {name} cannot be compiled: {error}") from error
    except KeyError as error:
        raise CallbackError(f"callback {name} asked for the key {error}; its data has {list(data)}") from error
    except (Exception, SystemExit) as error:
        raise CallbackError(
            f"callback {name} raised {type(error).__name__}: {error}. It is called as {name}(value, at, data); "
            + SUPPORTED
        ) from error
