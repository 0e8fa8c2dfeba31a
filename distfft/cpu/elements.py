"""How generated code holds and loads an element of each of NumPy's types."""

from distfft.cpu import ir
from distfft.cpu.ir import Value
from distfft.geometry.dtypes import DType, complex32, float16, part_of

# One vector for a real number, an integer or a bool, or the real and the imaginary parts.
Element = tuple[Value, ...]


def scalar_type(dtype: DType) -> ir.Type:
    """Returns the type of a number, or of one part of a complex one, as it lies in memory."""
    part = part_type(dtype)
    if part.kind == "f" and part != float16:
        return ir.FLOAT if part.itemsize == 4 else ir.DOUBLE
    return ir.Type(f"i{8 * part.itemsize}")


def is_complex(dtype: DType) -> bool:
    return dtype.kind == "c" or dtype == complex32


def part_type(dtype: DType) -> DType:
    return part_of(dtype) if is_complex(dtype) else dtype


def load_element(address: Value, dtype: DType) -> Element:
    type = scalar_type(dtype)
    return tuple((address + at).load(type, constant=True) for at in range(0, dtype.itemsize, type.bits // 8))
