"""Prepares passes for the CPU, keeping what it builds for the next call with arrays of the same kind."""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import addressof
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distfft.callbacks.expression import Expression
from distfft.callbacks.tables import in_device_memory
from distfft.callbacks.tracing import conversion
from distfft.codegen.cache import recalled
from distfft.cpu.compiling import compiled_loop
from distfft.cpu.cpp import foreign_kernels
from distfft.cpu.emit import pack_parameters
from distfft.cpu.engine import Engine, LineGroup, LineTransform
from distfft.cpu.generated_engine import GeneratedEngine, has_wide_vectors
from distfft.cpu.mkl_engine import MklEngine, find_mkl
from distfft.cpu.program import End, Kernel, Program
from distfft.cpu.scipy_engine import ScipyEngine
from distfft.cpu.threads import run_together, shares_of
from distfft.cpu.tiles import Access, tile_pass
from distfft.errors import DistFFTError
from distfft.geometry.box import Box, Shape
from distfft.geometry.dtypes import DType, complex32, computed_as
from distfft.geometry.strides import Order, lay_out
from distfft.planner.blocking import fit_to_cache
from distfft.planner.problem import Operation
from distfft.planner.route import Route
from distfft.planner.steps import Arena, CallerBrick, Pass, Port
from distfft.runtime.backend import Binding
from distfft.runtime.memory import aligned_empty, workspace_memory

# A larger box will have left the cache before anyone reads it, so it is written past the cache.
COLD_BYTES = 4 * 2**20
# Bytes per second on one core: of any pass, and of each axis in it.
COPY_RATE, AXIS_RATE = 8e9, 7e9


class _ArrayKind(NamedTuple):
    """All that a program depends on in the caller's array."""

    strides: Shape
    itemsize: int
    aligned: bool
    kernel: Kernel
    tile_kernel: int = 0  # only a C++ callback has one


class CpuBackend:
    name = "cpu"
    dense = False
    transports: tuple[str, ...] = ("auto", "mpi")
    engines: tuple[str, ...] = ("auto", "generated", "mkl", "scipy")
    # A pass takes several axes only while their lines fit in this.
    cache_bytes = 4 * 2**20

    def __init__(self, engine: str, threads: int = 1) -> None:
        self._choice, self.threads = engine, threads
        self._library, self._scipy, self._generated = (
            _select_library(engine, threads),
            ScipyEngine(threads),
            GeneratedEngine(),
        )
        self.engine_name = self._library.name + f" and {self._generated.name}" * (engine == "generated")
        self.release()

    def release(self) -> None:
        self._programs: dict[Pass, dict[Hashable, list[Program]]] = {}
        self._transforms: dict[tuple[int, Engine, LineGroup], LineTransform] = {}  # by thread
        self._scratch = workspace_memory(0)
        self._pool: ThreadPoolExecutor | None = None  # whose threads end when it is dropped

    def another(self) -> "CpuBackend":
        return CpuBackend(self._choice, self.threads)

    def _engine_for(self, step: Pass, operation: Operation) -> Engine:
        generating = self._choice == "generated" or (self._choice == "auto" and step.filters and has_wide_vectors())
        if generating and self._generated.takes(operation):
            return self._generated
        return self._library if operation.is_fourier else self._scipy  # MKL's DFTI has no cosine or sine transforms

    def use_scratch(self, memory: NDArray[np.uint8]) -> None:
        """For a caller's workspace. Programs hold addresses, so they are built anew."""
        self._programs, self._scratch = {}, memory

    def legs(self, route: Route) -> Route:
        return fit_to_cache(route, self.cache_bytes)

    def usual_seconds(self, step: Pass) -> float:
        size = step.source.box.volume * step.source.dtype.itemsize
        return size * (1 / COPY_RATE + len(step.operations) / AXIS_RATE) / self.threads

    def fusion(self, passes: Sequence[Pass], stages: int) -> str:
        return f"compiled and fused, load into stage 1 and store into stage {stages}"

    def device_count(self) -> None:
        return None

    def empty(self, shape: Shape, dtype: DType, order: Order, device: int) -> Any:
        return aligned_empty(shape, dtype, order)

    def signature(self, given: Any) -> Hashable:
        if type(given) is not np.ndarray or not given.dtype.isnative:
            return None
        return given.ctypes.data, given.shape, given.strides, given.dtype, given.flags.writeable

    def adopt(self, given: Any) -> Any:
        if in_device_memory(given):
            raise DistFFTError("the array is on a GPU, but the plan's back end is cpu; copy it with np.asarray")
        return given

    def scratch_bytes(self, step: Pass) -> int:
        source, target = _with_pointwise(step, _usual_access(step.source), _usual_access(step.target))
        return sum(
            tile_pass(share, source, target, partial(self._engine_for, step)).scratch_bytes
            for share in shares_of(step, self.threads)
        )

    def prepare(
        self,
        step: Pass,
        source: Binding | None,
        target: Binding | None,
        pointwise: Expression | None,
        arenas: Mapping[Arena, int],
        poll: int,
    ) -> Callable[[], None]:
        """Does all that can fail. The function that it returns holds only the addresses of the arrays.

        The caller's thread calls the function at `poll`, if any, between tiles.
        """
        source_array, target_array = (binding.array.ctypes.data if binding else 0 for binding in (source, target))
        in_place = source_array == target_array if source and target else step.in_place
        key = _kind(source), _kind(target), tuple(pointwise.nodes) if pointwise else (), in_place
        programs = recalled(self._programs.setdefault(step, {}), key, partial(self._build, step, *key, arenas))
        programs[0].poll_with(poll)
        expressions = [binding.expression if binding else None for binding in (source, target)]
        loop = compiled_loop()

        def run(program: Program) -> None:
            # Constants are read now, so that a repeated call can bring new ones.
            load, store, between = map(pack_parameters, (*expressions, pointwise))
            if pointwise:
                program.give_pointwise(addressof(between))
            if status := loop(program.address, source_array, addressof(load), target_array, addressof(store)):
                raise program.failure(status)

        tasks = [partial(run, program) for program in programs]
        if len(tasks) == 1:
            return tasks[0]
        self._pool = self._pool or ThreadPoolExecutor(self.threads - 1, "distfft")
        return partial(run_together, self._pool, tasks)

    def _build(
        self,
        step: Pass,
        source: _ArrayKind | None,
        target: _ArrayKind | None,
        pointwise: Kernel,
        in_place: bool,
        arenas: Mapping[Arena, int],
    ) -> list[Program]:
        # A source is at best in another core's cache. In place, a tile goes back where it has just been read, which
        # is then in cache, and must not be written early.
        cold = step.target.box.volume * step.target.dtype.itemsize * step.chunks > COLD_BYTES
        reading = _end(step.source, source, arenas, direct=True, cold=True, loading=True)
        writing = _end(step.target, target, arenas, direct=not in_place, cold=cold and not in_place, loading=False)
        shares, accesses = shares_of(step, self.threads), _with_pointwise(step, reading.access, writing.access)
        tilings = [tile_pass(share, *accesses, partial(self._engine_for, step)) for share in shares]
        starts = list(itertools.accumulate((tiling.scratch_bytes for tiling in tilings), initial=0))
        if len(self._scratch) < starts[-1]:
            self._scratch = workspace_memory(starts[-1])
        return [
            Program(
                share,
                tiling,
                reading,
                writing,
                self._scratch[start:],
                partial(self._plan_lines, step, thread),
                pointwise,
            )
            for thread, (share, tiling, start) in enumerate(zip(shares, tilings, starts, strict=False))
        ]

    def _plan_lines(self, step: Pass, thread: int, group: LineGroup) -> LineTransform:
        engine = self._engine_for(step, group.operation)
        if (thread, engine, group) not in self._transforms:
            self._transforms[thread, engine, group] = engine.plan(group)
        return self._transforms[thread, engine, group]


def _select_library(name: str, threads: int) -> Engine:
    library = None if name == "scipy" else find_mkl()
    if library is None and name == "mkl":
        raise DistFFTError("MKL was asked for but not found; install distfft's mkl extra, or set MKLROOT")
    return ScipyEngine(threads) if library is None else MklEngine(library)


def _kind(binding: Binding | None) -> _ArrayKind | None:
    if binding is None:
        return None
    array, expression = binding.array, binding.expression
    if expression and expression.cpp:
        itemsize = computed_as(expression.cpp.element).itemsize
        return _ArrayKind(array.strides, itemsize, False, *foreign_kernels(expression.cpp))
    kernel = tuple(expression.nodes) if expression else ()
    return _ArrayKind(array.strides, array.itemsize, _is_aligned(array), kernel)


def _is_aligned(array: NDArray[Any]) -> bool:
    # NumPy asks nothing of the fields of a complex half, but the kernels take the two as one word.
    return (array.view(np.uint32) if array.dtype == complex32 else array).flags.aligned


def _usual_access(port: Port) -> Access:
    itemsize = port.stored.itemsize
    if isinstance(port.memory, CallerBrick):
        return Access(lay_out(port.box.shape, tuple(range(len(port.box.shape))), itemsize, pad=False)[0], itemsize)
    return Access(max(port.memory, key=lambda segment: segment.box.volume).strides, itemsize, port.narrow)


def _with_pointwise(step: Pass, source: Access, target: Access) -> tuple[Access, Access]:
    """A filter between two operations has a place of its own."""
    at_an_end = step.pointwise and len(step.operations) < 2
    return replace(source, has_kernel=True) if at_an_end else source, target


def _end(
    port: Port, kind: _ArrayKind | None, arenas: Mapping[Arena, int], *, direct: bool, cold: bool, loading: bool
) -> End:
    if kind:
        access = Access(kind.strides, kind.itemsize, bool(kind.kernel))
        # A C++ callback reaches the array itself, so the loop is given none of it. Streaming moves 4 bytes at least.
        box = Box(port.origin, port.origin if kind.tile_kernel else port.box.upper)
        return End(
            ((0, box, kind.strides),),
            access,
            direct and kind.aligned,
            cold and not kind.tile_kernel and kind.itemsize >= 4,
            kind.kernel,
            kind.tile_kernel,
        )
    assert isinstance(port.memory, tuple)
    segments = tuple((arenas[segment.arena] + segment.offset, segment.box, segment.strides) for segment in port.memory)
    kernel = conversion(*(port.stored, port.dtype)[:: 1 if loading else -1]) if port.narrow else ()
    return End(segments, _usual_access(port), direct, cold, kernel)
