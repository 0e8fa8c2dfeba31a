"""The back end "rocm-native": rocFFT's own distributed plan, between two executors that only move the caller's bricks.

It takes distfft's own route where that plan cannot be had, fails or is wrong, unless the plan is strict.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from time import perf_counter
from typing import Any, cast

from distfft.callbacks.expression import Expression
from distfft.codegen.cache import recalled
from distfft.errors import DistFFTError
from distfft.geometry.box import Shape
from distfft.gpu.backend import GpuBackend
from distfft.gpu.rocm.bricks import RocfftPlanSpec, refusal
from distfft.gpu.rocm.callbacks import (
    Offer,
    common_offer,
    is_pointer,
    offer_of,
)
from distfft.gpu.rocm.plan import Buffer, Buffers, CallbackForm, DistributedPlan, prepare_check, probes
from distfft.gpu.rocm.rocfft import rocfft
from distfft.gpu.transports import GPU_AWARE_MPI
from distfft.planner.steps import SIDES, Direction, Operand, SideName
from distfft.runtime.executor import Executor, Prepared
from distfft.runtime.report import Network
from distfft.runtime.specification import Capabilities, PlanSpec
from distfft.transport.communicator import Communicator
from distfft.transport.mpi import mpi

# The versions from which rocFFT applies each form of callback right. The last refuses pointers with bricks.
POINTERS_FROM, JIT_FROM, JIT_WITH_BRICKS_FROM = (1, 0, 36), (1, 0, 40), (1, 0, 41)
REAL_PLANS_DISTRIBUTED_FROM = (1, 0, 38)
# Compiled callbacks belong to a plan, so each pair needs one.
KEPT_JIT_PLANS = 8
_ENDS = "load", "store"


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
                raise _departure("a filter takes the rocm route")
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
    """Has the public methods of `Executor`."""

    def __init__(self, spec: PlanSpec, communicator: Communicator, backend: GpuBackend, own: Capabilities) -> None:
        self._communicator, self._backend, self._devices = communicator, backend, backend.devices_of(spec, own)
        architectures = {device.hardware.architecture.partition(":")[0] for device in self._devices.values()}
        versions, all_architectures = zip(*communicator.comm.allgather((rocfft().version, architectures)), strict=True)
        self._version = min(versions)
        self._bricks = RocfftPlanSpec(spec, distributes_real=self._version >= REAL_PLANS_DISTRIBUTED_FROM)
        self._own_route, *moves = (
            GpuBackend.executor(backend, each, communicator, own)
            for each in (spec, self._bricks.space_side, self._bricks.spectrum_side)
        )
        self._moves = dict(zip(SIDES, moves, strict=True))
        self.remarks = self._own_route.remarks
        self._buffers: dict[SideName, Buffers] = {}
        # By direction, and by the form in which it takes callbacks: the plan that was checked, or why it is not used.
        self._plans: dict[tuple[Direction, CallbackForm | None], DistributedPlan | str] = {}
        self._jit_plans: dict[Hashable, DistributedPlan | str] = {}
        # The form in which rocFFT gets callbacks, or else why it does not.
        self._form: CallbackForm | None = None
        self._no_callbacks = f"rocFFT {'.'.join(map(str, self._version))} applies a callback once for each stage"
        if self._version >= (JIT_WITH_BRICKS_FROM if self._bricks.arrangement.has_fields else JIT_FROM):
            self._form = "JIT"
        elif self._version >= POINTERS_FROM and "gfx1250" in set.union(*all_architectures):
            self._no_callbacks = "this rocFFT takes only function pointers, which fail on gfx1250"
        elif self._version >= POINTERS_FROM:
            self._form = "pointers"
        # Of the last call.
        self.transformed_by = "rocFFT"
        self.callbacks_by: str | None = None  # unless rocFFT had none
        self._kept_callbacks: list[str] = []
        self._seconds: dict[str, float] = {}

    @property
    def spec(self) -> PlanSpec:
        return self._own_route.spec

    def is_ready(self, direction: Direction) -> bool:
        plan = self._plans.get((direction, None))
        return self._own_route.is_ready(direction) and not self.spec.strict if isinstance(plan, str) else bool(plan)

    def make_ready(self, direction: Direction) -> None:
        self._allocate()
        if isinstance(plan := self._checked_plan(direction, None), str):
            if self.spec.strict:
                raise _departure(f"the {direction} transform would take the rocm route, since {plan}")
            if not self._own_route.is_ready(direction):
                self._own_route.make_ready(direction)

    def _allocate(self) -> None:
        for move in self._moves.values():
            if not move.is_ready("forward"):
                move.make_ready("forward")
        problem, arrangement = self.spec.problem, self._bricks.arrangement
        layouts = (arrangement.space, problem.dtype), (arrangement.spectrum, problem.spectrum_dtype)
        with self._communicator.check_collectively("the allocation of rocFFT's bricks"):
            self._buffers = self._buffers or {
                name: {
                    worker: Buffer(box, self._backend.empty(box.shape, dtype, arrangement.order, device.number))
                    for worker, device in self._devices.items()
                    for box in partition.boxes_of(worker)
                }
                for name, (partition, dtype) in zip(SIDES, layouts, strict=True)
            }

    def _new_plan(
        self, direction: Direction, form: CallbackForm | None, callbacks: Sequence[Expression | None]
    ) -> DistributedPlan | str:
        """Returns the plan, or why some rank could not make it. Collective."""
        communicator, arrangement, inverse = self._communicator, self._bricks.arrangement, direction == "inverse"
        sources, targets = (self._buffers[name] for name in _sides(direction))
        with communicator.check_collectively("compiling callbacks for rocFFT"):
            plan = DistributedPlan(self.spec.problem, arrangement, inverse, sources, targets, self._backend, form)
            bitcode = plan.bitcode(callbacks)
        several = communicator.size > 1 and arrangement.has_fields
        comm = communicator.comm.Split(0 if sources else mpi().UNDEFINED, communicator.rank) if several else None
        failure = _failure_of(partial(plan.create, comm, bitcode))
        if comm:
            comm.Free()  # rocFFT has its own copy
        return next(filter(None, communicator.comm.allgather(failure)), plan)

    def _checked_plan(self, direction: Direction, form: CallbackForm | None) -> DistributedPlan | str:
        """Returns a plan that was right on known data, or why there is none. Collective."""
        if (direction, form) in self._plans:
            return self._plans[direction, form]
        communicator, callbacks = (
            self._communicator,
            probes(self._dtypes(direction), real_inverse=self._is_real_inverse(direction)),
        )
        if isinstance(plan := self._new_plan(direction, form, callbacks if form else ()), DistributedPlan):
            with communicator.check_collectively("preparing the check of rocFFT's plan"):
                run, verdict = prepare_check(plan, callbacks if form else (None, None))
            # A rank that gave up alone would leave the others waiting inside rocFFT.
            failure = run() if communicator.size > 1 and plan.arrangement.has_fields else _failure_of(run)
            with communicator.check_collectively("the check of rocFFT's plan"):
                failure = failure or (None if verdict() else "rocFFT's own plan gave a wrong result on known data")
            plan = next(filter(None, communicator.comm.allgather(failure)), plan)
        self._plans[direction, form] = plan
        return plan

    def _dtypes(self, direction: Direction) -> tuple[Any, ...]:
        return (self.spec.problem.dtype, self.spec.problem.spectrum_dtype)[:: -1 if direction == "inverse" else 1]

    def _is_real_inverse(self, direction: Direction) -> bool:
        return direction == "inverse" and self.spec.problem.halved_axis is not None

    def task(self, direction: Direction, operands: Sequence[Operand | None], upper: Shape) -> Any:
        return _Task(self, direction, operands, upper)

    def _handed(
        self, direction: Direction, offers: Sequence[Offer | None], own: Sequence[Mapping[int, Expression]]
    ) -> tuple[DistributedPlan, list[Expression | None]]:
        """Chooses the plan for a call, and the load and store callbacks that it gets. Collective if it can take any."""
        plain, comm = cast(DistributedPlan, self._plans[direction, None]), self._communicator.comm
        addressed = [all(worker in each for worker in plain.sources) for each in own]
        gathered = comm.allgather((offers, addressed)) if self._form or self.spec.strict else [(offers, addressed)]
        agreed = [common_offer([each[0][end] for each in gathered]) for end in range(2)]
        for end, offer in enumerate(agreed):
            if not offer.expression:
                continue
            if not self._form:
                agreed[end] = Offer(refusal=self._no_callbacks)
            elif end == 0 and self._is_real_inverse(direction):
                agreed[end] = Offer(refusal="a real inverse must first be made Hermitian")
            elif is_pointer(offer.expression) and self._form == "JIT":
                agreed[end] = Offer(refusal="this rocFFT takes no function pointers; give the source")
            elif is_pointer(offer.expression) and not all(each[1][end] for each in gathered):
                agreed[end] = Offer(refusal="one of rocFFT's bricks is on a device for which it has no address")
        callbacks, plan = [offer.expression for offer in agreed], cast(DistributedPlan | str, plain)
        if any(callbacks):
            plan = self._checked_plan(direction, self._form)
            if self._form == "JIT" and not isinstance(plan, str):
                key = direction, *(each and tuple(each.nodes) for each in callbacks)
                plan = recalled(
                    self._jit_plans, key, partial(self._new_plan, direction, "JIT", callbacks), KEPT_JIT_PLANS
                )
        if isinstance(plan, str):
            agreed = [Offer(refusal=plan) if offer.expression else offer for offer in agreed]
            plan, callbacks = plain, [None, None]
        kept = {name: offer.refusal for name, offer in zip(_ENDS, agreed, strict=True) if offer.refusal}
        if kept and self.spec.strict:
            raise _departure(
                " and ".join(f"distfft would apply the {name} callback, since {kept[name]}" for name in kept)
            )
        self._kept_callbacks = [f"distfft applied the last call's {name} callback, since {kept[name]}" for name in kept]
        return plan, callbacks

    def timings(self) -> dict[str, float]:
        if self.transformed_by != "rocFFT":
            return self._own_route.timings()
        moves = {
            f"stage {stage}": sum(self._moves[name].timings().values())
            for stage, name in zip((1, 3), SIDES, strict=True)
        }
        return moves | self._seconds if self._seconds else {}

    def explain(self) -> str:
        plans = {direction: plan for (direction, form), plan in self._plans.items() if not form}
        refused = [
            f"the {direction} transform takes the rocm route, since {plan}"
            for direction, plan in plans.items()
            if isinstance(plan, str)
        ]
        if refused and len(refused) == len(plans):
            return "\n".join([self._own_route.explain(), *refused])
        takes = bool(self._form) and not any(isinstance(plan, str) for (_, form), plan in self._plans.items() if form)
        return "\n".join([self._bricks.report(takes), *self.remarks, *refused, *self._kept_callbacks])

    @property
    def workspace_bytes(self) -> int:
        return self._bricks.workspace_bytes

    @property
    def gathers(self) -> str | None:
        return (
            "rocFFT's own plan gathers it, but backend 'rocm' would not" if self._bricks.arrangement.gathers else None
        )

    def synchronize(self) -> None:
        self._own_route.synchronize()

    def release(self) -> None:
        self._plans = {key: plan for key, plan in self._plans.items() if isinstance(plan, str)}
        self._buffers, self._jit_plans = {}, {}
        for executor in self._own_route, *self._moves.values():
            executor.release()


class _Task:
    """One direction, with the method of `Task`. All loads precede rocFFT's plan and all stores follow it."""

    def __init__(
        self, executor: RocfftExecutor, direction: Direction, operands: Sequence[Operand | None], upper: Shape
    ) -> None:
        self._executor, self._direction, self._operands = executor, direction, operands
        self._own_route = None
        if isinstance(executor._plans[direction, None], str):
            self._own_route = executor._own_route.task(direction, operands, upper)
            return
        self._numbers, self._moves = list[list[int]](), []
        for name in _sides(direction):
            self._numbers.append([number for number, each in enumerate(operands) if each and each.role == name])
            # To a move, rocFFT's bricks are the other side.
            inner = [Operand(SIDES[name == "space"], worker) for worker in executor._buffers[name]]
            callers = [operands[number] for number in self._numbers[-1]]
            self._moves.append(executor._moves[name].task(direction, [*callers, *inner], upper))

    def prepare(self, arrays: list[Any], signatures: Hashable, expressions: list[Expression | None]) -> Prepared:
        executor = self._executor
        if self._own_route:
            return partial(self._run_own_route, self._own_route.prepare(arrays, signatures, expressions))
        offers, own = [], []
        for numbers, dtype in zip(self._numbers, executor._dtypes(self._direction), strict=True):
            offers.append(offer_of([(arrays[n], expressions[n]) for n in numbers if arrays[n].size], dtype))
            own.append({cast(Operand, self._operands[n]).worker: each for n in numbers if (each := expressions[n])})
        # What can still fail does so on all ranks, and before any data moves.
        return partial(self._run, arrays, expressions, offers, own)

    def _run_own_route(self, run: Prepared) -> None:
        self._executor.transformed_by, self._executor.callbacks_by = "distfft", None
        run()

    def _run(
        self,
        arrays: list[Any],
        expressions: list[Expression | None],
        offers: Sequence[Offer | None],
        own: Sequence[Mapping[int, Expression]],
    ) -> None:
        executor, communicator, moves = self._executor, self._executor._communicator, []
        plan, callbacks = executor._handed(self._direction, offers, own)
        with communicator.check_collectively(f"preparing rocFFT's {self._direction} plan"):
            for name, numbers, task, handed in zip(
                _sides(self._direction), self._numbers, self._moves, callbacks, strict=True
            ):
                buffers = [buffer.array for buffer in executor._buffers[name].values()]
                maps = [None if handed else expressions[number] for number in numbers] + [None] * len(buffers)
                moves.append(task.prepare([arrays[number] for number in numbers] + buffers, None, maps))
            transform = plan.runner(callbacks, own)
        moves[0]()
        executor.synchronize()
        began = perf_counter()
        if executor._is_real_inverse(self._direction):
            plan.keep_hermitian_part(communicator)
        transform()
        executor._seconds = {"stage 2": perf_counter() - began}
        moves[1]()
        executor.transformed_by = "rocFFT"
        executor.callbacks_by = "rocFFT" + " and distfft" * bool(executor._kept_callbacks) if any(callbacks) else None


def _sides(direction: Direction) -> Sequence[SideName]:
    return SIDES[:: -1 if direction == "inverse" else 1]


def _failure_of(action: Callable[[], None]) -> str | None:
    try:
        action()
    except DistFFTError as error:
        return str(error)
    return None
