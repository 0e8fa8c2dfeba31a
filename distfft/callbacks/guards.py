"""Tells when a function need not be traced again, since it would do what it did before.

A guard is made from the function's bytecode. It follows the outer variables, and on each object that it meets the
attributes whose names any of the code mentions. Whatever could have an effect, or read something else, has no guard.
"""

import builtins
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial, reduce
from operator import attrgetter, call, getitem, is_
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from distfft.callbacks.bytecode import names_in
from distfft.callbacks.forms import Callback
from distfft.callbacks.tables import NUMBERS, is_array
from distfft.interruptions import ignoring_errors

# Checking more would take about as long as tracing.
MOST_WATCHED = 512
# Of more attributes, only the number is compared.
MOST_LISTED_NAMES = 64
SCALARS = NUMBERS | {str, type(None)}
# Those that ask for a type are missing, since stand-ins would answer otherwise.
_BUILTINS = """abs all any bool complex dict divmod enumerate filter float hash int len list map max min pow range
    reversed round slice sorted sum tuple zip NotImplemented Ellipsis"""
_NUMPY = "arange array asarray dtype empty errstate eye finfo full indices ones zeros"
_PURE = frozenset(
    map(id, [partial, reduce, Callback, *attrgetter(*_BUILTINS.split())(builtins), *attrgetter(*_NUMPY.split())(np)])
)
_READING = frozenset({"copy", "count", "get", "index", "items", "keys", "values"})
# A class's special methods that an expression does not call.
_UNCALLED = frozenset({"__new__", "__init__", "__post_init__", "__repr__", "__setattr__", "__delattr__", "__replace__"})
_MISSING, _NUMBER = object(), int | float | complex | np.number


def is_plain_object(value: Any) -> bool:
    """Whether it is no more than its attributes, so that a copy can stand for it."""
    kind = type(value)
    has_hooks = any(hasattr(kind, hook) for hook in ("__del__", "__copy__", "__setstate__", "__getattr__"))
    is_default = all(getattr(kind, name) is getattr(object, name) for name in ("__new__", "__reduce__"))
    return kind is SimpleNamespace or (is_default and hasattr(value, "__dict__") and not has_hooks)


class _Unguardable(Exception):
    """The function may have an effect, or read what a guard cannot watch."""


def guard_of(function: Any, readable: Mapping[type, frozenset[str]]) -> "Guard | None":
    """Returns a guard if there can be one. `readable` has types that it may use, with their constant attributes."""
    with ignoring_errors():  # the function's objects may raise anything when they are looked at
        return Guard(function, readable)
    return None


class Guard:
    """All that a function reads beside its arguments and the contents of arrays.

    Attributes:
        arrays: The arrays that the function can reach.
        has_objects: Whether it keeps objects alive, which may have arrays that the function does not read.
    """

    def __init__(self, function: Any, readable: Mapping[type, frozenset[str]]) -> None:
        self.arrays: list[Any] = []
        self.has_objects = self._may_format = False
        self._readable = {list: _READING, dict: _READING, **readable}
        # What is read at each check, and what that must give: the same object, or an equal one.
        self._readers, self._objects = list[Callable[[], Any]](), list[Any]()
        self._measurers, self._measures = list[Callable[[], Any]](), list[Any]()
        self._seen, self._attributes = dict[int, Any](), set[str]()
        self._owners: list[tuple[Any, set[str]]] = []  # each with the names that have been followed
        self._follow(function)
        while pending := [(owner, done, new) for owner, done in self._owners if (new := self._attributes - done)]:
            for owner, done, new in pending:
                done |= new
                self._follow_attributes(owner, new)
        if self.has_objects and self._may_format:  # an object's text shows attributes that no code names
            raise _Unguardable

    def holds(self) -> bool:
        try:
            return self._measures_hold() and all(map(is_, map(call, self._readers), self._objects))
        except ValueError:  # a variable has been deleted
            return False

    def renew(self) -> bool:
        """Takes the variables as they are now, if only numbers have changed. Returns whether it did."""
        with suppress(ValueError):
            if self._measures_hold():
                pairs = zip(self._objects, objects := list(map(call, self._readers)), strict=True)
                if all(old is new or (isinstance(old, _NUMBER) and type(new) is type(old)) for old, new in pairs):
                    self._objects = objects
                    return True
        return False

    def _measures_hold(self) -> bool:
        return list(map(call, self._measurers)) == self._measures

    def _watch(self, read: Callable[..., Any], *arguments: Any) -> Any:
        """Returns what that call gives, which must stay the same object."""
        if len(self._readers) > MOST_WATCHED:
            raise _Unguardable
        self._readers.append(partial(read, *arguments))
        self._objects.append(self._readers[-1]())
        return self._objects[-1]

    def _measure(self, measure: Callable[[Any], Any], value: Any) -> None:
        self._measurers.append(partial(measure, value))
        self._measures.append(self._measurers[-1]())

    def _follow(self, *values: Any) -> None:
        for value in values:
            if type(value) not in SCALARS and value is not _MISSING and id(value) not in self._seen:
                self._seen[id(value)] = value
                if not _is_constant(value):
                    self._follow_parts(value)

    def _follow_parts(self, value: Any) -> None:
        kind = type(value)
        if kind is FunctionType:
            self._follow_function(value)
        elif kind is MethodType and type(value.__self__) in self._readable:
            self._attributes.add(value.__name__)
            self._follow(value.__self__)
        elif kind in _PARTS:
            self._follow(*_PARTS[kind](value))
            if kind is partial:
                self._follow_entries(vars(value))
        elif hasattr(kind, "is_traced"):
            pass
        elif is_array(value):
            self.arrays.append(value)
            self._measure(attrgetter("shape", "dtype"), value)
        else:
            self._owners.append((value, set(kind._fields if issubclass(kind, tuple) else ())))  # type: ignore[attr-defined]
            if kind in (list, dict):
                self._follow_entries(value)
            elif kind not in self._readable:
                self._follow_object(value)

    def _follow_entries(self, container: list[Any] | dict[Any, Any]) -> None:
        keys = list(container) if isinstance(container, dict) else range(len(container))
        self._measure(list if isinstance(container, dict) else len, container)
        self._follow(*keys, *[self._watch(getitem, container, key) for key in keys])

    def _follow_object(self, value: Any) -> None:
        """Follows all that an expression can reach without naming an attribute."""
        if type(value) is ModuleType:
            scopes: list[Mapping[str, Any]] = [] if value is np else [vars(value)]
        elif type(value).__bases__ == (tuple,) and hasattr(value, "_fields"):
            self._follow(*value)
            scopes = [vars(type(value))]
        elif is_plain_object(value):
            self.has_objects, scopes = True, _scopes(value)[1:]
            self._watch(vars, value)
            self._watch(type, value)
            self._attributes |= set(vars(value) if type(value) is Callback else ())
        else:
            raise _Unguardable
        # An attribute that is still missing may be added, or imported when it is first used.
        for scope in _scopes(value):
            self._measure(list if len(scope) < MOST_LISTED_NAMES else len, scope)
        for scope in scopes:
            for name, member in scope.items():
                if name.startswith("__") and name not in _UNCALLED and (callable(member) or type(member) is property):
                    self._follow(self._watch(scope.get, name))

    def _follow_function(self, function: FunctionType) -> None:
        code, *defaults = (self._watch(getattr, function, name) for name in _OF_FUNCTIONS)
        names = names_in(code)
        if names.is_opaque or names.writes_globals or names.written_cells.intersection(code.co_freevars):
            raise _Unguardable
        self._attributes |= names.attributes
        self._may_format |= names.may_format
        for name in names.globals:
            value = self._watch(function.__globals__.get, name, _MISSING)
            self._follow(getattr(builtins, name, _MISSING) if value is _MISSING else value)
        self._follow(*defaults, *[self._watch(getattr, cell, "cell_contents") for cell in function.__closure__ or ()])
        self._measure(len, vars(function))
        self._owners.append((function, set()))

    def _follow_attributes(self, owner: Any, names: set[str]) -> None:
        if (allowed := self._readable.get(type(owner))) is not None:
            if any(hasattr(type(owner), name) for name in names - allowed):
                raise _Unguardable
            scopes = [getattr(owner, "__dict__", {})]
        else:
            scopes = _scopes(owner)
        for name in names:
            if any(name in scope for scope in scopes):
                self._follow(*[self._watch(scope.get, name, _MISSING) for scope in scopes])


_OF_FUNCTIONS = "__code__", "__defaults__", "__kwdefaults__"
_PARTS: dict[type, Callable[[Any], Iterable[Any]]] = {
    **dict.fromkeys([tuple, frozenset], iter),
    **dict.fromkeys([staticmethod, classmethod], lambda method: [method.__func__]),
    MethodType: attrgetter("__func__", "__self__"),
    partial: attrgetter("func", "args", "keywords"),
    property: lambda each: [each.fget],
    slice: attrgetter("start", "stop", "step"),
}


def _scopes(owner: Any) -> list[Mapping[str, Any]]:
    """The mappings in which its attributes are looked up."""
    classes = [] if type(owner) in (ModuleType, FunctionType, SimpleNamespace) else type(owner).__mro__[:-1]
    return [getattr(owner, "__dict__", {}), *map(vars, classes)]


def _is_constant(value: Any) -> bool:
    """Whether it cannot change, and a call of it depends only on the arguments."""
    kind = type(value)
    if id(value) in _PURE or kind is range or isinstance(value, np.number | np.bool_ | np.dtype):
        return True
    if kind is np.ufunc:
        return any("O" not in types for types in value.types)  # or else it calls Python code
    if kind is type(np.where):
        return not value.__name__.startswith("save")
    if kind is type:
        return value.__module__ in ("builtins", "numpy") and issubclass(value, np.generic | Exception)
    return kind is BuiltinFunctionType and value.__module__ in ("math", "cmath")
