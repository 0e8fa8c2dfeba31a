"""Splits a route's stages so that each pass works on blocks that fit in cache.

A pass over several axes keeps a block of whole lines between them. Past the cache's size that block would cost
memory and save nothing.
"""

import itertools
import math
from dataclasses import replace
from typing import NamedTuple

from distfft.geometry.box import Box
from distfft.planner.route import Route, Stage

# Elements that a block takes along the fastest axis when that is a batch axis, to read whole cache lines.
BATCH_RUN = 8
# A block of up to this size stays in any core's own cache, with its source. Threads pass a smaller one between them.
DEEP_BYTES = 2**19


class Cache(NamedTuple):
    """What decides a block's size. It is the same on all ranks."""

    size: int
    threads: int = 1
    fortran: bool = False  # the arrays' first axis is their fastest


def fit_to_cache(route: Route, cache: Cache) -> Route:
    return tuple(part for stage in lend_to_closing_copy(route, cache) for part in _split(stage, cache))


def lend_to_closing_copy(route: Route, cache: Cache) -> Route:
    """That copy touches all the data anyway, so it can take an axis that would need a pass of its own."""
    stages = list(route)
    last = stages[-1]
    if len(stages) > 1 and not last.operations:
        for position, stage in enumerate(stages):
            spare = _split(stage, cache)[-1]
            if spare.axes != stage.axes and not spare.reshapes and not set(spare.axes) & set(last.before.cut_axes):
                stages[position] = replace(stage, operations=stage.operations[: -len(spare.operations)])
                stages[-1] = replace(last, operations=spare.operations)
                break
    return tuple(stages)


def unusual_apart(route: Route) -> Route:
    """A stage of its own for each operation that is not plain."""
    stages = []
    for stage in route:
        runs = [tuple(run) for _, run in itertools.groupby(stage.operations, lambda each: each.is_plain or each)]
        for operations in runs[:-1]:
            head, stage = stage.split(len(operations))
            stages.append(head)
        stages.append(stage)
    return tuple(stages)


def _split(stage: Stage, cache: Cache) -> list[Stage]:
    count = len(stage.operations)
    while count > 1 and not _fits(replace(stage, operations=stage.operations[:count]), cache):
        count -= 1
    if count == len(stage.operations):
        return [stage]
    head, rest = stage.split(count)
    return [head, *_split(rest, cache)]


def _fits(stage: Stage, cache: Cache) -> bool:
    shape, itemsize = stage.room(Box.whole(stage.after.shape)), stage.dtype_out.itemsize
    fastest = (min if cache.fortran else max)((axis for axis, length in enumerate(shape) if length > 1), default=0)
    run = 1 if fastest in stage.axes else min(shape[fastest], BATCH_RUN)
    # An array that is in the outer cache anyway makes a trip there for each axis of a block, or two in planes.
    is_deep = len(stage.axes) > 2 and math.prod(shape) * itemsize <= cache.size
    limit = min(cache.size, DEEP_BYTES // math.isqrt(cache.threads)) if is_deep else cache.size
    return run * math.prod(shape[axis] for axis in stage.axes) * itemsize <= limit
