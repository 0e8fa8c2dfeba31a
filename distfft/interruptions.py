"""Tells errors from requests to stop."""

import itertools
import traceback
from contextlib import AbstractContextManager
from typing import Any


class ignoring_errors(AbstractContextManager[None]):
    """Suppresses any exception but an interruption. As a generator, it would leave a cycle through the traceback."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        return not interruption(error)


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
