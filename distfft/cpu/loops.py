"""The loops that make up a tile's routine, and how they share out the prefetching of the next tile."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distfft.cpu.access import Access, Slots
from distfft.cpu.kernels import Body, Butterfly, RealButterfly
from distfft.cpu.sweeps import Dimension, Mapping, View
from distfft.geometry.dtypes import parts_in
from distfft.geometry.partition import Integers
from distfft.geometry.strides import CACHE_LINE

# Only elements this large are worth a load each, and only in lines that stay in the first cache while they are picked.
GATHERED, MOST_GATHERED_BYTES, CROWDING_STRIDE = np.dtype(np.complex128), 2**14, 512


class Geometry(NamedTuple):
    """A tile's shape and its way through the memory."""

    extents: dict[int, int]  # along the axes that it takes but does not transform
    width: int  # in vectors of lines
    first: int  # of its lanes, in the sweep
    lanes: Dimension
    rows: Dimension
    ragged: bool  # the last tile of a row may lack lanes
    is_aligned: Callable[[int, Any], Any]  # whether offsets in a column are on a cache line in all tiles

    def is_direct(self, group: "Group") -> bool:
        """Whether neighbouring lines are neighbours in memory, so that each element is one load."""
        return not group.view.cpp and abs(self.lanes.strides[group.column]) == group.view.stored.itemsize

    def is_gathered(self, group: "Group", storing: bool) -> bool:
        """Whether loading or storing each line's elements one by one beats a step that transposes them."""
        view, is_crowded = group.view, self.lanes.strides[group.column] % CROWDING_STRIDE == 0
        is_short = len(group.offsets) * view.stored.itemsize <= MOST_GATHERED_BYTES
        return view.stored.char in "dD" and is_short and not (is_crowded or view.cpp or (storing and view.streams))


class Group(NamedTuple):
    """Those of a tile's elements in one view that move alike: their byte offsets, and their slots."""

    view: View
    base: int
    column: int
    offsets: Integers
    slots: Integers


class End(NamedTuple):
    """What a loop reads or writes: slots, or the elements of a group."""

    access: Access
    table: Integers  # with a row for each turn
    group: Group | None = None


class LaneTwiddles(NamedTuple):
    """Factors for a loop's complex results that differ from lane to lane."""

    axis: int  # along which the lanes run
    factors: NDArray[np.complex128]  # by turn, tile, result and lane


@dataclass
class Loop:
    """One call of a kernel, with its tables."""

    body: Body
    reader: End
    writer: End
    constants: NDArray[Any] | None = None
    mapping: Mapping | None = None
    indices: Integers | None = None
    scale: Mapping | None = None
    twiddles: LaneTwiddles | None = None
    prefetches: dict[str, tuple[Group, Integers]] = field(default_factory=dict)

    @property
    def reals(self) -> int:
        """How many vectors it reads, as a measure of its time."""
        access = self.reader.access
        each = access.reals if isinstance(access, Slots) else access.elements * parts_in(access.computed)
        return len(self.reader.table) * max(1, each)


def add_prefetches(loops: Sequence[Loop], name: str, groups: Sequence[Group], geometry: Geometry, lanes: int) -> None:
    """Spreads the next tile's cache lines evenly over the work on this one, in the order of their use."""
    cold = sorted((group for group in groups if group.view.cold), key=lambda group: -len(group.offsets))
    ends = [end for loop in loops for end in (loop.reader, loop.writer) if end.group]
    able = [loop for loop in loops if not any(end.group and end.group.view.cpp for end in (loop.reader, loop.writer))]
    # The processor follows a plain copy's two streams by itself, but not several that take turns.
    sources = {id(loop.reader.group.view) for loop in loops if loop.reader.group}
    able *= len(sources) > 1 or any(isinstance(loop.body, Butterfly | RealButterfly) for loop in loops)
    for place, group in enumerate(cold[: len(able)]):
        lines = _cache_lines(group, geometry, lanes)
        for end in ends:
            if end.group is group and geometry.is_direct(group):
                used = np.argsort(end.table, axis=None)
                lines = lines[np.argsort(used[np.searchsorted(end.table.flat[used], lines, "right") - 1])]
        sharing = able[place :: min(len(cold), len(able))]
        work = np.cumsum([loop.reals for loop in sharing])
        first = 0
        for loop, last in zip(sharing, work * len(lines) // work[-1], strict=True):
            turns = len(loop.reader.table)
            each = -((first - last) // turns) if loop is sharing[-1] else round((last - first) / turns)
            if each > 0 and first < len(lines):
                table = lines[np.minimum(first + np.arange(turns * each), len(lines) - 1)]
                loop.prefetches[name], first = (group, table.reshape(turns, each)), first + table.size


def _cache_lines(group: Group, geometry: Geometry, lanes: int) -> Integers:
    """An offset in each cache line that a tile takes and the one before has not, however the tile is aligned."""
    size, stride = group.view.stored.itemsize, geometry.lanes.strides[group.column]
    offsets = np.unique(group.offsets[:, None] + np.arange(min(lanes, geometry.lanes.extent)) * stride)
    apart = np.diff(offsets) > CACHE_LINE
    starts, ends = offsets[np.append(True, apart)], offsets[np.append(apart, True)] + size
    counts = -(-(ends - starts) // CACHE_LINE)
    step = stride * lanes * geometry.width
    continues = (ends - starts == step) & (geometry.lanes.extent > lanes * geometry.width)
    counts += ~continues & ~geometry.is_aligned(group.column, starts + group.view.misalignment)
    before_end = np.repeat(np.cumsum(counts), counts) - np.arange(counts.sum()) - 1
    return np.maximum(np.repeat(ends, counts) - 1 - CACHE_LINE * before_end, np.repeat(starts, counts))
