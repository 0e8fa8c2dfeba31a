"""Turns the ranks' own failures into the one error that all of them raise, and tells them from requests to stop."""

import itertools
import re
import traceback
from typing import Any

from distfft import errors
from distfft.errors import DistFFTError


def describe(failure: BaseException) -> tuple[str, str]:
    """The error's class among distfft's, and its text. The error itself might not survive pickling."""
    known = [kind.__name__ for kind in type(failure).__mro__ if kind.__module__ == errors.__name__]
    return (known[0], str(failure)) if known else (DistFFTError.__name__, f"{type(failure).__name__}: {failure}")


def common_error(reports: list[tuple[str, tuple[str, str] | None]]) -> Exception:
    """The error that all ranks raise, from each one's call and failure."""
    failures = [(rank, *failure) for rank, (_, failure) in enumerate(reports) if failure]
    if not failures:
        rank = next(rank for rank, (call, _) in enumerate(reports) if call != reports[0][0])
        return DistFFTError(f"ranks disagree: rank 0 called {reports[0][0]}, but rank {rank} called {reports[rank][0]}")
    rank, kind, text = failures[0]
    if not re.search(rf"\brank {rank}\b", text):
        text = f"rank {rank}: {text}"
    if len(failures) > 1:
        text += f" ({len(failures)} of {len(reports)} ranks failed)"
    return getattr(errors, kind)(text)


def interruption(error: BaseException | None) -> BaseException | None:
    """The request to stop that is or caused this error: an exit, Ctrl-C, or whatever a signal handler raised."""
    while error is not None:
        if not isinstance(error, Exception) or _is_from_signal_handler(error):
            return error
        error = error.__cause__
    return None


def _is_from_signal_handler(error: BaseException) -> bool:
    """Looks in the traceback for a handler's arguments: a signal's number, and then the frame of its own caller."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        code, variables = frame.f_code, frame.f_locals
        arguments: list[Any] = []
        for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + 1]:
            value = variables.get(name)
            arguments += value if type(value) is tuple else [value]
        pairs = itertools.pairwise(arguments)
        if frame.f_back is not None and any(isinstance(one, int) and two is frame.f_back for one, two in pairs):
            return True
    return False
