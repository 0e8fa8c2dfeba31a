"""A transform's adjoint is its inverse between two diagonal matrices, which this module finds.

With F and G the unnormalised forward and inverse transforms, and S and K the weights of space and of the spectrum,
the adjoint of F is S G K, and that of G is K^-1 F S^-1. Truncating and padding are each other's adjoints already.
"""

from typing import NamedTuple

from distfft.planner.problem import Problem
from distfft.planner.steps import SideName

# The ends of a line, first or last, whose terms a cosine or sine transform counts once while the others count twice.
_SINGLE_ENDS: dict[SideName, dict[str, tuple[int, ...]]] = {
    "space": {"dct1": (0, -1), "dct3": (0,), "dst3": (-1,)},
    "spectrum": {"dct1": (0, -1), "dct2": (0,), "dst2": (-1,)},
}


class Weight(NamedTuple):
    """A factor for the elements whose index along an axis is in a range."""

    axis: int
    indices: range
    factor: float


def adjoint_weights(problem: Problem, side: SideName) -> list[Weight]:
    """Returns the factors that make up S or K."""
    weights = []
    for operation in problem.operations:
        if operation.is_real and side == "spectrum":  # these modes also stand for their omitted partners
            weights.append(Weight(operation.axis, range(1, (operation.length + 1) // 2), 0.5))
        elif not operation.orthogonal:
            for end in _SINGLE_ENDS[side].get(operation.kind, ()):
                index = end % operation.length
                weights.append(Weight(operation.axis, range(index, index + 1), 0.5 if side == "space" else 2.0))
    return weights
