"""What one plan keeps on one device, for all of its passes: vendor plans, tables and scratch memory."""

from collections.abc import Callable, Sequence

from distfft.gpu.device import Device
from distfft.gpu.launching import Call, Tables, launcher
from distfft.gpu.library_calls import LibraryCall
from distfft.gpu.memory import Block, ExternalBuffer, Pool
from distfft.gpu.sweeps import Sweep
from distfft.gpu.vendor import Transform, TransformPlan, Vendor


class DeviceResources:
    def __init__(self, device: Device, vendor: Vendor, pool: Pool) -> None:
        self.device, self._vendor, self._pool = device, vendor, pool
        self._tables = Tables(device)
        self._plans: dict[Transform, TransformPlan] = {}
        self._blocks: dict[str, Block | ExternalBuffer] = {}

    def ready(self, sweeps: Sequence[Sweep]) -> list[Callable[[Call], None]]:
        return [
            self._runner(sweep) if isinstance(sweep, LibraryCall) else launcher(sweep, self._tables) for sweep in sweeps
        ]

    def lend(self, purpose: str, external: ExternalBuffer) -> None:
        self._blocks[purpose] = external

    def block(self, purpose: str, size: int) -> Block | ExternalBuffer | None:
        if size and (purpose not in self._blocks or self._blocks[purpose].size < size):
            self._blocks.pop(purpose, None)
            self._blocks[purpose] = self._pool.allocate(self.device, size)
        return self._blocks.get(purpose)

    def work_bytes(self, sweeps: Sequence[Sweep]) -> int:
        return max((self._plans[s.transform].work_bytes for s in sweeps if isinstance(s, LibraryCall)), default=0)

    def _runner(self, sweep: LibraryCall) -> Callable[[Call], None]:
        if sweep.transform not in self._plans:
            with self.device:
                made = self._plans[sweep.transform] = self._vendor.planner()(sweep.transform, self.device.stream)
            self.device.when_dropped(self, made.destroy)
        plan = self._plans[sweep.transform]

        def run(call: Call) -> None:
            source, target = (call.bases[piece.base] + piece.offset for piece in (sweep.source, sweep.target))
            for number in range(sweep.runs):
                plan.run(source + number * sweep.source_step, target + number * sweep.target_step, call.work)

        return run
