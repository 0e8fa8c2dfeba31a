"""rocFFT's test tokens, read as cases. They are row-major, with the batch first."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import yaml

from distfft import CaseError
from distfft.cases.case import Case, Unreadable
from distfft.cases.keys import read_case
from distfft.cases.reading import content_of
from distfft.cases.yaml_nodes import Entry

LONGEST_NAME = 200
SCALE = 0.1239
LOAD: dict[str, Any] = {"op": "multiply", "scalar": 0.457813941}
STORE: dict[str, Any] = {"op": "add", "scalar": 0.391504938}
MOST_LENGTHS = 3
_CONTEXT_PARTS = 4


def read_tokens(tokens: Sequence[str], files: Sequence[Path]) -> Iterator[tuple[str, str] | Unreadable]:
    """Yields each token with its file and line. Blank lines and what follows a # are skipped."""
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
        return yaml.safe_dump(_keys(token), sort_keys=False, default_flow_style=None, width=120)
    except CaseError as error:
        raise CaseError(f"{where}: {error}") from None


def token_case(token: str, where: str) -> Case | Unreadable:
    """The case that a token stands for. It is read as its case file would be, so that the two agree."""
    try:
        (node,) = yaml.compose_all(token_text(token, where), yaml.SafeLoader)
        return replace(read_case(Entry(node, "token"), token), where=where)
    except CaseError as error:
        return Unreadable(token[:LONGEST_NAME], str(error))


class _Parts:
    """A token's words, and how far they have been read."""

    def __init__(self, token: str) -> None:
        self._parts, self.position = token.split("_"), 0

    @property
    def ahead(self) -> str | None:
        return self._parts[self.position] if self.position < len(self._parts) else None

    def fail(self, expected: str) -> NoReturn:
        before = "_".join(self._parts[max(0, self.position - _CONTEXT_PARTS) : self.position])
        found = "the end" if self.ahead is None else repr(self.ahead[:40])
        place = f", after ...{before[-80:]}_" if before else ""
        raise CaseError(f"part {self.position + 1} of the token{place}: expected {expected}, but found {found}")

    def word(self, *options: str) -> str:
        """Reads a word that must be one of these."""
        if (found := self.ahead) is None or found not in options:
            self.fail(" or ".join(options))
        self.position += 1
        return found

    def takes(self, word: str) -> bool:
        """Reads the word if it comes next."""
        return self.ahead == word and bool(self.word(word))

    def numbers(self, fewest: int, most: int | None = None, least: int = 0) -> list[int]:
        """Reads `fewest` numbers, or up to `most`, of which none may be below `least`."""
        found: list[int] = []
        while (part := self.ahead or "").isascii() and part.isdigit() and len(found) < (most or fewest):
            if len(part) > 18 or int(part) < least:
                self.fail(f"a number from {least} to 10^18")
            found.append(int(part))
            self.position += 1
        if len(found) < fewest:
            self.fail(f"number {len(found) + 1} of {fewest}" if fewest > 1 else "a number")
        return found


def array_types(transform: str) -> list[tuple[str, ...]]:
    """Returns the names that the input's and the output's array type may have. The second of a pair is planar."""
    sides: list[tuple[str, ...]] = [("R",), ("HI", "HP")] if transform.startswith("real") else [("CI", "CP")] * 2
    return sides[::-1] if transform.endswith("inverse") else sides


def _keys(token: str) -> dict[str, Any]:
    """Parses a token into the keys of a case."""
    parts = _Parts(token)
    transform = f"{parts.word('complex', 'real')}_{parts.word('forward', 'inverse')}"
    parts.word("len")
    lengths = parts.numbers(1, MOST_LENGTHS, least=1)
    precision = parts.word("half", "single", "double")
    placement = "in_place" if parts.word("ip", "op") == "ip" else "out_of_place"
    parts.word("batch")
    shape = [*parts.numbers(1, least=1), *lengths]
    halved = [*shape[:-1], shape[-1] // 2 + 1]
    sides = [
        _side(parts, letter, halved if types[0] == "HI" else shape, types)
        for letter, types in zip("io", array_types(transform), strict=True)
    ]
    _read_distances_and_offsets(parts, sides)
    keys: dict[str, Any] = {"name": token, "shape": shape, "axes": list(range(1, len(shape))), "transform": transform}
    keys |= {"precision": precision, "placement": placement, "norm": "none"}
    if parts.takes("CB"):
        sides[0]["load"], sides[1]["store"] = dict(LOAD), dict(STORE)
    if parts.takes("scale"):
        keys["scale"] = SCALE
    if parts.takes("multigpu"):
        (keys["devices"],) = parts.numbers(1, least=1)
    if parts.takes("autoallocation") and parts.word("on", "off") == "off":
        keys["workspace"] = "caller"
    if parts.ahead is not None:
        parts.fail("the end, or in this order idist, odist, ioffset, ooffset, CB, scale, multigpu and autoallocation")
    return keys | {"input": sides[0], "output": sides[1]}


def _side(parts: _Parts, letter: str, shape: list[int], types: tuple[str, ...]) -> dict[str, Any]:
    if parts.word(f"{letter}field", f"{letter}stride").endswith("field"):
        bricks = [_brick(parts, len(shape))]
        while parts.ahead == "brick":
            bricks.append(_brick(parts, len(shape)))
        return {"bricks": bricks}
    strides = parts.numbers(len(shape) - 1)
    distance = max(length * stride for length, stride in zip(shape[1:], strides, strict=True))
    whole = {"lower": [0] * len(shape), "upper": list(shape), "stride": [distance, *strides]}
    return {"bricks": [whole]} | ({"planar": True} if parts.word(*types) in types[1:] else {})


def _read_distances_and_offsets(parts: _Parts, sides: Sequence[dict[str, Any]]) -> None:
    for letter, side in zip("io", sides, strict=True):
        if parts.takes(f"{letter}dist"):
            (distance,), brick = parts.numbers(1), side["bricks"][0]
            if "device" not in brick:  # a field's bricks have their own
                brick["stride"][0] = distance
    for letter, side in zip("io", sides, strict=True):
        planes = 2 if "planar" in side else 1
        if parts.takes(f"{letter}offset") and any(offsets := parts.numbers(planes, 2)[:planes]):
            side["offset"] = offsets


def _brick(parts: _Parts, count: int) -> dict[str, Any]:
    parts.word("brick")
    corners = {parts.word(name): parts.numbers(count) for name in ("lower", "upper", "stride")}
    rank = parts.numbers(1)[0] if parts.takes("rank") else 0
    parts.word("dev")
    return {"rank": rank, "device": parts.numbers(1)[0], **corners}
