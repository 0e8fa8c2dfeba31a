"""A case, as read from its file."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from distfft import complex32
from distfft.files.names import ArrayName

Shape = tuple[int, ...]


@dataclass(frozen=True)
class ArithmeticCallback:
    op: str
    scalar: float
    form: str = "python"


@dataclass(frozen=True, eq=False)
class PythonCallback:
    where: str
    file: Path
    function: str
    data: Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class CppCallback:
    source: str
    symbol: str
    data: Mapping[str, Any] | None
    files: tuple[Path, ...] = ()  # that the source came from


CaseCallback = ArithmeticCallback | PythonCallback | CppCallback


@dataclass(frozen=True)
class CaseBrick:
    where: str
    rank: int
    device: int | None  # None for the rank's default
    lower: Shape
    upper: Shape
    stride: Shape | None
    callback: CaseCallback | None


@dataclass(frozen=True)
class CaseSide:
    """The input with its load callbacks, or the output with its store callbacks."""

    grid: Shape | None = None
    bricks: tuple[CaseBrick, ...] | None = None
    free: bool = False
    callback: CaseCallback | None = None
    planar: bool = False
    offset: Shape = ()  # in elements, for all planes or for each
    file: ArrayName | None = None

    @property
    def callbacks(self) -> list[CaseCallback]:
        return list(filter(None, [self.callback, *(brick.callback for brick in self.bricks or ())]))


@dataclass(frozen=True)
class Case:
    where: str
    name: str
    shape: Shape
    axes: Shape
    transform: str = "complex_forward"
    precision: str = "double"
    placement: str = "out_of_place"
    norm: str = "backward"
    scale: float = 1.0
    seed: int = 0
    input: CaseSide = field(default_factory=CaseSide)
    output: CaseSide = field(default_factory=CaseSide)
    round_trip: bool = False
    validate: str = "auto"
    expect: str | None = None
    devices: int | None = None
    workspace: str = "own"
    wire: str | None = None

    @property
    def weakest_type(self) -> np.dtype[Any]:
        """That whose limits the result is held to."""
        return np.dtype(np.complex64) if self.wire and self.precision == "double" else self.dtype(spectral=True)

    @property
    def real(self) -> bool:
        return self.transform.startswith("real")

    @property
    def inverse(self) -> bool:
        return self.transform.endswith("inverse")

    def dtype(self, *, spectral: bool) -> np.dtype[Any]:
        real, complex_ = {"double": "dD", "single": "fF", "half": ("e", complex32)}[self.precision]
        return np.dtype(real if self.real and not spectral else complex_)

    @property
    def spectrum_shape(self) -> Shape:
        return tuple(n // 2 + 1 if self.real and axis == self.axes[-1] else n for axis, n in enumerate(self.shape))

    @property
    def points(self) -> int:
        """The product of the transformed lengths."""
        return math.prod(self.shape[axis] for axis in self.axes)

    @property
    def norm_factor(self) -> float:
        if self.norm == "ortho":
            return float(self.points**-0.5)
        return 1 / self.points if self.norm == ("backward" if self.inverse else "forward") else 1.0

    @property
    def ranks_named(self) -> int:
        """The fewest ranks that can run it."""
        sides = self.input, self.output
        by_bricks = [brick.rank + 1 for side in sides for brick in side.bricks or ()]
        return max([math.lcm(*(abs(math.prod(side.grid or ())) for side in sides)), *by_bricks])


@dataclass(frozen=True)
class Unreadable:
    """Stands for a case that could not be read, so that the others still run."""

    name: str
    message: str
