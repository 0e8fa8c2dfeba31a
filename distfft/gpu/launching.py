"""Puts a launch on a device: compiles its kernel, uploads its tables, and starts it with a call's addresses."""

import struct
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distfft.gpu.device import Device
from distfft.gpu.ends import Base, End
from distfft.gpu.kernels.expressions import NO_PARAMETERS, takes_parameters
from distfft.gpu.kernels.launch import Launch
from distfft.gpu.kernels.lines import piece_table
from distfft.gpu.kernels.pairs import Pair
from distfft.gpu.memory import Block


class Call(NamedTuple):
    """What changes from call to call."""

    bases: Sequence[int] = (0,)  # by `Base`
    load: bytes = NO_PARAMETERS
    store: bytes = NO_PARAMETERS
    work: int = 0  # the vendor's work area


class Tables:
    """Constant arrays on one device, each uploaded once."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._blocks: dict[bytes, Block] = {}

    def address_of(self, table: NDArray[Any], *, last_row_relative: bool = False) -> int:
        """A last row of addresses can become distances from the table itself."""
        if (content := table.tobytes()) not in self._blocks:
            block = Block(self.device, table.nbytes)
            if last_row_relative:
                table = np.vstack([table[:-1], table[-1] - block.address])
            self.device.copy(block.address, table.ctypes.data, table.nbytes, "to device")
            self._blocks[content] = block
        return self._blocks[content].address


class _Arguments:
    """`Arguments` in frame.hpp."""

    def __init__(self, launch: Launch, tables: Tables) -> None:
        self._source, self._target = (self._start(end, launch, tables) for end in (launch.source, launch.target))
        self._loads, self._stores = takes_parameters(launch.source.nodes), takes_parameters(launch.target.nodes)
        self._fixed = launch.fixed_arguments(0 if launch.twiddles is None else tables.address_of(launch.twiddles))

    @staticmethod
    def _start(end: End, launch: Launch, tables: Tables) -> tuple[Base, int]:
        if len(end.pieces) == 1:
            return end.main.base, end.main.offset
        return Base.ZERO, tables.address_of(piece_table(end, launch.axes), last_row_relative=True)

    def of(self, call: Call) -> bytes:
        (source, source_offset), (target, target_offset) = self._source, self._target
        return (
            (call.load if self._loads else NO_PARAMETERS)
            + (call.store if self._stores else NO_PARAMETERS)
            + struct.pack("2q", call.bases[source] + source_offset, call.bases[target] + target_offset)
            + self._fixed
        )


def launcher(launch: Launch | Pair, tables: Tables) -> Callable[[Call], None]:
    """The function runs within the device."""
    device, parts = tables.device, [launch] if isinstance(launch, Launch) else [launch.first, launch.second]
    arguments, shared_bytes = [_Arguments(part, tables) for part in parts], max(part.shared_bytes for part in parts)
    kernel = device.kernel(launch.code, shared_bytes)
    start = partial(device.runtime.launch, kernel, launch.blocks, parts[0].threads, shared_bytes, device.stream)
    if isinstance(launch, Launch):
        return lambda call: start(arguments[0].of(call))
    counters, launches = Block(device, (zeros := np.zeros(1 + launch.slices, np.uint32)).nbytes), 0
    device.copy(counters.address, zeros.ctypes.data, zeros.nbytes, "to device")

    def start_pair(call: Call) -> None:
        nonlocal launches
        start(arguments[0].of(call) + arguments[1].of(call) + launch.progress(counters.address, launches))
        launches += 1

    return start_pair


def kernel_runner(launches: Iterable[Launch], device: Device, held: object = None) -> Callable[[], None]:
    """For launches whose addresses are all known. `held` stays alive with the function."""
    tables = Tables(device)
    launchers = [launcher(launch, tables) for launch in launches]

    def run(_: object = (held, tables)) -> None:
        with device:
            for start in launchers:
                start(Call())

    return run
