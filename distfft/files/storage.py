"""File-system steps that a kill or a second writer cannot spoil: locks, drafts and exact writes."""

import fcntl
import os
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

POLL_SECONDS = 0.005


def try_lock(stream: IO[bytes], kind: int) -> bool | None:
    """Takes an `flock` without waiting. False if another holds it, and None on a file system without locks."""
    try:
        fcntl.flock(stream, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


@contextmanager
def only_writer(file: Path) -> Iterator[None]:
    """Waits until no other job is writing `file`, and clears away the drafts of one that was killed."""
    lock = _beside(file, "lock")
    while True:
        used_before = lock.exists()
        with lock.open("ab") as stream:
            while (locked := try_lock(stream, fcntl.LOCK_EX)) is False:
                time.sleep(POLL_SECONDS)
            if not _is_at(stream, lock):  # its last holder has removed it
                continue
            try:
                for draft in file.parent.glob(_beside(file, "*.draft").name) if locked and used_before else ():
                    draft.unlink(missing_ok=True)
                yield
            finally:
                lock.unlink(missing_ok=True)
            return


def is_being_written(file: Path) -> bool:
    """Whether a job is within `only_writer`."""
    with suppress(OSError), _beside(file.resolve(), "lock").open("rb") as stream:
        return try_lock(stream, fcntl.LOCK_SH) is False
    return False


def _beside(file: Path, ending: str) -> Path:
    # The file's own name may be too long to add to.
    return file.with_name(f".distfft-{zlib.crc32(os.fsencode(file.name)):08x}.{ending}")


def _is_at(stream: IO[bytes], path: Path) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(stream.fileno()), path.stat())
    return False


class Draft:
    """A hidden file that takes the place of `destination` once it is whole."""

    def __init__(self, destination: Path) -> None:
        self._destination, self.path = destination, _beside(destination, f"{os.urandom(8).hex()}.draft")
        self.stream = self.path.open("x+b", buffering=0)

    def publish(self) -> None:
        with suppress(FileNotFoundError):
            self.path.chmod(self._destination.stat().st_mode)
        os.fsync(self.stream.fileno())
        self.path.replace(self._destination)

    def close(self) -> None:
        """Removes it, unless it was published."""
        self.path.unlink(missing_ok=True)
        self.stream.close()


def is_stream(file: Path) -> bool:
    """Whether it is a pipe or a device, which is written to rather than replaced."""
    return file.exists() and not file.is_file()


def write_text(file: Path, text: str) -> None:
    """Replaces a file with UTF-8 text, wholly or not at all."""
    draft = Draft(file.resolve())
    try:
        write_at(draft.stream.fileno(), text.encode(), 0)
        draft.publish()
    finally:
        draft.close()


def write_at(descriptor: int, content: Any, offset: int) -> None:
    """Writes all of some bytes, which one `pwrite` need not do."""
    while (count := os.pwrite(descriptor, content, offset)) < len(content):
        content, offset = memoryview(content)[count:], offset + count
