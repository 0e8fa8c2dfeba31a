"""Submitting to a service, following a submission, and stopping."""

import fcntl
import math
import time
from contextlib import ExitStack
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from distfft import DistFFTError
from distfft.cases.files import content_of
from distfft.service.folder import Folder, Submission

Place = str | PathLike[str]
# A wait looks again after this share of its length so far, within these seconds.
PATIENCE, LEAST_PAUSE, MOST_PAUSE = 0.05, 0.003, 1.0


def submit(folder: Place, case: Place, *, wait: bool = False, timeout: float | None = None) -> Submission:
    """Queues the case file as it is now. Files that it names are read when it runs."""
    file = Path(case).expanduser().absolute()
    content, service = content_of(file), Folder(folder, create=True)
    with service.locked():
        submission = service.enqueue(file, content)
    return _finished(service, submission.number, timeout) if wait else submission


def wait(folder: Place, number: int, *, timeout: float | None = None) -> Submission:
    """Until it is done or cancelled, by a service that is running or by a later one."""
    return _finished(Folder(folder), number, timeout)


def _finished(service: Folder, number: int, timeout: float | None) -> Submission:
    began = time.monotonic()
    while True:
        with service.locked():
            submission = service.submission(number)
        if submission.finished:
            return submission
        if (waited := time.monotonic() - began) >= (math.inf if timeout is None else timeout):
            raise DistFFTError(
                f"submission {number} is still {submission.state} after {timeout:g} s; it stays in {service.path}"
            )
        time.sleep(min(max(PATIENCE * waited, LEAST_PAUSE), MOST_PAUSE))


def status(folder: Place, *numbers: int) -> list[Submission]:
    """Of those submissions, or of all."""
    service = Folder(folder)
    with service.locked():
        return list(
            map(service.submission, numbers or sorted({*service.numbers("queue"), *service.numbers("results")}))
        )


def cancel(folder: Place, number: int) -> Submission:
    """A case that is running goes on to its end, and the later ones in its file are dropped."""
    service = Folder(folder)
    with service.locked():
        submission = service.submission(number)
        if submission.state == "running":
            service.write(f"queue/{number}.cancel", None)
        elif submission.state == "queued":
            service.record(submission := replace(submission, state="cancelled"))
    return submission


def services(folder: Place) -> list[dict[str, Any]]:
    """The `host`, `pid`, `ranks` and `backend` of each that is running."""
    service = Folder(folder)
    with service.locked():
        return [service.read(name) for name in _living(service)]


def stop(folder: Place, *, wait: bool = False) -> int:
    """Each service ends after its current case, and the queue stays. Returns how many there were."""
    service = Folder(folder)
    with ExitStack() as files:
        with service.locked():
            stopped = [files.enter_context((service.path / name).open("r+b")) for name in _living(service)]
            for file in stopped:
                Path(file.name).with_suffix(".stop").touch()
        for file in stopped if wait else ():
            fcntl.flock(file, fcntl.LOCK_EX)
    return len(stopped)


def _living(service: Folder) -> list[str]:
    names = [f"services/{file.name}" for file in sorted(service.path.glob("services/*.json"))]
    return [name for name in names if service.is_held(name)]
