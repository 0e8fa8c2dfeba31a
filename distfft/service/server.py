"""The service itself: rank 0 claims submissions and records their results, and all ranks run the cases."""

import os
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

import distfft
from distfft import DistFFTError, Plan
from distfft.cases.case import Case, Unreadable
from distfft.cases.overwrites import check_outputs
from distfft.cases.reading import cases_in, check_selection, matching
from distfft.cases.running import Job, Result, run_case
from distfft.service.folder import Folder, Submission

KEPT_PLANS = 16
# Of arrays, per rank. The latest plan stays whatever its size.
KEPT_BYTES = 2**28
MOST_STARTS = 3
# Rank 0 looks at the folder, and the other ranks for its message, this often.
IDLE_SECONDS, POLL_SECONDS = 0.02, 0.01

Cases = Generator[Case | Unreadable, Result, None]


@dataclass
class CachingJob(Job):
    """A job that keeps its latest plans. All ranks keep the same, since they go by the cases alone."""

    plans: dict[str, tuple[Plan, int]] = field(default_factory=dict)  # the latest last

    def planned(self, case: Case) -> AbstractContextManager[Plan]:
        key = repr((case.plan_options(self.comm.size, None), case.devices, case.workspace))
        size = case.full_spectrum_size * case.dtype(spectral=True).itemsize // self.comm.size
        kept = self.plans.pop(key, None) or (self.new_plan(case), size)
        while self.plans and (
            len(self.plans) >= KEPT_PLANS or size + sum(each for _, each in self.plans.values()) > KEPT_BYTES
        ):
            self.plans.pop(next(iter(self.plans)))[0].close()
        self.plans[key] = kept
        return nullcontext(kept[0])


def serve(path: Path, job: CachingJob, log: Callable[[int, Result], None]) -> None:
    """Runs the cases that are submitted to a folder, until the service is stopped. Collective."""
    comm, result = job.comm, None
    with distfft.together(comm):
        folder = Folder(path, create=True) if comm.rank == 0 else None
    dispatcher = _dispatch(folder, comm.size, job.backend, log) if folder else None
    with closing(dispatcher) if dispatcher else nullcontext():
        while case := _next_case(dispatcher, result, comm):
            result = run_case(case, job)
    for plan, _ in job.plans.values():
        plan.close()


def _next_case(dispatcher: Cases | None, result: Any, comm: Any) -> Case | Unreadable | None:
    """Gives rank 0's dispatcher the last result, and all ranks its next case; None once the service is stopped."""
    case = None
    with distfft.together(comm):
        try:
            case = dispatcher.send(result) if dispatcher else None
        except StopIteration:
            pass
        finally:
            # MPI's own waits would spin.
            woken = comm.Ibcast(bytearray(1))
            while not woken.Test():
                time.sleep(POLL_SECONDS)
    return comm.bcast(case)


def _dispatch(folder: Folder, ranks: int, backend: str, log: Callable[[int, Result], None]) -> Cases:
    """Rank 0's loop, which yields each queued case and is sent its result. It ends when the service is stopped."""
    about = {"host": os.uname().nodename, "pid": os.getpid(), "ranks": ranks, "backend": backend}
    with _registered(folder, about) as stopping:
        while not stopping():
            if claim := _claim(folder):
                number, lock = claim
                with lock:
                    yield from _dispatch_submission(folder, number, stopping, log)
            else:
                time.sleep(IDLE_SECONDS)


@contextmanager
def _registered(folder: Folder, about: object) -> Iterator[Callable[[], bool]]:
    """Lists this service in the folder during the block, and gives a function that says whether it should stop."""
    name = f"services/{os.urandom(16).hex()}.json"
    with folder.locked():
        for other, alive in folder.services().items():
            if not alive:
                folder.remove_service(other)
        folder.write(name, about)
        lock = folder.try_lock(name)
    assert lock is not None
    with lock:
        yield (folder.path / name).with_suffix(".stop").exists
        with folder.locked():
            folder.remove_service(name)


def _claim(folder: Folder) -> tuple[int, IO[bytes]] | None:
    """Locks the first submission that no other service is running, and returns its number and the lock."""
    if folder.numbers("queue"):
        with folder.locked():
            for number in folder.numbers("queue"):
                if lock := folder.try_lock(f"queue/{number}.json"):
                    return number, lock
    return None


def _dispatch_submission(
    folder: Folder, number: int, stopping: Callable[[], bool], log: Callable[[int, Result], None]
) -> Cases:
    record, cases = _resume(folder, number)
    for position, case in enumerate(cases, 1):
        if stopping():
            return
        if record.starts >= MOST_STARTS:
            case = Unreadable(case.name, f"a service ended during this case {record.starts} times, so it was given up")
        with folder.locked():
            if (folder.path / f"queue/{number}.cancel").exists():
                folder.record(replace(record, state="cancelled"))
                return
            folder.record(replace(record, starts=record.starts + 1))
        result = yield case
        state = "done" if position == len(cases) else "running"
        record = replace(record, results=(*record.results, result), starts=0, state=state)
        with folder.locked():
            folder.record(record)
        log(number, result)


def _resume(folder: Folder, number: int) -> tuple[Submission, list[Case | Unreadable]]:
    """A submission's record, and the cases that have no result yet. One that cannot be read becomes one bad case."""
    with folder.locked():
        try:
            record = folder.recorded(number)
            if record and record.finished:
                folder.dequeue(number)
                return record, []
            file, content, pattern = folder.request(number)
        except DistFFTError as error:
            return Submission(number, "", "running"), [Unreadable(f"submission {number}", str(error))]
    record = record or Submission(number, str(file), "running")
    try:
        found = list(cases_in(file, content))
        remaining = matching(found, pattern)[len(record.results) :]
        check_selection(found, remaining, pattern)
        # A case that was cut short has passed this check, and its output may now exist.
        check_outputs(found, remaining[bool(record.starts) :], [file])
    except Exception as error:  # or the submission would end this service, and every later one
        return record, [Unreadable(file.stem, str(error))]
    return record, remaining
