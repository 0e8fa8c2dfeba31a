"""Decides when and where each part of a graph is computed.

A function visits the two sides in turn. Between two visits, a group of transforms travels together. At a visit each
brick does its `Work`: it takes the transforms that arrive, computes, and starts those that depart.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import or_
from typing import NamedTuple

import numpy as np

from distfft.errors import CallbackError, DistFFTError
from distfft.fusion.graph import HALF, SHELL_SUM, TRANSFORM, Graph, Result, Site
from distfft.fusion.groups import GroupKind
from distfft.geometry.box import Box, Shape
from distfft.geometry.dtypes import DType, computed_as
from distfft.planner.steps import SIDES, Operand, SideName

Sides = Mapping[SideName, Sequence[Site]]
Visit = tuple[int, Site]  # its time, and one site


class Outline(NamedTuple):
    """What ranks must agree on. Their elementwise work may differ."""

    calls: tuple[str, ...]
    sides: tuple[SideName, ...]
    needs: tuple[int, ...]  # for each collective, a bit for each earlier one whose result it reads
    results_need: int  # the same for all the results
    risky: int  # as the graph's

    @classmethod
    def of(cls, graph: Graph) -> "Outline":
        by_node = _needs(graph)

        def needs(nodes: Iterable[int]) -> int:
            return _union(by_node[node] for node in nodes)

        return cls(
            calls=tuple(each.name for each in graph.collectives),
            sides=tuple(each.side for each in graph.collectives),
            needs=tuple(needs(node for _, node in each.inputs) for each in graph.collectives),
            results_need=needs(node for result in graph.results for node in result.nodes),
            risky=graph.risky,
        )

    @classmethod
    def common(cls, by_rank: Sequence["Outline"]) -> "Outline":
        """Returns one that suits every rank."""
        first = by_rank[0]
        for rank, other in enumerate(by_rank):
            if other.calls != first.calls:
                raise DistFFTError(
                    "ranks disagree on a fused function's transforms and reductions: "
                    f"rank 0 has {list(first.calls)}, but rank {rank} has {list(other.calls)}"
                )
        return first._replace(
            needs=tuple(map(_union, zip(*(each.needs for each in by_rank), strict=True))),
            results_need=_union(each.results_need for each in by_rank),
            risky=_union(each.risky for each in by_rank),
        )


class Timeline(NamedTuple):
    """The visit at which each collective reads its side. Its result is there at the next."""

    times: tuple[int, ...]
    groups: dict[int, list[int]]  # the transforms that depart from each visit
    pauses: frozenset[int]  # the visits whose reductions a later pass needs
    safe: int  # the first visit that may write results, since nothing can fail after it
    merging: frozenset[SideName]  # where transforms turn round, are several, or stand beside a reduction

    @classmethod
    def of(cls, outline: Outline, graph: Graph) -> "Timeline":
        """Everything happens as early as it can. It begins on the side that makes for the fewest groups."""
        transforms = [number for number, each in enumerate(graph.collectives) if each.kind == TRANSFORM]

        def beginning_on(first: int) -> list[int]:
            times: list[int] = []
            for side, needs in zip(outline.sides, outline.needs, strict=True):
                time = _ready(needs, times)
                times.append(time + (time + first + SIDES.index(side)) % 2)
            return times

        def cost(times: list[int]) -> tuple[int, int]:
            return len({times[each] for each in transforms}), sum(times)

        times = min(beginning_on(0), beginning_on(1), key=cost)
        groups: dict[int, list[int]] = {}
        for number in transforms:
            groups.setdefault(times[number], []).append(number)
        needed = _union([*outline.needs, outline.results_need, outline.risky])
        pauses = frozenset(times[number] for number in _bits(needed) if number not in transforms)
        merging = {side for number, side in enumerate(outline.sides) if number not in transforms}
        for time, members in groups.items():
            merging.update(SIDES if len(members) > 1 else [outline.sides[members[0]]] if time - 1 in groups else [])
        return cls(tuple(times), groups, pauses, _ready(outline.risky, times), frozenset(merging))

    def kind_at(self, time: int) -> GroupKind:
        return GroupKind(len(self.groups[time]), self.merging)


@dataclass
class Work:
    """One brick's work at one visit. Transforms are listed by their place in the group."""

    arrivals: list[int] = field(default_factory=list)
    departures: list[int] = field(default_factory=list)
    stores: list[tuple[int, Operand]] = field(default_factory=list)
    reductions: list[tuple[int, int]] = field(default_factory=list)  # a node, and the collective that it goes into

    @property
    def roots(self) -> list[int]:
        return self.departures + [node for node, _ in self.stores + self.reductions]


class Placement:
    """This rank's work at each visit, and the values that it keeps in temporaries from one to a later one."""

    def __init__(self, graph: Graph, timeline: Timeline, sides: Sides, anywhere: Site, precision: DType) -> None:
        """`anywhere` is the model for the site of a result that has no brick's shape."""
        self._graph, self._nodes, self._sides, self._precision = graph, graph.expression.nodes, sides, precision
        self.work: defaultdict[Visit, Work] = defaultdict(Work)
        self.arrays: dict[Operand, tuple[Site, DType]] = {}  # that passes write
        self.kept: dict[int, tuple[int, Operand]] = {}  # by node: the visit that stores it, and where
        self.reduced: dict[Operand, tuple[int, int]] = {}  # the temporaries that the host reduces: collective and brick
        self.shared: set[int] = set()  # the arrivals that another brick needs at the same visit
        self._homes: dict[int, Visit] = {}  # by node: the visit of the last arrival that it needs
        self._add_collectives(timeline)
        self._ready = [_ready(needs, timeline.times) for needs in _needs(graph)]
        self._follow_nodes()
        self.result_sites = [self._site_for(result, anywhere) for result in graph.results]
        self._add_results(timeline.safe)
        self.last = max([time for time, _ in self.work] + [time + 1 for time in timeline.times], default=0)
        self._add_temporaries()

    def temporary(self, site: Site, dtype: DType) -> Operand:
        operand = Operand("temporary", site.worker, 0, len(self.arrays))
        self.arrays[operand] = site, working_dtype(dtype)
        return operand

    def to_reduce(self, node: int, collective: int, site: Site) -> tuple[int, Operand]:
        """Returns the store of values that the host will reduce."""
        operand = self.temporary(site, self._nodes[node].dtype)
        self.reduced[operand] = collective, self._sides[self._graph.collectives[collective].side].index(site)
        return node, operand

    def lay_along(self, axis: int, work: Work) -> None:
        """Makes that the fastest axis of the temporaries that the work stores."""
        for _, operand in work.stores:
            site, dtype = self.arrays[operand]
            if operand.role == "temporary" and operand not in self.reduced:
                order = *(each for each in site.order if each != axis), axis
                self.arrays[operand] = site._replace(order=order), dtype

    def _add_collectives(self, timeline: Timeline) -> None:
        for number, (each, time) in enumerate(zip(self._graph.collectives, timeline.times, strict=True)):
            for brick, node in each.inputs:
                if not (site := self._sides[each.side][brick]).operand:
                    continue
                work = self.work[time, site]
                if each.kind == TRANSFORM:
                    work.departures.append(node)
                elif each.kind == SHELL_SUM:
                    work.stores.append(self.to_reduce(node, number, site))
                else:
                    work.reductions.append((node, number))
            for node, site in zip(each.arrivals, self._sides[SIDES[each.side == "space"]], strict=False):
                self._homes[node] = time + 1, site
                if site.operand:
                    self.work[time + 1, site].arrivals.append(node)

    def _add_results(self, safe: int) -> None:
        for number, (result, site) in enumerate(zip(self._graph.results, self.result_sites, strict=True)):
            for place, node in enumerate(result.nodes if site.box.volume else ()):
                operand = Operand("result", site.worker, place, number)
                self.arrays[operand] = site, HALF if result.in_halves else result.dtype
                self.work[max(self._ready[node], safe), site].stores.append((node, operand))

    def _follow_nodes(self) -> None:
        """Finds each node's home, its shape, and the device of its arrays."""
        self._shapes: list[Shape] = []
        self._devices: list[int | None] = []
        for number, node in enumerate(self._nodes):
            shape, device = self._graph.arrays[node.slot] if node.op == "array" else ((), None)
            if node.op == "arrival":
                shape = self._homes[number][1].box.shape
            elif homes := [self._homes[arg] for arg in node.args if arg in self._homes]:
                self._homes[number] = max(homes, key=lambda home: home[0])
            shapes = {shape, *(self._shapes[arg] for arg in node.args)} - {()}
            self._shapes.append(shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes))
            self._devices.append(next((self._devices[a] for a in node.args if self._devices[a] is not None), device))

    def _site_for(self, result: Result, anywhere: Site) -> Site:
        """Returns a brick of the result's shape, preferring those that its values arrive in, or else a new site."""
        shape = (1,) * (len(anywhere.box.shape) - len(result.grid)) + result.grid
        homes = [self._homes[node][1] for node in result.nodes if node in self._homes]
        device = self._devices[result.nodes[0]]
        bricks = sorted(
            (site for side in self._sides.values() for site in side), key=lambda site: site.device != device
        )
        other = (homes[0] if homes else anywhere)._replace(box=Box.whole(shape), order=anywhere.order, operand=None)
        return next((site for site in homes + bricks if site.box.shape == shape), other)

    def _add_temporaries(self) -> None:
        """Keeps the values that later visits need. It takes the last visit first, so that those needs are known."""
        wanted: defaultdict[Visit, set[int]] = defaultdict(set)
        for now in range(self.last, -1, -1):
            for (time, site), work in list(self.work.items()):
                if time != now:
                    continue
                for node in self._fewest(wanted[time, site], (time, site)):
                    self.kept[node] = time, self.temporary(site, self._nodes[node].dtype)
                    work.stores.append((node, self.kept[node][1]))
                for node in self._frontier(work.roots, time):
                    home = self._homes[node]
                    if home[1].worker != site.worker:
                        raise CallbackError("it combines the bricks of two devices; compute with each brick's own")
                    if home[0] < time:
                        wanted[home].add(node)
                    elif home[1] != site:
                        self.shared.add(node)

    def _frontier(self, roots: Iterable[int], time: int) -> Iterator[int]:
        """Yields the arrivals of this visit that the roots need, and the latest values that an earlier one can store.

        What needs no transform is never stored, but computed again from the arguments.
        """
        seen, pending = set(), list(roots)
        while pending:
            if (node := pending.pop()) in seen or node not in self._homes:
                continue
            seen.add(node)
            if self._nodes[node].op == "arrival" or (self._homes[node][0] < time and self._can_be_kept(node)):
                yield node
            else:
                pending += self._nodes[node].args

    def _can_be_kept(self, node: int) -> bool:
        (time, site), dtype = self._homes[node], self._nodes[node].dtype
        is_float = dtype.kind in "fc" and np.finfo(dtype).dtype == self._precision
        return is_float and self._ready[node] == time and self._shapes[node] == site.box.shape

    def _fewest(self, wanted: set[int], visit: Visit) -> list[int]:
        """Returns the nodes to keep: the wanted ones, or the arrivals that they follow from if those are smaller."""
        sources = {node: set(self._frontier([node], visit[0])) for node in wanted}
        own = {node for node in wanted if all(self._homes[each] == visit for each in sources[node])}
        arrivals = set().union(*(sources[node] for node in own))

        def size(nodes: set[int]) -> int:
            return sum(self._nodes[node].dtype.itemsize for node in nodes)

        return sorted(wanted - own | arrivals if size(arrivals) < size(own) else wanted)


def working_dtype(dtype: DType) -> DType:
    """Returns the narrowest type that a pass computes with and that holds this one."""
    return np.promote_types(computed_as(dtype), np.float32)


def _needs(graph: Graph) -> list[int]:
    """Returns for each node a bit for each collective whose result it reads."""
    needs: list[int] = []
    for op, _, args, slot, _ in graph.expression.nodes:
        own = 1 << slot if op == "arrival" else graph.needs.get(slot, 0) if op == "number" else 0
        needs.append(reduce(or_, map(needs.__getitem__, args), own))
    return needs


def _union(needs: Iterable[int]) -> int:
    return reduce(or_, needs, 0)


def _bits(needs: int) -> Iterator[int]:
    while needs:
        yield (bit := needs.bit_length() - 1)
        needs ^= 1 << bit


def _ready(needs: int, times: Sequence[int]) -> int:
    """Returns the first visit that has the results of these collectives."""
    return max((times[bit] + 1 for bit in _bits(needs)), default=0)
