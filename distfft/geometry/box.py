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

    def __and__(self, other: "Box") -> "Box":
        lower = tuple(map(max, self.lower, other.lower))
        return Box(lower, tuple(map(max, lower, map(min, self.upper, other.upper))))

    def __str__(self) -> str:
        return "[" + ", ".join(f"{low}:{high}" for low, high in zip(self.lower, self.upper, strict=True)) + "]"


def with_length(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])
