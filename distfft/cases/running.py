"""Runs one case on all ranks, and gives each the same result."""

import math
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from itertools import chain
from typing import Any

import numpy as np

import distfft
from distfft import CallbackConflictError, DistFFTError, LayoutError, Plan
from distfft.cases.case import Case, Unreadable
from distfft.cases.job import Job
from distfft.cases.overwrites import check_outputs
from distfft.cases.probing import probe
from distfft.cases.reference import Reference
from distfft.cases.trial import Trial
from distfft.cases.validation import Verdict, judge
from distfft.files.writing import PendingWrite

FINE, WRONG_RESULT, BAD_INPUT = 0, 1, 2
EXPECTED = {"callback_conflict": CallbackConflictError, "layout_error": LayoutError}
# The gathered arrays, the reference and their temporaries, per element of the spectrum.
VALIDATION_BYTES = 7 * 16


@dataclass(frozen=True)
class Result:
    name: str
    status: str
    l2_error: float | None
    linf_error: float | None
    ranks: int
    backend: str
    engine: str | None
    seconds: float | None
    message: str


def run_case(case: Case | Unreadable, job: Job) -> Result:
    backend, seconds, engine = job.backend, None, None
    if isinstance(case, Unreadable):
        verdict = Verdict("error", case.message)
    else:
        try:
            case = job.fitted(case)
            with job.planned(case) as fft:
                backend, engine = fft.backend, fft.engine
                verdict, seconds = _run(case, fft, job)
            if case.expect:
                verdict = Verdict("failed", f"expected a {case.expect}, but the case ran")
        except DistFFTError as error:
            if case.expect and isinstance(error, EXPECTED[case.expect]):
                verdict = Verdict("passed", f"refused as expected: {error}")
            else:
                verdict = Verdict("error", located(case, error))
    return Result(case.name, ranks=job.comm.size, backend=backend, engine=engine, seconds=seconds, **asdict(verdict))


def located(case: Case, error: Exception) -> str:
    file = case.where.rpartition(":")[0]
    return str(error) if f"{file}:" in str(error) else f"{case.where}: {error}"


def _run(case: Case, fft: Plan, job: Job) -> tuple[Verdict, float]:
    comm = job.comm
    job.report("filling the input")
    with distfft.together(comm):
        if comm.rank == 0:
            check_outputs([case])
    gathering = case.validate in ("auto", "gather")
    trial = Trial(case, fft, comm, reserve_on_root=gathering * VALIDATION_BYTES * math.prod(case.spectrum_shape))
    job.report("transforming")
    began = time.perf_counter()
    trial.transform()
    seconds = max(comm.allgather(time.perf_counter() - began))
    job.report("writing and validating" if case.output.file else "validating")
    if not case.output.file:
        return _validate(trial, comm), seconds
    # Validation may overwrite the output.
    with PendingWrite(trial.output.side, trial.output.argument, case.output.file, comm) as pending:
        if (verdict := _validate(trial, comm)).status != "failed":
            pending.publish()
    return verdict, seconds


def _validate(trial: Trial, comm: Any) -> Verdict:
    case, validating = trial.case, trial.case.validate != "none"
    if case.validate == "distributed" or (validating and trial.lacking_on_root):
        return probe(trial, comm)
    output = trial.output.side.gather(trial.output.argument) if validating else None
    if case.round_trip:
        trial.undo()
    if not validating:
        return Verdict("unchecked", "validate is none")
    returned = trial.input.side.gather(trial.input.argument) if case.round_trip else None
    inputs, outputs = (comm.gather(held.pieces) for held in (trial.input, trial.output))
    verdict = None
    with distfft.together(comm), np.errstate(all="ignore"):
        if output is not None:
            reference = Reference(case, list(chain(*inputs)), list(chain(*outputs)), trial.maker)
            bricks = [[[piece.slices for piece in own] for own in side] for side in (inputs, outputs)]
            verdict = judge(case, reference, output, returned, bricks)
    return comm.bcast(verdict)


def exit_status(results: Iterable[Result]) -> int:
    statuses = {result.status for result in results}
    return WRONG_RESULT if "failed" in statuses else BAD_INPUT if "error" in statuses else FINE
