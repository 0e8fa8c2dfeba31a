"""Turns the work at each visit into passes, and joins them with the steps of the groups of transforms.

Where the back end can, a brick's whole work at a visit is one pass: the last pass of the transforms that arrive, one
map, and the first pass of those that depart. It writes to plan memory where it read, as a filter's does. Otherwise each
value takes a pass of its own, which reads the others as tables.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from distfft.callbacks.expression import reach
from distfft.fusion.formulas import Formula, Root, Source, formula
from distfft.fusion.graph import Graph, Site
from distfft.fusion.groups import GroupSpec
from distfft.fusion.timeline import Placement, Timeline, Visit, Work, working_dtype
from distfft.geometry.box import Box
from distfft.geometry.dtypes import DType, part_of
from distfft.planner.steps import Allreduce, Barrier, Body, Map, Operand, Pass, Port, Reduction, Step

DOUBLE = np.dtype(np.float64)
# A brick's passes in a group, by the box of their chunk and then by their transform's place in the group.
Ends = dict[Box, list[Pass]]
# The arrays that a map loads or stores, each with the type of its port.
Arrays = Sequence[tuple[Operand, DType]]


class Total(NamedTuple):
    """One entry of the array that a map reduces into."""

    collective: int
    is_imaginary: bool


class Lowering:
    """One rank's steps for a graph, and the formula of each of their maps."""

    def __init__(self, graph: Graph, timeline: Timeline, placement: Placement, spec: GroupSpec) -> None:
        self._graph, self._nodes, self._placement, self._spec = graph, graph.expression.nodes, placement, spec
        self._precision = part_of(spec.problem.dtype)
        self._has_two_ends = not spec.four_step and min(map(len, spec.stages_for(timeline.merging))) > 1
        self.formulas: dict[Operand, Formula] = {}
        self.totals: dict[Operand, list[Total]] = {}  # by map
        self._landed: dict[int, Operand] = {}  # the arrivals that lie in memory at their own visit
        self._groups: dict[int, Sequence[Step]] = {}
        for time, members in timeline.groups.items():
            schedule = spec.groups[timeline.kind_at(time)]
            self._groups[time] = schedule.forward if graph.collectives[members[0]].side == "space" else schedule.inverse
        # What becomes of the groups' passes that touch a brick. None drops one.
        self._changed: dict[tuple[int, Pass], Pass | None] = {}
        own_passes = [self._visit(time) for time in range(placement.last + 1)]
        self.steps: list[Step] = []
        for time, passes in enumerate(own_passes):
            if time in self._groups and time - 1 not in self._groups and spec.shares and min(self._groups) < time:
                self.steps.append(Barrier(0))  # a neighbour may still be reading the last group's results
            self.steps += passes + [Allreduce(time)] * (time in timeline.pauses)
            group = (self._changed.get((time, step), step) for step in self._groups.get(time, ()))  # type: ignore[arg-type]
            self.steps += spec.fields_together(filter(None, group))
        self.steps = list(_numbered(self.steps))
        # The one pass of a transform whose result is unused goes, with the map of its input.
        named = {operand for step in self.steps if isinstance(step, Pass) for operand in step.operands}
        self.formulas = {operand: each for operand, each in self.formulas.items() if operand in named}

    def _visit(self, time: int) -> list[Pass]:
        """Returns the passes that stand between the two groups."""
        works = [(visit, work) for visit, work in self._placement.work.items() if visit[0] == time]
        passes: list[Pass] = []
        is_shared = any(node in self._placement.shared for _, work in works for node in work.arrivals)
        merged = {visit: None if is_shared else self._merged(visit, work) for visit, work in works}
        for visit, work in works:
            if merged[visit] is None:
                self._land(visit, work)
        for visit, work in works:
            own = merged[visit]
            passes += self._apart(visit, work) if own is None else own
        return passes

    def _ends(self, visit: Visit, *, arriving: bool) -> Ends:
        """Returns the passes of the group before a visit that end in a brick, or of the next that begin there."""
        (time, site), fields = visit, len(self._spec.routes)
        found: defaultdict[Box, dict[int, Pass]] = defaultdict(dict)
        for step in self._groups.get(time - arriving, ()):
            if isinstance(step, Pass):
                port = step.outputs[0] if arriving else step.inputs[0]
                if (
                    isinstance(brick := port.memory, Operand)
                    and replace(brick, field=brick.field % fields) == site.operand
                ):
                    found[port.box][brick.field] = step
        return {box: [passes[field] for field in sorted(passes)] for box, passes in found.items()}

    def _merged(self, visit: Visit, work: Work) -> list[Pass] | None:
        """Makes all of the work one pass for each chunk, or returns None if the back end cannot run that."""
        time, site = visit
        arriving = self._ends(visit, arriving=True) if work.arrivals else {}
        departing = self._ends(visit, arriving=False) if work.departures else {}
        widths = [part_of(self._port_dtype(operand)) for _, operand in work.stores]
        precision = np.result_type(self._precision, *widths)
        if (arriving or departing) and (precision != self._precision or not self._has_two_ends):
            return None
        if not work.roots:
            self._drop(time - 1, arriving)
            return []
        loads = self._loadable(visit, work.roots, np.promote_types(precision, np.complex64), work.arrivals)
        dtypes = {node: np.promote_types(self._nodes[node].dtype, precision) for node in loads}
        stored = [Root(node, np.promote_types(self._port_dtype(operand), precision)) for node, operand in work.stores]
        totals = [
            (Root(node, DOUBLE, part), number)
            for node, number in work.reductions
            for part in (("real", "imag") if self._nodes[node].dtype.kind == "c" else ("",))
        ]
        kinds: tuple[Reduction, ...] = tuple(self._graph.collectives[number].kind for _, number in totals)  # type: ignore[misc]
        step = Map(self._next_map(site), (), len(loads), len(stored), kinds)
        read = [(operand, dtypes[node]) for node, operand in loads.items()]
        written = [(operand, root.dtype) for root, (_, operand) in zip(stored, work.stores, strict=True)]
        passes = {
            box: _joined(site, box, arriving.get(box, []), step, departing.get(box, []), read, written)
            for box in arriving or departing or [site.box]
        }
        if not all(map(self._spec.backend.fuses, passes.values())):
            return None
        values = {node: self._nodes[node].dtype for node in work.arrivals} | dtypes
        departures = [Root(node, self._nodes[node].dtype) for node in work.departures]
        self._add_formula(visit, departures + stored + [root for root, _ in totals], values)
        if self._spec.backend.dense and (operations := next(iter(passes.values())).operations):
            # A block of threads takes only a few lines, which are then one span of each temporary.
            self._placement.lay_along(operations[0].axis, work)
        self.totals[step.operand] = [Total(number, root.part == "imag") for root, number in totals]
        self._drop(time - 1, arriving)
        self._drop(time, departing)
        # In the place of the arriving passes, it overlaps the messages of later chunks.
        self._changed |= {(time - 1, chunk[-1]): passes[box] for box, chunk in arriving.items()}
        return [] if arriving else list(passes.values())

    def _drop(self, time: int, ends: Ends) -> None:
        self._changed |= {(time, each): None for chunk in ends.values() for each in chunk}

    def _land(self, visit: Visit, work: Work) -> None:
        """Lets each arrival's last pass store it, or compute and store the one value that needs it."""
        (time, site), placement = visit, self._placement
        needed = [set(reach(self._nodes, [root], lambda node: self._source(visit, node))) for root in work.roots]
        stores, arrivals = dict(enumerate(work.stores, len(work.departures))), set(work.arrivals)
        ends = self._ends(visit, arriving=True)
        for place, node in enumerate(work.arrivals):
            users = [each for each, nodes in enumerate(needed) if node in nodes]
            dtype = self._nodes[node].dtype
            target, maps = None, list[Map]()
            if node in placement.kept:
                target = self._landed[node] = placement.kept[node][1]
                work.stores.remove((node, target))
            elif (
                len(users) == 1
                and users[0] in stores
                and needed[users[0]] & (arrivals | placement.shared) == {node} - placement.shared
                and self._port_dtype(stores[users[0]][1]) == dtype
            ):
                root, target = stores[users[0]]
                work.stores.remove((root, target))
                maps = [self._add_formula(visit, [Root(root, dtype)], {node: dtype})]
            elif users or node in placement.shared:
                target = self._landed[node] = placement.temporary(site, dtype)
            for chunk in ends.values():
                step = self._changed.get((time - 1, chunk[place]), chunk[place])
                assert step
                self._changed[time - 1, chunk[place]] = (
                    _redirected(step, target, maps, is_target=True) if target else None
                )

    def _apart(self, visit: Visit, work: Work) -> list[Pass]:
        """Returns the passes for the stores and reductions, and lets each departure compute its values as it loads."""
        (time, site), placement = visit, self._placement
        passes = self._merged(visit, Work(stores=work.stores, reductions=work.reductions))
        if passes is None:
            passes = []
            for node, operand in work.stores + [placement.to_reduce(*each, site) for each in work.reductions]:
                dtype = self._port_dtype(operand)
                source, maps = self._alone(visit, node, dtype)
                inputs, outputs = ((_port(site, site.box, dtype, each),) for each in (source, operand))
                passes.append(Pass(0, site.worker, inputs, tuple(maps), outputs))
        ends = self._ends(visit, arriving=False)
        for place, node in enumerate(work.departures):
            source, maps = self._alone(visit, node, self._nodes[node].dtype)
            for chunk in ends.values():
                self._changed[time, chunk[place]] = _redirected(chunk[place], source, maps, is_target=False)
        return passes

    def _alone(self, visit: Visit, node: int, dtype: DType) -> tuple[Operand, list[Map]]:
        """Returns the one array that a pass loads for this node, and the map that gives the node from that."""
        loads = self._loadable(visit, [node], dtype, ())
        if node in loads:
            return loads[node], []
        # Prefer the caller's array: a pass can overwrite the one that it loads, but a table would be copied first.
        main = min(loads, key=lambda each: loads[each].role != "value", default=None)
        source = self._placement.temporary(visit[1], dtype) if main is None else loads[main]
        return source, [self._add_formula(visit, [Root(node, dtype)], {} if main is None else {main: dtype})]

    def _loadable(self, visit: Visit, roots: list[int], widest: DType, given: Sequence[int]) -> dict[int, Operand]:
        """Returns the arrays under the roots that can be ports of a type up to `widest`."""
        needed = reach(self._nodes, roots, lambda node: self._source(visit, node))
        return {
            node: source.operand
            for node in needed
            if node not in given
            and (source := self._source(visit, node))
            and source.shape == visit[1].box.shape
            and (dtype := self._nodes[node].dtype).kind in "fc"
            and np.can_cast(dtype, widest)
        }

    def _source(self, visit: Visit, node: int) -> Source | None:
        """Returns the array that holds a node at this visit, if one does."""
        if self._nodes[node].op == "array":
            slot = self._nodes[node].slot
            return Source(Operand("value", visit[1].worker, 0, slot), self._graph.arrays[slot][0])
        time, operand = self._placement.kept.get(node, (visit[0], None))
        found = operand if time < visit[0] else self._landed.get(node)
        return Source(found, self._placement.arrays[found][0].box.shape) if found else None

    def _port_dtype(self, operand: Operand) -> DType:
        return working_dtype(self._placement.arrays[operand][1])

    def _next_map(self, site: Site) -> Operand:
        return Operand("map", site.worker, 0, len(self.formulas))

    def _add_formula(self, visit: Visit, roots: list[Root], values: dict[int, DType]) -> Map:
        operand = self._next_map(visit[1])
        self.formulas[operand] = formula(self._nodes, visit[1], roots, values, lambda node: self._source(visit, node))
        return Map(operand)


def _port(site: Site, box: Box, dtype: DType, operand: Operand) -> Port:
    return Port(box, dtype, operand, site.box.lower)


def _joined(
    site: Site, box: Box, last: list[Pass], step: Map, first: list[Pass], read: Arrays, written: Arrays
) -> Pass:
    """Returns one pass that does the `last` passes of some transforms, a map, and the `first` passes of others."""
    inputs = [each.inputs[0] for each in last] + [_port(site, box, dtype, array) for array, dtype in read]
    outputs = [each.outputs[0] for each in first] + [_port(site, box, dtype, array) for array, dtype in written]
    body: Body = (*(last[0].operations if last else ()), step, *(first[0].operations if first else ()))
    chunks = max((each.chunks for each in last + first), default=1)
    return Pass(0, site.worker, tuple(inputs), body, tuple(outputs), chunks)


def _redirected(step: Pass, array: Operand, maps: Sequence[Map], *, is_target: bool) -> Pass:
    """Returns the pass with that array and these maps in the place of a brick and its callback."""
    (port,) = step.outputs if is_target else step.inputs
    ports, folded = (
        (replace(port, memory=array),),
        [replace(each, folding=port.folding, shift=port.shift) for each in maps],
    )
    if is_target:
        return replace(step, body=(*step.body[:-1], *folded), outputs=ports)
    return replace(step, inputs=ports, body=(*folded, *step.body[1:]))


def _numbered(steps: Sequence[Step]) -> Iterator[Step]:
    """Numbers the stages anew: passes that follow each other with the same operations are one."""
    stage, previous = -1, None
    for step in steps:
        if isinstance(step, Pass):
            stage, previous = stage + (step.operations != previous), step.operations
            step = replace(step, stage=stage)
        yield step
