"""The keys of a case file."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from distfft import DistFFTError
from distfft.cases.case import ArithmeticCallback, Case, CaseBrick, CaseCallback, CaseSide, CppCallback, PythonCallback
from distfft.cases.entries import Entry
from distfft.files.names import ArrayName
from distfft.testing import FORMS, OPS

TRANSFORMS = ("complex_forward", "complex_inverse", "real_forward", "real_inverse")
LARGEST_SOURCE = 2**20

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
}


def read_case(document: Entry, default_name: str) -> Case:
    keys = document.mapping(["name", "shape", "axes", "input", "output", "matrix", *_OPTIONS])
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
    real_side = "output" if case.inverse else "input"
    if case.real and getattr(case, real_side).planar:
        raise keys[real_side].error("only complex data can be planar")
    if case.round_trip:
        _check_reversible(case, keys["round_trip"])
    return case


def _required(parent: Entry, keys: dict[str, Entry], name: str) -> Entry:
    if name not in keys:
        raise parent.error(f"the key {name!r} is missing")
    return keys[name]


def _file(entry: Entry) -> ArrayName:
    name = entry.text()
    try:
        return ArrayName.parse(name, Path(entry.file).parent)
    except DistFFTError as error:
        raise entry.error(str(error)) from None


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
    keys = entry.mapping(["op", "scalar", "form", "python", "data", "source", "symbol"])
    kinds = {"op", "scalar", "form"}, {"python", "data"}, {"source", "symbol", "data"}
    if not any(keys.keys() <= kind for kind in kinds):
        raise entry.error("a callback has either op and scalar, or python and data, or source, symbol and data")
    if keys.keys() <= kinds[0]:
        op, scalar = _required(entry, keys, "op").choice(list(OPS)), _required(entry, keys, "scalar").number()
        if op == "divide" and scalar == 0:
            raise keys["scalar"].error("cannot divide by 0")
        return ArithmeticCallback(op, scalar, keys["form"].choice(FORMS) if "form" in keys else "python")
    if not keys.keys() <= kinds[1]:
        source, symbol = _source(_required(entry, keys, "source")), _required(entry, keys, "symbol").text()
        path = Path(entry.file).parent / Path(keys["source"].text()).expanduser()
        return CppCallback(source, symbol, _doubles(keys["data"]) if "data" in keys else None, (path,))
    python = _required(entry, keys, "python")
    file, _, function = (part.strip() for part in python.text().rpartition(":"))
    if not file or not function.isidentifier():
        raise python.error(f'expected "file.py:function", but found {python.text()!r}')
    data = {name: value.datum() for name, value in keys["data"].mapping().items()} if "data" in keys else {}
    return PythonCallback(python.where, Path(entry.file).parent / Path(file).expanduser(), function, data)


def _source(entry: Entry) -> str:
    file = Path(entry.file).parent / Path(entry.text()).expanduser()
    try:
        with file.open(encoding="utf-8-sig") as stream:
            source = stream.read(LARGEST_SOURCE + 1)
    except (OSError, ValueError) as error:
        raise entry.error(f"cannot read {file} as UTF-8 text: {error}") from None
    if len(source) > LARGEST_SOURCE:
        raise entry.error(f"a source file may be at most {LARGEST_SOURCE // 2**20} MiB")
    return source


def _doubles(entry: Entry) -> dict[str, Any]:
    members = entry.mapping() if isinstance(entry.node, yaml.MappingNode) else {"values": entry}
    return {name: member.datum() for name, member in members.items()}


def _check_reversible(case: Case, entry: Entry) -> None:
    if case.validate == "distributed":
        raise entry.error("a round trip is validated by gathering, so it cannot go with `validate: distributed`")
    if case.scale == 0:
        raise entry.error("a scale of 0 cannot be undone")
    for callback in case.input.callbacks + case.output.callbacks:
        if not isinstance(callback, ArithmeticCallback):
            raise entry.error("only op callbacks can be undone, not Python or C++ ones")
        if (callback.op, callback.scalar) == ("multiply", 0):
            raise entry.error("a multiplication by 0 cannot be undone")
