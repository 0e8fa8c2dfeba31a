"""Turns indices into positions in the physical box, and integer wave numbers into angular ones."""

from typing import Any, NamedTuple

import numpy as np


class Ruler(NamedTuple):
    """Evenly spaced values along one axis: `(number + shift) * step`, in the precision of `step`."""

    shift: float
    step: np.floating[Any]

    def measure(self, numbers: Any) -> Any:
        """Takes an array of integers or a callback's symbol, so that both round alike."""
        real = numbers.astype(self.step.dtype)
        return (real + self.shift if self.shift else real) * self.step


class Rulers(NamedTuple):
    """For each axis, what gives its positions and its wave numbers."""

    x: tuple[Ruler, ...] = ()
    k: tuple[Ruler, ...] = ()
