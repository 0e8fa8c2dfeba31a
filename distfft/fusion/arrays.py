"""The stand-ins that a fused function computes with: one for arrays on the grid, and one for values on the host."""

import math
import operator
from collections.abc import Callable, Iterator
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from distfft.callbacks.symbols import Symbol, apply
from distfft.callbacks.tables import NUMBERS
from distfft.errors import CallbackError
from distfft.geometry.box import Shape
from distfft.geometry.dtypes import DType, complex32, name_of

if TYPE_CHECKING:
    from distfft.fusion.recorder import Recorder

# A symbol for each field. Without a leading axis, it has no axes.
Cells = NDArray[Any]
_NO_SLICES = (
    "only a leading axis of fields can be indexed, since a pass sees one element of the grid at a time; "
    "to pick or set some elements, write np.where(condition, a, b) with side.indices() or side.wavenumbers()"
)
_NO_NUMBER = (
    "an array has no values while the function is traced, so it cannot decide an if or become a Python number; "
    "write np.where(condition, a, b), np.maximum(a, b), or np.exp for math.exp"
)
_ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
    "matmul": np.matmul,
}
_COMPARISONS = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}
_SLICING = (int, slice, type(None), type(...))
_UNARY = {"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert}
# An array's methods that do what NumPy's function of that name does.
_METHODS = frozenset({"sum", "prod", "mean", "max", "min", "any", "all", "clip", "round"})


class Unfusable(CallbackError):
    """What no pass can do. The host can, if it knows the operands."""


class Traced:
    """What the two stand-ins share: Python's operators and NumPy's protocols, which all go to the recorder."""

    __slots__ = ("recorder",)
    is_traced = True
    recorder: "Recorder"

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if Symbol in map(type, inputs):
            return NotImplemented
        if method == "at":  # which writes even to a read-only array
            refuse_write()
        return self.recorder.call(ufunc if method == "__call__" else getattr(ufunc, method), inputs, options)

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, options: Any) -> Any:
        return NotImplemented if Symbol in types else self.recorder.call(function, args, options)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.recorder.revealed(self), dtype, copy=copy)

    def __bool__(self) -> bool:
        return bool(self._number())

    def __int__(self) -> int:
        return int(self._number())

    def __float__(self) -> float:
        return float(self._number())

    def __complex__(self) -> complex:
        return complex(self._number())

    def __index__(self) -> int:
        return operator.index(self._number())

    def __format__(self, specification: str) -> str:
        return format(self._number(), specification) if specification else str(self)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.__copy__()  # type: ignore[attr-defined]

    def __iter__(self) -> Iterator[Any]:
        return (self[number] for number in range(len(self)))  # type: ignore[arg-type, index]

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return np.floor_divide(self, other), np.remainder(self, other)

    def _number(self) -> Any:
        return self.recorder.revealed(self)

    def _operate(self, python: Callable[..., Any], ufunc: np.ufunc, *operands: Any) -> Any:
        return self.recorder.call(ufunc, operands, {})

    def _update(self, python: Callable[..., Any], ufunc: np.ufunc, other: Any) -> Any:
        """Does `self += other` and its kin."""
        return self.recorder.call(ufunc, (self, other), {"out": self})


class HostValue(Traced):
    """A number among the arguments, a reduction's result, or anything that the host computes from those."""

    __slots__ = ("_is_array", "_is_writable", "slot")

    def __init__(self, recorder: "Recorder", slot: int, *, is_array: bool = False, is_writable: bool = True) -> None:
        """The slot of an array without axes holds its number."""
        self.recorder, self.slot, self._is_array, self._is_writable = recorder, slot, is_array, is_writable

    @property
    def sample(self) -> Any:
        """Its value in this call, or one of the same type if that is not known yet."""
        return self.recorder.graph.values[self.slot]

    def __repr__(self) -> str:
        return f"<{type(self.sample).__name__} of a fused function>"

    def __str__(self) -> str:
        return str(self._number())

    def __hash__(self) -> int:
        return hash(self._number())

    def __len__(self) -> int:
        return self.recorder.shape_of(self)[0] if np.ndim(self.sample) else len(self.sample)

    def __getitem__(self, key: Any) -> Any:
        if Symbol in map(type, _entries(key)):
            raise CallbackError("a reduction's result cannot be a table; return it, and pass it to a second function")
        return self.recorder.on_host(operator.getitem, self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._check_writable()
        raise CallbackError("the elements of a reduction's result cannot be set; write np.where(condition, a, b)")

    def __copy__(self) -> Any:
        if np.ndim(self.sample):
            return self.recorder.on_host(np.copy, self)
        return HostValue(self.recorder, self.slot, is_array=self._is_array)

    def __round__(self, *digits: int) -> Any:
        return self.recorder.on_host(round, self, *digits)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.sample, name):
            raise AttributeError(f"{self!r} has no attribute {name!r}")
        if name in ("shape", "size"):
            self.recorder.shape_of(self)
        if name in ("shape", "ndim", "size", "dtype"):
            return getattr(self.sample, name)
        if callable(getattr(self.sample, name)):
            return partial(self.recorder.on_host, _method, self, name)
        return self.recorder.on_host(getattr, self, name)

    def _operate(self, python: Callable[..., Any], ufunc: np.ufunc, *operands: Any) -> Any:
        """Between numbers Python's operator applies, so that the result adopts an array's precision as they do."""
        has_sequence = any(isinstance(each, list | tuple | str) for each in operands)
        if has_sequence and python is operator.mul and isinstance(self.sample, Integral):
            return NotImplemented  # so that the sequence is repeated
        if all(isinstance(each, HostValue | int | float | complex | np.generic | str | None) for each in operands):
            return self.recorder.on_host(python, *operands)
        return self.recorder.call(ufunc, operands, {})

    def _update(self, python: Callable[..., Any], ufunc: np.ufunc, other: Any) -> Any:
        """An array changes under all of its names, whereas a number is replaced."""
        if not self._is_array:
            return NotImplemented
        self._check_writable()
        self.slot = self.recorder.slot_of(self._operate(python, ufunc, self, other))
        return self

    def _check_writable(self) -> None:
        if not self._is_writable:
            raise CallbackError(
                "an array without axes is read as a number, and cannot be changed; return its new value"
            )


class TracedArray(Traced):
    """An array whose last axes lie on the grid, and whose leading axes hold fields.

    Indexing gives a view of `cells`, so a change in place reaches all that it would in NumPy.
    """

    __slots__ = ("cells", "dtype", "grid")

    def __init__(self, recorder: "Recorder", cells: Cells, grid: Shape, dtype: DType | None = None) -> None:
        self.recorder, self.cells, self.grid = recorder, cells, grid
        self.dtype: DType = cells.item(0).dtype if dtype is None else dtype

    @property
    def shape(self) -> Shape:
        return self.cells.shape + self.grid

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nodes(self) -> tuple[int, ...]:
        return tuple([cell.node for cell in self.cells.flat])

    @property
    def real(self) -> "TracedArray":
        return self._part("real") if self.cells.item(0).dtype.kind == "c" else self

    @real.setter
    def real(self, value: Any) -> None:
        refuse_write()

    @property
    def imag(self) -> "TracedArray":
        return self._part("imag")

    @imag.setter
    def imag(self, value: Any) -> None:
        refuse_write()

    def conjugate(self) -> Any:
        """As in NumPy, a real array's is that array, and no copy."""
        return np.conjugate(self) if self.cells.item(0).dtype.kind == "c" else self

    conj = conjugate

    def astype(self, dtype: Any, *, copy: bool = True) -> "TracedArray":
        if not copy and dtype == self.dtype:
            return self
        if complex32 == dtype:  # its parts are rounded only where they are stored
            return TracedArray(self.recorder, self.astype(np.complex64).cells, self.grid, complex32)
        return self.recorder.mapped(lambda cell: cell.astype(dtype), self)

    def copy(self, order: str = "C") -> "TracedArray":
        return TracedArray(self.recorder, self.cells.copy(), self.grid, self.dtype)

    __copy__ = copy

    def fill(self, value: Any) -> None:
        self.assign(value)

    def assign(self, value: Any) -> None:
        """Does `self[...] = value`."""
        self._check_writable()
        new = self.recorder.mapped(lambda old, cell: self.recorder.converted(cell, old.dtype), self, value)
        if new.shape != self.shape:
            raise CallbackError(f"values of shape {np.shape(value)} cannot be put in an array of shape {self.shape}")
        self.cells[...] = new.cells
        self.recorder.views.refresh()

    def __repr__(self) -> str:
        return f"<{name_of(self.dtype)} array {self.shape} of a fused function>"

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> Any:
        if Symbol in map(type, _entries(key)):
            return self.recorder.element(self, key)
        if (fields := self._of_fields(key)) is None:
            is_view = all(type(each) in _SLICING for each in _entries(key))
            return self.recorder.instead(_NO_SLICES, sliced if is_view else operator.getitem, self, key)
        return TracedArray(self.recorder, self.cells[*fields, ...], self.grid, self.dtype)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._check_writable()
        if getattr(key, "dtype", None) == np.bool_ and key.shape == self.shape and not np.ndim(value):
            self.assign(np.where(key, value, self))
        elif (fields := self._of_fields(key)) is None:
            self.assign(self.recorder.instead(_NO_SLICES, _with_items, self, key, value))
        else:
            (part := self[key]).assign(value)
            self.cells[*fields, ...] = part.cells  # a list of fields gives a copy
            self.recorder.views.refresh()

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return partial(getattr(np, name), self)
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"{self!r} has no attribute {name!r}")
        refusal = f".{name} is not elementwise; apply it to the result, outside the function"
        if name == "T":
            return self.recorder.instead(refusal, np.transpose, self)
        if callable(getattr(np.ndarray, name)):
            return partial(self.recorder.instead, refusal, _method, self, name)
        return self.recorder.instead(refusal, getattr, self, name)

    def _number(self) -> Any:
        return self.recorder.revealed(self, _NO_NUMBER)

    def _operate(self, python: Callable[..., Any], ufunc: np.ufunc, *operands: Any) -> Any:
        """Most operators have plain operands, and skip the recorder's search for what else they might be."""
        recorder, symbols = self.recorder, []
        for each in operands:
            if (
                type(each) is TracedArray
                and each.recorder is recorder
                and not each.cells.ndim
                and each.grid == self.grid
            ):
                symbols.append(each.cells.item())
            elif type(each) in NUMBERS:
                symbols.append(each)
        if len(symbols) < len(operands) or ufunc is np.matmul or (ufunc is np.power and self.dtype.kind not in "fc"):
            return recorder.call(ufunc, operands, {})
        cells = np.empty((), object)
        cells[()] = symbol = apply(recorder.graph.expression, ufunc, *symbols)
        return TracedArray(recorder, cells, self.grid, symbol.dtype)

    def _part(self, name: str) -> "TracedArray":
        taken = partial(self.recorder.mapped, operator.attrgetter(name), self)
        self.recorder.views.follow(part := taken(), [self], taken)
        return part

    def _of_fields(self, key: Any) -> tuple[Any, ...] | None:
        """Returns the part of a key that is for the leading axes, or None unless it takes the whole grid."""
        if type(key) is int and self.cells.ndim:
            return (key,)
        key = _entries(key)
        if any(isinstance(each, TracedArray) or np.ndim(each) > 1 for each in key if type(each) is not int):
            return None
        spare = self.ndim - sum(each is not None and each is not ... for each in key)
        place = next((place for place, each in enumerate(key) if each is ...), len(key))
        key = (*key[:place], *[slice(None)] * spare, *key[place + 1 :])
        fields, grid = key[: -len(self.grid)], key[-len(self.grid) :]
        if (fields and len(self.grid) < self.recorder.axes) or any(type(each) is not slice for each in grid):
            return None
        return fields if grid == (slice(None),) * len(grid) else None

    def _check_writable(self) -> None:
        if not self.cells.flags.writeable:
            refuse_write()


def refuse_write() -> NoReturn:
    raise CallbackError(
        "only the function's arguments and the arrays that it computes can be changed in place, and not through .real "
        "or .imag; write a = a + b, begin with np.zeros_like(a), or pass the array as an argument"
    )


def _entries(key: Any) -> tuple[Any, ...]:
    return key if type(key) is tuple else (key,)


def sliced(array: Any, key: Any) -> Any:
    """Indexing that gives a view, or one element."""
    return array[key]


def _method(owner: Any, name: str, *args: Any, **options: Any) -> Any:
    if name in ("sort", "partition", "put", "resize", "fill"):
        refuse_write()
    return getattr(owner, name)(*args, **options)


def _with_items(array: Any, key: Any, value: Any) -> NDArray[Any]:
    changed = np.array(array)
    changed[key] = value
    return changed


def _add_operators() -> None:
    def plain(python: Any, ufunc: np.ufunc, self: Traced, *other: Any) -> Any:
        return NotImplemented if other and type(other[0]) is Symbol else self._operate(python, ufunc, self, *other)

    def reflected(python: Any, ufunc: np.ufunc, self: Traced, other: Any) -> Any:
        return self._operate(python, ufunc, other, self)

    def in_place(python: Any, ufunc: np.ufunc, self: Traced, other: Any) -> Any:
        return self._update(python, ufunc, other)

    def define(prefix: str, form: Callable[..., Any], ufuncs: dict[str, Any]) -> None:
        def method(python: Any, ufunc: np.ufunc) -> Callable[..., Any]:
            return lambda *operands: form(python, ufunc, *operands)

        for name, ufunc in ufuncs.items():
            setattr(Traced, f"__{prefix}{name}__", method(getattr(operator, f"__{name}__"), ufunc))

    define("", plain, _ARITHMETIC | _COMPARISONS | _UNARY)
    define("r", reflected, _ARITHMETIC)
    define("i", in_place, _ARITHMETIC)


_add_operators()
