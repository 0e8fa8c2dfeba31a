"""A filter's steps: the forward ones and then the inverse, with the two passes that meet made one."""

from collections.abc import Sequence
from dataclasses import replace

from distfft.planning.steps import CallerBrick, Pass, Port, Step


def there_and_back(forward: Sequence[Step], inverse: Sequence[Step]) -> tuple[Step, ...]:
    """The fused pass writes where it read, which is where the inverse's first pass would have written."""
    last = max((step.stage for step in forward if isinstance(step, Pass)), default=0)
    steps: list[Step] = []
    for step in forward:
        if isinstance(step, Pass) and isinstance(brick := step.target.memory, CallerBrick):
            operations = step.operations + step.reversed().operations
            step = replace(
                step, operations=operations, target=_as_output(step.source), pointwise=replace(brick, side="filter")
            )
        steps.append(step)
    for step in inverse:
        if not isinstance(step, Pass):
            steps.append(step)
        elif not isinstance(step.source.memory, CallerBrick):
            steps.append(replace(step, stage=2 * last - step.stage, target=_as_output(step.target)))
    return tuple(steps)


def _as_output(port: Port) -> Port:
    return replace(port, memory=replace(port.memory, side="spectrum")) if isinstance(port.memory, CallerBrick) else port
