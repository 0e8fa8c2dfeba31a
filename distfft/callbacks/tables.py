"""Arrays in a callback's data, which it may index by position.

Compiled code never raises, so every index is checked here, before any data moves.
"""

import ctypes
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from distfft.callbacks.expression import INT64, Expression, Node, Place, shifted_index
from distfft.callbacks.symbols import Symbol, compiled_dtype, lift
from distfft.errors import CallbackError
from distfft.geometry.box import Box

# Indices are evaluated this many at a time, so that checking needs no array of the brick's size.
CHECK_ELEMENTS = 1 << 16
_pointer_at, _OBJECT_HEADER = ctypes.c_size_t.from_address, object.__basicsize__


def host_address(array: NDArray[Any]) -> int:
    """Returns `array.ctypes.data` in a tenth of the time. It is the first field of NumPy's array object."""
    return _pointer_at(id(array) + _OBJECT_HEADER).value


class Table(np.ndarray[Any, Any]):
    """An ordinary array, except that indexing it with a position records a lookup."""

    def __getitem__(self, key: Any) -> Any:
        return _lookup(np.asarray(self), _as_tuple(key)) if _is_traced(key) else super().__getitem__(key)


class DeviceTable:
    """The same for an array in device memory, which compiled code reads where it lies."""

    def __init__(self, array: Any) -> None:
        self._array, self.shape, self.dtype, self.ndim = array, array.shape, array.dtype, array.ndim

    def __len__(self) -> int:
        return len(self._array)

    def __array__(self, *args: Any, **options: Any) -> NoReturn:
        raise CallbackError('a table in device memory can only be indexed; write data["table"][at.local]')

    def __getitem__(self, key: Any) -> Any:
        return _lookup(self._array, _as_tuple(key)) if _is_traced(key) else _on_device(self._array[key])


def in_device_memory(value: Any) -> bool:
    return getattr(value, "in_device_memory", False)


def _on_device(array: Any) -> Any:
    return DeviceTable(array) if array.ndim else np.asarray(array)[()]


class TableList(list[Any]):
    """Several arrays. Indexed with a position, it stands for the current brick's."""

    def __init__(self, name: str, tables: list[Any], place: Place) -> None:
        super().__init__(tables)
        self._name, self._place = name, place

    def __getitem__(self, key: Any) -> Any:
        if not _is_traced(key):
            return super().__getitem__(key)
        if len(self) != self._place.bricks:
            raise CallbackError(
                f"data[{self._name!r}] lists {len(self)} tables, but needs one for each of {self._place.bricks} bricks"
            )
        return self[self._place.number][key]


def indexable(name: str, value: Any, place: Place) -> Any:
    """A value of the callback's data, as the traced function sees it."""
    if isinstance(value, list):
        return TableList(name, [indexable(name, item, place) for item in value], place)
    if isinstance(value, tuple):
        return tuple(indexable(name, item, place) for item in value)
    if isinstance(value, np.ndarray):
        return value.view(Table) if value.ndim else value
    return _on_device(value) if in_device_memory(value) else value


def _as_tuple(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def _is_traced(key: Any) -> bool:
    return any(isinstance(index, Symbol) for index in _as_tuple(key))


def _lookup(table: Any, key: tuple[Any, ...]) -> Any:
    if len(key) != table.ndim:
        raise CallbackError(f"a table of shape {table.shape} takes {table.ndim} indices in one [], not {len(key)}")
    if not all((index.dtype if isinstance(index, Symbol) else np.asarray(index).dtype).kind in "iu" for index in key):
        raise CallbackError("a table's indices must be integers; write x.astype(int), or x // 2 for x / 2")
    expression = next(index.expression for index in key if isinstance(index, Symbol))
    indices = tuple(lift(expression, index, INT64).node for index in key)
    dtype = compiled_dtype(table.dtype)
    expression.tables.append(table.astype(dtype, copy=False) if isinstance(table, np.ndarray) else table)
    node = Node("lookup", expression.tables[-1].dtype, indices, len(expression.tables) - 1)
    return Symbol(expression, expression.cast(expression.add(node), dtype))


def check_lookups(expression: Expression, box: Box) -> None:
    for node in expression.nodes:
        if node.op != "lookup":
            continue
        shape = expression.tables[node.slot].shape
        for axis, (index, length) in enumerate(zip(node.args, shape, strict=True)):
            for low, high in _ranges(expression, index, box):
                if low < -length or high >= length:
                    raise CallbackError(
                        f"index {high if high >= length else low} is out of range for axis {axis} "
                        f"of a table of shape {shape}, in the brick {box}"
                    )


def _ranges(expression: Expression, node: int, box: Box) -> Iterable[tuple[int, int]]:
    if not (found := shifted_index(expression.nodes, node)):
        return ((values.min(), values.max()) for values in _values(expression, node, box))
    axis, shift = (
        expression.nodes[found[0]].slot,
        0 if found[1] is None else int(expression.constants[expression.nodes[found[1]].slot]),
    )
    return [(box.lower[axis] - shift, box.upper[axis] - 1 - shift)]


def _values(expression: Expression, node: int, box: Box) -> Iterator[NDArray[Any]]:
    """All that a node comes to within the box, in portions."""
    needed = expression.needed_for(node)
    if any(expression.nodes[number].op == "value" for number in needed):
        raise CallbackError(
            "a table's index cannot depend on the element's value, since its range could not be checked beforehand; "
            "index by position, or choose with np.where"
        )
    axes = sorted({expression.nodes[number].slot for number in needed if expression.nodes[number].op == "index"})
    portions: list[list[range]] = []
    room = CHECK_ELEMENTS
    for axis in reversed(axes):
        indices = range(box.lower[axis], box.upper[axis])
        portions.insert(0, [indices[start : start + room] for start in range(0, len(indices), room)])
        room = max(1, room // len(indices))
    for portion in itertools.product(*portions):
        grid = dict(zip(axes, np.ix_(*(np.arange(part.start, part.stop) for part in portion)), strict=True))
        values: dict[int, Any] = {}
        with np.errstate(all="ignore"):
            for number in needed:
                step = expression.nodes[number]
                values[number] = _evaluate(expression, step, [values[arg] for arg in step.args], grid)
        yield np.asarray(values[node])


def _evaluate(expression: Expression, node: Node, args: list[Any], grid: dict[int, NDArray[Any]]) -> Any:
    match node.op:
        case "index":
            return grid[node.slot]
        case "literal":
            return node.dtype.type(node.slot)
        case "constant":
            return expression.constants[node.slot]
        case "lookup":
            return np.asarray(expression.tables[node.slot])[tuple(args)]
        case "cast":
            return np.asarray(args[0]).astype(node.dtype)
        case _:
            return getattr(np, node.op)(*args)
