"""What a back end provides: `Backend` for planning and arrays, and `Resources` for running one plan's steps."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from distfft.callbacks.expression import Expression, Node
from distfft.geometry.box import Shape
from distfft.geometry.dtypes import DType
from distfft.geometry.partition import Integers
from distfft.geometry.strides import Order
from distfft.planner.problem import Operation
from distfft.planner.route import Route
from distfft.planner.steps import Operand, Pass, Reduction, Start
from distfft.runtime.memory import Distances
from distfft.transport.communicator import Communicator

if TYPE_CHECKING:
    from distfft.runtime.executor import Executor, Program
    from distfft.runtime.forecast import Network
    from distfft.runtime.specification import Capabilities, Links, PlanSpec

# Runs one step, given what `Resources.bind` made of a call.
Runner = Callable[[Any], object]
# The type of `Resources.locate`.
Locate = Callable[[Sequence[Any]], tuple[Hashable, list[int]]]
# Gives an array's address and then its layout, or None unless kernels may use it as it is.
Describe = Callable[[Any], Any]
# Runs a call again on the same memory, given the caller's arrays, or none if its results are new. Returns whether it
# could; if not, it has done nothing.
Restart = Callable[[Sequence[Any]], bool]
# What runs after a call's last step.
Closing = Sequence[Callable[[], object]]


def nowhere(arrays: Sequence[Any]) -> tuple[Hashable, list[int]]:
    """A `Locate` for calls that are never replayed."""
    return None, []


class Describers(dict[type, Describe]):
    """The `Describe` for each type of array. `find` gives it when that type first comes."""

    def __init__(self, find: Callable[[type], Describe], known: Mapping[type, Describe]) -> None:
        super().__init__(known)
        self._find = find

    def __missing__(self, kind: type) -> Describe:
        return self.setdefault(kind, self._find(kind))


def undescribed(array: Any) -> None:
    """The `Describe` for a type that kernels cannot use."""


class Call:
    """One call's arrays and expressions, by the numbers of their operands. Either may be None."""

    __slots__ = ("arrays", "closing", "expressions", "has_copies", "operands", "outputs", "signatures", "uploads")

    def __init__(
        self,
        operands: Sequence[Operand | None],
        outputs: Sequence[int],
        arrays: list[Any],
        signatures: Hashable,
        expressions: list[Expression | None],
    ) -> None:
        self.operands, self.outputs, self.arrays, self.expressions = operands, outputs, arrays, expressions
        self.signatures = signatures  # of the arrays, or None once one has been replaced
        self.uploads: list[Any] = []  # a GPU's copies of small host tables
        self.has_copies = False  # of any other tables, or of arrays
        self.closing: list[Callable[[], object]] = []  # runs after the last step

    def replace(self, number: int, array: Any) -> None:
        self.arrays[number], self.signatures, self.has_copies = array, None, True


class BoundMap(NamedTuple):
    """A map that has an expression: its operand's number, and its nodes in terms of the pass's own indices."""

    number: int
    nodes: tuple[Node, ...]
    given: Expression  # that of the first call; later ones have the same strides and corners
    loads: int = 0
    stores: int = 0
    reductions: tuple[Reduction, ...] = ()


class BoundPass(NamedTuple):
    """A pass with all that its code may depend on.

    Of the arrays, that is only what `Backend.signature` covers. One whose type is not its port's is converted.
    A C++ callback is the first or last map, and does the loading or storing itself.
    """

    step: Pass
    body: tuple[Operation | BoundMap, ...]
    numbers: Mapping[Operand, int]
    arrays: Sequence[Any]
    in_place: bool  # each line of some output is stored where an input had it


class Shortcut(Protocol):
    """Runs whole calls of a lone worker from one array to another, in the back end's quickest way."""

    @property
    def stamps(self) -> Sequence[float]:
        """The times round the steps of its last call."""

    @property
    def run(self) -> Callable[..., bool]:
        """Takes `x` and `out`, and returns whether it could. If not, it has changed nothing.

        Each operand's parameters may follow, as `Resources.pack` gives them, or None for the first call's.
        """


class Backend(Protocol):
    """A kind of hardware, with the choices that were made for a plan."""

    name: str
    engine_name: str
    # Whether stage buffers keep C order without padding.
    dense: bool
    threads: int  # of the host, that share a pass
    describers: Describers

    def capabilities(self, devices: tuple[int, ...], transport: str, communicator: Communicator) -> "Capabilities":
        """Finds what this rank brings to a plan, and raises if that will not do. Local."""

    def links(self, transport: str, node_of: Integers, ranks: Sequence["Capabilities"], why_unshared: str) -> "Links":
        """Says how data gets between workers. It may add a reason of its own why they share no memory."""

    def executor(self, spec: "PlanSpec", communicator: Communicator, own: "Capabilities") -> "Executor":
        """Returns what runs the plan on this rank. Collective."""

    def explain(self, spec: "PlanSpec", network: "Network") -> str:
        """Describes a plan for a job that is not running."""

    def stages(self, route: Route, spec: "PlanSpec") -> Route:
        """Regroups a route into the passes that suit the hardware."""

    def fuses(self, step: Pass) -> bool:
        """Whether it can run a pass with other than one value in flight, or with maps that load, store or reduce."""

    def scratch_bytes(self, step: Pass) -> int:
        """The memory that a pass needs beside the arenas. Allocates nothing."""

    def usual_seconds(self, step: Pass) -> float:
        """What the pass takes on the hardware that distfft was measured on."""

    def fusion(self, passes: Sequence[Pass], stages: int) -> str:
        """Says how callbacks are applied in these forward passes."""

    def device_count(self) -> int | None:
        """The number of GPUs, or None where device numbers are only labels."""

    def empty(self, shape: Shape, dtype: DType, order: Order, device: int) -> Any:
        """Allocates an array where this back end computes."""

    def adopt(self, given: Any) -> Any:
        """Returns a DeviceArray if `given` is on one of this back end's GPUs, and otherwise `given` itself."""

    def signature(self, array: Any) -> Hashable:
        """All that checks and programs depend on in a host or device array: its type and layout, not its address."""

    def release(self) -> None:
        """Frees the arrays that were kept for later results."""


class Resources(Protocol):
    """One schedule's memory and transport on this rank."""

    spec: "PlanSpec"  # may be replaced until `allocate` has returned

    def allocate(self) -> None:
        """Takes the plan's memory and opens its transport. Collective."""

    def borrow(self, workspace: Any) -> None:
        """Makes later calls work in these aligned bytes of the caller's."""

    def stage(self, call: Call) -> None:
        """Replaces the arrays and tables that kernels cannot use where they lie."""

    def locate(self, arrays: Sequence[Any]) -> tuple[Hashable, list[int]]:
        """Returns all that checks and programs depend on in arrays as the caller gave them, and their addresses.

        The first is None unless all are of a kind that kernels may use as it is. It never raises.
        """

    def restage(self, arrays: Sequence[Any], outputs: Sequence[int]) -> Closing:
        """A quicker `stage` for located arrays that need no replacing."""

    def restarter(self, executor: "Executor", program: "Program", arguments: Any, outputs: Sequence[int]) -> Restart:
        """Returns the quickest way to run a lone worker's call again. It must need neither copies nor pauses."""

    def with_usable_tables(self, expression: Expression, operand: Operand) -> Expression | None:
        """The same for an expression's tables. Returns None if they need `stage`."""

    def compile(self, bound: BoundPass) -> Runner:
        """Builds a pass. The result must keep neither the arrays nor their addresses."""

    def link(self, passes: Sequence[Pass], runners: Sequence[Runner]) -> Runner | None:
        """Returns one runner for a worker's consecutive passes, or None if each runs on its own."""

    def pack(self, expression: Expression) -> Any:
        """Returns its parameters: the constants, and where the tables lie."""

    def bind(self, arrays: Sequence[Any], addresses: list[int], parameters: tuple[Any, ...]) -> Any:
        """Returns the runners' arguments. Nothing after it may fail before data moves."""

    def shortcut(
        self, runners: Sequence[Any], arguments: Any, x: Any, out: Any, meeting: Distances, earlier: Shortcut | None
    ) -> Shortcut | None:
        """Returns one for arrays like these two and for those that `earlier` serves, or None if it cannot.

        They must coincide if these do, and otherwise lie apart.
        """

    def start(self, step: Start) -> None:
        """Posts a round of messages."""

    def wait(self, step: Start) -> None:
        """Completes a round of messages."""

    def barrier(self) -> None:
        """Waits until the workers that share this rank's memory have finished their earlier passes."""

    def timings(self) -> dict[str, float]:
        """The seconds of those phases of the last call that the host's clock does not show."""

    def synchronize(self) -> None:
        """Waits for the work that has been issued."""

    def release(self) -> None:
        """Frees the memory."""
