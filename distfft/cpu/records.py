"""The records through which Python describes a pass to the generated code. Every field is a 64-bit integer.

A job is a list of items, which threads share out. An item is a run of tasks. A task takes a rectangle of lines, one
tile at a time, through a chain of steps. No record holds an address that changes between calls: those are in the
call's arguments, and records name them by number.
"""

from typing import NamedTuple

from distfft.cpu.ir import I64, POINTER, Function, Type, Value

# The numbers of the arguments. An array's address and its expression's parameters follow for each operand.
NULL, WORKSPACE, SCRATCH, FIRST_OPERAND = range(4)
# Stands for the scratch memory of the thread that runs the task.
OWN_SCRATCH = -1
# Just before its slots, each thread keeps the address of the arguments, that of its item's totals, and a bin for the
# results that are dropped.
HEADER_BYTES, ARGUMENTS_PLACE, TOTALS_PLACE, BIN_PLACE = 192, -64, -56, -192
# The offset of an element that is not in the array. It is loaded from the zero slots, or stored in the bin.
GAP = 2**62


def _record(names: str) -> dict[str, int]:
    return {name: 8 * place for place, name in enumerate(names.split())}


# A place that moves with the tile: argument `base`, plus the task's word at `column`, plus so much per lane and row.
LOCATOR = _record("base column lane_stride row_stride")
# `full` and `partial` are the kernels for tiles with and without all of their lanes. Locators of indices follow.
STEP = _record(
    "next full partial count row_lanes constants twiddles twiddles_stride twiddle_ratios indices totals_offset "
    "parameters parameters_offset scale scale_offset "
    + " ".join(
        f"{name}_table " + " ".join(f"{name}_{word}" for word in LOCATOR)
        for name in ("reader", "writer", "next_input", "next_output")
    )
)
# The words that locators refer to follow.
TASK = _record("size steps lanes tile_lanes vector_lanes rows")
# Item i is the tasks from address `starts[i]` up to `starts[i + 1]`. Offsets are in the scratch memory.
JOB = _record("next starts first last threads scratch_offset scratch_stride totals totals_stride")

KERNEL_PARAMETERS = (POINTER, POINTER, POINTER, I64, I64, I64)


def filled(record: dict[str, int], **values: int) -> list[int]:
    """A record's words. Those that are not named are zero."""
    words = [0] * len(record)
    for name, value in values.items():
        words[record[name] // 8] = value
    return words


def field(pointer: Value, record: dict[str, int], name: str, type: Type = I64) -> Value:
    """Emits the load of a field that does not change while the function runs."""
    return (pointer + record[name]).load(type, constant=True)


class Frame(NamedTuple):
    """A kernel's function and its parameters, in which it finds the places of one tile."""

    function: Function
    step: Value
    task: Value
    scratch: Value
    lane: Value  # the first of the tile, within the task
    row: Value
    valid: Value  # how many lanes hold lines

    def following(self) -> "Frame":
        """That of the next tile, which may begin the next row."""
        lane = self.lane + field(self.task, TASK, "tile_lanes")
        wraps = lane >= field(self.step, STEP, "row_lanes")
        return self._replace(lane=wraps.select(0, lane), row=wraps.select(self.row + 1, self.row))

    def address(self, name: str) -> Value:
        locator = self.step + STEP[f"{name}_base"]
        return self._argument(field(locator, LOCATOR, "base")) + self._offset(locator)

    def lane_stride(self, name: str) -> Value:
        return field(self.step, STEP, f"{name}_lane_stride")

    def first_index(self, place: int) -> Value:
        return self._offset(self._index_locator(place))

    def index_stride(self, place: int) -> Value:
        return field(self._index_locator(place), LOCATOR, "lane_stride")

    def parameters(self, name: str) -> Value:
        return self._argument(field(self.step, STEP, name)) + field(self.step, STEP, f"{name}_offset")

    def totals(self) -> Value:
        return (self.scratch + TOTALS_PLACE).load(POINTER) + field(self.step, STEP, "totals_offset")

    def _index_locator(self, place: int) -> Value:
        return self.step + 8 * (len(STEP) + place * len(LOCATOR))

    def _argument(self, number: Value) -> Value:
        arguments = (self.scratch + ARGUMENTS_PLACE).load(POINTER, constant=True)
        given = (arguments + self.function.intrinsic("smax", number, number.like(0)) * 8).load(POINTER, constant=True)
        return (number < 0).select(self.scratch, given)

    def _offset(self, locator: Value) -> Value:
        column, per_lane, per_row = (field(locator, LOCATOR, name) for name in ("column", "lane_stride", "row_stride"))
        return (self.task + column).load(I64, constant=True) + self.lane * per_lane + self.row * per_row
