"""YAML documents as trees of nodes with typed access, and errors that give file, line and key.

A scalar is read by what its key needs, not by YAML's own guess, which takes 1e-2 for text and 010 for eight.
"""

import difflib
import math
import re
import sys
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import yaml

from distfft import CaseError

DEEPEST_NESTING, MOST_VALUES = 32, 10**6
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass(frozen=True)
class Entry:
    """A node, with its file and the path of keys that leads to it."""

    node: yaml.Node
    file: str
    key: str = ""

    @property
    def where(self) -> str:
        return f"{self.file}:{self.node.start_mark.line + 1}" + (f": {self.key}" if self.key else "")

    @property
    def is_blank(self) -> bool:
        return bool(self.node.tag == "tag:yaml.org,2002:null")

    @property
    def is_scalar(self) -> bool:
        return isinstance(self.node, yaml.ScalarNode)

    @property
    def is_list(self) -> bool:
        return isinstance(self.node, yaml.SequenceNode)

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.node, yaml.MappingNode)

    def as_yaml(self) -> str:
        """The node as text, without comments, needless escapes or folded lines."""
        return str(yaml.serialize(self.node, allow_unicode=True, width=sys.maxsize))

    def error(self, message: str) -> CaseError:
        return CaseError(f"{self.where}: {message}")

    def _expected(self, what: str) -> CaseError:
        kind = "a list" if self.is_list else "a mapping"
        found = repr(self.node.value[:60]) if self.is_scalar else kind
        return self.error(f"expected {what}, but found {found}")

    def text(self, what: str = "text") -> str:
        if not self.is_scalar:
            raise self._expected(what)
        return str(self.node.value).strip()

    def path(self, name: str) -> Path:
        """The file of that name, relative to this entry's own."""
        try:
            path = Path(self.file).parent / Path(name).expanduser()
            path.resolve()  # raises on a null character or a loop of links
        except (ValueError, RuntimeError) as error:
            raise self.error(f"{name!r} is not a usable path: {error}") from None
        return path

    def number(self) -> float:
        try:
            value = float(self.text("a number"))
        except ValueError:
            raise self._expected("a number such as 0.5 or 1e-2") from None
        if not math.isfinite(value):
            raise self._expected("a finite number")
        return value

    def integer(self, least: int | None = None) -> int:
        text = self.text("an integer")
        try:
            value: float = int(text) if re.fullmatch(r"[-+]?\d+", text) else float(text)
        except ValueError:
            raise self._expected("an integer") from None
        if not (abs(value) < 2**63 and value == int(value)) or (least is not None and value < least):
            raise self._expected("an integer" if least is None else f"an integer of at least {least}")
        return int(value)

    def integers(self, least: int | None = None, count: int | None = None) -> tuple[int, ...]:
        if self.is_scalar and re.fullmatch(r"[-+]?\d+", self.text()):
            items = [self]
        else:
            items = self.items("a list of integers such as [8, 8, 8]")
        if count is not None and len(items) != count:
            raise self.error(f"expected {count} integers, one per axis of shape, but found {len(items)}")
        return tuple(item.integer(least) for item in items)

    def flag(self) -> bool:
        return _FLAGS[self.choice(list(_FLAGS), "true or false")]

    def choice(self, options: Sequence[str], what: str | None = None) -> str:
        what = what or f"one of {', '.join(options)}"
        word = spelling(self.text(what))
        if word not in options:
            raise CaseError(f"{self._expected(what)}{_suggestion(word, options)}")
        return word

    def items_or_one(self) -> list["Entry"]:
        """A list's items. A single value stands for a list of one."""
        return [self] if self.is_scalar else self.items()

    def items(self, what: str = "a list") -> list["Entry"]:
        if not self.is_list:
            raise self._expected(what)
        return [Entry(node, self.file, f"{self.key}[{number}]") for number, node in enumerate(self.node.value)]

    def mapping(self, known: Sequence[str] | None = None) -> "Keys":
        """Keys with no value count as absent. With `known`, no other key may appear."""
        if not self.is_mapping:
            raise self._expected("keys and values, each as `key: value`")
        merged: dict[str, Entry] = {}
        own: dict[str, Entry] = {}
        lines: dict[str, int] = {}
        for key_node, value_node in self.node.value:
            written = Entry(key_node, self.file, self.key).text("a key")
            name = spelling(written) if known else written
            path = f"{self.key}.{written}" if self.key else written
            key = Entry(key_node, self.file, path)
            if name in lines:
                raise key.error(f"this key is repeated; it was first given on line {lines[name]}")
            lines[name] = key_node.start_mark.line + 1
            if name == "<<":
                value = Entry(value_node, self.file, self.key)
                for base in reversed(value.items() if value.is_list else [value]):
                    merged |= base.mapping(known)
            elif known and name not in known:
                hint = "; put a space after the colon" if ":" in name else _suggestion(name, known)
                raise key.error("unknown key" + (hint or f"; the keys here are {', '.join(known)}"))
            else:
                own[name] = Entry(value_node, self.file, path)
        return Keys(self, {name: entry for name, entry in (merged | own).items() if not entry.is_blank})

    def datum(self) -> Any:
        """A number, a flag, or nested lists of them as an array."""
        value = self._nested()
        try:
            return np.array(value) if isinstance(value, list) else value
        except ValueError:
            raise self.error("the rows of a table must be of equal length") from None

    def _nested(self) -> Any:
        if self.is_list:
            return [item._nested() for item in self.items()]
        text = self.text("a number or a list of numbers").lower()
        for kind in int, float, complex, _FLAGS.__getitem__:
            try:
                return kind(text.replace(" ", "") if kind is complex else text)
            except (ValueError, KeyError):
                continue
        raise self._expected("a number or a list of numbers")


class Keys(dict[str, Entry]):
    """A mapping's entries. Indexing it by an absent key is the error that this key is missing."""

    def __init__(self, parent: Entry, entries: dict[str, Entry]) -> None:
        super().__init__(entries)
        self._parent = parent

    def __missing__(self, name: str) -> NoReturn:
        raise self._parent.error(f"the key {name!r} is missing")


def spelling(word: str) -> str:
    """A key or a choice as it is compared: in lower case, with underscores."""
    return re.sub(r"[-\s]+", "_", unicodedata.normalize("NFKC", word).lower())


def _suggestion(word: str, options: Sequence[str]) -> str:
    nearest = difflib.get_close_matches(word, options, 1)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""


def documents_in(file: Path, content: bytes) -> Iterator[Entry]:
    """Yields a file's documents, except blank ones. A syntax error is raised after the documents before it."""
    try:
        _check_limits(file, content)
        for node in yaml.compose_all(content, yaml.SafeLoader):
            if not (document := Entry(node, str(file))).is_blank:
                yield document
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        began = f" ({error.context} on line {error.context_mark.line + 1})" if error.context_mark else ""
        raise CaseError(f"{file}:{line}: not valid YAML: {error.problem}{began}{_blank_hint(content)}") from None
    except yaml.reader.ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        raise CaseError(f"{file}:{line}: not UTF-8 text ({error.reason}); save the file as UTF-8") from None


def _check_limits(file: Path, content: bytes) -> None:
    """Counts values as aliases would expand them, before anything is built. A syntax error is reported later."""
    count, anchored = 0, dict[str, tuple[int, int]]()  # an anchor's values, and its levels
    opened: list[list[Any]] = []  # each collection's anchor, the count before it, and the levels within it
    with suppress(yaml.YAMLError):
        for event in yaml.parse(content, yaml.SafeLoader):
            where, levels = f"{file}:{event.start_mark.line + 1 if event.start_mark else 1}", 0
            if isinstance(event, yaml.AliasEvent):
                if any(anchor == event.anchor for anchor, _, _ in opened):
                    raise CaseError(f"{where}: a value contains itself")
                values, levels = anchored.get(event.anchor or "", (1, 0))
                count += values
            elif isinstance(event, yaml.CollectionStartEvent):
                opened.append([event.anchor, count, 0])
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, before, within = opened.pop()
                count, levels = count + 1, within + 1
                anchored[anchor] = count - before, levels
            else:
                count += isinstance(event, yaml.ScalarEvent)
            if opened:
                opened[-1][2] = max(opened[-1][2], levels)
            if len(opened) + levels > DEEPEST_NESTING:
                raise CaseError(f"{where}: the file is nested too deeply; the limit is {DEEPEST_NESTING} levels")
            if count > MOST_VALUES:
                raise CaseError(
                    f"{where}: a file may hold at most {MOST_VALUES} values, counting what aliases stand for"
                )


def _blank_hint(content: bytes) -> str:
    """Names a character that looks like a space, but is not one to YAML."""
    for blank, name in (b"\t", "tab"), ("\N{NO-BREAK SPACE}".encode(), "no-break space"):
        if blank in content:
            line = content.count(b"\n", 0, content.index(blank)) + 1
            return f"; line {line} has a {name}, where YAML takes only plain spaces"
    return ""
