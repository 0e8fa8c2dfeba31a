"""Turns the ranks' own failures into the one error that all of them raise."""

import re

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
