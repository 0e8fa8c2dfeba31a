"""Spares a callback its trace when it comes again with the same numbers, and its guard holds."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from types import FunctionType
from typing import Any, NoReturn

from numpy import ndarray

from distfft.callbacks.expression import Expression, Place
from distfft.callbacks.forms import Function
from distfft.callbacks.guards import Guard, guard_of
from distfft.callbacks.ranges import reads_tables_to_check
from distfft.callbacks.tables import SCALAR_KEYS, DeviceTable
from distfft.callbacks.tracing import are_alike, trace
from distfft.errors import CallbackError
from distfft.geometry.dtypes import DType

_KEYS = SCALAR_KEYS | {ndarray: attrgetter("shape", "strides", "dtype")}


@dataclass(slots=True)
class _Kept:
    misses: int = 0
    guard: Guard | None = None
    expression: Expression | None = None  # without its tables
    tables: Sequence[Any] = ()  # their names in the data


class _Sealed(DeviceTable):
    """A table whose contents only compiled code can read."""

    is_traced, was_read = True, False

    def __array__(self, *args: Any, **options: Any) -> NoReturn:
        self.was_read = True  # some of NumPy's functions swallow the error
        super().__array__()

    def _part(self, key: Any) -> NoReturn:
        self.__array__()


def traced(
    function: Function | None, data: Mapping[str, Any] | None, place: Place, dtype: DType, scale: float
) -> Expression | None:
    """Returns what `trace` does."""
    if type(function) is not FunctionType or (data is not None and type(data) is not dict):
        return trace(function, data, place, dtype, scale)
    # A lambda in a loop is a new function at each call, so its variables tell calls apart.
    parts: list[Hashable] = [id(function.__code__), id(function.__globals__), dtype, scale or scale.hex()]
    try:
        for cell in function.__closure__ or ():
            parts.append(_KEYS.get(type(value := cell.cell_contents), id)(value))
    except ValueError:  # one has no value yet
        return trace(function, data, place, dtype, scale)
    if function.__defaults__ or function.__kwdefaults__:
        parts += [_KEYS.get(type(each), id)(each) for each in (*(function.__defaults__ or ()), function.__kwdefaults__)]
    for name, value in data.items() if data else ():
        parts += name, _KEYS.get(type(value), id)(value)
    if (kept := place.notes.get(key := tuple(parts))) and kept.guard and kept.guard.holds():
        kept.misses, expression = 0, kept.expression
        if not kept.tables:
            return expression
        tables = [*map(data.__getitem__, kept.tables)]  # type: ignore[index]
        return Expression(expression.nodes, expression.constants, tables, True, False, expression.structure)
    expression = trace(function, data, place, dtype, scale)
    if not kept:
        place.note(key, _Kept())
        return expression
    # Making a guard takes several traces' time, so it is tried ever more rarely until one has served.
    kept.misses += 1
    if kept.misses.bit_count() == 1 and (found := _guarded(function, data or {}, place, dtype, scale, expression)):
        place.note(key, _Kept(kept.misses, *found))
    return expression


def _guarded(
    function: FunctionType, data: dict[str, Any], place: Place, dtype: DType, scale: float, plain: Any
) -> tuple[Guard, Expression, list[Any]] | None:
    """Returns a guard, the `plain` trace as it holds for any contents of the tables, and the names of those."""
    # One array under two names must not look like one table.
    views = {name: value.view() for name, value in data.items() if type(value) is ndarray and value.dtype.isnative}
    guard = guard_of((function, *data, *(data[name] for name in data if name not in views)), {})
    if not guard or guard.arrays or guard.has_objects:
        return None
    sealed = {name: _Sealed(view) for name, view in views.items()}
    try:
        expression = trace(function, data | sealed, place, dtype, scale)
    except CallbackError:
        return None
    if not (expression and are_alike(expression, plain)) or any(each.was_read for each in sealed.values()):
        return None
    names = {id(view): name for name, view in views.items()}
    if not names.keys() >= set(map(id, expression.tables)) or reads_tables_to_check(expression):
        return None
    tables = [names[id(table)] for table in expression.tables]
    expression.tables.clear()
    return guard, expression, tables
