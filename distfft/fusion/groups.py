"""The steps of a group of transforms that travel together."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from operator import or_
from typing import NamedTuple, cast

from distfft.planner.four_step import FourStep
from distfft.planner.problem import Operation
from distfft.planner.route import Route
from distfft.planner.schedule import Schedule, build_schedule
from distfft.planner.steps import SIDES, Arena, Barrier, Operand, Pass, Port, Segment, SideName, Step
from distfft.runtime.specification import PlanSpec


class GroupKind(NamedTuple):
    """All that a group's schedule depends on."""

    size: int
    merging: frozenset[SideName]  # the sides at which its function has more to do than one load or store


@dataclass(frozen=True, eq=False)
class GroupSpec(PlanSpec):
    """A plan's transforms in groups of several kinds, which all work in the same arenas."""

    kinds: frozenset[GroupKind] = frozenset()

    @cached_property
    def four_step(self) -> FourStep | None:
        """A long line stays spread here too, unlike in other auxiliary steps."""
        return replace(self, auxiliary=False).four_step if self.auxiliary else super().four_step

    def stages_for(self, merging: frozenset[SideName]) -> list[Route]:
        """Only a side that merges needs its pass cut off from the others, which may cost a trip through memory."""
        if self.four_step or not merging:
            return self.stages
        return [self._lone_ends(route, merging) if self.backend.dense else _two_ends(route) for route in self.stages]

    @cached_property
    def groups(self) -> dict[GroupKind, Schedule]:
        # All ranks list their messages in the same order.
        return {
            kind: self._group(kind) for kind in sorted(self.kinds, key=lambda kind: (kind.size, sorted(kind.merging)))
        }

    def _group(self, kind: GroupKind) -> Schedule:
        if self.four_step:
            line = self.schedule
            return Schedule(self._in_turn(line.forward, kind.size), self._in_turn(line.inverse, kind.size), {})
        # Merged kernels work in place on many fields, and only messages need their rows end to end.
        padding = "rows" if kind.merging and self.backend.dense and self.topology.groups == 1 else self.padding
        routes = self.stages_for(kind.merging) * kind.size
        return build_schedule(routes, self.topology, self.rank, padding=padding, delivery=self.delivery)

    @cached_property
    def schedule(self) -> Schedule:
        """All groups one after another, from which a back end learns the messages and the memory."""
        if self.four_step:
            return super().schedule
        groups = self.groups.values()
        arenas: Counter[Arena] = reduce(or_, (Counter(each.arenas) for each in groups), Counter())
        return Schedule(
            sum((each.forward for each in groups), ()), sum((each.inverse for each in groups), ()), dict(arenas)
        )

    def fields_together(self, steps: Iterable[Step]) -> Iterator[Step]:
        """On a GPU, makes one pass of those that do the same to several fields in plan memory."""
        for stage, run in itertools.groupby(steps, _inner_stage):
            if stage is None or not self.backend.dense:
                yield from run
                continue
            alike: defaultdict[Hashable, list[Pass]] = defaultdict(list)
            for step in cast("Iterator[Pass]", run):
                field = cast("tuple[Segment, ...]", step.inputs[0].memory)[0].arena.field % len(self.routes)
                alike[step.worker, field, step.inputs[0].box].append(step)
            for passes in alike.values():
                inputs, outputs = zip(*(each.inputs + each.outputs for each in passes), strict=True)
                joined = replace(passes[0], inputs=inputs, outputs=outputs)
                yield from [joined] if self.backend.fuses(joined) else passes

    def _lone_ends(self, route: Route, merging: frozenset[SideName]) -> Route:
        """A GPU merges one axis with a map, so the first and the last get stages of their own."""

        def merges(operation: Operation) -> bool:
            return self.backend.fuses(Pass(0, self.rank, (), (operation,), ()))

        if "space" in merging and route[0].operations[1:] and merges(route[0].operations[0]):
            route = *route[0].split(1), *route[1:]
        if "spectrum" in merging and route[-1].operations[1:] and merges(route[-1].operations[-1]):
            route = *route[:-1], *route[-1].split(-1)
        return route

    def _in_turn(self, steps: Sequence[Step], size: int) -> tuple[Step, ...]:
        """Long lines take turns in the memory of one."""

        def of_field(field: int, port: Port) -> Port:
            if not isinstance(brick := port.memory, Operand) or brick.role not in SIDES:
                return port
            return replace(port, memory=replace(brick, field=field * len(self.routes) + brick.field))

        return tuple(
            step.with_ports(partial(of_field, field)) if isinstance(step, Pass) else step
            for field in range(size)
            for step in (*[Barrier(0)] * self.shares, *steps)
        )


def _two_ends(route: Route) -> Route:
    """Splits a route of one stage, so that each of the two visits has a pass to merge with."""
    return route if len(route) > 1 else route[0].split(max(1, len(route[0].operations) - 1))


def _inner_stage(step: Step) -> int | None:
    return step.stage if isinstance(step, Pass) and not step.operands else None
