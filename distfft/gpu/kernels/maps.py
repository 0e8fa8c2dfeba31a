"""A fused function's map in a kernel: it loads and stores any number of arrays, and reduces.

Extents and strides are compiled in, since each function has kernels of its own anyway.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from distfft.callbacks.expression import Node, result_nodes
from distfft.codegen.cpp import header
from distfft.geometry.box import Box, Shape
from distfft.gpu.ends import BASE_ALIGNMENT, End, Piece
from distfft.gpu.kernels.expressions import Nodes, parameters_source, statements
from distfft.gpu.kernels.launch import defined
from distfft.planner.steps import Reduction

# With an address for each array, the parameters must leave a kernel's argument under 4 KiB.
MOST_ARRAYS, MOST_MAP_BYTES = 128, 2816
BLOCK = 256
# Each block of a kernel that reduces leaves partial results.
MOST_BLOCKS, MOST_REDUCING_BLOCKS = 2**20, 2**12
# A thread takes up to this many elements at once, as far as the box is large and the map is small.
MOST_EACH, LEAST_THREADS, MOST_NODES, MOST_ACCESSES = 4, 2**17, 256, 12


class ArrayMap(NamedTuple):
    """A map with its arrays. The values in flight come before the loads, and the new ones before the stores."""

    nodes: Nodes
    loads: tuple[End, ...]
    stores: tuple[End, ...]
    reductions: tuple[Reduction, ...]

    @property
    def arrays(self) -> tuple[End, ...]:
        return self.loads + self.stores

    def along(self, axis: int, lower: int, upper: int) -> "ArrayMap":
        loads, stores = (tuple(end.along(axis, lower, upper) for end in ends) for ends in (self.loads, self.stores))
        return self._replace(loads=loads, stores=stores)

    def grid(self, blocks: int) -> int:
        return min(blocks, MOST_REDUCING_BLOCKS if self.reductions else MOST_BLOCKS)


class MapLaunch(NamedTuple):
    """One launch, with what `Arguments` in maps.hpp needs."""

    code: str
    blocks: int
    threads: int
    shared_bytes: int
    map: ArrayMap
    lower: Shape
    fields: int = 0  # the offset of those in flight, among the arenas
    pieces: NDArray[Any] | None = None
    twiddles: NDArray[Any] | None = None


def cut_of(ends: Sequence[End], axes: Iterable[int]) -> list[tuple[int, int, int]]:
    """Returns the first of these axes along which some end is in pieces, with the bounds of each. Empty if none is."""
    for axis in axes:
        cuts = {piece.box.lower[axis] for end in ends for piece in end.pieces}
        if len(cuts) > 1:
            return [(axis, *bounds) for bounds in itertools.pairwise([*sorted(cuts), ends[0].box.upper[axis]])]
    return []


def elementwise_launches(work: ArrayMap) -> Iterator[MapLaunch]:
    """Yields one for each part of the box in which every array is in one piece."""
    box, order = work.arrays[-1].box, work.arrays[-1].main.order
    if parts := cut_of(work.arrays, order):
        for part in parts:
            yield from elementwise_launches(work.along(*part))
        return
    limits = box.volume // LEAST_THREADS, MOST_NODES // len(work.nodes), MOST_ACCESSES // len(work.arrays)
    each = max(1, min(MOST_EACH, *limits))
    blocks = work.grid(-(-box.volume // (BLOCK * each)))
    source = map_source(work, box, order, {"BLOCK": BLOCK, "GRID": blocks, "EACH": each})
    room = 8 * BLOCK * bool(work.reductions)
    yield MapLaunch(f"{source}\n{header('gpu/kernels/elementwise')}", blocks, BLOCK, room, work, box.lower)


def map_source(
    work: ArrayMap, box: Box, order: Sequence[int], settings: Mapping[str, object], arrivals: int = 0
) -> str:
    """Defines `map`, `prefetch_loads`, and `locate`, which numbers ITEMS along the axes in `order`, slowest first."""
    items = math.prod(box.shape[axis] for axis in order)
    settings = {
        "AXES": len(box.shape),
        "ITEMS": f"Number({items})",
        "ARRAYS": len(work.arrays),
        "REDUCTIONS": ", ".join(kind.upper() for kind in work.reductions),
        **settings,
    }
    places, step = ["0"] * len(box.shape), 1
    for axis in reversed(order):
        places[axis] = f"number / Number({step}) % Number({box.shape[axis]})"
        step *= box.shape[axis]
    located = " ".join(f"at[{axis}] = {place};" for axis, place in enumerate(places))
    parts = [
        header("codegen/numerics"),
        *defined(settings),
        f"typedef {'uint32' if items < 2**31 else 'uint64'} Number;",
        *parameters_source("Map", work.nodes, MOST_MAP_BYTES),
        header("gpu/kernels/totals"),
        header("gpu/kernels/maps"),
        f"INLINE void locate(Number number, Place& at) {{ {located} }}",
        *_map_function(work, arrivals),
    ]
    return "\n".join(parts)


def offset_source(piece: Piece, axes: Iterable[int], at: str) -> str:
    """Returns the offset in bytes of a place along these axes."""
    return " + ".join(f"{at}[{axis}] * {piece.strides[axis]}ll" for axis in axes if piece.box.shape[axis] > 1) or "0"


def _map_function(work: ArrayMap, arrivals: int) -> Iterator[str]:
    nodes, results = work.nodes, result_nodes(work.nodes)
    departures = len(results) - len(work.stores) - len(work.reductions)
    elements = [_element(number, end) for number, end in enumerate(work.arrays)]

    # Tables that only the position indexes are read with the arrays, or each would wait its own turn for the memory.
    places = {number for number, node in enumerate(nodes) if node.op in ("index", "literal")}
    early = [number for number, node in enumerate(nodes) if node.op == "lookup" and places.issuperset(node.args)]
    later = tuple(Node("value", node.dtype, (), ~n) if n in early else node for n, node in enumerate(nodes))

    def value(slot: int) -> str:
        if slot < arrivals:
            return f"flying[e][{slot}]" if slot >= 0 else f"t{~slot}[e]"
        return _converted(f"a{slot - arrivals}[e]", work.loads[slot - arrivals])

    def index(axis: int) -> str:
        return f"a.lower[{axis}] + at[e][{axis}]"

    yield "template <int COUNT>"
    yield "INLINE void prefetch_loads(const Arguments& a, const Place (&at)[COUNT], const bool (&used)[COUNT]) {"
    yield from (f"    EACH_ELEMENT prefetch(&{element});" for element in elements[: len(work.loads)])
    yield "}"
    yield "template <int COUNT, class T, int FIELDS>"
    yield "INLINE void map(const Arguments& a, const Place (&at)[COUNT], const bool (&used)[COUNT],"
    yield "                T (&flying)[COUNT][FIELDS], Totals& totals) {"
    yield "    const MapValues& p = a.parameters.get();"
    yield from (f"    {end.dtype.name} a{number}[COUNT];" for number, end in enumerate(work.arrays))
    yield from (f"    {nodes[number].dtype.name} t{number}[COUNT];" for number in early)
    yield "    EACH_ELEMENT {"
    yield from statements(nodes, value, index, only=places.union(early))
    yield from (f"    t{number}[e] = v{number};" for number in early)
    yield "    }"
    yield from (f"    EACH_ELEMENT a{number}[e] = {elements[number]};" for number in range(len(work.loads)))
    yield "    EACH_ELEMENT {"
    yield from statements(later, value, index)
    yield from (f"    flying[e][{field}] = v{results[field]};" for field in range(departures))
    for number, (end, result) in enumerate(zip(work.stores, results[departures:], strict=False), len(work.loads)):
        yield f"    a{number}[e] = {_converted(f'v{result}', end)};"
    for number, (kind, result) in enumerate(zip(work.reductions, results[-len(work.reductions) :], strict=False)):
        yield f"    totals.values[{number}] = combined({kind.upper()}, totals.values[{number}], v{result});"
    yield "    }"
    yield from (f"    EACH_ELEMENT {elements[n]} = a{n}[e];" for n in range(len(work.loads), len(elements)))
    yield "}"


def _element(number: int, end: End) -> str:
    """Knowing the alignment, the compiler moves neighbouring real numbers together."""
    piece, array = end.main, f"a.arrays[{number}]"
    if piece.offset % BASE_ALIGNMENT == 0:
        array = f"(char*)__builtin_assume_aligned({array}, {BASE_ALIGNMENT})"
    return f"*({end.dtype.name}*)({array} + {offset_source(piece, range(len(piece.strides)), 'at[e]')})"


def _converted(code: str, end: End) -> str:
    """An end's nodes convert between the type in memory and the one that is computed with."""
    if not end.nodes:
        return code
    body = " ".join(statements(end.nodes, lambda slot: "given", str))
    return f"[]({end.nodes[0].dtype.name} given) {{ {body} return v{len(end.nodes) - 1}; }}({code})"
