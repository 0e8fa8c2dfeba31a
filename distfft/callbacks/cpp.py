"""Callbacks in C++ or already compiled, with rocFFT's signatures. They do their own loading and storing."""

import re
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np

from distfft.callbacks.expression import INT64, NOTHING, CppCode, Expression, Node, Place
from distfft.errors import CallbackError
from distfft.geometry.dtypes import DType, computed_as
from distfft.geometry.strides import round_up

# The places of a foreign expression's constants. A stride per axis follows them.
BUFFER, FUNCTION, SCALE, ORIGIN = range(4)
_SYMBOL = re.compile(r"[A-Za-z_][\w:]*(<[\w:<>, ]*>)?", re.ASCII)


@dataclass(frozen=True, eq=False)
class SourceCallback:
    """C++ source, compiled at run time, and the name of the function in it."""

    source: str
    symbol: str
    data: Any = None
    shared_bytes: int = 0


@dataclass(frozen=True, eq=False)
class PointerCallback:
    """A compiled function's address, or a mapping from each device to its own."""

    address: int | Mapping[int, int]
    data: Any = None
    shared_bytes: int = 0


CppCallback = SourceCallback | PointerCallback


def check_source(source: object, symbol: object) -> None:
    if not isinstance(source, str) or "\0" in source:
        raise CallbackError("a callback's source must be text, without null characters")
    if not isinstance(symbol, str) or not _SYMBOL.fullmatch(symbol):
        raise CallbackError(f"a callback's symbol must be the name of a C++ function, not {symbol!r}")


def packed(data: Any) -> bytes:
    if data is None or isinstance(data, bytes | bytearray | memoryview):
        return bytes(data or b"")
    if isinstance(data, np.generic | np.ndarray) and not data.dtype.hasobject:
        return data.tobytes()
    if isinstance(data, Mapping):
        values = [value for entry in data.values() for value in np.ravel(entry)]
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
    place: Place,
    device: int,
    element: DType,
    itemsize: int,
    scale: float,
) -> Expression:
    """`element` is the side's type, and `itemsize` that of the caller's array. `aim` must follow."""
    if callback.shared_bytes:
        raise CallbackError("callbacks get no shared memory, as in rocFFT; shared_bytes must be 0")
    if isinstance(callback, SourceCallback):
        check_source(callback.source, callback.symbol)
        code, function = CppCode(direction, callback.source, callback.symbol, element, itemsize), 0
    else:
        code, function = CppCode(direction, None, "", element, itemsize), address_on(callback, device)
    computed, expression = computed_as(element), Expression()
    value = expression.add(Node("value", NOTHING if direction == "load" else computed))
    numbers = [
        np.int64(0),
        np.int64(function),
        np.finfo(computed).dtype.type(scale),
        *map(np.int64, (0, *place.box.lower)),
    ]
    buffer, pointer, factor, offset, *strides = map(expression.constant, numbers)
    for axis, stride in enumerate(strides):
        step = expression.add(Node("multiply", INT64, (expression.add(Node("index", INT64, slot=axis)), stride)))
        offset = expression.add(Node("add", INT64, (offset, step)))
    content = packed(data)
    # Doubles, so that the data is aligned for any of its members.
    expression.tables.append(np.frombuffer(bytearray(content.ljust(round_up(len(content), 16), b"\0")), np.complex128))
    address = expression.add(Node("address", INT64, (buffer,)))
    arguments = (buffer, offset, address, pointer, *([value, factor] if direction == "store" else []))
    expression.add(Node("cpp", computed if direction == "load" else NOTHING, arguments, code=code))
    return expression


def aim(expression: Expression, address: int, lower: Sequence[int], strides: Sequence[int], itemsize: int) -> None:
    """Points it at the array that it will see. `strides` are in bytes."""
    steps = [stride // itemsize for stride in strides]
    origin = -sum(low * step for low, step in zip(lower, steps, strict=True))
    expression.constants[BUFFER], expression.constants[ORIGIN:] = (
        np.int64(address),
        list(map(np.int64, (origin, *steps))),
    )
