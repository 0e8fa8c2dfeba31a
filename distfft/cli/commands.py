"""What each command does. Rank 0 reads the cases and reports; every rank ends with the same status."""

import sys
from argparse import Namespace
from collections.abc import Callable
from dataclasses import asdict
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import distfft
from distfft import DistFFTError
from distfft.cases.case import Case, Unreadable
from distfft.cases.files import BUILT_IN, read_cases, read_tokens, token_case, token_text
from distfft.cases.job import Job
from distfft.cases.layouts import plan_options
from distfft.cases.overwrites import check_outputs
from distfft.cases.running import BAD_INPUT, FINE, exit_status, located, run_case
from distfft.cases.timing import time_case
from distfft.cases.token_writing import token_of
from distfft.cli import reports
from distfft.cli.doctor import examine
from distfft.cli.progress import Progress


def run(options: Namespace) -> int:
    comm, results = distfft.world(), []
    cases, progress = _start(options, comm), Progress(shown=comm.rank == 0)
    job = Job(comm, options.backend, options.fold, options.threads, options.tune, progress.report)
    for number, case in enumerate(cases, 1):
        with progress.of(case.name, number, len(cases)):
            results.append(run_case(case, job))
        _say(comm, reports.result_text(results[-1]))
    _say(comm, reports.tally(results))
    saved = _save(options.json, comm, lambda: reports.json_text([asdict(result) for result in results]))
    saved &= _save(options.junit, comm, lambda: reports.junit_text(results))
    return exit_status(results) or (FINE if saved else BAD_INPUT)


def bench(options: Namespace) -> int:
    comm, records, status = distfft.world(), [], FINE
    cases, progress = _start(options, comm), Progress(shown=comm.rank == 0)
    job = Job(comm, options.backend, options.fold, options.threads, options.tune, progress.report)
    for number, case in enumerate(cases, 1):
        try:
            with progress.of(case.name, number, len(cases)):
                timing = time_case(_readable(case), job, options.repeats)
        except DistFFTError as error:
            records.append({"name": case.name, "message": _message(case, error)})
            _say(comm, reports.error_text(case.name, _message(case, error)))
            status = BAD_INPUT
        else:
            records.append(asdict(timing))
            _say(comm, reports.timing_text(timing))
    return status if _save(options.json, comm, lambda: reports.json_text(records)) else BAD_INPUT


def explain(options: Namespace) -> int:
    status = FINE
    for entry in _selected(_found(options), options):
        try:
            case = _readable(entry)
            ranks = options.ranks or case.ranks_named
            layout = plan_options(case, ranks, None)
            text = distfft.explain(
                ranks=ranks,
                ranks_per_node=options.ranks_per_node,
                backend=options.backend,
                threads=options.threads,
                bandwidth=options.gbits * 1e9 / 8,
                latency=options.latency_us * 1e-6,
                **layout,
            )
            print(f"{reports.printable(case.name)}\n{text}")
        except DistFFTError as error:
            print(reports.error_text(entry.name, _message(entry, error)))
            status = BAD_INPUT
    return status


def doctor(options: Namespace) -> int:
    return FINE if examine() else BAD_INPUT


def convert(options: Namespace) -> int:
    """Only results go to standard output, so that it can be saved as a file."""
    status, separator = FINE, ""
    for entry in [*read_cases(options.cases), *read_tokens(options.token, options.tokens)]:
        try:
            if isinstance(entry, tuple):
                print(separator + token_text(*entry), end="")
                separator = "---\n"
            else:
                print(token_of(_readable(entry)))
        except DistFFTError as error:
            print(f"distfft: {reports.printable(str(error))}", file=sys.stderr)
            status = BAD_INPUT
    return status


def _found(options: Namespace) -> list[Case | Unreadable]:
    tokens = [
        token_case(*each) if isinstance(each, tuple) else each for each in read_tokens(options.token, options.tokens)
    ]
    return [*read_cases(options.cases or ([] if tokens else [BUILT_IN])), *tokens]


def _selected(cases: list[Case | Unreadable], options: Namespace) -> list[Case | Unreadable]:
    """What cannot be read is never filtered out, since it might have held a match."""
    pattern = options.filter or ""
    chosen = [
        case
        for case in cases
        if isinstance(case, Unreadable) or pattern in case.name or fnmatchcase(case.name, pattern)
    ]
    if not chosen:
        raise DistFFTError(f"none of the {len(cases)} cases has a name that matches {pattern!r}")
    return chosen


def _start(options: Namespace, comm: Any) -> list[Case | Unreadable]:
    cases = None
    with distfft.together(comm):
        if comm.rank == 0:
            cases = _selected(found := _found(options), options)
            every = [case for case in found if isinstance(case, Case)]
            saving = [case for case in cases if isinstance(case, Case) and options.command == "run"]
            idle = [case for case in every if id(case) not in set(map(id, saving))]
            sources = [*options.tokens, *(Path(case.where.rpartition(":")[0]) for case in every), *options.cases]
            check_outputs(saving, sources, reports.destinations(options), idle)
    return comm.bcast(cases)


def _save(file: Path | None, comm: Any, text: Callable[[], str]) -> bool:
    try:
        with distfft.together(comm):
            if comm.rank == 0 and file:
                reports.write_whole(file, text())
    except DistFFTError as error:
        _say(comm, f"distfft: cannot write {file}: {error}")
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
