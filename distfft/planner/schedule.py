"""One rank's flat list of steps, for any number of fields and devices. No rank builds another's."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from distfft.planner.buffers import Padding, StageBuffer, find_buffers
from distfft.planner.delivery import Delivery, in_chunks, round_of, stays
from distfft.planner.reshapes import CombinedReshape, Reshape
from distfft.planner.route import Route, Stage
from distfft.planner.steps import (
    Arena,
    Barrier,
    Body,
    Map,
    Memory,
    Message,
    Operand,
    Pass,
    Port,
    SideName,
    Start,
    Step,
    Wait,
    backwards,
    there_and_back,
)
from distfft.planner.topology import Topology

# The chunk that makes a piece, the chunk that needs it, and its message.
_ChunkMessage = tuple[int, int, Message]


@dataclass(frozen=True)
class Schedule:
    """The steps of each direction, and the plan memory that they use."""

    forward: tuple[Step, ...]
    inverse: tuple[Step, ...]
    arenas: dict[Arena, int]  # this rank's own, with their sizes in bytes
    setup: tuple[Step, ...] = ()  # runs once, before the first call

    @cached_property
    def filter(self) -> tuple[Step, ...]:
        return there_and_back(self.forward, self.inverse)


@dataclass
class _LocalStage:
    """A rank's passes on one stage, by chunk, and the messages that follow them."""

    passes: defaultdict[int, list[Pass]] = field(default_factory=lambda: defaultdict(list))
    sends: list[_ChunkMessage] = field(default_factory=list)
    receives: list[_ChunkMessage] = field(default_factory=list)
    # Whether those may travel during the passes: nothing else is under way, and nobody reads where they land.
    early: bool = True


def build_schedule(
    fields: Sequence[Route],
    topology: Topology,
    rank: int,
    *,
    padding: Padding = "strides",
    delivery: Delivery | None = None,
    first_field: int = 0,
    fortran: bool = False,
) -> Schedule:
    """Fields and devices advance together, so they share barriers and rounds of messages."""
    delivery = delivery or Delivery()
    arenas: Counter[Arena] = Counter()
    local_stages = [_LocalStage() for _ in range(max(map(len, fields)))]
    for number, whole in enumerate(fields, first_field):
        route = in_chunks(whole, delivery.chunks)
        buffers = find_buffers(route, topology, number, padding, delivery.narrow, fortran)
        for position in range(1, len(route)):
            settled = position == 1 or buffers[position] is buffers[position - 1]
            local_stages[position].early &= settled and stays(*route[position - 1 : position + 1])
        for worker in topology.workers_of(rank):
            arenas |= _add_worker(local_stages, route, buffers, number, topology, worker, delivery)
    forward = _overlapped(local_stages, topology, delivery) if delivery.chunks > 1 else _in_turn(local_stages, topology)
    return Schedule(tuple(forward), tuple(backwards(forward)), dict(arenas))


def _in_turn(local_stages: Sequence[_LocalStage], topology: Topology) -> list[Step]:
    steps: list[Step] = []
    for number, local in enumerate(local_stages):
        steps += local.passes[0]
        # Before the messages, a neighbour may still be reading where they will land, or filling an outbox.
        fence = [Barrier(number)] * (topology.shares and local is not local_stages[-1])
        start = Start(number, *(tuple(each for *_, each in entries) for entries in (local.sends, local.receives)))
        exchange: list[Step] = [start, Wait(start)] if start.sends or start.receives else []
        steps += fence if topology.groups == 1 else [*fence, *exchange, *fence]
    return steps


def _overlapped(local_stages: Sequence[_LocalStage], topology: Topology, delivery: Delivery) -> list[Step]:
    steps: list[Step] = []
    chunks = delivery.chunks
    arriving: list[tuple[int, Start]] = []  # each round, with the first chunk that needs some of it
    leaving: list[Start] = []
    for number, local in enumerate(local_stages):
        sending, receiving = (_rounds(entries, chunks, local.early) for entries in (local.sends, local.receives))
        sends = {turn: Start(number, messages, ()) for turn, (_, messages) in sending.items()}
        receives = [(needed, Start(number, (), messages)) for needed, messages in receiving.values()]
        posting = [start for _, start in receives]
        if delivery.paired:
            both = dict.fromkeys(sorted(sending | receiving), (chunks, ())) | receiving
            sends = {turn: Start(number, sending.get(turn, (0, ()))[1], each) for turn, (_, each) in both.items()}
            receives, posting = [(needed, sends[turn]) for turn, (needed, _) in both.items()], []
        steps += posting * local.early
        for chunk in range(chunks):
            while any(needed <= chunk for needed, _ in arriving):
                steps.append(Wait(arriving.pop(0)[1]))
            steps += local.passes[chunk]
            steps += [sends[chunk]] if chunk in sends else []
        steps += map(Wait, [start for _, start in arriving] + leaving)
        late = [start for turn, start in sends.items() if turn >= chunks]
        fence = [Barrier(number)] * (topology.shares and local is not local_stages[-1])
        steps += [*late, *fence] if local.early else [*fence, *posting, *late]
        arriving, leaving = receives, [] if delivery.paired else list(sends.values())
    return steps


def _rounds(entries: Sequence[_ChunkMessage], chunks: int, early: bool) -> dict[int, tuple[int, tuple[Message, ...]]]:
    """In their order: the first chunk that needs each round, and its messages."""
    rounds: dict[int, list[_ChunkMessage]] = defaultdict(list)
    for entry in entries:
        rounds[round_of(*entry[:2], chunks, early=early)].append(entry)
    return {
        turn: (min(needed for _, needed, _ in each), tuple(message for *_, message in each))
        for turn, each in sorted(rounds.items())
    }


def _add_worker(
    local_stages: Sequence[_LocalStage],
    route: Route,
    buffers: Sequence[StageBuffer | None],
    field: int,
    topology: Topology,
    worker: int,
    delivery: Delivery,
) -> Counter[Arena]:
    """Returns the arenas that it needs."""

    def chunk_of(stage: Stage, row: int) -> int:
        return row % stage.chunks * delivery.chunks // stage.chunks

    arenas: Counter[Arena] = Counter()
    for buffer in filter(None, buffers):
        arenas |= Counter({Arena(worker, field, buffer.arena_number): buffer.size(worker)})
    sources: list[Sequence[Memory]] = [_caller_bricks("space", field, route[0], worker)]
    targets: list[Sequence[Memory]] = []
    for local, stages, their_buffers in zip(
        local_stages, itertools.pairwise(route), itertools.pairwise(buffers), strict=False
    ):
        reshape = (CombinedReshape if delivery.combined else Reshape)(*stages, *their_buffers, topology)
        outgoing, incoming = (reshape.traffic(worker, producing=producing) for producing in (True, False))
        arenas |= outgoing.room + incoming.room
        targets.append(outgoing.segments)
        sources.append(incoming.segments)
        for entries, traffic in (local.sends, outgoing), (local.receives, incoming):
            entries += [
                (chunk_of(stages[0], made), chunk_of(stages[1], needed), message)
                for (made, needed), message in sorted(traffic.messages.items())
            ]
    targets.append(_caller_bricks("spectrum", field, route[-1], worker))
    for number, stage in enumerate(route):
        for row, source, target in zip(stage.before.rows_of(worker), sources[number], targets[number], strict=True):
            ends = (stage.before, stage.dtype_in, source), (stage.after, stage.dtype_out, target)
            reading, writing = (
                Port(boxes.box(row), dtype, memory, origin=boxes.box(row - row % stage.chunks).lower)
                if isinstance(memory, Operand)
                else Port(boxes.box(row), dtype, memory, narrow=delivery.narrow)
                for boxes, dtype, memory in ends
            )
            body: Body = stage.operations
            if stage.map_role:
                body = (*body, Map(Operand(stage.map_role, worker, field)))
            if isinstance(source, Operand):
                body = (Map(source), *body)
            if isinstance(target, Operand):
                body = (*body, Map(target))
            local_stages[number].passes[chunk_of(stage, row)].append(
                Pass(number, worker, (reading,), body, (writing,), stage.chunks)
            )
    return arenas


def _caller_bricks(side: SideName, field: int, stage: Stage, worker: int) -> list[Operand]:
    return [Operand(side, worker, field, row // stage.chunks) for row in range(len(stage.before.rows_of(worker)))]
