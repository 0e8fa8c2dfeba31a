"""One call of a fused function: its results and their checks, its reductions, and the arithmetic on those."""

import zlib
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np

from distfft.api.arrays import as_output, check_device, check_disjoint, check_output
from distfft.api.bricks import Context
from distfft.api.fused_programs import KEPT, Fusion
from distfft.api.reductions import brick_result, checked_bounds, over_ranks, shell_sum
from distfft.api.tracer import Trace, adopted
from distfft.callbacks.tables import is_array
from distfft.errors import DistFFTError
from distfft.frameworks import framework_of
from distfft.frameworks.results import allocator_like, like, without_gradient
from distfft.fusion.graph import SHELL_SUM, TRANSFORM, Site
from distfft.fusion.program import Binding
from distfft.fusion.trees import flatten_like, unflatten
from distfft.runtime.executor import Prepared
from distfft.runtime.memory import layout_of


class BoundTrace:
    """A trace, with its program once that is known. `key` finds it again if the function is static."""

    __slots__ = ("binding", "checked", "is_new", "key", "reductions", "trace")

    def __init__(self, trace: Trace, key: Hashable) -> None:
        self.trace, self.key, self.is_new = trace, key, True
        self.checked: set[Hashable] = set()  # the signatures of outputs
        self.binding: Binding | None = None
        self.reductions = [number for number, each in enumerate(trace.graph.collectives) if each.kind != TRANSFORM]


class FusedCall:
    """One call's values and arrays.

    Attributes:
        outs: What takes each leaf of the results, or None for a number.
        new: The places in `outs` of the arrays that the call has allocated.
        pending: The reductions that are not complete, by their places among the graph's collectives.
        edges: A checksum of its shell sums' edges, which all ranks must share.
        offer: Makes a shortcut for a call that could have one, given its arguments, `out` and results.
    """

    def __init__(self, fusion: Fusion, context: Context, traced: BoundTrace, values: list[Any], model: Any) -> None:
        """`model` is an argument in whose framework the results are wanted, or None."""
        self._model = model
        self.offer: Callable[[tuple[Any, ...], Any, Any], None] | None = None
        self._fusion, self._context, self.traced, self.values = fusion, context, traced, values
        self.pending, self._known, self.edges = traced.reductions, 0, 0
        for number in self.pending:
            if (each := traced.trace.graph.collectives[number]).kind == SHELL_SUM:
                self.edges = zlib.crc32(checked_bounds(values[each.edges]).tobytes(), self.edges)

    def prepare(self, out: Any) -> Prepared:
        """Checks or allocates the results, and binds the program to them."""
        trace, binding = self.traced.trace, self.traced.binding
        assert binding
        results, sites = trace.graph.results, binding.program.result_sites
        self.outs: list[Any] = []
        flatten_like(trace.tree, out, self.outs)
        self.new: list[int] = []
        outputs: list[Any] = [None] * len(results)
        for place, (slot, given) in enumerate(zip(trace.returned, self.outs, strict=True)):
            if given is None:
                if slot < 0:
                    self.new.append(place)
                    self.outs[place] = self.maker(place)()
                    outputs[~slot] = self._context.spec.backend.adopt(self.outs[place])
            elif slot < 0:
                outputs[~slot] = given if type(given) is np.ndarray else self._writable(given)
            else:
                self._check_host_output(self.values[slot], given)
        for number, result in enumerate(results):
            if result.argument >= 0:
                outputs[number] = self._changed_argument(result.argument)
        if out is not None or (results and results[-1].argument >= 0):
            self._check(outputs, sites)
        return binding.prepare(self.values, outputs, self.pause)

    def maker(self, place: int) -> Callable[[], Any]:
        """Returns what allocates one leaf of the results."""
        assert self.traced.binding
        number = ~self.traced.trace.returned[place]
        result, site = self.traced.trace.graph.results[number], self.traced.binding.program.result_sites[number]
        backend, order = self._context.spec.backend, _order(site, len(result.shape))
        theirs = backend.name != "cpu" and order == tuple(sorted(order))
        make = allocator_like(self._model, result.shape, result.dtype, site.device) if theirs else None
        return make or partial(backend.empty, result.shape, result.dtype, order, site.device)

    def reduce(self, time: int | None) -> None:
        """Completes the reductions of the visits up to that one, or of all. Collective."""
        graph, binding, values = self.traced.trace.graph, self.traced.binding, self.values
        assert binding
        due = [each for each in self.pending if time is None or binding.program.timeline.times[each] <= time]
        self.pending = [each for each in self.pending if each not in due]
        for number in due:
            each, arrays = graph.collectives[number], binding.unreduced(number)
            if each.kind == SHELL_SUM:
                side, by_brick = self._fusion.sides[each.side], dict(arrays)
                local = side.nested([by_brick.get(brick, 0.0) for brick in range(len(side.bricks))])
                values[each.slot] = shell_sum(side, local, values[each.edges])
            else:
                values[each.slot] = self._combined(each.kind, binding.totals(number), arrays)

    def results(self) -> Any:
        trace, values, outs = self.traced.trace, self.values, self.outs
        if trace.graph.late:
            self._compute_late(-1)
        for place, slot in enumerate(trace.returned):
            if slot >= 0 and outs[place] is None:
                outs[place] = values[slot]
            elif slot >= 0:
                outs[place][...] = values[slot]
        for place in () if self._model is None else self.new:
            outs[place] = like(self._model, outs[place])
        return outs[0] if trace.tree is None else unflatten(trace.tree, iter(outs))

    def _combined(self, kind: Any, totals: list[Any], arrays: Sequence[tuple[int, Any]]) -> Any:
        communicator = self._context.communicator
        if communicator.size == len(totals) == 1 and not arrays:
            return totals[0]
        with np.errstate(all="ignore"):
            return over_ranks(communicator, kind, totals + [brick_result(array, kind) for _, array in arrays]).item()

    def pause(self, time: int) -> None:
        """Completes the reductions that later passes need, and gives them the numbers that follow. Collective."""
        graph, binding = self.traced.trace.graph, self.traced.binding
        assert binding
        self.reduce(time)
        known = sum(1 << each for each in range(len(graph.collectives)) if each not in self.pending)
        with self._context.check_collectively("the arithmetic on a reduction's result"):
            self._compute_late(known)
            binding.update(self.values, known)

    def _compute_late(self, known: int) -> None:
        """Computes the values that wait for these collectives alone, and that are still missing."""
        values = self.values
        for slot, function, args, _, needs in self.traced.trace.graph.late:
            if needs & known == needs != needs & self._known:
                values[slot] = function(*[values[arg] for arg in args])
        self._known = known

    def _writable(self, given: Any) -> Any:
        if is_array(given) and framework_of(given):
            given = adopted(self._fusion.sides["space"], without_gradient(given, is_written=True))
        return as_output("out", self._context.spec.backend.adopt(given))

    def _check(self, outputs: list[Any], sites: Sequence[Site]) -> None:
        signatures = tuple(map(self._context.spec.backend.signature, outputs))
        if signatures not in self.traced.checked:
            for array, result, site in zip(outputs, self.traced.trace.graph.results, sites, strict=True):
                name = "out" if result.argument < 0 else "an argument that the function changes"
                check_device(name, array, site.device)
                check_output(name, array, result.shape, result.dtype)
            if len(self.traced.checked) >= KEPT:
                self.traced.checked.clear()
            self.traced.checked.add(signatures)
        if len(outputs) > 1:
            check_disjoint("out", outputs)

    def _changed_argument(self, slot: int) -> Any:
        """Returns an argument that the function changes in place, which must overlap none of its other arrays."""
        graph, array = self.traced.trace.graph, self.values[slot]
        if not layout_of(array).flags.writeable:
            raise DistFFTError(
                "an argument that the function changes is read-only, or had to be converted, as a big-endian one is; "
                "pass a writable array of one of NumPy's native types"
            )
        derived = {slot}.union(each.slot for each in graph.early)
        given = (each for place, each in enumerate(self.values) if place not in derived and is_array(each))
        others = (adopted(self._fusion.sides["space"], each) for each in given)
        if any(np.shares_memory(layout_of(array), layout_of(other)) for other in others):
            raise DistFFTError("an argument that the function changes overlaps another of its arrays; pass a copy")
        return array

    def _check_host_output(self, sample: Any, given: Any) -> None:
        if not isinstance(sample, np.ndarray):
            raise DistFFTError("out must have None in the place of a result that is not an array")
        check_output("out", as_output("out", given), sample.shape, sample.dtype)


def _order(site: Site, axes: int) -> tuple[int, ...]:
    """Returns the order of a result's axes in which each field lies as the site's arrays do."""
    leading = axes - len(site.order)
    return (*range(leading), *(axis + leading for axis in site.order if axis + leading >= 0))
