"""Cuts the expression of one map out of a graph."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from distfft.callbacks.expression import FROM_CORNER, INT64, NOTHING, Expression, Node, reach
from distfft.fusion.graph import Site
from distfft.geometry.box import Shape
from distfft.geometry.dtypes import DType, part_of
from distfft.planner.steps import Operand


class Source(NamedTuple):
    """The array that holds a node's values."""

    operand: Operand
    shape: Shape


class Root(NamedTuple):
    """One of a map's results: a node, or one part of a complex one, in some type."""

    node: int
    dtype: DType
    part: str = ""


class Formula(NamedTuple):
    """An expression's nodes, and where a call finds its constants and tables."""

    nodes: list[Node]
    constants: list[Node]  # the graph's `constant` or `number`, or a `literal`
    tables: list[Operand]


def formula(
    nodes: Sequence[Node],
    site: Site,
    roots: Sequence[Root],
    values: Mapping[int, DType],
    source_of: Callable[[int], Source | None],
) -> Formula:
    """`values` are the nodes that the map is given, with the types of their ports. Other arrays become tables."""
    writer, slots = _Writer(site), {node: slot for slot, node in enumerate(values)}
    whole, moved = writer.expression, dict[int, int]()
    for number in reach(nodes, [root.node for root in roots], lambda node: node in values or source_of(node)):
        node = nodes[number]
        if number in values:
            moved[number] = writer.narrowed(whole.add(Node("value", values[number], slot=slots[number])), node.dtype)
        elif source := source_of(number):
            moved[number] = writer.lookup(source.operand, node.dtype, writer.position_in(source.shape))
        else:
            moved[number] = writer.copy(node, tuple(moved[arg] for arg in node.args))
    results = tuple(whole.cast(writer.part(moved[root.node], root.part), root.dtype) for root in roots)
    if len(results) > 1:
        whole.add(Node("results", NOTHING, results))
    elif results[0] != len(whole.nodes) - 1:
        whole.add(Node("cast", roots[0].dtype, results))
    return Formula(whole.nodes, writer.constants, writer.tables)


class _Writer:
    """Numbers constants and tables in the order of their nodes, as back ends expect."""

    def __init__(self, site: Site) -> None:
        self.expression, self._site = Expression(), site
        self.constants: list[Node] = []
        self.tables: list[Operand] = []
        self._indices: dict[int, int] = {}

    def copy(self, node: Node, args: tuple[int, ...]) -> int:
        if node.op in ("constant", "number"):
            return self._constant(node)
        if node.op == "index":
            return self._index(node.slot)
        if node.op == "lookup":
            return self.lookup(Operand("value", self._site.worker, 0, node.slot), node.dtype, args)
        if node.dtype.kind == "c" and node.op in ("multiply", "divide"):
            return self._product(node, *args)
        if node.op in ("power", "square") and (value := self._under_squared_size(node, args)) is not None:
            squares = (Node("square", node.dtype, (self.part(value, name),)) for name in ("real", "imag"))
            return self.expression.add(Node("add", node.dtype, tuple(map(self.expression.add, squares))))
        return self.expression.add(node._replace(args=args))

    def lookup(self, table: Operand, dtype: DType, indices: tuple[int, ...]) -> int:
        self.tables.append(table)
        return self.expression.add(Node("lookup", dtype, indices, len(self.tables) - 1))

    def position_in(self, shape: Shape) -> tuple[int, ...]:
        """Returns the element's indices in an array that broadcasts to the brick."""
        axes = enumerate(shape, len(self._site.box.shape) - len(shape))
        return tuple(self._index(axis) if extent > 1 else self._literal(0) for axis, extent in axes)

    def part(self, node: int, name: str) -> int:
        return self.expression.add(Node(name, part_of(self.expression.nodes[node].dtype), (node,))) if name else node

    def narrowed(self, node: int, dtype: DType) -> int:
        """Undoes the widening of an array's element to its port's type."""
        is_widened = self.expression.nodes[node].dtype.kind == "c" and dtype.kind != "c"
        return self.expression.cast(self.part(node, "real" * is_widened), dtype)

    def _product(self, node: Node, first: int, second: int) -> int:
        """A real factor or divisor scales both parts, which takes a fraction of the operations."""
        whole, part = self.expression, part_of(node.dtype)
        for value, factor in [(first, second), (second, first)][: 1 + (node.op == "multiply")]:
            if whole.nodes[factor].op == "cast" and whole.nodes[real := whole.nodes[factor].args[0]].dtype.kind != "c":
                real = whole.cast(real, part)
                if node.op == "divide":
                    real = whole.add(Node("reciprocal", part, (real,)))
                return whole.add(Node("scale", node.dtype, (value, real)))
        return whole.add(node._replace(args=(first, second)))

    def _under_squared_size(self, node: Node, args: tuple[int, ...]) -> int | None:
        """Returns z if the node is `abs(z) ** 2` for a complex z, which needs no root."""
        nodes = self.expression.nodes
        is_square = node.op == "square" or nodes[args[1]] == Node("literal", INT64, slot=2)
        if is_square and nodes[args[0]].op == "absolute" and nodes[value := nodes[args[0]].args[0]].dtype.kind == "c":
            return value
        return None

    def _index(self, axis: int) -> int:
        if axis not in self._indices:
            index = self.expression.add(Node("index", INT64, slot=axis))
            if lower := self._site.box.lower[axis]:
                # As a constant, it lets ranks share compiled code.
                corner = self._constant(Node("literal", INT64, slot=lower))
                index = self.expression.add(Node("subtract", INT64, (index, corner), FROM_CORNER))
            self._indices[axis] = index
        return self._indices[axis]

    def _literal(self, number: int) -> int:
        return self.expression.add(Node("literal", INT64, slot=number))

    def _constant(self, source: Node) -> int:
        self.constants.append(source)
        return self.expression.add(Node("constant", source.dtype, slot=len(self.constants) - 1))
