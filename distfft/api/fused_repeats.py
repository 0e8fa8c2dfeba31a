"""The calls of a fused function with a kept trace that recur on the same memory, as a solver's steps do.

Views, checks and the binding of operands follow from the arrays' layouts and addresses, so such a call only works out
its numbers.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from distfft.api.bricks import Context, LocalSide
from distfft.api.fused_calls import BoundTrace, FusedCall
from distfft.api.fused_programs import KEPT, Fusion
from distfft.api.fused_shortcuts import FusedShortcut, FusedShortcuts
from distfft.api.tracer import adopted, is_number
from distfft.callbacks.tables import is_array
from distfft.frameworks import framework_of
from distfft.fusion.graph import SHELL_SUM, Computation, is_same_number
from distfft.fusion.program import Binding
from distfft.fusion.trees import flatten
from distfft.recent import recalled, renewed
from distfft.runtime.backend import Describers, Restart
from distfft.runtime.executor import Prepared, Run
from distfft.runtime.memory import addresses_of, layout_of
from distfft.runtime.replay import Pinned

# A host array that a GPU reads is compared with the last call's, up to this size.
COMPARED_BYTES = 2**16


@dataclass(slots=True)
class _Form:
    """The places of each kind of leaf, in calls with the same nesting and types. `out` follows the arguments."""

    arrays: list[int]
    uploaded: list[int]  # host arrays that a GPU reads
    numbers: list[int]
    others: list[int]  # which select the trace, such as flags
    model: int | None  # the first argument of a framework


@dataclass(slots=True)
class _Call:
    """A call that has been prepared, and the numbers that it last had."""

    pinned: Pinned
    values: list[Any]
    numbers: list[Any]


@dataclass(slots=True)
class _Family:
    """The calls with one trace, and arrays of the same layouts."""

    traced: BoundTrace
    binding: Binding
    arithmetic: list[Computation]  # on the arguments that are numbers
    forgotten: list[int]  # the slots of the other arguments, and of their views
    captured: list[Any]  # arrays that could move, or come to need another stream
    uploaded: list[Any]  # captured host arrays, which a GPU gets by their contents
    outs: list[int | None]  # for each leaf of the results, that of the call which takes it
    makers: list[tuple[int, Callable[[], Any]]]  # for the results that are allocated
    written: list[int]  # among the form's arrays
    has_shortcuts: bool  # only on a lone worker, with no result that the host works out
    calls: dict[Hashable, _Call | None] = field(default_factory=dict)  # None if it has come only once


class Repeats:
    """The calls of one function that it can repeat."""

    def __init__(self, fusion: Fusion, context: Context, shortcuts: FusedShortcuts) -> None:
        self._fusion, self._context, self._shortcuts = fusion, context, shortcuts
        self._on_gpu = context.spec.backend.device_count() is not None
        self._forms: dict[Hashable, _Form] = {}
        self._families: dict[Hashable, _Family | None] = {}
        fusion.repeats.add(self)

    def clear(self) -> None:
        self._families.clear()
        self._shortcuts.clear()

    def prepare(self, args: tuple[Any, ...], options: dict[str, Any], out: Any) -> tuple[FusedCall, Prepared] | None:
        """Returns the call, if it is like one that has been kept. Local."""
        leaves, kinds = self._leaves(args, options, out)
        if not (form := self._forms.get(kinds)) or not self._fusion.executor:
            return None
        arrays, key, addresses = self._located(form, leaves, kinds)
        if not (family := self._families.get(key)):
            return None
        outs = [None if place is None else leaves[place] for place in family.outs]
        for place, make in family.makers:
            outs[place] = make()
        if not (kept := family.calls.get(self._memory(family, outs, addresses))):
            return None
        numbers = [leaves[place] for place in form.numbers]
        recurs = numbers == kept.numbers and all(map(is_same_number, numbers, kept.numbers))
        if not recurs or kept.pinned.pauses:
            if not (values := _with_numbers(family, kept.values, form.numbers, numbers)):
                return None
            kept.numbers = [None]  # in case of an error
            kept.pinned.repack(family.binding.assign(values))
            kept.values, kept.numbers = values, numbers
        model = None if form.model is None else leaves[form.model]
        call = FusedCall(self._fusion, self._context, family.traced, kept.values.copy(), model)
        call.outs, call.new = outs, [place for place, _ in family.makers]
        if recurs and family.has_shortcuts and not options:
            call.offer = partial(self._offer, form, family, kept, outs.copy())
        family.binding.reset()
        return call, kept.pinned.prepare(arrays + family.captured, family.written, call.pause)

    def keep(self, args: tuple[Any, ...], options: dict[str, Any], out: Any, call: FusedCall, run: Prepared) -> None:
        """Takes note of a call that has been prepared from a kept trace."""
        if not isinstance(run, Run) or run.call.has_copies:
            return
        leaves, kinds = self._leaves(args, options, out)
        form = recalled(self._forms, kinds, partial(self._form, leaves, call.traced.trace.arguments), KEPT)
        _, key, addresses = self._located(form, leaves, kinds)
        read = [call.values[place] for place in form.arrays if place < call.traced.trace.arguments]
        if addresses_of(read) != addresses[: len(read)]:  # the passes read a converted copy
            return
        if (known := self._families.get(key)) and known.binding is not call.traced.binding:
            del self._families[key]
        if not key or not (family := recalled(self._families, key, partial(self._family, form, leaves, call), KEPT)):
            return
        if memory := self._memory(family, call.outs, addresses):
            values = call.values.copy()
            for slot in family.forgotten:
                values[slot] = None
            numbers = [leaves[place] for place in form.numbers]
            kept = _Call(run.pinned(), values, numbers) if memory in family.calls else None
            renewed(family.calls, memory, kept, KEPT)

    def _offer(
        self, form: _Form, family: _Family, kept: _Call, outs: list[Any], args: tuple[Any, ...], out: Any, results: Any
    ) -> None:
        assert self._fusion.executor
        restart = kept.pinned.restarter([form.arrays[number] for number in family.written])
        if family.captured or family.uploaded:
            describe = partial(_captures, family, self._context.spec.backend.describers)
            restart = partial(_if_unchanged, describe, describe(), restart)
        made = [(outs[place], make) for place, make in family.makers]
        shortcut = FusedShortcut(restart, self._fusion.executor, kept.pinned)
        family.has_shortcuts = self._shortcuts.keep(shortcut, made, args, out, results)

    def _leaves(self, args: tuple[Any, ...], options: dict[str, Any], out: Any) -> tuple[list[Any], Hashable]:
        """Returns a call's leaves, and a key for their nesting and types."""
        leaves = [*args, out]
        if not options and (kinds := tuple(map(type, leaves))) in self._forms:
            return leaves, kinds
        tree = flatten((args, options, out), nested := list[Any]())
        is_flat = not options and list(map(id, nested)) == list(map(id, leaves))
        return nested, tuple(map(type, nested)) if is_flat else (tree, *map(type, nested))

    def _located(self, form: _Form, leaves: list[Any], kinds: Hashable) -> tuple[list[Any], Hashable, list[int]]:
        """Returns the arrays, the key of the call's family if it can have one, and the arrays' addresses."""
        assert self._fusion.executor
        arrays = [leaves[place] for place in form.arrays]
        facts, addresses = self._fusion.executor.resources.locate(arrays)
        key: Hashable = kinds, facts
        if form.others or form.uploaded:
            contents = _contents([leaves[place] for place in form.uploaded])
            key = contents and (key, contents, *[leaves[place] for place in form.others])
            try:
                hash(key)
            except TypeError:
                key = None
        return arrays, None if facts is None else key, addresses

    def _memory(self, family: _Family, outs: Sequence[Any], addresses: list[int]) -> Hashable:
        """All that tells a family's calls apart, beside their numbers. None if an array is out of reach."""
        if not (family.makers or family.captured or family.uploaded):
            return (True, *addresses)
        assert self._fusion.executor
        others = [outs[place] for place, _ in family.makers] + family.captured
        facts, more = self._fusion.executor.resources.locate(others)
        contents = _contents(family.uploaded)
        return None if facts is None else contents and (facts, contents, *addresses, *more)

    def _form(self, leaves: Sequence[Any], arguments: int) -> _Form:
        model = next((place for place, leaf in enumerate(leaves[:arguments]) if framework_of(leaf)), None)
        form = _Form([], [], [], [], model)
        for place, leaf in enumerate(leaves):
            if is_number(leaf):
                form.numbers.append(place)
            elif is_array(leaf):
                (form.uploaded if self._is_uploaded(leaf) else form.arrays).append(place)
            elif leaf is not None:
                form.others.append(place)
        return form

    def _is_uploaded(self, array: Any) -> bool:
        return self._on_gpu and type(array) is np.ndarray

    def _family(self, form: _Form, leaves: Sequence[Any], call: FusedCall) -> _Family | None:
        """Returns the call's family, or None if the host does more with an array than take views of it."""
        trace, binding, values = call.traced.trace, call.traced.binding, call.values
        graph = trace.graph
        assert binding
        if not (found := self._dependents(form, call)):
            return None
        arithmetic, derived = found
        edges = [each.edges for each in graph.collectives if each.kind == SHELL_SUM]
        if derived.intersection([*trace.returned, *edges, *(arg for each in graph.late for arg in each.args)]):
            return None
        places = {id(leaves[place]): place for place in range(trace.arguments, len(leaves))}
        outs = [None if given is None else places.get(id(given)) for given in call.outs]
        written = {*outs, *(result.argument for result in graph.results)}
        made = {each.slot for each in graph.early}.union(graph.needs, graph.immutable)
        captured = [
            each for slot, each in enumerate(values) if slot >= trace.arguments and slot not in made and is_array(each)
        ]
        return _Family(
            call.traced,
            binding,
            arithmetic,
            forgotten=sorted(derived),
            captured=[each for each in captured if not self._is_uploaded(each)],
            uploaded=list(filter(self._is_uploaded, captured)),
            outs=outs,
            makers=[(place, call.maker(place)) for place in call.new],
            written=[number for number, place in enumerate(form.arrays) if place in written],
            has_shortcuts=self._context.spec.topology.workers == 1
            and not call.traced.reductions
            and all(slot < 0 or values[slot] is None for slot in trace.returned),
        )

    def _dependents(self, form: _Form, call: FusedCall) -> tuple[list[Computation], set[int]] | None:
        """Returns the host's arithmetic on the number arguments, and the slots of the array arguments and their views.

        Returns None if the host computes an array, or a view depends on a number.
        """
        trace, values, side = call.traced.trace, call.values, self._fusion.sides["space"]
        varying, arithmetic = set(form.numbers), []
        derived = {place for place in form.arrays + form.uploaded if place < trace.arguments}
        for each in trace.graph.early:
            arrays = [values[arg] for arg in each.args if _has_array(values[arg])]
            if arrays or _has_array(values[each.slot]):
                if varying.intersection(each.args) or not _is_view(values[each.slot], arrays, side):
                    return None
                if derived.intersection(each.args):
                    derived.add(each.slot)
            elif varying.intersection(each.args):
                varying.add(each.slot)
                arithmetic.append(each)
        return arithmetic, derived


def _with_numbers(family: _Family, kept: list[Any], slots: Sequence[int], numbers: Sequence[Any]) -> list[Any] | None:
    """As `Graph.replayed`, for numbers alone."""
    values = kept.copy()
    for slot, number in zip(slots, numbers, strict=True):
        values[slot] = number
    return values if family.traced.trace.graph.holds_for(values, family.arithmetic) else None


def _captures(family: _Family, describers: Describers) -> Hashable:
    return _contents(family.uploaded), *[describers[type(array)](array) for array in family.captured]


def _if_unchanged(describe: Callable[[], Hashable], earlier: Hashable, restart: Restart, arrays: Sequence[Any]) -> bool:
    return describe() == earlier and restart(arrays)


def _contents(arrays: Sequence[Any]) -> Hashable:
    """Returns a key for what the arrays hold, which is true even for none of them, or None if one is too large."""
    if any(array.nbytes > COMPARED_BYTES for array in arrays):
        return None
    return (True, *[(array.shape, array.dtype, array.tobytes()) for array in arrays])


def _has_array(value: Any) -> bool:
    return any(map(_has_array, value)) if isinstance(value, list | tuple) else is_array(value)


def _is_view(value: Any, arrays: Sequence[Any], side: LocalSide) -> bool:
    if not is_array(value) or len(arrays) != 1 or not is_array(arrays[0]):
        return False
    return np.may_share_memory(layout_of(adopted(side, value)), layout_of(adopted(side, arrays[0])))
