"""Recognises a callback that must trace as it did before, so that a call need not trace it again.

That is a plain function whose variables and data are the very numbers that they were, and whose tables lie where they
did. It may use only NumPy's and Python's arithmetic, and functions of its own kind.
"""

import cmath
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import lru_cache
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

import numpy as np

from distfft.callbacks.forms import Callback, Position
from distfft.callbacks.tables import NUMBERS
from distfft.callbacks.variables import variables_of
from distfft.recent import recalled

KEPT_FINGERPRINTS, MOST_VALUES = 64, 64
_NUMPY_NUMBERS = frozenset(kind for kind in np.sctypeDict.values() if issubclass(kind, np.number | np.bool))
_SCALARS = NUMBERS | _NUMPY_NUMBERS | {str, type(None)}
_OPERATIONS = {
    **{name: each for name, each in vars(np).items() if isinstance(each, np.ufunc | float)},
    **{name: kind for name, kind in np.sctypeDict.items() if kind in _NUMPY_NUMBERS},
    **{name: getattr(np, name) for name in ("where", "clip", "real", "imag", "angle", "sinc", "round")},
}
_MATHEMATICS = [(name, each) for module in (math, cmath) for name, each in vars(module).items() if name[0] != "_"]
_ATTRIBUTES = {
    *_OPERATIONS,
    *dict(_MATHEMATICS),
    *(field.name for field in fields(Position)),
    *("array", "dot", "full_like", "linalg", "norm", "ones_like", "polyval", "select", "sum", "zeros_like"),
    *("astype", "dtype", "get", "ndim", "shape", "start", "stop"),
}
_BUILTINS = abs, all, any, bool, complex, enumerate, float, int, len, max, min, pow, range, round, sum, tuple, zip
_BUILTIN_NAMES = {each.__name__ for each in _BUILTINS}
_PURE = {id(each) for each in (np, math, cmath, *_OPERATIONS.values(), *(each for _, each in _MATHEMATICS))}
# Stands for a variable that is not set, and for a table.
_UNSET, _TABLE = object(), object()


@dataclass(eq=False, slots=True)
class Fingerprint:
    """Stands for all calls of a callback with the same values."""

    values: list[Any]  # kept, so that their ids stay theirs
    addresses: Sequence[int]  # of its tables
    holds: bool = True  # until the trace turns out to depend on the tables' contents


class Fingerprints:
    """One plan's recent fingerprints. They keep no function and no table."""

    def __init__(self, locate: Callable[[Sequence[Any]], tuple[Hashable, list[int]]]) -> None:
        self._locate, self._recent = locate, dict[Hashable, Fingerprint]()

    def of(self, callback: Any) -> Fingerprint | None:
        function, data = (callback.function, callback.data) if type(callback) is Callback else (callback, None)
        if type(function) is not FunctionType or not _gather(function, values := list[Any]()):
            return None
        facts, addresses, tables = None, list[int](), []
        if data is not None:
            if type(data) is not dict:
                return None
            for name, value in data.items():
                if type(value) not in _SCALARS and type(value) is not tuple:
                    tables.append(value)
                    value = _TABLE
                values += name, value
        if tables:
            facts, addresses = self._locate(tables)
            if not facts:
                return None
        if not (fingerprint := self._recent.get(key := (*map(id, values), facts, *addresses))):
            if not all(map(_is_constant, values)) or not all(table.ndim for table in tables):
                return None
            fingerprint = recalled(self._recent, key, lambda: Fingerprint(values, addresses), KEPT_FINGERPRINTS)
        return fingerprint if fingerprint.holds else None


def without_contents(data: Mapping[str, Any] | None) -> dict[str, Any]:
    """Returns a recognised callback's data with tables that can be indexed by a position, and fail in any other use."""
    return {
        name: SimpleNamespace(in_device_memory=True, shape=value.shape, ndim=value.ndim, dtype=value.dtype)
        if hasattr(value, "strides") and type(value) not in _SCALARS
        else value
        for name, value in (data or {}).items()
    }


def _gather(function: FunctionType, values: list[Any]) -> bool:
    """Appends all that a function's result can depend on, unless it might do more than compute."""
    names = _globals_if_pure(code := function.__code__)
    if names is None or function.__kwdefaults__ or len(values) > MOST_VALUES:
        return False
    values.append(code)
    if not (names or function.__closure__ or function.__defaults__):
        return True
    variables = function.__globals__
    try:
        found = [variables.get(name, _UNSET) if name in _BUILTIN_NAMES else variables[name] for name in names]
        found += [cell.cell_contents for cell in function.__closure__ or ()]
    except (KeyError, ValueError):  # another builtin, or an empty cell
        return False
    for value in (*found, *(function.__defaults__ or ())):
        if type(value) is not FunctionType:
            values.append(value)
        elif not _gather(value, values):
            return False
    values.append(_UNSET)  # which ends its defaults
    return True


@lru_cache(maxsize=1024)
def _globals_if_pure(code: CodeType) -> tuple[str, ...] | None:
    used = variables_of(code)
    is_pure = used.only_reads and used.attributes <= _ATTRIBUTES and used.written_cells.isdisjoint(code.co_freevars)
    return used.globals if is_pure else None


def _is_constant(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_constant, value))
    return type(value) in _SCALARS or type(value) in (CodeType, range, object) or id(value) in _PURE
