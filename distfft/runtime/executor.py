"""The executor, which runs a schedule's steps on any back end.

A `Task` is one direction of a plan. For each combination of array types and callback structure it builds a program: a
runner for each step. Addresses and numbers reach the runners only as arguments, so a program serves any such call.
"""

import itertools
import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any

from numpy import ndarray

from distfft.callbacks.expression import Expression, structure_of
from distfft.errors import DistFFTError
from distfft.geometry.box import Shape
from distfft.planner.problem import Operation
from distfft.planner.steps import Allreduce, Barrier, Direction, Operand, Pass, Start, Step, Wait
from distfft.runtime import aliasing
from distfft.runtime.aliasing import Pairs
from distfft.runtime.backend import BoundMap, BoundPass, Call, Closing, Resources, Runner
from distfft.runtime.four_step import Supplied, four_step_operands, in_folded_indices
from distfft.runtime.memory import addresses_of, is_fortran
from distfft.runtime.replay import Pinned, Replay, parameters_of
from distfft.runtime.report import report
from distfft.runtime.specification import PlanSpec
from distfft.transport.communicator import Communicator

# For each task. The oldest goes first.
KEPT_PROGRAMS = 32

# A call that is ready to run, and can no longer fail for a reason of its own.
Prepared = Callable[[], None]
# Does an `Allreduce` of that stage, and changes the constants of the call's expressions.
Pause = Callable[[int], object]


@dataclass(slots=True)
class Program:
    runners: list[Runner | Allreduce]
    phases: list[list[str]]  # of the steps that each one runs


_executors: "weakref.WeakSet[Executor]" = weakref.WeakSet()


def _forget_calls() -> None:
    """A forked child has none of the threads that were in a call."""
    for each in _executors:
        each.is_running = False


os.register_at_fork(after_in_child=_forget_calls)


class Executor:
    """One schedule on this rank. It takes memory only in `make_ready`, so a plan that is only inspected costs none."""

    # An adapter for another library's distributed plan names that library here, after each call.
    transformed_by: str = "distfft"
    callbacks_by: str | None = None

    def __init__(self, resources: Resources, communicator: Communicator, device: int) -> None:
        self.resources, self._communicator, self._device = resources, communicator, device
        self.remarks: list[str] = []
        self._ready = self.is_running = False
        _executors.add(self)
        self.supplied: Supplied = {}
        # The phases of each runner in the last call, and the times round them.
        self.clock: tuple[Sequence[list[str]], Sequence[float]] = (), ()

    @property
    def spec(self) -> PlanSpec:
        return self.resources.spec

    def is_ready(self, direction: Direction) -> bool:
        return self._ready

    def suit(self, x: Any) -> None:
        """Lays out the stages in the order that most ranks' first input has. Collective, before `make_ready`."""
        spec, comm = self.spec, self._communicator.comm
        if spec.topology.workers > 1 and not spec.backend.dense and not spec.four_step:
            is_one_field = isinstance(x, ndarray) and x.ndim == len(spec.problem.shape)
            if 2 * comm.allreduce(int(is_one_field and is_fortran(x))) > comm.size:
                self.resources.spec = replace(spec, fortran=True)

    def make_ready(self, direction: Direction) -> None:
        """Allocates the plan's memory. Collective."""
        self.resources.allocate()
        if four_step := self.spec.four_step:
            with self._communicator.check_collectively("preparing a long line"):
                self.supplied = four_step_operands(four_step, self.spec.rank, self.spec.backend, self._device)
                setup = Task(self, self.spec.schedule.setup, [], self.supplied).prepare([], (), [])
            setup()
        self._ready = True

    def task(self, direction: Direction, operands: Sequence[Operand | None], upper: Shape) -> "Task":
        """Returns the task whose calls bring these operands. `upper` is as for `PlanSpec.steps`."""
        return Task(self, self.spec.steps(direction, upper), operands, self.supplied)

    def borrow(self, workspace: Any) -> None:
        self.resources.borrow(workspace)

    def run(
        self, program: Program, arguments: Any, closing: Closing, kept: object, resume: Callable[[int], Any] | None
    ) -> None:
        """`kept` holds the memory that the arguments point to. `resume` does an `Allreduce`, and returns new ones."""
        if self.is_running:
            raise DistFFTError("a plan cannot be called from a signal handler that has interrupted it")
        try:
            self.is_running, stamps = True, [perf_counter()]
            for runner in program.runners:
                if type(runner) is not Allreduce:
                    runner(arguments)  # type: ignore[operator]
                elif resume:
                    arguments = resume(runner.stage)
                stamps.append(perf_counter())
            for action in closing:
                action()
        finally:
            self.is_running = False
        self.clock = program.phases, stamps

    def timings(self) -> dict[str, float]:
        seconds: dict[str, float] = defaultdict(float)
        for phases, (start, stop) in zip(self.clock[0], itertools.pairwise(self.clock[1]), strict=True):
            for phase in phases:
                seconds[phase] += (stop - start) / len(phases)
        return dict(seconds) | self.resources.timings()

    def explain(self) -> str:
        return "\n".join([report(self.spec), *self.remarks])

    @property
    def workspace_bytes(self) -> int:
        return self.spec.workspace_bytes

    @property
    def gathers(self) -> str | None:
        """Why data that the caller has spread comes together on one worker, if it does."""
        return "only the one axis of a plain transform can be split" if self.spec.gathers else None

    def synchronize(self) -> None:
        self.resources.synchronize()

    def release(self) -> None:
        self.supplied = {}
        self.resources.release()


class Run:
    """A prepared call."""

    __slots__ = ("_arguments", "_executor", "_pause", "_program", "call")

    def __init__(self, executor: Executor, program: Program, call: Call, pause: Pause | None) -> None:
        self._executor, self._program, self.call, self._pause = executor, program, call, pause
        self._arguments = self._bound()

    def __call__(self) -> None:
        self._executor.run(self._program, self._arguments, self.call.closing, None, self._resumed)

    def pinned(self) -> Pinned:
        """Returns what runs it again on the same memory. It must have no copies."""
        pauses = Allreduce in map(type, self._program.runners)
        return Pinned(self._executor, self._program, self.call, pauses)

    def _bound(self) -> Any:
        resources, call = self._executor.resources, self.call
        return resources.bind(call.arrays, addresses_of(call.arrays), parameters_of(resources, call.expressions))

    def _resumed(self, stage: int) -> Any:
        if self._pause:
            self._pause(stage)
        return self._bound()


class Task:
    """A list of steps, and the programs that have been built for it."""

    def __init__(
        self, executor: Executor, steps: Sequence[Step], operands: Sequence[Operand | None], supplied: Supplied
    ) -> None:
        self._executor, self._resources, self._steps = executor, executor.resources, steps
        passes = [step for step in steps if isinstance(step, Pass)]
        named = {operand for step in passes for operand in step.operands}
        own = {operand: values for operand, values in supplied.items() if operand in named}
        self._operands = [operand if operand in named else None for operand in operands] + list(own)
        self._own_arrays, self._own_expressions = ([values[part] for values in own.values()] for part in (0, 1))
        self._numbers = {operand: number for number, operand in enumerate(self._operands) if operand}
        written = {port.memory for step in passes for port in step.outputs if isinstance(port.memory, Operand)}
        self._outputs = sorted(self._numbers[operand] for operand in written)
        self._hazards = aliasing.hazards(passes, self._numbers)
        self._programs: dict[Hashable, Program] = {}

    def prepare(
        self, arrays: list[Any], signatures: Hashable, expressions: list[Expression | None], pause: Pause | None = None
    ) -> "Run":
        """Does all that can fail, and changes none of the caller's data. Local.

        The lists have an entry for each operand, and `signatures` are the back end's for the arrays.
        """
        resources = self._resources
        call = Call(
            self._operands, self._outputs, arrays + self._own_arrays, signatures, expressions + self._own_expressions
        )
        resources.stage(call)
        in_place = self._protect(call)
        if call.signatures is None:
            signature = resources.spec.backend.signature
            call.signatures = tuple([None if each is None else signature(each) for each in call.arrays])
        key = call.signatures, self._structure(call), in_place
        program = self._programs.get(key)
        if program is None:
            program = self._programs[key] = self._build(call, in_place)
            if len(self._programs) > KEPT_PROGRAMS:
                del self._programs[next(iter(self._programs))]
        return Run(self._executor, program, call, pause)

    def replay(self, arrays: list[Any], signatures: Hashable, given: int) -> Replay:
        """Returns a quicker `prepare` for arrays like the first `given` of these. The others are None."""
        model = Call(self._operands, self._outputs, arrays + self._own_arrays, signatures, self._own_expressions)
        return Replay(self._executor, self._programs, self._hazards, model, given)

    def _protect(self, call: Call) -> Pairs:
        if any(call.expressions):
            aliasing.protect_tables(call)
        return aliasing.protect_inputs(call, self._hazards) if self._hazards else ()

    def _structure(self, call: Call) -> Hashable:
        return structure_of(call.expressions)

    def _build(self, call: Call, in_place: Pairs) -> Program:
        program = Program([], [])
        for worker, group in itertools.groupby(self._steps, lambda step: step.worker if type(step) is Pass else None):
            steps: list[Any] = list(group)
            runners: list[Any] = [
                step if isinstance(step, Allreduce) else self._runner(step, call, in_place) for step in steps
            ]
            if worker is not None and (linked := self._resources.link(steps, runners)):
                program.runners.append(linked)
                program.phases.append(list(map(_phase, steps)))
            else:
                program.runners.extend(runners)
                program.phases.extend([_phase(step)] for step in steps)
        return program

    def _runner(self, step: Pass | Start | Wait | Barrier, call: Call, in_place: Pairs) -> Runner:
        resources = self._resources
        if isinstance(step, Pass):
            sources, targets = (
                [self._numbers[port.memory] for port in ports if isinstance(port.memory, Operand)]
                for ports in (step.inputs, step.outputs)
            )
            overwrites = step.in_place or any(pair in in_place for pair in itertools.product(sources, targets))
            return resources.compile(
                BoundPass(step, tuple(self._body(step, call)), self._numbers, call.arrays, overwrites)
            )
        if isinstance(step, Barrier):
            return lambda _: resources.barrier()
        if isinstance(step, Start):
            return lambda _: resources.start(step)
        return lambda _: resources.wait(step.start)

    def _body(self, step: Pass, call: Call) -> Iterator[Operation | BoundMap]:
        for item in step.body:
            if isinstance(item, Operation):
                yield item
            elif (number := self._numbers.get(item.operand)) is not None and (found := call.expressions[number]):
                nodes = in_folded_indices(found.nodes, item.folding, item.shift)
                yield BoundMap(number, nodes, found, item.loads, item.stores, item.reductions)


def _phase(step: Step) -> str:
    return (
        f"stage {step.stage + 1}" if isinstance(step, Pass) else "barriers" if isinstance(step, Barrier) else "messages"
    )
