"""Compiles C++ callbacks with the system's compiler, as loops over a line or a tile."""

import ctypes
import hashlib
import os
import shlex
import shutil
import struct
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from distfft.callbacks.cpp import BUFFER, FUNCTION, ORIGIN, SCALE
from distfft.callbacks.expression import CppCode, Expression
from distfft.codegen.cache import cache_folder, save
from distfft.codegen.cpp import declaration, definition, header
from distfft.errors import CallbackError
from distfft.geometry.dtypes import computed_as

_OPTIONS = ("-std=c++17", "-O3", "-shared", "-fPIC", "-fno-strict-aliasing", "-fno-semantic-interposition", "-x", "c++")
_VISIT = """
typedef {value} distfft_element;
constexpr int64 distfft_loads = {loads:d}, distfft_itemsize = {itemsize};
struct distfft_call {{ int64 buffer, function, data; double scale; }};
struct distfft_parameters {{
    distfft_call call;
    int64 axes, origin, strides[64];
    int64 offset(const int64* index) const {{
        int64 sum = origin;
        for (int64 k = 0; k < axes; k++) sum += index[k] * strides[k];
        return sum;
    }}
}};
INLINE void distfft_visit(const distfft_call& call, int64 offset, distfft_element& value) {{ {statement}; }}
"""
_STATEMENTS = {
    "load": "value = distfft_load(call.buffer, offset, call.data, call.function)",
    "store": "distfft_store(call.buffer, offset, call.data, call.function, value * {real}(call.scale))",
}


@cache
def foreign_kernels(code: CppCode) -> tuple[int, int]:
    """The addresses of its loops over a line and over a tile."""
    value = computed_as(code.element)
    statement = _STATEMENTS[code.direction].format(real="float" if value.char in "fF" else "double")
    visit = _VISIT.format(value=value.name, loads=code.direction == "load", itemsize=code.itemsize, statement=statement)
    # Ours comes first, where the user's macros cannot reach it.
    library = host_library(f"{declaration(code)};\n{visit}\n{header('cpu/host_loops')}\n{definition(code)}")
    line, tile = (
        ctypes.cast(loop, ctypes.c_void_p).value or 0 for loop in (library.distfft_line, library.distfft_tile)
    )
    return line, tile


def pack_foreign(expression: Expression) -> bytes:
    constants, data = expression.constants, expression.tables[0]
    head = constants[BUFFER], constants[FUNCTION], data.ctypes.data * bool(data.size), constants[SCALE]
    return struct.pack(f"3qd{len(constants) - ORIGIN + 1}q", *head, len(constants) - ORIGIN - 1, *constants[ORIGIN:])


@cache
def host_library(body: str) -> ctypes.CDLL:
    command = [*shlex.split(os.environ.get("CXX") or "c++"), *_OPTIONS]
    source = "\n".join([header("cpu/on_host"), header("codegen/numerics"), header("codegen/prelude"), body])
    if (compiler := shutil.which(command[0])) is None:
        raise CallbackError(
            f"C++ callbacks need a compiler on the CPU, but {command[0]} was not found; install one or set CXX"
        )
    toolchain = command, Path(compiler).stat().st_mtime, os.uname().machine
    cached = cache_folder() / f"distfft_{hashlib.sha256(repr((toolchain, source)).encode()).hexdigest()[:32]}.so"
    with suppress(OSError):
        return ctypes.CDLL(str(cached))
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "callback.so")
        result = subprocess.run([*command, "-", "-o", built], input=source.encode(), capture_output=True, check=False)
        if result.returncode:
            raise CallbackError(
                f"{command[0]} could not compile the callback:\n{result.stderr.decode(errors='replace')}"
            )
        with suppress(OSError):
            save(built.read_bytes(), cached)
        try:
            return ctypes.CDLL(str(built))
        except OSError as error:
            raise CallbackError(f"the compiled callback could not be loaded: {error}") from error
