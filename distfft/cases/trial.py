"""A case set up on one rank: its plan, its arrays as the case lays them out, and its callbacks."""

import itertools
import math
import os
import socket
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import distfft
from distfft import CallbackConflictError, CaseError, Plan, Side
from distfft.cases.callbacks import CallbackMaker
from distfft.cases.case import Case, CaseBrick, CaseCallback, CaseSide, Shape
from distfft.cases.values import fill


@dataclass(frozen=True)
class Piece:
    """One brick of one rank, with the callback that acts on it."""

    slices: tuple[slice, ...]
    callback: CaseCallback | None


class Held:
    """What this rank holds of the input or the output."""

    def __init__(self, side: Side, described: CaseSide, direction: str, rank: int) -> None:
        self.side, self._described = side, described
        self._name = "input.bricks" if direction == "load" else "output.bricks"
        self.listed = isinstance(side.slices, list)
        self.arrays: list[NDArray[Any]] = []
        self._own: list[CaseBrick] = [brick for brick in described.bricks or () if brick.rank == rank]
        self._shapes = [tuple(part.stop - part.start for part in brick.slices) for brick in side.bricks]
        self._strides = [brick.stride for brick in self._own] or [None] * len(self._shapes)
        for brick in self._own:
            if brick.callback and described.callback:
                raise CallbackConflictError(
                    f"Conflicting {direction} callbacks for device {brick.device} on rank {rank}: "
                    f"the whole side has one, and so has the brick at {brick.where}"
                )

    @property
    def sizes(self) -> list[int]:
        """Each brick's memory, in bytes."""
        return [
            _span(shape, stride) * self.side.dtype.itemsize
            for shape, stride in zip(self._shapes, self._strides, strict=True)
        ]

    def lay_out(self, buffers: list[NDArray[np.uint8]]) -> None:
        dtype = self.side.dtype
        # The library's own arrays tell the order of axes that it prefers.
        models = self.side.empty() if self.listed else [self.side.empty()]
        for model, stride, buffer in zip(models, self._strides, buffers, strict=False):
            strides = model.strides if stride is None else tuple(step * dtype.itemsize for step in stride)
            self.arrays.append(np.ndarray(model.shape, dtype, buffer, 0, strides) if model.size else model)
        # The input is written too, so its strides must also keep elements apart.
        self.side.outputs(self._name, self.argument)

    @property
    def argument(self) -> Any:
        return self.arrays if self.listed else self.arrays[0]

    def callbacks(self, maker: CallbackMaker, *, undo: bool = False) -> Any:
        if any(brick.callback for brick in self._own):
            return [maker.make(brick.callback, undo=undo) for brick in self._own]
        return maker.make(self._described.callback, undo=undo)

    @property
    def pieces(self) -> list[Piece]:
        """Worked out from the case, not from the library's callback map, so that validation checks the map too."""
        by_device = {brick.device: brick.callback for brick in self._own if brick.callback}
        return [
            Piece(brick.slices, by_device.get(brick.device or 0, self._described.callback))
            for brick in self.side.bricks
        ]


class Trial:
    def __init__(self, case: Case, fft: Plan, comm: Any, *, reserve_on_root: int = 0) -> None:
        """Collective."""
        self.case, self.fft, self.maker = case, fft, CallbackMaker()
        source, target = (fft.spectrum, fft.space) if case.inverse else (fft.space, fft.spectrum)
        with distfft.together(comm):
            self.input = Held(source, case.input, "load", comm.rank)
            self.output = Held(target, case.output, "store", comm.rank)
            self._load, self._store = self.input.callbacks(self.maker), self.output.callbacks(self.maker)
        in_place = case.placement == "in_place"
        shared = [max(pair) for pair in itertools.zip_longest(self.input.sizes, self.output.sizes, fillvalue=0)]
        sizes = shared if in_place else self.input.sizes + self.output.sizes
        _check_memory(case, comm, sum(sizes) + fft.workspace_bytes + reserve_on_root * (comm.rank == 0))
        with distfft.together(comm):
            # All bits set is a NaN, so an element that the transform fails to write cannot pass.
            buffers = [np.full(size, 0xFF, np.uint8) for size in sizes]
            self.input.lay_out(buffers)
            self.output.lay_out(buffers if in_place else buffers[len(self.input.sizes) :])
            self.fill_input()

    def fill_input(self) -> None:
        for array, brick in zip(self.input.arrays, self.input.side.bricks, strict=True):
            fill(array, brick.slices, self.input.side.shape, self.case)

    def transform(self) -> None:
        run = self.fft.inverse if self.case.inverse else self.fft.forward
        run(self.input.argument, self.output.argument, scale=self.case.scale, load=self._load, store=self._store)

    def undo(self) -> None:
        """Takes the output back into the input's arrays."""
        case = self.case
        run = self.fft.forward if case.inverse else self.fft.inverse
        load, store = self.output.callbacks(self.maker, undo=True), self.input.callbacks(self.maker, undo=True)
        if case.placement != "in_place":
            for array in self.input.arrays:
                array[...] = np.nan
        scale = 1 / case.scale / (case.points if case.norm == "none" else 1)
        run(self.output.argument, self.input.argument, scale=scale, load=load, store=store)


def _span(shape: Shape, stride: Shape | None) -> int:
    if stride is None or 0 in shape:
        return math.prod(shape)
    return 1 + sum((extent - 1) * step for extent, step in zip(shape, stride, strict=True))


def _check_memory(case: Case, comm: Any, size: int) -> None:
    host = socket.gethostname()
    needed = sum(wanted for where, wanted in comm.allgather((host, size)) if where == host)
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with distfft.together(comm):
        if needed > installed:
            raise CaseError(
                f"{case.where}: the case needs {needed / 2**30:.1f} GiB on this node, "
                f"which has {installed / 2**30:.1f} GiB; "
                "use more nodes, or `validate: none` so that rank 0 need not hold the whole array"
            )
