"""Finds case files and splits them into cases. One that cannot be read does not hide the others."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from distfft import CaseError
from distfft.cases.case import Case, Unreadable
from distfft.cases.entries import Entry
from distfft.cases.matrix import expand
from distfft.cases.schema import read_case
from distfft.cases.tokens import token_keys

SUFFIXES = (".yaml", ".yml")
LARGEST_FILE = 2 * 2**20
DEEPEST_NESTING, MOST_VALUES = 32, 10**6
LONGEST_NAME = 200
BUILT_IN = Path(__file__).with_name("built_in.yaml")


def read_cases(paths: Sequence[Path]) -> Iterator[Case | Unreadable]:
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


def files_in(folder: Path) -> list[Path]:
    """A file stands for itself."""
    if not folder.is_dir():
        return [folder]
    files = [file for file in folder.iterdir() if file.suffix.lower() in SUFFIXES and not file.name.startswith(".")]
    if not files:
        raise CaseError(f"{folder}: the folder has no .yaml or .yml files")
    return sorted(files)


def cases_in(file: Path, content: bytes) -> Iterator[Case | Unreadable]:
    documents: list[Entry] = []
    failure = None
    try:
        documents.extend(_documents(file, content))
    except CaseError as error:
        failure = str(error)
    for number, document in enumerate(documents, 1):
        name = file.stem if len(documents) == 1 else f"{file.stem} #{number}"
        try:
            variants = list(expand(document))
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


def _documents(file: Path, content: bytes) -> Iterator[Entry]:
    try:
        _check_limits(file, content)
        for node in yaml.compose_all(content, yaml.SafeLoader):
            if not (document := Entry(node, str(file))).blank:
                yield document
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        began = f" ({error.context} on line {error.context_mark.line + 1})" if error.context_mark else ""
        raise CaseError(f"{file}:{line}: not valid YAML: {error.problem}{began}{_blank_hint(content)}") from None
    except yaml.reader.ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        raise CaseError(f"{file}:{line}: not UTF-8 text ({error.reason}); save the file as UTF-8") from None


def content_of(file: Path) -> bytes:
    try:
        with file.open("rb") as stream:
            content = stream.read(LARGEST_FILE + 1)
    except OSError as error:
        raise CaseError(f"{file}: {error.strerror}") from None
    if len(content) > LARGEST_FILE:
        raise CaseError(f"{file}: a case file may be at most {LARGEST_FILE // 2**20} MiB")
    return content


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


def read_tokens(tokens: Sequence[str], files: Sequence[Path]) -> Iterator[tuple[str, str] | Unreadable]:
    """Each token with where it stands. In a file, blank lines and what follows a # are skipped."""
    yield from ((token.strip(), f"--token:{number}") for number, token in enumerate(tokens, 1))
    for file in files:
        try:
            lines = content_of(file).decode("utf-8-sig").splitlines()
            found = [
                (token, f"{file}:{number}")
                for number, line in enumerate(lines, 1)
                if (token := line.partition("#")[0].strip())
            ]
            if not found:
                raise CaseError(f"{file}: the file holds no token")
            yield from found
        except CaseError as error:
            yield Unreadable(file.name, str(error))
        except UnicodeDecodeError as error:
            yield Unreadable(file.name, f"{file}: not UTF-8 text ({error.reason}); save the file as UTF-8")


def token_text(token: str, where: str) -> str:
    """The case file that a token stands for."""
    try:
        return yaml.safe_dump(token_keys(token), sort_keys=False, default_flow_style=None, width=120)
    except CaseError as error:
        raise CaseError(f"{where}: {error}") from None


def token_case(token: str, where: str) -> Case | Unreadable:
    try:
        (node,) = yaml.compose_all(token_text(token, where), yaml.SafeLoader)
        return replace(read_case(Entry(node, "token"), token), where=where)
    except CaseError as error:
        return Unreadable(token[:LONGEST_NAME], str(error))


def _blank_hint(content: bytes) -> str:
    """Names a character that looks like a space, but is not one to YAML."""
    for blank, name in (b"\t", "tab"), ("\N{NO-BREAK SPACE}".encode(), "no-break space"):
        if blank in content:
            line = content.count(b"\n", 0, content.index(blank)) + 1
            return f"; line {line} has a {name}, where YAML takes only plain spaces"
    return ""
