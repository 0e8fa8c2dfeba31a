"""The CPU back end's choices for planning, and its arrays."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distfft.array_libraries import host_address, in_device_memory, without_tangent
from distfft.cpu.folding import MOST_LENGTHWISE_ROWS, is_long, long_operations
from distfft.cpu.jobs import LEAST_BLOCK_BYTES, LIBRARY_BLOCK_BYTES, THREAD_GAP_BYTES, block_extents
from distfft.cpu.resources import ALIGNMENT_MATTERS_FROM, HostResources
from distfft.errors import DistFFTError
from distfft.geometry.box import Box, Shape, with_length
from distfft.geometry.dtypes import DType
from distfft.geometry.partition import Integers
from distfft.geometry.strides import CACHE_LINE, Order, lay_out
from distfft.planner.blocking import Cache, fit_to_cache
from distfft.planner.problem import Operation
from distfft.planner.route import Route
from distfft.planner.steps import Pass
from distfft.runtime.backend import Describers, undescribed
from distfft.runtime.executor import Executor
from distfft.runtime.forecast import Network, report_with_forecast
from distfft.runtime.memory import aligned_empty
from distfft.runtime.specification import Capabilities, Links, PlanSpec
from distfft.transport import cores
from distfft.transport.communicator import Communicator

# Bytes per second on one core: of any pass, and of each axis in it.
COPY_RATE, AXIS_RATE = 14e9, 25e9
ENGINE_NAMES = {"auto": "generated kernels", "generated": "generated kernels", "mkl": "MKL", "scipy": "SciPy"}


def _described(array: NDArray[Any]) -> Hashable:
    return host_address(array), array.shape, array.strides, array.dtype, array.flags.writeable


class CpuBackend:
    name = "cpu"
    dense = False
    describers = Describers(lambda _: undescribed, {np.ndarray: _described})
    # A pass takes several axes only while their lines fit in this. It is the same on all ranks, whatever their caches.
    cache_bytes = 4 * 2**20

    def __init__(self, engine: str, threads: int = 1) -> None:
        self.engine_name, self.threads = ENGINE_NAMES[engine], threads
        self._library = engine if engine in ("mkl", "scipy") else None
        if engine == "mkl":
            from distfft.cpu.libraries import mkl

            mkl()

    def capabilities(self, devices: tuple[int, ...], transport: str, communicator: Communicator) -> Capabilities:
        return Capabilities(numa_domain=cores.numa_domain(cores.bound_cpus()))

    def links(self, transport: str, node_of: Integers, ranks: Sequence[Capabilities], why_unshared: str) -> Links:
        return Links(why_unshared=why_unshared)

    def executor(self, spec: PlanSpec, communicator: Communicator, own: Capabilities) -> Executor:
        return Executor(HostResources(spec, communicator, self._library), communicator, device=0)

    def explain(self, spec: PlanSpec, network: Network) -> str:
        return report_with_forecast(spec, network)

    def stages(self, route: Route, spec: PlanSpec) -> Route:
        threads = self.threads if spec.topology.workers == 1 else 1  # since ranks may differ in theirs
        return fit_to_cache(route, Cache(self.cache_bytes, threads, spec.fortran))

    def fuses(self, step: Pass) -> bool:
        ports = step.inputs + step.outputs
        if not ports or (self._library and step.operations):
            return False
        # A lone line that is not short is faster in four steps, like one that is too long for a tile.
        for operation in step.operations:
            lines = math.prod(with_length(ports[0].box.shape, operation.axis, 1))
            if is_long(operation, lines if lines == 1 else max(lines, 8), lanes=8, threads=self.threads):
                return False
        return True

    def scratch_bytes(self, step: Pass) -> int:
        """An estimate for the widest vectors, since building the pass would take its tables too."""
        operations, ports = step.operations, step.inputs + step.outputs
        dtype = max((port.dtype for port in ports), key=lambda dtype: dtype.itemsize)
        lanes = CACHE_LINE // np.finfo(dtype).dtype.itemsize
        lengths = {each.axis: each.length for each in operations}
        box = Box.whole(tuple(lengths.get(axis, extent) for axis, extent in enumerate(ports[0].box.shape)))
        long = set() if self._library else long_operations(box, operations, lanes, self.threads)
        points = [math.isqrt(8 * each.length) if each in long else each.length for each in operations]
        if len(operations) == 1 and (rows := operations[0].length // lanes) <= MOST_LENGTHWISE_ROWS:
            points.append(rows)  # if it is lengthwise
        tile = 2 * CACHE_LINE * 2 * max([*points, 64]) + THREAD_GAP_BYTES * (self.threads > 1)

        least = LIBRARY_BLOCK_BYTES * self.threads if self._library else LEAST_BLOCK_BYTES
        order = tuple(range(len(box.shape)))
        extents = block_extents(box, operations, long, order, dtype.itemsize, lanes, least)
        extents |= {each.axis: each.untruncated.spectrum_length for each in operations}
        shape = tuple(extents[axis] for axis in order)
        block = lay_out(shape, order, dtype.itemsize, pad=True)[1]
        blocks = 1 if self._library else min(self.threads, box.volume // math.prod(shape) or 1)
        return blocks * block * self._buffers_for(operations, long) + self.threads * tile

    def _buffers_for(self, operations: Sequence[Operation], long: set[Operation]) -> int:
        """How many copies of a block lie between its sweeps."""
        if self._library:
            return 2 * bool(operations)
        if long:
            return 1 if len(operations) == 1 and operations[0].kind == "fft" else 3
        axes = len({each.axis for each in operations})
        return 0 if axes < 2 else 1 if axes == 2 else 2

    def usual_seconds(self, step: Pass) -> float:
        size = step.inputs[0].box.volume * step.inputs[0].dtype.itemsize
        return size * (1 / COPY_RATE + len(step.operations) / AXIS_RATE) / self.threads

    def fusion(self, passes: Sequence[Pass], stages: int) -> str:
        return f"compiled and fused, load into stage 1 and store into stage {stages}"

    def device_count(self) -> None:
        return None

    def empty(self, shape: Shape, dtype: DType, order: Order, device: int) -> Any:
        return aligned_empty(shape, dtype, order)

    def adopt(self, given: Any) -> Any:
        if in_device_memory(given):
            raise DistFFTError("the array is on a GPU, but the plan's back end is cpu; copy it with np.asarray")
        return without_tangent(given)

    def signature(self, array: Any) -> Hashable:
        misalignment = array.nbytes >= ALIGNMENT_MATTERS_FROM and host_address(array) % CACHE_LINE
        return array.shape, array.strides, array.dtype, array.flags.writeable, misalignment

    def release(self) -> None:
        pass
