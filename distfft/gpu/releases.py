"""Frees a device's resources once nothing refers to them."""

import atexit
import queue
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any


class Releaser:
    """A thread that frees what was dropped.

    A finalizer that waited for the GPU would swallow the exception of any signal handler that ran meanwhile. Here the
    thread that drops an object runs no Python code for it.
    """

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[weakref.ref[Any] | threading.Event | None] = queue.SimpleQueue()
        self._releases: dict[int, tuple[weakref.ref[Any], Callable[[], None]]] = {}
        self._failures: list[Exception] = []
        self._thread = threading.Thread(target=self._work, name="distfft releases", daemon=True)
        with suppress(RuntimeError):  # the interpreter is shutting down
            self._thread.start()
        atexit.register(self._stop)

    def add(self, holder: object, release: Callable[[], None]) -> None:
        reference = weakref.ref(holder, self._queue.put)
        self._releases[id(reference)] = reference, release

    def wait(self, quietly: bool = False) -> None:
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._queue.put(done := threading.Event())
            done.wait()
        if self._failures and not quietly:
            raise self._failures.pop()

    def _stop(self) -> None:
        """The driver takes back whatever is dropped after this."""
        try:
            self.wait()
        finally:
            self._queue.put(None)
            if self._thread.is_alive():
                self._thread.join()

    def _work(self) -> None:
        waiting: list[threading.Event] = []
        while (item := self._queue.get()) is not None:
            if isinstance(item, threading.Event):
                waiting.append(item)
            else:
                try:
                    self._releases.pop(id(item))[1]()
                except Exception as error:
                    self._failures[:] = [error]
            while waiting and self._queue.empty():
                waiting.pop().set()


releaser = cache(Releaser)


def finish_releases(*, quietly: bool = False) -> None:
    """Waits until all that has been dropped is freed. A failure is raised, or if `quietly` left for the next time."""
    if releaser.cache_info().currsize:
        releaser().wait(quietly)
