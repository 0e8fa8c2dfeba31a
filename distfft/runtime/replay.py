"""The short way through a call whose arrays are like those of an earlier one.

It takes this call's addresses and expressions, so nothing in it can be stale. It declines what needs a copy or a new
program.
"""

import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from distfft.callbacks.expression import Expression, structure_of
from distfft.recent import recalled
from distfft.runtime.aliasing import Hazard, Pairs
from distfft.runtime.backend import Call, Resources, Restart, Shortcut
from distfft.runtime.memory import address_of, addresses_of, meeting_of, reach_of, unowned

if TYPE_CHECKING:
    from distfft.runtime.executor import Executor, Pause, Prepared, Program


@dataclass(slots=True)
class Packed:
    """A program with the parameters of one call's expressions."""

    program: "Program"
    parameters: Any
    expressions: Sequence[Expression | None]  # which keep their tables alive
    in_place: Pairs


class Replay:
    """Prepares a task's calls on arrays that `Resources.locate` finds alike. It keeps none of them."""

    def __init__(
        self,
        executor: "Executor",
        programs: Mapping[Hashable, "Program"],
        hazards: Sequence[Hazard],
        model: Call,
        given: int,
    ) -> None:
        """The first `given` of the model's arrays are the caller's. Its expressions are the task's own."""
        self._executor, self._resources, self._programs = executor, executor.resources, programs
        self._operands, self._signatures, self._own_expressions = model.operands, model.signatures, model.expressions
        self._own_addresses = addresses_of(model.arrays[given:])
        # By the identities of shared expressions, which each entry keeps.
        self._shared: dict[Hashable, tuple[Packed, object]] = {}
        self._outputs = [number for number in model.outputs if number < given]
        self._written = [(number, *reach_of(model.arrays[number])) for number in self._outputs]
        self._meeting = meeting_of(*model.arrays[:2]) if given == 2 else (0, 0)
        pairs = [(each.source, target, target in each.own_targets) for each in hazards for target in each.targets]
        pairs += [(*pair, False) for pair in itertools.combinations(self._outputs, 2)]
        self._pairs = [
            (one, other, *meeting_of(model.arrays[one], model.arrays[other]), own and _alike(model, one, other))
            for one, other, own in pairs
        ]

    def pack(self, addresses: list[int], expressions: list[Expression | None]) -> Packed | None:
        """Finds the program for these expressions, given where the caller's arrays lie."""
        in_place = self._in_place(addresses + self._own_addresses)
        if known := self._shared.get(key := (in_place, *map(id, expressions))):
            return known[0]
        given, expressions = expressions, expressions + self._own_expressions
        for number, expression in enumerate(expressions):
            if expression and expression.tables and (operand := self._operands[number]):
                if not (usable := self._resources.with_usable_tables(expression, operand)):
                    return None
                expressions[number] = usable
                for table in usable.tables:
                    address, (start, end) = address_of(table), reach_of(table)
                    for output, low, high in self._written:
                        if low - end < address - addresses[output] < high - start:
                            return None
        program = self._programs.get((self._signatures, structure_of(expressions), in_place))
        if not program or in_place is None:
            return None
        packed = Packed(program, parameters_of(self._resources, expressions), expressions, in_place)
        if all(each is None or each.is_shared for each in given):
            recalled(self._shared, key, lambda: (packed, given))
        return packed

    def fits(self, packed: Packed, addresses: list[int]) -> bool:
        """Whether it also serves arrays at these addresses. It must have none of the caller's tables."""
        return not self._pairs or self._in_place(addresses + self._own_addresses) == packed.in_place

    def prepare(self, packed: Packed, arrays: Sequence[Any], addresses: list[int]) -> "Prepared":
        """Does what `Task.prepare` would."""
        closing = self._resources.restage(arrays, self._outputs)
        arguments = self._resources.bind(arrays, addresses + self._own_addresses, packed.parameters)
        return partial(self._executor.run, packed.program, arguments, closing, (arrays, packed), None)

    def restarter(self, packed: Packed, x: Any, out: Any) -> Restart:
        """As `Resources.restarter`, for a call from one array to another with none of the caller's tables."""
        arguments = self._bound(packed, x, out)
        return self._resources.restarter(self._executor, packed.program, arguments, self._outputs)

    def shortcut(self, packed: Packed, x: Any, out: Any, earlier: Shortcut | None) -> Shortcut | None:
        """As `Resources.shortcut`, for a call from one array to another."""
        arguments = self._bound(packed, x, out)
        return self._resources.shortcut(packed.program.runners, arguments, x, out, self._meeting, earlier)

    def _bound(self, packed: Packed, x: Any, out: Any) -> Any:
        return self._resources.bind((), self._resources.locate((x, out))[1] + self._own_addresses, packed.parameters)

    def _in_place(self, addresses: list[int]) -> Pairs | None:
        """Returns the inputs that coincide with their outputs, or None if any arrays overlap otherwise."""
        in_place: Pairs = ()
        for one, other, low, high, may_coincide in self._pairs:
            if low < (distance := addresses[other] - addresses[one]) < high:
                if distance or not may_coincide:
                    return None
                in_place += ((one, other),)
        return in_place


class Pinned:
    """A call without copies, which can run again while its arrays and tables lie where they did.

    It shares the constants of the call's expressions, and keeps none of the caller's memory.
    """

    def __init__(self, executor: "Executor", program: "Program", call: Call, pauses: bool) -> None:
        self._executor, self._resources, self._program, self.pauses = executor, executor.resources, program, pauses
        self._arrays = [None if array is None else unowned(array) for array in call.arrays]
        self._addresses = addresses_of(call.arrays)
        self._uploads = call.uploads  # which keeps a GPU's copies of host arrays alive
        self._expressions = [
            each and Expression(each.nodes, each.constants, list(map(unowned, each.tables)))
            for each in call.expressions
        ]
        self._parameters = parameters_of(self._resources, self._expressions)

    def repack(self, numbers: Iterable[int]) -> None:
        """Takes the constants of these operands afresh."""
        parameters = list(self._parameters)
        for number in numbers:
            parameters[number] = self._resources.pack(self._expressions[number])  # type: ignore[arg-type]
        self._parameters = tuple(parameters)

    def prepare(self, arrays: Sequence[Any], outputs: Sequence[int], pause: "Pause") -> "Prepared":
        """`arrays` are the caller's, and it writes those at the places `outputs`."""
        closing = self._resources.restage(arrays, outputs)
        arguments = self._resources.bind(self._arrays, self._addresses, self._parameters)
        resume = partial(self._resumed, pause) if self.pauses else None
        return partial(self._executor.run, self._program, arguments, closing, arrays, resume)

    def restarter(self, outputs: Sequence[int]) -> Restart:
        """As `Resources.restarter`, with the constants that it has now. It serves only while this is kept."""
        arguments = self._resources.bind(self._arrays, self._addresses, self._parameters)
        return self._resources.restarter(self._executor, self._program, arguments, outputs)

    def _resumed(self, pause: "Pause", stage: int) -> Any:
        pause(stage)
        return self._resources.bind(self._arrays, self._addresses, parameters_of(self._resources, self._expressions))


def parameters_of(resources: Resources, expressions: Sequence[Expression | None]) -> tuple[Any, ...]:
    return tuple([each and resources.pack(each) for each in expressions])


def _alike(call: Call, one: int, other: int) -> bool:
    first, second = call.arrays[one], call.arrays[other]
    return (first.strides, first.dtype) == (second.strides, second.dtype)
