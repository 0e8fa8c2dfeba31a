"""One launch of a generated kernel, described without a device: its source, its grid and its fixed arguments."""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from distfft.callbacks.expression import CppCode, index_axes
from distfft.codegen.cpp import declaration, definition, header
from distfft.geometry.strides import round_up
from distfft.gpu.ends import End
from distfft.gpu.kernels.expressions import SLOT_BYTES, function_source

# Threads are numbered in 31 bits, and a tiled copy rounds two extents up.
MOST_ITEMS = 2**30
# Of one multiprocessor.
REGISTERS, MOST_SHARED_BYTES = 2**16, 224 * 1024
# More would leave the L1 cache too small for the loads under way. Each block takes a little beside its own.
ROOMY_SHARED_BYTES, RESERVED_SHARED_BYTES = 196 * 1024, 1024


class Digit(NamedTuple):
    """A digit of a thread's number, fastest first. Each unit of it moves along `axis` by a step at either end."""

    axis: int
    radix: int
    source_step: int = 1
    target_step: int = 1

    def packed(self) -> bytes:
        shift = (self.radix - 1).bit_length()
        multiplier = 2**32 * (2**shift - self.radix) // self.radix + 1
        return struct.pack("6I", self.radix, multiplier, shift, self.source_step, self.target_step, 0)


@dataclass(frozen=True, eq=False)
class Launch:
    body: str  # without the common header; for lines, also without an entry point
    source: End
    target: End
    axes: tuple[int, ...]  # the array's axes that the kernel walks, in its own order
    digits: tuple[Digit, ...]
    count: int
    blocks: int
    threads: int
    shared_bytes: int = 0
    lines_per_block: int = 0
    registers: int = 0  # that a thread should get by with
    twiddles: NDArray[Any] | None = None  # or a copy's picks

    @property
    def code(self) -> str:
        if not self.lines_per_block:
            return _complete(self.body, [self])
        return entry_source({"only": self})

    def fixed_arguments(self, source_pieces: int, target_pieces: int, twiddles: int) -> bytes:
        """`Arguments` in frame.hpp, after the two addresses."""
        words = [source_pieces, target_pieces, twiddles, self.count]
        for values in self.source.main.strides, self.target.main.strides, self.source.box.shape:
            words += [values[axis] for axis in self.axes]
        words += self.source.box.lower[: _indexed_axes(self.source, self.target)]
        packed = struct.pack(f"{len(words)}q", *words) + b"".join(digit.packed() for digit in self.digits)
        return packed.ljust(round_up(len(packed), SLOT_BYTES), b"\0")


def most_threads(registers: int) -> int:
    """On a multiprocessor. Each of its quarters holds whole warps, with registers in eights."""
    return min(1024, REGISTERS // round_up(registers, 8) // 128 * 128)


def _bounds(launches: Sequence[Launch]) -> dict[str, int]:
    """Left alone, the compiler takes so many registers that only one block fits on a multiprocessor."""
    threads = round_up(launches[0].threads, 32)
    by_registers = most_threads(max(each.registers for each in launches)) // threads
    if any(code.source is None for code in _cpp_callbacks(launches)):
        by_registers = 1  # a function that is called by pointer may take any number
    by_memory = MOST_SHARED_BYTES // max(each.shared_bytes for each in launches)
    return {
        "THREADS_PER_BLOCK": launches[0].threads,
        "LEAST_BLOCKS": max(1, min(by_registers, by_memory, 16)),
    }


def entry_source(launches: Mapping[str, Launch]) -> str:
    parts = list(launches.values())
    namespaces = [f"namespace {name} {{\n{each.body}\n}}" for name, each in launches.items()]
    return _complete(
        "\n".join([*namespaces, *defined(_bounds(parts) | {"SWEEPS": len(parts)}), header("gpu/kernels/entry")]), parts
    )


def _cpp_callbacks(launches: Sequence[Launch]) -> list[CppCode]:
    return [node.code for each in launches for node in each.source.nodes + each.target.nodes if node.code]


def _complete(kernel: str, launches: Sequence[Launch]) -> str:
    codes = _cpp_callbacks(launches)
    tail = [header("codegen/prelude"), *map(definition, codes)] if codes else []
    return "\n".join([header("codegen/numerics"), *(f"{declaration(code)};" for code in codes), kernel, *tail])


def defined(settings: Mapping[str, object]) -> list[str]:
    return [f"#define {name} {int(value) if isinstance(value, bool) else value}" for name, value in settings.items()]


def kernel_source(
    body: str,
    source: End,
    target: End,
    axes: Sequence[int],
    digits: Sequence[Digit],
    settings: Mapping[str, object],
) -> str:
    """Returns the body with its settings and maps. Extents are arguments, so one kernel serves many boxes."""
    place_of = {axis: place for place, axis in enumerate(axes)}
    settings = {"AXES": len(axes), "DIGITS": len(digits), "ARRAY_AXES": _indexed_axes(source, target), **settings}
    digit_places = ", ".join(str(place_of[digit.axis]) for digit in digits)
    parts = [
        *defined(settings),
        f"typedef {source.dtype.name} Stored;\ntypedef {target.dtype.name} Result;",
        f"INLINE constexpr int axis_of_digit(int d) {{ constexpr int axes[] = {{{digit_places}}}; return axes[d]; }}",
        *(function_source(name, end.nodes, end.dtype, place_of) for name, end in (("load", source), ("store", target))),
        header("gpu/kernels/frame"),
        body,
        *(f"#undef {name}" for name in settings),
    ]
    return "\n".join(parts)


def _indexed_axes(source: End, target: End) -> int:
    return 1 + max(index_axes(source.nodes) | index_axes(target.nodes), default=0)
