"""A case as read from its file, with what follows from its keys: shapes, types, limits and the plan's arguments."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from distfft import Brick, CaseError, Grid, LayoutError, complex32
from distfft.files.names import ArrayName
from distfft.geometry.box import Shape
from distfft.testing import Limits, limits_for


@dataclass(frozen=True)
class ArithmeticCallback:
    op: str
    scalar: float
    form: str = "python"


class PythonCallback(NamedTuple):
    where: str
    file: Path
    function: str
    data: Mapping[str, Any]


class CppCallback(NamedTuple):
    source: str  # with the neighbours that it includes
    symbol: str
    data: Mapping[str, Any] | None
    files: tuple[Path, ...]
    elementwise: bool = False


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

    def folded(self, ranks: int, gpus: int | None) -> "CaseBrick":
        device = self.device % gpus if self.device and gpus else self.device
        return replace(self, rank=self.rank % ranks, device=device)


@dataclass(frozen=True)
class CaseSide:
    """The input with its load callbacks, or the output with its store callbacks."""

    grid: Shape | None = None
    bricks: tuple[CaseBrick, ...] | None = None
    free: bool = False  # `layout: any`
    callback: CaseCallback | None = None
    planar: bool = False
    offset: Shape = ()  # in elements, for all planes or for each
    file: ArrayName | None = None

    @property
    def callbacks(self) -> list[CaseCallback]:
        return list(filter(None, [self.callback, *(brick.callback for brick in self.bricks or ())]))

    @property
    def plane_offsets(self) -> Shape:
        """An offset for each plane: two for planar data, and else one."""
        offset = self.offset or (0,)
        return (offset[0], offset[-1]) if self.planar else offset[:1]

    def layout(self, shape: Shape, rank: int | None) -> Any:
        """One rank's `space` or `spectrum` for a plan; with rank None, all ranks' for `distfft.explain`."""
        if self.bricks is None:
            if self.grid:
                return Grid(*self.grid)
            return "any" if self.free else None
        by_rank: dict[int, list[Brick]] = {}
        for brick in self.bricks:
            # Slices would be clipped to the array, but corners that lie outside it are a mistake.
            if not all(0 <= low <= high <= n for low, high, n in zip(brick.lower, brick.upper, shape, strict=True)):
                raise LayoutError(
                    f"{brick.where}: lower {list(brick.lower)} and upper {list(brick.upper)} "
                    f"are not a box within this side's shape, {list(shape)}"
                )
            by_rank.setdefault(brick.rank, []).append(Brick(tuple(map(slice, brick.lower, brick.upper)), brick.device))
        return by_rank if rank is None else by_rank.get(rank, [])

    def folded(self, shape: Shape, where: str, ranks: int, gpus: int | None) -> "CaseSide":
        """Wraps the bricks onto a job's ranks and GPUs. A grid that does not fit the job becomes bricks first."""
        bricks, named = self.bricks, abs(math.prod(self.grid or ()))
        if self.grid and not (ranks % named == 0 if -1 in self.grid else ranks == named):
            bricks = _grid_bricks(self.grid, shape, where)
        if bricks is None:
            return self
        return replace(self, grid=None, bricks=tuple(brick.folded(ranks, gpus) for brick in bricks))


def _grid_bricks(grid: Shape, shape: Shape, where: str) -> tuple[CaseBrick, ...]:
    cuts = [
        [part * (length // count) + min(part, length % count) for part in range(min(count, length) + 1)]
        for length, count in zip(shape, map(abs, grid), strict=True)
    ]
    boxes = (tuple(zip(*box, strict=True)) for box in itertools.product(*map(itertools.pairwise, cuts)))
    return tuple(CaseBrick(where, rank, None, lower, upper, None, None) for rank, (lower, upper) in enumerate(boxes))


class Axis(NamedTuple):
    """One transformed axis."""

    number: int
    kind: str  # as in `kinds`, or "rfft" for the halved axis
    length: int  # of its transform
    modes: int
    points: int  # on the space side, which is padded with zeros to that length

    @property
    def is_fourier(self) -> bool:
        return self.kind in ("fft", "rfft")

    @property
    def period(self) -> int:
        """The factor by which an unscaled transform and its inverse multiply."""
        return self.length if self.is_fourier else 2 * (self.length + {"dct1": -1, "dst1": 1}.get(self.kind, 0))

    @property
    def spectrum_length(self) -> int:
        return self.modes // 2 + 1 if self.kind == "rfft" else self.modes


@dataclass(frozen=True)
class Case:
    """One transform to run. Its fields are the keys that docs/cases.md describes."""

    where: str  # its file and line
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
    kinds: tuple[str, ...] | None = None
    modes: Shape | None = None
    s: Shape | None = None
    box: tuple[float, ...] | None = None
    engine: str | None = None
    tolerance: float | None = None

    @property
    def file(self) -> str:
        return self.where.rpartition(":")[0]

    @property
    def real(self) -> bool:
        return self.transform.startswith("real")

    @property
    def inverse(self) -> bool:
        return self.transform.endswith("inverse")

    @property
    def transformed(self) -> list[Axis]:
        kinds = list(self.kinds or ["fft"] * len(self.axes))
        points = [self.shape[axis] for axis in self.axes]
        if self.real and "fft" in kinds:
            kinds[-1 - kinds[::-1].index("fft")] = "rfft"  # the last of them
        return list(map(Axis, self.axes, kinds, self.s or points, self.modes or self.s or points, points))

    @property
    def truncates(self) -> bool:
        return any(axis.modes < axis.length for axis in self.transformed)

    @property
    def pads(self) -> bool:
        return any(axis.points < axis.length for axis in self.transformed)

    @property
    def drops(self) -> bool:
        """Whether only a part of the whole transform's result is kept."""
        return self.pads if self.inverse else self.truncates

    @property
    def spectrum_shape(self) -> Shape:
        kept = {axis.number: axis.spectrum_length for axis in self.transformed}
        return tuple(kept.get(number, length) for number, length in enumerate(self.shape))

    @property
    def full_spectrum_size(self) -> int:
        """The elements of the spectrum before `modes` truncates it."""
        return math.prod(replace(self, modes=None).spectrum_shape)

    @property
    def input_shape(self) -> Shape:
        return self.spectrum_shape if self.inverse else self.shape

    @property
    def output_shape(self) -> Shape:
        return self.shape if self.inverse else self.spectrum_shape

    def dtype(self, *, spectral: bool) -> np.dtype[Any]:
        real, complex_ = {"double": "dD", "single": "fF", "half": ("e", complex32)}[self.precision]
        is_real = self.real and not (spectral and any(axis.is_fourier for axis in self.transformed))
        return np.dtype(real if is_real else complex_)

    @property
    def points(self) -> int:
        """The product of the transformed axes' periods."""
        return math.prod(axis.period for axis in self.transformed)

    @property
    def norm_factor(self) -> float:
        if self.norm == "ortho":
            return float(self.points**-0.5)
        return 1 / self.points if self.norm == ("backward" if self.inverse else "forward") else 1.0

    @property
    def gain(self) -> float:
        """The size of an output element over that of an input element, for random input."""
        filled = math.prod((axis.modes if self.inverse else axis.points) / axis.length for axis in self.transformed)
        return math.sqrt(self.points * filled) * self.norm_factor * abs(self.scale)

    @property
    def limits(self) -> Limits:
        """The errors up to which the result passes."""
        if self.tolerance is not None:
            return Limits(self.tolerance, self.tolerance)
        narrowed = self.wire and self.precision == "double"
        return limits_for(np.dtype(np.complex64) if narrowed else self.dtype(spectral=True), self.points)

    @property
    def ranks_named(self) -> int:
        """The fewest ranks that can run it."""
        sides = self.input, self.output
        by_bricks = [brick.rank + 1 for side in sides for brick in side.bricks or ()]
        return max([math.lcm(*(abs(math.prod(side.grid or ())) for side in sides)), *by_bricks])

    def opposite(self) -> "Case":
        """Returns the case that undoes this transform on the same plan. The caller undoes its callbacks."""
        transform = f"{'real' if self.real else 'complex'}_{'forward' if self.inverse else 'inverse'}"
        scale = 1 / self.scale / (self.points if self.norm == "none" else 1)
        return replace(self, transform=transform, scale=scale, input=self.output, output=self.input)

    def folded(self, ranks: int, gpus: int | None) -> "Case":
        """Returns the case with its ranks and devices wrapped onto those of a job. `gpus` is None on the CPU."""
        return replace(
            self,
            input=self.input.folded(self.input_shape, self.where, ranks, gpus),
            output=self.output.folded(self.output_shape, self.where, ranks, gpus),
            devices=self.devices and min(self.devices, gpus or self.devices),
        )

    def plan_options(self, ranks: int, rank: int | None) -> dict[str, Any]:
        """Keyword arguments for `distfft.plan` on one rank, or with rank None for `distfft.explain`."""
        if self.ranks_named > ranks:
            raise CaseError(
                f"{self.where}: the case needs {self.ranks_named} ranks, but the job has {ranks}; --fold wraps them"
            )
        space, spectrum = (self.output, self.input) if self.inverse else (self.input, self.output)
        names = ["shape", "axes", "norm", "kinds", "modes", "s", "box", "engine", "wire"]
        if rank is not None:
            names += ["devices", "workspace"]
        return {name: getattr(self, name) for name in names} | {
            "dtype": self.dtype(spectral=False),
            "space": space.layout(self.shape, rank),
            "spectrum": spectrum.layout(self.spectrum_shape, rank),
        }


class Unreadable(NamedTuple):
    """A case that could not be read. It is reported in its turn, so that the others still run."""

    name: str
    message: str
    text: str = ""  # no other case may overwrite a file that this may name
    folder: Path = Path()  # which such names are relative to
