"""The commands of the standing service. Only `serve` starts MPI."""

import sys
from argparse import Namespace

import distfft
from distfft import DistFFTError, service
from distfft.cases.overwrites import check_outputs
from distfft.cases.reading import cases_in, check_selection, content_of, files_in, matching
from distfft.cases.running import BAD_INPUT, FINE, Result, exit_status
from distfft.cli import reports
from distfft.cli.commands import job_options
from distfft.service import Submission, server
from distfft.service.folder import Folder, absolute_path


def serve(options: Namespace) -> int:
    def log(number: int, result: Result) -> None:
        reports.show(f"{number}: {reports.result_text(result)}")

    comm = distfft.world()
    # A back end that cannot run must end the service now, rather than fail every case in the queue.
    distfft.plan((1,), complex, comm=comm, backend=options.backend, threads=options.threads).close()
    server.serve(options.folder, server.CachingJob(comm, **job_options(options)), log)
    return FINE


def submit(options: Namespace) -> int:
    if not options.wait and (options.json or options.junit or options.timeout):
        raise DistFFTError("--json, --junit and --timeout go with --wait")
    # None is queued unless all can be.
    files = [file for path in options.cases for file in files_in(path)]
    contents = list(map(content_of, files))  # once, since one may be a pipe
    by_file = list(map(list, map(cases_in, files, contents)))
    selected = matching(found := [case for cases in by_file for case in cases], options.filter)
    check_selection(found, selected, options.filter)
    own_files = absolute_path(options.folder).rglob("*") if options.json or options.junit else ()
    check_outputs(found, selected, [*files, *own_files], reports.destinations(options))
    with (folder := Folder(options.folder, create=True)).locked():
        numbers = [
            folder.enqueue(absolute_path(file), content, options.filter or "").number
            for file, content, cases in zip(files, contents, by_file, strict=True)
            if matching(cases, options.filter)
        ]
    if not service.services(options.folder):
        print(f"distfft: no service is running on {options.folder}; the cases wait for one", file=sys.stderr)
    if not options.wait:
        print(*numbers, sep="\n")
        return FINE
    finished = []
    for number in numbers:
        finished.append(service.wait(options.folder, number, timeout=options.timeout))
        _show(finished[-1], in_full=True)
    results = [result for submission in finished for result in submission.results]
    complete = reports.save_results(options, results) and all(each.state == "done" for each in finished)
    return exit_status(results) or (FINE if complete else BAD_INPUT)


def status(options: Namespace) -> int:
    if not options.numbers:
        running = [
            f"{each['ranks']} ranks, process {each['pid']} on {each['host']}"
            for each in service.services(options.folder)
        ]
        print(f"services: {'; '.join(running) or 'none'}")
    for submission in service.status(options.folder, *options.numbers):
        _show(submission, in_full=bool(options.numbers))
    return FINE


def cancel(options: Namespace) -> int:
    late = {"running": "is running; its file's later cases are dropped", "done": "was done already"}
    for submission in service.status(options.folder, *options.numbers):
        state = service.cancel(options.folder, submission.number).state
        print(f"submission {submission.number} {late.get(state, 'is cancelled')}")
    return FINE


def stop(options: Namespace) -> int:
    count = service.stop(options.folder, wait=options.wait)
    print(f"services {'stopped' if options.wait else 'asked to stop'}: {count}")
    return FINE


def _show(submission: Submission, *, in_full: bool) -> None:
    outcome = f" ({reports.tally(submission.results)})" if submission.results else ""
    reports.show(f"{submission.number:<6} {submission.state:10}{reports.printable(submission.file)}{outcome}")
    if in_full:
        for result in submission.results:
            reports.show(reports.result_text(result))
