"""The passes that a lone worker on the CPU chooses for each call's arrays.

The planner groups axes into passes for C order, with a stage buffer between them. Ranks must agree on that. A lone
worker can number the axes backwards for Fortran order, and can keep the stage in the output, which saves a trip
through memory.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from distfft.geometry.box import Shape
from distfft.geometry.strides import CACHE_WAY
from distfft.planner.route import find_route
from distfft.planner.schedule import build_schedule
from distfft.planner.steps import Direction, Map, Operand, Pass, Port, Step
from distfft.runtime.memory import is_fortran, strides_of
from distfft.runtime.specification import PlanSpec


class Variant(NamedTuple):
    mirrored: bool = False
    in_output: bool = False


def has_variants(spec: PlanSpec) -> bool:
    if spec.topology.workers > 1 or spec.backend.dense or len(spec.routes) > 1:
        return False
    return len(spec.stages[0]) > 1 and all(len(stage.before.owner) == 1 for stage in spec.routes[0])


def variant_for(direction: Direction, x: Any, out: Any) -> Variant:
    mirrored = is_fortran(out if direction == "inverse" else x)
    steps = strides_of(out)[:: 1 if mirrored else -1]
    # Rows that lie whole ways apart fall into too few sets of a cache to be worked on in place.
    is_roomy = steps[:1] == [out.itemsize] and steps == sorted(steps) and steps[-1] % CACHE_WAY > 0
    in_place = (x.ctypes.data, x.strides, x.dtype) == (out.ctypes.data, out.strides, out.dtype)
    return Variant(mirrored, is_roomy and out.dtype.char in "fdFD" and (in_place or not np.may_share_memory(x, out)))


def steps_for(variant: Variant, spec: PlanSpec, direction: Direction, upper: Shape) -> Sequence[Step]:
    is_whole = upper == spec.problem.padded_shape
    mirrored = _mirrored(spec, direction) if variant.mirrored and is_whole else None
    steps = mirrored or spec.steps(direction, upper)
    return _in_output(steps) if variant.in_output and steps and variant.mirrored == bool(mirrored) else steps


def _mirrored(spec: PlanSpec, direction: Direction) -> list[Step] | None:
    """The steps of the same transform with its axes numbered backwards, if they fit in the plan's own memory."""
    problem = spec.problem
    backwards = range(len(problem.shape))[::-1]
    mirror = replace(problem, shape=problem.shape[::-1], axes=tuple(backwards[axis] for axis in problem.axes))
    stages = spec.backend.stages(find_route(mirror, None, None, spec.topology), spec)
    folding = tuple((axis, 1) for axis in backwards)

    def folded(port: Port) -> Port:
        return replace(port, folding=folding) if isinstance(port.memory, Operand) else port

    def turned(step: Pass) -> Pass:
        body = tuple(replace(item, folding=folding) if isinstance(item, Map) else item for item in step.body)
        return replace(step.with_ports(folded), body=body)

    for padding in "strides", "none":  # the first is better, if there is room for it
        schedule = build_schedule([stages], spec.topology, spec.rank, padding=padding)
        if all(size <= spec.schedule.arenas.get(arena, 0) for arena, size in schedule.arenas.items()):
            return list(map(turned, getattr(schedule, direction)))
    return None


def _in_output(passes: Sequence[Any]) -> list[Step]:
    """The output takes the place of each stage buffer that has its box and type."""
    (output,) = passes[-1].outputs

    def moved(port: Port) -> Port:
        fits = not isinstance(port.memory, Operand) and (port.box, port.dtype) == (output.box, output.dtype)
        return output if fits else port

    return [step.with_ports(moved) for step in passes]
