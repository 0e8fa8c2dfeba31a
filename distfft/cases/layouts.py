"""A case's layouts as the library's arguments."""

from typing import Any

from distfft import Brick, CaseError, Grid, LayoutError
from distfft.cases.case import Case, CaseSide, Shape


def plan_options(case: Case, ranks: int, rank: int | None) -> dict[str, Any]:
    """Keyword arguments for `distfft.plan` on one rank, or with rank None for `distfft.explain`."""
    if case.ranks_named > ranks:
        raise CaseError(
            f"{case.where}: the case needs {case.ranks_named} ranks, but the job has {ranks}; --fold wraps them"
        )
    space, spectrum = (case.output, case.input) if case.inverse else (case.input, case.output)
    options = {"devices": case.devices, "workspace": case.workspace} if rank is not None else {}
    return options | {
        "shape": case.shape,
        "dtype": case.dtype(spectral=False),
        "axes": case.axes,
        "norm": case.norm,
        "wire": case.wire,
        "space": _layout(space, case.shape, rank),
        "spectrum": _layout(spectrum, case.spectrum_shape, rank),
    }


def _layout(side: CaseSide, shape: Shape, rank: int | None) -> Any:
    if side.bricks is None:
        return Grid(*side.grid) if side.grid else "any" if side.free else None
    by_rank: dict[int, list[Brick]] = {}
    for brick in side.bricks:
        # Slices would be clipped to the array, but corners that lie outside it are a mistake.
        if not all(0 <= low <= high <= n for low, high, n in zip(brick.lower, brick.upper, shape, strict=True)):
            raise LayoutError(
                f"{brick.where}: lower {list(brick.lower)} and upper {list(brick.upper)} "
                f"are not a box within this side's shape, {list(shape)}"
            )
        by_rank.setdefault(brick.rank, []).append(Brick(tuple(map(slice, brick.lower, brick.upper)), brick.device))
    return by_rank if rank is None else by_rank.get(rank, [])
