"""The schedules of one long line: its folded transform, and the moves that may be needed round that."""

from dataclasses import replace
from typing import NamedTuple

from distfft.execution.blueprint import Blueprint
from distfft.execution.report import report
from distfft.geometry.box import with_length
from distfft.geometry.cuts import spread
from distfft.geometry.partition import Partition
from distfft.planning.long_lines import Fold, fold_for
from distfft.planning.problem import Problem
from distfft.planning.route import moving_route
from distfft.planning.steps import SIDES, SideName


class FoldedBlueprint(NamedTuple):
    """`lines` are the bricks of the folded transform, before folding, and `movers` lead from the caller's to those."""

    whole: Blueprint
    fold: Fold
    lines: dict[SideName, Partition]
    inner: Blueprint
    movers: dict[SideName, Blueprint]

    @classmethod
    def of(cls, whole: Blueprint) -> "FoldedBlueprint | None":
        problem, topology, (route, *more) = whole.problem, whole.topology, whole.routes
        if more or topology.further or whole.borrows or not (fold := fold_for(problem, route, topology)):
            return None
        lines = callers = dict(zip(SIDES, (route[0].before, route[-1].after), strict=True))
        padded, dtype = fold.length > problem.shape[fold.axis], problem.spectrum_dtype
        if padded or problem.halved_axis is not None:
            even = spread(with_length(problem.shape, fold.axis, fold.length), [fold.axis], topology.workers)
            lines = dict.fromkeys(SIDES, even.occupied)
        folded = fold.route(lines["space"], None if padded else lines["spectrum"], dtype, topology)
        inner = Problem(folded[0].before.shape, dtype, (fold.axis, fold.axis + 1), "none")
        whole = replace(whole, single_on_wire=False)
        movers = {
            name: replace(whole, routes=(moving_route(side, lines[name].within(side.shape), own),))
            for (name, side), own in zip(callers.items(), (problem.dtype, dtype), strict=True)
        }
        return cls(whole, fold, lines, replace(whole, problem=inner, routes=(folded,)), movers)

    @property
    def padded(self) -> bool:
        return self.fold.length > self.whole.problem.shape[self.fold.axis]

    @property
    def embeds(self) -> bool:
        return self.padded or self.whole.problem.halved_axis is not None

    @property
    def workspace_bytes(self) -> int:
        """Without the buffers that a complex line needs only for callbacks that depend on position."""
        held = (
            sum(box.volume for box in self.lines["space"].boxes_of(self.whole.rank)) * self.inner.problem.dtype.itemsize
        )
        return sum(each.workspace_bytes for each in (self.inner, *self.movers.values())) + held * (
            self.embeds + self.padded
        )

    def report(self) -> str:
        problem, fold = self.whole.problem, self.fold
        how = f"as a convolution of length {fold.length}, there and back, " * self.padded
        title = f"a line of {problem.shape[fold.axis]} stays spread, {how}folded to {fold.rows} x {fold.columns}:"
        return f"{title}\n{report(self.inner, self.workspace_bytes)}"
