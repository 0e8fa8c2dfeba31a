"""The ranks that run cases, and the options that hold for all of them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import distfft
from distfft import Plan
from distfft.cases.case import Case
from distfft.cases.folding import folded
from distfft.cases.layouts import plan_options


@dataclass
class Job:
    comm: Any
    backend: str
    fold: bool = False
    threads: int | None = None
    tune: bool = False
    report: Callable[[str], None] = lambda phase: None

    def fitted(self, case: Case) -> Case:
        if not self.fold:
            return case
        with distfft.plan((1,), complex, comm=self.comm, backend=self.backend) as fft:
            return folded(case, self.comm.size, fft.gpu_count and min(self.comm.allgather(fft.gpu_count)))

    def planned(self, case: Case) -> AbstractContextManager[Plan]:
        return self.new_plan(case)

    def new_plan(self, case: Case) -> Plan:
        self.report("tuning" if self.tune else "planning")
        options = plan_options(case, self.comm.size, self.comm.rank)
        return distfft.plan(comm=self.comm, backend=self.backend, threads=self.threads, tune=self.tune, **options)
