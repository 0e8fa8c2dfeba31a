"""How a block of threads takes on lines of one length: the radices, the threads, and the shared memory."""

import math
from typing import NamedTuple

from distfft.codegen.butterflies import prime_factors, radices_of

LARGEST_PRIME = 13
# By the size of a complex number: the largest butterfly that registers hold.
LARGEST_RADIX = {8: 32, 16: 16}
# Lines that lie across memory are taken side by side, in runs of this many bytes if they fit, and no fewer.
WIDE_RUN, NARROW_RUN = 128, 32
# From this stride on, each element of a line is on another page, and runs twice as wide pay even in one large block.
FAR_STRIDE = 2**19
USUAL_THREADS, MOST_THREADS = 128, 512
# Several blocks should fit on a multiprocessor, so that one computes while another loads.
USUAL_SHARED_BYTES = 72 * 1024
BANK_BYTES = 128
# Beside those that hold a thread's values.
SPARE_REGISTERS = 32


class LineShape(NamedTuple):
    radices: tuple[int, ...]
    threads: int  # per line
    lines: int  # per block
    skew: int  # a slot is left empty after this many, which spreads strided accesses over the banks
    pitch: int  # slots per line

    def registers(self, points: int, itemsize: int) -> int:
        values = max(math.ceil(points / radix / self.threads) * radix for radix in self.radices)
        return values * itemsize // 4 + SPARE_REGISTERS

    def shared_bytes(self, itemsize: int) -> int:
        return self.lines * self.pitch * itemsize


def line_shape(
    points: int, itemsize: int, stride: int, shared_limit: int, block: int | None = None, *, interleaved: bool = False
) -> LineShape | None:
    """None if the length has a large prime factor, or one line does not fit.

    `stride` is 0 unless the lines lie across memory at one end. Interleaved lines do so at both.
    """
    if points * itemsize > shared_limit or max(prime_factors(points), default=1) > LARGEST_PRIME:
        return None
    radices = radices_of(points, LARGEST_RADIX[itemsize])
    threads = _threads(points, radices)

    def with_lines(lines: int) -> LineShape:
        skew = 0 if radices[0] % 2 or (interleaved and lines * itemsize >= BANK_BYTES) else radices[0]
        # One more slot than points, for the Nyquist mode of a real line.
        return LineShape(radices, threads, lines, skew, (points + 1 + (points // skew if skew else 0)) | 1)

    width = 2 if stride >= FAR_STRIDE else 1
    usual = max(2 ** (USUAL_THREADS // threads).bit_length() // 2, width * WIDE_RUN // itemsize if stride else 1)
    shape, room = (
        with_lines(max(1, block // threads) if block else usual),
        min(width * USUAL_SHARED_BYTES, shared_limit),
    )
    while shape.lines > 1 and (shape.lines * threads > MOST_THREADS or shape.shared_bytes(itemsize) > room):
        shape = with_lines(shape.lines // 2)
    return shape if shape.shared_bytes(itemsize) <= shared_limit and threads <= MOST_THREADS else None


def _threads(points: int, radices: tuple[int, ...]) -> int:
    """The number that leaves the fewest idle, and then the smallest."""

    def slots(threads: int) -> int:
        return sum(math.ceil(points / radix / threads) * threads * radix for radix in radices)

    return min(sorted(points // radix for radix in radices), key=slots)
