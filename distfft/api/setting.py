"""Where a plan runs: what its sides, and anything made from them, need of it."""

from contextlib import AbstractContextManager
from typing import NamedTuple

from distfft.execution.blueprint import Blueprint
from distfft.execution.linking import Equipment
from distfft.transport.team import Team


class Setting(NamedTuple):
    name: str
    blueprint: Blueprint
    team: Team
    equipment: Equipment
    timeout: float

    def agree(self, call: str) -> AbstractContextManager[None]:
        return self.team.agree(call, self.timeout)
