"""One rank's schedule with all that led to it. It holds no memory, so it also serves to explain a plan offline."""

import itertools
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from distfft.geometry.partition import Integers
from distfft.geometry.strides import round_up
from distfft.planner.delivery import Delivery, stays, usual_delivery
from distfft.planner.problem import Problem, Topology
from distfft.planner.route import Route, find_route
from distfft.planner.schedule import Schedule, build_schedule
from distfft.planner.steps import Pass, Start
from distfft.runtime.backend import Backend

WORKSPACE_ALIGNMENT = 256


@dataclass(frozen=True)
class Links:
    """How data gets from one worker to another, in words that `explain` can use."""

    sharing: str = "shared memory"
    messages: str = "MPI"
    why_unshared: str = ""
    must_share: bool = False


class Choices(NamedTuple):
    """What tuning may change. None leaves it to the usual rule."""

    route: int = 0  # places behind the cheapest
    sharing: Literal["domain", "node", "none"] = "domain"
    chunks: int | None = None
    combined: bool | None = None


@dataclass(frozen=True, eq=False)
class PlanSpec:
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

    @cached_property
    def nodes(self) -> int:
        return len(np.unique(self.node_of))

    @cached_property
    def delivery(self) -> Delivery:
        if self.topology.groups == 1:
            return Delivery()
        moves = any(not stays(*legs) for route in self.legs for legs in itertools.pairwise(route))
        narrow = self.single_on_wire and moves and self.problem.spectrum_dtype.itemsize == 16
        if self.backend.dense:
            return Delivery(narrow=narrow)
        # Within a node the cores themselves move the messages, so there is nothing to overlap.
        usual = usual_delivery(self.legs, self.topology) if self.nodes > 1 else Delivery()
        combined = usual.combined if self.choices.combined is None else self.choices.combined
        chunks = self.choices.chunks or (usual.chunks if self.overlap_pays else 1)
        return Delivery(1 if combined else chunks, combined, narrow)

    @cached_property
    def legs(self) -> list[Route]:
        return [self.backend.legs(route) for route in self.routes]

    @cached_property
    def schedule(self) -> Schedule:
        return build_schedule(self.legs, self.topology, self.rank, dense=self.backend.dense, delivery=self.delivery)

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
        for step in self.schedule.forward:
            if isinstance(step, Start) and self.backend.dense:
                packed: Counter[int] = Counter()
                for message in step.sends + step.receives:
                    packed[message.arena.owner] += 0 if message.is_span else round_up(message.size)
                most |= packed
        return most

    @cached_property
    def workspace_bytes(self) -> int:
        scratch: Counter[int] = Counter()
        for step in self.schedule.forward + self.schedule.inverse:
            if isinstance(step, Pass):
                scratch |= Counter({step.worker: self.backend.scratch_bytes(step)})
        slack = WORKSPACE_ALIGNMENT * (len(self.schedule.arenas) + 2) * self.borrows
        return self.arena_bytes + scratch.total() + self.packing_bytes.total() + slack

    @property
    def gathers(self) -> bool:
        """Whether data that the caller has spread comes together on one worker."""
        return any(
            route[0].before.busy_ranks > 1 and leg.before.busy_ranks == 1
            for route in self.routes
            for leg in route[1:-1]
        )

    def unshared(self, why: str) -> "PlanSpec":
        """The same two sides, with all data moving by messages."""
        topology = Topology.unshared(self.topology.ranks, self.topology.further)
        # A route that only moves data, or takes a long line in halves, does not depend on who shares.
        routes = tuple(
            find_route(self.problem, route[0].before, route[-1].after, topology)
            if any(leg.operations for leg in route) and not any(leg.twiddled for leg in route)
            else route
            for route in self.routes
        )
        return replace(self, routes=routes, topology=topology, links=replace(self.links, why_unshared=why))
