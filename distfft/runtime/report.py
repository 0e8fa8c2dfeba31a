"""The text of `explain`: a plan's stages, traffic and memory."""

import itertools
from collections.abc import Iterator, Sequence

from distfft.geometry.dtypes import name_of
from distfft.geometry.partition import Partition
from distfft.planner.delivery import Delivery
from distfft.planner.route import Route, Stage
from distfft.planner.steps import Pass, Start
from distfft.planner.topology import Topology
from distfft.runtime.specification import PlanSpec


def report(spec: PlanSpec) -> str:
    if four_step := spec.four_step:
        factors = four_step.factors
        how = f"as a convolution of length {factors.length}, there and back, " * four_step.is_padded
        length = spec.problem.padded_shape[factors.axis]
        title = f"a line of {length} stays spread, {how}folded to {factors.rows} x {factors.columns}:"
        return f"{title}\n{_report(spec, spec.stages[:1])}"
    return _report(spec, spec.stages)


def _report(spec: PlanSpec, routes: Sequence[Route]) -> str:
    passes = [step for step in spec.schedule.forward if isinstance(step, Pass)]
    stages = [
        "; ".join(
            f"field {field}, " * (len(fields) > 1) + _stage(stage, spec.topology)
            for field, stage in enumerate(fields)
            if stage
        )
        for fields in itertools.zip_longest(*routes)
    ]
    return compose([spec], stages, spec.workspace_bytes, spec.backend.fusion(passes, len(stages)))


def compose(parts: Sequence[PlanSpec], stages: Sequence[str], workspace_bytes: int, callbacks: str) -> str:
    """`parts` are the schedules of one plan."""
    problem, backend, rank = parts[0].problem, parts[0].backend, parts[0].rank
    steps = [step for part in parts for step in part.schedule.forward]
    sends = [message for step in steps if isinstance(step, Start) for message in step.sends]
    reached = sum(size for step in steps if isinstance(step, Pass) for size in _bytes_in_neighbours(step))
    lines = [
        f"plan: {name_of(problem.stored(problem.dtype))} {problem.shape} to "
        f"{name_of(problem.stored(problem.spectrum_dtype))} {problem.spectrum_shape}, "
        f"axes {problem.axes}, norm {problem.norm}, {counted(parts[0].topology.ranks, 'rank')}",
        f"engine: {backend.engine_name}, on back end {backend.name}"
        + f", {backend.threads} threads" * (backend.threads > 1),
        f"transport: {_transport(parts[0])}{_delivery(parts[0].delivery)}",
        "stages, which the inverse runs backwards:",
        *(f"  {number}. {stage}" for number, stage in enumerate(stages, 1)),
        f"bytes exchanged by rank {rank}: {size_text(sum(message.size for message in sends))} sent in "
        f"{counted(len(sends), 'message')}, {size_text(reached)} read or written in other ranks' memory",
        f"workspace per rank: {size_text(workspace_bytes)} on rank {rank}",
        f"callbacks: {callbacks}",
    ]
    return "\n".join(lines)


def _transport(spec: PlanSpec) -> str:
    topology, links = spec.topology, spec.links
    if topology.workers == 1:
        return "none, with one rank"
    if topology.ranks == 1:
        return "peer access between its devices" if spec.shares else "copies between its devices"
    if topology.groups == 1:
        return links.sharing
    place = "node" if topology.groups == spec.nodes else "NUMA domain"
    if spec.shares:
        return f"{links.sharing} within each of {topology.groups} {place}s, {links.messages} between them"
    return f"{links.messages}, since {links.why_unshared or f'each rank has a {place} to itself'}"


def _delivery(delivery: Delivery) -> str:
    chunks = f"; passes go in up to {delivery.chunks} chunks, which overlap the messages" * (delivery.chunks > 1)
    return (
        chunks
        + "; ranks that share memory combine their messages" * delivery.combined
        + "; stages and messages are in single precision" * delivery.narrow
    )


def _stage(stage: Stage, topology: Topology) -> str:
    work = (
        ", ".join(
            f"{operation.kind} along axis {operation.axis}"
            + f" padded to {operation.length}" * (operation.padding > 0)
            + f" to {operation.modes} modes" * operation.truncates
            for operation in stage.operations
        )
        or "copy"
    )
    return f"{work}{', twiddles' * (stage.map_role == 'twiddle')}: {bricks_text(stage.before, topology)}"


def bricks_text(boxes: Partition, topology: Topology) -> str:
    cuts = f", cut along axis {' and '.join(map(str, boxes.cut_axes))}" if boxes.cut_axes else ""
    idle = f"only {boxes.busy_ranks} of " if boxes.busy_ranks < topology.workers else ""
    largest = boxes.box(int(boxes.volumes.argmax())).shape
    owners = counted(topology.workers, "device" if topology.further else "rank")
    return f"{counted(len(boxes.owner), 'brick')} of up to {largest}{cuts}, on {idle}{owners}"


def _bytes_in_neighbours(step: Pass) -> Iterator[int]:
    for port in step.inputs + step.outputs:
        for segment in port.memory if isinstance(port.memory, tuple) else ():
            if segment.arena.owner != step.worker:
                yield segment.box.volume * port.stored.itemsize


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def size_text(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 5)
    return f"{size / 1024**power:.1f} {' KMGTP'[power]}iB" if power else f"{size} B"
