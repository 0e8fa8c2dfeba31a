"""The plan: a transform and its inverse."""

import math
from collections.abc import Callable, Hashable
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np
from numpy import ndarray

from distfft.api.arguments import natural_from
from distfft.api.bricks import Context, Layout, LocalSide
from distfft.api.dispatcher import Dispatcher
from distfft.api.plan_calls import AdjointParts, PlanCall, QuickCalls
from distfft.api.side import Side
from distfft.callbacks.device_map import DeviceCallbacks, callback_map
from distfft.errors import DistFFTError
from distfft.frameworks import framework_of
from distfft.geometry.dtypes import name_of
from distfft.planner.steps import Direction

if TYPE_CHECKING:
    from distfft.api.fused_programs import Fusion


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
        self._dispatcher = Dispatcher(context, self._executor, self._space, self._spectrum)
        self._shortcuts = self._dispatcher.shortcuts
        self._adjoints: dict[bool, AdjointParts] = {}  # by whether they are the inverse's
        self._quick_calls: dict[Hashable, QuickCalls | None] = {}
        self._fusion: Fusion | None = None
        self.space, self.spectrum, self.comm = Side(self._space), Side(self._spectrum), self._communicator.callers_comm
        self.backend = backend.name
        self.engine = backend.engine_name
        self.gpu_count = backend.device_count()

    def __repr__(self) -> str:
        ranks = f"{self._communicator.size} rank{'s' * (self._communicator.size > 1)}"
        return (
            f"<{'closed ' * self._dispatcher.is_closed}distfft plan: {name_of(self.space.dtype)} {self.space.shape}, "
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
        is_plain = load is store is None and type(scale) is float and type(x) in self._shortcuts.types
        if is_plain and (result := self._shortcuts.run(("forward", scale, None, None), x, out)) is not None:
            return result
        if type(x) is not ndarray and (apply := framework_of(x, out)):
            return apply(PlanCall(self, "forward", scale, load, store), x, out)
        return self._dispatcher.transform("forward", x, out, scale, load, store)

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
        is_plain = load is store is None and type(scale) is float and type(x) in self._shortcuts.types
        if is_plain and (result := self._shortcuts.run(("inverse", scale, None, None), x, out)) is not None:
            return result
        if type(x) is not ndarray and (apply := framework_of(x, out)):
            return apply(PlanCall(self, "inverse", scale, load, store), x, out)
        return self._dispatcher.transform("inverse", x, out, scale, load, store)

    def filter(self, x: Any, callback: Any, out: Any = None) -> Any:
        """Runs `forward`, a callback on each element of the spectrum, and `inverse`, as one. Collective.

        Args:
            x: This rank's part of the space side, given as for `forward`.
            callback: A function `(value, at, data)`, or a `Callback`.
            out: Where the result goes; a new array by default. It may overlap `x`.

        Returns:
            `out`, or the new array.
        """
        if type(x) is not ndarray and (apply := framework_of(x, out)):
            return apply(PlanCall(self, "filter", store=callback), x, out)
        return self._dispatcher.filter(x, callback, out)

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
        return apply(call, y, out) if (apply := framework_of(y, out)) else call(y, out)

    def fuse(self, function: Callable[..., Any] | None = None, *, static: bool = False) -> Any:
        """Returns a function that gives what `function` does, from a few passes. It also serves as a decorator.

        Args:
            function: NumPy's elementwise operations round this plan's `forward`, `inverse` and `filter`, and the
                reductions of its sides. Its arguments and results are arrays and numbers, in tuples, lists or dicts.
            static: Promises that the control flow and the captured numbers do not change. The function is then traced
                once for each set of argument types. Otherwise it is traced whenever it might do something else.

        Returns:
            A collective function with the same arguments and `out`, and with a method `explain` that takes them too.

        Example:
            >>> square = fft.fuse(lambda y: fft.forward(fft.inverse(y) ** 2))
            >>> y = square(y, out=y)
        """
        # Late, so that other programs start sooner.
        from distfft.api.fused import Fused
        from distfft.api.fused_programs import Fusion

        if function is None:
            return partial(self.fuse, static=static)
        self._fusion = self._fusion or Fusion(self._context, self._space, self._spectrum)
        return Fused(self._dispatcher, self._fusion, function, bool(static))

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
        self._dispatcher.execute(self._direction(inverse), pack, workspace, overrides, scale, load, store)

    def callback_map(self, load: Any = None, store: Any = None, inverse: bool = False) -> dict[int, DeviceCallbacks]:
        """Returns this rank's callbacks by device, as a transform would use them. Collective.

        Args:
            load: As for `forward`.
            store: As for `forward`.
            inverse: Whether that transform is the inverse.
        """
        source, target = self._dispatcher.sides(self._direction(inverse))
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
        return self._dispatcher.calls.last[0].timings()

    @property
    def transformed_by(self) -> str:
        """Whose distributed plan ran the last transform: "rocFFT" or "distfft"."""
        return self._dispatcher.calls.last[0].transformed_by

    @property
    def callbacks_by(self) -> str | None:
        """Who applied its callbacks: "rocFFT", "distfft" or "rocFFT and distfft". None if it had none."""
        executor, had_callbacks = self._dispatcher.calls.last
        return executor.callbacks_by or ("distfft" if had_callbacks else None)

    def buffer(self, size: int, device: int | None = None) -> Any:
        """Returns uninitialised bytes where this back end keeps its arrays, for `Side.view` or as a workspace.

        Args:
            size: How many.
            device: On which GPU; this rank's first by default.
        """
        device = self._context.capabilities.devices[0] if device is None else device
        count = self.gpu_count or math.inf
        if not (isinstance(device, Integral) and 0 <= device < count):
            raise DistFFTError(f"cannot allocate {size!r} bytes on device {device!r}")
        return self._backend.empty((natural_from("size", size, 62),), np.dtype(np.uint8), (0,), int(device))

    def synchronize(self) -> None:
        """Waits until this rank's GPUs have finished the plan's work. Only timing needs this."""
        for executor in {self._executor, self._dispatcher.calls.last[0]}:
            executor.synchronize()

    def close(self) -> None:
        """Frees the plan's memory, without communicating. Results stay valid."""
        with self._dispatcher.calls.lock:
            self._dispatcher.close()
            self._context.shells.clear()
            if self._fusion:
                self._fusion.release()
            self._backend.release()

    def _direction(self, inverse: Any) -> Direction:
        try:
            return "inverse" if inverse else "forward"
        except Exception:
            with self._context.check_collectively(f"a call with inverse= on {self._context.name}"):
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
