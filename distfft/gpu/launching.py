"""Puts a launch on a device: compiles its kernel, uploads its tables, and starts it with a call's addresses."""

import operator
import struct
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distfft.gpu.device import Device, Kernel
from distfft.gpu.ends import End
from distfft.gpu.kernels.expressions import NO_PARAMETERS, parameter_bytes
from distfft.gpu.kernels.launch import Launch
from distfft.gpu.kernels.lines import piece_table
from distfft.gpu.kernels.maps import MapLaunch
from distfft.gpu.kernels.pairs import Pair
from distfft.gpu.memory import Block

# Starts a sweep within its device, given an address for each `Base` and the parameters of the load and the store.
Launcher = Callable[[Sequence[int], bytes, bytes], None]
_pack_addresses = struct.Struct("2q").pack


class Loader:
    """Loads kernels and their constant tables onto one device, each once, and keeps them while it lives."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._tables: dict[bytes, Block] = {}
        self._counters: list[Block] = []
        self._kernels: dict[tuple[str, int], Kernel] = {}

    def launcher(self, launch: Launch | Pair) -> Launcher:
        parts = [launch] if isinstance(launch, Launch) else [launch.first, launch.second]
        start = self._loaded(launch.code, launch.blocks, parts[0].threads, max(part.shared_bytes for part in parts))
        first, *others = map(self._packer, parts)
        if isinstance(launch, Launch):
            return lambda bases, load, store: start(first(bases, load, store))
        counters = self._uploaded(np.zeros(1 + launch.slices, np.uint64))
        self._counters.append(counters)
        progress = launch.progress(counters.address)
        return lambda bases, load, store: start(first(bases, load, store) + others[0](bases, load, store) + progress)

    def map_launcher(self, launch: MapLaunch) -> Callable[[bytes, Sequence[int]], None]:
        """Returns what starts it, given its parameters and the bases of its arrays, its totals and its fields."""
        start, reductions = self._loaded(*launch[:4]), len(launch.map.reductions)
        partials = self._uploaded(np.zeros(1 + reductions * launch.blocks)) if reductions else None
        offsets = [*(end.main.offset for end in launch.map.arrays), 0, launch.fields]
        tables = *map(self._address_of, (launch.pieces, launch.twiddles)), partials.address if partials else 0
        fixed = *tables, *launch.lower
        words = len(offsets) + len(fixed)
        pack = struct.Struct(f"{words}q{8 * (words % 2)}x").pack

        def run(parameters: bytes, bases: Sequence[int], _: object = partials) -> None:
            start(parameters + pack(*map(operator.add, bases, offsets), *fixed))

        return run

    def _loaded(self, code: str, blocks: int, threads: int, shared_bytes: int) -> Callable[[bytes], None]:
        if (key := (code, shared_bytes)) not in self._kernels:
            self._kernels[key] = self.device.kernel(*key)
        return self.device.launcher(self._kernels[key], blocks, threads, shared_bytes)

    def _packer(self, launch: Launch) -> Callable[[Sequence[int], bytes, bytes], bytes]:
        """Returns the function that makes `Arguments` of frame.hpp."""
        ends = launch.source, launch.target
        tables = [piece_table(end, launch.axes) if len(end.pieces) > 1 else None for end in ends]
        fixed = launch.fixed_arguments(*map(self._address_of, [*tables, launch.twiddles]))
        loads, stores = (parameter_bytes(end.nodes) > 0 for end in ends)
        (source, source_offset), (target, target_offset) = map(_start, ends)

        def pack(bases: Sequence[int], load: bytes, store: bytes) -> bytes:
            addresses = _pack_addresses(bases[source] + source_offset, bases[target] + target_offset)
            return (load if loads else NO_PARAMETERS) + (store if stores else NO_PARAMETERS) + addresses + fixed

        return pack

    def _address_of(self, table: NDArray[Any] | None) -> int:
        if table is None:
            return 0
        if (content := table.tobytes()) not in self._tables:
            self._tables[content] = self._uploaded(table)
        return self._tables[content].address

    def _uploaded(self, table: NDArray[Any]) -> Block:
        block = Block(self.device, table.nbytes)
        self.device.copy(block.address, table.ctypes.data, table.nbytes, "to device")
        return block


def _start(end: End) -> tuple[int, int]:
    """Several pieces have their offsets in a table."""
    return int(end.main.base), end.main.offset if len(end.pieces) == 1 else 0


def copier(launches: Iterable[Launch], device: Device) -> Callable[[Sequence[int]], None]:
    """Returns a function that runs kernels without parameters, given an address for each `Base`."""
    loader = Loader(device)
    return partial(_run_copies, loader, list(map(loader.launcher, launches)))


def _run_copies(loader: Loader, launchers: Sequence[Launcher], bases: Sequence[int]) -> None:
    with loader.device:
        for start in launchers:
            start(bases, NO_PARAMETERS, NO_PARAMETERS)


class DeviceFunction:
    """A device function that other modules can call through its address, for as long as this is kept."""

    def __init__(self, device: Device, source: str, function: str) -> None:
        """`function` is a C++ expression for it, which may use what `source` defines."""
        writer = f'extern "C" __global__ void kernel(void** distfft_found) {{ *distfft_found = (void*){function}; }}'
        self._kernel = device.kernel(f"{source}\n{writer}", relocatable=True)
        block, found = Block(device, 8), np.zeros(1, np.int64)
        with device:
            device.launcher(self._kernel, 1, 1)(struct.pack("q", block.address))
        device.copy(found.ctypes.data, block.address, found.nbytes, "to host")
        device.finish()
        self.address = int(found[0])
