"""Compiles C++ callbacks with the system's compiler, as kernels that load or store a tile."""

import ctypes
import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
import weakref
from functools import partial
from pathlib import Path

from distfft.callbacks.expression import CppCode
from distfft.codegen.cache import compiled
from distfft.codegen.cpp import declaration, definition, header, reads_files
from distfft.cpu import records
from distfft.cpu.jit import MachineCode, processor
from distfft.errors import CallbackError
from distfft.geometry.dtypes import computed_as, part_of, parts_in

_OPTIONS = ("-std=c++17", "-O3", "-fPIC", "-fno-strict-aliasing", "-fno-semantic-interposition")
_loaded: weakref.WeakValueDictionary[bytes, ctypes.CDLL] = weakref.WeakValueDictionary()
_unload = ctypes.CDLL(None).dlclose


def cpp_kernel(code: CppCode) -> MachineCode:
    value = computed_as(code.element)
    lanes = processor().vector_bytes // part_of(value).itemsize
    settings = {"loads": int(code.direction == "load"), "itemsize": code.itemsize, "parts": parts_in(value)}
    settings |= {"lanes": lanes, "arguments_place": records.ARGUMENTS_PLACE}
    constants = ", ".join(f"distfft_{name} = {number}" for name, number in settings.items())
    arguments = "call.buffer, offset, call.data, call.function"
    visit = (
        f"value = distfft_load({arguments})" if settings["loads"] else f"distfft_store({arguments}, value * call.scale)"
    )
    # Ours comes first, where the user's macros cannot reach it.
    parts = [
        f"{declaration(code)};",
        f"typedef {value.name} distfft_element; typedef {part_of(value).name} distfft_real;",
        f"constexpr int64 {constants};",
        f"struct distfft_step {{ int64 {', '.join(records.STEP)}; }};",
        f"#define DISTFFT_VISIT {visit}",
        header("cpu/host_kernel"),
        definition(code),
    ]
    library = host_library("\n".join(parts))
    return MachineCode(ctypes.cast(library["distfft_kernel"], ctypes.c_void_p).value or 0, library)


def host_library(body: str) -> ctypes.CDLL:
    """Compiles source after the predefined names, and loads it for as long as the result lives.

    What it includes is read again, so it is never stale.
    """
    command = (*shlex.split(os.environ.get("CXX", "").strip() or "c++"), *_OPTIONS)
    if (compiler := shutil.which(command[0])) is None:
        raise CallbackError(
            f"C++ callbacks need a compiler on the CPU, but {command[0]} was not found; install one or set CXX"
        )
    source = "\n".join([header("cpu/on_host"), header("codegen/numerics"), header("codegen/prelude"), body])
    status = Path(compiler).stat()
    toolchain = status.st_mtime, status.st_size, processor(), os.environ.get("LIBRARY_PATH")
    text = _run(command, ["-E", "-P"], source) if reads_files(" ".join([*command, body])) else source
    code = compiled((command, toolchain, text), partial(_build, command, source))
    if (library := _loaded.get(name := hashlib.sha256(code).digest())) is None:
        library = _loaded[name] = _load(code, name.hex())
        weakref.finalize(library, _unload, ctypes.c_void_p(library._handle)).atexit = False
    return library


def _load(code: bytes, name: str) -> ctypes.CDLL:
    """From a file in memory, since folders may forbid running code. The link gives it a name that no other has."""
    with tempfile.TemporaryDirectory() as folder, os.fdopen(os.memfd_create("distfft"), "wb") as file:
        file.write(code)
        file.flush()
        (link := Path(folder, f"{name}.so")).symlink_to(f"/proc/self/fd/{file.fileno()}")
        try:
            return ctypes.CDLL(str(link))
        except OSError as error:
            raise CallbackError(f"the compiled callback could not be loaded: {error}") from error


def _build(command: tuple[str, ...], source: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "callback.so")
        _run(command, ["-shared", "-o", str(built)], source)
        return built.read_bytes()


def _run(command: tuple[str, ...], options: list[str], source: str) -> bytes:
    # Warnings would only bury the errors.
    result = subprocess.run(
        [*command, "-w", "-x", "c++", "-", *options], input=source.encode(), capture_output=True, check=False
    )
    if result.returncode:
        raise CallbackError(f"{command[0]} could not compile the callback:\n{result.stderr.decode(errors='replace')}")
    return result.stdout
