"""A tile's steps between slots, and how a rotation joins the step beside it, which saves a trip through the slots."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distfft.cpu.bodies import ROTATION, Body, Butterfly, RealSplit, Rotated
from distfft.geometry.partition import Integers

# A step rotates all of its pairs, so at least this share of them must need it.
LEAST_ROTATED = 0.75


class Step(NamedTuple):
    """One loop. Each of its turns has a row in each table: the slots that it reads and writes, and its constants."""

    body: Body
    reads: Integers
    writes: Integers
    constants: NDArray[Any] | None = None


def with_rotations_joined(steps: Sequence[Step], result: Integers) -> list[Step]:
    """Returns the same work in fewer steps. `result` has the slots that are needed after the last."""
    done, waiting = list[Step](), list(steps)
    while waiting:
        step = waiting.pop(0)
        if step.body is not ROTATION:
            done.append(step)
        elif done and _takes_pairs(done[-1].body) and (joined := _after(done[-1], step)):
            done[-1:] = joined
        elif waiting and _takes_pairs(waiting[0].body) and (both := _before(step, waiting[0], waiting[1:], result)):
            waiting[0] = both
        else:
            done.append(step)
    return done


def _takes_pairs(body: Body) -> bool:
    return isinstance(body, Butterfly | RealSplit | Rotated)


def _after(step: Step, rotation: Step) -> list[Step] | None:
    """Lets the step rotate its results. Turns that take other pairs are left, in a rotation that follows."""
    is_in_place = (rotation.reads == rotation.writes).all(axis=1)
    turns = rows_of(step.writes, np.where(is_in_place[:, None], rotation.reads, -1))
    if not (joined := _rotating(step, rotation, turns, before=False)):
        return None
    left = np.setdiff1d(np.arange(len(rotation.reads)), turns)
    return [joined, Step(ROTATION, *(np.asarray(table)[left] for table in rotation[1:]))][: 1 + bool(len(left))]


def _before(rotation: Step, step: Step, later: Sequence[Step], result: Integers) -> Step | None:
    """Lets the step rotate its inputs, if nothing else takes the rotation's results."""
    turns, pairs = rows_of(step.reads, rotation.writes), step.reads.reshape(-1, 2)
    unwritten = np.setdiff1d(rotation.writes, step.writes)
    others = np.concatenate([result.ravel(), *(each.reads.ravel() for each in later)])
    if np.isin(pairs[turns < 0], [rotation.reads, rotation.writes]).any() or np.isin(unwritten, others).any():
        return None
    reads = np.where(turns[:, None] < 0, pairs, rotation.reads[turns]).reshape(step.reads.shape)
    return _rotating(step._replace(reads=reads), rotation, turns, before=True)


def rows_of(slots: Integers, elements: Integers) -> Integers:
    """For each element in these slots, the row of `elements` that has just its parts, or -1."""
    given = slots.reshape(-1, elements.shape[1])
    rows = np.full(max(given.max(), elements.max()) + 2, -1)
    rows[elements[:, 0]] = np.arange(len(elements))
    found = rows[given[:, 0]]
    return np.where((elements[found] == given).all(axis=1), found, -1)


def _rotating(step: Step, rotation: Step, turns: Integers, *, before: bool) -> Step | None:
    """Returns the step with the matrix of each of those turns, and the identity for -1."""
    if np.mean(turns >= 0) < LEAST_ROTATED:
        return None
    matrices = np.where(turns[:, None] < 0, [1, 0, 0, 1], np.asarray(rotation.constants)[turns])
    earlier = np.empty((len(step.reads), 0)) if step.constants is None else step.constants
    constants = np.hstack([earlier, matrices.reshape(len(earlier), -1)])
    return step._replace(body=Rotated(step.body, earlier.shape[1], before), constants=constants)
