"""`fft.space` and `fft.spectrum`: who holds what, and arrays to match."""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from distfft.api.arrays import as_input, by_planes, check_input, in_buffer
from distfft.api.bricks import LocalBrick, LocalSide
from distfft.errors import DistFFTError
from distfft.geometry.box import Box, Shape
from distfft.geometry.bricks import Brick
from distfft.geometry.dtypes import DType, computed_as, converted, converts_safely, name_of
from distfft.geometry.strides import lay_out
from distfft.transport.messages import Region, exchange


class Side:
    """The space or the spectrum of a plan, as this rank holds it.

    Where the rank's bricks were given as a list, whatever is per brick is a list. With `Fields`, there is one more
    level of lists round that, with an entry per field.

    Attributes:
        name: "space" or "spectrum".
        shape: The global array's shape.
        dtype: Its type.
        comm: The plan's communicator.
    """

    def __init__(self, local: LocalSide) -> None:
        self._local, self._context = local, local.context
        self.name, self.shape, self.dtype = local.name, local.shape, local.dtype
        self.comm = local.context.communicator.callers_comm
        self._fields = [Side(field) for field in local.fields()] if local.has_fields else None

    def __repr__(self) -> str:
        boxes = ", ".join(str(brick.box) for brick in self._local.bricks) or "nothing"
        return f"<{self._local.title}: {name_of(self.dtype)} {self.shape}, here {boxes}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a plan's side cannot be pickled or copied, since it belongs to this rank; keep its bricks")

    @property
    def fields(self) -> list["Side"]:
        """A side for each field. Without `Fields`, this one alone."""
        return list(self._fields or [self])

    @property
    def bricks(self) -> list[Any]:
        """This rank's bricks, each with its `slices` and `device`."""
        if self._fields:
            return [field.bricks for field in self._fields]
        return [Brick(brick.box.slices, brick.device) for brick in self._local.bricks]

    @property
    def slices(self) -> Any:
        """This rank's part of the whole array is `whole[slices]`."""
        return self._local.each(lambda brick: brick.box.slices)

    @property
    def uids(self) -> Any:
        """The bricks' unique ids in a variant pack."""
        return self._local.each(lambda brick: brick.uid)

    def empty(self) -> Any:
        """Returns a new array for this rank's part, aligned and ordered for speed."""
        return self._local.each(self._local.new_array)

    def view(self, memory: Any, strides: Any = None) -> Any:
        """Returns this rank's part as an array over the caller's memory.

        Args:
            memory: An array without gaps, such as `fft.buffer(size)`, or a `Planar` pair of them.
            strides: In elements. By default, those of `empty()`.
        """
        local = self._local
        steps = [None] * len(local.bricks) if strides is None else local.flat("strides", strides)

        def view(brick: LocalBrick, buffer: Any, given: Any) -> Any:
            def over(plane: Any, dtype: DType) -> Any:
                return view_of(local, brick, "a view's memory", plane, brick.box.shape, given, dtype)

            return by_planes(over, buffer, self.dtype)

        return local.nested(list(map(view, local.bricks, local.flat("memory", memory), steps)))

    def indices(self) -> Any:
        """Returns the global indices of this rank's part: an array for each axis, shaped to broadcast."""
        return self._local.each(lambda brick: _indices(brick.box))

    def frequencies(self) -> Any:
        """Returns the signed integer wave numbers, shaped like `indices()`. Other axes give the index."""

        def wave_numbers(brick: LocalBrick) -> tuple[NDArray[np.int64], ...]:
            axes = zip(_indices(brick.box), brick.place.negative_from, self.shape, strict=True)
            return tuple(np.where(index < first, index, index - length) for index, first, length in axes)

        return self._local.each(wave_numbers)

    def scatter(self, whole: Any) -> Any:
        """Hands each rank its part of rank 0's array. Collective.

        Args:
            whole: The global array, which only rank 0 needs. Floating-point values come in the side's dtype if they
                convert to it safely. Any others keep their own.
        """
        local, context, call = self._local, self._context, f"scatter on {self._local.title}"
        comm = context.communicator.comm
        with context.call(call):
            if self._fields:
                with context.check_collectively(call):
                    wholes = [None] * len(self._fields) if whole is None else local.by_field("the whole arrays", whole)
                return [field.scatter(each) for field, each in zip(self._fields, wholes, strict=True)]
            with context.check_collectively(call):
                whole = self._to_scatter(whole) if comm.rank == 0 else None
            dtype = comm.bcast(None if whole is None else whole.dtype)
            with context.check_collectively(call):
                arrays = [local.new_array(brick, dtype=dtype) for brick in local.bricks]
                hosts = [each if isinstance(each, np.ndarray) else np.empty(each.shape, dtype) for each in arrays]
            exchange(comm, self._regions_in(whole), _regions_of(hosts))
            with context.check_collectively(call):
                for array, host in zip(arrays, hosts, strict=True):
                    if array is not host:
                        array[...] = host
        return local.nested(arrays)

    def gather(self, local: Any) -> Any:
        """Returns the whole array on rank 0, and None elsewhere. Collective.

        Args:
            local: This rank's part, of any dtype. The result has the type that holds all ranks' values.
        """
        side, context, call = self._local, self._context, f"gather on {self._local.title}"
        comm = context.communicator.comm
        with context.call(call):
            if self._fields:
                with context.check_collectively(call):
                    parts = side.by_field("the local arrays", local)
                wholes = [field.gather(each) for field, each in zip(self._fields, parts, strict=True)]
                return wholes if comm.rank == 0 else None
            with context.check_collectively(call):
                arrays = side.arrays("the local array", local)
                side.check("the local array", arrays, writing=False, any_type=[brick.device for brick in side.bricks])
            dtypes = set.union(*comm.allgather({array.dtype for array in arrays if array.size}))
            with context.check_collectively(call):
                dtype = _movable(
                    dtypes.pop() if len(dtypes) == 1 else reduce(np.promote_types, map(computed_as, dtypes))
                )
                hosts = [converted(array, dtype) for array in arrays if array.size]
                whole = np.empty(self.shape, dtype) if comm.rank == 0 else None
            exchange(comm, _regions_of(hosts), self._regions_in(whole))
        return whole

    def _to_scatter(self, whole: Any) -> NDArray[Any]:
        array = as_input("the whole array", self._local.backend.adopt(whole))
        check_input("the whole array", array, self.shape, None)
        converts = computed_as(array.dtype).kind in "fc" and converts_safely(array.dtype, self.dtype)
        return converted(array, self.dtype if converts else _movable(array.dtype))

    def _regions_in(self, whole: NDArray[Any] | None) -> Iterator[Region]:
        if whole is not None:
            occupied = self._local.layouts[0].partition.occupied
            for row, owner in enumerate(occupied.owner.tolist()):
                yield Region.of(owner, whole[occupied.box(row).slices])


def local_side(side: Side) -> LocalSide:
    """The part of a side that is not public."""
    return side._local


def view_of(
    side: LocalSide, brick: LocalBrick, name: str, buffer: Any, shape: Shape, strides: Any, dtype: DType
) -> Any:
    """Returns an array of that shape over a dense buffer. `strides` are in elements, or None for the brick's own."""
    steps = lay_out(brick.box.shape, brick.order, 1, pad=False)[0] if strides is None else strides
    if len(steps) != len(shape):
        raise DistFFTError(f"{name} needs {len(shape)} strides, not {len(steps)}")
    return in_buffer(name, side.backend.adopt(buffer), shape, dtype, tuple(step * dtype.itemsize for step in steps))


def _movable(dtype: DType) -> DType:
    if dtype.hasobject or not dtype.itemsize:
        raise DistFFTError(f"an array of dtype {dtype} cannot be moved, since its values do not lie in it")
    return dtype


def _regions_of(arrays: Sequence[NDArray[Any]]) -> list[Region]:
    return [Region.of(0, array) for array in arrays if array.size]


def _indices(box: Box) -> tuple[NDArray[np.int64], ...]:
    return np.ix_(*(np.arange(low, high) for low, high in zip(box.lower, box.upper, strict=True)))
