"""`fft.space` and `fft.spectrum`: who holds what, and arrays to match."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from distfft.api.arguments import NUMBER_DTYPES, dtype_from, integers_from, natural_from
from distfft.api.arrays import as_input, by_planes, check_input, in_buffer
from distfft.api.bricks import LocalBrick, LocalSide
from distfft.api.reductions import reduced, shell_sum
from distfft.errors import DistFFTError
from distfft.fusion.active import TRACER
from distfft.geometry.box import Box, Shape
from distfft.geometry.bricks import Brick
from distfft.geometry.dtypes import DType, computed_as, converted, converts_safely, name_of, parts_in
from distfft.geometry.noise import fill_random, normal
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

    @property
    def local_shape(self) -> Any:
        """The shape of this rank's part."""
        return self._local.each(lambda brick: brick.box.shape)

    def empty(self, dtype: Any = None, *, fields: int | None = None) -> Any:
        """Returns a new array for this rank's part, aligned and ordered for speed, where the back end computes.

        Args:
            dtype: Any type of number; the side's by default.
            fields: The length of a leading axis, such as 3 for a vector; none by default.
        """
        return self.zeros(dtype, fields=fields) if TRACER.get() else self._local.nested(self._new_arrays(dtype, fields))

    def zeros(self, dtype: Any = None, *, fields: int | None = None) -> Any:
        """Returns a new array of zeros for this rank's part.

        Args:
            dtype: As for `empty`.
            fields: As for `empty`.
        """
        if tracer := TRACER.get():
            return tracer.zeros(self._local, dtype, fields)
        arrays = self._new_arrays(dtype, fields)
        for array in arrays:
            array[...] = np.zeros((), array.dtype)
        return self._local.nested(arrays)

    def random(self, seed: int, *, fields: int | None = None) -> Any:
        """Returns this rank's part of standard normal values that depend only on the seed and the global index.

        The parts of a complex value have the variance 1/2 each.

        Args:
            seed: From 0 to 2^64 - 1.
            fields: The length of a leading axis of independent fields; none by default.
        """
        seed, arrays = natural_from("seed", seed, 64), self._new_arrays(None, fields)
        leading, deviation = () if fields is None else (int(fields),), parts_in(self.dtype) ** -0.5
        for brick, array in zip(self._local.bricks, arrays, strict=True):
            host = array if isinstance(array, np.ndarray) else np.empty(array.shape, array.dtype)
            part = Box.whole(leading).slices + brick.box.slices
            fill_random(host, part, leading + self.shape, seed, lambda counters: deviation * normal(counters))
            if host is not array:
                array[...] = host
        return self._local.nested(arrays)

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
        return self._fixed(LocalBrick.indices)

    def frequencies(self) -> Any:
        """Returns the signed integer wave numbers, shaped like `indices()`. Other axes give the index."""
        return self._fixed(LocalBrick.frequencies)

    def coordinates(self) -> Any:
        """Returns the positions in the plan's `box`, shaped like `indices()`, in the precision of the plan.

        A cosine or sine axis has the grid that its kind implies, and a batch axis gives the index.
        """
        return self._fixed(LocalBrick.coordinates)

    def wavenumbers(self) -> Any:
        """Returns the angular wave numbers in the plan's `box`, shaped like `indices()`, in the precision of the plan.

        A cosine or sine axis has those of its basis functions, and a batch axis has zeros.
        """
        return self._fixed(LocalBrick.wavenumbers)

    def weights(self) -> Any:
        """Returns 2 where a stored mode also stands for its omitted partner and 1 elsewhere, shaped to broadcast."""
        return self._fixed(self._local.weights)

    def sum(self, a: Any) -> Any:
        """Returns the sum over all ranks, accumulated in double, as the same Python number on each. Collective.

        Args:
            a: This rank's part, or anything that broadcasts to it. Leading axes and `Fields` are summed too.
        """
        return reduced(self._local, "sum", a)

    def max(self, a: Any) -> Any:
        """Returns the largest value on any rank, or NaN if there is one, as the same float on each. Collective.

        Args:
            a: Real values, as for `sum`.
        """
        return reduced(self._local, "max", a)

    def min(self, a: Any) -> Any:
        """Returns the smallest value on any rank, or NaN if there is one, as the same float on each. Collective.

        Args:
            a: Real values, as for `sum`.
        """
        return reduced(self._local, "min", a)

    def shell_sum(self, a: Any, edges: Any) -> Any:
        """Returns `np.histogram(abs(k), edges, weights=a * weights())[0]` over all ranks, in double. Collective.

        Args:
            a: As for `sum`.
            edges: The ascending bounds of the shells, in the units of `wavenumbers()`; the same on all ranks.
        """
        return shell_sum(self._local, a, edges)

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

    def _fixed(self, make: Callable[[LocalBrick], Any]) -> Any:
        """Returns arrays that are the same at every call, which a fused function may therefore keep."""
        return tracer.constants(self._local, make) if (tracer := TRACER.get()) else self._local.each(make)

    def _new_arrays(self, dtype: Any, fields: Any) -> list[Any]:
        local, dtype = self._local, None if dtype is None else dtype_from(dtype, NUMBER_DTYPES)
        if fields is None:
            return [local.new_array(brick, dtype=dtype) for brick in local.bricks]
        count = natural_from("fields", fields, 32)
        return [local.new_stack(brick, count, dtype) for brick in local.bricks]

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
    if strides is None:
        strides, _ = lay_out(brick.box.shape, brick.order, 1, pad=False)
    steps = integers_from("strides", strides)
    if len(steps) != len(shape) or min(steps) < 0:
        raise DistFFTError(f"{name} needs {len(shape)} strides, none of them negative, not {steps}")
    return in_buffer(name, side.backend.adopt(buffer), shape, dtype, tuple(step * dtype.itemsize for step in steps))


def _movable(dtype: DType) -> DType:
    if dtype.hasobject or not dtype.itemsize:
        raise DistFFTError(f"an array of dtype {dtype} cannot be moved, since its values do not lie in it")
    return dtype


def _regions_of(arrays: Sequence[NDArray[Any]]) -> list[Region]:
    return [Region.of(0, array) for array in arrays if array.size]
