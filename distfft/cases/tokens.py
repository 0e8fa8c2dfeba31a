"""rocFFT's test tokens, read as cases and written from them. They are row-major, with the batch first."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import yaml

from distfft import CaseError
from distfft.cases.case import ArithmeticCallback, Case, CaseBrick, CaseSide, Unreadable
from distfft.cases.keys import read_case
from distfft.cases.reading import content_of
from distfft.cases.yaml_nodes import Entry
from distfft.geometry.box import Shape

LONGEST_NAME = 200
SCALE = 0.1239
LOAD = {"op": "multiply", "scalar": 0.457813941}
STORE = {"op": "add", "scalar": 0.391504938}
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
        return yaml.safe_dump(token_keys(token), sort_keys=False, default_flow_style=None, width=120)
    except CaseError as error:
        raise CaseError(f"{where}: {error}") from None


def token_case(token: str, where: str) -> Case | Unreadable:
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
        if (found := self.ahead) is None or found not in options:
            self.fail(" or ".join(options))
        self.position += 1
        return found

    def takes(self, word: str) -> bool:
        return self.ahead == word and bool(self.word(word))

    def numbers(self, fewest: int, most: int | None = None, least: int = 0) -> list[int]:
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


def token_keys(token: str) -> dict[str, Any]:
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
    for letter, side in zip("io", sides, strict=True):
        distance = parts.numbers(1) if parts.takes(f"{letter}dist") else None
        if distance and "device" not in side["bricks"][0]:
            side["bricks"][0]["stride"][0] = distance[0]
    for letter, side in zip("io", sides, strict=True):
        offsets = (
            parts.numbers(1 + ("planar" in side), 2)[: 1 + ("planar" in side)] if parts.takes(f"{letter}offset") else []
        )
        side |= {"offset": offsets} if any(offsets) else {}
    keys: dict[str, Any] = {"name": token, "shape": shape, "axes": list(range(1, len(shape))), "transform": transform}
    keys |= {"precision": precision, "placement": placement, "norm": "none"}
    if parts.takes("CB"):
        sides[0]["load"], sides[1]["store"] = dict(LOAD), dict(STORE)
    keys |= {"scale": SCALE} if parts.takes("scale") else {}
    keys |= {"devices": parts.numbers(1, least=1)[0]} if parts.takes("multigpu") else {}
    keys |= {"workspace": "caller"} if parts.takes("autoallocation") and parts.word("on", "off") == "off" else {}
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


def _brick(parts: _Parts, count: int) -> dict[str, Any]:
    parts.word("brick")
    corners = {parts.word(name): parts.numbers(count) for name in ("lower", "upper", "stride")}
    rank = parts.numbers(1)[0] if parts.takes("rank") else 0
    parts.word("dev")
    return {"rank": rank, "device": parts.numbers(1)[0], **corners}


def token_of(case: Case) -> str:
    """The token of a case, or an error that says what no token can express."""
    batched = len(case.shape) - len(case.axes)
    if reason := _inexpressible(case, batched):
        raise CaseError(f"{case.where}: a token cannot express {reason}")
    shapes = case.input_shape, case.output_shape
    parts: list[object] = [
        case.transform,
        "len",
        *case.shape[batched:],
        case.precision,
        "ip" if case.placement == "in_place" else "op",
    ]
    parts += ["batch", math.prod(case.shape[:batched])]
    distances: list[object] = []
    offsets: list[object] = []
    for letter, side, shape, types in zip(
        "io", (case.input, case.output), shapes, array_types(case.transform), strict=True
    ):
        bricks = side.bricks or (CaseBrick("", 0, None, (0,) * len(shape), shape, None, None),)
        first, *others = bricks
        if plain := not others and (first.rank, first.device, first.upper) == (0, None, shape):
            distance, *strides = _strides(first, batched)
            parts += [f"{letter}stride", *strides, types[side.planar]]
            distances += [f"{letter}dist", distance]
        elif side.planar:
            raise CaseError(f"{case.where}: a token cannot express planar data in bricks")
        else:
            parts += [f"{letter}field", *(part for brick in bricks for part in _brick_parts(brick, batched))]
        if plain or any(side.offset):
            offsets += [f"{letter}offset", *(*side.offset, 0, 0)[:2]]
    parts += distances + offsets + ["CB"] * bool(case.input.callback) + ["scale"] * (case.scale != 1)
    parts += ["multigpu", case.devices] * bool(case.devices) + ["autoallocation_off"] * (case.workspace == "caller")
    return "_".join(map(str, parts))


def _inexpressible(case: Case, batched: int) -> str | None:
    sides: tuple[CaseSide, CaseSide] = case.input, case.output
    usual = [[ArithmeticCallback(str(each["op"]), float(str(each["scalar"])))] for each in (LOAD, STORE)]
    on_sides = all(side.callbacks == [side.callback] for side in sides) and [side.callbacks for side in sides] == usual
    reasons = {
        f"these axes: it has 1 to {MOST_LENGTHS}, in order, after at most one batch axis": batched > 1
        or len(case.axes) > MOST_LENGTHS
        or case.axes != tuple(range(batched, len(case.shape))),
        "a norm; write `norm: none`": case.norm_factor != 1,
        f"a scale other than {SCALE}": case.scale not in (1, SCALE),
        "a grid or `layout: any`; list the bricks": any(side.grid or side.free for side in sides),
        f"callbacks other than {LOAD} and {STORE} on the two sides": any(side.callbacks for side in sides)
        and not on_sides,
        "`kinds` or `modes`": case.truncates or not all(axis.is_fourier for axis in case.transformed),
        "`s`": case.pads,
        "`box`, `engine` or `tolerance`": case.box or case.engine or case.tolerance,
        "a file": any(side.file for side in sides),
        "`expect`": case.expect,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _strides(brick: CaseBrick, batched: int) -> Shape:
    """Returns a brick's strides, with the batch's distance first."""
    extents = [high - low for low, high in zip(brick.lower, brick.upper, strict=True)]
    strides = brick.stride or tuple(math.prod(extents[axis + 1 :]) for axis in range(len(extents)))
    return strides if batched else (max(n * step for n, step in zip(extents, strides, strict=True)), *strides)


def _brick_parts(brick: CaseBrick, batched: int) -> list[object]:
    corners = ["lower", *[0] * (1 - batched), *brick.lower, "upper", *[1] * (1 - batched), *brick.upper]
    return [
        "brick",
        *corners,
        "stride",
        *_strides(brick, batched),
        *["rank", brick.rank] * bool(brick.rank),
        "dev",
        brick.device or 0,
    ]
