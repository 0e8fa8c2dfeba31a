"""Compiles generated source with Numba, through a disk cache that many ranks may fill at once.

Numba caches only functions that live in files, and notices changes only to that one file. So each source is saved
under a hash of all that its machine code depends on, and a name never stands for two things.
"""

import hashlib
import sys
import types
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from distfft.callbacks.expression import Node, index_axes
from distfft.codegen.cache import cache_folder, save
from distfft.cpu.emit import line_source
from distfft.errors import CallbackError

_LOOP_SOURCE = (
    "from distfft.cpu.sweep import run_pass\n\ndef entry(a, b, c, d, e):\n    return run_pass(a, b, c, d, e)\n"
)
_COMPILED_MODULES = ("compiling", "elementwise", "intrinsics", "jobs", "mover", "sweep")


@cache
def compiled_loop() -> Callable[..., int]:
    function = _compile(_LOOP_SOURCE, arguments=5)
    loop: Any = function.ctypes
    loop.code = function  # the machine code lives as long as this object
    return loop


def line_kernel(nodes: tuple[Node, ...], axis: int) -> int:
    """Its address."""
    return _line_kernel(nodes, axis if axis in index_axes(nodes) else None).address


@cache
def _line_kernel(nodes: tuple[Node, ...], axis: int | None) -> Any:
    from numba.core.errors import NumbaError

    try:
        return _compile(line_source(nodes, axis), arguments=6)
    except NumbaError as error:
        raise CallbackError(f"the callback uses an operation on a type that cannot be compiled: {error}") from error


def _compile(source: str, arguments: int) -> Any:
    import numba  # late, so that planning and `distfft explain` do not wait for it

    name = "distfft_" + hashlib.sha256(_toolchain() + source.encode()).hexdigest()[:32]
    signature = numba.int64(*[numba.int64] * arguments)

    def build(filename: str, cached: bool) -> Any:
        module = sys.modules[name] = types.ModuleType(name)
        exec(compile(source, filename, "exec"), vars(module))
        return numba.cfunc(signature, cache=cached, error_model="numpy")(module.entry)

    try:
        return build(str(_saved(source, cache_folder() / f"{name}.py")), cached=True)
    except numba.core.errors.NumbaError:
        raise
    except Exception:  # a read-only, full or damaged cache costs time, nothing else
        return build(f"<{name}>", cached=False)


def _saved(source: str, path: Path) -> Path:
    if not path.exists():
        save(source.encode(), path)
    return path


def processor() -> tuple[str, str]:
    """Its name and features, as Numba compiles for them."""
    from llvmlite import binding
    from numba import config
    from numba.core.codegen import get_host_cpu_features

    features = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    return config.CPU_NAME or binding.get_host_cpu_name(), features


@cache
def _toolchain() -> bytes:
    import numba
    import numpy

    sources = [Path(__file__).with_name(f"{module}.py").read_bytes() for module in _COMPILED_MODULES]
    return repr((sys.version, numba.__version__, numpy.__version__, processor(), sources)).encode()
