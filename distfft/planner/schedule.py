"""One rank's flat list of steps, for any number of fields and devices. No rank builds another's."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from distfft.planner.buffers import StageBuffer, find_homes
from distfft.planner.delivery import Delivery, in_chunks, round_of, stays
from distfft.planner.problem import Topology
from distfft.planner.reshapes import CombinedReshape, Reshape
from distfft.planner.route import Route, Stage
from distfft.planner.steps import (
    Arena,
    Barrier,
    CallerBrick,
    Memory,
    Message,
    Pass,
    Port,
    SideName,
    Start,
    Step,
    Wait,
    backwards,
    there_and_back,
)

# The chunk that makes a piece, the chunk that needs it, and its message.
Parcel = tuple[int, int, Message]


@dataclass(frozen=True)
class Schedule:
    forward: tuple[Step, ...]
    inverse: tuple[Step, ...]
    arenas: dict[Arena, int]  # this rank's own, with their sizes in bytes

    @cached_property
    def filter(self) -> tuple[Step, ...]:
        return there_and_back(self.forward, self.inverse)


@dataclass
class _Round:
    """A rank's passes on one leg, by chunk, and the messages that follow them."""

    passes: defaultdict[int, list[Pass]] = field(default_factory=lambda: defaultdict(list))
    sends: list[Parcel] = field(default_factory=list)
    receives: list[Parcel] = field(default_factory=list)
    # Whether those may travel during the passes: nothing else is under way, and nobody reads where they land.
    early: bool = True


def build_schedule(
    fields: Sequence[Route], topology: Topology, rank: int, *, dense: bool = False, delivery: Delivery | None = None
) -> Schedule:
    """Fields and devices advance together, so they share barriers and rounds of messages."""
    delivery = delivery or Delivery()
    arenas: Counter[Arena] = Counter()
    stages = [_Round() for _ in range(max(map(len, fields)))]
    for number, whole in enumerate(fields):
        route = in_chunks(whole, delivery.chunks)
        homes = find_homes(route, topology, number, dense, delivery.narrow)
        for position in range(1, len(route)):
            settled = position == 1 or homes[position] is homes[position - 1]
            stages[position].early &= settled and stays(*route[position - 1 : position + 1])
        for worker in topology.workers_of(rank):
            arenas |= _add_worker(stages, route, homes, number, topology, worker, delivery)
    overlapping = delivery.chunks > 1
    forward = _overlapped(stages, topology, delivery.chunks) if overlapping else _in_turn(stages, topology)
    return Schedule(tuple(forward), tuple(backwards(forward)), dict(arenas))


def _in_turn(stages: Sequence[_Round], topology: Topology) -> list[Step]:
    steps: list[Step] = []
    for number, stage in enumerate(stages):
        steps += stage.passes[0]
        # Before the messages, a neighbour may still be reading where they will land, or filling an outbox.
        fence = [Barrier(number)] * (topology.shares and stage is not stages[-1])
        start = Start(number, *(tuple(each for *_, each in parcels) for parcels in (stage.sends, stage.receives)))
        exchange: list[Step] = [start, Wait(start)] if start.sends or start.receives else []
        steps += fence if topology.groups == 1 else [*fence, *exchange, *fence]
    return steps


def _overlapped(stages: Sequence[_Round], topology: Topology, chunks: int) -> list[Step]:
    steps: list[Step] = []
    arriving: list[tuple[int, Start]] = []  # each round, with the first chunk that needs some of it
    leaving: list[Start] = []
    for number, stage in enumerate(stages):
        sending, receiving = (_rounds(parcels, chunks, stage.early) for parcels in (stage.sends, stage.receives))
        sends = {turn: Start(number, messages, ()) for turn, (_, messages) in sending.items()}
        receives = [(needed, Start(number, (), messages)) for needed, messages in receiving.values()]
        posting = [start for _, start in receives]
        steps += posting * stage.early
        for chunk in range(chunks):
            while any(needed <= chunk for needed, _ in arriving):
                steps.append(Wait(arriving.pop(0)[1]))
            steps += stage.passes[chunk]
            steps += [sends[chunk]] if chunk in sends else []
        steps += map(Wait, leaving)
        late = [start for turn, start in sends.items() if turn >= chunks]
        fence = [Barrier(number)] * (topology.shares and stage is not stages[-1])
        steps += [*late, *fence] if stage.early else [*fence, *posting, *late]
        arriving, leaving = receives, list(sends.values())
    return steps


def _rounds(parcels: Sequence[Parcel], chunks: int, early: bool) -> dict[int, tuple[int, tuple[Message, ...]]]:
    """In their order: the first chunk that needs each round, and its messages."""
    rounds: dict[int, list[Parcel]] = defaultdict(list)
    for parcel in parcels:
        rounds[round_of(*parcel[:2], chunks, early=early)].append(parcel)
    return {
        turn: (min(needed for _, needed, _ in each), tuple(message for *_, message in each))
        for turn, each in sorted(rounds.items())
    }


def _add_worker(
    stages: Sequence[_Round],
    route: Route,
    homes: Sequence[StageBuffer | None],
    field: int,
    topology: Topology,
    worker: int,
    delivery: Delivery,
) -> Counter[Arena]:
    """Returns the arenas that it needs."""

    def chunk_of(leg: Stage, row: int) -> int:
        return row % leg.chunks * delivery.chunks // leg.chunks

    arenas: Counter[Arena] = Counter()
    for home in filter(None, homes):
        arenas |= Counter({Arena(worker, field, home.arena_number): home.size(worker)})
    sources: list[Sequence[Memory]] = [_caller_bricks("space", field, route[0], worker)]
    targets: list[Sequence[Memory]] = []
    for stage, legs, their_homes in zip(stages, itertools.pairwise(route), itertools.pairwise(homes), strict=False):
        move = (CombinedReshape if delivery.combined else Reshape)(*legs, *their_homes, topology)
        outgoing, incoming = (move.traffic(worker, producing=producing) for producing in (True, False))
        arenas |= outgoing.room + incoming.room
        targets.append(outgoing.segments)
        sources.append(incoming.segments)
        for parcels, traffic in (stage.sends, outgoing), (stage.receives, incoming):
            parcels += [
                (chunk_of(legs[0], made), chunk_of(legs[1], needed), message)
                for (made, needed), message in sorted(traffic.messages.items())
            ]
    targets.append(_caller_bricks("spectrum", field, route[-1], worker))
    for number, leg in enumerate(route):
        for row, source, target in zip(leg.before.rows_of(worker), sources[number], targets[number], strict=True):
            ends = (leg.before, leg.dtype_in, source), (leg.after, leg.dtype_out, target)
            reading, writing = (
                Port(boxes.box(row), dtype, memory, origin=boxes.box(row - row % leg.chunks).lower)
                if isinstance(memory, CallerBrick)
                else Port(boxes.box(row), dtype, memory, narrow=delivery.narrow)
                for boxes, dtype, memory in ends
            )
            twiddle = CallerBrick("twiddle", worker, field, 0) if leg.twiddled else None
            stages[number].passes[chunk_of(leg, row)].append(
                Pass(number, worker, reading, leg.operations, writing, leg.chunks, twiddle)
            )
    return arenas


def _caller_bricks(side: SideName, field: int, leg: Stage, worker: int) -> list[CallerBrick]:
    return [CallerBrick(side, worker, field, row // leg.chunks) for row in range(len(leg.before.rows_of(worker)))]
