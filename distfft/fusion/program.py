"""A graph's steps as a task of the executor: finds the memory for its operands, and binds a call to them."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np

from distfft.array_libraries import in_device_memory
from distfft.callbacks.expression import Expression, Node
from distfft.errors import DistFFTError
from distfft.fusion.formulas import Formula
from distfft.fusion.graph import HALF, Graph, Result, Site
from distfft.fusion.passes import Lowering, Total
from distfft.fusion.timeline import Placement, Timeline
from distfft.geometry.dtypes import DType
from distfft.planner.steps import IDENTITIES, Allreduce, Operand, Pass
from distfft.runtime import aliasing
from distfft.runtime.aliasing import Hazard, Pairs, TableHazard
from distfft.runtime.backend import Call
from distfft.runtime.executor import Executor, Prepared, Task
from distfft.runtime.memory import address_of, laid_over, span_of

# Returns the plan's nth temporary of a site's shape and a type.
Pool = Callable[[Site, DType, int], Any]
Numbers = dict[Operand, int]


@dataclass(slots=True)
class _Totals:
    """The array that one map reduces into."""

    number: int  # of the map, among the operands
    entries: list[Total]
    identities: Any
    array: Any


@dataclass(slots=True)
class _OpenMap:
    """A map whose tables are found at each call."""

    number: int  # among the operands
    nodes: list[Node]
    constants: list[Any]
    tables: list[Any]  # None where it is missing
    missing: list[tuple[int, Operand]]  # with their places in `tables`


@dataclass(slots=True)
class _Number:
    """A call's number `values[slot]`, which goes to `constants[place]` of some map."""

    constants: list[Any]
    place: int
    slot: int
    convert: Callable[[Any], Any]


class _Uses:
    """The steps in which each array is read and written."""

    def __init__(self, lowering: Lowering, placement: Placement, timeline: Timeline) -> None:
        self.loads, self.lookups, self.writes = (defaultdict[Operand, list[int]](list) for _ in range(3))
        steps = lowering.steps
        for place, step in enumerate(steps):
            if isinstance(step, Pass):
                for uses, ports in (self.loads, step.inputs), (self.writes, step.outputs):
                    for port in ports:
                        if isinstance(port.memory, Operand):
                            uses[port.memory].append(place)
                for operand in step.operands:
                    for table in lowering.formulas[operand].tables if operand in lowering.formulas else ():
                        self.lookups[table].append(place)
        pauses = [(step.stage, place) for place, step in enumerate(steps) if isinstance(step, Allreduce)]
        for operand, (collective, _) in placement.reduced.items():
            later = (place for time, place in pauses if time >= timeline.times[collective])
            self.lookups[operand].append(next(later, len(steps)))

    def first(self, array: Operand) -> int:
        return min(self.writes[array] + self.loads[array])

    def is_late(self, reads: Iterable[int], target: Operand) -> bool:
        """Whether any of these steps would see what is written to the target."""
        return max(reads, default=-1) >= self.first(target)

    def is_in_place(self, source: Operand, target: Operand) -> bool:
        """Whether the only late loads of the source are in the passes that write the target."""
        return all(place < self.first(target) or place in self.writes[target] for place in self.loads[source])

    def hazards(self, inputs: Sequence[Operand], results: Sequence[Operand], numbers: Numbers) -> Iterator[Hazard]:
        for source in inputs:
            if late := [each for each in results if self.is_late(self.loads[source], each)]:
                own = [numbers[each] for each in late if self.is_in_place(source, each)]
                yield Hazard(numbers[source], [numbers[each] for each in late], own)

    def table_hazards(
        self, formulas: Sequence[tuple[int, Formula]], results: Sequence[Operand], numbers: Numbers
    ) -> Iterator[TableHazard]:
        for number, formula in formulas:
            for place, table in enumerate(formula.tables):
                late = [numbers[each] for each in results if self.is_late(self.lookups[table], each)]
                if late and table.role == "value":
                    yield TableHazard(number, place, late)


class Program(Task):
    """Runs any graph of one structure. Arrays come and go with each call, and temporaries are the plan's."""

    def __init__(
        self, executor: Executor, graph: Graph, timeline: Timeline, placement: Placement, lowering: Lowering, pool: Pool
    ) -> None:
        self.timeline = timeline
        self.steps = lowering.steps
        self.result_sites = placement.result_sites
        self.is_released, self.signature = False, executor.spec.backend.signature
        # Equal on ranks that make the same collectives in the same order.
        self.agreed = repr(
            ([each.name for each in graph.collectives], timeline.times, sorted(timeline.pauses), timeline.safe)
        )
        uses = _Uses(lowering, placement, timeline)
        ports = [each for each in dict.fromkeys([*uses.loads, *uses.writes]) if each not in executor.supplied]
        operands = [*ports, *lowering.formulas]
        super().__init__(executor, lowering.steps, operands, executor.supplied)
        numbers = self._numbers
        self.temporaries, self._reused = _allocate(uses, placement, pool, numbers)
        self.arrays = [self.temporaries.get(operand) for operand in operands]
        inputs, results = ([each for each in ports if each.role == role] for role in ("value", "result"))
        axes = len(executor.spec.problem.shape)
        # These lists begin each entry with the operand's number.
        self.inputs = [(numbers[each], each.number) for each in inputs]
        self.results = [
            (numbers[each], each.number, _picker(graph.results[each.number], each.field, axes)) for each in results
        ]
        self.formulas = [(numbers[operand], formula) for operand, formula in lowering.formulas.items()]
        self.totals = [(numbers[each], each.worker, entries) for each, entries in lowering.totals.items() if entries]
        # The arrays that passes leave for the host to reduce, each after its collective and its brick.
        self.reduced = [(*place, self.temporaries[operand]) for operand, place in placement.reduced.items()]
        self._devices = {site.worker: site.device for _, site in placement.work}
        self._hazards = list(uses.hazards(inputs, results, numbers))
        self._table_hazards = list(uses.table_hazards(self.formulas, results, numbers))

    @property
    def temporary_bytes(self) -> int:
        return sum({id(array): array.nbytes for array in self.temporaries.values()}.values())

    def placed(self, table: Any, worker: int) -> Any:
        """Returns a host table where a worker computes, or a GPU would upload it at each call."""
        backend = self._resources.spec.backend
        if backend.device_count() is None:
            return table
        copy = backend.empty(table.shape, table.dtype, tuple(range(table.ndim)), self._devices[worker])
        copy[...] = table
        return copy

    def release(self) -> None:
        """Lets go of the plan's memory."""
        self.is_released, self.temporaries, self.arrays, self.reduced = True, {}, [], []
        self._programs.clear()

    def _protect(self, call: Call) -> Pairs:
        if self._table_hazards:
            aliasing.protect_listed_tables(call, self._table_hazards)
        return aliasing.protect_inputs(call, self._hazards) + self._reused

    def _structure(self, call: Call) -> Hashable:
        return tuple([table.strides for each in call.expressions if each for table in each.tables])

    def _build(self, call: Call, in_place: Pairs) -> Any:
        for operand, array in zip(self._operands, call.arrays, strict=True):
            if operand and in_device_memory(array) and array.device != (device := self._devices[operand.worker]):
                raise DistFFTError(f"an array is on device {array.device}, but its brick is on device {device}")
        return super()._build(call, in_place)


class Binding:
    """A program with the constants of one trace."""

    def __init__(self, program: Program, graph: Graph) -> None:
        self.program = program
        self._expressions: list[Expression | None] = [None] * len(program.arrays)  # those that all calls share
        self._open_maps: list[_OpenMap] = []
        self._numbers: defaultdict[int, list[_Number]] = defaultdict(list)  # by the collectives that they wait for
        self._with_numbers = [
            number for number, formula in program.formulas if any(each.op == "number" for each in formula.constants)
        ]
        fixed: dict[Operand, Any] = {}  # the tables that never change
        for number, formula in program.formulas:
            constants = self._constants(graph, formula.constants)
            for table in formula.tables:
                if table.role == "value" and table.number in graph.immutable and table not in fixed:
                    fixed[table] = program.placed(graph.values[table.number], table.worker)
            tables = [fixed.get(table) for table in formula.tables]
            if missing := [(place, table) for place, table in enumerate(formula.tables) if table not in fixed]:
                self._open_maps.append(_OpenMap(number, formula.nodes, constants, tables, missing))
            else:
                self._expressions[number] = Expression(formula.nodes, constants, tables)
        self._totals: list[_Totals] = []
        for number, worker, entries in program.totals:
            identities = np.array([IDENTITIES[graph.collectives[each.collective].kind] for each in entries])
            self._totals.append(_Totals(number, entries, identities, program.placed(identities.copy(), worker)))

    def _constants(self, graph: Graph, sources: Sequence[Node]) -> list[Any]:
        """Returns a map's constants, and notes the places that take a call's numbers."""
        constants = [_constant(graph, source) for source in sources]
        for place, source in enumerate(sources):
            if source.op == "number":
                number = _Number(constants, place, source.slot, source.dtype.type)
                self._numbers[graph.needs.get(source.slot, 0)].append(number)
        return constants

    def prepare(self, values: Sequence[Any], results: Sequence[Any], pause: Callable[[int], object]) -> Prepared:
        """Does all that can fail, and changes none of the caller's data. `pause` is called at each `Allreduce`."""
        program = self.program
        arrays, signatures = program.arrays.copy(), []
        signature = program.signature
        for number, slot in program.inputs:
            arrays[number] = array = values[slot]
            signatures.append(signature(array))
        for number, result, pick in program.results:
            arrays[number] = array = pick(results[result]) if pick else results[result]
            signatures.append(signature(array))
        for totals in self._totals:
            arrays[totals.number] = totals.array
        self.reset()
        expressions = self._expressions.copy()
        for each in self._open_maps:
            tables = each.tables.copy()
            for place, operand in each.missing:
                tables[place] = values[operand.number] if operand.role == "value" else program.temporaries[operand]
            expressions[each.number] = Expression(each.nodes, each.constants, tables)
        self.assign(values)
        return program.prepare(arrays, tuple(signatures), expressions, pause)

    def reset(self) -> None:
        """Begins the reductions anew."""
        for totals in self._totals:
            totals.array[:] = totals.identities

    def update(self, values: Sequence[Any], known: int) -> None:
        """Gives the later passes the numbers that have become known. `known` has a bit for each collective."""
        for needs, numbers in self._numbers.items():
            if needs and needs & known == needs:
                for each in numbers:
                    each.constants[each.place] = each.convert(values[each.slot])

    def totals(self, collective: int) -> list[Any]:
        """Returns this rank's partial results of a reduction, as far as passes have computed them."""
        return [
            complex(0, total) if entry.is_imaginary else total
            for totals in self._totals
            if any(entry.collective == collective for entry in totals.entries)
            for entry, total in zip(totals.entries, np.asarray(totals.array).tolist(), strict=True)
            if entry.collective == collective
        ]

    def unreduced(self, collective: int) -> list[tuple[int, Any]]:
        """Returns the arrays that passes have left for a reduction, each with the number of its brick."""
        return [(brick, array) for number, brick, array in self.program.reduced if number == collective]

    def assign(self, values: Sequence[Any]) -> list[int]:
        """Gives the passes the numbers that wait for no collective. Returns the operands that have any."""
        for each in self._numbers[0]:
            each.constants[each.place] = each.convert(values[each.slot])
        return self._with_numbers


def _allocate(uses: _Uses, placement: Placement, pool: Pool, numbers: Numbers) -> tuple[dict[Operand, Any], Pairs]:
    """Gives a temporary the memory of one that is dead, or that dies in the pass which writes it.

    Returns the arrays, and the pairs of the second kind.
    """
    arrays: dict[Operand, Any] = {}
    in_place: Pairs = ()
    occupants: defaultdict[Hashable, list[Operand]] = defaultdict(list)
    for new in sorted((each for each in numbers if each.role == "temporary"), key=uses.first):
        site, dtype = placement.arrays[new]
        earlier = occupants[site.box.shape, site.order, site.device, dtype]
        free = (
            place
            for place, old in enumerate(earlier)
            if not uses.is_late(uses.lookups[old] + uses.writes[old], new) and uses.is_in_place(old, new)
        )
        place = next(free, len(earlier))
        if place < len(earlier) and uses.is_late(uses.loads[earlier[place]], new):
            in_place += ((numbers[earlier[place]], numbers[new]),)
        earlier[place : place + 1] = [new]
        arrays[new] = pool(site, dtype, place)
    return arrays, in_place


def _picker(result: Result, place: int, axes: int) -> Callable[[Any], Any] | None:
    """Returns what views the part of a result that one node fills, with all of the grid's axes; None for the whole."""
    field, half = divmod(place, 1 + result.in_halves)
    index = next(itertools.islice(np.ndindex(result.leading), field, None)) + (None,) * (axes - len(result.grid))

    def half_of(whole: Any) -> Any:
        array = whole[index]
        span = span_of(array)
        offset = address_of(array) - address_of(span) + HALF.itemsize * half
        return laid_over(span, array.shape, HALF, array.strides, offset)

    return half_of if result.in_halves else itemgetter(index) if index else None


def _constant(graph: Graph, source: Node) -> Any:
    """A call's number is zero until it is assigned."""
    if source.op == "constant":
        return graph.expression.constants[source.slot]
    return source.dtype.type(source.slot if source.op == "literal" else 0)
