"""Where data lies between passes.

The first and last pass have the caller's arrays on one side. Every other has a stage buffer: an array in plan memory
for each of its boxes, which workers of the same group read and write directly. Buffers alternate between two arenas,
and a pass works in its predecessor's buffer when it can reach all of it, so one node needs one array.
"""

import dataclasses
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from distfft.geometry.box import Box, Shape, with_length
from distfft.geometry.dtypes import DType, in_single
from distfft.geometry.partition import Partition
from distfft.geometry.strides import SECTOR, Order, lay_out, round_up
from distfft.planner.delivery import stays
from distfft.planner.route import Route, Stage
from distfft.planner.steps import Arena, Segment
from distfft.planner.topology import Topology

# Shorter contiguous runs waste most of the memory bandwidth.
GOOD_RUN_BYTES = 512
# A CPU's last stage goes to the caller's array, so another order would transpose it twice.
LAST_RUN_BYTES = 64
# Padding would waste too much of a shorter row or axis.
LEAST_PADDED_ROW_BYTES, LEAST_EVENED_EXTENT = 8 * SECTOR, 4

# None, each row to whole sectors, or each stride to suit a CPU's caches.
Padding = Literal["none", "rows", "strides"]
# One owner's offset and strides by row, and the bytes that they take together.
Arrays = tuple[dict[int, tuple[int, Shape]], int]


@dataclass(frozen=True, eq=False)
class StageBuffer:
    """The arrays in plan memory that hold one stage's boxes."""

    stage: Stage
    order: Order
    field: int
    arena_number: int
    padding: Padding
    narrow: bool
    is_last: bool  # its stage's results go elsewhere
    is_even: bool = False  # boxes of nearly equal shapes get equal strides, so that one loop can write to all
    _laid_out: dict[int, Arrays] = dataclasses.field(default_factory=dict, init=False)

    def itemsize(self, dtype: DType) -> int:
        return (in_single(dtype) if self.narrow else dtype).itemsize

    def segment(self, partition: Partition, row: int, dtype: DType) -> Segment:
        """The array of one box. A real line and its half spectrum take the same place, one after the other."""
        owner = int(partition.owner[row])
        offset, strides = self._arrays(owner)[0][row]
        strides = with_length(strides, self.order[-1], self.itemsize(dtype))
        box = partition.box(row)
        row_end = box.upper[self.order[-1]] if self.padding == "rows" else -1
        return Segment(box, Arena(owner, self.field, self.arena_number), offset, strides, row_end)

    def size(self, worker: int) -> int:
        return self._arrays(worker)[1]

    def is_one_span(self, whole: Box, part: Box) -> bool:
        """Whether a part is cut from its array along the slowest axis alone, so that it can travel as it lies."""
        row, whole_row, room = (
            with_length(each, self.order[0], 1) for each in (part.shape, whole.shape, self._room(whole))
        )
        return row == whole_row and all(map(operator.ge, row, room))

    @property
    def _has_dense_rows(self) -> bool:
        """Vectors of lines then run on from row to row, as in the caller's spectrum. A convolution seldom has one."""
        is_convolution = any(operation.padding for operation in self.stage.operations)
        return set(self.order[-2:]).isdisjoint(self.stage.axes) and not is_convolution

    def _room(self, box: Box) -> Shape:
        shape = self.stage.room(box)
        if self.is_even:
            pairs = zip(shape, self.stage.after.most_extents, strict=True)
            shape = tuple(most if LEAST_EVENED_EXTENT <= extent == most - 1 else extent for extent, most in pairs)
        for operation in self.stage.operations if self.is_last else ():
            if not operation.is_real:
                shape = with_length(shape, operation.axis, operation.length_in)
        fastest, size = self.order[-1], self.itemsize(self.stage.dtype_out)
        if self.padding == "rows" and shape[fastest] * size >= LEAST_PADDED_ROW_BYTES:
            shape = with_length(shape, fastest, round_up(shape[fastest], SECTOR // size))
        return shape

    def _arrays(self, owner: int) -> Arrays:
        if owner not in self._laid_out:
            places, end, boxes = {}, 0, self.stage.after
            for row in boxes.rows_of(owner):
                room, itemsize = self._room(boxes.box(row)), self.itemsize(self.stage.dtype_out)
                pad = self.padding == "strides"
                strides, size = lay_out(room, self.order, itemsize, pad=pad, dense_rows=self._has_dense_rows)
                places[row] = end, strides
                end += round_up(size)
            self._laid_out[owner] = places, end
        return self._laid_out[owner]


def find_buffers(
    route: Route, topology: Topology, field: int, padding: Padding, narrow: bool, fortran: bool
) -> list[StageBuffer | None]:
    """Each stage's buffer. With two stages, the second has one only to read from.

    Dense buffers, without padded strides, suit GPUs. There a pass over several axes works in its own array, so of two
    stages that share memory the one with more axes has the buffer, and the other reaches across the owners.
    """
    buffers: list[StageBuffer | None] = [None] * len(route)
    dense = padding != "strides"
    two_in_one_group = len(route) == 2 and topology.groups == 1 and not stays(*route)
    if dense and two_in_one_group and len(route[0].operations) > len(route[1].operations):
        return [
            StageBuffer(
                route[0], _order(route[0], route[0], dense, fortran, GOOD_RUN_BYTES), field, 0, padding, narrow, False
            ),
            None,
        ]
    for position in range(1, max(len(route) - 1, min(len(route), 2))):
        stage, earlier = route[position], buffers[position - 1]
        reachable = topology.groups == 1 or (earlier and stays(earlier.stage, stage))
        if earlier and reachable and not stage.reshapes:
            buffers[position] = earlier
        else:
            enough = LAST_RUN_BYTES if stage is route[-1] and not dense else GOOD_RUN_BYTES
            order = _order(stage, route[position - 1], dense, fortran, enough)
            arena = 1 - earlier.arena_number if earlier else 0
            is_even = not dense and topology.groups == 1
            buffers[position] = StageBuffer(stage, order, field, arena, padding, narrow, stage is route[-1], is_even)
    return buffers


def _order(stage: Stage, previous: Stage, dense: bool, fortran: bool, enough: int) -> Order:
    """The last axes whose runs have `enough` bytes go fastest, or else those with the longest runs."""
    extents = stage.after.least_extents
    axes = range(len(extents))[:: -1 if fortran else 1]
    cut = {*previous.after.cut_axes, *stage.before.cut_axes}

    def run_from(axis: int) -> Sequence[int]:
        """Later axes that stay whole, such as short rows or a vector's components, only lengthen its runs."""
        onward = axes[axes.index(axis) :]
        return onward if not dense and cut.isdisjoint(onward[1:]) else (axis,)

    def worth(run: Sequence[int]) -> int:
        return min(math.prod(extents[axis] for axis in run) * stage.dtype_out.itemsize, enough)

    inner = (stage.real.axis,) if stage.real else max(map(run_from, reversed(axes)), key=worth)
    # Axes that are gathered here go slowest: each peer's part is then one span.
    gathered = [axis for axis in previous.after.cut_axes if axis not in stage.before.cut_axes]
    slower = sorted((axis for axis in axes if axis not in inner), key=lambda axis: axis not in gathered)
    return (*slower, *inner)
