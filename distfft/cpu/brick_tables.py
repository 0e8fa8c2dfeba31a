"""Finds the tables that a map reads at each element's own position, such as a filter's kernel.

Their strides are part of a program, so a tile walks and prefetches them as it does its arrays, and checks no index.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from distfft.callbacks.expression import FROM_CORNER, Expression, Node
from distfft.geometry.box import Shape
from distfft.geometry.dtypes import DType
from distfft.planner.steps import Folding


class BrickTable(NamedTuple):
    """An element's entry lies `offset` bytes after the table's address, plus its index times the `strides`."""

    slot: int
    dtype: DType
    offset: int
    strides: Shape

    def folded(self, folding: Folding) -> "BrickTable":
        return self._replace(strides=tuple(self.strides[axis] * multiple for axis, multiple in folding))


def brick_tables(nodes: Sequence[Node], given: Expression, shape: Shape) -> Iterator[BrickTable]:
    """Yields those that vary along every axis of a box of that shape. `given` has the constants and the tables."""
    for node in (each for each in nodes if each.op == "lookup"):
        strides, offset = [0] * len(shape), 0
        for arg, stride in zip(node.args, given.tables[node.slot].strides, strict=True):
            index = nodes[arg]
            if (index.op, index.slot) == ("subtract", FROM_CORNER):
                index, corner = (nodes[each] for each in index.args)
                offset -= stride * int(given.constants[corner.slot])
            if index.op == "index":
                strides[index.slot] += stride
            elif (index.op, index.slot) != ("literal", 0):
                break
        else:
            if all(stride or extent == 1 for stride, extent in zip(strides, shape, strict=True)):
                yield BrickTable(node.slot, node.dtype, offset, tuple(strides))
