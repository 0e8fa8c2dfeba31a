"""Writes the primitives of a traced operation as C++, with the types of numerics.hpp."""

import math
from collections.abc import Callable

import numpy as np

from distfft.codegen.scalars import Complex, Number, Numbers, Scalar
from distfft.geometry.dtypes import DType, float16, part_of


class Block:
    """The `Target` whose code is the names of C++ variables. Its statements make up one C++ expression."""

    def __init__(self) -> None:
        self._statements: list[str] = []
        self._variables = 0

    def wrap(self, name: str, dtype: DType, is_real: bool = False) -> Scalar:
        """Returns a C++ variable as an operand. With `is_real`, a complex one's imaginary part is known to be zero."""
        if dtype.kind != "c":
            return Number(self, dtype, name)
        part = part_of(dtype)
        return Complex(Number(self, part, f"{name}.re"), 0 if is_real else Number(self, part, f"{name}.im"))

    def expression(self, result: Scalar) -> str:
        """Returns the C++ expression that runs the statements and has this value."""
        if isinstance(result, Complex):
            value = f"Complex<{result.re.dtype.name}>{{{result.re.code}, {result.im.code}}}"
        else:
            value = result.code
        return f"[&] {{ {' '.join(self._statements)} return {value}; }}()" if self._statements else value

    def literal(self, dtype: DType, number: float) -> str:
        if dtype.kind != "f":
            return f"{dtype.name}({int(number) % 2**64}ull)"
        rounded = dtype.type(number)
        if dtype != float16 and math.isfinite(rounded):
            return f"{dtype.name}({float(rounded).hex()})"
        bits = np.dtype(f"u{dtype.itemsize}")
        return f"np::view<{dtype.name}>({self.literal(bits, rounded.view(bits))})"

    def primitive(self, op: str, dtype: DType, args: Numbers) -> str:
        earlier, name = f"s{self._variables}", self._new_name()
        if op == "sin" and self._statements[-1:] == [_definition(earlier, "cos", dtype, args)]:
            # The two share most of their work, which compilers do not see.
            self._statements[-1] = f"{dtype.name} {earlier}, {name}; np::sincos({args[0].code}, {name}, {earlier});"
        else:
            self._statements.append(_definition(name, op, dtype, args))
        return name

    def only_if(self, condition: Number, compute: Callable[[], Numbers]) -> Numbers:
        start = len(self._statements)
        results = compute()
        kept = [Number(self, result.dtype, self._new_name()) for result in results]
        declarations = [f"{each.dtype.name} {each.code} = {{}};" for each in kept]
        self._statements[start:start] = [*declarations, f"if ({condition.code}) {{"]
        self._statements += [*_assignments(kept, results), "}"]
        return kept

    def iterate(self, state: Numbers, goes_on: Callable[..., Number], step: Callable[..., Numbers]) -> Numbers:
        variables = [Number(self, each.dtype, self._new_name()) for each in state]
        self._statements += [f"{each.dtype.name} {each.code};" for each in variables]
        self._statements += [*_assignments(variables, state), "while (true) {"]
        # Copies, since the step may pass one variable's old value to another.
        old = [each.apply("cast") for each in variables]
        self._statements.append(f"if (!{goes_on(*old).code}) break;")
        self._statements += [*_assignments(variables, step(*old)), "}"]
        return variables

    def _new_name(self) -> str:
        self._variables += 1
        return f"s{self._variables}"


def _assignments(variables: Numbers, values: Numbers) -> list[str]:
    return [f"{variable.code} = {value.code};" for variable, value in zip(variables, values, strict=True)]


def _definition(name: str, op: str, dtype: DType, args: Numbers) -> str:
    return f"const {dtype.name} {name} = {_operation(op, dtype, args)};"


def _operation(op: str, dtype: DType, args: Numbers) -> str:
    a, *others = codes = [arg.code for arg in args]
    if op == "cast":
        return f"float16{{np::to_half({a})}}" if dtype == float16 else f"{dtype.name}({a})"
    if op == "view":
        return f"np::view<{dtype.name}>({a})"
    if op == "where":
        return f"{a} ? {others[0]} : {others[1]}"
    if op == "negative":
        return f"-{a}"
    if op.isidentifier():
        return f"{'np' if op == 'hypot' else ''}::{op}({', '.join(codes)})"
    if dtype.kind == "f":
        return f"np::product({a}, {others[0]})" if op == "*" else f"{a} {op} {others[0]}"
    # Integers wrap, which C++ promises only for unsigned ones.
    return f"{dtype.name}({f'uint64({a})' if op in ('+', '-', '*', '<<') else a} {op} {others[0]})"
