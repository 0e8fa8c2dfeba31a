"""Takes a plan's calls. Each prepares locally, checks with the other ranks that all could, and then runs.

A call from one array to another is repeated if its callbacks have the same traces as before: only its addresses are
found anew. On a lone GPU, one that recurs at the same addresses is restarted, with nothing left to find. On a lone CPU
worker, a small one takes a shortcut.
"""

import os
import threading
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import lru_cache, partial
from math import isfinite
from typing import Any

import numpy as np

from distfft.api.arguments import checked_scale, scale_from
from distfft.api.bricks import Context, LocalSide
from distfft.api.calls import Filter, Traces, Transform, filter_callback, filter_executor, locator
from distfft.api.packs import Pack
from distfft.api.shortcuts import KEPT_CALLS, Shortcuts
from distfft.array_libraries import namespace_of
from distfft.callbacks.forms import FixedFunction
from distfft.errors import DistFFTError
from distfft.fusion.active import TRACER
from distfft.geometry.box import Shape
from distfft.planner.steps import Direction
from distfft.recent import recalled, renewed
from distfft.runtime.backend import Restart
from distfft.runtime.executor import Executor
from distfft.runtime.memory import address_of
from distfft.runtime.replay import Packed, Replay
from distfft.transport.checks import Span
from distfft.transport.mpi import mpi, wait

# The types of `load` and `store` that are not the caller's, and do the same at every call.
_OWN = frozenset({type(None), FixedFunction})
_dispatchers: "weakref.WeakSet[Dispatcher]" = weakref.WeakSet()


@dataclass(slots=True)
class _Repeat:
    """All that a call needs beside its arrays."""

    replay: Replay
    packed: Packed
    transform: Transform
    has_callbacks: bool  # of the caller's
    call: Span | None
    check: Span
    options: Hashable  # the key of its shortcut; None once it has been offered for one


class Dispatcher:
    """Runs one plan's calls, and keeps what makes the next ones quicker."""

    def __init__(self, context: Context, executor: Executor, space: LocalSide, spectrum: LocalSide) -> None:
        self.context, self.executor, self.space, self.spectrum = context, executor, space, spectrum
        self.last_executor, self.last_had_callbacks = executor, False
        # Calls share the plan's memory, and run without the interpreter's lock.
        self.lock = threading.RLock()
        self.is_closed = False
        self._communicator, self._filtering = context.communicator, executor
        self._locate, self._spans = locator(executor), lru_cache(KEPT_CALLS)(partial(_spans, context))
        self._transforms: dict[Direction, Transform] = {}
        self._shortened: dict[tuple[Direction, Shape], Transform] = {}
        self._repeats: dict[Hashable, _Repeat | None] = {}  # None for a call that has come only once
        self._shortcuts = Shortcuts()
        self.describers = context.spec.backend.describers
        self._restarts: dict[Hashable, tuple[Restart, _Repeat]] = {}
        # Of the inputs among those, apart from PyTorch's, which `torch.compile` must not follow here.
        self.restarted_types: set[type] = set()
        is_alone, on_cpu = context.spec.topology.workers == 1, context.spec.backend.device_count() is None
        self.has_restarts, self._has_shortcuts = is_alone and not on_cpu, is_alone and on_cpu
        _dispatchers.add(self)

    def sides(self, direction: Direction) -> tuple[LocalSide, LocalSide]:
        return (self.spectrum, self.space) if direction == "inverse" else (self.space, self.spectrum)

    def check_open(self) -> None:
        if self.is_closed:
            raise DistFFTError("the plan is closed")

    def close(self) -> None:
        """Frees the executors' memory. The caller holds the lock."""
        self.is_closed = True
        self._transforms, self._shortened, self._repeats, self._restarts = {}, {}, {}, {}
        self._shortcuts = Shortcuts()
        for executor in {self.executor, self._filtering}:
            executor.release()

    def transform(
        self, direction: Direction, x: Any, out: Any, scale: Any, load: Any, store: Any, is_field: bool = False
    ) -> Any:
        """Takes the shortest way that it knows for the call. A filter's callback is `store`."""
        if tracer := TRACER.get():
            return tracer.transform(self.sides(direction)[0], x, out, scale, load, store)
        if type(scale) is not float and (factor := scale_from(scale)) is not None:
            scale = factor
        if type(scale) is not float or type(load) not in _OWN or type(store) not in _OWN:
            if not (traces := self._traces(direction, x, scale, load, store)):
                return self._prepare_and_run(direction, x, out, scale, load, store, is_field, None)
            if self._has_shortcuts:
                return self._run_traces(direction, x, out, scale, traces)
            load, store = traces[0], traces[-1]
            if (load and load.tables) or (store and store.tables):
                return self._prepare_and_run(direction, x, out, scale, load, store, True, None)
        options = direction, scale, load, store
        if self._restarts and (transform := self._transforms.get(direction)):
            if self.restart(options, x, result := transform.target.empty() if out is None else out):
                return result
            del result
        elif self._shortcuts.known:
            with self.lock:
                if self._communicator.is_open and (result := self._shortcuts.run(options, x, out)) is not None:
                    self.last_executor, self.last_had_callbacks = self._transforms[direction].executor, False
                    return result
        facts, addresses = self._locate((x,) if out is None else (x, out))
        found = self._repeats.get(key := facts and (options, x is out, facts))
        if not found or not (out is None or found.replay.fits(found.packed, addresses)):
            return self._prepare_and_run(direction, x, out, scale, load, store, is_field, key)
        if not found.call:
            return self._repeat(found, x, out, addresses)
        with found.call:
            return self._repeat(found, x, out, addresses)

    def restart(self, options: Hashable, x: Any, out: Any, is_new: bool = False) -> bool:
        """Runs a transform that has had these very arrays before, if it can. Returns whether it did."""
        key = options, self.describers[type(x)](x), self.describers[type(out)](out)
        with self.lock:
            found = self._communicator.is_open and not TRACER.get() and self._restarts.get(key)
            if found and found[0](() if is_new else (x, out)):
                self.last_executor, self.last_had_callbacks = found[1].transform.executor, found[1].has_callbacks
                return True
        return False

    def restart_into_new(self, options: Hashable, make: Callable[[], Any], x: Any) -> Any:
        return out if self.restart(options, x, out := make(), True) else None

    def filter(self, x: Any, callback: Any, out: Any) -> Any:
        if tracer := TRACER.get():
            return tracer.filter(self.space, x, callback, out)
        if not self.context.spec.four_step:
            return self.transform("filter", x, out, 1.0, None, callback)
        name = f"filter on {self.context.name}"
        with self.context.call(name), self.lock:
            with self.context.check_collectively(name):
                filter_callback(callback, self.space)
            spectrum = self.transform("forward", x, None, 1.0, None, callback)
            return self.transform("inverse", spectrum, out, 1.0, None, None)

    def execute(
        self, direction: Direction, buffers: Any, workspace: Any, overrides: Any, scale: Any, load: Any, store: Any
    ) -> None:
        context, sides = self.context, self.sides(direction)
        if workspace is None and overrides is None and (arrays := self._as_they_are(buffers, *sides)):
            self.transform(direction, *arrays, scale, load, store)
            return
        name = f"execute with inverse={direction == 'inverse'} and scale {scale_from(scale)} on {context.name}"
        with context.call(name), self.lock:
            with context.check_collectively(name):
                self.check_open()
                factor = checked_scale(scale)
                pack = Pack(buffers, overrides, sides, context.spec.problem)
            upper = self._least_on_all_ranks(pack.upper)
            if not self.executor.is_ready(direction):
                self.executor.make_ready(direction)
            with context.check_collectively(name):
                x, out = (pack.arrays(side, upper) for side in sides)
                pack.lend(workspace, self.executor, context)
                shortened = partial(self._shortened_transform, direction, upper)
                run = recalled(self._shortened, (direction, upper), shortened).prepare(
                    x, out, factor or 0.0, load, store
                )
            self.last_executor, self.last_had_callbacks = self.executor, load is not None or store is not None
            run()

    def _traces(self, direction: Direction, x: Any, scale: Any, load: Any, store: Any) -> Traces | None:
        """As `Transform.traces`, for one field. An error is raised on all ranks."""
        transform = type(scale) is float and isfinite(scale) and self._transforms.get(direction)
        if not transform or getattr(x, "ndim", None) != transform.source.plain_ndim:
            return None
        try:
            return transform.traces(load, store, scale)
        except Exception:
            with self.context.check_collectively(self._spans(direction, scale)[0]):
                raise

    def _run_traces(self, direction: Direction, x: Any, out: Any, scale: float, traces: Traces) -> Any:
        """Takes a lone CPU worker's shortcut for callbacks with these nodes, or else the long way."""
        load, store = traces[0], traces[-1]
        # A store's trace has the scale among its numbers.
        options = direction, load and load.structure, store.structure if store else scale.hex()
        with self.lock:
            if self._communicator.is_open and (result := self._shortcuts.run(options, x, out, traces)) is not None:
                self.last_executor, self.last_had_callbacks = self._transforms[direction].executor, True
                return result
            out = self._prepare_and_run(direction, x, out, scale, load, store, True, None)
            is_due = self._shortcuts.is_due((options, x is out, self._locate((x, out))[0]))
            transform = is_due and self._transforms.get(direction)
            if transform and (found := transform.repeatable(x, out, scale, load, store)):
                self._shortcuts.keep(options, transform, *found, x, out)
        return out

    def _shortened_transform(self, direction: Direction, upper: Shape) -> Transform:
        """Returns the transform of a batch that ends at `upper`."""
        source, target = self.sides(direction)
        return Transform(self.executor, direction, source.clipped(upper), target.clipped(upper), upper)

    def _as_they_are(self, buffers: Any, source: LocalSide, target: LocalSide) -> tuple[Any, Any] | None:
        """Returns a pack's input and output if a transform can take them. Several ranks would have to agree."""
        is_plain = self._communicator.size == 1 and source.is_single and target.is_single and not TRACER.get()
        if not is_plain or self.context.spec.borrows or type(buffers) is not dict or len(buffers) != 2:
            return None
        x, out = buffers.get(source.bricks[0].uid), buffers.get(target.bricks[0].uid)
        fits = self._locate((x, out))[0] and [x.shape] == source.shapes and [out.shape] == target.shapes  # type: ignore[union-attr]
        return (x, out) if fits else None

    def _repeat(self, repeat: _Repeat, x: Any, out: Any, addresses: list[int]) -> Any:
        with self.lock:
            with repeat.check:
                if self.is_closed:
                    self.check_open()
                if out is None:
                    addresses.append(address_of(out := repeat.transform.target.empty()))
                if repeat.options and self.has_restarts:
                    self._keep_restart(repeat, x, out, addresses)
                elif options := repeat.options:
                    repeat.options = None
                    self._shortcuts.keep(options, repeat.transform, repeat.replay, repeat.packed, x, out)
                run = repeat.replay.prepare(repeat.packed, (x, out), addresses)
            self.last_executor, self.last_had_callbacks = repeat.transform.executor, repeat.has_callbacks
            run()
        return out

    def _keep_restart(self, repeat: _Repeat, x: Any, out: Any, addresses: list[int]) -> None:
        key = repeat.options, self.describers[type(x)](x), self.describers[type(out)](out)
        renewed(self._restarts, key, (repeat.replay.restarter(repeat.packed, addresses), repeat), KEPT_CALLS)
        if namespace_of(x) != "torch":
            self.restarted_types.add(type(x))

    def _prepare_and_run(
        self, direction: Direction, x: Any, out: Any, scale: Any, load: Any, store: Any, is_field: bool, key: Any
    ) -> Any:
        """Takes the long way. With a key, it keeps the call for repeating. `is_field` says that `x` is not a stack."""
        factor = scale if type(scale) is float and isfinite(scale) else scale_from(scale)
        name, call, check = self._spans(direction, factor)
        has_callbacks = type(load) not in _OWN or type(store) not in _OWN
        with call or self.lock, self.lock:
            if factor is None or not (transform := self._transforms.get(direction)):
                transform = self._first_transform(direction, x, name, scale)
            if getattr(x, "ndim", None) != transform.source.plain_ndim and not is_field:
                one_field = partial(self.transform, direction, scale=scale, load=load, store=store, is_field=True)
                return transform.stacks.run(one_field, x, out, name)
            with check:
                out = transform.target.empty() if out is None else out
                run = transform.prepare(x, out, factor or 0.0, load, store)
                # Zeros are equal whatever their signs, so a scale of zero is not kept.
                if key and factor:
                    found = key in self._repeats and transform.repeatable(x, out, factor, load, store)
                    options = None if call else key[0]
                    repeat = _Repeat(*found, transform, has_callbacks, call, check, options) if found else None
                    renewed(self._repeats, key, repeat, KEPT_CALLS)
            self.last_executor, self.last_had_callbacks = transform.executor, has_callbacks
            run()
        return out

    def _first_transform(self, direction: Direction, x: Any, name: str, scale: Any) -> Transform:
        """Makes a direction ready at its first call. A bad scale comes here too, to be refused on all ranks."""
        context, executor, is_filter = self.context, self.executor, direction == "filter"
        with context.check_collectively(name):
            self.check_open()
            checked_scale(scale)
            if executor.spec.borrows and is_filter:
                raise DistFFTError("a filter needs a plan with its own workspace")
            if executor.spec.borrows:
                raise DistFFTError("this plan needs the caller's workspace; call execute(pack, workspace=...)")
        if is_filter:
            executor = self._filtering = filter_executor(executor, self.spectrum)
        if not executor.is_ready(direction):
            if type(executor) is Executor:
                executor.suit(x)
            executor.make_ready(direction)
        with context.check_collectively(name):
            transform = (
                Filter(executor, self.space, self.spectrum)
                if is_filter
                else Transform(executor, direction, *self.sides(direction), context.spec.problem.padded_shape)
            )
        self._transforms[direction] = transform
        return transform

    def _least_on_all_ranks(self, shape: Shape) -> Shape:
        if self._communicator.size == 1 or len(self.context.spec.problem.axes) == len(shape):
            return shape
        least = np.array(shape)
        wait([self._communicator.comm.Iallreduce(mpi().IN_PLACE, least, mpi().MIN)])
        return tuple(least.tolist())


def _spans(context: Context, direction: Direction, scale: float | None) -> tuple[str, Span | None, Span]:
    """Returns a call's name, and the communicator's spans for it."""
    # Adding zero drops its sign, which a cache would not tell apart.
    name = "filter" if direction == "filter" else f"{direction} with scale {None if scale is None else scale + 0.0}"
    name += f" on {context.name}"
    return name, *context.communicator.spans(name, context.timeout)


def _renew_in_child() -> None:
    """A forked child has none of the threads that may have held the locks, nor those that shortcuts share work with."""
    for each in _dispatchers:
        each.lock, each._repeats, each._shortcuts = threading.RLock(), {}, Shortcuts()


os.register_at_fork(after_in_child=_renew_in_child)
