"""Reads case files: finds them, expands their matrices and checks their keys. A bad case does not hide the others."""

import itertools
import math
import os
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import yaml

from distfft import CaseError, DistFFTError
from distfft.cases.case import (
    ArithmeticCallback,
    Case,
    CaseBrick,
    CaseCallback,
    CaseSide,
    CppCallback,
    PythonCallback,
    Unreadable,
)
from distfft.cases.yaml_nodes import Entry, documents_in, spelling
from distfft.files.names import ArrayName
from distfft.testing import FORMS, OPS

SUFFIXES = (".yaml", ".yml")
LARGEST_FILE, LARGEST_SOURCE = 2 * 2**20, 2**20
MOST_COMBINATIONS, LONGEST_LABEL = 1000, 60
BUILT_IN = Path(__file__).with_name("built_in.yaml")
TRANSFORMS = ("complex_forward", "complex_inverse", "real_forward", "real_inverse")
KINDS = ("fft", "dct1", "dct2", "dct3", "dct4", "dst1", "dst2", "dst3", "dst4")
# Comments and strings match too, so that nothing within them is taken for a directive.
_DIRECTIVES = re.compile(
    r'^[ \t]*#[ \t]*(?:include[ \t]*"(?P<header>[^"\n]+)"|(?P<once>pragma[ \t]+once\b))'
    r'|//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"',
    re.MULTILINE | re.DOTALL,
)

_OPTIONS: dict[str, Callable[[Entry], Any]] = {
    "transform": lambda entry: entry.choice(TRANSFORMS),
    "precision": lambda entry: entry.choice(("double", "single", "half")),
    "placement": lambda entry: entry.choice(("out_of_place", "in_place")),
    "norm": lambda entry: entry.choice(("backward", "ortho", "forward", "none")),
    "scale": Entry.number,
    "seed": lambda entry: entry.integer(least=0),
    "round_trip": Entry.flag,
    "validate": lambda entry: entry.choice(("auto", "gather", "distributed", "none")),
    "expect": lambda entry: entry.choice(("callback_conflict", "layout_error")),
    "devices": lambda entry: entry.integer(least=1),
    "workspace": lambda entry: entry.choice(("own", "caller")),
    "wire": lambda entry: entry.choice(("single",)),
    "kinds": lambda entry: tuple(item.choice(KINDS) for item in entry.items_or_one()),
    "s": lambda entry: entry.integers(least=1),
    "engine": lambda entry: spelling(entry.text("an engine's name")),  # the back end knows its own
    "tolerance": Entry.number,
}


def read_cases(paths: Sequence[Path]) -> Iterator[Case | Unreadable]:
    """The cases in some files and folders."""
    for path in paths:
        try:
            files = files_in(path)
        except (OSError, CaseError) as error:
            files = []
            yield Unreadable(path.name, str(error))
        for file in files:
            try:
                yield from cases_in(file, content_of(file))
            except CaseError as error:
                yield Unreadable(file.stem, str(error))


def matching(cases: Sequence[Case | Unreadable], pattern: str | None) -> list[Case | Unreadable]:
    """Selects the cases whose names contain or match the pattern. Unreadable ones stay, since they might match."""
    return [
        case
        for case in cases
        if isinstance(case, Unreadable) or not pattern or pattern in case.name or fnmatchcase(case.name, pattern)
    ]


def check_selection(found: Sequence[object], selected: Sequence[object], pattern: str | None) -> None:
    if not selected:
        raise CaseError(f"none of the {len(found)} cases has a name that matches {pattern!r}")


def files_in(folder: Path) -> list[Path]:
    """Lists a folder's case files, or just the file if it is one."""
    if not folder.is_dir():
        return [folder]
    files = [file for file in folder.iterdir() if file.suffix.lower() in SUFFIXES and not file.name.startswith(".")]
    if not files:
        raise CaseError(f"{folder}: the folder has no .yaml or .yml files")
    return sorted(files)


def cases_in(file: Path, content: bytes) -> Iterator[Case | Unreadable]:
    """The cases in a file with that content."""
    documents: list[Entry] = []
    failure = None
    try:
        documents.extend(documents_in(file, content))
    except CaseError as error:
        failure = str(error)
    for number, document in enumerate(documents, 1):
        name = file.stem if len(documents) == 1 else f"{file.stem} #{number}"
        try:
            variants = list(_expanded(document))
        except CaseError as error:
            yield Unreadable(name, str(error))
            continue
        for variant, label in variants:
            try:
                case = read_case(variant, name)
                yield replace(case, name=case.name + label)
            except CaseError as error:
                yield Unreadable(name + label, str(error))
    if failure or not documents:
        yield Unreadable(file.stem, failure or f"{file}: the file holds no case; the least is `shape: [8, 8]`")


def content_of(file: Path) -> bytes:
    try:
        with file.open("rb") as stream:
            content = stream.read(LARGEST_FILE + 1)
    except OSError as error:
        raise CaseError(f"{file}: {error.strerror}") from None
    if len(content) > LARGEST_FILE:
        raise CaseError(f"{file}: a case file may be at most {LARGEST_FILE // 2**20} MiB")
    return content


def _expanded(document: Entry) -> Iterator[tuple[Entry, str]]:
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
        yield replace(document, node=node), f" [{', '.join(labels)}]" * bool(lists)


def _with(node: yaml.Node, path: Sequence[str], value: Entry) -> yaml.Node:
    if not path:
        return value.node
    mark = value.node.start_mark
    pairs = list(node.value) if isinstance(node, yaml.MappingNode) else []
    given = [pair for pair in pairs if spelling(str(pair[0].value)) == spelling(path[0])]
    if given and (len(path) == 1 or not isinstance(given[0][1], yaml.MappingNode)):
        raise value.error(f"{path[0]} is also given outside the matrix; keep one of them")
    inner = given[0][1] if given else yaml.MappingNode("", [], mark)
    kept = [pair for pair in pairs if pair not in given[:1]]
    return yaml.MappingNode(
        "", [*kept, (yaml.ScalarNode("", path[0], mark), _with(inner, path[1:], value))], node.start_mark
    )


def _label(node: yaml.Node) -> str:
    if isinstance(node, yaml.SequenceNode):
        return f"[{', '.join(map(_label, node.value[:LONGEST_LABEL]))}]"
    if isinstance(node, yaml.MappingNode):
        return "{" + ", ".join(f"{_label(key)}: {_label(value)}" for key, value in node.value) + "}"
    return str(node.value)


def read_case(document: Entry, default_name: str) -> Case:
    keys = document.mapping(["name", "shape", "axes", "modes", "box", "input", "output", "matrix", *_OPTIONS])
    shape = _required(document, keys, "shape").integers(least=1)
    if not shape:
        raise keys["shape"].error("expected at least one length")
    sides: dict[str, Any] = {
        name: _side(keys[name], direction, len(shape))
        for name, direction in (("input", "load"), ("output", "store"))
        if name in keys
    }
    case = Case(
        where=document.where,
        name=keys["name"].text() if "name" in keys else default_name,
        shape=shape,
        axes=_axes(keys["axes"], len(shape)) if "axes" in keys else tuple(range(len(shape))),
        **{name: read(keys[name]) for name, read in _OPTIONS.items() if name in keys},
        **sides,
    )
    if "box" in keys:
        lengths = tuple(item.number() for item in keys["box"].items_or_one())
        if not all(length > 0 for length in lengths):
            raise keys["box"].error("expected positive lengths")
        case = replace(case, box=lengths * len(case.axes) if len(lengths) == 1 else lengths)
    _check_axes(case, keys)
    if "modes" in keys:
        _check_axes(case := replace(case, modes=_modes(keys["modes"], case)), keys)
    for name, spectral in ("input", case.inverse), ("output", not case.inverse):
        if getattr(case, name).planar and case.dtype(spectral=spectral).kind == "f":
            raise keys[name].error("only complex data can be planar")
    if case.tolerance is not None and case.tolerance <= 0:
        raise keys["tolerance"].error("expected a positive relative error, such as 1e-6")
    if case.round_trip:
        _check_reversible(case, keys["round_trip"])
    return case


def _modes(entry: Entry, case: Case) -> tuple[int, ...]:
    if not isinstance(entry.node, yaml.ScalarNode) or spelling(entry.text()).replace("_", "") != "2/3":
        return entry.integers(least=1)
    return tuple(
        2 * ((axis.length - 1) // 3) + 1 if axis.is_fourier else max(2 * axis.length // 3, 1)
        for axis in case.transformed
    )


def _check_axes(case: Case, keys: dict[str, Entry]) -> None:
    for name in "kinds", "modes", "s", "box":
        if (given := getattr(case, name)) is not None and len(given) != len(case.axes):
            raise keys[name].error(
                f"expected {len(case.axes)} entries, one per transformed axis, but found {len(given)}"
            )
    for axis in case.transformed:
        if axis.length < axis.points:
            raise keys["s"].error(
                f"axis {axis.number} has {axis.points} points, so it cannot be padded to {axis.length}"
            )
        if axis.modes > axis.length:
            raise keys["modes"].error(
                f"axis {axis.number} has {axis.length} points, so it cannot keep {axis.modes} modes"
            )
        if not axis.period:
            raise keys["kinds"].error(f"a dct1 needs a length of at least 2, but axis {axis.number} has 1")


def _required(parent: Entry, keys: dict[str, Entry], name: str) -> Entry:
    if name not in keys:
        raise parent.error(f"the key {name!r} is missing")
    return keys[name]


def _file(entry: Entry) -> ArrayName:
    name = entry.text()
    try:
        return ArrayName.parse(name, Path(entry.file).parent)
    except (DistFFTError, OSError, RuntimeError) as error:
        raise entry.error(str(error)) from None


def _path(entry: Entry, name: str) -> Path:
    """A file that a case names, relative to the case."""
    try:
        (path := Path(entry.file).parent / Path(name).expanduser()).resolve()
    except (ValueError, RuntimeError) as error:
        raise entry.error(f"{name!r} is not a usable path: {error}") from None
    return path


def _axes(entry: Entry, ndim: int) -> tuple[int, ...]:
    given = entry.integers()
    axes = tuple(axis % ndim for axis in given)
    if not axes or len(set(axes)) < len(axes) or not all(-ndim <= axis < ndim for axis in given):
        raise entry.error(f"expected different axes from 0 to {ndim - 1}, but found {list(given)}")
    return axes


def _side(entry: Entry, direction: str, ndim: int) -> CaseSide:
    keys = entry.mapping(["grid", "bricks", "layout", "planar", "offset", "file", direction])
    layouts = [name for name in ("grid", "bricks", "layout") if name in keys]
    if len(layouts) > 1:
        raise keys[layouts[1]].error(f"give either {layouts[0]} or {layouts[1]}, not both")
    grid = keys["grid"].integers(least=-1, count=ndim) if "grid" in keys else None
    if grid and (0 in grid or grid.count(-1) > 1):
        raise keys["grid"].error("expected positive numbers of ranks, and at most one -1")
    bricks = keys["bricks"].items("a list of bricks") if "bricks" in keys else None
    planar = "planar" in keys and keys["planar"].flag()
    offset = keys["offset"].integers(least=0) if "offset" in keys else ()
    if len(offset) > 1 + planar:
        raise keys["offset"].error("expected one offset, or for planar data one for each plane")
    return CaseSide(
        grid=grid,
        bricks=None if bricks is None else tuple(_brick(brick, direction, ndim) for brick in bricks),
        free="layout" in keys and bool(keys["layout"].choice(["any"])),
        callback=_callback(keys[direction]) if direction in keys else None,
        planar=planar,
        offset=offset,
        file=_file(keys["file"]) if "file" in keys else None,
    )


def _brick(entry: Entry, direction: str, ndim: int) -> CaseBrick:
    keys = entry.mapping(["rank", "device", "lower", "upper", "stride", direction])
    return CaseBrick(
        where=entry.where,
        rank=keys["rank"].integer(least=0) if "rank" in keys else 0,
        device=keys["device"].integer(least=0) if "device" in keys else None,
        lower=_required(entry, keys, "lower").integers(count=ndim),
        upper=_required(entry, keys, "upper").integers(count=ndim),
        stride=keys["stride"].integers(least=0, count=ndim) if "stride" in keys else None,
        callback=_callback(keys[direction]) if direction in keys else None,
    )


def _callback(entry: Entry) -> CaseCallback:
    keys = entry.mapping(["op", "scalar", "form", "python", "data", "source", "symbol", "elementwise"])
    kinds = {"op", "scalar", "form"}, {"python", "data"}, {"source", "symbol", "data", "elementwise"}
    if not any(keys.keys() <= kind for kind in kinds):
        raise entry.error("a callback has either op and scalar, or python and data, or source, symbol and data")
    if keys.keys() <= kinds[0]:
        op = _required(entry, keys, "op").choice(list(OPS))
        scalar = _required(entry, keys, "scalar").number()
        if op == "divide" and scalar == 0:
            raise keys["scalar"].error("cannot divide by 0")
        return ArithmeticCallback(op, scalar, keys["form"].choice(FORMS) if "form" in keys else "python")
    if not keys.keys() <= kinds[1]:
        source = _Source(_required(entry, keys, "source"))
        symbol = _required(entry, keys, "symbol").text()
        data = _doubles(keys["data"]) if "data" in keys else None
        elementwise = "elementwise" in keys and keys["elementwise"].flag()
        return CppCallback(source.text, symbol, data, tuple(source.files), elementwise)
    python = _required(entry, keys, "python")
    file, _, function = (part.strip() for part in python.text().rpartition(":"))
    if not file or not function.isidentifier():
        raise python.error(f'expected "file.py:function", but found {python.text()!r}')
    data = {name: value.datum() for name, value in keys["data"].mapping().items()} if "data" in keys else {}
    return PythonCallback(python.where, _path(python, file), function, data)


class _Source:
    """A C++ file with its `#include "..."` neighbours inlined, since a GPU's compiler gets only the text."""

    def __init__(self, entry: Entry) -> None:
        self._entry, self._room = entry, LARGEST_SOURCE
        self.files: list[Path] = []
        self.text = self._expanded(_path(entry, entry.text()), "callback", ())

    def _expanded(self, file: Path, title: str, including: tuple[Path, ...]) -> str:
        source, real, once = self._read(file), file.resolve(), False
        self.files.append(real)

        def expand(found: re.Match[str]) -> str:
            nonlocal once
            once |= bool(found["once"])
            if not found["header"] or not os.path.isfile(header := file.parent / found["header"]):  # noqa: PTH113 (never raises)
                return "" if found["once"] else found[0]
            if header.resolve() in (*including, real):  # its guard would skip it
                return ""
            name, line = found["header"].replace("\\", "/"), source.count("\n", 0, found.start()) + 1
            return f'#line 1 "{name}"\n{self._expanded(header, name, (*including, real))}\n#line {line} "{title}"\n'

        text = _DIRECTIVES.sub(expand, source)
        guard = f"DISTFFT_INCLUDED_{zlib.crc32(source.encode())}"
        return f'#ifndef {guard}\n#define {guard}\n#line 1 "{title}"\n{text}\n#endif' if once and including else text

    def _read(self, file: Path) -> str:
        try:
            with file.open(encoding="utf-8-sig") as stream:
                source = stream.read(self._room + 1)
        except (OSError, ValueError) as error:
            raise self._entry.error(f"cannot read {file} as UTF-8 text: {error}") from None
        self._room -= len(source)
        if self._room < 0:
            raise self._entry.error(
                f"a source file may be at most {LARGEST_SOURCE // 2**20} MiB, with what it includes"
            )
        return source


def _doubles(entry: Entry) -> dict[str, Any]:
    members = entry.mapping() if isinstance(entry.node, yaml.MappingNode) else {"values": entry}
    return {name: member.datum() for name, member in members.items()}


def _check_reversible(case: Case, entry: Entry) -> None:
    if case.scale == 0:
        raise entry.error("a scale of 0 cannot be undone")
    for callback in case.input.callbacks + case.output.callbacks:
        if not isinstance(callback, ArithmeticCallback):
            raise entry.error("only op callbacks can be undone, not Python or C++ ones")
        if (callback.op, callback.scalar) == ("multiply", 0):
            raise entry.error("a multiplication by 0 cannot be undone")
