"""Finds case files and splits them into cases. One that cannot be read does not hide the others."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import yaml

from distfft import CaseError
from distfft.cases.case import Case, Unreadable
from distfft.cases.entries import Entry
from distfft.cases.schema import read_case

SUFFIXES = (".yaml", ".yml")
LARGEST_FILE = 2 * 2**20
BUILT_IN = Path(__file__).with_name("built_in.yaml")


def read_cases(paths: Sequence[Path]) -> Iterator[Case | Unreadable]:
    for path in paths:
        try:
            files = _files_in(path) if path.is_dir() else [path]
        except (OSError, CaseError) as error:
            files = []
            yield Unreadable(path.name, str(error))
        for file in files:
            yield from _cases_in(file)


def _files_in(folder: Path) -> list[Path]:
    files = [file for file in folder.iterdir() if file.suffix.lower() in SUFFIXES and not file.name.startswith(".")]
    if not files:
        raise CaseError(f"{folder}: the folder has no .yaml or .yml files")
    return sorted(files)


def _cases_in(file: Path) -> Iterator[Case | Unreadable]:
    documents: list[Entry] = []
    failure = None
    try:
        documents.extend(_documents(file))
    except CaseError as error:
        failure = str(error)
    for number, document in enumerate(documents, 1):
        name = file.stem if len(documents) == 1 else f"{file.stem} #{number}"
        try:
            yield read_case(document, name)
        except CaseError as error:
            yield Unreadable(name, str(error))
        except RecursionError:
            yield Unreadable(name, f"{document.where}: a value contains itself")
    if failure or not documents:
        yield Unreadable(file.stem, failure or f"{file}: the file holds no case; the least is `shape: [8, 8]`")


def _documents(file: Path) -> Iterator[Entry]:
    try:
        with file.open("rb") as stream:
            content = stream.read(LARGEST_FILE + 1)
        if len(content) > LARGEST_FILE:
            raise CaseError(f"{file}: a case file may be at most {LARGEST_FILE // 2**20} MiB")
        for node in yaml.compose_all(content, yaml.SafeLoader):
            if not (document := Entry(node, str(file))).blank:
                yield document
    except OSError as error:
        raise CaseError(f"{file}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        began = f" ({error.context} on line {error.context_mark.line + 1})" if error.context_mark else ""
        raise CaseError(f"{file}:{line}: not valid YAML: {error.problem}{began}{_blank_hint(content)}") from None
    except yaml.reader.ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        raise CaseError(f"{file}:{line}: not UTF-8 text ({error.reason}); save the file as UTF-8") from None
    except RecursionError:
        raise CaseError(f"{file}: the file is nested too deeply") from None


def _blank_hint(content: bytes) -> str:
    """Names a character that looks like a space, but is not one to YAML."""
    for blank, name in (b"\t", "tab"), ("\N{NO-BREAK SPACE}".encode(), "no-break space"):
        if blank in content:
            line = content.count(b"\n", 0, content.index(blank)) + 1
            return f"; line {line} has a {name}, where YAML takes only plain spaces"
    return ""
