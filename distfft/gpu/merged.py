"""Plans the passes of a fused function whose map has several values in flight, arrays of its own, or totals."""

from collections.abc import Iterator, Sequence

from distfft.geometry.box import Box
from distfft.gpu.ends import End
from distfft.gpu.kernels.maps import MOST_ARRAYS, ArrayMap, MapLaunch, elementwise_launches
from distfft.gpu.kernels.merged import merged_launches
from distfft.gpu.kernels.turns import Turn, block_shape, can_turn
from distfft.gpu.sweeps import Policy
from distfft.planner.steps import Map, Pass
from distfft.runtime.backend import BoundMap


def is_merged(step: Pass) -> bool:
    """Whether the pass is more than the sweeps of a transform with a load and a store function."""
    turns = len({operation.inverse for operation in step.operations}) > 1
    ports = len(step.inputs), len(step.outputs)
    maps = (item for item in step.body if isinstance(item, Map) and item.operand.role == "map")
    return any(turns or each.loads or each.stores or each.reductions or ports != (1, 1) for each in maps)


def can_merge(step: Pass, policy: Policy) -> bool:
    """Whether one kernel can run a pass of one map, with or without operations round it."""
    if not 0 < len(step.inputs + step.outputs) <= MOST_ARRAYS:
        return False
    if not step.operations:
        return True
    turn = _turn(step)
    return (
        policy.generates != "never"
        and not _is_plain(step)
        and {each.axis for each in step.operations} == {turn.operation.axis}
        and can_turn(turn.operation)
        and (turn.operation.inverse or not turn.operation.is_real)
        and block_shape(turn, policy.shared_bytes) is not None
    )


def _is_plain(step: Pass) -> bool:
    """Whether a transform's own sweeps can do it, with the map as their load or store function."""
    dtypes = [port.dtype for port in step.inputs], [port.dtype for port in step.outputs]
    operation, *others = step.operations
    reduces = any(isinstance(item, Map) and item.reductions for item in step.body)
    return not others and not reduces and dtypes == ([operation.dtype_in], [operation.dtype_out])


def _turn(step: Pass) -> Turn:
    (work,) = (item for item in step.body if isinstance(item, Map))
    arrivals, departures = len(step.inputs) - work.loads, len(step.outputs) - work.stores
    operation = step.operations[0] if arrivals else step.operations[-1].reversed()
    port, axis = step.inputs[0] if arrivals else step.outputs[0], operation.axis
    assert isinstance(port.memory, tuple)
    strides = max(port.memory, key=lambda segment: segment.box.volume).strides
    across = any(extent > 1 and stride < strides[axis] for extent, stride in zip(port.box.shape, strides, strict=True))
    return Turn(operation, arrivals, departures, port.box.volume // port.box.shape[axis], across)


def stacked(ends: Sequence[End]) -> End:
    """Returns several fields in plan memory as one end, with a last axis for them. Their arenas are evenly spaced."""

    def widened(box: Box) -> Box:
        return Box((*box.lower, 0), (*box.upper, len(ends)))

    pieces = []
    for column in zip(*(end.pieces for end in ends), strict=True):
        first, distance = column[0], column[len(ends) > 1].offset - column[0].offset
        assert all(each == first._replace(offset=first.offset + n * distance) for n, each in enumerate(column))
        pieces.append(first._replace(box=widened(first.box), strides=(*first.strides, distance)))
    return ends[0]._replace(box=widened(ends[0].box), pieces=tuple(pieces))


def plan_merged(
    step: Pass, item: BoundMap, inputs: Sequence[End], outputs: Sequence[End], policy: Policy
) -> Iterator[MapLaunch]:
    """The ends are those of the pass's ports. Without operations, what is in flight is loaded and stored as well."""
    if not step.operations:
        return elementwise_launches(ArrayMap(item.nodes, tuple(inputs), tuple(outputs), item.reductions))
    turn = _turn(step)
    work = ArrayMap(item.nodes, tuple(inputs[turn.arrivals :]), tuple(outputs[turn.departures :]), item.reductions)
    # A field departs from the place where the one of its number has arrived.
    fields = stacked(max(inputs[: turn.arrivals], outputs[: turn.departures], key=len))
    return merged_launches(turn, fields, work, policy.shared_bytes)
