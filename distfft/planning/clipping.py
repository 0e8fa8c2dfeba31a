"""A schedule's steps for a shorter batch. Memory and messages stay as they are, and the passes do less."""

from collections.abc import Sequence
from dataclasses import replace

from distfft.geometry.box import Box, Shape
from distfft.planning.steps import Pass, Step


def clipped(steps: Sequence[Step], upper: Shape) -> tuple[Step, ...]:
    """`upper` is the space side's shape, with shorter batch axes. The spectrum is nowhere longer."""
    limit, kept = Box.whole(upper), list[Step]()
    for step in steps:
        if not isinstance(step, Pass):
            kept.append(step)
        elif (step.source.box & limit).volume:
            source, target = (port.part(port.box & limit) for port in (step.source, step.target))
            kept.append(replace(step, source=source, target=target))
    return tuple(kept)
