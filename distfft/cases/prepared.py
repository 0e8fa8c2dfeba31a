"""A case set up on one rank: its input, its arrays as the case lays them out, and its callbacks."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import distfft
from distfft import CallbackConflictError, CaseError, Plan, Planar, Side
from distfft.cases.callbacks import Array, CaseCallbacks, PlacedBrick, span
from distfft.cases.case import ArithmeticCallback, Case, CaseBrick, CaseSide, CppCallback
from distfft.cases.memory import shortage
from distfft.files.conversion import convert
from distfft.files.reading import open_array
from distfft.geometry.box import Shape
from distfft.geometry.noise import fill_random, uniform
from distfft.geometry.portions import Slices, extents
from distfft.geometry.strides import elements_overlap


class BufferKey(NamedTuple):
    device: int | None
    brick: int  # its number on this rank
    plane: int


def input_values(case: Case, part: Slices, array: Array | None = None) -> Array:
    """A part of the case's input, in its precision; written into `array` if there is one."""
    if array is None:
        array = np.empty(extents(part), case.dtype(spectral=case.inverse))
    if not case.input.file:
        return _random_values(case.input_shape, case.seed, _amplitude(case), part, array)
    with open_array(case.input.file) as stored:
        stored.check_fits(case.input_shape, array.dtype)
        stored.read_into(array, part)
    if case.validate != "none" and not np.isfinite(distfft.from_half(array)).all():
        raise CaseError(f"{case.input.file.path} holds NaN or infinite values, so no result can be validated")
    return array


def _amplitude(case: Case) -> float:
    """Sizes the input so that the output is of order 1 before the store callback, which cannot then drown it."""
    loads = [callback for callback in case.input.callbacks if isinstance(callback, ArithmeticCallback)]
    powers = {"multiply": 1, "divide": -1}
    gain = case.gain * max((abs(load.scalar) ** powers[load.op] for load in loads if load.op in powers), default=1)
    # An added constant sets the output's size by itself, and must not drown the input either.
    offsets = [abs(load.scalar) for load in loads if load.op not in powers]
    largest = float(np.finfo({"double": "d", "single": "f", "half": "e"}[case.precision]).max)
    return min(max([4 / gain if gain else 1, *offsets]), largest)


def _random_values(shape: Shape, seed: int, amplitude: float, part: Slices, array: Array) -> Array:
    fill_random(array, part, shape, seed, lambda counters: amplitude * (uniform(counters) - 0.5))
    return array


def _nan_values(part: Slices, array: Array) -> Array:
    array[...] = convert(np.full(1, np.nan if array.dtype.kind == "f" else complex(np.nan, np.nan)), array.dtype)
    return array


class LocalArrays:
    """This rank's arrays of a case's input or output."""

    def __init__(self, side: Side, described: CaseSide, direction: str, rank: int, devices: int | None) -> None:
        self.side, self._described = side, described
        self._listed = isinstance(side.slices, list)
        self.arrays: list[Any] = []
        # The library splits each brick that names no device.
        self._own: list[CaseBrick] = [
            brick
            for brick in described.bricks or ()
            if brick.rank == rank
            for _ in range(devices if devices and brick.device is None else 1)
        ]
        self._shapes = [extents(brick.slices) for brick in side.bricks]
        self._strides = [brick.stride for brick in self._own] or [None] * len(self._shapes)
        self._offsets = described.plane_offsets
        self._itemsize = side.dtype.itemsize // len(self._offsets)
        for brick, placed, shape in zip(self._own, side.bricks, self._shapes, strict=False):
            if brick.callback and described.callback:
                raise CallbackConflictError(
                    f"Conflicting {direction} callbacks for device {placed.device} on rank {rank}: "
                    f"the whole side has one, and so has the brick at {brick.where}"
                )
            # The library lets an input repeat its elements, but here the input is written too.
            if brick.stride and elements_overlap(shape, brick.stride):
                raise CaseError(f"{brick.where}: the stride puts several elements in the same place")

    @property
    def sizes(self) -> dict[BufferKey, int]:
        """The bytes of each buffer."""
        bricks = enumerate(zip(self.side.bricks, self._shapes, self._strides, strict=True))
        return {
            BufferKey(brick.device, number, plane): (offset + span(shape, stride)) * self._itemsize
            for number, (brick, shape, stride) in bricks
            for plane, offset in enumerate(self._offsets)
        }

    def lay_out(self, buffers: dict[BufferKey, Any]) -> None:
        """Makes the arrays as views of the buffers, which have at least `sizes`."""
        planes = [buffers[key][self._offsets[key.plane] * self._itemsize :] for key in self.sizes]
        own = list(map(Planar, planes[::2], planes[1::2])) if self._described.planar else planes
        self.arrays = self.side.view(own, self._strides) if self._listed else [self.side.view(own[0], self._strides[0])]

    def fill(self, values_of: Callable[[Slices, Array], Array]) -> None:
        """Sets the arrays by a function that fills a host array for a brick."""
        for array, brick, shape in zip(self.arrays, self.side.bricks, self._shapes, strict=True):
            host = values_of(brick.slices, array if isinstance(array, np.ndarray) else np.empty(shape, self.side.dtype))
            if isinstance(array, Planar):
                wide = distfft.from_half(host)
                array.real[...], array.imag[...] = wide.real, wide.imag
            elif array is not host:
                array[...] = host

    @property
    def argument(self) -> Any:
        """The arrays as a transform takes them."""
        return self.arrays if self._listed else self.arrays[0]

    @property
    def pack(self) -> dict[int, Any]:
        """The arrays as `execute` takes them."""
        return dict(zip(self.side.uids if self._listed else [self.side.uids], self.arrays, strict=True))

    def callback_argument(self, callbacks: CaseCallbacks, direction: str, *, undo: bool) -> Any:
        """The `load` or `store` of a transform."""
        if any(brick.callback for brick in self._own):
            return [callbacks.make(brick.callback, direction, self.side, undo=undo) for brick in self._own]
        return callbacks.make(self._described.callback, direction, self.side, undo=undo)

    @property
    def bricks(self) -> list[PlacedBrick]:
        """The bricks, with callbacks taken from the case and not from the library's map, which validation checks."""
        placed = self.side.bricks
        by_device = {at.device: brick.callback for brick, at in zip(self._own, placed, strict=False) if brick.callback}
        arrays = [array.real if isinstance(array, Planar) else array for array in self.arrays]
        return [
            PlacedBrick(
                brick.slices,
                tuple(step // array.itemsize for step in array.strides),
                by_device.get(brick.device, self._described.callback),
            )
            for brick, array in zip(placed, arrays, strict=True)
        ]


class PreparedCase:
    """A plan with a case's arrays and callbacks, ready to run. All its methods are collective."""

    def __init__(self, case: Case, fft: Plan, callbacks: CaseCallbacks, *, reserve_on_root: int = 0) -> None:
        """Allocates and fills the arrays. `lacking_on_root` says why rank 0 cannot spare `reserve_on_root` bytes."""
        self.case, self.fft, self.callbacks, self.comm = case, fft, callbacks, fft.comm
        source, target = (fft.spectrum, fft.space) if case.inverse else (fft.space, fft.spectrum)
        # Only a store in C++ can read what the output held before.
        self.store_reads_output = any(isinstance(callback, CppCallback) for callback in case.output.callbacks)
        with distfft.together(self.comm):
            self.input = LocalArrays(source, case.input, "load", self.comm.rank, case.devices)
            self.output = LocalArrays(target, case.output, "store", self.comm.rank, case.devices)
            self._arguments = {undo: self._callback_arguments(undo) for undo in {False, case.round_trip}}
        groups = [Counter(self.input.sizes), Counter(self.output.sizes)]
        if case.placement == "in_place":  # an input and an output brick of the same number and device share a buffer
            groups = [Counter({key: max(groups[0][key], groups[1][key]) for key in (*groups[0], *groups[1])})]
        self.lacking_on_root = self._check_memory(sum(group.total() for group in groups), reserve_on_root)
        with distfft.together(self.comm):
            buffers = [{key: fft.buffer(size, key.device) for key, size in group.items()} for group in groups]
            for buffer in (buffer for group in buffers for buffer in group.values()):
                buffer[...] = 0xFF  # a NaN, so an element that the transform fails to write cannot pass
            self._workspace = fft.buffer(fft.workspace_bytes) if case.workspace == "caller" else None
            self.input.lay_out(buffers[0])
            self.output.lay_out(buffers[-1])
            if self.store_reads_output:
                self.output.fill(partial(_random_values, case.output_shape, case.seed + 1, 2))
        self.fill_input()

    def _check_memory(self, buffer_bytes: int, reserve_on_root: int) -> str | None:
        """Raises if the case does not fit. Returns why rank 0 cannot spare the reserve too, or None."""
        case, comm = self.case, self.comm
        # A GPU refuses what does not fit, but the host may promise it and then kill the process.
        needed = buffer_bytes + self.fft.workspace_bytes if self.fft.backend == "cpu" else 0
        if lacking := shortage(comm, needed):
            raise CaseError(f"{case.where}: {lacking}; use more nodes")
        lacking = shortage(comm, needed + reserve_on_root * (comm.rank == 0)) if reserve_on_root else None
        if lacking and case.validate == "gather":
            advice = "gathering on rank 0 takes much of that; use `validate: distributed`"
            raise CaseError(f"{case.where}: {lacking}; {advice}")
        return lacking

    def _callback_arguments(self, undo: bool) -> dict[str, Any]:
        source, target = (self.output, self.input) if undo else (self.input, self.output)
        return {
            "load": source.callback_argument(self.callbacks, "load", undo=undo),
            "store": target.callback_argument(self.callbacks, "store", undo=undo),
        }

    def fill_input(self) -> None:
        with distfft.together(self.comm):
            self.input.fill(partial(input_values, self.case))

    def transform(self) -> None:
        self._run(self.case, self.input, self.output, **self._arguments[False])

    def transform_without_store(self) -> None:
        """Starts again from the input."""
        with distfft.together(self.comm):
            self.output.fill(_nan_values)
        self.fill_input()
        self._run(self.case, self.input, self.output, load=self._arguments[False]["load"])

    def undo(self) -> None:
        """Takes the output back into the input's arrays."""
        with distfft.together(self.comm):
            if self.case.placement != "in_place":
                self.input.fill(_nan_values)
        self._run(self.case.opposite(), self.output, self.input, **self._arguments[True])

    def _run(self, case: Case, source: LocalArrays, target: LocalArrays, **callbacks: Any) -> None:
        if self._workspace is None:
            transform = self.fft.inverse if case.inverse else self.fft.forward
            transform(source.argument, target.argument, scale=case.scale, **callbacks)
        else:
            pack = source.pack | target.pack
            self.fft.execute(pack, workspace=self._workspace, inverse=case.inverse, scale=case.scale, **callbacks)
        self.fft.synchronize()
