"""One rank's schedule with all that led to it. It holds no memory, so it also serves to explain a plan offline."""

from dataclasses import dataclass
from functools import cached_property

from distfft.backends import Backend
from distfft.planning.blocking import fit_to_cache
from distfft.planning.problem import Problem, Topology
from distfft.planning.route import Route, find_route
from distfft.planning.schedule import Schedule, build_schedule
from distfft.planning.steps import Pass


@dataclass(frozen=True, eq=False)
class Blueprint:
    problem: Problem
    route: Route
    topology: Topology
    rank: int
    backend: Backend
    why_unshared: str = ""

    @cached_property
    def legs(self) -> Route:
        return fit_to_cache(self.route, self.backend.cache_bytes)

    @cached_property
    def schedule(self) -> Schedule:
        return build_schedule([self.legs], self.topology, self.rank)

    @property
    def arena_bytes(self) -> int:
        return sum(self.schedule.arenas.values())

    @property
    def workspace_bytes(self) -> int:
        passes = [step for step in self.schedule.forward + self.schedule.inverse if isinstance(step, Pass)]
        return self.arena_bytes + max(map(self.backend.scratch_bytes, passes), default=0)

    def unshared(self, why: str) -> "Blueprint":
        """The same two sides, with all data moving by messages."""
        topology = Topology.unshared(self.topology.ranks)
        route = find_route(self.problem, self.route[0].before, self.route[-1].after, topology)
        return Blueprint(self.problem, route, topology, self.rank, self.backend, why)
