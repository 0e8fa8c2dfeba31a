"""Runs the Python files that a case names, such that no case's code or imports affect a later one."""

import importlib
import runpy
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from importlib.machinery import ExtensionFileLoader
from pathlib import Path
from typing import Any

import numpy as np

from distfft import CaseError
from distfft.cases.case import PythonCallback


class Scripts:
    """Runs each file once. Closing it forgets the folders that those added to the path, and their own imports."""

    def __init__(self) -> None:
        self._cleanup, self._path = ExitStack(), sys.path.copy()
        self._globals: dict[Path, dict[str, Any]] = {}

    def close(self) -> None:
        self._cleanup.close()
        sys.path[:] = self._path

    def function(self, callback: PythonCallback) -> Callable[..., Any]:
        file, folder = callback.file, callback.file.resolve().parent
        if file not in self._globals:
            try:
                with _forgetting_imports(folder, self._path):
                    self._globals[file] = _as_script(runpy.run_path, folder)(str(file))
            except Exception as error:
                raise CaseError(f"{callback.where}: cannot load {file}: {type(error).__name__}: {error}") from error
            self._cleanup.enter_context(_forgetting_imports(folder, self._path))  # those within its functions
        function = self._globals[file].get(callback.function)
        if not callable(function):
            raise CaseError(f"{callback.where}: {file} has no function {callback.function!r}")
        return _as_script(function, folder)


def _as_script(function: Callable[..., Any], folder: Path) -> Callable[..., Any]:
    """Wraps a case's code so that it imports from its own folder first, and its `sys.exit` fails only that case."""

    @wraps(function)
    def guarded(*arguments: Any) -> Any:
        sys.path.insert(0, str(folder))
        try:
            with np.errstate():  # which undoes an `np.seterr`
                return function(*arguments)
        except SystemExit as error:
            raise CaseError(f"the callback's code called sys.exit({error.code!r})") from None
        finally:
            sys.path.remove(str(folder))

    return guarded


@contextmanager
def _forgetting_imports(folder: Path, path: list[str]) -> Iterator[None]:
    """Forgets what a block imports from the folder, or from any that was added to that search path.

    Such a module may be edited, or named like another case's.
    """
    known, no_bytecode = set(sys.modules), sys.dont_write_bytecode
    # Bytecode would hide an edit within the same second.
    sys.dont_write_bytecode = True
    importlib.invalidate_caches()
    try:
        yield
    finally:
        new = {name: sys.modules[name] for name in set(sys.modules) - known}
        folders = {folder, *(Path(each).resolve() for each in sys.path if each not in path)}
        neighbours = {name for name, module in new.items() if _lies_in(module, folders)}
        # A compiled module cannot be loaded twice.
        neighbours -= {name.partition(".")[0] for name, module in new.items() if _is_compiled(module)}
        for name in new:
            if name.partition(".")[0] in neighbours:
                del sys.modules[name]
        sys.dont_write_bytecode = no_bytecode


def _is_compiled(module: Any) -> bool:
    return isinstance(getattr(getattr(module, "__spec__", None), "loader", None), ExtensionFileLoader)


def _lies_in(module: Any, folders: set[Path]) -> bool:
    spec = getattr(module, "__spec__", None)
    places = spec and (spec.submodule_search_locations or [spec.origin or ""])
    return any(Path(place).parent.resolve() in folders for place in places or () if Path(place).is_absolute())
