"""A plan. Each call prepares locally, checks with the other ranks that all could, and then runs."""

import math
import os
import threading
import weakref
from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from numbers import Integral
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np
from numpy import ndarray

from distfft.api.arguments import scale_from
from distfft.api.arrays import check_device, in_buffer
from distfft.api.bricks import Context, Layout, LocalSide
from distfft.api.calls import FIXED, Filter, Repeat, Transform, filter_callback, filter_executor, locator
from distfft.api.packs import Pack
from distfft.api.plan_calls import PlanCall
from distfft.api.side import Side
from distfft.api.stacks import field_by_field
from distfft.callbacks.device_map import DeviceCallbacks, callback_map
from distfft.codegen.cache import recalled
from distfft.errors import DistFFTError
from distfft.frameworks import framework_of
from distfft.fusion.active import TRACER
from distfft.geometry.box import Shape
from distfft.geometry.dtypes import name_of
from distfft.planner.steps import Direction
from distfft.runtime.memory import address_of, layout_of
from distfft.runtime.specification import WORKSPACE_ALIGNMENT
from distfft.transport.communicator import Span
from distfft.transport.mpi import mpi, wait

if TYPE_CHECKING:
    from distfft.api.fused_calls import Fusion

KEPT_CALLS = 64
_plans: "weakref.WeakSet[Plan]" = weakref.WeakSet()


class Plan:
    """A transform and its inverse, as `distfft.plan` returns them. Use it in a `with` block, or `close` it.

    Attributes:
        space: The `Side` that `forward` reads.
        spectrum: The `Side` that `forward` writes.
        comm: The communicator.
        backend: The back end's name.
        engine: The name of what does the arithmetic.
        gpu_count: The number of GPUs that this rank sees, or None on the CPU.
    """

    def __init__(self, context: Context, spaces: list[Layout], spectra: list[Layout], has_fields: bool) -> None:
        self._context = context
        self._communicator = context.communicator
        self._problem = context.spec.problem
        self._backend = backend = context.spec.backend
        self._executor = backend.executor(context.spec, context.communicator, context.capabilities)
        self._space = LocalSide.of("space", context, spaces, has_fields, 0)
        self._spectrum = LocalSide.of("spectrum", context, spectra, has_fields, len(self._space.bricks))
        self._transforms: dict[Direction, Transform] = {}
        self._shortened: dict[tuple[Direction, Shape], Transform] = {}
        self._spans = lru_cache(KEPT_CALLS)(partial(_spans, context))
        self._locate = locator(self._executor)
        self._repeats: dict[Hashable, Repeat] = {}
        self._adjoints: dict[bool, tuple[Any, Any, float]] = {}  # for `PlanCall`
        self._fusion: Fusion | None = None
        self._filtering = self._latest = self._executor
        self._closed = self._had_callbacks = False
        # Calls share the plan's memory, and run without the interpreter's lock.
        self._lock = threading.RLock()
        _plans.add(self)
        self.space, self.spectrum, self.comm = Side(self._space), Side(self._spectrum), self._communicator.callers_comm
        self.backend = backend.name
        self.engine = backend.engine_name
        self.gpu_count = backend.device_count()

    def __repr__(self) -> str:
        ranks = f"{self._communicator.size} rank{'s' * (self._communicator.size > 1)}"
        return (
            f"<{'closed ' * self._closed}distfft plan: {name_of(self.space.dtype)} {self.space.shape}, "
            f"axes {self._problem.axes}, {ranks}, back end {self.backend}>"
        )

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a plan cannot be pickled or copied, since it holds this rank's memory and communicator; "
            "keep the arguments of distfft.plan, and call it again where the plan is needed"
        )

    def forward(self, x: Any, out: Any = None, *, scale: float = 1.0, load: Any = None, store: Any = None) -> Any:
        """Transforms from the space side to the spectrum: load, transform, scale, store. Collective.

        Args:
            x: This rank's part of the input, with any strides and any dtype that converts safely. It may have
                a leading axis of fields, which the result then has too.
            out: Where the result goes; a new array by default. It may overlap `x`, which is otherwise left unchanged.
            scale: A real factor beside the norm, the same on all ranks.
            load: A callback for each element of the input, or a list with one or None for each brick.
            store: The same for the result.

        Returns:
            `out`, or the new array.
        """
        if type(x) is not ndarray and (apply := framework_of(x)):
            return apply(PlanCall(self, "forward", scale, load, store), x, out)
        return self._transform("forward", x, out, scale, load, store)

    def inverse(self, x: Any, out: Any = None, *, scale: float = 1.0, load: Any = None, store: Any = None) -> Any:
        """Transforms from the spectrum to the space side: load, transform, scale, store. Collective.

        Args:
            x: This rank's part of the spectrum, given as for `forward`.
            out: Where the result goes; a new array by default. It may overlap `x`, which is otherwise left unchanged.
            scale: A real factor beside the norm, the same on all ranks.
            load: A callback for each element of the spectrum, or a list with one or None for each brick.
            store: The same for the result.

        Returns:
            `out`, or the new array.
        """
        if type(x) is not ndarray and (apply := framework_of(x)):
            return apply(PlanCall(self, "inverse", scale, load, store), x, out)
        return self._transform("inverse", x, out, scale, load, store)

    def filter(self, x: Any, callback: Any, out: Any = None) -> Any:
        """Runs `forward`, a callback on each element of the spectrum, and `inverse`, as one. Collective.

        Args:
            x: This rank's part of the space side, given as for `forward`.
            callback: A function `(value, at, data)`, or a `Callback`.
            out: Where the result goes; a new array by default. It may overlap `x`.

        Returns:
            `out`, or the new array.
        """
        if type(x) is not ndarray and (apply := framework_of(x)):
            return apply(PlanCall(self, "filter", store=callback), x, out)
        return self._run_filter(x, callback, out)

    def adjoint(self, y: Any, out: Any = None, *, of: str = "forward") -> Any:
        """Applies the conjugate transpose of a transform, under the inner product `Re(vdot)`. Collective.

        Args:
            y: This rank's part of the side that the transform writes.
            out: Where the result goes; a new array by default.
            of: The transform: "forward" or "inverse".

        Returns:
            `out`, or the new array.
        """
        call = PlanCall.adjoint_of(self, of)
        return apply(call, y, out) if (apply := framework_of(y)) else call(y, out)

    def fuse(self, function: Callable[..., Any] | None = None, *, static: bool = False) -> Any:
        """Returns a function that gives what `function` does, from a few passes. It also serves as a decorator.

        Args:
            function: NumPy's elementwise operations round this plan's `forward`, `inverse` and `filter`, and the
                reductions of its sides. Its arguments and results are arrays and numbers, in tuples, lists or dicts.
            static: Promises that the control flow and the captured numbers do not change. The function is then traced
                once for each set of argument types, and not at every call.

        Returns:
            A collective function with the same arguments and `out`, and with a method `explain` that takes them too.

        Example:
            >>> square = fft.fuse(lambda y: fft.forward(fft.inverse(y) ** 2))
            >>> y = square(y, out=y)
        """
        # Late, so that other programs start sooner.
        from distfft.api.fused import Fused
        from distfft.api.fused_calls import Fusion

        if function is None:
            return partial(self.fuse, static=static)
        self._fusion = self._fusion or Fusion(self._context, self._space, self._spectrum)
        return Fused(self, self._fusion, function, bool(static))

    def execute(
        self,
        pack: Any,
        *,
        workspace: Any = None,
        overrides: Any = None,
        inverse: bool = False,
        scale: float = 1.0,
        load: Any = None,
        store: Any = None,
    ) -> None:
        """Transforms buffers that are bound by unique id. Nothing is written unless all ranks' checks pass. Collective.

        Args:
            pack: A mapping from the ids in `space.uids` and `spectrum.uids` to arrays, or to plain memory.
            workspace: `workspace_bytes` of memory, which a plan with `workspace="caller"` needs.
            overrides: A list of `Override`, or a mapping from ids to `(shape, strides)`, for this call alone.
            inverse: Whether to go from the spectrum to the space side.
            scale: As for `forward`.
            load: As for `forward`.
            store: As for `forward`.
        """
        direction: Direction = "inverse" if inverse else "forward"
        context, sides, factor = self._context, self._sides(direction), scale_from(scale)
        name = f"execute with inverse={bool(inverse)} and scale {factor} on {context.name}"
        with context.call(name), self._lock:
            with context.check_collectively(name):
                self._check_call(factor, scale)
                checked = Pack(pack, overrides, sides, self._problem)
            upper = self._least_on_all_ranks(checked.upper)
            if not self._executor.is_ready(direction):
                self._executor.make_ready(direction)
            with context.check_collectively(name):
                x, out = (checked.arrays(side, upper) for side in sides)
                self._take_workspace(workspace, checked)
                clipped = (side.clipped(upper) for side in sides)
                transform = recalled(
                    self._shortened,
                    (direction, upper),
                    lambda: Transform(self._executor, direction, next(clipped), next(clipped), upper),
                )
                run = transform.prepare(x, out, factor or 0.0, load, store)
            self._latest, self._had_callbacks = self._executor, load is not None or store is not None
            run()

    def callback_map(self, load: Any = None, store: Any = None, inverse: bool = False) -> dict[int, DeviceCallbacks]:
        """Returns this rank's callbacks by device, as a transform would use them. Collective.

        Args:
            load: As for `forward`.
            store: As for `forward`.
            inverse: Whether that transform is the inverse.
        """
        (source, target) = self._sides("inverse" if inverse else "forward")
        name = f"callback_map on {self._context.name}"
        with self._context.call(name), self._context.check_collectively(name):
            return callback_map(load, store, source.placed, target.placed, self._communicator.rank, self._backend.adopt)

    def explain(self) -> str:
        """Describes the stages, the engine and the transport, and this rank's traffic and memory."""
        return self._executor.explain()

    @property
    def workspace_bytes(self) -> int:
        """The memory that this rank needs beside the caller's arrays."""
        return self._executor.workspace_bytes

    @property
    def timings(self) -> dict[str, float]:
        """The seconds that this rank spent in each phase of the last transform."""
        return self._latest.timings()

    @property
    def transformed_by(self) -> str:
        """Whose distributed plan ran the last transform: "rocFFT" or "distfft"."""
        return self._latest.transformed_by

    @property
    def callbacks_by(self) -> str | None:
        """Who applied its callbacks: "rocFFT", "distfft" or "rocFFT and distfft". None if it had none."""
        return self._latest.callbacks_by or ("distfft" if self._had_callbacks else None)

    def buffer(self, size: int, device: int | None = None) -> Any:
        """Returns uninitialised bytes where this back end keeps its arrays, for `Side.view` or as a workspace.

        Args:
            size: How many.
            device: On which GPU; this rank's first by default.
        """
        device = self._context.capabilities.devices[0] if device is None else device
        count = self.gpu_count or math.inf
        if not (isinstance(size, Integral) and size >= 0 and isinstance(device, Integral) and 0 <= device < count):
            raise DistFFTError(f"cannot allocate {size!r} bytes on device {device!r}")
        return self._backend.empty((int(size),), np.dtype(np.uint8), (0,), int(device))

    def synchronize(self) -> None:
        """Waits until this rank's GPUs have finished the plan's work. Only timing needs this."""
        for executor in {self._executor, self._latest}:
            executor.synchronize()

    def close(self) -> None:
        """Frees the plan's memory, without communicating. Results stay valid."""
        with self._lock:
            self._closed, self._transforms, self._shortened, self._repeats = True, {}, {}, {}
            for executor in {self._executor, self._filtering}:
                executor.release()
            if self._fusion:
                self._fusion.release()
            self._backend.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _transform(
        self, direction: Direction, x: Any, out: Any, scale: Any, load: Any, store: Any, is_field: bool = False
    ) -> Any:
        """Repeats an earlier call if this one differs from it only in its addresses. A filter's callback is `store`."""
        if tracer := TRACER.get():
            return tracer.transform(self._sides(direction)[0], x, out, scale, load, store)
        key = None
        if type(scale) is float and type(load) in FIXED and type(store) in FIXED:
            facts, addresses = self._locate((x,) if out is None else (x, out))
            key = facts and (direction, scale, load, store, x is out, facts)
        repeat = self._repeats.get(key)
        if not repeat or not (out is None or repeat.replay.fits(repeat.packed, addresses)):
            return self._transform_anew(direction, x, out, scale, load, store, is_field, key)
        if not repeat.call:
            return self._repeat(repeat, x, out, addresses)
        with repeat.call:
            return self._repeat(repeat, x, out, addresses)

    def _repeat(self, repeat: Repeat, x: Any, out: Any, addresses: list[int]) -> Any:
        with self._lock:
            with repeat.check:
                if self._closed:
                    self._check_call()
                if out is None:
                    addresses.append(address_of(out := repeat.empty()))
                run = repeat.replay.prepare(repeat.packed, (x, out), addresses)
            self._latest, self._had_callbacks = self._executor, False
            run()
        return out

    def _transform_anew(
        self, direction: Direction, x: Any, out: Any, scale: Any, load: Any, store: Any, is_field: bool, key: Hashable
    ) -> Any:
        """Prepares, checks with the other ranks, and runs. With a key, it keeps the call for repeating."""
        factor = scale if type(scale) is float and scale - scale == 0 else scale_from(scale)
        name, call, check = self._spans(direction, factor)
        with call or self._lock, self._lock:
            if factor is None or not (transform := self._transforms.get(direction)):
                transform = self._first_transform(direction, name, factor, scale)
            if getattr(x, "ndim", None) != transform.source.plain_ndim and not is_field:
                one_field = partial(self._transform, direction, scale=scale, load=load, store=store, is_field=True)
                return field_by_field(one_field, transform.source, transform.target, x, out, name)
            with check:
                out = transform.target.empty() if out is None else out
                run = transform.prepare(x, out, factor or 0.0, load, store)
                if key and factor and (found := transform.repeatable(x, out, factor, load, store)):
                    recalled(
                        self._repeats, key, partial(Repeat, *found, transform.target.empty, call, check), KEPT_CALLS
                    )
            self._latest, self._had_callbacks = transform.executor, load is not None or store is not None
            run()
        return out

    def _run_filter(self, x: Any, callback: Any, out: Any) -> Any:
        if tracer := TRACER.get():
            return tracer.filter(self._space, x, callback, out)
        if not self._context.spec.four_step:
            return self._transform("filter", x, out, 1.0, None, callback)
        name = f"filter on {self._context.name}"
        with self._context.call(name), self._lock:
            with self._context.check_collectively(name):
                filter_callback(callback, self._space)
            spectrum = self._transform("forward", x, None, 1.0, None, callback)
            return self._transform("inverse", spectrum, out, 1.0, None, None)

    def _first_transform(self, direction: Direction, name: str, factor: float | None, scale: Any) -> Transform:
        with self._context.check_collectively(name):
            self._check_call(factor, scale)
            if self._executor.spec.borrows:
                raise DistFFTError(
                    "a filter needs a plan with its own workspace"
                    if direction == "filter"
                    else "this plan needs the caller's workspace; call execute(pack, workspace=...)"
                )
        executor = self._executor
        if direction == "filter":
            executor = self._filtering = filter_executor(executor, self._spectrum)
        if not executor.is_ready(direction):
            executor.make_ready(direction)
        with self._context.check_collectively(name):
            transform = (
                Filter(executor, self._space, self._spectrum)
                if direction == "filter"
                else Transform(executor, direction, *self._sides(direction), self._problem.padded_shape)
            )
        self._transforms[direction] = transform
        return transform

    def _sides(self, direction: Direction) -> tuple[LocalSide, LocalSide]:
        return (self._spectrum, self._space) if direction == "inverse" else (self._space, self._spectrum)

    def _check_call(self, factor: float | None = 1.0, scale: Any = 1.0) -> None:
        if self._closed:
            raise DistFFTError("the plan is closed")
        if factor is None:
            raise DistFFTError(f"scale must be a finite real number, not {scale!r}")

    def _least_on_all_ranks(self, shape: Shape) -> Shape:
        if self._communicator.size == 1 or len(self._problem.axes) == len(shape):
            return shape
        least = np.array(shape)
        wait([self._communicator.comm.Iallreduce(mpi().IN_PLACE, least, mpi().MIN)])
        return tuple(least.tolist())

    def _take_workspace(self, given: Any, pack: Pack) -> None:
        borrows = self._executor.spec.borrows
        if given is None:
            if borrows:
                raise DistFFTError(f"this plan needs the caller's workspace, of {self.workspace_bytes} bytes")
            return
        size, on_host = self.workspace_bytes, self.gpu_count is None
        memory = in_buffer("the workspace", self._backend.adopt(given), (size,), np.dtype(np.uint8), (1,))
        check_device("the workspace", memory, self._context.capabilities.devices[0])
        if not layout_of(memory).flags.writeable or (size and isinstance(memory, np.ndarray) != on_host):
            raise DistFFTError("the workspace must be writable, and where the back end computes; fft.buffer makes one")
        if borrows:
            if any(np.may_share_memory(layout_of(memory), layout_of(array)) for array in pack.used):
                raise DistFFTError("the workspace overlaps a buffer of the pack")
            self._executor.borrow(memory[-address_of(memory) % WORKSPACE_ALIGNMENT :])


def _spans(context: Context, direction: Direction, scale: float | None) -> tuple[str, Span | None, Span]:
    """Returns a call's name, and the communicator's spans for it."""
    # Adding zero drops its sign, which a cache would not tell apart.
    name = "filter" if direction == "filter" else f"{direction} with scale {None if scale is None else scale + 0.0}"
    name += f" on {context.name}"
    return name, *context.communicator.spans(name, context.timeout)


def _renew_locks() -> None:
    """A forked child has none of the threads that may have held them."""
    for plan in _plans:
        plan._lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_locks)
