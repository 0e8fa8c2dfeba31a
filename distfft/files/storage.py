"""File-system steps that a kill or a second writer cannot spoil: locks, drafts and exact writes."""

import errno
import fcntl
import os
import stat
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

POLL_SECONDS = 0.005
# A lock that is not touched for this long is stale. Its holder touches it ten times as often.
DEAD_SECONDS = 20.0


class Marker(NamedTuple):
    """Bytes at an offset, by which a process knows that it sees a file as another left it. The default fits any."""

    offset: int = 0
    content: bytes = b""

    def is_in(self, descriptor: int) -> bool:
        return os.pread(descriptor, len(self.content), self.offset) == self.content


class Allocation(NamedTuple):
    """The file that the ranks are to fill, and the offset of each array in it."""

    path: Path
    offsets: list[int]
    marker: Marker = Marker()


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
    """Waits until no other job is writing `file`, and keeps others waiting during the block.

    The lock is a file's existence, since `flock` may be absent or hold only within a host.
    """
    lock, stream = _beside(file, "lock"), None
    while stream is None:
        try:
            stream = lock.open("xb", buffering=0)
        except FileExistsError:
            with suppress(FileNotFoundError):
                _wait_for_holder(lock, file)
    released = threading.Event()

    def heartbeat() -> None:
        while not released.wait(DEAD_SECONDS / 10):
            with suppress(OSError, ValueError):
                os.utime(stream.fileno())

    with stream:
        try:
            while try_lock(stream, fcntl.LOCK_EX) is False:  # a waiting job is looking at it
                time.sleep(POLL_SECONDS)
            stream.write(os.uname().nodename.encode())
            threading.Thread(target=heartbeat, daemon=True).start()
            yield
        finally:
            released.set()
            if _is_at(stream, lock):
                lock.unlink()


def _wait_for_holder(lock: Path, file: Path) -> None:
    """Waits until the lock is gone. If its holder was killed, it removes the lock and that job's drafts."""
    last_touch, since = None, 0.0
    while True:
        with lock.open("rb") as stream:
            if (touch := os.fstat(stream.fileno()).st_mtime_ns) != last_touch:
                last_touch, since = touch, time.monotonic()
            on_this_host = stream.read() == os.uname().nodename.encode()
            free = try_lock(stream, fcntl.LOCK_EX)
            dead = (on_this_host and free) or (free is not False and time.monotonic() - since > DEAD_SECONDS)
            if dead and _is_at(stream, lock):
                for leftover in *file.parent.glob(_beside(file, "*.draft").name), lock:
                    leftover.unlink(missing_ok=True)
                return
        time.sleep(POLL_SECONDS)


def is_being_written(file: Path) -> bool:
    """Whether a job is within `only_writer`."""
    with suppress(OSError), _beside(file.resolve(), "lock").open("rb") as stream:
        return try_lock(stream, fcntl.LOCK_SH) is False
    return False


def _beside(file: Path, ending: str) -> Path:
    """Names a hidden file next to `file`, by a hash, since its own name may be too long to add to."""
    return file.with_name(f".distfft-{zlib.crc32(os.fsencode(file.name)):08x}.{ending}")


def _is_at(stream: IO[bytes], path: Path) -> bool:
    """Whether the path still leads to the open file."""
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(stream.fileno()), path.stat())
    return False


class Draft:
    """A hidden file that takes the place of `destination` once it is whole."""

    def __init__(self, destination: Path) -> None:
        self._destination = destination
        self.path = _beside(destination, f"{os.urandom(8).hex()}.draft")
        if destination.exists() and not os.access(destination, os.W_OK):  # which renaming would overlook
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(destination))
        self.stream = self.path.open("x+b", buffering=0)
        with suppress(OSError):  # there may be no old file, or its group may be closed to this user
            old = destination.stat()
            self.path.chmod(old.st_mode | stat.S_IRUSR | stat.S_IWUSR)
            os.chown(self.path, -1, old.st_gid)

    def publish(self) -> None:
        with suppress(FileNotFoundError):
            self.path.chmod(self._destination.stat().st_mode)
        os.fsync(self.stream.fileno())
        rename_durably(self.path, self._destination)

    def close(self) -> None:
        """Removes it, unless it was published."""
        self.path.unlink(missing_ok=True)
        self.stream.close()


def rename_durably(file: Path, destination: Path) -> None:
    """Renames a file and syncs its new folder, so that a power cut cannot bring the old file back."""
    file.replace(destination)
    with suppress(OSError), ExitStack() as cleanup:  # not every file system can, and the file is in place already
        cleanup.callback(os.close, folder := os.open(destination.parent, os.O_RDONLY))
        os.fsync(folder)


def is_stream(file: Path) -> bool:
    """Whether it is a pipe, a device or this process's redirected output, which is added to rather than replaced."""
    if file.is_file():
        return any(os.path.samestat(file.stat(), os.fstat(descriptor)) for descriptor in (1, 2))
    return file.exists()


def write_text(file: Path, text: str) -> None:
    """Replaces a file with UTF-8 text, wholly or not at all."""
    with closing(Draft(file.resolve())) as draft:
        write_at(draft.stream.fileno(), text.encode(), 0)
        draft.publish()


def write_at(descriptor: int, content: Any, offset: int) -> None:
    """Writes all of some bytes, which one `pwrite` need not do."""
    while (count := os.pwrite(descriptor, content, offset)) < len(content):
        content, offset = memoryview(content)[count:], offset + count
