"""Lets a function see stand-ins for the arrays that it captures.

Otherwise NumPy would compute `kx**2 + ky**2` in full before the tracer saw any of it.
"""

import weakref
from collections.abc import Callable, Mapping
from copy import copy as shallow_copy
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np

from distfft.array_libraries import in_device_memory
from distfft.callbacks.bytecode import names_in
from distfft.callbacks.guards import SCALARS, is_plain_object
from distfft.errors import CallbackError
from distfft.fusion.arrays import Traced
from distfft.fusion.recorder import Recorder
from distfft.fusion.trees import Tree, flatten, unflatten
from distfft.runtime.memory import address_of, laid_over, owner_of, span_of

# A longer container is not searched for arrays at each trace.
MOST_ENTRIES = 64


class _Copied(NamedTuple):
    """An object, and the copy that has stand-ins for its arrays."""

    original: Any
    copy: Any
    attributes: dict[str, Any]  # the copy's, before the function ran


class Captures:
    """Makes copies of a function, and of the functions of its module that it calls, with other outer variables."""

    def __init__(self, recorder: Recorder, *, of_objects: bool) -> None:
        """With `of_objects`, objects that hold arrays are copied too, such as a method's `self`."""
        self._recorder, self._of_objects = recorder, of_objects
        self._module: dict[str, Any] | None = None
        self._objects: dict[int, _Copied] = {}  # by the original's id
        self._copies: dict[FunctionType, FunctionType] = {}
        self._containers: list[tuple[Any, Tree, list[Any], str]] = []  # each copy as it first was, and whose it is
        self._cells: list[tuple[str, CellType, Any]] = []  # those that have a copy, with their names and contents

    def rebound(self, value: Any) -> Any:
        """Returns a value with stand-ins for its arrays, or the value itself if it has none."""
        kind = type(value)
        if isinstance(value, np.ndarray) and kind not in (np.ndarray, np.memmap):
            # A stand-in would lack its operators and attributes, so the trace may have seen its contents.
            self._recorder.graph.single_use = f"it captures a {kind.__name__}, which is not a plain array"
            return value
        if _is_grid_array(value):
            return self._recorder.captured(value)
        if kind is FunctionType:
            return self._function(value)
        if kind is MethodType:
            return MethodType(self.rebound(value.__func__), self.rebound(value.__self__))
        if kind is partial:
            return partial(self.rebound(value.func), *self.rebound(value.args), **self.rebound(value.keywords))
        if isinstance(value, tuple | list | dict):
            return self._container(value) if len(value) <= MOST_ENTRIES else value
        return self._object(value) if self._of_objects and is_plain_object(value) else value

    def watch(self, copy: Any, whose: str) -> None:
        """Makes `finish` refuse a change to these nested containers, which would not reach the caller's."""
        self._containers.append((copy, flatten(copy, leaves := list[Any]()), leaves, whose))

    def finish(self) -> None:
        """Carries what the function has assigned to an object's copy over to the object."""
        for original, copy, before in self._objects.values():
            changed = {
                name: each for name, each in vars(copy).items() if name not in before or before[name] is not each
            }
            if any(isinstance(each, Traced) for each in changed.values()):
                raise CallbackError("it assigns one of its values to an attribute; return the value instead")
            vars(original).update(changed)
        for container, tree, entries, whose in self._containers:
            if flatten(container, after := list[Any]()) != tree or list(map(id, entries)) != list(map(id, after)):
                raise CallbackError(f"it changes a list or a dict {whose}; return the new value")
        for name, cell, contents in self._cells:
            if cell.cell_contents is not contents:
                raise CallbackError(f"one of its functions assigns {name}, which another reads; pass it as an argument")

    def _container(self, value: Any) -> Any:
        tree = flatten(value, leaves := list[Any]())
        if tree is None or not any(map(_is_grid_array, leaves)):
            return value
        # Any other entry of a list or a dict may be a counter or a log, which the function must be able to change.
        if not isinstance(value, tuple) and not all(map(_is_grid_array, leaves)):
            return value
        self.watch(copy := unflatten(tree, map(self.rebound, leaves)), "of arrays that it captures")
        return copy

    def _object(self, value: Any) -> Any:
        if id(value) not in self._objects:
            if all(each is self._arrays_of(each) for each in vars(value).values()):
                return value
            copy = shallow_copy(value)
            vars(copy).update({name: self._arrays_of(each) for name, each in vars(value).items()})
            self._objects[id(value)] = _Copied(value, copy, dict(vars(copy)))
        return self._objects[id(value)].copy

    def _arrays_of(self, attribute: Any) -> Any:
        return (
            self.rebound(attribute) if _is_grid_array(attribute) or isinstance(attribute, tuple | list) else attribute
        )

    def _function(self, function: FunctionType) -> FunctionType:
        self._module = self._module or function.__globals__
        if function.__globals__ is not self._module or function in self._copies:
            return self._copies.get(function, function)
        code, names = function.__code__, names_in(function.__code__)
        variables = function.__globals__ if names.writes_globals else _Globals(function.__globals__, self)
        originals = function.__closure__ or ()
        cells = [
            cell if name in names.written_cells or cell == CellType() or _is_plain(cell.cell_contents) else CellType()
            for name, cell in zip(code.co_freevars, originals, strict=True)
        ]
        # It is known before its variables are, since they may lead back to it.
        copy = self._copies[function] = FunctionType(code, variables, function.__name__, None, tuple(cells))
        copy.__defaults__, copy.__kwdefaults__ = map(self.rebound, (function.__defaults__, function.__kwdefaults__))
        copy.__dict__ = function.__dict__
        if not names.writes_globals:
            variables.update({name: self.rebound(variables[name]) for name in names.globals if name in variables})
        for name, cell, original in zip(code.co_freevars, cells, originals, strict=True):
            if cell is not original:
                cell.cell_contents = self.rebound(original.cell_contents)
                self._cells.append((name, original, original.cell_contents))
        return copy


class _Globals(dict[str, Any]):
    """A copy of a module's variables, which follows those that another function assigns meanwhile."""

    def __init__(self, live: dict[str, Any], captures: Captures) -> None:
        super().__init__(live)
        self._live, self._first = live, live.copy()
        self._captures = weakref.ref(captures)  # since a cycle would keep the module's old arrays alive

    def __getitem__(self, name: str) -> Any:
        value = self._live[name]
        if name in self._first and value is self._first[name]:
            return super().__getitem__(name)
        return captures.rebound(value) if (captures := self._captures()) else value


def _is_plain(value: Any) -> bool:
    return type(value) in SCALARS or isinstance(value, np.generic)


def _is_grid_array(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biufc" and value.dtype.char not in "gG"
    return in_device_memory(value) is True or hasattr(type(value), "__cuda_array_interface__")


def weakly_held(strangers: Mapping[int, Any]) -> dict[int, Callable[[], Any]]:
    """Returns what finds each array again, or None once nothing else keeps its memory.

    An array that does not outlive the call was computed in it, from contents that may have changed by the next.
    """

    def finder(given: Any) -> Callable[[], Any]:
        try:
            reference = weakref.ref(owner := owner_of(given))
        except TypeError:
            return lambda: None
        if owner is given:
            return reference
        place = given.shape, given.dtype, given.strides, address_of(given) - address_of(span_of(owner))
        return lambda: None if (found := reference()) is None else laid_over(span_of(found), *place)

    return {slot: finder(given) for slot, given in strangers.items()}
