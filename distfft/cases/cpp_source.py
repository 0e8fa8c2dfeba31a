"""Reads a C++ callback with its `#include "..."` neighbours inlined, since a GPU's compiler gets only the text."""

import os
import re
import zlib
from pathlib import Path

from distfft.cases.yaml_nodes import Entry

LARGEST_SOURCE = 2**20
# Comments and strings match too, so that nothing within them is taken for a directive.
_DIRECTIVES = re.compile(
    r'^[ \t]*#[ \t]*(?:include[ \t]*"(?P<header>[^"\n]+)"|(?P<once>pragma[ \t]+once\b))'
    r'|//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"',
    re.MULTILINE | re.DOTALL,
)


class CppSource:
    """The `text` of the file that an entry names, and the `files` that went into it."""

    def __init__(self, entry: Entry) -> None:
        self._entry, self._room = entry, LARGEST_SOURCE
        self.files: list[Path] = []
        self.text = self._expanded(entry.path(entry.text()), "callback", ())

    def _expanded(self, file: Path, title: str, including: tuple[Path, ...]) -> str:
        """A file's text. `title` is its name in the compiler's messages, and `including` the files above it."""
        source, real, once = self._read(file), file.resolve(), False
        self.files.append(real)

        def expand(found: re.Match[str]) -> str:
            nonlocal once
            if found["once"]:
                once = True
                return ""
            if not found["header"] or not os.path.isfile(header := file.parent / found["header"]):  # noqa: PTH113 (never raises)
                return found[0]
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
