"""Writes functions in LLVM's text form, with Python's operators and `with` blocks for loops and branches.

llvmlite's own builder takes longer to write a kernel than LLVM takes to load it from the cache, and the text is needed
at every start, as the cache's key.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

_FLOAT_BITS = {"half": 16, "float": 32, "double": 64}


class Type(NamedTuple):
    """A scalar type by its LLVM name, or with `lanes` a vector of it."""

    scalar: str
    lanes: int = 0

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.scalar}>" if self.lanes else self.scalar

    @property
    def is_float(self) -> bool:
        return self.scalar in _FLOAT_BITS

    @property
    def bits(self) -> int:
        """The width of one lane."""
        return _FLOAT_BITS.get(self.scalar) or (64 if self.scalar == "ptr" else int(self.scalar[1:]))

    @property
    def suffix(self) -> str:
        """The type as the name of an intrinsic spells it."""
        scalar = "p0" if self.scalar == "ptr" else f"f{self.bits}" if self.is_float else self.scalar
        return f"v{self.lanes}{scalar}" if self.lanes else scalar

    def of(self, scalar: str) -> "Type":
        """As many lanes of another scalar type."""
        return Type(scalar, self.lanes)

    def times(self, lanes: int) -> "Type":
        """A vector of this scalar type."""
        return Type(self.scalar, lanes)


VOID, POINTER, BOOL, I8, I32, I64, FLOAT, DOUBLE = map(
    Type, ("void", "ptr", "i1", "i8", "i32", "i64", "float", "double")
)


class Value:
    """A register or a constant. Integers are signed, a number stands for a constant, and pointers count bytes."""

    __slots__ = ("function", "name", "type")

    def __init__(self, function: "Function", type: Type, name: str) -> None:
        self.function, self.type, self.name = function, type, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def like(self, other: "Operand") -> "Value":
        """Returns `other` with this value's lanes: a number as a constant of its type, a scalar in every lane."""
        if not isinstance(other, Value):
            return self.function.constant(self.type, other)
        return other.splat(self.type.lanes) if self.type.lanes and not other.type.lanes else other

    def apply(self, instruction: str, other: "Operand", result: str = "") -> "Value":
        """Emits any instruction of two operands, such as `udiv`, or `icmp ult` with the result type `i1`."""
        right = self.like(other)
        left = right.like(self)
        return self.function.emit(left.type.of(result or left.type.scalar), f"{instruction} {left}, {right.name}")

    def _arithmetic(self, name: str, other: "Operand") -> "Value":
        return self.apply(f"f{name}{self.function.float_flags}" if self.type.is_float else name, other)

    def _compare(self, ordered: str, signed: str, other: "Operand") -> "Value":
        return self.apply(f"fcmp {ordered}" if self.type.is_float else f"icmp {signed}", other, "i1")

    def __add__(self, other: "Operand") -> "Value":
        if self.type.scalar != "ptr":
            return self._arithmetic("add", other)
        offset = other if isinstance(other, Value) else self.function.constant(I64, other)
        return self.function.emit(
            POINTER.times(self.type.lanes or offset.type.lanes), f"getelementptr i8, {self}, {offset}"
        )

    def __sub__(self, other: "Operand") -> "Value":
        return self._arithmetic("sub", other)

    def __rsub__(self, other: float) -> "Value":
        return self.like(other) - self

    def __mul__(self, other: "Operand") -> "Value":
        return self._arithmetic("mul", other)

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: "Operand") -> "Value":
        return self._arithmetic("div", other)

    def __neg__(self) -> "Value":
        return self.function.emit(self.type, f"fneg {self}") if self.type.is_float else 0 - self

    def __and__(self, other: "Operand") -> "Value":
        return self.apply("and", other)

    def __or__(self, other: "Operand") -> "Value":
        return self.apply("or", other)

    def __xor__(self, other: "Operand") -> "Value":
        return self.apply("xor", other)

    def __invert__(self) -> "Value":
        return self ^ (1 if self.type.scalar == "i1" else -1)

    def __lshift__(self, other: "Operand") -> "Value":
        return self.apply("shl", other)

    def __rshift__(self, other: "Operand") -> "Value":
        return self.apply("ashr", other)

    def __lt__(self, other: "Operand") -> "Value":
        return self._compare("olt", "slt", other)

    def __le__(self, other: "Operand") -> "Value":
        return self._compare("ole", "sle", other)

    def __gt__(self, other: "Operand") -> "Value":
        return self._compare("ogt", "sgt", other)

    def __ge__(self, other: "Operand") -> "Value":
        return self._compare("oge", "sge", other)

    def equals(self, other: "Operand") -> "Value":
        return self._compare("oeq", "eq", other)

    def select(self, chosen: "Operand", otherwise: "Operand") -> "Value":
        """Returns `chosen` where this condition holds. At least one of the two must be a `Value`."""
        model = self.like(chosen if isinstance(chosen, Value) else otherwise)
        model = otherwise.like(model) if isinstance(otherwise, Value) else model
        return self.function.emit(model.type, f"select {self}, {model.like(chosen)}, {model.like(otherwise)}")

    def convert(self, instruction: str, to: Type) -> "Value":
        """Emits a conversion, such as `sext`, `fptrunc` or `bitcast`."""
        return self if to == self.type else self.function.emit(to, f"{instruction} {self} to {to}")

    def splat(self, lanes: int) -> "Value":
        """Returns a vector with this scalar in every lane."""
        single = self.function.emit(self.type.times(1), f"insertelement {self.type.times(1)} poison, {self}, i32 0")
        return single.shuffle([0] * lanes)

    def shuffle(self, lanes: Iterable[int], second: "Value | None" = None) -> "Value":
        """Picks lanes by number. Those of `second` follow this vector's."""
        picks = [f"i32 {lane}" for lane in lanes]
        operands = f"{self}, {second or f'{self.type} poison'}"
        return self.function.emit(
            self.type.times(len(picks)), f"shufflevector {operands}, <{len(picks)} x i32> <{', '.join(picks)}>"
        )

    def lane(self, number: "Value | int") -> "Value":
        place = number if isinstance(number, Value) else f"i32 {number}"
        return self.function.emit(Type(self.type.scalar), f"extractelement {self}, {place}")

    def with_lane(self, number: "Value | int", scalar: "Value") -> "Value":
        place = number if isinstance(number, Value) else f"i32 {number}"
        return self.function.emit(self.type, f"insertelement {self}, {scalar}, {place}")

    def load(self, type: Type, *, constant: bool = False) -> "Value":
        """Reads at this pointer, which need not be aligned. A `constant` load may be moved out of loops."""
        return self.function.emit(type, f"load {type}, {self}, align 1" + ", !invariant.load !{}" * constant)

    def store(self, value: "Value") -> None:
        self.function.emit(VOID, f"store {value}, {self}, align 1")

    def prefetch(self) -> None:
        """Asks for this pointer's cache line, into the second level. It may point anywhere."""
        self.function.call("llvm.prefetch.p0", VOID, self, *(self.function.constant(I32, flag) for flag in (0, 2, 1)))


Operand = Value | float


def joined(vectors: Sequence[Value]) -> Value:
    """One vector with the lanes of all these, whose number is a power of two."""
    if len(vectors) == 1:
        return vectors[0]
    low, high = joined(vectors[: len(vectors) // 2]), joined(vectors[len(vectors) // 2 :])
    return low.shuffle(range(2 * low.type.lanes), high)


class Variable:
    """A value that changes in a loop or a branch. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._type, self._place = initial.type, initial.function.allocate(initial.type)
        self.set(initial)

    def get(self) -> Value:
        return self._place.load(self._type)

    def set(self, value: Value) -> None:
        self._place.store(value)


class Function:
    """One function being written. `str` gives a whole module, in which it is called `entry`."""

    def __init__(self, parameters: Sequence[Type], *, fuses: bool = False) -> None:
        """With `fuses`, a product and a sum may become one instruction."""
        self.parameters = [Value(self, type, f"%p{number}") for number, type in enumerate(parameters)]
        self.result: Value | None = None  # what it returns
        self.float_flags = " contract" * fuses
        self._declarations: dict[str, str] = {}
        self._allocations: list[str] = []
        self._lines: list[str] = []

    def __str__(self) -> str:
        # Without these attributes, LLVM halves 64-byte vectors on Intel's processors.
        attributes = 'nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512"'
        returned = self.result.type if self.result else VOID
        head = f"define {returned} @entry({', '.join(map(str, self.parameters))}) {attributes} {{"
        body = [*self._allocations, *self._lines, f"ret {self.result or VOID}"]
        return "\n".join([*self._declarations.values(), head, *body, "}"])

    def emit(self, type: Type, instruction: str) -> Value:
        """Appends any instruction, and returns its result."""
        name = f"%v{len(self._lines)}"
        self._lines.append(instruction if type == VOID else f"{name} = {instruction}")
        return Value(self, type, name)

    def allocate(self, type: Type) -> Value:
        """Returns a pointer to room on the stack."""
        name = f"%s{len(self._allocations)}"
        self._allocations.append(f"{name} = alloca {type}")
        return Value(self, POINTER, name)

    def constant(self, type: Type, number: float | Sequence[float]) -> Value:
        """Returns a constant from one number, or from one for each lane."""
        if isinstance(number, Sequence):
            return Value(self, type, f"<{', '.join(f'{type.scalar} {_literal(type, each)}' for each in number)}>")
        literal = _literal(type, number)
        return Value(self, type, f"splat ({type.scalar} {literal})" if type.lanes else literal)

    def call(self, callee: str | Value, result: Type, *arguments: Value) -> Value:
        """Calls a pointer, or by name an intrinsic or a function of the C library."""
        if isinstance(callee, str):
            self._declarations[callee] = f"declare {result} @{callee}({', '.join(str(a.type) for a in arguments)})"
        target = f"@{callee}" if isinstance(callee, str) else callee.name
        return self.emit(result, f"call {result} {target}({', '.join(map(str, arguments))})")

    def intrinsic(self, name: str, *arguments: Value) -> Value:
        """Calls an intrinsic whose result has its first argument's type, such as `sqrt` or `smin`."""
        return self.call(f"llvm.{name}.{arguments[0].type.suffix}", arguments[0].type, *arguments)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        label = f"if{len(self._lines)}"
        self._lines += [f"br {condition}, label %{label}, label %{label}.end", f"{label}:"]
        yield
        self._lines += [f"br label %{label}.end", f"{label}.end:"]

    @contextmanager
    def repeat(self) -> Iterator["Loop"]:
        """A loop that runs until its `leave_if` holds."""
        label = f"loop{len(self._lines)}"
        self._lines += [f"br label %{label}", f"{label}:"]
        yield Loop(self._lines, label)
        self._lines += [f"br label %{label}", f"{label}.end:"]

    @contextmanager
    def count(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        """A loop over `range(start, stop, step)`, of 64-bit integers or of pointers. The step is positive."""
        counter = Variable(start if isinstance(start, Value) else self.constant(I64, start))
        with self.repeat() as loop:
            current = counter.get()
            loop.leave_if(current >= stop)
            yield current
            counter.set(current + step)


class Loop:
    def __init__(self, lines: list[str], label: str) -> None:
        self._lines, self._label = lines, label

    def leave_if(self, condition: Value) -> None:
        onward = f"on{len(self._lines)}"
        self._lines += [f"br {condition}, label %{self._label}.end, label %{onward}", f"{onward}:"]


def _literal(type: Type, number: float) -> str:
    if not type.is_float:
        return str(int(number))
    # LLVM spells every float as the bits of a double, and refuses one that the type cannot hold exactly.
    code = {16: "e", 32: "f", 64: "d"}[type.bits]
    return "0x" + struct.pack(">d", *struct.unpack(code, struct.pack(code, number))).hex()
