"""Splits a route's legs so that each pass works on blocks that fit in cache.

A pass over several axes keeps a block of whole lines between them. Past the cache's size that block would cost
memory and save nothing.
"""

import itertools
import math
from dataclasses import replace

from distfft.geometry.box import Box
from distfft.planner.route import Route, Stage

# Elements that a block takes along the fastest axis when that is a batch axis, to read whole cache lines.
BATCH_RUN = 8


def fit_to_cache(route: Route, cache_bytes: int) -> Route:
    return tuple(part for leg in lend_to_closing_copy(route, cache_bytes) for part in _split(leg, cache_bytes))


def lend_to_closing_copy(route: Route, cache_bytes: int) -> Route:
    """That copy touches all the data anyway, so it can take an axis that would need a pass of its own."""
    legs = list(route)
    last = legs[-1]
    if len(legs) > 1 and not last.operations:
        for position, leg in enumerate(legs):
            spare = _split(leg, cache_bytes)[-1]
            if spare.axes != leg.axes and not spare.reshapes and not set(spare.axes) & set(last.before.cut_axes):
                legs[position] = replace(leg, operations=leg.operations[: -len(spare.operations)])
                legs[-1] = replace(last, operations=spare.operations)
                break
    return tuple(legs)


def unusual_apart(route: Route) -> Route:
    """A leg of its own for each operation that is not plain."""
    legs = []
    for leg in route:
        runs = [tuple(run) for _, run in itertools.groupby(leg.operations, lambda each: each.is_plain or each)]
        for operations in runs[:-1]:
            legs.append(replace(leg, operations=operations))
            leg = Stage(legs[-1].after, legs[-1].dtype_out, leg.operations[len(operations) :])
        legs.append(leg)
    return tuple(legs)


def _split(leg: Stage, cache_bytes: int) -> list[Stage]:
    count = len(leg.operations)
    while count > 1 and _block_bytes(replace(leg, operations=leg.operations[:count])) > cache_bytes:
        count -= 1
    if count == len(leg.operations):
        return [leg]
    head = replace(leg, operations=leg.operations[:count])
    return [head, *_split(Stage(head.after, head.dtype_out, leg.operations[count:]), cache_bytes)]


def _block_bytes(leg: Stage) -> int:
    shape = leg.room(Box.whole(leg.after.shape))
    fastest = max((axis for axis, length in enumerate(shape) if length > 1), default=0)
    run = 1 if fastest in leg.axes else min(shape[fastest], BATCH_RUN)
    return run * math.prod(shape[axis] for axis in leg.axes) * leg.dtype_out.itemsize
