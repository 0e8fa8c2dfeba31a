"""What is to be computed, and on what machine, as data."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from distfft.geometry.box import Shape, with_length
from distfft.geometry.elements import DType, in_half
from distfft.geometry.partition import Integers

NORMS = ("backward", "ortho", "forward", "none")


@dataclass(frozen=True)
class Operation:
    """A one-dimensional transform of every line along `axis`, never normalised."""

    axis: int
    kind: Literal["fft", "rfft"]
    length_in: int
    length_out: int
    dtype_in: DType
    dtype_out: DType
    inverse: bool = False

    @property
    def length(self) -> int:
        """The logical length, which is that of the space side."""
        return self.length_out if self.inverse else self.length_in

    @property
    def reshapes(self) -> bool:
        return (self.length_in, self.dtype_in) != (self.length_out, self.dtype_out)

    @property
    def line_bytes(self) -> int:
        return max(self.length_in * self.dtype_in.itemsize, self.length_out * self.dtype_out.itemsize)

    def reversed(self) -> "Operation":
        return Operation(
            self.axis, self.kind, self.length_out, self.length_in, self.dtype_out, self.dtype_in, not self.inverse
        )


@dataclass(frozen=True)
class Problem:
    shape: Shape
    dtype: DType
    axes: tuple[int, ...]
    norm: str
    half: bool = False  # the caller's arrays are; `dtype` is what is computed with

    def stored(self, computed: DType) -> DType:
        return in_half(computed) if self.half else computed

    @property
    def halved_axis(self) -> int | None:
        return self.axes[-1] if self.dtype.kind == "f" else None

    @property
    def spectrum_dtype(self) -> DType:
        return np.promote_types(self.dtype, np.complex64)

    @property
    def spectrum_shape(self) -> Shape:
        axis = self.halved_axis
        return self.shape if axis is None else with_length(self.shape, axis, self.shape[axis] // 2 + 1)

    @cached_property
    def operations(self) -> tuple[Operation, ...]:
        """The forward transform: the real axis first, then the others from the fastest in C order."""
        halved, spectral = self.halved_axis, self.spectrum_dtype
        operations = [
            Operation(axis, "fft", self.shape[axis], self.shape[axis], spectral, spectral)
            for axis in sorted(self.axes, reverse=True)
            if axis != halved and self.shape[axis] > 1
        ]
        if halved is not None:
            real = Operation(halved, "rfft", self.shape[halved], self.spectrum_shape[halved], self.dtype, spectral)
            operations.insert(0, real)
        return tuple(operations)

    def norm_factor(self, inverse: bool) -> float:
        points = math.prod(self.shape[axis] for axis in self.axes)
        if self.norm == "ortho":
            return 1 / math.sqrt(points)
        return 1 / points if self.norm == ("backward" if inverse else "forward") else 1.0


@dataclass(frozen=True, eq=False)
class Topology:
    """Boxes are owned by workers. Worker r is rank r, and after those come any further devices of the ranks.

    Workers with the same group number can reach each other's stage memory; the rest need messages.
    """

    group: Integers
    further: tuple[int, ...] = ()  # the rank of each further worker

    @classmethod
    def unshared(cls, ranks: int, further: tuple[int, ...] = ()) -> "Topology":
        return cls(np.arange(ranks + len(further)), further)

    @property
    def workers(self) -> int:
        return len(self.group)

    @property
    def ranks(self) -> int:
        return self.workers - len(self.further)

    def rank_of(self, worker: int) -> int:
        return worker if worker < self.ranks else self.further[worker - self.ranks]

    def workers_of(self, rank: int) -> list[int]:
        return [rank, *(worker for worker, owner in enumerate(self.further, self.ranks) if owner == rank)]

    @cached_property
    def groups(self) -> int:
        return len(np.unique(self.group))

    @cached_property
    def workers_by_group(self) -> Integers:
        return np.argsort(self.group, kind="stable")

    @cached_property
    def members(self) -> dict[int, Integers]:
        names, starts = np.unique(self.group[self.workers_by_group], return_index=True)
        return dict(zip(names.tolist(), np.split(self.workers_by_group, starts[1:]), strict=True))

    @cached_property
    def group_numbers(self) -> dict[int, int]:
        """Without gaps."""
        return {name: number for number, name in enumerate(self.members)}

    @property
    def shares(self) -> bool:
        return self.groups < self.workers
