"""Times one case on all ranks."""

import math
import resource
import sys
import time
from dataclasses import dataclass
from statistics import median

from distfft.cases.case import Case
from distfft.cases.job import Job
from distfft.cases.trial import Trial

# The first call compiles and allocates; the second fills the caches.
WARM_UPS = 2


@dataclass(frozen=True)
class Timing:
    """Times are those of the slowest rank."""

    name: str
    ranks: int
    backend: str
    engine: str
    seconds: float
    gflops: float
    phases: dict[str, float]
    peak_memory_bytes: int
    workspace_bytes: int


def time_case(case: Case, job: Job, repeats: int) -> Timing:
    case, comm, totals, phases = job.fitted(case), job.comm, [], []
    with job.planned(case) as fft:
        job.report("filling the input")
        trial = Trial(case, fft, comm)
        for number in range(WARM_UPS + repeats):
            job.report(f"call {number + 1} of {WARM_UPS + repeats}")
            if case.placement == "in_place":
                trial.input.fill(case)
            comm.Barrier()
            began = time.perf_counter()
            trial.transform()
            totals.append(time.perf_counter() - began)
            phases.append(fft.timings)
        by_phase = {name: median(run[name] for run in phases[WARM_UPS:]) for name in phases[-1]}
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        everyone = comm.allgather((median(totals[WARM_UPS:]), by_phase, peak, fft.workspace_bytes))
    seconds, by_phase, _, _ = max(everyone, key=lambda own: own[0])
    flops = (2.5 if case.real else 5) * math.prod(case.shape) * math.log2(case.points)
    peak, workspace = (max(own[column] for own in everyone) for column in (2, 3))
    return Timing(
        case.name, comm.size, fft.backend, fft.engine, seconds, flops / seconds / 1e9, by_phase, peak, workspace
    )
