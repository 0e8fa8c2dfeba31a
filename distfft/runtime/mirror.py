"""Passes for arrays in Fortran order: those of the same transform with its axes numbered backwards.

The planner groups axes into passes, and lays out the stage buffer, for C order. Ranks must agree on both, but a lone
worker can choose again for each array.
"""

from dataclasses import replace
from typing import Any

from distfft.geometry.box import Shape
from distfft.planner.route import find_route
from distfft.planner.schedule import build_schedule
from distfft.planner.steps import Direction, Map, Operand, Pass, Port, Step
from distfft.runtime.specification import PlanSpec


def is_mirrored(array: Any) -> bool:
    """Whether its first axis is faster than its last."""
    strides = [abs(stride) for stride, extent in zip(array.strides, array.shape, strict=True) if extent > 1]
    return bool(strides) and strides[0] < strides[-1]


def mirrored_steps(spec: PlanSpec, direction: Direction, upper: Shape) -> list[Step] | None:
    """Returns steps that work in the plan's own memory, or None if there are no others to choose."""
    problem, (route, *fields) = spec.problem, spec.routes
    is_one_box = spec.topology.workers == 1 and not fields and all(len(stage.before.owner) == 1 for stage in route)
    if not is_one_box or spec.backend.dense or upper != problem.padded_shape or len(spec.stages[0]) == 1:
        return None
    backwards = range(len(upper))[::-1]
    mirror = replace(problem, shape=problem.shape[::-1], axes=tuple(backwards[axis] for axis in problem.axes))
    stages = spec.backend.stages(find_route(mirror, None, None, spec.topology))
    folding = tuple((axis, 1) for axis in backwards)

    def folded(port: Port) -> Port:
        return replace(port, folding=folding) if isinstance(port.memory, Operand) else port

    def turned(step: Pass) -> Pass:
        body = tuple(replace(item, folding=folding) if isinstance(item, Map) else item for item in step.body)
        return replace(step.with_ports(folded), body=body)

    for dense in False, True:  # padding is better, if there is room for it
        schedule = build_schedule([stages], spec.topology, spec.rank, dense=dense)
        if all(size <= spec.schedule.arenas.get(arena, 0) for arena, size in schedule.arenas.items()):
            return list(map(turned, getattr(schedule, direction)))
    return None
