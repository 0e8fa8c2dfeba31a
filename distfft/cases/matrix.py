"""Expands a case's `matrix`: each combination of its lists becomes a document of its own."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import yaml

from distfft.cases.yaml_nodes import Entry, spelling

MOST_COMBINATIONS, LONGEST_LABEL = 1000, 60


def combinations(document: Entry) -> Iterator[tuple[Entry, str]]:
    """Yields a document for each combination in its matrix, with a label to append to its name."""
    matrix = next((entry for key, entry in document.mapping().items() if spelling(key) == "matrix"), None)
    if matrix is None:
        yield document, ""
        return
    lists = {key: entry.items("a list of the values to try") for key, entry in matrix.mapping().items()}
    if not 1 <= (count := math.prod(map(len, lists.values()))) <= MOST_COMBINATIONS:
        raise matrix.error(f"a matrix must have 1 to {MOST_COMBINATIONS} combinations, not {count}")
    for values in itertools.product(*lists.values()):
        node = document.node
        for key, value in zip(lists, values, strict=True):
            node = _with(node, key.split("."), value)
        labels = (f"{key}={_label(value.node)[:LONGEST_LABEL]}" for key, value in zip(lists, values, strict=True))
        yield replace(document, node=node), f" [{', '.join(labels)}]" if lists else ""


def _with(node: yaml.Node, path: Sequence[str], value: Entry) -> yaml.Node:
    """A copy of a mapping in which the path of keys leads to `value`."""
    if not path:
        return value.node
    mark = value.node.start_mark
    pairs = list(node.value) if isinstance(node, yaml.MappingNode) else []
    inner: yaml.Node = yaml.MappingNode("", [], mark)
    if given := next((pair for pair in pairs if spelling(str(pair[0].value)) == spelling(path[0])), None):
        pairs.remove(given)
    if given and not Entry(given[1], value.file).is_blank:
        inner = given[1]
        if len(path) == 1 or not isinstance(inner, yaml.MappingNode):
            raise value.error(f"{path[0]} is also given outside the matrix; keep one of them")
    pairs.append((yaml.ScalarNode("", path[0], mark), _with(inner, path[1:], value)))
    return yaml.MappingNode("", pairs, node.start_mark)


def _label(node: yaml.Node) -> str:
    if isinstance(node, yaml.SequenceNode):
        return f"[{', '.join(map(_label, node.value[:LONGEST_LABEL]))}]"
    if isinstance(node, yaml.MappingNode):
        return "{" + ", ".join(f"{_label(key)}: {_label(value)}" for key, value in node.value) + "}"
    return str(node.value)
