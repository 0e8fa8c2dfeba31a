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
from distfft.api.arrays import Array, as_output, check_device, check_disjoint, check_output
from distfft.api.side import Side, local_side
from distfft.array_libraries import in_device_memory
from distfft.errors import DistFFTError
from distfft.geometry.box import Box
from distfft.geometry.dtypes import computed_as
from distfft.geometry.ghosts import ghosts_of, grown
from distfft.geometry.partition import Partition
from distfft.planner.problem import Problem
from distfft.planner.route import Stage
from distfft.planner.steps import SIDES, Direction, Operand
from distfft.runtime.executor import Executor, Task

# An overflow must not raise on one rank after the ranks have agreed.
_add = np.errstate(all="ignore")(lambda total, term: np.add(total, term, total))


class _End(NamedTuple):
    """Where one block lies, as owned cells or as ghosts."""

    worker: int
    row: int  # of the side's partition
    cells: Box


class Halo:
    """Ghost cells round a side's bricks, edges and corners included. Making one is collective.

    Args:
        side: A plan's side, such as `fft.space`.
        width: The number of ghost cells on each face, for all axes or one for each.
        periodic: Whether the array wraps round, for all axes or one for each.
    """

    def __init__(self, side: Side, width: Any = 1, periodic: Any = True) -> None:
        if not isinstance(side, Side) or local_side(side).has_fields:
            given = "a side with fields; take one of its .fields" if isinstance(side, Side) else type(side).__name__
            raise DistFFTError(f"a halo goes round a plan's side, such as fft.space, not {given}")
        self._side, self._lock, self._closed = local_side(side), threading.Lock(), False
        self._context, (layout,) = self._side.context, self._side.layouts
        self._tasks: dict[Direction, Task] = {}
        context = self._context
        with context.call("Halo"):
            with context.check_collectively("Halo"):
                self.width, wraps = halo_from(width, periodic, side.shape)
                if computed_as(side.dtype) != side.dtype:
                    raise DistFFTError("a halo needs single or double precision")
            self._name = f"the halo of {self.width}, periodic {wraps}, round {self._side.title}"
            self._shapes = [grown(brick.box, self.width).shape for brick in self._side.bricks]
            owned, ghosts = self._ends(wraps)
            first_row = layout.partition.rows_of(context.spec.rank).start
            # The owned cells are the space side of the move, and the ghosts its spectrum.
            self._blocks = {
                Operand(name, worker, 0, number): (end.row - first_row, end.cells)
                for name, ends in zip(SIDES, (owned, ghosts), strict=True)
                for worker in set(layout.workers)
                for number, end in enumerate(end for end in ends if end.worker == worker)
            }
            self._executor = self._mover(owned, ghosts) if ghosts else None

    def _ends(self, wraps: tuple[bool, ...]) -> tuple[list[_End], list[_End]]:
        """Returns where each of all ranks' blocks lies as owned cells, and where as ghosts. Collective."""
        context, (layout,) = self._context, self._side.layouts
        partition = layout.partition
        with context.check_collectively(self._name):
            own = [
                (row, ghost)
                for row in partition.rows_of(context.spec.rank)
                for ghost in ghosts_of(partition.box(row), partition, self.width, wraps)
            ]
        gathered = zip(*context.communicator.comm.allgather((layout.workers, own)), strict=True)
        workers, ghosts = (list(itertools.chain(*each)) for each in gathered)
        owned = [_End(workers[ghost.row], ghost.row, ghost.owned) for _, ghost in ghosts]
        return owned, [_End(workers[row], row, ghost.cells) for row, ghost in ghosts]

    def _mover(self, *sides: Sequence[_End]) -> Executor:
        """Returns the executor that moves the blocks, numbered along an extra first axis. Collective."""
        dtype = self._side.dtype
        upper = np.array([(number + 1, *end.cells.shape) for number, end in enumerate(sides[0])])
        lower, shape = np.zeros_like(upper), tuple(upper.max(axis=0).tolist())
        lower[:, 0] = upper[:, 0] - 1
        blocks = Partition(shape, lower, upper, lower[:, 0])
        route = tuple(Stage(blocks.owned_by(np.array([end.worker for end in ends])), dtype, ()) for ends in sides)
        problem = Problem(shape, dtype, (), "none")
        return self._context.executor(
            replace(self._context.spec, problem=problem, routes=(route,), borrows=False, single_on_wire=False)
        )

    def empty(self) -> Any:
        """Returns a new array for each of this rank's bricks, with its ghost cells."""
        return self._side.nested(list(map(self._side.new_array, self._side.bricks, self._shapes)))

    def interior(self, padded: Any) -> Any:
        """Returns views without the ghost cells, which a transform takes as they are.

        Args:
            padded: Arrays like those of `empty()`.
        """
        arrays = self._side.flat("padded", padded)
        for array, shape in zip(arrays, self._shapes, strict=True):
            if (given := getattr(array, "shape", type(array).__name__)) != shape:
                raise DistFFTError(f"a padded array must have shape {shape}, not {given}")
        inside = tuple(slice(width, -width or None) for width in self.width)
        return self._side.nested([array[inside] for array in arrays])

    def fill(self, padded: Any) -> None:
        """Sets each ghost cell to the cell that it stands for. Collective.

        Args:
            padded: Arrays like those of `empty()`.
        """
        self._exchange(padded, "forward")

    def sum(self, padded: Any) -> None:
        """Adds each ghost cell to the cell that it stands for, and leaves the ghost as it was. Collective.

        Args:
            padded: Arrays like those of `empty()`.
        """
        self._exchange(padded, "inverse")

    def close(self) -> None:
        """Frees its buffers, without communicating."""
        with self._lock:
            self._closed, self._tasks = True, {}
            if self._executor:
                self._executor.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _exchange(self, padded: Any, direction: Direction) -> None:
        executor, context = self._executor, self._context
        name = f"{'fill' if direction == 'forward' else 'sum'} of {self._name}"
        with context.call(name), self._lock:
            if executor and not executor.is_ready(direction):
                with context.check_collectively(name):
                    self._checked(padded)
                executor.make_ready(direction)
            with context.check_collectively(name):
                views, actions = self._views(self._checked(padded), summing=direction == "inverse")
                if executor:
                    if direction not in self._tasks:
                        self._tasks[direction] = executor.task(
                            direction, list(self._blocks), executor.spec.problem.shape
                        )
                    actions.insert(0, self._tasks[direction].prepare(views, None, [None] * len(views)))
            for action in actions:
                action()

    def _checked(self, padded: Any) -> list[Array]:
        if self._closed:
            raise DistFFTError("the halo is closed")
        side, name = self._side, "a padded array"
        arrays = [as_output(name, side.backend.adopt(given)) for given in side.flat("padded", padded)]
        for array, shape, brick in zip(arrays, self._shapes, side.bricks, strict=True):
            check_output(name, array, shape, side.dtype)
            check_device(name, array, brick.device)
            if in_device_memory(array) and not array.aligned:
                raise DistFFTError(f"{name} must be aligned to the size of its elements")
        check_disjoint("padded", arrays)
        return arrays

    def _views(self, arrays: Sequence[Array], *, summing: bool) -> tuple[list[Array], list[Callable[[], object]]]:
        """Several ghosts may stand for one cell, so when summing they land apart, and are then added in turn."""
        views, additions = [], list[Callable[[], object]]()
        for operand, (number, cells) in self._blocks.items():
            view = owned = arrays[number][(None, *cells.slices)]
            if summing and operand.role == "space":
                view = owned.empty_like() if in_device_memory(owned) else np.empty_like(owned)
                additions.append(owned.adder(view) if in_device_memory(owned) else partial(_add, owned, view))
            views.append(view)
        return views, additions
