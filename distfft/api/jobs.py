"""What concerns a job rather than a plan: its communicator, failing together, and planning without one."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from distfft.api.arguments import positive, problem_from, single_on_wire, threads_from, timeout_from
from distfft.api.backends import candidates, link, select_backend, select_transport
from distfft.api.layouts import LayoutRequest, devices_in_use, layout_request, resolve_layouts
from distfft.errors import DistFFTError, LayoutError
from distfft.geometry.box import Shape
from distfft.runtime.report import Network
from distfft.runtime.specification import Capabilities, PlanSpec
from distfft.transport import mpi
from distfft.transport.aborting import abort_on_uncaught_exceptions
from distfft.transport.communicator import Communicator

MOST_EXPLAINED_RANKS = 2**20


def world() -> Any:
    """Starts MPI if need be, and returns `MPI.COMM_WORLD`. A launcher from another MPI library is refused."""
    comm = mpi.world()
    if comm.size > 1:
        abort_on_uncaught_exceptions()
    return comm


@contextmanager
def collective_call(comm: Any, call: str, timeout: Any) -> Iterator[tuple[Communicator, float]]:
    """Spans a call that may be the communicator's first, and gives the timeout in seconds.

    A bad timeout counts as none here. The call's first check should refuse it, as it does any other argument.
    """
    seconds = math.inf
    with suppress(DistFFTError):
        seconds = timeout_from(timeout)
    communicator = Communicator.of(comm, seconds)
    with communicator.call(call, seconds):
        yield communicator, seconds


@contextmanager
def together(comm: Any = None) -> Iterator[None]:
    """Collective. An exception in the block on any rank is raised as a `DistFFTError` on all.

    The block itself must not communicate. An exit, Ctrl-C, or a signal handler's exception stays what it is on its
    own rank.

    Args:
        comm: An mpi4py communicator; `COMM_WORLD` by default.
    """
    with collective_call(comm, "together", None) as (communicator, _), communicator.check_collectively("together"):
        timeout_from(None)
        yield


def explain(
    shape: Any,
    dtype: Any,
    *,
    ranks: int,
    ranks_per_node: int | None = None,
    axes: Any = None,
    norm: str | None = "backward",
    kinds: Any = None,
    modes: Any = None,
    box: Any = None,
    s: Any = None,
    space: Any = None,
    spectrum: Any = None,
    backend: str = "cpu",
    engine: str | None = None,
    transport: str | None = None,
    threads: int | None = None,
    wire: str | None = None,
    bandwidth: float = 12.5e9,
    latency: float = 2e-6,
) -> str:
    """What rank 0's `plan(...).explain()` would say in a job of `ranks`, without MPI and without allocating.

    Bricks are given as a mapping from each rank that has some to its list of them. The time is predicted from
    each node's `bandwidth` in bytes per second, and the `latency` of a message in seconds.
    """
    per_node = ranks if ranks_per_node is None else ranks_per_node
    if not all(isinstance(count, int) and 1 <= count <= MOST_EXPLAINED_RANKS for count in (ranks, per_node)):
        raise DistFFTError(
            f"ranks and ranks per node must be from 1 to {MOST_EXPLAINED_RANKS}, not {ranks} and {per_node}"
        )
    problem = problem_from(shape, dtype, axes, norm, kinds, modes, box, s)
    name = candidates(backend, engine, transport)[0]
    chosen = select_backend(name, engine, threads_from(threads) or 1, offline=True)
    transport = select_transport(name, transport)
    network = Network(positive("bandwidth", bandwidth), 0.0 if latency == 0 else positive("latency", latency))
    spaces = _requests("space", space, problem.shape, ranks)
    spectra = _requests("spectrum", spectrum, problem.spectrum_shape, ranks)
    # A job that is not running may have any number of GPUs, and its MPI is taken to know of them.
    count = (
        MOST_EXPLAINED_RANKS if name != "cpu" and any(isinstance(side, Mapping) for side in (space, spectrum)) else None
    )
    in_use = [devices_in_use([pair], 0, count) for pair in zip(spaces, spectra, strict=True)]
    node_of = np.arange(ranks) // per_node
    topology, links = link(chosen, transport, node_of, [Capabilities(own, gpu_aware_mpi=True) for own in in_use])
    route, _, _ = resolve_layouts(problem, spaces, spectra, in_use, topology, 0)
    spec = PlanSpec(problem, (route,), topology, 0, chosen, links, node_of, single_on_wire=single_on_wire(wire))
    return chosen.explain(spec, network)


def _requests(name: str, given: Any, shape: Shape, ranks: int) -> list[LayoutRequest]:
    if not isinstance(given, Mapping):
        return [layout_request(name, given, shape, ranks)] * ranks
    if not all(rank in range(ranks) for rank in given):
        raise LayoutError(f"the {name} bricks need {max(given) + 1} ranks, but there are {ranks}")
    return [layout_request(name, given.get(rank, []), shape, ranks) for rank in range(ranks)]
