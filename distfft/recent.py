"""Small caches in memory, which an object keeps as plain dicts."""

from collections.abc import Callable, Hashable
from typing import TypeVar

Key = TypeVar("Key", bound=Hashable)
Entry = TypeVar("Entry")


def recalled(recent: dict[Key, Entry], key: Key, build: Callable[[], Entry], most: int = 16) -> Entry:
    """Returns `recent[key]`, built if it is missing. Beyond `most` entries, the least recently used goes."""
    entry = recent[key] = recent.pop(key) if key in recent else build()
    if len(recent) > most:
        del recent[next(iter(recent))]
    return entry


def renewed(recent: dict[Key, Entry], key: Key, entry: Entry, most: int) -> None:
    """Makes that the most recently used entry, in place of any other with its key."""
    recent.pop(key, None)
    recalled(recent, key, lambda: entry, most)
