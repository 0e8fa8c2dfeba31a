"""A traced callback: typed nodes in evaluation order, with every constant lifted out.

Compiled code is cached by the nodes alone, so new values never recompile and are never stale.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from distfft.geometry.box import Box, Shape

INT64 = np.dtype(np.int64)


# What goes in or comes out where a C++ callback does the loading or storing.
NOTHING = np.dtype("V1")


class CppCode(NamedTuple):
    """A C++ callback, or without source one that is called through a pointer."""

    direction: str
    source: str | None
    symbol: str
    element: np.dtype[Any]
    itemsize: int  # of the caller's array


class Node(NamedTuple):
    """`op` is a NumPy ufunc's name or one of:

    value               the element, as it lies in memory
    index               the global index along axis `slot`
    constant            constants[slot]
    literal             the integer `slot`, which is part of the structure
    lookup              tables[slot][args]; negative indices count from the end
    cast, real, imag    of args[0]
    where               args[1] if args[0] else args[2]
    from_half, to_half  between single precision and the bits of one half, or of a complex pair
    address             of tables[slot], or 0 if it is empty
    foreign             calls `code`
    """

    op: str
    dtype: np.dtype[Any]
    args: tuple[int, ...] = ()
    slot: int = 0
    code: CppCode | None = None


def index_axes(nodes: Sequence[Node]) -> set[int]:
    used = {arg for node in nodes for arg in node.args}
    return {node.slot for number, node in enumerate(nodes) if node.op == "index" and number in used}


def shifted_index(nodes: Sequence[Node], number: int) -> tuple[int, int | None] | None:
    """If that node is an index, perhaps less a constant as `at.local` is: those two nodes."""
    node = nodes[number]
    if node.op == "subtract" and [nodes[arg].op for arg in node.args] == ["index", "constant"]:
        return node.args[0], node.args[1]
    return (number, None) if node.op == "index" else None


@dataclass
class Expression:
    """The last node is the result."""

    nodes: list[Node] = field(default_factory=list)
    constants: list[np.generic] = field(default_factory=list)
    tables: list[Any] = field(default_factory=list)  # host or device arrays

    @property
    def cpp(self) -> CppCode | None:
        return self.nodes[-1].code

    def add(self, node: Node) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1

    def constant(self, value: np.generic) -> int:
        self.constants.append(value)
        return self.add(Node("constant", value.dtype, slot=len(self.constants) - 1))

    def cast(self, node: int, dtype: np.dtype[Any]) -> int:
        return node if self.nodes[node].dtype == dtype else self.add(Node("cast", dtype, (node,)))

    def needed_for(self, node: int) -> list[int]:
        """The node and all that it depends on, in evaluation order."""
        needed = {node}
        for number in range(node, -1, -1):
            if number in needed:
                needed.update(self.nodes[number].args)
        return sorted(needed)


@dataclass(frozen=True)
class Place:
    """The brick that a callback is traced for."""

    box: Box
    number: int
    bricks: int
    lengths: Shape
    # Per axis, the first index that stands for a negative wave number.
    negative_from: Shape
    is_callers: bool = True  # a filter may meet the spectrum in bricks that the caller does not know
