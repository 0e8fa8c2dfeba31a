"""The service's folder, which is the whole protocol. docs/service.md gives its format.

A process holds a lock on the file of whatever it is doing, and loses it when it dies. That tells running work from
orphaned work without clocks.
"""

import base64
import fcntl
import json
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from os import PathLike
from pathlib import Path
from typing import IO, Any

from distfft import DistFFTError
from distfft.cases.running import Result
from distfft.files.storage import rename_durably

FORMAT = b"distfft service folder 1\n"
PARTS = ("queue", "results", "services")
_OWN_NAMES = {*PARTS, "format", "lock", "draft", "last"}


@dataclass(frozen=True)
class Submission:
    """One case file in a service's queue.

    Attributes:
        number: Counts up from 1 within the folder.
        file: The case file's absolute path.
        state: "queued", "running", "done" or "cancelled".
        results: One for each of its cases that has run.
        starts: How often a service has begun the case after those.
    """

    number: int
    file: str
    state: str = "queued"
    results: tuple[Result, ...] = ()
    starts: int = 0

    @property
    def finished(self) -> bool:
        return self.state in ("done", "cancelled")


def absolute_path(path: str | PathLike[str]) -> Path:
    """The path as another process would need it, with `~` expanded."""
    try:
        return Path(path).expanduser().absolute()
    except RuntimeError as error:
        raise DistFFTError(f"{os.fspath(path)!r} is not a usable path: {error}") from None


class Folder:
    """A service's folder. All reading and writing happens within `locked`."""

    def __init__(self, path: str | PathLike[str], *, create: bool = False) -> None:
        self.path = absolute_path(path)
        with self._reporting():
            if create:
                self.path.mkdir(0o700, parents=True, exist_ok=True)
            if not (self.path / "format").exists():
                self._check_adoptable(create)
                self.path.chmod(0o700)
                self._lay_out()
            self._check_private()
            if (found := (self.path / "format").read_bytes()) != FORMAT:
                raise DistFFTError(
                    f"{self.path} has the format {found[:40]!r}, which this distfft cannot read; upgrade it"
                )

    def _check_adoptable(self, create: bool) -> None:
        """Raises unless a folder without a format may become a service's."""
        if not create:
            raise DistFFTError(f"{self.path} is not a service folder; `distfft serve` or `distfft submit` makes one")
        self._check_owner()
        names = {entry.name for entry in self.path.iterdir()}
        # Another process may be laying it out, but only after it has made it private.
        if names - _OWN_NAMES or (names and ("lock" not in names or self.path.stat().st_mode & 0o077)):
            raise DistFFTError(f"{self.path} holds other files; name a new or empty folder for the service")

    def _lay_out(self) -> None:
        with self.locked():
            for part in PARTS:
                (self.path / part).mkdir(0o700, exist_ok=True)
            if not (self.path / "format").exists():
                self._write("format", FORMAT)

    def _check_owner(self) -> None:
        if self.path.stat().st_uid != os.geteuid():
            raise DistFFTError(
                f"{self.path} belongs to another user; a case can run code, so only its owner may use it"
            )

    def _check_private(self) -> None:
        self._check_owner()
        if self.path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            raise DistFFTError(
                f"others have access to {self.path}, and a case can run code; check it, then chmod 700 it"
            )

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DistFFTError(f"cannot use the service folder {self.path}: {error}") from error

    @contextmanager
    def locked(self) -> Iterator[None]:
        with self._reporting():
            self._check_private()
            with (self.path / "lock").open("ab") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                yield

    def try_lock(self, name: str) -> IO[bytes] | None:
        """The file, open and locked, unless a living process holds it."""
        file = (self.path / name).open("r+b")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            return None
        return file

    def _is_locked(self, name: str) -> bool:
        if file := self.try_lock(name):
            file.close()
        return not file

    def numbers(self, part: str) -> list[int]:
        """The submissions in "queue" or "results". It needs no lock."""
        with self._reporting():
            return sorted(
                int(file.stem)
                for file in (self.path / part).iterdir()
                if file.suffix == ".json" and file.stem.isdecimal()
            )

    def all_numbers(self) -> list[int]:
        return sorted({*self.numbers("queue"), *self.numbers("results")})

    def services(self) -> dict[str, bool]:
        """The name of each service's file, and whether that service is alive."""
        names = [f"services/{file.name}" for file in sorted(self.path.glob("services/*.json"))]
        return {name: self._is_locked(name) for name in names}

    def remove_service(self, name: str) -> None:
        for suffix in ".stop", ".json":
            (self.path / name).with_suffix(suffix).unlink(missing_ok=True)

    def enqueue(self, file: Path, content: bytes, pattern: str) -> Submission:
        last = self.read("last") if (self.path / "last").exists() else max(self.all_numbers(), default=0)
        number = last + 1
        self.write("last", number)
        request = {"file": str(file), "content": base64.b64encode(content).decode()}
        self.write(f"queue/{number}.json", request | ({"pattern": pattern} if pattern else {}))
        return Submission(number, str(file))

    def request(self, number: int) -> tuple[Path, bytes, str]:
        """A queued case file's path and content, and the pattern that selects among its cases."""
        name = f"queue/{number}.json"
        if (self.path / name).lstat().st_uid != os.geteuid():
            raise DistFFTError(f"{self.path / name} was written by another user")
        with self._parsing(name):
            request = self.read(name)
            return Path(request["file"]), base64.b64decode(request["content"]), str(request.get("pattern", ""))

    def recorded(self, number: int) -> Submission | None:
        """A submission's record, or None until a service has started on it."""
        if not (self.path / (name := f"results/{number}.json")).exists():
            return None
        with self._parsing(name):
            record = self.read(name)
            return Submission(**record | {"results": tuple(Result(**each) for each in record["results"])})

    def submission(self, number: int) -> Submission:
        """A submission as it stands. It is running only while a living service holds its lock."""
        record, name = self.recorded(number), f"queue/{number}.json"
        if record and record.finished:
            return record
        if not (self.path / name).exists():
            raise DistFFTError(f"{self.path} has no submission {number!r}")
        record = record or Submission(number, str(self.request(number)[0]))
        return replace(record, state="running" if self._is_locked(name) else "queued")

    def record(self, submission: Submission) -> None:
        """Saves its results so far. A finished one leaves the queue."""
        self.write(f"results/{submission.number}.json", asdict(submission))
        if submission.finished:
            self.dequeue(submission.number)

    def dequeue(self, number: int) -> None:
        for suffix in "cancel", "json":
            (self.path / f"queue/{number}.{suffix}").unlink(missing_ok=True)

    @contextmanager
    def _parsing(self, name: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, KeyError, TypeError) as error:
            raise DistFFTError(f"{self.path / name} is damaged: {error!r}") from error

    def read(self, name: str) -> Any:
        with self._parsing(name):
            return json.loads((self.path / name).read_bytes())

    def write(self, name: str, value: Any) -> None:
        self._write(name, json.dumps(value).encode())

    def _write(self, name: str, content: bytes) -> None:
        """Replaces a file as a whole, which is on the disk when this returns."""
        with (self.path / "draft").open("wb") as draft:
            draft.write(content)
            draft.flush()
            os.fsync(draft.fileno())
        rename_durably(self.path / "draft", self.path / name)
