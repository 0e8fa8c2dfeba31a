"""The one disk cache of compiled code, which many ranks may fill at once.

An entry is named by a hash of all that the compiler saw, and begins with a checksum. A cache that is damaged, full or
read-only costs time, nothing else.
"""

import hashlib
import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

MOST_BYTES = 2**29
# The size is checked after about this much has been written, since that reads the whole folder.
BYTES_PER_TRIM = 2**22
_CHECKSUM_BYTES = 32


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("DISTFFT_CACHE_DIR") or Path(home, "distfft")).expanduser().absolute()


def compiled(inputs: tuple[object, ...], compile: Callable[[], bytes]) -> bytes:
    """Returns what `compile` gave for these inputs in any earlier process, or else calls it and keeps the result."""
    name = hashlib.sha256(repr(inputs).encode()).digest()
    path = cache_folder() / f"{name.hex()[:32]}.code"
    with suppress(OSError):
        saved = path.read_bytes()
        if hashlib.sha256(name + (code := saved[_CHECKSUM_BYTES:])).digest() == saved[:_CHECKSUM_BYTES]:
            return code
    code = compile()
    with suppress(OSError):
        save(hashlib.sha256(name + code).digest() + code, path)
        # No process knows what the others have written, so the hash draws the lot.
        if int.from_bytes(name[-4:]) % BYTES_PER_TRIM < len(code):
            _trim(path.parent)
    return code


def save(content: bytes, path: Path) -> None:
    """Writes a file that appears whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    draft = path.with_suffix(f".{uuid.uuid4().hex}.code")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _trim(folder: Path) -> None:
    """Deletes the entries that were read longest ago, beyond the size limit."""
    entries = sorted(((path.stat(), path) for path in folder.glob("*.code")), key=lambda entry: -entry[0].st_atime_ns)
    total = 0
    for status, path in entries:
        total += status.st_size
        if total > MOST_BYTES:
            path.unlink(missing_ok=True)
