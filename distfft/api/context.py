"""Where a plan runs: what its sides, and anything made from them, need of it."""

from contextlib import AbstractContextManager
from typing import NamedTuple

from distfft.api.backends import Capabilities
from distfft.runtime.specification import PlanSpec
from distfft.transport.communicator import Communicator


class Context(NamedTuple):
    name: str
    spec: PlanSpec
    communicator: Communicator
    capabilities: Capabilities
    timeout: float

    def call(self, name: str) -> AbstractContextManager[None]:
        return self.communicator.call(name, self.timeout)

    def check_collectively(self, call: str) -> AbstractContextManager[None]:
        return self.communicator.check_collectively(call, self.timeout)
