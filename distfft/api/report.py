"""The text of `explain`."""

import math
from collections.abc import Iterator

from distfft.api.blueprint import Blueprint
from distfft.planning.route import Leg
from distfft.planning.steps import Pass, Start


def report(blueprint: Blueprint) -> str:
    problem, topology, rank = blueprint.problem, blueprint.topology, blueprint.rank
    sends = [message for step in blueprint.schedule.forward if isinstance(step, Start) for message in step.sends]
    sent = sum(math.prod(message.shape) * message.itemsize for message in sends)
    stages = len(blueprint.legs)
    lines = [
        f"plan: {problem.dtype} {problem.shape} to {problem.spectrum_dtype} {problem.spectrum_shape}, "
        f"axes {problem.axes}, norm {problem.norm}, {_count(topology.ranks, 'rank')}",
        f"engine: {blueprint.backend.engine_name}, on back end {blueprint.backend.name}",
        f"transport: {_transport(blueprint)}",
        "stages, which the inverse runs backwards:",
        *(f"  {number}. {_stage(leg, topology.ranks)}" for number, leg in enumerate(blueprint.legs, 1)),
        f"bytes exchanged by rank {rank}: {_size(sent)} sent in {_count(len(sends), 'message')}, "
        f"{_size(sum(_bytes_in_neighbours(blueprint)))} read or written in other ranks' memory",
        f"workspace per rank: {_size(blueprint.workspace_bytes)} on rank {rank}",
        f"callbacks: compiled and fused, load into stage 1 and store into stage {stages}",
    ]
    return "\n".join(lines)


def _transport(blueprint: Blueprint) -> str:
    topology = blueprint.topology
    if topology.ranks == 1:
        return "none, with one rank"
    if topology.groups == 1:
        return "shared memory"
    if topology.groups < topology.ranks:
        return f"shared memory within each of {topology.groups} nodes, MPI between them"
    return f"MPI, since {blueprint.why_unshared or 'each rank has a node to itself'}"


def _stage(leg: Leg, ranks: int) -> str:
    work = ", ".join(f"{operation.kind} along axis {operation.axis}" for operation in leg.operations) or "copy"
    boxes = leg.before
    cuts = f", cut along axis {' and '.join(map(str, boxes.cut_axes))}" if boxes.cut_axes else ""
    idle = f"only {boxes.busy_ranks} of " if boxes.busy_ranks < ranks else ""
    largest = boxes.box(int(boxes.volumes.argmax())).shape
    return f"{work}: {_count(len(boxes.owner), 'brick')} of up to {largest}{cuts}, on {idle}{_count(ranks, 'rank')}"


def _bytes_in_neighbours(blueprint: Blueprint) -> Iterator[int]:
    for step in blueprint.schedule.forward:
        for port in (step.source, step.target) if isinstance(step, Pass) else ():
            for segment in port.memory if isinstance(port.memory, tuple) else ():
                if segment.arena.owner != blueprint.rank:
                    yield segment.box.volume * port.dtype.itemsize


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _size(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 5)
    return f"{size / 1024**power:.1f} {' KMGTP'[power]}iB" if power else f"{size} B"
