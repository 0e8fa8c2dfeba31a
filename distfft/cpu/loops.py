"""The loops that make up a tile's routine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distfft.cpu.access import Access, Slots
from distfft.cpu.bodies import Body
from distfft.cpu.lengthwise import Lengthwise
from distfft.cpu.sweeps import Mapping, View
from distfft.cpu.tilings import Dimension
from distfft.geometry.dtypes import parts_in
from distfft.geometry.partition import Integers
from distfft.geometry.strides import CACHE_WAY

# Only elements this large are worth a load each, and only in lines that stay in the first cache while they are picked.
GATHERED, MOST_GATHERED_BYTES, CROWDING_STRIDE = np.dtype(np.complex128), 2**14, 512
# So few lines crowd that cache only if they all share its sets.
FEW_LANES = 4


class Geometry(NamedTuple):
    """A tile's shape and its way through the memory."""

    extents: dict[int, int]  # along the axes that it takes but does not transform
    width: int  # in vectors of lines
    first: int  # of its lanes, in the sweep
    lanes: Dimension
    rows: Dimension
    is_aligned: Callable[[int, Any], Any]  # whether offsets in a column are on a cache line in all tiles
    spaced_reals: int  # the most from line to line for which a masked load beats one for each line
    lines: int  # in a vector
    lengthwise: Lengthwise | None

    def spacing(self, group: "Group") -> int:
        """How many elements lie from line to line, if so few that each element is one load. Otherwise zero."""
        if group.points:
            return 1
        spacing, rest = divmod(self.lanes.strides[group.column], group.view.stored.itemsize)
        is_close = abs(spacing) == 1 or abs(spacing) * parts_in(group.view.stored) <= self.spaced_reals
        return spacing if is_close and not rest and not group.view.cpp else 0

    def is_gathered(self, group: "Group", storing: bool, lanes: int) -> bool:
        """Whether loading or storing each line's elements one by one beats a step that transposes them."""
        view, crowding = group.view, CROWDING_STRIDE if lanes > FEW_LANES else CACHE_WAY
        is_crowded = self.lanes.strides[group.column] % crowding == 0
        is_short = len(group.offsets) * view.stored.itemsize <= MOST_GATHERED_BYTES
        return view.stored.char in "dD" and is_short and not (is_crowded or view.cpp or (storing and view.streams))


class Group(NamedTuple):
    """Those of a tile's elements in one view that move alike: their byte offsets, and their slots."""

    view: View
    base: int
    column: int
    offsets: Integers
    slots: Integers
    points: int = 0  # the contiguous ones that each stands for, in a lengthwise tile


class End(NamedTuple):
    """What a loop reads or writes: slots, or the elements of a group."""

    access: Access
    table: Integers  # with a row for each turn
    group: Group | None = None

    @property
    def reals(self) -> int:
        """How many vectors each turn takes."""
        access = self.access
        return access.reals if isinstance(access, Slots) else access.elements * parts_in(access.computed)


class LaneTwiddles(NamedTuple):
    """Factors for a loop's complex results that differ from lane to lane."""

    factors: NDArray[np.complex128]  # by turn, result, tile and lane
    # Where there are many, those are only the first lane's. These are each lane's over that, by turn, result and lane.
    ratios: NDArray[np.complex128] | None = None


@dataclass
class Loop:
    """One call of a kernel, with its tables."""

    body: Body
    reader: End
    writer: End
    constants: NDArray[Any] | None = None
    mapping: Mapping | None = None
    indices: Integers | None = None  # for each turn: those that its map needs, then its entries' offsets
    columns: Sequence[int] = ()  # with which those move, or else the twiddles
    scale: Mapping | None = None
    twiddles: LaneTwiddles | None = None
    prefetches: dict[str, tuple[Group, Integers]] = field(default_factory=dict)

    def keep_turns(self, turns: Integers) -> None:
        """Leaves only those, in that order."""

        def kept(table: NDArray[Any] | None) -> NDArray[Any] | None:
            return None if table is None else table[turns]

        self.reader, self.writer = (end._replace(table=end.table[turns]) for end in (self.reader, self.writer))
        self.constants, self.indices = kept(self.constants), kept(self.indices)
        if twiddles := self.twiddles:
            self.twiddles = twiddles._replace(factors=twiddles.factors[turns], ratios=kept(twiddles.ratios))

    @property
    def reals(self) -> int:
        """How many vectors it reads, as a measure of its time."""
        return len(self.reader.table) * max(1, self.reader.reals)
