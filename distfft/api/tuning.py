"""`tune=True`: times the planner's choices one after another, and remembers the winner."""

import hashlib
import json
import platform
import re
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from distfft.api.plan import Plan
from distfft.api.side import Side, local_side
from distfft.codegen.cache import cache_folder, save
from distfft.runtime.specification import Choices, PlanSpec
from distfft.transport.communicator import Communicator
from distfft.transport.mpi import mpi

OPTIONS: dict[str, tuple[Any, ...]] = {
    "sharing": ("domain", "node", "none"),
    "route": (0, 1, 2),
    "combined": (None, False, True),
    "chunks": (None, 1, 2, 4, 8, 16),
}
# A challenger must win by this much, or noise would choose.
MARGIN = 0.97
LEAST_ROUNDS, MOST_ROUNDS, ENOUGH_SECONDS = 3, 30, 0.3


def tuned(build: Callable[[Choices], Plan], communicator: Communicator, problem: object) -> Plan:
    """Returns the plan with the fastest choices. Rank 0 keeps them on disk, by the `repr` of `problem`. Collective."""
    record = _record_for(problem, communicator)
    remembered = communicator.comm.bcast(_recalled(record) if communicator.rank == 0 else None)
    best = remembered or _race(build, communicator)
    if communicator.rank == 0 and not remembered:
        with suppress(OSError):
            save(json.dumps(best._asdict()).encode(), record)
    plan = build(best)
    plan._executor.remarks.append(f"tuning: {'remembered' if remembered else 'measured now'}, in {record}")
    return plan


def _race(build: Callable[[Choices], Plan], communicator: Communicator) -> Choices:
    """Varies one option after another, and keeps each value that wins. Every rank sees the same times."""
    best, seen = Choices(), dict[Hashable, float]()

    def seconds(choices: Choices) -> float:
        with build(choices) as plan:
            spec = plan._executor.spec
            if (key := _essence(spec)) not in seen:
                seen[key] = _round_trip_seconds(plan, communicator)
            return seen[key]

    least = seconds(best)
    for name, values in OPTIONS.items():
        for choices in [best._replace(**{name: value}) for value in values]:
            if (taken := seconds(choices)) < MARGIN * least:
                best, least = choices, taken
    return best


def _essence(spec: PlanSpec) -> Hashable:
    """Returns what tells plans apart, since many choices come to the same one."""
    stages = tuple((stage.before.ownership, stage.operations) for route in spec.stages for stage in route)
    return stages, spec.topology.group.tobytes(), spec.delivery


def _round_trip_seconds(plan: Plan, communicator: Communicator) -> float:
    with communicator.check_collectively("the allocation of arrays for tuning"):
        pack = {uid: array for side in (plan.space, plan.spectrum) for uid, array in _zeros(side)}
        workspace = plan.buffer(plan.workspace_bytes) if plan._executor.spec.borrows else None
    times: list[float] = []
    # The first round compiles and allocates.
    while len(times) <= LEAST_ROUNDS or (len(times) <= MOST_ROUNDS and sum(times[1:]) < ENOUGH_SECONDS):
        began = time.perf_counter()
        for inverse in False, True:
            plan.execute(pack, workspace=workspace, inverse=inverse)
        plan.synchronize()
        times.append(communicator.comm.allreduce(time.perf_counter() - began, max))
    return min(times[1:])


def _zeros(side: Side) -> Iterator[tuple[int, Any]]:
    for brick in local_side(side).bricks:
        array = local_side(side).new_array(brick)
        array[...] = 0
        yield brick.uid, array


def _record_for(problem: object, communicator: Communicator) -> Path:
    """Returns the file of the choices for this problem and these machines. Collective."""
    # A cluster's nodes differ in their numbers alone, and each job gets other ones.
    hosts = sorted(set(communicator.comm.allgather((re.sub(r"\d+", "", platform.node()), _processor()))))
    key = problem, hosts, communicator.node_of.tolist(), communicator.size > 1 and mpi().Get_library_version()
    return communicator.comm.bcast(
        cache_folder() / "tuning" / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.json"
    )


def _processor() -> str:
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        return next((line for line in lines if line.startswith(("model name", "CPU part"))), "")
    return platform.machine()


def _recalled(record: Path) -> Choices | None:
    with suppress(OSError, ValueError, TypeError, KeyError):
        stored = json.loads(record.read_bytes())
        return Choices(**{name: values[values.index(stored[name])] for name, values in OPTIONS.items()})
    return None
