"""Shares a pass between threads. The compiled loop runs without the interpreter's lock."""

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

from distfft.planner.steps import Pass

# Less is done before another thread has woken.
LEAST_SHARE_BYTES = 2**19
# Two threads should not write to one cache line.
LAST_AXIS_RUN = 16


def shares_of(step: Pass, threads: int) -> list[Pass]:
    box, transformed = step.source.box, {operation.axis for operation in step.operations}
    count = min(threads, box.volume * step.source.dtype.itemsize // LEAST_SHARE_BYTES)
    runs = {
        axis: LAST_AXIS_RUN if axis == len(box.shape) - 1 else 1
        for axis in range(len(box.shape))
        if axis not in transformed
    }
    if count < 2 or not runs:
        return [step]
    units = {axis: -(-box.shape[axis] // run) for axis, run in runs.items()}
    axis = min(runs, key=lambda axis: -(-units[axis] // count) / units[axis])
    count = min(count, units[axis])
    bounds = [min(box.lower[axis] + units[axis] * n // count * runs[axis], box.upper[axis]) for n in range(count + 1)]
    return [
        replace(step, source=step.source.along(axis, *span), target=step.target.along(axis, *span))
        for span in itertools.pairwise(bounds)
    ]


def run_together(pool: ThreadPoolExecutor, tasks: Sequence[Callable[[], None]]) -> None:
    """The caller's thread takes the first. None is still running when this returns or raises."""
    others = [pool.submit(task) for task in tasks[1:]]
    try:
        tasks[0]()
    finally:
        wait(others)
    for other in others:
        other.result()
