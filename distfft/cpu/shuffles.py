"""Moves numbers between the lanes of vectors."""

from distfft.cpu.ir import Value


def transposed(rows: list[Value]) -> list[Value]:
    """Transposes each of the squares that lie side by side in these vectors.

    Processors interleave cheaply within 16 bytes, and beyond that move whole blocks cheaply, so it does both in turn.
    """
    lanes, group = rows[0].type.lanes, min(len(rows), 128 // rows[0].type.bits)
    zips = [
        [lane for start in range(0, lanes, group) for lane in _zipped(start + half, group // 2, lanes)]
        for half in (0, group // 2)
    ]
    for _ in range(group.bit_length() - 1):
        rows = [
            rows[start + row].shuffle(mask, rows[start + row + group // 2])
            for start in range(0, len(rows), group)
            for row in range(group // 2)
            for mask in zips
        ]
    while group < len(rows):
        low = [lanes + lane - group if lane & group else lane for lane in range(lanes)]
        masks = low, [lane + group for lane in low]
        rows = [rows[row & ~group].shuffle(masks[bool(row & group)], rows[row | group]) for row in range(len(rows))]
        group *= 2
    return rows


def _zipped(first: int, count: int, lanes: int) -> list[int]:
    return [lane + second for lane in range(first, first + count) for second in (0, lanes)]
