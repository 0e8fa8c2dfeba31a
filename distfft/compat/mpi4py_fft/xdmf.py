"""XDMF descriptions of the snapshots in an `HDF5File`."""

from pathlib import Path
from typing import Any

import numpy as np

from distfft.files import hdf5
from distfft.files.paraview import Description


def generate_xdmf(h5filename: Any, periodic: Any = True, order: str = "paraview") -> None:
    """Describes an `HDF5File`'s real scalar fields for ParaView and VisIt, in an `.xdmf` file for each kind of slice.

    Call it on one rank.

    Args:
        h5filename: The file.
        periodic: Whether the domain's end is the point after the last, for all axes or for each.
        order: Changes nothing, since a plane is described as a volume of one layer.
    """
    path, descriptions = Path(h5filename), dict[str, Description]()
    with hdf5.open_file(path) as file:
        for name, group in file.items():
            if group.attrs.get("rank") != 0:
                continue
            grid = _coordinates(group, periodic)
            for label, steps in [("", group.get(f"{len(grid)}D", {})), *_slices_in(group)]:
                axes = _grid_of_slice(grid, label)
                for step in filter(str.isdecimal, steps):
                    if Description.can_show(steps[step]):
                        description = descriptions.setdefault(label, Description(path))
                        description.add(int(step), int(step), name, steps[step].name, steps[step], axes)
    for label, description in descriptions.items():
        description.write(path.with_name("_".join(filter(None, [path.stem, label])) + ".xdmf"))


def _slices_in(group: Any) -> list[tuple[str, Any]]:
    """Returns the label of each kind of slice in a field's group, with the group of its steps."""
    return [(label, steps) for axes in ("2D", "3D") for label, steps in group.get(axes, {}).items() if "slice" in label]


def _grid_of_slice(grid: list[Any], label: str) -> list[Any]:
    """Returns the coordinates along each axis of a slice such as "slice_4_slice", or of the whole field for ""."""
    keys = label.split("_") if label else ["slice"] * len(grid)
    if len(grid) > 3:  # there is no volume to place the slice in
        return [along for along, key in zip(grid, keys, strict=True) if key == "slice"]
    return [along if key == "slice" else along[[int(key)]] for along, key in zip(grid, keys, strict=True)]


def _coordinates(group: Any, periodic: Any) -> list[Any]:
    """Returns the coordinates along each axis of a field's group."""
    shape = group.attrs["shape"]
    if "mesh" in group:
        return [group[f"mesh/x{axis}"][...] for axis in range(len(shape))]
    spans = (group[f"domain/x{axis}"][...] for axis in range(len(shape)))
    wraps = np.broadcast_to(periodic, len(shape))
    return [
        origin + np.linspace(0, length, points, endpoint=not wrap)
        for (origin, length), points, wrap in zip(spans, shape, wraps, strict=True)
    ]
