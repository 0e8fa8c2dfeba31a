"""librocfft, through ctypes. Here the batch comes first, then the slowest axis; rocFFT lists them in reverse."""

import ctypes
import importlib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from distfft.errors import DistFFTError
from distfft.geometry.box import Box, Shape
from distfft.gpu.vendor import Transform

_SIZES, _POINTERS = POINTER(c_size_t), POINTER(c_void_p)
_ENDS = "load", "store"
_SIGNATURES: dict[str, list[Any]] = {
    "setup": [],
    "get_version_string": [c_char_p, c_size_t],
    "plan_create": [_POINTERS, c_int, c_int, c_int, c_size_t, _SIZES, c_size_t, c_void_p],
    "plan_get_work_buffer_size": [c_void_p, _SIZES],
    "plan_description_set_data_layout": [c_void_p, c_int, c_int, _SIZES, _SIZES, *[c_size_t, _SIZES, c_size_t] * 2],
    "plan_description_set_comm": [c_void_p, c_int, c_void_p],
    "plan_description_add_infield": [c_void_p, c_void_p],
    "plan_description_add_outfield": [c_void_p, c_void_p],
    "brick_create": [_POINTERS, _SIZES, _SIZES, _SIZES, c_size_t, c_int],
    "field_add_brick": [c_void_p, c_void_p],
    "execution_info_set_work_buffer": [c_void_p, c_void_p, c_size_t],
    **{f"plan_description_set_{end}_callback": [c_void_p, c_char_p, c_char_p, c_size_t, c_size_t] for end in _ENDS},
    **{f"execution_info_set_{end}_callback": [c_void_p, _POINTERS, _POINTERS, c_size_t] for end in _ENDS},
    **{f"execution_info_set_{end}_callback_data": [c_void_p, _POINTERS, c_size_t] for end in _ENDS},
    "execute": [c_void_p, _POINTERS, _POINTERS, c_void_p],
    **{f"{kind}_create": [_POINTERS] for kind in ("plan_description", "field", "execution_info")},
    **{f"{kind}_destroy": [c_void_p] for kind in ("plan", "plan_description", "field", "brick", "execution_info")},
}
_STATUSES = (
    "success",
    "failure",
    "invalid_arg_value",
    "invalid_dimensions",
    "invalid_array_type",
    "invalid_strides",
    "invalid_distance",
    "invalid_offset",
    "invalid_work_buffer",
)
_COMPLEX, _REAL, _HERMITIAN = 0, 2, 3
_COMM_MPI = 1


class FieldBrick(NamedTuple):
    box: Box
    strides: Shape
    device: int


class CallbackArrays(NamedTuple):
    """An entry for each brick. A JIT callback's function is part of the plan."""

    functions: Sequence[int] | None
    data: Sequence[int]


class Execution(NamedTuple):
    """What one run of a plan is given."""

    sources: Sequence[int]
    targets: Sequence[int]
    callbacks: Mapping[str, CallbackArrays]  # by "load" and "store"
    work: Sequence[tuple[AbstractContextManager[Any], int, int]]  # each buffer's device, address and size


@cache
def rocfft() -> "Rocfft":
    return Rocfft()


class Rocfft:
    def __init__(self) -> None:
        folders = [Path(), *_pip_folders(), Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib")]
        self._library = _load([str(folder / "librocfft.so.0") for folder in folders])
        self._functions = {name: getattr(self._library, f"rocfft_{name}", None) for name in _SIGNATURES}
        for name, function in self._functions.items():
            if function is not None:
                function.argtypes, function.restype = _SIGNATURES[name], c_int
        self.call("setup")
        self.call("get_version_string", text := ctypes.create_string_buffer(256), len(text))
        self.version = tuple(map(int, text.value.split(b".")[:3]))

    def call(self, name: str, *arguments: Any) -> None:
        if (function := self._functions[name]) is None:
            raise DistFFTError(f"this rocFFT has no rocfft_{name}")
        if status := function(*arguments):
            cause = _STATUSES[status] if status < len(_STATUSES) else status
            raise DistFFTError(f"rocfft_{name} returned {cause}; ROCFFT_LAYER=1 logs the reason")

    @contextmanager
    def made(self, kind: str, *arguments: Any) -> Iterator[c_void_p]:
        handle = c_void_p()
        try:
            self.call(f"{kind}_create", byref(handle), *arguments)
            yield handle
        finally:
            if handle:  # a plan is allocated even when making it fails
                self.call(f"{kind}_destroy", handle)

    def links_to(self, mpi_extension: str) -> bool:
        """Whether it calls the same MPI library as that file. Another's communicators would crash it."""
        ours, theirs = (
            getattr(library, "MPI_Comm_dup", None) for library in (self._library, ctypes.CDLL(mpi_extension))
        )
        return (
            ours is None or theirs is None or ctypes.cast(ours, c_void_p).value == ctypes.cast(theirs, c_void_p).value
        )

    def has_mpi(self, own_comm: int) -> bool:
        """`own_comm` points to a communicator of this rank alone, since rocFFT duplicates it."""
        with suppress(DistFFTError), self.made("plan_description") as description:
            self.call("plan_description_set_comm", description, _COMM_MPI, own_comm)
            return True
        return False

    def plan(self, transform: Transform) -> "RocfftPlan":
        with self.made("plan_description") as description:
            types = (_REAL, _HERMITIAN)[:: -1 if transform.inverse else 1] if transform.real else (_COMPLEX, _COMPLEX)
            layouts = [
                argument
                for distance, *strides in (transform.source_strides, transform.target_strides)
                for argument in (len(strides), _reversed(strides), distance)
            ]
            self.call("plan_description_set_data_layout", description, *types, None, None, *layouts)
            return RocfftPlan(self, transform, description)

    def plan_bricks(
        self,
        transform: Transform,
        inputs: Sequence[FieldBrick],
        outputs: Sequence[FieldBrick],
        comm: int | None,
        bitcode: Mapping[str, tuple[str, bytes]],
    ) -> "RocfftPlan":
        """Collective over the communicator that `comm` points to. Without bricks, it is one dense array.

        `bitcode` has the symbol and code of the JIT callback for "load" or "store".
        """
        with self.made("plan_description") as description:
            for end, (symbol, code) in bitcode.items():
                self.call(f"plan_description_set_{end}_callback", description, symbol.encode(), code, len(code), 0)
            if comm is not None:
                self.call("plan_description_set_comm", description, _COMM_MPI, comm)
            for side, bricks in (("in", inputs), ("out", outputs)) if inputs else ():
                with self.made("field") as field:
                    for box, strides, device in bricks:
                        with self.made(
                            "brick", *map(_reversed, (box.lower, box.upper, strides)), len(strides), device
                        ) as brick:
                            self.call("field_add_brick", field, brick)
                    self.call(f"plan_description_add_{side}field", description, field)
            return RocfftPlan(self, transform, description)


class RocfftPlan:
    """A plain plan works in the default stream, and one with bricks in streams of its own."""

    def __init__(self, library: Rocfft, transform: Transform, description: c_void_p) -> None:
        self._library = library
        kind = not transform.in_place, 2 * transform.real + transform.inverse, transform.double
        size = len(transform.lengths), _reversed(transform.lengths), transform.batch
        with ExitStack() as cleanup:
            self._plan = cleanup.enter_context(library.made("plan", *kind, *size, description))
            self.work_bytes = self.work_bytes_here()
            self._cleanup = cleanup.pop_all()

    def work_bytes_here(self) -> int:
        """Returns the size of the work buffer that it needs on the current device."""
        self._library.call("plan_get_work_buffer_size", self._plan, byref(size := c_size_t()))
        return size.value

    def run(self, source: int, target: int, work: int) -> None:
        self.execute(
            Execution((source,), (target,), {}, [(nullcontext(), work, self.work_bytes)] * bool(self.work_bytes))
        )

    def execute(self, execution: Execution) -> None:
        call = self._library.call
        # rocFFT keeps the arrays' addresses, so they must outlive the execution.
        arrays = {
            end: (functions and _pointers(functions), _pointers(data))
            for end, (functions, data) in execution.callbacks.items()
        }
        with self._library.made("execution_info") as info:
            for device, address, size in execution.work:
                with device:
                    call("execution_info_set_work_buffer", info, address, size)
            for end, (functions, data) in arrays.items():
                if functions:
                    call(f"execution_info_set_{end}_callback", info, functions, data, 0)
                else:
                    call(f"execution_info_set_{end}_callback_data", info, data, len(data))
            call("execute", self._plan, _pointers(execution.sources), _pointers(execution.targets), info)

    def destroy(self) -> None:
        self._cleanup.close()


def _pip_folders() -> list[Path]:
    """ROCm's Python package does not list rocFFT, but that lies beside hipFFT."""
    with suppress(ImportError, OSError):
        return [Path(path).parent for path in importlib.import_module("rocm_sdk").find_libraries("hipfft")]
    return []


def _load(names: Sequence[str]) -> ctypes.CDLL:
    failures = []
    for name in names:
        try:
            return ctypes.CDLL(name)
        except OSError as error:
            failures.append(error)
    raise DistFFTError(f"librocfft could not be loaded; put it on the library path, or set ROCM_PATH: {failures[0]}")


def _reversed(values: Sequence[int]) -> "ctypes.Array[c_size_t]":
    return (c_size_t * len(values))(*reversed(values))


def _pointers(addresses: Sequence[int]) -> "ctypes.Array[c_void_p]":
    return (c_void_p * len(addresses))(*addresses)
