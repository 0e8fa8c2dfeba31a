"""What each command does. Rank 0 reads the cases and reports; every rank ends with the same status."""

from argparse import Namespace
from collections import Counter
from dataclasses import asdict
from typing import Any

import distfft
from distfft import DistFFTError
from distfft.cases.case import Case, Unreadable
from distfft.cases.files import BUILT_IN, read_cases
from distfft.cases.layouts import plan_options
from distfft.cases.running import located, run_case
from distfft.cases.timing import time_case
from distfft.cli import reports

FINE, WRONG_RESULT, BAD_INPUT = 0, 1, 2


def run(options: Namespace) -> int:
    comm = distfft.world()
    results = []
    for case in _start(options, comm):
        results.append(run_case(case, comm, options.backend))
        _say(comm, reports.result_text(results[-1]))
    counts = Counter(result.status for result in results)
    _say(comm, ", ".join(f"{count} {status}" for status, count in counts.items()))
    saved = _save(options, comm, [asdict(result) for result in results])
    return WRONG_RESULT if counts["failed"] else BAD_INPUT if counts["error"] or not saved else FINE


def bench(options: Namespace) -> int:
    comm = distfft.world()
    records, status = [], FINE
    for case in _start(options, comm):
        try:
            timing = time_case(_readable(case), comm, options.backend, options.repeats)
        except DistFFTError as error:
            records.append({"name": case.name, "message": _message(case, error)})
            _say(comm, reports.error_text(case.name, _message(case, error)))
            status = BAD_INPUT
        else:
            records.append(asdict(timing))
            _say(comm, reports.timing_text(timing))
    return status if _save(options, comm, records) else BAD_INPUT


def explain(options: Namespace) -> int:
    status = FINE
    for entry in read_cases(options.cases):
        try:
            case = _readable(entry)
            ranks = options.ranks or case.ranks_named
            layout = plan_options(case, ranks, None)
            text = distfft.explain(
                ranks=ranks, ranks_per_node=options.ranks_per_node, backend=options.backend, **layout
            )
            print(f"{reports.printable(case.name)}\n{text}")
        except DistFFTError as error:
            print(reports.error_text(entry.name, _message(entry, error)))
            status = BAD_INPUT
    return status


def _start(options: Namespace, comm: Any) -> list[Case | Unreadable]:
    cases = None
    with distfft.together(comm):
        if comm.rank == 0:
            if options.json:
                reports.check_destination(options.json, options.cases)
            cases = list(read_cases(options.cases or [BUILT_IN]))
    return comm.bcast(cases)


def _save(options: Namespace, comm: Any, records: list[dict[str, Any]]) -> bool:
    try:
        with distfft.together(comm):
            if comm.rank == 0 and options.json:
                reports.write_json(options.json, records)
    except DistFFTError as error:
        _say(comm, f"distfft: cannot write {options.json}: {error}")
        return False
    return True


def _readable(case: Case | Unreadable) -> Case:
    if isinstance(case, Unreadable):
        raise DistFFTError(case.message)
    return case


def _message(case: Case | Unreadable, error: Exception) -> str:
    return located(case, error) if isinstance(case, Case) else str(error)


def _say(comm: Any, text: str) -> None:
    if comm.rank == 0:
        print(text)
