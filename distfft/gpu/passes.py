"""Builds a pass for a GPU: composes its maps into a load and a store function, plans its sweeps, and binds a call."""

import itertools
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from distfft.callbacks.expression import INT64, NOTHING, Expression, Node
from distfft.geometry.box import Box, Shape, with_length
from distfft.geometry.dtypes import DType, complex32, computed_as, float16
from distfft.geometry.strides import c_strides, lay_out
from distfft.gpu.device import Device, noted
from distfft.gpu.ends import BASE_ALIGNMENT, Base, End, Piece
from distfft.gpu.kernels.expressions import MOST_INLINE_BYTES, NO_PARAMETERS, Nodes, pack_values, parameter_bytes
from distfft.gpu.kernels.maps import MOST_MAP_BYTES
from distfft.gpu.launching import Launcher, Loader
from distfft.gpu.library import LibraryCall
from distfft.gpu.memory import Block, Pool
from distfft.gpu.merged import is_merged, plan_merged, stacked
from distfft.gpu.sweeps import Policy, Sweep, filters_in_one_kernel, plan_sweeps
from distfft.gpu.vendor import Transform, TransformPlan, Vendor
from distfft.planner.problem import Operation
from distfft.planner.steps import Arena, Operand, Pass, Port
from distfft.runtime.backend import BoundMap, BoundPass

# The places in a pass's body at which maps can stand.
LOAD, MIDDLE, STORE = range(3)


# An expression's constants and its tables, as kernels read them.
Parameters = tuple[bytes, bytes]


class Arguments(NamedTuple):
    """All that a runner sees of a call, so equal ones give equal launches. Operands go by their numbers."""

    addresses: tuple[int, ...]
    parameters: tuple[Parameters, ...]
    workspace: int  # the address of the caller's, if the plan borrows one


def parameters_of(expression: Expression) -> Parameters:
    constants, tables = expression.constants, expression.tables
    return pack_values(constants, ()) if constants else b"", pack_values((), tables) if tables else b""


class Part(NamedTuple):
    """Sweeps whose load and store functions are the maps at these places."""

    sweeps: list[Sweep]
    load: int
    store: int


class PassPlan(NamedTuple):
    parts: list[Part]
    sizes: dict[Base, int]  # of the memory that it needs beside the arenas


def plan_pass(
    source: End, target: End, operations: Sequence[Operation], middle: Nodes, in_place: bool, policy: Policy
) -> PassPlan:
    """Plans the sweeps. `middle` is the map between a filter's forward and inverse operations."""
    forward = tuple(operation for operation in operations if not operation.inverse)
    parts, sizes = list[Part](), {Base.SCRATCH: 0}

    def add(source: End, target: End, operations: Sequence[Operation], in_place: bool, load: int, store: int) -> None:
        sweeps, size = plan_sweeps(source, target, tuple(operations), in_place, policy)
        parts.append(Part(sweeps, load, store))
        sizes[Base.SCRATCH] = max(sizes[Base.SCRATCH], size)

    if len(forward) in (0, len(operations)):
        add(source, target, operations, in_place, LOAD, STORE)
        return PassPlan(parts, sizes)
    turn = forward[-1], forward[-1].reversed()
    fuses = filters_in_one_kernel(forward[-1], policy)
    if fuses and len(forward) == 1 and source == target == source.plain:
        add(source, target._replace(nodes=middle), turn, True, LOAD, MIDDLE)
        return PassPlan(parts, sizes)
    # No one kernel can do it, so the spectrum passes through memory.
    upper, dtype, fused = source.box.upper, forward[-1].dtype_out, fuses and len(forward) > 1
    for operation in forward:
        upper = with_length(upper, operation.axis, operation.length_out)
    box = Box(source.box.lower, upper)
    strides, sizes[Base.SPECTRUM] = lay_out(box.shape, tuple(range(len(upper))), dtype.itemsize, pad=False)
    spectrum, outer = End.of(Piece(box, Base.SPECTRUM, 0, strides), dtype), len(forward) - fused
    add(source, spectrum._replace(nodes=() if fused else middle), forward[:outer], False, LOAD, MIDDLE)
    if fused:
        add(spectrum, spectrum._replace(nodes=middle), turn, True, LOAD, MIDDLE)
    add(spectrum, target, operations[-outer:], False, LOAD, STORE)
    return PassPlan(parts, sizes)


def usual_ends(step: Pass) -> tuple[End, End]:
    """Returns a pass's ends as they would be without maps, and with the caller's arrays in C order."""

    def end(port: Port, base: Base) -> End:
        if not isinstance(port.memory, Operand):
            pieces = _pieces(step, port, {segment.arena: 0 for segment in port.memory})
            types = (port.stored, port.dtype)[:: 1 if base is Base.SOURCE else -1]
            return End(port.box, pieces, port.stored, composed(types[0], [], types[1]))
        strides = c_strides(port.box.shape, port.dtype.itemsize)
        return End.of(Piece(port.box, base, 0, strides), port.dtype)

    return end(step.inputs[0], Base.SOURCE), end(step.outputs[0], Base.TARGET)


def composed(given: DType, maps: Sequence[Nodes], wanted: DType) -> Nodes:
    """Returns one map that takes a `given` element through all of these, and converts it to `wanted`.

    Its constants and tables are theirs, one after another. Kernels see half precision as bits.
    """
    if not maps and given == wanted:
        return ()
    halves, whole = (float16, complex32), Expression()
    value = whole.add(Node("value", np.dtype(f"u{given.itemsize}") if given in halves else given))
    if given in halves:
        value = whole.add(Node("from_half", computed_as(given), (value,)))
    constants, tables = itertools.count(), itertools.count()
    for nodes in maps:
        moved: list[int] = []
        for node in nodes:
            if node.op == "value":
                moved.append(whole.cast(value, node.dtype))
                continue
            counter = constants if node.op == "constant" else tables if node.op in ("lookup", "address") else None
            slot = next(counter) if counter else node.slot
            moved.append(whole.add(node._replace(args=tuple(moved[arg] for arg in node.args), slot=slot)))
        value = moved[-1]
    value = whole.cast(value, computed_as(wanted))
    if wanted in halves:
        whole.add(Node("to_half", np.dtype(f"u{wanted.itemsize}"), (value,)))
    return tuple(whole.nodes)


def cpp_nodes(call: Node, strides: Shape) -> Nodes:
    """Expands a C++ callback's node into its call, at the offset that these byte strides give.

    The constants are the function's address and the scale, then the array's address and the offset of index zero.
    """
    assert call.code
    loads, expression = call.code.direction == "load", Expression()
    value = expression.add(Node("value", NOTHING if loads else call.dtype))
    numbers = np.int64(0), np.finfo(call.dtype).dtype.type(1), np.int64(0), np.int64(0)
    function, scale, buffer, offset = map(expression.constant, numbers)
    for axis, stride in enumerate(strides):
        factors = Node("index", INT64, slot=axis), Node("literal", INT64, slot=stride // call.code.itemsize)
        step = expression.add(Node("multiply", INT64, tuple(map(expression.add, factors))))
        offset = expression.add(Node("add", INT64, (offset, step)))
    arguments = (buffer, offset, expression.add(Node("address", INT64, (buffer,))), function)
    expression.add(
        call._replace(args=arguments) if loads else call._replace(args=(*arguments, value, scale), dtype=NOTHING)
    )
    return tuple(expression.nodes)


def _pieces(step: Pass, port: Port, arenas: Mapping[Arena, int]) -> tuple[Piece, ...]:
    assert isinstance(port.memory, tuple)
    return tuple(
        Piece(box, Base.ARENAS, arenas[arena] + offset, strides, arena.owner == step.worker, row_end)
        for box, arena, offset, strides, row_end in port.memory
    )


class _Maps:
    """The maps at one place in a pass's body, and the packing of their parameters for a call."""

    def __init__(self) -> None:
        self.nodes: list[Nodes] = []
        self._operands: list[tuple[int, np.int64 | None]] = []  # with a C++ callback's offset of index zero
        self._block: Block | None = None

    def add(self, bound: BoundMap, port: Port, array: Any) -> None:
        nodes, origin = bound.nodes, None
        if code := nodes[-1].code:
            offset, strides = port.locate(array.strides)
            strides = tuple(stride * (extent > 1) for stride, extent in zip(strides, port.box.shape, strict=True))
            origin = np.int64((offset - int(np.dot(port.box.lower, strides))) // code.itemsize)
            nodes = cpp_nodes(nodes[-1], strides)
        self.nodes.append(nodes)
        self._operands.append((bound.number, origin))

    def allocate(self, device: Device, size: int, most_inline: int = MOST_INLINE_BYTES) -> None:
        """Parameters that do not fit in a kernel's arguments lie in device memory."""
        self._block = Block(device, size) if size > most_inline else None

    def pack(self, arguments: Arguments) -> bytes:
        constants = tables = b""
        for number, origin in self._operands:
            own = arguments.parameters[number]
            constants += own[0]
            tables += own[1]
            if origin is not None:
                constants += pack_values([np.int64(arguments.addresses[number]), origin], ())
        if self._block is None:
            return constants + tables or NO_PARAMETERS
        noted(_upload, self._block, constants + tables)
        return struct.pack("2q", self._block.address, 0)


def _upload(block: Block, values: bytes) -> None:
    content = np.frombuffer(values, np.uint8)
    block.device.copy(block.address, content.ctypes.data, content.size, "to device")


class PassBuilder:
    """Builds one executor's passes on one device, and keeps the library's plans and the memory that they share."""

    def __init__(self, device: Device, vendor: Vendor, policy: Policy, pool: Pool) -> None:
        self.device, self._vendor, self._policy, self._pool = device, vendor, policy, pool
        self._loader = Loader(device)
        self._plans: dict[Transform, TransformPlan] = {}
        self._blocks: dict[Base, Block] = {}
        self.bases = [0] * len(Base)  # read at each call
        self._borrowed_scratch = 0, 0  # its address and size

    def borrow(self, workspace: int, scratch: int, scratch_bytes: int) -> None:
        """Makes later calls work in the caller's memory."""
        self.bases[Base.ARENAS], self._borrowed_scratch = workspace, (scratch, scratch_bytes)
        if Base.SCRATCH not in self._blocks:
            self.bases[Base.SCRATCH] = scratch

    def build(self, bound: BoundPass, arenas: Mapping[Arena, int]) -> Callable[[Arguments], None]:
        """Returns what starts the pass, within the device. `arenas` are offsets from `Base.ARENAS`."""
        if is_merged(bound.step):
            return self._build_merged(bound, arenas)
        step, ports = bound.step, (bound.step.inputs[0], bound.step.outputs[0])
        source, target = (bound.numbers[port.memory] if isinstance(port.memory, Operand) else None for port in ports)
        operations = [item for item in bound.body if isinstance(item, Operation)]
        maps = [_Maps(), _Maps(), _Maps()]
        done = 0
        for item in bound.body:
            if isinstance(item, Operation):
                done += 1
                continue
            storing = done == len(operations) if operations else item.number != source
            place = STORE if storing else MIDDLE if done else LOAD
            maps[place].add(item, ports[storing], bound.arrays[item.number])
        same = bound.in_place and source is not None and target is not None
        sides = (
            _ends(bound, Base.SOURCE, maps[LOAD].nodes, arenas, storing=False),
            _ends(bound, Base.SOURCE if same else Base.TARGET, maps[STORE].nodes, arenas, storing=True),
        )
        ends = [stacked(fields) if fields[1:] else fields[0] for fields in sides]
        dtype = operations[len(operations) // 2].dtype_in if operations else step.inputs[0].dtype
        middle = composed(dtype, maps[MIDDLE].nodes, dtype)
        for each, nodes in zip(maps, (ends[0].nodes, middle, ends[1].nodes), strict=True):
            each.allocate(self.device, parameter_bytes(nodes))
        plan = plan_pass(ends[0], ends[1], operations, middle, bound.in_place, self._policy)
        launchers = [(self._launcher(sweep), part.load, part.store) for part in plan.parts for sweep in part.sweeps]
        for base, size in plan.sizes.items():
            self._reserve(base, size)
        bases = self.bases
        packers = [(place, each.pack) for place, each in enumerate(maps) if each.nodes]
        arrays = [(int(base), number) for base, number in ((Base.SOURCE, source), (Base.TARGET, target))]
        arrays = [(base, number) for base, number in arrays if number is not None]

        def run(arguments: Arguments, _: object = self) -> None:
            for base, number in arrays:
                bases[base] = arguments.addresses[number] & -BASE_ALIGNMENT  # type: ignore[index]
            parameters = [NO_PARAMETERS, NO_PARAMETERS, NO_PARAMETERS]
            for place, pack in packers:
                parameters[place] = pack(arguments)
            for start, load, store in launchers:
                start(bases, parameters[load], parameters[store])

        return run

    def _build_merged(self, bound: BoundPass, arenas: Mapping[Arena, int]) -> Callable[[Arguments], None]:
        step, maps = bound.step, _Maps()
        (item,) = (each for each in bound.body if isinstance(each, BoundMap))
        maps.add(item, (step.inputs + step.outputs)[0], None)
        maps.allocate(self.device, parameter_bytes(item.nodes), MOST_MAP_BYTES)
        inputs, outputs = (_ends(bound, Base.SOURCE, (), arenas, storing=storing) for storing in (False, True))
        starts = list(map(self._loader.map_launcher, plan_merged(step, item, inputs, outputs, self._policy)))
        # Fused functions never borrow a workspace, so plan memory counts from zero.
        memories = [port.memory for port in step.inputs + step.outputs]
        numbers = [bound.numbers[each] if isinstance(each, Operand) else None for each in memories]
        numbers = [*(each for each in numbers if each is not None or not step.operations), item.number, None]

        def run(arguments: Arguments, _: object = self) -> None:
            bases = [0 if number is None else arguments.addresses[number] & -BASE_ALIGNMENT for number in numbers]
            parameters = maps.pack(arguments)
            for start in starts:
                start(parameters, bases)

        return run

    def _reserve(self, base: Base, size: int) -> None:
        room = self._blocks[base].size if base in self._blocks else self._borrowed_scratch[1] * (base is Base.SCRATCH)
        if size > room:
            self._blocks[base] = self._pool.allocate(self.device, size)
            self.bases[base] = self._blocks[base].address

    def _launcher(self, sweep: Sweep) -> Launcher:
        if not isinstance(sweep, LibraryCall):
            return self._loader.launcher(sweep)
        if sweep.transform not in self._plans:
            with self.device:
                made = self._plans[sweep.transform] = self._vendor.planner()(sweep.transform)
            self.device.when_dropped(self, made.destroy)
        plan, source, target, work = self._plans[sweep.transform], sweep.source, sweep.target, int(Base.WORK)
        self._reserve(Base.WORK, plan.work_bytes)
        offsets = [
            (source.offset + number * sweep.source_step, target.offset + number * sweep.target_step)
            for number in range(sweep.runs)
        ]

        def run(bases: Sequence[int], load: bytes, store: bytes) -> None:
            for source_offset, target_offset in offsets:
                noted(plan.run, bases[source.base] + source_offset, bases[target.base] + target_offset, bases[work])

        return run


def _ends(
    bound: BoundPass, base: Base, maps: Sequence[Nodes], arenas: Mapping[Arena, int], *, storing: bool
) -> list[End]:
    ports = bound.step.outputs if storing else bound.step.inputs
    return [_end(bound, port, base, maps, arenas, storing=storing) for port in ports]


def _end(
    bound: BoundPass, port: Port, base: Base, maps: Sequence[Nodes], arenas: Mapping[Arena, int], *, storing: bool
) -> End:
    if isinstance(port.memory, Operand):
        array = bound.arrays[bound.numbers[port.memory]]
        offset, strides = port.locate(array.strides)
        pieces = (Piece(port.box, base, array.address % BASE_ALIGNMENT + offset, strides),)
        stored = array.dtype
    else:
        pieces, stored = _pieces(bound.step, port, arenas), port.stored  # type: ignore[assignment]
    if maps and (maps[-1] if storing else maps[0])[-1].code:
        stored = NOTHING
    nodes = composed(port.dtype, maps, stored) if storing else composed(stored, maps, port.dtype)
    return End(port.box, pieces, nodes[-1 if storing else 0].dtype if nodes else stored, nodes)
