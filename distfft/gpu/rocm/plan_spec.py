"""A transform by rocFFT's own distributed plan, between two schedules that only move, convert and call back."""

from dataclasses import dataclass, replace
from functools import cached_property

from distfft.geometry.dtypes import DType
from distfft.geometry.partition import Partition
from distfft.gpu.rocm.arrangement import Arrangement, arrange
from distfft.planner.route import moving_route
from distfft.runtime.report import bricks_text, compose
from distfft.runtime.specification import PlanSpec


@dataclass(frozen=True, eq=False)
class RocfftPlanSpec:
    own: PlanSpec  # distfft's own route between the same bricks

    @cached_property
    def arrangement(self) -> Arrangement:
        own = self.own
        return arrange(own.problem, own.routes[0][0].before, own.routes[0][-1].after, own.topology)

    @cached_property
    def space_side(self) -> PlanSpec:
        return self._moving(self.own.routes[0][0].before, self.arrangement.space, self.own.problem.dtype)

    @cached_property
    def spectrum_side(self) -> PlanSpec:
        return self._moving(self.arrangement.spectrum, self.own.routes[0][-1].after, self.own.problem.spectrum_dtype)

    def _moving(self, source: Partition, target: Partition, dtype: DType) -> PlanSpec:
        return replace(self.own, routes=(moving_route(source, target, dtype),))

    @property
    def workspace_bytes(self) -> int:
        """Not counting what rocFFT allocates."""
        own, workers = self.own, self.own.topology.workers_of(self.own.rank)
        sides = (self.arrangement.space, own.problem.dtype), (self.arrangement.spectrum, own.problem.spectrum_dtype)
        bricks = sum(
            box.volume * dtype.itemsize for side, dtype in sides for each in workers for box in side.boxes_of(each)
        )
        return bricks + self.space_side.workspace_bytes + self.spectrum_side.workspace_bytes

    def report(self, rocfft_takes_callbacks: bool) -> str:
        arrangement, topology = self.arrangement, self.own.topology
        gathered = "; it gathers them on one device" if arrangement.gathers else ""
        moves = [len(side.routes[0]) > 1 for side in (self.space_side, self.spectrum_side)]
        first = "move the space bricks to a layout that is safe for rocFFT" if moves[0] else "copy the space bricks"
        stages = [
            f"distfft: {first}",
            f"rocFFT's own plan, along axes {arrangement.axes}: from {bricks_text(arrangement.space, topology)}, "
            f"to {bricks_text(arrangement.spectrum, topology)}{gathered}",
            f"distfft: {'move the result to the spectrum bricks' if moves[1] else 'copy to the spectrum bricks'}",
        ]
        callbacks = "distfft applies them and the scale, fused into stages 1 and 3"
        if rocfft_takes_callbacks and not all(moves):
            callbacks = (
                f"rocFFT gets those that ignore position and are the same on all of its bricks; otherwise {callbacks}"
            )
        return compose([self.space_side, self.spectrum_side], stages, self.workspace_bytes, callbacks)
