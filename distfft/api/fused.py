"""A fused function. A call traces it or replays a kept trace, finds its program, checks with all ranks, and runs."""

import itertools
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import update_wrapper
from types import MethodType
from typing import Any

import numpy as np

from distfft.api.dispatcher import Dispatcher
from distfft.api.fused_calls import BoundTrace, FusedCall
from distfft.api.fused_programs import KEPT, Fusion
from distfft.api.fused_repeats import Repeats
from distfft.api.fused_shortcuts import MISSED, FusedShortcuts
from distfft.api.plan import Plan
from distfft.api.side import Side
from distfft.api.tracer import Tracer, adopted, is_number
from distfft.callbacks.guards import SCALARS, Guard, guard_of
from distfft.callbacks.tables import is_array
from distfft.errors import DistFFTError
from distfft.frameworks import framework_of
from distfft.fusion.active import TRACER
from distfft.fusion.arrays import Traced
from distfft.fusion.captures import weakly_held
from distfft.fusion.graph import kind_of
from distfft.fusion.program import Binding
from distfft.fusion.report import report
from distfft.fusion.trees import Tree, flatten, positional
from distfft.geometry.box import Shape
from distfft.interruptions import ignoring_errors
from distfft.recent import recalled
from distfft.runtime.executor import Prepared
from distfft.transport.checks import digest_of

_MADE_INSIDE = "it computes an array with NumPy from one that is neither an argument nor a variable that it captures"
_UNGUARDED = "it may have an effect, or read what cannot be watched, and static=True was not given"
_OF_SIDES = """name shape dtype fields bricks slices local_shape empty zeros indices frequencies coordinates wavenumbers
    weights sum max min shell_sum"""
# What a function can ask of a plan and its sides, and get the same at every call.
_READABLE = {Plan: frozenset({"forward", "inverse", "filter"}), Side: frozenset(_OF_SIDES.split())}
_PLAIN = frozenset({np.ndarray, float, int})


class Fused:
    """What `Plan.fuse` returns. Calling it is collective, with the function's arguments and `out`.

    `out` is nested as the results are, with None for any to be allocated. It may be or overlap the arguments.
    """

    def __init__(self, dispatcher: Dispatcher, fusion: Fusion, function: Callable[..., Any], static: bool) -> None:
        if not callable(function):
            raise DistFFTError(f"fuse takes a function, not {type(function).__name__}")
        update_wrapper(self, function, updated=())
        self._dispatcher, self._function, self._static = dispatcher, function, static
        self._context, self._fusion, self._space = dispatcher.context, fusion, dispatcher.space
        name = getattr(function, "__name__", type(function).__name__)
        self._name = f"the fused function {name} on {self._context.name}"
        self._traces: dict[Hashable, BoundTrace] = {}
        self._shortcuts = FusedShortcuts(self._context, dispatcher.calls)
        self._repeats = Repeats(fusion, self._context, self._shortcuts)
        self._told: list[Shape] = []  # each transform's leading shape, for ranks without bricks
        self._why_traced = ""
        # Without `static`, traces are kept for as long as this holds.
        self._guard: Guard | None = None
        self._may_have_guard = not static

    def __repr__(self) -> str:
        return f"<{self._name}>"

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args: Any, out: Any = None, **options: Any) -> Any:
        if tracer := TRACER.get():
            return tracer.inline(self._function, args, options, out)
        is_known = self._shortcuts.known and not options and (not self._guard or self._guard.holds())
        if is_known and (results := self._shortcuts.run(args, out)) is not MISSED:
            return results
        dispatcher, context = self._dispatcher, self._context
        with context.call(self._name), dispatcher.calls.lock:
            call, run = self._prepared(args, options, out)
            traces = self._traces  # before another thread renews the guard
            dispatcher.calls.last = self._fusion.executor, True  # type: ignore[assignment]
            run()
            if call.pending:
                call.reduce(None)
            if call.offer:
                call.offer(args, out, results := call.results())
                return results
        results, traced = call.results(), call.traced
        if traced.is_new:
            del call, run  # or they would keep alive the arrays that the function made
            self._keep(traced, traces)
        return results

    def explain(self, *args: Any, **options: Any) -> str:
        """Lists this rank's passes and messages for such arguments, and runs none of them. Collective.

        Args:
            *args: As for a call.
            **options: As for a call.
        """
        with self._context.call(self._name), self._dispatcher.calls.lock:
            traced = self._prepared(args, options, options.pop("out", None))[0].traced
            traces = self._traces
            assert traced.binding and self._fusion.executor
            text = report(traced.binding.program, traced.trace.graph, self._fusion.executor.spec)
        if traced.is_new:
            self._keep(traced, traces)
        when = "once" if self._static else "again when a variable that it reads has changed"
        return f"{text}\ntraced " + (f"at every call, since {self._why_traced}" if self._why_traced else when)

    def _prepared(self, args: tuple[Any, ...], options: dict[str, Any], out: Any) -> tuple[FusedCall, Prepared]:
        """Returns the call and what runs it, with a program that all ranks agree on. Collective."""
        context, name, communicator = self._context, self._name, self._context.communicator
        if communicator.size == 1 and communicator.is_open:
            try:
                call, run = self._begun(args, options, out)
            except BaseException:
                with context.check_collectively(name):
                    raise
            if run:
                return call, run
        else:
            if any(side.has_idle_ranks for side in self._fusion.sides.values()):
                self._tell_idle_ranks(args, options)
            with context.check_collectively(name):
                call, run = self._begun(args, options, out)
            if self._is_same_on_all_ranks(call) and run:
                return call, run
        program = self._fusion.agreed_program(call.traced.trace.graph, name, call.edges)
        with context.check_collectively(name):
            call.traced.binding = Binding(program, call.traced.trace.graph)
            return call, call.prepare(out)

    def _tell_idle_ranks(self, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        """A rank without bricks learns each transform's leading shape from trial traces of the others. Collective."""
        while True:
            tracer = self._tracer(self._static)
            # The trace that counts will raise any error that remains.
            with self._context.check_collectively(self._name), ignoring_errors():
                tracer.trace(self._function, *self._arguments(args, options)[:2])
            columns = itertools.zip_longest(*self._context.communicator.comm.allgather(tracer.leadings))
            told = [next((each for each in column if each is not None), ()) for column in columns]
            if told == self._told:
                return
            self._told = told
            self._forget()

    def _is_same_on_all_ranks(self, call: FusedCall) -> bool:
        """Whether all have a program, with the same collectives in the same order."""
        own = (digest_of(call.traced.binding.program.agreed) ^ call.edges or 1) if call.traced.binding else 0
        return self._context.communicator.are_equal(own) and own != 0

    def _begun(self, args: tuple[Any, ...], options: dict[str, Any], out: Any) -> tuple[FusedCall, Prepared | None]:
        """Traces, and prepares the call if this rank has a program for it. Local."""
        self._dispatcher.check_open()
        if self._may_have_guard and not (self._guard and self._guard.holds()):
            self._renew_guard()
        if self._traces and (repeat := self._repeats.prepare(args, options, out)):
            return repeat
        tree, leaves, key, model = self._arguments(args, options)
        traced = self._traces.get(key)
        values = traced.trace.graph.replayed(leaves) if traced else None
        if traced is None or values is None:
            traced = self._traced(tree, leaves, key)
            values = traced.trace.graph.values.copy()
        if traced.binding and traced.binding.program.is_released:
            traced.binding = None
        call = FusedCall(self._fusion, self._context, traced, values, model)
        run = call.prepare(out) if traced.binding else None
        if run and not traced.is_new:
            self._repeats.keep(args, options, out, call, run)
        return call, run

    def _arguments(self, args: tuple[Any, ...], options: dict[str, Any]) -> tuple[Tree, list[Any], Hashable, Any]:
        """Returns their nesting, their leaves, the key of a static trace for them, and the first of a framework."""
        tree: Tree
        model = None
        if not options and _PLAIN.issuperset(map(type, args)):
            leaves, tree = list(args), positional(len(args))
        else:
            tree = flatten((args, options), leaves := [])
            model = next(filter(framework_of, leaves), None)
        kinds = [self._adopt(leaves, place) for place in range(len(leaves))]
        return tree, leaves, (tree, *kinds) if (self._static or self._guard) and None not in kinds else None, model

    def _adopt(self, leaves: list[Any], place: int) -> Any:
        """Makes an argument readable. Returns all that a static trace may depend on, or None if that cannot be said."""
        leaf = leaves[place]
        if type(leaf) is np.ndarray and leaf.dtype.isbuiltin == 1:
            return leaf.shape, leaf.dtype
        if type(leaf) is float or is_number(leaf):
            return type(leaf)
        if is_array(leaf):
            if isinstance(leaf, Traced):
                leaf.recorder.check_live()
            leaves[place] = leaf = adopted(self._space, leaf)
            return kind_of(leaf)
        if self._static or type(leaf) in SCALARS:
            with suppress(TypeError):
                return type(leaf), hash(leaf), leaf
        return None

    def _traced(self, tree: Tree, leaves: list[Any], key: Hashable) -> BoundTrace:
        if self._context.spec.borrows:
            raise DistFFTError("a fused function needs a plan with its own workspace")
        traced = None
        if self._guard and key is not None:
            with ignoring_errors():  # it may not do with stand-ins for numbers; a plain trace raises any other error
                traced = BoundTrace(self._tracer(static=True).trace(self._function, tree, leaves), key)
        if not traced:
            trace = self._tracer(self._static).trace(self._function, tree, leaves)
            traced = BoundTrace(trace, key if self._static else None)
            if self._may_have_guard and (key is not None or not self._guard):
                self._forget()
                self._guard, self._may_have_guard = None, False
        if program := self._fusion.program_for(traced.trace.graph):
            traced.binding = Binding(program, traced.trace.graph)
        return traced

    def _renew_guard(self) -> None:
        """There is none if the function reads an array that can have no stand-in."""
        self._forget()
        if self._guard and self._guard.renew():
            return
        self._guard = None
        with ignoring_errors():  # the trace will raise any error that counts
            rebound = guard_of(self._tracer(static=True).rebound(self._function), _READABLE)
            if rebound and not rebound.arrays:
                self._guard = guard_of(self._function, _READABLE)

    def _tracer(self, static: bool) -> Tracer:
        return Tracer(self._space, self._fusion.sides["spectrum"], self._told, static)

    def _forget(self) -> None:
        self._traces = {}
        self._repeats.clear()

    def _keep(self, traced: BoundTrace, traces: dict[Hashable, BoundTrace]) -> None:
        """Keeps a static trace for later calls, unless it has seen contents that they should read afresh."""
        key, graph = traced.key, traced.trace.graph
        traced.is_new = False
        if key is None:
            self._why_traced = "an argument cannot be hashed" if self._static else _UNGUARDED
            return
        traces.pop(key, None)
        finders = weakly_held(traced.trace.strangers) if self._static else {}  # a guarded function's are constants
        graph.forget([*range(traced.trace.arguments), *finders])
        traced.trace.strangers.clear()
        found = {slot: find() for slot, find in finders.items()}
        is_lost = any(array is None for array in found.values())
        self._why_traced = graph.single_use or (_MADE_INSIDE if is_lost else "")
        if not self._why_traced:
            for slot, array in found.items():
                graph.values[slot] = array
            recalled(traces, key, lambda: traced, KEPT)
