"""Describes an HDF5 file's fields in XDMF, the format by which ParaView and VisIt read them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import numpy as np

from distfft import DistFFTError
from distfft.files import hdf5
from distfft.files.names import ArrayName, import_h5py
from distfft.files.storage import write_text

TIME_ATTRIBUTES = ("t", "time")
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?([eE][-+]?\d+)?", re.ASCII)
# XML cannot hold control characters, and XDMF parts a file from its dataset at a colon.
_UNSAYABLE = re.compile(r"[\x00-\x1f:\ud800-\udfff\ufffe\uffff]|^\s|\s$")


def write_xdmf(name: ArrayName, spacing: float | Sequence[float]) -> None:
    """Each shape of field gets a series of its own. Without numbered groups, the group's own fields are one step."""
    if (destination := name.path.with_suffix(".xdmf")).resolve() == name.path.resolve():
        raise DistFFTError(f"the description would overwrite {name.path} itself; give that file another suffix")
    root = Element("Xdmf", Version="2.0")
    domain, series = SubElement(root, "Domain"), dict[tuple[int, ...], Element]()
    with hdf5.open_file(name.path) as file:
        top = hdf5.object_in(file, name.dataset or "/")
        if not isinstance(top, import_h5py().Group):
            raise DistFFTError(f"{name} is a dataset; name the file, or the group that holds the numbered groups")
        numbered = [key for key in top if _NUMBER.fullmatch(key) and isinstance(top.get(key), import_h5py().Group)]
        for key in sorted(numbered, key=float) or [""]:
            group, path = top[key] if key else top, "/".join(["", *name.parts(), *filter(None, [key])])
            for shape, fields in _fields(group).items():
                if shape not in series:
                    title = "x".join(map(str, shape))
                    series[shape] = SubElement(
                        domain, "Grid", Name=title, GridType="Collection", CollectionType="Temporal"
                    )
                grid = _grid(series[shape], _time([group, *fields.values()], float(key or 0)), shape, spacing)
                for field, dataset in fields.items():
                    _attribute(grid, field, dataset, name.path.name, f"{path}/{field}")
    if not series:
        raise DistFFTError(f"{name} has no field that XDMF can show: a real array of 2 or 3 axes, in single or double")
    ElementTree.indent(root)
    write_text(destination, f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n')


def _fields(group: Any) -> dict[tuple[int, ...], dict[str, Any]]:
    """By shape and name, the datasets that XDMF can show."""
    found: defaultdict[tuple[int, ...], dict[str, Any]] = defaultdict(dict)
    for name in group:
        item = group.get(name)
        if isinstance(item, import_h5py().Dataset) and item.ndim in (2, 3) and item.dtype.str[1:] in ("f4", "f8"):
            found[item.shape][name] = item
    return found


def _time(items: Sequence[Any], default: float) -> float:
    stated = (np.ravel(item.attrs[key]) for item in items for key in TIME_ATTRIBUTES if key in item.attrs)
    return next((float(time[0]) for time in stated if time.size == 1 and time.dtype.kind in "iuf"), default)


def _grid(series: Element, time: float, shape: tuple[int, ...], spacing: Any) -> Element:
    steps = np.ravel(spacing)
    if steps.dtype.kind not in "iuf" or steps.size not in (1, len(shape)) or not np.all((steps > 0) & (steps < np.inf)):
        raise DistFFTError(f"spacing must be a positive number, or one for each axis of {shape}, not {spacing!r}")
    # A plane is a volume of one layer, which readers place alike, unlike XDMF's own 2-D grids.
    flat = [1] * (3 - len(shape))
    grid = SubElement(series, "Grid", Name=series.attrib["Name"], GridType="Uniform")
    SubElement(grid, "Time", Value=repr(time))
    SubElement(grid, "Topology", TopologyType="3DCoRectMesh", Dimensions=_words([*flat, *shape]))
    geometry = SubElement(grid, "Geometry", GeometryType="ORIGIN_DXDYDZ")
    for numbers in [0, 0, 0], [*flat, *np.broadcast_to(steps, len(shape)).tolist()]:
        item = SubElement(geometry, "DataItem", Dimensions="3", NumberType="Float", Precision="8", Format="XML")
        item.text = _words(numbers)
    return grid


def _attribute(grid: Element, field: str, dataset: Any, file_name: str, path: str) -> None:
    for text in file_name, path:
        if _UNSAYABLE.search(text):
            raise DistFFTError(f"XDMF cannot refer to {text!r}, with its colon, outer blank or control character")
    attribute = SubElement(grid, "Attribute", Name=field, AttributeType="Scalar", Center="Node")
    dimensions = _words([*[1] * (3 - dataset.ndim), *dataset.shape])
    size = str(dataset.dtype.itemsize)
    item = SubElement(attribute, "DataItem", Dimensions=dimensions, NumberType="Float", Precision=size, Format="HDF")
    item.text = f"{file_name}:{path}"


def _words(numbers: Sequence[float]) -> str:
    return " ".join(map(repr, numbers))
