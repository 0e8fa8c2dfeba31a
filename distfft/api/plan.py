"""`distfft.plan` and the plan that it returns. A call prepares locally, agrees with the other ranks, then runs."""

import math
import threading
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Self

from distfft.api.arguments import problem_from, scale_from, transport_from
from distfft.api.arrays import identity
from distfft.api.binding import bind
from distfft.api.blueprint import Blueprint
from distfft.api.executor import Action, Executor
from distfft.api.layouts import layout_request, resolve_layouts
from distfft.api.report import report
from distfft.api.side import Layout, Side
from distfft.backends.selection import select_backend
from distfft.callbacks.device_map import DeviceCallbacks, callback_map
from distfft.errors import DistFFTError, LayoutError
from distfft.planning.problem import Topology
from distfft.transport.aborting import abort_on_uncaught_exceptions
from distfft.transport.team import Team

# A plan warns when it has to bring more than this onto a single rank.
QUIET_GATHER_BYTES = 2**26
REMEMBERED_CALLS = 32


def plan(
    shape: Any,
    dtype: Any,
    *,
    comm: Any = None,
    axes: Any = None,
    norm: str | None = "backward",
    space: Any = None,
    spectrum: Any = None,
    backend: str = "cpu",
    engine: str | None = None,
    transport: str | None = None,
) -> "Plan":
    """Plans a transform of an array that is spread over the ranks of `comm`. Collective.

    `shape` and `dtype` describe the space side; a real dtype means `rfftn`. `space` and `spectrum` say who holds
    what: None, "any", a Grid, this rank's slices, a list of this rank's bricks, or a side of another plan.
    """
    team = Team.of(comm)
    if team.size > 1:
        abort_on_uncaught_exceptions()
    with team.agree("plan"):
        problem = problem_from(shape, dtype, axes, norm)
        own_space = layout_request("space", space, problem.shape, team.size)
        own_spectrum = layout_request("spectrum", spectrum, problem.spectrum_shape, team.size)
        chosen, transport = select_backend(backend, engine), transport_from(transport)
    common = {
        "shape": problem.shape,
        "dtype": problem.dtype.name,
        "axes": problem.axes,
        "norm": problem.norm,
        "backend": chosen.name,
        "transport": transport,
        "space": own_space.kind,
        "spectrum": own_spectrum.kind,
    }
    commons, spaces, spectra = zip(*team.comm.allgather((common, own_space, own_spectrum)), strict=True)
    _check_same(commons)
    if transport == "mpi":
        topology, why_unshared = Topology.unshared(team.size), "it was asked for"
    else:
        topology, why_unshared = Topology(team.node_of), ""
    # All ranks now know the same, so a faulty layout is the same error on each.
    route, space_layout, spectrum_layout = resolve_layouts(problem, spaces, spectra, topology, team.rank)
    blueprint = Blueprint(problem, route, topology, team.rank, chosen, why_unshared)
    team.plans_made += 1
    made = Plan(Executor(blueprint, team), space_layout, spectrum_layout, team)
    gathers = route[0].before.busy_ranks > 1 and any(leg.before.busy_ranks == 1 for leg in route[1:-1])
    if gathers and math.prod(problem.shape) * problem.dtype.itemsize > QUIET_GATHER_BYTES:
        with team.agree("plan"):  # a warning may be set to raise
            if team.rank == 0:
                warnings.warn(f"one rank will hold all of {problem.shape}: a line is never split", stacklevel=2)
    return made


def _check_same(commons: Sequence[Mapping[str, Any]]) -> None:
    for name, first in commons[0].items():
        for rank, common in enumerate(commons):
            if common[name] != first:
                kind = LayoutError if name in ("space", "spectrum") else DistFFTError
                raise kind(f"ranks disagree on {name}: rank 0 has {first}, but rank {rank} has {common[name]}")


class Plan:
    """Made by `distfft.plan`. Transforms and `callback_map` are collective; the rest is local."""

    def __init__(self, executor: Executor, space: Layout, spectrum: Layout, team: Team) -> None:
        self._executor, self._team = executor, team
        self._problem = problem = executor.blueprint.problem
        self._name = f"plan {team.plans_made}"
        self._closed = False
        self._repeats: dict[Hashable, list[Action]] = {}
        # Calls share the plan's memory, and run without the interpreter's lock.
        self._lock = threading.RLock()
        self.space = Side("space", self._name, space, problem, team)
        self.spectrum = Side("spectrum", self._name, spectrum, problem, team)
        self.backend = executor.blueprint.backend.name
        self.engine = executor.blueprint.backend.engine_name

    def forward(self, x: Any, out: Any = None, *, scale: float = 1.0, load: Any = None, store: Any = None) -> Any:
        """Space to spectrum: load, transform, scale, store. `out` may overlap `x`; otherwise `x` is unchanged."""
        return self._transform(False, x, out, scale, load, store)

    def inverse(self, x: Any, out: Any = None, *, scale: float = 1.0, load: Any = None, store: Any = None) -> Any:
        """Spectrum to space, with the same arguments as `forward`."""
        return self._transform(True, x, out, scale, load, store)

    def callback_map(self, load: Any = None, store: Any = None, inverse: bool = False) -> dict[int, DeviceCallbacks]:
        """This rank's callbacks by device, as a transform with these arguments would use them."""
        with self._team.agree(f"callback_map on {self._name}"):
            return self._callback_map(load, store, inverse)

    def explain(self) -> str:
        """The stages, the engine and the transport, and this rank's traffic and memory."""
        return report(self._executor.blueprint)

    @property
    def workspace_bytes(self) -> int:
        """The memory that this rank needs beside the caller's arrays."""
        return self._executor.blueprint.workspace_bytes

    @property
    def timings(self) -> dict[str, float]:
        """The seconds that this rank spent in each phase of the last transform."""
        return self._executor.timings()

    def close(self) -> None:
        """Frees the plan's memory. Results stay valid."""
        with self._lock:
            self._closed = True
            self._repeats.clear()
            self._executor.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _sides(self, inverse: bool) -> tuple[Side, Side]:
        return (self.spectrum, self.space) if inverse else (self.space, self.spectrum)

    def _callback_map(self, load: Any, store: Any, inverse: bool) -> dict[int, DeviceCallbacks]:
        source, target = self._sides(inverse)
        return callback_map(load, store, source.placed, target.placed, self._team.rank)

    def _transform(self, inverse: bool, x: Any, out: Any, scale: Any, load: Any, store: Any) -> Any:
        executor, factor = self._executor, scale_from(scale)
        call = f"{'inverse' if inverse else 'forward'} with scale {factor} on {self._name}"
        with self._lock:
            with self._team.agree(call):
                if self._closed:
                    raise DistFFTError("the plan is closed")
                if factor is None:
                    raise DistFFTError(f"scale must be a finite real number, not {scale!r}")
                source, target = self._sides(inverse)
                out = target.empty() if out is None else out
                # Solvers repeat a few calls on the same arrays, where preparing would rival a small transform.
                repeat = load is None and store is None and identity(call, x, out)
                actions = self._repeats.get(repeat)
                if actions is None:
                    outputs = target.outputs("out", out)
                    callbacks = self._callback_map(load, store, inverse)
                    factor *= self._problem.norm_factor(inverse)
                    bindings = bind(source, source.inputs("x", x), target, outputs, callbacks, factor)
                    if executor.allocated:
                        actions = executor.prepare(inverse, bindings, outputs)
                        if repeat and all(binding.array is x or binding.array is out for binding in bindings.values()):
                            self._remember(repeat, actions)
            if actions is None:
                executor.allocate()
                with self._team.agree(call):
                    actions = executor.prepare(inverse, bindings, outputs)
            executor.run(actions)
        return out

    def _remember(self, repeat: Hashable, actions: list[Action]) -> None:
        if len(self._repeats) >= REMEMBERED_CALLS:
            del self._repeats[next(iter(self._repeats))]
        self._repeats[repeat] = actions
