"""Variant packs: buffers by unique id, with another batch or other strides for one call."""

import itertools
import operator
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from distfft.api.arrays import Array, by_planes, check_device, in_buffer, is_array
from distfft.api.bricks import Context, LocalBrick, LocalSide
from distfft.api.side import view_of
from distfft.array_libraries import in_device_memory
from distfft.errors import DistFFTError
from distfft.geometry.box import Box, Shape, with_length
from distfft.geometry.dtypes import DType, name_of
from distfft.planner.problem import Problem
from distfft.runtime.executor import Executor
from distfft.runtime.memory import address_of, layout_of
from distfft.runtime.specification import WORKSPACE_ALIGNMENT


@dataclass(frozen=True)
class Override:
    """Changes one buffer of a variant pack, for one call.

    Args:
        uid: The buffer's unique id.
        shape: Its shape, with a batch axis perhaps shorter. None keeps the brick's.
        strides: Its strides in elements. None keeps those of `empty()`.
    """

    uid: int
    shape: Sequence[int] | None = None
    strides: Sequence[int] | None = None


class Pack:
    """A variant pack, checked against the plan as far as one rank can."""

    def __init__(self, buffers: Any, overrides: Any, sides: Sequence[LocalSide], problem: Problem) -> None:
        self._bricks = {brick.uid: brick for side in sides for brick in side.bricks}
        self._whole = problem.padded_shape
        self.upper = self._whole  # where this rank's overrides end the batch
        self._used: list[Array] = []
        if not isinstance(buffers, Mapping):
            raise DistFFTError(f"a variant pack maps unique ids to buffers; got {type(buffers).__name__}")
        self._buffers = buffers
        for uid in buffers:
            self._check_known(uid, "the pack")
        self._overrides: dict[int, tuple[Shape, Shape | None]] = {}
        for override in _listed(overrides):
            self._add(override, problem.axes)

    def _check_known(self, uid: Any, holder: str) -> None:
        if uid not in self._bricks:
            raise DistFFTError(f"{holder} has the unknown id {uid!r}; this rank's are {list(self._bricks)}")

    def _add(self, override: Override, transformed: Sequence[int]) -> None:
        uid = override.uid
        self._check_known(uid, "an override")
        if uid in self._overrides or uid not in self._buffers:
            raise DistFFTError(
                f"the override of id {uid} is {'given twice' if uid in self._overrides else 'not in the pack'}"
            )
        box, order = self._bricks[uid].box, self._bricks[uid].order
        # The batch may end before a brick begins.
        shape = _integers(uid, "shape", override.shape, [int(low == 0) for low in box.lower]) or box.shape
        strides = _integers(uid, "strides", override.strides, [1] * len(shape))
        for axis, (extent, declared) in enumerate(zip(shape, box.shape, strict=True)):
            if extent > declared or (extent < declared and axis in transformed):
                rule = "exceeds the declared" if extent > declared else "shortens a transformed axis from"
                raise DistFFTError(
                    f"the override of id {uid} has extent {extent} on axis {axis}, which {rule} {declared}"
                )
            if extent < declared:
                self.upper = with_length(self.upper, axis, min(box.lower[axis] + extent, self.upper[axis]))
        moving = [strides[axis] for axis in order if shape[axis] > 1] if strides else []
        if any(slow <= fast for slow, fast in itertools.pairwise(moving)):
            raise DistFFTError(
                f"the override of id {uid} must keep the order of strides, from the slowest axis: {order}"
            )
        self._overrides[uid] = shape, strides

    def arrays(self, side: LocalSide, upper: Shape) -> Any:
        """Returns the buffers as a transform takes them, given where the batch ends on all ranks."""
        return side.each(lambda brick: self._array(side, brick, upper))

    def lend(self, workspace: Any, executor: Executor, context: Context) -> None:
        """Checks the caller's workspace, and gives it to an executor that borrows one. `arrays` comes first."""
        borrows, backend = executor.spec.borrows, context.spec.backend
        if workspace is None and not borrows:
            return
        size = executor.workspace_bytes
        if workspace is None:
            raise DistFFTError(f"this plan needs the caller's workspace, of {size} bytes")
        memory = in_buffer("the workspace", backend.adopt(workspace), (size,), np.dtype(np.uint8), (1,))
        check_device("the workspace", memory, context.capabilities.devices[0])
        if not layout_of(memory).flags.writeable or (size and in_device_memory(memory) != (backend.name != "cpu")):
            raise DistFFTError("the workspace must be writable, and where the back end computes; fft.buffer makes one")
        if borrows:
            if any(np.may_share_memory(layout_of(memory), layout_of(array)) for array in self._used):
                raise DistFFTError("the workspace overlaps a buffer of the pack")
            executor.borrow(memory[-address_of(memory) % WORKSPACE_ALIGNMENT :])

    def _array(self, side: LocalSide, brick: LocalBrick, upper: Shape) -> Any:
        uid, whole = brick.uid, brick.box.shape
        wanted = whole if upper == self._whole else (brick.box & Box.whole(upper)).shape
        if 0 in wanted:
            return side.new_array(brick, wanted)
        if uid not in self._buffers:
            raise DistFFTError(f"the pack has no buffer for id {uid}, the {side.name} brick {brick.box}")
        shape, strides = self._overrides.get(uid, (whole, None))
        if shape != wanted:
            raise DistFFTError(
                f"the overrides disagree on the batch: id {uid} has shape {shape}, but another makes it {wanted}"
            )

        def shaped(buffer: Any, dtype: DType) -> Array:
            array, name = side.backend.adopt(buffer), f"the buffer of id {uid}"
            if strides is None and is_array(array) and array.shape in (shape, whole):
                array = array if array.shape == shape else array[tuple(map(slice, shape))]
            elif getattr(array, "dtype", dtype) in (dtype, np.uint8):
                array = view_of(side, brick, name, array, shape, strides, dtype)
            else:
                raise DistFFTError(
                    f"{name} must be of the brick's shape, or hold {name_of(dtype)} or bytes, not {array.dtype}"
                )
            self._used.append(array)
            return array

        return by_planes(shaped, self._buffers[uid], side.dtype)


def _listed(overrides: Any) -> Sequence[Override]:
    if overrides is None:
        return []
    if isinstance(overrides, Mapping):
        with suppress(TypeError):
            return [
                Override(uid, **given) if isinstance(given, Mapping) else Override(uid, *given)
                for uid, given in overrides.items()
            ]
    elif isinstance(overrides, list | tuple) and all(isinstance(each, Override) for each in overrides):
        return overrides
    raise DistFFTError("overrides are a list of distfft.Override, or a mapping from ids to (shape, strides)")


def _integers(uid: int, name: str, values: Any, least: Sequence[int]) -> Shape | None:
    if values is None:
        return None
    try:
        numbers = tuple(map(operator.index, values))
    except TypeError:
        numbers = ()
    if len(numbers) != len(least) or any(map(operator.lt, numbers, least)):
        raise DistFFTError(
            f"the override of id {uid} needs {len(least)} positive integers as its {name}, not {values!r}"
        )
    return numbers
