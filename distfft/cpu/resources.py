"""One schedule's memory and messages on the CPU, with a node's arenas in one shared mapping."""

import struct
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy import ndarray
from numpy.typing import NDArray

from distfft.array_libraries import BYTES_OFFSET, host_address
from distfft.callbacks.expression import Expression, result_nodes
from distfft.cpu import driver, jit, jobs
from distfft.cpu.brick_tables import brick_tables
from distfft.cpu.caching import is_cold, is_streamed, streams_in_place
from distfft.cpu.chains import LibraryCall
from distfft.cpu.expressions import pack_parameters
from distfft.cpu.records import FIRST_OPERAND, WORKSPACE
from distfft.cpu.shortcuts import Shortcut
from distfft.cpu.sweeps import Mapping, Piece, Sweep, View
from distfft.geometry.strides import CACHE_LINE
from distfft.planner.problem import Operation
from distfft.planner.steps import COMBINERS, IDENTITIES, Arena, Message, Operand, Pass, Port, Start
from distfft.runtime.backend import BoundMap, BoundPass, Call, Closing, Restart, Runner
from distfft.runtime.executor import Executor, Program
from distfft.runtime.memory import Distances, end_to_end, workspace_memory
from distfft.runtime.specification import PlanSpec
from distfft.transport import messages, shared_memory
from distfft.transport.communicator import Communicator
from distfft.transport.mpi import mpi, wait
from distfft.transport.progress import Progress

TOO_LITTLE_SHARED_MEMORY = "there is too little shared memory"
# Only an array this large can be streamed to, and so only its alignment is part of its signature.
ALIGNMENT_MATTERS_FROM = 2**20
_WIDEST_ELEMENT = 16
# One thread transforms a smaller array in less time than several take to pass it from core to core between its axes.
LEAST_PASSED_BYTES = 72 * 2**10
# While messages are under way, a pass returns to MPI after about this much.
POLL_BYTES = 2**18


class HostResources:
    def __init__(self, spec: PlanSpec, communicator: Communicator, library: str | None) -> None:
        """Collective. `library` names the engine, unless that is the generated kernels."""
        self.spec, self._communicator, self._library = spec, communicator, library
        self._requests: list[Any] = []
        self._progress = Progress(communicator.comm)
        self._offsets: dict[Arena, int] = {}
        self._jobs: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # of the runners that are one native call
        self.release()
        if spec.shares:
            node = communicator.node
            self._fall_back_unless(node.allreduce(spec.arena_bytes) <= shared_memory.room() or node.size == 1)

    def allocate(self) -> None:
        communicator, shared = self._communicator, None
        if self.spec.shares and communicator.node.size > 1:
            shared = shared_memory.share(communicator.node, end_to_end(self.spec.schedule.arenas)[1])
        if self.spec.shares:
            self._fall_back_unless(shared is not None or communicator.node.size == 1)
        self._offsets, size = end_to_end(self.spec.schedule.arenas)
        shared = shared if self.spec.shares else None
        with communicator.check_collectively("the allocation of a plan's memory"):
            memory = (
                np.frombuffer(shared[0], np.uint8) if shared else workspace_memory(0 if self.spec.borrows else size)
            )
        if shared:
            arenas = zip(shared[1], communicator.node.allgather(self._offsets), strict=True)
            self._offsets = {arena: start + offset for start, offsets in arenas for arena, offset in offsets.items()}
        self._use(memory, self._scratch)

    def borrow(self, workspace: Any) -> None:
        rest = workspace[end_to_end(self.spec.schedule.arenas)[1] :]
        self._use(workspace, rest if len(rest) >= self._scratch_needed else self._scratch)

    def release(self) -> None:
        self._scratch_needed = 0
        self._use(*[workspace_memory(0)] * 2)

    def stage(self, call: Call) -> None:
        pass

    def locate(self, arrays: Sequence[Any]) -> tuple[Hashable, list[int]]:
        facts: tuple[Any, ...] = ()
        addresses = []
        for array in arrays:
            if type(array) is not ndarray:
                return None, []
            addresses.append(address := host_address(array))
            alignment = address % (CACHE_LINE if array.nbytes >= ALIGNMENT_MATTERS_FROM else _WIDEST_ELEMENT)
            facts += array.shape, array.strides, array.dtype, array.flags.writeable, alignment
        return facts, addresses

    def restage(self, arrays: Sequence[Any], outputs: Sequence[int]) -> Closing:
        return ()

    def restarter(self, executor: Executor, program: Program, arguments: Any, outputs: Sequence[int]) -> Restart:
        def restart(arrays: Sequence[Any]) -> bool:
            executor.run(program, arguments, (), None, None)
            return True

        return restart

    def with_usable_tables(self, expression: Expression, operand: Operand) -> Expression:
        return expression

    def compile(self, bound: BoundPass) -> Runner:
        body: list[Operation | Mapping] = []
        totals: list[tuple[int, int]] = []  # the operand of each reduction, and its place there
        shape = (bound.step.outputs or bound.step.inputs)[0].box.shape
        for item in bound.body:
            if not isinstance(item, BoundMap):
                body.append(item)
            elif not _only_passes_on(item, bound):
                number, base = item.number, FIRST_OPERAND + len(bound.arrays) + item.number
                ports = item.loads, item.stores, item.reductions
                tables = tuple(brick_tables(item.nodes, item.given, shape))
                body.append(Mapping(item.nodes, base, 0, None, *ports, len(totals), tables=tables))
                totals += [(number, place) for place in range(len(item.reductions))]
        sources = tuple(self._view(bound, port, body, storing=False) for port in bound.step.inputs)
        targets = tuple(self._view(bound, port, body, storing=True) for port in bound.step.outputs)
        whole = Sweep(sources, tuple(body), targets)
        threads = 1 if _is_brief(whole) else self.spec.backend.threads
        work = jobs.Pass(whole, jit.processor(), threads, bool(self._library))
        self._scratch_needed = max(self._scratch_needed, work.scratch_bytes)
        if len(self._scratch) < self._scratch_needed:
            self._use(self.memory, workspace_memory(self._scratch_needed))
        runners = self._runners(work)
        if totals:
            identities = np.array([IDENTITIES[name] for name in work.reductions])
            runners = [lambda _: np.copyto(work.totals, identities), *runners, partial(_combine, work, totals)]
        if len(runners) == 1:
            return runners[0]

        def run(arguments: Any) -> None:
            for runner in runners:
                runner(arguments)

        return run

    def link(self, passes: Sequence[Pass], runners: Sequence[Runner]) -> None:
        return None

    def pack(self, expression: Expression) -> bytes:
        return pack_parameters(expression)

    def bind(self, arrays: Sequence[Any], addresses: list[int], parameters: tuple[Any, ...]) -> tuple[bytes, Any]:
        """Returns the block of arguments, and all that must stay alive for it."""
        if parameters.count(None) < len(parameters):
            addresses = addresses + [id(each) + BYTES_OFFSET for each in parameters]
        block = self._first_arguments + _packer(len(addresses))(*addresses)
        return block, (arrays, self._scratch, parameters, self.memory)

    def shortcut(
        self, runners: Sequence[Any], arguments: Any, x: Any, out: Any, meeting: Distances, earlier: object
    ) -> Shortcut | None:
        if max(x.nbytes, out.nbytes) >= ALIGNMENT_MATTERS_FROM or not all(each in self._jobs for each in runners):
            return None
        jobs = [self._jobs[each] for each in runners]
        return Shortcut(
            jobs, self.spec.backend.threads, (arguments[0], (arguments[1], runners)), x, out, meeting, earlier
        )

    def start(self, step: Start) -> None:
        sends, receives = map(self._region, step.sends), map(self._region, step.receives)
        if self._overlaps:
            self._progress.start(step, sends, receives)
        else:
            self._requests = messages.start(self._communicator.comm, sends, receives)

    def wait(self, step: Start) -> None:
        if self._overlaps:
            self._progress.wait(step)
        else:
            wait(self._requests)

    def barrier(self) -> None:
        self._communicator.node_barrier()

    def timings(self) -> dict[str, float]:
        return {}

    def synchronize(self) -> None:
        pass

    @property
    def _overlaps(self) -> bool:
        return self.spec.delivery.chunks > 1

    def _fall_back_unless(self, fine_here: bool) -> None:
        if not self._communicator.comm.allreduce(fine_here, mpi().LAND):
            self.spec = self.spec.unshared(TOO_LITTLE_SHARED_MEMORY)

    def _use(self, memory: NDArray[np.uint8], scratch: NDArray[np.uint8]) -> None:
        self.memory, self._scratch = memory, scratch
        self._first_arguments = _packer(FIRST_OPERAND)(0, host_address(memory), host_address(scratch))

    def _view(self, bound: BoundPass, port: Port, body: list[Operation | Mapping], storing: bool) -> View:
        """Takes a C++ callback out of the body, since that is how the view is read or written."""
        size = port.box.volume * port.stored.itemsize * bound.step.chunks
        threads = self.spec.backend.threads
        overwrites = storing and bound.in_place and _is_read(port, bound)
        is_passed_on = self.spec.shares and not isinstance(port.memory, Operand)
        cold = not overwrites and (is_passed_on or is_cold(size, threads))
        may_stream = not overwrites or streams_in_place([item for item in body if isinstance(item, Operation)])
        streams = storing and may_stream and is_streamed(size, threads, self._communicator.node.size)
        if not isinstance(port.memory, Operand):
            pieces = (
                Piece(each.box, WORKSPACE, self._offsets[each.arena] + each.offset, each.strides)
                for each in port.memory
            )
            return View(port.box, tuple(pieces), port.stored, port.dtype, cold=cold, streams=streams)
        number = bound.numbers[port.memory]
        array, end, cpp = bound.arrays[number], body[-1 if storing else 0] if body else None, None
        if isinstance(end, Mapping) and (code := end.nodes[-1].code) and (code.direction == "store") == storing:
            from distfft.cpu.cpp import cpp_kernel

            cpp = end._replace(owner=cpp_kernel(code))
            del body[-1 if storing else 0]
        piece = Piece(port.box, FIRST_OPERAND + number, *port.locate(array.strides))
        known = array.nbytes >= ALIGNMENT_MATTERS_FROM
        misalignment = known * host_address(array) % CACHE_LINE
        return View(port.box, (piece,), array.dtype, port.dtype, cpp, cold, streams and known, misalignment)

    def _runners(self, work: jobs.Pass) -> list[Runner]:
        """Jobs that follow each other are one native call, unless MPI must be called in between."""
        runners: list[Runner] = []
        transforms: dict[Any, Runner] = {}
        following = 0
        for action in reversed(work.actions):
            if isinstance(action, LibraryCall):
                transforms[action] = transforms.get(action) or self._library_runner(action, work.threads)
                runners.append(transforms[action])
                following = 0
            elif self._overlaps:
                count = len(action.starts) - 1
                each = max(1, count * POLL_BYTES // action.size) * work.threads
                for first in reversed(range(0, count, each)):
                    record = work.record(action, first, min(first + each, count))
                    runners += lambda _: self._progress.test(), driver.runner(record, work.threads, work)
            else:
                del runners[len(runners) - bool(following) :]
                following = work.record(action, 0, len(action.starts) - 1, following)
                runners.append(driver.runner(following, work.threads, work))
                self._jobs[runners[-1]] = following
        return runners[::-1]

    def _library_runner(self, call: LibraryCall, threads: int) -> Runner:
        from distfft.cpu.libraries import line_transform

        lines = call.source.box.volume // call.operation.length_in
        transform = line_transform(self._library or "", call.operation, lines, threads)

        def rows(view: View, scratch: NDArray[np.uint8]) -> NDArray[Any]:
            return np.ndarray((lines, view.box.volume // lines), view.stored, scratch, view.main.offset)

        return lambda arguments: transform(rows(call.source, arguments[1][1]), rows(call.target, arguments[1][1]))

    def _region(self, message: Message) -> messages.Region:
        address = host_address(self.memory) + self._offsets[message.arena] + message.offset
        return messages.Region(message.peer, address, message.shape, message.strides, message.itemsize)


def _is_brief(whole: Sweep) -> bool:
    """Whether it transforms small arrays along all of their several axes."""
    sides = whole.sources, whole.targets
    size = max(sum(view.box.volume * view.computed.itemsize for view in views) for views in sides)
    return len(whole.axes) == len(whole.box.shape) > 1 and size < LEAST_PASSED_BYTES


def _only_passes_on(item: BoundMap, bound: BoundPass) -> bool:
    """Whether the results are its values as they are, which can then be in flight from the start or to the end."""
    values = [item.nodes[number] for number in result_nodes(item.nodes)]
    is_same = [(node.op, node.slot) for node in values] == [("value", slot) for slot in range(len(values))]
    fits = (item is bound.body[0] or not item.loads) and (item is bound.body[-1] or not item.stores)
    return is_same and fits and not item.reductions and len(values) == len(bound.step.inputs) == len(bound.step.outputs)


def _is_read(output: Port, bound: BoundPass) -> bool:
    """Whether it lies where one of the pass's inputs does."""

    def places(port: Port) -> set[Hashable]:
        if isinstance(port.memory, Operand):
            return {host_address(bound.arrays[bound.numbers[port.memory]])}
        return {segment.arena for segment in port.memory}

    return not all(places(output).isdisjoint(places(each)) for each in bound.step.inputs)


def _combine(work: jobs.Pass, totals: Sequence[tuple[int, int]], arguments: Any) -> None:
    """Adds a pass's reductions to those that the call has so far."""
    for name, (number, place), column in zip(work.reductions, totals, work.totals.T, strict=True):
        array, combine = arguments[1][0][number], COMBINERS[name]
        array[place] = combine.reduce(column, initial=array[place])


@cache
def _packer(words: int) -> Callable[..., bytes]:
    return struct.Struct(f"{words}Q").pack
