"""Turns one YAML document into a `Case`, and checks its keys. docs/cases.md describes them."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from distfft import DistFFTError
from distfft.cases.case import ArithmeticCallback, Case, CaseBrick, CaseCallback, CaseSide, CppCallback, PythonCallback
from distfft.cases.cpp_source import CppSource
from distfft.cases.yaml_nodes import Entry, Keys, spelling
from distfft.files.names import ArrayName
from distfft.testing import FORMS, OPS

TRANSFORMS = ("complex_forward", "complex_inverse", "real_forward", "real_inverse")
KINDS = ("fft", "dct1", "dct2", "dct3", "dct4", "dst1", "dst2", "dst3", "dst4")

# How each key is read that does not depend on the others.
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


def read_case(document: Entry, default_name: str) -> Case:
    """Reads a document whose matrix has been expanded. Errors give the file, line and key."""
    keys = document.mapping(["name", "shape", "axes", "modes", "box", "input", "output", "matrix", *_OPTIONS])
    shape = keys["shape"].integers(least=1)
    if not shape:
        raise keys["shape"].error("expected at least one length")
    case = Case(
        where=document.where,
        name=keys["name"].text() if "name" in keys else default_name,
        shape=shape,
        input=_side(keys["input"], "load", len(shape)) if "input" in keys else CaseSide(),
        output=_side(keys["output"], "store", len(shape)) if "output" in keys else CaseSide(),
        axes=_axes(keys["axes"], len(shape)) if "axes" in keys else tuple(range(len(shape))),
        **{name: read(keys[name]) for name, read in _OPTIONS.items() if name in keys},
    )
    if "box" in keys:
        case = replace(case, box=_box(keys["box"], len(case.axes)))
    _check_axes(case, keys)
    if "modes" in keys:  # which may follow from the axes' lengths
        case = replace(case, modes=_modes(keys["modes"], case))
        _check_axes(case, keys)
    for name, spectral in ("input", case.inverse), ("output", not case.inverse):
        if getattr(case, name).planar and case.dtype(spectral=spectral).kind == "f":
            raise keys[name].error("only complex data can be planar")
    if case.tolerance is not None and case.tolerance <= 0:
        raise keys["tolerance"].error("expected a positive relative error, such as 1e-6")
    if case.round_trip:
        _check_reversible(case, keys["round_trip"])
    return case


def _box(entry: Entry, count: int) -> tuple[float, ...]:
    lengths = tuple(item.number() for item in entry.items_or_one())
    if not all(length > 0 for length in lengths):
        raise entry.error("expected positive lengths")
    return lengths * count if len(lengths) == 1 else lengths


def _modes(entry: Entry, case: Case) -> tuple[int, ...]:
    if not entry.is_scalar or spelling(entry.text()).replace("_", "") != "2/3":
        return entry.integers(least=1)
    return tuple(
        2 * ((axis.length - 1) // 3) + 1 if axis.is_fourier else max(2 * axis.length // 3, 1)
        for axis in case.transformed
    )


def _check_axes(case: Case, keys: Keys) -> None:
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


def _file(entry: Entry) -> ArrayName:
    name = entry.text()
    try:
        return ArrayName.parse(name, Path(entry.file).parent)
    except (DistFFTError, OSError, RuntimeError) as error:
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
        lower=keys["lower"].integers(count=ndim),
        upper=keys["upper"].integers(count=ndim),
        stride=keys["stride"].integers(least=0, count=ndim) if "stride" in keys else None,
        callback=_callback(keys[direction]) if direction in keys else None,
    )


def _callback(entry: Entry) -> CaseCallback:
    keys = entry.mapping(["op", "scalar", "form", "python", "data", "source", "symbol", "elementwise"])
    if keys.keys() <= {"op", "scalar", "form"}:
        return _arithmetic_callback(keys)
    if keys.keys() <= {"python", "data"}:
        return _python_callback(keys)
    if keys.keys() <= {"source", "symbol", "data", "elementwise"}:
        return _cpp_callback(keys)
    raise entry.error("a callback has either op and scalar, or python and data, or source, symbol and data")


def _arithmetic_callback(keys: Keys) -> ArithmeticCallback:
    op, scalar = keys["op"].choice(list(OPS)), keys["scalar"].number()
    if op == "divide" and scalar == 0:
        raise keys["scalar"].error("cannot divide by 0")
    return ArithmeticCallback(op, scalar, keys["form"].choice(FORMS) if "form" in keys else "python")


def _python_callback(keys: Keys) -> PythonCallback:
    python = keys["python"]
    file, _, function = (part.strip() for part in python.text().rpartition(":"))
    if not file or not function.isidentifier():
        raise python.error(f'expected "file.py:function", but found {python.text()!r}')
    data = _members(keys["data"]) if "data" in keys else {}
    return PythonCallback(python.where, python.path(file), function, data)


def _cpp_callback(keys: Keys) -> CppCallback:
    source, symbol, data = CppSource(keys["source"]), keys["symbol"].text(), None
    if given := keys.get("data"):
        data = _members(given) if given.is_mapping else {"values": given.datum()}
    elementwise = "elementwise" in keys and keys["elementwise"].flag()
    return CppCallback(source.text, symbol, data, tuple(source.files), elementwise)


def _members(entry: Entry) -> dict[str, Any]:
    return {name: member.datum() for name, member in entry.mapping().items()}


def _check_reversible(case: Case, entry: Entry) -> None:
    if case.scale == 0:
        raise entry.error("a scale of 0 cannot be undone")
    for callback in case.input.callbacks + case.output.callbacks:
        if not isinstance(callback, ArithmeticCallback):
            raise entry.error("only op callbacks can be undone, not Python or C++ ones")
        if (callback.op, callback.scalar) == ("multiply", 0):
            raise entry.error("a multiplication by 0 cannot be undone")
