"""Which workers can reach each other's memory."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from distfft.geometry.partition import Integers


@dataclass(frozen=True, eq=False)
class Topology:
    """Boxes are owned by workers. Worker r is rank r, and after those come any further devices of the ranks.

    Workers with the same group number can reach each other's stage memory; the rest need messages.
    """

    group: Integers
    further: tuple[int, ...] = ()  # the rank of each further worker
    # Whether passes are faster with the last axis uncut, as the CPU's are, whose vectors run along it.
    keeps_rows: bool = True

    def unshared(self) -> "Topology":
        return replace(self, group=np.arange(self.workers))

    @property
    def workers(self) -> int:
        return len(self.group)

    @property
    def ranks(self) -> int:
        return self.workers - len(self.further)

    def rank_of(self, worker: int) -> int:
        return worker if worker < self.ranks else self.further[worker - self.ranks]

    def workers_of(self, rank: int) -> list[int]:
        return [rank, *(worker for worker, owner in enumerate(self.further, self.ranks) if owner == rank)]

    @cached_property
    def groups(self) -> int:
        return len(np.unique(self.group))

    @cached_property
    def workers_by_group(self) -> Integers:
        return np.argsort(self.group, kind="stable")

    @cached_property
    def members(self) -> dict[int, Integers]:
        names, starts = np.unique(self.group[self.workers_by_group], return_index=True)
        return dict(zip(names.tolist(), np.split(self.workers_by_group, starts[1:]), strict=True))

    @cached_property
    def group_numbers(self) -> dict[int, int]:
        """Without gaps."""
        return {name: number for number, name in enumerate(self.members)}

    @property
    def shares(self) -> bool:
        return self.groups < self.workers
