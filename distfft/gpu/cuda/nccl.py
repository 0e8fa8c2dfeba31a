"""NCCL's messages, through ctypes."""

import ctypes
from collections.abc import Iterable
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from typing import Any

from distfft.errors import DistFFTError
from distfft.gpu.cuda.libraries import shared_library


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


_TRANSFER = [c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p]
_NCCL_SIGNATURES: dict[str, list[Any]] = {
    "GetUniqueId": [POINTER(_UniqueId)],
    "CommInitRank": [POINTER(c_void_p), c_int, _UniqueId, c_int],
    "CommAbort": [c_void_p],
    "GroupStart": [],
    "GroupEnd": [],
    "Send": _TRANSFER,
    "Recv": _TRANSFER,
}
_UINT8 = 1

# A peer, an address and a size.
Span = tuple[int, int, int]


@cache
def nccl() -> "Nccl":
    return Nccl()


class Nccl:
    """NCCL's point-to-point messages. Calls on a communicator belong within its device."""

    def __init__(self) -> None:
        self._library = shared_library("nccl")
        self._library.ncclGetErrorString.restype = c_char_p
        for name, signature in _NCCL_SIGNATURES.items():
            getattr(self._library, f"nccl{name}").argtypes = signature

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, f"nccl{name}")(*arguments):
            raise DistFFTError(f"nccl{name} failed: {self._library.ncclGetErrorString(status).decode()}")

    def new_name(self) -> bytes:
        self._call("GetUniqueId", byref(name := _UniqueId()))
        return bytes(name)

    def join(self, name: bytes, size: int, rank: int) -> c_void_p:
        """Collective."""
        self._call("CommInitRank", byref(comm := c_void_p()), size, _UniqueId.from_buffer_copy(name), rank)
        return comm

    def leave(self, comm: c_void_p) -> None:
        """Does not wait for the other ranks."""
        self._call("CommAbort", comm)

    def exchange(self, comm: c_void_p, sends: Iterable[Span], receives: Iterable[Span], stream: int) -> None:
        self._call("GroupStart")
        for name, spans in ("Send", sends), ("Recv", receives):
            for peer, address, size in spans:
                self._call(name, address, size, _UINT8, peer, comm, stream)
        self._call("GroupEnd")
