"""A tiled pass written out as the records that the compiled loop reads."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distfft.callbacks.expression import Node
from distfft.cpu.compiling import line_kernel
from distfft.cpu.engine import LineGroup, LineTransform
from distfft.cpu.jobs import PASS, SWEEP
from distfft.cpu.tiles import Access, Sweep, Tiling
from distfft.geometry.box import Box, Shape
from distfft.geometry.strides import CACHE_LINE
from distfft.planner.steps import Pass

# An expression to compile for the lines' axis, or the address of a C++ callback's loop.
Kernel = tuple[Node, ...] | int


@dataclass(frozen=True)
class End:
    """A pass's source or target: its segments as (address, box, strides), and how they may be used."""

    segments: tuple[tuple[int, Box, Shape], ...]
    access: Access
    direct: bool
    cold: bool
    kernel: Kernel = ()
    tile_kernel: int = 0
    is_block: bool = False


class Program:
    """Owns all memory that its records point to, except the arenas and the caller's arrays."""

    def __init__(
        self,
        step: Pass,
        tiling: Tiling,
        source: End,
        target: End,
        scratch: NDArray[np.uint8],
        plan_lines: Callable[[LineGroup], LineTransform],
        pointwise: Kernel,
    ) -> None:
        """`pointwise` is the kernel of the pass's filter or twiddles."""
        self._scratch = scratch
        self._tables: list[NDArray[np.int64]] = []
        self._sweeps = np.zeros(len(tiling.sweeps), SWEEP)
        self._transforms: list[LineTransform] = []
        box, ndim, start = step.source.box, len(tiling.block), scratch.ctypes.data
        for number, (record, sweep) in enumerate(zip(self._sweeps, tiling.sweeps, strict=True)):
            written = target
            if number + 1 < len(tiling.sweeps):
                anywhere = Box(box.lower, (2**62,) * ndim)
                segment = (start + number % 2 * tiling.block_bytes, anywhere, sweep.target.strides)
                written = End((segment,), sweep.target, direct=True, cold=False, is_block=True)
            reading, writing = source, written
            if pointwise and number == max(step.before_pointwise - 1, 0):
                first = bool(step.operations) and not step.before_pointwise
                self._pointwise_end = record["source" if first else "target"]
                reading, writing = (
                    (replace(source, kernel=pointwise), written)
                    if first
                    else (source, replace(written, kernel=pointwise))
                )
            for operation in step.operations:
                record["lengths"][operation.axis] = sweep.extents[operation.axis]
            self._write_sweep(record, sweep, reading, writing, start + tiling.block_buffers * tiling.block_bytes)
            if sweep.operation:
                self._transforms.append(plan_lines(LineGroup(sweep.operation.untruncated, sweep.group, sweep.pitch)))
                record["engine"], record["handle"] = self._transforms[-1].function, self._transforms[-1].handle
            source = written
        self._job = np.zeros((), PASS)
        self._job["ndim"], self._job["sweep_count"] = ndim, len(tiling.sweeps)
        self._job["sweeps"] = self._sweeps.ctypes.data
        for name, values in (
            ("lower", box.lower),
            ("upper", box.upper),
            ("block", tiling.block),
            ("order", tiling.order),
        ):
            self._job[name][:ndim] = values
        self.address = self._job.ctypes.data

    def give_pointwise(self, parameters: int) -> None:
        self._pointwise_end["parameters"] = parameters

    def poll_with(self, function: int) -> None:
        self._job["poll"] = function

    def failure(self, status: int) -> BaseException:
        return self._transforms[int(self._job["failed_sweep"])].failure(status)

    def _write_sweep(self, record: Any, sweep: Sweep, source: End, target: End, rows: int) -> None:
        operation, ndim = sweep.operation, len(sweep.tile)
        record["axis"], record["group"], record["pitch"] = sweep.axis, sweep.group, sweep.pitch
        record["tile"][:ndim], record["order"][:ndim] = sweep.tile, sweep.order
        reads_in_place = writes_in_place = True
        if operation:
            record["length_out"] = operation.length_out
            # The engine strides through a group by the scratch's pitch, and one that works in place spoils its input.
            reads_in_place = writes_in_place = sweep.group == 1 and sweep.shift > 0
            if operation.truncates:
                itemsize, lengths = (
                    operation.spectrum_dtype.itemsize,
                    (operation.untruncated.spectrum_length, operation.spectrum_length),
                )
                for name, count in zip(("head", "tail", "full", "truncated"), operation.kept + lengths, strict=True):
                    record[name] = count * itemsize
                record["pads" if operation.inverse else "trims"] = True
                reads_in_place |= operation.inverse
                writes_in_place |= not operation.inverse
            if operation.is_real and operation.inverse:
                part = operation.dtype_out.itemsize
                nyquist = operation.length // 2 if operation.length % 2 == 0 else 0
                record["zeroed_first"], record["zeroed_last"] = part, (2 * nyquist + 1) * part
                reads_in_place &= source.is_block or operation.truncates
        if target.cold:
            # Streaming goes through the rows that the shift leaves free, and needs whole cache lines to pay.
            writes_in_place = sweep.shift > 0 and sweep.pitch >= 4 * CACHE_LINE
            target = replace(target, direct=target.direct and writes_in_place)
        kernel_rows = rows + sweep.rows_bytes
        self._write_end(record["source"], sweep.axis, source, reads_in_place, rows + sweep.shift, kernel_rows)
        self._write_end(
            record["target"], sweep.axis, target, writes_in_place, rows, kernel_rows + sweep.kernel_rows_bytes
        )
        for written, end in (record["source"], source), (record["target"], target):
            if operation and end.tile_kernel and (faster := end.access.faster_than([sweep.axis], sweep.tile)):
                written["kernel"], written["tile_kernel"], written["across"] = 0, end.tile_kernel, faster[0]

    def _write_end(self, record: Any, axis: int, end: End, engine_can: bool, rows: int, kernel_rows: int) -> None:
        table = np.array([(address, *box.lower, *box.upper, *strides) for address, box, strides in end.segments])
        self._tables.append(table)
        record["segments"], record["segment_count"], record["is_block"] = table.ctypes.data, len(table), end.is_block
        record["itemsize"], record["cold"] = end.access.itemsize, end.cold
        if end.kernel:
            record["kernel"] = end.kernel if isinstance(end.kernel, int) else line_kernel(end.kernel, axis)
        record["direct"] = end.direct and (engine_can or bool(end.kernel))
        record["rows"], record["kernel_rows"] = rows, kernel_rows
