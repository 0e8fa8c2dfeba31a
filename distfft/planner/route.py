"""The route: the layouts that the data visits and the axes transformed in each.

It is the cheapest path over (layout, operations left), so slabs, pencils, batch splits and the caller's own bricks
all come from one rule. The inverse transform walks the same route backwards.
"""

import heapq
import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property

from distfft.geometry.box import Box, Shape, with_length
from distfft.geometry.dtypes import DType
from distfft.geometry.partition import Partition
from distfft.planner import costs, layouts
from distfft.planner.problem import Operation, Problem
from distfft.planner.topology import Topology

Operations = tuple[Operation, ...]


@dataclass(frozen=True, eq=False)
class Stage:
    """One pass of all ranks over their boxes, none of them empty. With no operations it only copies."""

    before: Partition
    dtype_in: DType
    operations: Operations
    chunks: int = 1  # consecutive boxes that make up one brick
    map_role: str | None = None  # of a four-step transform's own map, which follows its operation

    @cached_property
    def after(self) -> Partition:
        shape = self.before.shape
        for operation in self.operations:
            shape = with_length(shape, operation.axis, operation.length_out)
        return self.before.resized(shape)

    @property
    def dtype_out(self) -> DType:
        return self.operations[-1].dtype_out if self.operations else self.dtype_in

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(operation.axis for operation in self.operations)

    @property
    def reshapes(self) -> bool:
        return any(operation.reshapes for operation in self.operations)

    @property
    def real(self) -> Operation | None:
        return next((operation for operation in self.operations if operation.is_real), None)

    def split(self, count: int) -> tuple["Stage", "Stage"]:
        """A stage with that many of its operations, and one in the same boxes with the others."""
        head = replace(self, operations=self.operations[:count])
        return head, Stage(head.after, head.dtype_out, self.operations[count:])

    def room(self, box: Box) -> Shape:
        """The elements of the output's type that a box needs at any time during the pass."""
        return tuple(map(self._full_lengths.get, itertools.count(), box.shape))

    @cached_property
    def _full_lengths(self) -> dict[int, int]:
        return {operation.axis: operation.untruncated.length_out for operation in self.operations}


Route = tuple[Stage, ...]


def moving_route(source: Partition, target: Partition, dtype: DType) -> Route:
    stops = [source] if source.ownership == target.ownership else [source, target]
    return tuple(Stage(stop.occupied, dtype, ()) for stop in stops)


def find_route(
    problem: Problem, space: Partition | None, spectrum: Partition | None, topology: Topology, place: int = 0
) -> Route:
    """The cheapest, or that many places behind it. A side given as None gets at most one box per rank."""
    return list(itertools.islice(_cheapest_first(problem, space, spectrum, topology), place + 1))[-1]


def with_free_end(problem: Problem, route: Route, topology: Topology) -> Route:
    """The cheapest route from the same start that ends where its last transform does, as a filter's may."""
    found = find_route(problem, route[0].before, None, topology)
    return found if found[-1].operations or len(found) == 1 else found[:-1]


def _cheapest_first(
    problem: Problem, space: Partition | None, spectrum: Partition | None, topology: Topology
) -> Iterator[Route]:
    ties = itertools.count()  # equal costs go to the route that was proposed first
    frontier: list[tuple[int, int, Route, Operations]] = []

    def propose(cost: int, route: Route, partition: Partition, operations: Operations, left: Operations) -> None:
        stage = Stage(partition.occupied, route[-1].dtype_out if route else problem.dtype, operations)
        weight = costs.weight_of(problem, stage.dtype_in)
        # An early copy counts as an axis, since it leaves later passes the axes that suit them less.
        cost += costs.pass_cost(partition, weight, len(operations) or bool(left), topology)
        if route:
            cost += costs.reshape_cost(route[-1].after, partition, weight, topology)
        left = tuple(operation for operation in left if operation not in operations)
        cost += len(left)  # among equals, work early: a copy is better last, where it can take over an axis
        heapq.heappush(frontier, (cost, next(ties), (*route, stage), left))

    @cache
    def balanced(shape: Shape, whole_axis: int) -> list[Partition]:
        return list(layouts.balanced_with_whole(shape, whole_axis, topology))

    def onward(partition: Partition, left: Operations) -> Iterator[Partition]:
        yield goal.resized(partition.shape)
        for operation in _may_come_next(left):
            yield from balanced(partition.shape, operation.axis)
            yield from layouts.recut_with_whole(partition, operation.axis)
        yield partition

    goal = spectrum or layouts.default_partition(problem, problem.spectrum_shape, topology.ranks)
    starts = [space or layouts.default_partition(problem, problem.shape, topology.ranks)]
    if space is None:
        others = onward(starts[0], problem.operations)
        starts += [start for start in others if _fit_for_caller(problem, start, topology)]
    for start in starts:
        propose(0, (), start, _possible(start, problem.operations), problem.operations)
        propose(0, (), start, (), problem.operations)

    visited: set[tuple[bytes, Operations]] = set()
    found: set[Hashable] = set()
    while frontier:
        cost, _, route, left = heapq.heappop(frontier)
        here = route[-1].after
        arrived = here.ownership == goal.ownership or (spectrum is None and _fit_for_caller(problem, here, topology))
        if arrived and not left:
            if (stops := tuple((stage.before.ownership, stage.operations) for stage in route)) not in found:
                found.add(stops)
                yield route
        elif (here.ownership, left) not in visited:
            visited.add((here.ownership, left))
            for partition in onward(here, left) if left else [goal]:
                operations = _possible(partition, left)
                if operations or not left:
                    propose(cost, route, partition, operations, left)


def _may_come_next(left: Operations) -> Operations:
    """The real axis goes first: it halves the data, and the others need complex input."""
    return left[:1] if left and left[0].is_real else left


def _possible(partition: Partition, left: Operations) -> Operations:
    whole = tuple(operation for operation in left if operation.axis not in partition.cut_axes)
    return whole if set(whole) & set(_may_come_next(left)) else ()


def _fit_for_caller(problem: Problem, partition: Partition, topology: Topology) -> bool:
    """Whether "any" may mean this: a box per rank, vectors kept together, and not all on one rank."""
    cuttable = layouts.cuttable_axes(problem, partition.shape, topology.ranks)
    return (
        len(partition.occupied.owner) == partition.busy_ranks
        and partition.occupied.owner[-1] < topology.ranks
        and set(partition.cut_axes) <= set(cuttable)
        and (partition.busy_ranks > 1 or topology.ranks == 1)
    )
