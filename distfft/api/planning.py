"""`distfft.plan`: each rank checks its arguments, all compare them, and each then makes its own part of the plan."""

import math
import warnings
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple

from distfft.api.arguments import NO_AXES, flag_from, problem_from, single_on_wire, threads_from, timeout_from
from distfft.api.backends import candidates, link, number_in_node, select_backend, select_transport
from distfft.api.bricks import Context
from distfft.api.jobs import collective_call
from distfft.api.layouts import (
    DEFAULT,
    LayoutRequest,
    devices_in_use,
    field_layouts,
    layout_request,
    resolve_layouts,
    split_over_devices,
)
from distfft.api.plan import Plan
from distfft.api.side import Side, local_side
from distfft.api.tuning import tuned
from distfft.errors import DistFFTError, LayoutError
from distfft.frameworks import framework_of
from distfft.geometry.dtypes import name_of
from distfft.planner.problem import Problem
from distfft.runtime.specification import Capabilities, Choices, PlanSpec
from distfft.transport import cores
from distfft.transport.communicator import Communicator
from distfft.transport.mpi import mpi
from distfft.transport.network import rate_by_cores

# A plan warns when it has to bring more than this onto a single rank.
QUIET_GATHER_BYTES = 2**26
MOST_DEVICES = 1024
# In bytes per second and core, over TCP.
BUSY_RATE = 4e8


def plan(
    shape: Any,
    dtype: Any,
    *,
    comm: Any = None,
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
    devices: int | None = None,
    workspace: str = "own",
    threads: int | None = None,
    wire: str | None = None,
    tune: bool = False,
    strict: bool = False,
    timeout: float | None = None,
) -> Plan:
    """Plans a transform of an array that is spread over the ranks of a communicator. Collective.

    Args:
        shape: The global shape of the space side.
        dtype: Its type. A complex one means `fftn`, and a real one `rfftn`.
        comm: An mpi4py communicator; `COMM_WORLD` by default. With `NO_MPI`, this process works alone, without MPI.
        axes: The axes to transform; all by default. The others are the batch.
        norm: "backward", "ortho" or "forward", as in NumPy, or "none".
        kinds: For each of `axes`, "fft" (the default), "dct1" to "dct4", or "dst1" to "dst4".
        modes: For each of `axes`, the length of the smaller grid whose wave numbers are kept. "2/3" keeps those with
            3 |k| < n, and two thirds of a cosine or sine axis.
        box: The physical length of each of `axes`, or one for all; 2 pi by default.
        s: For each of `axes`, the length of its transform, at least the shape's. `forward` pads with zeros and
            `inverse` crops. Without `axes`, it stands for the last axes, as in NumPy.
        space: Who holds what: None for slabs or pencils, "any" for the fastest, a `Grid`, this rank's slices, a list
            of its bricks, a side of another plan, or `Fields` of these.
        spectrum: The same for the result. With None, it is cut as `space` is.
        backend: "cpu", "cuda", "rocm", "rocm-native" or "auto".
        engine: Who does the arithmetic: "auto", "generated", or a library: "mkl", "scipy", "cufft" or "rocfft".
        transport: "auto" or "mpi"; on GPUs also "ipc", "host" or "nccl".
        devices: Splits each of this rank's bricks over this many devices.
        workspace: "own", or "caller" for a plan that works in the memory given to `execute`.
        threads: For each rank; by default, the cores that it has to itself.
        wire: "single" sends the messages of a double-precision plan in single precision.
        tune: Whether to time the planner's choices, and remember the winner.
        strict: On "rocm-native", makes it an error if anything but rocFFT would transform, or apply a callback.
        timeout: The seconds that a rank waits for the others before it ends the job.

    Example:
        >>> with distfft.plan((64, 64), np.float64) as fft:
        ...     y = fft.forward(fft.space.scatter(np.ones((64, 64))))
    """
    with collective_call(comm, "plan", timeout) as (communicator, seconds):
        with communicator.check_collectively("plan"):
            timeout_from(timeout)
            threads, narrow = threads_from(threads), single_on_wire(wire)
            tune, strict = flag_from("tune", tune), flag_from("strict", strict)
            if strict and backend != "rocm-native":
                raise DistFFTError(
                    f"strict needs the back end rocm-native, where rocFFT runs its own plan, not {backend!r}"
                )
            problem = problem_from(shape, dtype, axes, norm, kinds, modes, box, s)
            usable = candidates(backend, engine, transport, number_in_node(communicator))
        name = _common_backend(communicator, backend, usable)
        with communicator.check_collectively("plan"):
            chosen, transport = select_backend(name, engine), select_transport(name, transport)
            count = chosen.device_count()
            device = number_in_node(communicator) % count if count else 0
            given = field_layouts(space, spectrum)
            fields = [_requests(problem, *pair, devices, communicator, device) for pair in given or [(space, spectrum)]]
            in_use = devices_in_use(fields, device, count)
            if workspace not in ("own", "caller") or (workspace == "caller" and len(in_use) > 1):
                raise DistFFTError(f'workspace must be "own", or "caller" with one device per rank, not {workspace!r}')
            own_capabilities = chosen.capabilities(in_use, transport, communicator)
        common = _described(problem) | {
            "engine": chosen.engine_name if count else None,  # on a GPU it shapes the schedule
            "transport": transport,
            "workspace": workspace,
            "wire": wire,
            "tune": tune,
            "strict": strict,
            "space": ", ".join(request.kind for request, _ in fields),
            "spectrum": ", ".join(request.kind for _, request in fields),
        }
        gathered = communicator.comm.allgather((common, fields, own_capabilities))
        commons, fields_by_rank, capabilities = zip(*gathered, strict=True)
        _check_same(commons)
        threads = _threads(threads, communicator)
        agreed = _Agreed(
            communicator=communicator,
            problem=problem,
            fields_by_rank=fields_by_rank,
            has_fields=given is not None,
            capabilities=capabilities,
            backend=name,
            engine=engine,
            transport=transport,
            threads=threads,
            borrows=workspace == "caller",
            single_on_wire=narrow,
            strict=strict,
            timeout=seconds,
        )
        if tune:
            key = common, name, chosen.engine_name, fields_by_rank, capabilities, threads
            made = tuned(agreed.build, communicator, key)
        else:
            made = agreed.build(Choices())
        if made._executor.gathers and math.prod(problem.padded_shape) * problem.dtype.itemsize > QUIET_GATHER_BYTES:
            with communicator.check_collectively("plan"):  # a warning may be set to raise
                if communicator.rank == 0:
                    warnings.warn(f"one rank will hold all of {problem.shape}: {made._executor.gathers}", stacklevel=2)
        return made


class _Agreed(NamedTuple):
    """A plan's checked arguments, with every rank's layouts. A faulty layout is thus the same error on each."""

    communicator: Communicator
    problem: Problem
    fields_by_rank: Sequence[Sequence[tuple[LayoutRequest, LayoutRequest]]]
    has_fields: bool
    capabilities: Sequence[Capabilities]  # by rank
    backend: str
    engine: str | None
    transport: str
    threads: int
    borrows: bool
    single_on_wire: bool
    strict: bool
    timeout: float

    def build(self, choices: Choices) -> Plan:
        """Makes this rank's part of the plan. Collective."""
        communicator, rank, node_of = self.communicator, self.communicator.rank, self.communicator.node_of
        backend = select_backend(self.backend, self.engine, self.threads)
        topology, links = link(backend, self.transport, node_of, self.capabilities, self.borrows, choices.sharing)
        devices, resolved = [each.devices for each in self.capabilities], []
        for field in zip(*self.fields_by_rank, strict=True):
            spaces, spectra = zip(*field, strict=True)
            resolved.append(resolve_layouts(self.problem, spaces, spectra, devices, topology, rank, choices.route))
        routes, space_layouts, spectrum_layouts = zip(*resolved, strict=True)
        spec = PlanSpec(
            self.problem,
            routes,
            topology,
            rank,
            backend,
            links,
            node_of,
            borrows=self.borrows,
            single_on_wire=self.single_on_wire,
            choices=choices,
            strict=self.strict,
        )
        if spec.delivery.chunks > 1 and not choices.chunks and not backend.dense:
            spec = replace(spec, overlap_pays=_overlap_pays(communicator, self.threads))
        communicator.plans_made += 1
        name = f"plan {communicator.plans_made}"
        context = Context(name, spec, communicator, self.capabilities[rank], self.timeout, shells={})
        return Plan(context, list(space_layouts), list(spectrum_layouts), self.has_fields)


def _common_backend(communicator: Communicator, asked: str, usable: Sequence[str]) -> str:
    """Returns the best of this rank's usable back ends that all ranks can use. Collective."""
    asked_by_rank, usable_by_rank = zip(*communicator.comm.allgather(({"backend": asked}, usable)), strict=True)
    _check_same(asked_by_rank)
    return next((each for each in usable if all(each in others for others in usable_by_rank)), "cpu")


def _described(problem: Problem) -> dict[str, Any]:
    """Returns the problem by the names of `plan`'s arguments."""
    return {
        "shape": problem.shape,
        "dtype": name_of(problem.stored(problem.dtype)),
        "axes": problem.axes,
        "norm": problem.norm,
        "kinds": problem.kinds,
        "s": problem.s,
        "modes": problem.modes,
        "box": problem.box,
    }


def _overlap_pays(communicator: Communicator, threads: int) -> bool:
    """Whether to send in chunks, which only cost where the cores are busy moving the messages. Collective."""
    rate = rate_by_cores(communicator)
    cores = communicator.comm.allreduce(threads * communicator.node.size, mpi().MAX)
    return rate / cores < BUSY_RATE


def _threads(wanted: int | None, communicator: Communicator) -> int:
    """Returns this rank's number of threads. Collective.

    In part of a job the default is one, since the other ranks cannot be asked and may be on the same cores.
    """
    mine = cores.bound_cpus()
    node = communicator.node.allgather(mine)
    return wanted or (cores.own_cores(mine, node) if communicator.is_whole_job else 1)


def _requests(
    problem: Problem, space: Any, spectrum: Any, devices: Any, communicator: Communicator, device: int
) -> tuple[LayoutRequest, LayoutRequest]:
    if devices is not None and not (isinstance(devices, Integral) and 1 <= int(devices) <= MOST_DEVICES):
        raise LayoutError(f"devices must be a number from 1 to {MOST_DEVICES}, not {devices!r}")
    requests = []
    for name, given, shape in ("space", space, problem.shape), ("spectrum", spectrum, problem.spectrum_shape):
        request = layout_request(name, given, shape, communicator.size, device)
        if devices and (name, request.kind) != ("spectrum", DEFAULT):
            request = split_over_devices(
                request, given, int(devices), problem, shape, communicator.size, communicator.rank
            )
        requests.append(request)
    return requests[0], requests[1]


def _check_same(commons: Sequence[Mapping[str, Any]]) -> None:
    for name, first in commons[0].items():
        for rank, common in enumerate(commons):
            if common[name] != first:
                kind = LayoutError if name in ("space", "spectrum") else DistFFTError
                raise kind(f"ranks disagree on {name}: rank 0 has {first}, but rank {rank} has {common[name]}")


def redistribution(shape: Any, dtype: Any, source: Any, target: Any, **options: Any) -> Plan:
    """Plans the move of an array between two layouts: `forward` goes there, and `inverse` back. Collective.

    Args:
        shape: The global shape.
        dtype: The array's type.
        source: The first layout, as `plan` takes it. It becomes the plan's `space`.
        target: The second, which becomes its `spectrum`.
        **options: Any other arguments of `plan`.
    """
    return plan(shape, dtype, axes=NO_AXES, space=source, spectrum=target, **options)


def redistribute(x: Any, source: Side, target: Any, out: Any = None) -> Any:
    """Moves an array once, from a side of some plan to any layout. Collective.

    Args:
        x: This rank's part.
        source: The side that says how it lies, such as `fft.space`.
        target: The new layout, as `plan` takes it.
        out: Where the result goes; a new array by default.
    """
    if not isinstance(source, Side):
        raise DistFFTError("source must be a plan's side, such as fft.space; distfft.redistribution takes any layout")
    context = local_side(source).context
    options = {"comm": source.comm, "backend": context.spec.backend.name, "timeout": context.timeout}
    move = redistribution(source.shape, source.dtype, source, target, **options)
    with nullcontext() if framework_of(x) else move:  # a gradient needs the plan, which then goes with the graph
        return move.forward(x, out)
