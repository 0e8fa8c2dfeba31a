"""Several arrays of one shape in one plan, each with its own bricks."""

from collections.abc import Callable, Sequence
from typing import Any

from distfft.api.arrays import check_disjoint
from distfft.api.side import Held, Side, callers_arrays
from distfft.errors import DistFFTError
from distfft.geometry.box import Shape


class Fields:
    """A layout for each field, as `space` or `spectrum`."""

    def __init__(self, *layouts: Any) -> None:
        self.layouts = layouts


class FieldSides:
    """A `Side` for each field. Whatever a `Side` takes or gives, this does as a list with an entry per field."""

    def __init__(self, fields: Sequence[Side], agree: Callable[[str], Any]) -> None:
        self.fields, self._check_collectively = list(fields), agree
        self.comm = fields[0].comm
        self.name, self.shape, self.dtype = fields[0].name, fields[0].shape, fields[0].dtype

    def __repr__(self) -> str:
        return repr(self.fields)

    @property
    def bricks(self) -> list[Any]:
        return [field.bricks for field in self.fields]

    @property
    def slices(self) -> list[Any]:
        return [field.slices for field in self.fields]

    @property
    def uids(self) -> list[Any]:
        return [field.uids for field in self.fields]

    def clipped(self, upper: Shape) -> "FieldSides":
        return FieldSides([field.clipped(upper) for field in self.fields], self._check_collectively)

    def as_output(self) -> "FieldSides":
        return FieldSides([field.as_output() for field in self.fields], self._check_collectively)

    def empty(self) -> list[Any]:
        return [field.empty() for field in self.fields]

    def indices(self) -> list[Any]:
        return [field.indices() for field in self.fields]

    def frequencies(self) -> list[Any]:
        return [field.frequencies() for field in self.fields]

    def scatter(self, wholes: Any) -> list[Any]:
        with self._check_collectively("scatter"):
            given = [None] * len(self.fields) if wholes is None else self._per_field("the whole arrays", wholes)
        return [field.scatter(whole) for field, whole in zip(self.fields, given, strict=True)]

    def gather(self, local: Any) -> list[Any] | None:
        with self._check_collectively("gather"):
            given = self._per_field("the local arrays", local)
        wholes = [field.gather(each) for field, each in zip(self.fields, given, strict=True)]
        return None if wholes[0] is None else wholes

    def inputs(self, name: str, given: Any, raw: Sequence[int] = ()) -> list[Held]:
        pairs = enumerate(zip(self.fields, self._per_field(name, given), strict=True))
        return [held for number, (field, each) in pairs for held in field.inputs(f"{name}[{number}]", each, raw)]

    def outputs(self, name: str, given: Any) -> list[Held]:
        pairs = enumerate(zip(self.fields, self._per_field(name, given), strict=True))
        outputs = [held for number, (field, each) in pairs for held in field.outputs(f"{name}[{number}]", each)]
        check_disjoint(f"{name}, over all fields,", callers_arrays(outputs))
        return outputs

    def _per_field(self, name: str, given: Any) -> Sequence[Any]:
        if not isinstance(given, list | tuple) or len(given) != len(self.fields):
            raise DistFFTError(f"{name} must be a list with an entry for each of {len(self.fields)} fields")
        return given


Sides = Side | FieldSides
