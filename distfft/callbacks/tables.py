"""A callback's data as its function sees it: read-only, with arrays that a position can index."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import numpy as np
from numpy import ndarray
from numpy.typing import NDArray

from distfft.array_libraries import in_device_memory
from distfft.callbacks.expression import INT64, Expression, Place
from distfft.callbacks.symbols import Symbol, as_scalar, compiled_dtype, lift, record, unmasked
from distfft.errors import CallbackError

NUMBERS = frozenset({bool, int, float, complex})
# By type, what makes a key of a scalar. Unlike equality, these tell 1 from 1.0, and 0.0 from -0.0.
SCALAR_KEYS: dict[type, Callable[[Any], Any]] = {int: hex, float: float.hex}
SCALAR_KEYS |= dict.fromkeys([type(None), bool, complex, str], repr)
SCALAR_KEYS |= dict.fromkeys([np.float32, np.float64, np.complex64, np.complex128], lambda x: (x.dtype, x.tobytes()))
READ_ONLY = (
    "it writes to its data, which is read-only: the function runs on symbols, not once for each element; "
    "change the data between calls, and take sums or counts from the result array"
)
_ARRAY_PROTOCOLS = ("__array__", "__array_interface__", "__dlpack__")


def is_array(value: Any) -> bool:
    """Whether it is an array of any library, or a buffer of numbers."""
    if isinstance(value, np.generic | Symbol) or callable(value):
        return False
    protocols = (hasattr(value, name) for name in _ARRAY_PROTOCOLS)
    return isinstance(value, memoryview) or hasattr(value, "buffer_info") or in_device_memory(value) or any(protocols)


def _refuse_write(*args: Any, **options: Any) -> NoReturn:
    raise CallbackError(READ_ONLY)


class Data(Mapping[Any, Any]):
    """The `data` argument. An entry is wrapped when it is asked for."""

    __slots__ = ("_entries", "_place")

    def __init__(self, entries: Mapping[Any, Any], place: Place) -> None:
        self._entries, self._place = entries, place

    def __getitem__(self, name: Any) -> Any:
        return _wrapped(name, self._entries[name], self._place)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def copy(self) -> dict[Any, Any]:
        return dict(self)

    def __or__(self, other: Mapping[Any, Any]) -> dict[Any, Any]:
        return {**self, **other}

    def __ror__(self, other: Mapping[Any, Any]) -> dict[Any, Any]:
        return {**other, **self}

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse_write


class Table(np.ndarray[Any, Any]):
    """An ordinary array, except that indexing it with a position records a lookup."""

    def __getitem__(self, key: Any) -> Any:
        if type(key) is Symbol:
            return _lookup(key.expression, self, (key,))
        return _lookup(expression, self, key) if (expression := _traced_in(key)) else super().__getitem__(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        if not self.flags.writeable or _traced_in(key):
            _refuse_write()
        super().__setitem__(key, value)


class DeviceTable:
    """The same for an array in device memory, which compiled code reads where it lies."""

    def __init__(self, array: Any) -> None:
        self._array, self.shape, self.dtype, self.ndim = array, array.shape, array.dtype, array.ndim

    def __len__(self) -> int:
        return len(self._array)

    def __array__(self, *args: Any, **options: Any) -> NoReturn:
        raise CallbackError('a table in device memory can only be indexed; write data["table"][at.local]')

    __bool__ = __eq__ = __ne__ = __array__

    def __getitem__(self, key: Any) -> Any:
        if expression := _traced_in(key):
            return _lookup(expression, self._array, key if isinstance(key, tuple) else (key,))
        return self._part(key)

    __setitem__ = _refuse_write

    def _part(self, key: Any) -> Any:
        return _on_device(self._array[key])


class _Entries:
    """Lets a position index a list or a tuple. Numbers are one table, and arrays are one for each brick."""

    name: Any
    place: Place

    def __getitem__(self: Any, key: Any) -> Any:
        if not _traced_in(key):
            return super().__getitem__(key)  # type: ignore[misc]
        if not all(_is_table(item) for item in self):
            return np.asarray(self).view(Table)[key]
        if len(self) != self.place.bricks:
            raise CallbackError(
                f"data[{self.name!r}] lists {len(self)} tables, but needs one for each of {self.place.bricks} bricks"
            )
        return self[self.place.number][key]


class _Tuple(_Entries, tuple[Any, ...]):
    pass


class _List(_Entries, list[Any]):
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse_write
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse_write


def _is_table(item: Any) -> bool:
    return isinstance(item, Table | DeviceTable) or (hasattr(item, "is_traced") and np.ndim(item) > 0)


def _wrapped(name: Any, value: Any, place: Place) -> Any:
    if type(value) is not ndarray:
        if type(value) in NUMBERS or hasattr(value, "is_traced"):  # a fused function's stand-in
            return value
        if isinstance(value, list | tuple):
            items = [_wrapped(name, item, place) for item in value]
            if hasattr(value, "_make"):  # a named tuple
                return value._make(items)
            entries = _List(items) if isinstance(value, list) else _Tuple(items)
            entries.name, entries.place = name, place
            return entries
        if type(value) is dict:
            return Data(value, place)
        if in_device_memory(value):
            return _on_device(value)
        if not is_array(value):
            return value
        value = _as_array(name, value)
    table = value.view(Table)
    table.setflags(False)
    return table


def _as_array(name: Any, value: Any) -> NDArray[Any]:
    try:
        only_dlpack = [hasattr(value, protocol) for protocol in _ARRAY_PROTOCOLS] == [False, False, True]
        return np.from_dlpack(value) if only_dlpack else np.asarray(unmasked(value))
    except (BufferError, RuntimeError, TypeError) as error:
        raise CallbackError(f"data[{name!r}] cannot be read as a NumPy array: {error}") from error


def _on_device(array: Any) -> Any:
    return DeviceTable(array) if array.ndim else np.asarray(array)[()]


def _traced_in(key: Any) -> Expression | None:
    """Returns the expression of the key's symbols, if it has any."""
    for index in key if isinstance(key, tuple) else (key,):
        if type(index) is Symbol:
            return index.expression
    return None


def _lookup(expression: Expression, table: Any, key: tuple[Any, ...]) -> Symbol:
    if len(key) != table.ndim:
        raise CallbackError(f"a table of shape {table.shape} takes {table.ndim} indices in one [], not {len(key)}")
    indices = []
    for index in key:
        if type(index) is Symbol and index.dtype is INT64 and index.expression is expression:
            indices.append(index.node)
            continue
        if (index if type(index) is Symbol else as_scalar(index)).dtype.kind not in "iu":
            raise CallbackError("a table's indices must be integers; write x.astype(int), or x // 2 for x / 2")
        indices.append(lift(expression, index, INT64))
    dtype = compiled_dtype(table.dtype)
    # An array that the function made itself is copied, since it may go on to change it.
    if type(table) is Table and (table.flags.writeable or not table.dtype.isnative):
        table = table.astype(dtype)
    expression.tables.append(table)
    return record(expression, "lookup", dtype, tuple(indices), len(expression.tables) - 1)
