"""The client of the service, a standing job that takes cases from a folder. Clients need no MPI."""

import fcntl
import time
from contextlib import ExitStack
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from distfft import DistFFTError
from distfft.cases.reading import content_of
from distfft.service.folder import Folder, Submission, absolute_path

__all__ = ["Submission", "cancel", "services", "status", "stop", "submit", "wait"]

Place = str | PathLike[str]
# A wait looks again after this share of its length so far, within these seconds.
PAUSE_SHARE, LEAST_PAUSE, MOST_PAUSE = 0.05, 0.003, 1.0


def submit(
    folder: Place, case: Place, *, wait: bool = False, timeout: float | None = None, pattern: str = ""
) -> Submission:
    """Queues a case file as it is now. The files that it names are read when it runs.

    Args:
        folder: The service's folder, which is made if it is new. No service need be running.
        case: The case file.
        wait: Returns only once the submission has finished, with its results.
        timeout: The most seconds to wait. After the error the submission stays queued.
        pattern: Runs only the cases whose names contain it, or match it as a shell pattern.
    """
    file = absolute_path(case)
    content, service = content_of(file), Folder(folder, create=True)
    with service.locked():
        submission = service.enqueue(file, content, pattern)
    return _finished(service, submission.number, timeout) if wait else submission


def wait(folder: Place, number: int, *, timeout: float | None = None) -> Submission:
    """Returns a submission once it is done or cancelled, by a service that is running or by a later one.

    Args:
        folder: The service's folder.
        number: The submission's number.
        timeout: The most seconds to wait. After the error the submission stays queued.
    """
    return _finished(Folder(folder), number, timeout)


def _finished(service: Folder, number: int, timeout: float | None) -> Submission:
    began = time.monotonic()
    while True:
        with service.locked():
            submission = service.submission(number)
        if submission.finished:
            return submission
        waited = time.monotonic() - began
        if timeout is not None and waited >= timeout:
            raise DistFFTError(
                f"submission {number} is still {submission.state} after {timeout:g} s; it stays in {service.path}"
            )
        time.sleep(min(max(PAUSE_SHARE * waited, LEAST_PAUSE), MOST_PAUSE))


def status(folder: Place, *numbers: int) -> list[Submission]:
    """Returns submissions with their states and their results so far.

    Args:
        folder: The service's folder.
        numbers: Those of the submissions; all by default.
    """
    service = Folder(folder)
    with service.locked():
        return [service.submission(number) for number in numbers or service.all_numbers()]


def cancel(folder: Place, number: int) -> Submission:
    """Takes a submission out of the queue. A running case goes on to its end, and its file's later ones are dropped.

    Args:
        folder: The service's folder.
        number: The submission's number.
    """
    service = Folder(folder)
    with service.locked():
        submission = service.submission(number)
        if submission.state == "running":
            service.write(f"queue/{number}.cancel", None)
        elif submission.state == "queued":
            service.record(submission := replace(submission, state="cancelled"))
    return submission


def services(folder: Place) -> list[dict[str, Any]]:
    """Returns the `host`, `pid`, `ranks` and `backend` of each service that is running.

    Args:
        folder: The services' folder.
    """
    service = Folder(folder)
    with service.locked():
        return [service.read(name) for name in _living(service)]


def stop(folder: Place, *, wait: bool = False) -> int:
    """Ends each service after its current case, and returns how many there were. The queue stays.

    Args:
        folder: The services' folder.
        wait: Returns only once they have ended.
    """
    service = Folder(folder)
    with ExitStack() as files:
        with service.locked():
            stopped = [files.enter_context((service.path / name).open("r+b")) for name in _living(service)]
            for file in stopped:
                Path(file.name).with_suffix(".stop").touch()
        if wait:
            for file in stopped:
                fcntl.flock(file, fcntl.LOCK_EX)
    return len(stopped)


def _living(service: Folder) -> list[str]:
    return [name for name, alive in service.services().items() if alive]
