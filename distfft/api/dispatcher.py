"""Takes a plan's calls. Each prepares locally, checks with the other ranks that all could, and then runs.

A call from one array to another is repeated if its callbacks have the same traces as before: only its addresses are
found anew. A lone worker has the quicker ways of `shortcuts`.
"""

import os
import threading
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from functools import lru_cache, partial
from math import isfinite
from typing import Any

import numpy as np

from distfft.api.arguments import checked_scale, scale_from
from distfft.api.bricks import Context, LocalSide
from distfft.api.calls import OWN_CALLBACKS, Filter, Traces, Transform, filter_callback, filter_executor, locator
from distfft.api.packs import Pack
from distfft.api.shortcuts import KEPT_CALLS, Calls, Recurring, Restarts, Shortcuts
from distfft.api.stacks import stacked_fields
from distfft.errors import DistFFTError
from distfft.fusion.active import TRACER
from distfft.geometry.box import Shape
from distfft.planner.steps import Direction
from distfft.recent import recalled, renewed
from distfft.runtime.executor import Executor
from distfft.runtime.memory import address_of
from distfft.transport.checks import Span
from distfft.transport.mpi import mpi, wait

_dispatchers: "weakref.WeakSet[Dispatcher]" = weakref.WeakSet()


@dataclass(slots=True)
class _Repeat:
    call: Recurring
    span: Span | None
    check: Span
    options: Hashable  # the key of its shortcut; None once it needs no further one


class Dispatcher:
    """Runs one plan's calls, and keeps what makes the next ones quicker."""

    def __init__(self, context: Context, executor: Executor, space: LocalSide, spectrum: LocalSide) -> None:
        self.context, self.executor, self.space, self.spectrum = context, executor, space, spectrum
        self.calls = Calls(threading.RLock(), (executor, False))
        self.is_closed = False
        self._communicator, self._filtering = context.communicator, executor
        self._locate, self._spans = locator(executor), lru_cache(KEPT_CALLS)(partial(_spans, context))
        self._transforms: dict[Direction, Transform] = {}
        self._shortened: dict[tuple[Direction, Shape], Transform] = {}
        self._repeats: dict[Hashable, _Repeat | None] = {}  # None for a call that has come only once
        self.is_alone = context.spec.topology.workers == 1
        self.shortcuts = (Shortcuts if context.spec.backend.device_count() is None else Restarts)(context, self.calls)
        _dispatchers.add(self)

    def sides(self, direction: Direction) -> tuple[LocalSide, LocalSide]:
        return (self.spectrum, self.space) if direction == "inverse" else (self.space, self.spectrum)

    def check_open(self) -> None:
        if self.is_closed:
            raise DistFFTError("the plan is closed")

    def close(self) -> None:
        """Frees the executors' memory. The caller holds the lock."""
        self.is_closed = True
        self._transforms, self._shortened, self._repeats = {}, {}, {}
        self.shortcuts.clear()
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
        if type(scale) is not float or type(load) not in OWN_CALLBACKS or type(store) not in OWN_CALLBACKS:
            if not (traces := self._traces(direction, x, scale, load, store)):
                return self._prepare_and_run(direction, x, out, scale, load, store, is_field, None)
            if self.is_alone and type(self.shortcuts) is Shortcuts:
                return self._run_traces(self.shortcuts, direction, x, out, scale, traces)
            load, store = traces[0], traces[-1]
            if (load and load.tables) or (store and store.tables):
                return self._prepare_and_run(direction, x, out, scale, load, store, True, None)
        options = direction, scale, load, store
        if self.shortcuts.known and (transform := self._transforms.get(direction)):
            given = transform.target.empty() if out is None and type(self.shortcuts) is Restarts else out
            if (result := self.shortcuts.run(options, x, given)) is not None:
                return result
            del given
        facts, addresses = self._locate((x,) if out is None else (x, out))
        found = self._repeats.get(key := facts and (options, x is out, facts))
        if not found or not (out is None or found.call.replay.fits(found.call.packed, addresses)):
            return self._prepare_and_run(direction, x, out, scale, load, store, is_field, key)
        if not found.span:
            return self._repeat(found, x, out, addresses)
        with found.span:
            return self._repeat(found, x, out, addresses)

    def filter(self, x: Any, callback: Any, out: Any) -> Any:
        if tracer := TRACER.get():
            return tracer.filter(self.space, x, callback, out)
        if not self.context.spec.four_step:
            return self.transform("filter", x, out, 1.0, None, callback)
        name = f"filter on {self.context.name}"
        with self.context.call(name), self.calls.lock:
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
        with context.call(name), self.calls.lock:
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
            self.calls.last = self.executor, load is not None or store is not None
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

    def _run_traces(
        self, shortcuts: Shortcuts, direction: Direction, x: Any, out: Any, scale: float, traces: Traces
    ) -> Any:
        """Takes a lone CPU worker's shortcut for callbacks with these nodes, or else the long way."""
        load, store = traces[0], traces[-1]
        # A store's trace has the scale among its numbers.
        options = direction, load and load.structure, store.structure if store else scale.hex()
        if (result := shortcuts.run(options, x, out, traces)) is not None:
            return result
        with self.calls.lock:
            out = self._prepare_and_run(direction, x, out, scale, load, store, True, None)
            is_due = shortcuts.is_due((options, x is out, self._locate((x, out))[0]))
            transform = is_due and self._transforms.get(direction)
            if transform and (found := transform.repeatable(x, out, scale, load, store)):
                shortcuts.keep(options, Recurring(*found, transform, (transform.executor, True)), x, out)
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
        replay, packed, transform, last = repeat.call
        with self.calls.lock:
            with repeat.check:
                if self.is_closed:
                    self.check_open()
                if out is None:
                    addresses.append(address_of(out := transform.target.empty()))
                if repeat.options and self.shortcuts.keep(repeat.options, repeat.call, x, out):
                    repeat.options = None
                run = replay.prepare(packed, (x, out), addresses)
            self.calls.last = last
            run()
        return out

    def _prepare_and_run(
        self, direction: Direction, x: Any, out: Any, scale: Any, load: Any, store: Any, is_field: bool, key: Any
    ) -> Any:
        """Takes the long way. With a key, it keeps the call for repeating. `is_field` says that `x` is not a stack."""
        factor = scale if type(scale) is float and isfinite(scale) else scale_from(scale)
        name, call, check = self._spans(direction, factor)
        with call or self.calls.lock, self.calls.lock:
            if factor is None or not (transform := self._transforms.get(direction)):
                transform = self._first_transform(direction, x, name, scale)
            if getattr(x, "ndim", None) != transform.source.plain_ndim and not is_field:
                one_field = partial(self.transform, direction, scale=scale, is_field=True)
                fix = partial(transform.fixed, factor or 0.0)
                return transform.stacks.run(one_field, fix, x, out, load, store, name)
            last = transform.executor, type(load) not in OWN_CALLBACKS or type(store) not in OWN_CALLBACKS
            with check:
                out = transform.target.empty() if out is None else out
                run = transform.prepare(x, out, factor or 0.0, load, store)
                # Zeros are equal whatever their signs, so a scale of zero is not kept.
                if key and factor:
                    found = key in self._repeats and transform.repeatable(x, out, factor, load, store)
                    options = key[0] if self.is_alone else None
                    repeat = _Repeat(Recurring(*found, transform, last), call, check, options) if found else None
                    renewed(self._repeats, key, repeat, KEPT_CALLS)
            self.calls.last = last
            run()
        return out

    def _first_transform(self, direction: Direction, x: Any, name: str, scale: Any) -> Transform:
        """Makes a direction ready at its first call. A bad scale comes here too, to be refused on all ranks."""
        context, executor, is_filter = self.context, self.executor, direction == "filter"
        with context.check_collectively(name):
            self.check_open()
            checked_scale(scale)
            stacked_fields(self.sides(direction)[0], x)  # looking at it may raise, and later calls do so in a check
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
        each.calls.lock, each._repeats = threading.RLock(), {}
        each.shortcuts.clear()


os.register_at_fork(after_in_child=_renew_in_child)
