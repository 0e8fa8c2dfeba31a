"""How data that crosses groups travels: in chunks that overlap the passes, or in combined messages."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from distfft.geometry.strides import round_up
from distfft.planner.problem import Operation
from distfft.planner.route import Route, Stage
from distfft.planner.steps import Message, Start, Step, Wait
from distfft.planner.topology import Topology

MOST_CHUNKS = 8
# Chunks on both sides cut a message by the square of their number, but to no less than this.
LEAST_CHUNKED_BYTES = 2**17
# The same on a GPU, and the least that keeps one busy in a chunk's pass.
LEAST_GPU_MESSAGE_BYTES, LEAST_GPU_PASS_BYTES = 2**20, 2**24
# Where each message takes launches of its own, from each of the portions in which a pass goes through scratch memory.
LEAST_SHREDDING_BYTES = 2**26
# Below this a message costs more than its bytes do.
LEAST_LONE_BYTES = 2**17
# Outbox and inbox take twice this beside the buffers.
MOST_COMBINED_BYTES = 2**24
# A chunk's runs along the last axis keep this many elements.
LEAST_RUN = 16


@dataclass(frozen=True)
class Delivery:
    chunks: int = 1
    combined: bool = False  # a group sends one message to each other group
    narrow: bool = False  # plan memory and messages are in single precision
    paired: bool = False  # a round's receives start with its sends, and all ranks start rounds in the same order


def usual_delivery(routes: Sequence[Route], topology: Topology) -> Delivery:
    """Between nodes. The first box stands for all."""
    if not (sizes := [size // pieces for size, pieces, _ in _moved(routes)]):
        return Delivery()
    if max(sizes) < LEAST_LONE_BYTES:
        held = max(int(stage.after.loads.max()) * stage.dtype_out.itemsize for route in routes for stage in route)
        return Delivery(combined=topology.shares and held <= MOST_COMBINED_BYTES)
    return Delivery(chunks=max(1, min(MOST_CHUNKS, math.isqrt(min(sizes) // LEAST_CHUNKED_BYTES))))


def chunks_on_gpus(routes: Sequence[Route]) -> int:
    counts = []
    for size, pieces, shreds in _moved(routes):
        least = LEAST_SHREDDING_BYTES if shreds else LEAST_GPU_MESSAGE_BYTES
        counts.append(min(MOST_CHUNKS, size // LEAST_GPU_PASS_BYTES, math.isqrt(size // pieces // least)))
    return min(counts, default=1) or 1


def _moved(routes: Sequence[Route]) -> Iterator[tuple[int, int, bool]]:
    """For each reshape: the first box's bytes, its number of pieces, and whether those shred a pass on either side."""
    for route in routes:
        for one, other in itertools.pairwise(route):
            if not stays(one, other):
                box, cuts = one.after.box(0), set(one.after.cut_axes) ^ set(other.before.cut_axes)
                shreds = _shreds(one.operations[:-1], cuts) or _shreds(other.operations[1:], cuts)
                yield box.volume * one.dtype_out.itemsize, len(other.before.rows_meeting(box)), shreds


def _shreds(others: Sequence[Operation], cuts: set[int]) -> bool:
    """A kernel crosses pieces only along its own axis. `others` are the pass's other operations."""
    return any(operation.axis in cuts for operation in others)


def stays(producer: Stage, consumer: Stage) -> bool:
    return producer.after.ownership == consumer.before.ownership


def in_chunks(route: Route, count: int) -> Route:
    """Only axes that are cut anyway are cut further, so stages on the same boxes get the same chunks."""

    def chunked(stage: Stage) -> Stage:
        extents, last = stage.before.least_extents, len(stage.before.shape) - 1
        fitting = {
            axis: min(count, extents[axis] // (LEAST_RUN if axis == last else 1)) for axis in stage.before.cut_axes
        }
        axis = max(fitting, key=fitting.__getitem__, default=None)
        if axis is None or fitting[axis] < 2:
            return stage
        return replace(stage, before=stage.before.in_chunks(axis, fitting[axis]), chunks=fitting[axis])

    return tuple(map(chunked, route)) if count > 1 and len(route) > 1 else route


def round_of(made: int, needed: int, chunks: int, *, early: bool) -> int:
    """When a piece travels, given the chunks that make and need it. Round r < `chunks` leaves after chunk r.

    A consumer's chunk needs a piece of every producer's chunk. So pieces for its first half leave while they are
    being made, and the rest follow chunk by chunk while that half is transformed.
    """
    return made if early and needed <= max(made, chunks // 2 - 1) else chunks + needed


def packing_places(steps: Iterable[Step]) -> dict[tuple[Start, Message], int]:
    """Where each message that is not one span lies packed, in a room of its worker's. Rounds that overlap lie apart."""
    places, used, under_way = {}, Counter[int](), 0
    for step in steps:
        under_way += isinstance(step, Start) - isinstance(step, Wait)
        if not under_way:
            used.clear()
        if isinstance(step, Start):
            for message in step.sends + step.receives:
                if not message.is_span:
                    places[step, message] = used[message.arena.owner]
                    used[message.arena.owner] += round_up(message.size)
    return places
