"""The kernel that ends several transforms along one axis, runs a fused function's map, and begins others."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distfft.codegen.butterflies import roots_of_unity, stage_twiddles
from distfft.codegen.cpp import header
from distfft.geometry.box import Box, with_length
from distfft.geometry.dtypes import part_of
from distfft.gpu.ends import End
from distfft.gpu.kernels.lines import butterfly_source, piece_table
from distfft.gpu.kernels.maps import ArrayMap, MapLaunch, cut_of, map_source, offset_source
from distfft.gpu.kernels.turns import BlockShape, Turn, block_shape

# The largest map that is compiled once for each point of a last butterfly.
MOST_LIGHT_NODES = 48


def merged_launches(turn: Turn, fields: End, work: ArrayMap, shared_limit: int) -> Iterator[MapLaunch]:
    """Yields one for each part of the box in which the fields, the last axis of `fields`, are cut along lines alone."""
    line_axis, field_axis = turn.operation.axis, len(fields.box.shape) - 1
    others = [axis for axis in fields.main.order if axis not in (line_axis, field_axis)]
    if parts := cut_of([fields], others):
        for part in parts:
            yield from merged_launches(turn, fields.along(*part), work.along(*part), shared_limit)
        return
    operation, box, piece = turn.operation, Box(fields.box.lower[:-1], fields.box.upper[:-1]), fields.main
    is_light = not work.arrays and len(work.nodes) <= MOST_LIGHT_NODES
    shape = block_shape(turn, shared_limit, is_light=is_light) or block_shape(turn, shared_limit)
    assert shape
    fastest = others[-1] if others else line_axis
    numbered = Box.whole(with_length(box.shape, fastest, fields.in_sectors(fastest)))
    blocks = work.grid(-(-math.prod(numbered.shape[axis] for axis in others) // shape.lines))
    is_whole = len(fields.pieces) == 1
    settings = _settings(turn, shape) | {
        "GRID": blocks,
        "IS_PADDING(at)": f"(at[{fastest}] >= {box.shape[fastest]})" if numbered.shape != box.shape else False,
        "PIECES": 0 if is_whole else box.shape[line_axis],
        "LINE_STRIDE": f"{piece.strides[line_axis] * is_whole}ll",
        "FIELD_STRIDE": f"{piece.strides[field_axis] * is_whole}ll",
    }
    dtype = operation.spectrum_dtype
    types = {"Value": dtype, "Real": part_of(dtype), "Flying": operation.dtype_out, "Stored": fields.dtype}
    source = [
        map_source(work, numbered, others, settings, turn.arrivals),
        *(f"typedef {each.name} {name};" for name, each in types.items()),
        f"INLINE int64 line_offset(const Place& at) {{ return {offset_source(piece, others * is_whole, 'at')}; }}",
        *map(butterfly_source, sorted(set(shape.radices))),
        header("gpu/kernels/twiddles"),
        header("gpu/kernels/merged"),
    ]
    pieces = None if is_whole else piece_table(fields, (*sorted(others), field_axis, line_axis))
    twiddles = _twiddles(shape.radices, turn).astype(dtype)
    code, start = "\n".join(source), piece.offset * is_whole
    yield MapLaunch(code, blocks, shape.threads, shape.shared_bytes, work, box.lower, start, pieces, twiddles)


def _settings(turn: Turn, shape: BlockShape) -> dict[str, object]:
    operation, (first, *later) = turn.operation, shape.radices
    spectrum = operation.untruncated.spectrum_length, *operation.kept, operation.spectrum_length
    space = operation.length, operation.space_length, 0, operation.space_length
    outer, inner = (spectrum, space) if operation.inverse else (space, spectrum)
    half_turns = roots_of_unity(np.arange(first), 2 * first).tolist()
    return {
        "ARRIVALS": turn.arrivals,
        "DEPARTURES": turn.departures,
        "ACROSS": turn.across,
        "LINE_AXIS": operation.axis,
        "LENGTH": operation.length,
        "POINTS": turn.points,
        "REAL": operation.is_real,
        "SPECTRAL": not operation.inverse,
        "OUTER_SIDE": ", ".join(map(str, outer)),
        "INNER_SIDE": ", ".join(map(str, inner)),
        "FIRST": first,
        "LATER_RADICES": ", ".join(map(str, later)),
        "BEFORE_LAST": _before_last(shape.radices),
        "LAST": later[-1],
        "HALF_TURNS": ", ".join(f"{{Real({each.real!r}), Real({each.imag!r})}}" for each in half_turns),
        "LINES": shape.lines,
        "BLOCK": shape.threads,
        "LEAST_BLOCKS": shape.resident,
        "ROW_PITCH": shape.pitches[0],
        "LINE_PITCH": shape.pitches[1],
        "SWIZZLE": shape.swizzle,
    }


def _before_last(radices: tuple[int, ...]) -> int:
    """The radix of the last middle stage, or 1."""
    return radices[-2] if len(radices) > 2 else 1


def _twiddles(radices: tuple[int, ...], turn: Turn) -> NDArray[Any]:
    """Those of each stage, and from `points` on those that part a real line's modes."""
    earlier, before_last = radices[: max(1, len(radices) - 2)], _before_last(radices)
    stages = [stage_twiddles(radix, math.prod(radices[place + 1 :])).ravel() for place, radix in enumerate(earlier)]
    last = roots_of_unity(np.outer(np.arange(before_last), np.arange(radices[-1])), before_last * radices[-1])
    parting = roots_of_unity(np.arange(turn.points // radices[0]), turn.operation.length)
    return np.concatenate([*stages, last.ravel(), parting])
