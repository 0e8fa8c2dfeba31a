"""What a block of threads holds in shared memory, and a model of a launch's time that picks how it goes about it."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from distfft.codegen import lowering
from distfft.codegen.butterflies import operations_in, prime_factors, radices_of, smooth_lengths
from distfft.geometry.strides import round_up
from distfft.gpu.ends import End
from distfft.gpu.kernels.launch import MOST_SHARED_BYTES, most_threads
from distfft.planner.problem import Operation

# By the bytes of a slot: the largest butterflies to try, and the largest prime that registers hold.
RADIX_LIMITS = {8: (32, 16, 8), 16: (16, 8), 32: (8,)}
LARGEST_PRIME = {8: 61, 16: 31, 32: 13}
SMALL_PRIME = 13
WARP, MOST_THREADS, MOST_BLOCKS = 32, 1024, 16
# Beside those that hold a thread's values.
SPARE_REGISTERS = 32
# Neighbouring threads should cover this many neighbouring bytes. Below the second, a phase of its own copies.
WIDE_RUN, SHORT_RUN = 128, 32
# From this stride on, each element of a line is on another page, and runs twice as wide pay.
FAR_STRIDE = 2**19


class Model(NamedTuple):
    """Fitted to an H200. Times are in clock cycles, and rates are bytes a cycle for one multiprocessor."""

    multiprocessors: int = 132
    launch: float = 3500
    cached_bytes: float = 2**24
    memory_rate: float = 19
    cache_rate: float = 28
    own_rate: float = 170
    read_run: float = 27
    write_run: float = 4.5
    read_sector: float = 0.19
    write_sector: float = 2.2
    far_run: float = 1.7
    edge: float = 0.052
    request: float = 0.79
    memory_latency: float = 44
    load_rounds: float = 420
    phase_latency: float = 16
    instruction_latency: float = 2.4
    issue: float = 0.13
    double: float = 2.2
    access: float = 0.43
    turn: float = 43
    overlap: float = 1.7
    block: float = 24
    code: float = 0.45


MODEL = Model()


class Factor(NamedTuple):
    """An operation, or one of the shorter ones into which it was folded, each along an axis of its own.

    Its input is twiddled by the modes of the `earlier` factors. The last factor of a real line is
    `mirrored`: the modes past the middle stand for their conjugates.
    """

    operation: Operation
    earlier: tuple[Operation, ...] = ()
    mirrored: bool = False

    @property
    def period(self) -> int:
        return math.prod(each.length for each in (*self.earlier, self.operation))


class Tile(NamedTuple):
    """Whole lines along the axes of these factors. Only plain Fourier transforms can share one."""

    factors: tuple[Factor, ...]
    filters: bool = False  # goes on through the target's expression and the inverse operation
    backwards: bool = False  # the factors of a line come in reverse, so it is their outputs that are twiddled

    @property
    def operations(self) -> tuple[Operation, ...]:
        return tuple(factor.operation for factor in self.factors)

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(operation.axis for operation in self.operations)


class Stretch(NamedTuple):
    """An axis of one end, or a factor of one."""

    stride: int
    extent: int
    whole: bool  # in each tile


class Reach(NamedTuple):
    """How a tile lies in the memory of one end, in bytes."""

    run: int = WIDE_RUN  # of one line or plane that lie together
    step: int = WIDE_RUN  # between the points of the operation at that end
    alignment: int = WIDE_RUN  # of the runs
    far: bool = False

    @classmethod
    def of(cls, stretches: Iterable[Stretch], itemsize: int, step: int) -> "Reach":
        run = span = itemsize
        alignment, far = WIDE_RUN, False
        for stride, extent, whole in sorted(each for each in stretches if each.extent > 1):
            far |= whole and stride >= FAR_STRIDE
            if stride > span or (whole and run != span):
                span, alignment = 0, math.gcd(alignment, stride)
            run, span = run * (extent if whole and run == span else 1), span * extent
        return cls(min(run, 8 * WIDE_RUN), min(step, WIDE_RUN), alignment, far)


class Shape(NamedTuple):
    """How a block takes on a tile."""

    cycles: float  # of the whole launch
    radices: tuple[tuple[int, ...], ...]  # for each operation; Bluestein's method has a product above its length
    lines: int  # or planes, side by side
    threads: int
    width: int  # the most complex numbers that a thread holds
    shared_bytes: int  # that the tile may fill with gaps
    registers: int


def slot_bytes(operation: Operation) -> int:
    """A cosine or sine transform takes the two parts of a complex line side by side."""
    return operation.spectrum_dtype.itemsize * (1 if operation.is_fourier else 2)


@cache
def points_of(operation: Operation) -> int:
    """The length of the complex transform that it is lowered to."""
    if operation.is_fourier:  # which may be too long to lower
        return operation.length // (2 if operation.is_real and operation.length % 2 == 0 else 1)
    return next(step.length for step in lowering.lower(operation) if isinstance(step, lowering.Dft))


def fits(operation: Operation, shared_limit: int, run: int = 0) -> bool:
    """Whether a tile holds one line, or `run` bytes of them side by side."""
    beside, reaches = max(1, run // slot_bytes(operation)), (Reach(), Reach())
    return best_shape((operation,), beside, 1, reaches, shared_limit) is not None


def bystanders(ends: Sequence[End], axes: Collection[int]) -> list[int]:
    """Short axes, such as a vector's components, that lie fastest in memory. A tile takes them whole."""
    found = []
    for end in ends:
        run = end.dtype.itemsize
        for axis in reversed(end.main.order):
            run *= end.box.shape[axis]
            if run >= WIDE_RUN:
                break
            if axis not in axes and axis not in found and end.box.shape[axis] > 1:
                found.append(axis)
    return found


def is_copied(step: int, turns: int) -> bool:
    """Whether a phase with so many turns to a line would read or write too short runs."""
    return step * turns < SHORT_RUN


@lru_cache(maxsize=4096)
def best_shape(
    operations: tuple[Operation, ...],
    beside: int,
    count: int,
    reaches: tuple[Reach, Reach],
    shared_limit: int,
    threads: int | None = None,
) -> Shape | None:
    """For `count` tiles, with `beside` elements along their other axes. Returns None if one does not fit."""
    return min(shapes(operations, beside, count, reaches, shared_limit, threads), default=None)


class _Loop(NamedTuple):
    turns: int  # for one tile
    width: int
    instructions: float  # of a turn


def shapes(
    operations: tuple[Operation, ...],
    beside: int,
    count: int,
    reaches: tuple[Reach, Reach],
    shared_limit: int,
    given_threads: int | None = None,
) -> Iterator[Shape]:
    size, distinct = slot_bytes(operations[0]), list({each.axis: each for each in operations}.values())
    if math.prod(each.length for each in distinct) * beside * size > 2 * shared_limit:
        return
    moved = beside * math.prod(each.length for each in distinct) * max(each.dtype.itemsize for each in operations)
    moved //= 1 + (len(distinct) > 1 and any(each.is_real for each in distinct))
    with_gaps = 9 / 8 if any(each.run > size for each in reaches) else 65 / 64
    ways: dict[tuple[tuple[tuple[int, ...], ...], tuple[_Loop, ...]], None] = {}
    for limit in RADIX_LIMITS[size]:
        # The small radices of two axes meet, in case one phase can take both.
        radices = tuple(
            _radices(points_of(each), size, limit)[:: -1 if number and not each.is_real else 1]
            for number, each in enumerate(distinct)
        )
        ways[radices, tuple(_loops(distinct, radices, beside, reaches, limit))] = None
    for radices, loops in ways:
        needs = zip(radices, distinct, strict=True)
        slots = beside * math.prod(math.prod(each) + (operation.kind != "fft") for each, operation in needs)
        loops *= len(operations) // len(distinct)
        widest = max(loop.width for loop in loops)
        registers = widest * size // 4 + SPARE_REGISTERS
        for lines in (2**power for power in range(count.bit_length() + 1)):
            needed, turns = lines * slots * size, lines * min(loop.turns for loop in loops)
            if needed > shared_limit or (lines > 1 and (lines >= 2 * count or turns > 4 * MOST_THREADS)):
                break
            if turns < WARP and 2 * needed <= shared_limit and lines < count:
                continue
            by_memory = max(1, min(MOST_BLOCKS, int(MOST_SHARED_BYTES / (needed * with_gaps + 1024))))
            fewest = -(-turns // most_threads(registers))
            choices = {round_up(-(-turns // rounds), WARP) for rounds in (fewest, fewest + 1, 2 * fewest, 4 * fewest)}
            for threads in [given_threads] if given_threads else choices:
                blocks = min(by_memory, most_threads(registers) // threads)
                if blocks:
                    cycles = _cycles(loops, size, lines, threads, blocks, count, moved, reaches)
                    room = min(shared_limit, max(needed, MOST_SHARED_BYTES // blocks - 1024))
                    yield Shape(cycles, radices, lines, threads, widest, room, registers)


@cache
def _radices(points: int, size: int, limit: int) -> tuple[int, ...]:
    """Those of the length itself, or of a convolution if that is cheaper."""
    largest = max(prime_factors(points), default=1)
    lengths = [points] * (largest <= LARGEST_PRIME[size]) + smooth_lengths(2 * points - 2) * (largest > SMALL_PRIME)

    def split(length: int) -> tuple[int, ...]:
        large = [prime for prime in prime_factors(length) if prime > limit]
        rest = length // math.prod(large)
        return tuple(sorted([*large, *radices_of(rest, limit) * (rest > 1 or not large)], reverse=True))

    def cost(radices: tuple[int, ...]) -> float:
        length = math.prod(radices)
        return sum(length // radix * (_instructions(radix, True) + 4 * radix) for radix in radices) * (
            1 + (length > points)
        )

    return min(map(split, lengths), key=cost)


def _instructions(radix: int, twiddled: bool) -> float:
    return operations_in(radix) + 2 * radix + 7 * (radix - 1) * twiddled


def _loops(
    operations: Sequence[Operation],
    radices: Sequence[tuple[int, ...]],
    beside: int,
    reaches: tuple[Reach, Reach],
    limit: int,
) -> list[_Loop]:
    """Roughly the phases that the kernel will have."""
    loops, elements = list[_Loop](), beside * math.prod(map(points_of, operations))
    may_merge = False
    for operation, stages in zip(operations, radices, strict=True):
        points, length = points_of(operation), math.prod(stages)
        own = [
            _Loop(elements // points * length // radix, radix, _instructions(radix, number > 0))
            for number, radix in enumerate(stages)
        ]
        if length > points:
            own = [*own[:-1], own[-1]._replace(instructions=2 * own[-1].instructions), *own[-2::-1]]
        split = [_Loop(-(-elements // 2), 2, 30)] * (points != operation.length and not operation.kind.endswith("4"))
        own = split + own if operation.inverse else own + split
        for end in 0, 1:
            if operation is operations[-end] and is_copied(reaches[end].step, points // own[-end].width):
                own.insert(end * len(own), _Loop(elements, 1, 0))
        if may_merge and loops[-1].width * own[0].width <= limit:
            one, other = loops.pop(), own[0]
            instructions = one.instructions * other.width + (other.instructions - 2 * other.width) * one.width
            own[0], may_merge = _Loop(-(-one.turns // other.width), one.width * other.width, instructions), len(own) > 1
        else:
            may_merge = True
        loops += own
    return loops


def _cycles(
    loops: Sequence[_Loop], size: int, lines: int, threads: int, blocks: int, count: int, moved: int,
    reaches: tuple[Reach, Reach],
) -> float:  # fmt: skip
    """A multiprocessor's blocks hide each other's latency, until its arithmetic or its share of memory is the limit."""
    model, work, latency, code, moved = MODEL, 0.0, 0.0, 0.0, moved * lines
    for loop in loops:
        turns, instructions = lines * loop.turns, loop.instructions + model.turn
        issuing = model.issue * instructions * (model.double if size > 8 else 1)
        own = -(-turns // WARP) * (issuing + model.access * loop.width * size / 2)
        work, code = work + own, code + instructions
        latency += model.phase_latency + max(own, -(-turns // threads) * instructions * model.instruction_latency)
    held = max(loops[0].width, 16 // loops[0].width * loops[0].width)
    latency += model.memory_latency + model.load_rounds * math.ceil(
        lines * loops[0].turns * loops[0].width / threads / held
    )
    latency += 2 * moved / model.own_rate
    tiles = -(-count // lines)
    cached, traffic = tiles * moved <= model.cached_bytes, 0.0
    weights = (model.read_run, model.read_sector), (model.write_run, model.write_sector)
    for each, (per_run, per_byte) in zip(reaches, weights, strict=True):
        run = each.run * lines
        alignment = math.gcd(each.alignment, run)
        waste = per_run * (1 + max(0, min(run, WIDE_RUN) - alignment) / WIDE_RUN) * (model.far_run if each.far else 1)
        waste += per_byte * (max(0, SHORT_RUN - alignment) + model.edge * max(0, 64 - alignment))
        traffic += moved * (1 + waste / run)
        requests = model.request * moved / min(run, WIDE_RUN)
        work, latency = work + requests, latency + requests
    traffic /= model.cache_rate if cached else model.memory_rate
    queued = tiles / model.multiprocessors
    resident = min(blocks, math.ceil(queued))
    limits = latency * math.ceil(queued) / resident, (work + model.block) * math.ceil(queued), traffic * queued
    return model.launch + model.code * code + float(sum(each**model.overlap for each in limits) ** (1 / model.overlap))
