"""A plan. A call prepares locally, agrees with the other ranks, then runs."""

import itertools
import math
import threading
from collections.abc import Hashable, Sequence
from numbers import Integral
from typing import Any, NamedTuple, Self

import numpy as np

from distfft.api.arguments import scale_from
from distfft.api.arrays import check_device, in_buffer
from distfft.api.backends import executor_for, schedule_executor
from distfft.api.binding import array_of, bind, placed, raw_devices, trace_call
from distfft.api.context import Context
from distfft.api.fields import FieldSides, Sides
from distfft.api.filtering import filter_bindings, filter_callback, is_free, with_free_spectrum
from distfft.api.packs import Pack, batch_upper
from distfft.api.planar import Interleaved
from distfft.api.repeats import CheckedArrays, keep
from distfft.api.side import Layout, Numbering, Side
from distfft.callbacks.cpp import CppCallback
from distfft.callbacks.device_map import DeviceCallbacks, callback_map
from distfft.callbacks.fingerprint import fingerprint
from distfft.errors import CallbackError, DistFFTError
from distfft.geometry.box import Shape
from distfft.gpu.arrays import layout_of
from distfft.gpu.rocm.plan_executor import RocfftExecutor
from distfft.gpu.spans import address_of
from distfft.planner.steps import SideName
from distfft.runtime.executor import Action, Bindings, Executor
from distfft.runtime.four_step import LongLineExecutor
from distfft.runtime.specification import WORKSPACE_ALIGNMENT


class _Bound(NamedTuple):
    """A call whose arrays have been checked."""

    bindings: Bindings
    closing: list[Action]


class Plan:
    """Made by `distfft.plan`. Transforms and `callback_map` are collective; the rest is local."""

    def __init__(self, context: Context, layouts: Sequence[Sequence[Layout]], has_fields: bool) -> None:
        """Collective."""
        self._context, self._communicator, self._check_collectively, self._name = (
            context,
            context.communicator,
            context.check_collectively,
            context.name,
        )
        self._executor = executor_for(context.spec, context.communicator, context.capabilities)
        self._filtering: Executor | None = None
        self._backend = backend = context.spec.backend
        self._problem, self._device = context.spec.problem, context.capabilities.devices[0]
        self._closed, self.comm = False, context.communicator.callers_comm
        self._checked: dict[Hashable, CheckedArrays] = {}
        self._workspace: Any = None
        # Calls share the plan's memory, and run without the interpreter's lock.
        self._lock = threading.RLock()
        self.space: Any = self._side("space", layouts[0], has_fields, 0)
        self.spectrum: Any = self._side("spectrum", layouts[1], has_fields, len(placed(self.space)))
        self.backend, self.engine, self.gpu_count = backend.name, backend.engine_name, backend.device_count()

    def _side(self, name: SideName, layouts: Sequence[Layout], has_fields: bool, first_uid: int) -> Sides:
        starts = list(itertools.accumulate((len(layout.devices) for layout in layouts), initial=0))
        fields = [
            Side(name, layout, Numbering(field, start, starts[-1], first_uid + start), self._context)
            for field, (layout, start) in enumerate(zip(layouts, starts, strict=False))
        ]
        return FieldSides(fields, self._check_collectively) if has_fields else fields[0]

    def forward(self, x: Any, out: Any = None, *, scale: float = 1.0, load: Any = None, store: Any = None) -> Any:
        """Space to spectrum: load, transform, scale, store. `out` may overlap `x`; otherwise `x` is unchanged."""
        return self._transform(False, x, out, scale, load, store, None)

    def inverse(self, x: Any, out: Any = None, *, scale: float = 1.0, load: Any = None, store: Any = None) -> Any:
        """Spectrum to space, with the same arguments as `forward`."""
        return self._transform(True, x, out, scale, load, store, None)

    def filter(self, x: Any, callback: Any, out: Any = None) -> Any:
        """Forward, the callback on each element of the spectrum, inverse. `out` may overlap `x`."""
        call = f"filter on {self._name}"
        if isinstance(self._executor, LongLineExecutor):
            with self._check_collectively(call):
                filter_callback(callback, self._executor.spec)
            return self.inverse(self.forward(x, store=callback), out)
        with self._context.call(call), self._lock:
            executor = self._filtering or self._start_filtering(call)
            with self._check_collectively(call):
                out = self.space.empty() if out is None else out
                bindings = filter_bindings(executor.spec, self.space, self.spectrum, x, callback, out)
                actions = executor.prepare_filter(bindings)
            executor.run(actions)
        return out

    def _start_filtering(self, call: str) -> Executor:
        executor = self._executor
        with self._check_collectively(call):
            self._check_open()
            if executor.spec.borrows:
                raise DistFFTError("a filter needs a plan with its own workspace")
        if not is_free(self.spectrum):
            executor = schedule_executor(
                with_free_spectrum(executor.spec), self._communicator, self._context.capabilities
            )
        elif isinstance(executor, RocfftExecutor):
            executor = schedule_executor(executor.spec, self._communicator, self._context.capabilities)
        if not executor.is_ready(False):
            executor.make_ready(False)
        self._filtering = executor
        return executor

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
        """A transform on buffers that `pack` gives by unique id. Nothing is written unless all ranks' checks pass."""
        communicator, call, sides = (
            self._communicator,
            f"execute with inverse={inverse} on {self._name}",
            self._sides(inverse),
        )
        with self._context.call(call), self._lock:
            with self._check_collectively(call):
                self._check_open()
                checked = Pack(pack, overrides, sides, self._problem.axes)
            upper = batch_upper(self._problem.shape, communicator.comm.allgather(checked.batch_ends))
            if self._executor.spec.borrows and not self._executor.is_ready(inverse):
                self._executor.make_ready(inverse)
            with self._check_collectively(call):
                x, out = (checked.arrays(side, upper) for side in sides)
                self._take_workspace(workspace)
            self._transform(inverse, x, out, scale, load, store, upper)

    def callback_map(self, load: Any = None, store: Any = None, inverse: bool = False) -> dict[int, DeviceCallbacks]:
        """This rank's callbacks by device, as a transform with these arguments would use them."""
        with self._check_collectively(f"callback_map on {self._name}"):
            return self._callback_map(load, store, inverse)

    def explain(self) -> str:
        """The stages, the engine and the transport, and this rank's traffic and memory."""
        return self._executor.explain()

    @property
    def workspace_bytes(self) -> int:
        """The memory that this rank needs beside the caller's arrays."""
        return self._executor.workspace_bytes

    @property
    def timings(self) -> dict[str, float]:
        """The seconds that this rank spent in each phase of the last transform."""
        return self._executor.timings()

    def buffer(self, size: int, device: int | None = None) -> Any:
        """That many uninitialised bytes where this back end keeps its arrays, for `space.view` and `spectrum.view`."""
        device, count = self._device if device is None else device, self.gpu_count
        if not (
            isinstance(size, Integral)
            and size >= 0
            and isinstance(device, Integral)
            and 0 <= device < (count or math.inf)
        ):
            raise DistFFTError(f"cannot allocate {size!r} bytes on device {device!r}")
        return self._backend.empty((int(size),), np.dtype(np.uint8), (0,), int(device))

    def synchronize(self) -> None:
        """Waits until this rank's GPUs have finished the plan's work. Only timing needs this."""
        self._executor.synchronize()

    def close(self) -> None:
        """Frees the plan's memory. Results stay valid."""
        with self._lock:
            self._closed = True
            self._checked.clear()
            self._workspace = None
            self._executor.release()
            if self._filtering:
                self._filtering.release()
                self._filtering = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _sides(self, inverse: bool) -> tuple[Sides, Sides]:
        return (self.spectrum, self.space) if inverse else (self.space, self.spectrum)

    def _check_open(self) -> None:
        if self._closed:
            raise DistFFTError("the plan is closed")

    def _callback_map(self, load: Any, store: Any, inverse: bool) -> dict[int, DeviceCallbacks]:
        source, target = self._sides(inverse)
        return callback_map(load, store, placed(source), placed(target), self._communicator.rank, self._backend.adopt)

    def _take_workspace(self, given: Any) -> None:
        borrows, size = self._executor.spec.borrows, self.workspace_bytes
        if given is None:
            if borrows:
                raise DistFFTError(f"this plan needs the caller's workspace, of {size} bytes")
            return
        memory = in_buffer("the workspace", self._backend.adopt(given), (size,), np.dtype(np.uint8), (1,))
        check_device("the workspace", memory, self._device)
        if not layout_of(memory).flags.writeable or (
            size and isinstance(memory, np.ndarray) != (self.gpu_count is None)
        ):
            raise DistFFTError("the workspace must be writable, and where the back end computes; fft.buffer makes one")
        memory = memory[-address_of(memory) % WORKSPACE_ALIGNMENT :]
        if borrows and (self._workspace is None or address_of(memory) != address_of(self._workspace)):
            self._checked.clear()
            self._workspace = None
            self._executor.borrow(memory)
            self._workspace = memory

    def _transform(
        self, inverse: bool, x: Any, out: Any, scale: Any, load: Any, store: Any, upper: Shape | None
    ) -> Any:
        """`upper` comes from `execute`."""
        executor, factor = self._executor, scale_from(scale)
        call = f"{'inverse' if inverse else 'forward'} with scale {factor} on {self._name}"
        with self._context.call(call), self._lock:
            with self._check_collectively(call):
                self._check_open()
                if factor is None:
                    raise DistFFTError(f"scale must be a finite real number, not {scale!r}")
                if upper is None and executor.spec.borrows:
                    raise DistFFTError("this plan needs the caller's workspace; call execute(pack, workspace=...)")
                out, upper = self._sides(inverse)[1].empty() if out is None else out, upper or self._problem.shape
                prepared = self._prepare(inverse, x, out, factor, load, store, upper)
            if isinstance(prepared, _Bound):
                executor.make_ready(inverse)
                with self._check_collectively(call):
                    prepared = executor.prepare(inverse, prepared.bindings, upper) + prepared.closing
            executor.run(prepared)
        return out

    def _prepare(
        self, inverse: bool, x: Any, out: Any, scale: float, load: Any, store: Any, upper: Shape
    ) -> list[Action] | _Bound:
        """Stops at the bindings if the plan has no memory yet."""
        key = (
            self._backend.signature(x),
            self._backend.signature(out),
            inverse,
            scale,
            upper,
            isinstance(load, CppCallback),
        )
        checked, fingerprints = self._checked.get(key), (fingerprint(load), fingerprint(store))
        if checked and (actions := checked.untraced(fingerprints)):
            return actions
        source, target = (
            side if upper == self._problem.shape else side.clipped(upper) for side in self._sides(inverse)
        )
        callbacks, scale = self._callback_map(load, store, inverse), scale * self._problem.norm_factor(inverse)
        traced = trace_call(source, [checked.dtype], target, callbacks, scale, self.backend) if checked else None
        if checked and traced is not None and (actions := checked.alike(fingerprints, traced)):
            return actions
        outputs, inputs = target.outputs("out", out), source.inputs("x", x, raw_devices(callbacks))
        if callbacks and any(isinstance(held, Interleaved) for held in inputs + outputs):
            raise CallbackError("callbacks cannot be used with planar data, as in rocFFT")
        types = [array_of(held).dtype for held in inputs]
        traced = trace_call(source, types, target, callbacks, scale, self.backend) if traced is None else traced
        bindings = bind(source, inputs, target, outputs, traced)
        if self._workspace is not None and any(
            np.may_share_memory(layout_of(self._workspace), layout_of(each.array)) for each in bindings.values()
        ):
            raise DistFFTError("the workspace overlaps a buffer of the pack")
        closing = [Action("copies", held.split) for held in outputs if isinstance(held, Interleaved)]
        # Actions know only addresses, so private copies of the arrays must live until the last.
        closing.append(Action(None, bindings.clear))
        if not self._executor.is_ready(inverse):
            return _Bound(bindings, closing)
        given = bindings.copy()
        actions = self._executor.prepare(inverse, bindings, upper)
        direct = (
            key[0]
            and key[1]
            # Only a C++ callback may be given any type, so such arrays are remembered under a key of their own.
            and (key[-1] or not raw_devices(callbacks))
            and all(bindings[brick] is binding for brick, binding in given.items())
        )
        if direct and (again := self._executor.for_repeating(actions, bindings)):
            checked = checked or keep(self._checked, key, CheckedArrays(types[0]))
            checked.remember(again, traced, fingerprints)
        return actions + closing
