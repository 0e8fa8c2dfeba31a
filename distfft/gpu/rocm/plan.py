"""One direction of rocFFT's own distributed plan, on distfft's dense buffers, and its check on known data."""

import math
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distfft.callbacks.expression import Expression
from distfft.errors import DistFFTError
from distfft.geometry.box import Box, Shape
from distfft.geometry.dtypes import DType
from distfft.geometry.strides import c_strides
from distfft.gpu.arrays import DeviceArray
from distfft.gpu.backend import GpuBackend
from distfft.gpu.device import Device
from distfft.gpu.kernels.expressions import MOST_INLINE_BYTES, pack_values
from distfft.gpu.launching import DeviceFunction
from distfft.gpu.memory import Block
from distfft.gpu.rocm.bricks import Arrangement
from distfft.gpu.rocm.callbacks import LOADING_KERNEL, SYMBOL, callback_source, placeless, with_address
from distfft.gpu.rocm.hip import hip_runtime
from distfft.gpu.rocm.hiprtc import SPIRV
from distfft.gpu.rocm.rocfft import CallbackArrays, Execution, FieldBrick, RocfftPlan, rocfft
from distfft.gpu.vendor import DEFAULT_STREAM, Transform, compiled
from distfft.planner.problem import Problem
from distfft.recent import recalled
from distfft.transport.mpi import mpi

# rocFFT's versions from which callback arrays list a rank's own bricks, and each device may need a work buffer.
LOCAL_CALLBACKS_FROM, WORK_ON_EACH_DEVICE_FROM = (1, 0, 37), (1, 0, 38)
# In units of the precision times log2 of the number of points, relative to the largest element.
CHECK_LIMIT = 10
CHECK_PORTION = 2**20

CallbackForm = Literal["pointers", "JIT"]


class Buffer(NamedTuple):
    box: Box
    array: DeviceArray


Buffers = Mapping[int, Buffer]  # by worker


@dataclass(eq=False)
class DistributedPlan:
    """rocFFT's plan as one rank has it. A rank without bricks has none, and does nothing."""

    problem: Problem
    arrangement: Arrangement
    inverse: bool
    sources: Buffers
    targets: Buffers
    backend: GpuBackend
    # rocFFT 7.2 goes on calling a plan's last pointers when it is given none. So a plan gets both always, or never.
    form: CallbackForm | None

    def __post_init__(self) -> None:
        self._devices = [buffer.array.storage.device for buffer in self.sources.values()]
        self._plan: RocfftPlan | None = None
        self._work: list[Block] = []
        self._bitcode: dict[str, tuple[str, bytes]] = {}
        self._functions: dict[Any, DeviceFunction] = {}
        self._entries, self._first_entry = len(self._devices), 0  # of a callback array

    def compile(self, callbacks: Sequence[Expression | None]) -> None:
        """Compiles the load and store callbacks, if this is a JIT plan."""
        self._bitcode = {
            name: (SYMBOL.format(name), compiled(hip_runtime().compiler, callback_source(name, each.nodes), SPIRV))
            for name, each in zip(("load", "store"), callbacks, strict=False)
            if each and self.form == "JIT" and self.sources
        }

    def create(self, comm: Any) -> None:
        """Collective over `comm`, which holds the ranks that have bricks, or is None for a lone one."""
        if not self.sources:
            return
        problem, arrangement, library = self.problem, self.arrangement, rocfft()
        batch, *lengths = arrangement.collapsed(Box.whole(problem.shape), problem.shape).shape
        real, double = problem.halved_axis is not None, problem.spectrum_dtype.itemsize == 16
        transform = Transform(tuple(lengths), batch, (), (), real, self.inverse, double, in_place=False)
        shapes = (problem.shape, problem.spectrum_shape)[:: -1 if self.inverse else 1]
        fields = [
            [self._brick(buffer, shape) for buffer in buffers.values()] if arrangement.has_fields else []
            for buffers, shape in zip((self.sources, self.targets), shapes, strict=True)
        ]
        with self._devices[0]:
            plan = library.plan_bricks(transform, fields[0], fields[1], comm and mpi()._addressof(comm), self._bitcode)
        self._devices[0].when_dropped(self, plan.destroy)
        if comm and library.version < LOCAL_CALLBACKS_FROM:
            # It reads an entry for every rank's brick, and skips the null ones.
            self._entries, self._first_entry = comm.size, comm.rank
        if library.version >= WORK_ON_EACH_DEVICE_FROM or not arrangement.has_fields:
            for device in self._devices:
                with device:
                    size = plan.work_bytes_here()
                self._work += [self.backend.pool.allocate(device, size)] if size else []
        self._plan = plan

    def _brick(self, buffer: Buffer, shape: Shape) -> FieldBrick:
        box = self.arrangement.collapsed(buffer.box, shape)
        return FieldBrick(box, c_strides(box.shape), buffer.array.device)

    def runner(
        self, handed: Sequence[Expression | None], own: Sequence[Mapping[int, Expression]] = ({}, {})
    ) -> Callable[[], None]:
        """Prepares a run in which rocFFT gets this load and store, as a function and data on each brick's device.

        `own` has the expressions of each side by worker, whose addresses a pointer callback needs.
        """
        held: list[Any] = []
        callbacks: dict[str, CallbackArrays] = {}
        for name, common, mine, buffers in zip(
            ("load", "store"), handed, own, (self.sources, self.targets), strict=True
        ):
            if buffers and (common or self.form == "pointers"):
                expressions = [
                    with_address(common, mine, worker) if common else placeless(None, array.dtype)
                    for worker, (_, array) in buffers.items()
                ]
                callbacks[name] = self._callback_arrays(name, expressions, held)
        sources, targets = ([buffer.array.address for buffer in side.values()] for side in (self.sources, self.targets))
        execution = Execution(
            sources, targets, callbacks, [(each.device, each.address, each.size) for each in self._work]
        )

        def run(_: object = held) -> None:
            if self._plan is None:
                return
            # rocFFT works in streams of its own.
            for device in self._devices:
                device.finish()
            with self._devices[0]:
                self._plan.execute(execution)
            for device in self._devices:
                device.finish_all_streams()

        return run

    def _callback_arrays(self, name: str, expressions: Sequence[Expression], held: list[Any]) -> CallbackArrays:
        functions, data = [0] * self._entries, [0] * self._entries
        for entry, (device, expression) in enumerate(zip(self._devices, expressions, strict=True), self._first_entry):
            data[entry] = self._parameters(expression, device, held)
            if self.form == "pointers":
                source = callback_source(name, expression.nodes)
                held.append(
                    recalled(
                        self._functions,
                        (device, source),
                        partial(DeviceFunction, device, source, SYMBOL.format(name)),
                        64,
                    )
                )
                functions[entry] = held[-1].address
        return CallbackArrays(functions if self.form == "pointers" else None, data)

    def _parameters(self, expression: Expression, device: Device, held: list[Any]) -> int:
        """Puts an expression's parameters on the device, and returns their address. `held` gets the memory."""

        def uploaded(values: NDArray[Any]) -> DeviceArray:
            held.append(self.backend.uploaded(values, device.number))
            return held[-1]

        values = pack_values(expression.constants, list(map(uploaded, expression.tables)))
        if len(values) > MOST_INLINE_BYTES:
            values = struct.pack("2q", uploaded(np.frombuffer(values, np.uint8)).address, 0)
        return uploaded(np.frombuffer(values, np.uint8)).address

    def loader(self, common: Expression, own: Mapping[int, Expression]) -> Callable[[NDArray[Any]], NDArray[Any]]:
        """Returns what applies this load callback to values on the host. The rank must have a brick."""
        device, held = self._devices[0], list[Any]()
        kernel = device.kernel(callback_source("load", common.nodes, LOADING_KERNEL))
        data = self._parameters(with_address(common, own, next(iter(self.sources))), device, held)

        def load(values: NDArray[Any], _: object = held) -> NDArray[Any]:
            array = self.backend.uploaded(values, device.number)
            with device as runtime:
                launch = runtime.launcher(kernel.handle, -(-values.size // 64), 64, 0, DEFAULT_STREAM)
                launch(struct.pack("3q", array.address, data, values.size))
            return array.download()

        return load


def probes(dtypes: Sequence[DType]) -> tuple[Expression, Expression]:
    """Returns the load and store callbacks with which a plan is checked."""
    return placeless(_double, dtypes[0]), placeless(_add_one, dtypes[1])


class Check:
    """Runs a plan on a product of vectors, which transforms vector by vector. `callbacks` are `probes`, or None."""

    def __init__(self, plan: DistributedPlan, callbacks: Sequence[Expression | None]) -> None:
        self._plan, self._callbacks = plan, callbacks
        self._given, self._expected = _known_vectors(plan.problem, plan.arrangement.axes, plan.inverse)

    def prepare(self) -> None:
        for box, array in self._plan.sources.values():
            for part, values in _portions(array, box, self._given, self._plan.arrangement):
                part.upload(values)
        for _, array in self._plan.targets.values():
            array[...] = np.nan
        self._run = self._plan.runner(self._callbacks)

    def run(self) -> None:
        self._run()

    def verify(self) -> None:
        problem = self._plan.problem
        factor = 1 + bool(self._callbacks[0])
        addend = bool(self._callbacks[1])
        epsilon = np.finfo(problem.dtype).eps * math.log2(math.prod(problem.shape))
        limit = CHECK_LIMIT * epsilon * (math.prod(np.abs(vector).max() for vector in self._expected) + addend)
        for box, array in self._plan.targets.values():
            for part, values in _portions(array, box, self._expected, self._plan.arrangement):
                if not np.abs(part.download() - (factor * values + addend)).max() <= limit:
                    raise DistFFTError("rocFFT's own plan gave a wrong result on known data")


def _double(value: Any, at: Any, data: Any) -> Any:
    return 2 * value


def _add_one(value: Any, at: Any, data: Any) -> Any:
    return value + 1


def _known_vectors(problem: Problem, axes: Shape, inverse: bool) -> tuple[list[NDArray[Any]], list[NDArray[Any]]]:
    """Returns a vector per axis for the input, and for the output. The space side's are nowhere small."""
    rng, real = np.random.default_rng(0), problem.halved_axis is not None
    spaces, spectra = [], []
    for axis, length in enumerate(problem.shape):
        vector = rng.uniform(0.5, 1, length) * (
            rng.choice([-1, 1], length) if real else np.exp(7j * rng.random(length))
        )
        transform = np.fft.rfft if axis == problem.halved_axis else np.fft.fft
        spectra.append(transform(vector) / math.sqrt(length) if axis in axes else vector)
        spaces.append(vector * math.sqrt(length) ** (1 if inverse else -1) if axis in axes else vector)
    return (spectra, spaces) if inverse else (spaces, spectra)


def _portions(
    array: DeviceArray, box: Box, vectors: Sequence[NDArray[Any]], arrangement: Arrangement
) -> Iterator[tuple[DeviceArray, NDArray[Any]]]:
    """Yields parts of the array with the product's values there, small enough for the host."""
    axis = next((axis for axis in arrangement.order if box.shape[axis] > 1), 0)
    step = max(1, CHECK_PORTION * box.shape[axis] // box.volume)
    for start in range(0, box.shape[axis], step):
        key = (slice(None),) * axis + (slice(start, start + step),)
        factors = np.ix_(*(vector[span] for vector, span in zip(vectors, box.slices, strict=True)))
        yield array[key], reduce(np.multiply, (f[key] if n == axis else f for n, f in enumerate(factors)))
