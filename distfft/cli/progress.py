"""Shows what a long case is doing, on standard error."""

import os
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from distfft.cli.launcher import ON_TERMINAL
from distfft.cli.reports import printable

# Seconds until the first report of progress, and between the later ones. In a log they grow further apart.
TERMINAL_PAUSE, LOG_PAUSE, LONGEST_LOG_PAUSE = 0.5, 5.0, 300.0
CLEAR = "\r\x1b[K"


class Progress:
    """One line that is redrawn on a terminal, or plain lines in a log."""

    def __init__(self, *, shown: bool) -> None:
        self._shown, self._phase = shown, ""
        self._terminal = (sys.stderr.isatty() or ON_TERMINAL in os.environ) and os.environ.get("TERM") != "dumb"

    def report(self, phase: str) -> None:
        self._phase = phase

    @contextmanager
    def of(self, name: str, number: int, total: int) -> Iterator[None]:
        """Shows the progress of one case during a `with` block."""
        self._phase, ended = "starting", threading.Event()
        ticker = threading.Thread(target=self._tick, args=(f"[{number}/{total}]", printable(name), ended), daemon=True)
        if self._shown:
            ticker.start()
        try:
            yield
        finally:
            ended.set()
            if self._shown:
                ticker.join()

    def _tick(self, count: str, name: str, ended: threading.Event) -> None:
        began = time.monotonic()
        pause = TERMINAL_PAUSE if self._terminal else LOG_PAUSE
        drawn = False
        while not ended.wait(pause):
            line = f"{count} {time.monotonic() - began:.0f} s, {self._phase}: {name}"
            if self._terminal:
                drawn = True
                _write(CLEAR + line[: shutil.get_terminal_size().columns - 1])
            else:
                pause = min(2 * pause, LONGEST_LOG_PAUSE)
                _write(f"{line}\n")
        if drawn:
            _write(CLEAR)


def _write(text: str) -> None:
    sys.stderr.write(text)
    sys.stderr.flush()
