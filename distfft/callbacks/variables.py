"""Finds in a function's bytecode what it reaches beyond its arguments."""

import dis
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

_GLOBAL_WRITES = "STORE_GLOBAL", "DELETE_GLOBAL"
_CELL_WRITES = "STORE_DEREF", "DELETE_DEREF"
_ATTRIBUTE_READS = "LOAD_ATTR", "LOAD_METHOD"
_NAMED_READS = "LOAD_GLOBAL", *_ATTRIBUTE_READS


class Variables(NamedTuple):
    """The names that some code, or any nested in it, uses."""

    globals: tuple[str, ...]
    attributes: frozenset[str]
    writes_globals: bool
    written_cells: frozenset[str]
    only_reads: bool  # it imports nothing, sets no global or attribute, and catches no exception


@lru_cache(maxsize=1024)
def variables_of(code: CodeType) -> Variables:
    instructions = _instructions(code)

    def named_by(*operations: str) -> frozenset[str]:
        return frozenset(each.argval for each in instructions if each.opname in operations)

    only_reads = all(
        each.opname in _NAMED_READS if each.opcode in dis.hasname else each.opname != "PUSH_EXC_INFO"
        for each in instructions
    )
    return Variables(
        tuple(named_by("LOAD_GLOBAL")),
        named_by(*_ATTRIBUTE_READS),
        bool(named_by(*_GLOBAL_WRITES)),
        named_by(*_CELL_WRITES),
        only_reads,
    )


def _instructions(code: CodeType) -> list[dis.Instruction]:
    inner = (_instructions(each) for each in code.co_consts if isinstance(each, CodeType))
    return sum(inner, list(dis.get_instructions(code)))
