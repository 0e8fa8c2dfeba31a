"""A traced callback: typed nodes in evaluation order, with every constant lifted out.

Compiled code is cached by the nodes and the tables' strides, so new values never recompile and are never stale.
"""

from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from distfft.geometry.box import Box, Shape
from distfft.geometry.rulers import Rulers

INT64 = np.dtype(np.int64)
MOST_NOTES = 256
# What goes in or comes out where a C++ callback does the loading or storing.
NOTHING = np.dtype("V1")
# The slot of a subtraction that makes an index local. Its constant is the brick's corner, the same at every call.
FROM_CORNER = 1


class CppCode(NamedTuple):
    """A C++ callback, or without source one that is called through a pointer."""

    direction: str
    source: str | None
    symbol: str
    element: np.dtype[Any]
    itemsize: int  # of the caller's array
    elementwise: bool = False


class Node(NamedTuple):
    """One operation, on the earlier nodes `args`. `op` is a NumPy ufunc's name or one of:

    value               the element, as it lies in memory
    index               the global index along axis `slot`
    constant            constants[slot]
    literal             the integer `slot`, which is part of the structure
    lookup              tables[slot][args]; negative indices count from the end
    frequency           the wave number of index args[0]: less the length args[2] from args[1] on
    scale               each part of args[0] times the real args[1]
    cast, real, imag    of args[0]
    where               args[1] if args[0] else args[2]
    from_half, to_half  between single precision and the bits of one half, or of a complex pair
    address             of tables[slot], or 0 if it is empty
    cpp                 calls `code`
    results             comes last, and lists them if there are other than one

    A ufunc's operands have the types of NumPy's own loop, except that the exponent of `power` may be a literal.
    """

    op: str
    dtype: np.dtype[Any]
    args: tuple[int, ...] = ()
    slot: int = 0
    code: CppCode | None = None


# A traced function starts from this node, after the element and its scale.
SCALED_VALUE = 2
# `new_node(Node, fields)` skips the named tuple's constructor, which would be much of the time that tracing takes.
new_node = tuple.__new__


def result_nodes(nodes: Sequence[Node]) -> tuple[int, ...]:
    return nodes[-1].args if nodes[-1].op == "results" else (len(nodes) - 1,)


def reach(nodes: Sequence[Node], roots: Iterable[int], is_given: Callable[[int], object] | None = None) -> list[int]:
    """Returns the nodes that the roots need, in evaluation order. It does not look behind those that are given."""
    needed, pending = set(), list(roots)
    while pending:
        if (node := pending.pop()) not in needed:
            needed.add(node)
            pending += () if is_given and is_given(node) else nodes[node].args
    return sorted(needed)


def used_nodes(nodes: Sequence[Node], located: Container[int]) -> list[int]:
    """Returns those that the last one needs. The entries of the `located` tables are found without their indices."""
    return reach(nodes, [len(nodes) - 1], lambda number: nodes[number].op == "lookup" and nodes[number].slot in located)


def index_axes(nodes: Sequence[Node]) -> set[int]:
    """Returns the axes whose index the nodes use."""
    used = {arg for node in nodes for arg in node.args}
    return {node.slot for number, node in enumerate(nodes) if node.op == "index" and number in used}


@dataclass(slots=True, eq=False)
class Structure:
    """Stands for an expression's `layout` in a key, and is quicker to compare."""

    nodes: tuple[Node, ...]
    strides: tuple[Shape, ...]


# Equal layouts get the same one, unless many others have come between them.
structure_for = lru_cache(maxsize=1024)(Structure)


@dataclass(slots=True, eq=False)
class Expression:
    """Nodes, and the numbers and arrays that they read at run time. The last node is the result."""

    nodes: list[Node] = field(default_factory=list)
    constants: list[np.generic] = field(default_factory=list)
    tables: list[Any] = field(default_factory=list)  # host or device arrays
    is_finished: bool = False  # its callback has returned, so symbols can no longer add to it
    is_shared: bool = False  # equal calls get this same object, and neither it nor its tables ever change
    structure: Structure | None = None  # once a callback has been traced
    has_arrays: bool = False  # its callback put symbols in a NumPy array

    @property
    def cpp(self) -> CppCode | None:
        return self.nodes[-1].code

    @property
    def layout(self) -> tuple[tuple[Node, ...], tuple[Shape, ...]]:
        """All that a program depends on: the nodes, and the tables' strides."""
        return tuple(self.nodes), tuple([table.strides for table in self.tables])

    def add(self, node: Node) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1

    def constant(self, value: np.generic) -> int:
        self.nodes.append(new_node(Node, ("constant", value.dtype, (), len(self.constants), None)))
        self.constants.append(value)
        return len(self.nodes) - 1

    def cast(self, node: int, dtype: np.dtype[Any]) -> int:
        if self.nodes[node].dtype == dtype:
            return node
        self.nodes.append(new_node(Node, ("cast", dtype, (node,), 0, None)))
        return len(self.nodes) - 1


def structure_of(expressions: Sequence[Expression | None]) -> Hashable:
    """All that a program depends on in a call's expressions."""
    return tuple([each and each.layout for each in expressions])


@dataclass(frozen=True)
class Place:
    """The brick that a callback is traced for."""

    box: Box
    number: int  # among this rank's bricks on its side
    bricks: int
    lengths: Shape  # of the whole array
    # Per axis, the first index that stands for a negative wave number.
    negative_from: Shape
    rulers: Rulers = Rulers()  # noqa: RUF009
    is_callers: bool = True  # a filter may meet the spectrum in bricks that the caller does not know
    # What tracing has found out for this brick, and need not work out again.
    notes: dict[Hashable, Any] = field(default_factory=dict, init=False, compare=False, repr=False)

    def note(self, key: Hashable, finding: Any) -> None:
        if len(self.notes) >= MOST_NOTES:
            self.notes.clear()
        self.notes[key] = finding
