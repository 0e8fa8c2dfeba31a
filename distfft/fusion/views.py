"""Lets a view follow changes to its array, where it cannot share that array's cells: a real part, or a slice."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from distfft.fusion.arrays import TracedArray


@dataclass
class _View:
    cells: list["weakref.ref[Any]"]  # of each of its arrays, for as long as the function uses that
    sources: Sequence[TracedArray]
    nodes: list[tuple[int, ...]]  # that the sources had when it was last taken
    take: Callable[[], Any]


class Views:
    """Those of one trace."""

    def __init__(self) -> None:
        self._views: list[_View] = []

    def follow(self, view: Any, sources: Sequence[TracedArray], take: Callable[[], Any]) -> None:
        """Makes a stand-in, or a tuple of them, read-only. `take` gives it anew from the traced arrays `sources`."""
        references = []
        for array in _arrays_in(view):
            references.append(weakref.ref(cells := array.cells.copy()))
            array.cells = cells.view()
            array.cells.flags.writeable = False
        self._views.append(_View(references, sources, [each.nodes for each in sources], take))

    def refresh(self) -> None:
        """Takes those anew whose sources have been changed in place. A view of a view comes after it."""
        self._views = [view for view in self._views if any(each() is not None for each in view.cells)]
        for view in self._views.copy():
            if (nodes := [each.nodes for each in view.sources]) != view.nodes:
                view.nodes = nodes
                for reference, array in zip(view.cells, _arrays_in(view.take()), strict=True):
                    if (cells := reference()) is not None:
                        cells[...] = array.cells


def _arrays_in(view: Any) -> list[TracedArray]:
    return [each for each in (view if isinstance(view, tuple) else [view]) if type(each) is TracedArray]
