"""librocfft, through ctypes. Here the batch comes first, then the slowest axis; rocFFT lists them in reverse."""

import ctypes
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from typing import Any, NamedTuple

from distfft.errors import DistFFTError
from distfft.geometry.box import Box, Shape
from distfft.gpu.vendor import Transform

_SIZES, _POINTERS = POINTER(c_size_t), POINTER(c_void_p)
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
    "execution_info_set_stream": [c_void_p, c_void_p],
    "execution_info_set_load_callback": [c_void_p, _POINTERS, _POINTERS, c_size_t],
    "execution_info_set_store_callback": [c_void_p, _POINTERS, _POINTERS, c_size_t],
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


# Device functions and their data, an entry per local brick.
CallbackArrays = tuple[Sequence[int], Sequence[int]]


@cache
def rocfft() -> "Rocfft":
    return Rocfft()


class Rocfft:
    def __init__(self) -> None:
        folder = os.environ.get("ROCM_PATH", "/opt/rocm")
        self._library = _load(["librocfft.so.0", f"{folder}/lib/librocfft.so.0"])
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

    def plan(self, transform: Transform, stream: int) -> "RocfftPlan":
        with self.made("plan_description") as description:
            types = (_REAL, _HERMITIAN)[:: -1 if transform.inverse else 1] if transform.real else (_COMPLEX, _COMPLEX)
            layouts = [
                argument
                for distance, *strides in (transform.source_strides, transform.target_strides)
                for argument in (len(strides), _reversed(strides), distance)
            ]
            self.call("plan_description_set_data_layout", description, *types, None, None, *layouts)
            return RocfftPlan(self, transform, description, stream)

    def plan_bricks(
        self, transform: Transform, inputs: Sequence[FieldBrick], outputs: Sequence[FieldBrick], comm: int | None
    ) -> "RocfftPlan":
        """Collective over the communicator that `comm` points to. Without bricks, it is one dense array."""
        with self.made("plan_description") as description:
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
            return RocfftPlan(self, transform, description, None)


class RocfftPlan:
    def __init__(self, library: Rocfft, transform: Transform, description: c_void_p, stream: int | None) -> None:
        """Without a stream, rocFFT makes its own on each device, and allocates its own work areas."""
        self._library, self._stream = library, stream
        kind = not transform.in_place, 2 * transform.real + transform.inverse, transform.double
        size = len(transform.lengths), _reversed(transform.lengths), transform.batch
        with ExitStack() as cleanup:
            self._plan = cleanup.enter_context(library.made("plan", *kind, *size, description))
            library.call("plan_get_work_buffer_size", self._plan, byref(work_bytes := c_size_t()))
            self._cleanup = cleanup.pop_all()
        self.work_bytes = work_bytes.value

    def run(self, source: int, target: int, work: int) -> None:
        self.run_bricks([source], [target], work=work)

    def run_bricks(
        self,
        sources: Sequence[int],
        targets: Sequence[int],
        load: CallbackArrays | None = None,
        store: CallbackArrays | None = None,
        work: int = 0,
    ) -> None:
        call = self._library.call
        # rocFFT keeps the arrays' addresses, so they must outlive the execution.
        arrays = {
            name: [_pointers(entries) for entries in given]
            for name, given in (("load", load), ("store", store))
            if given
        }
        with self._library.made("execution_info") as info:
            if self._stream is not None:
                call("execution_info_set_stream", info, self._stream)
            if work and self.work_bytes:
                call("execution_info_set_work_buffer", info, work, self.work_bytes)
            for name, (functions, data) in arrays.items():
                call(f"execution_info_set_{name}_callback", info, functions, data, 0)
            call("execute", self._plan, _pointers(sources), _pointers(targets), info)

    def destroy(self) -> None:
        self._cleanup.close()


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
