"""Callbacks in C++ or already compiled, with rocFFT's signatures. They do their own loading and storing."""

import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np

from distfft.callbacks.expression import CppCode, Expression, Node
from distfft.callbacks.symbols import unmasked
from distfft.errors import CallbackError
from distfft.geometry.dtypes import DType, computed_as
from distfft.geometry.strides import round_up

# Making an expression takes longer than a small transform, so those with up to this much data are remembered.
_REMEMBERED_BYTES = 2**12
_SYMBOL = re.compile(r"[A-Za-z_][\w:]*(<[\w:<>, ]*>)?", re.ASCII)


@dataclass(frozen=True, eq=False)
class SourceCallback:
    """A callback in C++, which is compiled at run time.

    Args:
        source: The text, which defines a function with the signature of rocFFT's load or store callback.
        symbol: That function's name.
        data: What its `data` argument points to: bytes, a NumPy scalar or array, or a mapping of real numbers.
        shared_bytes: Must be 0, as in rocFFT.
        elementwise: Declares that it only reads or only writes `buffer[offset]`, and uses the offset for nothing else.
            rocFFT's own plan can then be given it.
    """

    source: str
    symbol: str
    data: Any = None
    shared_bytes: int = 0
    elementwise: bool = False


@dataclass(frozen=True, eq=False)
class PointerCallback:
    """A callback that is already compiled.

    Args:
        address: The function's address, or a mapping from each device to its own.
        data: As for `SourceCallback`.
        shared_bytes: Must be 0, as in rocFFT.
        elementwise: As for `SourceCallback`, and that all devices' functions do the same.
    """

    address: int | Mapping[int, int]
    data: Any = None
    shared_bytes: int = 0
    elementwise: bool = False


CppCallback = SourceCallback | PointerCallback


def check_source(source: object, symbol: object) -> None:
    if not isinstance(source, str) or "\0" in source:
        raise CallbackError("a callback's source must be text, without null characters")
    if not isinstance(symbol, str) or not _SYMBOL.fullmatch(symbol):
        raise CallbackError(f"a callback's symbol must be the name of a C++ function, not {symbol!r}")


def packed(data: Any) -> bytes:
    """Returns the bytes that a C++ callback's `data` points to. A mapping becomes a struct of doubles."""
    if type(data) is dict and {*map(type, data.values())} <= {float}:  # the usual case, which must be quick
        return struct.pack(f"{len(data)}d", *data.values())
    if data is None or isinstance(data, bytes | bytearray | memoryview):
        return bytes(data or b"")
    if isinstance(data, np.generic | np.ndarray) and not data.dtype.hasobject:
        return unmasked(data).tobytes()
    if isinstance(data, Mapping):
        values = [value for entry in data.values() for value in np.ravel(unmasked(entry))]
        if all(isinstance(value, Real | np.bool) for value in values):
            return struct.pack(f"{len(values)}d", *values)
    raise CallbackError(
        "a C++ callback's data is bytes, a NumPy scalar or array, or a mapping of names to real numbers"
    )


def address_on(callback: PointerCallback, device: int) -> int:
    address = callback.address.get(device) if isinstance(callback.address, Mapping) else callback.address
    if not isinstance(address, Integral) or not 0 < int(address) < 2**63:
        raise CallbackError(f"a PointerCallback needs a function's address for device {device}, not {address!r}")
    return int(address)


def cpp_expression(
    callback: CppCallback,
    data: Any,
    direction: Literal["load", "store"],
    device: int,
    element: DType,
    itemsize: int,
    scale: float,
) -> Expression:
    """An expression of one node. Its constants are the function's address and the scale, and its table is the data.

    `element` is the side's type, and `itemsize` that of the caller's array.
    """
    if callback.shared_bytes:
        raise CallbackError("callbacks get no shared memory, as in rocFFT; shared_bytes must be 0")
    if isinstance(callback, SourceCallback):
        if type(callback.source) is not str or type(callback.symbol) is not str:
            check_source(callback.source, callback.symbol)  # text is checked once, by `_expression`
        source, symbol, function = callback.source, callback.symbol, 0
    else:
        source, symbol, function = None, "", address_on(callback, device)
    code = (direction, source, symbol, element, itemsize, bool(callback.elementwise))
    content = packed(data)
    # Zeros are equal whatever their signs, so a scale of zero is not remembered.
    remembers = scale and len(content) <= _REMEMBERED_BYTES
    return (_remembered if remembers else _expression)(code, function, content, scale)


def _expression(code: tuple[Any, ...], function: int, content: bytes, scale: float) -> Expression:
    cpp = CppCode(*code)
    if cpp.source is not None:
        check_source(cpp.source, cpp.symbol)
    computed = computed_as(cpp.element)
    # Doubles, so that the data is aligned for any of its members.
    table = np.frombuffer(bytearray(content.ljust(round_up(len(content), 16), b"\0")), np.complex128)
    constants = [np.int64(function), np.finfo(computed).dtype.type(scale)]
    return Expression([Node("cpp", computed, code=cpp)], constants, [table], is_shared=True)


_remembered = lru_cache(maxsize=32)(_expression)
