"""From each rank's `space` and `spectrum` arguments to a route and the layout of both sides."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np

from distfft.api.bricks import Layout
from distfft.api.side import Side, local_side
from distfft.errors import LayoutError
from distfft.geometry.box import Box, Shape
from distfft.geometry.bricks import Brick, Grid
from distfft.geometry.partition import Partition, grid
from distfft.geometry.strides import Order
from distfft.geometry.tiling import tiling_fault
from distfft.planner.layouts import default_partition
from distfft.planner.problem import Problem
from distfft.planner.route import Route, find_route
from distfft.planner.topology import Topology

DEFAULT, ANY, BRICKS = "None", '"any"', "bricks"


class Fields:
    """Several arrays of one shape in one plan, as its `space` or `spectrum`.

    Args:
        *layouts: The layout of each field.
    """

    def __init__(self, *layouts: Any) -> None:
        self.layouts = layouts


@dataclass(frozen=True)
class LayoutRequest:
    """One rank's argument for one side."""

    kind: str  # the same on all ranks
    counts: Shape = ()
    boxes: tuple[Box, ...] = ()
    devices: tuple[int, ...] = (0,)
    listed: bool = False
    order: Order | None = None


def layout_request(name: str, given: Any, shape: Shape, ranks: int, device: int = 0) -> LayoutRequest:
    """Checks a `space` or `spectrum` argument for one field. `device` is the rank's default."""
    if given is None:
        return LayoutRequest(DEFAULT, devices=(device,))
    if isinstance(given, str):
        if given != "any":
            raise LayoutError(f'the only layout with a name is "any", but {name} is {given!r}')
        return LayoutRequest(ANY, devices=(device,))
    if isinstance(given, Grid):
        counts = given.resolve(len(shape), ranks)
        return LayoutRequest(repr(Grid(*counts)), counts, devices=(device,))
    if isinstance(given, Side):
        return _as_in(name, given, shape)
    listed = isinstance(given, list) or (
        isinstance(given, tuple) and all(isinstance(entry, tuple | Brick) for entry in given)
    )
    bricks = [entry if isinstance(entry, Brick) else Brick(entry) for entry in (given if listed else [given])]
    for brick in bricks:
        if brick.device is not None and not (isinstance(brick.device, Integral) and brick.device >= 0):
            raise LayoutError(f"a brick's device must be a number from 0, not {brick.device!r}")
    boxes = tuple(brick.box(shape) for brick in bricks)
    devices = tuple(int(device if brick.device is None else brick.device) for brick in bricks)
    return LayoutRequest(BRICKS, boxes=boxes, devices=devices, listed=listed)


def field_layouts(space: Any, spectrum: Any) -> list[tuple[Any, Any]] | None:
    """Both sides' layouts for each field, or None for a plan without fields. A single layout serves all fields."""
    sides = [_fields_of(space), _fields_of(spectrum)]
    counts = {len(side) for side in sides if side is not None}
    if len(counts) > 1 or 0 in counts:
        raise LayoutError(f"space and spectrum must have the same number of fields, at least 1, not {sorted(counts)}")
    if not counts:
        return None
    (count,) = counts
    return list(zip(sides[0] or [space] * count, sides[1] or [spectrum] * count, strict=True))


def _fields_of(given: Any) -> Sequence[Any] | None:
    if isinstance(given, Side) and local_side(given).has_fields:
        return given.fields
    return given.layouts if isinstance(given, Fields) else None


def split_over_devices(
    request: LayoutRequest, given: Any, count: int, problem: Problem, shape: Shape, ranks: int, rank: int
) -> LayoutRequest:
    """Cuts each brick that names no device into `count` slabs, on devices 0 and up."""
    if isinstance(given, Side):
        return request
    if request.kind == BRICKS:
        named = [
            isinstance(entry, Brick) and entry.device is not None for entry in (given if request.listed else [given])
        ]
        bricks = list(zip(request.boxes, request.devices, named, strict=True))
    else:
        whole = grid(shape, request.counts) if request.counts else default_partition(problem, shape, ranks)
        bricks = [(whole.boxes_of(rank)[0], 0, False)]
    parts: list[tuple[Box, int]] = []
    for box, device, is_named in bricks:
        # "any" cuts a later axis than the other side does, which saves moving the data back.
        axes = sorted(problem.axes)[request.kind == ANY :] or problem.axes
        axis = max([*axes, *range(len(shape))], key=lambda axis: min(box.shape[axis], count))
        bounds = [box.lower[axis] + box.shape[axis] * number // count for number in range(count + 1)]
        slabs = [box.along(axis, low, high) for low, high in itertools.pairwise(bounds)]
        parts += [(box, device)] if is_named else zip(slabs, range(count), strict=True)
    return LayoutRequest(
        BRICKS, boxes=tuple(box for box, _ in parts), devices=tuple(device for _, device in parts), listed=True
    )


def _as_in(name: str, other: Side, shape: Shape) -> LayoutRequest:
    """Returns the layout of another plan's side, with any extra leading axes whole."""
    extra, (layout, *_) = len(shape) - len(other.shape), local_side(other).layouts
    if extra < 0 or shape[extra:] != other.shape:
        raise LayoutError(f"{name} has shape {shape}, so it cannot follow a layout of shape {other.shape}")
    boxes = tuple(Brick((..., *brick.slices)).box(shape) for brick in other.bricks)
    order = (*range(extra), *(axis + extra for axis in layout.order))
    return LayoutRequest(BRICKS, boxes=boxes, devices=layout.devices, listed=layout.listed, order=order)


def devices_in_use(
    fields: Sequence[tuple[LayoutRequest, LayoutRequest]], default: int, count: int | None
) -> tuple[int, ...]:
    """A rank's devices that hold data. A side that distfft lays out is on the first. `count` is None for labels."""
    if count is None:
        return (default,)
    sides = [
        side for space, spectrum in fields for side in ([space] if spectrum.kind == DEFAULT else [space, spectrum])
    ]
    if (highest := max((device for side in sides for device in side.devices), default=0)) >= count:
        raise LayoutError(f"a brick is on device {highest}, which takes {highest + 1} GPUs, but the rank sees {count}")
    used = [
        device
        for side in sorted(sides, key=lambda side: side.kind == BRICKS)
        for number, device in enumerate(side.devices)
        if side.kind != BRICKS or side.boxes[number].volume
    ]
    return tuple(dict.fromkeys(used)) or (default,)


def resolve_layouts(
    problem: Problem,
    spaces: Sequence[LayoutRequest],
    spectra: Sequence[LayoutRequest],
    devices: Sequence[tuple[int, ...]],
    topology: Topology,
    rank: int,
    place: int = 0,
) -> tuple[Route, Layout, Layout]:
    """Takes every rank's requests and devices in use, and returns the route and both sides as `rank` sees them.

    `place` counts the routes that are cheaper than the one to take.
    """
    space = _partition("space", spaces, problem, problem.shape)
    spectrum = _partition("spectrum", spectra, problem, problem.spectrum_shape)
    if space is None and (spaces[0].kind == DEFAULT or spectrum is None):
        space = default_partition(problem, problem.shape, topology.ranks)
    if space is not None and spectra[0].kind == DEFAULT:
        spectrum, spectra = space.resized(problem.spectrum_shape), list(spaces)
        spectra[rank] = replace(spaces[rank], order=None)
    further = iter(range(topology.ranks, topology.workers))
    workers_by_device = [{device: next(further) for device in own[1:]} for own in devices]

    def workers(owner: int, request: LayoutRequest) -> tuple[int, ...]:
        return tuple(workers_by_device[owner].get(device, owner) for device in request.devices)

    def by_worker(side: Partition | None, requests: Sequence[LayoutRequest]) -> Partition | None:
        if side is None or not topology.further:
            return side
        return side.owned_by(np.array([worker for pair in enumerate(requests) for worker in workers(*pair)]))

    route = find_route(problem, by_worker(space, spaces), by_worker(spectrum, spectra), topology, place)

    def layout(request: LayoutRequest, fixed: Partition | None, found: Partition) -> Layout:
        order = request.order or tuple(range(len(found.shape)))
        partition = fixed or found.one_box_each(topology.ranks)
        return Layout(partition, request.devices, workers(rank, request), request.listed, order, free=not fixed)

    return (
        route,
        layout(spaces[rank], space, route[0].before),
        layout(spectra[rank], spectrum, route[-1].after),
    )


def _partition(name: str, requests: Sequence[LayoutRequest], problem: Problem, shape: Shape) -> Partition | None:
    """Returns all ranks' boxes, or None if they have left the choice to distfft."""
    if requests[0].kind in (DEFAULT, ANY):
        return None
    if requests[0].kind != BRICKS:
        return grid(shape, requests[0].counts)
    partition = Partition.of(shape, [request.boxes for request in requests])
    if fault := tiling_fault(partition):
        axis, hint = problem.halved_axis, ""
        if name == "spectrum" and axis is not None and shape[axis] == (length := problem.padded_shape[axis]) // 2 + 1:
            hint = f". A real transform of length {length} has n/2 + 1 = {shape[axis]} along axis {axis}"
        raise LayoutError(f"the {name} bricks must cover {shape} exactly once, but {fault}{hint}")
    return partition
