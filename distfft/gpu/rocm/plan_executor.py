"""Runs a transform by rocFFT's own distributed plan, or by distfft's route where that plan fails or is wrong."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from functools import partial

from distfft.callbacks.expression import Expression
from distfft.errors import DistFFTError
from distfft.geometry.box import Shape
from distfft.gpu.backend import GpuBackend
from distfft.gpu.device import Device
from distfft.gpu.executor import DeviceExecutor
from distfft.gpu.rocm.callback_functions import is_interchangeable, rocfft_takes_callbacks
from distfft.gpu.rocm.plan import Buffer, Buffers, DistributedPlan, placeless
from distfft.gpu.rocm.plan_check import prepare_check
from distfft.gpu.rocm.plan_spec import RocfftPlanSpec
from distfft.gpu.rocm.rocfft import rocfft
from distfft.gpu.staging import Staging
from distfft.gpu.transports import GPU_AWARE_MPI
from distfft.planner.steps import SIDES, Operand, SideName
from distfft.runtime.backend import Binding
from distfft.runtime.executor import Action, Bindings, Executor
from distfft.runtime.specification import PlanSpec
from distfft.transport.communicator import Communicator
from distfft.transport.mpi import mpi


def check_support(communicator: Communicator, gpu_aware_mpi: bool) -> None:
    advice = "use backend 'rocm', which works with a stock rocFFT and any MPI"
    if communicator.size > 1 and not rocfft().links_to(mpi().__file__):
        raise DistFFTError(f"this rocFFT was built with another MPI library than the one that mpi4py uses; {advice}")
    if communicator.size > 1 and not rocfft().has_mpi(mpi()._addressof(mpi().COMM_SELF)):
        raise DistFFTError(f"this rocFFT was built without MPI, so its own plans cannot span ranks; {advice}")
    if communicator.size > 1 and not gpu_aware_mpi:
        raise DistFFTError(f"rocFFT's own plans need a {GPU_AWARE_MPI}, and this one does not say that it is; {advice}")


class RocfftExecutor(Executor):
    def __init__(
        self, spec: PlanSpec, communicator: Communicator, backend: GpuBackend, devices: Mapping[int, Device]
    ) -> None:
        super().__init__(spec, communicator)
        self._backend, self._devices, self._native = backend, devices, RocfftPlanSpec(spec)
        self._own, *sides = (
            DeviceExecutor(each, communicator, backend, devices)
            for each in (spec, self._native.space_side, self._native.spectrum_side)
        )
        self._sides = dict(zip(SIDES, sides, strict=True))
        self._buffers: dict[SideName, Buffers] = {}
        # By direction: the plan, or why it is not used.
        self._plans: dict[bool, DistributedPlan | str] = {}
        # The same for calls that hand their callbacks to rocFFT. Each is made when the ranks first agree to.
        self._callback_plans: dict[bool, DistributedPlan | str] = {}
        # A gathered plan sends every element through the first brick's entry.
        suitable = spec.problem.halved_axis is None and not self._native.arrangement.gathers
        self._offers_callbacks = communicator.comm.allreduce(suitable and rocfft_takes_callbacks(), mpi().LAND)

    def is_ready(self, inverse: bool) -> bool:
        plan = self._plans.get(inverse)
        return self._own.is_ready(inverse) if isinstance(plan, str) else plan is not None

    def make_ready(self, inverse: bool) -> None:
        if inverse not in self._plans:
            self._allocate()
            self._plans[inverse] = self._checked(self._new_plan(inverse, for_callbacks=False))
        if isinstance(self._plans[inverse], str):
            self._own.make_ready(inverse)

    def _allocate(self) -> None:
        for side in self._sides.values():
            if not side.is_ready(False):
                side.make_ready(False)
        problem, arrangement = self.spec.problem, self._native.arrangement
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

    def _new_plan(self, inverse: bool, *, for_callbacks: bool) -> DistributedPlan:
        sources, targets = (self._buffers[name] for name in SIDES[:: -1 if inverse else 1])
        return DistributedPlan(
            self.spec.problem, self._native.arrangement, inverse, sources, targets, self._backend, for_callbacks
        )

    def _checked(self, plan: DistributedPlan) -> DistributedPlan | str:
        """Collective. Creates the plan and returns it, or why it cannot be used."""
        communicator, sources = self._communicator, plan.sources
        several = communicator.size > 1 and len(plan.arrangement.space.owner) > 1
        comm = communicator.comm.Split(0 if sources else mpi().UNDEFINED, communicator.rank) if several else None
        failure = None
        try:
            if sources:
                plan.create(comm)
        except DistFFTError as error:
            failure = str(error)
        if comm:
            comm.Free()  # rocFFT has its own copy
        if failure := next(filter(None, communicator.comm.allgather(failure)), None):
            return failure
        with self._communicator.check_collectively("preparing the check of rocFFT's plan"):
            run, verdict = prepare_check(plan)
        self.run([Action(None, run)])
        with self._communicator.check_collectively("the check of rocFFT's plan"):
            right = verdict()
        return (
            plan
            if communicator.comm.allreduce(right, mpi().LAND)
            else "rocFFT's own plan gave a wrong result on known data"
        )

    def release(self) -> None:
        self._plans = {inverse: plan for inverse, plan in self._plans.items() if isinstance(plan, str)}
        self._buffers, self._callback_plans = {}, {}
        for executor in self._own, *self._sides.values():
            executor.release()

    def synchronize(self) -> None:
        self._own.synchronize()

    def prepare(self, inverse: bool, bindings: Bindings, upper: Shape) -> list[Action]:
        plan = self._plans[inverse]
        if isinstance(plan, str):
            return self._own.prepare(inverse, bindings, upper)
        # All loads come before rocFFT's plan and all stores after it, so arrays may overlap freely.
        staging = Staging(self._backend, self._devices, bindings, inverse)
        actions = self._around(plan, inverse, bindings, upper, {})
        if self._offers_callbacks:
            handed = {name: expression for name in SIDES if (expression := self._common_expression(name, bindings))}
            vote = repr([(name, _exactly(each)) for name, each in handed.items()]) if plan.sources else None
            other = self._callback_plans.get(inverse) or self._new_plan(inverse, for_callbacks=True)
            handing: list[Action] = []
            if isinstance(other, DistributedPlan) and (handed or not vote):
                with suppress(DistFFTError):  # functions that cannot be linked for rocFFT still run in our own kernels
                    handing = self._around(other, inverse, bindings, upper, handed)
            actions = [Action(None, partial(self._run_by_vote, vote, other, handing, actions))]
        return [*actions, *staging.closing]

    def _around(
        self,
        plan: DistributedPlan,
        inverse: bool,
        bindings: Bindings,
        upper: Shape,
        handed: Mapping[SideName, Expression],
    ) -> list[Action]:
        def moves(name: SideName) -> list[Action]:
            own = {
                brick: Binding(each.array, None) if name in handed else each
                for brick, each in bindings.items()
                if brick.side == name
            }
            inner = SIDES[name == "space"]  # to that schedule, rocFFT's bricks are the other side
            own |= {
                Operand(inner, worker, 0, 0): Binding(each.array, None)
                for worker, each in self._buffers[name].items()
            }
            return self._sides[name].actions(inverse, own, upper)

        first, last = SIDES[:: -1 if inverse else 1]
        real_inverse = inverse and self.spec.problem.halved_axis is not None
        symmetry = [Action("messages", partial(plan.keep_hermitian_part, self._communicator))] * real_inverse
        native: Callable[[], None] = plan.runner(handed.get(first), handed.get(last))
        return [*moves(first), *symmetry, Action("stage 2", native), *moves(last)]

    def _common_expression(self, name: SideName, bindings: Bindings) -> Expression | None:
        """What all of this rank's bricks on that side do, if rocFFT has those very bricks and could do it for them."""
        expressions = [binding.expression for brick, binding in bindings.items() if brick.side == name]
        if len(self._sides[name].spec.routes[0]) > 1 or len({each and _exactly(each) for each in expressions}) != 1:
            return None
        common, scale_alone = expressions[0], placeless(None, self.spec.problem.dtype, scale=2)
        return (
            common if common and common.nodes != scale_alone.nodes and is_interchangeable(tuple(common.nodes)) else None
        )

    def _run_by_vote(
        self, vote: str | None, plan: DistributedPlan | str, handing: list[Action], keeping: list[Action]
    ) -> None:
        """Ranks without bricks abstain."""
        ballots = self._communicator.comm.allgather((vote, bool(handing)))
        agreed = len({each for each, _ in ballots} - {None}) == 1 and all(ready for _, ready in ballots)
        if agreed and isinstance(plan, DistributedPlan) and plan.inverse not in self._callback_plans:
            try:
                plan = self._callback_plans[plan.inverse] = self._checked(plan)
            except DistFFTError as error:  # on all ranks, and before any data has moved
                assert isinstance(plan, DistributedPlan)
                plan = self._callback_plans[plan.inverse] = str(error)
        self.run(handing if agreed and isinstance(plan, DistributedPlan) else keeping)

    def timings(self) -> dict[str, float]:
        if "stage 2" not in (own := super().timings()):
            return self._own.timings() | own
        passes = (sum(self._sides[name].timings().values()) for name in SIDES)
        return dict(zip(("stage 1", "stage 3"), passes, strict=True)) | own

    def explain(self) -> str:
        refused = [
            f"the {'inverse' if inverse else 'forward'} transform takes the rocm route, since {plan}"
            for inverse, plan in self._plans.items()
            if isinstance(plan, str)
        ]
        if len(refused) == 2 or (refused and len(self._plans) == 1):
            return "\n".join([self._own.explain(), *refused])
        checked = [isinstance(plan, DistributedPlan) for plan in self._callback_plans.values()]
        return "\n".join([self._native.report(self._offers_callbacks and all(checked)), *refused])

    @property
    def workspace_bytes(self) -> int:
        return self._native.workspace_bytes

    @property
    def gathers(self) -> str | None:
        return (
            "rocFFT's own plan gathers it, but backend 'rocm' would not" if self._native.arrangement.gathers else None
        )


def _exactly(expression: Expression) -> Hashable:
    return tuple(expression.nodes), tuple(constant.tobytes() for constant in expression.constants)
