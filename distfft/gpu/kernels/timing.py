"""A model of a launch's time, by which tiles and the shapes of blocks are chosen."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from distfft.geometry.strides import SECTOR
from distfft.gpu.kernels.tiles import WIDE_RUN, Workload

WARP, MULTIPROCESSORS, CACHED_BYTES = 32, 132, 2**24
# The complex numbers that a thread loads at once, if its turns have fewer.
HELD_IN_LOADING = 16


class Model(NamedTuple):
    """Fitted to single launches on an H200. Times are clock cycles of one multiprocessor."""

    launch: float = 3700
    memory_rate: float = 22  # in bytes a cycle
    cache_rate: float = 33
    read_run: float = 34  # the bytes that could have moved in the time that starting a run takes
    write_run: float = 1.9
    part_of_sector: float = 4.1  # the same, for each byte by which a written run may miss a sector's edge
    in_place: float = 0.38  # multiplies that where the sector has just been read
    request: float = 0.78  # for a run
    loading: float = 520  # waiting for all the loads that a thread has under way
    instruction_latency: float = 2.2
    issue: float = 0.052  # of a warp's instruction
    double: float = 1.4  # multiplies that
    access: float = 0.45  # for a byte of each thread of a warp
    turn: float = 37  # instructions that find a turn's place
    first_fetch: float = 0.71  # of an instruction
    overlap: float = 1.7  # the norm that adds up the limits; it would be 1 if they took turns


MODEL = Model()


class Loop(NamedTuple):
    turns: int  # for one tile
    width: int  # the complex numbers that a turn holds
    instructions: float  # of a turn


def cycles(work: Workload, loops: Sequence[Loop], lines: int, threads: int, blocks: int) -> float:
    """A multiprocessor's `blocks` hide each other's latency, until its arithmetic or the memory is the limit."""
    model, size, moved = MODEL, work.slot_bytes, lines * work.tile_bytes
    busy = model.request * sum(moved / min(lines * each.run, WIDE_RUN) for each in work.reaches)
    at_once = threads * max(1, HELD_IN_LOADING // loops[0].width)
    latency, start = busy + model.loading * math.ceil(lines * loops[0].turns / at_once), model.launch
    for loop in loops:
        turns, instructions = lines * loop.turns, loop.instructions + model.turn
        issuing = model.issue * instructions * (model.double if size > 8 else 1)
        own = math.ceil(turns / WARP) * (issuing + model.access * loop.width * size)
        busy, start = busy + own, start + model.first_fetch * instructions
        latency += max(own, math.ceil(turns / threads) * instructions * model.instruction_latency)
    queued = math.ceil(work.tiles / lines / MULTIPROCESSORS)
    limits = latency * max(1, queued / blocks), busy * queued, _traffic(work, lines)
    return start + float(sum(each**model.overlap for each in limits) ** (1 / model.overlap))


def _traffic(work: Workload, lines: int) -> float:
    model, size, copies = MODEL, work.tiles * work.tile_bytes, 0.0
    of_writes = model.part_of_sector * (model.in_place if work.in_place else 1)
    for reach, start, partial in zip(work.reaches, (model.read_run, model.write_run), (0, of_writes), strict=True):
        run = lines * reach.run
        alignment = math.gcd(reach.alignment, run)
        starts = 1 + (min(run, WIDE_RUN) - alignment) / WIDE_RUN
        copies += 1 + (start * starts + partial * max(0, SECTOR - alignment)) / run
    return copies * size / MULTIPROCESSORS / (model.cache_rate if size <= CACHED_BYTES else model.memory_rate)
