"""The commands that take cases. Rank 0 reads them and reports; every rank ends with the same status.

Only rank 0 needs YAML, so what reads cases is imported where it is used.
"""

import sys
from argparse import Namespace
from dataclasses import asdict
from typing import Any

import distfft
from distfft import DistFFTError
from distfft.cases.case import Case, Unreadable
from distfft.cases.running import BAD_INPUT, FINE, Job, exit_status, located, run_case, time_case
from distfft.cli import reports
from distfft.cli.progress import Progress


def run(options: Namespace) -> int:
    comm, results = distfft.world(), []
    cases, progress = _start(options, comm), Progress(shown=comm.rank == 0)
    job = Job(comm, report=progress.report, **job_options(options))
    for number, case in enumerate(cases, 1):
        with progress.of(case.name, number, len(cases)):
            results.append(run_case(case, job))
        _say(comm, reports.result_text(results[-1]))
    _say(comm, reports.tally(results))
    saved = comm.bcast(comm.rank == 0 and reports.save_results(options, results))
    return exit_status(results) or (FINE if saved else BAD_INPUT)


def bench(options: Namespace) -> int:
    comm, records, status = distfft.world(), [], FINE
    cases, progress = _start(options, comm), Progress(shown=comm.rank == 0)
    job = Job(comm, report=progress.report, **job_options(options))
    for number, case in enumerate(cases, 1):
        try:
            with progress.of(case.name, number, len(cases)):
                timing = time_case(_readable(case), job, options.repeats)
        except DistFFTError as error:
            records.append({"name": case.name, "message": located(case, error)})
            _say(comm, reports.error_text(case.name, located(case, error)))
            status = BAD_INPUT
        else:
            records.append(asdict(timing))
            _say(comm, reports.timing_text(timing))
    saved = not options.json or comm.bcast(comm.rank == 0 and reports.save(options.json, reports.json_text(records)))
    return status if saved else BAD_INPUT


def explain(options: Namespace) -> int:
    status = FINE
    for entry in _read(options)[1]:
        try:
            case = _readable(entry)
            ranks = options.ranks or case.ranks_named
            text = distfft.explain(
                ranks=ranks,
                ranks_per_node=options.ranks_per_node,
                backend=options.backend,
                threads=options.threads,
                bandwidth=options.gbits * 1e9 / 8,
                latency=options.latency_us * 1e-6,
                **case.plan_options(ranks, None),
            )
            reports.show(f"{reports.printable(case.name)}\n{text}")
        except DistFFTError as error:
            reports.show(reports.error_text(entry.name, located(entry, error)))
            status = BAD_INPUT
    return status


def convert(options: Namespace) -> int:
    """Prints cases as tokens and tokens as cases. Errors go to standard error, so the output can be saved."""
    from distfft.cases.reading import read_cases
    from distfft.cases.token_writing import token_of
    from distfft.cases.tokens import read_tokens, token_text

    status, separator = FINE, ""
    for entry in [*read_cases(options.cases), *read_tokens(options.token, options.tokens)]:
        try:
            if isinstance(entry, Case | Unreadable):
                reports.show(token_of(_readable(entry)))
            else:
                reports.show(separator + token_text(*entry), end="")
                separator = "---\n"
        except DistFFTError as error:
            print(f"distfft: {reports.printable(str(error))}", file=sys.stderr)
            status = BAD_INPUT
    return status


def job_options(options: Namespace) -> dict[str, Any]:
    """The options that hold for all of a job's cases, as `Job` takes them."""
    return {name: getattr(options, name) for name in ("backend", "threads", "fold", "tune", "strict")}


def _read(options: Namespace) -> tuple[list[Case | Unreadable], list[Case | Unreadable]]:
    """All cases, and those that the filter selects."""
    from distfft.cases.reading import BUILT_IN, check_selection, matching, read_cases
    from distfft.cases.tokens import read_tokens, token_case

    tokens = list(read_tokens(options.token, options.tokens))
    found = list(read_cases(options.cases if options.cases or tokens else [BUILT_IN]))
    found += [each if isinstance(each, Unreadable) else token_case(*each) for each in tokens]
    check_selection(found, selected := matching(found, options.filter), options.filter)
    return found, selected


def _start(options: Namespace, comm: Any) -> list[Case | Unreadable]:
    """The cases to run, once it is clear that the run overwrites nothing that it should not."""
    selected = None
    with distfft.together(comm):
        if comm.rank == 0:
            from distfft.cases.overwrites import check_outputs

            found, selected = _read(options)
            saving = selected if options.command == "run" else []
            check_outputs(found, saving, [*options.cases, *options.tokens], reports.destinations(options))
    return comm.bcast(selected)


def _readable(case: Case | Unreadable) -> Case:
    if isinstance(case, Unreadable):
        raise DistFFTError(case.message)
    return case


def _say(comm: Any, text: str) -> None:
    if comm.rank == 0:
        reports.show(text)
