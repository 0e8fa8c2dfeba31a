"""The records that describe a pass to the compiled loop. Every field is an int64; sizes and strides are bytes."""

from typing import Any

import numpy as np

# NumPy's limit, and two spare entries for the mover.
MAX_AXES = 66


def _record(scalars: str, per_axis: str = "", **records: np.dtype[np.void]) -> np.dtype[np.void]:
    fields: list[Any] = [(name, np.int64) for name in scalars.split()]
    fields += [(name, np.int64, (MAX_AXES,)) for name in per_axis.split()]
    return np.dtype([*fields, *records.items()], align=True)


# A sweep's source or target.
#   segments, segment_count   a table with a row per segment: its address, then lower, upper and strides per axis
#   is_block                  the one segment is a buffer that holds whichever block is being worked on
#   direct                    lines that are contiguous may be used where they lie
#   cold                      the memory is too large to be in cache
#   rows                      scratch for one tile's lines
#   kernel, parameters        the compiled callback, or 0
#   kernel_rows               scratch between the callback and the engine
#   tile_kernel, across       a C++ callback that moves whole tiles instead, or 0, and the array's fastest axis
END = _record(
    "segments segment_count is_block itemsize direct cold rows kernel parameters kernel_rows tile_kernel across"
)

# All the lines along one axis of a block, tile by tile.
#   lengths                   of the axes that the pass transforms, as this sweep reads them; 0 for the others
#   order                     of the axes, fastest first, for visiting tiles and the lines in one
#   engine, handle            the line transform, or 0 to copy
#   group                     the lines that the engine takes at once
#   pitch                     between lines in scratch
#   zeroed_*                  offsets in a line of the imaginary parts that a real inverse must ignore, or 0
#   pads, trims               whether the engine's input or output is a full spectrum, of which a line holds a part
#   head, tail                of a spectrum, that take part
#   full, truncated           a spectrum's sizes
SWEEP = _record(
    "axis length_out engine handle group pitch zeroed_first zeroed_last pads trims head tail full truncated",
    "lengths tile order",
    source=END,
    target=END,
)

# All the blocks of a box, each taken through every sweep.
#   poll, unpolled            a function to call now and then, or 0, and the bytes done since
PASS = _record("ndim sweeps sweep_count failed_sweep poll unpolled", "lower upper block order")
