"""Runs or times one case on all ranks, and gives each the same result."""

import math
import resource
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

import distfft
from distfft import CallbackConflictError, DistFFTError, LayoutError, Plan
from distfft.cases.callbacks import CaseCallbacks
from distfft.cases.case import Case, Unreadable
from distfft.cases.checksums import ChecksumCheck
from distfft.cases.gathering import GatheredCheck
from distfft.cases.prepared import PreparedCase
from distfft.cases.reference import Verdict
from distfft.files.writing import PendingWrite

FINE, WRONG_RESULT, BAD_INPUT = 0, 1, 2  # exit statuses
EXPECTED = {"callback_conflict": CallbackConflictError, "layout_error": LayoutError}
# The gathered arrays, the reference and their temporaries, per element of the full spectrum.
VALIDATION_BYTES = 7 * 16
# The first call compiles and allocates; the second fills the caches.
WARM_UPS = 2


@dataclass(frozen=True)
class Result:
    """The outcome of one case.

    Attributes:
        name: The case's name.
        status: "passed", "failed", "error" or "unchecked".
        l2_error: Relative to the reference's norm; None if it was not measured.
        linf_error: The largest error, relative to the reference's largest element; or None.
        ranks: How many ran it.
        backend: The back end that ran it.
        engine: The plan's engine; None if there was no plan.
        seconds: The slowest rank's first call; None if it did not run.
        message: The reason for the status, or empty.
        transformed_by: Whose distributed plan ran it: "rocFFT" or "distfft"; None if it did not run.
        callbacks_by: Who applied its callbacks, on any rank; None if it had none.
    """

    name: str
    status: str
    l2_error: float | None
    linf_error: float | None
    ranks: int
    backend: str
    engine: str | None
    seconds: float | None
    message: str
    transformed_by: str | None = None
    callbacks_by: str | None = None


@dataclass(frozen=True)
class Timing:
    """The median times of one case, on the slowest rank."""

    name: str
    ranks: int
    backend: str
    engine: str
    seconds: float
    gflops: float
    phases: dict[str, float]
    peak_memory_bytes: int
    workspace_bytes: int


@dataclass
class Job:
    """The ranks that run cases, and the options that hold for all of them."""

    comm: Any
    backend: str
    fold: bool = False
    threads: int | None = None
    tune: bool = False
    report: Callable[[str], None] = lambda phase: None
    strict: bool = False

    def fitted(self, case: Case) -> Case:
        """Wraps the case onto this job's ranks and GPUs, if `fold` is set."""
        if not self.fold:
            return case
        with distfft.plan((1,), complex, comm=self.comm, backend=self.backend) as fft:
            return case.folded(self.comm.size, fft.gpu_count and min(self.comm.allgather(fft.gpu_count)))

    def planned(self, case: Case) -> AbstractContextManager[Plan]:
        """The case's plan, for the length of a `with` block."""
        return self.new_plan(case)

    def new_plan(self, case: Case) -> Plan:
        self.report("tuning" if self.tune else "planning")
        options = case.plan_options(self.comm.size, self.comm.rank)
        return distfft.plan(
            comm=self.comm, backend=self.backend, threads=self.threads, tune=self.tune, strict=self.strict, **options
        )


def run_case(case: Case | Unreadable, job: Job) -> Result:
    """Runs, validates and saves a case. Whatever is wrong with it ends up in the result."""
    backend, engine, call = job.backend, None, dict[str, Any](seconds=None)
    if isinstance(case, Unreadable):
        verdict = Verdict("error", case.message)
    else:
        try:
            case = job.fitted(case)
            with job.planned(case) as fft, closing(CaseCallbacks(fft.backend)) as callbacks:
                backend, engine = fft.backend, fft.engine
                verdict, call = _run(case, fft, callbacks, job)
            if case.expect:
                verdict = Verdict("failed", f"expected a {case.expect}, but the case ran")
        except DistFFTError as error:
            if case.expect and isinstance(error, EXPECTED[case.expect]):
                verdict = Verdict("passed", f"refused as expected: {error}")
            else:
                verdict = Verdict("error", located(case, error))
    return Result(case.name, ranks=job.comm.size, backend=backend, engine=engine, **call, **verdict._asdict())


def _run(case: Case, fft: Plan, callbacks: CaseCallbacks, job: Job) -> tuple[Verdict, dict[str, Any]]:
    """Returns the verdict, and the result's entries about the first call."""
    job.report("filling the input")
    gathering = case.validate in ("auto", "gather")
    reserve = VALIDATION_BYTES * case.full_spectrum_size if gathering else 0
    prepared = PreparedCase(case, fft, callbacks, reserve_on_root=reserve)
    check: GatheredCheck | ChecksumCheck | None = None
    if gathering and not prepared.lacking_on_root:
        check = GatheredCheck(prepared)
    elif case.validate != "none":
        check = ChecksumCheck(prepared)
    job.report("transforming")
    began = time.perf_counter()
    prepared.transform()
    seconds, callers = zip(*job.comm.allgather((time.perf_counter() - began, fft.callbacks_by)), strict=True)
    callbacks_by = max(filter(None, callers), key=len, default=None)
    call = {"seconds": max(seconds), "transformed_by": fft.transformed_by, "callbacks_by": callbacks_by}
    job.report("writing and validating" if case.output.file else "validating")
    # Written first, since validation may overwrite the output.
    output, file = prepared.output, case.output.file
    with PendingWrite(output.side, output.argument, file, job.comm) if file else nullcontext() as pending:
        if not check and case.round_trip:
            prepared.undo()
        verdict = check.verdict() if check else Verdict("unchecked", "validate is none")
        if pending and verdict.status != "failed" and not case.expect:
            pending.publish()
    return verdict, call


def time_case(case: Case, job: Job, repeats: int) -> Timing:
    """Times a case's transform, without validating or saving it."""
    case, comm = job.fitted(case), job.comm
    with job.planned(case) as fft, closing(CaseCallbacks(fft.backend)) as callbacks:
        job.report("filling the input")
        medians = _median_times(PreparedCase(case, fft, callbacks), job, repeats)
        peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        by_rank, peaks, workspaces = zip(*comm.allgather((medians, peak, fft.workspace_bytes)), strict=True)
    seconds, phases = max(by_rank, key=lambda medians: medians[0])
    stages = sum(math.log2(axis.length) for axis in case.transformed)
    points = math.prod(case.shape) * math.prod(axis.length / axis.points for axis in case.transformed)
    gflops = (2.5 if case.real else 5) * points * stages / seconds / 1e9
    return Timing(case.name, comm.size, fft.backend, fft.engine, seconds, gflops, phases, max(peaks), max(workspaces))


def _median_times(prepared: PreparedCase, job: Job, repeats: int) -> tuple[float, dict[str, float]]:
    """This rank's seconds for a call, and for each of its phases."""
    totals, phases = [], []
    for number in range(WARM_UPS + repeats):
        job.report(f"call {number + 1} of {WARM_UPS + repeats}")
        if prepared.case.placement == "in_place":
            prepared.fill_input()
        job.comm.Barrier()
        began = time.perf_counter()
        prepared.transform()
        totals.append(time.perf_counter() - began)
        phases.append(prepared.fft.timings)
    by_phase = {name: float(np.median([call[name] for call in phases[WARM_UPS:]])) for name in phases[-1]}
    return float(np.median(totals[WARM_UPS:])), by_phase


def located(case: Case | Unreadable, error: Exception) -> str:
    """An error's message, with the case's file and line unless it has one already."""
    return str(error) if isinstance(case, Unreadable) or f"{case.file}:" in str(error) else f"{case.where}: {error}"


def exit_status(results: Iterable[Result]) -> int:
    statuses = {result.status for result in results}
    if "failed" in statuses:
        return WRONG_RESULT
    return BAD_INPUT if "error" in statuses else FINE
