"""Plans for a job that is not running."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np

from distfft.api.arguments import positive, problem_from, single_on_wire, threads_from
from distfft.api.backends import candidates, link, select_backend, select_transport
from distfft.api.layouts import Fields, LayoutRequest, devices_in_use, layout_request, resolve_layouts
from distfft.errors import DistFFTError, LayoutError
from distfft.geometry.box import Shape
from distfft.runtime.forecast import Network
from distfft.runtime.specification import Capabilities, PlanSpec

MOST_EXPLAINED_RANKS = 2**20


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
    """Returns what rank 0's `plan(...).explain()` would say in another job. It starts no MPI and allocates nothing.

    Args:
        shape: As for `plan`.
        dtype: As for `plan`.
        ranks: The number of ranks in that job, up to 2^20.
        ranks_per_node: How many share a node; all by default.
        axes: As for `plan`.
        norm: As for `plan`.
        kinds: As for `plan`.
        modes: As for `plan`.
        box: As for `plan`.
        s: As for `plan`.
        space: None, "any", a `Grid`, or a mapping from each rank that has bricks to its list of them.
        spectrum: The same for the result.
        backend: As for `plan`. It needs no GPU.
        engine: As for `plan`.
        transport: As for `plan`.
        threads: For each rank; one by default.
        wire: As for `plan`.
        bandwidth: Each node's, in bytes per second, for predicting the time.
        latency: A message's, in seconds, for the same.
    """
    per_node = ranks if ranks_per_node is None else ranks_per_node
    if not all(isinstance(count, Integral) and 1 <= int(count) <= MOST_EXPLAINED_RANKS for count in (ranks, per_node)):
        raise DistFFTError(
            f"ranks and ranks per node must be from 1 to {MOST_EXPLAINED_RANKS}, not {ranks!r} and {per_node!r}"
        )
    ranks = int(ranks)
    problem = problem_from(shape, dtype, axes, norm, kinds, modes, box, s)
    name = candidates(backend, engine, transport)[0]
    chosen = select_backend(name, engine, threads_from(threads) or 1, offline=True)
    transport = select_transport(name, transport)
    network = Network(positive("bandwidth", bandwidth), 0.0 if latency == 0 else positive("latency", latency))
    spaces = _requests("space", space, problem.shape, ranks)
    spectra = _requests("spectrum", spectrum, problem.spectrum_shape, ranks)
    # A job that is not running may have any number of GPUs, and its MPI is taken to know of them.
    has_bricks = isinstance(space, Mapping) or isinstance(spectrum, Mapping)
    count = MOST_EXPLAINED_RANKS if name != "cpu" and has_bricks else None
    in_use = [devices_in_use([pair], 0, count) for pair in zip(spaces, spectra, strict=True)]
    node_of = np.arange(ranks) // per_node
    topology, links = link(chosen, transport, node_of, [Capabilities(own, gpu_aware_mpi=True) for own in in_use])
    route, _, _ = resolve_layouts(problem, spaces, spectra, in_use, topology, 0)
    spec = PlanSpec(problem, (route,), topology, 0, chosen, links, node_of, single_on_wire=single_on_wire(wire))
    return chosen.explain(spec, network)


def _requests(name: str, given: Any, shape: Shape, ranks: int) -> list[LayoutRequest]:
    if isinstance(given, Fields):
        raise LayoutError("explain takes the layout of one field, not Fields")
    if not isinstance(given, Mapping):
        return [layout_request(name, given, shape, ranks)] * ranks
    if not all(isinstance(rank, Integral) and int(rank) >= 0 for rank in given):
        raise LayoutError(f"the keys of the {name} bricks must be ranks, not {list(given)}")
    if max(given, default=0) >= ranks:
        raise LayoutError(f"the {name} bricks need {max(given) + 1} ranks, but there are {ranks}")
    return [layout_request(name, given.get(rank, []), shape, ranks) for rank in range(ranks)]
