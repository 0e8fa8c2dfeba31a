"""Ghost cells round a side's bricks.

The blocks of ghost cells are numbered along an extra axis. Filling them is then an ordinary move of that array, from
the owners of the cells to the holders of the ghosts, by whatever transport the plan has.
"""

import itertools
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from distfft.api.arguments import halo_from
from distfft.api.arrays import Array, check_device, check_disjoint, writable
from distfft.api.backends import schedule_executor
from distfft.api.side import Side
from distfft.errors import DistFFTError
from distfft.geometry.box import Box
from distfft.geometry.dtypes import computed_as
from distfft.geometry.ghosts import ghosts_of, grown
from distfft.geometry.partition import Partition
from distfft.gpu.arrays import DeviceArray
from distfft.gpu.ordering import CallersOrder
from distfft.planner.problem import Problem
from distfft.planner.route import Stage
from distfft.planner.steps import CallerBrick, SideName
from distfft.runtime.backend import Binding
from distfft.runtime.executor import Action, Bindings, Executor


class _End(NamedTuple):
    """Where one block lies, as owned cells or as ghosts."""

    worker: int
    row: int  # of the side's partition
    cells: Box


class Halo:
    """Collective, as are `fill` and `sum`. `width` and `periodic` are for all axes, or one for each."""

    def __init__(self, side: Side, width: Any = 1, periodic: Any = True) -> None:
        if not isinstance(side, Side):
            raise DistFFTError(f"a halo goes round a plan's side, such as fft.space, not {type(side).__name__}")
        self._side, context, partition = side, side.context, side.layout.partition
        communicator, self._lock, self._closed = context.communicator, threading.Lock(), False
        with context.check_collectively("Halo"):
            self.width, wraps = halo_from(width, periodic, side.shape)
            if computed_as(side.dtype) != side.dtype:
                raise DistFFTError("a halo needs single or double precision")
        self._name = f"the halo of {self.width}, periodic {wraps}, round the {side.name} of {context.name}"
        rows = partition.rows_of(communicator.rank)
        with context.check_collectively(self._name):
            own = [
                (row, ghost) for row in rows for ghost in ghosts_of(partition.box(row), partition, self.width, wraps)
            ]
        workers, ghosts = (
            list(itertools.chain(*each))
            for each in zip(*communicator.comm.allgather((side.layout.workers, own)), strict=True)
        )
        ends: dict[SideName, list[_End]] = {
            "space": [_End(workers[ghost.row], ghost.row, ghost.owned) for _, ghost in ghosts],
            "spectrum": [_End(workers[row], row, ghost.cells) for row, ghost in ghosts],
        }
        self._blocks = {
            CallerBrick(name, worker, 0, number): (end.row - rows.start, end.cells)
            for name, blocks in ends.items()
            for worker in set(side.layout.workers)
            for number, end in enumerate(end for end in blocks if end.worker == worker)
        }
        self._executor = self._mover(ends["space"], ends["spectrum"]) if ghosts else None

    def _mover(self, *sides: Sequence[_End]) -> Executor:
        context, dtype = self._side.context, self._side.dtype
        upper = np.array([(number + 1, *end.cells.shape) for number, end in enumerate(sides[0])])
        lower, shape = np.zeros_like(upper), tuple(upper.max(axis=0).tolist())
        lower[:, 0] = upper[:, 0] - 1
        blocks = Partition(shape, lower, upper, lower[:, 0])
        route = tuple(Stage(blocks.owned_by(np.array([end.worker for end in ends])), dtype, ()) for ends in sides)
        spec = replace(
            context.spec,
            problem=Problem(shape, dtype, (), "none"),
            routes=(route,),
            backend=context.spec.backend.another(),
            borrows=False,
            single_on_wire=False,
        )
        return schedule_executor(spec, context.communicator, context.capabilities)

    def empty(self) -> Any:
        """A new array for each of this rank's bricks, with its ghost cells."""
        return self._side.shaped([self._side.new_array(number, shape) for number, shape in enumerate(self._shapes)])

    def interior(self, padded: Any) -> Any:
        """Views without the ghost cells, which a transform takes as they are."""
        inside = tuple(slice(width, -width or None) for width in self.width)
        return self._side.shaped([array[inside] for array in self._side.unlisted("padded", padded)])

    def fill(self, padded: Any) -> None:
        """Sets each ghost cell to the cell that it stands for."""
        self._exchange(padded, summing=False)

    def sum(self, padded: Any) -> None:
        """Adds each ghost cell to the cell that it stands for, and leaves the ghost as it was."""
        self._exchange(padded, summing=True)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._executor:
                self._executor.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _shapes(self) -> list[tuple[int, ...]]:
        return [grown(box, self.width).shape for box, _ in self._side.placed]

    def _exchange(self, padded: Any, *, summing: bool) -> None:
        executor, agree = (
            self._executor,
            partial(self._side.context.check_collectively, f"{'sum' if summing else 'fill'} of {self._name}"),
        )
        with self._side.context.call(self._name), self._lock:
            if executor and not executor.is_ready(summing):
                with agree():
                    self._checked(padded)
                executor.make_ready(summing)
            with agree():
                arrays = self._checked(padded)
                bindings, additions = self._bound(arrays, summing)
                actions = executor.prepare(summing, bindings, executor.spec.problem.shape) if executor else []
            if executor:
                executor.run(actions + additions)

    def _checked(self, padded: Any) -> list[Array]:
        if self._closed:
            raise DistFFTError("the halo is closed")
        side, arrays = self._side, []
        for given, shape, (_, device) in zip(side.unlisted("padded", padded), self._shapes, side.placed, strict=True):
            arrays.append(writable("a padded array", side.context.spec.backend.adopt(given), shape, side.dtype))
            check_device("a padded array", arrays[-1], device)
            if isinstance(arrays[-1], DeviceArray) and not arrays[-1].aligned:
                raise DistFFTError("a padded array must be aligned to the size of its elements")
        check_disjoint("padded", arrays)
        return arrays

    def _bound(self, arrays: Sequence[Array], summing: bool) -> tuple[Bindings, list[Action]]:
        """Several ghosts may stand for one cell, so they land apart and are added in turn."""
        bindings, additions = {}, []
        for brick, (number, cells) in self._blocks.items():
            view = arrays[number][(None, *cells.slices)]
            if summing and brick.side == "space":
                owned, view = view, view.empty_like() if isinstance(view, DeviceArray) else np.empty_like(view)
                additions.append(Action(None, _adder(owned, view)))
            bindings[brick] = Binding(view, None)
        return bindings, additions


def _adder(target: Any, source: Any) -> Callable[[], object]:
    if not isinstance(target, DeviceArray):
        return partial(np.add, target, source, out=target)
    add = target.copier(source, adding=True)

    def in_order() -> None:
        with CallersOrder([target.storage]):
            add()

    return in_order
