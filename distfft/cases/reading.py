"""Finds case files, and reads the cases in them. A bad case does not hide the others."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from distfft import CaseError
from distfft.cases.case import Case, Unreadable
from distfft.cases.keys import read_case
from distfft.cases.matrix import combinations
from distfft.cases.yaml_nodes import Entry, documents_in

SUFFIXES = (".yaml", ".yml")
LARGEST_FILE = 2 * 2**20
BUILT_IN = Path(__file__).with_name("built_in.yaml")


def read_cases(paths: Sequence[Path]) -> Iterator[Case | Unreadable]:
    """The cases in some files and folders."""
    for path in paths:
        try:
            files = files_in(path)
        except CaseError as error:
            yield Unreadable(path.name, str(error))
            continue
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
    try:
        if not folder.is_dir():
            return [folder]
        files = [file for file in folder.iterdir() if file.suffix.lower() in SUFFIXES and not file.name.startswith(".")]
    except OSError as error:
        raise CaseError(f"{folder}: {error.strerror}") from None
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
            variants = list(combinations(document))
        except CaseError as error:
            yield Unreadable(name, str(error), document.as_yaml(), file.parent)
            continue
        for variant, label in variants:
            try:
                case = read_case(variant, name)
                yield replace(case, name=case.name + label)
            except CaseError as error:
                yield Unreadable(name + label, str(error), document.as_yaml(), file.parent)
    if failure or not documents:
        message = failure or f"{file}: the file holds no case; the least is `shape: [8, 8]`"
        unread = content.splitlines(keepends=True)[documents[-1].node.end_mark.line if documents else 0 :]
        yield Unreadable(file.stem, message, os.fsdecode(b"".join(unread)), file.parent)


def content_of(file: Path) -> bytes:
    """Reads a file of cases or tokens, unless it is too large."""
    try:
        with file.open("rb") as stream:
            content = stream.read(LARGEST_FILE + 1)
    except OSError as error:
        raise CaseError(f"{file}: {error.strerror}") from None
    if len(content) > LARGEST_FILE:
        raise CaseError(f"{file}: a case file may be at most {LARGEST_FILE // 2**20} MiB")
    return content
