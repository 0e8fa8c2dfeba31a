"""One direction of rocFFT's own distributed plan, on distfft's dense buffers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from distfft.callbacks.expression import Expression, Node, Place
from distfft.callbacks.forms import Function
from distfft.callbacks.tracing import trace
from distfft.geometry.box import Box, Shape, with_length
from distfft.geometry.dtypes import DType
from distfft.geometry.strides import lay_out
from distfft.gpu.arrays import DeviceArray
from distfft.gpu.backend import GpuBackend
from distfft.gpu.rocm.arrangement import Arrangement
from distfft.gpu.rocm.callback_functions import function_address
from distfft.gpu.rocm.rocfft import CallbackArrays, FieldBrick, RocfftPlan, rocfft
from distfft.gpu.vendor import Transform
from distfft.planner.problem import Problem
from distfft.transport.communicator import Communicator
from distfft.transport.mpi import mpi


class Buffer(NamedTuple):
    box: Box
    array: DeviceArray


Buffers = Mapping[int, Buffer]  # by worker


@dataclass(eq=False)
class DistributedPlan:
    problem: Problem
    arrangement: Arrangement
    inverse: bool
    sources: Buffers
    targets: Buffers
    backend: GpuBackend
    # rocFFT 7.2 goes on calling a plan's last callbacks when it is given none. So a plan gets both always, or never.
    for_callbacks: bool

    def __post_init__(self) -> None:
        self._devices = [buffer.array.storage.device for buffer in self.sources.values()]
        self._plan: RocfftPlan | None = None

    def create(self, comm: Any) -> None:
        """Collective over `comm`, which holds the ranks that have bricks, or is None for a lone one."""
        problem, arrangement = self.problem, self.arrangement
        batch, *lengths = arrangement.collapsed(Box.whole(problem.shape), problem.shape).shape
        real, double = problem.halved_axis is not None, problem.spectrum_dtype.itemsize == 16
        transform = Transform(tuple(lengths), batch, (), (), real, self.inverse, double, in_place=False)
        shapes = (problem.shape, problem.spectrum_shape)[:: -1 if self.inverse else 1]
        fields = [
            [self._brick(buffer, shape) for buffer in buffers.values()] if len(arrangement.space.owner) > 1 else []
            for buffers, shape in zip((self.sources, self.targets), shapes, strict=True)
        ]
        with self._devices[0]:
            self._plan = rocfft().plan_bricks(transform, fields[0], fields[1], comm and mpi()._addressof(comm))
        self._devices[0].when_dropped(self, self._plan.destroy)

    def _brick(self, buffer: Buffer, shape: Shape) -> FieldBrick:
        box = self.arrangement.collapsed(buffer.box, shape)
        return FieldBrick(box, lay_out(box.shape, tuple(range(len(box.shape))), 1, pad=False)[0], buffer.array.device)

    def runner(self, load: Expression | None = None, store: Expression | None = None) -> Callable[[], None]:
        """The callbacks go to rocFFT, as a function and data on each brick's device."""
        held: list[Any] = []
        callbacks = [
            self._callback_arrays(direction, expression or placeless(None, self.problem.dtype), buffers, held)
            if self.for_callbacks
            else None
            for direction, expression, buffers in (("load", load, self.sources), ("store", store, self.targets))
        ]
        sources, targets = ([buffer.array.address for buffer in side.values()] for side in (self.sources, self.targets))

        def run(_: object = held) -> None:
            if self._plan is None:
                return
            # rocFFT works in streams of its own.
            for device in self._devices:
                device.finish()
            with self._devices[0]:
                self._plan.run_bricks(sources, targets, callbacks[0], callbacks[1])
            for device in self._devices:
                device.finish_all_streams()

        return run

    def _callback_arrays(
        self, direction: str, expression: Expression, buffers: Buffers, held: list[Any]
    ) -> CallbackArrays:
        functions, data = [], []
        for _, array in buffers.values():
            device = array.storage.device
            parameters = self.backend.parameters(expression, device, held)
            held.append(self.backend.uploaded(np.frombuffer(parameters, np.uint8), device.number))
            functions.append(function_address(device, direction, tuple(expression.nodes)))
            data.append(held[-1].address)
        return functions, data

    def keep_hermitian_part(self, communicator: Communicator) -> None:
        """Collective. NumPy's inverse ignores the rest of the zero and Nyquist planes; rocFFT's does not."""
        axis, shape = self.arrangement.axes[-1], self.problem.spectrum_shape
        others = self.arrangement.axes[:-1]
        for mode in sorted({0, (shape[axis] - 1) * (self.problem.shape[axis] % 2 == 0)}):
            plane = np.zeros(with_length(shape, axis, 1), self.problem.spectrum_dtype)
            parts = [
                (
                    array[(slice(None),) * axis + (slice(mode - box.lower[axis], mode - box.lower[axis] + 1),)],
                    (*box.slices[:axis], slice(None), *box.slices[axis + 1 :]),
                )
                for box, array in self.sources.values()
                if box.lower[axis] <= mode < box.upper[axis]
            ]
            for part, place in parts:
                plane[place] = part.download()
            communicator.comm.Allreduce(mpi().IN_PLACE, plane)
            plane = (plane + np.roll(np.flip(plane, others), 1, others).conj()) / 2 if others else plane.real
            for part, place in parts:
                part.upload(plane[place])


def placeless(function: Function | None, dtype: DType, scale: float = 1.0) -> Expression:
    """For a function that ignores position, or for a scale alone."""
    expression = trace(function, None, Place(Box((), ()), 0, 1, (), ()), stored=dtype, computed=dtype, scale=scale)
    return expression or Expression([Node("value", dtype)])
