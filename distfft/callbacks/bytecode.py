"""Reads from a function's bytecode which outer variables and attributes it uses."""

from dis import get_instructions
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import NamedTuple

_WRITING_FILES = frozenset({"dump", "tofile"})
_EFFECTS = frozenset({"STORE_ATTR", "DELETE_ATTR", "IMPORT_NAME", "CHECK_EXC_MATCH", "MATCH_CLASS", "LOAD_BUILD_CLASS"})
_FORMATTING = frozenset({"FORMAT_VALUE", "FORMAT_SIMPLE", "FORMAT_WITH_SPEC"})
# The methods behind the instructions and operators that change a list or a dict.
_CHANGES = dict.fromkeys(["STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR"], "__setitem__")
_CHANGES |= {"+=": "__iadd__", "*=": "__imul__", "|=": "__ior__"}


class Names(NamedTuple):
    """What some code, or any nested in it, uses."""

    globals: frozenset[str]
    attributes: frozenset[str]
    writes_globals: bool
    written_cells: frozenset[str]
    is_opaque: bool  # it assigns an attribute, imports, catches errors, or asks for a type
    may_format: bool


@lru_cache(maxsize=1024)
def names_in(code: CodeType) -> Names:
    codes = [code]
    for outer in codes:
        codes += [each for each in outer.co_consts if isinstance(each, CodeType)]
    instructions = [instruction for each in codes for instruction in get_instructions(each)]

    def used(*operations: str) -> frozenset[str]:
        return frozenset(each.argval for each in instructions if each.opname in operations)

    attributes = used("LOAD_ATTR", "LOAD_METHOD")
    operations = {each.argrepr if each.opname == "BINARY_OP" else each.opname for each in instructions}
    is_prying = any(name.startswith("__") and name != "__class__" for name in attributes)
    has_bare_except = ("PUSH_EXC_INFO", "POP_TOP") in pairwise(each.opname for each in instructions)
    texts = [each for each in used("LOAD_CONST") if type(each) is str]
    return Names(
        used("LOAD_GLOBAL"),
        attributes - {"__class__"} | {_CHANGES[each] for each in operations & _CHANGES.keys()},
        bool(used("STORE_GLOBAL", "DELETE_GLOBAL")),
        used("STORE_DEREF", "DELETE_DEREF"),
        is_prying or has_bare_except or bool(operations & _EFFECTS or attributes & _WRITING_FILES),
        bool(operations & _FORMATTING or "format" in attributes or any("%" in text for text in texts)),
    )
