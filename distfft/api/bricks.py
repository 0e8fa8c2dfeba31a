"""This rank's bricks on one side of a plan, and the checks on the caller's arrays for them."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distfft.api.arrays import Planar, as_input, as_output, check_device, check_input, check_output
from distfft.array_libraries import in_device_memory
from distfft.callbacks.device_map import by_device
from distfft.callbacks.expression import Place
from distfft.errors import CallbackError, DistFFTError
from distfft.fusion.active import TRACER
from distfft.geometry.box import Box, Shape
from distfft.geometry.dtypes import computed_as, part_of, planes_of
from distfft.geometry.partition import Partition
from distfft.geometry.rulers import Ruler
from distfft.geometry.strides import Order
from distfft.planner.steps import Operand, SideName
from distfft.runtime.executor import Executor
from distfft.runtime.memory import allocator
from distfft.runtime.specification import Capabilities, PlanSpec
from distfft.transport.communicator import Communicator


class Context(NamedTuple):
    """Where a plan runs: what its sides, and anything made from them, need of it."""

    name: str
    spec: PlanSpec
    communicator: Communicator
    capabilities: Capabilities
    timeout: float
    # By a brick's uid: the bounds of the latest shell sum, and the shell of each mode.
    shells: dict[int, tuple[bytes, NDArray[Any]]]

    def call(self, name: str) -> AbstractContextManager[None]:
        """Spans a collective call that a fused function cannot make."""
        if TRACER.get():
            raise CallbackError(f"{name} cannot be fused; make that call outside the function")
        return self.communicator.call(name, self.timeout)

    def check_collectively(self, name: str) -> AbstractContextManager[None]:
        return self.communicator.check_collectively(name, self.timeout)

    def executor(self, spec: PlanSpec) -> Executor:
        """Returns an executor for other steps on the same ranks and devices. Collective."""
        return spec.backend.executor(replace(spec, auxiliary=True), self.communicator, self.capabilities)


@dataclass(frozen=True)
class Layout:
    """All ranks' boxes for one field on one side, and how this rank holds its own."""

    partition: Partition
    devices: tuple[int, ...]
    workers: tuple[int, ...]
    listed: bool  # the caller gives and gets lists of arrays
    order: Order
    free: bool = False  # the route chose it


class LocalBrick(NamedTuple):
    """One of this rank's bricks."""

    place: Place
    device: int
    order: Order
    operand: Operand | None  # how the schedule names it, unless it is empty
    uid: int
    label: str  # its place in the caller's nested lists, such as "[0][2]"

    @property
    def box(self) -> Box:
        return self.place.box

    def indices(self) -> tuple[NDArray[np.int64], ...]:
        return np.ix_(*map(np.arange, self.box.lower, self.box.upper))

    def frequencies(self) -> tuple[NDArray[np.int64], ...]:
        axes = zip(self.indices(), self.place.negative_from, self.place.lengths, strict=True)
        return tuple(np.where(index < first, index, index - length) for index, first, length in axes)

    def coordinates(self) -> tuple[NDArray[Any], ...]:
        return tuple(map(Ruler.measure, self.place.rulers.x, self.indices()))

    def wavenumbers(self) -> tuple[NDArray[Any], ...]:
        return tuple(map(Ruler.measure, self.place.rulers.k, self.frequencies()))


class LocalSide:
    """The bricks of all fields in one flat list, which the caller nests by field and by brick."""

    def __init__(
        self,
        name: SideName,
        context: Context,
        layouts: Sequence[Layout],
        has_fields: bool,
        bricks: Sequence[LocalBrick],
    ) -> None:
        self.name, self.context, self.layouts, self.has_fields, self.bricks = name, context, layouts, has_fields, bricks
        problem, self.backend = context.spec.problem, context.spec.backend
        self.shape = layouts[0].partition.shape
        self.dtype = problem.stored(problem.dtype if name == "space" else problem.spectrum_dtype)
        self.computed_as = computed_as(self.dtype)
        self.title = f"the {name} of {context.name}"
        self.is_single = not has_fields and not layouts[0].listed
        self.is_free = all(layout.free for layout in layouts)  # the planner has chosen its bricks
        self.shapes = [brick.box.shape for brick in bricks]
        self.placed = [(brick.box, brick.device) for brick in bricks]

    @classmethod
    def of(
        cls, name: SideName, context: Context, layouts: Sequence[Layout], has_fields: bool, first_uid: int
    ) -> "LocalSide":
        """Returns a plan's side, with its bricks' unique ids counted from `first_uid`."""
        shape, total = layouts[0].partition.shape, sum(len(layout.devices) for layout in layouts)
        negative_from = context.spec.problem.negative_from(name == "spectrum")
        bricks = list[LocalBrick]()
        for field, layout in enumerate(layouts):
            counts: defaultdict[int, Iterator[int]] = defaultdict(itertools.count)
            boxes = layout.partition.boxes_of(context.spec.rank)
            for number, (box, device, worker) in enumerate(zip(boxes, layout.devices, layout.workers, strict=True)):
                operand = Operand(name, worker, field, next(counts[worker])) if box.volume else None
                place = Place(box, len(bricks), total, shape, negative_from, context.spec.problem.rulers)
                label = f"[{field}]" * has_fields + f"[{number}]" * layout.listed
                bricks.append(LocalBrick(place, device, layout.order, operand, first_uid + len(bricks), label))
        return cls(name, context, layouts, has_fields, bricks)

    @cached_property
    def has_idle_ranks(self) -> bool:
        """Whether some rank has no brick at all, not even an empty one."""
        owners = np.concatenate([layout.partition.owner for layout in self.layouts])
        return len(np.unique(owners)) < self.context.communicator.size

    @cached_property
    def plain_ndim(self) -> int:
        """The number of axes that shows an array to be a single field, or -1 if a rank has no array to tell by."""
        return -1 if self.has_idle_ranks else len(self.shape)

    def fields(self) -> list["LocalSide"]:
        bricks = iter(self.bricks)
        return [
            LocalSide(self.name, self.context, [layout], False, list(itertools.islice(bricks, len(layout.devices))))
            for layout in self.layouts
        ]

    def clipped(self, upper: Shape) -> "LocalSide":
        """The side as a transform of a shorter batch sees it."""
        bricks = [brick._replace(place=replace(brick.place, box=brick.box & Box.whole(upper))) for brick in self.bricks]
        return LocalSide(self.name, self.context, self.layouts, self.has_fields, bricks)

    def flat(self, name: str, given: Any) -> list[Any]:
        """Returns what the caller gave for each brick."""
        if self.is_single:
            return [given]
        fields = self.by_field(name, given) if self.has_fields else [given]
        return [
            entry
            for field, (layout, each) in enumerate(zip(self.layouts, fields, strict=True))
            for entry in (
                _listed(name + f"[{field}]" * self.has_fields, each, len(layout.devices), "of {} arrays, one per brick")
                if layout.listed
                else [each]
            )
        ]

    def by_field(self, name: str, given: Any) -> Sequence[Any]:
        return _listed(name, given, len(self.layouts), "with an entry for each of {} fields")

    def nested(self, entries: Sequence[Any]) -> Any:
        """The opposite of `flat`."""
        if self.is_single:
            return entries[0]
        rest = iter(entries)
        fields = [
            list(itertools.islice(rest, len(each.devices))) if each.listed else next(rest) for each in self.layouts
        ]
        return fields if self.has_fields else fields[0]

    def each(self, make: Callable[[LocalBrick], Any]) -> Any:
        return self.nested(list(map(make, self.bricks)))

    @cached_property
    def empty(self) -> Callable[[], Any]:
        """Makes a new array for each brick, nested."""
        if self.backend.device_count() is None:  # without the back end's own calls, which a short line would feel
            makers = [allocator(each.box.shape, self.dtype, each.order) for each in self.bricks]
        else:
            makers = [
                partial(self.backend.empty, each.box.shape, self.dtype, each.order, each.device) for each in self.bricks
            ]
        return makers[0] if self.is_single else lambda: self.nested([make() for make in makers])

    def new_array(self, brick: LocalBrick, shape: Shape | None = None, dtype: Any = None) -> Any:
        return self.backend.empty(
            shape or brick.box.shape, self.dtype if dtype is None else dtype, brick.order, brick.device
        )

    def new_stack(self, brick: LocalBrick, fields: int, dtype: Any = None) -> Any:
        """Returns an array with a leading axis, in which each field lies as a new array would."""
        order = (0, *(axis + 1 for axis in brick.order))
        return self.new_array(brick._replace(order=order), (fields, *brick.box.shape), dtype)

    def weights(self, brick: LocalBrick) -> NDArray[Any]:
        """Returns how many modes of the full spectrum each stored one stands for, shaped to broadcast."""
        problem = self.context.spec.problem
        real = part_of(problem.dtype)
        if self.name == "space" or problem.halved_axis is None:
            return np.ones((1,) * len(self.shape), real)
        index, length = brick.indices()[problem.halved_axis], problem.operations[0].length
        return np.where((index == 0) | (2 * index == length), 1, 2).astype(real)

    def arrays(self, name: str, given: Any, splits: list[Callable[[], None]] | None = None) -> list[Any]:
        """Returns a host or device array for each brick, not yet checked. They are outputs if `splits` is given.

        Planar data passes through an interleaved array, and `splits` gets what must then copy an output back.
        """
        arrays = self.flat(name, given)
        for number, entry in enumerate(arrays):
            if type(entry) is not np.ndarray or entry.dtype.isbuiltin != 1:
                label = name + self.bricks[number].label
                if isinstance(entry, Planar):
                    arrays[number] = self._interleaved(label, entry, self.bricks[number], splits)
                elif in_device_memory(adopted := self.backend.adopt(entry)):
                    arrays[number] = adopted
                else:
                    arrays[number] = (as_input if splits is None else as_output)(label, adopted)
        return arrays

    def callbacks(self, direction: str, given: Any) -> dict[int, tuple[Any, Any]]:
        """Returns each device's function and data, from a load or store in any of its forms."""
        return by_device(direction, given, self.placed, self.context.spec.rank, self.backend.adopt)

    def check(self, name: str, arrays: Sequence[Any], *, writing: bool, any_type: Sequence[int] = ()) -> None:
        """Checks all that an array's signature covers. On the devices in `any_type`, an input may have any type."""
        for brick, array in zip(self.bricks, arrays, strict=True):
            label, shape = name + brick.label, brick.box.shape
            if array.shape == self.shape != shape:
                raise DistFFTError(
                    f"{label} is the whole array, but this rank holds only {brick.box} of it, of shape {shape}; "
                    f"pass whole[fft.{self.name}.slices], or use fft.{self.name}.scatter"
                )
            check_device(label, array, brick.device)
            if writing:
                check_output(label, array, shape, self.dtype)
            else:
                check_input(label, array, shape, None if brick.device in any_type else self.dtype)

    def _interleaved(self, label: str, planar: Planar, brick: LocalBrick, splits: list[Any] | None) -> Any:
        if self.computed_as.kind != "c":
            raise DistFFTError(f"{label} is planar, but the {self.name} side is real")
        convert, check = (as_input, check_input) if splits is None else (as_output, check_output)
        array = self.new_array(brick)
        for name, part in zip(("real", "imag"), planes_of(array), strict=True):
            plane = convert(f"{label}.{name}", self.backend.adopt(getattr(planar, name)))
            check_device(f"{label}.{name}", plane, brick.device)
            check(f"{label}.{name}", plane, brick.box.shape, part_of(self.dtype))
            if splits is None:
                part[...] = plane
            else:
                splits.append(partial(plane.__setitem__, ..., part))
        return array


def _listed(name: str, given: Any, count: int, wanted: str) -> Sequence[Any]:
    if not isinstance(given, list | tuple) or len(given) != count:
        got = f"{len(given)} entries" if isinstance(given, list | tuple) else f"type {type(given).__name__}"
        raise DistFFTError(f"{name} must be a list {wanted.format(count)}, but has {got}")
    return given
