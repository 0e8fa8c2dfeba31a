"""Writes a case as one of rocFFT's test tokens. tokens.py reads them."""

import math

from distfft import CaseError
from distfft.cases.case import ArithmeticCallback, Case, CaseBrick, CaseSide
from distfft.cases.tokens import LOAD, MOST_LENGTHS, SCALE, STORE, array_types
from distfft.geometry.box import Shape
from distfft.geometry.strides import c_strides


def token_of(case: Case) -> str:
    """The token of a case, or an error that says what no token can express."""
    if reason := _inexpressible(case):
        raise CaseError(f"{case.where}: a token cannot express {reason}")
    batch_axes = len(case.shape) - len(case.axes)
    parts: list[object] = [case.transform, "len", *case.shape[batch_axes:], case.precision]
    parts += ["ip" if case.placement == "in_place" else "op", "batch", math.prod(case.shape[:batch_axes])]
    distances: list[object] = []
    offsets: list[object] = []
    for letter, (side, shape), types in zip("io", _sides(case), array_types(case.transform), strict=True):
        if whole := _whole_brick(side, shape):
            distance, *strides = _strides(whole, batch_axes)
            parts += [f"{letter}stride", *strides, types[side.planar]]
            distances += [f"{letter}dist", distance]
        else:
            parts.append(f"{letter}field")
            for brick in side.bricks or ():
                parts += _brick_parts(brick, batch_axes)
        if whole or any(side.offset):
            offsets += [f"{letter}offset", *(*side.plane_offsets, 0)[:2]]
    parts += distances + offsets
    if case.input.callback:
        parts.append("CB")
    if case.scale != 1:
        parts.append("scale")
    if case.devices:
        parts += ["multigpu", case.devices]
    if case.workspace == "caller":
        parts.append("autoallocation_off")
    return "_".join(map(str, parts))


def _sides(case: Case) -> list[tuple[CaseSide, Shape]]:
    return [(case.input, case.input_shape), (case.output, case.output_shape)]


def _inexpressible(case: Case) -> str | None:
    """Names the first thing in the case that a token has no words for."""
    sides, ndim = (case.input, case.output), len(case.shape)
    axes_fit = len(case.axes) <= MOST_LENGTHS and case.axes in (tuple(range(ndim)), tuple(range(1, ndim)))
    reasons = {
        f"these axes: it has 1 to {MOST_LENGTHS}, in order, after at most one batch axis": not axes_fit,
        "a norm; write `norm: none`": case.norm_factor != 1,
        f"a scale other than {SCALE}": case.scale not in (1, SCALE),
        "a grid or `layout: any`; list the bricks": any(side.grid or side.free for side in sides),
        f"callbacks other than {LOAD} and {STORE} on the two sides": not _callbacks_fit(case),
        "`kinds` or `modes`": case.truncates or not all(axis.is_fourier for axis in case.transformed),
        "`s`": case.pads,
        "`box`, `engine` or `tolerance`": case.box or case.engine or case.tolerance,
        "`wire`": case.wire,
        "a file": any(side.file for side in sides),
        "`expect`": case.expect,
        "a side without bricks": any(side.bricks == () for side in sides),
        "planar data in bricks": any(side.planar and not _whole_brick(side, shape) for side, shape in _sides(case)),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _callbacks_fit(case: Case) -> bool:
    """Whether the case has no callbacks, or just those that `CB` stands for."""
    callbacks = case.input.callbacks + case.output.callbacks
    usual = [ArithmeticCallback(**LOAD), ArithmeticCallback(**STORE)]
    return not callbacks or callbacks == usual == [case.input.callback, case.output.callback]


def _whole_brick(side: CaseSide, shape: Shape) -> CaseBrick | None:
    """The side's one brick, if that is the whole array on rank 0's default device. Any other side is a field."""
    origin = (0,) * len(shape)
    if side.bricks is None:
        return CaseBrick("", 0, None, origin, shape, None, None)
    places = [(brick.rank, brick.device, brick.lower, brick.upper) for brick in side.bricks]
    return side.bricks[0] if places == [(0, None, origin, shape)] else None


def _strides(brick: CaseBrick, batch_axes: int) -> Shape:
    """A brick's strides, with the batch's distance first."""
    extents = [high - low for low, high in zip(brick.lower, brick.upper, strict=True)]
    strides = brick.stride or c_strides(extents)
    return strides if batch_axes else (max(n * step for n, step in zip(extents, strides, strict=True)), *strides)


def _brick_parts(brick: CaseBrick, batch_axes: int) -> list[object]:
    lower, upper = (brick.lower, brick.upper) if batch_axes else ((0, *brick.lower), (1, *brick.upper))
    parts: list[object] = ["brick", "lower", *lower, "upper", *upper, "stride", *_strides(brick, batch_axes)]
    if brick.rank:
        parts += ["rank", brick.rank]
    return [*parts, "dev", brick.device or 0]
