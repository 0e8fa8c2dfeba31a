"""The programs and the memory that a plan's fused functions share."""

import weakref
from collections.abc import Hashable
from dataclasses import fields
from functools import partial
from typing import TYPE_CHECKING, Any

from distfft.api.bricks import Context, LocalSide
from distfft.errors import DistFFTError
from distfft.fusion.graph import Graph, Site
from distfft.fusion.groups import GroupKind, GroupSpec
from distfft.fusion.passes import Lowering
from distfft.fusion.program import Program
from distfft.fusion.timeline import Outline, Placement, Timeline
from distfft.geometry.box import Box
from distfft.geometry.dtypes import DType, part_of
from distfft.recent import recalled
from distfft.runtime.executor import Executor

if TYPE_CHECKING:
    from distfft.api.fused_repeats import Repeats

# Programs for each plan, and traces for each static function. The least recently used goes first.
KEPT = 32


class Fusion:
    """What a plan's fused functions share: one executor, the temporaries, and a program for each structure."""

    def __init__(self, context: Context, space: LocalSide, spectrum: LocalSide) -> None:
        self._context, self.sides = context, {"space": space, "spectrum": spectrum}
        self._sites = {side.name: _sites(side) for side in (space, spectrum)}
        self.executor: Executor | None = None
        self._kinds = frozenset[GroupKind]()  # of the groups of transforms that the executor can run
        self._programs: dict[Hashable, Program] = {}
        self._in_use: weakref.WeakSet[Program] = weakref.WeakSet()  # also those that only a trace still keeps
        self.repeats: weakref.WeakSet[Repeats] = weakref.WeakSet()
        self._temporaries: dict[Hashable, Any] = {}

    def agreed_program(self, graph: Graph, call: str, edges: int) -> Program:
        """Agrees with the other ranks on the order of the graph's collectives, and lowers it. Collective."""
        context, structure = self._context, graph.structure()
        with context.check_collectively(call):
            own = Outline.of(graph)
        outlines, all_edges = zip(*context.communicator.comm.allgather((own, edges)), strict=True)
        with context.check_collectively(call):
            timeline = Timeline.of(Outline.common(outlines), graph)
            if len(set(all_edges)) > 1:
                raise DistFFTError("ranks disagree on the edges of a shell sum")
        executor = self._executor_for(frozenset(map(timeline.kind_at, timeline.groups)))
        with context.check_collectively(call):
            if structure in self._programs and self._programs[structure].timeline != timeline:
                del self._programs[structure]
            return recalled(self._programs, structure, partial(self._lowered, executor, graph, timeline), KEPT)

    def program_for(self, graph: Graph) -> Program | None:
        """Returns the program of an earlier graph with this structure, which is then the most recently used. Local."""
        if program := self._programs.pop(structure := graph.structure(), None):
            self._programs[structure] = program
        return program

    def release(self) -> None:
        if self.executor:
            self.executor.release()
        for program in self._in_use:
            program.release()
        for repeats in self.repeats:
            repeats.clear()
        self.executor, self._kinds, self._programs, self._temporaries = None, frozenset(), {}, {}

    def _executor_for(self, kinds: frozenset[GroupKind]) -> Executor:
        """A group of a new kind needs new messages and perhaps more memory, so the executor is replaced."""
        if not self.executor or not kinds <= self._kinds:
            spec, kinds = self._context.spec, kinds | self._kinds
            self.release()
            same = {each.name: getattr(spec, each.name) for each in fields(spec)}
            executor = self._context.executor(GroupSpec(**same, kinds=kinds))
            executor.make_ready("forward")
            self.executor, self._kinds = executor, kinds
        return self.executor

    def _lowered(self, executor: Executor, graph: Graph, timeline: Timeline) -> Program:
        spec, order = executor.spec, tuple(range(len(self.sides["space"].shape)))
        assert isinstance(spec, GroupSpec)
        anywhere = Site(None, Box.whole(spec.problem.shape), spec.rank, self._context.capabilities.devices[0], order)
        placement = Placement(graph, timeline, self._sites, anywhere, part_of(spec.problem.dtype))
        lowering = Lowering(graph, timeline, placement, spec)
        self._in_use.add(program := Program(executor, graph, timeline, placement, lowering, self._temporary))
        return program

    def _temporary(self, site: Site, dtype: DType, number: int) -> Any:
        key = site.box.shape, dtype, site.order, site.device
        if (key, number) not in self._temporaries:
            self._temporaries[key, number] = self._context.spec.backend.empty(*key)
        return self._temporaries[key, number]


def _sites(side: LocalSide) -> list[Site]:
    workers = [worker for layout in side.layouts for worker in layout.workers]
    return [
        Site(side.name, brick.box, worker, brick.device, brick.order, brick.operand)
        for brick, worker in zip(side.bricks, workers, strict=True)
    ]
