"""`fft.space` and `fft.spectrum`: who holds what, and arrays to match."""

import copy
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distfft.api.arrays import Array, check_device, check_disjoint, in_buffer, readable, writable
from distfft.api.context import Context
from distfft.api.planar import Interleaved, Planar
from distfft.callbacks.expression import Place
from distfft.errors import DistFFTError
from distfft.geometry.box import Box, Shape
from distfft.geometry.bricks import Brick
from distfft.geometry.dtypes import DType, computed_as, converted, name_of, part_of
from distfft.geometry.partition import Partition
from distfft.geometry.strides import Order, lay_out
from distfft.gpu.arrays import DeviceArray
from distfft.planner.steps import CallerBrick, SideName
from distfft.transport.messages import Region, exchange


@dataclass(frozen=True)
class Layout:
    """All ranks' boxes on one side, and how this rank holds its own."""

    partition: Partition
    devices: tuple[int, ...]
    workers: tuple[int, ...]
    listed: bool
    order: Order
    free: bool = False  # the route chose it


class Numbering(NamedTuple):
    """Where one field's bricks stand among all of a side's, and their first unique id."""

    field: int
    first: int
    total: int
    first_uid: int


# One brick's checked array.
Held = Array | Interleaved


def callers_arrays(bricks: Sequence[Held]) -> list[Array]:
    return [array for held in bricks for array in (held.planes if isinstance(held, Interleaved) else [held])]


class Side:
    """Where this rank's bricks were given as a list, every per-brick result is a list too."""

    def __init__(
        self,
        name: SideName,
        layout: Layout,
        numbering: Numbering,
        context: Context,
    ) -> None:
        communicator, problem, backend = context.communicator, context.spec.problem, context.spec.backend
        self.name, self.context, self._check_collectively = name, context, context.check_collectively
        self.layout, self.comm = layout, communicator.callers_comm
        self.shape = layout.partition.shape
        self.dtype = problem.stored(problem.dtype if name == "space" else problem.spectrum_dtype)
        self._title, self._communicator, self._backend = f"the {name} of {context.name}", communicator, backend
        boxes = layout.partition.boxes_of(communicator.rank)
        self.placed = list(zip(boxes, layout.devices, strict=True))
        self.own_uids = range(numbering.first_uid, numbering.first_uid + len(boxes))
        signed = set(problem.fourier_axes) - {problem.halved_axis if name == "spectrum" else None}
        self.negative_from = tuple((n + 1) // 2 if axis in signed else n for axis, n in enumerate(self.shape))
        self.places = [
            Place(box, number, numbering.total, self.shape, self.negative_from)
            for number, box in enumerate(boxes, numbering.first)
        ]
        # How the schedule names each brick that is not empty.
        counts: defaultdict[int, Iterator[int]] = defaultdict(itertools.count)
        self.scheduled = {
            number: CallerBrick(name, worker, numbering.field, next(counts[worker]))
            for number, worker in enumerate(layout.workers)
            if boxes[number].volume
        }

    @property
    def fields(self) -> list["Side"]:
        return [self]

    def clipped(self, upper: Shape) -> "Side":
        """As a transform of a shorter batch sees it."""
        side = copy.copy(self)
        side.places = [replace(place, box=place.box & Box.whole(upper)) for place in self.places]
        side.scheduled = {number: brick for number, brick in self.scheduled.items() if side.places[number].box.volume}
        return side

    def as_output(self) -> "Side":
        """As a filter's schedule names the space side that it writes."""
        side = copy.copy(self)
        side.scheduled = {number: replace(brick, side="spectrum") for number, brick in self.scheduled.items()}
        return side

    def __repr__(self) -> str:
        return (
            f"<{self._title}: {name_of(self.dtype)} {self.shape}, here {', '.join(str(box) for box, _ in self.placed)}>"
        )

    @property
    def bricks(self) -> list[Brick]:
        """This rank's bricks."""
        return [Brick(box.slices, device) for box, device in self.placed]

    @property
    def slices(self) -> Any:
        """This rank's part of the whole array is `whole[slices]`."""
        return self._each(lambda place: place.box.slices)

    @property
    def uids(self) -> Any:
        """The bricks' unique ids in a variant pack."""
        return self.shaped(list(self.own_uids))

    def empty(self) -> Any:
        """A new array for this rank's part."""
        return self.shaped([self.new_array(number, place.box.shape) for number, place in enumerate(self.places)])

    def new_array(self, number: int, shape: Shape) -> Any:
        return self._backend.empty(shape, self.dtype, self.layout.order, self.layout.devices[number])

    def view(self, memory: Any, strides: Any = None) -> Any:
        """This rank's part over a dense buffer, laid out as by `empty` or with `strides` in elements."""
        buffers = self.unlisted("memory", memory)
        steps = [None] * len(buffers) if strides is None else self.unlisted("strides", strides)
        bricks = enumerate(zip(buffers, self.places, steps, strict=True))
        return self.shaped(
            [self._over(buffer, n, place.box.shape, given, "a view's memory") for n, (buffer, place, given) in bricks]
        )

    def array_in(self, buffer: Any, number: int, shape: Shape, strides: Shape | None, name: str) -> Any:
        """A variant pack's buffer: an array of the brick's shape, or else plain memory."""
        if isinstance(buffer, Planar):
            return Planar(
                *(self._plane_in(plane, number, shape, strides, name) for plane in (buffer.real, buffer.imag))
            )
        return self._plane_in(buffer, number, shape, strides, name, whole=True)

    def _plane_in(
        self, buffer: Any, number: int, shape: Shape, strides: Shape | None, name: str, *, whole: bool = False
    ) -> Any:
        array, dtype = self._backend.adopt(buffer), self.dtype if whole else part_of(self.dtype)
        if (
            strides is None
            and isinstance(array, np.ndarray | DeviceArray)
            and array.shape in (shape, self.places[number].box.shape)
        ):
            return array[tuple(map(slice, shape))]
        if getattr(array, "dtype", dtype) not in (dtype, np.uint8):
            raise DistFFTError(
                f"{name} must be of the brick's shape, or hold {name_of(dtype)} or bytes, not {array.dtype}"
            )
        return self._over(array, number, shape, strides, name, dtype)

    def _over(self, buffer: Any, number: int, shape: Shape, strides: Any, name: str, dtype: DType | None = None) -> Any:
        if isinstance(buffer, Planar):
            return Planar(
                *(
                    self._over(plane, number, shape, strides, name, part_of(self.dtype))
                    for plane in (buffer.real, buffer.imag)
                )
            )
        dtype = self.dtype if dtype is None else dtype
        steps = (
            lay_out(self.places[number].box.shape, self.layout.order, 1, pad=False)[0] if strides is None else strides
        )
        if len(steps) != len(shape):
            raise DistFFTError(f"{name} needs {len(shape)} strides, not {len(steps)}")
        return in_buffer(
            name, self._backend.adopt(buffer), shape, dtype, tuple(step * dtype.itemsize for step in steps)
        )

    def indices(self) -> Any:
        """Global indices, as one array per axis, shaped to broadcast."""
        return self._each(lambda place: _indices(place.box))

    def frequencies(self) -> Any:
        """Signed integer wave numbers, shaped like `indices()`. A batch axis has its plain index."""

        def wave_numbers(place: Place) -> tuple[NDArray[np.int64], ...]:
            axes = zip(_indices(place.box), place.negative_from, self.shape, strict=True)
            return tuple(
                np.where(index < negative_from, index, index - length) for index, negative_from, length in axes
            )

        return self._each(wave_numbers)

    def scatter(self, whole: Any) -> Any:
        """Collective. Hands each rank its part of rank 0's array."""
        with self._check_collectively(f"scatter on {self._title}"):
            local = self.empty()
            arrays = self.unlisted("", local)
            landing = [
                array if isinstance(array, np.ndarray) else np.empty(array.shape, self.dtype) for array in arrays
            ]
            parts = []
            if self._communicator.rank == 0:
                whole = converted(
                    readable("the whole array", self._backend.adopt(whole), self.shape, self.dtype), self.dtype
                )
                parts = list(self._parts_of(whole))
        exchange(self._communicator.comm, parts, self._own_regions(landing))
        with self._check_collectively(f"scatter on {self._title}"):
            for array, values in zip(arrays, landing, strict=True):
                if array is not values:
                    array[...] = values
        return local

    def gather(self, local: Any) -> NDArray[Any] | None:
        """Collective. The whole array on rank 0, and None elsewhere."""
        with self._check_collectively(f"gather on {self._title}"):
            inputs = self.inputs("the local array", local)
            arrays = [converted(held.array if isinstance(held, Interleaved) else held, self.dtype) for held in inputs]
            whole = np.empty(self.shape, self.dtype) if self._communicator.rank == 0 else None
        exchange(self._communicator.comm, self._own_regions(arrays), [] if whole is None else self._parts_of(whole))
        return whole

    def inputs(self, name: str, given: Any, raw: Sequence[int] = ()) -> list[Held]:
        """The caller's arrays, one per brick, checked for reading. On the `raw` devices they may have any type."""
        inputs = self._checked(name, given, readable, raw)
        for held in inputs:
            if isinstance(held, Interleaved):
                held.join()
        return inputs

    def outputs(self, name: str, given: Any) -> list[Held]:
        """The caller's arrays, one per brick, checked for writing."""
        outputs = self._checked(name, given, writable, ())
        arrays = callers_arrays(outputs)
        if len(arrays) > 1:
            check_disjoint(name, arrays)
        return outputs

    def _checked(self, name: str, given: Any, check: Callable[..., Array], raw: Sequence[int]) -> list[Held]:
        held: list[Held] = []
        for number, (place, entry, device) in enumerate(
            zip(self.places, self.unlisted(name, given), self.layout.devices, strict=True)
        ):
            label, shape = f"{name}[{number}]" if self.layout.listed else name, place.box.shape
            if not isinstance(entry, Planar):
                held.append(
                    check(label, self._adopted(label, entry, device), shape, None if device in raw else self.dtype)
                )
            elif computed_as(self.dtype).kind != "c":
                raise DistFFTError(f"{label} is planar, but the {self.name} side is real")
            else:
                planes = (f"{label}.real", entry.real), (f"{label}.imag", entry.imag)
                real, imag = (
                    check(text, self._adopted(text, plane, device), shape, part_of(self.dtype))
                    for text, plane in planes
                )
                held.append(Interleaved((real, imag), self.new_array(number, shape)))
        return held

    def _adopted(self, label: str, given: Any, device: int) -> Any:
        array = self._backend.adopt(given)
        check_device(label, array, device)
        return array

    def unlisted(self, name: str, given: Any) -> Sequence[Any]:
        if not self.layout.listed:
            return [given]
        if not isinstance(given, list | tuple) or len(given) != len(self.places):
            got = f"{len(given)} entries" if isinstance(given, list | tuple) else f"type {type(given).__name__}"
            raise DistFFTError(f"{name} must be a list of {len(self.places)} arrays, one per brick, but has {got}")
        return given

    def _each(self, make: Callable[[Place], Any]) -> Any:
        return self.shaped([make(place) for place in self.places])

    def shaped(self, results: list[Any]) -> Any:
        return results if self.layout.listed else results[0]

    def _own_regions(self, arrays: Sequence[NDArray[Any]]) -> list[Region]:
        return [Region.of(0, array) for array in arrays if array.size]

    def _parts_of(self, whole: NDArray[Any]) -> Iterator[Region]:
        occupied = self.layout.partition.occupied
        for row, owner in enumerate(occupied.owner.tolist()):
            yield Region.of(owner, whole[occupied.box(row).slices])


def _indices(box: Box) -> tuple[NDArray[np.int64], ...]:
    return np.ix_(*(np.arange(low, high) for low, high in zip(box.lower, box.upper, strict=True)))
