"""Refuses a run whose outputs would overwrite one another, or anything that the run reads."""

import os
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from distfft import CaseError, DistFFTError
from distfft.cases.case import Case, CppCallback, PythonCallback, Unreadable
from distfft.files import hdf5
from distfft.files.names import DEFAULT_DATASET, HDF5_SUFFIXES, ArrayName
from distfft.files.storage import is_stream

# A report never replaces such a file: a forgotten argument may have put it there, or a callback may import it.
PROTECTED_SUFFIXES = (".yaml", ".yml", ".npy", *HDF5_SUFFIXES, ".py", ".hip", ".cu", ".cuh", ".cpp", ".h", ".hpp")
# A file that cannot be looked into is its own case's error, once that runs. HDF5 raises all of these.
_UNREADABLE = (OSError, ValueError, RuntimeError, DistFFTError)
# In text that is not understood, a name may be any few words in a row, with the blanks and punctuation between them.
_WORD, _MOST_WORDS = re.compile(r"""[^\s:=,#'"\[\]{}]+"""), 8


class _Use(NamedTuple):
    """One read or write of a file."""

    title: str
    part: Hashable  # a dataset's address, or its path while it does not exist; None for the whole file
    case: int = -1  # its place in the run; -1 for what is read at the start


_Uses = defaultdict[Hashable, list[_Use]]  # by each file's `_identity`


def check_outputs(
    found: Sequence[Case | Unreadable],
    saving: Sequence[Case | Unreadable],
    sources: Sequence[Path] = (),
    reports: Sequence[tuple[str, Path]] = (),
) -> None:
    """Raises before anything is overwritten. A case may still create an array that a later one reads.

    Args:
        found: All cases that were read. Their files are protected, also if they do not run.
        saving: Those of them that will run and save their outputs, in order.
        sources: Other files that are read.
        reports: Each report's option and file.
    """
    cases, running = [case for case in saving if isinstance(case, Case)], set(map(id, saving))
    idle = [case for case in found if isinstance(case, Case) and id(case) not in running]
    unreadable = {(each.text, each.folder): each.name for each in found if isinstance(each, Unreadable)}
    if not reports and not any(case.output.file for case in cases):
        return
    uses: _Uses = defaultdict(list)
    for path in {*sources, *(Path(case.file) for case in cases + idle)}:
        uses[_identity(path)].append(_Use(f"{path}, which this run reads", None))
    for number, reader in [*enumerate(cases), *((len(cases), each) for each in idle)]:
        for path, part in _reads(reader):
            uses[_identity(path)].append(_Use(f"the input of {reader.name!r}, {path}", part, number))
    for (text, folder), title in unreadable.items():
        for path, part in chain.from_iterable(map(_sources, _names_in(text, folder))):
            use = _Use(f"{path}, which the unreadable case {title!r} may read", part, len(cases))
            uses[_identity(path)].append(use)
    for number, case in enumerate(cases):
        if case.output.file:
            _claim_output(uses, case, case.output.file, number)
    for case in idle:
        if name := case.output.file:
            uses[_identity(name.path)].append(_Use(f"the output of {case.name!r}, {name}", None))
    for option, file in reports:
        if not is_stream(file):
            _claim_report(uses, option, file)


def _claim_output(uses: _Uses, case: Case, name: ArrayName, number: int) -> None:
    others, part = uses[_identity(name.path)], _part(name, DEFAULT_DATASET)
    is_new = not os.path.exists(name.path) or isinstance(part, tuple)  # noqa: PTH110 (never raises)
    for use in others:
        if _overlap(use.part, part) and not (is_new and use.case > number):
            raise CaseError(f"{case.where}: the output would overwrite {use.title}; give it a name of its own")
    others.append(_Use(f"the output of {case.name!r}, {name}", part))


def _claim_report(uses: _Uses, option: str, file: Path) -> None:
    others = uses[_identity(file)]
    titles = [use.title for use in others]
    if {file.suffix.lower(), _resolved(file).suffix.lower()} & set(PROTECTED_SUFFIXES):
        titles.append(f"{file}, which is named like a case, its code or its data")
    if titles:
        raise CaseError(f"{option} would overwrite {titles[0]}; name a file of its own")
    others.append(_Use(f"the report of {option}, {file}", None))


def _resolved(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _identity(path: Path) -> Hashable:
    """Returns a key that is equal for all spellings of a file and all links to it, even before it exists."""
    path = _resolved(path)
    with suppress(OSError):
        return (status := path.stat()).st_dev, status.st_ino
    return _identity(path.parent), path.name


def _overlap(one: Hashable, other: Hashable) -> bool:
    return one is None or other is None or one == other


def _part(name: ArrayName, default: str = "") -> Hashable:
    """Which part of its file a name means, as in `_Use`."""
    if not name.is_hdf5 or not (parts := name.parts(default)):
        return None
    # The last object that exists, by its address, since several links may lead to it.
    with suppress(*_UNREADABLE), hdf5.open_file(name.path) as file:
        for count in range(len(parts), -1, -1):
            if (found := file.get("/" + "/".join(parts[:count]))) is not None:
                return hdf5.address_of(found) if count == len(parts) else (hdf5.address_of(found), *parts[count:])
    return tuple(parts)


def _reads(case: Case) -> Iterator[tuple[Path, Hashable]]:
    """Each file that a case reads, and which part of it."""
    for callback in case.input.callbacks + case.output.callbacks:
        if isinstance(callback, PythonCallback):
            yield callback.file, None
        elif isinstance(callback, CppCallback):
            yield from ((file, None) for file in callback.files)
    if case.input.file:
        yield from _sources(case.input.file)


def _sources(name: ArrayName) -> Iterator[tuple[Path, Hashable]]:
    """Each file that an array's values come from, and which part of it."""
    yield name.path, _part(name)
    if name.is_hdf5:
        with suppress(*_UNREADABLE), hdf5.open_file(name.path) as file:
            yield from hdf5.sources_of(hdf5.dataset_in(file, name.dataset))


def _names_in(text: str, folder: Path) -> Iterator[ArrayName]:
    """Each array that a text may name, whatever its keys and its syntax."""
    phrases = set()
    for line in text.splitlines():
        words = list(_WORD.finditer(line))
        for at, first in enumerate(words):
            phrases |= {line[first.start() : last.end()] for last in words[at : at + _MOST_WORDS]}
    for phrase in sorted(phrases):
        with suppress(*_UNREADABLE):
            yield ArrayName.parse(phrase, folder)
