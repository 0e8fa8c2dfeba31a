"""Straight-line C++ for the forward transform of a few values in registers."""

from functools import cache

from distfft.codegen.butterflies import butterfly

_QUARTER_TURNS = {-1j: "over_i({})", -1: "-{}", 1j: "times_i({})"}


@cache
def butterfly_source(radix: int) -> str:
    """Defines `butterfly(Value (&v)[radix])`."""
    lines: list[str] = []
    outputs = butterfly([_Variable(lines, f"v[{number}]") for number in range(radix)])
    lines += [f"v[{number}] = {each.name};" for number, each in enumerate(outputs)]
    return f"INLINE void butterfly(Value (&v)[{radix}]) {{\n    " + "\n    ".join(lines) + "\n}"


class _Variable:
    def __init__(self, lines: list[str], formula: str) -> None:
        self.lines, self.name = lines, f"t{len(lines)}"
        lines.append(f"const Value {self.name} = {formula};")

    def __add__(self, other: "_Variable") -> "_Variable":
        return _Variable(self.lines, f"{self.name} + {other.name}")

    def __sub__(self, other: "_Variable") -> "_Variable":
        return _Variable(self.lines, f"{self.name} - {other.name}")

    def __mul__(self, constant: complex) -> "_Variable":
        if constant in _QUARTER_TURNS:
            return _Variable(self.lines, _QUARTER_TURNS[constant].format(self.name))
        real, imaginary = f"Real({constant.real!r})", f"Real({constant.imag!r})"
        return _Variable(self.lines, f"{self.name} * " + (f"Value{{{real}, {imaginary}}}" if constant.imag else real))
