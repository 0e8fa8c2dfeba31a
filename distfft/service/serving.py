"""The service's loop on every rank, with the plans that it keeps."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import distfft
from distfft import Plan
from distfft.cases.case import Case, Unreadable
from distfft.cases.job import Job
from distfft.cases.layouts import plan_options
from distfft.cases.running import Result, run_case
from distfft.service.desk import Cases, hand_out
from distfft.service.folder import Folder

KEPT_PLANS = 16
# Of arrays, per rank. The latest plan stays whatever its size.
KEPT_BYTES = 2**28
NAP_SECONDS = 0.01


@dataclass
class WarmJob(Job):
    """All ranks keep and drop the same plans, since they go by the cases alone."""

    plans: dict[str, tuple[Plan, int]] = field(default_factory=dict)  # the latest last

    def planned(self, case: Case) -> AbstractContextManager[Plan]:
        key = repr((plan_options(case, self.comm.size, None), case.devices, case.workspace))
        size = math.prod(case.spectrum_shape) * case.dtype(spectral=True).itemsize // self.comm.size
        kept = self.plans.pop(key, None) or (self.new_plan(case), size)
        while self.plans and (
            len(self.plans) >= KEPT_PLANS or size + sum(each for _, each in self.plans.values()) > KEPT_BYTES
        ):
            self.plans.pop(next(iter(self.plans)))[0].close()
        self.plans[key] = kept
        return nullcontext(kept[0])


def serve(path: Path, job: WarmJob, log: Callable[[int, Result], None]) -> None:
    """Collective. Returns when the service is stopped."""
    comm, result = job.comm, None
    with distfft.together(comm):
        folder = Folder(path, create=True) if comm.rank == 0 else None
    desk = hand_out(folder, comm.size, job.backend, log) if folder else None
    with closing(desk) if desk else nullcontext():
        while case := _next_case(desk, result, comm):
            result = run_case(case, job)
    for plan, _ in job.plans.values():
        plan.close()


def _next_case(desk: Cases | None, result: Any, comm: Any) -> Case | Unreadable | None:
    case = None
    with distfft.together(comm):
        try:
            case = desk.send(result) if desk else None
        except StopIteration:
            pass
        finally:
            # MPI's own waits would spin.
            woken = comm.Ibcast(bytearray(1))
            while not woken.Test():
                time.sleep(NAP_SECONDS)
    return comm.bcast(case)
