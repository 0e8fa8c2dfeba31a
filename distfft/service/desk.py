"""Rank 0's side of the folder: it claims submissions, hands out their cases, and records the results."""

import os
import socket
import time
import uuid
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import IO

from distfft import DistFFTError
from distfft.cases.case import Case, Unreadable
from distfft.cases.files import cases_in
from distfft.cases.overwrites import check_outputs
from distfft.cases.running import Result
from distfft.service.folder import Folder, Submission

MOST_STARTS = 3
IDLE_SECONDS = 0.02

Cases = Generator[Case | Unreadable, Result, None]


def hand_out(folder: Folder, ranks: int, backend: str, log: Callable[[int, Result], None]) -> Cases:
    """Sleeps until there is a case, and takes its result in return. Ends when the service is stopped."""
    about = {"host": socket.gethostname(), "pid": os.getpid(), "ranks": ranks, "backend": backend}
    with _registered(folder, about) as stopping:
        while not stopping():
            if claim := _claim(folder):
                with claim[1]:
                    yield from _work_through(folder, claim[0], stopping, log)
            else:
                time.sleep(IDLE_SECONDS)


@contextmanager
def _registered(folder: Folder, about: object) -> Iterator[Callable[[], bool]]:
    name = f"services/{uuid.uuid4().hex}.json"
    with folder.locked():
        _forget_the_dead(folder)
        folder.write(name, about)
        held = folder.hold(name)
    assert held is not None
    with held:
        yield (folder.path / name).with_suffix(".stop").exists
        with folder.locked():
            for suffix in ".json", ".stop":
                (folder.path / name).with_suffix(suffix).unlink(missing_ok=True)


def _forget_the_dead(folder: Folder) -> None:
    for file in folder.path.glob("services/*.json"):
        if not folder.is_held(f"services/{file.name}"):
            file.with_suffix(".stop").unlink(missing_ok=True)
            file.unlink()


def _claim(folder: Folder) -> tuple[int, IO[bytes]] | None:
    if folder.numbers("queue"):
        with folder.locked():
            for number in folder.numbers("queue"):
                if held := folder.hold(f"queue/{number}.json"):
                    return number, held
    return None


def _work_through(
    folder: Folder, number: int, stopping: Callable[[], bool], log: Callable[[int, Result], None]
) -> Cases:
    record, cases = _resume(folder, number)
    while not record.finished and not stopping():
        case = cases[len(record.results)]
        if record.starts >= MOST_STARTS:
            case = Unreadable(case.name, f"a service ended during this case {record.starts} times, so it was given up")
        with folder.locked():
            cancelled = (folder.path / f"queue/{number}.cancel").exists()
            record = replace(record, state="cancelled") if cancelled else replace(record, starts=record.starts + 1)
            folder.record(record)
        if not cancelled:
            result = yield case
            results = (*record.results, result)
            record = replace(
                record, results=results, starts=0, state="done" if len(results) >= len(cases) else "running"
            )
            with folder.locked():
                folder.record(record)
            log(number, result)


def _resume(folder: Folder, number: int) -> tuple[Submission, list[Case | Unreadable]]:
    """Where the last service left off. A submission that cannot be read becomes one bad case."""
    with folder.locked():
        try:
            record = folder.recorded(number)
            if record and record.finished:
                folder.dequeue(number)
                return record, []
            file, content = folder.request(number)
        except DistFFTError as error:
            return Submission(number, "", "running"), [Unreadable(f"submission {number}", str(error))]
    cases = list(cases_in(file, content))
    remaining = cases[len(record.results) if record else 0 :]
    try:
        check_outputs([case for case in remaining if isinstance(case, Case)], [file])
    except DistFFTError as error:
        cases = [Unreadable(case.name, str(error)) for case in cases]
    return record or Submission(number, str(file), "running"), cases
