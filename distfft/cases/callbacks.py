"""A case's callbacks as the library's."""

import runpy
from typing import Any

from distfft import Callback, CaseError, Position
from distfft.cases.case import ArithmeticCallback, CaseCallback, PythonCallback

OPPOSITE = {"multiply": "divide", "divide": "multiply", "add": "subtract", "subtract": "add"}


def multiply(value: Any, at: Position, data: Any) -> Any:
    return value * data["scalar"]


def divide(value: Any, at: Position, data: Any) -> Any:
    return value / data["scalar"]


def add(value: Any, at: Position, data: Any) -> Any:
    return value + data["scalar"]


def subtract(value: Any, at: Position, data: Any) -> Any:
    return value - data["scalar"]


_FUNCTIONS = {function.__name__: function for function in (multiply, divide, add, subtract)}


class CallbackMaker:
    """Runs each Python file once per case."""

    def __init__(self) -> None:
        self._files: dict[str, dict[str, Any]] = {}

    def make(self, callback: CaseCallback | None, *, undo: bool = False) -> Callback | None:
        if callback is None:
            return None
        if isinstance(callback, ArithmeticCallback):
            return Callback(_FUNCTIONS[OPPOSITE[callback.op] if undo else callback.op], {"scalar": callback.scalar})
        return Callback(self._function(callback), callback.data)

    def _function(self, callback: PythonCallback) -> Any:
        file = str(callback.file)
        if file not in self._files:
            try:
                self._files[file] = runpy.run_path(file)
            except (Exception, SystemExit) as error:
                raise CaseError(f"{callback.where}: cannot load {file}: {type(error).__name__}: {error}") from error
        function = self._files[file].get(callback.function)
        if not callable(function):
            raise CaseError(f"{callback.where}: {file} has no function {callback.function!r}")
        return function
