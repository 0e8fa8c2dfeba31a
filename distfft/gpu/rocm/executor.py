"""The back end "rocm-native": rocFFT's own distributed plan, between two executors that only move the caller's bricks.

It takes distfft's own route where that plan cannot be had, fails or is wrong, unless the plan is strict.
"""

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple, cast

from distfft.callbacks.expression import Expression
from distfft.errors import DistFFTError
from distfft.geometry.box import Shape
from distfft.gpu.arrays import DeviceArray
from distfft.gpu.backend import GpuBackend
from distfft.gpu.memory import StreamOrder
from distfft.gpu.rocm.bricks import RocfftPlanSpec, refusal
from distfft.gpu.rocm.callbacks import Offer, common_offer, is_pointer, offer_of
from distfft.gpu.rocm.hermitian import keep_hermitian_part
from distfft.gpu.rocm.plan import Buffer, Buffers, CallbackForm, Check, DistributedPlan, probes
from distfft.gpu.rocm.rocfft import rocfft
from distfft.gpu.transports import GPU_AWARE_MPI
from distfft.planner.steps import SIDES, Direction, Operand, SideName
from distfft.recent import recalled
from distfft.runtime.executor import Executor, Prepared, Task
from distfft.runtime.forecast import Network
from distfft.runtime.specification import Capabilities, PlanSpec
from distfft.transport.communicator import Communicator
from distfft.transport.mpi import mpi

# The versions from which rocFFT applies each form of callback right. The last refuses pointers with bricks.
POINTERS_FROM, JIT_FROM, JIT_WITH_BRICKS_FROM = (1, 0, 36), (1, 0, 40), (1, 0, 41)
REAL_PLANS_DISTRIBUTED_FROM = (1, 0, 38)
# Compiled callbacks belong to a plan, so each pair needs one.
KEPT_JIT_PLANS = 8


class RocfftBackend(GpuBackend):
    def capabilities(self, devices: tuple[int, ...], transport: str, communicator: Communicator) -> Capabilities:
        own, fault = super().capabilities(devices, transport, communicator), ""
        if communicator.size == 1:
            return own
        if not rocfft().links_to(mpi().__file__):
            fault = "this rocFFT was built with another MPI library than the one that mpi4py uses"
        elif not rocfft().has_mpi(mpi()._addressof(mpi().COMM_SELF)):
            fault = "this rocFFT was built without MPI, so its own plans cannot span ranks"
        elif not own.gpu_aware_mpi:
            fault = f"rocFFT's own plans need a {GPU_AWARE_MPI}, and this one does not say that it is"
        if fault:
            raise DistFFTError(f"{fault}; use backend 'rocm', which works with a stock rocFFT and any MPI")
        return own

    def executor(self, spec: PlanSpec, communicator: Communicator, own: Capabilities) -> Executor:
        if spec.auxiliary:
            if spec.strict and spec.problem.operations:
                raise _departure("a filter or a fused function takes the rocm route")
            return super().executor(spec, communicator, own)
        if not (reason := refusal(spec)):
            return cast(Executor, RocfftExecutor(spec, communicator, self, own))
        if spec.strict:
            raise _departure(f"the plan would take the rocm route, since {reason}")
        executor = super().executor(spec, communicator, own)
        executor.remarks.append(f"the plan takes the rocm route, since {reason}")
        return executor

    def explain(self, spec: PlanSpec, network: Network) -> str:
        if reason := refusal(spec):
            return f"{super().explain(spec, network)}\nthe plan takes the rocm route, since {reason}"
        return RocfftPlanSpec(spec).report(rocfft_takes_callbacks=False)


def _departure(what: str) -> DistFFTError:
    return DistFFTError(f"strict allows only rocFFT's own plan and callbacks, but {what}")


class RocfftExecutor:
    """Has the public methods of `Executor`, and holds what both directions share."""

    def __init__(self, spec: PlanSpec, communicator: Communicator, backend: GpuBackend, own: Capabilities) -> None:
        self.communicator = communicator
        self.backend = backend
        self._devices = backend.devices_of(spec, own)
        architectures = {device.hardware.architecture.partition(":")[0] for device in self._devices.values()}
        versions, all_architectures = zip(*communicator.comm.allgather((rocfft().version, architectures)), strict=True)
        version = min(versions)
        self.bricks = RocfftPlanSpec(spec, distributes_real=version >= REAL_PLANS_DISTRIBUTED_FROM)
        self._own_route, *moves = (
            GpuBackend.executor(backend, each, communicator, own)
            for each in (spec, self.bricks.space_side, self.bricks.spectrum_side)
        )
        self._moves, self.remarks = dict(zip(SIDES, moves, strict=True)), self._own_route.remarks
        self.buffers: dict[SideName, Buffers] = {}
        self._directions: dict[Direction, _Plans] = {}
        # The form in which rocFFT gets callbacks, or else why it does not.
        self.form: CallbackForm | None = None
        self.no_callbacks = f"rocFFT {'.'.join(map(str, version))} applies a callback once for each stage"
        if version >= (JIT_WITH_BRICKS_FROM if self.bricks.arrangement.has_fields else JIT_FROM):
            self.form = "JIT"
        elif version >= POINTERS_FROM and "gfx1250" in set.union(*all_architectures):
            self.no_callbacks = "this rocFFT takes only function pointers, which fail on gfx1250"
        elif version >= POINTERS_FROM:
            self.form = "pointers"
        # Of the last call.
        self.transformed_by = "rocFFT"
        self.callbacks_by: str | None = None  # unless rocFFT had none
        self._refusals: dict[str, str] = {}
        self._seconds = 0.0

    @property
    def spec(self) -> PlanSpec:
        return self._own_route.spec

    def is_ready(self, direction: Direction) -> bool:
        if (plans := self._directions.get(direction)) and isinstance(plans.plain, str):
            return self._own_route.is_ready(direction)
        return plans is not None

    def make_ready(self, direction: Direction) -> None:
        if direction not in self._directions:
            self._allocate()
            self._directions[direction] = _Plans(self, direction)
        if isinstance(reason := self._directions[direction].plain, str):
            if self.spec.strict:
                raise _departure(f"the {direction} transform would take the rocm route, since {reason}")
            if not self._own_route.is_ready(direction):
                self._own_route.make_ready(direction)

    def _allocate(self) -> None:
        for move in self._moves.values():
            if not move.is_ready("forward"):
                move.make_ready("forward")
        problem, arrangement = self.spec.problem, self.bricks.arrangement
        layouts = (arrangement.space, problem.dtype), (arrangement.spectrum, problem.spectrum_dtype)
        with self.communicator.check_collectively("the allocation of rocFFT's bricks"):
            self.buffers = self.buffers or {
                name: {
                    worker: Buffer(box, self.backend.empty(box.shape, dtype, arrangement.order, device.number))
                    for worker, device in self._devices.items()
                    for box in partition.boxes_of(worker)
                }
                for name, (partition, dtype) in zip(SIDES, layouts, strict=True)
            }

    def task(self, direction: Direction, operands: Sequence[Operand | None], upper: Shape) -> Any:
        plans, moves = self._directions[direction], list[_Move]()
        if isinstance(plans.plain, str):
            own_route = self._own_route.task(direction, operands, upper)
            return _Task(lambda *call: partial(self._run_own_route, own_route.prepare(*call)))
        for name in plans.sides:
            callers = {number: each for number, each in enumerate(operands) if each and each.role == name}
            # To a move, rocFFT's bricks are the other side.
            inner = [Operand(SIDES[name == "space"], worker) for worker in self.buffers[name]]
            task = self._moves[name].task(direction, [*callers.values(), *inner], upper)
            moves.append(_Move(task, callers, [buffer.array for buffer in self.buffers[name].values()]))
        # The ranks must first compare their callbacks. What fails after that does so on all, before any is stored.
        return _Task(lambda arrays, _, expressions: partial(self._run, plans, moves, arrays, expressions))

    def _run_own_route(self, run: Prepared) -> None:
        self.transformed_by, self.callbacks_by, self._refusals = "distfft", None, {}
        run()

    def _run(
        self,
        plans: "_Plans",
        moves: Sequence["_Move"],
        arrays: list[Any],
        expressions: list[Expression | None],
        keeps_load: str = "",
    ) -> None:
        """All loads precede rocFFT's plan and all stores follow it, so the caller's arrays may overlap freely.

        `keeps_load` is a reason not to offer rocFFT the load callback.
        """
        offers = [
            offer_of([(arrays[number], expressions[number]) for number in move.callers if arrays[number].size], dtype)
            for move, dtype in zip(moves, plans.dtypes, strict=True)
        ]
        own = [
            {operand.worker: each for number, operand in move.callers.items() if (each := expressions[number])}
            for move in moves
        ]
        plan, agreed = plans.choose([Offer(refusal=keeps_load), offers[1]] if keeps_load else offers, own)
        handed = [offer.expression for offer in agreed]
        refusals = {end: offer.refusal for end, offer in zip(("load", "store"), agreed, strict=True) if offer.refusal}
        if refusals and self.spec.strict:
            kept = (f"distfft would apply the {end} callback, since {reason}" for end, reason in refusals.items())
            raise _departure(" and ".join(kept))
        with self.communicator.check_collectively("preparing rocFFT's plan"):
            # Each move knows only its own side, but a stream that any array names must see the result.
            given = [*arrays, *(table for each in expressions if each for table in each.tables)]
            order = StreamOrder(each.storage for each in given if isinstance(each, DeviceArray))
            load, store = (
                move.prepare(arrays, expressions, bool(each)) for move, each in zip(moves, handed, strict=True)
            )
            transform = plan.runner(handed, own)
            loader = plan.loader(handed[0], own[0]) if plans.is_real_inverse and handed[0] and plan.sources else None
        load()
        self.synchronize()
        began = perf_counter()
        if plans.is_real_inverse and not keep_hermitian_part(plan, self.communicator, loader):
            self._run(plans, moves, arrays, expressions, "it gives a real inverse a spectrum that is not Hermitian")
            return
        transform()
        self._seconds = perf_counter() - began
        store()
        order.end()
        self.transformed_by, self._refusals = "rocFFT", refusals
        self.callbacks_by = "rocFFT" + " and distfft" * bool(refusals) if any(handed) else None

    def timings(self) -> dict[str, float]:
        if self.transformed_by != "rocFFT" or not self._seconds:
            return self._own_route.timings()
        first, last = (sum(move.timings().values()) for move in self._moves.values())
        return {"stage 1": first, "stage 2": self._seconds, "stage 3": last}

    def explain(self) -> str:
        refused = [
            f"the {direction} transform takes the rocm route, since {plans.plain}"
            for direction, plans in self._directions.items()
            if isinstance(plans.plain, str)
        ]
        if refused and len(refused) == len(self._directions):
            return "\n".join([self._own_route.explain(), *refused])
        takes = bool(self.form) and not any(isinstance(each.calling, str) for each in self._directions.values())
        kept = [f"distfft applied the last call's {end} callback, since {why}" for end, why in self._refusals.items()]
        return "\n".join([self.bricks.report(takes), *self.remarks, *refused, *kept])

    @property
    def workspace_bytes(self) -> int:
        return self.bricks.workspace_bytes

    @property
    def gathers(self) -> str | None:
        return "rocFFT's own plan gathers it, but backend 'rocm' would not" if self.bricks.arrangement.gathers else None

    def synchronize(self) -> None:
        self._own_route.synchronize()

    def release(self) -> None:
        self.buffers = {}
        self._directions = {key: plans for key, plans in self._directions.items() if isinstance(plans.plain, str)}
        for executor in self._own_route, *self._moves.values():
            executor.release()


class _Task(NamedTuple):
    prepare: Callable[[list[Any], Hashable, list[Expression | None]], Prepared]


class _Move(NamedTuple):
    """Takes one side between the caller's bricks and rocFFT's."""

    task: Task
    callers: Mapping[int, Operand]  # by their numbers in a call
    buffers: list[DeviceArray]

    def prepare(self, arrays: list[Any], expressions: list[Expression | None], is_handed: bool) -> Prepared:
        maps = [None if is_handed else expressions[number] for number in self.callers] + [None] * len(self.buffers)
        return self.task.prepare([arrays[number] for number in self.callers] + self.buffers, None, maps)


class _Plans:
    """rocFFT's plans for one direction. One that cannot be used is replaced by the reason. All is collective."""

    def __init__(self, executor: RocfftExecutor, direction: Direction) -> None:
        problem, self._inverse = executor.spec.problem, direction == "inverse"
        self._executor, self._communicator = weakref.proxy(executor), executor.communicator
        self.sides = SIDES[:: -1 if self._inverse else 1]
        self.dtypes = (problem.dtype, problem.spectrum_dtype)[:: -1 if self._inverse else 1]
        self.is_real_inverse = self._inverse and problem.halved_axis is not None
        self._spans_ranks = self._communicator.size > 1 and executor.bricks.arrangement.has_fields
        self.plain = self._checked(None, (None, None))
        self.calling: DistributedPlan | str | None = None  # made when a call first hands it callbacks
        self._compiled: dict[Hashable, DistributedPlan | str] = {}  # by their JIT callbacks

    def choose(
        self, offers: Sequence[Offer | None], own: Sequence[Mapping[int, Expression]]
    ) -> tuple[DistributedPlan, list[Offer]]:
        """Returns the plan for a call, and for its load and store what that plan gets, or why it does not."""
        plain, form = cast(DistributedPlan, self.plain), self._executor.form
        mine = offers, [all(worker in each for worker in plain.sources) for each in own]
        ranks = self._communicator.comm.allgather(mine) if form or self._executor.spec.strict else [mine]
        agreed = [common_offer([rank[0][end] for rank in ranks]) for end in range(2)]
        for end, (expression, _) in enumerate(agreed):
            if expression and (reason := self._objection(expression, all(rank[1][end] for rank in ranks))):
                agreed[end] = Offer(refusal=reason)
        if not any(handed := [offer.expression for offer in agreed]):
            return plain, agreed
        plan = self.calling = self.calling or self._checked(form, probes(self.dtypes))
        if form == "JIT" and not isinstance(plan, str):
            key = tuple(each and tuple(each.nodes) for each in handed)
            plan = recalled(self._compiled, key, partial(self._made, form, handed), KEPT_JIT_PLANS)
        if isinstance(plan, str):
            return plain, [Offer(refusal=plan) if offer.expression else offer for offer in agreed]
        return plan, agreed

    def _objection(self, expression: Expression, has_addresses: bool) -> str:
        if not self._executor.form:
            return self._executor.no_callbacks
        if is_pointer(expression) and self._executor.form == "JIT":
            return "this rocFFT takes no function pointers; give the source"
        return "one of rocFFT's bricks is on a device for which it has no address" * (
            is_pointer(expression) and not has_addresses
        )

    def _made(self, form: CallbackForm | None, callbacks: Sequence[Expression | None]) -> DistributedPlan | str:
        executor, communicator = self._executor, self._communicator
        sources, targets = (executor.buffers[name] for name in self.sides)
        plan = DistributedPlan(
            executor.spec.problem, executor.bricks.arrangement, self._inverse, sources, targets, executor.backend, form
        )
        if failure := self._failure_anywhere(partial(plan.compile, callbacks)):
            return failure
        comm = (
            communicator.comm.Split(0 if sources else mpi().UNDEFINED, communicator.rank) if self._spans_ranks else None
        )
        failure = self._failure_anywhere(partial(plan.create, comm))
        if comm:
            comm.Free()  # rocFFT has its own copy
        return failure or plan

    def _checked(self, form: CallbackForm | None, callbacks: Sequence[Expression | None]) -> DistributedPlan | str:
        """Makes a plan, and runs it on known data."""
        if isinstance(plan := self._made(form, callbacks), str):
            return plan
        check = Check(plan, callbacks)
        if failure := self._failure_anywhere(check.prepare):
            return failure
        if self._spans_ranks:
            check.run()  # a rank that fell back alone would leave the others waiting inside rocFFT
        elif failure := self._failure_anywhere(check.run):
            return failure
        return self._failure_anywhere(check.verify) or plan

    def _failure_anywhere(self, action: Callable[[], None]) -> str | None:
        """Runs it, and returns the first error of any rank."""
        failure = None
        try:
            action()
        except DistFFTError as error:
            failure = str(error)
        return next(filter(None, self._communicator.comm.allgather(failure)), None)
