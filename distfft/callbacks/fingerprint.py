"""Tells when a callback is certain to trace as it did before, so that a repeated call can skip the tracing.

That holds for a plain function that names nothing but numbers and NumPy's mathematics, with equal numbers as data,
and for a C++ callback with equal data.
"""

import dis
import math
from collections.abc import Hashable
from functools import lru_cache
from types import CodeType, FunctionType

import numpy as np

from distfft.callbacks.cpp import CppCallback, SourceCallback, packed
from distfft.callbacks.forms import Callback
from distfft.callbacks.symbols import UFUNCS

_ATTRIBUTES = UFUNCS | {"index", "freq", "local", "real", "imag", "conj", "where", "abs", "pi", "e", "inf"}
_NUMBERS = frozenset({bool, int, float, complex, *np.sctypeDict.values()} - {np.object_, np.void})
# Each remembered call keeps a copy of the data.
_MOST_DATA_BYTES = 2**16


def fingerprint(callback: object) -> Hashable:
    """None if there is no telling."""
    if callback is None:
        return ()
    if isinstance(callback, CppCallback):
        return _of_foreign(callback)
    function, data = (callback.function, callback.data) if type(callback) is Callback else (callback, None)
    if type(function) is not FunctionType or function.__kwdefaults__ or not (data is None or type(data) is dict):
        return None
    if (names := _global_names(function.__code__)) is None:
        return None
    try:
        values = [*(function.__globals__[name] for name in names), *(function.__defaults__ or ())]
        values += [cell.cell_contents for cell in function.__closure__ or ()]
    except (KeyError, ValueError):  # a built-in, or a variable without a value
        return None
    values += data.values() if data else ()
    if not all(type(value) in _NUMBERS or value is np or value is math for value in values):
        return None
    # Equal numbers may still differ in type or in the sign of zero.
    return function.__code__, tuple(data or ()), tuple(map(_exactly, values))


def _of_foreign(callback: CppCallback) -> Hashable:
    if len(data := packed(callback.data)) > _MOST_DATA_BYTES or callback.shared_bytes:
        return None
    if isinstance(callback, SourceCallback):
        return (
            (callback.source, callback.symbol, data) if type(callback.source) is type(callback.symbol) is str else None
        )
    return (repr(callback.address), data) if type(callback.address) in (int, dict) else None


def _exactly(value: object) -> object:
    return (
        (type(value), value.tobytes()) if isinstance(value, np.generic) else id(value) if value is np else repr(value)
    )


@lru_cache(maxsize=256)
def _global_names(code: CodeType) -> tuple[str, ...] | None:
    names = tuple(sorted({step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}))
    others = (
        step for step in dis.get_instructions(code) if step.opcode in dis.hasname and step.opname != "LOAD_GLOBAL"
    )
    harmless = all(step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval in _ATTRIBUTES for step in others)
    return names if harmless and not any(isinstance(constant, CodeType) for constant in code.co_consts) else None
