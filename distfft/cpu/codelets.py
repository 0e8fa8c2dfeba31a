"""Makes one loop of all of a tile's, so that short lines go from memory to memory in registers."""

from collections.abc import Sequence

import numpy as np

from distfft.cpu.access import Elements
from distfft.cpu.bodies import Codelet, Stage
from distfft.cpu.loops import End, Loop
from distfft.cpu.tiles import ZERO_SLOTS

# The vectors that a codelet may load, for each register. A longer one is slower than its loops on a Xeon.
LOADS_PER_REGISTER = 1.5

# A loop's number, and one of its turns.
_Turn = tuple[int, int]
# For each turn after the first loop's, which turn made each of its inputs, and at what place. None is zero.
_Sources = dict[_Turn, list[tuple[_Turn, int] | None]]


def as_codelet(loops: Sequence[Loop], line: int, registers: int) -> Loop | None:
    """Returns a loop with a turn for each group of turns that share values, if those groups are small and alike.

    `line` is the number of reals that each line loads.
    """
    most = LOADS_PER_REGISTER * registers
    if not 0 < line <= most or not _is_plain_chain(loops):
        return None
    first, last, sources = loops[0], loops[-1], _sources(loops)
    groups = _connected([(0, turn) for turn in range(len(first.reader.table))], sources)
    loads, stores = ([[turn for at, turn in group if loops[at] is end] for group in groups] for end in (first, last))
    # With whole lines in each group, none can store over what another is still to load.
    if not all(line <= len(turns) * first.reader.reals <= most for turns in loads) or not all(stores):
        return None
    codelets, constants = zip(*(_codelet(loops, group, sources) for group in groups), strict=True)
    if len(set(codelets)) > 1:
        return None
    ends = _joined(first.reader, loads), _joined(last.writer, stores)
    return Loop(codelets[0], *ends, np.array(constants), scale=last.scale)


def _is_plain_chain(loops: Sequence[Loop]) -> bool:
    """Whether only the first of several loops loads and only the last stores, with no callback or twiddle tables."""
    groups = [end.group for loop in loops for end in (loop.reader, loop.writer)]
    if len(loops) < 2 or any(groups[1:-1]) or any(loop.mapping or loop.twiddles for loop in loops):
        return False
    return all(group and not group.view.cpp for group in (groups[0], groups[-1]))


def _sources(loops: Sequence[Loop]) -> _Sources:
    sources, makers = _Sources(), dict[int, tuple[_Turn, int] | None].fromkeys(range(ZERO_SLOTS))
    for at, loop in enumerate(loops):
        for turn in range(len(loop.reader.table)):
            if not loop.reader.group:
                sources[at, turn] = [makers[slot] for slot in loop.reader.table[turn].tolist()]
            if not loop.writer.group:
                makers |= {slot: ((at, turn), place) for place, slot in enumerate(loop.writer.table[turn].tolist())}
    return sources


def _connected(loading: Sequence[_Turn], sources: _Sources) -> list[list[_Turn]]:
    """Returns the groups of turns that hand values to each other, each in the order in which they run."""
    groups = {turn: {turn} for turn in (*loading, *sources)}
    for turn, inputs in sources.items():
        joined = {turn}.union(*{id(groups[each[0]]): groups[each[0]] for each in inputs if each}.values())
        groups |= dict.fromkeys(joined, joined)
    return sorted(map(sorted, {id(group): group for group in groups.values()}.values()))


def _codelet(loops: Sequence[Loop], group: Sequence[_Turn], sources: _Sources) -> tuple[Codelet, list[float]]:
    """Returns the body that does these turns, and its constants."""
    numbers, stages, constants = {turn: number for number, turn in enumerate(group)}, list[Stage](), list[float]()
    loaded, stored, results = loops[0].reader.reals, loops[-1].writer.reals, 0
    for at, turn in group:
        loop = loops[at]
        if at:
            inputs = tuple(each and (numbers[each[0]], each[1]) for each in sources[at, turn])
        else:
            inputs = tuple((-1, len(stages) * loaded + place) for place in range(loaded))
        stages.append(Stage(loop.body, inputs, len(constants), results if loop.writer.group else None))
        constants += [] if loop.constants is None else loop.constants[turn].tolist()
        results += stored * bool(loop.writer.group)
    return Codelet(tuple(stages)), constants


def _joined(end: End, turns: Sequence[Sequence[int]]) -> End:
    """The end that takes each of these lists of turns at once."""
    access, count = end.access, len(turns[0])
    assert isinstance(access, Elements)
    gaps = tuple((turn * access.elements + place, always) for turn in range(count) for place, always in access.gaps)
    table = end.table[np.array(turns)].reshape(len(turns), -1)
    return End(access._replace(elements=access.elements * count, gaps=gaps), table, end.group)
