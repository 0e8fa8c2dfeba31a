"""The text of a fused function's `explain`."""

import itertools
from collections.abc import Iterator, Sequence

from distfft.fusion.graph import TRANSFORM, Graph
from distfft.fusion.program import Program
from distfft.planner.problem import Operation
from distfft.planner.steps import Allreduce, Barrier, Map, Operand, Pass, Port, Start, Step
from distfft.runtime.report import counted, size_text
from distfft.runtime.specification import PlanSpec


def report(program: Program, graph: Graph, spec: PlanSpec) -> str:
    transforms = sum(each.kind == TRANSFORM for each in graph.collectives)
    steps = [(text, len(list(run))) for text, run in itertools.groupby(_lines(program.steps))]
    sends = [message for step in program.steps if isinstance(step, Start) for message in step.sends]
    passes = sum(isinstance(step, Pass) for step in program.steps)
    return "\n".join(
        [
            f"{counted(transforms, 'transform')} in {counted(len(program.timeline.groups), 'group')} and "
            f"{counted(len(graph.collectives) - transforms, 'reduction')}, as {passes} pass{'es' * (passes != 1)} "
            f"on rank {spec.rank}:",
            *(f"  {text}" + f" ({times} times)" * (times > 1) for text, times in steps),
            f"sent: {size_text(sum(message.size for message in sends))} in {counted(len(sends), 'message')}",
            f"memory: {size_text(spec.arena_bytes)} between stages, "
            f"{size_text(program.temporary_bytes)} of temporaries",
        ]
    )


def _lines(steps: Sequence[Step]) -> Iterator[str]:
    for step in steps:
        if isinstance(step, Pass):
            parts = [*_arrays("read", step.inputs), *map(_item, step.body), *_arrays("write", step.outputs)]
            yield f"pass: {', '.join(parts)}"
        elif isinstance(step, Start):
            yield f"messages: send {len(step.sends)}, receive {len(step.receives)}"
        elif isinstance(step, Barrier | Allreduce):
            yield type(step).__name__.lower()


def _arrays(verb: str, ports: Sequence[Port]) -> list[str]:
    count = sum(isinstance(port.memory, Operand) for port in ports)
    return [f"{verb} {counted(count, 'array')}"] if count else []


def _item(item: Operation | Map) -> str:
    if isinstance(item, Map):
        return " and ".join(["map", *dict.fromkeys(item.reductions)])
    return f"{'inverse ' * item.inverse}{item.kind} along axis {item.axis}"
