"""Compiles the loops of a routine, and writes the chain of records through which the driver calls them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from distfft.array_libraries import host_address
from distfft.cpu import records
from distfft.cpu.access import Access, Elements, Slots
from distfft.cpu.jit import Processor
from distfft.cpu.kernels import Kernel, compiled_kernel
from distfft.cpu.loops import Geometry, Group, LaneTwiddles, Loop
from distfft.cpu.records import LOCATOR, STEP, TASK
from distfft.cpu.routines import Routine
from distfft.cpu.sweeps import Sweep
from distfft.cpu.tilings import Columns
from distfft.geometry.partition import Integers
from distfft.geometry.strides import CACHE_WAY, round_up
from distfft.runtime.memory import aligned_empty


class LinkedRoutine:
    """`address` is that of the first step's record. It owns all that its records point to."""

    def __init__(self, sweep: Sweep, columns: Columns, geometry: Geometry, processor: Processor) -> None:
        self._geometry, self._processor = geometry, processor
        self._real, self._lanes = sweep.real, processor.vector_bytes // sweep.real.itemsize
        # Masks cost nothing with AVX-512, so one kernel takes all tiles. Older masked stores are slow on AMD.
        self._masks = processor.has("avx512f")
        self._owned: list[Any] = []
        routine = Routine(sweep, columns, geometry, processor)
        self.scratch_bytes = int(self._slot_offsets(np.array(routine.slot_count)))
        self.address = 0
        for loop in reversed(routine.loops):
            self.address = self._own(np.array(self._record(loop), np.int64))

    def _record(self, loop: Loop) -> list[int]:
        in_place = loop.reader.access == loop.writer.access and not (loop.reader.group or loop.writer.group)
        in_place = in_place and np.array_equal(loop.reader.table, loop.writer.table)
        words = {"next": self.address, "count": len(loop.reader.table), "row_lanes": self._geometry.lanes.extent}
        for name, end in ("reader", loop.reader), ("writer", loop.writer):
            if isinstance(end.access, Slots):
                offsets = self._slot_offsets(end.table[:, :: 1 + end.access.paired]).astype(np.uint32)
                words[f"{name}_table"] = self._own(offsets)
            elif end.group:
                words |= self._place(name, end.group, end.table)
        for name, (group, table) in loop.prefetches.items():
            words |= self._place(name, group, table)
        if loop.constants is not None:
            words["constants"] = self._own(loop.constants.astype(self._real))
        if loop.twiddles:
            words |= self._twiddles(loop.twiddles)
        if loop.mapping:
            words["totals_offset"] = 8 * loop.mapping.first_total
        if loop.indices is not None:
            words["indices"] = self._own(loop.indices)
        cpp = next((end.group.view.cpp for end in (loop.reader, loop.writer) if end.group and end.group.view.cpp), None)
        for name, mapping in ("parameters", cpp or loop.mapping), ("scale", loop.scale):
            if mapping:
                words |= {name: mapping.base, f"{name}_offset": mapping.offset}
                self._owned.append(mapping.owner)
        codes = [cpp.owner] if cpp else self._kernels(loop, in_place)
        self._owned += codes
        indices = [records.filled(LOCATOR, **self._locator(column)) for column in loop.columns]
        return sum(indices, records.filled(STEP, full=codes[0].address, partial=codes[-1].address, **words))

    def _kernels(self, loop: Loop, in_place: bool) -> list[Any]:
        """The kernel for full tiles and, if it is another, that for the others."""
        constants = 0 if loop.constants is None else loop.constants.shape[1]
        reader, writer = loop.reader.access, None if in_place else loop.writer.access
        full = Kernel(
            self._real,
            self._lanes,
            reader,
            loop.body,
            writer,
            constants,
            bool(loop.scale),
            loop.twiddles.factors.shape[1] if loop.twiddles else 0,
            bool(loop.twiddles and loop.twiddles.ratios is not None),
            tuple((name, table.shape[1]) for name, (_, table) in loop.prefetches.items()),
        )
        partial = full._replace(reader=self._ragged(reader), writer=writer and self._ragged(writer))
        whole, rest = divmod(self._geometry.lanes.extent, self._geometry.lines)
        if self._masks and not (isinstance(writer, Elements) and writer.streaming):
            return [compiled_kernel(partial, self._processor)]
        return [compiled_kernel(kernel, self._processor) for kernel, count in ((full, whole), (partial, rest)) if count]

    def _ragged(self, access: Access) -> Access:
        """The access for a tile that lacks lanes."""
        if isinstance(access, Slots):
            return access
        if access.run or access.points:  # it repeats the last line, and each streaming repeat would go to memory
            return access._replace(streaming=False)
        missing = 0 if self._masks else -self._geometry.lanes.extent % self._lanes
        return access._replace(masked=self._masks, missing=missing, streaming=False)

    def _twiddles(self, twiddles: LaneTwiddles) -> dict[str, int]:
        """Lays them out in the order of their use. A kernel finds its tile's by the index of the first lane."""
        tile_lanes = self._geometry.width * self._lanes
        factors = self._in_rows(np.moveaxis(twiddles.factors, 2, 0), tile_lanes)
        stride = factors[0].nbytes // tile_lanes
        words = {"twiddles": self._own(factors) - self._geometry.first * stride, "twiddles_stride": stride}
        if twiddles.ratios is not None:
            words["twiddle_ratios"] = self._own(self._in_rows(twiddles.ratios[None], 1))
        return words

    def _in_rows(self, factors: NDArray[np.complex128], multiple: int) -> NDArray[Any]:
        """Returns each tile's as a row of a multiple of that many reals, with the parts of a vector's lanes apart."""
        reals = np.stack([factors.real, factors.imag], -2).reshape(len(factors), -1)
        table = aligned_empty((len(reals), round_up(reals.shape[1], multiple)), self._real, (0, 1))
        table[:, : reals.shape[1]] = reals
        return table

    def _place(self, name: str, group: Group, table: Integers) -> dict[str, int]:
        words = {"table": self._own(table), "base": group.base, **self._locator(group.column)}
        return {f"{name}_{word}": value for word, value in words.items()}

    def _locator(self, column: int) -> dict[str, int]:
        lanes, rows = self._geometry.lanes, self._geometry.rows
        return {
            "column": 8 * (len(TASK) + column),
            "lane_stride": lanes.strides[column],
            "row_stride": rows.strides[column],
        }

    def _slot_offsets(self, slots: Integers) -> Integers:
        """A pair of slots is skipped in each way of the cache, so that strides do not crowd its sets."""
        size = self._processor.vector_bytes
        way = CACHE_WAY // size
        return (slots + 2 * (slots // way + slots // (way * way // 2))) * size

    def _own(self, array: NDArray[Any]) -> int:
        self._owned.append(np.ascontiguousarray(array))
        return host_address(self._owned[-1])
