"""Describes an HDF5 file's fields in XDMF, the format by which ParaView and VisIt read them."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import numpy as np

from distfft import DistFFTError
from distfft.files import hdf5
from distfft.files.names import ArrayName, h5py
from distfft.files.storage import write_text

TIME_ATTRIBUTES = ("t", "time")
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?([eE][-+]?\d+)?", re.ASCII)
# XML cannot hold control characters, and XDMF parts a file from its dataset at a colon.
_FORBIDDEN_IN_NAMES = re.compile(r"[\x00-\x1f:\ud800-\udfff\ufffe\uffff]|^\s|\s$")


class Description:
    """An XDMF file in the making. Each grid gets a time series of its own."""

    def __init__(self, hdf5_file: Path) -> None:
        self._file = hdf5_file
        self._series: dict[str, dict[float, Element]] = {}  # by the grid's shape, and then by step

    @staticmethod
    def can_show(item: Any) -> bool:
        return isinstance(item, h5py.Dataset) and item.ndim in (2, 3) and item.dtype.str[1:] in ("f4", "f8")

    def add(self, step: float, time: float, field: str, path: str, dataset: Any, axes: Sequence[Any]) -> None:
        """Adds the dataset at `path`. `axes` has the coordinates along each axis, or for each its spacing."""
        for text in self._file.name, path:
            if _FORBIDDEN_IN_NAMES.search(text):
                raise DistFFTError(f"XDMF cannot refer to {text!r}, with its colon, outer blank or control character")
        is_uniform = not np.ndim(axes[0])
        shape = dataset.shape if is_uniform else [len(along) for along in axes]
        title = "x".join(map(str, shape))
        # A plane is a volume of one layer, which readers place alike, unlike XDMF's own 2-D grids.
        dimensions = _words([1, *shape][-3:])
        series = self._series.setdefault(title, {})
        if (grid := series.get(step)) is None:
            grid = series[step] = Element("Grid", Name=title, GridType="Uniform")
            SubElement(grid, "Time", Value=repr(time))
            if is_uniform:
                _add_mesh(grid, "3DCoRectMesh", dimensions, "ORIGIN_DXDYDZ", [[0, 0, 0], [1, *axes][-3:]])
            else:
                _add_mesh(grid, "3DRectMesh", dimensions, "VXVYVZ", [*axes[::-1], [0]][:3])
        attribute = SubElement(grid, "Attribute", Name=field, AttributeType="Scalar", Center="Node")
        _data_item(attribute, dimensions, dataset.dtype.itemsize, "HDF", f"{self._file.name}:{path}")

    def write(self, destination: Path) -> None:
        if destination.resolve() == self._file.resolve():
            raise DistFFTError(f"the description would overwrite {self._file} itself; give that file another suffix")
        if not self._series:
            raise DistFFTError(f"{self._file} has no field to show: a real array of 2 or 3 axes, in single or double")
        domain = SubElement(root := Element("Xdmf", Version="2.0"), "Domain")
        for title, grids in self._series.items():
            series = SubElement(domain, "Grid", Name=title, GridType="Collection", CollectionType="Temporal")
            series.extend(grids[step] for step in sorted(grids))
        ElementTree.indent(root)
        write_text(destination, f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n')


def write_xdmf(name: ArrayName, spacing: float | Sequence[float]) -> None:
    """Describes a group's numbered groups as steps. Without any, its own fields are one step."""
    description = Description(name.path)
    with hdf5.open_file(name.path) as file:
        if not isinstance(top := hdf5.object_in(file, name.dataset or "/"), h5py.Group):
            raise DistFFTError(f"{name} is a dataset; name the file, or the group that holds the numbered groups")
        numbered = [key for key in top if _NUMBER.fullmatch(key) and isinstance(top.get(key), h5py.Group)]
        for step, key in enumerate(sorted(numbered, key=float) or [""]):
            group, path = top[key] if key else top, "/".join(["", *name.parts(), *filter(None, [key])])
            fields = {field: item for field, item in group.items() if description.can_show(item)}
            time = _time([group, *fields.values()], float(key or 0))
            for field, dataset in fields.items():
                description.add(step, time, field, f"{path}/{field}", dataset, _spacings(spacing, dataset.shape))
    description.write(name.path.with_suffix(".xdmf"))


def _time(items: Sequence[Any], default: float) -> float:
    stated = (np.ravel(item.attrs[key]) for item in items for key in TIME_ATTRIBUTES if key in item.attrs)
    return next((float(time[0]) for time in stated if time.size == 1 and time.dtype.kind in "iuf"), default)


def _spacings(spacing: Any, shape: tuple[int, ...]) -> list[float]:
    steps = np.ravel(spacing)
    if steps.dtype.kind not in "iuf" or steps.size not in (1, len(shape)) or not np.all((steps > 0) & (steps < np.inf)):
        raise DistFFTError(f"spacing must be a positive number, or one for each axis of {shape}, not {spacing!r}")
    return np.broadcast_to(steps, len(shape)).tolist()


def _add_mesh(grid: Element, topology: str, dimensions: str, geometry: str, vectors: Sequence[Any]) -> None:
    SubElement(grid, "Topology", TopologyType=topology, Dimensions=dimensions)
    parent = SubElement(grid, "Geometry", GeometryType=geometry)
    for numbers in vectors:
        _data_item(parent, str(len(numbers)), 8, "XML", _words(numbers))


def _data_item(parent: Element, dimensions: str, size: int, form: str, text: str) -> None:
    item = SubElement(parent, "DataItem", Dimensions=dimensions, NumberType="Float", Precision=str(size), Format=form)
    item.text = text


def _words(numbers: Any) -> str:
    return " ".join(map(str, numbers))
