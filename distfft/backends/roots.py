"""Twiddle factors."""

import numpy as np
from numpy.typing import NDArray


def roots_of_unity(exponents: NDArray[np.int64], length: int) -> NDArray[np.complex128]:
    """exp(-2 pi i exponents / length), reduced to the nearest quarter turn so that no digits are lost."""
    quarters = (8 * exponents + length) // (2 * length)
    rest = np.exp(-0.5j * np.pi * (4 * exponents - quarters * length) / length)
    return rest * np.array([1, -1j, -1, 1j])[quarters % 4]


def stage_twiddles(radix: int, done: int) -> NDArray[np.complex128]:
    """Of one stage of Stockham's method, a row for each input but the first. `done` is the earlier radices' product."""
    return roots_of_unity(np.outer(np.arange(1, radix), np.arange(done)), done * radix)
