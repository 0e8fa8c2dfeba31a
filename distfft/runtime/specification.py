"""One rank's schedule with all that led to it. It holds no memory, so it also serves to explain a plan offline."""

import itertools
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Literal, NamedTuple

import numpy as np

from distfft.geometry.box import Box, Shape
from distfft.geometry.partition import Integers
from distfft.geometry.strides import round_up
from distfft.planner.buffers import Padding
from distfft.planner.delivery import Delivery, chunks_on_gpus, packing_places, stays, usual_delivery
from distfft.planner.four_step import FourStep
from distfft.planner.problem import Problem
from distfft.planner.route import Route, find_route
from distfft.planner.schedule import Schedule, build_schedule
from distfft.planner.steps import Direction, Pass, Step, clipped
from distfft.planner.topology import Topology
from distfft.runtime.backend import Backend

WORKSPACE_ALIGNMENT = 256


@dataclass(frozen=True)
class Links:
    """How data gets from one worker to another, in words that `explain` can use."""

    sharing: str = "shared memory"
    messages: str = "MPI"
    why_unshared: str = ""
    must_share: bool = False


class Capabilities(NamedTuple):
    """What one rank brings to a plan."""

    devices: tuple[int, ...] = (0,)
    location: str = ""  # of its first device
    gpu_aware_mpi: bool = False
    nccl: bool = False
    numa_domain: int = -1


class Choices(NamedTuple):
    """What tuning may change. None leaves it to the usual rule."""

    route: int = 0  # places behind the cheapest
    sharing: Literal["domain", "node", "none"] = "domain"
    chunks: int | None = None
    combined: bool | None = None


@dataclass(frozen=True, eq=False)
class PlanSpec:
    """The problem, its routes and the machine, from which the schedule follows."""

    problem: Problem
    routes: tuple[Route, ...]  # by field
    topology: Topology
    rank: int
    backend: Backend
    links: Links
    node_of: Integers  # by rank
    borrows: bool = False  # its workspace, from the caller
    single_on_wire: bool = False
    choices: Choices = Choices()  # noqa: RUF009
    overlap_pays: bool = True
    auxiliary: bool = False  # its steps are run as they are, for a filter or a halo
    may_spread: bool = True  # a long line
    fortran: bool = False  # several workers keep their stages in that order, as the first call's arrays were
    strict: bool = False  # only rocFFT's own plan and callbacks will do

    @cached_property
    def four_step(self) -> FourStep | None:
        """How a long line stays spread, if this is one."""
        suitable = self.may_spread and not self.topology.further and not self.borrows and not self.auxiliary
        return FourStep.of(self.problem, self.routes, self.topology) if suitable else None

    @cached_property
    def nodes(self) -> int:
        return len(np.unique(self.node_of))

    @cached_property
    def delivery(self) -> Delivery:
        if self.topology.groups == 1:
            return Delivery()
        moves = any(not stays(*stages) for route in self.stages for stages in itertools.pairwise(route))
        narrow = self.single_on_wire and moves and not self.four_step and self.problem.spectrum_dtype.char in "dD"
        if self.backend.dense:
            # Copies between a rank's own devices do not overlap.
            chunks = self.choices.chunks or (1 if self.topology.further else chunks_on_gpus(self.stages))
            return Delivery(chunks, narrow=narrow, paired=True)
        # Within a node the cores themselves move the messages, so there is nothing to overlap.
        usual = usual_delivery(self.stages, self.topology) if self.nodes > 1 else Delivery()
        combined = usual.combined if self.choices.combined is None else self.choices.combined
        chunks = self.choices.chunks or (usual.chunks if self.overlap_pays else 1)
        return Delivery(1 if combined else chunks, combined, narrow)

    @property
    def padding(self) -> Padding:
        return "none" if self.backend.dense else "strides"

    @cached_property
    def stages(self) -> list[Route]:
        return [self.backend.stages(route, self) for route in (self.four_step or self).routes]

    @cached_property
    def schedule(self) -> Schedule:
        build = partial(
            build_schedule,
            topology=self.topology,
            rank=self.rank,
            padding=self.padding,
            delivery=self.delivery,
            fortran=self.fortran,
        )
        if self.four_step:
            return self.four_step.schedule(lambda some: build(self.stages[some], first_field=some.start))
        return build(self.stages)

    def steps(self, direction: Direction, upper: Shape) -> tuple[Step, ...]:
        """`upper` is the problem's padded shape, in which batch axes may be shorter."""
        steps: tuple[Step, ...] = getattr(self.schedule, direction)

        def limit_for(step: Pass) -> Box:
            if self.four_step and len(step.inputs[0].box.shape) > len(upper):
                factors = self.four_step.factors
                return Box.whole(factors.with_axis_as(upper, factors.rows, factors.columns))
            return Box.whole(upper)

        return steps if upper == self.problem.padded_shape else clipped(steps, limit_for)

    @property
    def shares(self) -> bool:
        return self.topology.shares

    @property
    def arena_bytes(self) -> int:
        return sum(self.schedule.arenas.values())

    @property
    def packing_bytes(self) -> Counter[int]:
        """By worker. A GPU packs the messages that are not one span; on the host, MPI does."""
        most: Counter[int] = Counter()
        for (_, message), place in packing_places(self.schedule.forward if self.backend.dense else ()).items():
            most[message.arena.owner] = max(most[message.arena.owner], place + round_up(message.size))
        return most

    @cached_property
    def workspace_bytes(self) -> int:
        scratch: Counter[int] = Counter()
        for step in self.schedule.forward + self.schedule.inverse:
            if isinstance(step, Pass):
                scratch |= Counter({step.worker: self.backend.scratch_bytes(step)})
        slack = WORKSPACE_ALIGNMENT * (len(self.schedule.arenas) + 2) * self.borrows
        buffers = self.four_step.buffer_bytes(self.rank) if self.four_step else 0
        return self.arena_bytes + buffers + scratch.total() + self.packing_bytes.total() + slack

    @property
    def gathers(self) -> bool:
        """Whether data that the caller has spread comes together on one worker."""
        return not self.four_step and any(
            route[0].before.busy_ranks > 1 and stage.before.busy_ranks == 1
            for route in self.routes
            for stage in route[1:-1]
        )

    def unshared(self, why: str) -> "PlanSpec":
        """The same two sides, with all data moving by messages."""
        topology = self.topology.unshared()
        # A route that only moves data does not depend on who shares.
        routes = tuple(
            find_route(self.problem, route[0].before, route[-1].after, topology)
            if any(stage.operations for stage in route)
            else route
            for route in self.routes
        )
        links = replace(self.links, why_unshared=why)
        # A filter has already chosen its way by whether the line is spread.
        return replace(self, routes=routes, topology=topology, links=links, may_spread=bool(self.four_step))
