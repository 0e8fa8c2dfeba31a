"""The half-open box of global indices, from which every brick, segment and message is made."""

import math
import operator
from dataclasses import dataclass

Shape = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Box:
    lower: Shape
    upper: Shape

    @classmethod
    def whole(cls, shape: Shape) -> "Box":
        return cls((0,) * len(shape), shape)

    @property
    def shape(self) -> Shape:
        return tuple(map(operator.sub, self.upper, self.lower))

    @property
    def volume(self) -> int:
        return math.prod(self.shape)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.lower, self.upper))

    def along(self, axis: int, lower: int, upper: int) -> "Box":
        """The same box, but with those bounds along one axis."""
        return Box(with_length(self.lower, axis, lower), with_length(self.upper, axis, upper))

    def resized(self, axis: int, length: int) -> "Box":
        """The same box, but with another length along an axis that it has whole."""
        return Box(self.lower, with_length(self.upper, axis, length))

    def __and__(self, other: "Box") -> "Box":
        lower = tuple(map(max, self.lower, other.lower))
        return Box(lower, tuple(map(max, lower, map(min, self.upper, other.upper))))

    def __str__(self) -> str:
        return "[" + ", ".join(f"{low}:{high}" for low, high in zip(self.lower, self.upper, strict=True)) + "]"


def with_length(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])
